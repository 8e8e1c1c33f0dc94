"""The errors that say which rank was at fault, and where each rank was."""

from __future__ import annotations

import errno
import os
from dataclasses import dataclass, field
from typing import Literal

from labkit.ranks import source
from labkit.ranks.ledger import Frame

Reason = Literal["exception", "died", "skipped", "mismatch", "order", "deadlock", "timeout"]

# The system's errors that mean that the machine is broken or full.
BROKEN = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO, errno.ENFILE)
# The system's errors that a machine gives when it runs short of something. Faulty code can cause them too.
SHORTAGES = (
    errno.EMFILE,
    errno.EAGAIN,
    errno.EADDRINUSE,
    errno.EADDRNOTAVAIL,
    errno.ECONNREFUSED,
    errno.ECONNRESET,
    errno.ENAMETOOLONG,
)
# torch, gloo and safetensors raise exceptions with no error number. They repeat the system's words, or use these.
_ERRNO_OF_WORDS = {os.strerror(number): number for number in BROKEN + SHORTAGES} | {
    "can't start new thread": errno.EAGAIN,
    "Connection closed": errno.ECONNRESET,
    "Unable to find address": errno.EADDRNOTAVAIL,
    "AF_UNIX path too long": errno.ENAMETOOLONG,
}


def errno_of(error: BaseException | str) -> int | None:
    """Return the system's error number behind an exception, or behind a library's message, if there is one."""
    if isinstance(error, OSError) and isinstance(error.errno, int):
        return error.errno
    return next((number for words, number in _ERRNO_OF_WORDS.items() if words in str(error)), None)


@dataclass
class Fault:
    rank: int
    reason: Reason
    summary: str
    stack: list[Frame] = field(default_factory=list)
    exception: str | None = None  # the name of the type that the rank raised
    message: str = ""  # of that exception
    errno: int | None = None  # behind that exception
    exit_code: int | None = None  # of a rank that died. A negative one is a signal's number


class RankError(RuntimeError):
    """A rank failed, hung, or disagreed with the others.

    `rank` is the rank at fault, which is often not the one that noticed. `reason` is one of exception, died,
    skipped, mismatch, order, deadlock and timeout. `exception` is the name of the type raised, if any.
    """

    def __init__(self, message: str, fault: Fault) -> None:
        super().__init__(message)
        self.fault = fault
        self.rank = fault.rank
        self.reason = fault.reason
        self.exception = fault.exception

    def __reduce__(self) -> tuple[type, tuple[str, Fault]]:
        return type(self), (str(self), self.fault)

    @classmethod
    def describing(cls, fault: Fault, states: list[str]) -> RankError:
        lines = [fault.summary]
        lines += [f"  {source.show(frame)}" for frame in source.users_frames(fault.stack)[-6:]]
        if len(states) > 1:
            lines += ["", "Where each rank was:"]
            lines += [f"  rank {rank}: {state}" for rank, state in enumerate(states)]
        return cls("\n".join(lines), fault)

    def _render_traceback_(self) -> list[str]:
        """Return what IPython shows. A traceback through labkit's own code would not help the user."""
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
