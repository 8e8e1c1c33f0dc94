"""Grade one notebook. The student's code runs only in forked processes, and this process decides the verdicts."""

from __future__ import annotations

import contextlib
import hashlib
import json
import linecache
import os
import re
import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from nbformat.v4 import new_output

from labkit.checks import catalogue, failures, judging
from labkit.checks.answers import Answer
from labkit.checks.verdicts import DOUBTFUL, Kind, Verdict
from labkit.classroom import edition, reading
from labkit.classroom.grading import assembly, execution, faults, follow_through, memory_guard, written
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


def mark(
    data: bytes, name: str, *, lab: str | None, seed: int, seconds: float, answers_of: Callable[[str], dict[str, str]]
) -> tuple[dict[str, Any], Any]:
    """Return the notebook's record, and the executed notebook if there is one.

    `answers_of` returns a lab's right answers, if there are any to be had. This raises
    MachineFault if the machine keeps the notebook from being graded.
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
    remarks += follow_through.give(
        submitted, number, verdicts, answers_of, lambda variant: _run_fairly(variant, seed, seconds, {})
    )
    for exercise, cell in _check_cells(notebook).items():
        verdict = verdicts[exercise]
        cell.outputs = [new_output("display_data", data=verdict._repr_mimebundle_())]

    given = edition.given(submitted)
    unasked = [name for name, verdict in verdicts.items() if given and name not in given and not verdict.attempted]
    unasked += [question.name for question in clean.written if given and question.name not in given]
    answers = written.answers_in(submitted, clean.written, assembly.given_hashes(submitted, number))
    answers = [replace(answer, text=answer.text or "") if answer.name in unasked else answer for answer in answers]
    record = {
        "status": "graded",
        "reason": " ".join(remarks),
        "lab": number,
        "edition": edition.release_of(submitted),
        "unasked": unasked,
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
    folder = Path(tempfile.mkdtemp())
    with contextlib.chdir(folder), MemoryGuard() as guard:
        errors = _execute(notebook, seconds, guard)
        linecache.cache.clear()
        names = list(_check_cells(notebook))
        answers = {name: _collect(folder, name, earlier=names[:place]) for place, name in enumerate(names)}
        for name, cell in _check_cells(notebook).items():
            exercise = catalogue.find(name)
            folder.mkdir(exist_ok=True)  # An earlier answer may have removed it.
            os.chdir(folder)
            guard.follow_server()
            trips = guard.trips
            if name in settled:
                verdicts[name] = settled[name]
            elif misspelt := cell.metadata["labkit"]["misspelt"]:
                verdicts[name] = judging.unanswered(exercise, misspelt, attempted=True)
            else:
                verdicts[name] = _judge(exercise, answers[name], errors.get(name), verdicts, seed, seconds)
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
            kind = failures.kind_of_errno(errno_of(message)) or "exception"
        else:
            continue
        line = _error_text(name, message, cell.source)
        cell.outputs.append(new_output("error", ename=name, evalue=message, traceback=[line]))
        notes = cell.metadata["labkit"]
        if notes.get("imports") and notes["given"] and index not in stopped:
            raise faults.MachineFault(f"the lab's own `{cell.source}` failed with {line}")
        errors.setdefault(notes["exercise"], _CellError(kind, line))
    return errors


def _error_text(name: str, message: str, code: str) -> str:
    """Return an error's name and message. A syntax error also quotes its line of the code."""
    place = re.search(r" \((?:\d+\.py|<\w+>), line (\d+)\)", message)  # IPython's name for a cell is a number.
    lines = code.lstrip("\n").splitlines()
    if place is None or not 1 <= int(place[1]) <= len(lines):
        return f"{name}: {message}"
    quoted = lines[int(place[1]) - 1].strip()[:200]
    return f"{name}: {message.replace(place[0], '')}, in line {place[1]} of the cell:\n    {quoted}"


def _judge(
    exercise: catalogue.Exercise,
    answer: Answer | None,
    error: _CellError | None,
    earlier: dict[str, Verdict],
    seed: int,
    seconds: float,
) -> Verdict:
    if answer is None:
        error = error or _CellError("not run", "The answer could not be collected.")
        return judging.unanswered(exercise, error.text, attempted=True, kind=error.kind)
    verdict = judging.judge(exercise, answer, seed, seconds=seconds, verdict_of=earlier.__getitem__)
    if error and verdict.attempted:
        for case in verdict.failures:
            case.hint += f"\nBefore that, some code that your answer needs had failed. {error.text}"
            if case.kind != "machine" and error.kind in ("machine", *DOUBTFUL):
                case.kind = error.kind
    return verdict


def _collect(folder: Path, exercise: str, earlier: list[str]) -> Answer | None:
    """Return the answer that the student's kernel has saved, or None if it saved none."""
    packed = folder / f"{exercise}.pickle"
    if not packed.is_file() or packed.stat().st_size > ANSWER_LIMIT:
        return None
    answer = Answer(packed.read_bytes())
    with contextlib.suppress(Exception):  # The student's kernel wrote this file, so it may hold anything.
        path = folder / f"{exercise}.json"
        notes = json.loads(path.read_bytes()[:ANSWER_LIMIT]) if path.is_file() else {}
        answer.modules = [module for module in notes["modules"] if _PRELOAD.fullmatch(module)]
        answer.untouched = notes["untouched"] is True
        answer.uses = [name for name in earlier if name in notes["uses"]]
        answer.slip = str(notes["slip"])[:500]
        for file, lines in notes["cells"].items():  # Hints quote the student's lines from this cache.
            if source.is_cell(file):
                linecache.cache[file] = (0, None, [str(line) for line in lines], file)
    return answer
