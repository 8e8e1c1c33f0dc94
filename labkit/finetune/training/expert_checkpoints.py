"""Read a checkpoint of `labkit.expert_sft` into transformers' own model, on any machine.

Each EP rank stored its experts as its kernel lays them out. They are read by their names, and not through the kernel,
because Transformer Engine's kernels need a GPU.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from labkit.finetune.parallel import kernels
from labkit.finetune.training import format_v1

Reader = Callable[[dict[str, torch.Tensor]], None]  # fills each tensor from the weight of its name


@torch.no_grad()
def fill(model: Any, checkpoint: Path, seal: dict[str, Any]) -> None:
    read = _reader(checkpoint, seal)
    parameters = {name: parameter.detach() for name, parameter in model.named_parameters()}
    if seal["experts"] == "hf":
        read(parameters)
        return
    read({name: parameter for name, parameter in parameters.items() if ".experts." not in name})
    for name, block in model.named_modules():
        if name.endswith(".experts"):
            # [experts, 2 * inner, hidden] and [experts, hidden, inner], cut into each EP rank's experts
            parts = zip(block.gate_up_proj.chunk(seal["ep_size"]), block.down_proj.chunk(seal["ep_size"]), strict=True)
            for ep_rank, (gate_up, down) in enumerate(parts):
                _fill_experts(read, f"ep_rank_{ep_rank}.{name}.kernel", gate_up, down, seal)


def _fill_experts(read: Reader, kernel: str, gate_up: torch.Tensor, down: torch.Tensor, seal: dict[str, Any]) -> None:
    is_stacked = seal["experts"] == "grouped" and seal["precision"] != "mxfp8"  # emulation goes expert by expert
    for matrix, weights in (("gate_up", gate_up), ("down", down)):
        if is_stacked:
            read({f"{kernel}.{matrix}": weights.mT})
        elif seal["experts"] in ("te-grouped", "te-fused"):
            read({f"{kernel}.{matrix}.weight{expert}": weight for expert, weight in enumerate(weights)})
        else:
            read({f"{kernel}.{matrix}.{expert}.weight": weight for expert, weight in enumerate(weights)})
    if seal["experts"] == "te-fused":
        for weight in gate_up:
            weight.copy_(kernels.deinterleave(weight, kernels.FUSED_INTERLEAVING).clone())


def _reader(checkpoint: Path, seal: dict[str, Any]) -> Reader:
    stored = format_v1.expert_weights(checkpoint, seal["ep_size"]) if seal["format_version"] == 1 else None

    def read(tensors: dict[str, torch.Tensor]) -> None:
        if stored is None:
            dcp.load({name: {"weight": t} for name, t in tensors.items()}, checkpoint_id=checkpoint, no_dist=True)
            return
        for name, tensor in tensors.items():
            tensor.copy_(stored[name])

    return read
