"""Split a cell into top-level statements, each with the global names that it sets and reads."""

from __future__ import annotations

import ast
import dis
import functools
import re
import shlex
import textwrap
import types
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

from IPython.core.inputtransformer2 import TransformerManager

ANYTHING = "*"  # stands for the names that `import *`, `exec` and `%run` may define
_LOOKS_DEFINED = re.compile(r"^\s{0,3}(?:def|class)\s+(\w+)|^(\w+)\s*=", re.M)
_RUN_THEIR_CODE = ("time", "capture", "prun")  # magics whose code runs among the notebook's own names
_FILE_NAME = re.compile(r"[\w./-]+\.[A-Za-z]\w*")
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

    @property
    def is_definition(self) -> bool:
        """Return whether the statement defines a function, a class or a file."""
        return self.source.startswith(("@", "def ", "async def ", "class ", "%%"))


@functools.lru_cache(maxsize=256)  # Most cells are the same in every student's notebook.
def split(source: str, cell: int) -> list[Statement]:
    """Return the cell's statements. The cell is read as IPython reads it, with prompts, `!` lines and magics."""
    try:
        with warnings.catch_warnings(action="ignore"):
            code = TransformerManager().transform_cell(source.removeprefix("\ufeff"))
            return [found for node in ast.parse(code).body for found in _statements_of(node, code, cell)]
    except Exception:  # SyntaxError above all; the parser has others for null bytes and deep nesting
        names = frozenset(defined or assigned for defined, assigned in _LOOKS_DEFINED.findall(source))
        return [Statement(cell, source, source, names, broken=True)]


def _magic(node: ast.AST) -> list[str]:
    """If the node is IPython's call of a magic, return the magic's name, its line and any body."""
    if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("run_line_magic", "run_cell_magic"):
        words = [word.value for word in node.args if isinstance(word, ast.Constant) and isinstance(word.value, str)]
        return words if len(words) >= 2 else []
    return []


def _statements_of(node: ast.stmt, code: str, cell: int) -> list[Statement]:
    match _magic(node.value) if isinstance(node, ast.Expr) else []:
        case ["writefile" | "file", line, body]:
            return [_written_file(line, body, cell)]
        case [name, _, body] if name in _RUN_THEIR_CODE:
            return split(body, cell)
        case ["time", line]:
            return split(line, cell)
    return [_describe(node, code, cell)]


def _written_file(line: str, body: str, cell: int) -> Statement:
    """Describe a `%%writefile` cell as a statement that sets the file's name."""
    *options, path = shlex.split(line)
    name = path.removeprefix("./")
    reads = {f"{module}.py" for module in re.findall(r"^\s*(?:import|from) (\w+)", body, re.M)}
    if options:  # `-a` builds on the file, as `x += 1` does on x
        reads.add(name)
    source = f"%%writefile {line}\n{body}"
    return Statement(cell, source, source.rstrip(), frozenset({name}), reads=frozenset(reads))


def unfence(markdown: str) -> str:
    """Return the code of a cell that was turned into text, with or without a Markdown fence around it."""
    return textwrap.dedent("\n".join(re.findall(r"```\w*\n(.*?)```", markdown, re.S)) or markdown)


def _describe(node: ast.stmt, code: str, cell: int) -> Statement:
    """Find the names that a statement sets, changes and reads, from its bytecode."""
    compiled = compile(ast.Module([node], []), "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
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
            elif step.opname == "LOAD_CONST" and isinstance(step.argval, str) and _FILE_NAME.fullmatch(step.argval):
                reads.add(step.argval.removeprefix("./"))  # which a `%%writefile` cell may have made
    for name, line, *_ in filter(None, map(_magic, ast.walk(node))):  # as in `x = %time f()`
        inner = split(line, cell) if name in _RUN_THEIR_CODE else []
        reads.update(*(statement.reads for statement in inner))
        sets.update(*(statement.sets for statement in inner))
        if name == "run":
            sets.add(ANYTHING)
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
    """Yield the names whose values the statement changes in place."""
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
