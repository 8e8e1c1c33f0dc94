"""`labkit update`, after an instructor has changed a lab. tests/migrate has the notebooks of earlier releases."""

import copy
import json
import os

import nbformat
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nbformat.v4 import new_code_cell, new_markdown_cell, new_output

from labkit import files, labs
from labkit.classroom import edition, merging, reading, start_page, updating
from labkit.classroom.grading import submissions
from labkit.migrate import notebooks
from tests.support.classroom import cell, save

LAB = labs.find("00")
TODAY = reading.read(LAB.notebook, whole=True)
NAME = LAB.notebook.name
ANSWER = "def steps_per_epoch(*sizes):\n    return helper(*sizes)"


def tagged(notebook, tag):
    return next(found for found in notebook.cells if reading.tagged(found, tag))


def sources(notebook):
    return [found.source for found in notebook.cells]


def insert_above(notebook, cell_id, *cells):
    place = notebook.cells.index(cell(notebook, cell_id))
    notebook.cells[place:place] = cells


def earlier():
    """Lab 00 as it once was: with another title and setup, without today's build, and with an exercise that is gone."""
    notebook = copy.deepcopy(TODAY)
    notebook.cells = [found for found in notebook.cells if "train_replicas" not in found.source]
    notebook.cells[0].update(id="old-title", source="# Lab 00 · An earlier title")
    tagged(notebook, "setup").update(id="old-setup", source="import math\nOLD_CONSTANT = 1")
    label = {"nbgrader": {"grade_id": "gone", "solution": True}}
    notebook.cells.append(new_code_cell("def gone():\n    raise NotImplementedError", id="gone", metadata=label))
    notebook.metadata.labkit = edition.new_stamp(notebook, LAB)
    return notebook


@pytest.fixture
def update(tmp_path, cli):
    """Save a notebook, update its folder, and return the new notebook and what the command said."""

    def call(notebook):
        save(tmp_path / NAME, notebook)
        status, said, errors = cli("update", tmp_path)
        assert status == 0, errors
        updated = nbformat.read(tmp_path / NAME, 4)
        nbformat.validate(updated)
        return updated, said

    return call


def test_an_untouched_notebook_becomes_todays(update):
    updated, said = update(earlier())
    assert updated == TODAY and "New exercises: train_replicas." in said


@pytest.mark.parametrize("editor_drops_labels", [False, True])
def test_answers_and_own_cells_keep_their_places(editor_drops_labels, update):
    old, wanted = earlier(), copy.deepcopy(TODAY)
    for notebook in (old, wanted):
        notebook.cells.insert(0, new_code_cell("%pip install labkit"))
        tagged(notebook, "parameters").source = 'TIER = "gpu"'
        notebook.cells.insert(notebook.cells.index(tagged(notebook, "setup")) + 1, new_code_cell("print(math.pi)"))
        insert_above(notebook, "steps_per_epoch", new_code_cell("def helper(*sizes): return 1"))
        cell(notebook, "steps_per_epoch").source = ANSWER
        insert_above(notebook, "check-steps_per_epoch", new_markdown_cell("My note."))
        cell(notebook, "review_two_models").source = "Because é."
        notebook.cells.append(new_code_cell(cell(notebook, "check-steps_per_epoch").source))
    if editor_drops_labels:
        for found in old.cells:
            found.update(id=None, metadata={})
    updated, _ = update(old)
    assert sources(updated) == sources(wanted)
    assert (
        reading.answer_id(cell(updated, "steps_per_epoch")) and tagged(updated, "parameters").source == 'TIER = "gpu"'
    )


def test_outputs_pictures_and_the_kernel_are_kept(update):
    old = earlier()
    output = new_output("stream", name="stdout", text="3 of 3")
    cell(old, "check-steps_per_epoch").outputs = [output]
    picture = {"mine.png": {"image/png": "AAAA"}}
    cell(old, "review_two_models").update(source="![](attachment:mine.png)", attachments=picture)
    cell(old, "steps_per_epoch").update(source=ANSWER, outputs="damaged")
    old.metadata.kernelspec.name = "my-environment"
    updated, _ = update(old)
    assert cell(updated, "check-steps_per_epoch").outputs == [output]
    assert cell(updated, "review_two_models").attachments == picture
    assert cell(updated, "steps_per_epoch").source == ANSWER and updated.metadata.kernelspec.name == "my-environment"


def test_work_that_has_no_place_any_more_is_kept_under_a_note(update):
    old = earlier()
    cell(old, "gone").source = "def gone(): return 1"
    cell(old, "old-setup").source += "\nimport itertools"
    updated, said = update(old)
    texts = sources(updated)
    for cell_id in ("gone", "old-setup"):
        assert texts[texts.index(cell(old, cell_id).source) - 1].startswith(merging.NOTE)
    assert texts.index(tagged(TODAY, "setup").source) < texts.index(cell(old, "old-setup").source)
    assert reading.answer_id(cell(updated, "gone")) is None and "check 2 of your cells" in said


