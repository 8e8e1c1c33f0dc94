"""The term's grades: a row for each student and lab, with the instructor's adjustments, and each student's totals."""

from __future__ import annotations

import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from labkit.classroom.grading import adjustments, names, rows
from labkit.classroom.grading.adjustments import Adjustment
from labkit.classroom.grading.csv_files import tidy
from labkit.classroom.grading.results import Result
from labkit.classroom.grading.roster import CANVAS_TEST_STUDENT, Roster
from labkit.classroom.grading.rows import Row
from labkit.classroom.grading.submissions import Submission
from labkit.errors import did_you_mean


@dataclass
class Student:
    """A person on the roster, or a person who is not on it but has handed something in."""

    name: str
    is_on_roster: bool
    by_lab: dict[str, Row] = field(default_factory=dict)
    score: float = 0
    max_score: float = 0

    @property
    def percent(self) -> float:
        return tidy(100 * self.score / self.max_score) if self.max_score else 0


class Gradebook:
    def __init__(self, results: list[Result], given: list[Adjustment], roster: Roster, late_penalty: float) -> None:
        self.results = results
        self.roster = roster
        self.rows = rows.of(results)
        self.labs = sorted({row.lab for row in self.rows if row.graded})
        self.warnings: list[str] = []
        self._rows_of: dict[str, list[Row]] = defaultdict(list)
        self._called: dict[str, set[str]] = defaultdict(set)  # the students that each name, login or id may mean
        for row in self.rows:
            self._index(row)
        for adjustment in given:
            self._apply(adjustment)
        self.rows = rows.in_order(self.rows)

        self.usual_max: dict[str, float] = {}
        for lab in self.labs:
            self._settle([row for row in self.rows if row.lab == lab], late_penalty)
        for row in self.rows:
            _require_within_points(row)
        self.students = self._totals()

    def _index(self, row: Row) -> None:
        """Remember the row under every name, login and id by which an adjustment may refer to its student."""
        owner = row.result.submission.owner
        self._rows_of[row.student].append(row)
        ways = {names.comparable(row.student), names.comparable(owner.name), owner.canvas_id}
        for place in self.roster.places_of(owner):
            person = self.roster.people[place]
            if not any(names.comparable(group) in ways for group in person.groups):
                ways |= person.spellings | {person.lasting_id}
        for way in ways - {""}:
            self._called[way].add(row.student)

    # Adjustments

    def _apply(self, adjustment: Adjustment) -> None:
        row = self._row_for(adjustment) if adjustment.lab in self.labs else None
        if row is None:
            why = f"nobody's lab {adjustment.lab} is graded yet"
            if adjustment.lab in self.labs:
                near = did_you_mean(adjustment.student, self._rows_of)
                why = f"no student {adjustment.student!r} is on the roster or has handed anything in{near}"
            self.warnings.append(f"{adjustments.NAME}, line {adjustment.line} is not applied: {why}.")
            return
        parts = [part.name for part in row.exercises + row.questions]
        if adjustment.exercise and not row.graded:
            self.warnings.append(f"{adjustments.NAME}, line {adjustment.line} is not applied: no notebook is graded.")
        elif adjustment.exercise and adjustment.exercise not in parts:
            near = did_you_mean(adjustment.exercise, parts)
            raise adjustment.refusal(f"{row.student}'s lab {row.lab} has no {adjustment.exercise[:60]!r}{near}")
        else:
            row.adjustments[adjustment.exercise] = adjustments.merge(row.adjustment(adjustment.exercise), adjustment)

    def _row_for(self, adjustment: Adjustment) -> Row | None:
        """Return the row that an adjustment is about. A student who has handed in nothing gets a new row."""
        meant = {adjustment.student} & self._rows_of.keys()
        meant = meant or self._called.get(names.comparable(adjustment.student), set())
        if len(meant) > 1:  # namesakes, or one student whose files are named in two ways
            meant = {name for name in meant if any(row.lab == adjustment.lab for row in self._rows_of[name])} or meant
        if len(meant) > 1:
            raise adjustment.refusal(f"{adjustment.student!r} may be {' or '.join(sorted(meant))}; write one of those")

        if meant:
            (student,) = meant
            own = self._rows_of[student]
            if of_lab := [row for row in own if row.lab == adjustment.lab]:
                return of_lab[0]  # A graded row comes first.
            owner = own[0].result.submission.owner
            if own[0].result.status != "missing":  # lateness and Moodle's id belong to that other lab
                owner = names.Owner(owner.name, owner.canvas_id, upload=owner.upload)
        else:
            owner = self.roster.owner_called(adjustment.student)
            places = self.roster.places_of(owner)
            if len(places) != 1:
                return None
            student = self.roster.people[places[0]].name
            if student in self._rows_of:  # a namesake
                student = f"{student} ({adjustment.student})"
        nothing = Submission.absent(PurePosixPath(), owner=owner, student=student)
        self.rows.append(Row(Result(nothing, "missing", lab=adjustment.lab, meant_for=adjustment.lab)))
        self._index(self.rows[-1])
        return self.rows[-1]

    def _settle(self, of_lab: list[Row], late_penalty: float) -> None:
        """Give each row what depends on its lab's other rows: marked questions, identical notebooks and the maximum."""
        in_use: set[str] = set()
        for row in of_lab:
            in_use.update(answer.name for answer in row.result.answers if row.adjustment(answer.name).score is not None)
        same_text = defaultdict(list)
        for row in of_lab:
            row.late_penalty = late_penalty
            row.questions_in_use = in_use
            participant = self.roster.participant(row.result.submission.owner)
            row.is_late_in_worksheet = participant is not None and participant.is_late
            if row.result.text_sha256 and row.result.is_attempted:
                same_text[row.result.text_sha256].append(row)
        for twins in same_text.values():
            for row in twins:
                row.identical_to = [other.student for other in twins if other is not row]

        def full_marks(row: Row) -> float:
            return row.result.max_score + sum(a.points for a in row.result.answers if a.name in in_use)

        usual = tidy(statistics.mode(full_marks(row) for row in of_lab if row.graded))
        self.usual_max[of_lab[0].lab] = usual
        for row in of_lab:
            row.usual_max = usual

    # Over the term

    def _totals(self) -> list[Student]:
        """Return each student's totals, best first. A lab with no grade is 0, unless it is excused or an error."""
        on_roster = [Student(person.name, is_on_roster=True) for person in self.roster.people]
        others: dict[str, Student] = {}
        for row in self.rows:
            owners = [on_roster[place] for place in self.roster.places_of(row.result.submission.owner)]
            if not owners:
                owners = [others.setdefault(row.student, Student(row.student, is_on_roster=False))]
            for student in owners:
                known = student.by_lab.setdefault(row.lab, row)
                if _weight(row) > _weight(known):
                    student.by_lab[row.lab] = row

        students = [s for s in on_roster if s.by_lab or s.name != CANVAS_TEST_STUDENT] + list(others.values())
        for student in students:
            for lab in self.labs:
                own = student.by_lab.get(lab)
                if own and own.has_score:
                    student.score = tidy(student.score + own.score)
                    student.max_score = tidy(student.max_score + own.max_score)
                elif not own or own.status not in ("excused", "error"):
                    student.max_score = tidy(student.max_score + self.usual_max[lab])
        return sorted(students, key=lambda student: (-student.percent, student.name.casefold()))

    def missing_in(self, lab: str) -> list[str]:
        """Return the students who have handed in nothing for this lab, and are neither excused nor graded by hand."""
        absent = [s for s in self.students if lab not in s.by_lab or s.by_lab[lab].status == "missing"]
        return sorted((student.name for student in absent), key=str.casefold)


def _weight(row: Row) -> tuple[bool, bool, int]:
    """Rank two rows of one person and lab: an instructor's decision wins, then any grade, then the later download."""
    return row.adjustment().excused or row.adjustment().score is not None, row.has_score, row.result.download


def _require_within_points(row: Row) -> None:
    limits = {part.name: part.points for part in row.exercises + row.questions} | {"": row.max_score}
    for name, adjustment in row.adjustments.items():
        if (adjustment.score_out_of(limits[name]) or 0) > limits[name]:
            raise adjustment.refusal(f"{name or f'lab {row.lab}'} has only {limits[name]:g} points")
