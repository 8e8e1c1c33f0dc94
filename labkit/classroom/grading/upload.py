"""Fill the grades into an LMS's sheet. Every change is listed, and the rest of the file stays as it is."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from labkit.classroom.grading import columns, roster
from labkit.classroom.grading.csv_files import number
from labkit.classroom.grading.gradebook import Gradebook
from labkit.classroom.grading.memory import Memory
from labkit.classroom.grading.rows import Row
from labkit.classroom.grading.sheets import Sheet
from labkit.errors import UserError

EXCUSED = "EX"  # Canvas's mark


@dataclass
class Upload:
    content: bytes | None  # of upload.csv, if there is to be one
    changes: list[str] = field(default_factory=list)  # those that no earlier run has listed
    remarks: list[str] = field(default_factory=list)  # on the grades that are not entered
    elsewhere: list[str] = field(default_factory=list)  # the remarks about other Moodle worksheets


def labs_for(sheet: Sheet, book: Gradebook, own: list[Row], asked: str | None) -> list[str]:
    """Return the labs whose grades must go into a new sheet. `own` are the rows of this run's download."""
    by_ids = _labs_of_worksheet(sheet, book.rows) if sheet.is_moodles else []
    if asked:
        now = [asked]
    else:
        now = sorted({row.lab for row in own if row.graded}) or by_ids or book.labs
    if by_ids and not {*now} & {*by_ids}:
        raise UserError(f"By its ids, {sheet.path} is the worksheet of lab {by_ids[0]}, and not of lab {now[0]}.")
    if by_ids and len(now) > 1:  # The download holds several labs, and the worksheet is for one of them.
        return [lab for lab in now if lab in by_ids]
    return now


def _choose_columns(sheet: Sheet, memory: Memory, term: list[str], asked: str | None) -> dict[str, str]:
    """Return the title of each lab's column. The sheet's own labs must have one, and the term's other labs may."""
    now = memory.labs_of_sheet
    titles = sheet.titles
    if (asked or sheet.is_moodles) and len(now) != 1:
        raise UserError(
            f"One column of {sheet.path} can take only one lab, but the labs to enter are {', '.join(now) or 'none'}: pass --lab."
        )
    if sheet.is_moodles:  # a worksheet belongs to one assignment
        return {now[0]: sheet.column_named(asked) if asked else titles[0]}

    chosen = {lab: title for lab, title in memory.columns.items() if title in titles}
    if asked:
        title = sheet.column_named(asked)
        chosen = {lab: other for lab, other in chosen.items() if other != title} | {now[0]: title}
    for lab in dict.fromkeys([*now, *term]):
        certain = columns.certain_for(lab, titles, may_take_the_only_one=now == [lab])
        if lab not in chosen and certain and certain not in chosen.values():
            chosen[lab] = certain
    if unclear := [lab for lab in now if lab not in chosen]:
        raise UserError(
            f"It is not certain which column of {sheet.path} takes lab {unclear[0]}: "
            f"pass --lab {unclear[0]} and --column with one of {', '.join(map(repr, titles[:30]))}."
        )
    return chosen


def fill(sheet: Sheet, book: Gradebook, memory: Memory, asked: str | None, changed_labs: set[str]) -> Upload:
    """Enter the scores, scaled to each column's points. `asked` is the column that the instructor has named."""
    chosen = _choose_columns(sheet, memory, book.labs, asked)
    upload = Upload(None)
    for lab, title in sorted(chosen.items()):
        _fill_column(sheet, lab, title, book.rows, memory, upload)
    if sheet.is_moodles:
        for lab in sorted(changed_labs - {*chosen}):
            upload.elsewhere.append(f"Lab {lab}'s grades have changed too: pass its worksheet as --sheet.")
        upload.remarks += upload.elsewhere
    else:
        memory.columns = {lab: title for lab, title in memory.columns.items() if title not in chosen.values()} | chosen
        upload.remarks += [
            f"No column of the sheet is certain for lab {lab}." for lab in book.labs if lab not in chosen
        ]
    upload.content = sheet.table.to_bytes()
    return upload


