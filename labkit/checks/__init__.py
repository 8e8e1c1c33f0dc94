"""The engine that checks exercises. Each lab's own checks are in its folder, and use this package."""

from __future__ import annotations

import secrets
from typing import Any

from labkit.checks import catalogue, progress
from labkit.checks.verdicts import Verdict
from labkit.ranks.faults import Stopped

_latest: dict[str, Verdict] = {}


def check(exercise: str, answer: Any, *, seed: int | None = None) -> Verdict:
    """Try an answer on each of the exercise's cases, with fresh inputs unless a seed is given.

    The answer is a function or a class, or for an exercise that asks for a script, its path.
    """
    found = catalogue.find(exercise)
    _latest.pop(exercise, None)  # If the user stops this check, the exercise has not passed.
    try:
        _latest[exercise] = _verdict(found, answer, secrets.randbits(32) if seed is None else seed)
    except KeyboardInterrupt as interrupt:
        stopped = interrupt if isinstance(interrupt, Stopped) else Stopped.describing({})
        raise stopped from None
    progress.note(found, answer, _latest[exercise].passed)
    return _latest[exercise]


def _verdict(exercise: catalogue.Exercise, answer: Any, seed: int) -> Verdict:
    from labkit.checks import answers, judging

    packed = answers.pack(exercise, answer)
    if packed.untouched and (hint := answers.misspelling(exercise, answers.names_beside(answer))):
        return judging.unanswered(exercise, hint, attempted=True)
    earlier = answers.earlier_answers(exercise, answer)

    def verdict_of(name: str) -> Verdict:
        other = catalogue.find(name)
        return judging.judge(other, answers.pack(other, earlier[name]), seed)

    return judging.judge(exercise, packed, seed, verdict_of=verdict_of)


def passed(exercise: str) -> bool:
    """Return whether the exercise passed its last check. If it did not, print that this cell needs it."""
    catalogue.find(exercise)
    if exercise in _latest and _latest[exercise].passed:
        return True
    print(f"This cell runs your {exercise}. Come back to it once that check passes.")
    return False
