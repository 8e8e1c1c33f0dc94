"""Run a `%%bash` cell, so that Stop ends every process that it has started, and says where each rank was."""

from __future__ import annotations

import contextlib
import os
import resource
import select
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from labkit import noise, processes
from labkit.ranks import source
from labkit.ranks.faults import Stopped
from labkit.ranks.ledger import Frame

DUMP_SECONDS = 2  # for one rank to say where it is
# Lines should come as they are printed, and each rank's progress bars would draw over the others'.
_DEFAULTS = {"PYTHONUNBUFFERED": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
# If the kernel dies, this outer shell gets SIGTERM. It passes the signal on to the launchers, which end their ranks.
# The signal comes once for each of the kernel's threads, so the trap must stay in place after the first.
_GUARD = """trap '[ "$told" ] || { told=1; kill -TERM 0; }' TERM; told=; bash "$0" & wait $!"""


class CommandFailed(subprocess.CalledProcessError):
    """The cell's shell exited with a status that is not 0. What went wrong is in its output."""

    def __str__(self) -> str:
        return f"The cell's command failed, with exit status {self.returncode}."

    def _render_traceback_(self) -> list[str]:
        return [str(self)]


def run(commands: str) -> None:
    with tempfile.TemporaryDirectory(prefix="labkit-") as folder:
        script = Path(folder, "cell")
        script.write_text(commands, encoding="utf-8")
        with subprocess.Popen(
            ["bash", "-c", _GUARD, script],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**_DEFAULTS, **os.environ, "PYTHONFAULTHANDLER": "1"},
            start_new_session=True,  # Jupyter signals the kernel's whole group, and we want to look before they go
            preexec_fn=lambda: processes.die_with_parent(signal.SIGTERM),
        ) as shell:
            try:
                _relay(shell)
            except KeyboardInterrupt:
                raise Stopped.describing(_stop(shell)) from None
    if shell.returncode:
        raise CommandFailed(shell.returncode, commands)


def _relay(shell: subprocess.Popen[bytes]) -> None:
    """Pass the output on as it comes, until the shell has ended."""
    assert shell.stdout and shell.stderr
    streams = {shell.stdout.fileno(): sys.stdout, shell.stderr.fileno(): sys.stderr}
    unfinished = dict.fromkeys(streams, b"")  # the start of a line, which may turn out to be noise

    def show(pipe: int, data: bytes) -> None:
        if text := noise.without_known_lines(data.decode(errors="replace")):
            print(text, end="", file=streams[pipe], flush=True)

    open_pipes = list(streams)
    while True:
        has_ended = shell.poll() is not None
        ready = select.select(open_pipes, [], [], 0.1)[0]
        for pipe in ready:
            data = os.read(pipe, 1 << 16)
            if not data:
                open_pipes.remove(pipe)
            text = unfinished[pipe] + data
            end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
            show(pipe, text[:end])
            unfinished[pipe] = text[end:]
        if not ready:
            for pipe in streams:
                show(pipe, unfinished[pipe])
                unfinished[pipe] = b""
            if has_ended:  # the pipes need not close: it may have left something running in the background
                return


def _stop(shell: subprocess.Popen[bytes]) -> dict[int, str]:
    """End the shell and every process below it, and return where each rank was."""
    everyone = processes.descendants(shell.pid)
    try:
        # Suspend every process first. Otherwise a rank's stack would show its reaction to the end of another rank.
        for process in everyone:
            with contextlib.suppress(psutil.Error):
                process.suspend()
        ranks: dict[int, psutil.Process] = {}
        for process in everyone:
            with contextlib.suppress(psutil.Error, KeyError, ValueError):
                ranks.setdefault(int(process.environ()["RANK"]), process)  # parents come before their data loaders
        return {rank: _describe(_last_stack(process, shell)) for rank, process in ranks.items()}
    finally:
        processes.kill(everyone)
        processes.end_tree(shell.pid)


def _last_stack(rank: psutil.Process, shell: subprocess.Popen[bytes]) -> list[Frame]:
    """End the rank with SIGABRT, and return its stack.

    Python's fault handler prints the stack, even inside a collective.
    """
    assert shell.stderr
    with contextlib.suppress(psutil.Error, AttributeError):  # only Linux can set another process's limit
        rank.rlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(psutil.Error):
        rank.send_signal(signal.SIGABRT)
        rank.resume()
    os.set_blocking(shell.stderr.fileno(), False)
    dump = b""
    deadline = time.monotonic() + DUMP_SECONDS
    while b"Extension modules" not in dump and time.monotonic() < deadline:  # the dump's last line
        time.sleep(0.01)
        with contextlib.suppress(BlockingIOError):
            dump += os.read(shell.stderr.fileno(), 1 << 20)
    return source.parse_dump(dump.decode(errors="replace"))


def _describe(stack: list[Frame]) -> str:
    if not stack:
        return "running"  # the cell has sent its errors elsewhere, or it had only just started
    own = source.users_frames(stack)
    if any("importlib" in frame.file for frame in stack):
        what = "importing its libraries"
    elif own and own[-1] == stack[-1]:
        what = "running"
    else:
        what = f"inside {stack[-1].function} ({os.path.basename(stack[-1].file)})"
    return what + (f"\n      {source.show(own[-1])}" if own else "")
