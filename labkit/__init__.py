"""The plumbing behind the labkit course. Names load on first use, so the command line starts at once."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

if TYPE_CHECKING:  # for editors and type checkers, which do not run `__getattr__`
    from labkit.checks import check as check
    from labkit.checks import passed as passed
    from labkit.checks.hints import hint as hint
    from labkit.classroom.solutions import solution as solution
    from labkit.errors import UserError as UserError
    from labkit.finetune.data.builtin import held_out_examples as held_out_examples
    from labkit.finetune.data.builtin import training_examples as training_examples
    from labkit.finetune.jobs import plan as plan
    from labkit.finetune.models.generation import ask as ask
    from labkit.finetune.models.loading import pretrained_or_tiny as pretrained_or_tiny
    from labkit.finetune.models.tiny import model as tiny_model
    from labkit.finetune.models.tiny import save_task as save_tiny_task
    from labkit.finetune.training.folders import latest_run as latest_run
    from labkit.finetune.training.folders import read_report as read_report
    from labkit.layout import Layout as Layout
    from labkit.notebook import start as start
    from labkit.ranks.api import device as device
    from labkit.ranks.api import spawn as spawn
    from labkit.ranks.faults import RankError as RankError
    from labkit.ranks.memory import Tracker as MemoryTracker
    from labkit.ranks.memory import bytes_in as bytes_in
    from labkit.ranks.recording import record as record
    from labkit.ranks.recording import span as span
    from labkit.verify.gpu_reports import show as show_gpu_figures

# Each public name, as module:attribute. docs/reference.md explains them.
_HOMES = {
    "UserError": "labkit.errors:UserError",
    "start": "labkit.notebook:start",
    "check": "labkit.checks:check",
    "passed": "labkit.checks:passed",
    "hint": "labkit.checks.hints:hint",
    "solution": "labkit.classroom.solutions:solution",
    # Ranks
    "spawn": "labkit.ranks.api:spawn",
    "device": "labkit.ranks.api:device",
    "RankError": "labkit.ranks.faults:RankError",
    "record": "labkit.ranks.recording:record",
    "span": "labkit.ranks.recording:span",
    # Memory and time
    "Layout": "labkit.layout:Layout",
    "plan": "labkit.finetune.jobs:plan",
    "bytes_in": "labkit.ranks.memory:bytes_in",
    "MemoryTracker": "labkit.ranks.memory:Tracker",
    "show_gpu_figures": "labkit.verify.gpu_reports:show",
    # Models, data and runs
    "tiny_model": "labkit.finetune.models.tiny:model",
    "save_tiny_task": "labkit.finetune.models.tiny:save_task",
    "pretrained_or_tiny": "labkit.finetune.models.loading:pretrained_or_tiny",
    "ask": "labkit.finetune.models.generation:ask",
    "training_examples": "labkit.finetune.data.builtin:training_examples",
    "held_out_examples": "labkit.finetune.data.builtin:held_out_examples",
    "read_report": "labkit.finetune.training.folders:read_report",
    "latest_run": "labkit.finetune.training.folders:latest_run",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'labkit' has no attribute {name!r}")
    module, attribute = _HOMES[name].split(":")
    return getattr(importlib.import_module(module), attribute)


def __dir__() -> list[str]:
    return sorted([*globals(), *_HOMES])
