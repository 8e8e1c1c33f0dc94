"""For a plan that does not fit, find the set-ups that do, as `labkit plan --fit` finds them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from labkit.layout import GPUS_PER_NODE, MODEL_AXES
from labkit.planner import Plan, search
from labkit.widgets import fields

MOST_GPUS = (GPUS_PER_NODE, 64, 512)  # the search widens to the next of these only if it has found nothing

# The search changes some of these controls. The others may be hidden now, with an old value that would apply again.
_LAYOUT_CONTROLS = (
    *("gpus", "strategy", "shard_size", "reshard", "wrap", "offload"),
    *(*MODEL_AXES, "sequence_parallel", "grad_accum", "network_gbps"),
)


@dataclass(frozen=True)
class Offer:
    label: str
    controls: dict[str, Any]  # what to put into the controls to get this set-up


def of(plan: Plan | None) -> tuple[str, list[Offer]]:
    """Return a sentence, and the set-ups that it introduces. Both are empty if the plan fits, or there is no plan."""
    if plan is None or plan.is_approved:
        return "", []
    world_size = plan.layout.world_size
    most_tried = world_size
    for most in sorted({max(world_size, limit) for limit in MOST_GPUS}):
        widened = search.changed(plan, gpus=most) or plan  # A TP size of 3, for example, does not divide 8.
        most_tried = max(most_tried, widened.layout.world_size)
        if fitting := search.fit(widened):
            few = search.shortlist(fitting, widened.layout.world_size) or fitting[:1]
            return "These set-ups fit, with the same card and batch. Click one to see its plan.", list(map(_offer, few))
    return f"No other strategy or layout is sure to run on up to {most_tried:,} of these cards.", []


def _offer(plan: Plan) -> Offer:
    world_size = plan.layout.world_size
    gpus = "1 GPU" if world_size == 1 else f"{world_size:,} GPUs"
    values = fields.values_of(plan)
    label = f"{gpus}, {plan.label}: {plan.needed_bytes / 1e9:,.1f} GB"
    return Offer(label, {name: values[name] for name in _LAYOUT_CONTROLS})
