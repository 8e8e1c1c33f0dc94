"""The trainers' options: flags, run files, settings by name, and what each loop declares."""

import ast
import dataclasses
import os
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from labkit import UserError, sft
from labkit.cli import run_file, training
from labkit.finetune.training import identity, settings
from labkit.finetune.training.checkpoints import Checkpoint
from labkit.finetune.training.config import RunConfig, fixed
from labkit.finetune.training.expert_config import ExpertConfig
from labkit.finetune.training.trl_config import TrlConfig
from labkit.options import Whole, options_of
from labkit.ranks import launcher
from tests.support import ROOT


def resolved(*words, trainer=TrlConfig):
    return run_file.parse(trainer, list(map(str, words))).checked()


@pytest.mark.parametrize("trainer", training.TRAINERS.values(), ids=training.TRAINERS)
def test_a_report_gives_the_value_of_every_flag_under_its_name(trainer):
    flags = set(re.findall(r"^  --([\w-]+)", run_file.parser_of(trainer).format_help(), re.M))
    values = resolved("--max-length", 77, "--text-column", "Body", trainer=trainer).as_flags()
    assert values.keys() == {flag.replace("-", "_") for flag in flags - {"config"}} | {"settings"}
    assert (values["max_length"], values["text_column"], values["learning_rate"]) == (77, "Body", 3e-3)


def test_a_new_setting_costs_one_field(tmp_path):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class WithNoise(TrlConfig):
        noise_level: int = fixed(0, Whole(0, 9), "How much noise to add.")

    (tmp_path / "run.yaml").write_text("noise_level: 3")
    config = resolved("--noise-level", 3, trainer=WithNoise)
    assert config == resolved("--config", tmp_path / "run.yaml", trainer=WithNoise)
    assert config.as_flags()["noise_level"] == 3
    assert "How much noise to add." in run_file.parser_of(WithNoise).format_help()
    with pytest.raises(UserError, match="--noise-level must be"):
        resolved("--noise-level", 10, trainer=WithNoise)
    with pytest.raises(UserError, match="not a flag of this trainer"):
        resolved("--noise-level", 3, trainer=ExpertConfig)

    saved_before_it_existed = Checkpoint(tmp_path, identity.of(TrlConfig()))
    identity.require_same_run(saved_before_it_existed, WithNoise(), identity.of(WithNoise()))
    with pytest.raises(UserError, match="noise_level 0"):
        identity.require_same_run(saved_before_it_existed, config, identity.of(config))


def ways_of_asking_for_the_trainer(source):
    """Return the code that names one loop's classes, or reads an option that only one loop has."""
    of_trl, of_experts = (set(options_of(trainer)) for trainer in (TrlConfig, ExpertConfig))
    own_options = (of_trl ^ of_experts) - {field.name for field in dataclasses.fields(RunConfig)}
    found = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Name) and node.id in ("TrlConfig", "ExpertConfig", "TrlLoop", "ExpertLoop"):
            found.append(node.id)
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value).endswith("config"):
            if node.attr in (*own_options, "command"):
                found.append(ast.unparse(node))
        elif isinstance(node, ast.Attribute) and node.attr == "in_expert_loop":
            found.append(node.attr)
    return found


def test_only_a_loops_own_modules_know_which_loop_is_running():
    assert len(ways_of_asking_for_the_trainer("isinstance(config, TrlConfig) or run.config.experts is None")) == 2
    paths = [*(ROOT / "labkit/finetune").rglob("*.py"), *(ROOT / "labkit/migrate").glob("*.py")]
    paths += [ROOT / "labkit/cli/run_file.py", ROOT / "labkit/cli/results.py"]
    shared = [path for path in paths if not path.name.startswith(("trl_", "expert_"))]
    asking = {path.name: ways_of_asking_for_the_trainer(path.read_text()) for path in shared}
    assert {name: ways for name, ways in asking.items() if ways} == {}


