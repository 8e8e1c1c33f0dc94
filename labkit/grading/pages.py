"""The HTML pages: feedback for each student, and an overview for the instructor. Neither needs a network."""

from __future__ import annotations

import functools
import re
import statistics
from collections import Counter, defaultdict
from typing import Any
from urllib.parse import quote

import jinja2

from labkit import editions
from labkit.course import labs
from labkit.grading import names
from labkit.grading.gradebook import Row


@functools.cache
def _template(name: str) -> jinja2.Template:
    loader = jinja2.PackageLoader("labkit.grading")
    return jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined).get_template(name)


def feedback_path(row: Row) -> str:
    """Relative to the output folder."""
    result = row.result
    stem = (
        labs.student_notebooks()[result.lab].stem
        if row.graded
        else f"not-graded-{names.folder_name(str(result.submission.path))}"
    )
    return f"students/{names.folder_name(row.student)}/{stem}.html"


def feedback(row: Row) -> str:
    return _template("feedback.html").render(row=row, result=row.result)


def mistake(hint: str) -> str:
    """The part of a hint that students with the same mistake share."""
    line = hint.partition("\n")[0]
    advice = re.search(r"(?:reference|expected|should be|up to|you made)\b.*?\. (.+)", line)
    return re.sub(r"\b[Rr]ank \d+", "a rank", advice[1] if advice else line)[:240]


def overview(rows: list[Row], seed: int) -> str:
    by_lab = defaultdict(list)
    for row in rows:
        if row.graded:
            by_lab[row.result.lab, row.result.edition].append(row.result)
    sections: list[dict[str, Any]] = []
    for (lab, edition), results in sorted(by_lab.items()):
        title = labs.student_notebooks()[lab].stem
        scores = [result.score for result in results]
        most = results[0].max_score
        mistakes: Counter[tuple[str, str]] = Counter()
        exercises = []
        for verdicts in zip(*(result.verdicts for result in results), strict=True):
            passed = sum(v.passed for v in verdicts)
            skipped = sum(not v.attempted for v in verdicts)
            exercises.append({"name": verdicts[0].exercise, "passed": passed, "skipped": skipped})
            for v in verdicts:
                if v.attempted and not v.passed:
                    mistakes[v.exercise, mistake(next(case.hint for case in v.cases if not case.passed))] += 1
        sections.append(
            {
                "title": title if edition == editions.CURRENT else f"{title}, edition {edition}",
                "count": len(results),
                "most": most,
                "median": statistics.median(scores),
                "histogram": [scores.count(score) for score in range(most + 1)],
                "exercises": exercises,
                "mistakes": mistakes.most_common(10),
            }
        )
    links = [(row, quote(feedback_path(row))) for row in rows]
    return _template("overview.html").render(sections=sections, links=links, seed=seed)
