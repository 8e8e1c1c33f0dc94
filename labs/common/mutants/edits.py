"""Mutants that change one place in an answer: they drop a statement or an argument, swap an operator, or shift an index."""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterator
from typing import Any

from .code import Cell, Mutant

_OPERATORS: dict[type, type] = {
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.Mult: ast.Add,
    ast.Div: ast.Mult,
    ast.FloorDiv: ast.Mod,
    ast.Mod: ast.FloorDiv,
    ast.BitAnd: ast.BitOr,
    ast.BitOr: ast.BitAnd,
    ast.And: ast.Or,
    ast.Or: ast.And,
    ast.Lt: ast.LtE,
    ast.LtE: ast.Lt,
    ast.Gt: ast.GtE,
    ast.GtE: ast.Gt,
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
}
_PAIRS = [("min", "max"), ("sum", "mean"), ("any", "all"), ("ceil", "floor"), ("SUM", "AVG"), ("MIN", "MAX")]
_OPPOSITES = dict(_PAIRS) | {second: first for first, second in _PAIRS}
# Leaving out one of these methods still gives a tensor of the same shape, so it is a mistake that runs.
_EASILY_FORGOTTEN = ("abs", "clamp", "clamp_min", "clone", "contiguous", "detach", "float", "sqrt", "to")
_WITHOUT_EFFECT_ON_A_RIGHT_ANSWER = ("strict", "help", "flush")


def mutants(cell: Cell) -> Iterator[Mutant]:
    for node in cell.solution_nodes():
        if _is_only_printed(cell, node):
            continue
        for new in _replacements(cell, node):
            yield Mutant(_label(cell, node, new), cell.replacing([(node, new)]))


def _is_only_printed(cell: Cell, node: Any) -> bool:
    """Return whether the node is part of a call to `print`, or of an error's message. No check reads those."""
    call = node.value if isinstance(node, ast.Expr) else node
    is_in_a_message = any(isinstance(above, ast.Raise) for above in cell.above(node))
    return is_in_a_message or any(_name_called(outer) == "print" for outer in [call, *cell.above(node)])


def _label(cell: Cell, node: Any, new: str) -> str:
    """Return, for example, `in f: n - 1 -> n + 1`. A bare number or name is shown with the code around it."""
    functions = cell.functions_around(node)
    place = f"in {functions[0].name}: " if functions else ""
    old = ast.unparse(node).partition("\n")[0]
    new = new.partition("\n")[0]
    if isinstance(node, ast.Constant | ast.Name):
        context = next(above for above in cell.above(node) if len(ast.unparse(above)) > 12)
        return f"{place}{old} -> {new} in {ast.unparse(context).splitlines()[0]}"
    return f"{place}{old} -> {new}"


def _replacements(cell: Cell, node: Any) -> Iterator[str]:
    if _can_be_dropped(cell, node):
        yield "pass"
    if isinstance(node, ast.With) and not any(item.optional_vars for item in node.items):
        yield ast.unparse(ast.If(ast.Constant(True), node.body, []))
    if isinstance(node, ast.AugAssign):
        yield f"{ast.unparse(node.target)} = {ast.unparse(node.value)}"
    if isinstance(node, ast.Call):
        yield from _without_an_argument(node)
    if _is_a_group(cell, node):
        yield "None"  # which is the default group
    yield from _with_another_operator(cell, node)
    if isinstance(node, ast.Constant) and isinstance(node.value, bool):
        if getattr(cell.parents[node], "arg", None) is None:  # A keyword's flag is dropped with its keyword.
            yield str(not node.value)
    elif isinstance(node, ast.Constant) and isinstance(node.value, int) and _is_an_index_or_a_term(cell, node):
        yield str(node.value + 1)


def _can_be_dropped(cell: Cell, node: Any) -> bool:
    if isinstance(node, ast.Expr):
        is_a_docstring = isinstance(node.value, ast.Constant)
        return not is_a_docstring and _name_called(node.value) != "add_argument"
    if isinstance(node, ast.If):
        return not node.orelse and not cell.lines[node.lineno - 1].lstrip().startswith(b"elif")
    if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
        # Without the only assignment to a name, the code cannot run at all.
        scope = next(iter(cell.functions_around(node)), cell.tree)
        bound = [other.arg for other in ast.walk(scope) if isinstance(other, ast.arg)]
        bound += [n.id for n in ast.walk(scope) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
        return bound.count(node.targets[0].id) > 1
    if isinstance(node, ast.Assign):
        return not isinstance(node.targets[0], ast.Tuple)
    return isinstance(node, ast.AugAssign | ast.Delete | ast.Break | ast.Continue)


def _name_called(node: Any) -> str | None:
    if not isinstance(node, ast.Call):
        return None
    return getattr(node.func, "attr", None) or getattr(node.func, "id", None)


def _without_an_argument(call: ast.Call) -> Iterator[str]:
    """Yield the call without one of its keywords, and a tensor without the method that was called on it."""
    if _name_called(call) == "add_argument":
        return  # Each option's value is tried where it is used: see assumptions.py.
    for keyword in call.keywords:
        if keyword.arg not in _WITHOUT_EFFECT_ON_A_RIGHT_ANSWER:
            others = [other for other in call.keywords if other is not keyword]
            yield ast.unparse(ast.Call(call.func, call.args, others))
    if isinstance(call.func, ast.Attribute) and call.func.attr in _EASILY_FORGOTTEN:
        yield ast.unparse(call.func.value)


def _is_a_group(cell: Cell, node: Any) -> bool:
    """Return whether the node names a process group, and is given to a call by its position."""
    name = _name_called(node) or getattr(node, "attr", None) or getattr(node, "id", "")
    is_positional = (
        node in getattr(cell.parents[node], "args", []) if isinstance(cell.parents[node], ast.Call) else False
    )
    return is_positional and name.endswith("group")


def _with_another_operator(cell: Cell, node: Any) -> Iterator[str]:
    changed = copy.deepcopy(node)
    if isinstance(node, ast.BinOp | ast.BoolOp) and type(node.op) in _OPERATORS:
        changed.op = _OPERATORS[type(node.op)]()
    elif isinstance(node, ast.Compare) and type(node.ops[0]) in _OPERATORS:
        changed.ops[0] = _OPERATORS[type(node.ops[0])]()
    elif isinstance(node, ast.UnaryOp) and not isinstance(node.operand, ast.Constant):
        changed = node.operand
    elif isinstance(node, ast.Attribute) and node.attr in _OPPOSITES:
        changed.attr = _OPPOSITES[node.attr]
    elif isinstance(node, ast.Name) and node.id in ("min", "max", "any", "all"):
        changed.id = _OPPOSITES[node.id]
    else:
        return
    yield ast.unparse(changed)


def _is_an_index_or_a_term(cell: Cell, number: ast.Constant) -> bool:
    parent = cell.parents[number]
    if isinstance(parent, ast.UnaryOp | ast.Tuple):
        parent = cell.parents[parent]
    return isinstance(parent, ast.Subscript | ast.Slice | ast.BinOp | ast.Compare) or _name_called(parent) == "range"
