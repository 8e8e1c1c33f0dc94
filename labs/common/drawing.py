"""Boxes, arrows and words on a sheet that is 100 wide. x runs to the right, and y runs down.

Each sheet brings its own white paper, so it reads the same in a light theme and in a dark one.
"""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch
from PIL import Image

from labkit.palette import BLUE, GREEN, GREY, INK, ORANGE, PINK
from labkit.plots.style import tint

RANKS = (BLUE, ORANGE, GREEN, PINK)  # as in labkit's charts
FAINT = "#555555"
INCHES, DPI = 8, 110
Point = tuple[float, float]
Draw = Callable[["Sheet"], None]


@dataclass(frozen=True)
class Drawing:
    draw: Draw
    height: float


def drawing(height: float) -> Callable[[Draw], Drawing]:
    """Mark a function of a lab's drawings.py as a drawing. The function `ring` becomes figures/ring.png."""
    return lambda draw: Drawing(draw, height)


class Sheet:
    def __init__(self, height: float) -> None:
        self.figure = Figure(figsize=(INCHES, INCHES * height / 100), facecolor="white")
        self.axes = self.figure.add_axes((0, 0, 1, 1), xlim=(0, 100), ylim=(height, 0))
        self.axes.set_axis_off()

    def text(
        self, x: float, y: float, words: str, *, align: str = "center", colour: str = INK, size: float = 9
    ) -> None:
        self.axes.text(x, y, words, ha=align, va="center", color=colour, fontsize=size, linespacing=1.3, zorder=5)

    def note(self, x: float, y: float, words: str, *, align: str = "center") -> None:
        self.text(x, y, words, align=align, colour=FAINT, size=8.5)

    def heading(self, x: float, y: float, words: str, *, align: str = "left") -> None:
        self.axes.text(x, y, words, ha=align, va="center", color=INK, fontsize=10, fontweight="bold")

    def box(
        self,
        x: float,
        y: float,
        width: float,
        height: float,
        words: str = "",
        colour: str | None = GREY,
        size: float = 9,
    ) -> None:
        """Draw a box. With no colour it is a dashed outline, which stands for something that is not there."""
        look: dict[str, Any] = {"facecolor": tint(colour, 0.3), "edgecolor": colour} if colour else {"fill": False}
        if colour is None:
            look |= {"edgecolor": GREY, "linestyle": (0, (2, 2))}
        self.axes.add_patch(FancyBboxPatch((x, y), width, height, "round,pad=0,rounding_size=0.4", zorder=2, **look))
        self.text(x + width / 2, y + height / 2, words, colour=INK if colour else FAINT, size=size)

    def cells(
        self,
        x: float,
        y: float,
        width: float,
        height: float,
        words: Sequence[object],
        colours: Sequence[str | None] | str | None = GREY,
        size: float = 9,
    ) -> None:
        """Draw a row of boxes, each `width` wide."""
        if colours is None or isinstance(colours, str):
            colours = [colours] * len(words)
        for place, (word, colour) in enumerate(zip(words, colours, strict=True)):
            self.box(x + place * width, y, width - 0.3, height, str(word), colour, size)

    def frame(self, x: float, y: float, width: float, height: float, title: str = "") -> None:
        """Draw a frame around things that belong together, such as the GPUs of one node."""
        look: dict[str, Any] = {"facecolor": "#f6f6f6", "edgecolor": "#bbbbbb"}
        self.axes.add_patch(FancyBboxPatch((x, y), width, height, "round,pad=0,rounding_size=1", zorder=1, **look))
        self.note(x + 1.2, y + 1.8, title, align="left")

    def arrow(self, start: Point, end: Point, *, colour: str = INK, bend: float = 0, both: bool = False) -> None:
        look: dict[str, Any] = {
            "arrowstyle": "<|-|>" if both else "-|>",
            "connectionstyle": f"arc3,rad={bend}",
            "mutation_scale": 10,
        }
        self.axes.add_patch(FancyArrowPatch(start, end, color=colour, shrinkA=1, shrinkB=1, zorder=4, **look))

    def line(self, *points: Point, colour: str = INK, width: float = 1) -> None:
        xs, ys = zip(*points, strict=True)
        self.axes.plot(xs, ys, color=colour, linewidth=width, solid_capstyle="butt", zorder=1.5)

    def chain(
        self, x: float, y: float, height: float, gap: float, steps: Sequence[tuple[float, str, str | None]]
    ) -> None:
        """Draw boxes from left to right, with an arrow from each to the next. A step is a width, words and a colour."""
        for place, (width, words, colour) in enumerate(steps):
            if place:
                self.arrow((x - gap, y + height / 2), (x, y + height / 2))
            self.box(x, y, width, height, words, colour)
            x += width + gap

    def save(self, path: Path) -> None:
        """Save the sheet with few colours. That keeps it small, and every copy of the notebook carries it."""
        file = io.BytesIO()
        self.figure.savefig(file, format="png", dpi=DPI)
        Image.open(file).convert("RGB").quantize(256, Image.Quantize.MEDIANCUT).save(path, optimize=True)
