"""The errors that say which rank was at fault, and where each was."""

from __future__ import annotations

from dataclasses import dataclass, field

from labkit.ranks import source
from labkit.ranks.ledger import Frame


@dataclass
class Fault:
    rank: int
    reason: str  # exception, died, skipped, mismatch, order, deadlock or timeout
    summary: str
    stack: list[Frame] = field(default_factory=list)
    exception: str | None = None


class RankError(RuntimeError):
    """A rank failed, hung, or disagreed with the others.

    `rank` is the rank at fault, which is often not the one that noticed. `reason` is one of exception, died,
    skipped, mismatch, order, deadlock and timeout. `exception` is the name of the type raised, if any.
    """

    def __init__(self, message: str, rank: int = 0, reason: str = "exception", exception: str | None = None) -> None:
        super().__init__(message)
        self.rank, self.reason, self.exception = rank, reason, exception

    @classmethod
    def describing(cls, fault: Fault, states: list[str]) -> RankError:
        lines = [fault.summary]
        lines += [f"  {source.show(frame)}" for frame in source.users_frames(fault.stack)[-6:]]
        if len(states) > 1:
            lines += ["", "Where each rank was:"]
            lines += [f"  rank {rank}: {state}" for rank, state in enumerate(states)]
        return cls("\n".join(lines), fault.rank, fault.reason, fault.exception)

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback through labkit, which would not help."""
        return f"\x1b[31mRankError\x1b[0m: {self}".splitlines()


class ServerStopped(RuntimeError):
    """The fork server ended in the middle of a job."""


class Stopped(KeyboardInterrupt):
    """The user pressed Stop, or Ctrl+C."""

    @classmethod
    def describing(cls, states: dict[int, str]) -> Stopped:
        lines = ["stopped, as you asked."]
        if states:
            lines += ["", "Where each rank was:"]
            lines += [f"  rank {rank}: {state}" for rank, state in sorted(states.items())]
        return cls("\n".join(lines))

    def _render_traceback_(self) -> list[str]:
        return f"This cell was {self}".splitlines()
