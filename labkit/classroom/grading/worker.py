"""A process that grades one notebook at a time, and the batch's handle on it. They exchange lines of JSON."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import nbformat

from labkit import noise, processes
from labkit.errors import is_full_disk
from labkit.ranks import fork_server

# Student code sees these variables and no others, so it cannot read a token or a password from the environment.
PASSED_ON = ("PATH", "LANG", "LC_ALL", "LC_CTYPE", "TZ", "LD_LIBRARY_PATH", "PYTHONPATH")
ROOM = 50_000_000  # free bytes that the temporary folder's disk must have, for a notebook's files and checkpoints
_START = "import sys; sys.path.append(sys.argv[1]); from labkit.classroom.grading.worker import main; main()"


class Worker:
    """The batch's handle on a grading process. The process starts when it first has work."""

    def __init__(self) -> None:
        self.folder: tempfile.TemporaryDirectory[str] | None = None
        self.process: subprocess.Popen[str] | None = None

    def _start(self, folder: str) -> subprocess.Popen[str]:
        env = {name: os.environ[name] for name in PASSED_ON if name in os.environ}
        env.update(HOME=folder, TMPDIR=folder, CUDA_VISIBLE_DEVICES="", HF_HUB_OFFLINE="1")
        env.update(OMP_NUM_THREADS="1", PYTHONHASHSEED="0", PYTHONUSERBASE=os.path.expanduser("~/.local"))
        return subprocess.Popen(
            [sys.executable, "-P", "-c", _START, str(Path(__file__).parents[2])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=folder,
            env=env,
            text=True,
            start_new_session=True,
        )

    def mark(self, data: bytes, **request: Any) -> tuple[dict[str, Any], str | None]:
        """Return the record and the text of the executed notebook. A fault of the machine gives the status `error`."""
        try:
            _require_room()
            reply = self._ask(data, request)
            _require_room()
        except (OSError, ValueError) as error:
            self.stop()
            is_disk = is_full_disk(error) or not _has_room()
            return _error(f"the disk of {tempfile.gettempdir()} is full" if is_disk else "the grader stopped"), None
        return reply["record"], reply["notebook"]

    def _ask(self, data: bytes, request: dict[str, Any]) -> dict[str, Any]:
        if self.folder is None:
            self.folder = tempfile.TemporaryDirectory(prefix="lk", ignore_cleanup_errors=True)
        if self.process is None or self.process.poll() is not None:
            self.process = self._start(self.folder.name)
        assert self.process.stdin and self.process.stdout
        file = Path(self.folder.name) / "submission"
        file.write_bytes(data)
        print(json.dumps({"file": str(file), **request}), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def stop(self) -> None:
        if self.process is not None and self.process.poll() is None:
            self.process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(20)
            if self.process.poll() is None:
                processes.end_tree(self.process.pid)
                self.process.wait()
        if self.folder is not None:
            self.folder.cleanup()
            self.folder = None


def _has_room() -> bool:
    with contextlib.suppress(OSError):
        return shutil.disk_usage(tempfile.gettempdir()).free >= ROOM
    return False


def _require_room() -> None:
    """Raise OSError if the disk is full. Every answer would then fail, and that must not become a grade."""
    if not _has_room():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _error(cause: str) -> dict[str, Any]:
    return {"status": "error", "reason": f"A fault of the grading machine ({cause[:300]}). The next run tries again."}


def _sweep(spare: int | None) -> None:
    """End every process that a submission has left running."""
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
        fork_server.get()  # imports torch while this process does the same
        from labkit.classroom.grading import faults, marking

        for line in sys.stdin:
            request = json.loads(line)
            with tempfile.TemporaryDirectory(dir=home, ignore_cleanup_errors=True) as folder:
                os.chdir(folder)
                os.environ.update(HOME=folder, TMPDIR=folder)
                try:
                    record, notebook = marking.mark(Path(request.pop("file")).read_bytes(), **request)
                except (faults.MachineFault, OSError) as fault:
                    record, notebook = _error(str(fault)), None
                _sweep(spare=fork_server.get().process.pid)
                os.chdir(home)
            text = nbformat.writes(notebook) if notebook else None
            print(json.dumps({"record": record, "notebook": text}), file=replies, flush=True)
    finally:
        _sweep(spare=None)
        os._exit(0)
