"""Read CSV files as spreadsheets save them, change single cells and nothing else, and write text safely."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from labkit import files
from labkit.errors import UserError

LIMIT = 20_000_000  # bytes


def number(text: str) -> float | None:
    """Return the number in a cell, which may have a decimal point or a decimal comma. Return None for other text."""
    return float(text.replace(",", ".")) if re.fullmatch(r"\s*(\d{1,9}([.,]\d*)?|[.,]\d+)\s*", text) else None


def tidy(value: float) -> int | float:
    """Round to two places, and return a whole number as an int."""
    rounded = round(value, 2)
    return int(rounded) if rounded == int(rounded) else rounded


def as_text(value: object) -> str:
    """Return a value as a cell. An apostrophe keeps a spreadsheet from running a cell that starts with = + - or @."""
    text = str(value).replace("\0", "")
    formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return "'" + text if formula and not re.fullmatch(r"-|-?\d+([.,]\d+)?", text) else text


def from_text(cell: str) -> str:
    """Undo `as_text`."""
    return cell[1:] if cell.startswith("'") and as_text(cell[1:]) == cell else cell


def to_csv(table: Iterable[Iterable[object]]) -> str:
    file = io.StringIO()
    csv.writer(file).writerows([as_text(value) for value in row] for row in table)
    return file.getvalue()


@dataclass
class Line:
    number: int  # as a spreadsheet counts, from 1
    cells: list[str]
    raw: list[str]  # each cell as it was written, with its quotes and spaces
    end: str  # the line's ending

    def __getitem__(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class Table:
    """A CSV file. `to_bytes` returns the file as it was, apart from the cells that `put` has changed."""

    def __init__(self, path: Path, encoding: str = "utf-8", advice: str = files.NAME_THE_ENCODING) -> None:
        files.require(path, LIMIT)
        data = path.read_bytes()
        if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise UserError(f"{path} is in a spreadsheet's own format: save it as CSV.")
        self.encoding = encoding
        text = files.decode(data, path, encoding, advice)
        self.preamble = re.match("\ufeff?(sep=.\r?\n)?", text)[0]  # type: ignore[index]
        text = text.removeprefix(self.preamble)
        self.separator = max(",;\t", key=lambda separator: _width(_split(text[:20_000], separator)))
        try:
            self.all_lines = _split(text, self.separator)
        except csv.Error as error:
            raise UserError(f"{path} cannot be read as CSV ({error}). Is a quotation mark left open?") from None
        # The csv module lets an open quotation mark swallow the rest of the file, and that would lose lines unseen.
        if len(_split(f"{text}\nend", self.separator)) == len(self.all_lines):
            raise UserError(f"{path}, line {len(self.all_lines)}: a quotation mark is opened and never closed.")
        self.lines = [line for line in self.all_lines if any(line.cells)]

    def put(self, line: Line, column: int, value: str) -> None:
        padding = [""] * (column + 1 - len(line.raw))
        line.raw += padding
        line.cells += padding
        needs_quotes = self.separator in value or line.raw[column].startswith('"')
        line.raw[column] = f'"{value}"' if needs_quotes else value
        line.cells[column] = value

    def to_bytes(self) -> bytes:
        text = self.preamble + "".join(self.separator.join(line.raw) + line.end for line in self.all_lines)
        return text.encode(self.encoding)


def _split(text: str, separator: str) -> list[Line]:
    """Parse the text, and keep each cell's own spelling beside its value."""
    text_lines = io.StringIO(text, newline="").readlines()
    reader = csv.reader(text_lines, delimiter=separator, skipinitialspace=True)
    lines: list[Line] = []
    start = 0
    for cells in reader:
        written = "".join(text_lines[start : reader.line_num])  # A quoted cell can span several lines.
        start = reader.line_num
        body = written.rstrip("\r\n")
        pieces = iter(body.split(separator))
        # A cell that holds the separator n times was cut into n + 1 pieces.
        raw = [separator.join(itertools.islice(pieces, cell.count(separator) + 1)) for cell in cells]
        lines.append(Line(len(lines) + 1, [cell.strip() for cell in cells], raw, written[len(body) :]))
    return lines


def _width(lines: list[Line]) -> tuple[int, int]:
    """Rate a separator by the header's width, and then by how many lines are as wide. A name can hold a comma too."""
    headers = [line for line in lines[:20] if all(number(cell) is None for cell in line.cells)]
    width = max((len(line.cells) for line in headers), default=0)
    return width, sum(len(line.cells) == width for line in lines)
