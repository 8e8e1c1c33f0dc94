"""Plan the same run under other strategies, and on other numbers of GPUs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from labkit.errors import UserError
from labkit.layout import GPUS_PER_NODE, PRESETS
from labkit.planner.estimate import Estimate
from labkit.planner.speed import why_none

AnyPlan = TypeVar("AnyPlan", bound=Estimate)
SHORTLIST_SIZES = {"gpus": 3, "time": 4, "cost": 4}  # for each ranking, how many numbers of GPUs a shortlist shows
RANKINGS = tuple(SHORTLIST_SIZES)
SHORTEST_SLICE = 4096  # tokens. Below about this, a ring's messages take longer than its attention


def changed(plan: AnyPlan, **changes: Any) -> AnyPlan | None:
    """Return the plan with these changes, or None if they are impossible, as DDP is for a plan that offloads."""
    try:
        return plan.but(**changes)
    except UserError:
        return None


def compare(plan: AnyPlan) -> list[AnyPlan]:
    """Return the same run under each strategy. HSDP is left out where it would have one group, and so be FSDP2."""
    found = []
    for strategy in PRESETS:
        other = changed(plan, strategy=strategy)
        if other is not None and other.layout.name == strategy:
            found.append(other)
    return found


def fit(plan: AnyPlan, *, only: str | None = None, rank_by: str = "gpus") -> list[AnyPlan]:
    """Return the set-ups that fit and can run on up to the plan's GPUs. `only` names a strategy to keep to.

    By default the fewest GPUs come first, then the least traffic, and then plans that measurements back. With a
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
        # A single rank has nothing to shard. If plain DDP fits on one GPU, leave out the other strategies there.
        found = [p for p in found if p.layout.world_size > 1 or p.layout.stage == 0]
    return ranked(found, rank_by)


