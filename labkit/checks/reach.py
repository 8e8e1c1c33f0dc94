"""Find the student's own functions and classes that an answer is made of."""

from __future__ import annotations

import dis
import inspect
import types
from collections.abc import Iterator
from typing import Any

from labkit.ranks import source


def functions_of(value: Any) -> list[types.FunctionType]:
    """Return the function itself, or a class's own methods, if the student's cells define them."""
    members = vars(value).values() if isinstance(value, type) else [value]
    found = [inspect.unwrap(member) for member in members if isinstance(member, types.FunctionType | staticmethod)]
    return [f for f in found if isinstance(f, types.FunctionType) and _is_students(f)]


def _is_students(function: types.FunctionType) -> bool:
    return function.__module__ == "__main__" or source.is_users(function.__code__.co_filename)


def globals_of(answer: Any) -> dict[str, Any]:
    """Return, by name, each base class and each global that the answer uses, directly or through a helper."""
    reached: dict[str, Any] = {}
    waiting = [answer]
    while waiting:
        for name, value in _mentioned_by(waiting.pop()):
            if name not in reached:
                reached[name] = value
                waiting.append(value)
    return reached


def all_functions(answer: Any) -> list[types.FunctionType]:
    """Return the answer's own functions, and then those of the helpers and the earlier answers that it uses."""
    return [function for value in (answer, *globals_of(answer).values()) for function in functions_of(value)]


def _mentioned_by(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, type):
        yield from ((base.__name__, base) for base in value.__bases__)
    for function in functions_of(value):
        for name in _global_names(function.__code__):
            if name in function.__globals__:
                yield name, function.__globals__[name]


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)
