"""The places where we reach past the libraries' public interfaces, all to run their GPU paths on CPU ranks.

The tests that compare each strategy with one process fail if one of these stops working.
"""

from __future__ import annotations

import os
from typing import Any


def prepare_deepspeed_for_cpu() -> None:
    """DeepSpeed would compile a shared-memory all-reduce: a minute, and a compiler. gloo gives the same sums."""
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    import deepspeed.ops

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def allow_fsdp_on_cpu(config: Any) -> None:
    """accelerate turns FSDP on only if it believes that it has GPUs; otherwise it silently runs DDP."""
    from accelerate import DistributedType, PartialState

    config.distributed_state.distributed_type = DistributedType.MULTI_GPU
    PartialState().distributed_type = DistributedType.MULTI_GPU


def unpin_offload(accelerator: Any) -> None:
    """Pinned memory is a CUDA notion."""
    policy = accelerator.state.fsdp_plugin.cpu_offload
    if hasattr(policy, "pin_memory"):
        policy.pin_memory = False


def shard_with_zero3(model: Any) -> None:
    """Inside a CPU rank: leave the model's weights as ZeRO-3 keeps them between uses."""
    prepare_deepspeed_for_cpu()
    import deepspeed

    deepspeed.zero.Init(
        module=model, config_dict_or_path={"train_micro_batch_size_per_gpu": 1}, dtype=next(model.parameters()).dtype
    )
