"""One case of a check: its random inputs, and its ways to run the answer in ranks."""

from __future__ import annotations

import io
import math
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from labkit import noise
from labkit.checks import probe, scaffolds, showing
from labkit.checks.answers import Answer
from labkit.checks.catalogue import Exercise
from labkit.checks.compare import demand
from labkit.ranks import job
from labkit.ranks.ledger import Call
from labkit.ranks.recording import Recording, record

SCRIPT_FACTOR = 6  # a script also loads libraries and a model, so it gets this many times as long
PRINTED = 2000  # characters of the answer's output that are kept
_PROGRESS_BAR = re.compile(
    r"^.*(\d%\|.*\||\[\d\d:\d\d.*(it/s|s/it|examples/s)\]).*\n?", re.M
)  # a line that tqdm has drawn


@dataclass
class Trial:
    exercise: Exercise
    answer: Answer
    seed: int
    seconds: float
    # The answer's cases share this, to keep the result of a run that is too slow to repeat.
    shared: dict[str, Any] = field(default_factory=dict)
    is_shown: bool = False  # The case is run only to be shown to the student, so the answer's calls are noted.
    has_whole_numbers: bool = False
    follows: Trial | None = None  # The ranks first repeat that trial's calls, so that the answer's leftovers are there.

    def __post_init__(self) -> None:
        self.random = random.Random(self.seed)
        self.recording = Recording()
        self.printed = ""
        self.runs: list[tuple[probe.Probe, int]] = []  # each run's probe and world size
        self.calls_shown: list[str] = []  # of the last run
        self.leftovers: list[str] = []  # the places in which the answer has left state

    def randn(self, *shape: int, dtype: torch.dtype = torch.float64) -> torch.Tensor:
        """Return random inputs. In the exercise's small case they are whole numbers, which a student can follow."""
        if not self.has_whole_numbers:
            return torch.randn(shape, dtype=dtype)  # `judging` has seeded torch's generator
        count = math.prod(shape)
        values = torch.randperm(max(count, 9))[:count] if count <= showing.MOST_VALUES else torch.randint(9, (count,))
        return (values + 1).view(shape).to(dtype)

    def run(self, observe: probe.Probe, world_size: int = 1, *, preload: Sequence[str] = ()) -> list[Any]:
        """Call `observe(answer, rank)` on each rank, and return the results. `recording` then holds what they sent."""

        def keep(text: str) -> None:
            self.printed = (self.printed + _PROGRESS_BAR.sub("", noise.without_known_lines(text)))[:PRINTED]

        returning = scaffolds.handout(self.exercise.lab).returning.get(self.exercise.name, [])
        task = probe.Task(self.answer.pickle, observe, self.exercise, self.seed, self.is_shown, returning)
        if self.follows:
            task.earlier_probe = next((earlier for earlier, size in self.follows.runs if size == world_size), None)
        self.runs.append((observe, world_size))
        with record() as self.recording:
            results = job.run(
                probe.run,
                (task,),
                world_size=world_size,
                timeout=self.seconds * SCRIPT_FACTOR if self.exercise.is_script else self.seconds,
                fair_clock=True,
                raw=True,
                capture=keep,
                preload=[*self.answer.modules, *preload],
                join=not self.exercise.is_script,  # a script makes its own process group
            )
        reports = [torch.load(io.BytesIO(result), weights_only=True) for result in results]
        self.calls_shown = [str(line) for report in reports for line in report["calls"]]
        self.leftovers += [str(place) for report in reports for place in report["leftovers"]]
        if task.earlier_probe:
            self.recording.calls = [call for call in self.recording.calls if call.start >= reports[call.rank]["began"]]
        _require_same_groups([report["groups"] for report in reports])
        return [report["result"] for report in reports]

    def call(self, *args: Any, **kwargs: Any) -> Any:
        """Call the answer with these arguments in one process, and return its result."""
        return self.run(lambda answer, rank: answer(*args, **kwargs))[0]

    def calls(self, *kinds: str, rank: int = 0, within: str | None = None) -> list[Call]:
        """Return one rank's collectives. If kinds are named, return only those kinds."""
        recording = self.recording.within(within) if within else self.recording
        return [call for call in recording.calls if call.rank == rank and (not kinds or call.kind in kinds)]

    def traffic(self, *kinds: str, rank: int = 0, within: str | None = None) -> int:
        return sum(call.bytes for call in self.calls(*kinds, rank=rank, within=within))


def _require_same_groups(counts: list[int]) -> None:
    """Demand that all the ranks have made the same number of process groups.

    torch names each group by that count. A rank that skips a `new_group` works until the next group is made, and then hangs.
    """
    most, fewest = counts.index(max(counts)), counts.index(min(counts))
    demand(
        counts[most] == counts[fewest],
        f"Rank {most} called dist.new_group more often than rank {fewest} did, so making the next group would hang. "
        "Every rank must call new_group for every group, also for a group that it is not a member of.",
    )
