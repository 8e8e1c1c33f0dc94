"""Grade what was handed in, and add it to the term's grading folder."""

from __future__ import annotations

import contextlib
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

from labkit import files
from labkit.classroom import reading
from labkit.classroom.grading import adjustments, batch, marks, publishing, records, submissions, upload
from labkit.classroom.grading import roster as rosters
from labkit.classroom.grading.gradebook import Gradebook
from labkit.classroom.grading.records import Records
from labkit.classroom.grading.results import Result
from labkit.classroom.grading.roster import Person, Roster
from labkit.classroom.grading.rows import Row
from labkit.classroom.grading.sheets import Sheet
from labkit.classroom.grading.term import Term
from labkit.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of `labkit grade`. The folder remembers the seed, the sheet, the roster and the penalty."""

    upgrade: reading.Upgrade
    lab: str | None = None
    jobs: int = 1
    seconds: float = 10
    seed: int | None = None
    regrade: bool = False
    undo: bool = False
    sheet: Path | None = None
    column: str | None = None
    overwrite: bool = False
    roster: Path | None = None
    encoding: str = "utf-8"  # of the sheet and the roster
    late_penalty: float | None = None


@dataclass
class Grades:
    rows: list[Row]  # of the whole term
    of_this_download: list[Row]
    seed: int
    graded_now: int  # how many notebooks this run graded. The others had a record from an earlier run
    notes: list[str]  # what the instructor should be told
    faults: int  # notebooks that the machine has failed to grade
    sheet_problem: str = ""  # why the sheet is not filled in, although the grades are saved


def grade(source: Path | None, out: Path | None, options: Options) -> Grades:
    """Grade `source` into the folder `out`.

    Without `source`, the folder's tables and pages are only brought up to date. Without `out`, nothing is kept.
    """
    _check_options(source, out, options)
    # Read the tables first, so that a mistake in one is reported before anything is graded or written.
    if options.sheet:
        sheet = Sheet(options.sheet, options.encoding)
        if options.column:
            sheet.column_named(options.column)
    if options.roster:
        rosters.read(options.roster, options.encoding)

    with contextlib.ExitStack() as stack:
        found = stack.enter_context(submissions.collect(source, leave_out=out)) if source else []
        folder = out or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="labkit-")))
        stack.enter_context(records.locked(folder))
        kept = Records(folder, options.seed)
        term = Term(folder, kept)
        adjustments.read(folder)

        if options.undo:
            term.undo()

        unfinished = _begin(source, kept)
        new = _grade_all(found, kept, options)
        in_term = term.add(new, source, options.lab) if source else []
        again = _grade_copies(term, options, apart_from=in_term)
        term.save()
        kept.remember(unfinished=unfinished)

        faults = sum(result.status == "error" for result in new + again)
        book = _gradebook(folder, term, options, kept)
        students_and_labs = {(result.submission.student, result.meant_for) for result in in_term}
        own = [row for row in book.rows if (row.student, row.lab) in students_and_labs]
        grades = Grades(book.rows, own, kept.seed, sum(result.fresh for result in new + again), [], faults)
        grades.notes += [f"The grading of {path} was stopped before its end: grade it again." for path in unfinished]
        if out:
            _publish(out, book, term, grades, options)
    return grades


def _grade_all(found: list[submissions.Submission], kept: Records, options: Options) -> list[Result]:
    return batch.grade_all(
        found, kept, lab=options.lab, jobs=options.jobs, seconds=options.seconds, upgrade=options.upgrade
    )


def _begin(source: Path | None, kept: Records) -> list[str]:
    """Record that this download is being graded, and return the earlier downloads whose grading never finished."""
    ours = [str(source.resolve())] if source else []
    others = [path for path in kept.settings.get("unfinished", []) if path not in ours and Path(path).exists()]
    kept.remember(unfinished=others + ours)
    return others


def _publish(out: Path, book: Gradebook, term: Term, grades: Grades, options: Options) -> None:
    """Write the folder's tables, pages and sheet, and add what the instructor should know to `grades`."""
    kept = term.records
    own = grades.of_this_download
    book.warnings += marks.flag_old_ones(book.rows, kept)
    changes = _changes(book, own, kept)
    grades.notes += [*term.notes, *book.warnings, *changes.values(), *publishing.publish(out, book, kept)]
    if count := term.count_outdated():
        grades.notes.append(
            f"{count} earlier notebooks were graded before labkit or a library changed: --regrade grades them again."
        )
    grades.faults += sum(bool(row.lacks) for row in own)
    changed_labs = {key.rpartition(" ")[2] for key in changes}
    try:
        grades.notes += _upload(out, book, own, options, kept, changed_labs=changed_labs)
    except UserError as error:
        publishing.withdraw(out / "upload.csv")
        (kept.folder / "sheet.csv").unlink(missing_ok=True)
        grades.sheet_problem = f"The grades are saved, and no sheet is filled in. {error}"


def _check_options(source: Path | None, out: Path | None, options: Options) -> None:
    for name in ("sheet", "roster", "regrade", "undo"):
        if getattr(options, name) and not out:
            raise UserError(f"--{name} needs --out, the folder that keeps the term.")
    if options.undo and source:
        raise UserError("--undo takes back the folder's last download, so name no submissions.")
    if (options.column or options.overwrite) and not options.sheet:
        raise UserError("--column and --overwrite belong to --sheet.")
    if source is None and not (out and (out / "records").is_dir()):
        raise UserError("Name the notebook, folder or zip to grade (see labkit grade --help).")
    if source and out and out.resolve() == source.resolve():
        raise UserError("--out must not be the submissions themselves, which are never changed.")


