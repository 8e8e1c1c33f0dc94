import json

import pytest

from labkit.verify import data_parallel
from tests.support import command


def holds(report, world_size):
    assert report["ok"] and report["ranks_agree"] and report["world_size"] == world_size
    assert all(found["result"] == found["expected"] for found in report["collectives"].values())
    assert max(found["max_difference"] for found in report["variants"].values()) < 1e-12
    assert report["control"]["max_difference"] > 1e-3
    assert report["bucket_count"] > 1 and report["all_reduce_4mib_seconds"] > 0


def test_verify_on_three_ranks(cli):
    status, out, _ = cli("verify", "--world-size", 3, "--steps", 3, "--seed", 7, "--json")
    assert status == 0
    holds(json.loads(out), 3)


def test_verify_can_fail(cli, monkeypatch):
    honest = data_parallel.one_process
    monkeypatch.setattr(data_parallel, "one_process", lambda *args: honest(*args) + 1e-9)
    status, out, _ = cli("verify", "--steps", 2)
    assert status == 1 and "FAIL  ddp" in out


@pytest.mark.slow
def test_verify_under_torchrun():
    done = command("torchrun", "--nproc-per-node", 2, "--rdzv-backend", "loopback", "-m", "labkit", "verify", "--json")
    holds(json.loads(done.stdout), 2)
