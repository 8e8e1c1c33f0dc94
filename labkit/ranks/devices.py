"""Keep a CPU rank's work on the CPU."""

from __future__ import annotations

import torch


def keep_fsdp_off_other_devices() -> None:
    """Make FSDP2 build its default device mesh on the CPU.

    Private API: accelerate passes no mesh, so `fully_shard` builds one on torch's "accelerator". On a Mac that is MPS,
    which gloo cannot reach. No environment variable hides MPS, as CUDA_VISIBLE_DEVICES hides a GPU.
    """
    if torch._C._get_accelerator().type != "cpu":
        torch._C._get_accelerator = lambda check=False: torch.device("cpu")
