"""The `labkit` command. This package only parses, calls and prints.

A command NAME is two functions of a module here: `NAME_arguments(parser)`, and `NAME(args)`, whose docstring is its
help. They import what they call only when they run, so that `--help` and `plan` start at once.
"""

from __future__ import annotations

import argparse
import importlib
import inspect
import sys
from collections.abc import Sequence

from labkit import __version__
from labkit.arguments import Parser, run_command
from labkit.errors import UserError, did_you_mean

# name: (its module, what it does)
COMMANDS = {
    "init": ("course", "copy the student notebooks into a folder"),
    "lab": ("course", "do that, and open them in JupyterLab"),
    "update": ("course", "bring saved notebooks to this edition, with their answers"),
    "run": ("course", "run notebooks without a browser"),
    "verify": ("selftests", "prove data parallelism on this machine, or with --gpu all of labkit on its cards"),
    "grade": ("grading", "grade a notebook, a folder of them, or a Canvas or Moodle zip"),
    "plan": ("planning", "say whether a run fits, how long it takes and what it costs"),
    "measure": ("selftests", "measure the memory, time and traffic of each way to shard"),
    "configs": ("planning", "write accelerate and DeepSpeed configs"),
    "data": ("training", "show what a model would learn from a data file"),
    "merge": ("results", "write a run's result as one plain model"),
    "chat": ("results", "talk to a run's result"),
    "doctor": ("planning", "check this environment, or find what is wrong in a config"),
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if words and words[0] in COMMANDS:
        return run_command(f"labkit {words[0]}", lambda: _run(words[0], words[1:]))
    return run_command("labkit", lambda: _show_help(words))


def parser_of(name: str) -> Parser:
    """Return a command's parser. In the arguments that it parses, `command` is the function to call."""
    module = importlib.import_module(f"labkit.cli.{COMMANDS[name][0]}")
    command = getattr(module, name)
    parser = Parser(prog=f"labkit {name}", description=inspect.getdoc(command))
    parser.set_defaults(command=command)
    getattr(module, f"{name}_arguments")(parser)
    return parser


def _run(name: str, words: list[str]) -> int:
    args = parser_of(name).parse_args(words)
    return args.command(args)


def _show_help(words: list[str]) -> int:
    if words and not words[0].startswith("-"):
        raise UserError(f"{words[0]!r} is not a command{did_you_mean(words[0], COMMANDS)}; see labkit --help.")
    parser = Parser(
        prog="labkit",
        usage="labkit COMMAND [options]",
        description="commands:\n" + "\n".join(f"  {name:<9}{what}" for name, (_, what) in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"labkit {__version__}")
    parser.parse_args(words)
    parser.print_help()
    return 0
