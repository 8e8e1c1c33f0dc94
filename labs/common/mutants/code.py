"""The cell of an answer as a tree of syntax, and the mutants that replace a piece of it."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Mutant:
    label: str  # says what was changed, and has no line number, so that it stays the same when other lines move
    source: str  # the whole cell


class Cell:
    def __init__(self, source: str) -> None:
        self.source = source
        self.tree = ast.parse(f"#{source}" if source.startswith("%%") else source)
        self.parents = {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}
        self.lines = source.encode().splitlines(keepends=True)  # The tree counts columns in bytes.

    def solution_nodes(self) -> Iterator[Any]:
        """Yield the statements and expressions between the markers of a solution, from the top."""
        numbers = set()
        is_inside = False
        for number, line in enumerate(self.source.splitlines(), start=1):
            if line.strip() in ("### BEGIN SOLUTION", "### END SOLUTION"):
                is_inside = "BEGIN" in line
            elif is_inside:
                numbers.add(number)
        nodes = [node for node in ast.walk(self.tree) if isinstance(node, ast.stmt | ast.expr)]
        for node in sorted(nodes, key=lambda node: (node.lineno, node.col_offset)):
            if node.lineno in numbers and not any(isinstance(above, ast.JoinedStr) for above in self.above(node)):
                yield node

    def above(self, node: ast.AST) -> Iterator[ast.AST]:
        """Yield the nodes that hold this one, from the inside out."""
        while node in self.parents:
            node = self.parents[node]
            yield node

    def functions_around(self, node: ast.AST) -> list[ast.FunctionDef]:
        return [above for above in self.above(node) if isinstance(above, ast.FunctionDef)]

    def replacing(self, changes: Iterable[tuple[Any, str]]) -> str:
        """Return the cell with new text in the place of each node. No node may be inside another."""
        data = b"".join(self.lines)
        for node, text in sorted(changes, key=lambda change: (change[0].lineno, change[0].col_offset), reverse=True):
            start = sum(map(len, self.lines[: node.lineno - 1])) + node.col_offset
            end = sum(map(len, self.lines[: node.end_lineno - 1])) + node.end_col_offset
            text = f"({text})" if isinstance(node, ast.expr) else text.replace("\n", "\n" + " " * node.col_offset)
            data = data[:start] + text.encode() + data[end:]
        return data.decode()
