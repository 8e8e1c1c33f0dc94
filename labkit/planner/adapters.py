"""Which matrices get a LoRA adapter, and of what rank."""

from __future__ import annotations

from labkit import families
from labkit.errors import UserError, did_you_mean
from labkit.planner.setups import Setup
from labkit.planner.shapes import Layer, Matrix, Shape

Adapted = list[tuple[Matrix, int]]


def expert_rank(rank: int, experts: int) -> int:
    """Every expert gets an adapter of its own, so they share the rank out."""
    return max(1, rank // experts)


def laid_out(layer: Layer, expert_layout: str) -> list[Matrix]:
    """With `separate`, each expert is three linear layers, as in transformers 4."""
    matrices = []
    for m in layer.matrices:
        if expert_layout == "separate" and m.role == "expert" and m.name == "gate_up_proj":
            matrices += [Matrix(name, m.inputs, m.outputs // 2, m.role, m.copies) for name in ("gate_proj", "up_proj")]
        else:
            matrices.append(m)
    return matrices


def in_layer(layer: Layer, setup: Setup) -> Adapted:
    """Each adapted matrix, with its adapter's rank."""
    if setup.trains_base:
        return []
    ranks = [(matrix, _rank(matrix, setup)) for matrix in laid_out(layer, setup.expert_layout)]
    return [(matrix, rank) for matrix, rank in ranks if rank]


def _rank(matrix: Matrix, setup: Setup) -> int:
    """0 for a matrix with no adapter."""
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
    """Whether it is an `nn.Linear`: what NF4 quantizes, and what LoRA adapts by default."""
    return matrix.role in ("attention", "mlp") or (matrix.role == "expert" and setup.expert_layout == "separate")


def params(adapted: Adapted, role: str | None = None) -> int:
    """An adapter is A, [rank, inputs], and B, [outputs, rank]. With `role`, only on the matrices that have it."""
    return sum(rank * (m.inputs + m.outputs) * m.copies for m, rank in adapted if role in (None, m.role))


def total(shape: Shape, setup: Setup, role: str | None = None) -> int:
    if not shape.bare:
        return sum(params(in_layer(layer, setup), role) * count for layer, count in shape.layers)
    if setup.trains_base or role is not None:
        return 0
    return round(shape.total_params * setup.adapter_fraction)


def target_beyond_linear_layers(shape: Shape, setup: Setup) -> str | None:
    """A named target that `labkit.sft` would not adapt as the plan does. It reaches fused experts only by moe-lora."""
    if setup.trains_base:
        return None
    matrices = [m for layer, _ in shape.layers for m in laid_out(layer, "fused") + laid_out(layer, "separate")]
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
    names = set()
    for layer, _ in shape.layers:
        names |= {m.name for m in laid_out(layer, "fused") + laid_out(layer, "separate")}
    for target in setup.lora_targets:
        if families.standard_name(target) not in names:
            raise UserError(
                f"{shape.name} has no matrix {target}{did_you_mean(target, names)}; it has {', '.join(sorted(names))}."
            )
    if not total(shape, setup):
        raise UserError("These targets adapt nothing: fused experts join gate_proj and up_proj, so name both.")
