"""The batch's handle on a grading process."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from labkit import processes

# Student code sees these variables and no others, so no token or password reaches it by that road.
PASSED_ON = ("PATH", "LANG", "LC_ALL", "LC_CTYPE", "TZ", "LD_LIBRARY_PATH", "PYTHONPATH")
_START = "import sys; sys.path.append(sys.argv[1]); from labkit.grading.worker import main; main()"


class Worker:
    def __init__(self) -> None:
        self.folder = tempfile.TemporaryDirectory(prefix="lk", ignore_cleanup_errors=True)
        self.process: subprocess.Popen[str] | None = None

    def _start(self) -> subprocess.Popen[str]:
        env = {name: os.environ[name] for name in PASSED_ON if name in os.environ}
        env.update(HOME=self.folder.name, TMPDIR=self.folder.name, CUDA_VISIBLE_DEVICES="", HF_HUB_OFFLINE="1")
        env.update(OMP_NUM_THREADS="1", PYTHONHASHSEED="0", PYTHONUSERBASE=os.path.expanduser("~/.local"))
        return subprocess.Popen(
            [sys.executable, "-P", "-c", _START, str(Path(__file__).parents[2])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=self.folder.name,
            env=env,
            text=True,
            start_new_session=True,
        )

    def mark(self, data: bytes, **request: Any) -> tuple[dict[str, Any], str | None]:
        """The record, and the executed notebook's text."""
        if self.process is None or self.process.poll() is not None:
            self.process = self._start()
        assert self.process.stdin and self.process.stdout
        file = Path(self.folder.name) / "submission"
        file.write_bytes(data)
        try:
            print(json.dumps({"file": str(file), **request}), file=self.process.stdin, flush=True)
            reply = json.loads(self.process.stdout.readline())
        except (OSError, ValueError):
            self.stop()
            return {
                "status": "error",
                "reason": "The grader stopped while running this notebook. Run it again to retry.",
            }, None
        return reply["record"], reply["notebook"]

    def stop(self) -> None:
        if self.process is not None and self.process.poll() is None:
            self.process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(20)
            if self.process.poll() is None:
                processes.end_tree(self.process.pid)
                self.process.wait()
