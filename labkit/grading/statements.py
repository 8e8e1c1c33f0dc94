"""Cut a cell into top-level statements, each with the global names that it sets and reads."""

from __future__ import annotations

import ast
import dis
import re
import textwrap
import types
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

from IPython.core.inputtransformer2 import TransformerManager

ANYTHING = "*"  # set by statements that may define any name
_LOOKS_DEFINED = re.compile(r"^\s{0,3}(?:def|class)\s+(\w+)|^(\w+)\s*=", re.M)
_HARMLESS_MAGIC = re.compile(r"\A\s*%%(time|capture)\b.*\n")
_WRITES_MODULE = re.compile(r"\s*%%(?:writefile|file)\s+(?:-a\s+|--append\s+)?(?:\./)?(\w+)\.py")
_FILLERS = {"append", "extend", "add", "update", "insert", "setdefault", "register"}


@dataclass(frozen=True)
class Statement:
    cell: int
    source: str
    key: str  # equal for statements that differ only in layout and comments
    sets: frozenset[str]
    changes: frozenset[str] = frozenset()  # `x[0] = 1` and `x.append(1)` change x
    reads: frozenset[str] = frozenset()
    imports: bool = False
    broken: bool = False


def split(source: str, cell: int) -> list[Statement]:
    if module := _WRITES_MODULE.match(source):
        imported = frozenset(f"{name}.py" for name in re.findall(r"^\s*(?:import|from) (\w+)", source, re.M))
        return [Statement(cell, source, source, frozenset({f"{module[1]}.py"}), reads=imported | _appended(module))]
    code = _HARMLESS_MAGIC.sub("", source.removeprefix("\ufeff"))
    try:
        with warnings.catch_warnings(action="ignore"):
            try:
                tree = ast.parse(code)
            except SyntaxError:  # perhaps IPython's syntax
                tree = ast.parse(code := TransformerManager().transform_cell(code))
            return [_describe(node, code, cell) for node in tree.body]
    except Exception:  # SyntaxError above all; the parser has others for null bytes and deep nesting
        names = frozenset(a or b for a, b in _LOOKS_DEFINED.findall(source))
        return [Statement(cell, source, source, names, broken=True)]


def _appended(magic: re.Match[str]) -> set[str]:
    """`%%writefile -a` builds on the file, as `x += 1` does on x."""
    return {f"{magic[1]}.py"} if re.search(r"\s-(a|-append)\s", magic[0]) else set()


def unfence(markdown: str) -> str:
    """The code of a cell that was turned into text, with or without a fence around it."""
    return textwrap.dedent("\n".join(re.findall(r"```\w*\n(.*?)```", markdown, re.S)) or markdown)


def _describe(node: ast.stmt, code: str, cell: int) -> Statement:
    compiled = compile(ast.Module([node], []), "<cell>", "exec", dont_inherit=True)
    sets = set()
    reads = set()
    for block in _blocks(compiled):
        for step in dis.get_instructions(block):
            if step.opname == "STORE_GLOBAL" or (step.opname == "STORE_NAME" and block is compiled):
                sets.add(step.argval)
            elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                reads.add(step.argval)
            elif step.opname == "IMPORT_NAME":
                reads.add(f"{step.argval}.py")
    if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
        sets.add(ANYTHING)
    definition = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
    if not definition and reads & {"exec", "globals"}:
        sets.add(ANYTHING)
    changes = frozenset() if definition else frozenset(_changed(node))
    source = ast.get_source_segment(code, node) or ast.unparse(node)
    if decorators := getattr(node, "decorator_list", []):
        source = "\n".join(code.split("\n")[decorators[0].lineno - 1 : node.end_lineno])
    imports = isinstance(node, ast.Import | ast.ImportFrom)
    return Statement(cell, source, ast.dump(node), frozenset(sets), changes, frozenset(reads), imports)


def _blocks(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _blocks(constant)


def _changed(node: ast.stmt) -> Iterator[str]:
    for part in ast.walk(node):
        target: ast.expr | None = None
        if isinstance(part, ast.Attribute | ast.Subscript) and isinstance(part.ctx, ast.Store):
            target = part
        elif isinstance(part, ast.Call) and isinstance(part.func, ast.Attribute) and part.func.attr in _FILLERS:
            target = part.func
        while isinstance(target, ast.Attribute | ast.Subscript):
            target = target.value
        if isinstance(target, ast.Name):
            yield target.id
