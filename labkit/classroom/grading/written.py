"""Find the answers to the review questions, which are written in words and marked by hand."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from labkit.classroom import edition, reading

KEPT = 20_000  # characters of an answer
PICTURES_KEPT = 3_000_000  # characters of an answer's pictures, which are in base64
_PICTURE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")  # An SVG picture can hold a script.


@dataclass(frozen=True)
class Question:
    name: str
    asking_cell: str  # the text of the cell above the answer's
    points: float
    pictures: dict[str, str] = field(default_factory=dict)  # by the name of the attachment, as `data:` addresses

    @classmethod
    def asked_in(cls, cell: Any, name: str, points: float) -> Question:
        return cls(name, cell.source.strip(), points, _pictures_of(cell))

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
    pictures: dict[str, str] = field(default_factory=dict)  # those that the question and the answer show


def answers_in(notebook: Any, questions: list[Question], handed_out: Collection[str]) -> list[Answer]:
    """Return the student's answer to each question. `handed_out` holds the hash of each cell that the lab gave."""
    answers = []
    for question in questions:
        parts = _find(notebook.cells, question, questions, handed_out)
        pictures = {name: data for name, data in question.pictures.items() if name in question.text}
        text = None if parts is None else _join(parts, notebook.cells, pictures)
        answers.append(Answer(question.name, question.text, question.points, text, pictures))
    return answers


def _pictures_of(cell: Any) -> dict[str, str]:
    """Return the pictures that are pasted into a cell, as `data:` addresses, by their names."""
    found = {}
    for name, bundle in cell.get("attachments", {}).items():
        for kind in _PICTURE_TYPES:
            if isinstance(bundle, dict) and isinstance(bundle.get(kind), str | list):
                encoded = re.sub(r"[^A-Za-z0-9+/=]", "", "".join(map(str, bundle[kind])))
                found[name] = f"data:{kind};base64,{encoded}"
    return found


def _join(parts: dict[int, str], cells: list[Any], pictures: dict[str, str]) -> str:
    """Return the text of an answer, and add the pictures that it shows to `pictures`."""
    texts = []
    for index in sorted(parts):
        text = parts[index].replace(reading.WRITTEN, "").strip()
        for name, data in _pictures_of(cells[index]).items():
            # Two cells may each have an image.png, so a picture is named after its content.
            unique = hashlib.sha256(data.encode()).hexdigest()[:12]
            spellings = "|".join(map(re.escape, [name, name.replace(" ", "%20")]))
            text, uses = re.subn(rf"attachment:({spellings})(?=[\s)\"'])", f"attachment:{unique}", text)
            if uses and len(data) + sum(map(len, pictures.values())) <= PICTURES_KEPT:
                pictures[unique] = data
        texts.append(text)
    text = "\n\n".join(dict.fromkeys(filter(None, texts)))
    return text if len(text) <= KEPT else f"{text[:KEPT]}\n\n(The rest is cut off.)"


def _find(
    cells: list[Any], question: Question, questions: list[Question], handed_out: Collection[str]
) -> dict[int, str] | None:
    """Return the text of one answer in each cell that has some, by the cell's index. Return None if its cells are gone.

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
    return parts
