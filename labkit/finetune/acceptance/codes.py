"""The part `codes`: QLoRA's 4-bit codes must come out of FSDP2's all-gather exactly as they went in."""

from __future__ import annotations

from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from labkit.finetune import trace
from labkit.finetune.acceptance.checks import IN_16_BITS, Check, Finding, Measure, Skipped, compare_curves
from labkit.finetune.acceptance.rig import Rig, own_device, require
from labkit.finetune.parallel import packed_codes


def checks(rig: Rig) -> list[Check]:
    found = []
    for precision, dtype in {"mixed": torch.bfloat16, "fp16": torch.float16}.items():
        found.append(Check(f"FSDP2 copies all 65,536 bit patterns, {precision}", partial(_patterns, rig, dtype)))
        found.append(Check(f"QLoRA gathers the base that it quantized, {precision}", partial(_base, rig, precision)))
    return found


class _Codes(nn.Module):
    """A frozen weight with one row for each of two ranks. Each row has every pattern of 16 bits."""

    def __init__(self, storage: torch.dtype) -> None:
        super().__init__()
        self.patterns = torch.arange(-(2**15), 2**15).to(torch.int16)  # [65536]
        rows = self.patterns.repeat(2, 1).view(storage).to(own_device())
        self.weight = nn.Parameter(rows, requires_grad=False)

    def forward(self) -> torch.Tensor:
        """Count the patterns that differ in rank 0's row. By now FSDP2 has gathered the weight."""
        gathered = self.weight.data[0].to("cpu", copy=True).view(torch.int16)
        return (gathered != self.patterns).sum()


def changed_patterns(storage: torch.dtype, compute_dtype: torch.dtype) -> int:
    """Count the patterns that FSDP2 changes. A world of one would copy nothing, so this rank has a fake neighbour."""
    with trace.fake_ranks(2):
        codes = _Codes(storage)
        mesh = dist.init_device_mesh(own_device().type, (2,))
        fully_shard(codes, mesh=mesh, mp_policy=MixedPrecisionPolicy(compute_dtype))
        return int(codes())


def _as_floats_and_as_labkit_does(dtype: torch.dtype) -> tuple[int, int]:
    as_floats = changed_patterns(dtype, dtype)
    if packed_codes.FSDP2_SHARDS_INTEGERS:
        return as_floats, changed_patterns(torch.uint8, dtype)
    packed_codes.copy_floats_as_bytes()
    return as_floats, changed_patterns(dtype, dtype)


def _patterns(rig: Rig, dtype: torch.dtype) -> Finding:
    as_floats, as_labkit_does = rig.call(_as_floats_and_as_labkit_does, dtype)
    return Finding([Measure("changed patterns", as_labkit_does, 0)], {"changed_if_stored_as_floats": as_floats})


def _base(rig: Rig, precision: str) -> Finding:
    """Train on two ranks. The trainer compares each gathered layer with its checksum, and stops if they differ."""
    require("bitsandbytes")
    if precision == "mixed" and not rig.has_bf16:
        raise Skipped("this card has no bf16")
    _, report = rig.train("--variant", "qlora", "--precision", precision, strategy="fsdp2", ranks=2)
    quantization = report["quantization"]
    if not quantization["sharded"]:
        raise RuntimeError("The quantized weights were not sharded, so nothing was gathered.")
    measures = [Measure("layers that were not compared", quantization["unchecked_layers"], 0)]
    measures += compare_curves(report, rig.reference("--variant", "qlora"), IN_16_BITS)
    return Finding(measures, {"storage": quantization["storage"]})
