"""The fine-tune that the capstone's script is given, and one process's result on it.

No two of the model's weights have the same value. So a rank's starting values tell which weights it holds, however
the script has cut, flattened or joined them.
"""

from __future__ import annotations

import copy
import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from labkit import noise
from labkit.models import tiny

SIZES = {"hidden_size": 128, "head_dim": 32, "intermediate_size": 384, "num_hidden_layers": 4}
LENGTH, EXAMPLES, VALIDATION_EXAMPLES = 16, 56, 7
GLOBAL_BATCH, MICRO_BATCH, STEPS, EVERY = 16, 2, 7, 3
UNCLIPPED_STEPS = 2  # the step after these has few tokens that carry loss, and so a large gradient
Rows = dict[str, torch.Tensor]  # input_ids and labels, each [rows, LENGTH]


@dataclass
class Reference:
    """One process's run."""

    max_norm: float = float("inf")
    gradients: list[torch.Tensor] = field(default_factory=list)  # each [weights], as the optimizer gets it
    curve: list[dict[str, float]] = field(default_factory=list)


class Task:
    def __init__(self) -> None:
        noise.quieten_hugging_face()
        self.model = tiny.model("tiny", **SIZES)
        self.start = _distinct_values(parameters_to_vector(self.model.parameters()).detach())  # [weights]
        vector_to_parameters(self.start.clone(), self.model.parameters())
        self.learning_rate = round(0.001 + 0.002 * torch.rand(()).item(), 4)

        prompts = torch.randint(1, 11, (EXAMPLES,))
        prompts[GLOBAL_BATCH + 5] = LENGTH  # a row with no loss at all
        prompts[UNCLIPPED_STEPS * GLOBAL_BATCH :][:GLOBAL_BATCH] = LENGTH - torch.randint(1, 3, (GLOBAL_BATCH,))
        self.training = _rows(prompts)
        self.validation = _rows(torch.tensor([1, 14, 3, 15, 8, 13, 2]))
        self.reference = self._train()

    def write(self, folder: Path) -> dict[str, Any]:
        """Returns the script's options."""
        self.model.save_pretrained(folder / "model")
        torch.save(self.training, folder / "train.pt")
        torch.save(self.validation, folder / "val.pt")
        paths = {"model": "model", "data": "train.pt", "val": "val.pt", "out": "out"}
        counts = {"steps": STEPS, "global_batch": GLOBAL_BATCH, "micro_batch": MICRO_BATCH, "every": EVERY}
        rates = {"lr": self.learning_rate, "max_norm": self.reference.max_norm}
        return {name: folder / path for name, path in paths.items()} | counts | rates

    def _train(self) -> Reference:
        model, run = copy.deepcopy(self.model), Reference()
        optimizer = torch.optim.AdamW(model.parameters(), self.learning_rate)
        for step in range(1, STEPS + 1):
            examples = torch.arange((step - 1) * GLOBAL_BATCH, step * GLOBAL_BATCH) % EXAMPLES
            loss = _summed_losses(model, self.training, examples).sum() / _tokens(self.training, examples)
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), run.max_norm).item()
            run.gradients.append(parameters_to_vector(weight.grad for weight in model.parameters()))
            optimizer.step()
            optimizer.zero_grad()

            run.curve.append({"loss": loss.item(), "grad_norm": norm})
            if step % EVERY == 0:
                with torch.no_grad():
                    every_row = torch.arange(VALIDATION_EXAMPLES)
                    total = _summed_losses(model, self.validation, every_row).sum().item()
                run.curve[-1]["val_loss"] = total / _tokens(self.validation, every_row)
            if step == UNCLIPPED_STEPS:
                run.max_norm = round(1.2 * max(entry["grad_norm"] for entry in run.curve), 3)
        return run

    @functools.cached_property
    def gradient_of_each_row(self) -> torch.Tensor:
        """[rows, weights]: the first step's gradient is their sum."""
        examples = torch.arange(GLOBAL_BATCH)
        gradients = []
        for example in examples.split(1):
            loss = _summed_losses(self.model, self.training, example).sum() / _tokens(self.training, examples)
            gradients.append(parameters_to_vector(torch.autograd.grad(loss, list(self.model.parameters()))))
        return torch.stack(gradients)

    @functools.cached_property
    def _sorted(self) -> Any:
        return self.start.sort()

    def places_of(self, values: torch.Tensor) -> torch.Tensor:
        """Where each value is in `start`, or -1 for one that is not there, such as padding."""
        nearest = torch.searchsorted(self._sorted.values, values).clamp(max=len(self.start) - 1)
        return torch.where(self._sorted.values[nearest] == values, self._sorted.indices[nearest], -1)

    def spans(self) -> dict[str, range]:
        """Each parameter's places in `start`."""
        found, first = {}, 0
        for name, weight in self.model.named_parameters():
            found[name] = range(first, first + weight.numel())
            first += weight.numel()
        return found


def _distinct_values(values: torch.Tensor) -> torch.Tensor:
    """Nearly the same values, with no two equal. Two neighbouring floats of one sign are neighbouring integers too."""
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


def _tokens(rows: Rows, examples: torch.Tensor) -> int:
    return int((rows["labels"][examples, 1:] != -100).sum())


def _summed_losses(model: Any, rows: Rows, examples: torch.Tensor) -> torch.Tensor:
    """[examples]"""
    logits = model(rows["input_ids"][examples], use_cache=False).logits[:, :-1]  # [examples, tokens, vocabulary]
    return F.cross_entropy(logits.transpose(1, 2), rows["labels"][examples, 1:], reduction="none").sum(1)
