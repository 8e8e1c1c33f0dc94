"""Pictures of what ranks hold and do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.patches import Patch, Rectangle

from labkit import palette
from labkit.errors import UserError
from labkit.plots import style
from labkit.plots.style import Picture
from labkit.ranks.ledger import Call
from labkit.ranks.recording import Recording

_KINDS = {
    "all_reduce": palette.ORANGE,
    "all_gather": palette.GREEN,
    "reduce_scatter": palette.PINK,
    "broadcast": palette.YELLOW,
    "all_to_all": palette.RED,
    "send": palette.ORANGE,
    "recv": palette.GREEN,
}
_SPANS = (style.tint(palette.BLUE), palette.BLUE, "#cccccc", palette.SKY, "#666666")


def _cell(ax: Axes, column: float, row: float, text: str, face: Any, size: float = 9) -> None:
    ax.add_patch(Rectangle((column, row - 0.4), 1, 0.8, facecolor=face, edgecolor="white", linewidth=1.5))
    ax.text(column + 0.5, row, text, ha="center", va="center", fontsize=size, color=palette.INK)


def _bare(ax: Axes, width: float, ranks: int) -> None:
    ax.set(xlim=(0, width), ylim=(ranks - 0.5, -0.5), xticks=[])
    ax.set_yticks(range(ranks), [f"rank {rank}" for rank in range(ranks)])
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)


def before_after(title: str, before: Sequence[Any], after: Sequence[Any]) -> Picture:
    """Draw each rank's values. A value keeps the colour of the rank that it came from, and a computed one is grey."""
    sides = [[[float(value) for value in row] for row in side] for side in (before, after)]
    widths = [max(len(row) for row in side) for side in sides]
    figure, (ax,) = style.canvas(title, 0.75 + 0.36 * len(before), width=min(8, 1.9 + 0.48 * sum(widths)))
    home = {value: rank for rank, row in enumerate(sides[0]) for value in row}
    for side, left, name in zip(sides, (0, widths[0] + 2), ("before", "after"), strict=True):
        ax.text(left, -0.6, name, fontsize=9, color="#555555")
        for rank, row in enumerate(side):
            for column, value in enumerate(row):
                face = style.tint(style.colour(home[value])) if value in home else "#dddddd"
                _cell(ax, left + column, rank, f"{value:.4g}", face)
    middle = (len(before) - 1) / 2
    ax.annotate(
        "",
        (widths[0] + 1.7, middle),
        (widths[0] + 0.3, middle),
        arrowprops={"arrowstyle": "-|>", "color": palette.INK},
    )
    _bare(ax, sum(widths) + 2, len(before))
    return figure


def ring(title: str, steps: Sequence[Sequence[Sequence[Any]]]) -> Picture:
    """Draw a ring's chunks after each step, with an outline round those that changed.

    `steps[step][rank][chunk]` is the set of ranks whose values that chunk holds.
    """
    ranks = len(steps[0])
    figure, axes = style.canvas(title, 0.95 + 0.38 * ranks, columns=len(steps), sharey=True)
    for number, (ax, step) in enumerate(zip(axes, steps, strict=True)):
        for rank, chunks in enumerate(step):
            for chunk, parts in enumerate(chunks):
                if len(parts) == ranks:
                    face = style.tint(palette.GREEN, 0.6)
                else:
                    face = style.tint(palette.BLUE, 0.5 * len(parts) / ranks)
                _cell(ax, chunk, rank, "+".join(map(str, sorted(parts))), face, 8)
                if number and parts != steps[number - 1][rank][chunk]:
                    ax.add_patch(
                        Rectangle((chunk + 0.04, rank - 0.36), 0.92, 0.72, fill=False, edgecolor=palette.INK, zorder=3)
                    )
        _bare(ax, ranks, ranks)
        ax.set_xticks([chunk + 0.5 for chunk in range(ranks)], [f"chunk {chunk}" for chunk in range(ranks)], fontsize=8)
        ax.set_title(f"after step {number - 1}" if number else "at the start", fontsize=9)
    return figure


