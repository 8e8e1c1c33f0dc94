"""The trainers' parts that need no launch."""

import contextlib
import json
import os
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import labkit
from labkit import UserError, planner, sft
from labkit.arguments import run_command
from labkit.cli import run_file, training
from labkit.finetune.data import batches, store
from labkit.finetune.data.encoding import Tokens
from labkit.finetune.models import adapters
from labkit.finetune.training import checkpoints, folders, format_v1, identity, settings
from labkit.planner import meta
from labkit.ranks import launcher


@pytest.mark.parametrize("pack", [batches.pack, format_v1.pack])
@given(st.lists(st.integers(1, 20), min_size=1, max_size=40))
def test_packing_keeps_every_example_whole(pack, lengths):
    packs = pack(lengths, 20)
    sizes = [sum(lengths[index] for index in members) for members in packs]
    assert sorted(index for members in packs for index in members) == list(range(len(lengths)))
    assert max(sizes) <= 20 and sum(size <= 10 for size in sizes) <= 1


def test_packing_looks_past_the_first_thousand_rows():
    assert len(batches.pack([15] * 1000 + [5] * 1000, 20)) == 1000


@given(st.integers(0, 12), st.integers(1, 9))
def test_the_expert_loops_learning_rates_are_transformers_own(warmup_steps, steps):
    from transformers import get_linear_schedule_with_warmup

    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.003)
    schedule = get_linear_schedule_with_warmup(optimizer, warmup_steps, steps)
    share_of_peak = settings.learning_rate_factor(settings.EXPERT_DEFAULTS, 0.003, warmup_steps, steps)
    for step in range(steps):
        assert 0.003 * share_of_peak(step) == schedule.get_last_lr()[0]
        optimizer.step()
        schedule.step()


@pytest.mark.parametrize("parser", [training.sft_parser(), training.expert_parser()], ids=lambda parser: parser.prog)
def test_a_report_gives_the_value_of_every_flag_under_its_name(parser):
    flags = set(re.findall(r"^  --([\w-]+)", parser.format_help(), re.M))
    config = training.run_config(run_file.parse(parser, ["--max-length", "77", "--text-column", "Body"]))
    values = config.as_flags()
    assert values.keys() == {flag.replace("-", "_") for flag in flags - {"config"}} | {"settings"}
    assert (values["max_length"], values["text_column"], values["learning_rate"]) == (77, "Body", 3e-3)


@pytest.mark.parametrize(
    ("then", "now", "refusal"),
    [
        ({"global_batch": 8}, {"global_batch": 16}, "global_batch 8"),
        ({"strategy": "zero3", "world_size": 2}, {"strategy": "zero3", "world_size": 4}, "world_size 2"),
        ({}, {"settings": {"weight_decay": 0.1}}, "settings {}"),
        ({"strategy": "ep"}, {"strategy": "ddp"}, "strategy ep"),
        ({"lora_targets": "q_proj"}, {"lora_targets": None}, "lora_targets q_proj"),
        ({"strategy": "hsdp", "world_size": 4}, {"strategy": "fsdp2", "world_size": 2}, None),
        ({"lora_targets": "q_proj, v_proj"}, {"lora_targets": "q_proj,v_proj"}, None),
    ],
)
def test_only_the_same_run_resumes(then, now, refusal):
    with pytest.raises(UserError, match=refusal) if refusal else contextlib.nullcontext():
        identity.require_same_run("checkpoint-2", then, now)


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
        checkpoints.begin(tmp_path / f"checkpoint-{step}")
        if step < 14:
            checkpoints.seal(tmp_path / f"checkpoint-{step}", {})
    checkpoints.prune(tmp_path, 2, best=None)
    assert folders.claim(str(tmp_path), "")[1].name == "checkpoint-12"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint-10", "checkpoint-12"]


def test_another_trainers_checkpoint_is_not_cleared(tmp_path):
    (tmp_path / "checkpoint-2").mkdir()
    assert folders.claim(str(tmp_path), "")[1] is None and (tmp_path / "earlier-checkpoint-2").is_dir()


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


@pytest.mark.parametrize(("variables", "left"), [("2,3", "2"), ("", ""), (None, "0"), ("2,3 launched", "2,3")])
def test_one_process_keeps_to_one_card(variables, left, monkeypatch):
    monkeypatch.setattr(os, "environ", {} if variables is None else {"CUDA_VISIBLE_DEVICES": variables[:3]})
    if variables and "launched" in variables:
        os.environ.update(RANK="0", WORLD_SIZE="2")
    launcher.keep_to_one_card()
    assert os.environ["CUDA_VISIBLE_DEVICES"] == left


