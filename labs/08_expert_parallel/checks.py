"""The checks of this lab's exercises."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from labkit.checks.catalogue import exercise
from labkit.checks.compare import Wrong, demand, same
from labkit.checks.trial import Trial
from labkit.ranks import memory
from labkit.ranks.faults import RankError
from labkit.ranks.recording import span

from ..common.checks import groups, work
from ..common.checks.models import moe_block

_LIBRARY = ("transformers",)
EXPERTS = 6


@exercise(
    {"DP 2 x EP 2": (4, 2), "DP 2 x EP 3": (6, 3), "one EP group": (3, 3)},
    forbidden=("torch.distributed.device_mesh", *_LIBRARY),
)
def make_groups(trial: Trial, world_size: int, ep_size: int) -> None:
    def observe(answer: Any, rank: int) -> Any:
        return [dist.get_process_group_ranks(group) for group in answer(ep_size)]

    grid = torch.arange(world_size).view(-1, ep_size)
    with _hang_explained("Every rank must call new_group for every group, in the same order."):
        got = trial.run(observe, world_size)
    for rank, (ep, dp) in enumerate(got):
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


@contextlib.contextmanager
def _hang_explained(advice: str) -> Iterator[None]:
    """Add this advice to the report, if some ranks waited in vain for others."""
    try:
        yield
    except RankError as error:
        if error.fault.exception or error.reason == "died":
            raise
        raise Wrong(f"{error}\n{advice}") from None


def _routing(tokens: int, among: int, k: int = 2) -> torch.Tensor:
    return torch.rand(tokens, among).topk(k).indices


def _pairs(chosen: torch.Tensor) -> list[tuple[int, int, int]]:
    """List each choice as (expert, token, slot), in the order in which the rows are sent."""
    return sorted((expert, token, slot) for token, row in enumerate(chosen.tolist()) for slot, expert in enumerate(row))


def _counts(chosen: torch.Tensor, experts: int = EXPERTS) -> torch.Tensor:
    return torch.stack([(chosen == expert).sum() for expert in range(experts)])


@exercise(
    {"every expert has tokens": (40, 6, 6, 3), "the last experts have none": (9, 8, 3, 2)},
    forbidden=_LIBRARY,
    small=(3, 4, 4, 2),
)
def permute(trial: Trial, tokens: int, experts: int, among: int, k: int) -> None:
    x = trial.randn(tokens, k).requires_grad_()
    chosen = _routing(tokens, among, k)

    def observe(answer: Any, rank: int) -> Any:
        rows, order, counts = answer(x, chosen, experts)
        demand(isinstance(counts, torch.Tensor), "Return the counts as a tensor, so that they can be sent.")
        return rows, order, counts, rows.requires_grad

    rows, order, counts, has_history = trial.run(observe)[0]
    suspects = {"Experts with no tokens need a count too.": _counts(chosen, among)}
    same(counts, _counts(chosen, experts), "The counts", suspects=suspects)
    demand(
        sorted(order.tolist()) == list(range(tokens * k)), "The order must name each of the tokens * k choices once."
    )
    demand(chosen.flatten()[order].diff().ge(0).all(), "Taken in your order, the choices are not sorted by expert.")
    token_of_choice = torch.arange(tokens)[:, None].expand(tokens, k).flatten()
    suspects = {"Choice number i belongs to token i // k.": x[order % tokens]}
    same(rows, x[token_of_choice[order]], "The rows", suspects=suspects)
    demand(has_history, "The rows do not lead back to x, so no gradient could reach it.")


# The world size, how many of the experts are chosen from, each token's choices, rank 0's tokens, and their width.
_SPLITS = {
    "two ranks": (2, EXPERTS, 2, 5, 4),
    "three ranks": (3, EXPERTS, 3, 4, 3),
    "a rank that receives nothing": (2, 3, 2, 5, 4),
}
_SMALL_SPLIT = (2, EXPERTS, 2, 1, 1)


def _traffic(
    trial: Trial, world_size: int, among: int, k: int, tokens: int, width: int
) -> tuple[list[torch.Tensor], list[torch.Tensor], list[list[tuple[int, int, int, int]]]]:
    """Make up each rank's tokens and choices. Also list what each rank receives, as (sender, expert, token, slot)."""
    xs = [trial.randn(tokens * (rank + 1), width).requires_grad_() for rank in range(world_size)]
    chosen = [_routing(len(x), among, k) for x in xs]
    arriving: list[list[tuple[int, int, int, int]]] = [[] for _ in range(world_size)]
    for sender, own in enumerate(chosen):
        for expert, token, slot in _pairs(own):
            owner = expert * world_size // EXPERTS
            arriving[owner].append((sender, expert, token, slot))
    return xs, chosen, arriving


def _stack(rows: list[torch.Tensor], width: int) -> torch.Tensor:
    return torch.stack(rows) if rows else torch.zeros(0, width, dtype=torch.float64)