def _in_lanes(calls: list[Call]) -> list[tuple[Call, int]]:
    """Give each call the first lane that is free at its start, so that overlapping calls are drawn apart."""
    free_from: dict[int, float] = {}
    placed = []
    for call in sorted(calls, key=lambda call: call.start):
        lane = 0
        while lane in free_from and free_from[lane] > call.start:
            lane += 1
        free_from[lane] = call.end or call.start
        placed.append((call, lane))
    return placed


def timeline(recording: Recording, title: str = "") -> Picture:
    """Draw when each rank worked: its named spans above, and its collectives below."""
    ranks = sorted({call.rank for call in recording.calls} | {span.rank for span in recording.spans})
    if not ranks:
        raise UserError("The recording is empty: call labkit.spawn inside the `with labkit.record()` block.")
    figure, (ax,) = style.canvas(title, 1.3 + 0.62 * len(ranks))
    origin = recording.origin
    colours: dict[str, Any] = {}
    for span in sorted(recording.spans, key=lambda span: span.start):
        colours.setdefault(span.name, _SPANS[len(colours) % len(_SPANS)])
        box = (1000 * (span.start - origin), 1000 * (span.end - span.start))
        ax.broken_barh([box], (ranks.index(span.rank) - 0.42, 0.3), facecolor=colours[span.name], edgecolor="white")
    top, height = (-0.08, 0.48) if recording.spans else (-0.4, 0.8)
    for row, rank in enumerate(ranks):
        placed = _in_lanes([call for call in recording.calls if call.rank == rank])
        lanes = {lane for _, lane in placed}
        for call, lane in placed:
            face = colours.setdefault(call.kind, _KINDS.get(call.kind, palette.GREY))
            box = (1000 * (call.start - origin), 1000 * ((call.end or call.start) - call.start))
            band = (row + top + height * lane / len(lanes), height / len(lanes))
            ax.broken_barh([box], band, facecolor=face, edgecolor=palette.INK, linewidth=0.4)
    ax.set_yticks(range(len(ranks)), [f"rank {rank}" for rank in ranks])
    ax.set(xlabel="milliseconds", ylim=(len(ranks) - 0.5, -0.5))
    ax.set_xlim(left=0)
    style.legend(ax, [Patch(facecolor=face, label=name) for name, face in colours.items()])
    return figure


_ACTIONS = {
    "F": ("forward", palette.BLUE),
    "B": ("backward", palette.ORANGE),
    "W": ("weights' gradient", palette.GREEN),
}


def schedule(
    rows: Sequence[Sequence[tuple[str, float, float]]],
    *,
    title: str = "",
    xlabel: str = "milliseconds",
    until: float | None = None,
) -> Picture:
    """Draw a pipeline's schedule. `rows` has each rank's actions, as (name, start, end).

    A name is F, B or W, and may end in the number of a micro-batch.
    """
    figure, (ax,) = style.canvas(title, 1.15 + 0.33 * len(rows))
    for rank, row in enumerate(rows):
        for name, start, end in row:
            face = style.tint(_ACTIONS[name[0]][1], 0.55)
            ax.add_patch(Rectangle((start, rank - 0.42), end - start, 0.84, facecolor=face, edgecolor="white"))
            ax.text((start + end) / 2, rank, name[1:], ha="center", va="center", fontsize=8, color=palette.INK)
    ax.set_yticks(range(len(rows)), [f"rank {rank}" for rank in range(len(rows))])
    ax.set(
        xlabel=xlabel, xlim=(0, until or max(end for row in rows for _, _, end in row)), ylim=(len(rows) - 0.5, -0.5)
    )
    shown = {name[0] for row in rows for name, _, _ in row}
    keys = [
        Patch(facecolor=style.tint(colour, 0.55), label=words)
        for letter, (words, colour) in _ACTIONS.items()
        if letter in shown
    ]
    style.legend(ax, keys)
    return figure
