"""Find and remove the nulls with which Arrow pads the objects in a column. The model would learn to write them."""

from __future__ import annotations

from typing import Any


def without_nulls(value: Any) -> Any:
    """Return the value without its nulls. With them, each tool call would hold all the other calls' arguments."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value


def was_padded(row: dict[str, Any], tools: Any) -> bool:
    """Return whether the row was exported from Arrow, as by `Dataset.to_json`, with a null for each absent key.

    Any other row keeps its nulls, because a tool may really be called with one.
    """
    turns = []
    for column in row.values():
        if isinstance(column, list):
            turns += [turn for turn in column if isinstance(turn, dict)]
    if any(turn.get("role") == "user" and turn.get("tool_calls", "") is None for turn in turns):
        return True
    parameters_of = {
        str(function.get("name")): _inner(_inner(function, "parameters"), "properties")
        for function in _functions(tools)
    }
    if any(None in parameters.values() for parameters in parameters_of.values()):
        return True
    calls = [call for turn in turns for call in _functions(turn.get("tool_calls"))]
    for call in calls:
        nulls = {name for name, argument in _inner(call, "arguments").items() if argument is None}
        parameters = parameters_of.get(str(call.get("name")))
        if parameters is not None and nulls - parameters.keys():
            return True
    return False


def _functions(items: Any) -> list[dict[str, Any]]:
    """Return the functions in a list of schemas or of calls. Each may be wrapped as {"function": ...}."""
    if not isinstance(items, list):
        return []
    return [_inner(item, "function") or item for item in items if isinstance(item, dict)]


def _inner(outer: dict[str, Any], key: str) -> dict[str, Any]:
    return outer[key] if isinstance(outer.get(key), dict) else {}
