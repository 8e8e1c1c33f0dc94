"""The estimate for one model under one set-up: its memory, whether it fits, and its speed."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any, Self

from labkit import rules
from labkit.errors import UserError
from labkit.layout import Layout
from labkit.planner import (
    adapters,
    cards,
    evidence,
    flops,
    headroom,
    links,
    loading,
    post_training,
    stages,
    step,
    textbook,
    traffic,
    units,
)
from labkit.planner.moments import moments
from labkit.planner.setups import Setup
from labkit.planner.shapes import Shape
from labkit.planner.speed import Speed, why_none

MUCH_HOST_MEMORY = 100 * 10**9  # more than a user would have without asking for it


@dataclass(frozen=True)
class PricedData:
    """The data file from which a job's tokens were counted."""

    flags: tuple[str, ...]  # --dataset, --epochs and how the file is read, for `labkit plan` and the trainers alike
    note: str


@dataclass(frozen=True, repr=False)
class Estimate:
    """Every size is in bytes, for one rank. In a pipeline, that rank belongs to the stage that needs the most memory."""

    shape: Shape
    setup: Setup
    trainable_params: int
    model_states: dict[str, float]  # the textbook's weights, gradients and optimizer
    model_state_bytes: float
    host_bytes: float
    moments: list[step.Moment]
    traffic_bytes: int
    data: PricedData | None = None
    fullest_stage: int = 0

    @classmethod
    def of(cls, shape: Shape, setup: Setup) -> Self:
        ep_size = setup.layout.ep_size
        if ep_size > 1 and (not shape.experts or shape.experts % ep_size):
            raise UserError(f"ep_size {ep_size} does not divide the {shape.experts} experts of {shape.name}.")
        if setup.trains_base and (reason := rules.why_not_in_full(shape.traits)):
            raise UserError(f"{shape.name} cannot be fine-tuned in full, because {reason}.")
        adapters.validate(shape, setup)
        fullest, its_moments = _fullest_stage(shape, setup)
        on_card, on_host = textbook.model_states(fullest.shape, setup)
        return cls(
            shape,
            setup,
            trainable_params=shape.total_params if setup.trains_base else adapters.total(shape, setup),
            model_states={name: _number(size) for name, size in on_card.items()},
            model_state_bytes=_number(sum(on_card.values(), Fraction(0))),
            host_bytes=_number(on_host),
            moments=its_moments,
            traffic_bytes=round(_sent_bytes(fullest.shape, setup)),
            fullest_stage=fullest.first,
        )

    def but(self, **changes: Any) -> Self:
        """Return the estimate with these options changed. It keeps its data file unless the rows or the tokens change."""
        changed = self.of(self.shape, self.setup.but(**changes))
        if {"batch", "seq_len", "packing", "mean_length", "total_tokens"} & changes.keys():
            return changed
        return dataclasses.replace(changed, data=self.data)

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

    @cached_property
    def headroom(self) -> dict[str, int]:
        (at_rest,) = [moment.total for moment in self.moments if moment.name == step.AT_REST]
        return headroom.of(self.setup, self.evidence, self.peak_bytes, at_rest)

    @property
    def least_bytes(self) -> int:
        """Return the size below which a card is too small, even if the allocator wastes nothing."""
        return self.peak_bytes + headroom.CONTEXT_BYTES

    @property
    def needed_bytes(self) -> int:
        """Return the size from which a card is large enough."""
        return self.peak_bytes + sum(self.headroom.values())

    @property
    def card_bytes(self) -> int | None:
        return None if self.setup.gpu is None else cards.memory_of(self.setup.gpu)

    @property
    def stage_layers(self) -> list[int]:
        """Return the number of layers in each stage of the pipeline."""
        return stages.depths(self.shape, self.setup)

    @property
    def traffic_by_axis(self) -> dict[str, dict[str, int]]:
        """Split `traffic_bytes` by the kind of parallelism, and by whether its group stays within a node."""
        if self.setup.objective != "sft":  # it has only data parallelism
            link = "between nodes" if self.layout.nodes > 1 else "within a node"
            return {"data": {link: self.traffic_bytes}} if self.traffic_bytes else {}
        (stage,) = [stage for stage in stages.of(self.shape, self.setup) if stage.first == self.fullest_stage]
        found: dict[str, dict[str, int]] = {}
        for transfer in traffic.between_ranks(stage.shape, self.setup, self.setup.tokens):
            link = "between nodes" if links.crosses_nodes(transfer, self.setup) else "within a node"
            on_links = found.setdefault(transfer.axis, {})
            on_links[link] = on_links.get(link, 0) + round(transfer.sent)
        return found

    @property
    def bubble(self) -> float:
        """Return the share of a step for which a pipeline's stages idle under 1F1B, if they are equally fast."""
        return (self.setup.pp_size - 1) / (self.setup.grad_accum + self.setup.pp_size - 1)

    @cached_property
    def host_parts(self) -> dict[str, int]:
        """Return the host memory that a node needs for all its ranks. `host_bytes` is what one rank offloads."""
        return loading.on_node(self.shape, self.setup, self.host_bytes)

    @property
    def host_needed_bytes(self) -> int:
        return sum(self.host_parts.values())

    @property
    def fits_host(self) -> bool | None:
        return None if self.setup.node_bytes is None else self.host_needed_bytes <= self.setup.node_bytes

    @property
    def fits(self) -> bool | None:
        """Return whether there is surely enough memory. With no card named, return None unless the host is too small."""
        if self.fits_host is False:
            return False
        return None if self.card_bytes is None else self.needed_bytes <= self.card_bytes

    @property
    def is_uncertain(self) -> bool:
        """Return whether the card has room for the peak, but not for all the headroom. `fits` is then False."""
        if self.card_bytes is None or self.fits_host is False:
            return False
        return self.least_bytes <= self.card_bytes < self.needed_bytes

    @property
    def is_too_large(self) -> bool:
        """Return whether the card or the host is surely too small."""
        return self.fits is False and not self.is_uncertain

    @property
    def is_too_long(self) -> bool:
        """Return whether the sequences are longer than the context that the model was made for."""
        context = self.shape.traits.context
        return context is not None and 0 < context < self.setup.seq_len

    @property
    def job(self) -> rules.Job:
        setup = self.setup
        return rules.Job(
            layout=self.layout,
            in_expert_loop=self.layout.ep_size > 1,
            method=setup.method,
            optimizer=setup.optimizer,
            precision=setup.precision,
            seq_len=setup.seq_len,
            model=self.shape.traits,
            card=cards.capability_of(setup.gpu),
            sequence_parallel=setup.sequence_parallel,
        )

    @property
    def refusal(self) -> str | None:
        """Return why the trainers would refuse this run, however much memory there is."""
        reason = rules.why_not(self.job)
        return str(reason) if reason else None

    @property
    def no_launch(self) -> str | None:
        """Return why labkit does not launch this layout, although other trainers do, and which lab has a script."""
        reason = rules.why_no_launch(self.job)
        return str(reason) if reason else None

    @property
    def is_approved(self) -> bool:
        """Return whether the plan fits and the trainers would accept it."""
        return bool(self.fits) and self.refusal is None

    @property
    def may_run(self) -> bool:
        """Return whether the plan fits or is uncertain, and the trainers would accept it."""
        return (bool(self.fits) or self.is_uncertain) and self.refusal is None

    @property
    def evidence(self) -> str:
        """Return gpu, cpu or none: where plans of this kind have been compared with a measurement."""
        return evidence.level(self.shape, self.setup)

    @property
    def stack(self) -> str:
        """Return a sentence that names the software whose memory and time the plan counts."""
        return evidence.stack(self.setup)

    @property
    def notes(self) -> list[str]:
        """Return sentences on what the figures assume, and on what may surprise the user."""
        shape, setup = self.shape, self.setup
        notes = []
        if shape.bare:
            assumed = f"a dense model of hidden size {shape.hidden}"
            if not setup.trains_base:
                assumed += f", and an adapter of {setup.adapter_fraction:.2%} of it"
            notes.append(f"Only the model's size is known, so the peak assumes {assumed}.")
        stored_as = shape.traits.stored_as
        if shape.traits.packed_as:
            notes.append(f"The checkpoint is quantized already, so its weights are planned as {stored_as}.")
        elif stored_as:
            notes.append(f"The checkpoint is stored in {stored_as.method}, and is unpacked to train.")
        if textbook.quantization(shape, setup) and shape.experts and setup.expert_layout == "fused":
            share = shape.expert_params / shape.total_params
            notes.append(
                f"This model's experts cannot be stored in 4 bits, and they are {share:.0%} of its weights. So QLoRA saves little."
            )
        padding = units.padding_factor(shape.experts, setup)
        if padding > 1.1:
            notes.append(
                f"FSDP2 cannot split {shape.experts} fused experts evenly over {self.layout.state_shards} ranks, "
                f"so it pads them to {padding:.1f} times their size, and more GPUs do not help. ZeRO-3 does not pad."
            )
        if shape.traits.context and setup.seq_len > shape.traits.context:
            notes.append(f"The model was made for sequences of up to {shape.traits.context:,} tokens.")
        if self.layout.ep_size > 1:
            notes.append(
                "This assumes that tokens spread evenly over the experts. A rank with a popular expert needs more."
            )
        if self.host_bytes:
            notes.append(f"Each rank also keeps {self.host_bytes / 1e9:,.1f} GB in the host's memory.")
        if setup.node_bytes is None and self.host_needed_bytes > MUCH_HOST_MEMORY:
            notes.append(f"A node needs {self.host_needed_bytes / 1e9:,.0f} GB of host memory.")
        if cards.capability_of(setup.gpu) == (7, 0):
            notes.append("PyPI's torch 2.13 does not run on a V100: install a build for CUDA 12.6.")
        if setup.precision == "fp16":
            notes.append("It trains in fp16 with loss scaling, for cards that have no bf16.")
        if self.refusal:
            return notes  # it cannot run, so cautions about running it would only distract
        return notes + post_training.notes(shape, setup) + _notes_on_axes(self) + evidence.cautions(shape, setup)

    # Time and cost. Each figure is None without a named card. `hours` also needs the job's tokens, and `cost` a price.

    @property
    def flops(self) -> dict[str, float] | None:
        """Return one rank's FLOPs in one step of supervised fine-tuning. Other objectives have no such count."""
        return flops.per_step(self.shape, self.setup) if self.setup.objective == "sft" else None

    @cached_property
    def speed(self) -> Speed | None:
        return Speed.of(self.shape, self.setup)

    @property
    def step_seconds(self) -> float | None:
        return self.speed.timing.step_seconds if self.speed else None

    @property
    def tokens_per_second(self) -> float | None:
        return self.speed.tokens_per_second if self.speed else None

    @property
    def mfu(self) -> float | None:
        return self.speed.mfu if self.speed else None

    @property
    def bottleneck(self) -> str | None:
        return self.speed.timing.bottleneck if self.speed else None

    @property
    def time_breakdown(self) -> dict[str, float] | None:
        """Split `step_seconds` into each kind of work, and each kind of communication that does not overlap."""
        return self.speed.timing.work | self.speed.timing.exposed if self.speed else None

    @property
    def hours(self) -> float | None:
        tokens = self.setup.total_tokens
        return self.speed.hours_for(tokens) if self.speed and tokens else None

    @property
    def cost(self) -> float | None:
        if self.hours is None or self.setup.price is None:
            return None
        return self.hours * self.layout.world_size * self.setup.price

    @property
    def speed_notes(self) -> list[str]:
        notes = self.speed.notes if self.speed else [why_none(self.setup)]
        return [*notes, self.data.note] if self.data else notes


