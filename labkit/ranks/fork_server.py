"""The fork server: a process that imports torch once and forks a fresh rank on request.

Forking the notebook's kernel is unsafe once it has run threads or CUDA; this process never does either.
Each rank has a socket to the caller, called its line. When the caller closes that line, or dies, the rank is killed.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from pathlib import Path
from typing import NoReturn

from labkit import noise, processes

REQUEST_BYTES = 2048
CUTS_RANKS_OFF = "LABKIT_CUT_RANKS_OFF"  # The grader sets this variable, so that no rank can signal it.
_servers: dict[tuple[int, str], ForkServer] = {}
_lock = threading.Lock()


class ForkServer:
    """The caller's handle on a server."""

    def __init__(self, backend: str) -> None:
        self.root = Path(tempfile.mkdtemp(prefix="labkit-"))  # the server removes it when it ends
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        self.control, theirs = socket.socketpair()
        command = processes.python_calling(__name__, theirs.fileno(), os.getpid(), str(self.root))
        ours = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "PYTHONIOENCODING": "utf-8"}
        with theirs:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=self.log,
                stderr=self.log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Jupyter signals its kernel's whole group; we outlive it to clean up
                env=os.environ | ours | hidden_cards(backend),
            )

    def request(self, folder: Path, rank: int, fds: list[int]) -> None:
        message = json.dumps({"folder": str(folder), "rank": rank}).encode().ljust(REQUEST_BYTES)
        with _lock:
            socket.send_fds(self.control, [message], fds)

    def last_words(self) -> str:
        """Return the end of what the server printed, which may say why it stopped."""
        self.log.seek(0)
        return self.log.read().decode(errors="replace").strip()[-1000:]


def hidden_cards(backend: str) -> dict[str, str]:
    """Return the variables that hide the GPUs from gloo's ranks.

    Otherwise, importing a model would start CUDA in the server, and a process that has started CUDA cannot fork.
    """
    return {"CUDA_VISIBLE_DEVICES": ""} if backend == "gloo" else {}


def get(backend: str = "gloo") -> ForkServer:
    """Return this process's server, and start it if necessary. It imports torch in the background."""
    key = (os.getpid(), backend)
    with _lock:
        server = _servers.get(key)
        if server is not None and server.process.poll() is None and server.root.is_dir():
            return server
        if server is not None:
            server.control.close()
        _servers[key] = ForkServer(backend)
        return _servers[key]


class _Server:
    """The loop that runs in the server's process. It forks ranks, kills them, and reports how they ended."""

    def __init__(self, control: socket.socket, caller: int) -> None:
        self.control = control
        self.caller = caller
        self.lines: dict[int, socket.socket] = {}  # by pid
        self.killed: set[int] = set()
        self.alarm, self.bell = socket.socketpair()  # A signal writes to the bell, which wakes `select` on the alarm.

    def serve(self) -> None:
        self.bell.setblocking(False)
        signal.set_wakeup_fd(self.bell.fileno())
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
        try:
            while os.getppid() == self.caller:
                live = {line: pid for pid, line in self.lines.items() if pid not in self.killed}
                ready = select.select([self.control, self.alarm, *live], [], [], 0.5)[0]
                for line in live.keys() & ready:
                    self.kill(live[line])
                if self.alarm in ready:
                    self.alarm.recv(4096)
                self.reap()
                if self.control in ready and not self.accept():
                    break
        finally:
            for pid in self.lines:
                self.kill(pid)
                os.waitpid(pid, 0)

    def accept(self) -> bool:
        """Fork a rank for the caller's next request. Return False if the caller has gone."""
        message, fds, _, _ = socket.recv_fds(self.control, REQUEST_BYTES, 3)
        if not message:
            return False
        request = json.loads(message)
        folder = Path(request["folder"])
        with contextlib.suppress(Exception):  # The caller may have removed the folder already.
            _import_for_ranks(json.loads((folder / "spec.json").read_text())["preload"])
        gc.freeze()  # Otherwise a garbage collection in the rank would copy every page that holds an object.
        line = socket.socket(fileno=fds[0])
        pid = os.fork()
        if pid == 0:
            self.become_rank(folder, request["rank"], line, fds[1], fds[2])
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)  # on both sides of the fork, so that it holds whichever runs first
        os.close(fds[1])
        os.close(fds[2])
        self.lines[pid] = line
        _tell(line, f"pid {pid}")
        return True

    def become_rank(self, folder: Path, rank: int, line: socket.socket, out: int, err: int) -> NoReturn:
        try:
            os.setpgid(0, 0)
            processes.die_with_parent()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            for inherited in (self.control, self.alarm, self.bell, *self.lines.values()):
                inherited.close()
            os.dup2(out, 1)
            os.dup2(err, 2)
            if CUTS_RANKS_OFF in os.environ:
                processes.cut_off()
            importlib.import_module("labkit.ranks.worker").run(folder, rank, line)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def kill(self, pid: int) -> None:
        self.killed.add(pid)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)  # the whole group: a rank may have started data loaders
        if pid in self.lines:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)  # it may have left its group

    def reap(self) -> None:
        for pid in list(self.lines):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                with self.lines.pop(pid) as line:
                    self.kill(pid)
                    self.killed.discard(pid)
                    _tell(line, f"exit {os.waitstatus_to_exitcode(status)}")


def _tell(line: socket.socket, message: str) -> None:
    with contextlib.suppress(OSError):
        line.sendall(message.encode() + b"\n")


def _import_for_ranks(modules: list[str]) -> None:
    """Import these modules once in the server, so that no rank has to."""
    for module in modules:
        with contextlib.suppress(Exception):  # A rank that needs the module meets the same error, and reports it.
            importlib.import_module(module)
    # transformers builds its table of renamed weights when it first loads a model, which would cost each rank 0.3 s.
    if mapping := sys.modules.get("transformers.conversion_mapping"):
        mapping.get_checkpoint_conversion_mapping("")


def _preload() -> None:
    """Private API: DDP and the optimizers import torch._dynamo on first use, which would cost each rank a second."""
    for module in ("labkit.ranks.worker", "torch._dynamo"):
        importlib.import_module(module)
    importlib.import_module("labkit.ranks.tap").install()
    if CUTS_RANKS_OFF in os.environ:
        importlib.import_module("py_landlock").get_abi_version()  # Its first call searches for libc, which is slow.


def main(control: int, caller: int, root: str) -> None:
    try:
        noise.hush()
        gc.disable()  # collecting while torch is imported costs a second and frees nothing
        _preload()
        gc.enable()
        _Server(socket.socket(fileno=control), caller).serve()
    except Exception:
        traceback.print_exc()
    finally:
        shutil.rmtree(root, ignore_errors=True)
        os._exit(0)
