"""What is taken from a notebook, however it arrives."""

import json
import random
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from labkit import labs
from labkit.checks.verdicts import CaseResult, Verdict
from labkit.classroom import build, edition, reading
from labkit.classroom.grading import assembly, statements
from labkit.classroom.grading.results import Result
from labkit.migrate import notebooks
from tests.support import command
from tests.support.classroom import answering, cell, code, solved, untouched


def taken(notebook):
    data = notebook if isinstance(notebook, bytes) else json.dumps(notebook).encode()
    parsed = reading.parse(data, "x")
    return [c.source for c in assembly.assemble(parsed, assembly.recognise(parsed)).cells if c.cell_type == "code"]


def answer(notebook, name="steps_per_epoch"):
    names = {}
    exec("\n".join(source for source in taken(notebook) if not source.startswith("labkit.check")), names)
    return names[name]


@pytest.mark.slow
@pytest.mark.parametrize("lab", labs.everything())
def test_every_lab_is_recognised_and_sheds_its_demonstrations(lab):
    notebook = solved(lab)
    notebook["metadata"] = {}
    assert assembly.recognise(reading.parse(json.dumps(notebook).encode(), "x")) == lab
    assert not [source for source in taken(notebook) if "labkit.spawn" in source or "get_ipython" in source]


def test_deleting_the_new_exercises_does_not_make_a_notebook_one_of_an_older_edition():
    notebook = solved()
    notebook.update(metadata={}, cells=[c for c in notebook["cells"] if "ddp_script" not in c["id"]])
    assert "ddp_script" in edition.given(notebooks.upgrade(reading.parse(json.dumps(notebook).encode(), "x")))


def test_a_script_comes_with_the_modules_that_it_imports_and_what_is_appended_to_it():
    notebook = answering(ddp_script="%%writefile train_ddp.py\nimport mine\n")
    notebook["cells"][1:1] = [code("%%writefile mine.py\nA = 1"), code("%%writefile unused.py\nA = 1")]
    notebook["cells"].insert(
        notebook["cells"].index(cell(notebook, "check-ddp_script")), code("%%writefile -a train_ddp.py\nprint(mine.A)")
    )
    written = [source.partition("\n")[0] for source in taken(notebook) if source.startswith("%%")]
    assert written == ["%%writefile mine.py", "%%writefile train_ddp.py", "%%writefile -a train_ddp.py"]


@pytest.mark.slow
@given(
    st.integers(0, 2**32),
    st.sets(st.sampled_from(["shuffle", "double", "blank", "strip", "retype", "ids", "windows"])),
)
def test_damage_changes_nothing(seed, damage):
    rng = random.Random(seed)
    notebook = solved()
    clean, cells = taken(notebook), notebook["cells"]
    if "double" in damage:
        cells += json.loads(json.dumps(rng.sample(cells, 20)))
    if "retype" in damage:
        for some in rng.sample(cells, 25):
            some["cell_type"] = rng.choice(["markdown", "raw"]) if some["cell_type"] == "code" else "code"
    if "blank" in damage:
        cells += untouched()["cells"]
    if "shuffle" in damage:
        rng.shuffle(cells)
    for some in cells:
        if "strip" in damage:
            some["metadata"] = {}
        if "ids" in damage:
            some["id"] = rng.choice(["same", None, "shard_indices"])
        if "windows" in damage:
            some["source"] = "".join(some["source"]).replace("\n", "\r\n")
    notebook.update(nbformat_minor=rng.randint(0, 9), metadata={"kernelspec": {"name": "conda-env"}})
    data = json.dumps(notebook, indent=1).encode()
    assert taken(b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n") if "windows" in damage else data) == clean


def test_helpers_come_along_and_scratch_work_does_not():
    notebook = answering(
        solved("00"), steps_per_epoch="@twice\ndef steps_per_epoch():\n    return TABLE['a'] + floor(Box().n)\n1 / 0"
    )
    notebook["cells"][2:2] = [
        code("%pip install nothing\nfrom math import *\nimport sys; sys.exit(0)"),
        code("%%time\nTABLE = {}\nTABLE['a'] = 1\nwhile True: pass"),
        code("def twice(f):\n    return lambda: 2 * f()"),
        code("SIZE = 1.5\nSIZE += 1\nclass Box:\n    n = SIZE"),
    ]
    notebook["cells"].append(code("SIZE = 100"))  # after the check, so the check never saw it
    assert answer(notebook)() == 6


def test_an_answer_in_a_new_cell_counts_and_the_latest_version_wins():
    notebook = untouched("00")
    notebook["cells"] += [code("def steps_per_epoch(): return 1"), code("def steps_per_epoch(): return 2")]
    assert answer(notebook)() == 2


def test_a_fenced_answer_in_a_text_cell_counts():
    notebook = untouched("00")
    cell(notebook, "steps_per_epoch").update(
        cell_type="markdown", source="```python\ndef steps_per_epoch(): return 3\n```"
    )
    assert answer(notebook)() == 3


@given(st.text(st.sampled_from("def x():\n =%!?'\"\\#@\0é\t,*"), max_size=40))
def test_any_text_can_be_split(text):
    assert all(statement.cell == 7 for statement in statements.split(text, 7))


@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    [
        "\n\n%%time\nN = 7\nDEF",
        "%%capture out\n%%time\nN = 7\nDEF",
        "%%prun -q\nN = 7\nDEF",
        "%time N = 7\nDEF",
        "def seven(): return 7\nN = %time seven()\nDEF",
        "    N = 7\n    DEF",
        ">>> N = 7\n>>> DEF",
        "import asyncio\nN = await asyncio.sleep(0, 7)\nDEF",
        "!echo hello\n%matplotlib inline\nlen?\nN = 7;\nDEF",
        "lines = !echo 7\nN = int(lines[0])\nDEF",
        "\n%%writefile 'mine.py'\nN = 7\n|%run mine.py\nDEF",
        "%%writefile n.json\n7|import json\nN = json.load(open('n.json'))\nDEF",
    ],
)
def test_a_cell_is_read_as_ipython_reads_it(source, tmp_path):
    notebook = untouched("00")
    notebook["cells"] += map(code, source.replace("DEF", "def steps_per_epoch(): return N").split("|"))
    cells = [source for source in taken(notebook) if not source.startswith(("labkit.check", "import torch"))]
    run = "import sys, IPython; shell = IPython.InteractiveShell(); [shell.run_cell(c) for c in sys.argv[1:]]"
    done = command("python", "-c", run, *cells, "print('gives', steps_per_epoch())", cwd=tmp_path)
    assert "gives 7" in done.stdout


def test_points_in_a_labs_source_weigh_its_exercise(tmp_path, monkeypatch):
    folder = shutil.copytree(labs.find("00").folder, tmp_path / "00_weighted")
    label = '"grade_id": "steps_per_epoch"'
    lab = labs.Lab(folder)
    lab.source.write_text(lab.source.read_text().replace(label, f'{label}, "points": 10'))
    monkeypatch.setattr(labs, "NOTEBOOKS", tmp_path)
    monkeypatch.setattr(labs, "find", lambda name: lab)
    lab.notebook.write_text(build.text(build.without_answers(build.solved(lab))))
    points = {question.exercise: question.points for question in assembly.clean.__wrapped__("00").questions}
    assert points == {"steps_per_epoch": 10, "train_replicas": None}
    half_right = Verdict("steps_per_epoch", [CaseResult("one", True), CaseResult("two", False)])
    result = Result(None, "graded", verdicts=[half_right], points={"steps_per_epoch": 10})
    assert (result.score, result.max_score) == (5, 10)