def test_a_changed_scaffold_is_shown_above_the_answer_and_a_new_parameter_is_added(update):
    old = earlier()
    cell(old, "steps_per_epoch").source = "def steps_per_epoch(examples):\n    raise NotImplementedError"
    tagged(old, "parameters").update(id="old-parameters", source="SIZE = 1")
    old.metadata.labkit = edition.new_stamp(old, LAB)
    cell(old, "steps_per_epoch").source = ANSWER
    tagged(old, "parameters").source = "SIZE = 2"
    updated, _ = update(old)
    assert cell(TODAY, "steps_per_epoch").source in sources(updated)[sources(updated).index(ANSWER) - 1]
    assert reading.assigned(tagged(updated, "parameters")) == ["TIER", "SIZE"]


def test_own_code_that_needs_what_is_gone_gets_a_notice(update):
    old = earlier()
    old.cells.append(new_code_cell("from labkit import spawn, no_such_name as x\nprint(OLD_CONSTANT, math.pi)"))
    _, said = update(old)
    assert "Your code uses OLD_CONSTANT, which" in said and "Your code imports labkit.no_such_name, which" in said


@pytest.mark.slow
@settings(max_examples=25)
@given(st.randoms(use_true_random=False), st.booleans())
def test_no_edit_is_lost_and_every_cell_of_today_has_its_place(rng, drop_labels):
    old = earlier()
    old.cells = rng.sample(old.cells, len(old.cells) - 5)
    old.cells += [new_code_cell(""), new_markdown_cell(""), *copy.deepcopy(rng.sample(old.cells, 3))]
    for number, found in enumerate(rng.sample(old.cells, 15)):
        found.source += f"\n# edit {number}."
    for found in old.cells if drop_labels else []:
        found.update(id=None, metadata={})
    merged, _ = merging.merge(reading.parse(json.dumps(old).encode(), "x", whole=True), TODAY)
    ids = [found.id for found in merged.cells]
    assert len(set(ids)) == len(ids)
    assert [cell_id for cell_id in ids if cell_id in edition.given(TODAY)] == [found.id for found in TODAY.cells]
    assert all("\n".join(sources(merged)).count(f"# edit {number}.") == 1 for number in range(15))


def test_the_old_file_is_kept_out_of_the_graders_sight_and_a_second_run_changes_nothing(tmp_path, cli):
    old = earlier()
    cell(old, "steps_per_epoch").source = ANSWER
    path = save(tmp_path / NAME, old)
    os.utime(path, (1e9, 1e9))
    before = path.read_bytes()
    earlier_original = save(tmp_path / updating.ORIGINALS / NAME, b"from an earlier update")
    assert cli("update", path)[0] == 0
    after = path.read_bytes()
    assert cli("update", tmp_path)[1].split() == ["current", str(path)]
    cli("init", tmp_path, "--lab", "00")
    assert path.read_bytes() == after != before and path.stat().st_mtime == 1e9
    assert {file.read_bytes() for file in earlier_original.parent.iterdir()} == {before, b"from an earlier update"}
    with submissions.collect(tmp_path) as found:
        assert [str(file.path) for file in found if not file.ignored] == [NAME]


def stamped(**changes):
    notebook = earlier()
    notebook.metadata.labkit.update(changes)
    return notebook


@pytest.mark.parametrize(
    ("content", "status", "words"),
    [
        (b'{"cells": [{"sou', 1, "truncated"),
        (stamped(format_version=99), 1, "newer labkit"),
        (stamped(edition="99.0.0"), 1, "upgrade your labkit"),
        (stamped(lab="99"), 0, "skipped"),
        ({"cells": [new_code_cell(ANSWER)]}, 0, "skipped"),
    ],
)
def test_any_other_file_is_left_alone_and_stops_nothing(content, status, words, tmp_path, cli):
    path = save(tmp_path / "0.ipynb", content)
    before = path.read_bytes()
    save(tmp_path / "renamed.ipynb", earlier())
    found, said, _ = cli("update", tmp_path)
    assert found == status and words in said and path.read_bytes() == before
    assert sources(reading.read(tmp_path / "renamed.ipynb")) == sources(TODAY)


def test_a_full_disk_leaves_the_notebook_as_it_was(tmp_path, monkeypatch):
    path = save(tmp_path / NAME, earlier())
    before = path.read_bytes()
    monkeypatch.setattr(files.Path, "write_bytes", lambda *_: os.write(-1, b""))
    with pytest.raises(OSError):
        updating.update(path, notebooks.upgrade)
    assert path.read_bytes() == before


def test_a_folder_without_notebooks_is_named(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "holds no notebooks" in cli("update")[2] and "does not exist" in cli("update", "absent")[2]


def test_init_lab_and_the_start_page_say_when_to_update(tmp_path, cli, monkeypatch):
    monkeypatch.setattr("labkit.classroom.jupyterlab.become", lambda *_: None)
    monkeypatch.setattr(labs, "everything", lambda: {"00": LAB})
    save(tmp_path / NAME, earlier())

    def mentions():
        said = [cli("init", tmp_path)[1], cli("lab", tmp_path)[1], (tmp_path / start_page.NAME).read_text()]
        return ["out of date" in text and "labkit update" in text for text in said]

    assert mentions() == [True] * 3
    cli("update", tmp_path)
    assert "out of date" not in (tmp_path / start_page.NAME).read_text() and mentions() == [False] * 3
