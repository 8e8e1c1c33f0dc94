"""One row for each student and lab, and a list that accounts for every file."""

from __future__ import annotations

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from labkit import editions, formats
from labkit.grading.batch import Result


@dataclass
class Row:
    result: Result
    earlier: list[Result] = field(default_factory=list)  # the same student's other files for the same lab
    extras: list[Result] = field(default_factory=list)  # files beside it that are not notebooks

    @property
    def student(self) -> str:
        return self.result.submission.student

    @property
    def graded(self) -> bool:
        return self.result.status == "graded"

    @property
    def flags(self) -> list[str]:
        flags = []
        if self.result.submission.owner.late:
            flags.append("late")
        if self.earlier:
            flags.append("repeat")
        if self.result.edition != editions.CURRENT:
            flags.append(f"edition-{self.result.edition}")  # it was graded on other exercises than today's
        # Such exercises score nothing until they are graded on a machine that has the library.
        flags += sorted({f"unchecked-without-{v.lacks}" for v in self.result.verdicts if v.lacks})
        return flags

    @property
    def notes(self) -> str:
        notes = [self.result.reason]
        notes += [f"Counts in place of {old.submission.path}, which scored {old.score}." for old in self.earlier]
        return " ".join([*notes, *(extra.reason for extra in self.extras)]).strip()


def rows(results: list[Result]) -> list[Row]:
    """Of several notebooks for one lab the latest counts, unless it is untouched and another is not."""
    graded = defaultdict(list)
    for result in results:
        if result.status == "graded":
            graded[result.submission.student, result.lab].append(result)
    found = []
    for attempts in graded.values():
        attempts.sort(key=_recency)
        found.append(Row(attempts[-1], attempts[:-1]))
    first = {row.student: row for row in reversed(found)}
    for result in sorted(results, key=lambda result: result.status == "not a notebook"):
        student = result.submission.student
        if result.status == "not a notebook" and student in first:
            first[student].extras.append(result)
        elif result.status not in ("graded", "ignored"):
            found.append(Row(result))
            first.setdefault(student, found[-1])
    return sorted(found, key=lambda row: (row.student.casefold(), not row.graded, row.result.lab))


def _recency(result: Result) -> tuple[object, ...]:
    file = result.submission
    return any(v.attempted for v in result.verdicts), file.owner.upload, file.modified, len(file.path.name), file.path


def gradebook(found: list[Row]) -> str:
    by_lab = sorted(found, key=lambda row: row.result.lab)
    exercises = list(dict.fromkeys(verdict.exercise for row in by_lab for verdict in row.result.verdicts))
    header = ["student", "lab", "score", "max_score", "status", *exercises]
    header += ["flags", "notes", "lms_id", "file", "format_version"]
    table: list[Sequence[object]] = [header]
    for row in found:
        result, file = row.result, row.result.submission
        scores = {verdict.exercise: verdict.score for verdict in result.verdicts}
        totals = [result.score, result.max_score] if row.graded else ["", ""]
        by_exercise = [scores.get(exercise, "") for exercise in exercises]
        about = [" ".join(row.flags), row.notes, file.owner.lms_id, file.path, formats.GRADEBOOK]
        table.append([row.student, result.lab, *totals, result.status, *by_exercise, *about])
    return to_csv(table)


def file_list(results: list[Result], found: list[Row]) -> str:
    replaced = {id(old): row.result.submission.path for row in found for old in row.earlier}
    table: list[Sequence[object]] = [["file", "student", "lab", "status", "reason"]]
    for r in results:
        fate = ("replaced", f"{replaced[id(r)]} counts in its place.") if id(r) in replaced else (r.status, r.reason)
        table.append([r.submission.path, r.submission.student, r.lab, *fate])
    return to_csv(table)


def as_text(value: object) -> str:
    """A spreadsheet would run a cell that starts with = + - or @; an apostrophe keeps it text."""
    text = str(value).replace("\0", "")
    formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return "'" + text if formula and not re.fullmatch(r"-|-?\d+([.,]\d+)?", text) else text


def to_csv(table: Iterable[Iterable[object]], delimiter: str = ",") -> str:
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([as_text(value) for value in row] for row in table)
    return file.getvalue()
