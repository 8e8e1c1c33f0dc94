"""The term's grades: a row for each student and lab, with the instructor's adjustments, and each student's totals."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import PurePosixPath

from labkit.classroom.grading import adjustments, changes, marks, names, rows, students
from labkit.classroom.grading.adjustments import Adjustment
from labkit.classroom.grading.csv_files import tidy
from labkit.classroom.grading.editions import Edition
from labkit.classroom.grading.memory import Memory
from labkit.classroom.grading.results import Result
from labkit.classroom.grading.roster import Roster
from labkit.classroom.grading.rows import Row
from labkit.classroom.grading.students import Student
from labkit.classroom.grading.submissions import Submission
from labkit.errors import did_you_mean


class Gradebook:
    def __init__(self, results: list[Result], given: list[Adjustment], roster: Roster, memory: Memory) -> None:
        """Work out the grades. This updates `memory.marks`, and writes nothing to disk."""
        self.roster = roster
        self.warnings: list[str] = []
        self.students, self.results = students.identify(results, roster, memory.groups)
        self.rows = rows.of(self.results)
        self.labs = sorted({row.lab for row in self.rows if row.graded})
        self._give_each_student_a_row_for_each_lab()
        for row in self.rows:
            if row.lab in self.labs:
                row.edition = Edition(**memory.editions[row.lab])
            row.late_penalty = memory.late_penalty

        self._apply(given)
        for lab in self.labs:
            self._compare([row for row in self.rows if row.lab == lab])
        shown_before = changes.earlier_entries(self.rows, memory.published)
        self.warnings += marks.recall(self.rows, given, memory, shown_before)
        for row in self.rows:
            _require_within_points(row)
        self._add_up()

    def _give_each_student_a_row_for_each_lab(self) -> None:
        by_name = {student.name: student for student in self.students}
        for row in self.rows:
            by_name[row.student].by_lab.setdefault(row.lab, row)  # A graded row comes first.
        for student in self.students:
            for lab in self.labs:
                if lab not in student.by_lab:
                    nothing = Submission.absent(PurePosixPath(), owner=student.owner, student=student.name)
                    student.by_lab[lab] = Row(Result(nothing, "missing", lab=lab, meant_for=lab))
                    self.rows.append(student.by_lab[lab])
        for row in self.rows:
            row.person = by_name[row.student].owner
        self.rows = rows.in_order(self.rows)

    # Adjustments

    def _apply(self, given: list[Adjustment]) -> None:
        """Give each row its adjustments. A line about one member of a group wins over a line about the group."""
        for lab, count in Counter(line.lab for line in given if line.lab not in self.labs).items():
            self.warnings.append(
                f"{count} line(s) of {adjustments.NAME} are not applied, because nobody's lab {lab} is graded yet."
            )

        of_groups: dict[Row, dict[str, Adjustment]] = defaultdict(dict)
        for adjustment in given:
            if adjustment.lab not in self.labs:
                continue
            members = self._rows_of_group(adjustment)
            for row in members or self._rows_of_student(adjustment):
                if self._fits(adjustment, row):
                    found = of_groups[row] if members else row.adjustments
                    part = adjustment.exercise
                    found[part] = adjustments.merge(found.get(part, Adjustment()), adjustment)
        for row, of_group in of_groups.items():
            for part, adjustment in of_group.items():
                own = row.adjustment(part)
                if own.score is not None or own.excused:
                    adjustment = replace(adjustment, score=None, out_of=None, excused=False)
                row.adjustments[part] = adjustments.merge(own, adjustment)

    def _rows_of_group(self, adjustment: Adjustment) -> list[Row]:
        meant = names.comparable(adjustment.student)
        in_groups = [row for row in self.rows if row.result.group and row.lab == adjustment.lab]
        return [row for row in in_groups if names.comparable(row.result.group) == meant]

    def _rows_of_student(self, adjustment: Adjustment) -> list[Row]:
        """Return the one row that an adjustment is about. If there is none, warn, and return no row."""
        meant = [student for student in self.students if student.name == adjustment.student]
        if not meant and (spelling := names.comparable(adjustment.student)):
            meant = [student for student in self.students if spelling in student.called]
        found = [student.by_lab[adjustment.lab] for student in meant]
        found = [row for row in found if row.result.status != "missing"] or found
        if len(found) > 1:
            namesakes = " or ".join(sorted(row.student for row in found))
            raise adjustment.refusal(f"{adjustment.student!r} may be {namesakes}; write one of those")
        if not found:
            near = did_you_mean(adjustment.student, [student.name for student in self.students])
            self._skip(
                adjustment, f"no student {adjustment.student!r} is on the roster or has handed anything in{near}"
            )
        return found

    def _fits(self, adjustment: Adjustment, row: Row) -> bool:
        """Return whether the row has the exercise that the adjustment names. Refuse a name that is misspelt."""
        parts = [part.name for part in row.exercises + row.questions]
        if not adjustment.exercise or adjustment.exercise in parts:
            return True
        if not row.graded:
            self._skip(adjustment, f"{row.student} has no graded notebook of lab {row.lab}")
        elif adjustment.exercise in row.result.names:
            self._skip(adjustment, f"{adjustment.exercise} is not in the edition that was assigned")
        else:
            near = did_you_mean(adjustment.exercise, parts)
            raise adjustment.refusal(f"{row.student}'s lab {row.lab} has no {adjustment.exercise[:60]!r}{near}")
        return False

    def _skip(self, adjustment: Adjustment, why: str) -> None:
        self.warnings.append(f"{adjustments.NAME}, line {adjustment.line} is not applied: {why}.")

    # Over the class

    def _compare(self, of_lab: list[Row]) -> None:
        """Give each row what depends on its lab's other rows: the marked questions, and the identical notebooks."""
        in_use: set[str] = set()
        for row in of_lab:
            in_use.update(answer.name for answer in row.answers if row.adjustment(answer.name).score is not None)
        same_text = defaultdict(list)
        for row in of_lab:
            row.questions_in_use = in_use
            participant = self.roster.participant(row.result.submission.owner)
            row.is_late_in_worksheet = row.has_file and participant is not None and participant.is_late
            if row.result.text_sha256 and row.result.is_attempted:
                same_text[row.result.text_sha256].append(row)
        for twins in same_text.values():
            for row in twins:
                row.identical_to = [other.student for other in twins if other.author != row.author]

    def _add_up(self) -> None:
        """Give each student their totals, and put the best first. A lab with no grade is 0, unless it is excused."""
        for student in self.students:
            for lab in self.labs:
                row = student.by_lab[lab]
                if row.has_score:
                    student.score = tidy(student.score + row.score)
                if row.status not in ("excused", "error"):
                    student.max_score = tidy(student.max_score + row.max_score)
        self.students.sort(key=_rank)

    def missing_in(self, lab: str) -> list[str]:
        """Return the students who have handed in nothing for this lab, and are neither excused nor graded by hand."""
        return [row.student for row in self.rows if row.lab == lab and row.status == "missing"]


def _rank(student: Student) -> tuple[float, str]:
    return -student.percent, student.name.casefold()


def _require_within_points(row: Row) -> None:
    limits = {part.name: part.points for part in row.exercises + row.questions} | {"": row.max_score}
    for name, adjustment in row.adjustments.items():
        if adjustment.out_of is None and (adjustment.score or 0) > limits[name]:
            raise adjustment.refusal(f"{name or f'lab {row.lab}'} has only {limits[name]:g} points")
