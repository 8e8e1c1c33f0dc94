"""One look for every figure."""

from __future__ import annotations

import io
from typing import Any

from matplotlib import colors
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from labkit.palette import COLOURS, GREY, INK


class Picture(Figure):
    """A figure that shows itself when it is a cell's last value. pyplot does not know it, so it never shows twice."""

    def _repr_png_(self) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format="png", dpi=100, metadata={"Software": None})
        return file.getvalue()


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def tint(name: str, strength: float = 0.35) -> tuple[float, float, float]:
    red, green, blue = (1 - strength * (1 - part) for part in colors.to_rgb(name))
    return red, green, blue


def canvas(
    title: str, height: float = 3.2, *, width: float = 8, columns: int = 1, **options: Any
) -> tuple[Picture, list[Axes]]:
    figure = Picture(figsize=(width, height), layout="constrained", facecolor="white")
    axes = list(figure.subplots(1, columns, squeeze=False, **options)[0])
    if title:
        figure.suptitle(title, x=0.01, ha="left", fontsize=11, fontweight="bold", color=INK)
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
        ax.spines[["left", "bottom"]].set_color(GREY)
        ax.tick_params(which="both", color=GREY, labelsize=9)
        ax.set_axisbelow(True)
    return figure, axes


def legend(ax: Axes, handles: list[Any] | None = None) -> None:
    """Put the legend to the right of the data, where it hides nothing."""
    options: dict[str, Any] = {"handles": handles} if handles else {}
    ax.legend(loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, fontsize=9, **options)
