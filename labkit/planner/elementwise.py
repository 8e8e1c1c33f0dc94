"""Count the work between the matrix products: norms, activations, casts and the optimizer.

This work has little arithmetic, so its time depends on the bytes that it reads and writes, and on the number of
kernels. The figures count PyTorch's operators in transformers' layers, at 16 bits. A test counts them again.
"""

from __future__ import annotations

from dataclasses import dataclass

from labkit.planner import activations, adapters, textbook, units
from labkit.planner.setups import Setup
from labkit.planner.shapes import Layer, Shape


@dataclass(frozen=True)
class Count:
    """A number of bytes or of kernels, in forward and in backward."""

    forward: float = 0
    backward: float = 0

    def __add__(self, other: Count) -> Count:
        return Count(self.forward + other.forward, self.backward + other.backward)

    def __mul__(self, times: float) -> Count:
        return Count(self.forward * times, self.backward * times)


@dataclass(frozen=True)
class Fusable:
    """The bytes read and written for each value, in the work that a compiler or a library of kernels can fuse."""

    rms_norm: Count
    rotary: Count
    gate: Count  # the product of the activated gate and up
    dispatch: Count  # sorting a token's copy to its expert and back, and weighing it
    adapter_output: Count  # scaled, and added to the base's
    adapter_cast: Count  # PEFT casts an adapter's input to fp32


# transformers' RMSNorm is eight operators, most of them in fp32.
UNFUSED = Fusable(
    rms_norm=Count(36, 88),
    rotary=Count(22, 38),
    gate=Count(6, 12),
    dispatch=Count(20, 32),
    adapter_output=Count(10, 4),
    adapter_cast=Count(12, 12),
)
# A fused kernel reads each of its inputs once, and writes each of its outputs once.
FUSED = Fusable(
    rms_norm=Count(4, 10),
    rotary=Count(4, 4),
    gate=Count(2, 4),
    dispatch=Count(8, 10),
    adapter_output=Count(4, 0),
    adapter_cast=Count(0, 0),
)

# Bytes read and written for each value, in all other work
LAYER_NORM = Count(4, 10)
AROUND_ATTENTION = Count(4, 16)  # inside its kernels: loading its inputs, and summing the queries' gradient in fp32
ACTIVATION = Count(4, 6)
RESIDUAL = Count(6, 6)  # an addition; in backward, that of two gradients of one tensor
SCORE = Count(3, 3)  # for each byte of scores that is kept, where attention must form them
FULL_LOSS = Count(14, 26)  # for each logit: a cast to fp32 and a softmax
FUSED_LOSS = Count(2, 4)
ADAPTER_INPUT = Count(0, 6)

# Kernels
LAYER = Count(22, 39)
RMS_NORM_KERNELS = Count(8, 16)
ROUTER = Count(18, 19)
ADAPTER = Count(6, 7)
SEPARATE_EXPERT = Count(12, 20)

# The values that a step of each optimizer reads and writes for one parameter; clipping adds three.
_OPTIMIZER_VALUES = {"adamw": 20, "adamw-fused": 7, "adamw-8bit": 4, "sgd": 8}
_CLIPPING_VALUES = 3


def bytes_in_layers(shape: Shape, setup: Setup) -> Count:
    """Return the bytes that the layers read and write in one pass. Checkpointing repeats the forward part."""
    total = Count()
    for layer, depth in shape.layers:
        of_tokens = _for_one_token(layer, shape, setup) * setup.usual_tokens
        total += (of_tokens * (setup.compute_bytes / 2) + _for_weights(layer, shape, setup)) * depth
    return total


def bytes_in_loss(shape: Shape, setup: Setup) -> Count:
    is_fused = setup.loss == "fused" and not setup.in_expert_loop  # that loop takes a full loss of each chunk
    return (FUSED_LOSS if is_fused else FULL_LOSS) * (setup.usual_tokens * shape.logits)


