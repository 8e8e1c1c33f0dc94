"""CSV as spreadsheets save it: read any, change single cells and nothing else, and write text that stays text."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from labkit import files
from labkit.errors import UserError

LIMIT = 20_000_000  # bytes


def number(text: str) -> float | None:
    """With a decimal point or a decimal comma."""
    return float(text.replace(",", ".")) if re.fullmatch(r"\s*(\d{1,9}([.,]\d*)?|[.,]\d+)\s*", text) else None


def tidy(value: float) -> int | float:
    """To two places, and whole where it can be."""
    rounded = round(value, 2)
    return int(rounded) if rounded == int(rounded) else rounded


def as_text(value: object) -> str:
    """A spreadsheet would run a cell that starts with = + - or @; an apostrophe keeps it text."""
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
    raw: list[str]  # each cell as it was written, with its quotes
    end: str

    def __getitem__(self, column: int) -> str:
        cell = self.raw[column].strip() if column < len(self.raw) else ""
        if len(cell) > 1 and cell[0] == cell[-1] == '"':
            cell = cell[1:-1].replace('""', '"')
        return cell.strip()

    @property
    def cells(self) -> list[str]:
        return [self[column] for column in range(len(self.raw))]


class Table:
    """`to_bytes` gives the file back as it was, but for the cells that have been `put`."""

    def __init__(self, path: Path, encoding: str = "utf-8", advice: str = files.NAME_THE_ENCODING) -> None:
        files.require(path, LIMIT)
        data = path.read_bytes()
        if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise UserError(f"{path} is a spreadsheet's own file: save it as CSV.")
        self.encoding = encoding
        text = files.decode(data, path, encoding, advice)
        self.preamble = re.match("\ufeff?(sep=.\r?\n)?", text)[0]  # type: ignore[index]
        text = text.removeprefix(self.preamble)
        self.separator = max(",;\t", key=lambda separator: _width(_split(text[:20_000], separator)))
        self.all_lines = _split(text, self.separator)
        self.lines = [line for line in self.all_lines if any(line.cells)]

    def put(self, line: Line, column: int, value: str) -> None:
        line.raw += [""] * (column + 1 - len(line.raw))
        needs_quotes = self.separator in value or line.raw[column].startswith('"')
        line.raw[column] = f'"{value}"' if needs_quotes else value

    def to_bytes(self) -> bytes:
        text = self.preamble + "".join(self.separator.join(line.raw) + line.end for line in self.all_lines)
        return text.encode(self.encoding)


def _split(text: str, separator: str) -> list[Line]:
    cell_and_end = re.compile(rf'( *"(?:[^"]|"")*+"[^{separator}\r\n]*|[^{separator}\r\n]*)({separator}|\r\n|\r|\n|\Z)')
    lines: list[Line] = []
    cells = []
    for found in cell_and_end.finditer(text):
        cells.append(found[1])
        if found[2] != separator:
            lines.append(Line(len(lines) + 1, cells, found[2]))
            cells = []
    return lines


def _width(lines: list[Line]) -> tuple[int, int]:
    """Of the header, which holds no number; and how many lines are as wide, since a name can hold a comma too."""
    width = max((len(line.raw) for line in lines[:20] if all(number(cell) is None for cell in line.cells)), default=0)
    return width, sum(len(line.raw) == width for line in lines)
