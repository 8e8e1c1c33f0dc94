"""What every command shares: argparse with one-sentence errors, the exit status, and JSON output."""

from __future__ import annotations

import argparse
import json
import math
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from labkit import formats
from labkit.errors import UserError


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


def positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a positive number, not {text!r}")


def not_negative(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be 0 or more, not {text!r}")


def print_json(document: dict[str, Any], format_version: int = formats.COMMAND_OUTPUT) -> None:
    print(json.dumps({"format_version": format_version, **document}, indent=1))


def run_command(name: str, command: Callable[[], int]) -> int:
    """The exit status of a command: 2, after one sentence, for a user's mistake."""
    try:
        return command()
    except UserError as error:
        # Every rank prints: the launcher stops the others as soon as one exits.
        rank = f" (rank {os.environ['RANK']})" if "RANK" in os.environ else ""
        print(f"{name}{rank}: {error}", file=sys.stderr, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        if not error.filename:
            raise
        print(f"{name}: {error.filename}: {error.strerror}.", file=sys.stderr, flush=True)
    except KeyboardInterrupt:
        return 130
    return 2
