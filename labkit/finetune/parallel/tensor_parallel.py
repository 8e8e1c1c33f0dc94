"""Load a model under transformers' tensor parallelism, and correct the gradients that it would get wrong."""

from __future__ import annotations

import os
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from transformers import DistributedConfig

from labkit.finetune.models import loading
from labkit.layout import Layout

_SUMMED_BY_TRANSFORMERS = "replicated_with_grad_allreduce"


def keep_accelerate_from_sharding() -> None:
    """Turn accelerate's FSDP off, because transformers shards the model itself. Call this before the ranks join."""
    os.environ["ACCELERATE_USE_FSDP"] = "false"


def load(source: str, layout: Layout, options: dict[str, Any], *, is_mixed: bool) -> Any:
    """Load the model, each rank reading only its own slices. `options` are those of `from_pretrained`."""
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
    """Return the norms that see only this rank's heads, such as q_norm. The TP group must sum their gradients.

    transformers sums `.grad` after each pass, and so sums the earlier passes of a step again. Under FSDP2 that does
    no harm, since each pass starts from an empty `.grad`. Without it, we sum each pass's own gradient instead.
    """
    config = loading.load_config(source, trust_remote_code=trust_remote_code)
    plan = config.base_model_tp_plan or {}
    return [f"model.{name}" for name, style in plan.items() if style == _SUMMED_BY_TRANSFORMERS]


def _summed(gradient: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    gradient = gradient.clone()  # a hook must not change its argument
    dist.all_reduce(gradient, group=group)
    return gradient


def average_split_adapters(model: Any) -> None:
    """Average the split adapters' gradients over the data-parallel ranks. Neither FSDP2 nor the Trainer does so."""
    group = _mesh_of(model)["fsdp"].get_group()

    @torch.no_grad()
    def average(parameter: Any) -> None:
        # The part from earlier passes is already equal on all ranks, so averaging it again does not change it.
        dist.all_reduce(parameter.grad.to_local(), dist.ReduceOp.AVG, group=group)

    for parameter in model.parameters():
        if parameter.requires_grad and isinstance(parameter, DTensor):
            parameter.register_post_accumulate_grad_hook(average)


def _mesh_of(model: Any) -> Any:
    """Return the device mesh that transformers has made. Private API: it is only in the attribute `_device_mesh`."""
    return model._device_mesh


def save_gathered(model: Any, folder: Any, state: dict[str, torch.Tensor]) -> None:
    """Save the gathered `state` from the main process alone. A split model would wait for the other ranks."""
    split = model.config.distributed_config
    model.config.distributed_config = None
    try:
        model.save_pretrained(folder, state_dict=state)
    finally:
        model.config.distributed_config = split
