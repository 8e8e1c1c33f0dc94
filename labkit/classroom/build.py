"""Build a lab's solved, student and published notebooks from its source: `python -m labkit.classroom.build`."""

from __future__ import annotations

import ast
import base64
import copy
import hashlib
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jupytext
import nbformat

from labkit import files, labs
from labkit.arguments import Parser, run_command
from labkit.checks import hints, scaffolds
from labkit.classroom import edition, reading
from labkit.errors import UserError
from labkit.labs import Lab

_SOLUTION = re.compile(r"^( *)### BEGIN SOLUTION\n.*?### END SOLUTION *$", re.M | re.S)
STUDENTS = r"\1# YOUR CODE HERE\n\1raise NotImplementedError"
READERS = r"\1...  # the answer that ran here is left out"
INSTALL_CELL = "labkit-is-installed"  # the id of every notebook's first code cell, whose source follows
_INSTALL = """# Says how to install labkit, if it is missing.
try:
    import labkit
except ModuleNotFoundError:
    raise ModuleNotFoundError(
        "This kernel has no labkit. In the course's folder, start JupyterLab with `make lab`. If you have only this "
        "notebook, the first page of the course's site has the commands that install labkit, also for Colab. "
        "labkit is not on PyPI, so do not install it by its name alone."
    ) from None"""
_HINT_HEADINGS = ["Hint 1", "Hint 2", "Hint 3", "Why the answer works"]
_DRAWING = re.compile(r"!\[([^\]]*)\]\(figures/([\w.-]+)\)")
_LOCAL_PATH = re.compile(r"(?<![\w.!])/(home|Users|root|work|tmp|usr|opt|var)/|site-packages")


def solved(lab: Lab) -> Any:
    """Return the lab's notebook with its answers in it."""
    notebook = _read_source(lab)
    _label_cells(notebook.cells, lab)
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            _attach_drawings(cell, lab.folder / "figures")
    first_code = next((number for number, cell in enumerate(notebook.cells) if cell.cell_type == "code"), 0)
    folded = {"jupyter": {"source_hidden": True}}
    notebook.cells.insert(first_code, nbformat.v4.new_code_cell(_INSTALL, id=INSTALL_CELL, metadata=folded))
    stamp = edition.new_stamp(without_answers(notebook), lab)
    notebook.metadata = {"kernelspec": reading.KERNEL, "language_info": {"name": "python"}, "labkit": stamp}
    return notebook


def explanations(lab: Lab) -> dict[str, str]:
    """Return the text that says why each exercise's answer works. No notebook holds that text."""
    found = {}
    exercise = ""
    for cell in _read_source(lab).cells:
        exercise = reading.answer_id(cell) or exercise
        if reading.tagged(cell, "hints"):
            found[exercise] = _sections_of_hints(cell, lab)[-1]
    return found


def _read_source(lab: Lab) -> Any:
    source = files.read_text(lab.source, reading.LIMIT).replace("\r\n", "\n")
    notebook = jupytext.reads(source, fmt="py:percent")
    notebook.nbformat_minor = 5
    return notebook


def _sections_of_hints(cell: Any, lab: Lab) -> list[str]:
    """Return the text under each heading of a cell of hints."""
    above, *parts = (part.strip() for part in re.split(r"^### (.*)", cell.source, flags=re.M))
    headings, texts = parts[::2], parts[1::2]
    if above or headings != _HINT_HEADINGS or not all(texts):
        wanted = ", ".join(f"`### {heading}`" for heading in _HINT_HEADINGS)
        raise UserError(f"{lab.name}: a cell of hints needs text under each of {wanted}: {cell.source[:60]!r}")
    return texts


def _label_cells(cells: list[Any], lab: Lab) -> None:
    """Give each cell its id, and give answers and checks their nbgrader metadata."""
    answers = []
    checks = []
    ids = set()
    points_of_answer = None
    for cell in cells:
        answer = reading.answer_id(cell)
        question = reading.written_id(cell)
        points = _points(cell, lab)
        check = reading.CHECK.fullmatch(cell.source.strip())
        cell.metadata = nbformat.from_dict({"tags": cell.metadata.tags} if "tags" in cell.metadata else {})
        cell.id = hashlib.sha256(cell.source.encode()).hexdigest()[:8]
        has_solution = bool(_SOLUTION.search(cell.source))
        has_stray_marker = "SOLUTION" in _SOLUTION.sub("", cell.source)
        if bool(answer or question) != has_solution or has_stray_marker:
            raise UserError(
                f"{lab.name}: an answer cell needs both nbgrader metadata and a marked solution: {cell.source[:60]!r}"
            )
        if answer:
            answers.append(answer)
            points_of_answer = points
            _label_for_nbgrader(cell, answer, is_answer=True)
            cell.metadata["returning"] = _functions_that_return(cell.source)
        elif reading.tagged(cell, "hints"):
            if not answers or scaffolds.HINTS_CELL + answers[-1] in ids:
                raise UserError(f"{lab.name}: each cell of hints must follow its own exercise: {cell.source[:60]!r}")
            cell.source = hints.as_cell(_sections_of_hints(cell, lab)[:-1])
            cell.id = scaffolds.HINTS_CELL + answers[-1]
        elif question:
            _label_for_nbgrader(cell, question, is_answer=True)
            cell.metadata.nbgrader.update(grade=True, points=1 if points is None else points)  # to be marked by hand
        elif check:
            checks.append(check[1])
            _label_for_nbgrader(cell, f"check-{check[1]}", is_answer=False)
            weight = points_of_answer if points is None else points
            if weight is not None:  # nbgrader keeps an exercise's points on its test
                cell.metadata.nbgrader.update(grade=True, points=weight)
        while cell.id in ids:
            cell.id += "x"
        ids.add(cell.id)
    if answers != checks:
        raise UserError(f"{lab.name}: the answers are {answers}, but the checks are {checks}.")


