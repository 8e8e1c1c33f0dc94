"""Checks for lab 08."""

from __future__ import annotations

import itertools
from typing import Any

import torch
import torch.distributed as dist

from labkit.checks.catalogue import TRAINING_CODE, exercise
from labkit.checks.compare import demand, same
from labkit.checks.trial import Trial

_LIBRARY = ("transformers", *TRAINING_CODE)
EXPERTS, WIDTH = 6, 4


@exercise(
    {"DP 2 x EP 2": (4, 2), "DP 2 x EP 3": (6, 3), "one EP group": (3, 3)},
    forbidden=("torch.distributed.device_mesh", *_LIBRARY),
)
def make_groups(trial: Trial, world_size: int, ep_size: int) -> None:
    def observe(answer: Any, rank: int) -> Any:
        return [dist.get_process_group_ranks(group) for group in answer(ep_size)]

    grid = torch.arange(world_size).view(-1, ep_size)
    for rank, (ep, dp) in enumerate(trial.run(observe, world_size)):
        row = grid[rank // ep_size].tolist()
        column = grid[:, rank % ep_size].tolist()
        same(
            ep,
            row,
            f"Rank {rank}'s EP group",
            suspects={"That is its column. An EP group is neighbouring ranks: a row.": column},
        )
        same(
            dp,
            column,
            f"Rank {rank}'s DP group",
            suspects={"The DP group is only the ranks with the same experts.": grid.flatten()},
        )


def _routing(tokens: int, among: int = EXPERTS) -> torch.Tensor:
    return torch.rand(tokens, among).topk(2).indices


def _pairs(chosen: torch.Tensor) -> list[tuple[int, int, int]]:
    """(expert, token, slot), in the order in which they travel."""
    return sorted((expert, token, slot) for token, row in enumerate(chosen.tolist()) for slot, expert in enumerate(row))


def _counts(chosen: torch.Tensor) -> torch.Tensor:
    return torch.stack([(chosen == expert).sum() for expert in range(EXPERTS)])


@exercise({"every expert has tokens": (40, EXPERTS), "the last experts have none": (9, 3)}, forbidden=_LIBRARY)
def permute(trial: Trial, tokens: int, among: int) -> None:
    x = trial.randn(tokens, WIDTH)
    chosen = _routing(tokens, among)
    rows, order, counts = trial.call(x, chosen, EXPERTS)
    same(
        counts,
        _counts(chosen),
        "The counts",
        suspects={"Experts with no tokens need a count too.": _counts(chosen)[:among]},
    )
    want = torch.tensor([2 * token + slot for _, token, slot in _pairs(chosen)])
    suspects = {}
    is_sorted_by_expert = chosen.flatten()[order].diff().ge(0).all()
    if is_sorted_by_expert:
        suspects["Sort stably, so that each expert's tokens stay in order."] = order
    same(order, want, "The order", suspects=suspects)
    same(rows, x[want // 2], "The rows", suspects={"Choice number i belongs to token i // k.": x[want % tokens]})


_SPLITS = {"two ranks": (2, EXPERTS), "three ranks": (3, EXPERTS), "a rank that receives nothing": (2, 3)}


def _traffic(
    trial: Trial, world_size: int, among: int
) -> tuple[list[torch.Tensor], list[torch.Tensor], list[list[tuple[int, int, int, int]]]]:
    """Each rank's tokens and choices; and what each receives, as (sender, expert, token, slot)."""
    xs = [trial.randn(5 + 3 * rank, WIDTH).requires_grad_() for rank in range(world_size)]
    chosen = [_routing(len(x), among) for x in xs]
    arriving: list[list[tuple[int, int, int, int]]] = [[] for _ in range(world_size)]
    for sender, own in enumerate(chosen):
        for expert, token, slot in _pairs(own):
            owner = expert * world_size // EXPERTS
            arriving[owner].append((sender, expert, token, slot))
    return xs, chosen, arriving


def _stack(rows: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack(rows) if rows else torch.zeros(0, WIDTH, dtype=torch.float64)


@exercise(_SPLITS, forbidden=_LIBRARY)
def dispatch(trial: Trial, world_size: int, among: int) -> None:
    xs, chosen, arriving = _traffic(trial, world_size, among)
    leaving = [
        x.detach()[[token for _, token, _ in _pairs(own)]].requires_grad_() for x, own in zip(xs, chosen, strict=True)
    ]
    counts = torch.stack([_counts(own) for own in chosen])

    def observe(answer: Any, rank: int) -> Any:
        rows, received = answer(leaving[rank], counts[rank], dist.group.WORLD)
        return rows, received, rows.requires_grad

    for rank, (rows, received, differentiable) in enumerate(trial.run(observe, world_size)):
        want = counts.view(world_size, world_size, -1)[:, rank]
        same(
            received,
            want,
            f"The counts on rank {rank}",
            suspects={
                "Those are the counts that it sent.": counts[rank].view(world_size, -1),
                "Give them the shape [senders, experts].": want.flatten(),
            },
        )
        same(rows, _stack([xs[sender][token] for sender, _, token, _ in arriving[rank]]), f"The rows on rank {rank}")
        demand(differentiable, "No gradient could flow back to the sender. Send the rows with the all_to_all helper.")
    demand(
        trial.traffic() <= leaving[0].nbytes + counts[0].nbytes,
        "The result is right, but more was sent than the counts and each row once.",
    )


@exercise(_SPLITS, forbidden=_LIBRARY)
def combine(trial: Trial, world_size: int, among: int) -> None:
    xs, chosen, arriving = _traffic(trial, world_size, among)
    weights = [trial.randn(len(x), 2).requires_grad_() for x in xs]
    counts = torch.stack([_counts(own) for own in chosen])
    results = [trial.randn(len(items), WIDTH).requires_grad_() for items in arriving]
    orders = [torch.tensor([2 * token + slot for _, token, slot in _pairs(own)]) for own in chosen]

    def observe(answer: Any, rank: int) -> Any:
        received = counts.view(world_size, world_size, -1)[:, rank]
        y = answer(results[rank], counts[rank], received, orders[rank], weights[rank], dist.group.WORLD)
        y.square().sum().backward()
        return y, results[rank].grad, weights[rank].grad

    def alone(weight_of: Any) -> list[torch.Tensor]:
        ys = [[torch.zeros(WIDTH, dtype=torch.float64) for _ in x] for x in xs]
        for (sender, _, token, slot), row in zip(itertools.chain(*arriving), torch.cat(results), strict=True):
            ys[sender][token] = ys[sender][token] + weight_of(sender, token, slot) * row
        return [torch.stack(y) for y in ys]

    got = trial.run(observe, world_size)
    want = alone(lambda sender, token, slot: weights[sender][token, slot])
    unsorted = alone(
        lambda sender, token, slot: weights[sender].flatten()[orders[sender].tolist().index(2 * token + slot)]
    )
    torch.cat(want).square().sum().backward()
    for rank, (y, *gradients) in enumerate(got):
        suspects = {
            "Multiply each row by its weight.": alone(lambda *_: 1)[rank],
            "The rows come back sorted, so sort the weights too.": unsorted[rank],
        }
        same(y, want[rank], f"The output on rank {rank}", suspects=suspects)
        same(
            gradients,
            [results[rank].grad, weights[rank].grad],
            f"The gradients of the results and the weights on rank {rank}",
        )


@exercise({"DP 2 x EP 2": (4, 2), "DP 1 x EP 3": (3, 3), "DP 3 x EP 2": (6, 2)}, forbidden=_LIBRARY)
def sync_gradients(trial: Trial, world_size: int, ep_size: int) -> None:
    # What each rank's loss contributes to the dense weight, and to the experts at each place in its EP group.
    dense = trial.randn(world_size, 5)
    experts = trial.randn(world_size, ep_size, 5)
    after_backward = experts.view(-1, ep_size, ep_size, 5).sum(1).flatten(0, 1)

    def observe(answer: Any, rank: int) -> Any:
        group = dist.new_subgroups_by_enumeration(
            [list(range(place, world_size, ep_size)) for place in range(ep_size)]
        )[0]
        own = [dense[rank].clone()], [after_backward[rank].clone()]
        answer(*own, group)
        return own[0][0], own[1][0]

    for rank, (got_dense, got_experts) in enumerate(trial.run(observe, world_size)):
        same(
            got_dense,
            dense.mean(0),
            f"The dense gradient on rank {rank}",
            suspects={
                "Every rank has data of its own: average over all of them.": dense[rank % ep_size :: ep_size].mean(0)
            },
        )
        want = experts[:, rank % ep_size].mean(0)
        suspects = {
            "Backward has already added up the whole EP group: divide by the world size.": want * ep_size,
            "Different experts were mixed: stay within the DP group.": after_backward.sum(0) / world_size,
        }
        same(got_experts, want, f"The experts' gradient on rank {rank}", suspects=suspects)


@exercise({"EP 2": (2,), "EP 8": (8,)})
def wasted_share(trial: Trial, ep_size: int) -> None:
    world_size = ep_size * trial.random.randint(2, 5)
    batches = [rank // ep_size for rank in range(world_size)]
    useful = len(set(batches)) / len(batches)
    suspects = {
        "That is the useful share.": useful,
        "Different EP groups do take different batches.": 1 - 1 / world_size,
    }
    same(trial.call(world_size, ep_size), 1 - useful, f"wasted_share({world_size}, {ep_size})", suspects=suspects)
