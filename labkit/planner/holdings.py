"""What one rank really holds of each part of the model, under each library's own layout."""

from __future__ import annotations

from dataclasses import dataclass

from labkit.planner import adapters, textbook
from labkit.planner.setups import Setup
from labkit.planner.shapes import Layer, Shape

_SCALES = float(textbook.NF4_BYTES) - 0.5


@dataclass(frozen=True)
class Unit:
    """A part that is gathered and reduced as one: the embedding, a layer or the head. All in bytes, but `trained`."""

    weights: float  # at rest
    gradients: float  # once reduced
    optimizer: float
    trained: float  # the parameters that this rank updates
    gathered: float  # its weights made whole for computing; 0 where they are whole already
    raw_gradients: float  # as backward makes them, before they are reduced
    padding: float  # the part of those that exists only in the buffer which carries them
    dequantized: float  # its largest NF4 matrix, turned back into numbers for one product


def master_bytes(setup: Setup) -> int:
    """Of a weight as the optimizer updates it. DeepSpeed and PEFT keep fp32 even when asked for bf16."""
    return 2 if setup.precision == "bf16" and setup.method == "full" and not setup.deepspeed else 4


def unit(
    setup: Setup,
    params: float,
    *,
    experts: float = 0,
    linear: float = 0,
    adapter: float = 0,
    largest: int = 0,
    padding: float = 0,
) -> Unit:
    a, n, master = setup.compute_bytes, setup.group, master_bytes(setup)
    whole = params - experts + experts / setup.ep_size
    shard = (params - experts) / n + experts / max(n, setup.ep_size)
    spread = shard / whole if whole else 1 / n
    trained, frozen = (whole, 0) if setup.method == "full" else (adapter, whole)
    packed = linear * whole / params if setup.method == "qlora" and params else 0
    base = (frozen - packed) * a + packed / 2
    sharded = setup.fsdp or setup.stage == 3
    # PyTorch keeps one copy of a weight, in the optimizer's type. DeepSpeed computes with one and updates another.
    width = a if setup.deepspeed else master
    updated = trained * (spread if setup.strategy != "ddp" else 1)
    weights = (base + trained * width) * (spread if sharded else 1)
    gradients = width * (trained if setup.stage < 2 else updated)
    optimizer = updated * (textbook.moment_bytes(setup.optimizer, master) + 4 * (setup.deepspeed and a == 2))
    computing = a if setup.precision == "mixed" or setup.deepspeed else master
    if setup.offload:
        weights, gradients, optimizer, updated = weights * (not sharded), gradients * (setup.stage < 2), 0, 0
    return Unit(
        weights + packed * _SCALES,  # NF4's scales are not parameters, so nothing shards them
        gradients,
        optimizer,
        updated,
        gathered=(base + trained * computing) * sharded,
        raw_gradients=trained * computing * (setup.stage >= 2),
        padding=padding * computing * (setup.method == "full"),
        dequantized=largest * a * (setup.method == "qlora"),
    )


def padding(experts: int, setup: Setup) -> float:
    """FSDP2 cuts a tensor along its first dimension, and pads that to the number of ranks. Fused, it counts experts."""
    if not experts or setup.strategy not in ("fsdp2", "hsdp") or setup.expert_layout != "fused":
        return 1
    held, ranks = experts // setup.ep_size, max(1, setup.group // setup.ep_size)
    return -(-held // ranks) * ranks / held


def of_layer(layer: Layer, shape: Shape, setup: Setup) -> Unit:
    linear = [m for m in adapters.laid_out(layer, setup.expert_layout) if adapters.is_linear(m, setup)]
    adapted = adapters.in_layer(layer, setup)
    adapter = adapters.params(adapted) - adapters.params(adapted, "expert") * (1 - 1 / setup.ep_size)
    experts, padded = sum(m.params for m in layer.of("expert")), padding(layer.experts, setup)
    return unit(
        setup,
        layer.params + experts * (padded - 1),
        experts=experts * padded,
        padding=experts * (padded - 1) / setup.ep_size,
        linear=sum(m.params for m in linear),
        adapter=adapters.total(shape, setup) / shape.layers[0][1] if shape.bare else adapter,
        largest=max((m.inputs * m.outputs for m in linear), default=0),
    )
