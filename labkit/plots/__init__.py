"""The course's figures. Each function shows the data that it is given and returns a matplotlib Figure."""

from labkit.plots.charts import bars, differences, heatmap, intervals, lines
from labkit.plots.ranks import before_after, ring, schedule, timeline
from labkit.plots.text import tokens

__all__ = [
    "bars",
    "before_after",
    "differences",
    "heatmap",
    "intervals",
    "lines",
    "ring",
    "schedule",
    "timeline",
    "tokens",
]