def uncertain_on_fewer(plan: AnyPlan, world_size: int, *, only: str | None = None) -> AnyPlan | None:
    """Return the likeliest plan that may fit on half of `world_size` GPUs, or None if no plan there is uncertain."""
    half = changed(plan, gpus=world_size // 2)
    tried = candidates(half, only=only) if half else []
    uncertain = [other for other in tried if other.is_uncertain and not (other.refusal or other.no_launch)]
    return min(uncertain, key=lambda other: (other.layout.uses_deepspeed, other.needed_bytes), default=None)


def ranked(plans: Iterable[AnyPlan], rank_by: str) -> list[AnyPlan]:
    def order(plan: AnyPlan) -> tuple[float, ...]:
        plain = plan.layout.world_size, plan.traffic_bytes, plan.evidence == "none", plan.peak_bytes
        if rank_by == "gpus" or plan.speed is None:
            return plain
        # One price holds for all of them, so the cheapest takes the fewest GPU-hours.
        return (plan.speed.hours_for(1) if rank_by == "time" else plan.speed.gpu_hours_for(1), *plain)

    return sorted(plans, key=order)


def candidates(plan: AnyPlan, *, only: str | None = None) -> Iterator[AnyPlan]:
    """Yield every plan that `fit` tries. If the plan sets tp_size, pp_size or cp_size, no other sizes are tried."""
    for world_size in _world_sizes_up_to(plan.layout.world_size):
        for strategy in [only] if only else PRESETS:
            if not only and strategy == "fsdp1":
                continue  # FSDP2 replaces it, and sends the same
            candidate = changed(plan, gpus=world_size, strategy=strategy)
            if candidate is None or not (candidate.layout.name == strategy or (only and plan.layout.model_axes)):
                continue
            yield candidate
            if candidate.layout.uses_fsdp and candidate.layout.stage == 3:
                yield candidate.but(reshard=False)
        if not plan.layout.model_axes and plan.layout.ep_size == 1:
            yield from _split_layouts(plan, world_size, only)


def _split_layouts(plan: AnyPlan, world_size: int, only: str | None) -> Iterator[AnyPlan]:
    """Yield plans with tensor, pipeline or context parallelism. They have fewer replicas, so they take more passes."""
    for sizes in _axis_sizes(plan, world_size):
        together = math.prod(sizes.values())
        # A pipeline would gather sharded weights for every micro-batch, so it shards only the optimizer's state.
        strategy = only or ("zero1" if sizes["pp_size"] > 1 else "fsdp2")
        if not only and together == world_size and sizes["cp_size"] == 1 and not plan.layout.offload:
            strategy = "ddp"  # with a single replica, there is nothing to shard
        passes = plan.setup.grad_accum * together
        candidate = changed(plan, gpus=world_size, strategy=strategy, grad_accum=passes, **sizes)
        if candidate is not None and candidate.layout.name == strategy:
            yield candidate


def _axis_sizes(plan: Estimate, world_size: int) -> Iterator[dict[str, int]]:
    """Yield sizes that are powers of two. TP stays inside a node, and CP needs a long sequence and no pipeline."""
    powers = [2**k for k in range(world_size.bit_length())]
    traits = plan.shape.traits
    heads = math.gcd(traits.heads or 0, traits.kv_heads or 0)  # 0 if unknown, which all sizes divide
    tp_sizes = [size for size in powers if size <= GPUS_PER_NODE and heads % size == 0]
    others = [(size, 1) for size in powers if size <= plan.shape.depth]
    others += [(1, size) for size in powers[1:] if plan.setup.seq_len // size >= SHORTEST_SLICE]
    for tp_size, (pp_size, cp_size) in itertools.product(tp_sizes, others):
        together = tp_size * pp_size * cp_size
        if together > 1 and world_size % together == 0:
            yield {"tp_size": tp_size, "pp_size": pp_size, "cp_size": cp_size}


def _world_sizes_up_to(most: int) -> list[int]:
    within_a_node = range(1, min(most, GPUS_PER_NODE) + 1)
    powers_of_two = [2**k for k in range(most.bit_length())]
    return sorted({*within_a_node, *powers_of_two, most})


def shortlist(plans: Sequence[AnyPlan], most_gpus: int, rank_by: str = "gpus") -> list[AnyPlan]:
    """Choose a few of `fit`'s plans, on numbers of GPUs that can be rented: powers of two, or the user's `most_gpus`.

    For each such number, it takes two plans. One is the first by the ranking. The other needs the least memory or,
    when ranking by time or cost, is the first without DeepSpeed, whose speed no measurement backs.

    A plan with no launch is taken only if it is the fastest or the cheapest, or if no plan of its size has a
    launch.
    """
    by_size: dict[int, list[AnyPlan]] = {}
    for plan in plans:
        world_size = plan.layout.world_size
        if world_size.bit_count() == 1 or world_size == most_gpus:
            by_size.setdefault(world_size, []).append(plan)

    chosen = []
    for same_size in list(by_size.values())[: SHORTLIST_SIZES[rank_by]]:
        launchable = [plan for plan in same_size if plan.no_launch is None] or same_size
        second = min(launchable, key=lambda plan: plan.peak_bytes if rank_by == "gpus" else plan.layout.uses_deepspeed)
        chosen += [launchable[0] if rank_by == "gpus" else same_size[0], second]
    return [plan for plan in plans if any(plan is one for one in chosen)]


def best(plans: Sequence[AnyPlan]) -> AnyPlan:
    """Return the first plan that fits and can run.

    If there is none, return the nearest: one that can run, with the most GPUs and the least need of memory.
    """

    def is_second_choice(plan: AnyPlan) -> tuple[bool, bool]:
        # FSDP2 replaces FSDP1, and holds what ZeRO-3 holds, with less fragmentation.
        return plan.layout.engine == "fsdp1", plan.layout.uses_deepspeed and plan.layout.shards_weights

    for plan in sorted(plans, key=is_second_choice):
        if plan.is_approved:
            return plan
    return min(
        plans,
        key=lambda plan: (plan.refusal is not None, -plan.layout.world_size, not plan.is_uncertain, plan.needed_bytes),
    )
