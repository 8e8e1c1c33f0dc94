"""A plan: one model under one set-up, with both layers of the estimate."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from fractions import Fraction
from typing import Any

from labkit.errors import UserError
from labkit.planner import adapters, cards, holdings, step, textbook
from labkit.planner.setups import Setup
from labkit.planner.shapes import Shape

# Allowances, not predictions: neither is in `peak_bytes`, and both vary with the driver and the run.
CONTEXT_BYTES = 10**9  # CUDA's context, its libraries and NCCL's buffers
FRAGMENTATION = 0.05  # of the peak: memory that PyTorch's allocator holds in pieces too small to use


@dataclass(frozen=True, repr=False)
class Plan:
    shape: Shape
    setup: Setup
    trainable_params: int
    model_states: dict[str, float]  # the textbook's weights, gradients and optimizer
    model_state_bytes: float
    host_bytes: float
    moments: list[step.Moment]
    traffic_bytes: int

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
    def command(self) -> str:
        return self.setup.command(self.shape.name)

    @property
    def notes(self) -> list[str]:
        shape, setup, notes = self.shape, self.setup, []
        if shape.bare:
            adapter = f", and an adapter of {setup.adapter_fraction:.2%} of it" * (setup.method != "full")
            notes.append(f"From a bare size, the peak assumes a dense model of hidden size {shape.hidden}{adapter}.")
        if setup.method == "qlora" and shape.experts and setup.expert_layout == "fused":
            share = shape.expert_params / shape.total_params
            notes.append(
                f"NF4 leaves fused experts unquantized, and they are {share:.0%} of this model: QLoRA saves little."
            )
        if (padded := holdings.padding(shape.experts, setup)) > 1.1:
            notes.append(
                f"FSDP2 cannot cut {shape.experts} fused experts {setup.group} ways, so it pads them {padded:.1f} times over."
            )
        if setup.ep_size > 1:
            notes.append(
                "This assumes that tokens spread evenly over the experts. A rank with a popular expert needs more."
            )
        if self.host_bytes:
            notes.append(f"Each rank also keeps {self.host_bytes / 1e9:,.1f} GB in the host's memory.")
        return notes

    def but(self, **changes: Any) -> Plan:
        return make_plan(self.shape, self.setup.but(**changes))

    def to_dict(self) -> dict[str, Any]:
        names = "total_params active_params trainable_params model_state_bytes model_states host_bytes peak_bytes"
        names += " headroom needed_bytes card_bytes fits traffic_bytes notes command"
        data = {"format_version": 1, "model": self.shape.name, "options": asdict(self.setup)}
        data |= {name: getattr(self, name) for name in names.split()}
        data |= {"peak_moment": self.peak.name, "breakdown": self.peak.parts}
        if adapters.total(self.shape, self.setup.but(expert_layout="separate"), "expert"):
            layouts = ("fused", "separate")
            data["expert_adapter_params"] = {
                k: adapters.total(self.shape, self.setup.but(expert_layout=k), "expert") for k in layouts
            }
        return data | {"moments": [{"name": moment.name, "bytes": moment.total} for moment in self.moments]}

    def __repr__(self) -> str:
        from labkit.planner import text

        return text.one(self)


def _number(value: Fraction) -> float:
    return int(value) if value.denominator == 1 else float(value)


def make_plan(shape: Shape, setup: Setup) -> Plan:
    if setup.ep_size > 1 and (not shape.experts or shape.experts % setup.ep_size):
        raise UserError(f"ep_size {setup.ep_size} does not divide the {shape.experts} experts of {shape.name}.")
    adapters.validate(shape, setup)
    states, host = textbook.model_states(shape, setup)
    return Plan(
        shape,
        setup,
        trainable_params=shape.total_params if setup.method == "full" else adapters.total(shape, setup),
        model_states={name: _number(size) for name, size in states.items()},
        model_state_bytes=_number(sum(states.values(), Fraction(0))),
        host_bytes=_number(host),
        moments=step.moments(shape, setup),
        traffic_bytes=round(textbook.traffic(shape, setup)),
    )
