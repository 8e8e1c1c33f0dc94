"""Draw stacked bars as HTML. They redraw in a millisecond, and their text keeps its size in a window of any width."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape


@dataclass(frozen=True)
class Bar:
    label: str
    parts: Mapping[str, float]
    figure: str  # in a column of its own, where no line crosses it
    is_marked: bool = False
    is_faded: bool = False


def bars(title: str, rows: Sequence[Bar], colours: Mapping[str, str], limit: float | None = None) -> str:
    top = 1.02 * max([sum(row.parts.values()) for row in rows] + [limit or 0]) or 1
    line = f'<i class="limit" style="left:{100 * limit / top:.2f}%"></i>' if limit else ""
    cells = []
    for row in rows:
        pieces = "".join(
            f'<span style="width:{100 * size / top:.2f}%;background:{colours[part]}" title="{escape(part)}"></span>'
            for part, size in row.parts.items()
        )
        look = "marked" if row.is_marked else ""
        if row.is_faded:
            look += " faded"
        cells.append(
            f'<div class="label {look}">{escape(row.label)}</div><div class="track {look}">{pieces}{line}</div>'
            f'<div class="figure {look}">{escape(row.figure)}</div>'
        )
    return f'<h5>{escape(title)}</h5><div class="bars" role="group" aria-label="{escape(title)}">{"".join(cells)}</div>'


def legend(rows: Sequence[Bar], colours: Mapping[str, str], limit_label: str = "") -> str:
    shown = [part for part in colours if any(row.parts.get(part) for row in rows)]
    chips = [f'<span><b style="color:{colours[part]}">■</b> {escape(part)}</span>' for part in shown]
    if limit_label:
        chips.append(f"<span>┆ {escape(limit_label)}</span>")
    return f'<div class="legend">{" ".join(chips)}</div>'
