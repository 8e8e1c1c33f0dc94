"""Plans as text."""

from __future__ import annotations

import textwrap

from labkit.planner import advice
from labkit.planner.plans import Plan


def _gb(size: float) -> str:
    return f"{size / 1e9:>9,.2f}"


def heading(plan: Plan) -> str:
    setup = plan.setup
    active = f", {plan.active_params:,} active" * (plan.active_params != plan.total_params)
    return (
        f"{plan.shape.name}: {plan.total_params:,} parameters{active}, {plan.trainable_params:,} trained\n"
        f"{setup.method}, {setup.precision} precision, batch {setup.batch} x {setup.seq_len} tokens on each GPU, "
        f"checkpointing {'on' if setup.checkpointing else 'off'}, {setup.loss} loss\n"
    )


def label(plan: Plan) -> str:
    setup = plan.setup
    group = f", groups of {setup.group}" * (setup.strategy == "hsdp")
    return setup.strategy + group + ", no reshard" * (setup.fsdp and not setup.reshard)


def one(plan: Plan) -> str:
    lines = [heading(plan), f"{f'{label(plan)} on {plan.setup.gpus} GPU(s), for each':<48}{'GB':>9}"]
    lines.append(f"{'model states, by the textbook':<48}{_gb(plan.model_state_bytes)}")
    lines.append(f"{f'peak allocated, at: {plan.peak.name}':<48}{_gb(plan.peak_bytes)}")
    lines += [f"  {part:<46}{_gb(size)}" for part, size in plan.peak.parts.items() if size]
    lines.append(f"{'headroom for CUDA context and fragmentation':<48}{_gb(sum(plan.headroom.values()))}")
    lines.append(f"{'sent in each step':<48}{_gb(plan.traffic_bytes)}")
    return "\n".join([*lines, "", textwrap.fill(advice.verdict(plan), 100)])


def table(plans: list[Plan]) -> str:
    lines = [heading(plans[0]), f"{'GB for each GPU':<31}GPUs   states     peak   needed     sent  fits  peaks at"]
    for plan in plans:
        sizes = "".join(map(_gb, (plan.model_state_bytes, plan.peak_bytes, plan.needed_bytes, plan.traffic_bytes)))
        fits = {True: "yes", False: "no", None: "-"}[plan.fits]
        lines.append(f"{label(plan):<30}{plan.setup.gpus:>5}{sizes}  {fits:<4}  {plan.peak.name}")
    return "\n".join(lines)
