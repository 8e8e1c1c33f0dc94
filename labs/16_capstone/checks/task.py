"""The fine-tune that the capstone's script is given, and what one process computes on it.

No two of the model's weights have the same value. So a rank's starting values tell which weights it holds, however
the script has cut, flattened or joined them.
"""

from __future__ import annotations

import copy
import functools
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from labkit import noise
from labkit.finetune.models import tiny

SIZES = {"hidden_size": 128, "head_dim": 32, "intermediate_size": 384, "num_hidden_layers": 4}
LENGTH, EXAMPLES, VALIDATION_EXAMPLES = 16, 56, 7
UNCLIPPED_STEPS = 2  # the step after these has few tokens that carry loss, and so a large gradient
Rows = dict[str, torch.Tensor]  # input_ids and labels, each [rows, LENGTH]


class Counts(NamedTuple):
    """The script's options that count something."""

    global_batch: int
    micro_batch: int
    steps: int
    every: int


USUAL = Counts(global_batch=16, micro_batch=2, steps=7, every=3)  # The budgets are for these.
OTHER = Counts(global_batch=12, micro_batch=1, steps=5, every=4)  # A script that ignores an option fails with these.


class Pass(NamedTuple):
    """What one process computes on all the rows of a step."""

    loss: float
    gradient: torch.Tensor  # [weights], not clipped


class Task:
    def __init__(self, counts: Counts = USUAL) -> None:
        self.counts = counts
        noise.quieten_hugging_face()
        self.model = tiny.model("tiny", **SIZES)
        self.start = _distinct_values(parameters_to_vector(self.model.parameters()).detach())  # [weights]
        vector_to_parameters(self.start.clone(), self.model.parameters())
        self.learning_rate = round(0.0012 + 0.0018 * torch.rand(()).item(), 6)  # never AdamW's default of 0.001

        prompts = torch.randint(1, 11, (EXAMPLES,))
        prompts[counts.global_batch + 5] = LENGTH  # a row with no loss at all
        prompts[UNCLIPPED_STEPS * counts.global_batch :][: counts.global_batch] = LENGTH - 1
        self.training = _rows(prompts)
        self.validation = _rows(torch.tensor([1, 14, 3, 15, 8, 13, 2]))

        self._scratch = copy.deepcopy(self.model)
        norms = [self.one_process(self.start, step).gradient.norm().item() for step in range(1, UNCLIPPED_STEPS + 1)]
        self.max_norm = round(1.4 * max(norms), 3)

    def write(self, folder: Path) -> dict[str, Any]:
        """Write the model and the data into the folder, and return the script's options."""
        self.model.save_pretrained(folder / "model")
        torch.save(self.training, folder / "train.pt")
        torch.save(self.validation, folder / "val.pt")
        paths = {"model": "model", "data": "train.pt", "val": "val.pt", "out": "out"}
        rates = {"lr": self.learning_rate, "max_norm": self.max_norm}
        return {name: folder / path for name, path in paths.items()} | self.counts._asdict() | rates

    def one_process(self, weights: torch.Tensor, step: int) -> Pass:
        """Compute one step's loss and gradient from these weights. Steps count from 1."""
        rows = self.counts.global_batch
        examples = torch.arange((step - 1) * rows, step * rows) % EXAMPLES
        loss = self._losses(weights, self.training, examples).sum()
        return Pass(loss.item(), self._gradient(loss))

    @torch.no_grad()
    def validation_loss(self, weights: torch.Tensor) -> float:
        return self._losses(weights, self.validation, torch.arange(VALIDATION_EXAMPLES)).sum().item()

    @functools.cached_property
    def gradient_of_each_row(self) -> torch.Tensor:
        """Return each row's part of the first step's gradient, as [rows, weights]."""
        losses = self._losses(self.start, self.training, torch.arange(self.counts.global_batch))
        return torch.stack([self._gradient(loss) for loss in losses])

    def _losses(self, weights: torch.Tensor, rows: Rows, examples: torch.Tensor) -> torch.Tensor:
        """Return each example's part of the mean loss over all their tokens, as [examples]."""
        vector_to_parameters(weights, self._scratch.parameters())
        logits = self._scratch(rows["input_ids"][examples], use_cache=False).logits  # [examples, tokens, vocabulary]
        targets = rows["labels"][examples, 1:]
        return (
            F.cross_entropy(logits[:, :-1].transpose(1, 2), targets, reduction="none").sum(1) / (targets != -100).sum()
        )

    def _gradient(self, loss: torch.Tensor) -> torch.Tensor:
        return parameters_to_vector(torch.autograd.grad(loss, list(self._scratch.parameters()), retain_graph=True))

    @functools.cached_property
    def _sorted(self) -> Any:
        return self.start.sort()

    def places_of(self, values: torch.Tensor) -> torch.Tensor:
        """Return where each value is in `start`, or -1 for a value that is not there, such as padding."""
        nearest = torch.searchsorted(self._sorted.values, values).clamp(max=len(self.start) - 1)
        return torch.where(self._sorted.values[nearest] == values, self._sorted.indices[nearest], -1)

    def spans(self) -> dict[str, range]:
        """Return the range of each parameter's places in `start`."""
        found, first = {}, 0
        for name, weight in self.model.named_parameters():
            found[name] = range(first, first + weight.numel())
            first += weight.numel()
        return found


def _distinct_values(values: torch.Tensor) -> torch.Tensor:
    """Move the values slightly, so that no two are equal.

    Neighbouring floats of one sign have neighbouring bit patterns.
    """
    values = values + 0.005 * torch.randn_like(values)
    sizes, order = values.abs().view(torch.int32).sort()
    ramp = torch.arange(len(sizes), dtype=torch.int32)
    increasing = (sizes - ramp).cummax(0).values + ramp + 1
    distinct = torch.empty_like(values)
    distinct[order] = increasing.view(torch.float32)
    return distinct.copysign(values)


def _rows(prompts: torch.Tensor) -> Rows:
    input_ids = torch.randint(3, 512, (len(prompts), LENGTH))
    return {"input_ids": input_ids, "labels": input_ids.masked_fill(torch.arange(LENGTH) < prompts[:, None], -100)}
