"""Benchmarks. Each times labkit and a peer in the same run, and reports the ratio."""

from __future__ import annotations

import importlib
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

from labkit import noise
from labkit.errors import UserError, did_you_mean

# name: (module, function)
BENCHMARKS = {
    "spawn": ("ranks", "spawn"),
    "ddp": ("ranks", "ddp"),
    "planner": ("planner", "against_peers"),
    "site": ("site", "redraw"),
    "sft": ("trainers", "against_plain_trl"),
    "startup": ("startup", "against_plain_trl"),
    "loading": ("loading", "against_plain_trl"),
    "experts": ("trainers", "against_transformers"),
    "grading": ("grading", "class_of_30"),
    "grading-300": ("grading", "class_of_300"),
}
ON_REQUEST = ("grading-300",)  # too long to run unasked


class Skipped(Exception):
    """The benchmark cannot run here. The message says why."""


@dataclass
class Comparison:
    what: str
    ours: float
    peer: float
    peer_name: str
    unit: str = "s"
    at_most: float | None = None  # the target for ours / peer

    @property
    def ratio(self) -> float:
        return self.ours / self.peer

    @property
    def met(self) -> bool | None:
        return None if self.at_most is None else self.ratio <= self.at_most

    def __str__(self) -> str:
        target = ""
        if self.at_most is not None:
            target = f" (target {self.at_most:.3g}: {'met' if self.met else 'MISSED'})"
        sides = f"labkit {self.ours:.3g} {self.unit}, {self.peer_name} {self.peer:.3g} {self.unit}"
        return f"{self.what}\n  {sides}; ratio {self.ratio:.3g}{target}"


def median_seconds(action: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        action()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def choose(names: list[str]) -> list[str]:
    """Check the benchmarks' names. With no names, choose all except the longest."""
    for name in names:
        if name not in BENCHMARKS:
            raise UserError(f"There is no benchmark named {name!r}{did_you_mean(name, BENCHMARKS)}.")
    return names or [name for name in BENCHMARKS if name not in ON_REQUEST]


def run(name: str) -> list[Comparison]:
    module, function = BENCHMARKS[name]
    with noise.output_to_stderr():
        return getattr(importlib.import_module(f"{__name__}.{module}"), function)()
