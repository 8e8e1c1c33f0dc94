"""Ranks as a student meets them: from cells in a real kernel."""

import os
import signal

import psutil
import pytest
from conftest import eventually, gone
from jupyter_client.manager import start_new_kernel

pytestmark = pytest.mark.slow

STUCK = """
import labkit, os, pathlib
def stuck(rank, world_size):
    pathlib.Path(f"{os.getpid()}.pid").touch()
    while True:
        pass
labkit.spawn(stuck, timeout=900)
"""


@pytest.fixture
def kernel(tmp_path):
    manager, client = start_new_kernel(cwd=str(tmp_path), startup_timeout=300)
    yield manager, client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def run(client, code):
    return client.execute_interactive(code, timeout=300, output_hook=lambda message: None)["content"]


def stuck_ranks(client, folder):
    client.execute(STUCK, stop_on_error=False)
    eventually(lambda: len(list(folder.glob("*.pid"))) == 2)
    return [int(path.stem) for path in folder.glob("*.pid")]


def test_an_interrupt_ends_the_ranks_and_the_next_call_names_the_cell(kernel, tmp_path):
    manager, client = kernel
    ranks = stuck_ranks(client, tmp_path)
    manager.interrupt_kernel()
    eventually(lambda: all(map(gone, ranks)))
    run(client, "class Helper:\n    def go(self, rank):\n        return 1 / (1 - rank)")
    reply = run(client, "labkit.spawn(lambda rank, world_size: Helper().go(rank))")
    assert reply["ename"] == "RankError"
    assert "rank 1 raised ZeroDivisionError" in reply["evalue"]
    assert "Cell In[2], line 3, in go: return 1 / (1 - rank)" in reply["evalue"]


def test_killing_the_kernel_leaves_no_process(kernel, tmp_path):
    manager, client = kernel
    ranks = stuck_ranks(client, tmp_path)
    below = [process.pid for process in psutil.Process(manager.provisioner.pid).children(recursive=True)]
    assert set(ranks) < set(below)
    os.kill(manager.provisioner.pid, signal.SIGKILL)
    eventually(lambda: all(map(gone, below)))
