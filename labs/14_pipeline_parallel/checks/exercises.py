"""The checks of the exercises that run a pipeline on real ranks."""

from __future__ import annotations

import copy
import itertools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from labkit.checks.catalogue import exercise
from labkit.checks.compare import Wrong, close, demand, same
from labkit.checks.trial import Trial
from labkit.finetune.models import tiny
from labkit.ranks import memory
from labkit.ranks.faults import RankError
from labkit.ranks.recording import span

from ...common.checks import models
from . import schedules

_LIBRARY = ("torch.distributed.pipelining",)
WIDTH, INNER, WORDS = 4, 256, 11


class _Log:
    """Records each forward and each backward pass through a module, as F and B."""

    def __init__(self, module: nn.Module) -> None:
        self.letters = ""
        module.register_forward_hook(self._after_forward)

    def _after_forward(self, module: nn.Module, args: Any, output: torch.Tensor) -> None:
        self.letters += "F"
        with span("F"):
            if output.requires_grad:
                output.register_hook(self._before_backward)

    def _before_backward(self, gradient: torch.Tensor) -> None:
        self.letters += "B"


def _most_held(letters: str) -> int:
    return max(itertools.accumulate(1 if letter == "F" else -1 for letter in letters), default=0)


@dataclass
class _Task:
    """A model in stages, and micro-batches of different sizes."""

    stages: nn.ModuleList
    inputs: list[torch.Tensor]
    targets: list[torch.Tensor]

    @classmethod
    def of(cls, stages: int, micro_batches: int) -> _Task:
        parts = [nn.Sequential(nn.Linear(WIDTH, INNER), nn.Tanh(), nn.Linear(INNER, WIDTH)) for _ in range(stages)]
        parts[0].insert(0, nn.Embedding(WORDS, WIDTH))
        parts[-1].append(nn.Linear(WIDTH, 3))
        inputs = [torch.randint(WORDS, (60 + i % 3,)) for i in range(micro_batches)]
        targets = [torch.randn(len(x), 3, dtype=torch.float64) for x in inputs]
        return cls(nn.ModuleList(parts).double(), inputs, targets)

    def loss_of(self, i: int, output: torch.Tensor) -> torch.Tensor:
        demand(
            output.shape == self.targets[i].shape,
            f"loss_of({i}, ...) needs the last stage's output for micro-batch {i}.",
        )
        return (output - self.targets[i]).square().mean()

    def empty(self, i: int = 0) -> torch.Tensor:
        return torch.full((len(self.inputs[i]), WIDTH), torch.nan, dtype=torch.float64)

    def only_loss(self, output: torch.Tensor) -> torch.Tensor:
        return self.loss_of(0, output)

    def inputs_on(self, rank: int) -> list[Any]:
        return [x if rank == 0 else None for x in self.inputs]

    def gradients(self, micro_batches: slice = slice(None)) -> list[Any]:
        """Return each stage's gradients, as one process computes them."""
        stages = copy.deepcopy(self.stages)
        for i in range(len(self.inputs))[micro_batches]:
            self.loss_of(i, nn.Sequential(*stages)(self.inputs[i])).backward()
        return [models.gradients(stage) for stage in stages]


def _run(trial: Trial, task: _Task, call: Any) -> list[dict[str, Any]]:
    """Run `call(answer, rank, stage)` on each rank.

    Demand the right gradients, and no more messages than are needed.
    """

    def observe(answer: Any, rank: int) -> Any:
        stage = task.stages[rank]
        log = _Log(stage)
        with memory.Tracker() as tracker:
            call(answer, rank, stage)
        return {"gradients": models.gradients(stage), "letters": log.letters, "peak": tracker.peak}

    got = _on_ranks(trial, observe, len(task.stages))
    want, of_last = task.gradients(), task.gradients(slice(-1, None))
    for rank in reversed(range(len(got))):
        gradients = got[rank]["gradients"]
        demand(
            all(gradient is not None for gradient in gradients.values()),
            f"Stage {rank} has no gradients. Its backward starts from its output, with the gradient that the next stage sends.",
        )
        averaged = {name: gradient / len(task.inputs) for name, gradient in want[rank].items()}
        suspects = {"The batch's loss is the sum of the micro-batches' losses.": averaged}
        suspects["Only the last micro-batch has counted."] = of_last[rank]
        same(gradients, want[rank], f"The gradients of stage {rank}", suspects=suspects)

    for call_made in trial.recording.calls:
        is_to_neighbour = call_made.peer is not None and abs(call_made.peer - call_made.rank) == 1
        demand(
            is_to_neighbour or call_made.kind == "barrier",
            f"Rank {call_made.rank} called {call_made}. Only neighbours need to talk.",
        )
    needed = sum(task.empty(i).nbytes for i in range(len(task.inputs)))
    demand(trial.traffic("send") <= needed, "The first stage sent more than each micro-batch's output, once.")
    return got


