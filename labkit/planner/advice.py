"""Say whether a plan fits, and find what to change if it does not. Advice always leads to a plan that can run."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from labkit.errors import UserError
from labkit.planner import search, textbook
from labkit.planner.estimate import Estimate
from labkit.planner.search import AnyPlan

MOST_GPUS = 1024  # the search for a change stops here
# The search tries them in this order.
_STRATEGIES = {
    "fsdp2": "shard everything with FSDP2",
    "zero3": "shard everything with ZeRO-3",
    "zero2": "use ZeRO-2",
    "zero1": "use ZeRO-1",
    "ddp": "use DDP",
}


@dataclass(frozen=True)
class _Remedy:
    words: str
    changes: dict[str, Any]


def _settings(plan: Estimate) -> Iterator[_Remedy]:
    """Yield changes that leave the result of training as it is. Those that also cost no time come first."""
    setup = plan.setup
    if setup.loss == "full":
        yield _Remedy("use the fused loss", {"loss": "fused"})
    if setup.optimizer == "adamw":
        yield _Remedy("use fused AdamW", {"optimizer": "adamw-fused"})
    if setup.objective == "dpo" and setup.runs_reference and setup.trains_base:
        yield _Remedy("precompute the reference's log-probabilities", {"reference": "precomputed"})
    if not setup.checkpointing:
        yield _Remedy("turn on checkpointing", {"checkpointing": True})
    if setup.selective != "none":
        yield _Remedy("recompute whole layers", {"selective": "none"})
    for batch in sorted({setup.batch // 2, setup.batch // 4, 1}, reverse=True):
        if 0 < batch < setup.batch and setup.batch % batch == 0:
            passes = setup.grad_accum * setup.batch // batch
            words = f"use a batch of {batch} with {passes} accumulation passes"
            yield _Remedy(words, {"batch": batch, "grad_accum": passes})


def _strategies(plan: Estimate) -> Iterator[list[_Remedy]]:
    """Yield no change first, and then each other strategy, with whatever else must change for it to run."""
    setup, layout = plan.setup, plan.layout
    yield []
    if layout.keeps_weights_gathered:
        yield [_Remedy("reshard after forward", {"reshard": True})]
    for strategy, words in _STRATEGIES.items():
        if strategy == layout.name:
            continue
        remedies = [_Remedy(words, {"strategy": strategy, "reshard": True, "shard_size": None})]
        if setup.optimizer == "adamw-8bit" and strategy != "ddp":
            remedies.append(_Remedy("use fused AdamW in place of the 8-bit one", {"optimizer": "adamw-fused"}))
        yield remedies


def _costly_changes(plan: Estimate) -> Iterator[list[_Remedy]]:
    """Yield no change first, and then those that change what is learned, or cost money or much time."""
    setup, layout = plan.setup, plan.layout
    yield []
    common: list[_Remedy] = []
    if layout.ep_size > 1:
        wider = min(plan.shape.experts, layout.world_size)
        if wider > layout.ep_size:
            yield [_Remedy(f"spread the experts over {wider} GPUs", {"ep_size": wider})]
        common = [_Remedy("leave out expert parallelism", {"ep_size": 1})]
        if setup.precision == "fp32" == setup.precision_for_card:  # on this card, only the expert loop needs fp32
            common.append(_Remedy("train in fp16", {"precision": "fp16"}))
        yield common

    if setup.objective == "grpo" and setup.generator != "server":
        yield [_Remedy("generate with a vLLM server on other GPUs", {"generator": "server"})]

    methods = []
    if setup.trains_base and plan.shape.experts:
        methods.append(_Remedy("train expert adapters", {"method": "moe-lora"}))
    elif setup.trains_base:
        methods.append(_Remedy("train LoRA adapters", {"method": "lora"}))
    if not textbook.quantization(plan.shape, setup):
        methods.append(_Remedy("use QLoRA", {"method": "qlora"}))
    sizes = [2**k for k in range(layout.world_size.bit_length(), MOST_GPUS.bit_length())]
    more_gpus = [_Remedy(f"use {size} GPUs", {"gpus": size}) for size in sizes]
    offload = [] if layout.offload else [_Remedy("offload to the host's memory", {"offload": True})]
    fewer_gpus = []  # each rank takes host memory too
    if plan.fits_host is False:
        fewer_gpus = [
            _Remedy(f"use only {size} GPU(s)", {"gpus": size}) for size in (4, 2, 1) if size < layout.world_size
        ]
    for remedy in [*methods, *more_gpus, *offload, *fewer_gpus]:
        yield [*common, remedy]
    for method, remedy in itertools.product(methods, [*offload, *more_gpus[:3], *fewer_gpus]):
        yield [*common, method, remedy]


def _is_hopeless(plan: Estimate, changes: dict[str, Any]) -> bool:
    """Return whether the weights and the optimizer's state alone overflow the card. This is faster than a full plan."""
    try:
        setup = plan.setup.but(**changes)
    except UserError:
        return True
    return plan.card_bytes is not None and textbook.least_held(plan.shape, setup) > plan.card_bytes


