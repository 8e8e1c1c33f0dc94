"""Count the model states as the ZeRO paper does (Rajbhandari et al., 2020), in exact fractions.

docs/planner.md has these bytes as a table.
"""

from __future__ import annotations

from fractions import Fraction

from labkit.layout import Layout
from labkit.planner import adapters
from labkit.planner.setups import Setup
from labkit.planner.shapes import Shape
from labkit.traits import NF4, Quantization

BF16, FP32 = 2, 4  # bytes of one value
SHARDED_FROM_STAGE = {"weights": 3, "gradients": 2, "optimizer": 1}


def moment_bytes(optimizer: str, width: int) -> int:
    """Return the bytes of the optimizer's running averages, for one parameter of `width` bytes."""
    if optimizer == "sgd":
        return width  # the momentum
    if optimizer == "adamw-8bit":
        return 2  # a byte for each of Adam's two moments
    return 2 * width


def _optimizer_bytes(setup: Setup) -> int:
    """Return the bytes of the optimizer's state for one trained parameter."""
    if setup.precision == "fp32":
        return moment_bytes(setup.optimizer, FP32)
    if setup.precision == "bf16" and setup.trains_base:  # an adapter has an fp32 copy even then
        return moment_bytes(setup.optimizer, BF16)
    return moment_bytes(setup.optimizer, FP32) + FP32  # the moments, and the master copy of the weight


def quantization(shape: Shape, setup: Setup) -> Quantization | None:
    """Return how the base model is quantized: as its checkpoint is, or by QLoRA as it loads. None if it is not."""
    if shape.traits.packed_as:
        return shape.traits.packed_as
    return NF4 if setup.method == "qlora" else None


def frozen_bytes(shape: Shape, setup: Setup) -> Fraction:
    """Return the bytes of one weight that does not train."""
    if packed := quantization(shape, setup):
        return (packed.bits + packed.scale_bits) / 8
    return Fraction(setup.compute_bytes)


def local_params(params: int, experts: int, layout: Layout, *, sharded: bool) -> Fraction:
    """Return one rank's share of `params`, of which `experts` are spread by expert parallelism."""
    shards = layout.state_shards if sharded else 1
    return Fraction(params - experts, shards) + Fraction(experts, max(shards, layout.ep_size))


def trained_params(shape: Shape, setup: Setup) -> tuple[int, int]:
    """Count the trained parameters: all of them, and those that belong to experts."""
    if setup.trains_base:
        return shape.total_params, shape.expert_params
    return adapters.total(shape, setup), adapters.total(shape, setup, "expert")


def model_states(shape: Shape, setup: Setup) -> tuple[dict[str, Fraction], Fraction]:
    """Return the bytes of one rank's weights, gradients and optimizer state on its card, and its bytes on the host."""
    layout = setup.layout
    trained, trained_in_experts = trained_params(shape, setup)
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
            frozen = local_params(shape.total_params, shape.expert_params, layout, sharded=sharded)
            size += frozen_bytes(shape, setup) * frozen
        if sharded and layout.offload:
            on_card[state] = Fraction(0)
            on_host += size
        else:
            on_card[state] = size
    return on_card, on_host


def least_held(shape: Shape, setup: Setup) -> Fraction:
    """Return a lower bound on a card's memory. It leaves out the gradients, since a library may free them early."""
    on_card, _ = model_states(shape, setup)
    return (on_card["weights"] + on_card["optimizer"]) / (setup.tp_size * setup.pp_size)
