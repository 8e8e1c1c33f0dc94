"""Mutants that assume a size or a value, and so ignore the argument that gives it.

Our answer runs once with a probe on each argument, option and size. Where a probe sees one value in all the cases,
a mutant writes that value in its place. A student could do the same, and the check would not notice.
"""

from __future__ import annotations

import ast
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .code import Cell, Mutant

_SIZE = re.compile(
    r"[\w.]*get_world_size\([\w.]*\)|len\([\w.]+\)|[\w.]+\.(size\(-?\d*\)|numel\(\)|shape\[-?\d\]|dtype)"
)
_OPTION = re.compile(r"(\w+\.)?(args|options|config)\.\w+")
_CONSTANT = re.compile(r"True|False|None|-?\d[\d.e+-]*|'[\w.-]*'|torch\.\w+")
# This expression writes a value to a file and returns the value. Of a tensor or a model, it writes only the type.
_PROBE = (
    "(lambda value: (open({path!r}, 'a', buffering=1).write('{number} %s\\n' % (repr(value) "
    "if type(value).__name__ in ('bool', 'NoneType', 'int', 'float', 'str', 'dtype') else '?')), value)[1])({code})"
)


def mutants(cell: Cell, passes: Callable[[str], bool]) -> Iterator[Mutant]:
    """Yield the mutants. `passes` runs the exercise's check on a version of the cell."""
    uses = _uses(cell)
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "values")
        log.touch()
        probes = [
            (node, _PROBE.format(path=str(log), number=number, code=ast.unparse(node)))
            for number, nodes in enumerate(uses.values())
            for node in nodes
        ]
        if not passes(cell.replacing(probes)):
            raise RuntimeError("Our own answer fails its check.")
        seen = defaultdict(set)
        for line in log.read_text().splitlines():
            number, _, value = line.partition(" ")
            seen[number].add(value)
    for place, (name, nodes) in enumerate(uses.items()):
        values = seen[str(place)]
        if len(values) == 1 and _CONSTANT.fullmatch(value := values.pop()):
            yield Mutant(f"{name} is fixed", cell.replacing((node, value) for node in nodes))


def _uses(cell: Cell) -> dict[str, list[Any]]:
    """Return the places where the solution reads each argument, option and size."""
    found = defaultdict(list)
    probed: set[ast.AST] = set()
    for node in cell.solution_nodes():
        is_read = isinstance(node, ast.expr) and isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
        if not is_read or probed.intersection(cell.above(node)):
            continue
        code = ast.unparse(node)
        functions = cell.functions_around(node)
        is_given = bool(functions) and code in _given_names(functions[-1])
        if is_given or _SIZE.fullmatch(code) or _OPTION.fullmatch(code):
            found[f"in {functions[-1].name}: {code}" if functions else code].append(node)
            probed.add(node)
    return found


def _given_names(function: ast.FunctionDef) -> set[str]:
    """Return the function's parameters, and the names that it gives to sizes, as in `rows, width = x.shape`."""
    names = {argument.arg for argument in function.args.args + function.args.kwonlyargs} - {"self", "ctx"}
    for node in ast.walk(function):
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Tuple):
            targets = [ast.unparse(target) for target in node.targets[0].elts]
            if ast.unparse(node.value).endswith(".shape"):
                names.update(targets)
            elif isinstance(node.value, ast.Tuple):
                values = map(ast.unparse, node.value.elts)
                names.update(name for name, value in zip(targets, values, strict=False) if _SIZE.fullmatch(value))
    return names
