"""The checks of this lab's exercises."""

from __future__ import annotations

import copy
import math
from collections import Counter
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from labkit.checks.catalogue import exercise
from labkit.checks.compare import demand, same, same_on_all
from labkit.checks.trial import Trial
from labkit.ranks import memory
from labkit.ranks.recording import span

from ..common.checks import models

_LIBRARY = ("torch.distributed.fsdp", "torch.distributed.optim", "torch.nn.parallel.distributed", "deepspeed")
_RATE = 0.01


def _in_rows(tensor: torch.Tensor, rows: int) -> torch.Tensor:
    """Cut a tensor into the shards that the ranks should hold, as [rows, values], with one row for each rank."""
    grid = tensor.new_zeros(rows, math.ceil(tensor.numel() / rows))
    grid.view(-1)[: tensor.numel()] = tensor.detach().flatten()
    return grid


@exercise(
    {"a size that divides": (2, (4, 6)), "a size that does not": (3, (5, 5)), "fewer values than ranks": (4, (2,))},
    small=(2, (5,)),
)
def take_shard(trial: Trial, world_size: int, shape: tuple[int, ...]) -> None:
    tensor = torch.nn.Parameter(trial.randn(*shape))

    def observe(answer: Any, rank: int) -> Any:
        shard = answer(tensor)
        return shard, memory.bytes_in(shard), getattr(shard, "grad_fn", None) is not None

    shards, held, has_history = zip(*trial.run(observe, world_size), strict=True)
    demand(all(isinstance(shard, torch.Tensor) and shard.dim() == 1 for shard in shards), "Return a flat tensor.")
    lengths = [len(shard) for shard in shards]
    demand(len(set(lengths)) == 1, f"The shards have {lengths} values. Collectives need equal sizes: pad with zeros.")
    joined = torch.cat(shards)
    spare = len(joined) - tensor.numel()
    demand(
        0 <= spare < world_size, f"{world_size} shards of {lengths[0]} values do not suit a tensor of {tensor.numel()}."
    )
    same(joined[: tensor.numel()], tensor.flatten(), "The shards, end to end")
    demand(not joined[tensor.numel() :].any(), "The padding must be zeros.")
    demand(
        max(held) == shards[0].nbytes,
        f"The values are right, but they keep {max(held)} bytes alive. A slice is a view of the whole: clone it.",
    )
    demand(
        not any(has_history), "The shard still leads back to the parameter, and no optimizer would take it: detach it."
    )


def _let_go_of_messages() -> None:
    """Make gloo free its buffers. Each of its threads holds its last message until it begins the next one."""
    for _ in range(4):
        dist.barrier()


