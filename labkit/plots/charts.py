"""Lines, bars, intervals and heat maps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from labkit import palette
from labkit.plots import style
from labkit.plots.style import Picture

_MARKERS = "os^Dv<>"
_PAPER = {"facecolor": "white", "edgecolor": "none", "pad": 1}  # behind a figure that a limit's line may cross


def lines(
    series: Mapping[str, Any],
    *,
    x: Sequence[float] | None = None,
    title: str = "",
    xlabel: str = "step",
    ylabel: str = "",
    log: str = "",
    dots: Sequence[str] = (),
) -> Picture:
    """Draw one curve for each name. The names in `dots` get markers and no line. `log` is "x", "y" or "xy"."""
    figure, (ax,) = style.canvas(title)
    for number, (name, values) in enumerate(series.items()):
        xs = x if x is not None else range(1, len(values) + 1)
        look: dict[str, Any] = {"linestyle": ["-", "--", "-.", ":"][number % 4], "linewidth": 1.8}
        if name in dots:  # hollow and shrinking, so that equal values stay visible inside one another
            place = list(dots).index(name)
            look = {
                "linestyle": "",
                "marker": _MARKERS[place % 7],
                "fillstyle": "none",
                "markersize": max(3, 9 - 2 * place),
            }
        ax.plot(xs, values, label=name, color=style.colour(number), **look)
    ax.set(xlabel=xlabel, ylabel=ylabel)
    ax.set(xscale="log" if "x" in log else "linear", yscale="log" if "y" in log else "linear")
    has_whole_steps = x is None or all(float(value).is_integer() for value in x)
    if has_whole_steps and "x" not in log:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.grid(color="#eeeeee")
    if len(series) > 1:
        style.legend(ax)
    return figure


def bars(
    rows: Mapping[str, Any],
    *,
    title: str = "",
    xlabel: str = "",
    limit: float | None = None,
    limit_label: str = "limit",
    marks: Mapping[str, float] | None = None,
    marks_label: str = "predicted",
    digits: int = 1,
    colours: Mapping[str, str] | None = None,
) -> Picture:
    """Draw one bar for each name, from a number or from a dict of parts to stack.

    `marks` puts a tick on some of the bars, and `colours` gives the colours of the parts.
    """
    stacks = {name: value if isinstance(value, Mapping) else {"": value} for name, value in rows.items()}
    parts = list(dict.fromkeys(part for stack in stacks.values() for part in stack))
    figure, (ax,) = style.canvas(title, 1.15 + 0.34 * max(len(rows), 0.7 * len(parts)))
    ends = np.zeros(len(stacks))
    for number, part in enumerate(parts):
        widths = np.array([float(stack.get(part, 0)) for stack in stacks.values()])
        colour = (colours or {}).get(part, style.colour(number))
        ax.barh(range(len(stacks)), widths, 0.66, left=ends, color=colour, label=part or None)
        ends = ends + widths
    ticks = [(marks or {}).get(name, np.nan) for name in stacks]
    if marks:
        ax.plot(ticks, range(len(stacks)), "|", color=palette.INK, markersize=20, markeredgewidth=2, label=marks_label)
    for row, (end, tick) in enumerate(zip(ends, ticks, strict=True)):
        ax.annotate(
            f"{end:,.{digits}f}",
            (np.fmax(end, tick), row),
            (5, 0),
            textcoords="offset points",
            va="center",
            fontsize=9,
            bbox=_PAPER,
        )
    if limit is not None:
        ax.axvline(limit, color=palette.INK, linestyle="--", linewidth=1.2, label=limit_label)
    ax.set_yticks(range(len(stacks)), [str(name) for name in stacks])
    ax.set(xlabel=xlabel, xlim=(0, 1.14 * (np.nanmax([*ends, *ticks, limit or 0]) or 1)))
    ax.invert_yaxis()
    if ax.get_legend_handles_labels()[0]:
        style.legend(ax)
    return figure


def intervals(
    rows: Mapping[str, Sequence[tuple[float, float]]], *, title: str = "", xlabel: str = "milliseconds"
) -> Picture:
    """Draw a row for each name, filled from the start to the end of each of its intervals."""
    figure, (ax,) = style.canvas(title, 1.1 + 0.4 * len(rows))
    for row, spans in enumerate(rows.values()):
        ax.broken_barh([(start, end - start) for start, end in spans], (row - 0.35, 0.7), facecolor=style.colour(row))
    ax.set_yticks(range(len(rows)), list(rows))
    ax.set(xlabel=xlabel, ylim=(len(rows) - 0.5, -0.5))
    ax.margins(x=0)
    return figure


def differences(
    gaps: Mapping[str, float],
    *,
    tolerance: float,
    title: str = "",
    xlabel: str = "largest difference from one process",
) -> Picture:
    """Draw each run's difference from one process, on a log scale, beside the tolerance."""
    figure, (ax,) = style.canvas(title, 1.2 + 0.36 * len(gaps))
    floor = min([tolerance * 1e-5, *(gap / 10 for gap in gaps.values() if gap > 0)])
    for row, gap in enumerate(gaps.values()):
        inside = gap <= tolerance
        ax.barh(row, max(gap - floor, 0), 0.6, left=floor, color=palette.BLUE if inside else palette.RED)
        text = f"{gap:.1e}" if gap else "exactly 0"
        ax.annotate(
            text, (max(gap, floor), row), (5, 0), textcoords="offset points", va="center", fontsize=9, bbox=_PAPER
        )
    ax.axvline(tolerance, color=palette.INK, linestyle="--", linewidth=1.2, label=f"tolerance, {tolerance:g}")
    ax.set_yticks(range(len(gaps)), list(gaps))
    ax.set(
        xscale="log",
        xlim=(floor, 300 * max(tolerance, *gaps.values())),
        xlabel=xlabel,
    )
    ax.invert_yaxis()
    style.legend(ax)
    return figure


def heatmap(
    panels: Mapping[str, Any],
    *,
    title: str = "",
    xlabel: str = "",
    ylabel: str = "",
    unit: str = "",
    rows: Sequence[str] = (),
    columns: Sequence[str] = (),
) -> Picture:
    """Draw matrices side by side on one colour scale. A small matrix also shows its values.

    `rows` and `columns` are the names of the rows and columns.
    """
    matrices = {name: np.asarray(values, dtype=float) for name, values in panels.items()}
    figure, axes = style.canvas(title, 3.3, width=8 if len(panels) > 1 else 6, columns=len(panels), sharey=True)
    top = max(matrix.max() for matrix in matrices.values()) or 1
    for ax, (name, matrix) in zip(axes, matrices.items(), strict=True):
        image = ax.imshow(matrix, cmap="Blues", vmin=0, vmax=top, aspect="auto", interpolation="nearest")
        ax.set_title(name, fontsize=10)
        ax.set_xlabel(xlabel)
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, nbins=8 if len(panels) < 3 else 4))
        ax.yaxis.set_major_locator(MaxNLocator(integer=True))
        if rows:
            ax.set_yticks(range(len(rows)), rows)
        if columns:
            ax.set_xticks(range(len(columns)), columns)
        if matrix.size <= 100:
            for (row, column), value in np.ndenumerate(matrix):
                ink = "white" if value > 0.6 * top else palette.INK
                ax.text(column, row, f"{value:.4g}", ha="center", va="center", fontsize=8, color=ink)
    axes[0].set_ylabel(ylabel)
    figure.colorbar(image, ax=axes, label=unit)
    return figure
