"""Read an answer's source for two mistakes that everybody makes: no `return`, and using the result of a collective."""

from __future__ import annotations

import ast
import contextlib
import inspect
import textwrap
import types
from collections.abc import Collection
from typing import Any

from labkit.checks import reach

_IN_PLACE = ("all_gather", "all_reduce", "all_to_all", "broadcast", "gather", "recv", "reduce", "scatter")  # prefixes


def find(answer: Any, returning: Collection[str]) -> str:
    """Return a hint on the first such mistake, or "". `returning` names the functions that must return a value."""
    for function in reach.functions_of(answer):
        with contextlib.suppress(OSError, SyntaxError):  # A function that was made by `exec` has no source.
            definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
            must_return = function.__name__ in returning and isinstance(definition, ast.FunctionDef)
            if call := _collective_whose_result_is_used(definition, function, must_return):
                return (
                    f"Your code uses the result of `{ast.unparse(call)}`, but that call does not return a tensor. "
                    "It works in place: it writes into a tensor that you pass to it. "
                    "Make the call on a line of its own, and then use that tensor."
                )
            if must_return and not any(map(_gives_a_result, _own_nodes(definition))):
                return (
                    f"Your {function.__qualname__} has no `return` with a value, so its caller gets None. "
                    "End it with `return` and the result."
                )
    return ""


def _own_nodes(node: ast.AST) -> list[ast.AST]:
    """Return the nodes of a function's body, without those of the functions that are defined inside it."""
    children = [child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.FunctionDef | ast.Lambda)]
    return children + [below for child in children for below in _own_nodes(child)]


def _gives_a_result(node: ast.AST) -> bool:
    if isinstance(node, ast.Raise):  # An unfinished answer has a hint of its own.
        return "NotImplementedError" in ast.unparse(node)
    return isinstance(node, ast.Return | ast.Yield | ast.YieldFrom) and node.value is not None


def _collective_whose_result_is_used(
    definition: ast.AST, function: types.FunctionType, must_return: bool
) -> ast.Call | None:
    read = {node.id for node in ast.walk(definition) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    used: list[ast.AST | None] = []
    for node in ast.walk(definition):
        if isinstance(node, ast.Assign):
            target = node.targets[0]
            if not isinstance(target, ast.Name) or target.id in read:
                used.append(node.value)
        elif isinstance(node, ast.BinOp):
            used += [node.left, node.right]
        elif isinstance(node, ast.Attribute | ast.Subscript | ast.AugAssign):
            used.append(node.value)
    if must_return:
        used += [node.value for node in _own_nodes(definition) if isinstance(node, ast.Return)]
    return next((call for call in used if isinstance(call, ast.Call) and _works_in_place(call, function)), None)


def _works_in_place(call: ast.Call, function: types.FunctionType) -> bool:
    if any(keyword.arg in ("async_op", None) for keyword in call.keywords):
        return False  # The call may return a handle, which the answer is right to use.
    first, *others = ast.unparse(call.func).split(".")
    called = function.__globals__.get(first)
    for name in others:
        called = getattr(called, name, None) if isinstance(called, types.ModuleType) else None
    is_of_c10d = getattr(called, "__module__", None) == "torch.distributed.distributed_c10d"
    return is_of_c10d and getattr(called, "__name__", "").startswith(_IN_PLACE)
