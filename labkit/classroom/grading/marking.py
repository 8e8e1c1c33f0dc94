"""Grade one notebook. The student's code runs only in forked processes, and this process decides the verdicts."""

from __future__ import annotations

import contextlib
import hashlib
import json
import linecache
import os
import re
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from nbformat.v4 import new_output

import labkit
from labkit.checks import catalogue, trial
from labkit.checks.answers import Answer
from labkit.checks.verdicts import DOUBTFUL, Kind, Verdict
from labkit.classroom import edition, reading
from labkit.classroom.grading import assembly, execution, faults, memory_guard, written
from labkit.classroom.grading.memory_guard import MemoryGuard
from labkit.ranks import job, source
from labkit.ranks.faults import RankError, ServerStopped, errno_of

ANSWER_LIMIT = 200_000_000  # bytes of a pickled answer
_PRELOAD = re.compile(r"(torch|transformers|accelerate|pandas)(\.[A-Za-z]\w*)*")


@dataclass
class _CellError:
    """The failure of a statement that an answer needs."""

    kind: Kind
    text: str


def mark(data: bytes, name: str, *, lab: str | None, seed: int, seconds: float) -> tuple[dict[str, Any], Any]:
    """Return the notebook's record, and the executed notebook if there is one.

    This works in the current folder. It raises MachineFault if the machine keeps the notebook from being graded.
    """
    submitted = reading.parse(data, name)
    number = assembly.recognise(submitted)
    if number is None:
        return {"status": "unrecognised", "reason": f"{name} holds no exercise of any lab."}, None
    if lab not in (None, number):
        return {"status": "other lab", "lab": number, "reason": f"{name} is lab {number}, not lab {lab}."}, None
    clean = assembly.clean(number)

    notebook = assembly.assemble(submitted, number)
    verdicts = _run_fairly(notebook, seed, seconds, {})
    remarks = _take_corrections(submitted, notebook, verdicts, seed, seconds)
    for exercise, cell in _check_cells(notebook).items():
        verdict = verdicts[exercise]
        cell.outputs = [new_output("display_data", data=verdict._repr_mimebundle_())]
    given = edition.given(submitted)
    added = [name for name, verdict in verdicts.items() if given and name not in given and not verdict.attempted]
    if added:
        remarks.append(
            f"This notebook is of an older edition, which did not have {', '.join(added)}. It is marked out of "
            "today's exercises. `labkit update` adds the new exercises, and keeps the answers."
        )

    release = edition.release_of(submitted)
    answers = written.answers_in(submitted, clean.written, assembly.given_hashes(submitted, number))
    record = {
        "status": "graded",
        "reason": " ".join(remarks),
        "lab": number,
        "edition": release,
        "is_other_version": bool(added) and release == labkit.__version__,
        "verdicts": [asdict(verdict) for verdict in verdicts.values()],
        "points": {q.exercise: q.points for q in clean.questions if q.points is not None},
        "answers": [asdict(answer) for answer in answers],
        "text_sha256": _text_sha256(submitted),
    }
    return record, notebook


def _text_sha256(notebook: Any) -> str:
    """Return a hash that is equal for notebooks that differ only in their outputs, metadata and spacing."""
    return hashlib.sha256("".join("".join(cell.source.split()) for cell in notebook.cells).encode()).hexdigest()


def _check_cells(notebook: Any) -> dict[str, Any]:
    return {c.metadata["labkit"]["exercise"]: c for c in notebook.cells if "answer" in c.metadata.get("labkit", {})}


def _take_corrections(
    submitted: Any, notebook: Any, verdicts: dict[str, Verdict], seed: int, seconds: float
) -> list[str]:
    """Where a failing answer is written again below its check, count the better version. Return remarks on that."""
    corrected = {name: cell.metadata["labkit"]["corrected"] for name, cell in _check_cells(notebook).items()}
    settled = {name: verdict for name, verdict in verdicts.items() if verdict.passed or not corrected[name]}
    later = verdicts
    if len(settled) < len(verdicts):
        second = assembly.assemble(submitted, notebook.metadata.labkit.lab, with_corrections=True)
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
    """Judge the answers. If the machine may have caused a failure, run a control, and then try once more."""
    verdicts = _run(notebook, seed, seconds, settled)
    if faults.may_be_the_machines(verdicts.values()):
        faults.require_sound_machine()
        verdicts = _run(notebook, seed, seconds, {name: v for name, v in verdicts.items() if v.passed} | settled)
        if faults.may_be_the_machines(verdicts.values()):
            faults.require_sound_machine()
    return verdicts


def _run(notebook: Any, seed: int, seconds: float, settled: dict[str, Verdict]) -> dict[str, Verdict]:
    """Return each exercise's verdict, working in a fresh folder. Exercises that are `settled` are not judged again."""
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
            for case in verdicts[name].failures:
                if guard.trips > trips and case.kind == "killed":
                    case.kind = "memory"
                    case.hint = case.mistake = memory_guard.SENTENCE
    return verdicts


