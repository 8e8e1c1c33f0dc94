"""`labkit bench --gpu`, as far as it can run without a card."""

import json

import pytest
import torch

from labkit import planner
from labkit.finetune import gpu_bench as gpu


def test_the_gpu_bench_lists_what_it_skips(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert cli("bench", "--gpu", "--out", tmp_path / "a.json")[0] == 0
    report = json.loads((tmp_path / "a.json").read_text())
    assert not report["results"] and report["skipped"]["ladder te-fused mxfp8"] == "this machine has no GPU"


@pytest.mark.slow
def test_the_gpu_benchs_parts_at_toy_size(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:  # on a GPU, cuBLAS's workspace would outweigh this model
        patch.setattr(torch.cuda, "device_count", lambda: 0)
        found = gpu.peak(planner.config_of("tiny"), {"precision": "fp32", "batch": 4, "seq_len": 256}, 300)
    assert abs(found["error"]) < 0.05
    gpu.save_mixtral(tmp_path, planner.config_of("tiny-mixtral"), 32)
    assert len(gpu.time_kernel(tmp_path, "grouped", "bf16", 1, 32, 600)["step_ms"]) == 9
