"""The plumbing behind the labkit course. Names load on first use, so the command line starts at once."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from labkit.checks import check as check
    from labkit.checks import passed as passed
    from labkit.errors import UserError as UserError
    from labkit.notebook import start as start
    from labkit.planner import plan as plan
    from labkit.ranks.api import device as device
    from labkit.ranks.api import spawn as spawn
    from labkit.ranks.faults import RankError as RankError
    from labkit.ranks.recording import record as record
    from labkit.ranks.recording import span as span

_HOMES = {
    "RankError": "labkit.ranks.faults",
    "UserError": "labkit.errors",
    "check": "labkit.checks",
    "device": "labkit.ranks.api",
    "passed": "labkit.checks",
    "plan": "labkit.planner",
    "record": "labkit.ranks.recording",
    "span": "labkit.ranks.recording",
    "spawn": "labkit.ranks.api",
    "start": "labkit.notebook",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'labkit' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *_HOMES])