def _fullest_stage(shape: Shape, setup: Setup) -> tuple[stages.Stage, list[step.Moment]]:
    """Return the pipeline stage with the highest peak, and its moments."""
    if setup.objective != "sft":
        (only_stage,) = stages.of(shape, setup)
        return only_stage, post_training.moments_of(shape, setup)
    candidates = []
    for stage in stages.of(shape, setup):
        candidates.append((stage, moments(stage.shape, setup, stages.in_flight(stage, setup))))
    return max(candidates, key=lambda candidate: max(moment.total for moment in candidate[1]))


def _sent_bytes(shape: Shape, setup: Setup) -> float:
    if setup.objective != "sft":
        return post_training.sent_bytes(shape, setup)
    return sum(transfer.sent for transfer in traffic.between_ranks(shape, setup, setup.tokens))


def _notes_on_axes(plan: Estimate) -> list[str]:
    setup = plan.setup
    notes = []
    if setup.pp_size > 1:
        *others, last = plan.stage_layers
        each = " or ".join(map(str, sorted(set(others))))
        notes.append(
            f"The last stage has the head and {last} layer(s), the others have {each}, and stage {plan.fullest_stage} needs the most memory. "
            f"Under 1F1B with {setup.grad_accum} micro-batch(es), equally fast stages are idle for {plan.bubble:.0%} of a step."
        )
    if "between nodes" in plan.traffic_by_axis.get("tensor", {}):
        notes.append("A TP group spans nodes, so every layer waits for the network.")
    if plan.no_launch:
        notes.append(f"{plan.no_launch}.")
    return notes


def _number(value: Fraction) -> float:
    return int(value) if value.denominator == 1 else float(value)
