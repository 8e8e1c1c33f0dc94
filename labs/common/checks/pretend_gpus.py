"""Find out which GPU a script would use.

The script is told that there are GPUs, and is stopped when it asks for one.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from labkit.checks.trial import Trial
from labkit.ranks.faults import RankError

from . import scripts

NODES, CARDS = 2, 2  # on each node


def cards_taken(trial: Trial, folder: Path, options: Mapping[str, Any]) -> list[int | None] | None:
    """Return the GPU to which each rank moves its model, or None for a rank that trains on the CPU.

    The whole result is None if the script needs more of a GPU than we can imitate, so that nothing is known.
    """
    try:
        ranks = scripts.launch(trial, folder, options, world_size=NODES * CARDS, nodes=NODES, prepare=_pretend)
    except RankError:
        return None
    return [steps[0]["card"] for steps in ranks] if all(ranks) else None


def _pretend(witness: scripts.Witness) -> None:
    """Make torch report GPUs in this rank, until the rank ends."""
    current = [0]
    join, move, move_tensor = dist.init_process_group, nn.Module.to, torch.Tensor.to

    def number_of(device: Any) -> int:
        index = device if isinstance(device, int | None) else torch.device(device).index
        return current[0] if index is None else index

    def stop_with(card: int | None) -> None:
        witness.steps.append({"card": card})
        sys.exit(0)

    def to(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        device = kwargs.get("device", args[0] if args else None)
        if isinstance(device, int) or str(device).startswith("cuda"):
            stop_with(number_of(device))
        return move(module, *args, **kwargs)

    def tensor_to(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """Leave data on the CPU, so that the script goes on until it moves its model or runs it."""
        device = kwargs.get("device", args[0] if args else None)
        is_for_a_gpu = isinstance(device, int | str | torch.device) and str(device) != "cpu"
        return tensor if is_for_a_gpu else move_tensor(tensor, *args, **kwargs)

    def set_device(device: Any) -> None:
        current[0] = number_of(device)

    stand_ins = {
        "torch.cuda.is_available": lambda: True,
        "torch.cuda.device_count": lambda: CARDS,
        "torch.cuda.current_device": lambda: current[0],
        "torch.cuda.set_device": set_device,
        "torch.accelerator.is_available": lambda: True,
        "torch.accelerator.current_accelerator": lambda *_, **__: torch.device("cuda"),
        "torch.accelerator.set_device_index": set_device,
        "torch.distributed.init_process_group": lambda *_, **__: join("gloo"),
        "torch.Tensor.to": tensor_to,
        "torch.nn.Module.to": to,
        "torch.nn.Module.cuda": lambda _, device=None: stop_with(number_of(device)),
    }
    for name, stand_in in stand_ins.items():
        mock.patch(name, stand_in).start()
    register_module_forward_pre_hook(lambda *_: stop_with(None))
