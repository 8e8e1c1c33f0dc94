"""Count the bytes that autograd keeps for one token in transformers' decoder layer, with flash or SDPA attention.

A shape in a comment is that of one token's part of the tensor: [hidden] stands for [batch, seq_len, hidden].
"""

from __future__ import annotations

from dataclasses import dataclass

from labkit.planner import adapters
from labkit.planner.setups import Setup
from labkit.planner.shapes import Layer, Matrix, Shape
from labkit.planner.textbook import BF16, FP32


@dataclass(frozen=True)
class Costs:
    """The activation memory of one layer, in bytes."""

    saved: float  # for each token, from the layer's forward until its backward
    kept: float  # for each token: what selective checkpointing keeps, and so does not recompute
    working: float  # for each token, in addition, at the worst moment of its backward
    weight_copies: float  # for the whole batch, not for a token: temporary weights that backward needs
    cached_copies: float  # the part of `weight_copies` that autocast keeps until forward ends, even with checkpointing


def uses_autocast(setup: Setup) -> bool:
    """Return whether fp32 weights are cast for each product. FSDP and DeepSpeed give the layer bf16 weights instead."""
    return setup.is_mixed and setup.trains_base and setup.layout.engine == "ddp"


def casts_for_adapters(setup: Setup) -> bool:
    """Return whether PEFT casts a layer's input to fp32. It need not if the engine has cast the adapter to bf16."""
    if setup.layout.uses_deepspeed or (setup.layout.uses_fsdp and setup.is_mixed and setup.tp_size == 1):
        return False
    return setup.compute_bytes == BF16


def residual_bytes(setup: Setup) -> int:
    """Return the bytes of one value in the residual stream, which has the embedding's type."""
    return FP32 if uses_autocast(setup) else setup.compute_bytes


def has_mask(shape: Shape, setup: Setup, length: int | None = None) -> bool:
    """Return whether attention needs a mask other than the plain causal one, for rows of this length or the longest."""
    window = shape.traits.sliding_window
    has_window = window is not None and window < (length or setup.seq_len)
    keeps_documents_apart = setup.packing and not setup.in_expert_loop  # that loop attends to one document at a time
    forms_scores = any(layer.score_bytes for layer, _ in shape.layers)
    return has_window or keeps_documents_apart or forms_scores


def keeps_attention(layer: Layer, setup: Setup) -> bool:
    """Return whether checkpointing keeps attention's output. It can do so only where attention is one kernel."""
    return setup.selective != "none" and not layer.score_bytes


def kept_products(layer: Layer, setup: Setup) -> list[Matrix]:
    """Return the matrices whose outputs checkpointing keeps: every second one, apart from the experts."""
    if setup.selective != "products":
        return []
    return [matrix for matrix in layer.matrices if matrix.role != "expert"][::2]


def norm(width: int, shape: Shape, setup: Setup) -> float:
    """Return the bytes that an RMSNorm of this width keeps for backward."""
    if setup.fused_kernels:
        return width * residual_bytes(setup)  # only its input
    saved = width * FP32  # its input, which it casts to fp32
    if setup.trains_base:  # the normalised values, for the gradient of its weight
        saved += width * (FP32 if shape.fp32_norms else residual_bytes(setup))
    return saved


def of_layer(layer: Layer, shape: Shape, setup: Setup) -> Costs:
    parts = _Parts(layer, shape, setup)
    saved = sum(norm(width, shape, setup) for width in layer.norms) * setup.share_between_blocks
    saved += sum(norm(width, shape, setup) for width in layer.head_norms)
    saved += parts.attention_saved() + parts.mlp_saved() + parts.experts_saved()
    # Backward works on one part at a time, so only the largest counts.
    working = max(parts.attention_working(), parts.mlp_working(), parts.experts_working(), parts.adapter_working())
    # The gradient that enters the layer, and the one that leaves it: [hidden] each.
    working += 2 * shape.hidden * residual_bytes(setup) * setup.share_between_blocks
    return Costs(saved, parts.kept_selectively(), working, parts.weight_copies(), parts.cached_copies())


