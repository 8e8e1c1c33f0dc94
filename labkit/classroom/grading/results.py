"""The result of grading one file that was handed in."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import labkit
from labkit.checks.verdicts import Verdict
from labkit.classroom.grading import written
from labkit.classroom.grading.csv_files import tidy
from labkit.classroom.grading.submissions import Submission


@dataclass(eq=False)
class Result:
    submission: Submission
    status: str  # graded, unreadable, unrecognised, other lab, error, not a notebook, ignored or missing
    reason: str = ""
    lab: str = ""
    verdicts: list[Verdict] = field(default_factory=list)
    key: str = ""  # of its record
    sha256: str = ""  # of the file
    fresh: bool = False  # True if it was graded in this run, and not read from a record

    # From its record
    edition: str = labkit.__version__  # the version of labkit that built the notebook
    unasked: list[str] = field(default_factory=list)  # the exercises and questions that its edition did not have
    points: dict[str, float] = field(default_factory=dict)  # of the exercises that have a weight of their own
    answers: list[written.Answer] = field(default_factory=list)
    text_sha256: str = ""

    # Its place in the term
    download: int = 0  # the number of the download that it came in, from 1
    source: str = ""  # the folder or zip that it came in
    meant_for: str = ""  # the lab that it was handed in for, as far as can be told
    came_with_other_labs: bool = False  # so the LMS cannot say whether it was late
    has_own_scale: bool = False  # Its grade was stored before the folder knew the assigned edition, and is kept.

    # In a gradebook, where `submission.student` is the roster's name
    filed_as: str = ""  # the student's name according to the file
    group: str = ""  # the group that handed it in, if any

    def take(self, record: dict[str, Any]) -> Result:
        """Fill in this result from a stored record, and return it."""
        self.status = record["status"]
        for name in ("reason", "lab", "edition", "unasked", "points", "text_sha256"):
            setattr(self, name, record.get(name, getattr(self, name)))
        self.verdicts = [Verdict.from_dict(verdict) for verdict in record.get("verdicts", ())]
        self.answers = [written.Answer(**answer) for answer in record.get("answers", ())]
        return self

    @property
    def is_graded(self) -> bool:
        return self.status == "graded"

    @property
    def is_attempted(self) -> bool:
        return any(verdict.attempted for verdict in self.verdicts)

    @property
    def names(self) -> frozenset[str]:
        """Return the names of the exercises and the review questions that the grader looked for."""
        return frozenset([verdict.exercise for verdict in self.verdicts] + [answer.name for answer in self.answers])

    @property
    def asked(self) -> frozenset[str]:
        """Return the names of the exercises and the review questions that the student was handed."""
        return self.names.difference(self.unasked)

    def points_of(self, verdict: Verdict) -> float:
        return self.points.get(verdict.exercise, len(verdict.cases))

    def score_of(self, verdict: Verdict) -> float:
        return self.points_of(verdict) * verdict.score / len(verdict.cases)

    @property
    def score(self) -> float:
        """Return the score that the checks gave, before any adjustment."""
        return tidy(sum(map(self.score_of, self.verdicts)))

    @property
    def max_score(self) -> float:
        return tidy(sum(map(self.points_of, self.verdicts)))


def error_record(cause: str) -> dict[str, Any]:
    return {"status": "error", "reason": f"A fault of the grading machine ({cause[:300]}). The next run tries again."}
