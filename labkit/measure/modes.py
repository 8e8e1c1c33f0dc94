"""Each of PyTorch's ways to train one model on several ranks."""

from __future__ import annotations

import warnings
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn

from labkit.layout import Layout


@dataclass(frozen=True)
class Mode:
    preset: str
    reshard: bool = True
    prefetch: str | None = None  # FSDP1: when backward gathers the next layer

    def layout(self, world_size: int) -> Layout:
        return Layout.preset(self.preset, world_size, reshard=self.reshard)


MODES = {
    "ddp": Mode("ddp"),
    "zero-optimizer": Mode("zero1"),  # PyTorch's own stage 1, which holds what DeepSpeed's does
    "fsdp1-grad-op-pre": Mode("fsdp1", reshard=False, prefetch="BACKWARD_PRE"),
    "fsdp1-grad-op-post": Mode("fsdp1", reshard=False, prefetch="BACKWARD_POST"),
    "fsdp1-grad-op-none": Mode("fsdp1", reshard=False),
    "fsdp1-full-pre": Mode("fsdp1", prefetch="BACKWARD_PRE"),
    "fsdp1-full-post": Mode("fsdp1", prefetch="BACKWARD_POST"),
    "fsdp1-full-none": Mode("fsdp1"),
    "fsdp2-no-reshard": Mode("fsdp2", reshard=False),
    "fsdp2": Mode("fsdp2"),
    "hsdp": Mode("hsdp"),
}


def wrap(model: nn.Sequential, mode: Mode, device: torch.device) -> tuple[nn.Module, torch.optim.Optimizer]:
    """Wrap the model for this mode, inside a rank. Return the model to call, and its optimizer."""
    from torch.distributed.optim import ZeroRedundancyOptimizer

    layout = mode.layout(dist.get_world_size())
    if layout.engine == "fsdp1":
        wrapped = _fsdp1(model, layout, mode.prefetch, device)
    elif layout.engine == "fsdp2":
        wrapped = _fsdp2(model, layout, device)
    else:
        wrapped = nn.parallel.DistributedDataParallel(model)
    if layout.stage == 1:
        return wrapped, ZeroRedundancyOptimizer(wrapped.parameters(), torch.optim.AdamW)
    return wrapped, torch.optim.AdamW(wrapped.parameters())


def _fsdp1(model: nn.Sequential, layout: Layout, prefetch: str | None, device: torch.device) -> nn.Module:
    from torch.distributed import fsdp

    strategy = "SHARD_GRAD_OP" if layout.keeps_weights_gathered else "FULL_SHARD"
    with warnings.catch_warnings(action="ignore"):  # that it is deprecated
        return fsdp.FullyShardedDataParallel(
            model,
            sharding_strategy=fsdp.ShardingStrategy[strategy],
            auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy([nn.Linear]),
            backward_prefetch=fsdp.BackwardPrefetch[prefetch] if prefetch else None,
            device_id=device,
        )


def _fsdp2(model: nn.Sequential, layout: Layout, device: torch.device) -> nn.Module:
    from torch.distributed.fsdp import fully_shard

    if layout.is_hybrid:
        mesh = dist.init_device_mesh(
            device.type, (layout.replicas, layout.shards), mesh_dim_names=("replicate", "shard")
        )
    else:
        mesh = dist.init_device_mesh(device.type, (layout.shards,))
    for layer in model:
        fully_shard(layer, mesh=mesh, reshard_after_forward=not layout.keeps_weights_gathered)
    fully_shard(model, mesh=mesh)
    return model
