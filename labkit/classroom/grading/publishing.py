"""Write a grading folder's tables and pages, and remove those that are out of date."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from labkit import files
from labkit.classroom.grading import adjustments, feedback, pages, tables
from labkit.classroom.grading.gradebook import Gradebook
from labkit.classroom.grading.term import Term

UPLOAD = "upload.csv"
Files = Iterable[tuple[str, str | bytes]]  # each file's path inside the grading folder, and its content


def files_of(book: Gradebook, term: Term, upload: bytes | None) -> Iterator[tuple[str, str | bytes]]:
    """Yield the folder's files. They are made one at a time, because a term's pages would not fit in memory."""
    yield "gradebook.csv", tables.grades(book)
    if upload is not None:
        yield UPLOAD, upload
    yield "totals.csv", tables.totals(book)
    yield "files.csv", tables.file_list(book)
    yield "unmarked.csv", tables.unmarked(book)
    yield "index.html", pages.overview(book, term.memory.seed)
    yield from pages.questions(book)
    for row in book.rows:
        path = feedback.path_of(row)
        yield path, pages.feedback_page(row)
        if row.graded and (record := term.records.load(row.result.key)):
            yield path.removesuffix(".html") + ".ipynb", record["notebook"]


def write_all(out: Path, contents: Files) -> list[str]:
    """Write the files. Return a note on each one that the instructor had edited, which says where the edit is now."""
    adjustments.create(out)
    notes = []
    current = set()
    for name, content in contents:
        path = out / name
        current.add(path)
        if moved_to := files.write_keeping_edits(path, content):
            notes.append(f"Your edited {path.name} is now {moved_to}.")
            if path.suffix == ".csv":
                notes[-1] += " Its edits do not count: changes of a grade belong in adjustments.csv."

    if out / UPLOAD not in current:
        _withdraw(out / UPLOAD)
    for folder in [out / "questions", *out.glob("students/*")]:
        _remove_stale(folder, current)
    return notes


def _withdraw(path: Path) -> None:
    """Remove a file that is out of date. If the instructor has edited it, it is renamed and kept."""
    if path.is_file():
        files.write_keeping_edits(path, "")
        path.unlink()


def _remove_stale(folder: Path, current: set[Path]) -> None:
    """Remove the pages that this run did not write. Files that the instructor has put here stay."""
    for name in files.written_in(folder):
        if folder / name not in current:
            _withdraw(folder / name)
    if folder.is_dir() and [path.name for path in folder.iterdir()] in ([files.RECEIPTS], []):
        (folder / files.RECEIPTS).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            folder.rmdir()