def resolved(*words, parser=training.sft_parser):
    return settings.resolve(training.run_config(run_file.parse(parser(), list(map(str, words)))))


def test_settings_go_by_name_and_the_command_line_outranks_the_file(tmp_path):
    lines = [
        "learning_rate: 2e-4", "Max-Steps: 7", "packing: true", "checkpointing: false", "variant: lora", "seed: null",
        "lora_targets: [q_proj, v_proj]", "report_to: [tensorboard]", "adam_epsilon: 1e-6", "weight_decay: 0.5",
        "lr_scheduler_type: cosine_with_min_lr", "lr_scheduler_kwargs: {min_lr: 1e-5}", "layers_to_transform: [0]",
    ]  # fmt: skip
    (tmp_path / "run.yaml").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    config = resolved(
        "--config",
        tmp_path / "run.yaml",
        "--epochs",
        2,
        "--weight_decay=0",
        "--use-rslora",
        "--run-name",
        5,
        "--modules-to-save",
        "lm_head",
    )
    assert (config.learning_rate, config.max_steps, config.epochs) == (2e-4, None, 2)
    assert (config.packing, config.checkpointing, config.lora_targets) == (True, False, ("q_proj", "v_proj"))
    assert config.report_to == ("tensorboard",)
    assert settings.of_lora(config) == {"layers_to_transform": [0], "use_rslora": True, "modules_to_save": ["lm_head"]}
    assert settings.of_trainer(config) == {
        "adam_epsilon": 1e-6,
        "weight_decay": 0.0,
        "lr_scheduler_type": "cosine_with_min_lr",
        "lr_scheduler_kwargs": {"min_lr": 1e-5},
        "run_name": "5",
    }


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--per_device_train_batch_size 2", "use --batch"),
        ("--save-total-limit 2", "--keep-checkpoints"),
        ("--assistant-only-loss false", "the data decides"),
        ("--wieght-decay 0.1", "did you mean --weight-decay"),
        ("--max-stpes 3", "did you mean --max-steps"),
        ("--weight-decay much", "takes a float"),
        ("--weight-decay -1", "at least 0"),
        ("--lora-dropout 0.1", "full has none"),
        ("--variant lora --init-lora-weights pissa", "changes the base"),
        ("--lr-scheduler-type cosin", "did you mean cosine"),
        ("--lr-scheduler-type cosine_with_min_lr", "cannot be made"),
        ("--lr-scheduler-kwargs {num_cycles:2}", "cannot be made"),
        ("--eval-steps 2", "needs rows"),
        ("--eval-fraction 1", "between 0 and 1"),
        ("--epochs 2 --max-steps 3", "not allowed with"),
        ("stray", "unrecognized"),
    ],
)
def test_a_setting_that_would_not_be_obeyed_is_refused(words, message):
    with pytest.raises(UserError, match=message):
        resolved(*words.split())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("batch: 2\nbatch: 3", "twice"),
        ("- a", "name: value"),
        ("variant:", "no value"),
        ("a: [", "cannot be read"),
        ("batch: many", "--batch"),
        ("a: &x 1\nb: *x", "alias"),
    ],
)
def test_a_bad_run_file_is_refused(text, message, tmp_path):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        resolved("--config", tmp_path / "run.yaml")


def test_the_expert_loop_refuses_the_settings_that_it_lacks():
    with pytest.raises(UserError, match="nor one of lr_scheduler_type"):
        resolved("--neftune-noise-alpha", 5, parser=training.expert_parser)


@pytest.mark.parametrize(
    ("name", "message"), [("tensorbord", "did you mean tensorboard"), ("clearml", "pip install clearml")]
)
def test_a_logger_is_checked_before_the_model_loads(name, message, capsys):
    assert sft.main(["--model", "absent/model", "--report-to", name]) == 2 and message in capsys.readouterr().err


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


@pytest.mark.parametrize("vocabulary", [300, 150_000])
def test_rows_come_back_from_the_store(vocabulary, tmp_path):
    rng = np.random.default_rng(0)
    examples = [Tokens(rng.integers(vocabulary, size=n), rng.random(n) < 0.5) for n in rng.integers(1, 9, size=2100)]
    store.write(tmp_path / "a", iter(examples), vocabulary)
    rows = store.Rows(tmp_path / "a")
    assert [rows[i] for i in range(len(rows))] == [tokens.as_row() for tokens in examples]