def _execute(notebook: Any, seconds: float, guard: MemoryGuard) -> dict[str, _CellError]:
    """Run the notebook, fill in its outputs, and return each exercise's first error.

    If a cell stops the kernel, the notebook is run again without that cell.
    """
    stopped: dict[int, _CellError] = {}
    # The kernel needs the lab's checks to save the answers. The fork server imports them once for all the students.
    checks = [catalogue.find(name).examine.__module__ for name in _check_cells(notebook)]
    while True:
        trips = guard.trips
        guard.spares_ranks = True
        try:
            (raw,) = job.run(
                execution.run,
                (notebook, list(stopped), seconds),
                world_size=1,
                timeout=3600 + len(notebook.cells) * seconds,  # This is a last resort: each cell has its own limit.
                raw=True,
                join=False,
                capture=lambda text: None,
                preload=checks,
            )
        except (RankError, ServerStopped) as failure:
            why = f"The notebook could not be run to its end: {str(failure).splitlines()[0]}"
            return dict.fromkeys(_check_cells(notebook), _CellError("killed", why))
        finally:
            guard.spares_ranks = False
        run = json.loads(raw)
        stop = run["stopped"]
        if not stop or stop["cell"] in stopped:
            return _fill_in_outputs(notebook, run["cells"], stopped)
        if guard.trips > trips:
            stopped[stop["cell"]] = _CellError("memory", memory_guard.SENTENCE)
        else:
            stopped[stop["cell"]] = _CellError(stop["kind"], stop["text"])


def _fill_in_outputs(
    notebook: Any, summaries: list[dict[str, Any]], stopped: dict[int, _CellError]
) -> dict[str, _CellError]:
    """Give each cell the text and the error that it produced, and return each exercise's first error."""
    errors: dict[str, _CellError] = {}
    count = 0
    for index, (cell, summary) in enumerate(zip(notebook.cells, summaries, strict=False)):
        if cell.cell_type != "code":
            continue
        count += 1
        cell.execution_count = count
        cell.outputs = [new_output("stream", name="stdout", text=summary["text"])] if summary["text"] else []
        if index in stopped:
            name, message = "Stopped", stopped[index].text
            kind = stopped[index].kind
        elif summary["error"]:
            name, message = summary["error"]
            kind = trial.kind_of_errno(errno_of(message)) or "exception"
        else:
            continue
        line = re.sub(r"\(\d+\.py, line", "(line", f"{name}: {message}")  # IPython's name for a cell is a number.
        cell.outputs.append(new_output("error", ename=name, evalue=message, traceback=[line]))
        notes = cell.metadata["labkit"]
        if notes.get("imports") and notes["given"] and index not in stopped:
            raise faults.MachineFault(f"the lab's own `{cell.source}` failed with {line}")
        errors.setdefault(notes["exercise"], _CellError(kind, line))
    return errors


def _judge(
    exercise: catalogue.Exercise, error: _CellError | None, earlier: dict[str, Verdict], seed: int, seconds: float
) -> Verdict:
    answer = _collect(exercise, earlier)
    if answer is None:
        error = error or _CellError("not run", "The answer could not be collected.")
        return trial.unanswered(exercise, error.text, attempted=True, kind=error.kind)
    verdict = trial.judge(exercise, answer, seed, seconds=seconds, verdict_of=earlier.__getitem__)
    linecache.cache.clear()
    if error and verdict.attempted:
        for case in verdict.failures:
            case.hint += f"\nBefore that, some code that your answer needs had failed. {error.text}"
            if case.kind != "machine" and error.kind in ("machine", *DOUBTFUL):
                case.kind = error.kind
    return verdict


def _collect(exercise: catalogue.Exercise, earlier: dict[str, Verdict]) -> Answer | None:
    """Return the answer that the student's kernel has saved, or None if it saved none."""
    packed = Path(f"{exercise.name}.pickle")
    if not packed.is_file() or packed.stat().st_size > ANSWER_LIMIT:
        return None
    answer = Answer(packed.read_bytes())
    with contextlib.suppress(Exception):  # The student's kernel wrote this file, so it may hold anything.
        path = Path(f"{exercise.name}.json")
        notes = json.loads(path.read_bytes()[:ANSWER_LIMIT]) if path.is_file() else {}
        answer.modules = [module for module in notes["modules"] if _PRELOAD.fullmatch(module)]
        answer.untouched = notes["untouched"] is True
        answer.uses = [name for name in earlier if name in notes["uses"]]
        for file, lines in notes["cells"].items():  # Hints quote the student's lines from this cache.
            if source.is_cell(file):
                linecache.cache[file] = (0, None, [str(line) for line in lines], file)
    return answer
