"""What the tests share. The scripts beside this file are trainers that misbehave on purpose."""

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

from tests.support import warm

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
CHROMIUM_FLAGS = ["--disable-gpu", "--disable-background-networking", "--disable-component-update", "--disable-sync"]

needs_network = pytest.mark.skipif(bool(os.environ.get("LABKIT_TEST_OFFLINE")), reason="LABKIT_TEST_OFFLINE is set")

until_the_end = contextlib.ExitStack()  # conftest.py closes it after the last test


@functools.cache
def warm_server():
    """This process's `warm.server`, started when a test first needs it."""
    return until_the_end.enter_context(warm.server())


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
