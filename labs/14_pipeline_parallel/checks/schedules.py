"""The checks of the exercises on schedules. They use a simulated clock."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from labkit.checks.catalogue import exercise
from labkit.checks.compare import Wrong, demand, same
from labkit.checks.trial import Trial

_LIBRARY = ("torch.distributed.pipelining",)
Action = tuple[str, int, int]  # F, B or W; the stage; the micro-batch


def order_of_1f1b(stage: int, stages: int, micro_batches: int) -> list[Action]:
    """Return a stage's order under 1F1B. Each backward follows the forward that is `lead` micro-batches ahead of it."""
    lead = stages - 1 - stage
    actions = [(kind, stage, i) for kind in "FB" for i in range(micro_batches)]
    return sorted(actions, key=lambda action: action[2] + (lead + 0.5 if action[0] == "B" else 0))


def ticks_of(orders: Sequence[Sequence[Action]], forward_ticks: Sequence[float]) -> float:
    """Return the time at which the last action of the schedule ends."""
    listed = {action for order in orders for action in order}
    ends: dict[Action, float] = {}
    free = [0.0] * len(orders)
    waiting = [list(order) for order in orders]
    while any(waiting):
        needs = {rank: _needs(order[0], len(forward_ticks)) for rank, order in enumerate(waiting) if order}
        ready = [rank for rank in needs if all(need in ends for need in needs[rank])]
        if not ready:
            stuck = "; ".join(f"rank {rank} at {waiting[rank][0]}" for rank in needs)
            raise Wrong(f"It ends in a deadlock, where each waits for an action that cannot start: {stuck}.")
        for rank in ready:
            kind, stage, i = action = waiting[rank].pop(0)
            length = 2 if kind == "B" and ("W", stage, i) not in listed else 1
            start = max([free[rank], *(ends[need] for need in needs[rank])])
            free[rank] = ends[action] = start + length * forward_ticks[stage]
    return max(free)


def _needs(action: Action, stages: int) -> list[Action]:
    kind, stage, i = action
    if kind == "F":
        return [("F", stage - 1, i)] if stage > 0 else []
    if kind == "W":
        return [("B", stage, i)]
    return [("B", stage + 1, i)] if stage < stages - 1 else [("F", stage, i)]


def _as_actions(order: Any) -> list[Action]:
    is_sound = isinstance(order, list) and all(isinstance(action, list) and len(action) == 3 for action in order)
    demand(is_sound, 'An order is a list of actions, such as ("F", stage, i).')
    return [tuple(action) for action in order]


def _brief(order: Sequence[Action]) -> str:
    return " ".join(f"{kind}{i}" for kind, _, i in order)


@exercise({"equal stages": ("equal",), "one slow stage": ("slow",), "one micro-batch": ("one",)})
def bubble_share(trial: Trial, kind: str) -> None:
    stages = trial.random.randint(3, 6)
    micro_batches = 1 if kind == "one" else trial.random.randint(7, 12)
    seconds = [trial.random.randint(10, 19) / 10 for _ in range(stages)]
    if kind == "equal":
        seconds = seconds[:1] * stages
    else:
        seconds[trial.random.randrange(stages - 1)] = 3.0
    orders = [[(letter, stage, i) for letter in "FB" for i in range(micro_batches)] for stage in range(stages)]
    step, work = ticks_of(orders, [taken / 3 for taken in seconds]), micro_batches * sum(seconds)
    idle = 1 - work / (stages * step)
    all_slow = (micro_batches + stages - 1) * max(seconds)
    suspects = {
        "That is the share that is at work.": 1 - idle,
        "That is the idle time against the working time. Divide by the whole step.": idle / (1 - idle),
        "That holds only for equal stages.": (stages - 1) / (micro_batches + stages - 1),
        "The first micro-batch goes through each stage at that stage's own speed.": 1 - work / (stages * all_slow),
    }
    same(trial.call(seconds, micro_batches), idle, f"bubble_share({seconds}, {micro_batches})", suspects=suspects)


@exercise(
    {"four stages": (4, 9), "seven stages": (7, 11), "fewer micro-batches than stages": (5, 2)}, forbidden=_LIBRARY
)
def one_f_one_b(trial: Trial, stages: int, micro_batches: int) -> None:
    orders = trial.run(lambda answer, rank: [answer(stage, stages, micro_batches) for stage in range(stages)])[0]
    for stage in reversed(range(stages)):
        got, want = _as_actions(orders[stage]), order_of_1f1b(stage, stages, micro_batches)
        which = f"Stage {stage} of {stages}, with {micro_batches} micro-batches, has {_brief(got)}."
        demand(
            sorted(got) == sorted(want),
            f"{which} It needs each forward and each backward once, with its own stage's number.",
        )
        held, wanted = _most_held(got), _most_held(want)
        demand(
            held <= wanted,
            f"{which} It holds {held} at once, and needs only {wanted}: one for itself, and one for each later stage.",
        )
        demand(held >= wanted, f"{which} It holds only {held} at once, so the later stages run out of work.")
        demand(got == want, f"{which} After the warm-up, alternate, and take both kinds in order.")


