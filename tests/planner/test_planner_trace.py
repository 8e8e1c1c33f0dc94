"""The planner against the real model code, on fake tensors: real widths, and four layers so that it is quick."""

import pytest

import labkit
from labkit import planner
from labkit.finetune import trace

pytestmark = pytest.mark.slow
FSDP = {"strategy": "fsdp2", "gpus": 8}
GRID = [
    ("Llama-3.1-8B", FSDP),
    ("Llama-3.1-8B", FSDP | {"loss": "full"}),
    ("Llama-3.1-8B", FSDP | {"loss": "full", "seq_len": 256}),
    ("Llama-3.1-8B", FSDP | {"loss": "full", "checkpointing": False, "wrap": "ends"}),
    ("Llama-3.2-3B", FSDP | {"reshard": False, "batch": 4}),
    ("Llama-3.2-3B", FSDP | {"loss": "full", "seq_len": 256}),
    ("Llama-3.2-3B", {"gpus": 2, "batch": 16, "optimizer": "adamw-fused"}),
    ("Qwen3-8B", {"gpus": 16, "strategy": "hsdp", "batch": 8, "checkpointing": False}),
    ("Qwen3-8B", {"gpus": 2, "batch": 4, "checkpointing": False, "loss": "full"}),
    ("Qwen3-8B", {"method": "lora", "batch": 4}),
    ("Qwen3-8B", FSDP | {"method": "lora", "batch": 4}),
    ("Qwen3-8B", FSDP | {"precision": "fp32", "batch": 4, "grad_accum": 2}),
    ("Qwen3-30B-A3B", FSDP | {"gpus": 64, "batch": 8}),
    ("Qwen3-30B-A3B", FSDP | {"gpus": 32, "batch": 4, "checkpointing": False}),
    ("Qwen3-30B-A3B", FSDP | {"method": "moe-lora"}),
    ("OLMoE-1B-7B", {"precision": "bf16", "gpus": 2, "batch": 8, "loss": "full"}),
    ("Mixtral-8x7B", FSDP | {"gpus": 64}),
    ("Gemma-2-9B", FSDP | {"batch": 4, "checkpointing": False}),
    ("Phi-4", FSDP | {"batch": 4, "checkpointing": False}),
    ("gpt-oss-20b", FSDP | {"gpus": 32, "batch": 8, "seq_len": 512, "checkpointing": False}),
    ("gpt-oss-20b", FSDP | {"gpus": 32, "batch": 2, "seq_len": 8192}),
    ("DeepSeek-V2-Lite", FSDP | {"gpus": 32, "batch": 2, "seq_len": 8192, "checkpointing": False}),
    ("DeepSeek-V2-Lite", FSDP | {"method": "lora", "batch": 2, "seq_len": 8192}),
    ("Mistral-7B-v0.1", FSDP | {"gpus": 32, "batch": 2, "seq_len": 8192, "checkpointing": False}),  # past its window
    ("Llama-3.1-8B", FSDP | {"gpus": 64, "batch": 32, "selective": "attention"}),
    ("Llama-3.1-8B", FSDP | {"gpus": 64, "batch": 32, "selective": "products"}),
]


@pytest.mark.parametrize(("model", "options"), GRID, ids=lambda value: value if isinstance(value, str) else "")
def test_the_plan_is_within_five_percent_of_the_trace(model, options):
    config = planner.config_of(model) | {"num_hidden_layers": 4, "quantization_config": None}
    plan = labkit.plan(config, **options)
    assert plan.peak_bytes == pytest.approx(trace.peak_bytes(config, plan), rel=0.05)


def test_the_command_traces_or_says_why_not(cli):
    assert "Traced on fake tensors" in cli("plan", "tiny", "--strategy", "ddp", "--loss", "full", "--trace")[1]
    assert "covers ddp" in cli("plan", "tiny", "--strategy", "zero3", "--trace")[2]
