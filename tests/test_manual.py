"""The README's tools and the manual's worked examples run as they are written, and print what the pages show."""

import os
import re

import pytest

from labkit import labs
from tests.support import BIN, ROOT, command, needs_network

# These change with the machine: a loss in its last digits, the time that is left, and a rounding error.
VARYING = re.compile(r"(?<=loss )[\d.]+( +\d+ s left)?|(?<=are within )\S+")


def steps_of(page, heading):
    """Return each block of commands under this heading, with the output that the page shows after it."""
    section = (ROOT / page).read_text().partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    steps = re.findall(r"^```sh\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", section, re.M | re.S)
    assert steps
    return steps


def require_shown(shown, printed):
    """Require the page's lines among the printed ones, in order. A line of three dots stands for any lines."""
    rest = VARYING.sub("N", printed)
    for lines in VARYING.sub("N", shown).split("...\n"):
        assert lines in rest, f"The page shows:\n{lines}\nThe command printed:\n{printed}"
        rest = rest[rest.index(lines) + len(lines) :]


def follow(steps, folder):
    for commands, shown in steps:
        is_refusal = bool(re.match(r"labkit \w+: ", shown))
        variables = {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
        done = command("bash", "-ec", commands, cwd=folder, env=variables, ok=not is_refusal)
        require_shown(shown, done.stderr if is_refusal else done.stdout)


def test_the_planners_example(tmp_path):
    follow(steps_of("docs/planner.md", "From a model to a launch"), tmp_path)


@pytest.mark.slow
@needs_network
def test_the_example_on_data(tmp_path):
    follow(steps_of("docs/data.md", "From a spreadsheet to a run"), tmp_path)


@pytest.mark.slow
@needs_network
def test_the_first_fine_tune(tmp_path):
    follow(steps_of("docs/fine-tuning.md", "A first fine-tune"), tmp_path)


@pytest.mark.slow
def test_the_readmes_tools(tmp_path):
    (tmp_path / ".venv").symlink_to(BIN.parent)  # `make lab` leaves these two folders
    command("labkit", "init", tmp_path / "work")
    follow(steps_of("README.md", "The tools"), tmp_path)


def test_the_readme_has_every_lab_on_the_syllabuss_paths():
    rows = re.findall(r"^\| \*\*(.+?)\*\* \|.*\|(.*)\|$", (ROOT / "README.md").read_text(), re.M)
    paths = {name: re.findall(r"\[(\d\d) ", links) for name, links in rows}
    assert {number for numbers in paths.values() for number in numbers} == set(labs.everything())
    syllabus = re.findall(
        r"^\| ([\w-]+) \|.*\| (\d\d(?:, \d\d)+) \| \d+ \|$", (ROOT / "docs/syllabus.md").read_text(), re.M
    )
    del paths["Everyone"]
    assert paths == {name: numbers.split(", ") for name, numbers in syllabus}
