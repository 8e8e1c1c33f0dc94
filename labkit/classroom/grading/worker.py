"""The batch's handle on a process that grades one notebook at a time. They exchange lines of JSON."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from typing import Any

from labkit import files, processes
from labkit.classroom.grading import references
from labkit.classroom.grading.results import error_record
from labkit.errors import is_full_disk

# Student code sees these variables and no others, so it cannot read a token or a password from the environment.
PASSED_ON = ("PATH", "LANG", "LC_ALL", "LC_CTYPE", "TZ", "LD_LIBRARY_PATH", "PYTHONPATH")
ROOM = 50_000_000  # free bytes that the temporary folder's disk must have, for a notebook's files and checkpoints
NOBODY = 65534  # the user and the group that own no files


@dataclass(frozen=True)
class Confinement:
    """How student code is kept away from the grader's files."""

    has_sandbox: bool = False
    private: tuple[str, ...] = ()  # the paths that the sandbox must hide, wherever they are
    runs_as_nobody: bool = False  # for a grader that is root, on a system that has no sandbox


class Worker:
    """The process starts when it first has work."""

    def __init__(self, confinement: Confinement) -> None:
        self.confinement = confinement
        self.gaps: list[str] = []  # what the sandbox cannot enforce on this system, in sentences
        self.folder: tempfile.TemporaryDirectory[str] | None = None
        self.process: subprocess.Popen[str] | None = None

    def _start(self, folder: str) -> subprocess.Popen[str]:
        env = {name: os.environ[name] for name in PASSED_ON if name in os.environ}
        env.update(HOME=folder, TMPDIR=folder, CUDA_VISIBLE_DEVICES="", HF_HUB_OFFLINE="1")
        env.update(OMP_NUM_THREADS="1", PYTHONHASHSEED="0", PYTHONUSERBASE=os.path.expanduser("~/.local"))
        env.update(TORCH_CPP_LOG_LEVEL="ERROR")  # With no network, torch warns that it cannot look up a host's name.
        user: dict[str, Any] = {}
        if self.confinement.runs_as_nobody:
            os.chown(folder, NOBODY, NOBODY)
            user = {"user": NOBODY, "group": NOBODY, "extra_groups": []}
        arguments = [self.confinement.has_sandbox, self.confinement.private]
        return subprocess.Popen(
            processes.python_calling("labkit.classroom.grading.serving", *arguments),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=folder,
            env=env,
            text=True,
            start_new_session=True,
            **user,
        )

    def mark(self, data: bytes, **request: Any) -> tuple[dict[str, Any], str | None]:
        """Return the record and the text of the executed notebook. A fault of the machine gives the status `error`."""
        try:
            _require_room()
            reply = self._ask({"notebook": data.decode(), **request})
            while "wants_answers_of" in reply:  # The worker cannot read the labs' sources itself.
                reply = self._ask(references.answers(reply["wants_answers_of"]))
            _require_room()
        except (OSError, ValueError) as error:
            self.stop()
            is_disk = is_full_disk(error) or not _has_room()
            return error_record(f"the disk of {_temporary()} is full" if is_disk else "the grader stopped"), None
        self.gaps = reply["gaps"]
        return reply["record"], reply["notebook"]

    def _ask(self, message: dict[str, Any]) -> dict[str, Any]:
        if self.folder is None:
            self.folder = tempfile.TemporaryDirectory(prefix="lk", dir=_temporary(), ignore_cleanup_errors=True)
        if self.process is None or self.process.poll() is not None:
            self.process = self._start(self.folder.name)
        assert self.process.stdin and self.process.stdout
        print(json.dumps(message), file=self.process.stdin, flush=True)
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


def _temporary() -> str:
    """Return the folder that holds the workers' folders. A kernel's sockets are two levels below a worker's folder."""
    return files.folder_for_sockets(longest=40)


def _has_room() -> bool:
    with contextlib.suppress(OSError):
        return shutil.disk_usage(_temporary()).free >= ROOM
    return False


def _require_room() -> None:
    """Raise OSError if the disk is full. Every answer would then fail, and that must not become a grade."""
    if not _has_room():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