def _functions_that_return(code: str) -> list[str]:
    """Return the names of the answer's functions and methods that end with a `return` of a value.

    A check uses this list to tell a student who has forgotten the `return`.
    """
    if code.startswith("%%"):
        return []
    functions = []
    for statement in ast.parse(code).body:
        members = statement.body if isinstance(statement, ast.ClassDef) else [statement]
        functions += [member for member in members if isinstance(member, ast.FunctionDef)]
    handed_out = _SOLUTION.sub("", code)
    return [
        function.name
        for function in functions
        if isinstance(function.body[-1], ast.Return)
        and function.body[-1].value
        and f"def {function.name}(" in handed_out
    ]


def _points(cell: Any, lab: Lab) -> float | None:
    points = reading.points(cell)
    if points is not None and (type(points) not in (int, float) or not 0 <= points <= 10_000):
        raise UserError(f"{lab.name}: points must be a number from 0 to 10,000, not {points!r}.")
    return points


def _label_for_nbgrader(cell: Any, name: str, *, is_answer: bool) -> None:
    flags = {"solution": is_answer, "locked": not is_answer, "grade": False, "task": False}
    cell.metadata["nbgrader"] = nbformat.from_dict({"schema_version": 3, "grade_id": name, **flags})
    cell.id = name


def _attach_drawings(cell: Any, folder: Path) -> None:
    """Put each drawing inside the cell that shows it, so that the notebook is still whole when it is sent alone."""
    for alt_text, name in _DRAWING.findall(cell.source):
        if not alt_text.strip():
            raise UserError(f"The drawing {name} has no alt text: describe it between the square brackets.")
        if not (folder / name).is_file():
            raise UserError(f"There is no drawing {folder / name}: run `make figures`.")
        picture = {"image/png": base64.b64encode((folder / name).read_bytes()).decode()}
        cell.setdefault("attachments", nbformat.NotebookNode())[name] = nbformat.from_dict(picture)
    cell.source = _DRAWING.sub(lambda found: f"![{' '.join(found[1].split())}](attachment:{found[2]})", cell.source)


def without_answers(notebook: Any, placeholder: str = STUDENTS) -> Any:
    """Return a copy of the notebook in which a placeholder stands in the place of each answer."""
    notebook = copy.deepcopy(notebook)
    for cell in notebook.cells:
        cell.source = _SOLUTION.sub(placeholder if cell.cell_type == "code" else reading.WRITTEN, cell.source)
    return notebook


def published(executed: Any, lab: Lab) -> Any:
    """Return a run of the solved lab for readers: with its outputs, but without answers or local paths."""
    notebook = without_answers(solved(lab), READERS)
    ran = {cell.id: cell for cell in executed.cells}
    if any(cell.cell_type == "code" and cell.id not in ran for cell in notebook.cells):
        raise UserError(f"{lab.name} has changed since it was run: run `make executed LABS={lab.number}`.")
    for cell in notebook.cells:
        if cell.cell_type != "code":
            continue
        cell.execution_count = ran[cell.id].execution_count
        for output in ran[cell.id].outputs:
            output.get("data", {}).pop("application/vnd.jupyter.widget-view+json", None)
            text = output.get("text", "") + output.get("data", {}).get("text/plain", "")
            if output.get("name") == "stderr" or _LOCAL_PATH.search(text):
                raise UserError(
                    f"{lab.name}: cell {cell.execution_count} shows a warning or a local path: {text[:300]!r}"
                )
            if output.output_type == "stream" and cell.outputs and cell.outputs[-1].output_type == "stream":
                cell.outputs[-1].text += output.text
            else:
                cell.outputs.append(output)
    return notebook


def text(notebook: Any) -> str:
    nbformat.validate(notebook)
    return nbformat.writes(notebook) + "\n"


def _build(what: str, folder: Path, names: list[str], runs: Path | None) -> int:
    for lab in map(labs.find, labs.numbers(names) or labs.everything()):
        name = f"{lab.name}.ipynb"
        if what == "executed":
            if runs is None or not (runs / name).is_file():
                continue
            notebook = published(nbformat.read(runs / name, as_version=4), lab)
        else:
            notebook = solved(lab) if what == "solved" else without_answers(solved(lab))
        files.write_atomic(folder / name, text(notebook))
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="labkit.classroom.build", description=__doc__)
    parser.add_argument("what", choices=["notebooks", "solved", "executed"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", metavar="LAB", nargs="*", help="such as 00 01, or 00-03 (default: all)")
    parser.add_argument("--runs", type=Path, help="for executed: where `labkit run` left the solved labs")
    return run_command(parser.prog, lambda: _build(**vars(parser.parse_args(argv))))


if __name__ == "__main__":
    sys.exit(main())
