"""Record who sent what, and when."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from labkit.ranks.ledger import Call, Ledger, Span, emit, listeners

if TYPE_CHECKING:
    import pandas as pd

open_recordings: ContextVar[tuple[Recording, ...]] = ContextVar("open_recordings", default=())


@dataclass
class Recording:
    """The collectives and named spans of every rank that ran inside one `labkit.record()` block."""

    calls: list[Call] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)

    def add(self, ledger: Ledger) -> None:
        self.calls += ledger.calls
        self.spans += ledger.spans

    @property
    def origin(self) -> float:
        return min([call.start for call in self.calls] + [s.start for s in self.spans], default=0.0)

    def within(self, name: str) -> Recording:
        """Return a recording of only what began inside a `labkit.span(name)`."""
        outer = [s for s in self.spans if s.name == name]
        if not outer:
            raise KeyError(f"no span is named {name!r}; there are {sorted({s.name for s in self.spans})}")

        def inside(item: Call | Span) -> bool:
            return any(s.rank == item.rank and s.start <= item.start <= s.end for s in outer)

        spans = [s for s in self.spans if inside(s) and s.name != name]
        return Recording([call for call in self.calls if inside(call)], spans)

    def bytes_by_kind(self) -> dict[str, int]:
        totals: dict[str, int] = {}
        for call in self.calls:
            if call.bytes:
                totals[call.kind] = totals.get(call.kind, 0) + call.bytes
        return totals

    def to_frame(self) -> pd.DataFrame:
        """Return a table with one row for each call. Its times are seconds since the first recorded event."""
        import pandas as pd

        origin = self.origin
        rows = [
            (c.rank, c.kind, c.bytes, c.start - origin, (c.end or float("nan")) - origin, c.peer)
            for c in sorted(self.calls, key=lambda call: (call.rank, call.start))
        ]
        frame = pd.DataFrame(rows, columns=["rank", "kind", "bytes", "start", "end", "peer"])
        return frame.astype({"peer": "Int64"})


@contextlib.contextmanager
def record() -> Iterator[Recording]:
    """Record the ranks of every `labkit.spawn` in the block, or this process if it is itself a rank."""
    recording = Recording()
    own = None
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_initialized():
        from labkit.ranks import tap

        tap.install()
        own = Ledger(dist.get_rank(), calls=recording.calls, spans=recording.spans)
        listeners[own.apply] = True
    token = open_recordings.set((*open_recordings.get(), recording))
    try:
        yield recording
    finally:
        open_recordings.reset(token)
        if own is not None:
            del listeners[own.apply]


@contextlib.contextmanager
def span(name: str) -> Iterator[None]:
    """Give a name to a stretch of a rank's work, so that the timeline shows it."""
    start = time.monotonic()
    try:
        yield
    finally:
        emit({"event": "span", "name": str(name), "start": start, "end": time.monotonic()})
