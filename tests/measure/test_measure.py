import json

import pytest
import torch

from labkit.measure import MODES, measure, rank
from labkit.ranks import memory
from tests.support import command
from tests.support.classroom import table

SMALL = ("--width", 32, "--layers", 4, "--cycles", 2, "--warmup", 1)


def test_shared_storage_counts_once_and_a_view_counts_whole():
    whole = torch.zeros(100)
    assert memory.bytes_in([whole[:1], {"again": whole.view(10, 10)}]) == 400


def test_the_tracker_follows_tensors_and_resizes():
    with memory.Tracker() as tracker:
        kept = torch.zeros(100)
        torch.zeros(1000)
        kept.untyped_storage().resize_(40)
    assert (tracker.peak, tracker.current) == (4400, 40)


@pytest.mark.slow
def test_every_mode_holds_what_the_planner_says(cli, tmp_path):
    status, out, _ = cli("measure", "--world-size", 4, *SMALL, "--out", tmp_path, "--json", "--profile")
    found = json.loads(out)["modes"]
    assert status == 0 and list(found) == list(MODES)
    assert {mode: m["model_state_bytes"] for mode, m in found.items()} == {
        mode: m["planned_model_state_bytes"] for mode, m in found.items()
    }
    assert found["fsdp2"]["peak_bytes"] < found["zero-optimizer"]["peak_bytes"] < found["ddp"]["peak_bytes"]
    assert found["fsdp2"]["collective_bytes"] == {"all_gather": 2 * 4 * 4224, "reduce_scatter": 4 * 4224}
    assert [row["warmup"] for row in table(tmp_path / "hsdp.rank3.csv")] == ["True", "False", "False"]
    assert json.loads((tmp_path / "ddp.rank0.trace.json").read_text())["traceEvents"]
    assert "already holds" in cli("measure", "--out", tmp_path)[2]


def test_the_agreement_check_can_fail(monkeypatch):
    honest = rank.one_process
    monkeypatch.setattr(rank, "one_process", lambda work, ranks, device: honest(work, 1))  # rank 0's data alone
    assert not measure(2, modes=["ddp"], width=32, layers=2)["ok"]


@pytest.mark.slow
def test_under_torchrun(tmp_path):
    done = command(
        "torchrun",
        "--nproc-per-node",
        2,
        "--rdzv-backend",
        "loopback",
        "-m",
        "labkit",
        "measure",
        *SMALL,
        "--modes",
        "ddp,fsdp2",
        "--json",
        cwd=tmp_path,
    )
    assert json.loads(done.stdout)["ok"]
    assert json.loads((tmp_path / "runs/measure/fsdp2.rank1.json").read_text())["local"]["parameter_bytes"] == 2 * 4224
