"""One model under one set-up: both layers of the estimate, and whether it fits."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Self

from labkit.errors import UserError
from labkit.layout import Layout
from labkit.planner import adapters, cards, step, textbook, units
from labkit.planner.setups import Setup
from labkit.planner.shapes import Shape

# Allowances, not predictions: neither is in `peak_bytes`, and both vary with the driver and the run.
CONTEXT_BYTES = 10**9  # CUDA's context, its libraries and NCCL's buffers
FRAGMENTATION = 0.05  # of the peak: memory that PyTorch's allocator holds in pieces too small to use


@dataclass(frozen=True, repr=False)
class Estimate:
    """Every size is in bytes, for one rank."""

    shape: Shape
    setup: Setup
    trainable_params: int
    model_states: dict[str, float]  # the textbook's weights, gradients and optimizer
    model_state_bytes: float
    host_bytes: float
    moments: list[step.Moment]
    traffic_bytes: int

    @classmethod
    def of(cls, shape: Shape, setup: Setup) -> Self:
        ep_size = setup.layout.ep_size
        if ep_size > 1 and (not shape.experts or shape.experts % ep_size):
            raise UserError(f"ep_size {ep_size} does not divide the {shape.experts} experts of {shape.name}.")
        adapters.validate(shape, setup)
        on_card, on_host = textbook.model_states(shape, setup)
        return cls(
            shape,
            setup,
            trainable_params=shape.total_params if setup.trains_base else adapters.total(shape, setup),
            model_states={name: _number(size) for name, size in on_card.items()},
            model_state_bytes=_number(sum(on_card.values(), Fraction(0))),
            host_bytes=_number(on_host),
            moments=step.moments(shape, setup),
            traffic_bytes=round(textbook.traffic(shape, setup)),
        )

    def but(self, **changes: Any) -> Self:
        return self.of(self.shape, self.setup.but(**changes))

    @property
    def layout(self) -> Layout:
        return self.setup.layout

    @property
    def total_params(self) -> int:
        return self.shape.total_params

    @property
    def active_params(self) -> int:
        return self.shape.active_params

    @property
    def peak(self) -> step.Moment:
        return max(self.moments, key=lambda moment: moment.total)

    @property
    def peak_bytes(self) -> int:
        return self.peak.total

    @property
    def headroom(self) -> dict[str, int]:
        return {"cuda_context": CONTEXT_BYTES, "fragmentation": round(FRAGMENTATION * self.peak_bytes)}

    @property
    def needed_bytes(self) -> int:
        return self.peak_bytes + sum(self.headroom.values())

    @property
    def card_bytes(self) -> int | None:
        return None if self.setup.gpu is None else cards.memory_of(self.setup.gpu)

    @property
    def fits(self) -> bool | None:
        return None if self.card_bytes is None else self.needed_bytes <= self.card_bytes

    @property
    def notes(self) -> list[str]:
        """What the figures assume, and what may surprise."""
        shape, setup = self.shape, self.setup
        notes = []
        if shape.bare:
            assumed = f"a dense model of hidden size {shape.hidden}"
            if not setup.trains_base:
                assumed += f", and an adapter of {setup.adapter_fraction:.2%} of it"
            notes.append(f"From a bare size, the peak assumes {assumed}.")
        if setup.method == "qlora" and shape.experts and setup.expert_layout == "fused":
            share = shape.expert_params / shape.total_params
            notes.append(
                f"NF4 leaves fused experts unquantized, and they are {share:.0%} of this model: QLoRA saves little."
            )
        padding = units.padding_factor(shape.experts, setup)
        if padding > 1.1:
            notes.append(
                f"FSDP2 cannot cut {shape.experts} fused experts {self.layout.shards} ways, "
                f"so it pads them {padding:.1f} times over."
            )
        if self.layout.ep_size > 1:
            notes.append(
                "This assumes that tokens spread evenly over the experts. A rank with a popular expert needs more."
            )
        if self.host_bytes:
            notes.append(f"Each rank also keeps {self.host_bytes / 1e9:,.1f} GB in the host's memory.")
        return notes


def _number(value: Fraction) -> float:
    return int(value) if value.denominator == 1 else float(value)
