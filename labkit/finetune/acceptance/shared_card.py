"""Run a trainer's ranks on one card. NCCL refuses that, so they use gloo, which copies each message through the host.

accelerate launch --config_file fsdp2.yaml -m labkit.finetune.acceptance.shared_card labkit.sft ...
"""

from __future__ import annotations

import os
import runpy
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed import init_process_group
from torch.distributed.tensor import Shard, distribute_tensor

from labkit.finetune.acceptance.rig import GLOO_LACKS, own_device
from labkit.ranks import launcher


def _try_collectives(device: torch.device, *, for_fsdp: bool) -> None:
    """Run each collective that the trainer will need. gloo does not have all of them for tensors on a card."""
    world_size = dist.get_world_size()
    whole = torch.ones(world_size, device=device)
    dist.all_reduce(whole)
    dist.broadcast(whole, src=0)
    dist.all_gather_into_tensor(whole, whole[:1].clone())
    if for_fsdp:
        dist.reduce_scatter_tensor(whole[:1].clone(), whole, dist.ReduceOp.AVG)
        mesh = dist.init_device_mesh(device.type, (world_size,))
        distribute_tensor(whole, mesh, [Shard(0)]).full_tensor().cpu()


def _join_on_gloo(*_: Any, **__: Any) -> None:
    """Start the process group on gloo, whichever backend the trainer has asked for."""
    device = own_device()
    # With the plain name "gloo", a device mesh would start NCCL for its tensors on the card.
    init_process_group("cpu:gloo,cuda:gloo" if device.type == "cuda" else "gloo")
    try:
        _try_collectives(device, for_fsdp=launcher.flag("ACCELERATE_USE_FSDP"))
    except RuntimeError as error:
        Path(GLOO_LACKS).write_text(str(error).partition("\n")[0])
        raise


def main() -> None:
    trainer = sys.argv.pop(1)
    os.environ["LOCAL_RANK"] = "0"  # every library takes this as the number of the rank's card
    with mock.patch.object(dist, "init_process_group", _join_on_gloo):
        runpy.run_module(trainer, run_name="__main__")


if __name__ == "__main__":
    main()
