"""The trainers' parts that need no launch."""

import json
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import labkit
from labkit import UserError, planner, sft
from labkit.planner import meta
from labkit.training import adapters, batches, checkpoints, orders, runs


@given(st.lists(st.integers(1, 20), min_size=1, max_size=40))
def test_packing_keeps_every_example_whole(lengths):
    packed = batches.pack([{"input_ids": [i] * n, "labels": [i] * n} for i, n in enumerate(lengths)], 20)
    assert all(sum(row["seq_lengths"]) == len(row["labels"]) <= 20 for row in packed)
    assert Counter(token for row in packed for token in row["input_ids"]) == dict(enumerate(lengths))
    assert sum(len(row["labels"]) <= 10 for row in packed) <= 1


@given(st.integers(1, 50), st.integers(1, 9), st.integers(1, 30))
def test_the_data_cycles_evenly(rows, batch, steps):
    counts = Counter(batches.order(rows, batch, steps, 0))
    assert counts.total() == batch * steps and max(counts.values()) - min(counts[i] for i in range(rows)) <= 1


def test_no_held_out_slip_is_trained_on():
    assert not {chat[-1]["content"] for chat in orders.training()} & {
        chat[-1]["content"] for chat in orders.held_out(128)
    }


@pytest.mark.parametrize("variant", ["lora", "moe-lora"])
@pytest.mark.parametrize("preset", ["Qwen3-30B-A3B", "Mixtral-8x7B", "OLMoE-1B-7B", "Granite-3.1-1B-A400M"])
def test_each_family_gets_the_adapters_that_the_planner_counts(preset, variant):
    from peft import get_peft_model

    config = planner.config_of(preset) | {"num_hidden_layers": 2}
    with torch.device("meta"):
        model = meta.build(config, preset)
        model = get_peft_model(model, adapters.lora_config(model, variant, 16, 32))
    assert model.get_nb_trainable_parameters()[0] == labkit.plan(config, method=variant).trainable_params
    assert {module.scaling["default"] for module in model.modules() if hasattr(module, "lora_A")} == {2}


def test_a_target_that_matches_nothing_is_an_error():
    model = meta.build(planner.config_of("tiny"), "tiny")
    with pytest.raises(UserError, match="did you mean q_proj"):
        adapters.lora_config(model, "lora", 4, 8, ["qproj"])
    with pytest.raises(UserError, match="has none"):
        adapters.lora_config(model, "moe-lora", 4, 8)


def test_no_run_is_overwritten(tmp_path, capsys):
    (tmp_path / "checkpoint-2").mkdir()
    assert sft.main(["--output-dir", str(tmp_path)]) == 2
    assert "already holds a run" in capsys.readouterr().err
    assert sft.main(["--output-dir", str(tmp_path), "--resume"]) == 2  # the first call still holds the folder
    assert "Another run is writing" in capsys.readouterr().err


def test_only_sealed_checkpoints_count_and_old_ones_go_on_request(tmp_path):
    for step in (2, 10, 12, 14):
        (tmp_path / f"checkpoint-{step}").mkdir()
        if step < 14:
            checkpoints.seal(tmp_path / f"checkpoint-{step}", {}, keep=2)
    assert runs.claim(str(tmp_path), "")[1].name == "checkpoint-12"
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "checkpoint-10",
        "checkpoint-12",
        "unfinished-checkpoint-14",
    ]


def test_a_newer_report_is_not_misread(tmp_path):
    (tmp_path / "report.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(UserError, match="newer labkit"):
        runs.read_report(tmp_path)