@pytest.mark.parametrize(
    ("line", "flags", "wanted"),
    [("resume: true", [], ""), ("resume: false", [], None), ("resume: a", [], "a"), ("resume: a", ["--resume"], "")],
)
def test_a_run_file_can_resume(line, flags, wanted, tmp_path):
    (tmp_path / "run.yaml").write_text(line)
    assert resolved("--config", tmp_path / "run.yaml", *flags).resume == wanted


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("exclude_modules", "q_proj", "q_proj"),
        ("exclude_modules", "q_proj, v_proj", ["q_proj", "v_proj"]),
        ("layers_to_transform", "0", 0),
        ("layers_to_transform", "0,1", [0, 1]),
        ("trainable_token_indices", "3", [3]),
        ("rank_pattern", "{q_proj: 4}", {"q_proj": 4}),
        ("init_lora_weights", "gaussian", "gaussian"),
        ("init_lora_weights", "false", False),
        ("bias", "none", "none"),
        ("run_name", "first, and best", "first, and best"),
    ],
)
def test_a_setting_gets_the_type_that_its_library_wants(name, text, value):
    assert resolved("--variant", "lora", f"--{name}", text).settings == {name: value}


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
    assert config.lora_settings == {"layers_to_transform": [0], "use_rslora": True, "modules_to_save": ["lm_head"]}
    assert config.trainer_settings == {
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
        ("--weight-decay much", "valid number"),
        ("--weight-decay -1", "at least 0"),
        ("--lora-dropout 0.1", "full has none"),
        ("--variant lora --init-lora-weights pissa", "changes the base"),
        ("--lr-scheduler-type cosin", "did you mean cosine"),
        ("--lr-scheduler-type cosine_with_min_lr", "cannot be made"),
        ("--lr-scheduler-kwargs {num_cycles:2}", "cannot be made"),
        ("--eval-steps 2", "needs rows"),
        ("--eval-fraction 1", "between 0 and 1"),
        ("--weight-decay nan", "finite"),
        ("--use-rslora 2", "boolean"),
        ("--optim sgd", "use --optimizer"),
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
        ("batch: many", "batch must be a whole number"),
        ("a: &x 1\nb: *x", "alias"),
    ],
)
def test_a_bad_run_file_is_refused(text, message, tmp_path):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        resolved("--config", tmp_path / "run.yaml")


def test_the_expert_loop_refuses_the_settings_that_it_lacks():
    with pytest.raises(UserError, match=r"not a flag of this trainer.*--lr-scheduler-type"):
        resolved("--neftune-noise-alpha", 5, trainer=ExpertConfig)


@given(st.integers(0, 12), st.integers(1, 9))
def test_the_expert_loops_learning_rates_are_transformers_own(warmup_steps, steps):
    from transformers import get_linear_schedule_with_warmup

    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.003)
    schedule = get_linear_schedule_with_warmup(optimizer, warmup_steps, steps)
    share_of_peak = settings.learning_rate_factor(settings.OPTIMIZER_DEFAULTS, 0.003, warmup_steps, steps)
    for step in range(steps):
        assert 0.003 * share_of_peak(step) == schedule.get_last_lr()[0]
        optimizer.step()
        schedule.step()


@pytest.mark.parametrize(
    ("name", "message"), [("tensorbord", "did you mean tensorboard"), ("clearml", "pip install clearml")]
)
def test_a_logger_is_checked_before_the_model_loads(name, message, capsys):
    assert sft.main(["--model", "absent/model", "--report-to", name]) == 2 and message in capsys.readouterr().err


@pytest.mark.parametrize(("variables", "left"), [("2,3", "2"), ("", ""), (None, "0"), ("2,3 launched", "2,3")])
def test_one_process_keeps_to_one_card(variables, left, monkeypatch):
    monkeypatch.setattr(os, "environ", {} if variables is None else {"CUDA_VISIBLE_DEVICES": variables[:3]})
    if variables and "launched" in variables:
        os.environ.update(RANK="0", WORLD_SIZE="2")
    launcher.keep_to_one_card()
    assert os.environ["CUDA_VISIBLE_DEVICES"] == left
