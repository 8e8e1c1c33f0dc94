"""Count and gather models that FSDP or DeepSpeed has sharded, and let those libraries run on CPU ranks."""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from labkit.finetune.models.adapters import full_shape
from labkit.finetune.models.quantized import packed_layers
from labkit.ranks.devices import keep_fsdp_off_other_devices
from labkit.ranks.launcher import is_main_process


@dataclass
class ParamCounts:
    total: int = 0
    trainable: int = 0
    quantized: int = 0
    local: int = 0  # on this rank
    local_quantized: int = 0
    local_bytes: int = 0


def count_params(model: torch.nn.Module) -> ParamCounts:
    """Count the parameters in the model's real tensors, so that a config that shards nothing is found out."""
    packed = {id(module.weight) for module in packed_layers(model).values()}
    counts = ParamCounts()
    for parameter in model.parameters():
        shard = _local_shard(parameter)
        total = math.prod(full_shape(parameter))
        local = shard.numel()
        if id(parameter) in packed:
            weights_per_element = 2 * parameter.element_size()  # NF4 packs two into each byte
            total = total * weights_per_element
            local = local * weights_per_element
            counts.quantized += total
            counts.local_quantized += local
        if parameter.requires_grad:
            counts.trainable += total
        counts.total += total
        counts.local += local
        counts.local_bytes += shard.nbytes
    return counts


def bytes_of_real_weights(model: torch.nn.Module) -> int:
    """Return the bytes of the weights that this rank holds. Weights on the meta device take none."""
    return sum(_local_shard(parameter).nbytes for parameter in model.parameters() if not parameter.is_meta)


def trained_weights_are_finite(model: torch.nn.Module) -> bool:
    """Return whether this rank's shards of the trained weights are all finite."""
    shards = (_local_shard(parameter) for parameter in model.parameters() if parameter.requires_grad)
    return all(bool(torch.isfinite(shard).all()) for shard in shards)


def reshard(model: torch.nn.Module) -> None:
    """Free the weights that FSDP2 has gathered. It keeps them after a forward pass that has no backward pass."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def _local_shard(parameter: torch.Tensor) -> torch.Tensor:
    """Return this rank's part of a parameter. Private API: ZeRO-3 keeps it in the attribute `ds_tensor`."""
    if isinstance(parameter, DTensor):
        return parameter.to_local()
    return getattr(parameter, "ds_tensor", parameter)


def gather_state_dict(model: torch.nn.Module, *, trainable_only: bool) -> tuple[dict[str, torch.Tensor], str]:
    """Return the whole state dict (on the main process) and a hash of it (on each rank). Every rank must call this.

    torch.distributed.checkpoint's `get_model_state_dict` gathers too, but not ZeRO-3's shards, and it shows the other
    ranks nothing, so they could not prove that their replicas agree.
    """
    state: dict[str, Any] = {}
    fingerprint = hashlib.sha256()
    first_name_of: dict[int, str] = {}  # a tied weight has two names, and is gathered once
    for name, tensor in model.state_dict(keep_vars=True).items():
        if trainable_only and not tensor.requires_grad:
            continue
        first_name = first_name_of.setdefault(id(tensor), name)
        if first_name == name:
            full = _gather_to_cpu(tensor)
            fingerprint.update(full.flatten().view(torch.uint8).numpy().data)
            if is_main_process():
                state[name] = full
        elif is_main_process():
            state[name] = state[first_name]
    return state, fingerprint.hexdigest()


def _gather_to_cpu(tensor: torch.Tensor) -> torch.Tensor:
    with gathered(tensor) as whole:
        return whole.to("cpu", copy=True)


@contextlib.contextmanager
def gathered(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield the whole of a tensor that may be sharded. Every rank must call this."""
    with _gathered_by_zero3(tensor):
        tensor = tensor.detach()
        if isinstance(tensor, DTensor):
            on_device = cast(DTensor, tensor.to(tensor.device_mesh.device_type))  # it may have been offloaded
            tensor = on_device.full_tensor()
        yield tensor


def _gathered_by_zero3(tensor: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    """Gather the tensor if ZeRO-3 manages it. Private API: only `ds_id` tells that without importing DeepSpeed."""
    if not hasattr(tensor, "ds_id"):
        return contextlib.nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(tensor)


# On CPU ranks


def prepare_deepspeed_for_cpu() -> None:
    """Let DeepSpeed start quickly on CPU ranks, and accept fp16 there.

    Private API: it would compile a shared-memory all-reduce, which takes a minute, though gloo gives the same sums. It
    also refuses fp16 on a CPU without fp16 instructions, where torch is slower but still correct.
    """
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    import deepspeed.ops

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.get_accelerator().is_fp16_supported = lambda: True


def allow_fsdp_on_cpu(training_arguments: Any) -> None:
    """Make accelerate believe that it has GPUs. Private API: otherwise it silently runs DDP in place of FSDP."""
    from accelerate import DistributedType, PartialState

    keep_fsdp_off_other_devices()
    training_arguments.distributed_state.distributed_type = DistributedType.MULTI_GPU
    PartialState().distributed_type = DistributedType.MULTI_GPU


def scale_loss_on_cpu(accelerator: Any) -> None:
    """Turn on autocast and loss scaling for fp16. Private API: on a CPU, accelerate silently leaves out both."""
    accelerator.native_amp = True
    accelerator.scaler = torch.amp.GradScaler("cpu")


def unpin_offload(accelerator: Any) -> None:
    """Keep FSDP's offload from pinning memory, which needs CUDA."""
    policy = accelerator.state.fsdp_plugin.cpu_offload
    if hasattr(policy, "pin_memory"):
        policy.pin_memory = False


def shard_with_zero3(model: torch.nn.Module) -> None:
    """Shard the model's weights as ZeRO-3 keeps them between uses. Call this inside a CPU rank."""
    prepare_deepspeed_for_cpu()
    import deepspeed

    deepspeed.zero.Init(
        module=model, config_dict_or_path={"train_micro_batch_size_per_gpu": 1}, dtype=next(model.parameters()).dtype
    )
