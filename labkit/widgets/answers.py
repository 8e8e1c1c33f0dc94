"""Show a plan's three answers as HTML: does it fit, how long does it take, and how much does it cost."""

from __future__ import annotations

import itertools
import shlex
from html import escape

from labkit import palette, planner
from labkit.planner import Plan, commands, post_training, sources, speed_text, step
from labkit.planner.speed_text import A_BILLION, rounded
from labkit.widgets import charts, fields
from labkit.widgets.charts import Bar

MEMORY_COLOURS = {
    **dict(zip(step.PARTS, palette.COLOURS, strict=True)),
    **dict(zip(post_training.PARTS, ("#332288", "#882255", "#999933"), strict=True)),  # from Paul Tol's muted colours
    "headroom": "#cccccc",
}
_WAITING = "exposed communication"
_TIME = {
    "matrix products": palette.BLUE,
    "attention": palette.SKY,
    "memory-bound work": palette.GREEN,
    "recomputation": palette.PINK,
    "starting kernels": palette.GREY,
    "optimizer": palette.YELLOW,
    "contention": palette.ORANGE,
    "pipeline bubble": "#cccccc",
    _WAITING: palette.RED,
}
# Where there is no clipboard, as on a plain http address, the text is left selected.
_COPY = (
    "const code = this.previousElementSibling; getSelection().selectAllChildren(code); "
    "navigator.clipboard?.writeText(code.textContent).then(() => this.textContent = 'Copied')"
)


def of(outcome: fields.Outcome) -> str:
    """Return the HTML for a plan. For a problem, return only its message: an earlier plan's figures would mislead."""
    plan = outcome.plan
    if plan is None:
        problem = f'<div class="tile bad" role="alert"><b>There is no plan</b>{escape(outcome.problem)}</div>'
        return f'<div class="tiles">{problem}</div>'
    others = planner.compare(plan)
    tiles = _fit_tile(plan) + _time_tile(plan) + _cost_tile(plan)
    return f'<div class="tiles">{tiles}</div>{_memory(plan, others)}{_time(plan, others)}{_cost(plan)}{_commands(plan)}'


def _tile(question: str, answer: str, detail: str, look: str = "") -> str:
    return f'<div class="tile {look}"><small>{question}</small><b>{escape(answer)}</b>{escape(detail)}</div>'


def _fit_tile(plan: Plan) -> str:
    needs = f"{plan.needed_bytes / 1e9:,.1f} of {(plan.card_bytes or 0) / 1e9:,.1f} GB"
    if plan.is_too_long:
        return _tile(fields.FIT, "Too long", f"The model takes up to {plan.shape.traits.context:,} tokens", "bad")
    if plan.is_uncertain and not plan.refusal:
        return _tile(fields.FIT, "Uncertain", f"{plan.least_bytes / 1e9:,.1f} to {needs}", "unsure")
    if plan.is_too_large:
        return _tile(fields.FIT, "No", "The host's memory is too small" if plan.fits_host is False else needs, "bad")
    if plan.refusal:
        return _tile(fields.FIT, "It cannot run", "The reason is below", "bad")
    return _tile(fields.FIT, "Yes", needs, "good")


def _estimate_tile(question: str, value: float, unit: str, plan: Plan, remark: str = "") -> str:
    assert plan.speed is not None
    low, high = plan.speed.range_of(value)
    what = "for the job" if plan.setup.total_tokens else "for 1B tokens"
    look = "" if plan.may_run else "faded"
    return _tile(question, rounded(value) + unit, f"{rounded(low)} to {rounded(high)}, {what}{remark}", look)


def _time_tile(plan: Plan) -> str:
    if plan.setup.objective != "sft":
        return _tile(fields.TIME, "Unknown", "Only supervised fine-tuning has a time estimate")
    if plan.speed is None:
        return _tile(fields.TIME, "Unknown", "Name a card: its memory alone does not tell its speed")
    hours = plan.speed.hours_for(plan.setup.total_tokens or A_BILLION)
    return _estimate_tile(fields.TIME, *speed_text.in_best_unit(hours), plan)


