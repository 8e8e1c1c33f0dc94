"""Tensor parallelism is transformers' own. This loads a model under it, and mends the gradients that it would get wrong."""

from __future__ import annotations

import os
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from transformers import AutoConfig, DistributedConfig

from labkit.finetune.models import loading
from labkit.layout import Layout

_SUMMED_BY_TRANSFORMERS = "replicated_with_grad_allreduce"


def keep_accelerate_from_sharding() -> None:
    """transformers splits and shards the model as it loads, so accelerate's FSDP must stay out. Call it before the ranks join."""
    os.environ["ACCELERATE_USE_FSDP"] = "false"


def load(source: str, layout: Layout, options: dict[str, Any], *, is_mixed: bool) -> Any:
    """Each rank reads only its own slices. `options` are those of `from_pretrained`."""
    per_head_norms = [] if layout.uses_fsdp else _per_head_norms(source, options["trust_remote_code"])
    split = DistributedConfig(
        tp_size=layout.tp_size,
        fsdp_size=layout.shards,
        fsdp_mixed_precision=is_mixed,
        tp_plan=dict.fromkeys(per_head_norms, "replicate") or None,
    )
    model = loading.load_base(source, distributed_config=split, **options)
    leaves = tuple(name.rpartition(".")[2] for name in per_head_norms)
    group = _mesh_of(model)["tp"].get_group()
    for name, module in model.named_modules():
        if name.endswith(leaves):
            module.weight.register_hook(lambda gradient: _summed(gradient, group))
    return model


def _per_head_norms(source: str, trust_remote_code: bool) -> list[str]:
    """Those that see only this rank's heads, such as Qwen3's q_norm, and whose gradients must be summed over the TP group.

    transformers sums `.grad` after each pass, and so sums the earlier passes of a step again. Under FSDP2 that does
    no harm, since each pass starts from an empty `.grad`. Without it, we sum each pass's own gradient instead.
    """
    with loading.explaining_errors(source):
        config = AutoConfig.from_pretrained(
            source, trust_remote_code=trust_remote_code, local_files_only=loading.is_cached(source)
        )
    plan = config.base_model_tp_plan or {}
    return [f"model.{name}" for name, style in plan.items() if style == _SUMMED_BY_TRANSFORMERS]


def _summed(gradient: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    gradient = gradient.clone()  # a hook must not change its argument
    dist.all_reduce(gradient, group=group)
    return gradient


def average_split_adapters(model: Any) -> None:
    """Over the data-parallel ranks. FSDP2 does not know the adapters, and the Trainer averages only the unsplit ones."""
    group = _mesh_of(model)["fsdp"].get_group()

    @torch.no_grad()
    def average(parameter: Any) -> None:
        dist.all_reduce(parameter.grad.to_local(), dist.ReduceOp.AVG, group=group)  # earlier passes are unchanged by it

    for parameter in model.parameters():
        if parameter.requires_grad and isinstance(parameter, DTensor):
            parameter.register_post_accumulate_grad_hook(average)


def _mesh_of(model: Any) -> Any:
    """Private API: transformers makes the mesh, and keeps it in the attribute `_device_mesh`."""
    return model._device_mesh


def save_gathered(model: Any, folder: Any, state: dict[str, torch.Tensor]) -> None:
    """On the main process alone. A model that knows itself to be split would wait for the other ranks."""
    split = model.config.distributed_config
    model.config.distributed_config = None
    try:
        model.save_pretrained(folder, state_dict=state)
    finally:
        model.config.distributed_config = split
