"""Compare the grading of a class with a plain loop over papermill."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks import Comparison, Skipped, median_seconds
from labkit import labs, processes
from labkit.classroom import build, reading

KINDS = 6  # of students, in turn


def _make_class(folder: Path, count: int) -> list[Path]:
    """Write submissions that all differ. Of every six students, one sums the gradients and one skips an exercise."""
    if "02" not in labs.everything():
        raise Skipped("it needs lab 02's answers, which only a clone of the repository has")
    folder.mkdir()
    for number in range(count):
        notebook = build.solved(labs.find("02"))
        blank = build.without_answers(notebook)
        answers = [index for index, cell in enumerate(notebook.cells) if reading.answer_id(cell)]
        for index in answers:
            source = notebook.cells[index].source.replace("### BEGIN SOLUTION", f"_student = {number}")
            notebook.cells[index].source = source.replace(", dist.ReduceOp.AVG", "") if number % KINDS == 1 else source
        if number % KINDS == 2:
            skipped = answers[number // KINDS % len(answers)]
            notebook.cells[skipped] = blank.cells[skipped]
        (folder / f"student{number:03}.ipynb").write_text(build.text(notebook), encoding="utf-8")
    return sorted(folder.iterdir())


def _grade(folder: Path, count: int, *options: str) -> tuple[float, float]:
    """Grade the class. Return the seconds that it took, and the peak memory of all the grader's processes in MB."""
    command = [sys.executable, "-m", "labkit", "grade", str(folder), "--json", *options]
    command += ["--out", tempfile.mkdtemp(dir=folder.parent)]
    began = time.perf_counter()
    peak = 0
    with tempfile.TemporaryFile() as output, subprocess.Popen(command, stdout=output) as grader:
        while True:
            try:
                grader.wait(2)
                break
            except subprocess.TimeoutExpired:
                peak = max(
                    peak, processes.proportional_bytes([psutil.Process(grader.pid), *processes.descendants(grader.pid)])
                )
        seconds = time.perf_counter() - began
        output.seek(0)
        rows = json.load(output)["rows"]
    got_full_marks = [row["score"] == row["max_score"] > 0 for row in rows]
    should_have = [number % KINDS not in (1, 2) for number in range(count)]
    if got_full_marks != should_have:
        raise RuntimeError("the grades are wrong, so their speed means nothing")
    return seconds, peak / 1e6


def class_of_30() -> list[Comparison]:
    with tempfile.TemporaryDirectory() as scratch:
        notebooks = _make_class(Path(scratch, "class"), 30)
        ours, _ = _grade(Path(scratch, "class"), 30)
        unconfined, _ = _grade(Path(scratch, "class"), 30, "--no-sandbox")

        def loop() -> None:
            for notebook in notebooks[:KINDS]:
                command = [sys.executable, "-m", "papermill", str(notebook), "out.ipynb", "--log-level", "ERROR"]
                subprocess.run(command, cwd=scratch, check=True, capture_output=True)

        # The loop shares nothing between notebooks, so one of each kind tells its time for all.
        peer = median_seconds(loop, 1) * len(notebooks) / KINDS
    return [
        Comparison("Grade 30 submissions of lab 02", ours, peer, "papermill loop", at_most=1 / 10),
        Comparison("The same, in the sandbox", ours, unconfined, "--no-sandbox", at_most=1.15),
    ]


def class_of_300() -> list[Comparison]:
    with tempfile.TemporaryDirectory() as scratch:
        for count in (30, 300):
            _make_class(Path(scratch, str(count)), count)
        (small, small_peak), (large, large_peak) = (_grade(Path(scratch, str(count)), count) for count in (30, 300))
    return [
        Comparison("Time for each of 300 submissions", large / 300, small / 30, "for each of 30", at_most=1.15),
        Comparison("Peak memory for 300 submissions", large_peak, small_peak, "for 30", "MB", at_most=1.15),
    ]
