"""Run an answer through an exercise's cases. The answer runs in the ranks, and this process decides the verdict."""

from __future__ import annotations

import io
import random
import signal
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from labkit import machine, noise
from labkit.checks import probe, scaffolds
from labkit.checks.answers import Answer
from labkit.checks.catalogue import Exercise
from labkit.checks.compare import Wrong
from labkit.checks.verdicts import DOUBTFUL, CaseResult, Kind, Verdict
from labkit.ranks import faults, job
from labkit.ranks.diagnosis import ADVICE_ON_TIME
from labkit.ranks.faults import Fault, RankError, ServerStopped
from labkit.ranks.ledger import Call
from labkit.ranks.recording import Recording, record

SECONDS = 10  # for one case, on a clock that stops while a busy machine keeps the ranks waiting
SCRIPT_FACTOR = 6  # a script also loads libraries and a model, so it gets this many times as long
PRINTED = 2000  # characters of the answer's output that are kept
_MISTAKES = {
    "skipped": "A rank skips a call that the other ranks make.",
    "mismatch": "The ranks make the same call with arguments that do not match.",
    "order": "The ranks make their calls in different orders.",
    "deadlock": "The ranks end in a deadlock.",
    "timeout": "It runs out of time.",
}


class Trial:
    """What a check uses in one case: its random inputs, and its ways to run the answer."""

    def __init__(self, exercise: Exercise, answer: Answer, seed: int, seconds: float, shared: dict[str, Any]) -> None:
        self.exercise = exercise
        self.answer = answer
        self.seed = seed
        self.shared = shared  # The answer's cases share this, to keep the result of a run that is too slow to repeat.
        self.seconds = seconds * SCRIPT_FACTOR if exercise.is_script else seconds
        self.random = random.Random(seed)
        self.recording = Recording()
        self.printed = ""

    def randn(self, *shape: int, dtype: torch.dtype = torch.float64) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype)  # `judge` has seeded torch's generator

    def run(self, observe: probe.Probe, world_size: int = 1, *, preload: Sequence[str] = ()) -> list[Any]:
        """Call `observe(answer, rank)` on each rank, and return the results. `recording` then holds what they sent."""

        def keep(text: str) -> None:
            self.printed = (self.printed + noise.without_known_lines(text))[:PRINTED]

        with record() as self.recording:
            results = job.run(
                probe.run,
                (self.answer.pickle, observe, self.exercise, self.seed),
                world_size=world_size,
                timeout=self.seconds,
                fair_clock=True,
                raw=True,
                capture=keep,
                preload=[*self.answer.modules, *preload],
                join=not self.exercise.is_script,  # a script makes its own process group
            )
        return [torch.load(io.BytesIO(result), weights_only=True) for result in results]

    def call(self, *args: Any, **kwargs: Any) -> Any:
        """Call the answer with these arguments in one process, and return its result."""
        return self.run(lambda answer, rank: answer(*args, **kwargs))[0]

    def calls(self, *kinds: str, rank: int = 0, within: str | None = None) -> list[Call]:
        """Return one rank's collectives. If kinds are named, return only those kinds."""
        recording = self.recording.within(within) if within else self.recording
        return [call for call in recording.calls if call.rank == rank and (not kinds or call.kind in kinds)]

    def traffic(self, *kinds: str, rank: int = 0, within: str | None = None) -> int:
        return sum(call.bytes for call in self.calls(*kinds, rank=rank, within=within))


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
    results: list[CaseResult] = []
    seconds = seconds or SECONDS
    shared: dict[str, Any] = {}
    # An endless loop should not cost the limit for every case.
    most_time_outs = 2 if seconds <= SECONDS and not exercise.is_script else 1
    for name in exercise.cases:
        if sum(case.kind == "timeout" for case in results) == most_time_outs:
            results.append(CaseResult(name, False, "Not tried, because earlier cases ran out of time.", kind="not run"))
            continue
        results.append(_try_case(exercise, answer, name, seed, seconds, shared))

    verdict = Verdict(exercise.name, results)
    if verdict_of and not verdict.passed and (cause := _earlier_fault(exercise, answer, verdict_of)):
        for case in verdict.failures:
            case.hint = case.mistake = cause
    return verdict