def _train(trial: Trial, world_size: int, kind: str, *, layers: int = 3, width: int = 7) -> tuple[list[Any], int, int]:
    """Train for three steps, and compare the result with one process's.

    Return what each rank held, the bytes of the whole model, and the bytes of one shard.
    """
    model = models.mlp(kind, layers, width)
    data = [models.batches(world_size, 1, width) for _ in range(3)]

    def observe(answer: Any, rank: int) -> Any:
        with memory.Tracker(model) as tracker:
            optimizer = answer(model.parameters(), _RATE)
            for xs in data:
                with span("step"):
                    dist.barrier()  # gloo lets go of a message only as it begins the next
                    resting = tracker.reset_peak()
                    models.loss(model, xs[rank]).backward()
                    in_backward = tracker.peak - resting
                    optimizer.step()
                    optimizer.zero_grad()
        return {"weights": dict(model.named_parameters()), "resting": resting, "in_backward": in_backward}

    def alone(scale: float, ranks: int) -> Any:
        network = copy.deepcopy(model)
        optimizer = torch.optim.AdamW(network.parameters(), _RATE, eps=0.1)
        for xs in data:
            optimizer.zero_grad()
            (scale * models.loss(network, torch.cat(xs[:ranks]))).backward()
            optimizer.step()
        return dict(network.named_parameters())

    def with_a_mistake(*, is_behind: bool) -> Any:
        """Train a copy of the weights with a wrong gradient, or let the model get each update one step late."""
        network = copy.deepcopy(model)
        weights = [p for p in network.parameters() if p.requires_grad]
        updated = [p.detach().clone() for p in weights]
        optimizer = torch.optim.AdamW(updated, _RATE, eps=0.1)
        for xs in data:
            by_rank = [torch.autograd.grad(models.loss(network, x), weights) for x in xs]
            for tensor, gradients in zip(updated, zip(*by_rank, strict=True), strict=True):
                own = torch.cat([_in_rows(gradient, world_size)[rank] for rank, gradient in enumerate(gradients)])
                tensor.grad = torch.stack(gradients).mean(0) if is_behind else own[: tensor.numel()].view_as(tensor)
            before = [tensor.clone() for tensor in updated]
            optimizer.step()
            for p, tensor in zip(weights, before if is_behind else updated, strict=True):
                p.data.copy_(tensor)
        return dict(network.named_parameters())

    got = trial.run(observe, world_size)
    suspects = {
        "The weights never changed. Step the optimizer, and copy the gathered values into each parameter.": dict(
            model.named_parameters()
        ),
        "The gradients were summed, not averaged.": alone(world_size, world_size),
        "The shards were gathered before the optimizer had updated them, so the weights are one step behind.": with_a_mistake(
            is_behind=True
        ),
        "Each shard was updated with its owner's own gradient. Average the gradients over the ranks first.": with_a_mistake(
            is_behind=False
        ),
    }
    same_on_all(
        [seen["weights"] for seen in got], alone(1, world_size), "The weights after three steps", suspects=suspects
    )
    weights = list(model.parameters())
    return got, sum(p.nbytes for p in weights), sum(_in_rows(p, world_size)[0].nbytes for p in weights)


def _within(trial: Trial, budget: int, advice: str) -> None:
    moved = (trial.traffic(within="step") + trial.traffic("all_reduce", within="step")) / 3
    demand(
        moved <= budget,
        f"A step moves {moved:,.0f} bytes, counting an all_reduce twice, and {budget:,} are enough. {advice}",
    )


_RIGHT = {
    "two ranks": (2, "plain", ""),
    "three ranks, tied weights": (3, "tied", ""),
    "a frozen weight": (2, "frozen", ""),
}


@exercise(_RIGHT | {"bytes held": (4, "plain", "held"), "bytes sent": (2, "plain", "sent")}, forbidden=_LIBRARY)
def zero1(trial: Trial, world_size: int, kind: str, aspect: str) -> None:
    got, model_bytes, shard = _train(trial, world_size, kind, width=31 if aspect else 7)
    if aspect == "held":
        extra = got[0]["resting"] - model_bytes
        demand(
            extra <= 3 * shard + model_bytes / 2,
            f"Between steps a rank holds {extra / model_bytes:.1f} times the model beside the model. Its shard and two means make {3 * shard / model_bytes:.2f}.",
        )
    if aspect == "sent":
        _within(trial, 3 * shard * world_size, "Average each gradient once, and gather each weight once.")


@exercise(_RIGHT | {"bytes held": (4, "plain", "held"), "bytes sent": (2, "plain", "sent")}, forbidden=_LIBRARY)
def zero2(trial: Trial, world_size: int, kind: str, aspect: str) -> None:
    got, model_bytes, shard = _train(
        trial, world_size, kind, layers=16 if aspect == "held" else 3, width=31 if aspect else 7
    )
    if aspect == "held":
        peak = got[0]["in_backward"]
        demand(
            peak < 0.85 * model_bytes,
            f"In backward a rank holds {peak / model_bytes:.1f} times a whole set of gradients. Free each p.grad in the hook.",
        )
    if aspect == "sent":
        _within(trial, 2 * shard * world_size, "Use reduce_scatter: no rank needs the whole average.")


