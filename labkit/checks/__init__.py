"""Exercise checks: one module for each lab. They compare with the real library or with one process."""

from __future__ import annotations

import secrets
from typing import Any

from labkit.checks import catalogue
from labkit.checks.verdicts import Verdict
from labkit.ranks import pickling

_latest: dict[str, Verdict] = {}


def check(exercise: str, answer: Any, *, seed: int | None = None) -> Verdict:
    """Try an answer on each of the exercise's cases, with fresh inputs unless a seed is given."""
    from labkit.checks.trial import judge

    found = catalogue.find(exercise)
    packed, modules = pickling.pack(answer, "Your answer, or a value that it uses,")
    _latest[exercise] = judge(found, packed, secrets.randbits(32) if seed is None else seed, preload=modules)
    return _latest[exercise]


def passed(exercise: str) -> bool:
    """Whether the exercise passed when it was last checked. If not, says that the cell waits for it."""
    catalogue.find(exercise)
    if exercise in _latest and _latest[exercise].passed:
        return True
    print(f"This cell runs your {exercise}. Come back to it once that check passes.")
    return False
