"""Save and load checkpoints under tensor parallelism, which the Trainer cannot resume by itself.

Each rank writes its own slices with torch.distributed.checkpoint, so a run can resume on another mesh.
The weights are stored in the same place and form as FSDP2's, so `labkit merge` reads both alike.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import peft
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

from labkit.finetune.training.checkpoints import SHARDED_WEIGHTS
from labkit.ranks.launcher import is_main_process

MOMENTS = "optimizer_0"
SCHEDULER = "scheduler.pt"


def save(folder: Path, model: Any, optimizer: torch.optim.Optimizer, scheduler: Any) -> None:
    dcp.save({"model": _weights(model)}, checkpoint_id=folder / SHARDED_WEIGHTS)
    dcp.save({"optimizer": _moments(model, optimizer)}, checkpoint_id=folder / MOMENTS)
    if is_main_process():
        torch.save(scheduler.state_dict(), folder / SCHEDULER)


def load(folder: Path, model: Any, optimizer: torch.optim.Optimizer, scheduler: Any) -> None:
    dcp.load({"optimizer": _moments(model, optimizer)}, checkpoint_id=folder / MOMENTS)  # in place
    dcp.load({"model": _weights(model)}, checkpoint_id=folder / SHARDED_WEIGHTS)

    # The Trainer makes a group of parameters for each mesh, so a resumed run may have more or fewer groups.
    # All the groups have the same learning rate.
    groups = optimizer.param_groups
    saved = torch.load(folder / SCHEDULER, weights_only=True)
    for key, value in saved.items():
        if isinstance(value, list):  # it has one entry for each group
            saved[key] = value[:1] * len(groups)
    scheduler.load_state_dict(saved)
    for group, rate in zip(groups, scheduler.get_last_lr(), strict=True):
        group["lr"] = rate


def _weights(model: Any) -> dict[str, torch.Tensor]:
    """Return the model's own tensors, not copies. An adapter's tensors get the names that PEFT saves them under."""
    if not isinstance(model, peft.PeftModel):
        return model.state_dict()
    adapter = f".{model.active_adapter}."
    return {name.replace(adapter, "."): p.detach() for name, p in model.named_parameters() if p.requires_grad}


def _moments(model: Any, optimizer: torch.optim.Optimizer) -> Any:
    """Return the optimizer's state by the names of the weights. If it has not stepped yet, this makes the state."""
    return get_optimizer_state_dict(model, optimizer)["state"]
