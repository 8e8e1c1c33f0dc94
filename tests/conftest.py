import contextlib
import functools
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import warm
from hypothesis import settings

from labkit import noise
from labkit.cli import main

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
CHROMIUM_FLAGS = ["--disable-gpu", "--disable-background-networking", "--disable-component-update", "--disable-sync"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
noise.hush()
# The tests keep many more processes busy than there are cores. A thread that spins while it waits, as OpenMP's and
# gloo's do, then takes the time of the very thread that it waits for. All the tests' processes inherit these two.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
if sys.platform == "linux":
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # a thread that wakes does not push another aside
_until_the_end = contextlib.ExitStack()


@functools.cache
def warm_server():
    """This process's `warm.server`, started when a test first needs it."""
    return _until_the_end.enter_context(warm.server())


def pytest_sessionfinish():
    _until_the_end.close()


def shared(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the outside data ../shared/data/{name} is absent")
    return path


def command(*words, cwd=None, env=None, ok=True):
    """Run a program of this environment."""
    program = BIN / str(words[0]) if (BIN / str(words[0])).exists() else words[0]
    done = subprocess.run(
        [program, *map(str, words[1:])],
        cwd=cwd,
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=1500,
    )
    assert not ok or done.returncode == 0, done.stdout[-3000:] + done.stderr[-5000:]
    return done


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def cli(capsys):
    """Call `labkit ...` in this process, and return its status, output and errors."""

    def call(*words):
        status = main([str(word) for word in words])
        return status, *capsys.readouterr()

    return call
