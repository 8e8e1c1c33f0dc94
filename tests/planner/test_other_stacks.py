"""The planner against runs that it was not fitted to, and its three answers: fits, uncertain, and does not fit."""

import csv
import itertools
import json
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

import labkit
from benchmarks import other_stacks
from labkit import planner
from labkit.configs import doctor
from labkit.planner import commands, headroom
from labkit.widgets import answers
from tests.support import shared

UNCERTAIN = {"gpu": "RTX-4090", "method": "lora", "batch": 5}


@pytest.fixture(scope="module")
def runs():
    return other_stacks.read(shared("other_stacks.csv"), shared("speed_models"))


def on_card_of(plan, size):
    return plan.but(gpu=f"{size / 1e9:.3f}GB")


def test_no_run_of_another_stack_fits_a_card_smaller_than_it_needed(runs):
    measured = [run for run in runs if run.memory_bytes]
    assert len(measured) == 11
    for run in measured:
        context = 0 if run.includes_context else headroom.CONTEXT_BYTES
        assert not on_card_of(run.plan, run.memory_bytes + context - 10**6).fits, run.plan.command


def test_no_published_peak_fits_a_card_smaller_than_nvidia_smi_read():
    plans = {measured: plan for plan, measured in planner.published_runs()}
    with shared("gpu_peaks.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["nvidia_smi_mib"]]
    assert len(rows) == 20
    for row in rows:
        plan = plans[int(row["peak_bytes"])]
        assert not on_card_of(plan, int(row["nvidia_smi_mib"]) * 2**20).fits, plan.command
        on_its_own_card = plan.but(gpu=row["gpu"])
        assert on_its_own_card.fits or on_its_own_card.is_uncertain


def test_the_rtx_4090s_speeds(runs):
    errors = [run.speed_error for run in runs if run.plan.setup.gpu == "RTX-4090"]
    assert len(errors) == 3 and all(abs(error) < 0.15 for error in errors)


def test_fused_kernels_explain_the_runs_that_have_them(runs):
    compiled = [run for run in runs if run.plan.setup.fused_kernels and run.plan.layout.world_size == 1]
    assert len(compiled) == 2
    for run in compiled:
        unfused = run.plan.but(fused_kernels=False).tokens_per_second / run.tokens_per_second - 1
        assert abs(run.speed_error) < 0.15 < abs(unfused)


@given(
    st.sampled_from(["ddp", "fsdp1", "fsdp2", "zero2", "zero3"]),
    st.sampled_from(["full", "qlora"]),
    st.integers(4, 200),
)
def test_exactly_one_answer_is_given(strategy, method, gigabytes):
    plan = labkit.plan("Qwen3-8B", gpus=4, gpu=gigabytes, strategy=strategy, method=method)
    is_too_small = plan.card_bytes < plan.peak_bytes + headroom.CONTEXT_BYTES
    verdict = planner.verdict(plan)
    said = [verdict.startswith(words) for words in ("It fits", "It is uncertain", "It does not fit")]
    assert said == [plan.fits, plan.is_uncertain, is_too_small] and sum(said) == 1
    assert bool(commands.trial_of(plan)) == plan.is_uncertain


def test_less_evidence_gets_more_headroom():
    plans = [labkit.plan("Llama-3.1-8B", precision=precision) for precision in ("bf16", "mixed", "fp16")]
    assert [plan.evidence for plan in plans] == ["gpu", "cpu", "none"]
    shares = [plan.headroom["error"] / plan.peak_bytes for plan in plans]
    assert shares[0] < shares[1] < shares[2]


def test_an_uncertain_plan_comes_with_the_command_that_settles_it(cli):
    plan = labkit.plan("Qwen3-8B", **UNCERTAIN)
    *_, trial = commands.trial_of(plan)
    assert shlex.split(trial)[:-4] == commands.launch_words(plan) and "builtin-long" in trial
    words = shlex.split(plan.command)[1:]
    assert trial in cli(*words)[1] and trial in repr(plan) and "builtin-long" in answers._commands(plan)
    found = json.loads(cli(*words, "--json")[1])
    assert (found["fits"], found["is_uncertain"]) == (False, True) and trial in found["trial"]
    assert "YOUR_DATA" in found["launch"] and "Uncertain" in answers._fit_tile(plan)


def test_fit_mentions_an_uncertain_plan_on_fewer_cards(cli):
    words = ["plan", "Qwen3-8B", "--gpu", "4090", "--method", "lora", "--batch", 5, "--fit"]
    assert "may also fit on 1 GPU(s)" in cli(*words)[1]
    alone = cli(*words, "--gpus", 1, "--strategy", "ddp")[1]
    assert "Nothing is sure to fit" in alone and "--max-steps 3" in alone


def test_the_doctor_only_warns_of_an_uncertain_plan(tmp_path):
    config = labkit.configs.write(tmp_path, processes=1, device="cuda")["ddp"]
    findings = doctor.examine(config, model="Qwen3-8B", **UNCERTAIN)
    assert [found.level for found in findings if found.kind == "memory"] == ["warning"]


def test_selective_checkpointing_lies_between_all_and_none():
    whole = labkit.plan("Llama-3.1-8B", gpus=8, gpu="H100", strategy="fsdp2", batch=2, seq_len=8192)
    plans = [whole, whole.but(selective="attention"), whole.but(selective="products"), whole.but(checkpointing=False)]
    for lean, fast in itertools.pairwise(plans):
        assert lean.peak_bytes < fast.peak_bytes and lean.step_seconds > fast.step_seconds
    assert "No launch" in commands.for_shell(plans[2]) and "No launch" in commands.for_shell(
        whole.but(fused_kernels=True)
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "as labkit.sft runs it, with the model's own layers"),
        ({"strategy": "fsdp1"}, "transformers 4"),
        ({"loss": "full", "fused_kernels": True}, "a PyTorch loop over transformers 5's model, with fused"),
    ],
)
def test_a_plan_names_its_stack(options, words):
    plan = labkit.plan("Qwen3-8B", gpus=2, **options)
    assert words in plan.to_dict()["stack"] and words in " ".join(repr(plan).split())


@pytest.mark.parametrize("name", ["Gemma-2-9B", "Gemma-3-1B", "Gemma-3-4B", "Mistral-7B-v0.1", "Mistral-7B-v0.3"])
def test_a_preset_has_its_models_sliding_window(name):
    real = labkit.plan(shared("model_configs") / f"{name}.json", seq_len=8192)
    assert labkit.plan(name, seq_len=8192).peak_bytes == real.peak_bytes
    assert planner.load_shape(name).traits.sliding_window == real.shape.traits.sliding_window
