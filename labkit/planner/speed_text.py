"""Show a plan's time and cost in words, in columns and as JSON. No estimate is shown without its range."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from labkit.planner.estimate import Estimate
from labkit.planner.speed import Speed

A_BILLION = 10**9  # the tokens for which a job of unknown size is priced
_FIGURES = ("step_seconds", "tokens_per_second", "mfu", "hours", "cost")


def rounded(value: float) -> str:
    """Format a number with three significant figures and no exponent."""
    if value == 0:
        return "0"
    places = 2 - math.floor(math.log10(value))
    return f"{round(value, places):,.{max(0, places)}f}"


def with_range(value: float, speed: Speed, unit: str = "") -> str:
    low, high = speed.range_of(value)
    return f"{rounded(value)}{unit} ({rounded(low)} to {rounded(high)})"


def in_best_unit(hours: float) -> tuple[float, str]:
    """Return a duration as a number and a unit that suits it."""
    if hours < 1 / 60:
        return hours * 3600, " seconds"
    if hours < 1:
        return hours * 60, " minutes"
    if hours > 72:
        return hours / 24, " days"
    return hours, " hours"


def on_time(plan: Estimate) -> str:
    speed = plan.speed
    if speed is None:
        return plan.speed_notes[0]
    would = "would take" if plan.fits is False or plan.refusal else "takes"
    words = (
        f"A step {would} {with_range(speed.timing.step_seconds, speed, ' s')}: "
        f"{with_range(speed.tokens_per_second, speed, ' tokens a second')}, "
        f"at an MFU of {with_range(100 * speed.mfu, speed, '%')}. Bottleneck: {speed.timing.bottleneck}."
    )
    if plan.hours is not None:
        duration, unit = in_best_unit(plan.hours)
        words += f" The job's {plan.setup.total_tokens:,} tokens take {with_range(duration, speed, unit)}."
    return words


def on_cost(plan: Estimate) -> str:
    """Return a sentence on the cost, or the empty text if there is no card or no price."""
    speed, setup = plan.speed, plan.setup
    if speed is None or setup.price is None:
        return ""
    cost = with_range(setup.price * speed.gpu_hours_for(setup.total_tokens or A_BILLION), speed)
    what = "the job costs" if setup.total_tokens else "a billion tokens cost"
    return f"At {setup.price:g} for a GPU-hour, {what} {cost}."


def breakdown(plan: Estimate) -> list[str]:
    """Return the lines of a table of the parts of one step."""
    if plan.speed is None:
        return []
    step = plan.speed.timing
    title = f"one step of {plan.setup.tokens_per_step:,} tokens"
    lines = [f"{title:<48}{'seconds':>9}{'share':>7}"]
    for name, seconds in (step.work | step.exposed).items():
        if seconds or step.hidden.get(name):
            label = f"{name}, exposed" if name in step.exposed else name
            hidden = f"  and {step.hidden[name]:,.3f} s hidden" if step.hidden.get(name) else ""
            lines.append(f"  {label:<46}{seconds:>9,.3f}{seconds / step.step_seconds:>7.0%}{hidden}")
    return lines


def table(plans: Sequence[Estimate], labels: list[str]) -> list[str]:
    """Return the lines of a table of several plans for one job. There are none if the plans have no speed."""
    setup = plans[0].setup
    tokens = setup.total_tokens or A_BILLION
    of_job = "the job" if setup.total_tokens else "1B tokens"
    cost_heading = "" if setup.price is None else "cost"
    rows = [["", "GPUs", "tokens a step", "tokens a second", "MFU", f"hours for {of_job}", cost_heading, "bottleneck"]]
    for plan, label in zip(plans, labels, strict=True):
        speed = plan.speed
        if speed is None:
            return []
        cost = "" if setup.price is None else with_range(setup.price * speed.gpu_hours_for(tokens), speed)
        figures = [
            with_range(speed.tokens_per_second, speed),
            f"{speed.mfu:.0%}",
            with_range(speed.hours_for(tokens), speed),
        ]
        remark = speed.timing.bottleneck if plan.may_run else "(it does not run)"
        rows.append([label, str(plan.layout.world_size), f"{plan.setup.tokens_per_step:,}", *figures, cost, remark])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True) if width]
        lines.append("  ".join(cells).rstrip())
    return lines


def as_json(plan: Estimate) -> dict[str, Any]:
    figures = {name: getattr(plan, name) for name in _FIGURES}
    ranges = communication = None
    if speed := plan.speed:
        ranges = {name: list(speed.range_of(value)) for name, value in figures.items() if value is not None}
        step = speed.timing
        communication = {kind: {"exposed": step.exposed[kind], "hidden": step.hidden[kind]} for kind in step.exposed}
    return figures | {
        "ranges": ranges,
        "bottleneck": plan.bottleneck,
        "time_breakdown": plan.time_breakdown,
        "communication_seconds": communication,
        "flops": plan.flops,
        "speed_notes": plan.speed_notes,
    }
