"""The HTML pages: feedback for each student, and for the instructor an overview and a page for each review question."""

from __future__ import annotations

import functools
import math
import statistics
from collections import defaultdict
from typing import Any
from urllib.parse import quote

import jinja2
from markdown_it import MarkdownIt
from markupsafe import Markup

import labkit
from labkit import labs
from labkit.checks.verdicts import Verdict
from labkit.classroom.grading import names, written
from labkit.classroom.grading.gradebook import Gradebook
from labkit.classroom.grading.rows import Row

_RESUBMIT = "Run `labkit grade` on that file yourself, to see that it can be read, and then hand it in again."
WHAT_TO_DO = {
    "unreadable": f"Open your notebook in JupyterLab, save it, and download it as a .ipynb file. {_RESUBMIT}",
    "not a notebook": f"Hand in the .ipynb file itself, and not an export or a picture of it. {_RESUBMIT}",
    "unrecognised": f"Hand in the lab's own notebook, with your answers under the names that it gives them. {_RESUBMIT}",
    "other lab": "This is another lab's notebook. Hand in the one that was asked for.",
    "error": "You need not do anything. The grading machine failed, and your notebook will be graded again.",
    "missing": "No notebook of yours has been graded for this lab. If you did hand it in, tell your instructor.",
}


@functools.cache
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader("labkit.classroom.grading")
    found = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    found.filters.update(link=lambda row: quote(feedback_path(row)), prose=_prose)
    return found


def _prose(markdown: str) -> Markup:
    """Render the course's own Markdown. A student's text is never rendered, and is shown only as text."""
    # Formulas are shown as they are written, so their backslashes must stay.
    return Markup(MarkdownIt("commonmark", {"html": False}).disable("escape").renderInline(markdown))


def _lab_name(number: str) -> str:
    """Return the lab's name. The folder may hold grades of a lab that is no longer installed."""
    lab = labs.everything().get(number)
    return lab.name if lab else f"{number}_lab"


def feedback_path(row: Row) -> str:
    """Return the path of the row's feedback page, relative to the grading folder."""
    if row.graded or row.adjustments:
        stem = _lab_name(row.lab)
    else:
        file = names.folder_name(str(row.result.submission.path))
        stem = f"not-graded-{row.lab}-{file}" if row.lab else f"not-graded-{file}"
    return f"students/{names.folder_name(row.student)}/{stem}.html"


def feedback(row: Row) -> str:
    failed = row.damaged[-1].status if row.damaged else row.status
    return _templates().get_template("feedback.html").render(row=row, result=row.result, to_do=WHAT_TO_DO.get(failed))


def questions(book: Gradebook) -> dict[str, str]:
    """Return a page for each review question, by its path. It shows the model answer and every student's."""
    answers = defaultdict(list)
    for row in book.rows:
        for answer, part in zip(row.result.answers, row.questions, strict=True):
            answers[row.lab, answer.name].append((row, answer, part))
    page = _templates().get_template("question.html")
    return {
        _question_path(lab, name): page.render(
            lab=lab, name=name, answers=found, model=written.model_answers(lab).get(name)
        )
        for (lab, name), found in answers.items()
    }


def _question_path(lab: str, name: str) -> str:
    return f"questions/{lab}_{name}.html"


def _mistake(verdict: Verdict) -> str:
    """Return the words by which the overview groups the students who made the same mistake."""
    case = verdict.failures[0]
    return (case.mistake or case.hint).partition("\n")[0][:240]


def overview(book: Gradebook, seed: int) -> str:
    sections = [_section(book, lab) for lab in book.labs]
    ungraded = [row for row in book.rows if row.status in WHAT_TO_DO and row.status != "missing"]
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
        for verdict in row.result.verdicts:
            verdicts[verdict.exercise].append(verdict)
            if verdict.attempted and not verdict.passed:
                mistakes[verdict.exercise, _mistake(verdict)].append(row)
        for answer in row.result.answers:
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
