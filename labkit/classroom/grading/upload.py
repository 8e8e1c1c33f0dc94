"""Fill the grades into an LMS's sheet. Every change is listed, and the rest of the file stays as it is."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from labkit.classroom.grading import columns, roster
from labkit.classroom.grading.csv_files import number
from labkit.classroom.grading.rows import Row
from labkit.classroom.grading.sheets import Sheet
from labkit.errors import UserError

EXCUSED = "EX"  # Canvas's mark


@dataclass
class Memory:
    """What earlier runs did to this course's sheets."""

    columns: dict[str, str] = field(default_factory=dict)  # by lab: the title of the column that takes it
    written: dict[str, list[str]] = field(default_factory=dict)  # by cell: the grades that labkit has put there


def choose_columns(
    sheet: Sheet, memory: Memory, *, now: list[str], term: list[str], asked: str | None
) -> dict[str, str]:
    """Return the title of each lab's column. The labs in `now` must have one, and the term's other labs may."""
    titles = list(sheet.points)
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


def fill(sheet: Sheet, rows: list[Row], chosen: dict[str, str], memory: Memory, *, overwrite: bool) -> list[str]:
    """Enter the scores, scaled to each column's points, and return the notes for the instructor."""
    notes = []
    for lab, title in sorted(chosen.items()):
        of_lab = [row for row in rows if row.lab == lab and row.status in ("graded", "excused")]
        if of_lab:
            notes.append(f"Lab {lab} goes into the column {title!r}.")
        claims = defaultdict(list)
        for row in of_lab:
            places = sheet.roster.places_of(row.result.submission.owner)
            if not places:
                notes.append(
                    f"It is not certain which row of the sheet belongs to {row.student}: enter that grade by hand."
                )
            for place in places:
                claims[place].append(row)
        for place, person in enumerate(sheet.roster.people):
            if place in claims:
                note = _fill_cell(sheet, place, title, claims[place], memory, overwrite)
            else:
                held = sheet.lines[place][sheet.header.index(title)]
                note = _on_unclaimed(held, memory.written.get(f"{lab}/{title}/{person.lms_id}", []))
            if note:
                notes.append(f"  {person.name}: {note}")
    return notes


def _on_unclaimed(held: str, ours: list[str]) -> str | None:
    """Return a note if the sheet has a grade for a student who has none in the gradebook."""
    if held in ("", "-"):
        return None
    if any(_same(held, earlier) for earlier in ours):
        return f"labkit once entered {held}, and has no grade now: clear it in the LMS."
    return f"has {held} in the sheet alone. The totals count 0 until adjustments.csv has it too."


def labs_of_worksheet(sheet: Sheet, rows: list[Row]) -> list[str]:
    """Return the labs whose files have this worksheet's ids. Moodle makes new ids for each assignment."""
    people = {person.lms_id: person for person in sheet.roster.people}
    owners = [(row.lab, row.result.submission.owner) for row in rows if row.graded]
    return sorted(
        {lab for lab, owner in owners if owner.lms_id in people and roster.is_same(owner, people[owner.lms_id])}
    )


def _fill_cell(
    sheet: Sheet, place: int, title: str, claimants: list[Row], memory: Memory, overwrite: bool
) -> str | None:
    """Enter one student's grade, if that is safe, and return a note on what was done."""
    line = sheet.lines[place]
    column = sheet.header.index(title)
    # An adjustment for one member of a group wins over the group's grade.
    claimants = [row for row in claimants if row.result.status == "missing"] or claimants
    row = claimants[0]
    if len(claimants) > 1:
        return f"left alone, because both {row.student} and {claimants[1].student} seem to be this student."
    if row.lacks:
        return f"left alone, because an exercise could not be checked without {row.lacks[0]}."
    if row.status == "excused" and sheet.is_moodles:
        return "is excused, which a worksheet cannot say: exclude the grade in Moodle."

    old = line[column]
    new = _grade(sheet, title, row)
    ours = memory.written.setdefault(f"{row.lab}/{title}/{sheet.roster.people[place].lms_id}", [])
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
    waits = " (without the review questions that are not marked yet)" if "unmarked" in row.flags else ""
    return f"{old or 'blank'} becomes {new}{waits}."


def _grade(sheet: Sheet, title: str, row: Row) -> str:
    if row.status == "excused":
        return EXCUSED
    most = sheet.points[title]
    if most and number(most) is None:
        raise UserError(f"In {sheet.path}, the points possible are {most!r}, which is not a number.")
    text = f"{row.share * (number(most) or row.max_score):.2f}"
    return text.replace(".", sheet.decimal_mark)


def _same(one: str, other: str) -> bool:
    return one.upper() == other.upper() or (number(one) is not None and number(one) == number(other))
