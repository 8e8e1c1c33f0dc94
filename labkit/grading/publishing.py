"""Write a batch's results into its folder."""

from __future__ import annotations

from pathlib import Path

from labkit import handouts
from labkit.grading import gradebook, pages
from labkit.grading.batch import Result
from labkit.grading.gradebook import Row
from labkit.grading.records import Records


def write(path: Path, text: str) -> list[str]:
    aside = handouts.replace(path, text)
    return [f"Your edited {path.name} is now {aside}."] if aside else []


def publish(out: Path, results: list[Result], rows: list[Row], records: Records) -> list[str]:
    """Returns what the instructor should be told."""
    notes = write(out / "gradebook.csv", gradebook.gradebook(rows))
    notes += write(out / "files.csv", gradebook.file_list(results, rows))
    notes += write(out / "index.html", pages.overview(rows, records.seed))
    current = set()
    for row in rows:
        page = out / pages.feedback_path(row)
        notes += write(page, pages.feedback(row))
        current |= {page, page.with_suffix(".ipynb")}
        if row.graded and (record := records.load(row.result.key)):
            notes += write(page.with_suffix(".ipynb"), record["notebook"])
    for path in out.glob("students/*/not-graded-*.html"):  # of files that have been mended since
        if path not in current and handouts.is_ours(path):
            path.unlink()
    return notes