def _for_one_token(layer: Layer, shape: Shape, setup: Setup) -> Count:
    work = FUSED if setup.fused_kernels else UNFUSED
    normed = sum(layer.norms) * setup.share_between_blocks + sum(layer.head_norms)
    total = (LAYER_NORM if layer.has_fused_norms else work.rms_norm) * normed
    total += work.rotary * layer.rotated
    total += AROUND_ATTENTION * (layer.attended * setup.cp_size)  # a ring attends to one rank's keys at a time
    total += RESIDUAL * (2 * shape.hidden * setup.share_between_blocks)
    total += SCORE * (layer.score_bytes * setup.row_length)
    total += work.dispatch * (layer.top_k * shape.hidden)
    for role, uses in (("mlp", 1), ("expert", layer.top_k)):
        inner = sum(m.inputs for m in layer.of(role) if m.closes)
        is_gated = sum(m.outputs for m in layer.of(role) if not m.closes) >= 2 * inner
        total += (ACTIVATION + work.gate if is_gated else ACTIVATION) * (inner * uses)

    for matrix, _ in adapters.in_layer(layer, setup):
        if adapters.is_linear(matrix, setup):
            uses = layer.top_k if matrix.role == "expert" else 1
            at_input = ADAPTER_INPUT + work.adapter_cast if activations.casts_for_adapters(setup) else ADAPTER_INPUT
            total += (at_input * matrix.inputs + work.adapter_output * matrix.outputs) * uses
    return total


def _for_weights(layer: Layer, shape: Shape, setup: Setup) -> Count:
    """Return the bytes that a pass moves for a layer's weights, however few tokens it has."""
    unit = units.of_layer(layer, shape, setup)
    total = Count()
    if packed := textbook.quantization(shape, setup):
        linear = sum(m.params for m in layer.matrices if adapters.is_linear(m, setup))
        total += Count(1, 1) * (linear * (packed.bits / 8 + setup.compute_bytes))  # unpacked for each product
    if activations.uses_autocast(setup):
        total += Count(1.5, 1.5) * unit.weights  # read in fp32 and written in 16 bits, and its gradient the other way
    merged = sum(m.params for m, _ in adapters.in_layer(layer, setup) if not adapters.is_linear(m, setup))
    total += Count(3, 0) * (merged * setup.compute_bytes)  # PEFT adds the adapter to fused experts
    if setup.layout.state_shards > 1:  # copied out of the buffer that gathers them, and into the one that reduces them
        total += Count(2 * unit.gathered, 2 * unit.unreduced)
    return total + Count(0, 3 * unit.gradients * (1 - 1 / setup.grad_accum))  # added to those of earlier passes


def kernels(shape: Shape, setup: Setup) -> Count:
    """Return the kernels that Python must start in one pass, matrix products included."""
    total = Count()
    for layer, depth in shape.layers:
        adapted = sum(m.copies if adapters.is_linear(m, setup) else 1 for m, _ in adapters.in_layer(layer, setup))
        in_layer = LAYER + ADAPTER * adapted
        norm_is_fused = layer.has_fused_norms or setup.fused_kernels
        in_layer += (Count(1, 1) if norm_is_fused else RMS_NORM_KERNELS) * len(layer.norms + layer.head_norms)
        if layer.experts:
            in_layer += ROUTER
        if setup.expert_layout == "separate":
            in_layer += SEPARATE_EXPERT * (layer.experts / setup.layout.ep_size)
        total += in_layer * depth
    return total


def optimizer_bytes(setup: Setup) -> float:
    """Return the bytes that the optimizer's step reads and writes for one parameter."""
    name = setup.optimizer
    if name == "adamw" and setup.layout.uses_deepspeed and setup.layout.offload:
        name = "adamw-fused"  # DeepSpeed brings its own, for the CPU
    return (_OPTIMIZER_VALUES[name] + _CLIPPING_VALUES) * units.master_bytes(setup)
