"""Compare a result with the reference, and name the likely mistake when they differ."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch


class Wrong(Exception):
    """A case has failed. The message is the hint."""

    def __init__(self, hint: str, mistake: str = "") -> None:
        super().__init__(hint)
        self.mistake = mistake  # the part of the hint that names the likely mistake, without this case's numbers


def demand(condition: Any, hint: str) -> None:
    """Fail the case with this hint, unless the condition holds."""
    if not condition:
        raise Wrong(hint)


def close(got: Any, want: Any, tolerance: float = 1e-9) -> bool:
    """Tell whether two numbers, tensors or lists of them agree, relative to the reference's largest value."""
    return _difference(got, want, tolerance) is None


def same(got: Any, want: Any, what: str, *, suspects: Mapping[str, Any] | None = None, tolerance: float = 1e-9) -> None:
    """Fail the case unless `got` equals `want`. `suspects` maps a hint to the result that this mistake would give."""
    if problem := _difference(got, want, tolerance):
        hint = next((hint for hint, wrong in (suspects or {}).items() if close(got, wrong, tolerance)), "")
        raise Wrong(f"{what}: {problem}. {hint}".strip(), mistake=hint)


def same_on_all(got: Sequence[Any], want: Any, what: str, **options: Any) -> None:
    for rank, value in enumerate(got):
        same(value, want, f"{what} on rank {rank}", **options)


def _difference(got: Any, want: Any, tolerance: float) -> str | None:
    if want is None:
        return None if got is None else "got a value where there should be None"
    if got is None:
        return "got None"
    if isinstance(want, dict):
        if not isinstance(got, dict) or not got.keys() >= want.keys():
            return f"expected a dict with the keys {', '.join(map(str, want))}"
        found = ((key, _difference(got[key], want[key], tolerance)) for key in want)
        return next((f"in {key}, {problem}" for key, problem in found if problem), None)
    if isinstance(want, list | tuple) and not all(isinstance(item, int | float) for item in want):
        if not isinstance(got, list) or len(got) != len(want):
            return f"expected {len(want)} items, and got {len(got) if isinstance(got, list) else 'no list'}"
        found = ((i, _difference(a, b, tolerance)) for i, (a, b) in enumerate(zip(got, want, strict=True)))
        return next((f"in item {i}, {problem}" for i, problem in found if problem), None)
    return _numeric_difference(got, want, tolerance)


def _numeric_difference(got: Any, want: Any, tolerance: float) -> str | None:
    try:
        ours, theirs = (torch.as_tensor(value, dtype=torch.float64).detach() for value in (got, want))
    except (TypeError, ValueError, RuntimeError):
        return f"got {str(got)[:60]}, not numbers"
    if theirs.dim() == 0 and ours.numel() == 1:
        ours = ours.reshape(())
    if ours.shape != theirs.shape:
        return f"the shape is {list(ours.shape)}, and should be {list(theirs.shape)}"
    if not theirs.numel():
        return None
    gap = (ours - theirs).abs().max().item()
    scale = theirs.abs().max().item()
    if gap <= tolerance * (scale or 1):
        return None
    if not ours.isfinite().all():
        return "got NaN or infinity"
    if gap <= 3e-7 * scale and getattr(want, "dtype", None) == torch.float64:
        return f"the values are off by {gap:.2g}, which is float32's rounding. The inputs are float64: keep their type"
    is_a_few_integers = theirs.dim() == 1 and len(theirs) <= 12 and theirs.equal(theirs.round())
    if theirs.dim() == 0 or is_a_few_integers:
        return f"got {_show(ours)}, and expected {_show(theirs)}"
    ratio = ((ours * theirs).sum() / (theirs * theirs).sum()).item()  # the factor that fits best, by least squares
    factor_explains_it = (ours - ratio * theirs).abs().max() <= 1e-4 * abs(ratio) * scale
    if ours.any() and factor_explains_it and abs(ratio - 1) > 1e-3:
        return f"the values are {ratio:.3g}x the reference"
    return f"the values differ from the reference by up to {gap:.2g}"


def _show(values: torch.Tensor) -> str:
    words = [f"{int(v):,}" if v.is_integer() else f"{v:,.8g}" for v in values.flatten().tolist()]
    return f"[{', '.join(words)}]" if values.dim() else words[0]
