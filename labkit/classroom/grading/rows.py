"""One student's grade in one lab: the notebook that counts, and the instructor's adjustments to it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

import labkit
from labkit.checks.verdicts import Verdict
from labkit.classroom.grading import written
from labkit.classroom.grading.adjustments import Adjustment
from labkit.classroom.grading.csv_files import tidy
from labkit.classroom.grading.editions import Edition
from labkit.classroom.grading.names import Owner
from labkit.classroom.grading.results import Result

LISTED = 3  # A note names this many files, and only counts the rest.


@dataclass(frozen=True)
class Part:
    """An exercise or a review question."""

    name: str
    score: float | None  # None if the part is not in the total
    points: float
    note: str


@dataclass(eq=False)
class Row:
    result: Result
    earlier: list[Result] = field(default_factory=list)  # the same student's other notebooks for the same lab
    damaged: list[Result] = field(default_factory=list)  # later ones that could not be graded
    extras: list[Result] = field(default_factory=list)  # files beside it that are not notebooks
    adjustments: dict[str, Adjustment] = field(default_factory=dict)  # by exercise, and "" for the whole lab
    late_penalty: float = 0  # in percent of the score
    questions_in_use: set[str] = field(default_factory=set)  # those that the instructor has begun to mark
    edition: Edition = field(default_factory=lambda: Edition({}, {}))  # the one that was assigned
    person: Owner = field(default_factory=lambda: Owner(""))  # the student, as the roster knows them
    identical_to: list[str] = field(default_factory=list)
    is_late_in_worksheet: bool = False
    old_marks: list[str] = field(default_factory=list)  # parts whose score was given to an earlier notebook

    @property
    def student(self) -> str:
        return self.result.submission.student

    @property
    def author(self) -> str:
        """Return the name of whoever wrote the notebook, which may be a group."""
        return self.result.group or self.student

    @property
    def filed_as(self) -> list[str]:
        """Return the names under which the row's files were handed in."""
        results = [self.result, *self.earlier, *self.damaged, *self.extras]
        return sorted({result.filed_as for result in results if result.meant_for == self.lab} - {""})

    @property
    def has_file(self) -> bool:
        return self.result.status != "missing"

    @property
    def lab(self) -> str:
        return self.result.meant_for or self.result.lab

    @property
    def graded(self) -> bool:
        return self.result.is_graded

    def adjustment(self, exercise: str = "") -> Adjustment:
        return self.adjustments.get(exercise, Adjustment())

    @property
    def status(self) -> str:
        if self.graded and not self.verdicts and self.adjustment().score is None and not self.adjustment().excused:
            return "error"  # This labkit can check none of the exercises that were assigned.
        has_nothing_left = self.graded and all(part.score is None for part in self.exercises + self.questions)
        if self.adjustment().excused or (has_nothing_left and self.adjustment().score is None):
            return "excused"
        return "graded" if self.adjustment().score is not None else self.result.status

    @property
    def has_score(self) -> bool:
        return self.status == "graded"

    # The score

    def _part(self, name: str, score: float | None, points: float) -> Part:
        adjustment = self.adjustment(name)
        if adjustment.score is not None or adjustment.excused:
            score = adjustment.score_out_of(points)
        return Part(name, None if score is None else tidy(score), tidy(points), adjustment.note)

    @property
    def scale(self) -> Edition:
        """Return the exercises, questions and points that this row is marked out of."""
        return Edition.of(self.result, self.result.names) if self.result.has_own_scale else self.edition

    @property
    def verdicts(self) -> list[Verdict]:
        return [verdict for verdict in self.result.verdicts if verdict.exercise in self.scale.exercises]

    @property
    def answers(self) -> list[written.Answer]:
        return [answer for answer in self.result.answers if answer.name in self.scale.questions]

    def _checked_score(self, verdict: Verdict) -> float:
        return self.scale.exercises[verdict.exercise] * verdict.score / len(verdict.cases)

    @property
    def checks_score(self) -> float:
        """Return the score that the checks gave, before any adjustment."""
        return tidy(sum(map(self._checked_score, self.verdicts)))

    @property
    def exercises(self) -> list[Part]:
        return [self._part(v.exercise, self._checked_score(v), self.scale.exercises[v.exercise]) for v in self.verdicts]

    @property
    def questions(self) -> list[Part]:
        """Return the review questions. One counts when it has a mark, or when it is blank and others have marks."""
        parts = []
        for answer in self.answers:
            is_missed = answer.text == "" and answer.name in self.questions_in_use
            parts.append(self._part(answer.name, 0 if is_missed else None, self.scale.questions[answer.name]))
        return parts

    @property
    def max_score(self) -> float:
        if self.graded:
            return tidy(sum(part.points for part in self.exercises + self.questions if part.score is not None))
        in_use = [points for name, points in self.edition.questions.items() if name in self.questions_in_use]
        return tidy(sum(self.edition.exercises.values()) + sum(in_use))

    @property
    def is_late(self) -> bool:
        return self.result.submission.owner.late or self.is_late_in_worksheet or self.adjustment().late

    @property
    def penalty(self) -> float:
        """Return the late penalty in percent. A score that the instructor has set for the whole lab has none."""
        is_spared = self.adjustment().extension or self.adjustment().score is not None
        return self.late_penalty if self.is_late and not is_spared else 0

    @property
    def score(self) -> float:
        override = self.adjustment().score_out_of(self.max_score)
        if override is not None:
            return tidy(override)
        earned = sum(part.score or 0 for part in self.exercises + self.questions)
        return tidy(earned * (1 - self.penalty / 100))

    @property
    def share(self) -> float:
        if not self.max_score:
            return 1.0
        override = self.adjustment().score_out_of(self.max_score)  # It is not rounded, so it keeps its exact worth.
        return (self.score if override is None else override) / self.max_score

    # What to know about it

    @property
    def unmarked(self) -> list[str]:
        waiting = [part.name for part in self.questions if part.score is None]
        return [name for name in waiting if not self.adjustment(name).excused]

    @property
    def lacks(self) -> list[str]:
        """Return the missing libraries that kept an exercise from being checked. That exercise's zero means nothing."""
        decided = {name for name, given in self.adjustments.items() if given.score is not None or given.excused}
        if "" in decided:
            return []
        return sorted({v.lacks for v in self.verdicts if v.lacks and v.exercise not in decided})

    @property
    def has_fault(self) -> bool:
        """Return whether the grading machine has kept the student's latest work from being graded in full."""
        statuses = [self.status, *(result.status for result in self.damaged)]
        return "error" in statuses or bool(self.lacks)

    @property
    def not_handed(self) -> list[str]:
        """Return the exercises and questions that were assigned, but that this notebook's edition did not have."""
        return [name for name in self.result.unasked if name in self.scale.names]

    @property
    def not_assigned(self) -> list[str]:
        """Return the exercises that the student has answered, but that the assigned edition does not have."""
        return [v.exercise for v in self.result.verdicts if v.attempted and v.exercise not in self.scale.exercises]

    @property
    def flags(self) -> list[str]:
        is_other_edition = self.graded and (bool(self.not_handed) or self.result.names < self.edition.names)
        is_flagged = {
            "late": self.is_late,
            "extension": self.adjustment().extension,
            "repeat": self.earlier,
            "damaged-resubmission": self.damaged,
            f"edition-{self.result.edition}": self.result.edition != labkit.__version__,
            "other-version": is_other_edition and self.result.edition == labkit.__version__,
            "other-assignment": self.graded and self.result.came_with_other_labs,
            "adjusted": any(
                self.adjustment(name).score is not None for name in ["", *(p.name for p in self.exercises)]
            ),
            "old-mark": self.old_marks,
            "unmarked": self.has_score and self.questions_in_use.intersection(self.unmarked),
        }
        return [flag for flag, is_on in is_flagged.items() if is_on] + [f"unchecked-without-{x}" for x in self.lacks]

    @property
    def notes(self) -> str:
        """Return the notes on this grade. The student reads them too, so they name no other student."""
        notes = [self.result.reason]
        if self.adjustment().note:
            notes.append(f"The instructor's note: {self.adjustment().note}")
        if self.result.group:
            notes.append(f"The group {self.result.group} handed this in.")
        if self.not_handed:
            notes.append(
                f"This notebook is of an older edition than the one that was assigned, and did not have "
                f"{', '.join(self.not_handed)}. `labkit update` adds what is missing, and keeps the answers."
            )
        if self.not_assigned:
            notes.append(
                f"{', '.join(self.not_assigned)} is not in the edition that was assigned, so it is not counted."
            )
        if self.graded and (unknown := sorted(self.scale.exercises.keys() - self.result.names)):
            notes.append(f"{', '.join(unknown)} is left out, because the labkit that graded this has no check for it.")
        if self.penalty and self.has_score:
            notes.append(f"{self.penalty:g}% is taken off for lateness.")
        if self.damaged:
            latest = self.damaged[-1]
            notes.append(f"The later {_short(latest)} could not be graded, so this grade stands. {latest.reason}")
        for old in self.earlier[-LISTED:]:
            notes.append(f"Counts in place of {_short(old)}, whose checks scored {old.score}.")
        notes += [extra.reason[:200] for extra in self.extras[:LISTED]]
        if more := max(0, len(self.earlier) - LISTED) + max(0, len(self.extras) - LISTED):
            notes.append(f"{more} more files were not graded, or do not count.")
        return " ".join(filter(None, notes))


