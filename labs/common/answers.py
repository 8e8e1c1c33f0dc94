"""Load a lab's reference answers without running the whole lab. Tests and benchmarks use this."""

from __future__ import annotations

import functools
import linecache
from collections.abc import Callable, Mapping
from typing import Any

from labkit.checks.answers import Script
from labkit.classroom import build, reading
from labkit.labs import Lab

Edit = Callable[[str], str]  # takes the code of an answer's cell, and returns other code


@functools.cache
def _cells(lab: Lab) -> list[Any]:
    return build.solved(lab).cells


def load_answers(lab: Lab, edits: Mapping[str, Edit] | None = None, last: str | None = None) -> dict[str, Any]:
    """Return each exercise's answer, by the exercise's name.

    `edits` change the cells of some exercises first. The cells below the exercise named by `last` are not run.
    """
    edits = edits or {}
    names: dict[str, Any] = {"__name__": "__main__"}
    answers = {}
    for cell in _cells(lab):
        code = edits[cell.id](cell.source) if cell.id in edits else cell.source
        is_needed = reading.answer_id(cell) or reading.tagged(cell, "parameters") or reading.tagged(cell, "setup")
        if check := reading.CHECK.fullmatch(cell.source.strip()):
            exercise, answer_name = check.groups()
            answers[exercise] = names[answer_name]
            if exercise == last:
                break
        elif is_needed and code.startswith("%%writefile"):
            magic, _, program = code.partition("\n")
            file_name = magic.split()[-1]
            names[file_name] = Script(file_name, program)
        elif is_needed:
            file_name = f"<{lab.name} {cell.id}>"
            # A hint can quote a line of the answer, and reads it from linecache.
            linecache.cache[file_name] = (0, None, code.splitlines(keepends=True), file_name)
            exec(compile(code, file_name, "exec", dont_inherit=True), names)
    return answers
