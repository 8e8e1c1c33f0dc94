"""The planner against labkit.sft itself on CPU ranks, for what a trace cannot follow: DeepSpeed, offload and QLoRA."""

import json

import pytest

import labkit
from labkit import configs
from labkit.finetune.models import tiny
from labkit.planner import commands, zero_step
from tests.support import command, warm_server

pytestmark = pytest.mark.slow
DENSE = {"num_hidden_layers": 6, "hidden_size": 256, "intermediate_size": 768, "head_dim": 64, "vocab_size": 4096}
SPARSE = {"num_hidden_layers": 3, "hidden_size": 256, "moe_intermediate_size": 256, "num_experts": 2, "head_dim": 64}
# ZeRO-3's two limits are a billion values each. These stand to our models as those do to a model of 8B.
SMALL_LIMITS = {"stage3_max_live_parameters": 2_000_000, "sub_group_size": 1_000_000}


def plan_and_peak(folder, model="tiny", zero=None, **options):
    """Launch what the planner prints for these options, and return the plan with the fullest rank's peak."""
    sizes = DENSE if model == "tiny" else SPARSE
    tiny.model(model, tie_word_embeddings=False, **sizes).save_pretrained(folder / "model")
    tiny.tokenizer().save_pretrained(folder / "model")
    plan = labkit.plan(folder / "model", **{"gpus": 2} | options)
    configs.write(folder / "configs", **commands.config_options(plan) | {"device": "cpu"})
    if plan.layout.uses_deepspeed:
        path = folder / f"configs/{plan.layout.name}.json"
        settings = json.loads(path.read_text())
        settings["bf16"]["enabled"] = plan.setup.precision == "mixed"
        settings["zero_optimization"] |= zero or {}
        path.write_text(json.dumps(settings))
    _, *words = commands.launch_words(plan)
    words.insert(words.index("-m") + 1, "labkit.finetune.acceptance.counted")
    job = ["--dataset", "builtin-long", "--max-steps", 3, "--output-dir", "out", "--precision", plan.setup.precision]
    job += ["--checkpointing"] if plan.setup.checkpointing else []  # a CPU's default is off
    command(warm_server()[0] / "accelerate", *words, *job, cwd=folder, env={"CUDA_VISIBLE_DEVICES": ""})
    return plan, max(rank["peak_bytes"] for rank in labkit.read_report(folder / "out")["ranks"])


def after_loading(plan):
    return max(moment.total for moment in plan.moments[1:])


@pytest.mark.parametrize(
    "options",
    [
        {"strategy": "zero1", "gpus": 4, "seq_len": 16},
        {"strategy": "zero2", "seq_len": 16},
        {"strategy": "zero2", "seq_len": 16, "precision": "fp32"},
        {"strategy": "zero2", "seq_len": 256, "method": "lora", "checkpointing": False},
        {"strategy": "zero3", "seq_len": 16},
        {"strategy": "zero3", "seq_len": 16, "precision": "fp32"},
        {"strategy": "zero3", "seq_len": 64, "method": "lora"},
        {"strategy": "fsdp2", "seq_len": 32, "method": "qlora"},
        {"strategy": "fsdp2", "seq_len": 256, "method": "qlora", "checkpointing": False},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_the_peak(options, tmp_path):
    plan, peak = plan_and_peak(tmp_path, **options)
    assert after_loading(plan) == pytest.approx(peak, rel=0.05) and plan.evidence == "cpu"


@pytest.mark.parametrize("method", ["full", "qlora"])
def test_zero3_on_a_model_that_is_larger_than_its_limits(method, tmp_path, monkeypatch):
    monkeypatch.setattr(zero_step, "MAX_LIVE_PARAMETERS", SMALL_LIMITS["stage3_max_live_parameters"])
    monkeypatch.setattr(zero_step, "SUB_GROUP_SIZE", SMALL_LIMITS["sub_group_size"])
    plan, peak = plan_and_peak(tmp_path, zero=SMALL_LIMITS, strategy="zero3", seq_len=64, method=method)
    assert after_loading(plan) == pytest.approx(peak, rel=0.05)


def test_those_limits_are_deepspeeds_defaults():
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    defaults = DeepSpeedZeroConfig()
    assert defaults.max_live_parameters == zero_step.MAX_LIVE_PARAMETERS
    assert defaults.sub_group_size == zero_step.SUB_GROUP_SIZE


@pytest.mark.parametrize("strategy", ["fsdp2", "zero1", "zero2", "zero3"])
def test_offload(strategy, tmp_path):
    """On a CPU the card and the host are one memory, so their sum is compared. The card has a third of it."""
    options = {"seq_len": 256, "grad_accum": 2, "checkpointing": False, "optimizer": "adamw-fused"}
    plan, peak = plan_and_peak(tmp_path, strategy=strategy, offload=True, **options)
    assert after_loading(plan) + plan.host_parts["offloaded"] / 2 == pytest.approx(peak, rel=0.05)


def test_fsdp2_really_pads_experts_that_are_fewer_than_the_ranks(tmp_path):
    plan, peak = plan_and_peak(tmp_path, "tiny-moe", strategy="fsdp2", gpus=4, seq_len=16)
    unpadded = plan.but(expert_layout="separate")
    assert after_loading(plan) == pytest.approx(peak, rel=0.05) and after_loading(unpadded) < 0.8 * peak


def test_the_printed_launch_turns_on_selective_checkpointing(tmp_path):
    (tmp_path / "whole").mkdir()
    options = {"gpus": 1, "method": "lora", "batch": 2, "seq_len": 256}
    whole, its_peak = plan_and_peak(tmp_path / "whole", **options)
    selective, peak = plan_and_peak(tmp_path, selective="attention", **options)
    assert selective.peak_bytes - whole.peak_bytes == pytest.approx(peak - its_peak, rel=0.05)
    assert labkit.read_report(tmp_path / "out")["plan"]["options"]["selective"] == "attention"
