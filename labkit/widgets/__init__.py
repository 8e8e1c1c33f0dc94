"""Interactive views. They show what the planner computes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from labkit.widgets.memory import MemoryPlanner

__all__ = ["MemoryPlanner"]


def __getattr__(name: str) -> Any:
    """Import the widget on first use. The web page imports this package too, and has no ipywidgets."""
    if name != "MemoryPlanner":
        raise AttributeError(f"module 'labkit.widgets' has no attribute {name!r}")
    from labkit.widgets.memory import MemoryPlanner

    return MemoryPlanner
