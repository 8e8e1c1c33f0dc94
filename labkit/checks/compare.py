"""Compare a result with the reference, and name the likely mistake when they differ."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch


@dataclass
class Difference:
    """The first part of a result that differs from the reference."""

    what: str
    problem: str
    got: Any
    want: Any


class Wrong(Exception):
    """A case has failed. The message is the hint."""

    def __init__(self, hint: str, mistake: str = "", difference: Difference | None = None) -> None:
        super().__init__(hint)
        self.mistake = mistake  # the part of the hint that names the likely mistake, without this case's numbers
        self.difference = difference


class Malformed(Exception):
    """The check's own code has raised an error, because it could not use what the answer gave it."""

    @classmethod
    def causing(cls, error: Exception) -> Malformed:
        if isinstance(error, TypeError) and re.match(r"[\w.<>]+\(\) (takes|missing|got)", str(error)):
            return cls(f"The check could not call your code: {error}. Use the parameters that the exercise names.")
        if isinstance(error, AttributeError) and type(error.obj).__module__ == "__main__":
            return cls(f"Your {type(error.obj).__name__} has no attribute `{error.name}`, which the exercise needs.")
        missing = f" The check looked for {error} in it, and did not find that." if isinstance(error, KeyError) else ""
        return cls(f"Your answer's result does not have the type or the shape that the exercise asks for.{missing}")


def demand(condition: Any, hint: str) -> None:
    """Fail the case with this hint, unless the condition holds."""
    if not condition:
        raise Wrong(hint)


def close(got: Any, want: Any, tolerance: float = 1e-9) -> bool:
    """Tell whether two numbers, tensors or lists of them agree, relative to the reference's largest value."""
    return _difference(got, want, tolerance) is None


def same(got: Any, want: Any, what: str, *, suspects: Mapping[str, Any] | None = None, tolerance: float = 1e-9) -> None:
    """Fail the case unless `got` equals `want`. `suspects` maps a hint to the result that this mistake would give."""
    if difference := _difference(got, want, tolerance, what):
        hint = next((hint for hint, wrong in (suspects or {}).items() if close(got, wrong, tolerance)), "")
        raise Wrong(f"{difference.what}: {difference.problem}. {hint}".strip(), hint, difference)


def same_on_all(got: Sequence[Any], want: Any, what: str, **options: Any) -> None:
    for rank, value in enumerate(got):
        same(value, want, f"{what} on rank {rank}", **options)


def _difference(got: Any, want: Any, tolerance: float, what: str = "") -> Difference | None:
    if isinstance(want, dict) and isinstance(got, dict) and got.keys() >= want.keys():
        parts = [(f"{what}, in {key}", got[key], want[key]) for key in want]
    elif _is_nested(want) and isinstance(got, list) and len(got) == len(want):
        parts = [(f"{what}, in item {place}", got[place], item) for place, item in enumerate(want)]
    else:
        problem = _problem(got, want, tolerance)
        return Difference(what, problem, got, want) if problem else None
    differences = (_difference(ours, theirs, tolerance, name) for name, ours, theirs in parts)
    return next(filter(None, differences), None)


def _is_nested(value: Any) -> bool:
    return isinstance(value, list | tuple) and not all(isinstance(item, int | float) for item in value)


def _problem(got: Any, want: Any, tolerance: float) -> str | None:
    if want is None:
        return None if got is None else "got a value where there should be None"
    if got is None:
        return "got None"
    if isinstance(want, dict):
        return f"got {_kind(got)}, and expected a dict with the keys {', '.join(map(str, want))}"
    if _is_nested(want):
        return f"got {_kind(got)}, and expected {len(want)} items"
    return _numeric_difference(got, want, tolerance)


def _kind(value: Any) -> str:
    """Return a value's type and size in words. An object from a rank arrives as the name of its type, in brackets."""
    if isinstance(value, torch.Tensor) and value.dim():
        return f"a tensor of shape {list(value.shape)}"
    if isinstance(value, list | tuple):
        return f"a list or a tuple of {len(value)} items"
    if isinstance(value, dict):
        return f"a dict with the keys {', '.join(map(str, list(value)[:8]))}"
    if isinstance(value, str):
        return f"an object of the type {value[1:-1]}" if re.fullmatch(r"<\w+>", value) else f"the text {value[:60]!r}"
    return "a single number"


def _numeric_difference(got: Any, want: Any, tolerance: float) -> str | None:
    try:
        ours, theirs = (torch.as_tensor(value, dtype=torch.float64).detach() for value in (got, want))
    except (TypeError, ValueError, RuntimeError):
        return f"got {_kind(got)}, and expected {_kind(want)}"
    if theirs.dim() == 0 and ours.numel() == 1:
        ours = ours.reshape(())
    if ours.shape != theirs.shape and not (isinstance(got, torch.Tensor) and isinstance(want, torch.Tensor)):
        return f"got {_kind(got)}, and expected {_kind(want)}"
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
        return f"the values are {ratio:.3g}x the expected ones"
    return f"the values differ from the expected ones by up to {gap:.2g}"


def _show(values: torch.Tensor) -> str:
    words = [f"{int(v):,}" if v.is_integer() else f"{v:,.8g}" for v in values.flatten().tolist()]
    return f"[{', '.join(words)}]" if values.dim() else words[0]
