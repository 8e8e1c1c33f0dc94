"""Grade one notebook. The student's code runs only in processes forked for it; the verdicts are reached here."""

from __future__ import annotations

import contextlib
import json
import linecache
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nbformat.v4 import new_output

from labkit.checks import catalogue, trial
from labkit.checks.answers import Answer
from labkit.checks.verdicts import Verdict
from labkit.course import reading
from labkit.errors import UserError
from labkit.grading import assembly, execution
from labkit.ranks import job, source
from labkit.ranks.faults import RankError, ServerStopped

ANSWER_LIMIT = 200_000_000  # bytes of a pickled answer
_PRELOAD = re.compile(r"(torch|transformers|accelerate|pandas)(\.[A-Za-z]\w*)*")


def mark(data: bytes, name: str, *, lab: str | None, seed: int, seconds: float) -> tuple[dict[str, Any], Any]:
    """The record, and the executed notebook if there is one. Works in the current folder."""
    try:
        submitted = reading.parse(data, name)
    except UserError as error:
        return {"status": "unreadable", "reason": str(error)}, None
    number = assembly.recognise(submitted)
    if number is None:
        return {"status": "unrecognised", "reason": f"{name} holds no exercise of any lab."}, None
    if lab not in (None, number):
        return {"status": "other lab", "lab": number, "reason": f"{name} is lab {number}, not lab {lab}."}, None
    edition = assembly.edition_of(submitted, number)
    notebook = assembly.assemble(submitted, number, edition)
    errors = _execute(notebook, seconds)
    verdicts: dict[str, Verdict] = {}
    for cell in notebook.cells:
        notes = cell.metadata.get("labkit", {})
        if "answer" not in notes:
            continue
        exercise = catalogue.find(notes["exercise"])
        if notes["misspelt"]:
            verdict = trial.unanswered(exercise, notes["misspelt"], attempted=True)
        else:
            verdict = _judge(exercise, errors.get(exercise.name), verdicts, seed, seconds)
        cell.outputs = [new_output("display_data", data=verdict._repr_mimebundle_())]
        verdicts[exercise.name] = verdict
    record = {
        "status": "graded",
        "lab": number,
        "edition": edition,
        "verdicts": [asdict(verdict) for verdict in verdicts.values()],
        "written": len(assembly.clean(number, edition).written),
    }
    return record, notebook


def _execute(notebook: Any, seconds: float) -> dict[str, str]:
    """Fill in the outputs, and return each exercise's first error. A cell that stops the kernel is left out of a new run."""
    stopped: dict[int, str] = {}
    while True:
        try:
            (raw,) = job.run(
                execution.run,
                (notebook, list(stopped), seconds),
                world_size=1,
                timeout=3600 + len(notebook.cells) * seconds,  # a backstop: each cell has a limit of its own
                raw=True,
                join=False,
                capture=lambda text: None,
            )
        except (RankError, ServerStopped) as failure:
            why = f"The notebook could not be run to its end: {str(failure).splitlines()[0]}"
            return {cell.metadata["labkit"]["exercise"]: why for cell in notebook.cells if "labkit" in cell.metadata}
        run = json.loads(raw)
        if not run["stopped"]:
            break
        index, reason = run["stopped"]
        if index in stopped:
            break
        stopped[index] = reason
    errors: dict[str, str] = {}
    count = 0
    for index, (cell, seen) in enumerate(zip(notebook.cells, run["cells"], strict=False)):
        if cell.cell_type != "code":
            continue
        cell.execution_count = count = count + 1
        cell.outputs = [new_output("stream", name="stdout", text=seen["text"])] if seen["text"] else []
        error = ["Stopped", stopped[index]] if index in stopped else seen["error"]
        if error:
            line = re.sub(r"\(\d+\.py, line", "(line", ": ".join(error))
            cell.outputs.append(new_output("error", ename=error[0], evalue=error[1], traceback=[line]))
            errors.setdefault(cell.metadata["labkit"]["exercise"], line)
    return errors


def _judge(
    exercise: catalogue.Exercise, error: str | None, earlier: dict[str, Verdict], seed: int, seconds: float
) -> Verdict:
    packed = Path(f"{exercise.name}.pickle")
    if not packed.is_file() or packed.stat().st_size > ANSWER_LIMIT:
        return trial.unanswered(exercise, error or "The answer could not be collected.", attempted=True)
    answer = Answer(packed.read_bytes())
    with contextlib.suppress(Exception):  # the student's kernel wrote this file, so it may hold anything
        path = Path(f"{exercise.name}.json")
        notes = json.loads(path.read_bytes()[:ANSWER_LIMIT]) if path.is_file() else {}
        answer.modules = [module for module in notes["modules"] if _PRELOAD.fullmatch(module)]
        answer.untouched = notes["untouched"] is True
        answer.uses = [name for name in earlier if name in notes["uses"]]
        for file, lines in notes["cells"].items():  # so that hints can quote the student's line
            if source.is_cell(file):
                linecache.cache[file] = (0, None, [str(line) for line in lines], file)
    verdict = trial.judge(exercise, answer, seed, seconds=seconds, verdict_of=earlier.__getitem__)
    linecache.cache.clear()
    if error and verdict.attempted:
        for case in verdict.cases:
            if case.hint:
                case.hint += f"\nBefore that, code that your answer needs had failed. {error}"
    return verdict
