"""The planner against TRL's DPOTrainer and GRPOTrainer on CPU ranks."""

import json
from pathlib import Path

import pytest

import labkit
from labkit import configs
from labkit.finetune.models import tiny
from labkit.planner import commands, post_training
from tests.support import command, warm_server

pytestmark = pytest.mark.slow
SCRIPT = Path(__file__).parents[1] / "support/post_training_peak.py"
# In the first model the weights take most of the memory. In the second the activations and the KV cache do.
WIDE = {"num_hidden_layers": 6, "hidden_size": 512, "intermediate_size": 1536, "head_dim": 64, "vocab_size": 4096}
DEEP = {"num_hidden_layers": 8, "hidden_size": 128, "intermediate_size": 384, "head_dim": 64, "num_key_value_heads": 2}


def plan_and_peaks(folder, sizes, **options):
    """Return the plan, and the fullest rank's peak in each phase."""
    options = {"gpus": 2, "precision": "fp32"} | options
    tiny.model("tiny", tie_word_embeddings=False, **sizes).save_pretrained(folder / "model")
    tiny.tokenizer().save_pretrained(folder / "model")
    plan = labkit.plan(folder / "model", **options)
    config = configs.write(folder, **commands.config_options(plan) | {"device": "cpu"})[plan.layout.config_name]
    if plan.layout.uses_deepspeed:
        path = folder / f"{plan.layout.name}.json"
        settings = json.loads(path.read_text())
        settings["bf16"]["enabled"] = plan.setup.is_mixed
        path.write_text(json.dumps(settings))
    words = ["launch", "--config_file", config, SCRIPT, "model", json.dumps(options)]
    command(warm_server()[0] / "accelerate", *words, cwd=folder, env={"CUDA_VISIBLE_DEVICES": ""})
    ranks = [json.loads(path.read_text()) for path in folder.glob("peak-*.json")]
    return plan, {phase: max(rank[phase] for rank in ranks) for phase in ranks[0]}


def planned_peaks(plan):
    phases = {post_training.GENERATION: "generating", post_training.PRECOMPUTING: "precomputing"}
    peaks = {"generating": 0, "precomputing": 0, "training": 0}
    for moment in plan.moments[1:]:  # the first is the loading
        phase = phases.get(moment.phase, "training")
        peaks[phase] = max(peaks[phase], moment.total)
    return peaks


def require_close(folder, sizes, options):
    plan, peaks = plan_and_peaks(folder, sizes, **options)
    assert planned_peaks(plan) == pytest.approx(peaks, rel=0.1) and plan.evidence == "cpu"


def name_of(value):
    return "-".join(map(str, value.values())) if "strategy" in value else ""


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        (WIDE, {"strategy": "ddp", "precision": "mixed"}),
        (WIDE, {"strategy": "fsdp2", "precision": "mixed", "gpus": 4, "grad_accum": 2}),
        (WIDE, {"strategy": "fsdp2", "reshard": False}),
        (WIDE, {"strategy": "fsdp2", "method": "lora"}),
        (WIDE, {"strategy": "fsdp2", "reference": "precomputed"}),
        (WIDE, {"strategy": "zero2", "precision": "mixed"}),
        (WIDE, {"strategy": "zero3"}),
        (WIDE, {"strategy": "zero3", "method": "lora", "precision": "mixed"}),
        (DEEP, {"strategy": "fsdp2", "seq_len": 200, "checkpointing": False}),
    ],
    ids=name_of,
)
def test_dpo(sizes, options, tmp_path):
    require_close(tmp_path, sizes, {"objective": "dpo", "seq_len": 128} | options)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        (WIDE, {"strategy": "fsdp2", "reference": "model", "optimizer": "adamw-fused"}),
        (WIDE, {"strategy": "zero3", "reference": "model", "precision": "mixed"}),
        (WIDE, {"strategy": "ddp", "precision": "mixed", "grad_accum": 4}),
        (DEEP, {"strategy": "ddp", "method": "lora", "grad_accum": 16}),  # the prefill is the peak
        (DEEP, {"strategy": "fsdp2", "grad_accum": 16, "seq_len": 48, "completion_length": 40}),  # the KV cache
        (DEEP | {"vocab_size": 32768}, {"strategy": "ddp", "method": "lora", "batch": 32, "seq_len": 18}),  # sampling
    ],
    ids=name_of,
)
def test_grpo(sizes, options, tmp_path):
    require_close(tmp_path, sizes, {"objective": "grpo", "seq_len": 144, "completion_length": 16} | options)