@exercise(_SPLITS, forbidden=_LIBRARY, small=_SMALL_SPLIT)
def dispatch(trial: Trial, world_size: int, among: int, k: int, tokens: int, width: int) -> None:
    xs, chosen, arriving = _traffic(trial, world_size, among, k, tokens, width)
    leaving = [
        x.detach()[[token for _, token, _ in _pairs(own)]].requires_grad_() for x, own in zip(xs, chosen, strict=True)
    ]
    counts = torch.stack([_counts(own) for own in chosen])

    def observe(answer: Any, rank: int, group: Any) -> Any:
        with span("forward"):
            rows, received = answer(leaving[rank], counts[rank], group)
        demand(
            rows.requires_grad, "No gradient could flow back to the sender. Send the rows with the all_to_all helper."
        )
        rows.square().sum().backward()
        return rows, received, leaving[rank].grad

    for rank, (rows, received, gradient) in enumerate(groups.run(trial, observe, world_size)):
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
        same(
            rows,
            _stack([xs[sender][token] for sender, _, token, _ in arriving[rank]], width),
            f"The rows on rank {rank}",
        )
        same(gradient, 2 * leaving[rank], f"The gradient that came back to rank {rank}")
    demand(
        trial.traffic(rank=groups.last_rank(trial), within="forward") <= leaving[-1].nbytes + counts.nbytes,
        "The result is right, but more was sent than the counts and each row once.",
    )


