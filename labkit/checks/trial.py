"""Run an answer through an exercise's cases. The answer runs in ranks; the verdict is reached here."""

from __future__ import annotations

import io
import random
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from labkit import machine, noise
from labkit.checks import probe, scaffolds
from labkit.checks.answers import Answer
from labkit.checks.catalogue import Exercise
from labkit.checks.compare import Wrong
from labkit.checks.verdicts import CaseResult, Verdict
from labkit.ranks import job
from labkit.ranks.diagnosis import ADVICE_ON_TIME
from labkit.ranks.faults import RankError, ServerStopped
from labkit.ranks.ledger import Call
from labkit.ranks.recording import Recording, record

SECONDS = 10  # for one case, on a clock that stops while a busy machine keeps the ranks waiting
SCRIPT_FACTOR = 6  # a script also loads libraries and a model, so it gets this many times as long
PRINTED = 2000  # characters of the answer's output that are kept


class Trial:
    """One case's source of random inputs, and its way to run the answer."""

    def __init__(self, exercise: Exercise, answer: Answer, seed: int, seconds: float, shared: dict[str, Any]) -> None:
        self.exercise, self.answer, self.seed = exercise, answer, seed
        self.shared = shared  # with the answer's other cases, for a run that is too slow to repeat
        self.seconds = seconds * SCRIPT_FACTOR if exercise.is_script else seconds
        self.random = random.Random(seed)
        self.recording = Recording()
        self.printed = ""

    def randn(self, *shape: int, dtype: torch.dtype = torch.float64) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype)  # `judge` has seeded torch's generator

    def run(self, observe: probe.Probe, world_size: int = 1, *, preload: Sequence[str] = ()) -> list[Any]:
        """`observe(answer, rank)` on each rank. What the ranks sent is then in `recording`."""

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
        """What the answer returns for these arguments, in one process."""
        return self.run(lambda answer, rank: answer(*args, **kwargs))[0]

    def calls(self, *kinds: str, rank: int = 0, within: str | None = None) -> list[Call]:
        """One rank's collectives, of these kinds if any are named."""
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
    """The same seed gives the same inputs. `verdict_of` judges an earlier exercise, in case the fault lies there."""
    if answer.untouched:
        return unanswered(exercise, "Not attempted.", attempted=False)
    if exercise.needs and not machine.is_installed(exercise.needs):
        skipped = unanswered(exercise, f"Not checked: {exercise.needs} is not installed.", attempted=False)
        skipped.lacks = exercise.needs
        return skipped
    results: list[CaseResult] = []
    seconds = seconds or SECONDS
    time_outs = 0
    shared: dict[str, Any] = {}
    # An endless loop should not cost the limit for every case.
    most_time_outs = 2 if seconds <= SECONDS and not exercise.is_script else 1
    for name, arguments in exercise.cases.items():
        if time_outs == most_time_outs:
            results.append(CaseResult(name, False, "Not tried, because earlier cases ran out of time."))
            continue
        trial = Trial(exercise, answer, zlib.crc32(f"{seed}/{exercise.name}/{name}".encode()), seconds, shared)
        hint = None
        try:
            with torch.random.fork_rng(devices=[]), torch.enable_grad():
                torch.default_generator.manual_seed(trial.seed)
                exercise.examine(trial, *arguments)
        except Wrong as wrong:
            hint = str(wrong)
        except RankError as error:
            if error.reason == "timeout":
                time_outs += 1
            hint = _explain(error)
        except ServerStopped:
            hint = "Your answer ended the process that starts ranks."
        except Exception as error:  # an answer can return anything at all
            hint = f"Your answer's result does not have the form asked for ({type(error).__name__}: {error})."
        results.append(CaseResult(name, hint is None, (hint or "")[:PRINTED], trial.printed if hint else ""))

    verdict = Verdict(exercise.name, results)
    if verdict_of and not verdict.passed and (cause := _earlier_fault(exercise, answer, verdict_of)):
        for case in results:
            if not case.passed:
                case.hint = cause
    return verdict


def unanswered(exercise: Exercise, why: str, *, attempted: bool) -> Verdict:
    return Verdict(exercise.name, [CaseResult(name, False, why) for name in exercise.cases], attempted)


def _explain(error: RankError) -> str:
    first_line, _, details = str(error).partition("\n")
    if error.exception == Wrong.__name__:  # the probe has seen the mistake, inside the rank
        return first_line.partition(": ")[2]
    if first_line.endswith("raised NotImplementedError"):  # torch raises it too, but always with a message
        where = details.partition("\n\n")[0]
        return f"A `raise NotImplementedError` is still there. Delete it, once you have written that part.\n{where}"
    return str(error).replace(ADVICE_ON_TIME, "Look for a loop that never ends.")


def _earlier_fault(exercise: Exercise, answer: Answer, verdict_of: Callable[[str], Verdict]) -> str | None:
    """While an answer that this one calls is wrong, nothing that went wrong here is evidence against this one."""
    for other in answer.uses:
        verdict = verdict_of(other)
        name = scaffolds.handout(exercise.lab).answer_names[other]
        if not verdict.attempted:
            return f"Your answer uses {name}, which you have not written yet. Do that exercise first."
        if not verdict.passed:
            return f"Your answer uses {name}, which fails its own check. Mend that first: this one may be right."
    return None
