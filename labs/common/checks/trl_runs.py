"""Launch a student's script for one of TRL's trainers that trains all the weights, and check what each must do."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from labkit.checks.compare import demand
from labkit.checks.trial import Trial

from . import adapter_runs, digits, scripts


def save_in_bf16(model: Any, folder: Path) -> None:
    """Save a model in bf16, as real ones are published. `model` stays in fp32, and gets the same rounded values."""
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().float()
    digits.save(copy.deepcopy(model).bfloat16(), folder)


def launch(
    trial: Trial,
    folder: Path,
    options: Mapping[str, Any],
    world_size: int,
    trainer: str,
) -> list[list[scripts.Step]]:
    """Run the script on the model in `folder/model`, and return each rank's steps. Several ranks use FSDP2."""
    ranks = scripts.launch(
        trial,
        folder,
        {"model": folder / "model", "out": folder / "out", **options},
        world_size=world_size,
        variables=adapter_runs.FSDP2 if world_size > 1 else {},
        prepare=lambda _: adapter_runs.stay_in(folder),
        preload=[f"trl.trainer.{trainer}_trainer"],
    )
    counts = [len(steps) for steps in ranks]
    demand(
        counts == [options["steps"]] * world_size, f"With --steps {options['steps']}, the ranks took {counts} steps."
    )
    step = ranks[0][0]
    rate = step["learning_rate"]
    demand(math.isclose(rate, options["lr"]), f"The first step's rate was {rate:g}, and --lr is {options['lr']}.")
    demand(step["master_types"] == ["torch.float32"], "Load the weights in fp32. The model's files are in bf16.")
    demand(step["compute_types"] == ["torch.float32"], "On a CPU it should compute in fp32, and some layers used bf16.")
    whole = sum(weight.numel() for weight in load_file(folder / "model/model.safetensors").values())
    demand(
        world_size == 1 or step["trained_values"] < 0.75 * whole,
        "The config asks for FSDP2, but each rank holds the whole model. "
        "CPU ranks need use_cpu=True, and a call of allow_fsdp_on_cpus between making the config and making the trainer.",
    )
    return ranks


def gradient_norm(ranks: list[list[scripts.Step]], step: int) -> float:
    """Return the norm of a step's whole gradient, after clipping. Each rank has seen only its shards."""
    return math.sqrt(sum(steps[step]["gradient_squares"] for steps in ranks))


class Replay:
    """Updates a model as transformers' Trainer does by default: AdamW, clipping at 1, and a rate that falls to 0."""

    def __init__(self, model: Any, steps: int, learning_rate: float) -> None:
        self.model = model
        self.start = {name: weight.clone() for name, weight in model.state_dict().items()}
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=learning_rate, weight_decay=0)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: 1 - step / steps)

    def step(self, loss: torch.Tensor) -> float:
        """Take one step, and return the gradient's norm after clipping."""
        self.optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.schedule.step()
        return min(norm.item(), 1.0)

    def require_saved_in(self, folder: Path, question: str) -> None:
        """Demand the replay's weights in this folder. `question` names the likely cause of a difference."""
        file = folder / "model.safetensors"
        demand(file.is_file(), "--out holds no model. Call trainer.save_model after training, on every rank.")
        saved, wanted = load_file(file), self.model.state_dict()
        shapes = [{name: weight.shape for name, weight in side.items()} for side in (saved, wanted)]
        demand(shapes[0] == shapes[1], "The saved weights have other names or shapes than the model's.")
        got, want = (
            torch.cat([(side[name] - self.start[name]).flatten() for name in wanted]) for side in (saved, wanted)
        )
        demand(got.any(), "The saved model is the untrained one.")
        gap = ((got - want).norm() / want.norm()).item()
        demand(
            gap < 0.05,
            f"The saved weights' change is {gap:.0%} away from one process's. {question}",
        )
