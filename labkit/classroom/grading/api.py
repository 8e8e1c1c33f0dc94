"""Grade what was handed in, and add it to the term's grading folder.

A run does all or nothing. It works out every grade and the sheet first, and any refusal comes then. One write then
saves the term. The tables and pages follow from the term, so the next run completes them if this one is killed.
"""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from labkit import labs
from labkit.classroom import edition, reading
from labkit.classroom.grading import adjustments, changes, confining, publishing, records, submissions
from labkit.classroom.grading.batch import Batch
from labkit.classroom.grading.class_lists import ClassLists
from labkit.classroom.grading.gradebook import Gradebook
from labkit.classroom.grading.options import Options
from labkit.classroom.grading.records import Records
from labkit.classroom.grading.results import Result
from labkit.classroom.grading.rows import Row
from labkit.classroom.grading.submissions import Submission
from labkit.classroom.grading.term import Term
from labkit.errors import UserError


@dataclass
class Grades:
    rows: list[Row]  # of the whole term
    of_this_download: list[Row]
    seed: int
    graded_now: int  # how many notebooks this run graded. The others had a record from an earlier run
    notes: list[str]  # what the instructor should be told
    faults: int  # the term's notebooks that the machine has failed to grade


@contextlib.contextmanager
def grade(source: Path | None, out: Path | None, options: Options) -> Iterator[Grades]:
    """Grade `source` into the folder `out`, and yield the grades. Their changes count as reported when the block ends.

    Without `source`, the folder's tables and pages are only brought up to date. Without `out`, nothing is kept.
    """
    options.require_consistent(source, out)
    with contextlib.ExitStack() as stack:
        found = stack.enter_context(submissions.collect(source, leave_out=out)) if source else []
        folder = out or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="labkit-")))
        stack.enter_context(records.locked(folder))
        term = Term(Records(folder))
        with term.records.grading(source) as stopped:
            grades, files = _work_out(term, source, found, folder, options)
            term.save()
        grades.notes += [f"The grading of {path} was stopped before its end: grade it again." for path in stopped]
        if out:
            grades.notes += publishing.write_all(out, files)
        yield grades
        term.memory.unreported = []
        term.memory.is_undoing = False
        term.save()


def _work_out(
    term: Term, source: Path | None, found: list[Submission], folder: Path, options: Options
) -> tuple[Grades, publishing.Files]:
    """Bring the term up to date in memory. Return its grades, and the files that show them."""
    memory = term.memory
    # Read the instructor's files first, so that a mistake in one is reported before anything is graded.
    lists = ClassLists(options, memory, term.records)
    given = adjustments.read(folder)
    assigned = _read_assigned(options)
    if options.late_penalty is not None:
        memory.late_penalty = options.late_penalty
    if options.undo:
        term.undo()

    confinement = confining.choose(source, folder, found, term.results, options)
    batch = Batch(term, options, confinement)
    in_term = term.add(batch.grade(found), source, options.lab) if source else []
    faults = batch.grade_copies(_to_grade_again(term, options, assigned, apart_from=in_term))
    warnings = term.settle_editions(assigned)
    lists.remember_groups(term.results, in_term)

    book = Gradebook(term.results, given, lists.roster(term.results), memory)
    book.warnings += warnings + lists.warnings_about(book)
    own = _rows_with(in_term, book)
    changed = changes.describe(book.rows, memory.published)
    memory.published = changes.entries(book.rows)
    upload = lists.fill_sheet(book, own, changed_labs={lab for lab, _ in changed})

    news = [*term.notes, *(sentence for _, sentence in changed), *upload.changes]
    stopped_run = [f"From a run that was stopped: {note.strip()}" for note in memory.unreported]
    memory.unreported += news
    notes = [*stopped_run, *book.warnings, *news, *upload.remarks, *batch.gaps]
    if count := term.count_outdated():
        notes.append(f"{count} notebooks were graded before labkit or a library changed: --regrade grades them again.")

    faults += sum(row.has_fault for row in book.rows)
    grades = Grades(book.rows, own, memory.seed, batch.count, notes, faults)
    return grades, publishing.files_of(book, term, upload.content)


def _read_assigned(options: Options) -> dict[str, set[str]]:
    """Return the ids of the cells in the notebook that --assigned names, under the number of its lab."""
    if options.assigned is None:
        return {}
    notebook = options.upgrade(reading.read(options.assigned))
    if not edition.given(notebook):
        raise UserError(f"{options.assigned} is not a lab's notebook as labkit hands it out.")
    return {labs.find(str(edition.stamp_of(notebook).get("lab"))).number: set(edition.given(notebook))}


def _to_grade_again(
    term: Term, options: Options, assigned: dict[str, set[str]], apart_from: list[Result]
) -> list[Result]:
    """Return the results that met a fault of the machine, and the graded results that are to be graded again."""
    found = []
    for result in term.results:
        is_asked_for = (options.regrade and options.lab in (None, result.meant_for)) or result.meant_for in assigned
        lacked_a_library = any(verdict.lacks for verdict in result.verdicts)
        is_wanted = result.status == "error" or (result.is_graded and (is_asked_for or lacked_a_library))
        if is_wanted and result not in apart_from and term.records.copy_path(result.sha256).exists():
            found.append(result)
    return found


def _rows_with(results: list[Result], book: Gradebook) -> list[Row]:
    """Return the rows of the students and labs that these results are for."""
    handed_in = {(result.submission.student, result.meant_for) for result in results}
    return [row for row in book.rows if any((name, row.lab) in handed_in for name in row.filed_as)]
