"""The rules of the course's standard. The instructors' guide lists them, by these functions' names."""

import ast
import functools
import json
import re

import nbformat
import numpy as np
import pytest
from PIL import Image

from labkit.classroom import build, reading
from labkit.labs.common.draw_figures import draw_figures
from tests.support import ROOT
from tests.support.answers import each_lab, exercises_of

GUIDE = (ROOT / "docs/instructors.md").read_text().partition("## The standard of a lab")[2]
STATED = dict(re.findall(r"^\| `(\w+)` \| (.+) \|$", GUIDE, re.M))
solved = functools.cache(build.solved)


def text_of(lab):
    return "\n".join(cell.source for cell in build.without_answers(solved(lab)).cells if cell.cell_type == "markdown")


def published(lab):
    return ROOT / "executed" / lab.notebook.name


# Each rule yields a sentence for each way in which the lab breaks it.


def notebook(lab):
    student = build.text(build.without_answers(solved(lab)))
    if not lab.notebook.exists() or lab.notebook.read_text() != student:
        yield "The notebook differs from lab.py. Run `make notebooks`."
    if "SOLUTION" in student:
        yield "The student's notebook holds the word SOLUTION."


def exercises(lab):
    in_notebook = set(filter(None, map(reading.answer_id, solved(lab).cells)))
    for name in sorted(in_notebook ^ set(exercises_of(lab))):
        yield f"{name} needs both an answer cell in lab.py and a function in the checks."
    if len(in_notebook) < 2:
        yield f"It has {len(in_notebook)} exercises."


def hints(lab):
    cells = {cell.id: cell.source for cell in solved(lab).cells}
    blank = build.without_answers(solved(lab)).cells
    shown_anyway = runs_of_tokens("\n".join(cell.source for cell in blank if not reading.tagged(cell, "hints")))
    for name in exercises_of(lab):
        if f"hints-{name}" not in cells:
            yield f"{name} has no cell of hints."
            continue
        code = "\n".join(line.partition("#")[0] for line in cells[name].splitlines())
        for run in sorted(runs_of_tokens(code) & runs_of_tokens(cells[f"hints-{name}"]) - shown_anyway)[:1]:
            yield f"The hints of {name} hold a piece of the answer's code: {' '.join(run)}"


def runs_of_tokens(text, length=10):
    tokens = re.findall(r"\w+|[^\w\s]", text)
    return {tuple(tokens[start : start + length]) for start in range(len(tokens) - length + 1)}


def mistakes(lab):
    for name in exercises_of(lab):
        if (count := len(lab.module("mistakes").MISTAKES.get(name, ()))) < 2:
            yield f"{name} has {count}."


def drawings(lab):
    shown = re.findall(r"!\[(.*)\]\(attachment:(.+)\)", text_of(lab))
    if len(shown) < 2:
        yield f"It shows {len(shown)}."
    for alt_text, name in shown:
        if len(alt_text) < 40:
            yield f"The description of {name} has {len(alt_text)} characters."
    for name in sorted({path.name for path in (lab.folder / "figures").iterdir()} - {name for _, name in shown}):
        yield f"The lab never shows figures/{name}."


def sections(lab):
    if (count := text_of(lab).count("### Build: ")) != 1:
        yield f"It has {count} builds."
    if "## Hand in" not in text_of(lab):
        yield "It has no section `## Hand in`."


def questions(lab):
    cells = [cell for cell in solved(lab).cells if reading.written_id(cell)]
    if not 3 <= len(cells) <= 4:
        yield f"It has {len(cells)}."
    run = published(lab).read_text() if published(lab).exists() else ""
    for cell in cells:
        model_answer = cell.source.splitlines()[1]
        if len(model_answer) <= 40:
            yield f"The first line of the model answer to {cell.id} has {len(model_answer)} characters."
        if model_answer in text_of(lab) or json.dumps(model_answer, ensure_ascii=False)[1:-1] in run:
            yield f"Students can read the model answer to {cell.id}."
    for cell in build.without_answers(solved(lab)).cells:
        if reading.written_id(cell) and cell.source != reading.WRITTEN:
            yield f"The cell {cell.id} has text outside its two markers."


def executed(lab):
    advice = f"Run `make executed LABS={lab.number}`."
    if not published(lab).exists():
        yield f"It has no run. {advice}"
        return
    run = nbformat.read(published(lab), as_version=4)
    wanted = build.without_answers(solved(lab), build.READERS)
    if [cell.source for cell in run.cells] != [cell.source for cell in wanted.cells] or build.published(
        run, lab
    ) != run:
        yield f"The lab has changed since it was run. {advice}"
    if not any("image/png" in output.get("data", {}) for cell in run.cells for output in cell.get("outputs", ())):
        yield "The run shows no chart."


def syllabus(lab):
    hours = re.search(r"It takes:\* (\d+) hour", lab.source.read_text())
    if not hours:
        yield "The opening does not say `*It takes:* N hours`."
    elif not re.search(rf"^\| \[{lab.number} .* \| {hours[1]} \|$", (ROOT / "docs/syllabus.md").read_text(), re.M):
        yield f"docs/syllabus.md has no row for lab {lab.number} that ends in {hours[1]} hours."


def public_names(lab):
    reference = (ROOT / "docs/reference.md").read_text()
    for name in sorted(names_from_labkit(lab)):
        if name.count(".") > 2 or not re.search(rf"`{re.escape(name)}\b", reference):
            yield f"It uses {name}."


def names_from_labkit(lab):
    nodes = list(ast.walk(ast.parse(lab.source.read_text())))
    full_names = {"labkit": "labkit"}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("labkit"):
            full_names |= {alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    used = {name for name in full_names.values() if not is_module(name)}
    for node in nodes:
        if isinstance(node, ast.Attribute) and is_module(full_names.get(getattr(node.value, "id", None), "no.module")):
            used.add(f"{full_names[node.value.id]}.{node.attr}")
    assert used
    return used


def is_module(name):
    path = ROOT.joinpath(*name.split("."))
    return path.is_dir() or path.with_suffix(".py").exists()


def figures(lab, scratch):
    draw_figures(lab, scratch)
    for name in sorted({path.name for folder in (scratch, lab.folder / "figures") for path in folder.iterdir()}):
        if not are_alike(scratch / name, lab.folder / "figures" / name):
            yield f"figures/{name} is not what drawings.py draws. Run `make figures`, or delete the file."


def are_alike(*paths):
    if not all(path.exists() for path in paths):
        return False
    now, kept = (np.asarray(Image.open(path).convert("L"), float) for path in paths)
    return now.shape == kept.shape and np.abs(now - kept).mean() < 0.5


RULES = [notebook, exercises, hints, mistakes, drawings, sections, questions, executed, syllabus, public_names]


def require(rule, lab, *arguments):
    if problems := list(rule(lab, *arguments)):
        heading = f'{lab.name} breaks the rule "{rule.__name__}" of docs/instructors.md: {STATED[rule.__name__]}'
        pytest.fail("\n".join([heading, *problems]), pytrace=False)


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.__name__)
@each_lab
def test_the_lab_keeps_the_rule(lab, rule):
    require(rule, lab)


@pytest.mark.slow
@each_lab
def test_the_figures_are_current(lab, tmp_path):
    require(figures, lab, tmp_path)


def test_the_guide_lists_every_rule():
    assert STATED.keys() == {rule.__name__ for rule in [*RULES, figures]}
