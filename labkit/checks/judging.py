"""Run an answer through an exercise's cases. The answer runs in the ranks, and this process decides the verdict."""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from labkit import machine
from labkit.checks import failures, leftovers, scaffolds, showing
from labkit.checks.answers import Answer
from labkit.checks.catalogue import Exercise
from labkit.checks.compare import Difference
from labkit.checks.trial import PRINTED, Trial
from labkit.checks.verdicts import CaseResult, Kind, Verdict
from labkit.ranks.faults import RankError

SECONDS = 10  # for one case, on a clock that stops while a busy machine keeps the ranks waiting
_SMALL_TRIES = 3  # With few and small numbers, a wrong answer can give the right result by chance.


@dataclass
class Outcome:
    """What became of one case."""

    result: CaseResult
    trial: Trial
    has_no_known_cause: bool = False
    difference: Difference | None = None


def judge(
    exercise: Exercise,
    answer: Answer,
    seed: int,
    *,
    seconds: float | None = None,
    verdict_of: Callable[[str], Verdict] | None = None,
) -> Verdict:
    """Judge an answer on each case. The same seed gives the same inputs.

    `verdict_of` returns the verdict of an earlier exercise, in case the fault lies in an answer that this one calls.
    """
    if answer.untouched:
        return unanswered(exercise, "Not attempted.", attempted=False)
    if exercise.needs and not machine.is_installed(exercise.needs):
        skipped = unanswered(exercise, f"Not checked: {exercise.needs} is not installed.", attempted=False)
        skipped.lacks = exercise.needs
        return skipped
    outcomes = list(_outcomes(exercise, answer, seed, seconds or SECONDS))
    verdict = Verdict(exercise.name, [outcome.result for outcome in outcomes])
    if verdict.passed:
        return verdict
    if cause := verdict_of and _earlier_fault(exercise, answer, verdict_of):
        for case in verdict.failures:
            case.hint = case.mistake = cause
    elif answer.slip:
        for case in verdict.failures:
            _name_slip(case, answer.slip)
    elif unexplained := [outcome for outcome in outcomes if outcome.has_no_known_cause]:
        first = unexplained[0].result
        first.mistake = first.mistake or first.hint
        first.hint += _smallest_failing_case(unexplained)
    return verdict


def _name_slip(case: CaseResult, slip: str) -> None:
    """A slip explains a wrong result, or Python's complaint about a None. Any other failure keeps its own hint."""
    if case.kind == "wrong" or "NoneType" in case.hint:
        case.hint = case.mistake = slip
    elif case.kind == "exception":
        case.hint += f"\n\nAlso: {slip}"


def first_failure(exercise: Exercise, answer: Answer, seed: int) -> CaseResult | None:
    """Return the first case that the answer fails, and try no more cases."""
    results = (outcome.result for outcome in _outcomes(exercise, answer, seed, SECONDS))
    return next((result for result in results if not result.passed), None)


def unanswered(exercise: Exercise, why: str, *, attempted: bool, kind: Kind = "not run") -> Verdict:
    """Return the verdict for an answer that could not be tried on any case."""
    return Verdict(exercise.name, [CaseResult(name, False, why, kind=kind) for name in exercise.cases], attempted)


def _outcomes(exercise: Exercise, answer: Answer, seed: int, seconds: float) -> Iterator[Outcome]:
    shared: dict[str, Any] = {}
    # An endless loop should not cost the limit for every case.
    time_outs_left = 2 if seconds <= SECONDS and not exercise.is_script else 1
    for name, arguments in exercise.cases.items():
        trial = Trial(exercise, answer, zlib.crc32(f"{seed}/{exercise.name}/{name}".encode()), seconds, shared)
        if time_outs_left == 0:
            why = "Not tried, because earlier cases ran out of time."
            yield Outcome(CaseResult(name, False, why, kind="not run"), trial)
            continue
        outcome = try_case(trial, name, arguments)
        if trial.leftovers:
            outcome = _with_leftovers_named(outcome, arguments)
        time_outs_left -= outcome.result.kind == "timeout"
        yield outcome


def try_case(trial: Trial, name: str, arguments: tuple[Any, ...]) -> Outcome:
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.default_generator.manual_seed(trial.seed)
            trial.exercise.examine(trial, *arguments)
    except Exception as error:
        hint, mistake = failures.explain(error)
        result = CaseResult(name, False, hint[:PRINTED], trial.printed, failures.kind_of(error), mistake[:PRINTED])
        if isinstance(error, RankError):
            result.hint, _, calls = result.hint.partition(showing.BEFORE_CALLS)
            trial.calls_shown = calls.splitlines()
        return Outcome(result, trial, failures.has_no_known_cause(error), getattr(error, "difference", None))
    return Outcome(CaseResult(name, True), trial)


def _with_leftovers_named(outcome: Outcome, arguments: tuple[Any, ...]) -> Outcome:
    """Judge an answer that has left state behind. That is allowed, if a second call with new inputs is still right."""
    trial = outcome.trial
    hint = leftovers.hint(trial.leftovers[0])
    if not outcome.result.passed:
        outcome.result.hint += f"\nThis may be the cause. {hint}"
        return outcome
    second = try_case(dataclasses.replace(trial, seed=trial.seed + 1, follows=trial), outcome.result.name, arguments)
    if second.result.passed:
        return outcome
    second.result.hint = second.result.mistake = f"The first call is right, but a second call is not. {hint}"
    return Outcome(second.result, trial)


def _smallest_failing_case(unexplained: list[Outcome]) -> str:
    """Run the smallest failing case again, and return the text that shows it. This changes no mark."""
    smallest = min(unexplained, key=_size)
    exercise = smallest.trial.exercise
    title = f'The case "{smallest.result.name}"'
    tries = []
    if exercise.small is not None:
        for seed in range(smallest.trial.seed, smallest.trial.seed + _SMALL_TRIES):
            trial = dataclasses.replace(smallest.trial, seed=seed, is_shown=True, has_whole_numbers=True)
            tries.append((trial, "A small case that also fails", exercise.small))
    if not exercise.is_script:  # A script takes too long, and has no arguments to show.
        tries.append((dataclasses.replace(smallest.trial, is_shown=True), title, exercise.cases[smallest.result.name]))

    repeats = (try_case(*one_try) for one_try in tries)
    if shown := next((outcome for outcome in repeats if outcome.has_no_known_cause), None):
        title = shown.result.name
    shown = shown or smallest
    lines = shown.trial.calls_shown + (showing.comparison(shown.difference) if shown.difference else [])
    return f"\n\n{title}:\n" + "\n".join(f"  {line}" for line in lines)[: 2 * PRINTED] if lines else ""


def _size(outcome: Outcome) -> tuple[int, int]:
    """Return the case's number of ranks, and the number of values that it expected."""
    ranks = max((world_size for _, world_size in outcome.trial.runs), default=1)
    want = outcome.difference.want if outcome.difference else None
    return ranks, want.numel() if isinstance(want, torch.Tensor) else 1


def _earlier_fault(exercise: Exercise, answer: Answer, verdict_of: Callable[[str], Verdict]) -> str | None:
    """Return a hint if this answer calls an earlier answer that is wrong. This answer may then be right."""
    for other in answer.uses:
        verdict = verdict_of(other)
        name = scaffolds.handout(exercise.lab).answer_names[other]
        if not verdict.attempted:
            return f"Your answer uses {name}, which you have not written yet. Do that exercise first."
        if not verdict.passed:
            return (
                f"Your answer uses {name}, which fails its own check. Fix that answer first: this one may be right. "
                f'If you are stuck on it, run labkit.hint("{other}").'
            )
    return None
