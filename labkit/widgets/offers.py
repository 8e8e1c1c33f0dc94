"""For a plan that does not fit, find set-ups that do: the verdict's advice, and those of `labkit plan --fit`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from labkit.layout import GPUS_PER_NODE
from labkit.planner import Plan, advice, search
from labkit.widgets import fields

MOST_GPUS = (GPUS_PER_NODE, 64, 512)  # the search widens to the next of these only if it has found nothing


@dataclass(frozen=True)
class Offer:
    label: str
    controls: dict[str, Any]  # what to put into the controls to get this set-up


def of(plan: Plan | None) -> tuple[str, list[Offer]]:
    """Return a sentence, and the set-ups that it introduces. Both are empty where no other set-up would help."""
    if plan is None or plan.is_approved or plan.is_too_long:
        return "", []
    offers = [Offer(_label(other, plan), fields.changes_between(plan, other)) for other in _fitting(plan)]
    if change := advice.cheapest_change(plan):
        words, changed = change
        label = f"{words[0].upper()}{words[1:]}: {changed.needed_bytes / 1e9:,.1f} GB"
        advised = Offer(label, fields.changes_between(plan, changed))
        if all(offer.controls != advised.controls for offer in offers):
            offers.insert(0, advised)
    if not offers:
        return "No other strategy or layout that the planner tried is sure to run on this kind of card.", []
    return "These set-ups fit on the same kind of card. Click one to see its plan.", offers


def _fitting(plan: Plan) -> list[Plan]:
    for most in sorted({max(plan.layout.world_size, limit) for limit in MOST_GPUS}):
        widened = search.changed(plan, gpus=most) or plan  # A TP size of 3, for example, does not divide 8.
        if found := search.fit(widened):
            return search.shortlist(found, widened.layout.world_size) or found[:1]
    return []


def _label(other: Plan, plan: Plan) -> str:
    world_size = other.layout.world_size
    label = "1 GPU" if world_size == 1 else f"{world_size:,} GPUs"
    label += f", {other.label}"
    if other.setup.grad_accum != plan.setup.grad_accum:
        label += f", {other.setup.grad_accum} passes"
    label += f": {other.needed_bytes / 1e9:,.1f} GB"
    if other.no_launch:
        label += " (labkit has no launch)"
    return label