def _cost_tile(plan: Plan) -> str:
    if plan.speed is None:
        return _tile(fields.COST, "Unknown", "The cost follows from the time")
    gpu_hours = plan.speed.gpu_hours_for(plan.setup.total_tokens or A_BILLION)
    if plan.setup.price is None:
        return _estimate_tile(fields.COST, gpu_hours, " GPU-hours", plan)
    return _estimate_tile(fields.COST, gpu_hours * plan.setup.price, "", plan, f", at {plan.setup.price:g} a GPU-hour")


def _section(question: str, words: str, body: str = "") -> str:
    return f"<h4>{question}</h4><p>{escape(fields.with_labels(words))}</p>{body}"


def _is_chosen(other: Plan, plan: Plan) -> bool:
    return other.layout == plan.layout


def _memory(plan: Plan, others: list[Plan]) -> str:
    def bar(label: str, of: Plan, moment: step.Moment, is_marked: bool) -> Bar:
        parts = {**moment.parts, "headroom": sum(of.headroom.values())}
        return Bar(label, parts, f"{sum(parts.values()) / 1e9:,.1f} GB", is_marked, is_faded=of.refusal is not None)

    peaks = [bar(other.label, other, other.peak, _is_chosen(other, plan)) for other in others]
    moments = [bar(m.name, plan, m, m.total == plan.peak_bytes) for m in _key_moments(plan)]
    body = charts.bars("What each strategy needs on one GPU", peaks, MEMORY_COLOURS, plan.card_bytes)
    body += charts.bars(f"Through one step of {plan.label}", moments, MEMORY_COLOURS, plan.card_bytes)
    body += charts.legend(peaks + moments, MEMORY_COLOURS, f"the card's {(plan.card_bytes or 0) / 1e9:,.1f} GB")
    return _section(fields.FIT, f"{planner.verdict(plan)} {plan.stack}", body)


def _key_moments(plan: Plan) -> list[step.Moment]:
    """Return the largest moment of each phase of the step, in order."""
    phases = itertools.groupby(plan.moments, key=lambda moment: moment.phase)
    return [max(moments, key=lambda moment: moment.total) for _, moments in phases]


def _label(other: Plan) -> str:
    if other.is_approved:
        return other.label
    return f"{other.label} ({'uncertain' if other.may_run else 'does not run'})"


def _time(plan: Plan, others: list[Plan]) -> str:
    if plan.speed is None:
        return _section(fields.TIME, speed_text.on_time(plan))
    rows = []
    for other in others:
        assert other.speed is not None
        spent = other.speed.timing
        figure = speed_text.with_range(spent.step_seconds, other.speed, " s")
        parts = spent.work | {_WAITING: sum(spent.exposed.values())}
        rows.append(Bar(_label(other), parts, figure, _is_chosen(other, plan), not other.may_run))
    body = charts.bars(f"One step of {plan.setup.tokens_per_step:,} tokens", rows, _TIME) + charts.legend(rows, _TIME)
    return _section(fields.TIME, " ".join([speed_text.on_time(plan), *plan.speed_notes]), body)


def _cost(plan: Plan) -> str:
    if plan.speed is None:
        return ""
    if plan.setup.price is None:
        return _section(
            fields.COST,
            "Type a price to turn the GPU-hours into money. labkit lists no prices, because they change too often.",
        )
    words = f"{speed_text.on_cost(plan)} That is for training steps alone: add loading, validation and failed runs."
    return _section(fields.COST, words)


def _command(line: str) -> str:
    """Return a command with a button that copies it. A comment becomes a paragraph."""
    if line.startswith("# "):
        return f"<p>{escape(fields.with_labels(line.removeprefix('# ')))}</p>"
    words = " ".join(map(_word, shlex.split(line)))
    return f'<div class="command"><code>{words}</code><button onclick="{escape(_COPY)}">Copy</button></div>'


def _word(word: str) -> str:
    """Return one word of a command. A line never breaks inside a word, except inside a pasted config."""
    look = ' class="config"' if sources.is_pasted(word) else ""
    return f"<span{look}>{escape(shlex.quote(word))}</span>"


def _commands(plan: Plan) -> str:
    launch, remarks = commands.launch_of(plan)
    trial = commands.trial_of(plan)
    if trial and launch:
        launch = ["# If the trial ends well, launch the job.", launch[-1]]  # the trial has written the configs
    lines = [plan.command, *trial, *launch, *(f"# {remark}" for remark in remarks)]
    return f"<h4>In a terminal</h4>{''.join(map(_command, lines))}"
