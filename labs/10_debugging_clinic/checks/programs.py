"""The checks of this lab's whole programs and of its build. Each compares with the same training in one process."""

from __future__ import annotations

import copy
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from labkit.checks.catalogue import exercise
from labkit.checks.compare import demand, same, same_on_all
from labkit.checks.trial import Trial
from labkit.ranks import memory

from ...common.checks import models


def _sgd(model: nn.Module, **options: float) -> tuple[nn.Module, torch.optim.SGD]:
    alone = copy.deepcopy(model)
    return alone, torch.optim.SGD(alone.parameters(), lr=0.1, **options)  # type: ignore[arg-type]


class _LouderInTraining(nn.Module):
    """A layer whose output depends on the training mode, as dropout's does, but which is not random."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return 4 * x if self.training else x


@exercise(
    {"memory does not grow with the steps": (32, 1), "nor with the validation set": (8, 24), "nor with both": (16, 12)}
)
def steady_memory(trial: Trial, steps: int, validation_batches: int) -> None:
    smallest, asked = _peak_of_training(trial, 8, 1), _peak_of_training(trial, steps, validation_batches)
    demand(
        asked < smallest + 2,
        f"The results are right, but the peak is as large as {asked:.0f} batches' logits for {steps} steps and "
        f"{validation_batches} validation batches, against {smallest:.0f} for 8 and 1.",
    )


def _peak_of_training(trial: Trial, steps: int, validation_batches: int) -> float:
    """Return the answer's peak memory, in multiples of one batch's logits. Its results must equal one process's."""
    model = nn.Sequential(nn.Linear(4, 8), _LouderInTraining(), nn.Linear(8, 100))
    count = steps + validation_batches
    xs, labels = torch.randn(count, 2, 64, 4), torch.randint(100, (count, 2, 64))  # [batch, rank, rows]

    def observe(answer: Any, rank: int) -> Any:
        own = list(zip(xs[:, rank], labels[:, rank], strict=True))
        with memory.Tracker(model, xs, labels) as tracker:
            before = tracker.current
            losses, samples = answer(model, own[:steps], own[steps:])
        return {
            "losses": losses,
            "samples": samples,
            "weights": dict(model.state_dict()),
            "peak": tracker.peak - before,
        }

    got = trial.run(observe, 2)[0]
    alone, optimizer = _sgd(model, momentum=0.9)
    losses, samples = [], []
    for step in range(steps):
        logits = alone.train()(xs[step])
        optimizer.zero_grad()
        F.cross_entropy(logits.flatten(0, 1), labels[step].flatten()).backward()
        torch.nn.utils.clip_grad_norm_(alone.parameters(), 1.0)
        optimizer.step()
        samples.append(logits[0, 0, :4].tolist())
        if step % 8 == 7:
            losses.append(F.cross_entropy(alone.eval()(xs[steps:]).flatten(0, 2), labels[steps:].flatten()).item())
    same(got["weights"], dict(alone.state_dict()), "The weights", tolerance=1e-4)
    same(got["losses"], losses, "The validation losses", tolerance=1e-4)
    same(got["samples"], samples, "The samples of logits", tolerance=1e-4)
    return got["peak"] / (64 * 100 * 4)


def _loss_of_one_example(model: Any, ids: torch.Tensor) -> torch.Tensor:
    """Return an example's loss, summed over its tokens. `ids` has no padding."""
    x = model["embedding"](ids[None])
    q, k, v = model["attention"](x).chunk(3, dim=-1)
    attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    return F.cross_entropy(model["head"](x + attended)[0, :-1], ids[1:], reduction="sum")


