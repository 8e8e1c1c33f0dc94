"""Notice when a score in adjustments.csv was given to work that the student has since replaced."""

from __future__ import annotations

import hashlib

from labkit.classroom.grading import adjustments
from labkit.classroom.grading.records import Records
from labkit.classroom.grading.rows import Row


def flag_old_ones(rows: list[Row], records: Records) -> list[str]:
    """Flag each score that was given to earlier work, and return a warning for each.

    The score still counts. When the instructor changes the score or its note, it is taken to be for the latest work.
    """
    remembered = records.settings.get("marks", {})
    now = {}
    warnings = []
    for row in rows:
        for name, adjustment in row.adjustments.items():
            if adjustment.score is None:
                continue
            key = f"{row.student}/{row.lab}/{name}"
            mark = [adjustment.score, adjustment.note]
            work = _work(row, name)
            earlier_mark, earlier_work = remembered.get(key, (None, None))
            if mark == earlier_mark and earlier_work not in (None, work):
                row.old_marks.append(name)
                warnings.append(
                    f"{adjustments.NAME}, line {adjustment.line} still counts, but {row.student} has handed in other work "
                    "since. Look at the new work, and then change the line's score or its note."
                )
                work = earlier_work
            now[key] = mark, work
    records.remember(marks=now)
    return warnings


def _work(row: Row, name: str) -> str | None:
    """Return a hash of the written answer, or else of the whole notebook. Return None if the record has none."""
    for answer in row.result.answers:
        if answer.name == name:
            return hashlib.sha256(repr(answer.text).encode()).hexdigest()[:16]
    if not row.graded:
        return "nothing"
    return row.result.text_sha256 or None
