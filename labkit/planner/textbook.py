"""Layer 1: model states as the ZeRO paper counts them (Rajbhandari et al., 2020), in exact fractions; and traffic."""

from __future__ import annotations

from fractions import Fraction

from labkit.layout import Layout
from labkit.planner import adapters
from labkit.planner.setups import Setup
from labkit.planner.shapes import Shape
from labkit.rules import NF4, Quantization

BF16, FP32 = 2, 4  # bytes of one value
SHARDED_FROM_STAGE = {"weights": 3, "gradients": 2, "optimizer": 1}


def moment_bytes(optimizer: str, width: int) -> int:
    """The optimizer's running averages for one parameter of `width` bytes."""
    if optimizer == "sgd":
        return width  # the momentum
    if optimizer == "adamw-8bit":
        return 2  # a byte for each of Adam's two moments
    return 2 * width


def _optimizer_bytes(setup: Setup) -> int:
    """For one trained parameter."""
    if setup.precision == "fp32":
        return moment_bytes(setup.optimizer, FP32)
    if setup.precision == "bf16" and setup.trains_base:  # an adapter has an fp32 copy even then
        return moment_bytes(setup.optimizer, BF16)
    return moment_bytes(setup.optimizer, FP32) + FP32  # the moments, and the master copy of the weight


def quantization(shape: Shape, setup: Setup) -> Quantization | None:
    """How the base is packed: as its checkpoint is, or by QLoRA as it loads."""
    if shape.traits.packed_as:
        return shape.traits.packed_as
    return NF4 if setup.method == "qlora" else None


def _frozen_bytes(shape: Shape, setup: Setup) -> Fraction:
    """Of one weight of a base that does not train."""
    if packed := quantization(shape, setup):
        return (packed.bits + packed.scale_bits) / 8
    return Fraction(setup.compute_bytes)


def local_params(params: int, experts: int, layout: Layout, *, sharded: bool) -> Fraction:
    """One rank's share of `params`, of which `experts` are spread by expert parallelism."""
    shards = layout.shards if sharded else 1
    return Fraction(params - experts, shards) + Fraction(experts, max(shards, layout.ep_size))


def _trained_params(shape: Shape, setup: Setup) -> tuple[int, int]:
    """All of them, and those among them that belong to experts."""
    if setup.trains_base:
        return shape.total_params, shape.expert_params
    return adapters.total(shape, setup), adapters.total(shape, setup, "expert")


def model_states(shape: Shape, setup: Setup) -> tuple[dict[str, Fraction], Fraction]:
    """One rank's weights, gradients and optimizer state on its card, and what it keeps in host memory."""
    layout = setup.layout
    trained, trained_in_experts = _trained_params(shape, setup)
    bytes_each = {
        "weights": setup.compute_bytes,
        "gradients": setup.compute_bytes,
        "optimizer": _optimizer_bytes(setup),
    }

    on_card = {}
    on_host = Fraction(0)
    for state, first_stage in SHARDED_FROM_STAGE.items():
        sharded = layout.stage >= first_stage
        size = bytes_each[state] * local_params(trained, trained_in_experts, layout, sharded=sharded)
        if state == "weights" and not setup.trains_base:
            size += _frozen_bytes(shape, setup) * local_params(
                shape.total_params, shape.expert_params, layout, sharded=sharded
            )
        if sharded and layout.offload:
            on_card[state] = Fraction(0)
            on_host += size
        else:
            on_card[state] = size
    return on_card, on_host


def traffic(shape: Shape, setup: Setup) -> float:
    """Bytes that one rank sends in a step, with ring collectives."""
    layout = setup.layout
    base = float(local_params(shape.total_params, shape.expert_params, layout, sharded=False))
    if setup.trains_base:
        trained, frozen = base, 0.0
    else:
        trained = adapters.total(shape, setup)
        frozen = base
    weights = trained * setup.compute_bytes + frozen * float(_frozen_bytes(shape, setup))
    gradient_bytes = setup.compute_bytes
    if layout.stage == 0 and setup.is_mixed:
        gradient_bytes = FP32  # under autocast, DDP's weights are fp32, and so are their gradients
    gradients = trained * gradient_bytes

    # In a reduce-scatter or an all-gather, a rank sends this share of the tensor. An all-reduce is one of each.
    ring = (layout.shards - 1) / layout.shards
    if layout.shards_weights:
        # Each pass gathers the weights for forward, at stage 3 again for backward, and reduce-scatters the gradients.
        gathers = 2 if layout.stage == 3 else 1
        within_replica = setup.grad_accum * ring * (gradients + weights * gathers)
    else:
        # The gradients are reduce-scattered, at stage 2 after every pass. The updated weights are gathered once.
        reductions = setup.grad_accum if layout.stage == 2 else 1
        within_replica = ring * gradients * (reductions + 1)
    return within_replica + gradient_bytes * _sent_between_replicas(shape, setup) + _expert_traffic(shape, setup)


def _sent_between_replicas(shape: Shape, setup: Setup) -> float:
    """In values. The ranks that hold the same part of a weight all-reduce its gradient, and fewer hold each expert."""
    layout = setup.layout
    trained, trained_in_experts = _trained_params(shape, setup)

    def all_reduce(params: int, parts: int) -> float:
        holders = layout.dp_size / parts
        return 2 * (holders - 1) / holders * params / parts

    dense = all_reduce(trained - trained_in_experts, layout.shards)
    return dense + all_reduce(trained_in_experts, max(layout.shards, layout.ep_size))


def _expert_traffic(shape: Shape, setup: Setup) -> float:
    """Each token goes to each of its experts, unless that expert is on its own rank."""
    copies_of_a_token = sum(layer.top_k * count for layer, count in shape.layers)
    routed = copies_of_a_token * setup.tokens * shape.hidden * setup.compute_bytes  # [tokens * top_k, hidden]
    # There and back in forward and in backward, and with checkpointing once more in the recomputation.
    all_to_alls = 6 if setup.checkpointing else 4
    ep_size = setup.layout.ep_size
    return setup.grad_accum * all_to_alls * routed * (ep_size - 1) / ep_size
