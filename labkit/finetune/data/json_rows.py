"""Read the rows of a JSON or JSONL file one at a time, with only a few megabytes of it in memory.

The standard library decodes each row. ijson is not used, because it refuses the NaN that Python writes for an empty
cell, and its fast parser silently turns half of an emoji into another character.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from labkit.errors import TooLarge, UserError

ROW_LIMIT = 2_000_000  # characters. A tokenizer takes over 100 bytes of memory for each
TOO_LONG = f"this row is longer than the limit of {ROW_LIMIT / 1e6:g} MB: split it."
# A place and what stands there, such as ("line 3", {"prompt": ..., "completion": ...}). For a bad row, a UserError.
Record = tuple[str, Any]

_WRAPPERS = ("data", "rows", "train", "examples")
_OPENS_WRAPPED_ROWS = re.compile(rf'"({"|".join(_WRAPPERS)})"\s*:\s*\[\s*\{{')
_OPENS_CONVERSATION = re.compile(r'\[\s*\{\s*"(role|from|content)"')
_NOT_SPACE = re.compile(r"[^\s,]")
_AFTER_KEY = re.compile(r"[^\s:]")
_NEXT_ROW = re.compile(r"\n(?=[^\s\]}])")  # the lines of a row that is spread over several are indented, or close it
_DECODER = json.JSONDecoder(strict=False)


class _Window:
    """The part of a file that is being read. After `position`, it holds more than the longest row, or the whole rest."""

    def __init__(self, file: TextIO) -> None:
        self.file = file
        self.text = ""
        self.position = 0  # in `text`
        self.line = 1  # of that position, in the file
        self.reaches_the_end = False
        self.move_to(0)

    def move_to(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position
        if len(self.text) - position <= ROW_LIMIT and not self.reaches_the_end:
            more = self.file.read(2 * ROW_LIMIT)
            self.reaches_the_end = len(more) < 2 * ROW_LIMIT
            self.text = self.text[position:] + more
            self.position = 0

    def move_to_next(self, pattern: re.Pattern[str]) -> bool:
        """Move to the next match of the pattern. Return False if the file ends first."""
        while not (found := pattern.search(self.text, self.position)):
            if self.reaches_the_end:
                self.move_to(len(self.text))
                return False
            self.move_to(len(self.text) - 1)
        self.move_to(found.start())
        return True

    def take_value(self) -> Any:
        """Decode the JSON value at `position`, and move past it."""
        try:
            value, end = _DECODER.raw_decode(self.text, self.position)
        except json.JSONDecodeError as error:
            runs_past_the_window = error.pos - self.position > ROW_LIMIT or error.msg.startswith("Unterminated")
            if self.reaches_the_end or not runs_past_the_window:
                raise UserError(f"the row that starts here is not valid JSON ({error.msg}).") from None
            raise TooLarge(TOO_LONG) from None
        except RecursionError:
            raise UserError("this row is nested too deeply.") from None
        except ValueError:
            raise UserError("a number in this row has too many digits.") from None
        self.move_to(end)
        return value


def read(name: str, file: TextIO, known_columns: set[str]) -> Iterator[Record]:
    """Yield the rows of a file that holds one value a line, one array of values, or one object around such an array."""
    window = _Window(file)
    while window.move_to_next(_NOT_SPACE):
        text = window.text
        position = window.position
        # A file of `[{"role": ...}]` lines holds one conversation a line; any other `[` opens a list of rows.
        if text[position] == "[" and not _OPENS_CONVERSATION.match(text, position):
            yield from _array(name, window)
            continue
        place = f"line {window.line}"
        try:
            value = window.take_value()
        except UserError as error:
            is_wrapper = text[position] == "{" and _OPENS_WRAPPED_ROWS.search(text, position, position + 10_000)
            if isinstance(error, TooLarge) and is_wrapper:  # this is not a row, but one object around all the rows
                value = _large_object(name, window)
            else:
                yield place, error
                window.move_to_next(_NEXT_ROW)
                continue
        if rows := _wrapped_rows(value, known_columns):
            yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
        else:
            yield place, value


def _array(name: str, window: _Window) -> Iterator[Record]:
    """Yield an array's rows. A broken row cannot be skipped, because nothing marks where the next one starts."""
    window.move_to(window.position + 1)
    number = 0
    while window.move_to_next(_NOT_SPACE):
        if window.text[window.position] == "]":
            window.move_to(window.position + 1)
            return
        number += 1
        place = f"row {number}, line {window.line}"
        try:
            yield place, window.take_value()
        except UserError as error:
            raise UserError(f"{name}, {place}: {error}") from None
    raise UserError(f"{name} ends before its closing ]: it was cut short.")


def _large_object(name: str, window: _Window) -> dict[str, Any]:
    """Read an object such as {"data": [...]} a row at a time, so that the limit holds for each of its rows."""
    members: dict[str, Any] = {}
    window.move_to(window.position + 1)
    while window.move_to_next(_NOT_SPACE):
        if window.text[window.position] == "}":
            window.move_to(window.position + 1)
            return members
        key = _take_member(name, window)
        if window.move_to_next(_AFTER_KEY) and window.text[window.position] == "[":
            members[str(key)] = [row for _, row in _array(name, window)]
        else:
            members[str(key)] = _take_member(name, window)
    raise UserError(f"{name} ends before its closing }}: it was cut short.")


def _take_member(name: str, window: _Window) -> Any:
    try:
        return window.take_value()
    except UserError as error:
        raise UserError(f"{name}, line {window.line}: {error}") from None


def _wrapped_rows(value: Any, known_columns: set[str]) -> list[Any]:
    """Return the rows of an object such as {"data": [...]}, or an empty list if the value is itself a row."""
    if not isinstance(value, dict):
        return []
    for key in _WRAPPERS:
        rows = value.get(key)
        if not (isinstance(rows, list) and rows and isinstance(rows[0], dict)):
            continue
        if any(name.casefold() in known_columns for name in value):
            return []
        # Another key may hold a test set. It becomes a column that nothing reads, and so is reported as unused.
        beside = {f"../{name}": True for name in value if name != key}
        return [row | beside if isinstance(row, dict) else row for row in rows]
    return []