@exercise(_SPLITS, forbidden=_LIBRARY, small=_SMALL_SPLIT)
def combine(trial: Trial, world_size: int, among: int, k: int, tokens: int, width: int) -> None:
    xs, chosen, arriving = _traffic(trial, world_size, among, k, tokens, width)
    weights = [trial.randn(len(x), k).requires_grad_() for x in xs]
    counts = torch.stack([_counts(own) for own in chosen])
    results = [trial.randn(len(items), width).requires_grad_() for items in arriving]
    orders = [torch.tensor([k * token + slot for _, token, slot in _pairs(own)]) for own in chosen]

    def observe(answer: Any, rank: int, group: Any) -> Any:
        received = counts.view(world_size, world_size, -1)[:, rank]
        y = answer(results[rank], counts[rank], received, orders[rank], weights[rank], group)
        y.square().sum().backward()
        return y, results[rank].grad, weights[rank].grad

    def alone(weight_of: Any) -> list[torch.Tensor]:
        ys = [[torch.zeros(width, dtype=torch.float64) for _ in x] for x in xs]
        for (sender, _, token, slot), row in zip(itertools.chain(*arriving), torch.cat(results), strict=True):
            ys[sender][token] = ys[sender][token] + weight_of(sender, token, slot) * row
        return [torch.stack(y) for y in ys]

    got = groups.run(trial, observe, world_size)
    want = alone(lambda sender, token, slot: weights[sender][token, slot])
    unsorted = alone(
        lambda sender, token, slot: weights[sender].flatten()[orders[sender].tolist().index(k * token + slot)]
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
        own = [[part.clone() for part in whole[rank].split([3, 2])] for whole in (dense, after_backward)]
        answer(list(own[0]), list(own[1]), group)
        return torch.cat(own[0]), torch.cat(own[1])

    for rank, (got_dense, got_experts) in enumerate(trial.run(observe, world_size)):
        same(
            got_dense,
            dense.mean(0),
            f"The dense gradient on rank {rank}",
            suspects={
                "It is as backward left it. Change the tensors in place.": dense[rank],
                "Summed, not averaged?": dense.sum(0),
                "Every rank has data of its own: average over all of them.": dense[rank % ep_size :: ep_size].mean(0),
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


@exercise(
    {
        "outputs, on DP 2 x EP 2": (4, 2, "outputs"),
        "gradients and their norm, on DP 2 x EP 3": (6, 3, "gradients"),
        "a rank whose experts get no tokens": (4, 2, "idle"),
        "each rank holds only its experts, and only tokens travel": (4, 2, "cost"),
    },
    forbidden=_LIBRARY,
)
def expert_parallel_layer(trial: Trial, world_size: int, ep_size: int, aspect: str) -> None:
    expert_count, k = (12, 3) if ep_size == 3 else (EXPERTS, 2)
    block = moe_block(expert_count, k, hidden=32, inner=64)
    xs = [trial.randn(24, 32) / 4 for _ in range(world_size)]
    if aspect == "idle":
        xs = [x.abs() + 0.1 for x in xs]
        block.gate.weight.data[EXPERTS // 2 :] = -5
    xs = [x.requires_grad_() for x in xs]
    whole = [block.gate.weight, block.experts.gate_up_proj, block.experts.down_proj]
    handed = [tensor.detach() for tensor in whole]

    def observe(answer: Any, rank: int) -> Any:
        layer = answer(*handed, k, ep_size)
        weights = [getattr(layer, name, None) for name in ("router", "gate_up", "down")]
        demand(
            all(isinstance(weight, torch.nn.Parameter) for weight in weights),
            "self.router, self.gate_up and self.down must be nn.Parameters.",
        )
        seen: dict[str, Any] = {"held": memory.bytes_in(layer, vars(layer))}
        with span("forward"):
            seen["y"], seen["cost"] = work.measured(lambda: layer(xs[rank]))
        if aspect in ("gradients", "idle"):
            seen["y"].square().mean().backward()
            seen["norm"] = layer.finish_backward()
        return seen | {
            "x": xs[rank].grad,
            "router": layer.router.grad,
            "gate_up": layer.gate_up.grad,
            "down": layer.down.grad,
        }

    advice = "A rank that skips its experts also skips the backward all-to-all. Run every expert, even on zero rows."
    with _hang_explained(advice) if aspect == "idle" else contextlib.nullcontext():
        got = trial.run(observe, world_size)
    want = block(torch.stack(xs))  # [rank, tokens, hidden]
    _, weights, chosen = block.gate(torch.cat(xs[:ep_size]))  # of the first EP group
    mixed_up = block.experts(torch.cat(xs[:ep_size]), _as_if_sorted(chosen, ep_size, expert_count), weights)[
        : len(xs[0])
    ]
    suspects = {"The rows that arrive are sorted by sender, and only within each sender by expert.": mixed_up}
    for rank, seen in enumerate(got):
        same(
            seen["y"], want[rank], f"The output on rank {rank}", suspects=suspects if rank == 0 else {}, tolerance=1e-5
        )
    if aspect == "cost":
        _require_only_tokens_travel(trial, got[0], whole, ep_size, 2 * xs[0].nbytes)
        _require_own_tokens_only(got[0]["cost"], whole, ep_size, rows=int((chosen < EXPERTS // ep_size).sum()))
    if aspect not in ("gradients", "idle"):
        return

    want.square().mean().backward()
    router, gate_up, down = (torch.as_tensor(tensor.grad) for tensor in whole)
    for rank, seen in enumerate(got):
        same(
            seen["x"], world_size * torch.as_tensor(xs[rank].grad), f"The gradient of x on rank {rank}", tolerance=1e-4
        )
        same(seen["router"], router, f"The router's gradient on rank {rank}", tolerance=1e-4)
        for name, gradient in {"gate_up": gate_up, "down": down}.items():
            own = gradient.chunk(ep_size)[rank % ep_size]
            suspects = {"Backward has already added up the whole EP group: divide by the world size.": ep_size * own}
            same(seen[name], own, f"The gradient of {name} on rank {rank}", suspects=suspects, tolerance=1e-4)
    dense, experts = router.square().sum(), gate_up.square().sum() + down.square().sum()
    here = got[0]["gate_up"].square().sum() + got[0]["down"].square().sum()
    suspects = {
        "That leaves out the other ranks' experts.": (dense + here).sqrt(),
        "The router is counted once for each rank of the row.": (ep_size * dense + experts).sqrt(),
        "Each expert is counted once for each of its copies.": (dense + world_size / ep_size * experts).sqrt(),
    }
    for rank, seen in enumerate(got):
        same(seen["norm"], (dense + experts).sqrt(), f"The norm on rank {rank}", suspects=suspects, tolerance=1e-5)


def _require_only_tokens_travel(trial: Trial, seen: Any, whole: list[Any], ep_size: int, rows_bytes: int) -> None:
    router, gate_up, down = (tensor.nbytes for tensor in whole)
    share = (seen["held"] - router) / (gate_up + down)
    demand(
        share < 1.1 / ep_size,
        f"A rank holds {share:.0%} of the experts' memory. Keep only clones of its own: a slice keeps all of it.",
    )
    for call in trial.calls(within="forward"):
        demand(len(call.group[1]) <= ep_size, f"Forward's {call.kind} went beyond the EP group.")
    demand(
        trial.traffic(within="forward") <= (ep_size + 1.5) * rows_bytes,
        "Forward sent more than each row out and back, and the counts. The experts' weights must stay where they are.",
    )


def _require_own_tokens_only(cost: dict[str, int], whole: list[Any], ep_size: int, rows: int) -> None:
    """Demand that each expert computes only on its own rows. `rows` is how many arrive at this rank."""
    own = EXPERTS // ep_size
    one_expert = whole[1][0].numel() + whole[2][0].numel()
    demand(
        cost["products"] <= 1 + 3 * own,
        f"A rank made {cost['products']} matrix products for {own} experts. Give each all its tokens at once.",
    )
    times = cost["operations"] / (2 * rows * one_expert)
    demand(times < 1.5, f"A rank did {times:.0f} times the arithmetic needed. Give each expert only its own rows.")
    demand(cost["peak"] < rows * whole[1][0].nbytes / 2, "A rank made a copy of an expert's weights for every row.")


def _as_if_sorted(chosen: torch.Tensor, ep_size: int, expert_count: int) -> torch.Tensor:
    """Return the experts that these choices would get, if each rank wrongly assumed that its rows arrive sorted by
    expert.
    """
    experts = chosen.flatten()
    senders = torch.arange(len(experts)) * ep_size // len(experts)
    owners = experts * ep_size // expert_count
    arrival = ((owners * ep_size + senders) * expert_count + experts).argsort(stable=True)
    return experts.index_put((arrival,), experts.sort().values).view_as(chosen)
