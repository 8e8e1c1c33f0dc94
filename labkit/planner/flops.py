"""Count the arithmetic of one pass on one rank: its matrix products and its attention.

Tests compare the totals with PyTorch's `FlopCounterMode`, which counts these two kinds of work and no other.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from labkit.planner import activations, adapters, textbook
from labkit.planner.setups import Setup
from labkit.planner.shapes import Layer, Matrix, Shape


@dataclass(frozen=True)
class Product:
    """The product [rows, inputs] @ [inputs, outputs], done `count` times. Each of its two gradients costs the same."""

    rows: float
    inputs: int
    outputs: int
    count: float = 1

    @property
    def flops(self) -> float:
        return 2 * self.rows * self.inputs * self.outputs * self.count  # a multiplication and an addition

    @property
    def values(self) -> float:
        """Return the number of values that the product reads and writes."""
        return (self.rows * self.inputs + self.inputs * self.outputs + self.rows * self.outputs) * self.count


@dataclass
class Arithmetic:
    products: list[Product] = field(default_factory=list)
    attention: float = 0  # FLOPs over all pairs of tokens, although a causal kernel skips half of them


def of_pass(shape: Shape, setup: Setup) -> dict[str, Arithmetic]:
    """Return the arithmetic of each phase of one pass: forward, recomputation and backward."""
    forward, recomputation, backward = Arithmetic(), Arithmetic(), Arithmetic()
    tokens = setup.usual_tokens
    for layer, depth in shape.layers:
        ranks = dict(adapters.in_layer(layer, setup))
        kept = activations.kept_products(layer, setup)
        for matrix in adapters.laid_out(layer, setup.expert_layout):
            base = _product(matrix, layer, depth, setup)
            adapter, has_weight_gradient = _adapter(base, matrix, ranks.get(matrix, 0), setup)
            forward.products += [base, *adapter]
            backward.products += [base, *adapter, *adapter]  # the input's gradient, and both of an adapter's
            if has_weight_gradient:
                backward.products.append(base)
            is_skipped = matrix not in ranks and _recomputation_stops_at(matrix, layer, shape, setup)
            if setup.checkpointing and not is_skipped:
                recomputation.products += adapter if matrix in kept else [base, *adapter]

        # Each query meets each key, and each score then meets a value.
        attention = 2 * tokens * setup.row_length * layer.attended * depth
        forward.attention += attention
        backward.attention += 2 * attention
        if not layer.score_bytes:
            backward.attention += attention / 2  # flash attention keeps no scores, and so forms them again
        if setup.checkpointing and not activations.keeps_attention(layer, setup):
            recomputation.attention += attention

    if shape.has_head:  # the embedding is a look-up, and takes no arithmetic
        head = Product(tokens, shape.hidden, shape.logits)
        forward.products.append(head)
        backward.products += [head, head] if setup.trains_base else [head]
        if setup.loss == "fused":
            recomputation.products.append(head)  # it keeps no logits
    return {"forward": forward, "recomputation": recomputation, "backward": backward}


def _product(matrix: Matrix, layer: Layer, depth: int, setup: Setup) -> Product:
    tokens = setup.usual_tokens
    if matrix.role != "expert":
        return Product(tokens, matrix.inputs, matrix.outputs, depth)
    # A rank's experts get as many rows as it sends out, if the router spreads them evenly.
    local_experts = matrix.copies / setup.layout.ep_size
    return Product(tokens * layer.top_k / local_experts, matrix.inputs, matrix.outputs, depth * local_experts)


def _adapter(base: Product, matrix: Matrix, rank: int, setup: Setup) -> tuple[list[Product], bool]:
    """Return LoRA's products beside a matrix, and whether backward needs the gradient of the whole matrix."""
    if not rank:
        return [], setup.trains_base
    if matrix.role == "expert" and setup.expert_layout == "fused":
        # PEFT adds B @ A to the experts' weight, so the adapter's gradient comes through that of the sum.
        return [Product(base.inputs, rank, base.outputs, base.count)], True
    down = Product(base.rows, base.inputs, rank, base.count)
    up = Product(base.rows, rank, base.outputs, base.count)
    return [down, up], False


def _recomputation_stops_at(matrix: Matrix, layer: Layer, shape: Shape, setup: Setup) -> bool:
    """Return whether checkpointing skips this matrix. Backward does not need the output of a layer's last matrix."""
    is_last = matrix.role == "mlp" and matrix.closes and matrix == layer.matrices[-1]
    is_normed_after = shape.traits.family.has_norms_after_blocks
    saves_after_computing = textbook.quantization(shape, setup) is not None  # as bitsandbytes' function does
    is_reentrant = setup.layout.engine == "fsdp1"  # the older kind, which always runs to the end
    return is_last and not (is_normed_after or saves_after_computing or is_reentrant)


def per_step(shape: Shape, setup: Setup) -> dict[str, float]:
    """Return one rank's mean FLOPs in a step. MFU counts the products and the attention, and not the recomputation."""
    phases = of_pass(shape, setup)
    in_products = {name: sum(product.flops for product in phase.products) for name, phase in phases.items()}
    in_attention = sum(phase.attention for phase in phases.values())
    needed_attention = 3 * phases["forward"].attention
    one_pass = {
        "matrix products": in_products["forward"] + in_products["backward"],
        "attention": needed_attention,
        "recomputation": in_products["recomputation"] + in_attention - needed_attention,
    }
    return {name: setup.grad_accum * count / (setup.tp_size * setup.pp_size) for name, count in one_pass.items()}
