"""One launch of the capstone's script on four ranks, and what can be read from it."""

from __future__ import annotations

import functools
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from labkit.checks.compare import Wrong, demand
from labkit.checks.trial import Trial
from labkit.ranks.faults import RankError
from labkit.ranks.ledger import Call

from ...common.checks import scripts
from .task import Pass, Task
from .witness import LayoutWitness, Update, updates_in

RANKS, RANKS_IN_A_NODE = 4, 2
_LIBRARIES = ["torch.distributed.fsdp", "torch.distributed.checkpoint.state_dict"]
_LARGEST_CURVE = 100_000  # bytes


@dataclass
class Launch:
    task: Task
    updates: list[list[Update]]  # [update][rank]
    calls: list[Call]
    curve_text: str | None
    error: RankError | None  # what ended it early
    printed: str
    _passes: dict[int, Pass] = field(default_factory=dict)

    @classmethod
    def of(cls, trial: Trial, task: Task, folder: Path, options: dict[str, Any], **watching: Any) -> Launch:
        """Launch the script, and keep what was seen even if it crashes.

        `watching` goes to each rank's `LayoutWitness`.
        """
        error = None
        with scripts.workspace() as notes:
            try:
                scripts.launch(
                    trial,
                    folder,
                    options,
                    world_size=RANKS,
                    nodes=RANKS // RANKS_IN_A_NODE,
                    witness=lambda: LayoutWitness(notes, **watching),
                    preload=_LIBRARIES,
                )
            except RankError as raised:
                error = raised
            updates = updates_in(notes, RANKS)
        curve = folder / "out" / "curve.json"
        text = curve.read_bytes()[:_LARGEST_CURVE].decode(errors="replace") if curve.is_file() else None
        return cls(task, updates, trial.recording.calls, text, error, trial.printed)

    def require_updates(self, count: int) -> None:
        """Demand that `count` updates were seen. So a later crash fails only the cases that needed more of the run."""
        steps = self.task.counts.steps
        if len(self.updates) < count and self.error:
            raise self.error
        demand(self.updates, "Nothing was trained: every rank must step a torch.optim.AdamW.")
        demand(
            self.error or len(self.updates) == steps,
            f"With --steps {steps}, AdamW stepped {len(self.updates)} times. Each rank needs one, stepped once in a step.",
        )

    @functools.cached_property
    def places(self) -> list[torch.Tensor]:
        """Return, for each rank, where each value that it updates is among the model's weights, or -1 if it is not."""
        self.require_updates(1)
        found = [self.task.places_of(torch.from_numpy(own["before"])) for own in self.updates[0]]
        for rank, places in enumerate(found):
            demand(len(places), f"Rank {rank}'s optimizer got no gradient at all.")
            demand(
                (places >= 0).float().mean() > 0.9,
                f"Rank {rank}'s optimizer does not start from the weights in --model. Load them in fp32, and take no "
                "step before the first.",
            )
        is_trained = torch.zeros(len(self.task.start) + 1, dtype=torch.bool)  # the last place takes the padding
        is_trained[torch.cat(found)] = True
        for name, span in self.task.spans().items():
            share = is_trained[span.start : span.stop].float().mean()
            demand(share == 1, f"{1 - share:.0%} of {name} is never updated: no rank's optimizer has its gradient.")
        return found

    def held(self, what: str, step: int, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return a rank's "gradient" in a step, or its weights "after" the step, and their places.

        Steps count from 1.
        """
        self.require_updates(step)
        places, values = self.places[rank], torch.from_numpy(self.updates[step - 1][rank][what])
        demand(len(values) == len(places), f"In step {step}, rank {rank} updates other weights than in step 1.")
        return values[places >= 0], places[places >= 0]

    def whole(self, what: str, step: int) -> torch.Tensor:
        """Join the ranks' parts into one vector, [weights]."""
        joined = torch.zeros_like(self.task.start)
        for rank in range(RANKS):
            values, places = self.held(what, step, rank)
            joined[places] = values
        return joined

    def one_process(self, step: int) -> Pass:
        """Compute this step in one process, from the script's own weights.

        A separate run would drift away by rounding.
        """
        if step not in self._passes:
            self._passes[step] = self.task.one_process(
                self.task.start if step == 1 else self.whole("after", step - 1), step
            )
        return self._passes[step]

    def ordinary_steps(self) -> list[int]:
        """Return the steps that show the usual cost: not the first two, and none that follows a validation or a save."""
        self.require_updates(3)
        return [step for step in range(3, len(self.updates) + 1) if (step - 1) % self.task.counts.every]

    def calls_in(self, step: int, rank: int) -> list[Call]:
        """Return a rank's collectives from the start of the previous step's update to the start of this step's."""
        start, end = (self.updates[index][rank]["time"] for index in (step - 2, step - 1))
        return [call for call in self.calls if call.rank == rank and start < call.start <= end]

    def curve(self) -> list[dict[str, Any]]:
        if self.curve_text is None:
            raise self.error or Wrong("It wrote no --out/curve.json.")
        try:
            entries = json.loads(self.curve_text)
        except (ValueError, RecursionError) as error:
            raise Wrong(f"curve.json is not valid JSON ({error}). Let only one rank write it.") from None
        is_list = isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)
        demand(is_list, "curve.json must hold a list, with a dict for each step.")
        steps = self.task.counts.steps
        demand(len(entries) == steps, f"curve.json has {len(entries)} entries, and the whole run has {steps} steps.")
        return entries


def peers(call: Call) -> frozenset[int]:
    """Return the ranks that take part in the call."""
    if call.point_to_point and call.peer is not None:
        return frozenset((call.rank, call.peer))
    return frozenset(call.group[1] or range(RANKS))


def bytes_between_nodes(call: Call) -> float:
    """Return the bytes that this rank sends in a ring, if the call has ranks on both nodes."""
    size = len(peers(call))
    if call.kind == "recv" or len({rank // RANKS_IN_A_NODE for rank in peers(call)}) == 1:
        return 0
    if call.kind == "all_reduce":
        return 2 * (size - 1) / size * call.bytes
    if call.kind in ("all_gather", "reduce_scatter", "all_to_all"):
        return (size - 1) / size * call.bytes
    return call.bytes
