"""Draw tokens as boxes in lines of text."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from matplotlib.patches import Rectangle

from labkit import palette
from labkit.plots import style
from labkit.plots.style import Picture

_COLUMNS = 100  # characters in a line


def tokens(words: Sequence[str], marked: Sequence[bool], *, title: str = "") -> Picture:
    """Draw a box for each token, coloured where it is `marked`. Each turn of a conversation starts a new line."""
    boxes = []  # each one's line, column, text and mark
    line, column = 0, 0.0
    for place, (word, is_marked) in enumerate(zip(words, marked, strict=True)):
        text = word.replace("\n", "↵")
        if column + len(text) > _COLUMNS:
            line, column = line + 1, 0
        boxes.append((line, column, text, is_marked))
        column += len(text) + 0.8
        if word.endswith("\n") and place > 0 and words[place - 1].endswith(">"):
            line, column = line + 1, 0

    lines = boxes[-1][0] + 1 if boxes else 1
    figure, (ax,) = style.canvas(title, 0.5 + 0.3 * lines)
    ax.set(xlim=(-0.5, _COLUMNS + 1), ylim=(lines, 0))
    ax.set_axis_off()
    for line, column, text, is_marked in boxes:
        colour = palette.GREEN if is_marked else palette.GREY
        look: dict[str, Any] = {
            "facecolor": style.tint(colour, 0.4 if is_marked else 0.15),
            "edgecolor": colour if is_marked else "none",
        }
        ax.add_patch(Rectangle((column, line + 0.12), len(text) + 0.5, 0.76, **look))
        ax.text(column + 0.25, line + 0.5, text, va="center", family="monospace", fontsize=9, parse_math=False)
    return figure
