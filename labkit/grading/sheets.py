"""Fill in the grade sheet that an instructor exported from Canvas or Moodle. All other cells stay as they are."""

from __future__ import annotations

import csv
import io
import re
from pathlib import Path

from labkit import files
from labkit.errors import UserError, did_you_mean
from labkit.grading import gradebook, names
from labkit.grading.gradebook import Row

LIMIT = 20_000_000  # bytes
_PARTICIPANT = re.compile(r"[^\d,;]+?\s?(\d+)")  # "Participant 123", in any language


def _number(text: str) -> float | None:
    return float(text.replace(",", ".")) if re.fullmatch(r"\s*\d+([.,]\d+)?\s*", text) else None


class Sheet:
    def __init__(self, path: Path, column: str | None = None) -> None:
        self.path = path
        text = files.read_text(path, LIMIT)
        self.mark = "\ufeff" if path.read_bytes().startswith(b"\xef\xbb\xbf") else ""
        try:
            readings = {sep: list(csv.reader(io.StringIO(text, newline=None), delimiter=sep)) for sep in ",;\t"}
        except csv.Error as error:
            raise UserError(f"{path} is not a CSV file ({error}).") from None
        self.separator = max(readings, key=lambda sep: _width(readings[sep]))
        self.table = readings[self.separator]
        width = _width(readings[self.separator])
        top = next((i for i, row in enumerate(self.table) if sum(map(bool, map(str.strip, row))) >= 3), None)
        if top is None:
            raise UserError(f"{path} has no header row: export it from Canvas's gradebook or as Moodle's worksheet.")
        self.header = [cell.strip() for cell in self.table[top]]
        self.body = [row for row in self.table[top + 1 :] if any(cell.strip() for cell in row)]
        for row in self.body:
            row += [""] * (max(width, len(self.header)) - len(row))
        folded = [name.casefold() for name in self.header]
        self.maxima: dict[int, str] = {}  # the columns that take grades, and the most that each can hold
        if "id" in folded:
            self._canvas(folded)
        else:
            self._moodle(folded)
        if column is not None:
            titles = {self.header[i]: i for i in self.maxima}
            chosen = [
                i
                for title, i in titles.items()
                if column.strip().casefold() in (title.casefold(), title.rpartition(" (")[0].casefold())
            ]
            if len(chosen) != 1:
                raise UserError(f"{path} has no one grade column named {column!r}{did_you_mean(column, titles)}.")
            self.maxima = {chosen[0]: self.maxima[chosen[0]]}

    def _canvas(self, folded: list[str]) -> None:
        self.id_column = folded.index("id")
        self.name_column = folded.index("student") if "student" in folded else 0
        staff = [row for row in self.body if not row[self.id_column].strip()]
        points = next(
            (row for row in staff if "point" in row[self.name_column].casefold() or any(map(_number, row))),
            [""] * len(folded),
        )
        self.maxima = {i: points[i] for i, title in enumerate(self.header) if re.search(r"\(\d+\)$", title)}
        if not self.maxima:
            raise UserError(f"{self.path} has no assignment column, such as 'Lab 02 (1234)'.")

    def _moodle(self, folded: list[str]) -> None:
        """Moodle translates its headers, so the columns are known by what they hold."""
        columns = [[row[i].strip() for row in self.body] for i in range(len(folded))]
        ids = [i for i, cells in enumerate(columns) if cells and all(map(_PARTICIPANT.fullmatch, cells))]
        # The maximum grade is the same number on every line, and the grade stands before it.
        constant = [i for i, cells in enumerate(columns) if i and len(set(cells)) == 1 and _number(cells[0])]
        grade = None
        if "grade" in folded:
            grade = folded.index("grade")
        elif constant:
            grade = constant[-1] - 1
        if not ids or grade is None:
            raise UserError(
                f"{self.path} is neither a Canvas export (with an ID column) nor a Moodle grading worksheet."
            )
        self.id_column = ids[0]
        self.name_column = min(ids[0] + 1, len(folded) - 1)
        most = folded.index("maximum grade") if "maximum grade" in folded else grade + 1
        self.maxima = {grade: columns[most][0] if most in constant else ""}

    def _column(self, lab: str, only_lab: bool) -> int:
        if only_lab and len(self.maxima) == 1:
            return next(iter(self.maxima))
        titled = [i for i in self.maxima if re.search(rf"(?<!\d)0?{int(lab)}(?!\d)", self.header[i].rpartition("(")[0])]
        if len(titled) > 1:
            titled = [i for i in titled if "lab" in self.header[i].casefold()]
        if len(titled) != 1:
            raise UserError(
                f"The grades are saved, but it is not clear which column of {self.path} takes lab {lab}: pass --lab and --column."
            )
        return titled[0]

    def fill(self, rows: list[Row]) -> tuple[str, list[str]]:
        """The filled-in text, and the students who are not in the sheet. Scores are scaled to the column's points."""
        graded = [row for row in rows if row.graded]
        missing = []
        for row in graded:
            column = self._column(row.result.lab, len({other.result.lab for other in graded}) == 1)
            owner = row.result.submission.owner
            if owner.lms_id:
                lines = [line for line in self.body if re.sub(r"\.0+$|\D", "", line[self.id_column]) == owner.lms_id]
            else:
                lines = [
                    line for line in self.body if names.comparable(owner.name) in _spellings(line[self.name_column])
                ]
            if len(lines) != 1:
                missing.append(row.student)
                continue
            if self.maxima[column].strip() and _number(self.maxima[column]) is None:
                raise UserError(
                    f"In {self.path}, the points possible are {self.maxima[column]!r}, which is not a number."
                )
            points = _number(self.maxima[column]) or row.result.max_score
            text = f"{row.result.score / row.result.max_score * points:.2f}"
            lines[0][column] = text.replace(".", ",") if "," in self.maxima[column] else text
        return self.mark + gradebook.to_csv(self.table, self.separator), missing


def _spellings(name: str) -> set[str]:
    last, _, first = name.partition(",")
    return {names.comparable(name), names.comparable(first + last)} - {""}


def _width(table: list[list[str]]) -> int:
    return max((len(row) for row in table[:20] if not any(_number(cell) for cell in row)), default=0)