def _grade_copies(term: Term, options: Options, apart_from: list[Result]) -> list[Result]:
    """Grade the folder's own copies again: those that met a fault, and with --regrade all of them."""
    known = term.to_grade_again(everything=options.regrade, lab=options.lab, apart_from=apart_from)
    copies = [result.submission for result in known]
    results = _grade_all(copies, term.records, options)
    for old, result in zip(known, results, strict=True):
        term.update(old, result)
    return results


def _gradebook(folder: Path, term: Term, options: Options, kept: Records) -> Gradebook:
    if options.late_penalty is not None:
        kept.remember(late_penalty=options.late_penalty)
    roster_copy = kept.folder / "roster.csv"
    if options.roster:
        files.write_atomic(roster_copy, options.roster.read_bytes())
        kept.remember(roster_encoding=options.encoding)

    sheet = _current_sheet(options, kept)
    participants = kept.settings.get("participants", {})
    if sheet and sheet.is_moodles:
        participants |= {person.lms_id: asdict(person) for person in sheet.roster.people}
        kept.remember(participants=participants)

    people = sheet.roster.people if sheet else []
    if roster_copy.exists():
        people = rosters.read(roster_copy, kept.settings.get("roster_encoding", "utf-8"))
    roster = Roster(people, [Person(**fields) for fields in participants.values()])
    return Gradebook(term.results, adjustments.read(folder), roster, kept.settings.get("late_penalty", 0))


def _current_sheet(options: Options, kept: Records) -> Sheet | None:
    """Return the sheet that --sheet names, or else the folder's copy of the last sheet."""
    if options.sheet:
        return Sheet(options.sheet, options.encoding)
    copy = kept.folder / "sheet.csv"
    return Sheet(copy, kept.settings.get("sheet_encoding", "utf-8")) if copy.exists() else None


def _changes(book: Gradebook, own: list[Row], kept: Records) -> dict[str, str]:
    """Describe each grade that differs from the last run's, by "student, lab NN". A new notebook's is no change."""

    def key_of(row: Row) -> str:
        return f"{row.student}, lab {row.lab}"

    now = {
        key_of(row): f"{row.score} of {row.max_score}" if row.has_score else row.status
        for row in book.rows
        if row.status in ("graded", "excused")
    }
    before = kept.settings.get("published", {})
    kept.remember(published=now)
    by_hand = {}  # The instructor has given these grades to students who have no graded notebook.
    for row in book.rows:
        if row not in own and not row.graded and key_of(row) in now:
            by_hand[key_of(row)] = "no grade"
    return {
        key: f"{key}: {old} is now {now.get(key, 'not graded')}."
        for key, old in (by_hand | before).items()
        if now.get(key) != old
    }


def _upload(
    out: Path, book: Gradebook, own: list[Row], options: Options, kept: Records, *, changed_labs: set[str]
) -> list[str]:
    """Write upload.csv. Without --sheet, the last sheet is filled in again, so it always matches the gradebook."""
    sheet = _current_sheet(options, kept)
    if sheet is None:
        publishing.withdraw(out / "upload.csv")
        return []
    exported = sheet.table.to_bytes()
    memory = upload.Memory(**kept.settings.get("sheets", {}))
    if options.sheet:
        now = _labs_for(sheet, book, own, options.lab)
        overwrite = options.overwrite
    else:
        now = kept.settings["labs_of_sheet"]
        overwrite = kept.settings["overwrite"]

    chosen = upload.choose_columns(sheet, memory, now=now, term=book.labs, asked=options.column)
    notes = upload.fill(sheet, book.rows, chosen, memory, overwrite=overwrite)
    elsewhere = []
    if sheet.is_moodles:
        elsewhere = [
            f"Lab {lab}'s grades have changed too: pass its worksheet as --sheet."
            for lab in sorted(changed_labs - {*chosen})
        ]
    else:
        memory.columns = {lab: title for lab, title in memory.columns.items() if title not in chosen.values()} | chosen
        notes += [f"No column of the sheet is certain for lab {lab}." for lab in book.labs if lab not in chosen]
    kept.remember(sheets=asdict(memory), labs_of_sheet=now, overwrite=overwrite, sheet_encoding=sheet.table.encoding)
    files.write_atomic(kept.folder / "sheet.csv", exported)

    path = out / "upload.csv"
    filled = sheet.table.to_bytes()
    if not options.sheet:
        if path.exists() and path.read_bytes() == filled:
            return elsewhere
        notes.insert(0, "upload.csv is filled in again from the last --sheet. If that sheet is old, export a new one.")
    return notes + elsewhere + publishing.write(path, filled)


def _labs_for(sheet: Sheet, book: Gradebook, own: list[Row], asked: str | None) -> list[str]:
    """Return the labs whose grades must go into a new sheet."""
    by_ids = upload.labs_of_worksheet(sheet, book.rows) if sheet.is_moodles else []
    if asked:
        now = [asked]
    else:
        now = sorted({row.lab for row in own if row.graded}) or by_ids or book.labs
    if by_ids and not {*now} & {*by_ids}:
        raise UserError(f"By its ids, {sheet.path} is the worksheet of lab {by_ids[0]}, and not of lab {now[0]}.")
    return now
