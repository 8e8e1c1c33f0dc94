"""Take a student's code into a clean copy of the lab.

Cell ids, order, types and metadata do not survive every editor, so none of them is trusted. An answer is found by the
name that it defines. With it comes every statement that it depends on, wherever that stands, and nothing else: no
demonstration, scratch work or check cell.
"""

from __future__ import annotations

import builtins
import functools
import re
from dataclasses import dataclass
from typing import Any

from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from labkit import editions, formats
from labkit.checks import answers, catalogue
from labkit.course import labs, reading
from labkit.grading import statements
from labkit.grading.statements import ANYTHING, Statement

SOURCE_LIMIT = 200_000  # characters in a cell; a longer one is pasted data, not code


@dataclass
class Question:
    exercise: str
    name: str  # of the function, class or script that answers it
    brief: str  # the text that asks it

    @property
    def expression(self) -> str:
        """The answer, as its check cell writes it."""
        return f'"{self.name}"' if self.name.endswith(".py") else self.name


@dataclass
class Lab:
    stem: str
    title: str
    questions: list[Question]
    statements: list[Statement]
    placeholders: set[str]
    texts: set[str]
    code_cells: set[str]
    written: list[str]  # the ids of the review questions


@functools.cache
def clean(number: str, edition: str = editions.CURRENT) -> Lab:
    path = editions.notebooks(edition)[number]
    cells = reading.read(path).cells
    lab = Lab(path.stem, cells[0].source.partition("\n")[0], [], [], set(), set(), set(), [])
    brief = ""
    for index, cell in enumerate(cells):
        if cell.cell_type != "code":
            lab.texts.add(cell.source.strip())
            lab.written += filter(None, [reading.written_id(cell)])
            start = max(0, *(cell.source.rfind(heading) for heading in ("### Exercise", "### Build")))
            brief = re.sub(r"!\[.*\]\(attachment:.*\)", "", cell.source[start:])
        elif check := reading.CHECK.fullmatch(cell.source.strip()):
            lab.questions.append(Question(check[1], check[2], brief))
        else:
            found = statements.split(cell.source, index)
            lab.statements += found
            lab.code_cells.add(cell.source.strip())
            lab.placeholders |= {s.key for s in found if reading.answer_id(cell) and "NotImplementedError" in s.source}
    return lab


def recognise(notebook: Any) -> str | None:
    """The lab whose answers, checks and text this notebook holds most of."""
    sources = _sources(notebook)

    def evidence(number: str) -> int:
        return max(_likeness(sources, clean(number, edition)) for edition in editions.of_lab(number))

    best = max(labs.student_notebooks(), key=evidence)
    return best if evidence(best) >= 3 else None


def edition_of(notebook: Any, number: str) -> str:
    """The edition that the notebook was handed out in. Where nothing shows that it is an earlier one, today's."""
    known = editions.of_lab(number)
    sources = _sources(notebook)
    if notebook.metadata.get("labkit", {}).get("edition") == editions.CURRENT:
        return editions.CURRENT

    def evidence(edition: str) -> int:
        lab = clean(number, edition)
        return _likeness(sources, lab) + len(lab.code_cells.intersection(sources))

    # The newest wins a tie, so deleting exercises cannot lead to an edition that has fewer.
    return max(known, key=evidence)


def _sources(notebook: Any) -> list[str]:
    return [cell.source.strip() for cell in notebook.cells if len(cell.source) <= SOURCE_LIMIT]


def _likeness(sources: list[str], lab: Lab) -> int:
    everything = "\n".join(sources)
    defined = sum(bool(re.search(rf"(def|class|%%writefile) {q.name}\b", everything)) for q in lab.questions)
    checks = sum(f'"{q.exercise}"' in everything for q in lab.questions)
    return 3 * defined + checks + len(lab.texts.intersection(sources))


