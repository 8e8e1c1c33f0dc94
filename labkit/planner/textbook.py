"""Layer 1: model states as the ZeRO paper counts them (Rajbhandari et al., 2020), in exact fractions."""

from __future__ import annotations

from fractions import Fraction

from labkit.planner import adapters
from labkit.planner.setups import Setup
from labkit.planner.shapes import Shape

NF4_BYTES = Fraction(4127, 8000)  # 4 bits, and 0.127 for the scales (Dettmers et al., 2023)


def moment_bytes(optimizer: str, width: int) -> int:
    """The optimizer's running averages for one parameter of `width` bytes."""
    return {"sgd": width, "adamw-8bit": 2}.get(optimizer, 2 * width)


def held(params: int, experts: int, setup: Setup, *, sharded: bool) -> Fraction:
    """One rank's share of `params`, of which `experts` are spread by expert parallelism."""
    group = setup.group if sharded else 1
    return Fraction(params - experts, group) + Fraction(experts, max(group, setup.ep_size))


def model_states(shape: Shape, setup: Setup) -> tuple[dict[str, Fraction], Fraction]:
    """One rank's weights, gradients and optimizer state on its card, and what it keeps in host memory."""
    full = setup.method == "full"
    trained = (
        (shape.total_params, shape.expert_params)
        if full
        else (adapters.total(shape, setup), adapters.total(shape, setup, "expert"))
    )
    width = setup.compute_bytes
    pure_bf16 = full and setup.precision == "bf16"  # an adapter has an fp32 copy even then
    optimizer = moment_bytes(setup.optimizer, 2) if pure_bf16 else moment_bytes(setup.optimizer, 4) + 4 * (width == 2)
    states = {
        "weights": width * held(*trained, setup, sharded=setup.stage >= 3),
        "gradients": width * held(*trained, setup, sharded=setup.stage >= 2),
        "optimizer": optimizer * held(*trained, setup, sharded=setup.stage >= 1),
    }
    if not full:
        base = held(shape.total_params, shape.expert_params, setup, sharded=setup.stage >= 3)
        states["weights"] += base * (NF4_BYTES if setup.method == "qlora" else width)
    away = ("optimizer", "gradients", "weights")[: setup.stage] if setup.offload else ()
    return {name: Fraction(0) if name in away else size for name, size in states.items()}, sum(
        (states[name] for name in away), Fraction(0)
    )


def traffic(shape: Shape, setup: Setup) -> float:
    """Bytes that one rank sends in a step, with ring collectives."""
    width, group = setup.compute_bytes, setup.group
    full = setup.method == "full"
    trained = (
        float(held(shape.total_params, shape.expert_params, setup, sharded=False))
        if full
        else adapters.total(shape, setup)
    )
    frozen = 0 if full else float(held(shape.total_params, shape.expert_params, setup, sharded=False))
    gradients = trained * (4 if setup.stage == 0 and setup.precision == "mixed" else width)
    weights = trained * width + frozen * float(NF4_BYTES if setup.method == "qlora" else width)
    ring, replicas = (group - 1) / group, setup.gpus // group
    if setup.fsdp or setup.stage == 3:
        sent = setup.grad_accum * ring * (gradients + weights * (setup.stage - 1))
    else:
        sent = ring * gradients * (1 + (setup.grad_accum if setup.stage == 2 else 1))
    sent += 2 * (replicas - 1) / replicas * gradients / group
    routed = sum(layer.top_k * count for layer, count in shape.layers) * setup.tokens * shape.hidden * width
    return sent + setup.grad_accum * (6 if setup.checkpointing else 4) * routed * (setup.ep_size - 1) / setup.ep_size
