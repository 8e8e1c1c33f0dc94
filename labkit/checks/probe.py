"""The part of a check that runs inside a rank, beside the answer. It only observes: `trial.py` gives the marks."""

from __future__ import annotations

import io
import numbers
import os
import pickle
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from labkit import processes
from labkit.checks import borrowing
from labkit.checks.answers import Script
from labkit.checks.catalogue import Exercise
from labkit.checks.compare import demand
from labkit.ranks.ledger import Ledger, listeners

MEMORY = 1_500_000_000  # bytes that an answer may take in each rank
Probe = Callable[[Any, int], Any]  # It is called with the answer and the rank.


def run(rank: int, world_size: int, answer: bytes, probe: Probe, exercise: Exercise, seed: int) -> bytes:
    """Load the answer, call `probe(answer, rank)`, and return what the probe observed as bytes."""
    processes.limit(MEMORY)
    sys.path.append(os.getcwd())  # as in a notebook, for modules that the student has written
    torch.set_num_threads(1)
    torch.manual_seed(seed + rank)
    loaded = pickle.loads(answer)
    wanted = "the name of your script, in quotes" if exercise.is_script else "your function or class, without quotes"
    demand(isinstance(loaded, Script) == exercise.is_script, f"This check takes {wanted}.")
    ledger = Ledger(rank)
    listeners[ledger.apply] = False

    if exercise.is_script:
        borrowing.refuse_in_script(loaded.text)
        result = probe(loaded, rank)
    else:
        with borrowing.refused(exercise.forbidden):
            result = probe(loaded, rank)

    # A message that nobody waits for may never be sent, and the other rank would then wait for it for ever.
    for call in ledger.calls:
        demand(
            not call.point_to_point or call.waited is not None,
            f"Rank {rank} started {call} and never waited for it. Call wait() on every handle before you go on.",
        )
    file = io.BytesIO()
    torch.save(plain(result), file)
    return file.getvalue()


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
