"""A run's folder, its checkpoints' seals and its report, without a launch."""

import contextlib
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch

from labkit import UserError, sft
from labkit.arguments import run_command
from labkit.finetune.data import store
from labkit.finetune.data.encoding import Tokens
from labkit.finetune.training import checkpoints, folders, identity
from labkit.finetune.training.checkpoints import Checkpoint, Opener
from labkit.finetune.training.expert_config import ExpertConfig
from labkit.finetune.training.trl_config import TrlConfig
from labkit.layout import Layout


def under(strategy, ranks, trainer=TrlConfig, **options):
    return trainer(layout=Layout.preset(strategy, ranks), batch=8 // ranks, **options)


@pytest.mark.parametrize(
    ("then", "now", "refusal"),
    [
        (TrlConfig(batch=8), TrlConfig(batch=16), "global_batch 8"),
        (under("zero3", 2), under("zero3", 4), "world_size 2"),
        (TrlConfig(), TrlConfig(settings={"weight_decay": 0.1}), "settings {}"),
        (under("ddp", 2, ExpertConfig), under("ddp", 2), "strategy ep"),
        (TrlConfig(lora_targets="q_proj"), TrlConfig(), "lora_targets q_proj"),
        (TrlConfig(), TrlConfig(seed=1), "saved with seed 0, and this run has 1"),
        (under("hsdp", 4), under("fsdp2", 2), None),
        (TrlConfig(save_steps=2), TrlConfig(save_steps=3), None),
        (TrlConfig(lora_targets="q_proj, v_proj"), TrlConfig(lora_targets="q_proj,v_proj"), None),
    ],
)
def test_only_the_same_run_resumes(then, now, refusal):
    saved = Checkpoint(Path("checkpoint-2"), identity.of(then))
    with pytest.raises(UserError, match=refusal) if refusal else contextlib.nullcontext():
        identity.require_same_run(saved, now, identity.of(now))


def test_no_run_is_overwritten(tmp_path, capsys):
    (tmp_path / "checkpoint-2").mkdir()
    assert sft.main(["--output-dir", str(tmp_path)]) == 2
    assert "already holds a run" in capsys.readouterr().err
    with folders.claim(str(tmp_path), "", Opener()):
        assert sft.main(["--output-dir", str(tmp_path), "--resume"]) == 2
    assert "Another run is writing" in capsys.readouterr().err


def test_only_sealed_checkpoints_count_and_old_ones_go_on_request(tmp_path):
    for step in (2, 10, 12, 14):
        checkpoints.begin(tmp_path / f"checkpoint-{step}")
        if step < 14:
            checkpoints.seal(tmp_path / f"checkpoint-{step}", {})
    checkpoints.prune(tmp_path, 2, best=None, opener=Opener())
    with folders.claim(str(tmp_path), "", Opener()) as claim:
        assert claim.start.name == "checkpoint-12"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint-10", "checkpoint-12"]


def test_a_seal_covers_the_shards_in_a_checkpoints_folders(tmp_path):
    shard = tmp_path / "optimizer_0/__1_0.distcp"
    shard.parent.mkdir()
    shard.write_text("moments")
    checkpoints.seal(tmp_path, {})
    assert Opener().checkpoint(tmp_path).damage() is None
    shard.write_text("mom")
    assert "optimizer_0/__1_0.distcp has 3 bytes" in Opener().checkpoint(tmp_path).damage()


def test_another_trainers_checkpoint_is_not_cleared(tmp_path):
    (tmp_path / "checkpoint-2").mkdir()
    with folders.claim(str(tmp_path), "", Opener()) as claim:
        assert claim.start is None and (tmp_path / "earlier-checkpoint-2").is_dir()


def test_a_report_is_valid_json(tmp_path):
    folders.write_report(tmp_path, {"losses": [float("nan"), float("inf"), 1.5]})
    assert folders.read_report(tmp_path)["losses"] == [None, None, 1.5]


@pytest.mark.parametrize(
    ("name", "read"), [("report.json", folders.read_report), (checkpoints.SEAL, checkpoints.read_seal)]
)
def test_a_newer_report_or_checkpoint_is_not_misread(name, read, tmp_path):
    (tmp_path / name).write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UserError, match="newer labkit"):
        read(tmp_path)


def test_a_stopped_run_is_not_mistaken_for_an_older_one(tmp_path, capsys):
    folders.write_report(tmp_path / "sft-1", {})
    os.utime(tmp_path / "sft-1" / "report.json", (1, 1))
    assert folders.latest_run(tmp_path) == tmp_path / "sft-1" and not capsys.readouterr().out
    (tmp_path / "sft-2").mkdir()
    assert folders.latest_run(tmp_path) == tmp_path / "sft-1" and "sft-2 has not finished" in capsys.readouterr().out
    with pytest.raises(UserError, match="was stopped"):
        folders.read_report(tmp_path / "sft-2")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("writer", ["python", "torch", "arrow"])
def test_a_full_disk_is_one_sentence(writer, capsys):
    def write():
        if writer == "torch":
            torch.save(torch.zeros(10**5), "/dev/full")
        elif writer == "arrow":
            store.write(Path("/dev/full"), iter([Tokens(np.zeros(10**5), np.ones(10**5, bool))]), 10)
        else:
            Path("/dev/full").write_text("a")

    assert run_command("labkit.sft", write) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "disk is full" in line
