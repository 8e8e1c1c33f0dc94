"""The plumbing behind the labkit course. Names load on first use, so the command line starts at once."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from labkit import compat

__version__ = "0.2.0"

if TYPE_CHECKING:  # for editors and type checkers, which do not run `__getattr__`
    from labkit.checks import check as check
    from labkit.checks import passed as passed
    from labkit.data.builtin import held_out_examples as held_out_examples
    from labkit.data.builtin import training_examples as training_examples
    from labkit.errors import UserError as UserError
    from labkit.jobs import plan as plan
    from labkit.layout import Layout as Layout
    from labkit.models.generation import ask as ask
    from labkit.models.loading import pretrained_or_tiny as pretrained_or_tiny
    from labkit.models.tiny import model as tiny_model
    from labkit.models.tiny import save_task as save_tiny_task
    from labkit.notebook import start as start
    from labkit.ranks.api import device as device
    from labkit.ranks.api import spawn as spawn
    from labkit.ranks.faults import RankError as RankError
    from labkit.ranks.memory import Tracker as MemoryTracker
    from labkit.ranks.memory import bytes_in as bytes_in
    from labkit.ranks.recording import record as record
    from labkit.ranks.recording import span as span
    from labkit.training.folders import latest_run as latest_run
    from labkit.training.folders import read_report as read_report

# Each public name, as module:attribute. docs/reference.md explains them.
_HOMES = {
    "UserError": "labkit.errors:UserError",
    "start": "labkit.notebook:start",
    "check": "labkit.checks:check",
    "passed": "labkit.checks:passed",
    # Ranks
    "spawn": "labkit.ranks.api:spawn",
    "device": "labkit.ranks.api:device",
    "RankError": "labkit.ranks.faults:RankError",
    "record": "labkit.ranks.recording:record",
    "span": "labkit.ranks.recording:span",
    # Memory and time
    "Layout": "labkit.layout:Layout",
    "plan": "labkit.jobs:plan",
    "bytes_in": "labkit.ranks.memory:bytes_in",
    "MemoryTracker": "labkit.ranks.memory:Tracker",
    # Models, data and runs
    "tiny_model": "labkit.models.tiny:model",
    "save_tiny_task": "labkit.models.tiny:save_task",
    "pretrained_or_tiny": "labkit.models.loading:pretrained_or_tiny",
    "ask": "labkit.models.generation:ask",
    "training_examples": "labkit.data.builtin:training_examples",
    "held_out_examples": "labkit.data.builtin:held_out_examples",
    "read_report": "labkit.training.folders:read_report",
    "latest_run": "labkit.training.folders:latest_run",
}
__all__ = list(_HOMES)

compat.install()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'labkit' has no attribute {name!r}")
    module, attribute = _HOMES[name].split(":")
    return getattr(importlib.import_module(module), attribute)


def __dir__() -> list[str]:
    return sorted([*globals(), *_HOMES])
