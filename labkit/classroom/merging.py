"""Carry a student's work from their saved notebook into today's notebook of the same lab.

Today's notebook gives the cells and their order. An answer, or a given cell that the student has edited, takes the
place of today's cell. Any other cell that the student wrote stays next to the cells that it stood beside.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from nbformat.v4 import new_markdown_cell

from labkit.classroom import edition, reading

_TOP = "the top"  # stands for the place above the first cell. No cell's id has a space
NOTE = "> **Note from `labkit update`:**"
_NO_PLACE = (
    f"{NOTE} The next cell has your changes, but this edition of the lab has rewritten or removed that cell. "
    "Copy what you still need, and then delete the next cell and this note."
)
_NEW_SCAFFOLD = (
    f"{NOTE} The given code for the next cell has changed. Your version is kept. "
    "Check that it still fits the new code, which is:\n\n```python\n{}\n```"
)


def merge(old: Any, today: Any) -> tuple[Any, int]:
    """Return today's notebook with the student's work in it, and the number of notes that were added for them."""
    given_then = edition.given(old)
    given_now = edition.given(today)
    all_given = {*given_then.values(), *given_now.values()}
    places = _find_places(old, today)
    todays_cells = {cell.id: cell for cell in today.cells}

    filled = {}
    above: dict[str, list[Any]] = defaultdict(list)
    below: dict[str, list[Any]] = defaultdict(list)
    waiting: list[Any] = []  # These cells followed a cell that is gone. They go above the next cell that is kept.
    anchor: str | None = _TOP
    notes = 0
    for cell in old.cells:
        digest = edition.digest(cell.source)
        is_untouched = digest in all_given
        is_own_copy = cell.id not in given_then and cell.cell_type == "code" and digest in given_now.values()
        if place := places.get(cell.id):
            anchor = place
            above[place] += waiting
            waiting = []
            filled[place] = _fill(todays_cells[place], cell, is_untouched)
            if not is_untouched and given_then.get(place, given_now[place]) != given_now[place]:
                above[place].append(new_markdown_cell(_NEW_SCAFFOLD.format(todays_cells[place].source)))
                notes += 1
        elif is_untouched and not is_own_copy:
            anchor = None
        elif cell.id in given_then:
            anchor = None
            waiting += [new_markdown_cell(_NO_PLACE), _as_own(cell)]
            notes += 1
        elif anchor:
            below[anchor].append(_as_own(cell))
        else:
            waiting.append(_as_own(cell))

    merged = copy.deepcopy(today)
    merged.cells = below[_TOP]
    for cell in today.cells:
        merged.cells += [*above[cell.id], filled.get(cell.id, cell), *below[cell.id]]
    merged.cells += waiting
    merged.metadata = old.metadata | {"labkit": today.metadata.labkit}  # The student's choice of kernel stays.
    return merged, notes


def _find_places(old: Any, today: Any) -> dict[str, str]:
    """Return, by the id of an old cell, the id of today's cell that it corresponds to.

    Some editors drop ids and metadata, so there are several signs. The surest sign is tried first.
    """
    given_then = edition.given(old)
    given_now = edition.given(today)
    hashes = {cell.id: edition.digest(cell.source) for cell in old.cells}
    checks = [reading.CHECK.fullmatch(cell.source.strip()) for cell in today.cells]
    answer_names = {check[1]: check[2] for check in checks if check}
    places: dict[str, str] = {}
    old_above = {cell.id: previous.id for previous, cell in zip(old.cells, old.cells[1:], strict=False)}
    new_above = {cell.id: previous.id for previous, cell in zip(today.cells, today.cells[1:], strict=False)}

    def has_same_id(cell: Any, new: Any) -> bool:
        return cell.id == new.id

    def has_same_label(cell: Any, new: Any) -> bool:
        return cell.metadata.get("nbgrader", {}).get("grade_id") == new.id

    def has_given_text(cell: Any, new: Any) -> bool:
        if reading.written_id(new):  # Every question's answer cell is given with the same text.
            return False
        return hashes[cell.id] in (given_now[new.id], given_then.get(new.id))

    def defines_the_answer(cell: Any, new: Any) -> bool:
        return (
            new.id in answer_names and cell.cell_type == "code" and reading.defines(cell.source, answer_names[new.id])
        )

    def follows_the_question(cell: Any, new: Any) -> bool:
        if not reading.written_id(new) or cell.cell_type != "markdown" or cell.id in given_then:
            return False
        return places.get(old_above.get(cell.id, "")) == new_above[new.id]

    def sets_the_parameters(cell: Any, new: Any) -> bool:
        if not reading.tagged(new, "parameters") or cell.cell_type != "code":
            return False
        return reading.tagged(cell, "parameters") or reading.assigned(cell) == reading.assigned(new)

    signs: list[Callable[[Any, Any], bool]] = [
        has_same_id,
        has_same_label,
        has_given_text,
        defines_the_answer,
        follows_the_question,
        sets_the_parameters,
    ]
    for matches in signs:
        for new in today.cells:
            candidates = [cell for cell in old.cells if cell.id not in places and matches(cell, new)]
            if candidates and new.id not in places.values():
                places[candidates[0].id] = new.id
    return places


def _fill(new: Any, old: Any, is_untouched: bool) -> Any:
    """Return the cell that goes in the place of today's cell `new`, given the student's version of it."""
    if is_untouched:
        if old.cell_type == new.cell_type == "code" and old.source == new.source:
            return _with(new, outputs=old.outputs, execution_count=old.execution_count)
        return new
    cell = _with(old, id=new.id, metadata=old.metadata | new.metadata)
    if "attachments" in new and cell.cell_type != "code":
        cell["attachments"] = old.get("attachments", {}) | new.attachments
    if reading.tagged(new, "parameters") and set(reading.assigned(new)) - set(reading.assigned(old)):
        cell.source = f"{new.source}\n\n# Your own settings:\n{old.source}"
    return cell


def _as_own(cell: Any) -> Any:
    """Return the cell without the labels by which the grader or papermill would take it for one of the lab's."""
    metadata = {key: value for key, value in cell.metadata.items() if key != "nbgrader"}
    if "tags" in metadata:
        metadata["tags"] = [tag for tag in metadata["tags"] if tag != "parameters"]
    return _with(cell, metadata=metadata)


def _with(cell: Any, **changes: Any) -> Any:
    changed = copy.deepcopy(cell)
    changed.update(changes)
    return changed
