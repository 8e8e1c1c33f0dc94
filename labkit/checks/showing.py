"""Show a failing case to the student: how the answer was called, what came back, and what was expected."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

import torch

from labkit.checks import borrowing, reach
from labkit.checks.compare import Difference

MOST_VALUES = 24  # Of a larger tensor, only the shape or a stretch is shown.
BEFORE_CALLS = "\f"  # A rank that fails can send only a message. This separates the hint from the calls in it.
_MOST_CALLS = 3  # for each rank
_STRETCH = 8


def describe(value: Any) -> str:
    """Return a short text for a value. It has the numbers if they are few, and otherwise the type and the shape."""
    if isinstance(value, torch.Tensor):
        if hasattr(value, "placements"):
            return f"<DTensor of shape {list(value.shape)}>"
        if value.numel() > MOST_VALUES or value.is_meta:
            return f"<tensor of shape {list(value.shape)}>"
        return f"tensor({_numbers(value.tolist())})"
    if isinstance(value, list | tuple):
        items = [describe(item) for item in value[:MOST_VALUES]]
        text = ", ".join(items) + (", ..." if len(value) > MOST_VALUES else "")
        return f"[{text}]" if isinstance(value, list) else f"({text})"
    if isinstance(value, dict):
        items = [f"{key!r}: {describe(item)}" for key, item in list(value.items())[:_STRETCH]]
        return "{" + ", ".join(items) + (", ...}" if len(value) > _STRETCH else "}")
    if isinstance(value, torch.nn.Linear):
        return f"Linear(weight={describe(value.weight)}, bias={describe(value.bias)})"
    if isinstance(value, float):
        return _numbers(value)
    if value is None or isinstance(value, int | str | range | set | torch.dtype):
        return repr(value)[:200]
    return f"<{type(value).__name__}>"


def _numbers(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_numbers, value))}]"
    return f"{value:.5g}" if isinstance(value, float) else str(value)


class Spy:
    """Notes the calls that a check makes to an answer, inside one rank."""

    def __init__(self, rank: int, world_size: int, returning: Collection[str]) -> None:
        self.caller = f"Rank {rank}" if world_size > 1 else "The check"
        self.returning = returning  # the functions that must return a value
        self.lines: list[str] = []
        self.calls = 0
        self.is_in_a_call = False

    def on(self, answer: Any) -> Any:
        """Return the answer, changed so that its calls are noted. A class is changed in place."""
        if not isinstance(answer, type):
            return self._noting(answer) if inspect.isfunction(answer) else answer
        for name, member in list(vars(answer).items()):
            for method in reach.functions_of(member):
                decorated = self._noting(getattr(member, "__func__", member), method.__qualname__)
                setattr(answer, name, staticmethod(decorated) if isinstance(member, staticmethod) else decorated)
        return answer

    def _noting(self, function: Callable[..., Any], title: str = "") -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if self.is_in_a_call:  # One method of the answer calls another.
                return function(*args, **kwargs)
            self.calls += 1
            with borrowing.allowed():
                arguments = _arguments(function, args, kwargs)
            self.is_in_a_call = True
            try:
                result = function(*args, **kwargs)
            finally:
                self.is_in_a_call = False
            with borrowing.allowed():
                self._note(f"{title or function.__name__}({arguments})", result, function.__name__ in self.returning)
            return result

        return call

    def _note(self, call: str, result: Any, must_return: bool) -> None:
        if self.calls == _MOST_CALLS + 1:
            self.lines.append(f"{self.caller} made more calls, which are not shown.")
        if self.calls > _MOST_CALLS:
            return
        self.lines.append(f"{self.caller} called {call}"[:400])
        if result is not None:
            self.lines.append(f"    and got {describe(result)}"[:400])
        elif must_return:
            self.lines.append("    and got None. Does every path through your code reach a `return` with the result?")


def _arguments(function: Callable[..., Any], args: Any, kwargs: Any) -> str:
    try:
        named = inspect.signature(function).bind(*args, **kwargs).arguments
    except TypeError:  # The call itself will raise a better error.
        return ""
    return ", ".join(f"{name}={describe(value)}" for name, value in named.items() if name not in ("self", "ctx"))


def comparison(difference: Difference) -> list[str]:
    """Return lines that set what the check found above what it expected."""
    got, want = difference.got, difference.want
    heading = difference.what
    are_tensors = isinstance(got, torch.Tensor) and isinstance(want, torch.Tensor)
    if are_tensors and got.shape == want.shape and want.numel() > MOST_VALUES:
        gaps = (got.double() - want.double()).abs().nan_to_num(torch.inf)
        is_wrong = gaps > gaps.nan_to_num(posinf=0).max() / 1000
        *row, column = is_wrong.nonzero()[0].tolist()
        start = max(0, min(column - 1, want.shape[-1] - _STRETCH))
        stop = min(start + _STRETCH, want.shape[-1])
        place = ", ".join([*map(str, row), f"{start}:{stop}"])
        heading += (
            f" has the shape {list(want.shape)}, and {int(is_wrong.sum()):,} of its values are wrong. At [{place}]"
        )
        got, want = (tensor[(*row, slice(start, stop))] for tensor in (got, want))
    return [f"{heading}:", f"    yours:    {describe(got)}"[:400], f"    expected: {describe(want)}"[:400]]
