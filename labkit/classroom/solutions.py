"""`labkit.solution`: an exercise's worked answer, where the student's copy of the course has it.

The course's own repository has every answer, in the labs' sources. A class's release has a page of solutions for each
lab that the instructor has chosen. A wheel has none.
"""

from __future__ import annotations

import re
from pathlib import Path

from labkit import files, labs
from labkit.checks import catalogue, hints
from labkit.classroom import reading
from labkit.labs import Lab


def released_file(lab: Lab) -> Path:
    return labs.ROOT / "solutions" / f"{lab.name}.md"


def page(lab: Lab) -> str:
    """Return the page of a lab's solutions, with a section for each exercise and each review question."""
    from labkit.classroom import build

    cells = build.solved(lab).cells
    explanations = build.explanations(lab)
    sections = [f"# {cells[0].source.strip().splitlines()[0].lstrip('# ')}: solutions"]
    questions = 0
    for cell in cells:
        answer = re.sub(r"^ *### (BEGIN|END) SOLUTION *\n?", "", cell.source, flags=re.M).strip()
        if reading.answer_id(cell):
            sections.append(f"## `{cell.id}`\n\n```python\n{answer}\n```\n\n{explanations.get(cell.id, '')}".strip())
        elif reading.written_id(cell):
            questions += 1
            sections.append(f"## Written answer {questions}\n\n{answer}")
    return "\n\n".join(sections) + "\n"


def solution(name: str) -> hints.Text:
    """Return an exercise's worked answer, and why it works. If this copy of the course has none, say so."""
    exercise = hints.exercise_named(name)
    lab = labs.find(catalogue.find(exercise).lab)
    text = ""
    if lab.source.is_file():
        text = page(lab)
    elif released_file(lab).is_file():
        text = files.read_text(released_file(lab), reading.LIMIT)
    if section := re.search(rf"^## `{exercise}`\s.*?(?=^## |\Z)", text, re.M | re.S):
        return hints.Text(section[0].strip())
    return hints.Text(
        f"This copy of the course has no solutions for lab {lab.number}. In a class, your instructor can release them "
        "after the deadline. If you study alone, run `make lab` in a clone of the course's own repository, which has them all."
        f'\n\nThe hints are always here: open them below the check, or run `labkit.hint("{exercise}")`.'
    )
