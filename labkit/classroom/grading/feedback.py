"""Decide what a student's feedback page says."""

from __future__ import annotations

from dataclasses import dataclass, field

from labkit import labs
from labkit.checks.verdicts import Verdict
from labkit.classroom.grading import adjustments, names
from labkit.classroom.grading.rows import Part, Row

_RESUBMIT = "Run `labkit grade` on that file yourself, to see that it can be read, and then hand it in again."
_WHAT_TO_DO = {
    "unreadable": f"Open your notebook in JupyterLab, save it, and download it as a .ipynb file. {_RESUBMIT}",
    "not a notebook": f"Hand in the .ipynb file itself, and not an export or a picture of it. {_RESUBMIT}",
    "unrecognised": f"Hand in the lab's own notebook, with your answers under the names that it gives them. {_RESUBMIT}",
    "other lab": "This is another lab's notebook. Hand in the one that was asked for.",
    "error": "You need not do anything. The grading machine failed, and your notebook will be graded again.",
    "missing": "No notebook of yours has been graded for this lab. If you did hand it in, tell your instructor.",
}


@dataclass
class Mistake:
    """One mistake, with every case that it made fail."""

    explanation: str  # from the first of those cases
    printed: str
    is_an_error: bool  # The code raised an exception.
    cases: list[str] = field(default_factory=list)
    shown_under: str = ""  # an earlier exercise with the same error, if there is one


@dataclass
class Exercise:
    part: Part
    verdict: Verdict
    outcome: str  # in a few words, for the table at the top
    mistakes: list[Mistake]


def path_of(row: Row) -> str:
    """Return the path of the row's feedback page, relative to the grading folder."""
    if row.graded or row.adjustments or not row.has_file:
        lab = labs.everything().get(row.lab)  # The folder may hold grades of a lab that is no longer installed.
        stem = lab.name if lab else f"{row.lab}_lab"
    else:
        file = names.folder_name(str(row.result.submission.path))
        stem = f"not-graded-{row.lab}-{file}" if row.lab else f"not-graded-{file}"
    return f"students/{names.folder_name(row.student)}/{stem}.html"


def what_to_do(row: Row) -> str | None:
    return _WHAT_TO_DO.get(row.damaged[-1].status if row.damaged else row.status)


def remarks(row: Row) -> list[str]:
    """Return the row's flags and notes as sentences. The notes already explain the flags that are not named here."""
    flags = row.flags
    override = row.adjustment()
    found = []
    if "late" in flags:
        found.append("This was handed in late.")
    if "extension" in flags:
        until = "" if override.extension.lower() in adjustments.YES else f": {override.extension}"
        found.append(f"You have an extension{until}. Nothing is taken off for lateness.")
    if "other-assignment" in flags:
        found.append("This notebook was handed in together with other labs.")
    if override.score is not None:
        found.append("Your instructor has set the score.")
        if override.out_of not in (None, 100, row.max_score):
            found[-1] += f" It was given as {override.score:g} of {override.out_of:g}, and keeps that worth."
        if row.graded:
            points = sum(part.points for part in row.exercises)
            found[-1] += f" The checks of your code alone gave {row.checks_score} of {points:g}."
    if "" in row.old_marks:
        found.append("That score was given before you handed in this notebook.")
    if "unmarked" in flags:
        found.append("Some of your written answers are not marked yet, so they are not in this score.")
    found += [f"One exercise is not checked yet, because the grading machine lacks {name}." for name in row.lacks]
    return [*found, row.notes] if row.notes else found


def exercises(row: Row) -> list[Exercise]:
    found = []
    first_seen_in: dict[str, str] = {}  # the exercise in which each error was first shown. A helper can stop several
    for verdict, part in zip(row.verdicts, row.exercises, strict=True):
        mistakes = _mistakes(verdict)
        for mistake in mistakes:
            if mistake.is_an_error and first_seen_in.setdefault(mistake.explanation, part.name) != part.name:
                mistake.shown_under = first_seen_in[mistake.explanation]
        found.append(Exercise(part, verdict, _outcome(row, verdict, part), mistakes))
    return found


def _outcome(row: Row, verdict: Verdict, part: Part) -> str:
    if part.score is None:
        return "Excused."
    if row.adjustment(part.name).score is not None:
        is_old = part.name in row.old_marks
        return (
            "Your instructor set this score for an earlier notebook." if is_old else "Your instructor set this score."
        )
    if verdict.lacks:
        return "Not checked yet."
    if not verdict.attempted:
        return "Not attempted."
    return "Every case passes." if verdict.passed else f"{verdict.score} of {len(verdict.cases)} cases pass."


def _mistakes(verdict: Verdict) -> list[Mistake]:
    """Group the failed cases. Two cases have the same mistake if their hints differ only in numbers."""
    found: dict[str, Mistake] = {}
    for case in verdict.failures if verdict.attempted else []:
        same = case.mistake_without_numbers
        found.setdefault(same, Mistake(case.hint, case.printed.strip(), case.kind == "exception"))
        found[same].cases.append(case.name)
    return list(found.values())
