"""Grade what was handed in, and write the results into a folder."""

from __future__ import annotations

import tempfile
from dataclasses import dataclass
from pathlib import Path

from labkit import files
from labkit.errors import UserError
from labkit.grading import batch, gradebook, gradescope, pages, sheets, submissions
from labkit.grading.batch import Result
from labkit.grading.gradebook import Row
from labkit.grading.records import Records


@dataclass
class Grades:
    rows: list[Row]
    seed: int
    graded_now: int  # the others had a record from an earlier run
    notes: list[str]  # what the instructor should be told


def grade(
    source: Path,
    *,
    out: Path | None = None,
    lab: str | None = None,
    jobs: int = 1,
    seconds: float = 10,
    seed: int | None = None,
    sheet: Path | None = None,
    column: str | None = None,
    gradescope_results: Path | None = None,
) -> Grades | None:
    """The arguments are `labkit grade`'s. With `gradescope_results`, a refusal goes into that file, and gives None."""
    if sheet and not out:
        raise UserError("--sheet needs --out, for the filled-in copy.")
    if out and out.resolve() == source.resolve():
        raise UserError("--out must not be the submissions themselves, which are never changed.")
    with tempfile.TemporaryDirectory(prefix="labkit-") as scratch:
        folder = out or Path(scratch)
        try:
            exported = sheets.Sheet(sheet, column) if sheet else None  # first, so that a bad sheet wastes no time
            with submissions.collect(source, leave_out=folder) as found:
                records = Records(folder, seed)
                results = batch.grade_all(found, records, lab=lab, jobs=jobs, seconds=seconds)
        except UserError as error:
            if not gradescope_results:
                raise
            files.write_atomic(gradescope_results, gradescope.results([], str(error)))  # all that the student sees
            return None

    rows = gradebook.rows(results)
    notes = _publish(out, results, rows, records) if out else []
    if gradescope_results:
        files.write_atomic(gradescope_results, gradescope.results(rows))
    if exported:
        notes += _fill_in(exported, rows, folder / "upload.csv")
    return Grades(rows, records.seed, len([result for result in results if result.fresh]), notes)


def _write(path: Path, text: str) -> list[str]:
    moved_to = files.write_keeping_edits(path, text)
    return [f"Your edited {path.name} is now {moved_to}."] if moved_to else []


def _publish(out: Path, results: list[Result], rows: list[Row], records: Records) -> list[str]:
    notes = _write(out / "gradebook.csv", gradebook.gradebook(rows))
    notes += _write(out / "files.csv", gradebook.file_list(results, rows))
    notes += _write(out / "index.html", pages.overview(rows, records.seed))
    current = set()
    for row in rows:
        page = out / pages.feedback_path(row)
        current.add(page)
        notes += _write(page, pages.feedback(row))
        if row.graded and (record := records.load(row.result.key)):
            notes += _write(page.with_suffix(".ipynb"), record["notebook"])
    for page in out.glob("students/*/not-graded-*.html"):  # of files that have been mended since
        if page not in current and files.is_unedited(page):
            page.unlink()
    return notes


def _fill_in(sheet: sheets.Sheet, rows: list[Row], path: Path) -> list[str]:
    text, missing = sheet.fill(rows)
    notes = _write(path, text)
    return notes + [f"No one row of the sheet belongs to {student}: enter that grade by hand." for student in missing]
