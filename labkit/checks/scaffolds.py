"""What a student was handed: each exercise's unfinished cell (its scaffold), its hints, and the lab's own names."""

from __future__ import annotations

import dis
import functools
import json
import re
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from labkit import labs

# A check cell: the exercise, and the name of the function, class or script that answers it.
CHECK = re.compile(r'labkit\.check\("(\w+)", "?([\w.]+)"?\)')
HINTS_CELL = "hints-"  # The id of an exercise's cell of hints is this, and then the exercise's name.
# Whether Python emits these depends on the layout, and on what else stands in the cell.
_INCIDENTAL = ("NOP", "PUSH_NULL", "LOAD_METHOD", "LOAD_ATTR")


@dataclass
class Handout:
    answer_names: dict[str, str] = field(default_factory=dict)  # by exercise, in the order of the lab
    cells: dict[str, str] = field(default_factory=dict)  # by exercise: the source of its scaffold
    hints: dict[str, str] = field(default_factory=dict)  # by exercise: the source of its cell of hints
    returning: dict[str, list[str]] = field(default_factory=dict)  # by exercise: the functions that must return a value
    given_code: list[str] = field(default_factory=list)  # the source of every other code cell
    defined: set[str] = field(default_factory=set)  # every function and class of the lab's own


@functools.cache
def handout(lab: str) -> Handout:
    found = Handout()
    for cell in json.loads(labs.find(lab).notebook.read_bytes())["cells"]:
        source = "".join(cell["source"])
        if cell["id"].startswith(HINTS_CELL):
            found.hints[cell["id"].removeprefix(HINTS_CELL)] = source
        if cell["cell_type"] != "code":
            continue
        found.defined |= set(re.findall(r"^(?:def|class) (\w+)", source, re.M))
        if check := CHECK.fullmatch(source.strip()):
            found.answer_names[check[1]] = check[2]
        elif cell["metadata"].get("nbgrader", {}).get("solution"):
            found.cells[cell["id"]] = source
            found.returning[cell["id"]] = cell["metadata"].get("returning", [])
        else:
            found.given_code.append(source)
    return found


def handout_with(exercise: str) -> Handout:
    """Return the handout of the lab that has this exercise, or an empty one."""
    handouts = map(handout, labs.everything())
    return next((found for found in handouts if exercise in found.answer_names), Handout())


def all_answer_names() -> dict[str, str]:
    """Return the name of each exercise's function, class or script, for all the labs."""
    return {exercise: name for lab in labs.everything() for exercise, name in handout(lab).answer_names.items()}


def outline(code: types.CodeType) -> Any:
    """Return a summary of the bytecode, which is equal for two functions that differ only in comments and layout."""
    steps = [
        (step.opname, step.argrepr if step.opname == "LOAD_CONST" and not _is_code(step.argval) else "")
        for step in dis.get_instructions(code)
        if step.opname not in _INCIDENTAL
    ]
    return code.co_names, code.co_varnames, steps


def outlines(lab: str, exercise: str) -> list[Any]:
    """Return the outline of the exercise's unfinished function, or of each method of its unfinished class."""
    source = handout(lab).cells.get(exercise)
    if source is None:
        return []
    (definition,) = _inside(compile(source, "<scaffold>", "exec", dont_inherit=True))
    is_class = re.search(r"^class ", source, re.M)
    functions = _inside(definition) if is_class else [definition]
    return [outline(code) for code in functions]


def _is_code(value: Any) -> bool:
    return isinstance(value, types.CodeType)


def _inside(code: types.CodeType) -> Iterator[types.CodeType]:
    return filter(_is_code, code.co_consts)
