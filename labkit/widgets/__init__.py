"""Interactive views. They show what the planner computes."""

from labkit.widgets.memory import MemoryPlanner

__all__ = ["MemoryPlanner"]
