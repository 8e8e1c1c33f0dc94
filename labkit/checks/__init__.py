"""Exercise checks: one module for each lab. They compare with the real library or with one process."""

from __future__ import annotations

import secrets
from typing import Any

from labkit.checks import catalogue
from labkit.checks.verdicts import Verdict
from labkit.ranks.faults import Stopped

_latest: dict[str, Verdict] = {}


def check(exercise: str, answer: Any, *, seed: int | None = None) -> Verdict:
    """Try an answer on each of the exercise's cases, with fresh inputs unless a seed is given.

    The answer is a function or a class, or for an exercise that asks for a script, its path.
    """
    found = catalogue.find(exercise)
    _latest.pop(exercise, None)  # a check that is stopped has not passed
    try:
        _latest[exercise] = _verdict(found, answer, secrets.randbits(32) if seed is None else seed)
    except KeyboardInterrupt as interrupt:
        raise interrupt if isinstance(interrupt, Stopped) else Stopped.describing({}) from None
    return _latest[exercise]


def _verdict(exercise: catalogue.Exercise, answer: Any, seed: int) -> Verdict:
    from labkit.checks import answers, trial

    packed = answers.pack(exercise, answer)
    if packed.untouched and (hint := answers.misspelling(exercise, answers.names_beside(answer))):
        return trial.unanswered(exercise, hint, attempted=True)
    earlier = answers.earlier_answers(exercise, answer)

    def verdict_of(name: str) -> Verdict:
        other = catalogue.find(name)
        return trial.judge(other, answers.pack(other, earlier[name]), seed)

    return trial.judge(exercise, packed, seed, verdict_of=verdict_of)


def passed(exercise: str) -> bool:
    """Whether the exercise passed when it was last checked. If not, says that the cell waits for it."""
    catalogue.find(exercise)
    if exercise in _latest and _latest[exercise].passed:
        return True
    print(f"This cell runs your {exercise}. Come back to it once that check passes.")
    return False
