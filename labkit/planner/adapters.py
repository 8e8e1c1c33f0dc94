"""Decide which matrices get a LoRA adapter, and of what rank."""

from __future__ import annotations

from labkit import families
from labkit.errors import UserError, did_you_mean
from labkit.planner.setups import Setup
from labkit.planner.shapes import Layer, Matrix, Shape

Adapted = list[tuple[Matrix, int]]


def expert_rank(rank: int, experts: int) -> int:
    """Return the rank of one expert's adapter. Every expert has its own, so the rank is divided among them."""
    return max(1, rank // experts)


def laid_out(layer: Layer, expert_layout: str) -> list[Matrix]:
    """Return a layer's matrices. With `separate`, each expert is three linear layers, as in transformers 4."""
    matrices = []
    for m in layer.matrices:
        if expert_layout == "separate" and m.role == "expert" and m.name == "gate_up_proj":
            matrices += [Matrix(name, m.inputs, m.outputs // 2, m.role, m.copies) for name in ("gate_proj", "up_proj")]
        else:
            matrices.append(m)
    return matrices


def in_layer(layer: Layer, setup: Setup) -> Adapted:
    """Return each matrix of the layer that gets an adapter, with the adapter's rank."""
    if setup.trains_base:
        return []
    ranks = [(matrix, _rank(matrix, setup)) for matrix in laid_out(layer, setup.expert_layout)]
    return [(matrix, rank) for matrix, rank in ranks if rank]


def _rank(matrix: Matrix, setup: Setup) -> int:
    """Return the rank of this matrix's adapter, or 0 if it gets none."""
    if setup.method == "moe-lora" and matrix.role == "expert":
        return expert_rank(setup.lora_rank, matrix.copies)
    targets = {families.standard_name(name) for name in setup.lora_targets}
    if matrix.role == "expert" and matrix.name == "gate_up_proj" and matrix.name not in targets:
        if {"gate_proj", "up_proj"} <= targets:
            return 2 * setup.lora_rank  # PEFT gives the joined matrix both halves' rank
        return 0
    if targets:
        adapted = matrix.name in targets
    elif setup.method == "moe-lora":
        adapted = matrix.role == "attention"
    else:
        adapted = is_linear(matrix, setup)
    return setup.lora_rank if adapted else 0


def is_linear(matrix: Matrix, setup: Setup) -> bool:
    """Return whether the matrix is an `nn.Linear`. NF4 quantizes only those, and LoRA adapts them by default."""
    return matrix.role in ("attention", "mlp") or (matrix.role == "expert" and setup.expert_layout == "separate")


def params(adapted: Adapted, role: str | None = None) -> int:
    """Count the adapters' parameters: A is [rank, inputs] and B is [outputs, rank]. `role` selects some matrices."""
    return sum(rank * (m.inputs + m.outputs) * m.copies for m, rank in adapted if role in (None, m.role))


def total(shape: Shape, setup: Setup, role: str | None = None) -> int:
    if not shape.bare:
        return sum(params(in_layer(layer, setup), role) * count for layer, count in shape.layers)
    if setup.trains_base or role is not None:
        return 0
    return round(shape.total_params * setup.adapter_fraction)


def _in_either_layout(shape: Shape) -> list[Matrix]:
    matrices = []
    for layer, _ in shape.layers:
        matrices += laid_out(layer, "fused") + laid_out(layer, "separate")
    return matrices


def target_beyond_linear_layers(shape: Shape, setup: Setup) -> str | None:
    """Return a target that names experts or a router, if there is one. `labkit.sft` adapts those only by moe-lora."""
    if setup.trains_base:
        return None
    matrices = _in_either_layout(shape)
    linear = {m.name for m in matrices if m.role in ("attention", "mlp")}
    others = {m.name for m in matrices if m.role not in ("attention", "mlp")}
    for target in setup.lora_targets:
        if target not in linear or (target in others and setup.method != "moe-lora"):
            return target
    return None


def validate(shape: Shape, setup: Setup) -> None:
    if setup.trains_base:
        return
    if setup.method == "moe-lora" and not shape.experts:
        raise UserError(f"moe-lora adapts experts, and {shape.name} has none: use lora.")
    names = {matrix.name for matrix in _in_either_layout(shape)}
    for target in setup.lora_targets:
        if families.standard_name(target) not in names:
            raise UserError(
                f"{shape.name} has no matrix {target}{did_you_mean(target, names)}; it has {', '.join(sorted(names))}. "
                "Correct lora_targets."
            )
    if not total(shape, setup):
        raise UserError(
            "These targets adapt nothing. Fused experts keep gate_proj and up_proj in one matrix, so name both."
        )
