"""Grade one notebook. The student's code runs only in processes forked for it; the verdicts are reached here."""

from __future__ import annotations

import contextlib
import hashlib
import json
import linecache
import os
import re
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nbformat.v4 import new_output

from labkit import editions
from labkit.checks import catalogue, trial
from labkit.checks.answers import Answer
from labkit.checks.verdicts import Verdict
from labkit.classroom import reading
from labkit.classroom.grading import assembly, execution, faults, memory_guard, written
from labkit.classroom.grading.memory_guard import MemoryGuard
from labkit.errors import UserError
from labkit.ranks import job, source
from labkit.ranks.faults import RankError, ServerStopped

ANSWER_LIMIT = 200_000_000  # bytes of a pickled answer
_PRELOAD = re.compile(r"(torch|transformers|accelerate|pandas)(\.[A-Za-z]\w*)*")


def mark(data: bytes, name: str, *, lab: str | None, seed: int, seconds: float) -> tuple[dict[str, Any], Any]:
    """The record, and the executed notebook if there is one. Works in the current folder. May raise `MachineFault`."""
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
    clean = assembly.clean(number, edition)

    notebook = assembly.assemble(submitted, number, edition)
    verdicts = _run_fairly(notebook, seed, seconds, {})
    remarks = _take_corrections(submitted, notebook, verdicts, seed, seconds)
    for exercise, cell in _check_cells(notebook).items():
        verdict = verdicts[exercise]
        cell.outputs = [new_output("display_data", data=verdict._repr_mimebundle_())]
    if unknown := assembly.unknown_to(submitted, number, edition):
        remarks.append(f"It says that it comes from a version of the lab without {', '.join(unknown)}.")

    stamped = str(submitted.metadata.get("labkit", {}).get("edition", edition))
    answers = written.answers_in(submitted, clean.written, clean.texts | clean.code_cells)
    record = {
        "status": "graded",
        "reason": " ".join(remarks),
        "lab": number,
        "edition": edition,
        "is_other_version": bool(unknown) or stamped not in editions.ALL,
        "verdicts": [asdict(verdict) for verdict in verdicts.values()],
        "points": {q.exercise: q.points for q in clean.questions if q.points is not None},
        "answers": [asdict(answer) for answer in answers],
        "text_sha256": _text_sha256(submitted),
    }
    return record, notebook


def _text_sha256(notebook: Any) -> str:
    """Equal for notebooks that differ only in outputs, metadata and spacing."""
    return hashlib.sha256("".join("".join(cell.source.split()) for cell in notebook.cells).encode()).hexdigest()


def _check_cells(notebook: Any) -> dict[str, Any]:
    return {c.metadata["labkit"]["exercise"]: c for c in notebook.cells if "answer" in c.metadata.get("labkit", {})}


def _take_corrections(
    submitted: Any, notebook: Any, verdicts: dict[str, Verdict], seed: int, seconds: float
) -> list[str]:
    """Where an answer fails and is written anew below its check, the better version counts. Returns what to say."""
    corrected = {name: cell.metadata["labkit"]["corrected"] for name, cell in _check_cells(notebook).items()}
    settled = {name: verdict for name, verdict in verdicts.items() if verdict.passed or not corrected[name]}
    later = verdicts
    if len(settled) < len(verdicts):
        about = notebook.metadata["labkit"]
        second = assembly.assemble(submitted, about["lab"], about["edition"], with_corrections=True)
        later = _run_fairly(second, seed, seconds, settled)

    remarks = []
    for exercise in (name for name in verdicts if corrected[name]):
        is_better = later[exercise].score > verdicts[exercise].score
        counts = "that later version scores more, and counts" if is_better else "the version above the check counts"
        remarks.append(f"{', '.join(corrected[exercise])} is defined again below the check of {exercise}: {counts}.")
        if is_better:
            verdicts[exercise] = later[exercise]
    return remarks


def _run_fairly(notebook: Any, seed: int, seconds: float, settled: dict[str, Verdict]) -> dict[str, Verdict]:
    """A failure that may be the machine's stands only if the machine passes a control, and it then happens again."""
    verdicts = _run(notebook, seed, seconds, settled)
    if faults.suspicion(verdicts.values()):
        faults.require_sound_machine()
        verdicts = _run(notebook, seed, seconds, {name: v for name, v in verdicts.items() if v.passed} | settled)
        if faults.suspicion(verdicts.values()):
            faults.require_sound_machine()
    return verdicts


def _run(notebook: Any, seed: int, seconds: float, settled: dict[str, Verdict]) -> dict[str, Verdict]:
    """Each exercise's verdict, in a fresh folder. Those that are `settled` are not judged again."""
    verdicts: dict[str, Verdict] = {}
    with contextlib.chdir(tempfile.mkdtemp(dir=os.getcwd())), MemoryGuard() as guard:
        errors = _execute(notebook, seconds, guard)
        for name, cell in _check_cells(notebook).items():
            exercise = catalogue.find(name)
            guard.follow_server()
            trips = guard.trips
            if name in settled:
                verdicts[name] = settled[name]
            elif misspelt := cell.metadata["labkit"]["misspelt"]:
                verdicts[name] = trial.unanswered(exercise, misspelt, attempted=True)
            else:
                verdicts[name] = _judge(exercise, errors.get(name), verdicts, seed, seconds)
            for case in verdicts[name].cases:
                if guard.trips > trips and "SIGKILL" in case.hint:
                    case.hint = memory_guard.SENTENCE
    return verdicts


def _execute(notebook: Any, seconds: float, guard: MemoryGuard) -> dict[str, str]:
    """Fill in the outputs, and return each exercise's first error. A cell that stops the kernel is left out of a new run."""
    stopped: dict[int, str] = {}
    while True:
        trips, guard.spares_ranks = guard.trips, True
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
            why = f"{faults.NOT_RUN}: {str(failure).splitlines()[0]}"
            return {cell.metadata["labkit"]["exercise"]: why for cell in notebook.cells if "labkit" in cell.metadata}
        finally:
            guard.spares_ranks = False
        run = json.loads(raw)
        if not run["stopped"]:
            break
        index, reason = run["stopped"]
        if index in stopped:
            break
        stopped[index] = memory_guard.SENTENCE if guard.trips > trips else reason
    errors: dict[str, str] = {}
    count = 0
    for index, (cell, seen) in enumerate(zip(notebook.cells, run["cells"], strict=False)):
        if cell.cell_type != "code":
            continue
        count += 1
        cell.execution_count = count
        cell.outputs = [new_output("stream", name="stdout", text=seen["text"])] if seen["text"] else []
        error = ["Stopped", stopped[index]] if index in stopped else seen["error"]
        if error:
            line = re.sub(r"\(\d+\.py, line", "(line", ": ".join(error))
            cell.outputs.append(new_output("error", ename=error[0], evalue=error[1], traceback=[line]))
            notes = cell.metadata["labkit"]
            if notes.get("imports") and notes["given"] and index not in stopped:
                raise faults.MachineFault(f"the lab's own `{cell.source}` failed with {line}")
            errors.setdefault(notes["exercise"], line)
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
