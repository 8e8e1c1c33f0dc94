"""The plan that users get: an estimate that can show itself as text, with advice, and as JSON."""

from __future__ import annotations

import shlex
import textwrap
from dataclasses import asdict
from typing import Any

from labkit import formats, rules
from labkit.planner import adapters, advice, commands, evidence, speed_text
from labkit.planner.estimate import Estimate
from labkit.planner.setups import Setup
from labkit.planner.sources import load_shape


def plan(model: Any, **options: Any) -> Plan:
    """Plan a run. `model` is a preset, a config.json or its dict, a folder, a Hub id or a size.

    `options` are the fields of `Setup`, or a `layout`.
    """
    return Plan.of(load_shape(model), Setup.of(**options))


class Plan(Estimate):
    @property
    def command(self) -> str:
        """Return the `labkit plan` command that gives this plan. For a model with no name, it holds the whole config."""
        model = self.shape.config_json or self.shape.name
        if self.data is None:
            return self.setup.command(model)
        without_data = self.setup.but(total_tokens=None, mean_length=None)
        return f"{without_data.command(model)} {shlex.join(self.data.flags)}"

    @property
    def label(self) -> str:
        """Return a short name for the layout, such as "hsdp, groups of 4, no reshard" or "zero1, TP 8, PP 4"."""
        label = self.setup.strategy
        if label == "hsdp":
            label += f", groups of {self.layout.shards}"
        if self.layout.keeps_weights_gathered:
            label += ", no reshard"
        for axis, size in self.layout.model_axes.items():
            label += f", {axis.removesuffix('_size').upper()} {size}"
        return label

    def to_dict(self) -> dict[str, Any]:
        data = {
            "format_version": formats.PLAN,
            "model": self.shape.name,
            "options": asdict(self.setup),
            "total_params": self.total_params,
            "active_params": self.active_params,
            "trainable_params": self.trainable_params,
            "model_state_bytes": self.model_state_bytes,
            "model_states": self.model_states,
            "host_bytes": self.host_bytes,
            "peak_bytes": self.peak_bytes,
            "headroom": self.headroom,
            "needed_bytes": self.needed_bytes,
            "least_bytes": self.least_bytes,
            "card_bytes": self.card_bytes,
            "fits": self.fits,
            "is_uncertain": self.is_uncertain,
            "trial": "\n".join(commands.trial_of(self)) or None,
            "stack": self.stack,
            "refusal": self.refusal,
            "evidence": self.evidence,
            "host_needed_bytes": self.host_needed_bytes,
            "host_breakdown": self.host_parts,
            "traffic_bytes": self.traffic_bytes,
            "traffic_by_axis": self.traffic_by_axis,
            "stage_layers": self.stage_layers,
            "fullest_stage": self.fullest_stage,
            "bubble": self.bubble,
            "no_launch": self.no_launch,
            "notes": self.notes,
            "command": self.command,
            "peak_moment": self.peak.name,
            "breakdown": self.peak.parts,
        }
        on_experts = {
            kind: adapters.total(self.shape, self.setup.but(expert_layout=kind), "expert")
            for kind in ("fused", "separate")
        }
        if on_experts["separate"]:
            data["expert_adapter_params"] = on_experts
        data["moments"] = [{"name": moment.name, "bytes": moment.total} for moment in self.moments]
        return data | speed_text.as_json(self)

    def __repr__(self) -> str:
        rows = {
            "model states, by the textbook": self.model_state_bytes,
            f"peak allocated, at: {self.peak.name}": self.peak_bytes,
            **{f"  {part}": size for part, size in self.peak.parts.items() if size},
            "headroom: CUDA, fragmentation, the plan's error": sum(self.headroom.values()),
            "sent in each step": self.traffic_bytes,
        }
        if self.layout.model_axes:
            for axis, on_links in self.traffic_by_axis.items():
                rows |= {f"  {axis} parallelism, {link}": size for link, size in on_links.items()}
        title = f"{self.label} on {self.layout.world_size} GPU(s), for each"
        lines = [_heading(self), f"{title:<48}{'GB':>9}"]
        lines += [f"{name:<48}{_gigabytes(size)}" for name, size in rows.items()]
        host = f"host memory, for a node of {self.layout.world_size // self.layout.nodes}"
        lines.append(f"{host:<48}{_gigabytes(self.host_needed_bytes)}")
        lines += ["", textwrap.fill(advice.verdict(self), 100)]
        if self.evidence != "none":  # the verdict already warns of that case
            lines.append(textwrap.fill(evidence.IN_WORDS[self.evidence], 100))
        if trial := commands.trial_of(self):
            lines += ["", *trial]
        if self.speed:
            lines += ["", *speed_text.breakdown(self)]
        return "\n".join([*lines, "", textwrap.fill(self.on_speed, 100)])

    @property
    def on_speed(self) -> str:
        """Return sentences on how long the run takes and what it costs."""
        notes = self.speed_notes if self.speed else []
        return " ".join(filter(None, [speed_text.on_time(self), speed_text.on_cost(self), *notes]))


