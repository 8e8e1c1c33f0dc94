"""The caller's handle on a fork server."""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from labkit.ranks.server import REQUEST_BYTES

_START = (
    "import sys; sys.path.append(sys.argv[1]); from labkit.ranks.server import main; "
    "main(int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])"
)
_servers: dict[tuple[int, str], ForkServer] = {}
_lock = threading.Lock()


class ForkServer:
    def __init__(self) -> None:
        self.root = Path(tempfile.mkdtemp(prefix="labkit-"))  # the server removes it when it ends
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        self.control, theirs = socket.socketpair()
        home = Path(__file__).parents[2]
        # -P: a student's random.py beside the notebook must not shadow what torch imports.
        command = [sys.executable, "-P", "-u", "-c", _START, home, theirs.fileno(), os.getpid(), self.root]
        with theirs:
            self.process = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=self.log,
                stderr=self.log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Jupyter signals its kernel's whole group; we outlive it to clean up
                env={**os.environ, "PYTORCH_NVML_BASED_CUDA_CHECK": "1", "PYTHONIOENCODING": "utf-8"},
            )

    def request(self, folder: Path, rank: int, fds: list[int]) -> None:
        message = json.dumps({"folder": str(folder), "rank": rank}).encode().ljust(REQUEST_BYTES)
        with _lock:
            socket.send_fds(self.control, [message], fds)

    def last_words(self) -> str:
        self.log.seek(0)
        return self.log.read().decode(errors="replace").strip()[-1000:]


def get(backend: str = "gloo") -> ForkServer:
    """This process's server, started if need be. It imports torch in the background."""
    key = (os.getpid(), backend)
    with _lock:
        server = _servers.get(key)
        if server is not None and server.process.poll() is None and server.root.is_dir():
            return server
        if server is not None:
            server.control.close()
        _servers[key] = ForkServer()
        return _servers[key]
