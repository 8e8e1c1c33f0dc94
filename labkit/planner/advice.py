"""Compare plans, and find what to change."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from labkit.errors import UserError
from labkit.planner.plans import Plan
from labkit.planner.setups import CHOICES

MOST_GPUS = 1024  # the search for a change stops here


def _variants(plan: Plan, changes: Any) -> Iterator[Plan]:
    for change in changes:
        with contextlib.suppress(UserError):  # not every change suits every plan
            yield plan.but(**change)


def compare(plan: Plan) -> list[Plan]:
    """The same run under each strategy. HSDP is left out where its group would be all the GPUs."""
    found = _variants(plan, ({"strategy": name} for name in CHOICES["strategy"]))
    return [p for p in found if p.setup.strategy != "hsdp" or p.setup.group < p.setup.gpus]


def fit(plan: Plan) -> list[Plan]:
    """The set-ups that fit on up to the plan's GPUs, by its method: fewest GPUs first, then least traffic."""
    if plan.card_bytes is None:
        raise UserError("Name the card to fit on, such as --gpu 24GB.")
    most = plan.setup.gpus
    counts = sorted({*range(1, min(most, 8) + 1), *(2**k for k in range(most.bit_length())), most})
    found = []
    for sized in _variants(plan, ({"gpus": count} for count in counts)):
        for option in compare(sized):
            if option.setup.gpus > 1 or option.setup.strategy == "ddp" or option.setup.offload:
                found += [
                    p
                    for p in _variants(
                        option, [{}, {"reshard": False}][: 1 + (option.setup.fsdp and option.setup.reshard)]
                    )
                    if p.fits
                ]
    found = [p for p in found if p.setup.strategy != "fsdp1"]  # FSDP2 replaces it, and sends the same
    return sorted(found, key=lambda p: (p.setup.gpus, p.traffic_bytes, p.peak_bytes))


def _remedies(plan: Plan) -> Iterator[tuple[str, dict[str, Any]]]:
    """Cheapest first: changes that leave the training as it is, then slower ones, then a different method."""
    setup = plan.setup
    if setup.loss == "full":
        yield "use the fused loss", {"loss": "fused"}
    if setup.optimizer == "adamw":
        yield "use fused AdamW", {"optimizer": "adamw-fused"}
    if setup.gpus > 1 and (setup.stage < 3 or setup.group < setup.gpus):
        yield "shard everything with FSDP2", {"strategy": "fsdp2", "reshard": True}
    if not setup.checkpointing:
        yield "turn on checkpointing", {"checkpointing": True}
    for batch in sorted(
        {
            size
            for size in (setup.batch // 2, setup.batch // 4, 1)
            if 0 < size < setup.batch and setup.batch % size == 0
        },
        reverse=True,
    ):
        passes = setup.grad_accum * setup.batch // batch
        yield f"use a batch of {batch} with {passes} accumulation passes", {"batch": batch, "grad_accum": passes}
    if setup.method == "full":
        yield (
            ("train expert adapters", {"method": "moe-lora"})
            if plan.shape.experts
            else ("train LoRA adapters", {"method": "lora"})
        )
    if setup.method != "qlora":
        yield "use QLoRA", {"method": "qlora"}


def cheapest_change(plan: Plan) -> tuple[str, Plan] | None:
    """In words and as a plan. None if it fits already, or if nothing helps."""
    if plan.fits is not False:
        return None
    remedies = list(_remedies(plan))
    same_training = [remedy for remedy in remedies if "method" not in remedy[1]]
    more = [plan.setup.gpus * 2**k for k in range(1, 11) if plan.setup.gpus * 2**k <= MOST_GPUS]
    bigger = [(f"use FSDP2 on {n} GPUs", {"gpus": n, "strategy": "fsdp2", "reshard": True}) for n in more]
    everything = {key: value for _, change in same_training for key, value in change.items()}

    def attempts() -> Iterator[tuple[Any, ...]]:
        for last in [None, *remedies[len(same_training) :], *bigger]:
            # If every free remedy together is not enough, no few of them are.
            if any(
                p.fits for p in _variants(plan, [everything | last[1] if last else everything, last[1] if last else {}])
            ):
                for count in range(len(same_training) + 1):
                    yield from (
                        (*some, last) if last else some for some in itertools.combinations(same_training, count)
                    )

    for some in attempts():
        for changed in _variants(plan, [{key: value for _, change in some for key, value in change.items()}]):
            if changed.fits:
                return " and ".join(words for words, _ in some), changed
    return None


def verdict(plan: Plan) -> str:
    needs = f"{plan.needed_bytes / 1e9:,.1f} GB with headroom"
    if plan.card_bytes is None:
        words = f"Each GPU needs {needs}."
    elif plan.fits:
        words = f"It fits: {needs}, of the card's {plan.card_bytes / 1e9:,.1f} GB."
    else:
        words = f"It does not fit: {needs}, and the card has {plan.card_bytes / 1e9:,.1f} GB. "
        change = cheapest_change(plan)
        words += (
            f"To fit, {change[0]} ({change[1].needed_bytes / 1e9:,.1f} GB)."
            if change
            else "It needs a shorter sequence or a larger card."
        )
    return " ".join([words, *plan.notes])
