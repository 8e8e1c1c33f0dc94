"""The part of a check that runs beside the answer, inside a rank. It observes, and never judges."""

from __future__ import annotations

import io
import numbers
import os
import pickle
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np
import torch

from labkit import processes

MEMORY = 1_500_000_000  # bytes that an answer may take in each rank
Probe = Callable[[Any, int], Any]  # (answer, rank)


def run(rank: int, world_size: int, answer: bytes, probe: Probe, forbidden: tuple[str, ...], seed: int) -> bytes:
    processes.limit(MEMORY)
    sys.path.append(os.getcwd())  # as in a notebook, for modules that the student has written
    torch.set_num_threads(1)
    torch.manual_seed(seed + rank)
    loaded = pickle.loads(answer)
    borrowed: list[str] = []
    prefixes = tuple(f"{name}." for name in forbidden)  # with the dot, peft does not cover peft_notes

    def watch(frame: FrameType, event: str, _: Any) -> None:
        if event != "call" or borrowed:
            return
        module = f"{frame.f_globals.get('__name__')}."
        if module.startswith(prefixes) and not _is_lookup(frame):
            borrowed.append(module + frame.f_code.co_qualname)

    if forbidden:
        sys.setprofile(watch)
    try:
        result = probe(loaded, rank)
    finally:
        sys.setprofile(None)
    file = io.BytesIO()
    torch.save({"result": plain(result), "borrowed": borrowed}, file)
    return file.getvalue()


def _is_lookup(frame: FrameType) -> bool:
    """Whether this call only serves an import or an attribute lookup, which can wake a library that nobody uses."""
    stack = (caller.f_code for caller, _ in traceback.walk_stack(frame))
    return any(
        code.co_name.startswith("__getattr") or code.co_filename.startswith("<frozen importlib") for code in stack
    )


def plain(value: Any) -> Any:
    """Only what `torch.load(weights_only=True)` reads, so that loading it runs none of the answer's code."""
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
