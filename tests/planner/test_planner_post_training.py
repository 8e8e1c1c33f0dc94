"""The planner's arithmetic, advice and refusals for DPO and GRPO."""

import json
import random

import pytest

import labkit
from labkit import planner
from labkit.cli import main
from labkit.planner import commands, post_training
from labkit.widgets import answers, fields

QWEN = {"gpus": 8, "gpu": "H100", "strategy": "fsdp2"}
PARAMS = labkit.plan("Qwen3-8B").total_params


def plan(**options):
    return labkit.plan("Qwen3-8B", **QWEN | options)


def moment(of, name):
    return next(found for found in of.moments if found.name == name)


def test_a_pair_is_two_rows():
    pairs = plan(objective="dpo", batch=2, reference="precomputed")
    assert moment(pairs, "forward").total == moment(plan(batch=4, packing=True), "forward").total


def test_under_fsdp_precomputing_still_gathers_the_reference():
    assert plan(objective="dpo", reference="precomputed").peak.name == post_training.PRECOMPUTING
    assert plan(objective="dpo", reference="precomputed", strategy="zero2").peak.name != post_training.PRECOMPUTING


def test_more_gpus_do_not_shrink_trls_gathered_reference():
    for gpus in (8, 64):
        parts = moment(plan(objective="dpo", gpus=gpus), "reference model").parts
        assert parts["reference"] == round(4 * PARAMS / gpus) and parts["gathered"] > 2 * 2 * PARAMS


def test_adapters_need_no_second_model():
    assert not any(m.parts["reference"] for m in plan(objective="dpo", method="lora").moments)


def test_grpo_has_a_reference_only_if_asked():
    assert not plan(objective="grpo").peak.parts["reference"]
    assert plan(objective="grpo", reference="model").peak.parts["reference"]


def test_the_kv_cache_holds_all_the_passes_of_a_step():
    parts = moment(plan(objective="grpo", batch=4, grad_accum=8), "generation, last token").parts
    assert parts["KV cache"] == 32 * 2048 * (2 * 36 * 8 * 128 * 2)


def test_only_hopper_and_blackwell_pad_rows():
    lengths = [
        post_training.training_pass(plan(objective="grpo", gpu=gpu, seq_len=140, completion_length=10).setup).seq_len
        for gpu in ("A100", "H100")
    ]
    assert lengths == [140, 256 + 128]


def test_vllm_takes_its_share_or_what_its_copy_needs():
    roomy, tight = (plan(objective="grpo", generator="vllm", gpu=gpu) for gpu in ("80GB", "40GB"))
    assert roomy.peak.parts["generator"] == 24 * 10**9 and "raise vllm" not in " ".join(roomy.notes)
    assert tight.peak.parts["generator"] == 2 * PARAMS + 2048 * 147_456 and "raise vllm" in " ".join(tight.notes)
    assert roomy.evidence == "none"


def test_fsdp_gathers_the_weights_for_each_generated_token():
    short, long = (plan(objective="grpo", completion_length=length).traffic_bytes for length in (100, 101))
    assert long - short == pytest.approx(2 * PARAMS * 7 / 8)


def test_the_advice_is_to_precompute_the_reference():
    assert "precompute the reference" in planner.verdict(plan(objective="dpo", gpu="56GB"))


def test_there_is_no_launch_and_no_time_estimate():
    dpo = plan(objective="dpo")
    assert "train_dpo.py" in commands.for_shell(dpo) and "labkit.sft" not in commands.for_shell(dpo)
    assert dpo.step_seconds is None and "no time estimate for DPO" in dpo.on_speed


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"reference": "model"}, "no reference model"),
        ({"objective": "dpo", "generator": "vllm"}, "Only GRPO generates"),
        ({"objective": "grpo", "reference": "precomputed"}, "cannot be precomputed"),
        ({"objective": "grpo", "completion_length": 2048}, "prompt and the completion together"),
        ({"objective": "grpo", "seq_len": 1}, "too short"),
        ({"objective": "dpo", "tp_size": 2}, "cannot plan DPO with --tp-size"),
        ({"objective": "dpo", "dataset": "builtin"}, "only supervised"),
    ],
)
def test_refusals(options, words):
    with pytest.raises(labkit.UserError, match=words):
        plan(**options)


@pytest.mark.parametrize("objective", ["dpo", "grpo"])
@pytest.mark.parametrize("flags", [[], ["--fit"], ["--strategy", "zero3"]])
def test_the_command(objective, flags, capsys):
    words = ["plan", "Qwen3-8B", "--gpu", "H100", "--gpus", "8", "--objective", objective.upper(), *flags]
    assert main([*words, "--json"]) == 0
    data = json.loads(capsys.readouterr().out)
    assert {found["options"]["objective"] for found in data.get("plans", [data])} == {objective}
    assert main(words) == 0 and f"TRL's {objective.upper()}Trainer" in capsys.readouterr().out


def test_the_controls_hide_what_does_not_apply():
    held = fields.values_of(plan(tp_size=2)) | {"objective": "grpo", "generator": "vllm"}
    outcome = fields.outcome_of(held, planner.load_shape)
    assert outcome.plan.setup.tp_size == 1 and outcome.plan.setup.generator == "vllm"
    assert set(outcome.plan.peak.parts) <= set(answers.MEMORY_COLOURS)
    assert fields.outcome_of(held | {"objective": "sft"}, planner.load_shape).plan.setup.tp_size == 2


@pytest.mark.parametrize("seed", range(40))
def test_post_training_never_needs_less_than_the_weights_and_grows_with_the_batch(seed):
    choose = random.Random(seed).choice
    objective = choose(["dpo", "grpo"])
    small = labkit.plan(
        choose(["Qwen3-8B", "Qwen3-30B-A3B", "7B"]),
        objective=objective,
        gpus=choose([1, 4, 16]),
        gpu=choose([None, "H100", "24GB"]),
        strategy=choose(["ddp", "zero2", "zero3", "fsdp2"]),
        method=choose(["full", "lora", "qlora"]),
        reference=choose(["auto", "model"]),
        generator=choose(["transformers", "vllm", "server"]) if objective == "grpo" else "transformers",
        grad_accum=choose([1, 4]),
    )
    assert all(size >= 0 for found in small.moments for size in found.parts.values())
    assert small.model_states["weights"] < small.peak_bytes <= small.but(batch=8).peak_bytes
    assert repr(small) and json.dumps(small.to_dict())
