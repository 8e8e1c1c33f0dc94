"""A student's first ten minutes: the start page, the port, and a kernel with no labkit."""

import socket
import sys

import nbformat
import pytest
from nbformat.v4 import new_output

import labkit
from labkit import labs
from labkit.checks import progress
from labkit.checks.verdicts import CaseResult, Verdict
from labkit.classroom import build, handing_out, jupyterlab, reading, start_page
from tests.support.answers import answer, replacing


def row(folder, lab):
    return next(line for line in start_page.text(folder).splitlines() if line.startswith(f"| [{lab}"))


def work_on(path, passes):
    """Save it with each check's verdict in its outputs, and every question answered."""
    notebook = nbformat.read(path, as_version=4)
    checks = [(cell, found[1]) for cell in notebook.cells if (found := reading.CHECK.fullmatch(cell.source))]
    for (cell, name), passed in zip(checks, passes, strict=False):
        verdict = Verdict(name, [CaseResult("one", True), CaseResult("two", passed)])
        cell.outputs = [new_output("display_data", verdict._repr_mimebundle_())]
    for cell in filter(reading.written_id, notebook.cells):
        cell.source = "Because."
    path.write_bytes(b"\xef\xbb\xbf" + nbformat.writes(notebook).replace("\n", "\r\n").encode())
    return len(checks)


def test_the_start_page_shows_the_folders_labs_and_their_progress(tmp_path):
    handing_out.copy_to(tmp_path, ["00", "01", "02"])
    assert "Next: [00" in start_page.text(tmp_path) and "[03" not in start_page.text(tmp_path)
    assert "at once? | 1 | 0 of " in row(tmp_path, "00")

    exercises = work_on(tmp_path / "01_collectives.ipynb", [True, False, True])
    assert f"| 0 of {exercises}, and 2 to check again | **✓ all" in row(tmp_path, "01")


def save_answer(path, exercise, code):
    notebook = nbformat.read(path, as_version=4)
    next(cell for cell in notebook.cells if cell.id == exercise).source = code
    nbformat.write(notebook, path)


def test_progress_follows_the_answer_that_was_checked(tmp_path, monkeypatch):
    handing_out.copy_to(tmp_path, ["01"])
    monkeypatch.chdir(tmp_path)
    path, name = tmp_path / "01_collectives.ipynb", "ring_bytes_sent"
    code = next(cell.source for cell in build.solved(labs.find("01")).cells if cell.id == name)
    save_answer(path, name, code)
    assert "| 0 of " in row(tmp_path, "01")

    assert labkit.check(name, answer(name)).passed
    assert "| 1 of " in row(tmp_path, "01")  # The saved notebook has no outputs.
    save_answer(path, name, code + "\n# a comment")
    assert "| 1 of " in row(tmp_path, "01")
    save_answer(path, name, code.replace("return ", "return 1 + "))
    assert "| 0 of " in row(tmp_path, "01") and "1 to check again" in row(tmp_path, "01")

    assert not labkit.check(name, answer(name, replacing("return ", "return 1 + "))).passed
    assert "| 0 of " in row(tmp_path, "01") and "to check again" not in row(tmp_path, "01")
    for stored in (tmp_path / progress.FOLDER).iterdir():
        stored.write_text("{")
    assert "| 0 of " in row(tmp_path, "01")


@pytest.mark.parametrize("damaged", ["", "{", "[]", '{"cells": [1]}', '{"cells": [{"outputs": 3}]}'])
def test_a_damaged_notebook_costs_only_its_row(damaged, tmp_path):
    handing_out.copy_to(tmp_path, ["00", "01"])
    (tmp_path / "00_first_run.ipynb").write_text(damaged)
    assert "cannot be read" in row(tmp_path, "00") and "0 of " in row(tmp_path, "01")


def test_init_hands_out_some_labs(tmp_path, cli):
    assert cli("init", tmp_path, "--lab", "2", "collectives", "--lab", "05")[0] == 0
    assert [path.name[:2] for path in sorted(tmp_path.glob("*.ipynb"))] == ["01", "02", "05"]


def test_notes_in_the_start_page_are_kept(tmp_path):
    start_page.write(tmp_path)
    (tmp_path / start_page.NAME).write_text("my notes")
    start_page.write(tmp_path)
    assert sorted(path.read_text() == "my notes" for path in tmp_path.glob("*.md")) == [False, True]


def test_the_last_port_is_taken_again_only_if_it_is_free(tmp_path):
    port = jupyterlab.port_for(tmp_path)
    assert jupyterlab.port_for(tmp_path) == port
    with socket.create_server((jupyterlab.HOST, port)):
        assert jupyterlab.port_for(tmp_path) != port
    for damaged in ("", "port", "-1", "99999"):
        (tmp_path / jupyterlab.LAST_PORT).write_text(damaged)
        assert 1024 < jupyterlab.port_for(tmp_path) < 65536


def test_a_users_option_takes_the_place_of_ours(tmp_path):
    words = jupyterlab.command(tmp_path, ["--port", "0", "--ip=localhost"])
    assert [word for word in words if word.startswith(("--port", "--ip"))] == ["--port", "--ip=localhost"]


@pytest.mark.parametrize("lab", labs.everything())
def test_without_labkit_a_notebooks_first_cell_says_how_to_install_it(lab, monkeypatch):
    first = next(cell for cell in reading.read(labs.find(lab).notebook).cells if cell.cell_type == "code")
    assert first.id == build.INSTALL_CELL
    exec(first.source, {})
    monkeypatch.setitem(sys.modules, "labkit", None)
    with pytest.raises(ModuleNotFoundError, match=r"make lab.*first page of the course's site.*Colab"):
        exec(first.source, {})
