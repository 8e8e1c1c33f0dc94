"""Which matrices get a LoRA adapter, and of what rank."""

from __future__ import annotations

from labkit.errors import UserError, did_you_mean
from labkit.planner.setups import Setup
from labkit.planner.shapes import Layer, Matrix, Shape

Adapted = list[tuple[Matrix, int]]
_MIXTRAL = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def expert_rank(rank: int, experts: int) -> int:
    """Every expert gets an adapter of its own, so they share the rank out."""
    return max(1, rank // experts)


def laid_out(layer: Layer, layout: str) -> list[Matrix]:
    """With `separate`, each expert is three linear layers, as in transformers 4."""
    matrices = []
    for m in layer.matrices:
        if layout == "separate" and m.role == "expert" and m.name == "gate_up_proj":
            matrices += [Matrix(name, m.inputs, m.outputs // 2, m.role, m.copies) for name in ("gate_proj", "up_proj")]
        else:
            matrices.append(m)
    return matrices


def in_layer(layer: Layer, setup: Setup) -> Adapted:
    if setup.method == "full":
        return []
    rank, targets = setup.lora_rank, {_MIXTRAL.get(name, name) for name in setup.lora_targets}
    adapted = []
    for m in laid_out(layer, setup.expert_layout):
        if setup.method == "moe-lora" and m.role == "expert":
            adapted.append((m, expert_rank(rank, m.copies)))
        elif m.name in targets:
            adapted.append((m, rank))
        elif m.role == "expert" and m.name == "gate_up_proj" and {"gate_proj", "up_proj"} <= targets:
            adapted.append((m, 2 * rank))  # PEFT gives the joined matrix both halves' rank
        elif not targets and (m.role == "attention" or (setup.method != "moe-lora" and is_linear(m, setup))):
            adapted.append((m, rank))
    return adapted


def is_linear(matrix: Matrix, setup: Setup) -> bool:
    """Whether it is an `nn.Linear`: what NF4 quantizes, and what LoRA adapts by default."""
    return matrix.role in ("attention", "mlp") or (matrix.role == "expert" and setup.expert_layout == "separate")


def params(adapted: Adapted, role: str | None = None) -> int:
    return sum(rank * (m.inputs + m.outputs) * m.copies for m, rank in adapted if role in (None, m.role))


def total(shape: Shape, setup: Setup, role: str | None = None) -> int:
    if shape.bare:
        return round(shape.total_params * setup.adapter_fraction) * (role is None and setup.method != "full")
    return sum(params(in_layer(layer, setup), role) * count for layer, count in shape.layers)


def validate(shape: Shape, setup: Setup) -> None:
    if setup.method == "moe-lora" and not shape.experts:
        raise UserError(f"moe-lora adapts experts, and {shape.name} has none: use lora.")
    names = {m.name for layer, _ in shape.layers for layout in ("fused", "separate") for m in laid_out(layer, layout)}
    for target in setup.lora_targets if setup.method != "full" else ():
        if _MIXTRAL.get(target, target) not in names:
            raise UserError(
                f"{shape.name} has no matrix {target}{did_you_mean(target, names)}; it has {', '.join(sorted(names))}."
            )
    if setup.method != "full" and not total(shape, setup):
        raise UserError("These targets adapt nothing: fused experts join gate_proj and up_proj, so name both.")
