"""The trainers' parts that need no launch."""

import contextlib
import json
import os
import re
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import labkit
from labkit import UserError, planner, sft
from labkit.cli import training
from labkit.data import batches
from labkit.models import adapters
from labkit.planner import meta
from labkit.ranks import launcher
from labkit.training import expert_loop, folders, format_v1, run


@pytest.mark.parametrize("pack", [batches.pack, format_v1.pack])
@given(st.lists(st.integers(1, 20), min_size=1, max_size=40))
def test_packing_keeps_every_example_whole(pack, lengths):
    packed = pack([{"input_ids": [i] * n, "labels": [i] * n} for i, n in enumerate(lengths)], 20)
    assert all(sum(row["seq_lengths"]) == len(row["labels"]) <= 20 for row in packed)
    assert Counter(token for row in packed for token in row["input_ids"]) == dict(enumerate(lengths))
    assert sum(len(row["labels"]) <= 10 for row in packed) <= 1


def test_packing_looks_past_the_first_thousand_rows():
    rows = [{"input_ids": [1] * n, "labels": [1] * n} for n in [15] * 1000 + [5] * 1000]
    assert len(batches.pack(rows, 20)) == 1000


@given(st.integers(0, 12), st.integers(1, 9))
def test_the_expert_loops_learning_rates_are_transformers_own(warmup_steps, steps):
    from transformers import get_linear_schedule_with_warmup

    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.003)
    schedule = get_linear_schedule_with_warmup(optimizer, warmup_steps, steps)
    for step in range(steps):
        assert expert_loop.learning_rate_at(step, 0.003, warmup_steps, steps) == schedule.get_last_lr()[0]
        optimizer.step()
        schedule.step()


@pytest.mark.parametrize("parser", [training.sft_parser(), training.expert_parser()], ids=lambda parser: parser.prog)
def test_a_report_gives_the_value_of_every_flag_under_its_name(parser):
    flags = set(re.findall(r"^  --([\w-]+)", parser.format_help(), re.M))
    config = training.run_config(parser.parse_args(["--max-length", "77", "--text-column", "Body"]))
    values = config.as_flags()
    assert values.keys() == {flag.replace("-", "_") for flag in flags}
    assert (values["max_length"], values["text_column"], values["learning_rate"]) == (77, "Body", 3e-3)


@pytest.mark.parametrize(
    ("then", "now", "refusal"),
    [
        ({"global_batch": 8}, {"global_batch": 16}, "global_batch 8"),
        ({"strategy": "zero3", "world_size": 2}, {"strategy": "zero3", "world_size": 4}, "world_size 2"),
        ({"strategy": "ep"}, {"strategy": "ddp"}, "strategy ep"),
        ({"lora_targets": "q_proj"}, {"lora_targets": None}, "lora_targets q_proj"),
        ({"strategy": "hsdp", "world_size": 4}, {"strategy": "fsdp2", "world_size": 2}, None),
        ({"lora_targets": "q_proj, v_proj"}, {"lora_targets": "q_proj,v_proj"}, None),
    ],
)
def test_only_the_same_run_resumes(then, now, refusal):
    with pytest.raises(UserError, match=refusal) if refusal else contextlib.nullcontext():
        run.require_same_run("checkpoint-2", then, now)


@given(st.integers(1, 50), st.integers(1, 9), st.integers(1, 30))
def test_the_data_cycles_evenly(rows, batch, steps):
    counts = Counter(batches.order(rows, batch, steps, 0))
    assert counts.total() == batch * steps and max(counts.values()) - min(counts[i] for i in range(rows)) <= 1


def test_no_held_out_slip_is_trained_on():
    assert not {chat[-1]["content"] for chat in labkit.training_examples()} & {
        chat[-1]["content"] for chat in labkit.held_out_examples(128)
    }


@pytest.mark.parametrize("method", ["lora", "moe-lora"])
@pytest.mark.parametrize("preset", ["Qwen3-30B-A3B", "Mixtral-8x7B", "OLMoE-1B-7B", "Granite-3.1-1B-A400M"])
def test_each_family_gets_the_adapters_that_the_planner_counts(preset, method):
    from peft import get_peft_model

    config = planner.config_of(preset) | {"num_hidden_layers": 2}
    with torch.device("meta"):
        model = meta.build(config, preset)
        model = get_peft_model(model, adapters.lora_config(model, method, 16, 32))
    assert model.get_nb_trainable_parameters()[0] == labkit.plan(config, method=method).trainable_params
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
            folders.seal(tmp_path / f"checkpoint-{step}", {}, keep=2)
    assert folders.claim(str(tmp_path), "")[1].name == "checkpoint-12"
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "checkpoint-10",
        "checkpoint-12",
        "unfinished-checkpoint-14",
    ]


@pytest.mark.parametrize(("name", "read"), [("report.json", folders.read_report), (folders.SEAL, folders.read_seal)])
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


@pytest.mark.parametrize(("variables", "left"), [("2,3", "2"), ("", ""), (None, "0"), ("2,3 launched", "2,3")])
def test_one_process_keeps_to_one_card(variables, left, monkeypatch):
    monkeypatch.setattr(os, "environ", {} if variables is None else {"CUDA_VISIBLE_DEVICES": variables[:3]})
    if variables and "launched" in variables:
        os.environ.update(RANK="0", WORLD_SIZE="2")
    launcher.keep_to_one_card()
    assert os.environ["CUDA_VISIBLE_DEVICES"] == left
