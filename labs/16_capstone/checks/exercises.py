"""Checks for the capstone's three briefs. A choice is scored against the cheapest that a search with the planner finds."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from labkit import planner
from labkit.checks.catalogue import exercise
from labkit.checks.compare import Wrong, demand
from labkit.checks.trial import Trial
from labkit.errors import UserError
from labkit.planner import Plan, advice, cards, search

# A choice may cost this many times the best. The planner's usual range is that wide, so it cannot order closer plans.
MOST_OVER_BEST = 1.5
CHOICES = (
    *("gpu", "gpus", "method", "strategy", "shard_size", "reshard", "tp_size", "sequence_parallel"),
    *("pp_size", "cp_size", "batch", "grad_accum", "checkpointing"),
)
_CASES = {
    "it fits, and can run": ("memory",),
    "it meets the deadline": ("deadline",),
    "it keeps to the budget too": ("budget",),
    "no other layout is clearly cheaper": ("best",),
}


@dataclass(frozen=True, eq=False)
class Brief:
    job: dict[str, Any]  # the planner's options that the student does not choose
    methods: tuple[str, ...]
    sequences: int  # in one optimizer step
    prices: dict[str, float]  # of a GPU-hour
    sizes: tuple[int, ...]  # the numbers of GPUs that can be rented
    hours: float
    budget: float

    def plan(self, choice: dict[str, Any]) -> Plan:
        return planner.plan(**self.job, **choice, price=self.prices[choice["gpu"]])


BRIEFS = {
    "support_bot": Brief(
        job={"model": "Qwen3-32B", "seq_len": 2048, "tokens": "60M"},
        methods=("lora", "qlora"),
        sequences=32,
        prices={"RTX-4090": 0.7, "A6000": 0.9},
        sizes=(2, 4, 8),
        hours=12,
        budget=50,
    ),
    "legal_model": Brief(
        job={"model": "Llama-3.1-70B", "seq_len": 8192, "tokens": "1B", "network_gbps": 100},
        methods=("full",),
        sequences=64,
        prices={"A100-80GB": 1.6, "H100": 3.0},
        sizes=(16, 32, 64),
        hours=20,
        budget=2500,
    ),
    "code_reader": Brief(
        job={"model": "Llama-3.1-8B", "seq_len": 131_072, "tokens": "400M", "network_gbps": 100},
        methods=("full",),
        sequences=2,
        prices={"A100-40GB": 1.3, "H100": 3.0},
        sizes=(8, 16, 32),
        hours=7,
        budget=500,
    ),
}


@exercise(_CASES)
def support_bot(trial: Trial, goal: str) -> None:
    _judge(trial, BRIEFS["support_bot"], goal)


@exercise(_CASES)
def legal_model(trial: Trial, goal: str) -> None:
    _judge(trial, BRIEFS["legal_model"], goal)


@exercise(_CASES)
def code_reader(trial: Trial, goal: str) -> None:
    _judge(trial, BRIEFS["code_reader"], goal)


def _judge(trial: Trial, brief: Brief, goal: str) -> None:
    """Judge the answer's choice against one goal. Each goal includes the goals before it."""
    plan = _plan_of(trial.call(), brief)
    demand(plan.refusal is None, f"It cannot run, because {plan.refusal}.")
    demand(plan.fits, advice.on_memory(plan))
    if goal == "memory":
        return

    assert plan.hours and plan.cost
    why = _where_the_time_goes(plan)
    demand(plan.hours <= brief.hours, f"It takes {plan.hours:.2f} hours, and you have {brief.hours:g}. {why}")
    if goal == "deadline":
        return

    demand(plan.cost <= brief.budget, f"It costs {plan.cost:,.1f}, and you have {brief.budget:,g}. {why}")
    if goal == "best":
        ratio = plan.cost / least_cost(brief)
        demand(ratio <= MOST_OVER_BEST, f"It costs {plan.cost:,.1f}, which is {ratio:.2f} times the best. {why}")


def _where_the_time_goes(plan: Plan) -> str:
    assert plan.time_breakdown and plan.step_seconds
    largest = collections.Counter(plan.time_breakdown).most_common(4)
    return f"The largest parts of a step are: {', '.join(f'{part} {seconds / plan.step_seconds:.0%}' for part, seconds in largest)}."


def _plan_of(choice: Any, brief: Brief) -> Plan:
    """Return the plan for a choice. Fail the case if the choice breaks the brief's terms."""
    demand(
        isinstance(choice, dict) and {"gpu", "gpus"} <= choice.keys(), "Return a dict with gpu, gpus and your layout."
    )
    for name in choice:
        demand(name in CHOICES, f"You cannot choose {name} here. You may set {', '.join(CHOICES)}.")
    card = cards.name_of(str(choice["gpu"]))
    demand(card in brief.prices, f"The cards on offer are {', '.join(brief.prices)}.")
    try:
        plan = brief.plan(choice | {"gpu": card})
    except UserError as error:
        raise Wrong(str(error)) from None

    setup, dp_size = plan.setup, plan.layout.dp_size
    demand(setup.method in brief.methods, f"The method must be {' or '.join(brief.methods)}, and it is {setup.method}.")
    demand(setup.gpus in brief.sizes, f"You can rent {' or '.join(map(str, brief.sizes))} GPUs.")
    taken = dp_size * setup.batch * setup.grad_accum
    demand(
        taken == brief.sequences,
        f"A step must take {brief.sequences} sequences. Yours takes {taken}: a data-parallel size of {dp_size} x batch {setup.batch}"
        f" x grad_accum {setup.grad_accum}.",
    )
    return plan


@functools.cache
def least_cost(brief: Brief) -> float:
    costs = []
    for choice in _layouts(brief):
        for checkpointing in (True, False):
            for plan in _fitting_batches(brief, choice | {"checkpointing": checkpointing}):
                if plan.hours and plan.cost and plan.hours <= brief.hours:
                    costs.append(plan.cost)
    return min(costs)


def _layouts(brief: Brief) -> Iterator[dict[str, Any]]:
    """Yield each layout to search: every card, size and strategy, with a power of two on each axis."""
    slices = [
        size for size in (1, 2, 4, 8, 16, 32) if size == 1 or brief.job["seq_len"] >= size * search.SHORTEST_SLICE
    ]
    axes = list(itertools.product((1, 2, 4, 8), (1, 2, 4, 8, 16), slices))
    for gpu, gpus, method, sizes in itertools.product(brief.prices, brief.sizes, brief.methods, axes):
        if gpus % math.prod(sizes) or brief.sequences % (gpus // math.prod(sizes)):
            continue
        tp_size, pp_size, cp_size = sizes
        choice = {"gpu": gpu, "gpus": gpus, "method": method, "tp_size": tp_size, "pp_size": pp_size}
        choice |= {"cp_size": cp_size, "sequence_parallel": tp_size > 1}
        for strategy in ("ddp", "zero1", "zero2", "fsdp2", "hsdp"):
            yield choice | {"strategy": strategy}


def _fitting_batches(brief: Brief, choice: dict[str, Any]) -> Iterator[Plan]:
    """Yield a plan for each batch size that fits, doubling the batch each time."""
    rows = brief.sequences * choice["tp_size"] * choice["pp_size"] * choice["cp_size"] // choice["gpus"]  # a replica's
    batch = 1
    while batch <= rows:
        try:
            plan = brief.plan(choice | {"batch": batch, "grad_accum": rows // batch})
        except UserError:
            return
        if not plan.is_approved:
            return
        yield plan
        if plan.layout.uses_fsdp and (gathered := plan.but(reshard=False)).is_approved:
            yield gathered
        batch *= 2
