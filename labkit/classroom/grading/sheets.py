"""Read the grade sheet that an instructor exported from Canvas or Moodle: its students, columns and points."""

from __future__ import annotations

import dataclasses
import functools
import re
from pathlib import Path

from labkit.classroom.grading import roster
from labkit.classroom.grading.csv_files import Line, Table, number
from labkit.classroom.grading.roster import Person, Roster
from labkit.errors import UserError, did_you_mean

_PARTICIPANT = re.compile(r"([^\d,;]+?)\s?(\d+)")  # "Participant 123", in any language


class Sheet:
    def __init__(self, path: Path, encoding: str = "utf-8") -> None:
        self.path = path
        self.table = Table(path, encoding)
        top = next((i for i, line in enumerate(self.table.lines) if sum(map(bool, line.cells)) >= 3), None)
        if top is None:
            raise UserError(f"{path} has no header row: export it from Canvas's gradebook or as Moodle's worksheet.")
        self.header = self.table.lines[top].cells
        self.lines = self.table.lines[top + 1 :]  # When the sheet has been read, there is one for each person.
        self._maxima: dict[str, set[str]] = {}  # what the sheet gives as the maximum of each grade column, by its title
        self._folded = [name.casefold() for name in self.header]
        self.is_moodles = "id" not in self._folded
        self.roster = Roster(self._read_moodle() if self.is_moodles else self._read_canvas())

    def _read_canvas(self) -> list[Person]:
        id_column = self._folded.index("id")
        name_column = self._folded.index("student") if "student" in self._folded else 0
        for line in self.lines:
            is_points = "point" in line[name_column].casefold() or any(map(number, line.cells))
            if not line[id_column] and is_points:
                points = line
                break
        else:
            points = Line(0, [], [], "")
        self._maxima = {title: {points[i]} for i, title in enumerate(self.header) if re.search(r"\(\d+\)$", title)}
        if not self._maxima:
            raise UserError(
                f"{self.path} has no assignment column. Its title would end in a number, as in 'Homework (1234)'."
            )
        self.lines = [line for line in self.lines if line[id_column]]
        return [roster.person_on(line, self._folded, [name_column]) for line in self.lines]

    def _read_moodle(self) -> list[Person]:
        """Read a Moodle worksheet. Moodle translates its headers, so the columns are recognised by what they hold."""
        folded = self._folded
        columns = [[line[i] for line in self.lines] for i in range(len(folded))]
        ids = [i for i, cells in enumerate(columns) if cells and all(map(_PARTICIPANT.fullmatch, cells))]
        # The maximum grade is the same number on every line, and the grade stands before it.
        constant = [i for i, cells in enumerate(columns) if i and _is_one_number(cells)]
        if not ids or not ("grade" in folded or constant):
            raise UserError(
                f"{self.path} is neither a Canvas export (with an ID column) nor a Moodle grading worksheet."
            )
        grade = folded.index("grade") if "grade" in folded else constant[-1] - 1
        self._maxima = {self.header[grade]: set()}
        if "maximum grade" in folded or "identifier" not in folded:  # An English sheet names the column.
            most = folded.index("maximum grade") if "maximum grade" in folded else grade + 1
            self._maxima[self.header[grade]] = {line[most] for line in self.lines}

        people = []
        for line in self.lines:
            participant = _PARTICIPANT.fullmatch(line[ids[0]])
            assert participant is not None
            person = roster.person_on(line, folded, [ids[0] + 1])
            if folded[ids[0] + 1 :][:1] == ["status"]:  # blind marking: files are named "Participant"
                person = dataclasses.replace(person, name=participant[1])
            is_late = "status" in folded and re.search(r"\blate\b", line[folded.index("status")]) is not None
            person = dataclasses.replace(
                person,
                lms_id=participant[2],
                is_moodles=True,
                groups=person.groups or tuple(line[column] for column in range(ids[0] + 2, grade)),
                is_late=is_late,
                is_in_a_group=bool(person.groups),
            )
            people.append(person)
        return people

    @property
    def titles(self) -> list[str]:
        """Return the title of each column that takes grades."""
        return list(self._maxima)

    def points_of(self, title: str) -> float:
        """Return what the column's grades are out of. Refuse if that is not certain, since the grades would be wrong."""
        written = self._maxima[title] - {""}
        if "scale" in self._folded:
            raise UserError(
                f"{self.path} is graded on a scale, and not in points: give the assignment points in Moodle."
            )
        if not written:
            raise UserError(f"{self.path} does not say how many points {title!r} is out of: export the sheet again.")
        maxima = {number(cell) for cell in written}
        points = maxima.pop()
        if points is None or maxima:
            shown = " and ".join(repr(cell[:30]) for cell in sorted(written)[:3])
            raise UserError(f"In {self.path}, the points of {title!r} are given as {shown}, which is not one number.")
        return points

    def column_named(self, asked: str) -> str:
        wanted = asked.strip().casefold()
        chosen = [title for title in self.titles if wanted in (title.casefold(), title.rpartition(" (")[0].casefold())]
        if len(chosen) != 1:
            raise UserError(
                f"{self.path} does not have exactly one grade column named {asked!r}{did_you_mean(asked, self.titles)}."
            )
        return chosen[0]

    @functools.cached_property
    def decimal_mark(self) -> str:
        cells = [line[self.header.index(title)] for title in self.titles for line in self.lines]
        cells += [cell for written in self._maxima.values() for cell in written]
        return "," if any(re.fullmatch(r"\d+,\d\d?", cell) for cell in cells) else "."

    def is_locked(self, line: Line) -> bool:
        title = "grade can be changed"
        return title in self._folded and line[self._folded.index(title)].casefold() == "no"


def _is_one_number(cells: list[str]) -> bool:
    """Return whether the cells that are not blank all hold the same number."""
    filled = set(cells) - {""}
    is_mostly_filled = cells.count("") <= len(cells) / 2
    return len(filled) == 1 and is_mostly_filled and bool(number(filled.pop()))