def _fill_column(sheet: Sheet, lab: str, title: str, rows: list[Row], memory: Memory, upload: Upload) -> None:
    claims = defaultdict(list)
    for row in rows:
        if row.lab != lab or row.status not in ("graded", "excused"):
            continue
        if (place := _place_of(row, sheet)) is not None:
            claims[place].append(row)
        else:
            upload.remarks.append(
                f"It is not certain which row of the sheet belongs to {row.student}: enter lab {lab} by hand."
            )

    changes = []
    column = sheet.header.index(title)
    for place, person in enumerate(sheet.roster.people):
        cell = f"{lab}/{title}/{person.lms_id}"
        name = claims[place][0].student if place in claims else person.name
        old = sheet.lines[place][column]
        if place in claims:
            remark = _fill_cell(
                sheet, place, title, claims[place], memory.entered.setdefault(cell, []), memory.overwrite
            )
        else:
            remark = _on_unclaimed(old, memory.entered.get(cell, []), memory.listed.get(cell, ""))
        if remark:
            upload.remarks.append(f"{name}, lab {lab}: {remark}")

        new = sheet.lines[place][column]
        if new != old and memory.listed.get(cell) != new:
            waits = " (without the review questions that are not marked yet)"
            changes.append(
                f"  {name}: {old or 'blank'} becomes {new}{waits if 'unmarked' in claims[place][0].flags else ''}."
            )
        memory.listed[cell] = new
    if changes:
        upload.changes += [f"Lab {lab} goes into the column {title!r}.", *changes]


def _place_of(row: Row, sheet: Sheet) -> int | None:
    """Return the student's line in the sheet: by the file that they handed in, or else by the roster."""
    owner = row.result.submission.owner
    place = None if row.result.group else sheet.roster.place_of(owner)
    if place is None and not owner.canvas_id:
        return sheet.roster.place_of(row.person)
    return place


def _on_unclaimed(held: str, ours: list[str], last_uploaded: str) -> str | None:
    """Return a note if the LMS may have a grade for a student who has none in the gradebook."""
    if held in ("", "-"):
        if last_uploaded in ours:
            return f"the last upload.csv had {last_uploaded}, and there is no grade now: clear it in the LMS."
        return None
    if any(_same(held, earlier) for earlier in ours):
        return f"labkit once entered {held}, and has no grade now: clear it in the LMS."
    return f"has {held} in the sheet alone. The totals count 0 until adjustments.csv has it too."


def _labs_of_worksheet(sheet: Sheet, rows: list[Row]) -> list[str]:
    """Return the labs whose files have this worksheet's ids. Moodle makes new ids for each assignment."""
    people = {person.lms_id: person for person in sheet.roster.people}
    owners = [(row.lab, row.result.submission.owner) for row in rows if row.graded]
    return sorted(
        {lab for lab, owner in owners if owner.lms_id in people and roster.is_same(owner, people[owner.lms_id])}
    )


def _fill_cell(
    sheet: Sheet, place: int, title: str, claimants: list[Row], ours: list[str], overwrite: bool
) -> str | None:
    """Enter one student's grade if that is safe, or else return why not. `ours` are the grades that labkit has entered."""
    line = sheet.lines[place]
    column = sheet.header.index(title)
    row = claimants[0]
    if len(claimants) > 1:
        return f"left alone, because both {row.student} and {claimants[1].student} seem to be this student."
    if row.lacks:
        return f"left alone, because an exercise could not be checked without {row.lacks[0]}."
    if row.status == "excused" and sheet.is_moodles:
        return "is excused, which a worksheet cannot say: exclude the grade in Moodle."

    old = line[column]
    new = _grade(sheet, title, row)
    if _same(old, new):
        return None
    if sheet.is_locked(line):
        return f"the grade is locked, so {new} is not entered."
    is_ours = any(_same(old, earlier) for earlier in ours)
    if old.upper() == EXCUSED and not is_ours:
        return f"stays excused (EX); labkit has {new}."
    if old not in ("", "-") and not is_ours and not overwrite:
        return f"{old} was typed in, and is kept; labkit has {new}, which --overwrite enters."
    sheet.table.put(line, column, new)
    if new not in ours:
        ours.append(new)
    return None


def _grade(sheet: Sheet, title: str, row: Row) -> str:
    if row.status == "excused":
        return EXCUSED
    points = sheet.points_of(title) or row.max_score  # An assignment of 0 points is extra credit, and is not scaled.
    text = f"{row.share * points:.2f}"
    return text.replace(".", sheet.decimal_mark)


def _same(one: str, other: str) -> bool:
    return one.upper() == other.upper() or (number(one) is not None and number(one) == number(other))
