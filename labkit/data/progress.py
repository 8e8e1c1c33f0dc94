"""A progress bar that also shows in a log file or a `%%bash` cell, which take output a line at a time."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")
PATIENCE = 2.0  # seconds before it first shows
SECONDS_BETWEEN_LINES = 5.0


def bar(rows: Iterable[Item], doing: str, total: int | None = None) -> Iterator[Item]:
    if sys.stderr.isatty():
        yield from tqdm(rows, doing, total, unit=" rows", delay=PATIENCE)
        return
    began = time.monotonic()
    next_line = began + PATIENCE
    for done, row in enumerate(rows):
        if (now := time.monotonic()) > next_line:
            next_line = now + SECONDS_BETWEEN_LINES
            line = tqdm.format_meter(done, total, now - began, prefix=doing, unit=" rows", ascii=True)
            print(line, file=sys.stderr, flush=True)
        yield row
