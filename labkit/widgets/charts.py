"""The planner's two charts as SVG text, which redraws in a millisecond where matplotlib needs a hundred."""

from __future__ import annotations

from html import escape

from labkit.planner import Plan, step
from labkit.plots import style

WIDTH, LEFT, ROW = 760, 150, 24
COLOURS = dict(zip(step.PARTS, style.COLOURS, strict=True))
_HEADROOM = "#e4e4e4"


def _text(x: float, y: float, words: str, anchor: str = "start", bold: bool = False) -> str:
    weight = ' font-weight="bold"' if bold else ""
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"{weight}>{escape(words)}</text>'


def _bars(title: str, rows: list[tuple[str, dict[str, int], bool]], limit: int | None, slots: int) -> str:
    """`slots` fixes the height, so that the page does not jump when a row comes or goes."""
    top = max([sum(parts.values()) for _, parts, _ in rows] + [limit or 0])
    scale = (WIDTH - LEFT - 80) / top
    shapes = [_text(0, 14, title, bold=True)]
    for number, (name, parts, marked) in enumerate(rows):
        x = float(LEFT)
        y = 36 + ROW * number
        shapes.append(_text(LEFT - 8, y + 13, name, "end", marked))
        for part, size in parts.items():
            box = f'x="{x:.1f}" y="{y}" width="{size * scale:.1f}" height="{ROW - 6}" fill="{COLOURS.get(part, _HEADROOM)}"'
            shapes.append(f"<rect {box}><title>{part}: {size / 1e9:,.2f} GB</title></rect>")
            x += size * scale
        shapes.append(_text(x + 5, y + 13, f"{sum(parts.values()) / 1e9:,.1f} GB", bold=marked))
    if limit:
        x = LEFT + limit * scale
        shapes.append(f'<path d="M{x:.1f} 32V{36 + ROW * len(rows)}" stroke="currentColor" stroke-dasharray="5 3"/>')
        shapes.append(_text(x, 29, f"card: {limit / 1e9:,.0f} GB", "middle"))
    frame = f'viewBox="0 0 {WIDTH} {44 + ROW * slots}" style="width:100%;max-width:{WIDTH}px;display:block"'
    return f'<svg {frame} font-size="12" fill="currentColor" role="img" aria-label="{escape(title)}">{"".join(shapes)}</svg>'


def strategies(plans: list[Plan], chosen: Plan) -> str:
    rows = [(p.label, {**p.peak.parts, "headroom": sum(p.headroom.values())}, p.setup == chosen.setup) for p in plans]
    return _bars("Each strategy's peak, on one GPU", rows, chosen.card_bytes, 7)


def key_moments(plan: Plan) -> list[step.Moment]:
    """The largest of each kind, in order."""
    kinds: dict[str, step.Moment] = {}
    for moment in plan.moments:
        kind = "layer" if "layer" in moment.name else moment.name.removesuffix(", backward")
        kinds[kind] = max(kinds.get(kind, moment), moment, key=lambda m: m.total)
    return list(kinds.values())


def one_step(plan: Plan) -> str:
    rows = [(m.name.removesuffix(", reduce"), m.parts, m.total == plan.peak_bytes) for m in key_moments(plan)]
    return _bars(f"Through one step of {plan.label}", rows, plan.card_bytes, 7)


def legend() -> str:
    chip = '<span style="white-space:nowrap;margin-right:10px"><span style="color:{}">■</span> {}</span> '
    return f'<div style="font-size:12px">{"".join(chip.format(c, name) for name, c in {**COLOURS, "headroom": _HEADROOM}.items())}</div>'