def first_failure(exercise: Exercise, answer: Answer, seed: int) -> CaseResult | None:
    shared: dict[str, Any] = {}
    results = (_try_case(exercise, answer, name, seed, SECONDS, shared) for name in exercise.cases)
    return next((case for case in results if not case.passed), None)


def _try_case(
    exercise: Exercise, answer: Answer, name: str, seed: int, seconds: float, shared: dict[str, Any]
) -> CaseResult:
    trial = Trial(exercise, answer, zlib.crc32(f"{seed}/{exercise.name}/{name}".encode()), seconds, shared)
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.default_generator.manual_seed(trial.seed)
            exercise.examine(trial, *exercise.cases[name])
    except Exception as error:
        hint, mistake = _explain(error)
        return CaseResult(name, False, hint[:PRINTED], trial.printed, _kind_of(error), mistake[:PRINTED])
    return CaseResult(name, True)


def unanswered(exercise: Exercise, why: str, *, attempted: bool, kind: Kind = "not run") -> Verdict:
    """Return the verdict for an answer that could not be tried on any case."""
    return Verdict(exercise.name, [CaseResult(name, False, why, kind=kind) for name in exercise.cases], attempted)


def _explain(error: Exception) -> tuple[str, str]:
    """Return the hint for a case that ended in this error, and the mistake if it can be named more briefly."""
    if isinstance(error, Wrong):
        return str(error), error.mistake
    if isinstance(error, ServerStopped):
        return "Your answer ended the process that starts ranks.", ""
    if not isinstance(error, RankError):  # An answer can return anything at all, and the check then trips over it.
        return f"Your answer's result does not have the form asked for ({type(error).__name__}: {error}).", ""
    fault = error.fault
    if fault.exception == Wrong.__name__:  # The probe has seen the mistake, inside the rank.
        return fault.message, ""
    if fault.exception == NotImplementedError.__name__ and not fault.message:  # torch's own always have a message.
        where = str(error).partition("\n")[2].partition("\n\n")[0]
        return f"A `raise NotImplementedError` is still there. Delete it, once you have written that part.\n{where}", ""
    hint = str(error).replace(ADVICE_ON_TIME, "Look for a loop that never ends.")
    # Which rank is blamed can differ between two runs of the same code, so the mistake names no rank.
    if fault.exception:
        return hint, f"It raises {fault.exception}: {fault.message}"
    return hint, _MISTAKES.get(fault.reason, "")


def _kind_of(error: Exception) -> Kind:
    if isinstance(error, RankError):
        return _kind_of_fault(error.fault)
    if isinstance(error, ServerStopped):
        return "killed"
    # This process runs none of the answer's code, so the answer cannot have caused these.
    if type(error) in (OSError, PermissionError, BlockingIOError, ImportError, ModuleNotFoundError, MemoryError):
        return "machine"
    if isinstance(error.__context__, RankError):  # The check has caught a rank's failure, to give a better hint.
        cause = _kind_of_fault(error.__context__.fault)
        if cause == "machine" or cause in DOUBTFUL:
            return cause
    return kind_of_errno(faults.errno_of(error)) or "wrong"


def _kind_of_fault(fault: Fault) -> Kind:
    if kind := kind_of_errno(fault.errno):
        return kind
    if fault.exit_code == -signal.SIGKILL:
        return "killed"
    if fault.exception == Wrong.__name__:
        return "wrong"
    if fault.reason in ("exception", "died"):
        return "exception"
    return "timeout" if fault.reason == "timeout" else "collectives"


def kind_of_errno(number: int | None) -> Kind:
    """Return the kind of a failure with this error number, or "" if the number does not point to the machine."""
    if number in faults.BROKEN:
        return "machine"
    return "shortage" if number in faults.SHORTAGES else ""


def _earlier_fault(exercise: Exercise, answer: Answer, verdict_of: Callable[[str], Verdict]) -> str | None:
    """Return a hint if this answer calls an earlier answer that is wrong. This answer may then be right."""
    for other in answer.uses:
        verdict = verdict_of(other)
        name = scaffolds.handout(exercise.lab).answer_names[other]
        if not verdict.attempted:
            return f"Your answer uses {name}, which you have not written yet. Do that exercise first."
        if not verdict.passed:
            return f"Your answer uses {name}, which fails its own check. Fix that answer first: this one may be right."
    return None
