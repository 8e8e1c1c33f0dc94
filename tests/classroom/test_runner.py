"""`labkit run`, and the messages for files that are not notebooks."""

import json

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

from labkit import UserError
from labkit.classroom import reading

SPAWN = """
import labkit, torch, torch.distributed as dist
def work(rank, world_size):
    x = torch.tensor(SIZE)
    dist.all_reduce(x)
    return x.item()
print("sum", labkit.spawn(work))
"""


def write(path, *sources):
    cells = [new_code_cell("SIZE = 1", metadata={"tags": ["parameters"]}), *map(new_code_cell, sources)]
    nbformat.write(new_notebook(cells=cells), path)
    return path


@pytest.mark.slow
def test_two_notebooks_use_ranks_at_once_with_parameters(cli, tmp_path):
    first, second = write(tmp_path / "a {b} é.ipynb", SPAWN), write(tmp_path / "c.ipynb", SPAWN)
    second.write_bytes(b"\xef\xbb\xbf" + second.read_bytes().replace(b"\n", b"\r\n"))
    status, out, _ = cli("run", first, second, "--out", tmp_path / "out", "--jobs", 2, "-p", "SIZE", 21)
    assert status == 0 and "2 of 2" in out
    assert all("sum [42, 42]" in (tmp_path / "out" / path.name).read_text() for path in (first, second))


@pytest.mark.slow
def test_every_way_to_fail_is_reported(cli, tmp_path):
    ways = {
        "1 / 0": "ZeroDivisionError",
        "import sys; sys.exit(0)": "sys.exit",
        "import os; os._exit(1)": "kernel died",
        "while True: pass": "out of time",
    }
    paths = [write(tmp_path / f"{n}.ipynb", source, "print('after')") for n, source in enumerate(ways)]
    status, out, _ = cli("run", *paths, "--out", tmp_path / "out", "--json", "--timeout", 4, "--jobs", 4)
    assert status == 1
    for outcome, words in zip(json.loads(out)["notebooks"], ways.values(), strict=True):
        assert words in outcome["problem"]


@pytest.mark.slow
def test_neither_the_input_nor_an_edited_output_is_replaced(cli, tmp_path):
    path = write(tmp_path / "a.ipynb", "print(1)")
    original = path.read_bytes()
    (tmp_path / "a-2.ipynb").write_text("my notes")
    assert cli("run", path, "--out", tmp_path)[0] == 0
    assert path.read_bytes() == original and (tmp_path / "a-2.ipynb").read_text() == "my notes"
    assert nbformat.read(tmp_path / "a-3.ipynb", 4).cells[1].outputs[0].text == "1\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "77", "--out", "x"], "no lab"),
        (["run", "absent.ipynb", "--out", "x"], "does not exist"),
        (["run", "01", "--out", "x", "-p", "TEIR", "gpu"], "has no parameter TEIR"),
        (["run", "01"], "--out"),
        (["verify", "--world-size", "0"], "from 2 to 64"),
        (["verfy"], "did you mean verify"),
    ],
)
def test_a_mistake_gets_one_sentence(cli, words, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, out, err = cli(*words)
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (b"<!DOCTYPE html>", "HTML"),
        (b'{"cells": [{"sou', "truncated"),
        (b"[1]", "no list of cells"),
        (b'{"cells": [], "metadata": {"labkit": {"format_version": 99}}}', "newer labkit"),
    ],
)
def test_what_is_no_notebook_is_named(data, message):
    with pytest.raises(UserError, match=message):
        reading.parse(data, "x.ipynb")
