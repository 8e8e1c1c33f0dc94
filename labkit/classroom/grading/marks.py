"""Remember what each score in adjustments.csv was given to: which work, and out of how many points."""

from __future__ import annotations

import hashlib
from dataclasses import replace
from typing import Any

from labkit.classroom.grading import adjustments
from labkit.classroom.grading.adjustments import Adjustment
from labkit.classroom.grading.changes import Entry
from labkit.classroom.grading.memory import Memory
from labkit.classroom.grading.rows import Row


def recall(rows: list[Row], given: list[Adjustment], memory: Memory, shown_before: dict[Row, Entry]) -> list[str]:
    """Keep the worth of each lab's score, and flag each score that was given to earlier work. Return the warnings.

    An old score still counts. When the instructor changes the score or its note, it is taken to be for the latest work.
    """
    # A line may apply to nobody for a while, as after an --undo. It is remembered for as long as it is in the file.
    in_the_file = {_key(adjustment.student, adjustment) for adjustment in given if adjustment.score is not None}
    now = {key: mark for key, mark in memory.marks.items() if key in in_the_file}
    warnings = []
    for row in rows:
        for name, adjustment in row.adjustments.items():
            if adjustment.score is None:
                continue
            # The instructor may change how the line names the student, so the mark is kept under each name.
            own_names = [row.student, adjustment.student, *row.filed_as]
            keys = [_key(student, adjustment) for student in own_names]
            known = [memory.marks[key] for key in keys if memory.marks.get(key, {}).get("score") == adjustment.score]
            earlier = known[0] if known else {}
            mark: dict[str, Any] = {"score": adjustment.score, "note": adjustment.note, "work": _work(row, name)}

            if earlier.get("note") == adjustment.note and earlier["work"] not in (None, mark["work"]):
                mark["work"] = earlier["work"]
                row.old_marks.append(name)
                warnings.append(
                    f"{adjustments.NAME}, line {adjustment.line} still counts, but {row.student} has handed in other work "
                    "since. Look at the new work, and then change the line's score or its note."
                )
            if name == "" and adjustment.out_of is None:
                mark["out_of"] = earlier.get("out_of") or _maximum_meant(row, adjustment, shown_before.get(row))
                if adjustment.score <= mark["out_of"]:  # A higher score is refused later.
                    row.adjustments[name] = replace(adjustment, out_of=mark["out_of"] or None)
            now |= dict.fromkeys(keys, mark)
    memory.marks = now
    return warnings


def _key(student: str, adjustment: Adjustment) -> str:
    return f"{student}/{adjustment.lab}/{adjustment.exercise}"


def _maximum_meant(row: Row, adjustment: Adjustment, shown_before: Entry | None) -> float:
    """Return the maximum that a new score for a whole lab is out of. Refuse if it could be either of two."""
    before = shown_before["max"] if shown_before else row.max_score
    now = row.max_score
    score = adjustment.score or 0
    if before != now and 0 < score <= min(before, now):
        raise adjustment.refusal(
            f"{row.student}'s lab {row.lab} was out of {before:g} and is now out of {now:g}, so write the score as "
            f"'{score:g} of {before:g}' or as '{score:g} of {now:g}'"
        )
    return before if now < score <= before else now


def _work(row: Row, name: str) -> str | None:
    """Return a hash of the written answer, or else of the whole notebook. Return None if the record has none."""
    for answer in row.answers:
        if answer.name == name:
            return hashlib.sha256(repr(answer.text).encode()).hexdigest()[:16]
    if not row.graded:
        return "nothing"
    return row.result.text_sha256 or None
