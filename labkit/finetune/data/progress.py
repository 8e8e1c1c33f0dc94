"""A progress bar that also shows in a log file or a `%%bash` cell, which take their output one line at a time."""

from __future__ import annotations

import io
import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from tqdm import tqdm

Item = TypeVar("Item")
PATIENCE = 2.0  # seconds before the bar first shows
SECONDS_BETWEEN_LINES = 5.0


class _Lines(io.StringIO):
    """Prints each state of a bar on a line of its own."""

    def write(self, text: str) -> int:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)
        return len(text)


def bar(rows: Iterable[Item], doing: str, total: int | None = None) -> Iterator[Item]:
    style: dict[str, Any] = {}
    if not sys.stderr.isatty():
        style = {"file": _Lines(), "mininterval": SECONDS_BETWEEN_LINES, "ascii": True}
    # The first row is not timed. It pays for imports and for compiling the template, and would promise a long wait.
    rest = iter(rows)
    yield from itertools.islice(rest, 1)
    yield from tqdm(rest, doing, total, unit=" rows", delay=PATIENCE, initial=1, **style)
