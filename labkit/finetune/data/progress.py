"""A progress bar that also shows in a log file or a `%%bash` cell, which take output a line at a time."""

from __future__ import annotations

import itertools
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")
PATIENCE = 2.0  # seconds before it first shows
SECONDS_BETWEEN_LINES = 5.0


def bar(rows: Iterable[Item], doing: str, total: int | None = None) -> Iterator[Item]:
    # The first row is not timed. It pays for imports and for compiling the template, and would promise a long wait.
    rest = iter(rows)
    yield from itertools.islice(rest, 1)
    if sys.stderr.isatty():
        yield from tqdm(rest, doing, total, unit=" rows", delay=PATIENCE, initial=1)
        return
    began = time.monotonic()
    next_line = began + PATIENCE
    for done, row in enumerate(rest, start=1):
        if (now := time.monotonic()) > next_line:
            next_line = now + SECONDS_BETWEEN_LINES
            line = tqdm.format_meter(done, total, now - began, prefix=doing, unit=" rows", ascii=True, initial=1)
            print(line, file=sys.stderr, flush=True)
        yield row
