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
        self.points: dict[str, str] = {}  # the maximum of each grade column, by its title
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
        self.points = {title: points[i] for i, title in enumerate(self.header) if re.search(r"\(\d+\)$", title)}
        if not self.points:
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
        constant = [i for i, cells in enumerate(columns) if i and len(set(cells)) == 1 and number(cells[0])]
        if not ids or not ("grade" in folded or constant):
            raise UserError(
                f"{self.path} is neither a Canvas export (with an ID column) nor a Moodle grading worksheet."
            )
        grade = folded.index("grade") if "grade" in folded else constant[-1] - 1
        most = folded.index("maximum grade") if "maximum grade" in folded else grade + 1
        self.points = {self.header[grade]: columns[most][0] if most in constant else ""}

        people = []
        for line in self.lines:
            participant = _PARTICIPANT.fullmatch(line[ids[0]])
            assert participant is not None
            person = roster.person_on(line, folded, [ids[0] + 1])
            if folded[ids[0] + 1 :][:1] == ["status"]:  # blind marking: files are named "Participant"
                person = dataclasses.replace(person, name=participant[1])
            groups = person.groups or tuple(line[column] for column in range(ids[0] + 2, grade))
            is_late = "status" in folded and re.search(r"\blate\b", line[folded.index("status")]) is not None
            people.append(
                dataclasses.replace(person, lms_id=participant[2], is_moodles=True, groups=groups, is_late=is_late)
            )
        return people

    def column_named(self, asked: str) -> str:
        wanted = asked.strip().casefold()
        chosen = [title for title in self.points if wanted in (title.casefold(), title.rpartition(" (")[0].casefold())]
        if len(chosen) != 1:
            raise UserError(
                f"{self.path} does not have exactly one grade column named {asked!r}{did_you_mean(asked, self.points)}."
            )
        return chosen[0]

    @functools.cached_property
    def decimal_mark(self) -> str:
        cells = [line[self.header.index(title)] for title in self.points for line in self.lines]
        return "," if any(re.fullmatch(r"\d+,\d\d?", cell) for cell in [*self.points.values(), *cells]) else "."

    def is_locked(self, line: Line) -> bool:
        title = "grade can be changed"
        return title in self._folded and line[self._folded.index(title)].casefold() == "no"
