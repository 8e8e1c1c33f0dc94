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
            yield Mutant(_place(cell, node) + _change(cell, node, new), cell.replacing([(node, new)]))
        for keyword in _keywords_to_drop(node):
            shorter = ast.Call(node.func, node.args, [other for other in node.keywords if other is not keyword])
            label = f"{_place(cell, node)}{_name_called(node)} without {ast.unparse(keyword)}"
            yield Mutant(label, cell.replacing([(node, ast.unparse(shorter))]))


def _is_only_printed(cell: Cell, node: Any) -> bool:
    """Return whether the node serves only a `print` or an error's message. No check reads those."""
    return any(_prints(outer) or isinstance(outer, ast.Raise) for outer in [node, *cell.above(node)])


def _prints(node: Any) -> bool:
    if isinstance(node, ast.If):
        return all(map(_prints, node.body + node.orelse))
    return isinstance(node, ast.Expr) and _name_called(node.value) == "print"


def _place(cell: Cell, node: Any) -> str:
    functions = cell.functions_around(node)
    return f"in {functions[0].name}: " if functions else ""


def _change(cell: Cell, node: Any, new: str) -> str:
    """Return, for example, `n - 1 -> n + 1`. A bare number or name is shown with the code around it."""
    old = ast.unparse(node).partition("\n")[0]
    new = new.partition("\n")[0]
    if isinstance(node, ast.Constant | ast.Name):
        context = next(above for above in cell.above(node) if len(ast.unparse(above)) > 12)
        return f"{old} -> {new} in {ast.unparse(context).splitlines()[0]}"
    return f"{old} -> {new}"


def _replacements(cell: Cell, node: Any) -> Iterator[str]:
    if _can_be_dropped(cell, node):
        yield "pass"
    if isinstance(node, ast.With) and not any(item.optional_vars for item in node.items):
        yield ast.unparse(ast.If(ast.Constant(True), node.body, []))
    if isinstance(node, ast.AugAssign):
        yield f"{ast.unparse(node.target)} = {ast.unparse(node.value)}"
    if _name_called(node) in _EASILY_FORGOTTEN and isinstance(node.func, ast.Attribute):
        yield ast.unparse(node.func.value)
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


def _keywords_to_drop(node: Any) -> list[ast.keyword]:
    if _name_called(node) in (None, "add_argument"):  # An option's value is tried where it is used: see assumptions.py.
        return []
    return [keyword for keyword in node.keywords if keyword.arg not in _WITHOUT_EFFECT_ON_A_RIGHT_ANSWER]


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
