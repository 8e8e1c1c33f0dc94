"""Run an answer through an exercise's cases. The answer runs in ranks; the verdict is reached here."""

from __future__ import annotations

import io
import random
import zlib
from collections.abc import Sequence
from typing import Any

import torch

from labkit.checks import probe
from labkit.checks.catalogue import Exercise
from labkit.checks.compare import Wrong
from labkit.checks.verdicts import CaseResult, Verdict
from labkit.ranks import job
from labkit.ranks.diagnosis import ADVICE_ON_TIME
from labkit.ranks.faults import RankError, ServerStopped
from labkit.ranks.ledger import Call
from labkit.ranks.recording import Recording, record

SECONDS = 10  # for one case, on a clock that stops while a busy machine keeps the ranks waiting
PRINTED = 2000  # characters of the answer's output that are kept


class Trial:
    """One case's source of random inputs, and its way to run the answer."""

    def __init__(self, exercise: Exercise, answer: bytes, seed: int, preload: Sequence[str], seconds: float) -> None:
        self.seconds = seconds
        self.exercise, self.answer, self.seed, self.preload = exercise, answer, seed, preload
        self.random = random.Random(seed)
        self.recording = Recording()
        self.printed = ""

    def randn(self, *shape: int, dtype: torch.dtype = torch.float64) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype)  # `judge` has seeded torch's generator

    def run(self, observe: probe.Probe, world_size: int = 1, *, preload: Sequence[str] = ()) -> list[Any]:
        """`observe(answer, rank)` on each rank. What the ranks sent is then in `recording`."""

        def keep(text: str) -> None:
            self.printed = (self.printed + text)[:PRINTED]

        with record() as self.recording:
            results = job.run(
                probe.run,
                (self.answer, observe, self.exercise.forbidden, self.seed),
                world_size=world_size,
                timeout=self.seconds,
                fair_clock=True,
                raw=True,
                capture=keep,
                preload=[*self.preload, *preload],
            )
        reports = [torch.load(io.BytesIO(result), weights_only=True) for result in results]
        if borrowed := [name for report in reports for name in report["borrowed"]]:
            raise Wrong(f"Your answer calls {borrowed[0]}. That is the library's own version: build it yourself.")
        return [report["result"] for report in reports]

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
    exercise: Exercise, answer: bytes, seed: int, *, preload: Sequence[str] = (), seconds: float | None = None
) -> Verdict:
    """`answer` is a pickle, which only the ranks load. The same seed gives the same inputs."""
    results: list[CaseResult] = []
    seconds = seconds or SECONDS
    time_outs = 0
    most_time_outs = 2 if seconds <= SECONDS else 1  # an endless loop should not cost the limit for every case
    for name, arguments in exercise.cases.items():
        if time_outs == most_time_outs:
            results.append(CaseResult(name, False, "Not tried, because earlier cases ran out of time."))
            continue
        trial = Trial(exercise, answer, zlib.crc32(f"{seed}/{exercise.name}/{name}".encode()), preload, seconds)
        hint = None
        try:
            with torch.random.fork_rng(devices=[]), torch.enable_grad():
                torch.default_generator.manual_seed(trial.seed)
                exercise.examine(trial, *arguments)
        except Wrong as wrong:
            hint = str(wrong)
        except RankError as error:
            if error.exception == "NotImplementedError" and not results and _is_placeholder(error):
                return unanswered(exercise, "Not attempted.", attempted=False)
            if error.reason == "timeout":
                time_outs += 1
            hint = str(error).replace(ADVICE_ON_TIME, "Look for a loop that never ends.")
        except ServerStopped:
            hint = "Your answer ended the process that starts ranks."
        except Exception as error:  # an answer can return anything at all
            hint = f"Your answer's result does not have the form asked for ({type(error).__name__}: {error})."
        results.append(CaseResult(name, hint is None, (hint or "")[:PRINTED], trial.printed if hint else ""))
    return Verdict(exercise.name, results)


def unanswered(exercise: Exercise, why: str, *, attempted: bool) -> Verdict:
    return Verdict(exercise.name, [CaseResult(name, False, why) for name in exercise.cases], attempted)


def _is_placeholder(error: RankError) -> bool:
    """torch raises NotImplementedError too, but always with a message."""
    return str(error).partition("\n")[0].endswith("NotImplementedError")
