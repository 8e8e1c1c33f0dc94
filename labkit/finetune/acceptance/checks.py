"""What a check of the acceptance run is, and how its result is judged."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Skipped(Exception):
    """A check cannot run on this machine. The message says why."""


@dataclass(frozen=True)
class Measure:
    """A measured difference, and the most that it may be."""

    name: str
    value: float
    tolerance: float

    @property
    def holds(self) -> bool:
        return self.value <= self.tolerance  # NaN never holds


@dataclass(frozen=True)
class Finding:
    """What a check has found. Its `measures` decide whether it passes, and its `figures` are only recorded."""

    measures: list[Measure]
    figures: dict[str, Any] = field(default_factory=dict)


class Check(NamedTuple):
    name: str
    run: Callable[[], Finding]


def largest(values: Iterable[float]) -> float:
    """Return the largest value, or NaN if one is NaN or there is none. Python's `max` can overlook a NaN."""
    found = list(values)
    if not found or any(math.isnan(value) for value in found):
        return math.nan
    return max(found)


class CurveTolerance(NamedTuple):
    loss: float  # the largest difference in any step
    grad_norm: float  # the same, as a share of the reference's norm


# The tiny models' losses start near 6, and fall by more than 0.3 in these runs.
IN_FP32 = CurveTolerance(loss=1e-3, grad_norm=1e-2)
IN_16_BITS = CurveTolerance(loss=0.02, grad_norm=0.1)


def compare_curves(report: dict[str, Any], reference: dict[str, Any], tolerance: CurveTolerance) -> list[Measure]:
    """Compare the reports of two runs that took the same steps."""
    losses = zip(report["losses"], reference["losses"], strict=True)
    norms = zip(report["grad_norms"], reference["grad_norms"], strict=True)
    measures = [
        Measure("loss", largest(abs(own - wanted) for own, wanted in losses), tolerance.loss),
        Measure("gradient norm", largest(abs(own / wanted - 1) for own, wanted in norms), tolerance.grad_norm),
    ]
    if reference["eval_losses"]:
        validations = zip(report["eval_losses"], reference["eval_losses"], strict=True)
        gap = largest(abs(own["loss"] - wanted["loss"]) for own, wanted in validations)
        measures.append(Measure("validation loss", gap, tolerance.loss))
    return measures
