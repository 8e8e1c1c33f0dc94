"""Keep QLoRA's 4-bit codes exact while they are sharded and gathered, and prove that they are.

Codes that are stored in a floating-point tensor are at risk. Some of their bit patterns read as NaN, and the CUDA kernel
with which FSDP2 fills its all-gather's buffer writes every NaN as the same one (pytorch#159333). So under FSDP2 the
codes are stored as bytes. ZeRO-3 and FSDP1 need floats, and copy them with kernels that keep every bit.
"""

from __future__ import annotations

import functools
import zlib
from typing import Any

import torch

from labkit.errors import UserError
from labkit.finetune.models import quantized
from labkit.ranks.api import all_gather_object
from labkit.ranks.launcher import is_main_process

FSDP2_SHARDS_INTEGERS = torch.__version__ >= "2.13"  # torch compares its version by its numbers


@functools.cache
def copy_floats_as_bytes() -> None:
    """Have FSDP2 copy floats as bytes, for a torch that shards only floats. Private API: `torch._foreach_copy_`."""
    copy = torch._foreach_copy_

    def copy_exactly(targets: Any, sources: Any, *others: Any, **options: Any) -> Any:
        pairs = zip(targets, sources, strict=True)
        if all(target.dtype == source.dtype and target.dim() == source.dim() == 1 for target, source in pairs):
            targets = [target.view(torch.uint8) for target in targets]
            sources = [source.view(torch.uint8) for source in sources]
        return copy(targets, sources, *others, **options)

    torch._foreach_copy_ = copy_exactly  # type: ignore[assignment]


def checksum(layer: Any) -> int:
    # NumPy must get a copy: torch cannot free memory that NumPy has seen, and FSDP frees what it has gathered.
    codes = layer.weight.data.flatten().view(torch.uint8).to("cpu", copy=True)
    return zlib.crc32(codes.numpy().data)


class Checksums:
    """The checksums of the quantized layers, as rank 0 loaded them. Every rank must make one, before any sharding."""

    def __init__(self, model: Any) -> None:
        self.layers = quantized.packed_layers(model)
        own = {name: checksum(layer) for name, layer in self.layers.items()} if is_main_process() else {}
        self.wanted = all_gather_object(own)[0]
        self.hooks: dict[str, Any] = {}

    def compare_at_first_use(self) -> None:
        """Check each layer when it is first used. Call this after the engine has added its hooks, which gather it."""
        for name, layer in self.layers.items():
            self.hooks[name] = layer.register_forward_pre_hook(functools.partial(self._compare, name))

    def _compare(self, name: str, layer: Any, _: Any) -> None:
        self.hooks.pop(name).remove()
        if checksum(layer) != self.wanted[name]:
            raise UserError(
                f"Sharding has changed the 4-bit weights of {name}, so the run would train on another model: "
                "launch it with a config that `labkit configs` writes, or with DDP."
            )