def _on_ranks(trial: Trial, observe: Any, world_size: int) -> list[Any]:
    try:
        return trial.run(observe, world_size)
    except RankError as error:
        waits_in_send = {call.rank for call in trial.recording.calls if call.kind == "send" and call.end is None}
        if error.reason == "deadlock" and len(waits_in_send) > 1:
            raise Wrong(
                f"{error}\nStart each send with isend, and wait for it only when it cannot hold up a receive."
            ) from None
        raise


@exercise({"two stages": (2,), "four stages": (4,)}, forbidden=_LIBRARY)
def one_batch(trial: Trial, stages: int) -> None:
    task = _Task.of(stages, 1)
    _run(trial, task, lambda answer, rank, stage: answer(stage, task.inputs_on(rank)[0], task.only_loss, task.empty))


@exercise({"two stages": (2, 3), "three stages": (3, 5), "fewer micro-batches than stages": (4, 2)}, forbidden=_LIBRARY)
def gpipe(trial: Trial, stages: int, micro_batches: int) -> None:
    task = _Task.of(stages, micro_batches)
    got = _run(trial, task, lambda answer, rank, stage: answer(stage, task.inputs_on(rank), task.loss_of, task.empty))
    for rank, seen in enumerate(got):
        demand(
            seen["letters"] == "F" * micro_batches + "B" * micro_batches,
            f"The gradients are right, but rank {rank} ran {seen['letters']}. GPipe does each forward once, and then the backwards.",
        )
    _require_sent_at_once(trial, stages)


def _require_sent_at_once(trial: Trial, stages: int) -> None:
    for rank in range(stages - 1):
        forwards = [found.start for found in trial.recording.spans if found.rank == rank and found.name == "F"]
        sends = [call.start for call in trial.calls("send", rank=rank) if call.peer == rank + 1]
        demand(
            all(sent < next_forward for sent, next_forward in zip(sends, forwards[1:], strict=False)),
            f"Rank {rank} went on to its next forward before it sent the last one's output, so the next stage waits for nothing.",
        )


@exercise(
    {
        "micro-batches in another order": (3, 4, "reversed"),
        "a first stage that runs far ahead": (2, 4, "ahead"),
        "1F1B on four stages": (4, 7, "1F1B"),
        "activations are freed": (2, 10, "memory"),
    },
    forbidden=_LIBRARY,
)
def run_order(trial: Trial, stages: int, micro_batches: int, kind: str) -> None:
    task = _Task.of(stages, micro_batches)
    orders = [schedules.order_of_1f1b(stage, stages, micro_batches) for stage in range(stages)]
    if kind == "reversed":
        numbers = [2, 0, 3, 1]
        orders = [[("F", s, i) for i in numbers] + [("B", s, i) for i in reversed(numbers)] for s in range(stages)]
    if kind == "ahead":
        orders[0].sort(key=lambda action: action[0] == "B")

    def call(answer: Any, rank: int, stage: nn.Module) -> None:
        answer(list(orders[rank]), stage, task.inputs_on(rank), task.loss_of, task.empty)

    for rank, seen in enumerate(_run(trial, task, call)):
        letters = "".join(action[0] for action in orders[rank])
        demand(seen["letters"] == letters, f"Rank {rank} ran {seen['letters']}, and its order was {letters}.")
        if kind == "memory":
            held = seen["peak"] / (len(task.inputs[0]) * INNER * 8)  # what one forward saves
            demand(
                held < _most_held(letters) + 4,  # a backward makes two more such tensors
                f"Rank {rank} held about {held:.0f} micro-batches' activations. Let go of each graph after its backward.",
            )


