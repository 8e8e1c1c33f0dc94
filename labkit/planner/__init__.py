"""Will a fine-tuning run fit, and how long will it take?

The planner does arithmetic over a model's shape. Only `meta` imports torch, for families that `counting` does not
know.
"""

from labkit.planner.advice import cheapest_change, verdict
from labkit.planner.cards import CARDS
from labkit.planner.plans import Plan, plan
from labkit.planner.published import runs as published_runs
from labkit.planner.published import speeds as published_speeds
from labkit.planner.search import compare, fit
from labkit.planner.setups import Setup
from labkit.planner.shapes import Shape
from labkit.planner.sources import config_of, load_shape

__all__ = [
    "CARDS",
    "Plan",
    "Setup",
    "Shape",
    "cheapest_change",
    "compare",
    "config_of",
    "fit",
    "load_shape",
    "plan",
    "published_runs",
    "published_speeds",
    "verdict",
]