def table(plans: list[Plan]) -> str:
    """Return a table of several plans for one model, with a line for each."""
    labels = [row.label for row in plans]
    for index, row in enumerate(plans):
        if row.setup.checkpointing != plans[0].setup.checkpointing:
            labels[index] += f", checkpointing {'on' if row.setup.checkpointing else 'off'}"
        if row.setup.grad_accum != min(other.setup.grad_accum for other in plans):
            labels[index] += f", {row.setup.grad_accum} passes"
    width = max(30, *map(len, labels))
    lines = [
        _heading(plans[0]),
        f"{'GB for each GPU':<{width}} GPUs   states     peak   needed     sent  host (node)  fits       peaks at",
    ]
    for row, label in zip(plans, labels, strict=True):
        sizes = (row.model_state_bytes, row.peak_bytes, row.needed_bytes, row.traffic_bytes)
        columns = "".join(_gigabytes(size) for size in sizes)
        columns += f"{row.host_needed_bytes / 1e9:>13,.0f}"
        fits = "uncertain" if row.is_uncertain else {True: "yes", False: "no", None: "-"}[row.fits]
        remark = row.peak.name
        if row.no_launch:
            remark += " (labkit has no launch)"
        if reason := rules.why_not(row.job):
            fits = "no"
            remark = f"(it cannot run: {reason.cause})"
        lines.append(f"{label:<{width}}{row.layout.world_size:>5}{columns}  {fits:<9}  {remark}")
    if speeds := speed_text.table(plans, labels):
        lines += ["", *speeds]
    return "\n".join(lines)


def _heading(plan: Plan) -> str:
    setup = plan.setup
    counts = f"{plan.total_params:,} parameters"
    if plan.active_params != plan.total_params:
        counts += f", {plan.active_params:,} active"
    checkpointing = "on" if setup.checkpointing else "off"
    if setup.selective != "none":
        checkpointing = f"selective ({setup.selective})"
    where = "in each replica" if plan.layout.model_axes else "on each GPU"
    method = setup.method if setup.objective == "sft" else f"{setup.objective.upper()}, {setup.method}"
    batch = f"{setup.batch} pair(s)" if setup.objective == "dpo" else setup.batch
    return (
        f"{plan.shape.name}: {counts}, {plan.trainable_params:,} trained\n"
        f"{method}, {setup.precision} precision, batch {batch} x {setup.seq_len} tokens {where}, "
        f"checkpointing {checkpointing}, {setup.loss} loss\n{textwrap.fill(plan.stack, 100)}\n"
    )


def _gigabytes(size: float) -> str:
    decimals = 2 if size < 1e12 else 0  # so that a space stays between two columns
    return f"{size / 1e9:>9,.{decimals}f}"
