"""The loop of a grading process. It confines itself, and then grades each notebook that the batch sends it."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any, TextIO

from labkit import noise, processes
from labkit.classroom.grading import sandbox
from labkit.ranks import fork_server


def main(has_sandbox: bool, private: list[str]) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    scratch = Path(tempfile.gettempdir())  # It is also this process's home and its working folder.
    gaps = []
    leftovers = [scratch]  # the folders in which a submission may leave files
    if has_sandbox:
        shared_memory = _device_of(sandbox.SHARED_MEMORY)
        gaps = sandbox.enter(scratch, [Path(name) for name in private])
        os.environ[fork_server.CUTS_RANKS_OFF] = "1"
        if _device_of(sandbox.SHARED_MEMORY) != shared_memory:  # It is now this process's own.
            leftovers.append(sandbox.SHARED_MEMORY)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    processes.die_with_parent(signal.SIGTERM)
    processes.adopt_orphans()
    noise.hush()
    try:
        fork_server.get()  # It imports torch while this process does the same.
        while line := sys.stdin.readline():
            record, notebook = _mark(json.loads(line), replies)
            _end_processes(spare=fork_server.get().process.pid)
            for folder in leftovers:
                _empty(folder, spare=fork_server.get().root)
            _send({"record": record, "notebook": notebook, "gaps": gaps}, replies)
    finally:
        _end_processes(spare=None)
        os._exit(0)


def _device_of(folder: Path) -> int | None:
    return folder.stat().st_dev if folder.exists() else None


def _send(message: dict[str, Any], replies: TextIO) -> None:
    print(json.dumps(message), file=replies, flush=True)


def _mark(request: dict[str, Any], replies: TextIO) -> tuple[dict[str, Any], str | None]:
    """Grade one notebook. Return its record, and the text of the executed notebook."""
    import nbformat

    from labkit.classroom.grading import faults, marking, results

    def answers_of(lab: str) -> dict[str, str]:
        _send({"wants_answers_of": lab}, replies)
        return json.loads(sys.stdin.readline())

    try:
        record, notebook = marking.mark(request.pop("notebook").encode(), answers_of=answers_of, **request)
    except (faults.MachineFault, OSError) as fault:
        return results.error_record(str(fault)), None
    return record, nbformat.writes(notebook) if notebook else None


def _end_processes(spare: int | None) -> None:
    """End every process that a submission has left running."""
    for _ in range(100):
        if not (left := [process for process in processes.descendants(os.getpid()) if process.pid != spare]):
            return
        processes.kill(left)
        for process in left:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(process.pid, 0)


def _empty(folder: Path, spare: Path) -> None:
    """Remove what a submission has left in the folder, so that the next one cannot read it. `spare` is only emptied."""
    for path in folder.iterdir():
        if path == spare:
            _empty(path, spare)
        elif path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()
