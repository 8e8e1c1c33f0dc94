"""The HTML pages: feedback for each student, and for the instructor an overview and a page for each review question."""

from __future__ import annotations

import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import jinja2

import labkit
from labkit import labs
from labkit.checks.verdicts import Verdict
from labkit.classroom.grading import feedback, references, rendering
from labkit.classroom.grading.gradebook import Gradebook
from labkit.classroom.grading.rows import Row


@functools.cache
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader("labkit.classroom.grading")
    found = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    found.filters.update(link=lambda row: quote(feedback.path_of(row)), prose=rendering.prose, words=rendering.words)
    return found


def feedback_page(row: Row) -> str:
    page = _templates().get_template("feedback.html")
    return page.render(
        row=row, remarks=feedback.remarks(row), exercises=feedback.exercises(row), to_do=feedback.what_to_do(row)
    )


def questions(book: Gradebook) -> Iterator[tuple[str, str]]:
    """Yield the path and the page of each review question. The page shows the model answer and every student's."""
    answers: dict[tuple[str, str], dict[str, Any]] = defaultdict(dict)
    for row in book.rows:
        for answer, part in zip(row.answers, row.questions, strict=True):
            answers[row.lab, answer.name].setdefault(row.author, (row, answer, part))  # A group is shown once.
    page = _templates().get_template("question.html")
    for (lab, name), found in answers.items():
        model = references.answers(lab).get(name)
        yield _question_path(lab, name), page.render(lab=lab, name=name, answers=list(found.values()), model=model)


def _question_path(lab: str, name: str) -> str:
    return f"questions/{lab}_{name}.html"


def _mistake(verdict: Verdict) -> str:
    """Return the words by which the overview groups the students who made the same mistake."""
    case = verdict.failures[0]
    first_line = (case.mistake or case.hint).partition("\n")[0]
    return first_line.removesuffix(":")[:240]


def overview(book: Gradebook, seed: int) -> str:
    sections = [_section(book, lab) for lab in book.labs]
    ungraded = [row for row in book.rows if row.status not in ("graded", "excused", "missing")]
    return _templates().get_template("overview.html").render(book=book, sections=sections, ungraded=ungraded, seed=seed)


def _title(number: str) -> str:
    lab = labs.everything().get(number)
    return f"Lab {number}: {lab.topic.replace('_', ' ')}" if lab else f"Lab {number}"


def _section(book: Gradebook, lab: str) -> dict[str, Any]:
    """Return what the overview shows about one lab."""
    rows = [row for row in book.rows if row.lab == lab and row.status in ("graded", "excused")]
    scored = sorted((row for row in rows if row.has_score), key=lambda row: -row.share)
    tenths = [min(9, math.floor(10 * row.share)) for row in scored]

    verdicts = defaultdict(list)
    mistakes = defaultdict(list)
    waiting: dict[str, int] = {}
    for row in scored:
        for verdict in row.verdicts:
            verdicts[verdict.exercise].append(verdict)
            if verdict.attempted and not verdict.passed:
                mistakes[verdict.exercise, _mistake(verdict)].append(row)
        for answer in row.answers:
            waiting.setdefault(answer.name, 0)
            if answer.text != "" and answer.name in row.unmarked:
                waiting[answer.name] += 1
    return {
        "lab": lab,
        "title": _title(lab),
        "rows": scored + [row for row in rows if not row.has_score],
        "count": len(scored),
        "median": round(100 * statistics.median([row.share for row in scored] or [0])),
        "histogram": [tenths.count(tenth) for tenth in range(10)],
        "assigned": rows[0].edition if rows else None,
        "editions": sorted({row.result.edition for row in scored} - {labkit.__version__}),
        "exercises": [
            (name, len(found), sum(v.passed for v in found), sum(not v.attempted for v in found))
            for name, found in verdicts.items()
        ],
        "mistakes": sorted(mistakes.items(), key=lambda item: -len(item[1]))[:10],
        "identical": sorted({tuple(sorted([row.student, *row.identical_to])) for row in rows if row.identical_to}),
        "missing": book.missing_in(lab),
        "questions": [(name, quote(_question_path(lab, name)), count) for name, count in waiting.items()],
    }
