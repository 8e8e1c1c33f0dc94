"""What autograd keeps for one token in transformers' decoder layer, with flash or SDPA attention, in bytes."""

from __future__ import annotations

from dataclasses import dataclass

from labkit.planner import adapters
from labkit.planner.setups import Setup
from labkit.planner.shapes import Layer, Matrix, Shape


@dataclass(frozen=True)
class Costs:
    saved: float  # from the layer's forward until its backward
    working: float  # on top of that, at the worst moment of its backward
    weight_copies: float  # for the whole batch, not for a token: temporary weights that backward needs


def autocast(setup: Setup) -> bool:
    """Whether the weights are fp32, and are cast for each product. FSDP and DeepSpeed hand the layer bf16 weights."""
    return setup.precision == "mixed" and setup.method == "full" and setup.strategy == "ddp"


def stream_bytes(setup: Setup) -> int:
    """Of one value in the residual stream, which has the type of the embedding."""
    return 4 if autocast(setup) else setup.compute_bytes


def norm(width: int, shape: Shape, setup: Setup) -> float:
    """RMSNorm keeps its input in fp32. To train its weight, it also keeps the normalised values."""
    return width * (4 + (setup.method == "full") * (4 if shape.fp32_norms else stream_bytes(setup)))


def _inputs(matrices: list[Matrix], ranks: dict[Matrix, int], setup: Setup, *, kept_anyway: bool = False) -> float:
    """A linear map keeps its input only to train a weight. Maps that read one tensor share it, unless each casts it."""
    a = setup.compute_bytes
    reading = matrices if setup.method == "full" else [m for m in matrices if m in ranks]
    if not reading:
        return 0
    if setup.method == "full":
        copies = autocast(setup) and not reading[0].closes
    else:  # PEFT casts the input to the adapter's fp32, unless the strategy has cast the adapter
        copies = a == 2 and not setup.deepspeed and not (setup.fsdp and setup.precision == "mixed")
    if copies:
        return sum(m.inputs for m in reading) * (4 if setup.precision == "bf16" else a)
    return 0 if kept_anyway else a * sum({m.inputs for m in reading})


def of_layer(layer: Layer, shape: Shape, setup: Setup) -> Costs:
    a, hidden, full = setup.compute_bytes, shape.hidden, setup.method == "full"
    ranks, matrices = dict(adapters.in_layer(layer, setup)), adapters.laid_out(layer, setup.expert_layout)

    def part(role: str, closes: bool) -> list[Matrix]:
        return [m for m in matrices if m.role == role and m.closes == closes]

    saved = sum(norm(width, shape, setup) for width in layer.norms)
    # Attention keeps its queries, keys, values and output, and never the matrix of scores.
    saved += a * (layer.attention_width + sum(m.inputs for m in part("attention", True)))
    saved += _inputs(part("attention", False), ranks, setup) + _inputs(
        part("attention", True), ranks, setup, kept_anyway=True
    )
    saved += _inputs(part("mlp", False) + part("router", False), ranks, setup)

    # A gated MLP keeps gate, up and the activated gate. Backward makes three more of that width, as it frees the product.
    inner, product = sum(m.inputs for m in part("mlp", True)), _inputs(part("mlp", True), ranks, setup)
    saved += a * (sum(m.outputs for m in part("mlp", False)) + inner) + product
    working = max(3 * a * inner - product, a * inner)
    if setup.precision == "mixed" and product and not full and not setup.fsdp and not setup.deepspeed:
        working += 4 * inner  # the gradient passes back through PEFT's cast to fp32
    saved += layer.score_bytes * setup.seq_len
    working = max(working, layer.score_bytes * setup.seq_len)  # the gradients of the scores are as large again
    copies = float(sum(a * m.params for m in matrices if autocast(setup) and m.role != "expert"))

    if layer.experts:
        # A token is copied to each of its experts, and their outputs are kept: fused, both sorted and unsorted.
        fused = setup.expert_layout == "fused"
        width = stream_bytes(setup) if fused else a  # autocast does not cast for the grouped product
        inner = sum(m.inputs for m in part("expert", True))
        trains = full or any(m.role == "expert" for m in ranks)
        each = width * (
            sum(m.outputs for m in part("expert", False)) + inner + (1 + fused) * hidden + trains * (hidden + inner)
        )
        saved += layer.top_k * each + 4 * layer.experts
        in_parallel = layer.top_k if fused else layer.top_k / layer.experts  # a loop works on one expert at a time
        working = max(working, in_parallel * width * max(hidden, (3 - trains) * inner - (1 + fused) * hidden))
        copies += sum(a * m.params for m in ranks if m.role == "expert" and fused) / setup.ep_size  # PEFT forms W + BA

    if setup.precision == "bf16" and not setup.deepspeed:  # an fp32 adapter's output, that scaled, and the sum
        working = max([working, *(m.outputs * (12 - 2 * a) for m in ranks if m.role == "mlp")])
    return Costs(saved, working + 2 * stream_bytes(setup) * hidden, copies)
