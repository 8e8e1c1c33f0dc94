"""The DP x EP mesh. Each row is an EP group of neighbouring ranks, and holds every expert once."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from labkit.errors import UserError


@dataclass(frozen=True)
class Mesh:
    rank: int = 0
    world_size: int = 1
    ep_size: int = 1
    ep_group: Any = None  # the ranks with which this one exchanges tokens
    dp_group: Any = None  # the ranks that hold the same experts as this one

    @property
    def dp_size(self) -> int:
        return self.world_size // self.ep_size

    def own_experts(self, experts: int) -> range:
        each = experts // self.ep_size
        return range(self.rank % self.ep_size * each, (self.rank % self.ep_size + 1) * each)


def require_divisible(world_size: int, ep_size: int, experts: int) -> None:
    for count, what in ((world_size, "ranks"), (experts, "experts")):
        if count % ep_size:
            raise UserError(f"--ep-size {ep_size} does not divide the {count} {what}.")


def build(device_type: str, ep_size: int) -> Mesh:
    if not dist.is_initialized():
        return Mesh()
    world_size = dist.get_world_size()
    grid = dist.init_device_mesh(device_type, (world_size // ep_size, ep_size), mesh_dim_names=("dp", "ep"))
    return Mesh(dist.get_rank(), world_size, ep_size, grid.get_group("ep"), grid.get_group("dp"))
