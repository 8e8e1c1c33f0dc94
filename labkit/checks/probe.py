"""The part of a check that runs inside a rank, beside the answer. It only observes: `judging.py` gives the marks."""

from __future__ import annotations

import contextlib
import io
import numbers
import os
import pickle
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from labkit import labs, processes
from labkit.checks import borrowing, leftovers, showing
from labkit.checks.answers import Script
from labkit.checks.catalogue import Exercise
from labkit.checks.compare import Malformed, Wrong, demand
from labkit.ranks import faults, source
from labkit.ranks.ledger import Ledger, listeners

MEMORY = 1_500_000_000  # bytes that an answer may take in each rank
Probe = Callable[[Any, int], Any]  # It is called with the answer and the rank.


@dataclass
class Task:
    answer: bytes  # a pickle
    probe: Probe
    exercise: Exercise
    seed: int
    is_shown: bool
    returning: list[str]  # the answer's functions that must return a value
    earlier_probe: Probe | None = None  # It runs first, and only what it leaves behind in the answer matters.


def run(rank: int, world_size: int, task: Task) -> bytes:
    """Load the answer, call `probe(answer, rank)`, and return a report of what the probe observed, as bytes."""
    processes.limit(MEMORY)
    sys.path.append(os.getcwd())  # as in a notebook, for modules that the student has written
    torch.set_num_threads(1)
    torch.manual_seed(task.seed + rank)
    answer = pickle.loads(task.answer)
    is_script = task.exercise.is_script
    wanted = "the name of your script, in quotes" if is_script else "your function or class, without quotes"
    demand(isinstance(answer, Script) == is_script, f"This check takes {wanted}.")
    if task.earlier_probe:
        with contextlib.suppress(Exception):  # It may need a folder that is gone by now.
            task.earlier_probe(answer, rank)
        torch.manual_seed(task.seed + rank)
    began = time.monotonic()
    ledger = Ledger(rank)
    listeners[ledger.apply] = False

    spy = showing.Spy(rank, world_size, task.returning)
    state_before = leftovers.snapshot(answer)
    with _own_errors_reworded(spy):
        if is_script:
            borrowing.refuse_in_script(answer.text)
            result = task.probe(answer, rank)
        else:
            observed = spy.on(answer) if task.is_shown else answer
            with borrowing.refused(task.exercise.forbidden):
                result = task.probe(observed, rank)

    # A message that nobody waits for may never be sent, and the other rank would then wait for it for ever.
    for call in ledger.calls:
        demand(
            not call.point_to_point or call.waited is not None,
            f"Rank {rank} started {call} and never waited for it. Call wait() on every handle before you go on.",
        )
    changed = leftovers.changed(state_before, leftovers.snapshot(answer))
    report = {"result": plain(result), "calls": spy.lines, "leftovers": changed, "began": began}
    report["groups"] = 0 if is_script else dist.get_pg_count()  # A script's ranks may have ended their groups by now.
    file = io.BytesIO()
    torch.save(report, file)
    return file.getvalue()


@contextlib.contextmanager
def _own_errors_reworded(spy: showing.Spy) -> Iterator[None]:
    """Reword an error that a check's own line raises. Its cause is the answer's result, and its text would not help."""
    try:
        yield
    except Exception as error:
        files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
        is_the_checks = files[-1].startswith(str(labs.FOLDER)) and not any(map(source.is_users, files))
        if not is_the_checks or isinstance(error, Wrong | OSError | MemoryError) or faults.errno_of(error):
            raise
        raise Malformed(f"{Malformed.causing(error)}{showing.BEFORE_CALLS}" + "\n".join(spy.lines)) from error


def plain(value: Any) -> Any:
    """Convert a value to the types that `torch.load(weights_only=True)` reads, which runs none of the answer's code."""
    if isinstance(value, torch.Tensor):
        value = value.to_local() if hasattr(value, "to_local") else value
        return value.detach().as_subclass(torch.Tensor).cpu().clone()
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str(value)
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, dict):
        return {key if type(key) in (str, int) else str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain(item) for item in value]
    return f"<{type(value).__name__}>"
