"""Count the work that an answer does, so that no check needs a clock."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from labkit.ranks import memory

_PRODUCTS = {
    "matmul",
    "mm",
    "bmm",
    "mv",
    "addmm",
    "baddbmm",
    "linear",
    "einsum",
    "tensordot",
    "__matmul__",
    "__rmatmul__",
}


class _Products(TorchFunctionMode):
    count = 0
    calls = 0  # of any function of torch; reading a tensor out as a list counts once for each value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        self.calls += args[0].numel() if name == "tolist" else 1
        if name in _PRODUCTS:
            self.count += 1
        return func(*args, **(kwargs or {}))


def measured(function: Callable[[], Any], *existing: Any) -> tuple[Any, dict[str, int]]:
    """Call the function, and return its result and its cost.

    The cost has the number of matrix `products`, their `operations`, the number of `calls` of torch, and the `peak` of
    bytes beyond the `existing` tensors.
    """
    with memory.Tracker(existing) as tracker, FlopCounterMode(display=False) as counter, _Products() as products:
        before = tracker.current
        result = function()
    return result, {
        "products": products.count,
        "calls": products.calls,
        "operations": counter.get_total_flops(),
        "peak": tracker.peak - before,
    }
