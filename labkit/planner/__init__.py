"""Will a fine-tuning run fit? Arithmetic over a model's shape; nothing here imports torch unless asked to."""

from __future__ import annotations

from typing import Any

from labkit.planner.advice import cheapest_change, compare, fit, verdict
from labkit.planner.plans import Plan, make_plan
from labkit.planner.setups import Setup
from labkit.planner.shapes import Shape
from labkit.planner.sources import config_of, load_shape

__all__ = ["Plan", "Setup", "Shape", "cheapest_change", "compare", "config_of", "fit", "load_shape", "plan", "verdict"]


def plan(model: Any, **options: Any) -> Plan:
    """`model` is a preset, a config.json or its dict, a folder, a Hub id or a size. `options` are `Setup`'s fields."""
    return make_plan(load_shape(model), Setup.of(**options))