@exercise(
    {
        "outputs and gradients": (2, True, ""),
        "three ranks, a size that does not divide": (3, True, ""),
        "the weight is freed after forward": (2, True, "held"),
        "two gathers and one reduce-scatter": (2, True, "sent"),
        "a frozen weight sends no gradient": (2, False, "sent"),
    },
    forbidden=_LIBRARY,
    small=(2, True, ""),
)
def zero3(trial: Trial, world_size: int, trained: bool, aspect: str) -> None:
    outputs, inputs = (13, 11) if aspect or world_size == 3 else (4, 2)
    weight = trial.randn(outputs, inputs).requires_grad_()
    xs = [trial.randn(3, inputs).requires_grad_() for _ in range(world_size)]
    shards = _in_rows(weight, world_size)

    def observe(answer: Any, rank: int) -> Any:
        shard = shards[rank].clone().requires_grad_(trained)
        with memory.Tracker() as tracker:
            y = answer.apply(xs[rank], shard, weight.shape)
            _let_go_of_messages()
        held = tracker.current
        if not aspect:  # In a model, other layers run between a layer's forward and its backward.
            answer.apply(2 * xs[rank], 3 * shard, weight.shape)
        y.square().sum().backward()
        return y, xs[rank].grad, shard.grad, held

    got = trial.run(observe, world_size)
    ys = [x @ weight.T for x in xs]
    *x_grads, summed = torch.autograd.grad(torch.cat(ys).square().sum(), [*xs, weight])
    for rank, (y, x_grad, shard_grad, held) in enumerate(got):
        same(y, ys[rank], f"The output on rank {rank}")
        same(x_grad, x_grads[rank], f"The gradient of x on rank {rank}")
        if trained:
            own = _in_rows(2 * ys[rank].T @ xs[rank], world_size)[rank]
            suspects = {
                "Summed, not averaged?": _in_rows(summed, world_size)[rank],
                "That is cut from this rank's own gradient.": own,
                "The weight's gradient is transposed. It must have the weight's shape, [outputs, inputs].": _in_rows(
                    summed.T.reshape(summed.shape) / world_size, world_size
                )[rank],
            }
            same(
                shard_grad,
                _in_rows(summed / world_size, world_size)[rank],
                f"The shard's gradient on rank {rank}",
                suspects=suspects,
            )
        if aspect == "held":
            demand(
                held < weight.nbytes,
                "The whole weight is kept for backward, so nothing is saved. Keep the shard, and gather again.",
            )
    if aspect == "sent":
        kinds = sorted(call.kind for call in trial.calls() if call.kind != "barrier")
        if trained:
            want, advice = ["all_gather", "all_gather", "reduce_scatter"], ""
        else:
            want, advice = (
                ["all_gather", "all_gather"],
                " See ctx.needs_input_grad." if "reduce_scatter" in kinds else "",
            )
        demand(kinds == want, f"You called {kinds}, and it takes {want}.{advice}")


@exercise(
    {"a gradient that is too large": (2, 0.5), "three ranks": (3, 0.1), "a gradient that is small enough": (2, 2.0)},
    small=(2, 0.5, (2, 2)),
)
def clip_sharded(trial: Trial, world_size: int, share: float, lengths: tuple[int, ...] = (3500, 7, 1)) -> None:
    parameters = [torch.nn.Parameter(trial.randn(length)) for length in lengths]
    for p in parameters:
        p.grad = p.detach().clone()
    limit = share * torch.cat([p.detach().flatten() for p in parameters]).norm().item()
    mine = [[_in_rows(p, world_size)[rank].clone() for p in parameters] for rank in range(world_size)]
    got = trial.run(lambda answer, rank: (answer(mine[rank], limit), mine[rank]), world_size)
    norms = torch.stack([torch.cat(shards).norm() for shards in mine])
    root_mean_square = norms.square().mean().sqrt()
    suspects = {
        "That is the norm of this rank's shards alone.": norms[0],
        "Norms do not add; their squares do.": norms.sum(),
        "That is the square of the norm.": norms.square().sum(),
        "The squares were averaged over the ranks. They are parts of one vector, so sum them.": root_mean_square,
    }
    same_on_all(
        [norm for norm, _ in got],
        torch.nn.utils.clip_grad_norm_(parameters, limit),
        "The norm",
        suspects=suspects,
        tolerance=1e-6,
    )
    for rank, (_, shards) in enumerate(got):
        want = torch.cat([_in_rows(p.grad, world_size)[rank] for p in parameters if p.grad is not None])
        before = torch.cat(mine[rank])
        suspects = {"Scale the shards in place.": before, "Clipping only ever shrinks a gradient.": before * share}
        same(torch.cat(shards), want, f"Rank {rank}'s gradients", suspects=suspects, tolerance=1e-5)
    demand(trial.traffic() <= 3000, "The result is right, but gradients were sent. One number is enough.")


