"""The same run under other strategies, and on other numbers of GPUs."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from labkit.errors import UserError
from labkit.layout import GPUS_PER_NODE, PRESETS
from labkit.planner.estimate import Estimate

AnyPlan = TypeVar("AnyPlan", bound=Estimate)
SHORTLIST_SIZES = 3  # how many numbers of GPUs a shortlist shows


def changed(plan: AnyPlan, **changes: Any) -> AnyPlan | None:
    """None where the change does not suit the plan, as DDP does not suit one that offloads."""
    try:
        return plan.but(**changes)
    except UserError:
        return None


def compare(plan: AnyPlan) -> list[AnyPlan]:
    """The same run under each strategy. HSDP is left out where one group would be all the GPUs, for that is FSDP2."""
    found = []
    for strategy in PRESETS:
        other = changed(plan, strategy=strategy)
        if other is not None and other.layout.name == strategy:
            found.append(other)
    return found


def fit(plan: AnyPlan, *, only: str | None = None) -> list[AnyPlan]:
    """The set-ups that fit and can run on up to the plan's GPUs, by its method: fewest GPUs first, then least traffic.

    Of two that send the same, the one that measurements back comes first. `only` is a strategy to keep to.
    """
    if plan.card_bytes is None:
        raise UserError("Name the card to fit on, such as --gpu 24GB.")
    found = [candidate for candidate in candidates(plan, only=only) if candidate.is_approved]
    if any(other.layout.world_size == 1 and other.layout.stage == 0 for other in found):
        # One rank has nobody to shard with, so where it needs no engine, it should use none.
        found = [p for p in found if p.layout.world_size > 1 or p.layout.stage == 0]
    return sorted(found, key=lambda p: (p.layout.world_size, p.traffic_bytes, p.evidence == "none", p.peak_bytes))


def candidates(plan: AnyPlan, *, only: str | None = None) -> Iterator[AnyPlan]:
    """All that `fit` tries."""
    for world_size in _world_sizes_up_to(plan.layout.world_size):
        resized = changed(plan, gpus=world_size)
        for candidate in compare(resized) if resized else []:
            if only and candidate.setup.strategy != only:
                continue
            if not only and candidate.layout.engine == "fsdp1":
                continue  # FSDP2 replaces it, and sends the same
            yield candidate
            if candidate.layout.uses_fsdp and candidate.layout.stage == 3:
                yield candidate.but(reshard=False)


def _world_sizes_up_to(most: int) -> list[int]:
    within_a_node = range(1, min(most, GPUS_PER_NODE) + 1)
    powers_of_two = [2**k for k in range(most.bit_length())]
    return sorted({*within_a_node, *powers_of_two, most})


def shortlist(plans: Sequence[AnyPlan], most_gpus: int) -> list[AnyPlan]:
    """A few of `fit`'s plans. Machines are rented with 1, 2, 4 or 8 cards, and `most_gpus` is what the user has.

    For each of the smallest such numbers: the plan that sends least, and the one that needs least.
    """

    def can_be_had(plan: AnyPlan) -> bool:
        world_size = plan.layout.world_size
        return world_size.bit_count() == 1 or world_size == most_gpus

    by_size = itertools.groupby(filter(can_be_had, plans), lambda plan: plan.layout.world_size)
    chosen = []
    for _, same_size in itertools.islice(by_size, SHORTLIST_SIZES):
        sends_least, *others = same_size
        chosen.append(sends_least)
        needs_least = min(others, key=lambda plan: plan.peak_bytes, default=sends_least)
        if needs_least.peak_bytes < sends_least.peak_bytes:
            chosen.append(needs_least)
    return chosen


def best(plans: Sequence[AnyPlan]) -> AnyPlan:
    """The first that fits and can run. Or else the nearest: it can run if any can, has the most GPUs, and needs least."""

    def is_second_choice(plan: AnyPlan) -> tuple[bool, bool]:
        # FSDP2 replaces FSDP1, and holds what ZeRO-3 holds, with measurements behind it.
        return plan.layout.engine == "fsdp1", plan.layout.uses_deepspeed and plan.layout.shards_weights

    for plan in sorted(plans, key=is_second_choice):
        if plan.is_approved:
            return plan
    return min(plans, key=lambda plan: (plan.refusal is not None, -plan.layout.world_size, plan.peak_bytes))
