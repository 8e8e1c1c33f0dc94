"""The `labkit` command. Each subcommand is a module with `add_arguments` and `run`, imported only when called."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

from labkit import __version__
from labkit.arguments import Parser, run_command
from labkit.errors import UserError, did_you_mean

COMMANDS = {
    "init": "copy the student notebooks into a folder",
    "run": "run notebooks without a browser",
    "verify": "prove the collectives and data parallelism on this machine",
    "grade": "grade a notebook, a folder of them, or a Canvas or Moodle zip",
    "plan": "say whether a run will fit in memory",
    "measure": "measure the memory, time and traffic of each way to shard",
    "configs": "write accelerate and DeepSpeed configs",
    "data": "show what a model would learn from a data file",
    "doctor": "check this environment, or find what is wrong in a config",
    "bench": "time labkit against its peers",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    return run_command(f"labkit {words[0]}" if words and words[0] in COMMANDS else "labkit", lambda: _dispatch(words))


def _dispatch(words: list[str]) -> int:
    if words and words[0] in COMMANDS:
        module = importlib.import_module(f"labkit.cli.{words[0]}")
        parser = Parser(prog=f"labkit {words[0]}", description=module.__doc__)
        module.add_arguments(parser)
        return module.run(parser.parse_args(words[1:]))
    if words and not words[0].startswith("-"):
        raise UserError(f"{words[0]!r} is not a command{did_you_mean(words[0], COMMANDS)}; see labkit --help.")
    parser = Parser(
        prog="labkit",
        usage="labkit COMMAND [options]",
        description="commands:\n" + "\n".join(f"  {name:<9}{what}" for name, what in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"labkit {__version__}")
    parser.parse_args(words)
    parser.print_help()
    return 0
