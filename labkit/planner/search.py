"""The same run under other strategies, and on other numbers of GPUs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from labkit.errors import UserError
from labkit.layout import GPUS_PER_NODE, PRESETS
from labkit.planner.estimate import Estimate
from labkit.planner.speed import why_none

AnyPlan = TypeVar("AnyPlan", bound=Estimate)
SHORTLIST_SIZES = {"gpus": 3, "time": 4, "cost": 4}  # for each ranking, how many numbers of GPUs a shortlist shows
RANKINGS = tuple(SHORTLIST_SIZES)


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


def fit(plan: AnyPlan, *, only: str | None = None, rank_by: str = "gpus") -> list[AnyPlan]:
    """The set-ups that fit and can run on up to the plan's GPUs, by its method: fewest GPUs first, then least traffic.

    Of two that send the same, the one that measurements back comes first. `only` is a strategy to keep to. With a
    `rank_by` of time or cost, the fastest or the cheapest comes first.
    """
    if rank_by not in RANKINGS:
        raise UserError(f"Plans are ranked by one of {', '.join(RANKINGS)}, not by {rank_by!r}.")
    if plan.card_bytes is None:
        raise UserError("Name the card to fit on, such as --gpu 24GB.")
    if rank_by != "gpus" and plan.speed is None:
        raise UserError(why_none(plan.setup))
    found = [candidate for candidate in candidates(plan, only=only) if candidate.is_approved]
    if any(other.layout.world_size == 1 and other.layout.stage == 0 for other in found):
        # One rank has nobody to shard with, so where it needs no engine, it should use none.
        found = [p for p in found if p.layout.world_size > 1 or p.layout.stage == 0]
    return ranked(found, rank_by)


def ranked(plans: Iterable[AnyPlan], rank_by: str) -> list[AnyPlan]:
    def order(plan: AnyPlan) -> tuple[float, ...]:
        plain = plan.layout.world_size, plan.traffic_bytes, plan.evidence == "none", plan.peak_bytes
        if rank_by == "gpus" or plan.speed is None:
            return plain
        # One price holds for all of them, so the cheapest takes the fewest GPU-hours.
        return (plan.speed.hours_for(1) if rank_by == "time" else plan.speed.gpu_hours_for(1), *plain)

    return sorted(plans, key=order)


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


def shortlist(plans: Sequence[AnyPlan], most_gpus: int, rank_by: str = "gpus") -> list[AnyPlan]:
    """A few of `fit`'s plans. Machines are rented with 1, 2, 4 or 8 cards, and `most_gpus` is what the user has.

    For each of the first such numbers: the first plan, and the one that needs least. Where speed ranks them, the
    second is the first that needs no DeepSpeed, whose speed no measurement backs.
    """
    by_size: dict[int, list[AnyPlan]] = {}
    for plan in plans:
        world_size = plan.layout.world_size
        if world_size.bit_count() == 1 or world_size == most_gpus:
            by_size.setdefault(world_size, []).append(plan)

    chosen = []
    for same_size in list(by_size.values())[: SHORTLIST_SIZES[rank_by]]:
        second = min(same_size, key=lambda plan: plan.peak_bytes if rank_by == "gpus" else plan.layout.uses_deepspeed)
        chosen += [same_size[0], second]
    return [plan for plan in plans if any(plan is one for one in chosen)]


def best(plans: Sequence[AnyPlan]) -> AnyPlan:
    """The first that fits and can run. Or else the nearest: it can run if any can, has the most GPUs, and needs least."""

    def is_second_choice(plan: AnyPlan) -> tuple[bool, bool]:
        # FSDP2 replaces FSDP1, and holds what ZeRO-3 holds, with measurements behind it.
        return plan.layout.engine == "fsdp1", plan.layout.uses_deepspeed and plan.layout.shards_weights

    for plan in sorted(plans, key=is_second_choice):
        if plan.is_approved:
            return plan
    return min(plans, key=lambda plan: (plan.refusal is not None, -plan.layout.world_size, plan.peak_bytes))
