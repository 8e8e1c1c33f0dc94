"""List the moments of a run at which its memory can peak. docs/planner.md describes the parts of that peak."""

from __future__ import annotations

from dataclasses import replace

from labkit.planner.setups import Setup
from labkit.planner.shapes import Shape
from labkit.planner.step import Moment, Step
from labkit.planner.zero_step import ZeroStep


def moments(shape: Shape, setup: Setup, in_flight: int = 1) -> list[Moment]:
    """Return the moments in order. Memory changes almost linearly over equal layers, so only a run's ends are listed.

    `shape` is this rank's part of the model. A pipeline's stage holds `in_flight` micro-batches at once.
    """
    if in_flight == setup.grad_accum > 1:
        # All this stage's forward passes run before any gradient exists. In the second backward pass the gradients
        # exist, but one micro-batch has been freed. Either pass can be the peak.
        first = moments(shape, setup.but(grad_accum=1), in_flight)
        second = moments(shape, setup, in_flight - 1)
        return [max(pair, key=lambda moment: moment.total) for pair in zip(first, second, strict=True)]
    return in_order(step_of(shape, setup), in_flight)


def in_order(step: Step, in_flight: int = 1) -> list[Moment]:
    shape = step.shape
    in_pass = [step.end_of_forward()]
    if shape.has_head:
        in_pass += step.loss()
    for index in reversed(_ends_of_runs(shape)):
        in_pass += step.backward_of_layer(index)
    if shape.has_embedding:
        in_pass.append(step.backward_of_embedding())
    if in_flight > 1:
        waiting = round((in_flight - 1) * step.saved_at_head())
        in_pass = [replace(m, parts=m.parts | {"activations": m.parts["activations"] + waiting}) for m in in_pass]
    return [step.loading(), step.at_rest(), *in_pass, step.optimizer_step()]


def step_of(shape: Shape, setup: Setup) -> Step:
    return ZeroStep(shape, setup) if setup.layout.uses_deepspeed else Step(shape, setup)


def _ends_of_runs(shape: Shape) -> list[int]:
    """Return the first, second and last layer of each run. The first differs from the second in what is prefetched."""
    indices = []
    first = 0
    for _, count in shape.layers:
        last = first + count - 1
        indices += sorted({first, min(first + 1, last), last})
        first = last + 1
    return indices
