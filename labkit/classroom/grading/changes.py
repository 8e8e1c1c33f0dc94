"""List the grades that differ from those in the last gradebook."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from labkit.classroom.grading.rows import Row

Entry = dict[str, Any]  # what the last gradebook showed in one row; see `entries`


def entries(rows: list[Row]) -> list[Entry]:
    """Return what the folder remembers of a gradebook. A new roster changes the names, so the files' names are kept."""
    return [
        {"student": row.student, "filed_as": row.filed_as, "lab": row.lab, "grade": _grade(row), "max": row.max_score}
        for row in rows
    ]


def _grade(row: Row) -> str:
    if row.has_score:
        return f"{row.score} of {row.max_score}"
    return "excused" if row.status == "excused" else ""


def earlier_entries(rows: list[Row], published: list[Entry]) -> dict[Row, Entry]:
    """Return the entry that each row had in the last gradebook, if it had one."""
    by_name = defaultdict(list)
    for entry in published:
        for name in {entry["student"], *entry["filed_as"]}:
            by_name[name, entry["lab"]].append(entry)

    found = {}
    for row in rows:
        candidates = [entry for name in [row.student, *row.filed_as] for entry in by_name[name, row.lab]]
        if candidates:
            found[row] = max(candidates, key=lambda entry: (bool(entry["grade"]), entry["student"] == row.student))
    return found


def describe(rows: list[Row], published: list[Entry]) -> list[tuple[str, str]]:
    """Return the lab and a sentence for each change. The grade of a student's first notebook is not a change."""
    earlier = earlier_entries(rows, published)
    found = []
    for row in rows:
        old = earlier[row]["grade"] if row in earlier else ""
        new = _grade(row)
        if new != old and (old or not row.graded):
            found.append((row.lab, _sentence(row.student, row.lab, old, new)))

    still_there = {id(entry) for entry in earlier.values()}
    for entry in published:
        if entry["grade"] and id(entry) not in still_there:
            found.append((entry["lab"], _sentence(entry["student"], entry["lab"], entry["grade"], "")))
    return found


def _sentence(student: str, lab: str, old: str, new: str) -> str:
    return f"{student}, lab {lab}: was {old or 'not graded'}, and is now {new or 'not graded'}."
