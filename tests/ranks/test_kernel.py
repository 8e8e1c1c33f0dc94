"""Ranks as a student meets them: from cells in a real kernel."""

import os
import signal

import psutil
import pytest
from jupyter_client.manager import start_new_kernel

from tests.support import eventually, gone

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


def stop(kernel, code, once):
    """Press Stop in this cell once the condition holds, and return what the student is shown."""
    manager, client = kernel
    request = client.execute(code, stop_on_error=False)
    eventually(once)
    manager.interrupt_kernel()
    while (reply := client.get_shell_msg(timeout=300))["parent_header"].get("msg_id") != request:
        pass
    return "\n".join(reply["content"]["traceback"])


SCRIPT = """
import os, pathlib, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
pathlib.Path(f"{os.getpid()}.pid").touch()
if dist.get_rank() == 0:
    dist.all_reduce(torch.ones(1))
time.sleep(900)
"""
CHECK = """
import labkit, os, pathlib, time
def global_mean(values):
    pathlib.Path(f"{os.getpid()}.pid").touch(); time.sleep(900)
labkit.check("global_mean", global_mean)
"""


@pytest.mark.parametrize(
    ("cell", "places"),
    [
        (STUCK, ["rank 0: running", "rank 1: running", "in stuck"]),
        (CHECK, ["rank 1: running", "in global_mean"]),
        (
            "%%bash\ntorchrun --nproc-per-node 2 --rdzv-backend loopback stuck.py | cat",
            ["stuck.py, line 6, in <module>: dist.all_reduce", "stuck.py, line 7, in <module>: time.sleep"],
        ),
    ],
    ids=["spawn", "check", "bash"],
)
def test_stop_says_where_each_rank_was_and_no_more(cell, places, kernel, tmp_path):
    (tmp_path / "stuck.py").write_text(SCRIPT)
    run(kernel[1], "import labkit, os; os.environ.update(labkit.start().variables_for(2))")

    def both_are_stuck():
        ranks = [psutil.Process(int(path.stem)) for path in tmp_path.glob("*.pid")]
        return len(ranks) == 2 and (cell == STUCK or all(rank.status() == psutil.STATUS_SLEEPING for rank in ranks))

    shown = stop(kernel, cell, both_are_stuck)
    assert shown.startswith("This cell was stopped") and len(shown.splitlines()) <= 8, shown
    assert all(place in shown for place in places), shown
    eventually(lambda: all(gone(int(path.stem)) for path in tmp_path.glob("*.pid")))


def test_a_bash_cell_shows_its_output_and_fails_in_one_line(kernel):
    _, client = kernel
    run(client, "import labkit; labkit.start()")
    shown = []
    cell = "%%bash\nprintf 'é {x} $'; echo 'Setting accelerator to CPU' >&2; echo mine >&2; exit 3"
    reply = client.execute_interactive(
        cell, timeout=300, output_hook=lambda m: shown.append(m["content"].get("text", ""))
    )
    assert reply["content"]["traceback"] == ["The cell's command failed, with exit status 3."]
    assert sorted(filter(None, shown)) == ["mine\n", "é {x} $"]
    assert (
        run(client, "%%bash --out kept\necho hi")["status"] == "ok"
        and run(client, "assert kept == 'hi\\n'")["status"] == "ok"
    )


def test_killing_the_kernel_ends_a_launch(kernel, tmp_path):
    manager, client = kernel
    (tmp_path / "stuck.py").write_text(SCRIPT)
    run(client, "import labkit, os; os.environ.update(labkit.start().variables_for(2))")
    client.execute("%%bash\ntorchrun --nproc-per-node 2 --rdzv-backend loopback stuck.py")
    eventually(lambda: len(list(tmp_path.glob("*.pid"))) == 2)
    os.kill(manager.provisioner.pid, signal.SIGKILL)
    eventually(lambda: all(gone(int(path.stem)) for path in tmp_path.glob("*.pid")))
