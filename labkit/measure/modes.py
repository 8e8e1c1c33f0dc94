"""Each of PyTorch's ways to train one model on several ranks."""

from __future__ import annotations

import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

# mode: the planner's options for it
MODES: dict[str, dict[str, Any]] = {
    "ddp": {"strategy": "ddp"},
    "zero-optimizer": {"strategy": "zero1"},
    **{f"fsdp1-grad-op-{when}": {"strategy": "fsdp1", "reshard": False} for when in ("pre", "post", "none")},
    **{f"fsdp1-full-{when}": {"strategy": "fsdp1"} for when in ("pre", "post", "none")},
    "fsdp2-no-reshard": {"strategy": "fsdp2", "reshard": False},
    "fsdp2": {"strategy": "fsdp2"},
    "hsdp": {"strategy": "hsdp"},
}


def wrap(model: nn.Sequential, mode: str, device: torch.device, group: int) -> tuple[nn.Module, Any]:
    """The model to call, and its optimizer. `group` is HSDP's."""
    from torch.distributed import fsdp
    from torch.distributed.optim import ZeroRedundancyOptimizer

    reshard, wrapped = MODES[mode].get("reshard", True), model
    if mode.startswith("fsdp1"):
        prefetch = {
            "pre": fsdp.BackwardPrefetch.BACKWARD_PRE,
            "post": fsdp.BackwardPrefetch.BACKWARD_POST,
            "none": None,
        }
        with warnings.catch_warnings(action="ignore"):  # that it is deprecated
            return _with_adamw(
                fsdp.FullyShardedDataParallel(
                    model,
                    sharding_strategy=fsdp.ShardingStrategy.FULL_SHARD
                    if reshard
                    else fsdp.ShardingStrategy.SHARD_GRAD_OP,
                    auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy([nn.Linear]),
                    backward_prefetch=prefetch[mode.rpartition("-")[2]],
                    device_id=device,
                )
            )
    if mode in ("ddp", "zero-optimizer"):
        ddp = nn.parallel.DistributedDataParallel(model)
        return (
            _with_adamw(ddp) if mode == "ddp" else (ddp, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW))
        )
    shape, names = (dist.get_world_size() // group, group), ("replicate", "shard")
    mesh = (
        dist.init_device_mesh(device.type, shape, mesh_dim_names=names)
        if mode == "hsdp"
        else dist.init_device_mesh(device.type, (dist.get_world_size(),))
    )
    for layer in model:
        fsdp.fully_shard(layer, mesh=mesh, reshard_after_forward=reshard)
    fsdp.fully_shard(wrapped, mesh=mesh)
    return _with_adamw(wrapped)


def _with_adamw(model: nn.Module) -> tuple[nn.Module, Any]:
    return model, torch.optim.AdamW(model.parameters())
