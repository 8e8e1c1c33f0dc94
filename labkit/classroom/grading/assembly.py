"""Take a student's code into a clean copy of the lab.

Some editors change cell ids, order, types and metadata, so none of them is trusted. An answer is found by the
name that it defines. With it comes every statement that it depends on, wherever that stands, and nothing else: no
demonstration, scratch work or check cell.
"""

from __future__ import annotations

import builtins
import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from labkit import formats, labs
from labkit.checks import answers, catalogue
from labkit.classroom import edition, reading
from labkit.classroom.grading import statements, written
from labkit.classroom.grading.statements import ANYTHING, Statement

SOURCE_LIMIT = 200_000  # characters in a cell; a longer one is pasted data, not code


@dataclass
class Question:
    exercise: str
    name: str  # of the function, class or script that answers it
    brief: str  # the text that asks it
    points: float | None = None  # None: one for each case

    @property
    def expression(self) -> str:
        """Return the answer's name as the check cell writes it."""
        return f'"{self.name}"' if self.name.endswith(".py") else self.name


@dataclass
class CleanLab:
    """A lab's notebook as students get it today."""

    title: str
    questions: list[Question] = field(default_factory=list)
    written: list[written.Question] = field(default_factory=list)
    statements: list[Statement] = field(default_factory=list)
    placeholders: set[str] = field(default_factory=set)  # the keys of the statements that are left to complete
    texts: set[str] = field(default_factory=set)  # the hashes of its text cells
    hashes: set[str] = field(default_factory=set)  # of all its cells


@functools.cache
def clean(number: str) -> CleanLab:
    cells = reading.read(labs.find(number).notebook).cells
    lab = CleanLab(title=cells[0].source.partition("\n")[0], hashes={edition.digest(cell.source) for cell in cells})
    brief = ""
    for index, cell in enumerate(cells):
        if cell.cell_type != "code":
            lab.texts.add(edition.digest(cell.source))
            if name := reading.written_id(cell):
                lab.written.append(written.Question.asked_in(cells[index - 1], name, reading.points(cell) or 0))
            start = max(0, *(cell.source.rfind(heading) for heading in ("### Exercise", "### Build")))
            brief = re.sub(r"!\[.*\]\(attachment:.*\)", "", cell.source[start:])
        elif check := reading.CHECK.fullmatch(cell.source.strip()):
            lab.questions.append(Question(check[1], check[2], brief, reading.points(cell)))
        else:
            found = statements.split(cell.source, index)
            lab.statements += found
            if reading.answer_id(cell):
                lab.placeholders |= _placeholders(found)
    return lab


def _placeholders(found: list[Statement]) -> set[str]:
    return {statement.key for statement in found if "NotImplementedError" in statement.source}


def given_hashes(notebook: Any, number: str) -> set[str]:
    """Return the hashes of the cells that the lab gives today, and of those that it gave in this notebook's edition."""
    return clean(number).hashes | set(edition.given(notebook).values())


def recognise(notebook: Any) -> str | None:
    """Return the number of the lab whose answers, checks and text this notebook holds most of."""
    sources = [cell.source for cell in notebook.cells if len(cell.source) <= SOURCE_LIMIT]
    everything = "\n".join(sources)
    hashes = set(map(edition.digest, sources))

    def evidence(number: str) -> int:
        lab = clean(number)
        defined = sum(reading.defines(everything, question.name) for question in lab.questions)
        checks = sum(f'"{question.exercise}"' in everything for question in lab.questions)
        return 3 * defined + checks + len(lab.texts & hashes)

    best = max(labs.everything(), key=evidence)
    return best if evidence(best) >= 3 else None