class _Gated(nn.Module):
    """A layer that is more than one matrix product, and has weights of several shapes."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(width), nn.Linear(width, width)
        self.gate = nn.Parameter(torch.randn(()))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.gate * self.linear(self.norm(x)).tanh()


@exercise(
    {
        "it trains the model that one process would": (2, 3, ""),
        "three ranks, sizes that do not divide": (3, 3, ""),
        "between steps, only shards": (4, 16, "resting"),
        "in a step, only a few whole layers": (4, 24, "peak"),
        "three messages for each layer": (2, 4, "sent"),
    },
    forbidden=_LIBRARY,
)
def zero3_trainer(trial: Trial, world_size: int, depth: int, aspect: str) -> None:
    width = 47 if aspect else 7
    model = nn.Sequential(*[_Gated(width) for _ in range(depth)]).double()
    if world_size == 3:  # The layers need not be alike.
        model.extend([nn.Linear(width, 5, bias=False).double(), _Gated(5).double()])
    data = [models.batches(world_size, 1, width) for _ in range(2)]
    rate = trial.random.uniform(0.005, 0.02)

    def loss_of(output: torch.Tensor) -> torch.Tensor:
        return (output - 1).square().mean()

    def observe(answer: Any, rank: int) -> Any:
        layers = [copy.deepcopy(layer) for layer in model]
        with memory.Tracker(layers) as tracker:
            trainer = answer(layers, rate)
            del layers
            for xs in data:
                _let_go_of_messages()
                resting = tracker.reset_peak()
                with span("step"):
                    trainer.step(xs[rank], loss_of)
        return trainer.whole_weights(), resting, tracker.peak

    def alone(scale: float, ranks: int = world_size, *, zero: bool = True) -> Any:
        network = copy.deepcopy(model)
        optimizer = torch.optim.AdamW(network.parameters(), rate, eps=0.1)
        for xs in data:
            if zero:
                optimizer.zero_grad()
            (scale * loss_of(network(torch.cat(xs[:ranks])))).backward()
            optimizer.step()
        return [dict(layer.named_parameters()) for layer in network]

    weights, resting, peaks = zip(*trial.run(observe, world_size), strict=True)
    suspects = {
        "The weights never changed.": [dict(layer.named_parameters()) for layer in model],
        "The gradients were summed over the ranks, not averaged.": alone(world_size),
        "The first step's gradients were still there in the second.": alone(1, zero=False),
    }
    same_on_all(weights, alone(1), "The weights after two steps", suspects=suspects)

    one_layer = sum(p.nbytes for p in model[0].parameters())
    shards = 4 * depth / world_size  # in layers: the weights, their gradients, and two means
    if aspect == "resting":
        demand(
            max(resting) / one_layer <= shards + 1,
            f"Between steps, a rank holds {max(resting) / one_layer / shards:.1f} times as much as its shards need, with "
            "their gradients and AdamW's states. Do the layers still hold their own whole weights?",
        )
    if aspect == "peak":
        demand(
            max(peaks) / one_layer <= shards + depth / 2,
            f"At its peak, a rank holds its shards and also as much as {max(peaks) / one_layer - shards:.0f} whole layers. "
            f"The model has {depth}. What keeps whole weights, or their gradients, alive?",
        )
    if aspect == "sent":
        counts = Counter(call.kind for call in trial.calls(within="step"))
        allowed = Counter(all_gather=2 * depth * len(data), reduce_scatter=depth * len(data))
        demand(counts <= allowed, f"Two steps of {depth} layers made {dict(counts)}, and may make {dict(allowed)}.")