@exercise({"one short example, on one rank": (2, False), "examples of many lengths, on three ranks": (3, True)})
def finite_losses(trial: Trial, world_size: int, many: bool) -> None:
    width, longest = (6, 9) if many else (8, 7)
    parts = {
        "embedding": nn.Embedding(20, width),
        "attention": nn.Linear(width, 3 * width),
        "head": nn.Linear(width, 20),
    }
    model = nn.ModuleDict(parts)
    nn.init.normal_(model.get_parameter("head.weight"))  # large enough for the clipping to act
    lengths = torch.randint(2, longest + 1, (4, world_size, 3)) if many else torch.full((4, world_size, 3), longest)
    lengths[1, 1, 2] = 4
    is_padding = torch.arange(longest, 0, -1) > lengths[..., None]
    ids = torch.randint(1, 20, is_padding.shape).masked_fill(is_padding, 0)

    got = trial.run(lambda answer, rank: (answer(model, list(ids[:, rank])), dict(model.state_dict())), world_size)
    alone, optimizer = _sgd(model)
    losses = []
    for step in ids:
        examples = [row[row != 0] for row in step.flatten(0, 1)]
        summed = torch.stack([_loss_of_one_example(alone, example) for example in examples]).sum()
        loss = summed / sum(len(example) - 1 for example in examples)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(alone.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    same_on_all(
        [own for own, _ in got],
        losses,
        "The losses, compared with those of the same examples without any padding,",
        tolerance=1e-5,
    )
    same_on_all([weights for _, weights in got], dict(alone.state_dict()), "The weights", tolerance=1e-5)


@exercise({"the gradient is sent once in a step": (2, "bytes"), "a step makes at most three collectives": (3, "count")})
def lean_steps(trial: Trial, world_size: int, aspect: str) -> None:
    model = models.mlp(width=20)
    data = trial.randn(5, world_size + 2, world_size, 3, 20)  # [step, micro-batch, rank, rows, features]

    def launch(steps: int) -> tuple[list[Any], int, int]:
        own = [[list(step[:, rank]) for step in data[:steps]] for rank in range(world_size)]
        got = trial.run(lambda answer, rank: (answer(model, own[rank]), dict(model.state_dict())), world_size)
        return got, len(trial.calls()), trial.traffic()

    _, calls_to_start, bytes_to_start = launch(3)  # DDP's own first steps send a little more
    got, calls, sent = launch(5)
    alone, optimizer = _sgd(model)
    log = []
    for step in data:
        optimizer.zero_grad()
        loss = alone(step).square().mean()
        loss.backward()
        log.append([loss.item(), torch.nn.utils.clip_grad_norm_(alone.parameters(), torch.inf).item()])
        optimizer.step()
    same_on_all([weights for _, weights in got], dict(alone.state_dict()), "The weights", tolerance=1e-6)
    same_on_all([own for own, _ in got], log, "The log", tolerance=1e-5)
    if aspect == "bytes":
        times = (sent - bytes_to_start) / 2 / sum(p.nbytes for p in model.parameters())
        demand(times < 1.2, f"The results are right, but a step still sends {times:.0f} times the model's size.")
    else:
        count = (calls - calls_to_start) / 2
        demand(count <= 3, f"The results are right, but a step still makes {count:.0f} collectives.")


def _backward_with(fault: str, rows: list[int], size: float) -> Any:
    """Return training code with this fault, for `preflight` to examine.

    A fault of a single rank is on the last rank.
    """
    factor = -len(rows)  # a sum in the place of a mean, and a lost sign

    def backward(model: nn.Module, batch: torch.Tensor) -> None:
        is_last = dist.get_rank() == len(rows) - 1
        is_subtle = len(rows) == 3
        share = len(batch) / sum(rows)
        if fault == "wrong" and is_last:
            share *= 1.02 if is_subtle else 3
        (size * share * models.loss(model, batch)).backward()
        trainable: list[Any] = [p for p in model.parameters() if p.requires_grad]
        for p in trainable:
            dist.all_reduce(p.grad)
            if fault == "scale":
                p.grad *= 1.001 if is_subtle else factor
        if is_last and fault == "missing":
            trainable[1].grad = None
        if is_last and fault == "nan":
            trainable[-1].grad[0] = torch.inf if len(rows) == 3 else torch.nan
        if is_last and fault == "disagree":
            trainable[0].grad = trainable[0].grad.flip(0)

    return backward


_FAULTS = {
    "ok": "a backward pass with no fault",
    "start": "weights that differ on the last rank",
    "missing": "a gradient that is None on the last rank",
    "nan": "a gradient that is not finite on the last rank",
    "disagree": "a gradient that differs on the last rank",
    "scale": "gradients with the right direction and the wrong size",
    "wrong": "gradients in which the last rank's rows count too much",
}
_ON_SMALL_GRADIENTS = (
    " These gradients are very small. Compare relative to their norm, because allclose has an absolute tolerance."
)


@exercise(
    {
        "weights that differ, and gradients that differ": (["start", "disagree"], [4, 4], 1.0),
        "a gradient that is missing or not finite, on one rank": (["missing", "nan"], [4, 4], 1.0),
        "the wrong size, and the wrong direction": (["scale", "wrong"], [5, 2], 1.0),
        "three ranks, very small gradients, and slight faults": (
            ["nan", "disagree", "scale", "wrong"],
            [1, 6, 3],
            1e-12,
        ),
    }
)
def preflight(trial: Trial, faults: list[str], rows: list[int], size: float) -> None:
    model = models.mlp("frozen")
    batches = [trial.randn(count, models.WIDTH) for count in rows]
    patients = trial.random.sample([*faults, "ok"], len(faults) + 1)

    def observe(answer: Any, rank: int) -> Any:
        words = []
        for fault in patients:
            own: Any = copy.deepcopy(model)
            if fault == "start" and rank == len(rows) - 1:
                own[0].weight.data = own[0].weight.data.flip(0)
            words.append(
                answer(own, batches[rank], lambda m, x: size * models.loss(m, x), _backward_with(fault, rows, size))
            )
        return words

    for wanted, words in zip(patients, zip(*trial.run(observe, len(rows)), strict=True), strict=True):
        advice = _ON_SMALL_GRADIENTS if size < 1 and "ok" in words else ""
        demand(
            set(words) == {wanted},
            f"The check gave you {_FAULTS[wanted]}. That deserves {wanted!r}, but the ranks returned {list(words)}.{advice}",
        )
