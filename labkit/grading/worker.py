"""A grading process: takes one request a line on standard input, and answers each with a line."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
import tempfile
from pathlib import Path

import nbformat

from labkit import noise, processes
from labkit.ranks import server_client


def _sweep(spare: int | None) -> None:
    """End whatever a submission left running."""
    for _ in range(100):
        if not (left := [process for process in processes.descendants(os.getpid()) if process.pid != spare]):
            return
        processes.kill(left)
        for process in left:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(process.pid, 0)


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    processes.die_with_parent(signal.SIGTERM)
    processes.adopt_orphans()
    noise.hush()
    home = tempfile.gettempdir()
    try:
        server_client.get()  # imports torch while this process does the same
        from labkit.grading import marking

        for line in sys.stdin:
            request = json.loads(line)
            with tempfile.TemporaryDirectory(dir=home, ignore_cleanup_errors=True) as folder:
                os.chdir(folder)
                os.environ.update(HOME=folder, TMPDIR=folder)
                record, notebook = marking.mark(Path(request.pop("file")).read_bytes(), **request)
                _sweep(spare=server_client.get().process.pid)
                os.chdir(home)
            print(
                json.dumps({"record": record, "notebook": notebook and nbformat.writes(notebook)}),
                file=replies,
                flush=True,
            )
    finally:
        _sweep(spare=None)
        os._exit(0)
