"""Find and remove the nulls with which Arrow pads the objects in a column. The model would learn to write them."""

from __future__ import annotations

from typing import Any


def without_nulls(value: Any) -> Any:
    """Arrow gives every object in a column the same keys, so each tool call would hold all the others' arguments."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value


def was_padded(row: dict[str, Any], tools: Any) -> bool:
    """Whether this row was exported from an Arrow table, as `Dataset.to_json` does, with a null for each absent key.

    Elsewhere a null is kept, because a tool may really be called with one.
    """
    turns = [turn for column in row.values() if isinstance(column, list) for turn in column if isinstance(turn, dict)]
    if any(turn.get("role") == "user" and turn.get("tool_calls", "") is None for turn in turns):
        return True
    parameters_of = {
        str(function.get("name")): _inner(_inner(function, "parameters"), "properties")
        for function in _functions(tools)
    }
    if any(None in parameters.values() for parameters in parameters_of.values()):
        return True
    for call in (call for turn in turns for call in _functions(turn.get("tool_calls"))):
        nulls = {name for name, argument in _inner(call, "arguments").items() if argument is None}
        parameters = parameters_of.get(str(call.get("name")))
        if parameters is not None and nulls - parameters.keys():
            return True
    return False


def _functions(items: Any) -> list[dict[str, Any]]:
    """Of a list of schemas or of calls, which may each be wrapped as {"function": ...}."""
    if not isinstance(items, list):
        return []
    return [_inner(item, "function") or item for item in items if isinstance(item, dict)]


def _inner(outer: dict[str, Any], key: str) -> dict[str, Any]:
    return outer[key] if isinstance(outer.get(key), dict) else {}
