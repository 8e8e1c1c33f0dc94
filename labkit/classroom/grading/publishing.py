"""Write a grading folder's tables and pages, and remove those that are out of date."""

from __future__ import annotations

import contextlib
from pathlib import Path

from labkit import files
from labkit.classroom.grading import pages, tables
from labkit.classroom.grading.gradebook import Gradebook
from labkit.classroom.grading.records import Records


def write(path: Path, content: str | bytes) -> list[str]:
    """Write one file. If the instructor had edited the old one, return a note that says where it is now."""
    moved_to = files.write_keeping_edits(path, content)
    if moved_to is None:
        return []
    advice = " Its edits do not count: changes of a grade belong in adjustments.csv." if path.suffix == ".csv" else ""
    return [f"Your edited {path.name} is now {moved_to}.{advice}"]


def withdraw(path: Path) -> None:
    """Remove a file that is out of date. If the instructor has edited it, it is renamed and kept."""
    if path.is_file():
        files.write_keeping_edits(path, "")
        path.unlink()


def publish(out: Path, book: Gradebook, records: Records) -> list[str]:
    notes = write(out / "gradebook.csv", tables.grades(book))
    notes += write(out / "totals.csv", tables.totals(book))
    notes += write(out / "files.csv", tables.file_list(book))
    notes += write(out / "unmarked.csv", tables.unmarked(book))
    notes += write(out / "index.html", pages.overview(book, records.seed))

    current = set()
    for name, page in pages.questions(book).items():
        current.add(out / name)
        notes += write(out / name, page)
    for row in book.rows:
        path = out / pages.feedback_path(row)
        current.add(path)
        notes += write(path, pages.feedback(row))
        if row.graded and (record := records.load(row.result.key)):
            current.add(path.with_suffix(".ipynb"))
            notes += write(path.with_suffix(".ipynb"), record["notebook"])

    for folder in [out / "questions", *out.glob("students/*")]:
        _remove_stale(folder, current)
    return notes


def _remove_stale(folder: Path, current: set[Path]) -> None:
    """Remove the pages that this run did not write. Files that the instructor has put here stay."""
    for name in files.written_in(folder):
        if folder / name not in current:
            withdraw(folder / name)
    if folder.is_dir() and [path.name for path in folder.iterdir()] == [files.RECEIPTS]:
        (folder / files.RECEIPTS).unlink()
        with contextlib.suppress(OSError):
            folder.rmdir()
