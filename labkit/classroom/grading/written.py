"""Find the answers to the review questions, which are written in words and marked by hand."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from labkit import labs
from labkit.classroom import edition, reading

KEPT = 20_000  # characters of an answer


@dataclass(frozen=True)
class Question:
    name: str
    asking_cell: str  # the text of the cell above the answer's
    points: float

    @property
    def text(self) -> str:
        """Return the question alone. The first question's cell also holds the section's heading."""
        starts = [found.start() for found in re.finditer(r"^\*\*\d+\.\*\*", self.asking_cell, re.M)]
        return self.asking_cell[max(starts, default=0) :]


@dataclass(frozen=True)
class Answer:
    name: str
    question: str
    points: float
    text: str | None  # empty if it was left blank; None if its place in the notebook is gone


def answers_in(notebook: Any, questions: list[Question], handed_out: Collection[str]) -> list[Answer]:
    """Return the student's answer to each question. `handed_out` holds the hash of each cell that the lab gave."""
    return [Answer(q.name, q.text, q.points, _find(notebook.cells, q, questions, handed_out)) for q in questions]


def _find(cells: list[Any], question: Question, questions: list[Question], handed_out: Collection[str]) -> str | None:
    """Return the text of one answer, or None if its cells are gone.

    Students also write in the question's own cell and in new cells below it, and some editors drop the metadata.
    """

    def is_answer_to(cell: Any, other: Question) -> bool:
        return other.name in (cell.id, reading.written_id(cell))

    def belongs_elsewhere(cell: Any) -> bool:
        text = cell.source.strip()
        others = [other for other in questions if other != question]
        if any(is_answer_to(cell, other) or other.text in text for other in others):
            return True
        return edition.digest(text) in handed_out and text != reading.WRITTEN

    asked_at = [index for index, cell in enumerate(cells) if question.text in cell.source]
    labelled = [index for index, cell in enumerate(cells) if is_answer_to(cell, question)]
    if not asked_at and not labelled:
        return None
    parts = {index: cells[index].source.partition(question.text)[2] for index in asked_at}
    parts |= {index: cells[index].source for index in labelled if index not in parts}
    for start in list(parts):
        for index in range(start + 1, len(cells)):
            if index in parts or belongs_elsewhere(cells[index]):
                break
            parts[index] = cells[index].source
    texts = [parts[index].replace(reading.WRITTEN, "").strip() for index in sorted(parts)]
    text = "\n\n".join(dict.fromkeys(filter(None, texts)))
    return text if len(text) <= KEPT else f"{text[:KEPT]}\n\n(The rest is cut off.)"


@functools.cache
def model_answers(lab: str) -> dict[str, str]:
    """Return the model answer to each question. Only a clone of the course has them."""
    if lab not in labs.everything() or not labs.find(lab).source.exists():
        return {}
    from labkit.classroom import build

    cells = [cell for cell in build.solved(labs.find(lab)).cells if reading.written_id(cell)]
    return {cell.id: re.sub(r"### (BEGIN|END) SOLUTION", "", cell.source).strip() for cell in cells}
