"""Keep a CPU rank's work on the CPU."""

from __future__ import annotations

import torch


def keep_fsdp_off_other_devices() -> None:
    """Private API: given no mesh, as accelerate gives it none, `fully_shard` makes one on torch's "accelerator".

    On a Mac that is MPS, which gloo cannot reach. Nothing hides MPS as CUDA_VISIBLE_DEVICES hides a card.
    """
    if torch._C._get_accelerator().type != "cpu":
        torch._C._get_accelerator = lambda check=False: torch.device("cpu")
