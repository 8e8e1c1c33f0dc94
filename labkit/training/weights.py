"""Count what a rank holds of a model, and put the whole of it together again, under any strategy."""

from __future__ import annotations

import contextlib
import hashlib
import math
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from labkit.training.adapters import shape_of


def _local(parameter: Any) -> torch.Tensor:
    if isinstance(parameter, DTensor):
        return parameter.to_local()
    return getattr(parameter, "ds_tensor", parameter)  # ZeRO-3's shard


def census(model: Any) -> dict[str, int]:
    """Parameters, counted from the tensors that are really there. A packed NF4 byte holds two."""
    packed = {id(module.weight) for module in model.modules() if type(module).__name__ == "Linear4bit"}
    counts = dict.fromkeys(["total", "trainable", "local", "local_bytes", "quantized", "local_quantized"], 0)
    for parameter in model.parameters():
        each = 2 * parameter.element_size() if id(parameter) in packed else 1
        whole, local = math.prod(shape_of(parameter)) * each, _local(parameter)
        counts["total"] += whole
        counts["trainable"] += whole * parameter.requires_grad
        counts["quantized"] += whole * (each > 1)
        counts["local"] += local.numel() * each
        counts["local_quantized"] += local.numel() * each * (each > 1)
        counts["local_bytes"] += local.nbytes
    return counts


def gather(model: Any, *, trainable_only: bool) -> tuple[dict[str, torch.Tensor], str]:
    """Every rank must call this. Rank 0 gets the state dict, and each gets a fingerprint of what it saw."""
    state: dict[str, Any] = {}
    digest, seen = hashlib.sha256(), {}
    leads = not dist.is_initialized() or dist.get_rank() == 0
    for name, tensor in model.state_dict(keep_vars=True).items():
        if trainable_only and not tensor.requires_grad:
            continue
        if id(tensor) not in seen:
            with _gathered(tensor):
                whole: Any = tensor.detach()
                if isinstance(whole, DTensor):
                    whole = cast(DTensor, whole.to(whole.device_mesh.device_type)).full_tensor()
                whole = whole.to("cpu", copy=True)
            digest.update(whole.flatten().view(torch.uint8).numpy())
            seen[id(tensor)] = (tensor, whole if leads else None)  # holding the tensor keeps its id its own
        if leads:
            state[name] = seen[id(tensor)][1]
    return state, digest.hexdigest()


def _gathered(tensor: Any) -> Any:
    if not hasattr(tensor, "ds_id"):
        return contextlib.nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(tensor)
