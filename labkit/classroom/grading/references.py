"""Read a lab's own answers, for follow-through credit and for the pages. Only a clone of the course has them."""

from __future__ import annotations

import functools
import re

from labkit import labs
from labkit.classroom import reading


@functools.cache
def answers(lab: str) -> dict[str, str]:
    """Return the answer's cell of each exercise and each review question, by its name."""
    if lab not in labs.everything() or not labs.find(lab).source.exists():
        return {}
    from labkit.classroom import build

    cells = build.solved(labs.find(lab)).cells
    found = [cell for cell in cells if reading.answer_id(cell) or reading.written_id(cell)]
    return {cell.id: re.sub(r"### (BEGIN|END) SOLUTION", "", cell.source).strip() for cell in found}
