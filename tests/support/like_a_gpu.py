"""A trainer, under the faults that two of CUDA's kernels have and the CPU's do not. $TRAINER names it."""

import os
import runpy

import torch
import torch.nn.functional as F

from labkit.labs.common.checks.adapter_runs import rewrite_nans_as_cuda_does

multiply = F.grouped_mm


def multiply_leaving_garbage(rows, weights, *, offs):
    """The gradient of an expert with no rows is whatever the memory held (pytorch#172439)."""
    if weights.requires_grad and torch.is_grad_enabled():
        is_empty = offs.diff(prepend=offs.new_zeros(1)) == 0
        weights = weights.view_as(weights)
        weights.register_hook(lambda gradient: gradient.masked_fill(is_empty[:, None, None], 7.0))
        if is_empty.any():
            open("had-an-empty-expert", "w").close()
    return multiply(rows, weights, offs=offs)


rewrite_nans_as_cuda_does()
F.grouped_mm = multiply_leaving_garbage
if os.environ.get("AS_TORCH_2_11"):
    from labkit.finetune.parallel import packed_codes

    packed_codes.FSDP2_SHARDS_INTEGERS = False
    if os.environ["AS_TORCH_2_11"] == "unguarded":
        packed_codes.copy_floats_as_bytes = lambda: None
runpy.run_module(os.environ.get("TRAINER", "labkit.sft"), run_name="__main__")
