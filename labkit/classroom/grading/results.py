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
    is_other_version: bool = False  # the instructor has added an exercise since it was handed out
    points: dict[str, float] = field(default_factory=dict)  # of the exercises that have a weight of their own
    answers: list[written.Answer] = field(default_factory=list)
    text_sha256: str = ""

    # Its place in the term
    download: int = 0  # the number of the download that it came in, from 1
    source: str = ""  # the folder or zip that it came in
    meant_for: str = ""  # the lab that it was handed in for, as far as can be told

    def take(self, record: dict[str, Any]) -> Result:
        """Fill in this result from a stored record, and return it."""
        self.status = record["status"]
        for name in ("reason", "lab", "edition", "is_other_version", "points", "text_sha256"):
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
