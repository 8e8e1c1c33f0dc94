"""A plan's three answers as HTML: does it fit, how long, and how much."""

from __future__ import annotations

import shlex
from html import escape

from labkit import palette, planner
from labkit.configs import commands
from labkit.planner import Plan, speed_text, step, timing
from labkit.planner.speed_text import A_BILLION, rounded
from labkit.widgets import charts, fields
from labkit.widgets.charts import Bar

MEMORY_COLOURS = dict(zip(step.PARTS, palette.COLOURS, strict=True)) | {"headroom": "#cccccc"}
_WAITING = "exposed communication"
_TIME = dict(
    zip(
        (*timing.WORK, _WAITING),
        (
            palette.BLUE,
            palette.SKY,
            palette.GREEN,
            palette.PINK,
            palette.GREY,
            palette.YELLOW,
            palette.ORANGE,
            "#cccccc",
            palette.RED,
        ),
        strict=True,
    )
)
# Where there is no clipboard, as on a plain http address, the text is left selected.
_COPY = (
    "const code = this.previousElementSibling; getSelection().selectAllChildren(code); "
    "navigator.clipboard?.writeText(code.textContent).then(() => this.textContent = 'Copied')"
)


def of_problem(message: str) -> str:
    """With no figures, since none belongs to what the controls say."""
    return f'<div class="tile bad" role="alert"><b>There is no plan</b>{escape(fields.in_their_words(message))}</div>'


def of_plan(plan: Plan) -> str:
    others = planner.compare(plan)
    tiles = _fit_tile(plan) + _time_tile(plan) + _cost_tile(plan)
    return f'<div class="tiles">{tiles}</div>{_memory(plan, others)}{_time(plan, others)}{_cost(plan)}{_commands(plan)}'


def _tile(question: str, answer: str, detail: str, look: str = "") -> str:
    return f'<div class="tile {look}"><small>{question}</small><b>{escape(answer)}</b>{escape(detail)}</div>'


def _fit_tile(plan: Plan) -> str:
    needs = f"{plan.needed_bytes / 1e9:,.1f} of {(plan.card_bytes or 0) / 1e9:,.1f} GB"
    context = plan.shape.traits.context
    if not plan.fits:
        return _tile(fields.FIT, "No", "The host's memory is too small" if plan.fits_host is False else needs, "bad")
    if plan.refusal:
        return _tile(fields.FIT, "It cannot run", "The reason is below", "bad")
    if context and plan.setup.seq_len > context:
        return _tile(fields.FIT, "Too long", f"The model takes up to {context:,} tokens", "bad")
    return _tile(fields.FIT, "Yes", needs, "good")


def _job(plan: Plan) -> tuple[int, str]:
    tokens = plan.setup.total_tokens
    return (tokens, "for the job") if tokens else (A_BILLION, "for 1B tokens")


def _time_tile(plan: Plan) -> str:
    if plan.speed is None:
        return _tile(fields.TIME, "Unknown", "Name a card: a size has no speed")
    tokens, what = _job(plan)
    figure, _, span = speed_text.duration(plan.speed.hours_for(tokens), plan.speed).partition(" (")
    return _tile(fields.TIME, figure, f"{span.removesuffix(')')}, {what}", "" if plan.is_approved else "faded")


def _cost_tile(plan: Plan) -> str:
    if plan.speed is None:
        return _tile(fields.COST, "Unknown", "It needs a time")
    tokens, what = _job(plan)
    cost, unit = plan.speed.gpu_hours_for(tokens), " GPU-hours"
    if plan.setup.price is not None:
        cost, unit = cost * plan.setup.price, ""
    low, high = plan.speed.range_of(cost)
    return _tile(
        fields.COST,
        rounded(cost) + unit,
        f"{rounded(low)} to {rounded(high)}, {what}",
        "" if plan.is_approved else "faded",
    )


def _section(question: str, words: str, body: str = "") -> str:
    return f"<h4>{question}</h4><p>{escape(fields.in_their_words(words))}</p>{body}"


def _is_chosen(other: Plan, plan: Plan) -> bool:
    return other.layout == plan.layout


def _memory(plan: Plan, others: list[Plan]) -> str:
    def bar(label: str, of: Plan, moment: step.Moment, is_marked: bool) -> Bar:
        parts = {**moment.parts, "headroom": sum(of.headroom.values())}
        return Bar(label, parts, f"{sum(parts.values()) / 1e9:,.1f} GB", is_marked, is_faded=of.refusal is not None)

    peaks = [bar(other.label, other, other.peak, _is_chosen(other, plan)) for other in others]
    moments = [bar(m.name.removesuffix(", reduce"), plan, m, m.total == plan.peak_bytes) for m in _key_moments(plan)]
    body = charts.bars("What each strategy needs on one GPU", peaks, MEMORY_COLOURS, plan.card_bytes)
    body += charts.bars(f"Through one step of {plan.label}", moments, MEMORY_COLOURS, plan.card_bytes)
    body += charts.legend(peaks + moments, MEMORY_COLOURS, f"the card's {(plan.card_bytes or 0) / 1e9:,.1f} GB")
    return _section(fields.FIT, planner.verdict(plan), body)


def _key_moments(plan: Plan) -> list[step.Moment]:
    """The largest of each kind, in order."""
    kinds: dict[str, step.Moment] = {}
    for moment in plan.moments:
        kind = "layer" if "layer" in moment.name else moment.name.removesuffix(", backward")
        kinds[kind] = max(kinds.get(kind, moment), moment, key=lambda m: m.total)
    return list(kinds.values())


def _label(other: Plan) -> str:
    return other.label if other.is_approved else f"{other.label} (does not run)"


def _time(plan: Plan, others: list[Plan]) -> str:
    if plan.speed is None:
        return _section(fields.TIME, speed_text.on_time(plan))
    rows = []
    for other in others:
        assert other.speed is not None
        spent = other.speed.timing
        figure = speed_text.with_range(spent.step_seconds, other.speed, " s")
        parts = spent.work | {_WAITING: sum(spent.exposed.values())}
        rows.append(Bar(_label(other), parts, figure, _is_chosen(other, plan), not other.is_approved))
    body = charts.bars(f"One step of {plan.setup.tokens_per_step:,} tokens", rows, _TIME) + charts.legend(rows, _TIME)
    return _section(fields.TIME, " ".join([speed_text.on_time(plan), *plan.speed_notes]), body)


def _cost(plan: Plan) -> str:
    if plan.speed is None:
        return ""
    if plan.setup.price is None:
        return _section(
            fields.COST, "Type a price to turn the GPU-hours into money. Prices change too fast to ship any."
        )
    words = f"{speed_text.on_cost(plan)} That is for training steps alone: add loading, validation and failed runs."
    return _section(fields.COST, words)


def _commands(plan: Plan) -> str:
    blocks = []
    for line in [plan.command, *commands.for_shell(plan).splitlines()]:
        if line.startswith("#"):
            blocks.append(f"<p>{escape(fields.in_their_words(line.removeprefix('# ')))}</p>")
            continue
        words = " ".join(f"<span>{escape(shlex.quote(word))}</span>" for word in shlex.split(line))
        blocks.append(f'<div class="command"><code>{words}</code><button onclick="{escape(_COPY)}">Copy</button></div>')
    return f"<h4>In a terminal</h4>{''.join(blocks)}"
