"""What every command shares: argparse with one-sentence errors, the exit status, and JSON output."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import re
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from labkit import formats
from labkit.errors import Preempted, UserError, is_full_disk

_PEER_STOPPED = "Another rank has stopped, and its message says why."


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see {self.prog} --help)")


def integer(least: int, most: float = math.inf) -> Callable[[str], int]:
    def parse(text: str) -> int:
        try:
            if least <= int(text) <= most:
                return int(text)
        except ValueError:
            pass
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise argparse.ArgumentTypeError(f"must be a whole number {bounds}, not {text!r}")

    return parse


def _number(text: str, is_allowed: Callable[[float], bool], wanted: str) -> float:
    with contextlib.suppress(ValueError):
        if is_allowed(float(text)):
            return float(text)
    raise argparse.ArgumentTypeError(f"must be {wanted}, not {text!r}")


def positive(text: str) -> float:
    return _number(text, lambda value: 0 < value < math.inf, "a positive number")


def fraction(text: str) -> float:
    return _number(text, lambda value: 0 < value < 1, "between 0 and 1")


def not_negative(text: str) -> float:
    return _number(text, lambda value: 0 <= value < math.inf, "a plain number, 0 or more")


def encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise argparse.ArgumentTypeError(f"must be an encoding such as utf-8, cp1252 or gbk, not {name!r}") from None
    return name


def print_json(document: dict[str, Any], format_version: int = formats.COMMAND_OUTPUT) -> None:
    print(json.dumps({"format_version": format_version, **document}, indent=1))


def _print(line: str, status: int | None) -> None:
    print(line, file=sys.stderr, flush=True)


def run_command(name: str, command: Callable[[], int], say: Callable[[str, int | None], None] = _print) -> int:
    """The exit status of a command: 2, after one sentence, for a user's mistake.

    `say` gets that line and the status. It gets None for the status if this process has only noticed another rank's end.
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
    except BaseException as error:  # torch.distributed.checkpoint's errors are no `Exception`
        sentence = _in_one_sentence(error)
        if sentence is None:
            raise
    say(f"{speaker}: {sentence}", None if sentence == _PEER_STOPPED else 2)
    return 2


def _in_one_sentence(error: BaseException) -> str | None:
    """None for an error that is not the user's or the machine's, and so deserves its traceback."""
    if is_full_disk(error):
        where = f" at {error.filename}" if isinstance(error, OSError) and error.filename else ""
        return f"The disk is full (no space left{where}): free some and run this again, and what was saved is kept."
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    if isinstance(error, RuntimeError) and re.search("Connection (closed|reset) by peer", str(error)):
        return _PEER_STOPPED
    return None
