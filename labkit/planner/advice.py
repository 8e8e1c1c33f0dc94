"""Compare plans, and find what to change."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from labkit.errors import UserError
from labkit.layout import GPUS_PER_NODE, PRESETS
from labkit.planner.estimate import Estimate

MOST_GPUS = 1024  # the search for a change stops here
AnyPlan = TypeVar("AnyPlan", bound=Estimate)
_SHARD_EVERYTHING = {"strategy": "fsdp2", "reshard": True}


@dataclass(frozen=True)
class _Remedy:
    words: str
    changes: dict[str, Any]


def _changed(plan: AnyPlan, **changes: Any) -> AnyPlan | None:
    """None where the change does not suit the plan, as DDP does not suit one that offloads."""
    try:
        return plan.but(**changes)
    except UserError:
        return None


def compare(plan: AnyPlan) -> list[AnyPlan]:
    """The same run under each strategy. HSDP is left out where one group would be all the GPUs, for that is FSDP2."""
    found = []
    for strategy in PRESETS:
        other = _changed(plan, strategy=strategy)
        if other is not None and other.layout.name == strategy:
            found.append(other)
    return found


def fit(plan: AnyPlan) -> list[AnyPlan]:
    """The set-ups that fit on up to the plan's GPUs, by its method: fewest GPUs first, then least traffic."""
    if plan.card_bytes is None:
        raise UserError("Name the card to fit on, such as --gpu 24GB.")
    found: list[AnyPlan] = []
    for world_size in _world_sizes_up_to(plan.layout.world_size):
        resized = _changed(plan, gpus=world_size)
        if resized is not None:
            found += [candidate for candidate in _candidates(resized) if candidate.fits]
    return sorted(found, key=lambda p: (p.layout.world_size, p.traffic_bytes, p.peak_bytes))


def best(plans: Sequence[AnyPlan]) -> AnyPlan:
    """The first that fits, or else the one that needs least."""
    for plan in plans:
        if plan.fits:
            return plan
    return min(plans, key=lambda plan: plan.peak_bytes)


def _world_sizes_up_to(most: int) -> list[int]:
    within_a_node = range(1, min(most, GPUS_PER_NODE) + 1)
    powers_of_two = [2**k for k in range(most.bit_length())]
    return sorted({*within_a_node, *powers_of_two, most})


def _candidates(plan: AnyPlan) -> Iterator[AnyPlan]:
    """The ways to run on the plan's GPUs that are worth listing."""
    for candidate in compare(plan):
        layout = candidate.layout
        if layout.engine == "fsdp1":
            continue  # FSDP2 replaces it, and sends the same
        if layout.world_size == 1 and layout.stage > 0 and not layout.offload:
            continue  # one rank has nobody to shard with
        yield candidate
        if layout.uses_fsdp and layout.stage == 3:
            yield candidate.but(reshard=False)


def _free_remedies(plan: Estimate) -> Iterator[_Remedy]:
    """Changes that leave the training as it is. Those that also cost no time come first."""
    setup, layout = plan.setup, plan.layout
    if setup.loss == "full":
        yield _Remedy("use the fused loss", {"loss": "fused"})
    if setup.optimizer == "adamw":
        yield _Remedy("use fused AdamW", {"optimizer": "adamw-fused"})
    if layout.world_size > 1 and (layout.stage < 3 or layout.replicas > 1):
        yield _Remedy("shard everything with FSDP2", _SHARD_EVERYTHING)
    if not setup.checkpointing:
        yield _Remedy("turn on checkpointing", {"checkpointing": True})
    for batch in sorted({setup.batch // 2, setup.batch // 4, 1}, reverse=True):
        if 0 < batch < setup.batch and setup.batch % batch == 0:
            passes = setup.grad_accum * setup.batch // batch
            words = f"use a batch of {batch} with {passes} accumulation passes"
            yield _Remedy(words, {"batch": batch, "grad_accum": passes})


def _costly_remedies(plan: Estimate) -> Iterator[_Remedy]:
    """A different method, and then more GPUs."""
    if plan.setup.trains_base and plan.shape.experts:
        yield _Remedy("train expert adapters", {"method": "moe-lora"})
    elif plan.setup.trains_base:
        yield _Remedy("train LoRA adapters", {"method": "lora"})
    if plan.setup.method != "qlora":
        yield _Remedy("use QLoRA", {"method": "qlora"})
    world_size = 2 * plan.layout.world_size
    while world_size <= MOST_GPUS:
        yield _Remedy(f"use FSDP2 on {world_size} GPUs", {"gpus": world_size, **_SHARD_EVERYTHING})
        world_size *= 2


def _fitting(plan: AnyPlan, remedies: Iterable[_Remedy]) -> AnyPlan | None:
    """The plan with these remedies, if it then fits."""
    changes: dict[str, Any] = {}
    for remedy in remedies:
        changes.update(remedy.changes)
    changed = _changed(plan, **changes)
    return changed if changed is not None and changed.fits else None


def _fewest_first(remedies: Sequence[_Remedy]) -> Iterator[tuple[_Remedy, ...]]:
    for count in range(len(remedies) + 1):
        yield from itertools.combinations(remedies, count)


def cheapest_change(plan: AnyPlan) -> tuple[str, AnyPlan] | None:
    """In words and as a plan: at most one costly remedy, with the fewest free ones. None if it fits, or nothing helps."""
    if plan.fits is not False:
        return None
    free = list(_free_remedies(plan))
    none_or_one: list[list[_Remedy]] = [[], *([remedy] for remedy in _costly_remedies(plan))]
    for costly in none_or_one:
        if not _fitting(plan, free + costly) and not _fitting(plan, costly):
            continue  # a shortcut: where neither all the free remedies nor none of them suffice, a few rarely do
        for some in _fewest_first(free):
            remedies = [*some, *costly]
            if changed := _fitting(plan, remedies):
                return " and ".join(remedy.words for remedy in remedies), changed
    return None


def verdict(plan: Estimate) -> str:
    needs = f"{plan.needed_bytes / 1e9:,.1f} GB with headroom"
    if plan.card_bytes is None:
        sentences = [f"Each GPU needs {needs}."]
    elif plan.fits:
        sentences = [f"It fits: {needs}, of the card's {plan.card_bytes / 1e9:,.1f} GB."]
    else:
        sentences = [f"It does not fit: {needs}, and the card has {plan.card_bytes / 1e9:,.1f} GB."]
        if change := cheapest_change(plan):
            words, changed = change
            sentences.append(f"To fit, {words} ({changed.needed_bytes / 1e9:,.1f} GB).")
        else:
            sentences.append("It needs a shorter sequence or a larger card.")
    return " ".join([*sentences, *plan.notes])