def _most_held(order: Sequence[Action]) -> int:
    held = most = 0
    for kind, stage, i in order:
        if kind == "F":
            held += 1
        elif kind == "W" or ("W", stage, i) not in order:
            held -= 1
        most = max(most, held)
    return most


@exercise({"a large head": ("head",), "layers that differ": ("uneven",), "130 pieces in 16 stages": ("many",)})
def balance_stages(trial: Trial, kind: str) -> None:
    draw = trial.random.randint
    problems: list[tuple[list[Any], int]]
    if kind == "head":  # in the last, a stage that took all it could would leave others empty
        problems = [([0, *[10] * draw(20, 30), head], 4) for head in (draw(31, 49), draw(55, 70))]
        problems.append(([0, 10, 10, 10, 90], 4))
    elif kind == "uneven":
        problems = [([draw(1, 40) for _ in range(draw(12, 20))], stages) for stages in (1, 3, 4, 5, 6, 7)]
        problems += [([1, 1, 2, 4, 1], 3), ([0, *[0.125] * 6, 0.25], 4)]  # the most even cut is not the best; fractions
    else:
        problems = [([0, *(draw(20, 30) for _ in range(128)), 90], 16)]
    cuts = trial.run(lambda answer, rank: [answer(list(costs), stages) for costs, stages in problems])[0]
    for (costs, stages), counts in zip(problems, cuts, strict=True):
        which = f"For {costs if len(costs) < 40 else 'these pieces'} in {stages} stages, you gave {counts}."
        is_a_cut = len(counts) == stages and sum(counts) == len(costs) and all(type(n) is int and n > 0 for n in counts)
        demand(is_a_cut, f"{which} That must be {stages} counts of at least 1, which add up to {len(costs)}.")
        edges = itertools.pairwise([0, *itertools.accumulate(counts)])
        slowest, best = max(sum(costs[first:last]) for first, last in edges), _least_slowest(costs, stages)
        demand(slowest == best, f"{which} Its slowest stage takes {slowest}, and another cut gets that down to {best}.")


def _least_slowest(costs: list[float], stages: int) -> float:
    def stages_needed(limit: float) -> int:
        count, filled = 1, 0.0
        for cost in costs:
            if filled + cost > limit:
                count, filled = count + 1, 0
            filled += cost
        return count

    runs = {end - start for start, end in itertools.combinations([0, *itertools.accumulate(costs)], 2)}
    return min(limit for limit in runs if limit >= max(costs) and stages_needed(limit) <= stages)


RANKS, MICRO_BATCHES = 4, 8
_ROUTES = {66: "1F1B", 57: "interleaving", 54: "a split backward pass", 51: "interleaving with a split backward pass"}


@exercise(
    {"1F1B": (66, False), "interleaving": (57, False), "a split backward": (54, True), "both": (51, True)},
    forbidden=_LIBRARY,
)
def schedule_puzzle(trial: Trial, budget: int, may_split: bool) -> None:
    returned = trial.call(budget, may_split)
    demand(
        isinstance(returned, list) and len(returned) == RANKS, f"Return a list of {RANKS} orders, one for each rank."
    )
    orders = [_as_actions(order) for order in returned]
    stages = len({stage for order in orders for _, stage, _ in order})
    demand(stages in (4, 8), f"The model must be cut into 4 or 8 stages, and yours has {stages}.")
    for rank, order in enumerate(orders):
        needed = set(itertools.product("FB", range(rank, stages, RANKS), range(MICRO_BATCHES)))
        optional = {("W", stage, i) for _, stage, i in needed if may_split}
        if missing := sorted(needed - set(order)):
            raise Wrong(f"Rank {rank} lacks {missing[0]}.")
        for action in order:
            demand(may_split or action[0] != "W", "In this case a backward may not be split, so there is no W.")
            demand(action in needed | optional, f"Rank {rank} lists {action}, which is not one of its actions.")
            demand(order.count(action) == 1, f"Rank {rank} lists {action} twice.")
    ticks = ticks_of(orders, [8 / stages] * stages)
    for rank, order in enumerate(orders):
        held = _most_held(order)
        demand(
            held <= stages,
            f"It takes {ticks:.0f} ticks, but rank {rank} holds {held} forwards at once, and may hold {stages}.",
        )
    demand(
        ticks <= budget,
        f"Your schedule is valid, but it takes {ticks:.0f} ticks. The budget is {budget}, which {_ROUTES[budget]} can reach.",
    )