class _Pool:
    """Where a name may be defined, best place first."""

    def __init__(self, notebook: Any, lab: Lab) -> None:
        code: list[Statement] = []
        retyped: list[Statement] = []
        for index, cell in enumerate(notebook.cells):
            if len(cell.source) > SOURCE_LIMIT or cell.source.strip() in lab.texts:
                continue
            if cell.cell_type == "code":
                code += statements.split(cell.source, index)
            else:
                retyped += [s for s in statements.split(statements.unfence(cell.source), index) if not s.broken]
        self.code = code
        own = [s for s in code if s.key not in lab.placeholders]
        self.working = [s for s in own if not s.broken]
        self.places = [
            self.working,
            [s for s in own if s.broken],
            [s for s in retyped if s.key not in lab.placeholders],
            lab.statements,
        ]

    def checked_at(self, question: Question) -> float:
        pattern = re.compile(rf"""check\(\s*["']{question.exercise}["']""")
        return max((s.cell for s in self.code if pattern.search(s.source)), default=float("inf"))

    def misspelling(self, question: Question) -> str | None:
        """A hint, if the student has not defined the answer's name, but one like it."""
        if any(question.name in s.sets for place in self.places[:-1] for s in place):
            return None
        definitions = [s for s in self.working if re.match(r"\s*(@|def |class |%%)", s.source)]
        return answers.misspelling(catalogue.find(question.exercise), [name for s in definitions for name in s.sets])

    def defining(self, name: str, before: float) -> list[Statement]:
        """What gave the name its value by the time of the check, as Run All would have it."""
        for place in self.places:
            if not any(name in s.sets for s in place):
                continue
            if place is self.working and any(name in s.sets and s.cell <= before for s in place):
                return _history_of(name, [s for s in place if s.cell <= before])
            return _history_of(name, place)
        if hasattr(builtins, name) or name.endswith(".py"):
            return []
        return [s for s in self.working if ANYTHING in s.sets]


def _history_of(name: str, place: list[Statement]) -> list[Statement]:
    """The last statement that gives the name a fresh value, and each later one that builds on it."""
    setters = [s for s in place if name in s.sets]
    if setters[-1].imports:  # `import a.b` and `import a.c` both set a, and both count
        return _distinct([s for s in setters if s.imports])
    fresh = [s for s in setters if name not in s.reads or re.match(r"@|def |class ", s.source)]
    start = fresh[-1] if fresh else setters[0]
    return _distinct([s for s in place[place.index(start) :] if name in s.sets or name in s.changes])


def _distinct(found: list[Statement]) -> list[Statement]:
    return list({statement.key: statement for statement in found}.values())


def assemble(notebook: Any, number: str, edition: str = editions.CURRENT) -> Any:
    """A notebook with, for each exercise: its brief, a cell for each statement needed, and its check cell."""
    lab = clean(number, edition)
    pool = _Pool(notebook, lab)
    cells = [new_markdown_cell(lab.title)]
    current: dict[str, list[str]] = {}  # the statements that gave each name the value that it has now

    def need(name: str, before: float, exercise: str, seen: set[str]) -> None:
        if name in seen:
            return
        seen.add(name)
        chain = pool.defining(name, before)
        for other in sorted({other for statement in chain for other in statement.reads}):
            need(other, before, exercise, seen)
        if current.get(name) != (keys := [statement.key for statement in chain]):
            for statement in chain:
                notes = {"exercise": exercise, "imports": statement.imports}
                cells.append(new_code_cell(statement.source, metadata={"labkit": notes}))
                current.update(dict.fromkeys(statement.sets, [statement.key]))  # noqa: RUF024
            current[name] = keys

    for question in lab.questions:
        cells.append(new_markdown_cell(question.brief))
        need(question.name, pool.checked_at(question), question.exercise, set())
        notes = {"exercise": question.exercise, "answer": question.expression, "misspelt": pool.misspelling(question)}
        check = f'labkit.check("{question.exercise}", {question.expression})'
        cells.append(new_code_cell(check, metadata={"labkit": notes}))
    for index, cell in enumerate(cells):
        cell.id = f"cell-{index}"
    ours = {"format_version": formats.NOTEBOOK, "lab": number, "edition": edition}
    return new_notebook(
        cells=cells, metadata={"kernelspec": reading.KERNEL, "language_info": {"name": "python"}, "labkit": ours}
    )
