"""Notice state that an answer leaves behind for its next call: in a global, a default argument or a class attribute."""

from __future__ import annotations

from typing import Any

import torch

from labkit.checks import reach


def snapshot(answer: Any) -> dict[str, Any]:
    """Return a summary of each value that outlives a call of the answer, by a phrase that names it."""
    used = reach.globals_of(answer)
    places = {f"the global variable `{name}`": value for name, value in used.items()}
    for function in reach.all_functions(answer):
        places[f"a default argument of {function.__qualname__}"] = [function.__defaults__, function.__kwdefaults__]
        places[f"an attribute of the function {function.__qualname__}"] = vars(function)
    for owner in (answer, *used.values()):
        if isinstance(owner, type) and reach.functions_of(owner):
            attributes = {name: value for name, value in vars(owner).items() if not name.startswith("__")}
            places |= {f"the class attribute `{owner.__name__}.{name}`": value for name, value in attributes.items()}
    return {place: _summary(value, depth=3) for place, value in places.items()}


def _summary(value: Any, depth: int) -> Any:
    if isinstance(value, torch.Tensor):
        return None if value.is_meta or hasattr(value, "placements") else repr(value.detach().double().sum().item())
    if isinstance(value, list | tuple | set | dict):
        items = value.values() if isinstance(value, dict) else value
        return len(value), [_summary(item, depth - 1) for item in items if depth]
    return repr(value) if isinstance(value, int | float | str) else type(value).__name__


def changed(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    return [place for place, summary in after.items() if before.get(place) != summary]


def hint(place: str) -> str:
    return (
        f"Your answer keeps something in {place}, so each call starts with what the call before has left there. "
        "Make that value inside the function. In a class, make it in `__init__`, as an attribute of `self`."
    )