def _short(result: Result) -> str:
    path = str(result.submission.path)
    return path if len(path) <= 120 else f"...{path[-120:]}"


def of(results: list[Result]) -> list[Row]:
    """Group results into rows. A student's latest notebook for a lab counts, unless only an earlier one has work."""
    attempts = defaultdict(list)
    for result in results:
        if result.is_graded:
            attempts[result.submission.student, result.lab].append(result)
    graded = {}
    for key, own in attempts.items():
        *earlier, counting = sorted(_in_order(own), key=lambda result: result.is_attempted)
        graded[key] = Row(counting, earlier)

    by_student = defaultdict(list)
    for row in graded.values():
        by_student[row.student].append(row)
    failed = [result for result in results if result.status not in ("graded", "ignored")]
    for result in sorted(failed, key=lambda result: (result.status == "not a notebook", -result.download)):
        own_rows = by_student[result.submission.student]
        if not _belongs_to_a_row(result, own_rows):
            own_rows.append(Row(result))
    return in_order([row for own_rows in by_student.values() for row in own_rows])


def in_order(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: (row.student.casefold(), row.lab or "~", not row.graded))


def _in_order(results: list[Result]) -> list[Result]:
    """Sort from first to last: by Canvas's upload numbers, then by download, and only then by the files' times."""
    all_numbered = all(result.submission.owner.upload for result in results)

    def time_of(result: Result) -> tuple[object, ...]:
        file = result.submission
        upload = file.owner.upload if all_numbered else 0
        return upload, result.download, file.modified, -len(file.path.parts), len(file.path.name), file.path

    return sorted(results, key=time_of)


def _belongs_to_a_row(failed: Result, own_rows: list[Row]) -> bool:
    """Attach a file that was not graded to one of the student's rows. Return False if it needs a row of its own."""
    beside = []  # the student's rows that have a file from the same download
    for row in own_rows:
        if any(result.download == failed.download for result in (row.result, *row.earlier, *row.damaged)):
            beside.append(row)
    came_along = failed.status == "other lab" and any(row.graded for row in beside)
    if beside and (failed.status == "not a notebook" or came_along or sum(not row.graded for row in beside) >= LISTED):
        beside[0].extras.append(failed)
        return True
    for row in own_rows:
        is_same_lab = bool(failed.meant_for) and row.lab == failed.meant_for
        has_same_name = row.result.submission.path == failed.submission.path
        is_mended = row.result.download > failed.download and _in_order([failed, row.result])[-1] is row.result
        if is_mended and (is_same_lab or has_same_name or not failed.meant_for):
            return True
        if row.graded and is_same_lab and failed.status != "other lab":
            if _in_order([failed, row.result])[-1] is failed:
                row.damaged.append(failed)
            else:
                row.extras.append(failed)
            return True
    return False
