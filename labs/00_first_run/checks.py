"""The checks of this lab's exercises."""

from __future__ import annotations

import copy
from typing import Any

import torch
import torch.nn.functional as F

from labkit.checks.catalogue import exercise
from labkit.checks.compare import close, demand, same
from labkit.checks.trial import Trial

from ..common.checks import models


@exercise({"two ranks": (2, 1, 0), "gradient accumulation": (4, 3, 0), "a last step that is not full": (3, 2, 1)})
def steps_per_epoch(trial: Trial, world_size: int, grad_accum: int, left_over: int) -> None:
    batch = trial.random.randint(2, 9)
    examples = batch * world_size * grad_accum * trial.random.randint(5, 60) + left_over

    def steps(size: int, drop_last: bool = False) -> int:
        return len(torch.utils.data.BatchSampler(range(examples), size, drop_last))

    global_batch = batch * world_size * grad_accum
    same(
        trial.call(examples, batch, world_size, grad_accum),
        steps(global_batch),
        f"steps_per_epoch({examples}, {batch}, {world_size}, {grad_accum})",
        suspects={
            "The examples that are left over still make a step: round up.": steps(global_batch, drop_last=True),
            "A step cannot be a fraction: round up.": examples / global_batch,
            "When nothing is left over, there is no extra step.": steps(global_batch, drop_last=True) + 1,
            "Every rank takes its own batch: did you count the ranks?": steps(batch * grad_accum),
            "A step comes only after grad_accum forward passes.": steps(batch * world_size),
        },
    )


_RIGHT_UNTIL = {
    2: "The full steps are right, and the last, smaller one is not. Every example in it must weigh the same.",
    1: "The first step is right, and the second is not. Are the old gradients cleared?",
}


@exercise(
    {
        "two replicas": (2, 1, 0),
        "three replicas, with accumulation": (3, 2, 0),
        "a last step that is not full": (2, 2, 9),
        "a replica with no examples in the last step": (3, 1, 2),
    }
)
def train_replicas(trial: Trial, world_size: int, grad_accum: int, left_over: int) -> None:
    batch = 4 if grad_accum > 1 else 3
    global_batch = batch * world_size * grad_accum
    x, y = models.batches(2, rows=2 * global_batch + left_over)
    rate = trial.random.uniform(0.2, 0.6)
    model = models.mlp()

    def observe(answer: Any, examples: int) -> Any:
        replicas = [copy.deepcopy(model) for _ in range(world_size)]
        seen: list[list[torch.Tensor]] = [[] for _ in replicas]
        for replica, own in zip(replicas, seen, strict=True):
            replica[0].register_forward_pre_hook(lambda _, inputs, own=own: own.append(inputs[0]))
        answer(replicas, x[:examples].clone(), y[:examples].clone(), batch, grad_accum, rate)
        return [dict(replica.state_dict()) for replica in replicas], seen

    def alone(size: int, *, scale: float = 1, examples: int = len(x)) -> Any:
        network = copy.deepcopy(model)
        optimizer = torch.optim.SGD(network.parameters(), rate)
        for inputs, targets in zip(x[:examples].split(size), y[:examples].split(size), strict=True):
            optimizer.zero_grad()
            (scale * F.mse_loss(network(inputs), targets)).backward()
            optimizer.step()
        return dict(network.state_dict())

    weights, seen = trial.run(lambda answer, _: observe(answer, len(x)))[0]
    for rank in range(1, world_size):
        demand(
            close(weights[rank], weights[0]),
            f"Replicas 0 and {rank} end with different weights. Did they take the same gradient?",
        )
    suspects = {
        "Nothing was trained.": dict(model.state_dict()),
        "The replicas' gradients were summed, not averaged.": alone(global_batch, scale=world_size),
        "The micro-batches' gradients were summed, not averaged.": alone(global_batch, scale=grad_accum),
        "The gradients were summed, and never divided.": alone(global_batch, scale=world_size * grad_accum),
        "A step comes only after grad_accum forward passes.": alone(batch * world_size),
        "The examples that are left over were dropped.": alone(global_batch, examples=2 * global_batch),
    }
    suspects["F.mse_loss is a mean over the outputs too, not only over the examples."] = alone(
        global_batch, scale=y.shape[1]
    )
    if not close(weights[0], alone(global_batch)):
        for steps, hint in _RIGHT_UNTIL.items():  # a shorter epoch shows where it goes wrong
            shorter, _ = trial.run(lambda answer, _, steps=steps: observe(answer, steps * global_batch))[0]  # type: ignore[misc]
            if close(shorter[0], alone(global_batch, examples=steps * global_batch)):
                suspects[hint] = weights[0]
    same(weights[0], alone(global_batch), "The weights", suspects=suspects)
    for rank, passes in enumerate(seen):
        largest = max(map(len, passes), default=0)
        demand(largest <= batch, f"Replica {rank} took {largest} examples at once, and has room for {batch}.")
        is_its_own = torch.arange(len(x)) // batch % world_size == rank
        demand(
            passes and torch.cat(passes).equal(x[is_its_own]),
            f"The weights are right, but replica {rank} did not take its own examples, each once, as in the grid.",
        )