def _with(plan: AnyPlan, remedies: Iterable[_Remedy]) -> AnyPlan | None:
    """Return the plan with these remedies, or None unless it then fits, can run, and keeps its launch."""
    changes: dict[str, Any] = {}
    for remedy in remedies:
        changes.update(remedy.changes)
    if _is_hopeless(plan, changes):
        return None
    changed = search.changed(plan, **changes)
    if changed is None or not changed.is_approved:
        return None
    return None if changed.no_launch and not plan.no_launch else changed


def _fewest_first(remedies: Sequence[_Remedy]) -> Iterator[tuple[_Remedy, ...]]:
    for count in range(len(remedies) + 1):
        yield from itertools.combinations(remedies, count)


def cheapest_change(plan: AnyPlan) -> tuple[str, AnyPlan] | None:
    """Return the least costly change that makes the plan fit, in words and as a plan.

    Return None if the plan fits already, or if nothing helps.
    """
    if plan.fits is not False:
        return None
    settings = list(_settings(plan))
    # A smaller batch saves activations, but keeps the gradients from pass to pass. Every other setting only saves.
    at_same_batch = [remedy for remedy in settings if "batch" not in remedy.changes]
    leanest = [settings] if settings == at_same_batch else [settings, at_same_batch]
    for costly in _costly_changes(plan):
        for strategy in _strategies(plan):
            if not any(_with(plan, [*all_of_them, *strategy, *costly]) for all_of_them in leanest):
                continue
            for some in _fewest_first(settings):
                remedies = [*costly, *strategy, *some]
                if changed := _with(plan, remedies):
                    return " and ".join(remedy.words for remedy in remedies), changed
    return None


def verdict(plan: Estimate) -> str:
    """Return a few sentences: whether the plan fits and can run, what to change, and what the figures assume."""
    sentences = [on_memory(plan)]
    if plan.refusal:
        sentences.append(f"{'It also' if plan.is_too_large else 'But it'} cannot run, because {plan.refusal}.")
    if change := cheapest_change(plan):
        words, changed = change
        sentences.append(
            f"{'To be sure' if plan.is_uncertain else 'To fit'}, {words} ({changed.needed_bytes / 1e9:,.1f} GB)."
        )
    elif plan.fits_host is False:
        sentences.append("It needs a machine with more host memory.")
    elif plan.is_too_large and not plan.refusal and plan.setup.objective != "sft":
        sentences.append("It needs a shorter sequence, fewer sequences in a step, or a larger card.")
    elif plan.is_too_large and not plan.refusal:
        sentences.append("It needs a shorter sequence, a larger card, or more of --tp-size, --pp-size or --cp-size.")
    return " ".join([*sentences, *plan.notes])


def on_memory(plan: Estimate) -> str:
    """Return the verdict's first sentence: the plan fits, does not fit, or is uncertain."""
    needs = f"{plan.needed_bytes / 1e9:,.1f} GB with headroom"
    card, node = plan.card_bytes, plan.setup.node_bytes
    if card is not None and plan.is_uncertain:
        return (
            f"It is uncertain whether it fits: it needs from {plan.least_bytes / 1e9:,.1f} to "
            f"{plan.needed_bytes / 1e9:,.1f} GB, and the card has {card / 1e9:,.1f} GB."
        )
    if card is not None and plan.least_bytes > card:
        return f"It does not fit: {needs}, and the card has {card / 1e9:,.1f} GB."
    if node is not None and plan.host_needed_bytes > node:
        host_needs = f"{plan.host_needed_bytes / 1e9:,.1f} GB of host memory"
        return f"It does not fit: a node needs {host_needs}, and has {node / 1e9:,.1f} GB."
    if card is None:
        return f"Each GPU needs {needs}."
    if plan.refusal:
        return f"It would need {needs}, of the card's {card / 1e9:,.1f} GB."
    return f"It fits: {needs}, of the card's {card / 1e9:,.1f} GB."