class _Pool:
    """The statements in which a name may be defined, grouped into places, with the best place first."""

    def __init__(self, notebook: Any, number: str, replacements: Sequence[str] = ()) -> None:
        lab = clean(number)
        self.replacements = [statement for cell in replacements for statement in statements.split(cell, -1)]
        given = given_hashes(notebook, number)
        placeholders = set(lab.placeholders)
        code: list[Statement] = []
        retyped: list[Statement] = []  # code in a cell that has been turned into text
        for index, cell in enumerate(notebook.cells):
            digest = edition.digest(cell.source)
            is_earlier_editions = digest in given - lab.hashes
            if len(cell.source) > SOURCE_LIMIT or digest in lab.texts:
                continue
            if cell.cell_type == "code":
                found = statements.split(cell.source, index)
                code += found
                if is_earlier_editions:
                    placeholders |= _placeholders(found)
            elif not is_earlier_editions:
                retyped += [s for s in statements.split(statements.unfence(cell.source), index) if not s.broken]
        self.code = code
        self.handed_out = {s.key for s in lab.statements}
        own = [s for s in code if s.key not in placeholders]
        self.working = [s for s in own if not s.broken]
        self.places = [
            self.working,
            [s for s in own if s.broken],
            [s for s in retyped if s.key not in placeholders],
            lab.statements,
        ]

    def checked_at(self, question: Question) -> float:
        """Return the index of the last cell that checks this exercise, or infinity if no cell does."""
        pattern = re.compile(rf"""check\(\s*["']{question.exercise}["']""")
        return max((s.cell for s in self.code if pattern.search(s.source)), default=float("inf"))

    def misspelling(self, question: Question) -> str | None:
        """Return a hint if the student has not defined the answer's name, but has defined a similar name."""
        if any(question.name in s.sets for place in self.places[:-1] for s in place):
            return None
        definitions = [s for s in self.working if s.is_definition]
        return answers.misspelling(catalogue.find(question.exercise), [name for s in definitions for name in s.sets])

    def is_corrected(self, name: str, checked_at: float) -> bool:
        """Return whether the student has defined the name again below the check, where the check never saw it."""
        above = [s.key for s in self.working if name in s.sets and s.cell <= checked_at]
        below = [s for s in self.working if name in s.sets and s.cell > checked_at]
        if not above or not below:
            return False
        return below[-1].is_definition and below[-1].key not in (above[-1], *self.handed_out)

    def defining(self, name: str, before: float) -> list[Statement]:
        """Return the statements that gave the name its value by the time of the check, as in Run All."""
        for place in [self.replacements, *self.places]:
            if not any(name in s.sets for s in place):
                continue
            if place is self.working and any(name in s.sets and s.cell <= before for s in place):
                return _history_of(name, [s for s in place if s.cell <= before])
            return _history_of(name, place)
        if hasattr(builtins, name) or "." in name:  # A name with a dot is a file that no cell writes.
            return []
        return [s for s in self.working if ANYTHING in s.sets]


def _history_of(name: str, place: list[Statement]) -> list[Statement]:
    """Return the last statement that gives the name a new value, and each later statement that changes it."""
    setters = [s for s in place if name in s.sets]
    if setters[-1].imports:  # `import a.b` and `import a.c` both set a, and both count
        return _distinct([s for s in setters if s.imports])
    fresh = [s for s in setters if name not in s.reads or re.match(r"@|def |class ", s.source)]
    start = fresh[-1] if fresh else setters[0]
    return _distinct([s for s in place[place.index(start) :] if name in s.sets or name in s.changes])


def _distinct(found: list[Statement]) -> list[Statement]:
    return list({statement.key: statement for statement in found}.values())


def names_needed(notebook: Any, number: str, exercise: str) -> list[str]:
    """Return the names that the student's answer to this exercise depends on."""
    return assemble(notebook, number, only=exercise).cells[-1].metadata["labkit"]["needed"]


def assemble(
    notebook: Any,
    number: str,
    *,
    with_corrections: bool = False,
    only: str | None = None,
    replacements: Sequence[str] = (),
) -> Any:
    """Return a notebook that has, for each exercise, its brief, the statements that it needs, and its check.

    With `with_corrections`, a definition below a check is used in place of the one that the check saw. `only` names
    one exercise to take. `replacements` are cells whose definitions are used in place of the student's.
    """
    lab = clean(number)
    pool = _Pool(notebook, number, replacements)
    cells = [new_markdown_cell(lab.title)]
    current: dict[str, list[str]] = {}  # the statements that gave each name the value that it has now

    def need(name: str, before: float, exercise: str, seen: set[str]) -> None:
        """Add cells for the statements that define the name, after those for the names that they read."""
        if name in seen:
            return
        seen.add(name)
        is_corrected = with_corrections and pool.is_corrected(name, before)
        chain = pool.defining(name, math.inf if is_corrected else before)
        for other in sorted({other for statement in chain for other in statement.reads}):
            need(other, before, exercise, seen)
        if current.get(name) != (keys := [statement.key for statement in chain]):
            for statement in chain:
                notes = {"exercise": exercise, "imports": statement.imports, "given": statement.key in pool.handed_out}
                cells.append(new_code_cell(statement.source, metadata={"labkit": notes}))
                current.update(dict.fromkeys(statement.sets, [statement.key]))  # noqa: RUF024
            current[name] = keys

    for question in lab.questions:
        if only not in (None, question.exercise):
            continue
        cells.append(new_markdown_cell(question.brief))
        checked_at = pool.checked_at(question)
        needed: set[str] = set()
        need(question.name, checked_at, question.exercise, needed)
        notes = {
            "exercise": question.exercise,
            "answer": question.expression,
            "needed": sorted(needed),
            "misspelt": pool.misspelling(question),
            "corrected": sorted(name for name in needed if pool.is_corrected(name, checked_at)),
        }
        check = f'labkit.check("{question.exercise}", {question.expression})'
        cells.append(new_code_cell(check, metadata={"labkit": notes}))
    for index, cell in enumerate(cells):
        cell.id = f"cell-{index}"
    ours = {"format_version": formats.NOTEBOOK, "lab": number}
    return new_notebook(
        cells=cells, metadata={"kernelspec": reading.KERNEL, "language_info": {"name": "python"}, "labkit": ours}
    )
