"""What holds across all the labs and the docs."""

import ast
import os
import re
import shlex
from unittest import mock

import pytest

import labkit
from labkit import cli, labs, machine
from labkit.checks import catalogue
from labkit.cli import run_file, training
from labkit.configs import doctor
from labkit.notebook import Hardware
from labkit.planner import commands
from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
AT_SCALE = [
    pytest.param(ast.unparse(node), id=lab.name)
    for lab in labs.everything().values()
    for node in ast.walk(ast.parse(lab.source.read_text()))
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "lab.at_scale"
]


def parse(words):
    trainer = words[words.index("-m") + 1]
    with mock.patch.dict(os.environ, WORLD_SIZE="64"):  # which every --ep-size divides
        config = run_file.parse(training.TRAINERS[trainer], words[words.index("-m") + 2 :])
    assert not config.settings  # where a flag that the trainer does not know would go
    return config


def test_there_are_enough_exercises():
    found = [exercise.lab for exercise in catalogue.everything().values()]
    assert len(found) >= 100 and all(found.count(lab) >= 4 for lab in labs.everything() if lab != "00")


@pytest.mark.parametrize("call", AT_SCALE)
def test_a_large_launch_parses_passes_the_doctor_and_fits(call, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LAUNCH", "stale")
    eval(call, {"lab": Hardware("cpu", 0)})
    out = capsys.readouterr().out
    assert "It fits" in out and "Not run here" in out and os.environ["LAUNCH"] == ""
    monkeypatch.setattr(machine, "hardware", lambda: {"gpus": [{"memory_bytes": 300e9}] * 8, "memory_bytes": 1e9})
    eval(call, {"lab": Hardware("cluster", 8)})
    assert "of host memory" in capsys.readouterr().out and os.environ["LAUNCH"] == ""
    monkeypatch.setattr(machine, "hardware", lambda: {"gpus": [{"memory_bytes": 300e9}] * 8, "memory_bytes": 1e12})
    eval(call, {"lab": Hardware("cluster", 8)})
    words = shlex.split(os.environ["LAUNCH"])
    assert parse(words).dataset == "builtin-long"
    assert [f for f in doctor.examine(tmp_path / words[3], model=parse(words).model) if f.level == "error"] == []


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"strategy": "hsdp", "method": "qlora", "lora_targets": "q_proj"},
        {"strategy": "zero3", "offload": True, "checkpointing": False},
    ],
)
def test_a_plans_commands_work(changes, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write, launch = map(
        shlex.split, commands.for_shell(labkit.plan("Qwen3-8B", gpus=4, batch=2, **changes)).splitlines()[:2]
    )
    assert cli(*write[1:])[0] == 0 and cli("doctor", launch[3])[0] == 0
    assert (parse(launch).model, parse(launch).batch, parse(launch).method) == (
        "Qwen/Qwen3-8B",
        2,
        changes.get("method", "full"),
    )


@pytest.mark.parametrize(
    "page", [*PAGES, *(lab.notebook for lab in labs.everything().values())], ids=lambda path: path.name
)
def test_local_links_lead_somewhere(page):
    targets = re.findall(r"\]\(((?!https?:)[\w./-]+\.\w+|[\w./-]+/)(?:#[\w-]+)?\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_docs_name_only_flags_that_exist():
    parsers = [run_file.parser_of(trainer) for trainer in training.TRAINERS.values()]
    parsers += [cli.parser_of(name) for name in cli.COMMANDS]
    ours = set(re.findall(r"--[a-z][\w-]*", " ".join(parser.format_help() for parser in parsers)))
    others = {
        "--bg",
        "--bind",
        "--directory",
        "--common",
        "--lora-dropout",
        "--nproc-per-node",
        "--rdzv-backend",
        "--network",
        "--only",
        "--install",
        "--index-url",
        "--private",
        "--tasks",
        "--host",
        "--rm",
        "--time",
        "--memory",
        "--pids-limit",
        "--no-build-isolation",
    }
    named = {flag for page in PAGES for flag in re.findall(r"(?<![\w-])--[a-z][a-z-]*\b(?!_)", page.read_text())}
    assert named - ours - others <= {"--main", "--config", "--machine"}


def test_each_term_of_the_glossary_is_in_the_lab_that_it_names():
    rows = re.findall(r"^\| (.+?)(?: \(\w+\))? \| .+ \| (\d\d) \|$", (ROOT / "docs/glossary.md").read_text(), re.M)
    assert len(rows) > 80 and [term for term, _ in rows] == sorted((term for term, _ in rows), key=str.lower)
    assert [term for term, lab in rows if term.lower() not in labs.find(lab).source.read_text().lower()] == []


def test_a_paths_hours_are_those_of_its_labs():
    page = (ROOT / "docs/syllabus.md").read_text()
    hours = {lab: int(count) for lab, count in re.findall(r"^\| \[(\d\d) .* \| (\d+) \|$", page, re.M)}
    paths = re.findall(r"\| (\d\d(?:, \d\d)+) \| (\d+) \|$", page.partition("## Paths")[2], re.M)
    assert paths and all(sum(hours[lab] for lab in path.split(", ")) == int(total) for path, total in paths)
    assert f"00 to 06, which take {sum(count for lab, count in hours.items() if lab <= '06')} hours" in page
