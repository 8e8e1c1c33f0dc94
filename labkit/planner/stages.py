"""Find the part of a model that one rank computes with, under tensor and pipeline parallelism.

Each part is a `Shape` of its own, so the rest of the planner treats it as a smaller model.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from labkit.planner.setups import Setup
from labkit.planner.shapes import Layer, Matrix, Shape, runs_of


@dataclass(frozen=True)
class Stage:
    """Neighbouring pipeline stages that are alike. A model with no pipeline is one stage."""

    shape: Shape
    first: int = 0  # the number of the first of these stages, which holds the most micro-batches
    count: int = 1


def of(shape: Shape, setup: Setup) -> list[Stage]:
    if setup.tp_size > 1:
        shape = _split_matrices(shape, setup)
    if setup.pp_size == 1:
        return [Stage(shape)]

    stages: list[Stage] = []
    layers = [layer for layer, count in shape.layers for _ in range(count)]
    start = 0
    for number, depth in enumerate(depths(shape, setup)):
        is_first, is_last = number == 0, number == setup.pp_size - 1
        part = replace(
            shape,
            layers=runs_of(layers[start : start + depth]),
            tied=False,
            is_tied_to_other_end=shape.tied and (is_first or is_last),
            has_embedding=is_first,
            has_head=is_last,
            other_params=shape.other_params if is_last else 0,
            expert_bias_params=shape.expert_bias_params * depth // shape.depth,
        )
        start += depth
        if stages and stages[-1].shape == part:
            stages[-1] = replace(stages[-1], count=stages[-1].count + 1)
        else:
            stages.append(Stage(part, number))
    return stages


def in_flight(stage: Stage, setup: Setup) -> int:
    """Return how many micro-batches' activations a stage holds. Under 1F1B, that is one more than the stages after it."""
    return min(setup.pp_size - stage.first, setup.grad_accum)


# Pipeline parallelism


def depths(shape: Shape, setup: Setup) -> list[int]:
    """Return the layers in each stage, chosen to make the slowest stage fast. The last stage also has the head."""
    others = setup.pp_size - 1
    if not others:
        return [shape.depth]
    in_layers = sum(_work(layer, setup) * count for layer, count in shape.layers)
    head = shape.embedding_params / (in_layers / shape.depth)  # the head's work, as a number of layers

    def slowest(in_last: int) -> float:
        return max(in_last + head, math.ceil((shape.depth - in_last) / others))

    most = max(0, min(shape.depth // setup.pp_size, shape.depth - others))
    in_last = min(range(most, -1, -1), key=slowest)
    each, spare = divmod(shape.depth - in_last, others)
    if not each:
        return [1] * spare + [0] * (others - spare) + [in_last]
    # Early stages hold more micro-batches, so the spare layers go to late ones.
    return [each] * (others - spare) + [each + 1] * spare + [in_last]


def _work(layer: Layer, setup: Setup) -> float:
    """Count the multiplications in one token's forward pass, with causal attention."""
    in_matrices = sum(m.inputs * m.outputs * (layer.top_k if m.role == "expert" else 1) for m in layer.matrices)
    return in_matrices + layer.attended * setup.row_length / 2


# Tensor parallelism


def _split_matrices(shape: Shape, setup: Setup) -> Shape:
    tp_size = setup.tp_size
    layers = tuple((_split_layer(layer, tp_size), count) for layer, count in shape.layers)
    # TRL's fused loss gathers the whole head on every rank. Loops with a pipeline or sequence parallelism split the loss.
    gathers_head = setup.loss == "fused" and setup.pp_size == 1 and not setup.sequence_parallel
    return replace(
        shape,
        layers=layers,
        vocabulary=math.ceil(shape.vocabulary / tp_size),
        head_slices=tp_size if gathers_head else 1,
    )


def _split_layer(layer: Layer, tp_size: int) -> Layer:
    def share(width: int) -> int:
        return math.ceil(width / tp_size)

    def split(matrix: Matrix) -> Matrix:
        if matrix.role == "router":
            return matrix
        if matrix.closes:
            return replace(matrix, inputs=share(matrix.inputs))  # row-parallel
        return replace(matrix, outputs=share(matrix.outputs))  # column-parallel

    return replace(
        layer,
        matrices=tuple(map(split, layer.matrices)),
        head_norms=tuple(map(share, layer.head_norms)),
        attention_width=share(layer.attention_width),
        score_bytes=share(layer.score_bytes),
        attended=share(layer.attended),
        rotated=share(layer.rotated),
    )