class _Parts:
    """Each method returns one term of a layer's activation memory."""

    def __init__(self, layer: Layer, shape: Shape, setup: Setup) -> None:
        self.layer, self.setup = layer, setup
        self.hidden = shape.hidden
        self.family = shape.traits.family
        self.has_mask = has_mask(shape, setup)
        self.matrices = adapters.laid_out(layer, setup.expert_layout)
        self.adapted = [matrix for matrix, _ in adapters.in_layer(layer, setup)]
        self.experts_are_fused = setup.expert_layout == "fused"
        self.experts_train = setup.trains_base or any(m.role == "expert" for m in self.adapted)

    def opening(self, role: str) -> list[Matrix]:
        """Return the matrices that lead into a block: q, k and v, or gate and up."""
        return [m for m in self.matrices if m.role == role and not m.closes]

    def closing(self, role: str) -> list[Matrix]:
        """Return the matrices that lead back to the residual stream: o, or down."""
        return [m for m in self.matrices if m.role == role and m.closes]

    def input_width(self, matrices: list[Matrix]) -> int:
        return sum(m.inputs for m in matrices)

    def output_width(self, matrices: list[Matrix]) -> int:
        return sum(m.outputs for m in matrices)

    def saved_inputs(self, matrices: list[Matrix], *, kept_anyway: bool = False) -> float:
        """Return the bytes of the inputs that these matrices keep.

        A linear layer keeps its input only if a weight trains. Layers that read the same tensor share it, unless
        each casts it. `kept_anyway` says that another operator keeps that tensor already.
        """
        training = [m for m in matrices if self.setup.trains_base or m in self.adapted]
        if not training:
            return 0
        if self.casts_its_input(training[0]):
            # Each map keeps a copy of its own: in fp32 from PEFT, unless autocast turns that back into bf16.
            cast_bytes = FP32 if self.setup.precision == "bf16" else self.setup.compute_bytes
            return self.input_width(training) * cast_bytes
        if kept_anyway:
            return 0
        distinct_widths = {m.inputs for m in training}
        return sum(distinct_widths) * self.setup.compute_bytes

    def casts_its_input(self, matrix: Matrix) -> bool:
        setup = self.setup
        if setup.trains_base:
            return uses_autocast(setup) and not matrix.closes  # a closing map's input is in bf16 already
        return casts_for_adapters(setup)

    def attention_saved(self) -> float:
        # The kernel keeps the queries, keys and values, and its output, which is also o_proj's input.
        kernel = self.layer.attention_width + self.input_width(self.closing("attention"))
        saved: float = kernel * self.setup.compute_bytes
        saved += self.saved_inputs(self.opening("attention"))  # [hidden]
        # Under context parallelism that output is laid out anew, and so o_proj keeps a copy.
        saved += self.saved_inputs(self.closing("attention"), kept_anyway=self.setup.cp_size == 1)
        return saved + self.scores() + self.for_mask()

    def for_mask(self) -> float:
        """Return what attention keeps without FlashAttention: keys and values for every head, and SDPA's mask."""
        if not self.has_mask:
            return 0
        queries = self.input_width(self.closing("attention"))
        repeated = max(0, 3 * queries - self.layer.attention_width)
        float_mask = 0 if self.layer.score_bytes else self.setup.seq_len  # [seq_len]
        return (float_mask + repeated) * self.setup.compute_bytes

    def scores(self) -> float:
        """Return the bytes of the attention scores, [heads, seq_len], in the few families that must keep them."""
        return self.layer.score_bytes * self.setup.seq_len

    def attention_working(self) -> float:
        """Return what the scores' gradients add. By then, backward has freed what the MLP and the experts kept."""
        if not self.layer.score_bytes:
            return 0
        gradients = self.scores() * self.family.backward_bytes_per_score / self.family.bytes_per_score
        return gradients - self.mlp_saved() - self.experts_saved()

    def mlp_saved(self) -> float:
        gate_and_up = self.output_width(self.opening("mlp"))  # [2 * inner]
        activated_gate = self.input_width(self.closing("mlp"))  # [inner]
        if self.setup.fused_kernels:
            activated_gate = 0  # backward computes it again
        saved: float = (gate_and_up + activated_gate) * self.setup.compute_bytes
        saved += self.saved_inputs(self.opening("mlp") + self.opening("router"))  # [hidden]
        saved += self.saved_inputs(self.closing("mlp"))  # the product of the activated gate and up: [inner]
        return saved

    def mlp_working(self) -> float:
        setup = self.setup
        inner = self.input_width(self.closing("mlp"))
        product = self.saved_inputs(self.closing("mlp"))
        # Three gradients of [inner] are alive at once, for the product and its two factors; the product itself is freed.
        one_gradient = inner * setup.compute_bytes
        working = max(3 * one_gradient - product, one_gradient)
        adapter_is_cast = setup.is_mixed and not setup.trains_base and setup.layout.engine == "ddp"
        if product and adapter_is_cast:
            working += inner * FP32  # the gradient passes back through PEFT's cast to fp32
        return working

    def kept_selectively(self) -> float:
        values = sum(m.outputs for m in kept_products(self.layer, self.setup))
        if keeps_attention(self.layer, self.setup):
            values += self.input_width(self.closing("attention"))
        return values * self.setup.compute_bytes

    def expert_value_bytes(self) -> int:
        if self.experts_are_fused and not self.setup.in_expert_loop:
            return residual_bytes(self.setup)  # autocast does not cast for the grouped product
        return self.setup.compute_bytes

    def expert_outputs(self) -> int:
        """Return the values kept of an expert's output. The grouped product keeps it twice: sorted, and back in order."""
        return 2 * self.hidden if self.experts_are_fused else self.hidden

    def experts_saved(self) -> float:
        if not self.layer.experts:
            return 0
        inner = self.input_width(self.closing("expert"))
        values = self.output_width(self.opening("expert"))  # gate and up: [2 * inner]
        if not self.setup.fused_kernels:  # the activated gate
            values += inner * (self.family.experts.activation_tensors if self.family.experts else 1)
        values += self.expert_outputs()
        if self.experts_train:
            values += self.hidden + inner  # the inputs of its two matrices
        router_probabilities = self.layer.experts * FP32  # [experts]
        return self.layer.top_k * values * self.expert_value_bytes() + router_probabilities

    def experts_working(self) -> float:
        if not self.layer.experts:
            return 0
        if self.experts_are_fused:
            rows: float = self.layer.top_k
        else:
            rows = self.layer.top_k / self.layer.experts  # a loop works on one expert's rows at a time
        # As in the MLP: three gradients of [inner], less the product if it was kept. By then the outputs are freed.
        inner = self.input_width(self.closing("expert"))
        gradients = 2 * inner if self.experts_train else 3 * inner
        return rows * self.expert_value_bytes() * max(self.hidden, gradients - self.expert_outputs())

    def adapter_working(self) -> float:
        """Return what an fp32 adapter adds to a bf16 matrix: its output, the scaled output and the sum, all in fp32."""
        if self.setup.precision != "bf16" or self.setup.layout.uses_deepspeed:
            return 0
        widest = max((m.outputs for m in self.adapted if m.role == "mlp"), default=0)
        return widest * (3 * FP32 - 2 * BF16)  # two bf16 tensors of that width, counted as saved, are not yet there

    def cached_copies(self) -> float:
        """Return the bytes of autocast's 16-bit copies of the weights. It does not copy the experts."""
        if not uses_autocast(self.setup):
            return 0
        return sum(m.params for m in self.matrices if m.role != "expert") * self.setup.compute_bytes

    def weight_copies(self) -> float:
        setup = self.setup
        params: float = 0
        if uses_autocast(setup) and setup.in_expert_loop:  # it casts this rank's experts itself
            params += sum(m.params for m in self.matrices if m.role == "expert") / setup.layout.ep_size
        if self.experts_are_fused:  # PEFT forms W + BA for all of this rank's experts
            params += sum(m.params for m in self.adapted if m.role == "expert") / setup.layout.ep_size
        return self.cached_copies() + params * setup.compute_bytes
