"""What every command shares: argparse with one-sentence errors, the exit status, and JSON output."""

from __future__ import annotations

import argparse
import json
import math
import os
import re
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from labkit import formats, options
from labkit.errors import Preempted, UserError, is_full_disk


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see {self.prog} --help)")


def _as_type(kind: options.Kind) -> Callable[[str], Any]:
    """Return argparse's `type` for a flag that is not a field of an `Options` class."""

    def parse(text: str) -> Any:
        try:
            return kind.check(kind.from_text(text))
        except ValueError:
            raise argparse.ArgumentTypeError(f"must be {kind.wanted}, not {text!r}") from None

    return parse


def integer(least: int, most: float = math.inf) -> Callable[[str], int]:
    return _as_type(options.Whole(least, most))


positive = _as_type(options.POSITIVE)
not_negative = _as_type(options.NOT_NEGATIVE)
encoding = _as_type(options.Encoding())


def print_json(document: dict[str, Any], format_version: int = formats.COMMAND_OUTPUT) -> None:
    print(json.dumps({"format_version": format_version, **document}, indent=1))


def _print(line: str, status: int | None) -> None:
    print(line, file=sys.stderr, flush=True)


def run_command(name: str, command: Callable[[], int], say: Callable[[str, int | None], None] = _print) -> int:
    """Run a command and return its exit status. A user's mistake gives one sentence and the status 2.

    `say` gets that sentence and the status. The status is None if this process has only noticed another rank's end.
    """
    speaker = f"{name} (rank {os.environ['RANK']})" if "RANK" in os.environ else name
    try:
        return command()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except Preempted as stop:
        say(f"{name}: {stop}", 143)
        return 143
    except BaseException as error:  # torch.distributed.checkpoint's errors do not derive from `Exception`
        if _has_lost_a_peer(error):
            say(f"{speaker}: Another rank has stopped, and its message says why.", None)
            return 2
        sentence = _in_one_sentence(error)
        if sentence is None:
            raise
    say(f"{speaker}: {sentence}", 2)
    return 2


def _has_lost_a_peer(error: BaseException) -> bool:
    """Return whether gloo has found another rank's connection closed. It has no error class for that."""
    if is_full_disk(error):
        return False
    return isinstance(error, RuntimeError) and bool(re.search("Connection (closed|reset) by peer", str(error)))


def _in_one_sentence(error: BaseException) -> str | None:
    """Explain a fault of the user or of the machine. Return None for any other error, which needs its traceback."""
    if is_full_disk(error):
        where = f" at {error.filename}" if isinstance(error, OSError) and error.filename else ""
        return f"The disk is full (no space left{where}): free some space and run this again. What was saved is kept."
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    return None
