"""Pack an answer for the ranks, and find out what its code shows without running it."""

from __future__ import annotations

import contextlib
import difflib
import inspect
import os
import re
import types
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from labkit import files
from labkit.checks import reach, scaffolds, slips
from labkit.checks.catalogue import Exercise
from labkit.ranks import pickling

SCRIPT_LIMIT = 1_000_000  # bytes
_PLACEHOLDER = "raise NotImplementedError"
# This matches the placeholder and a line of the same block below it, which can never run.
_CODE_AFTER_PLACEHOLDER = re.compile(rf"^( *){_PLACEHOLDER}.*\n(?: *(?:#.*)?\n)*\1 *([^\s#].*)", re.M)


class Script(NamedTuple):
    """The answer to an exercise that asks for a whole program."""

    name: str
    text: str


@dataclass
class Answer:
    pickle: bytes  # Only the ranks load it, because loading it runs the student's code.
    modules: list[str] = field(default_factory=list)  # the large libraries that loading the pickle imports
    untouched: bool = False
    uses: list[str] = field(default_factory=list)  # the other exercises whose answers it calls
    slip: str = ""  # the hint on a common mistake that its source shows


def pack(exercise: Exercise, answer: Any) -> Answer:
    """Pack an answer, which is a function, a class, or the path of a script."""
    if isinstance(answer, str | os.PathLike):
        answer = Script(Path(answer).name, files.read_text(Path(answer), SCRIPT_LIMIT))
    packed, modules = pickling.pack(answer, "Your answer, or a value that it uses,")
    slip = slips.find(answer, scaffolds.handout(exercise.lab).returning.get(exercise.name, []))
    return Answer(packed, modules, is_untouched(exercise, answer), list(earlier_answers(exercise, answer)), slip)


def is_untouched(exercise: Exercise, answer: Any) -> bool:
    """Return whether the answer is still the unfinished code that was handed out."""
    if isinstance(answer, Script):
        lines = [line.partition("#")[0].strip() for line in answer.text.splitlines()]
        return [line for line in lines if line] == [_PLACEHOLDER]
    functions = reach.functions_of(answer)
    if not functions or any(_has_code_after_placeholder(exercise, function) for function in functions):
        return False
    if all(_only_raises(function) for function in functions):
        return True
    if exercise.is_script:
        return False
    outlines = [scaffolds.outline(function.__code__) for function in functions]
    return outlines == scaffolds.outlines(exercise.lab, exercise.name)


def _only_raises(function: types.FunctionType) -> bool:
    names, variables, steps = scaffolds.outline(function.__code__)
    operations = [name for name, _ in steps if name != "RESUME"]
    has_locals = len(variables) > len(inspect.signature(function).parameters)
    return names == ("NotImplementedError",) and operations == ["LOAD_GLOBAL", "RAISE_VARARGS"] and not has_locals


def _has_code_after_placeholder(exercise: Exercise, function: types.FunctionType) -> bool:
    """Return whether the student wrote code below the `raise`. Python drops it, so only the source shows it."""
    handed_out = scaffolds.handout(exercise.lab).cells.get(exercise.name, "")
    with contextlib.suppress(OSError, SyntaxError):
        return not _after_placeholders(inspect.getsource(function)) <= _after_placeholders(handed_out)
    return False


def _after_placeholders(code: str) -> set[str]:
    return {line.strip() for _, line in _CODE_AFTER_PLACEHOLDER.findall(code)}


def earlier_answers(exercise: Exercise, answer: Any) -> dict[str, Any]:
    """Return the answers to the lab's other exercises that this answer calls or inherits from, in the lab's order."""
    reached = reach.globals_of(answer)
    names = scaffolds.handout(exercise.lab).answer_names
    return {other: reached[name] for other, name in names.items() if name in reached and other != exercise.name}


def misspelling(exercise: Exercise, names: Iterable[str]) -> str | None:
    """Return a hint if one of the student's `names` is nearly the name that the answer should have."""
    handout = scaffolds.handout(exercise.lab)
    wanted = handout.answer_names.get(exercise.name, exercise.name)
    own = {name.lower(): name for name in names if name not in {*handout.defined, *handout.answer_names.values()}}
    if near := difflib.get_close_matches(wanted.lower(), own, n=1, cutoff=0.8):
        return f"You wrote {own[near[0]]}, and the check looks for {wanted}. If that is your answer, rename it."
    return None


def names_beside(answer: Any) -> list[str]:
    """Return the names of the student's other functions and classes, or of the scripts in the same folder."""
    if isinstance(answer, str | os.PathLike):
        return [path.name for path in Path(answer).parent.glob("*.py")]
    functions = reach.functions_of(answer)
    notebook = dict(functions[0].__globals__) if functions else {}
    return [name for name, value in notebook.items() if value is not answer and reach.functions_of(value)]
