"""Read a checkpoint of `labkit.expert_sft` into transformers' own model, on any machine.

Each EP rank stored its experts in its kernel's layout. This module reads those weights by name and never builds the
kernel, because Transformer Engine's kernels need a GPU.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from labkit.finetune.parallel import kernels
from labkit.finetune.training.checkpoints import Checkpoint

Reader = Callable[[dict[str, torch.Tensor]], None]  # fills each tensor from the stored weight that has its name


@torch.no_grad()
def fill(model: Any, checkpoint: Checkpoint) -> None:
    """Replace the model's weights with the checkpoint's."""

    def read(tensors: dict[str, torch.Tensor]) -> None:
        checkpoint.load_tensors({name: {"weight": tensor} for name, tensor in tensors.items()})

    seal = checkpoint.seal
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
    """Fill one EP rank's experts in one layer. `kernel` is the start of their stored names."""
    is_stacked = seal["experts"] == "grouped" and seal["precision"] != "mxfp8"  # emulated MXFP8 uses a loop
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
