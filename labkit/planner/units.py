"""Count what one rank really holds of each part of the model, as each library lays it out."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from labkit.planner import adapters, textbook
from labkit.planner.setups import Setup
from labkit.planner.shapes import Layer, Shape
from labkit.planner.textbook import BF16, FP32
from labkit.traits import Quantization


@dataclass(frozen=True)
class Unit:
    """A part that is gathered and reduced as one: the embedding, a layer or the head. All but `updated` are bytes."""

    weights: float  # at rest
    gradients: float  # once reduced
    optimizer: float
    updated: float  # the parameters that this rank's optimizer updates on the card
    gathered: float  # its weights, gathered for computing; 0 where they are not sharded
    unreduced: float  # its gradients as backward makes them, at full size; 0 where they are not sharded
    padding: float  # the part of `unreduced` that exists only in the buffer which carries them
    dequantized: float  # its largest NF4 matrix, dequantized for one product


def master_bytes(setup: Setup) -> int:
    """Return the bytes of the weight that the optimizer updates. DeepSpeed and PEFT keep fp32 even when asked for bf16."""
    if setup.precision == "bf16" and setup.trains_base and not setup.layout.uses_deepspeed:
        return BF16
    return FP32


def stored_bytes(setup: Setup) -> int:
    """Return the bytes of a trained weight between steps, and also of its reduced gradient."""
    return setup.compute_bytes if setup.layout.uses_deepspeed else master_bytes(setup)


def _gathered_bytes(setup: Setup) -> int:
    """Return the bytes of a trained weight as its layer gets it, and also of the gradient that the layer returns."""
    if setup.is_mixed:
        return setup.compute_bytes  # cast before it is sent
    return stored_bytes(setup)


def _optimizer_bytes(setup: Setup) -> int:
    """Return the bytes of the optimizer's state for one updated parameter."""
    moments = textbook.moment_bytes(setup.optimizer, master_bytes(setup))
    layout = setup.layout
    if layout.uses_deepspeed and not (layout.stage == 3 and setup.precision == "fp32"):
        # DeepSpeed updates a second copy of each weight. Only ZeRO-3 skips that copy if the weight is already in fp32.
        return moments + FP32
    return moments


def unit(
    setup: Setup,
    params: float,
    *,
    experts: float = 0,
    packed_as: Quantization | None = None,
    linear: float = 0,
    adapter: float = 0,
    largest: int = 0,
    padding: float = 0,
) -> Unit:
    """Return one rank's memory for a part of the model. Each argument that is a number counts parameters.

    Of all its `params`, `experts` are spread by expert parallelism, `linear` can be quantized, and `padding` are
    FSDP2's filler. `largest` is the size of its largest linear layer, and `adapter` is the size of its adapters.
    """
    layout = setup.layout
    if adapter and layout.engine == "fsdp2" and layout.tp_size > 1:
        base = unit(
            setup, params, experts=experts, packed_as=packed_as, linear=linear, largest=largest, padding=padding
        )
        return _with_whole_adapter(base, adapter, setup)
    unsharded = params - experts + experts / layout.ep_size  # all that this rank computes with
    shard = (params - experts) / layout.state_shards + experts / max(layout.state_shards, layout.ep_size)
    share = shard / unsharded if unsharded else 1 / layout.state_shards

    trained = unsharded if setup.trains_base else adapter
    frozen = 0.0 if setup.trains_base else unsharded
    quantized = codes = scales = 0.0
    if packed_as and params:
        quantized = linear * unsharded / params
        codes = quantized * packed_as.bits / 8
        scales = quantized * float(packed_as.scale_bits) / 8
    frozen_bytes = (frozen - quantized) * setup.compute_bytes + codes

    weights = frozen_bytes + trained * stored_bytes(setup)
    gathered = 0.0
    if layout.shards_weights:
        weights = 0 if layout.offload else weights * share
        gathered = frozen_bytes + trained * _gathered_bytes(setup)
    weights += scales  # they are not parameters, so nothing shards or offloads them

    updated = 0 if layout.offload else trained * share
    if layout.stage >= 2:
        gradients = updated * stored_bytes(setup)
        unreduced = trained * _gathered_bytes(setup)
    else:
        gradients = trained * stored_bytes(setup)
        unreduced = 0

    return Unit(
        weights=weights,
        gradients=gradients,
        optimizer=updated * _optimizer_bytes(setup),
        updated=updated,
        gathered=gathered,
        unreduced=unreduced,
        padding=padding * _gathered_bytes(setup) if setup.trains_base else 0,
        dequantized=largest * setup.compute_bytes if packed_as else 0,
    )


def _with_whole_adapter(base: Unit, adapter: float, setup: Setup) -> Unit:
    """Add an unsharded adapter. Under tensor parallelism, FSDP2 shards the base before PEFT adds the adapters."""
    size = adapter * FP32
    return replace(
        base, weights=base.weights + size, gradients=size, optimizer=adapter * _optimizer_bytes(setup), updated=adapter
    )


def padding_factor(experts: int, setup: Setup) -> float:
    """Return by how much FSDP2 enlarges fused experts. It pads a tensor's first dimension to a multiple of the ranks.

    Fused experts are one tensor, [experts, outputs, inputs], so 8 experts on 64 ranks become 8 times as large.
    """
    layout = setup.layout
    if not experts or layout.engine != "fsdp2" or setup.expert_layout != "fused":
        return 1
    local_experts = experts // layout.ep_size
    ranks = max(1, layout.state_shards // layout.ep_size)
    return math.ceil(local_experts / ranks) * ranks / local_experts


def of_layer(layer: Layer, shape: Shape, setup: Setup) -> Unit:
    ep_size = setup.layout.ep_size
    linear = [m for m in adapters.laid_out(layer, setup.expert_layout) if adapters.is_linear(m, setup)]
    if shape.bare:
        adapter = adapters.total(shape, setup) / shape.depth
    else:
        adapted = adapters.in_layer(layer, setup)
        on_other_ranks = adapters.params(adapted, "expert") * (1 - 1 / ep_size)
        adapter = adapters.params(adapted) - on_other_ranks
    experts = sum(m.params for m in layer.of("expert"))
    factor = padding_factor(layer.experts, setup)
    filler = experts * (factor - 1)
    return unit(
        setup,
        layer.params + filler,
        experts=experts * factor,
        padding=filler / ep_size,
        packed_as=textbook.quantization(shape, setup),
        linear=sum(m.params for m in linear),
        adapter=adapter,
        largest=max((m.inputs * m.outputs for m in linear), default=0),
    )
