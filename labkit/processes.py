"""Start and limit processes, end those that we started, and keep them from outliving us."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import platform
import resource
import signal
import sys
from pathlib import Path

import psutil

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
# This loads labkit from its own file. An ordinary import would list the folder above, which a sandbox may hide.
_START = """
import importlib.util, json, sys
package, module, arguments = sys.argv[1:]
spec = importlib.util.spec_from_file_location("labkit", package)
sys.modules["labkit"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["labkit"])
importlib.import_module(module).main(*json.loads(arguments))
"""


def python_calling(module: str, *arguments: object) -> list[str]:
    """Return the command that calls `main(*arguments)` of one of labkit's modules, in a new Python."""
    package = Path(__file__).with_name("__init__.py")
    # -P: a student's random.py beside the notebook must not shadow what torch imports.
    return [sys.executable, "-P", "-u", "-c", _START, str(package), module, json.dumps(arguments)]


def cut_off() -> None:
    """Keep this process from signalling or inspecting any process that it has not started itself. It needs Landlock."""
    from py_landlock import AccessFs, Landlock

    Landlock(strict=False).allow_all_network().add_path_rule("/", access=~AccessFs(0)).apply()


def die_with_parent(by: int = signal.SIGKILL) -> None:
    """Have Linux send this process a signal when its parent ends."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(by))


def limit(memory: int, file_size: int = 10**9) -> None:
    """Let this process allocate only `memory` more bytes, and limit the size of its files. This works only on Linux."""
    if sys.platform == "linux":
        held = psutil.Process().memory_info().data
        for kind, most in [
            (resource.RLIMIT_DATA, held + memory),
            (resource.RLIMIT_FSIZE, file_size),
            (resource.RLIMIT_CORE, 0),
        ]:
            with contextlib.suppress(ValueError):  # a lower limit is in force already
                resource.setrlimit(kind, (most, most))


def adopt_orphans() -> None:
    """Become the parent of any descendant that detaches itself, so that `descendants` still finds it."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def descendants(pid: int) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return []


def proportional_bytes(found: list[psutil.Process]) -> int:
    """Return the memory of these processes. A shared page is divided among the processes that share it."""
    total = 0
    for process in found:
        with contextlib.suppress(psutil.Error):
            memory = process.memory_full_info()
            total += getattr(memory, "pss", memory.uss)
    return total


def kill(victims: list[psutil.Process]) -> None:
    for victim in victims:
        with contextlib.suppress(psutil.Error):
            victim.kill()  # psutil makes sure that the id has not passed to another process


def end_tree(pid: int) -> None:
    """Kill a process and all below it."""
    with contextlib.suppress(psutil.Error):
        kill([*descendants(pid), psutil.Process(pid)])


def give_back_large_blocks() -> None:
    """Have glibc return each freed block of 1 MB or more to the system.

    By default glibc keeps freed blocks of up to 32 MB for reuse. Sharding frees each whole tensor and keeps a small
    shard of it. Without this setting, the process would still hold as much memory as the whole model takes.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        trim_threshold, mmap_threshold = -1, -3  # mallopt's names for its settings
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**20)
        ctypes.CDLL(None).mallopt(trim_threshold, 64 * 2**20)  # as it would have grown to be
