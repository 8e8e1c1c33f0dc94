"""Describe a model's weights, as far as memory and time depend on them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from labkit.traits import ModelTraits


@dataclass(frozen=True)
class Matrix:
    """The weight of a linear layer. `role` is attention, mlp, router or expert, and each expert has its own copy."""

    name: str
    inputs: int
    outputs: int
    role: str
    copies: int = 1
    closes: bool = False  # it writes back into the residual stream, as o_proj and down_proj do

    @property
    def params(self) -> int:
        return self.inputs * self.outputs * self.copies


@dataclass(frozen=True)
class Layer:
    matrices: tuple[Matrix, ...]
    norms: tuple[int, ...]  # the values that each norm handles for one token, apart from `head_norms`
    other_params: int  # norms' weights, biases and the like
    attention_width: int  # queries, keys and values of one token, together
    top_k: int = 0
    score_bytes: int = 0  # kept for each pair of tokens, in families whose attention keeps its scores
    attended: int = 0  # the width of one token's queries plus that of its attention's output
    rotated: int = 0  # the values of one token's queries and keys that get rotary positions
    has_fused_norms: bool = False  # PyTorch's LayerNorm is one kernel, and transformers' RMSNorm is eight
    head_norms: tuple[int, ...] = ()  # the same for the norms inside attention, which are split with its heads

    @cached_property
    def params(self) -> int:
        return sum(matrix.params for matrix in self.matrices) + self.other_params

    def of(self, role: str) -> list[Matrix]:
        return [matrix for matrix in self.matrices if matrix.role == role]

    @cached_property
    def experts(self) -> int:
        return max((matrix.copies for matrix in self.of("expert")), default=0)


@dataclass(frozen=True)
class Shape:
    name: str
    hidden: int
    vocabulary: int
    tied: bool  # the output head is the embedding
    layers: tuple[tuple[Layer, int], ...]  # runs of equal layers, first to last
    other_params: int  # outside the layers, the embedding and the head
    expert_bias_params: int = 0
    idle_params: int = 0  # those of `other_params` that text never passes through: a vision tower
    fp32_norms: bool = False  # the norms multiply by their weight before leaving fp32, as Gemma's do
    capped_logits: bool = False
    layer_class: str = ""
    bare: bool = False  # only its size was given, and the rest is that of a typical model
    config_json: str = ""  # the model's config, if it was given as a dict or as pasted text and so has no name
    traits: ModelTraits = field(default_factory=ModelTraits)
    # A stage of a pipeline can lack either end.
    has_embedding: bool = True
    has_head: bool = True
    is_tied_to_other_end: bool = False  # the first stage and the last each hold a copy of one weight
    head_slices: int = 1  # under tensor parallelism: how many ranks' slices of the head each rank gathers

    @property
    def depth(self) -> int:
        return sum(count for _, count in self.layers)

    @property
    def embedding_params(self) -> int:
        return self.hidden * self.vocabulary

    @property
    def logits(self) -> int:
        """Return the number of logits that this rank computes for one token."""
        return self.vocabulary * self.head_slices if self.has_head else 0

    @cached_property
    def total_params(self) -> int:
        ends = self.embedding_params * (1 if self.tied else sum([self.has_embedding, self.has_head]))
        return ends + self.other_params + sum(layer.params * count for layer, count in self.layers)

    @cached_property
    def expert_params(self) -> int:
        in_matrices = sum(m.params * count for layer, count in self.layers for m in layer.of("expert"))
        return in_matrices + self.expert_bias_params

    @property
    def experts(self) -> int:
        return max((layer.experts for layer, _ in self.layers), default=0)

    @property
    def active_params(self) -> int:
        """Count the parameters that one token passes through, embeddings included."""
        top_k = max(layer.top_k for layer, _ in self.layers)
        unused = self.expert_params * (self.experts - top_k) // self.experts if self.experts else 0
        return self.total_params - self.idle_params - unused


def runs_of(layers: Iterable[Layer]) -> tuple[tuple[Layer, int], ...]:
    """Group equal neighbouring layers, as `Shape.layers` holds them."""
    return tuple((layer, len(list(run))) for layer, run in itertools.groupby(layers))


def typical(total: int, name: str) -> Shape:
    """Return a dense model of exactly this size, with Llama's proportions: 128 hidden values for each layer."""
    # With about 14 * hidden**2 parameters for each of hidden / 128 layers, the total is 14 * hidden**3 / 128.
    hidden = max(64, round((total * 128 / 14) ** (1 / 3) / 64) * 64)
    depth = max(1, hidden // 128)
    vocabulary = min(128_256, total // (8 * hidden))  # Llama 3's, unless that would be over a quarter of the model
    per_layer = (total - 2 * hidden * vocabulary) // depth
    attention = 2 * hidden * (hidden + hidden // 4)  # q and o, and k and v at a quarter of their size
    inner = max(1, (per_layer - attention) // (3 * hidden))  # the MLP takes the rest
    sizes = {"q_proj": hidden, "k_proj": hidden // 4, "v_proj": hidden // 4}
    matrices = (
        *(Matrix(name, hidden, outputs, "attention") for name, outputs in sizes.items()),
        Matrix("o_proj", hidden, hidden, "attention", closes=True),
        *(Matrix(name, hidden, inner, "mlp") for name in ("gate_proj", "up_proj")),
        Matrix("down_proj", inner, hidden, "mlp", closes=True),
    )
    layer = Layer(matrices, (hidden, hidden), 0, sum(sizes.values()), attended=2 * hidden, rotated=hidden + hidden // 4)
    rest = total - 2 * hidden * vocabulary - depth * layer.params
    return Shape(name, hidden, vocabulary, False, ((layer, depth),), rest, bare=True)
