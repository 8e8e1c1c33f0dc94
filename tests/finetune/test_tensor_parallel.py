"""labkit.sft under tp.yaml, against one process."""

import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from labkit import planner
from labkit.families import FAMILIES
from labkit.finetune.models import tiny
from tests.support.launching import VALIDATED, alone, gap, merged_gap, same_curve, train

pytestmark = pytest.mark.slow


def split(folder, ranks, *options, **settings):
    """With two passes in a step: transformers' own hook sums Qwen3's per-head norms wrongly then."""
    return train(
        folder, "tp", *options, *VALIDATED, "--save-steps", 3, ranks=ranks, tp_size=2, accumulate=2, **settings
    )


@pytest.mark.parametrize(("method", "ranks", "resumed_on"), [("full", 2, 4), ("lora", 4, 2)])
def test_it_trains_as_one_process_resumes_on_another_mesh_and_exports(method, ranks, resumed_on, tmp_path):
    options = ("--variant", method, "--warmup-steps", 2)
    first = split(tmp_path, ranks, *options)
    shutil.copytree(tmp_path / "out", tmp_path / "cut", ignore=shutil.ignore_patterns("final", "*-6", "report.json"))
    resumed = split(tmp_path, resumed_on, *options, "--resume", out="cut")
    assert resumed["resumed_from"].endswith("checkpoint-3")

    for report, world_size in ((first, ranks), (resumed, resumed_on)):
        same_curve(report, alone(*options, *VALIDATED))
        assert (report["strategy"], report["world_size"]) == ("tp", world_size)
        assert len({rank["weights_sha256"] for rank in report["ranks"]}) == 1
        assert report["trainable_params"] == report["plan"]["trainable_params"]
        whole = report["trainable_params"] if method == "lora" else 0  # half of each adapter is on every rank
        assert all(r["local_params"] - whole < 1.01 * report["total_params"] / world_size for r in report["ranks"])
    for saved in ("out", "out/checkpoint-6"):
        assert merged_gap(tmp_path / saved, first) < 1e-5
    if method == "full":
        assert gap(AutoModelForCausalLM.from_pretrained(tmp_path / "cut/final"), resumed) < 1e-5
        assert "distributed" not in (tmp_path / "cut/final/config.json").read_text()


# Qwen3 is the tiny model. Qwen2 has biases, and a vocabulary of 517 splits unevenly.
OTHERS = {
    "llama": (4, {"tie_word_embeddings": True}, ("--checkpointing",)),
    "qwen2": (4, {"tie_word_embeddings": False, "vocab_size": 517}, ("--packing", "--max-length", 96)),
    "mistral": (2, {"tie_word_embeddings": True, "vocab_size": 517}, ("--optimizer", "adamw-fused")),
}


def test_every_family_that_is_launched_is_tested():
    assert {*OTHERS, "qwen3"} == {name for name, f in FAMILIES.items() if f.trains_with_tensor_parallelism}


@pytest.mark.parametrize("family", OTHERS)
def test_another_family(family, tmp_path):
    ranks, changes, options = OTHERS[family]
    torch.manual_seed(0)
    config = AutoConfig.for_model(**planner.config_of("tiny") | {"model_type": family} | changes)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    options = ("--model", tmp_path / "model", "--learning-rate", 1e-3, *options)
    report = split(tmp_path, ranks, *options)
    same_curve(report, alone(*options, *VALIDATED))
    assert merged_gap(tmp_path / "out/checkpoint-6", report) < 1e-5


@pytest.mark.parametrize(("method", "ranks"), [("full", 4), ("lora", 2)])
def test_mixed_precision_follows_fp32(method, ranks, tmp_path):
    options = ("--variant", method, "--warmup-steps", 2)
    report = split(tmp_path, ranks, *options, "--precision", "mixed")
    assert report["losses"] != alone(*options, *VALIDATED)["losses"]
    same_curve(report, alone(*options, *VALIDATED), tolerance=0.05)
