"""The edition of a lab that was assigned. All the students of a term are marked out of its exercises and points."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from labkit.classroom.grading.results import Result


@dataclass(frozen=True)
class Edition:
    exercises: dict[str, float]  # the points of each, in the order of the lab
    questions: dict[str, float]
    download: int = 0  # the download that settled it. It is 0 if the instructor did
    is_settled: bool = True  # One student's notebook is too little to settle it.

    @property
    def names(self) -> frozenset[str]:
        return frozenset([*self.exercises, *self.questions])

    @classmethod
    def of(cls, result: Result, only: Collection[str], download: int = 0, is_settled: bool = True) -> Edition:
        """Return the edition that has `only` these exercises and questions, with their points in this result."""
        exercises = {v.exercise: result.points_of(v) for v in result.verdicts if v.exercise in only}
        questions = {answer.name: answer.points for answer in result.answers if answer.name in only}
        return cls(exercises, questions, download, is_settled)


def assigned(graded: list[Result], known: Edition | None) -> Edition:
    """Return the assigned edition of one lab, given its graded results and what the folder remembers.

    It is the edition that most students were handed. If there is no such edition, it is that of this labkit.
    """
    last_download = max(result.download for result in graded)
    if known and known.is_settled and known.download <= last_download:  # Its download has not been taken back.
        return known
    first_notebooks = _first_of_each_student(graded)
    is_settled = len(first_notebooks) > 1
    typical = _held_by_most(first_notebooks)
    if known and not known.is_settled and (typical is None or typical.asked == known.names):
        return Edition(known.exercises, known.questions, last_download, is_settled)
    if typical:
        return Edition.of(typical, typical.asked, last_download, is_settled)
    newest = max(graded, key=lambda result: result.download)
    return Edition.of(newest, newest.names, last_download, is_settled)


def seems_wrong(edition: Edition, graded: list[Result]) -> bool:
    """Return whether most students were handed another edition than the one that they are marked out of."""
    typical = _held_by_most(_first_of_each_student(graded))
    return typical is not None and typical.asked != edition.names and edition.download > 0


def _first_of_each_student(graded: list[Result]) -> list[Result]:
    """A later notebook may have been through `labkit update`, so only the first shows what was handed out."""
    first: dict[str, Result] = {}
    for result in sorted(graded, key=lambda result: result.download):
        first.setdefault(result.submission.student, result)
    return list(first.values())


def _held_by_most(notebooks: list[Result]) -> Result | None:
    """Return a notebook of the edition that more than half of these have, and at least two."""
    by_edition = defaultdict(list)
    for result in notebooks:
        by_edition[result.asked].append(result)
    commonest = max(by_edition.values(), key=len)
    return commonest[-1] if len(commonest) > max(1, len(notebooks) / 2) else None