@exercise(
    {
        "the loss and the gradients": ([1, 2], False, "values"),
        "a micro-batch with no loss, and a stage with only the head": ([2, 1, 0], False, "no loss"),
        "a tied head, on three stages": ([1, 1, 1], True, "values"),
        "what it holds and sends": ([1, 1, 1], True, "cost"),
    },
    forbidden=_LIBRARY,
)
def pipelined_model(trial: Trial, depths: list[int], is_tied: bool, aspect: str) -> None:
    hidden, dtype = (32, torch.float32) if aspect == "no loss" else (64, torch.float64)
    model = tiny.model("tiny", num_hidden_layers=3, hidden_size=hidden, tie_word_embeddings=is_tied).to(dtype).train()
    batches = []
    for i in range(5):
        ids = torch.randint(1, 512, (1 + i % 2, 5 + i))
        batches.append((ids, ids.where(torch.arange(5 + i) >= 2 * (i % 3), -100)))
    if aspect == "no loss":
        batches[1][1].fill_(-100)

    def observe(answer: Any, rank: int) -> Any:
        own = _modules_of_stage(model, depths, rank)
        log = _Log(own[-1] if rank == len(depths) - 1 else own[0])
        pipeline = answer(model, list(depths))
        seen: dict[str, Any] = {"held": memory.bytes_in(vars(pipeline))}
        for name in ("an earlier step", "step"):
            model.zero_grad()
            log.letters = ""
            with span(name):
                seen["loss"] = pipeline.step(list(batches if name == "step" else batches[2:]))
        return seen | {"gradients": models.gradients(own), "letters": log.letters}

    got = _on_ranks(trial, observe, len(depths))
    loss, suspects, want = _one_process(model, batches)
    for rank, seen in enumerate(got):
        demand(seen["loss"] is not None, f"Rank {rank} returned no loss. The last stage must tell the others.")
        same(seen["loss"], loss, f"The loss on rank {rank}", suspects=suspects, tolerance=1e-5)
    for rank, seen in enumerate(got):
        own = models.gradients(_modules_of_stage(want, depths, rank))
        if is_tied and rank == 0:
            ends = seen["gradients"]["0.weight"], got[-1]["gradients"][f"{depths[-1] + 1}.weight"]
            demand(
                close(*ends), "The two copies of the tied weight have different gradients. Each needs the sum of both."
            )
        same(seen["gradients"], own, f"The gradients of stage {rank}", tolerance=1e-5)
    if aspect == "cost":
        _require_cost_of_1f1b(trial, model, depths, batches, got)


def _modules_of_stage(model: Any, depths: list[int], stage: int) -> nn.ModuleList:
    first = sum(depths[:stage])
    before = [model.model.embed_tokens] if stage == 0 else []
    after = [model.model.norm, model.lm_head] if stage == len(depths) - 1 else []
    return nn.ModuleList([*before, *model.model.layers[first : first + depths[stage]], *after])


def _one_process(
    model: Any, batches: list[tuple[torch.Tensor, torch.Tensor]]
) -> tuple[torch.Tensor, dict[str, Any], Any]:
    """Return one process's loss, the losses that common mistakes would give, and a copy of the model with its
    gradients.
    """
    model = copy.deepcopy(model)
    sums, counts, unshifted = [], [], []
    for ids, labels in batches:
        logits = model(ids).logits.transpose(1, 2)  # [rows, vocabulary, tokens]
        sums.append(F.cross_entropy(logits[..., :-1], labels[:, 1:], reduction="sum"))
        counts.append((labels[:, 1:] != -100).sum())
        unshifted.append(F.cross_entropy(logits, labels, reduction="sum"))
    summed, counted = torch.stack(sums), torch.stack(counts)
    labelled = sum((labels != -100).sum() for _, labels in batches)
    loss = summed.sum() / counted.sum()
    loss.backward()
    mean_of_means = (summed / counted).mean()
    suspects = {
        "That is a mean of the micro-batches' means. Divide each sum by the whole batch's tokens.": mean_of_means,
        "A row's first label is never predicted, so it does not count.": summed.sum() / labelled,
        "Shift the labels: each position predicts the next token.": sum(unshifted) / labelled,
        "Only the last stage has worked it out, and must tell the others.": 0,
    }
    return loss, suspects, model


def _require_cost_of_1f1b(trial: Trial, model: Any, depths: list[int], batches: list[Any], got: list[Any]) -> None:
    activations = sum(ids.numel() for ids, _ in batches) * model.config.hidden_size * 8
    tied = model.lm_head.weight.nbytes
    for rank, seen in enumerate(got):
        demand(
            seen["held"] < 1.1 * memory.bytes_in(_modules_of_stage(model, depths, rank)),
            f"Rank {rank} holds more than its own stage. Keep no reference to the model, or to weights of other stages.",
        )
        held, wanted = _most_held(seen["letters"]), len(depths) - rank
        demand(
            held == wanted, f"Rank {rank} held up to {held} micro-batch(es) at once, and under 1F1B it holds {wanted}."
        )
        is_an_end = rank in (0, len(depths) - 1)
        allowed = activations + tied if is_an_end else 2 * activations
        sent = trial.traffic(rank=rank, within="step") - trial.traffic("recv", rank=rank, within="step")
        demand(
            sent <= allowed + 1000,
            f"Rank {rank} sent too much. The tied weight's gradient travels once in a step, and only between the two ends.",
        )
