"""When ranks refuse a run, their user should read one sentence: not one from each, and not the launcher's traceback.

The first rank to refuse speaks, and leaves a mark: a file whose size is the exit status. labkit's own rendezvous, which
lives in the launcher's process, looks for that mark. A run that has stopped at SIGTERM ends in the same way. Imports no torch.
"""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import logging
import os
import signal
import sys
import tempfile
import time
import uuid
from pathlib import Path

from labkit.ranks import launcher

_MARK = "LABKIT_REFUSAL"  # the variable that holds the file's path
# These tell how torchrun ends the other ranks, once one has failed.
_LAUNCHER_LOGS = ("torch.distributed.elastic.multiprocessing.api", "torch.distributed.elastic.agent.server.api")


# In the launcher


def expect() -> None:
    """Before the ranks start, which inherit the variable."""
    os.environ[_MARK] = str(Path(tempfile.gettempdir()) / f"labkit-refusal-{uuid.uuid4().hex}")
    mark = Path(os.environ[_MARK])
    atexit.register(mark.unlink, missing_ok=True)  # a launcher that gets a signal does not ask its rendezvous
    for name in _LAUNCHER_LOGS:
        logging.getLogger(name).addFilter(lambda _: not mark.exists())


def exit_if_refused() -> None:
    """Once the ranks have ended. The exit takes the place of the launcher's own error."""
    with contextlib.suppress(FileNotFoundError):
        sys.exit(os.path.getsize(os.environ[_MARK]) or 2)


# In a rank


def say(line: str, status: int | None) -> None:
    """`status` is None for a rank that has only noticed another's end, which may have been a crash."""
    mark = _mark()
    if mark and status:
        _say_unless_marked(line, mark, status)
    elif not (mark and mark.exists()):
        print(line, file=sys.stderr, flush=True)
    if status and _MARK not in os.environ and launcher.accelerate_options():
        _stop_accelerate()


def _say_unless_marked(line: str, mark: Path, status: int) -> None:
    try:
        file = mark.open("a")
    except OSError:  # the refusal may be about a full disk
        print(line, file=sys.stderr, flush=True)
        return
    with file:
        fcntl.flock(file, fcntl.LOCK_EX)  # so no other rank exits, and has this one ended, before it has spoken
        if os.fstat(file.fileno()).st_size == 0:
            print(line, file=sys.stderr, flush=True)
            file.truncate(status)  # a size needs no room on the disk


def _mark() -> Path | None:
    if _MARK in os.environ:
        return Path(os.environ[_MARK])
    if error_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):  # .../attempt_0/<local rank>/error.json
        attempt = Path(error_file).parent.parent
        return attempt / "refused" if attempt.is_dir() else None
    return None


def _stop_accelerate() -> None:
    """Under another rendezvous, it would raise at this rank's exit. Asked to stop, it ends the ranks and exits with 143."""
    time.sleep(0.5)  # it relays a lone process's output, and would drop what it has read and not yet written
    os.kill(os.getppid(), signal.SIGTERM)
    time.sleep(10)  # it ends this rank well before that
