"""The planner, the doctor and the trainers agree on what can run, and the planner's advice can be followed."""

import dataclasses
import json
import re
import shlex
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import transformers
import yaml
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import labkit
from labkit import cli as command_line
from labkit import planner
from labkit.cli import run_file, training
from labkit.configs import doctor, layouts, reading
from labkit.finetune.training import preflight
from labkit.planner import cards, commands, search, setups, sources, textbook

MODELS = st.sampled_from(list(sources.presets()))
MOES = st.sampled_from([name for name in sources.presets() if planner.load_shape(name).experts])
OPTIONS = st.fixed_dictionaries(
    {
        "gpu": st.sampled_from(["T4", "V100", "24GB", "A100-40GB", "H100", "B200"]),
        "gpus": st.sampled_from([1, 2, 3, 4, 8, 12, 16, 32]),
    },
    optional={
        **{
            name: st.sampled_from(setups.OPTIONS[name].kind.choices)
            for name in ("strategy", "method", "precision", "optimizer")
        },
        **dict.fromkeys(("checkpointing", "reshard", "offload", "packing"), st.booleans()),
        "batch": st.sampled_from([1, 2, 6]),
        "grad_accum": st.sampled_from([1, 4]),
        "seq_len": st.sampled_from([512, 8192]),
        "shard_size": st.sampled_from([1, 2, 4]),
        "lora_targets": st.sampled_from(["q_proj,v_proj", "down_proj"]),
    },
)
SPREAD = st.fixed_dictionaries(
    {
        "gpu": st.sampled_from(["T4", "H100", "B300"]),
        "gpus": st.sampled_from([4, 8, 16]),
        "ep_size": st.sampled_from([2, 4]),
    },
    optional={
        name: st.sampled_from(setups.OPTIONS[name].kind.choices) for name in ("method", "precision", "optimizer")
    },
)
AXES = st.fixed_dictionaries(
    {"gpus": st.sampled_from([4, 8, 16]), "tp_size": st.sampled_from([2, 4])},
    optional={"pp_size": st.sampled_from([1, 1, 2]), "cp_size": st.sampled_from([1, 1, 2])},
)
SPLIT = st.builds(lambda options, axes: {"strategy": "fsdp2"} | options | axes, OPTIONS, AXES)
PLANS = st.tuples(MODELS, OPTIONS) | st.tuples(MOES, SPREAD) | st.tuples(MODELS, SPLIT)


def plan_of(model, options):
    try:
        return labkit.plan(model, **options)
    except labkit.UserError:
        assume(False)


def as_the_trainer_sees(plan, folder):
    """Follow the two printed commands, as far as the trainer's config."""
    write, launch = map(shlex.split, commands.for_shell(plan).splitlines()[:2])
    assert command_line.main([write[1], str(folder), *write[3:]]) == 0
    path = folder / Path(next(word for word in launch if word.endswith(".yaml"))).name
    in_file = yaml.safe_load(path.read_text())
    assert (launch[0] == "sbatch") == (in_file["num_machines"] > 1) == (folder / "train.sbatch").exists()
    assert in_file["num_processes"] <= 8 * in_file["num_machines"]

    deepspeed = json.loads(path.with_suffix(".json").read_text()) if "deepspeed_config" in in_file else {}
    layout = layouts.of_accelerate(in_file, deepspeed, in_file["num_processes"])
    trainer = training.ExpertConfig if "labkit.expert_sft" in launch else training.TrlConfig
    with mock.patch.object(layouts, "of_this_launch", return_value=layout):
        config = run_file.parse(trainer, launch[launch.index("--model") :])
    precision = config.precision or layouts.precision_of(in_file.get("mixed_precision"), deepspeed, "mixed")
    return config.but(precision=precision), path, deepspeed


@pytest.mark.slow
@settings(max_examples=250)
@given(PLANS)
def test_every_printed_launch_passes_the_trainers_checks_and_is_the_plan(case):
    plan = plan_of(*case)
    if commands.obstacle(plan):
        assert commands.for_shell(plan).startswith("# No launch") and "\n" not in commands.for_shell(plan)
        return
    with tempfile.TemporaryDirectory() as folder:
        config, path, deepspeed = as_the_trainer_sees(plan, Path(folder))
        assert [
            found
            for found in doctor.examine(path, gpu=plan.setup.gpu)
            if found.kind != "run" and found.level == "error"
        ] == []
    preflight.require_possible(config, cards.capability_of(plan.setup.gpu))
    if config.precision != "fp32":  # which DeepSpeed's file for a T4 fixes otherwise
        with mock.patch.object(layouts, "deepspeed_of_this_launch", return_value=deepspeed):
            preflight.require_deepspeed_agrees(config, 20)

    assert not config.settings and config.layout == plan.layout
    for name in ("method", "batch", "seq_len", "grad_accum", "precision", "packing"):
        assert getattr(config, name) == getattr(plan.setup, name)
    assert planner.load_shape(config.model).total_params == plan.total_params


@pytest.mark.slow
@settings(max_examples=150)
@given(PLANS)
def test_advice_leads_to_a_plan_that_fits_and_runs(case):
    plan = plan_of(*case)
    verdict, change = planner.verdict(plan), planner.cheapest_change(plan)
    assert verdict.startswith("It fits") == plan.is_approved
    if change:
        words, changed = change
        again = labkit.plan(case[0], **dataclasses.asdict(changed.setup))
        assert again.is_approved and words in verdict
        already = {"fsdp2": "FSDP2", "zero3": "ZeRO-3", "zero2": "ZeRO-2", "zero1": "ZeRO-1", "ddp": "DDP"}
        assert already.get(plan.layout.name, "?") not in words and f"use {plan.setup.gpus} GPUs" not in words
    elif "larger card" in verdict:
        assert not any(other.is_approved for other in planner.compare(plan))


@pytest.mark.slow
@settings(max_examples=300)
@given(PLANS)
def test_the_search_for_advice_skips_no_plan_that_would_fit(case):
    plan = plan_of(*case)
    assert textbook.least_held(plan.shape, plan.setup) <= plan.needed_bytes


@pytest.mark.slow
@settings(max_examples=40)
@given(PLANS)
def test_fit_shows_a_few_that_can_be_rented_or_says_that_nothing_fits(case):
    plan = plan_of(*case)
    with mock.patch("builtins.print") as printed:
        status = command_line.main([*shlex.split(plan.command)[1:], "--fit", "--gpus", str(plan.setup.gpus), "--json"])
    assume(status == 0)
    found = json.loads(printed.call_args.args[0])
    assert bool(found["plans"]) == ("It fits" in found["verdict"]) == ("launch" in found)
    assert len(found["plans"]) <= 2 * search.SHORTLIST_SIZES["gpus"]
    assert all(other["fits"] and other["refusal"] is None for other in found["plans"])
    assert {other["options"]["gpus"] for other in found["plans"][1:]} <= {1, 2, 4, 8, 16, 32, plan.setup.gpus}


def test_zero3_is_advised_where_only_it_fits():
    options = {"gpus": 64, "gpu": "80GB"}  # FSDP2 pads Mixtral's 8 experts to 64
    assert not labkit.plan("Mixtral-8x7B", strategy="fsdp2", **options).fits
    assert "To fit, shard everything with ZeRO-3" in planner.verdict(
        labkit.plan("Mixtral-8x7B", strategy="fsdp2", **options)
    )


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        ("Qwen3-8B", {"strategy": "zero1", "optimizer": "adamw-8bit"}, "cannot update sharded weights"),
        ("OLMoE-1B-7B", {"ep_size": 2}, "this is a olmoe"),
        ("gpt-oss-20b", {"ep_size": 4}, "this is a gpt_oss"),
        ("gpt-oss-20b", {"method": "qlora"}, "cannot be quantized again"),
        ("Qwen3-8B", {"gpu": "T4", "precision": "mixed", "method": "qlora"}, "no bf16: use --precision fp16"),
    ],
)
def test_what_cannot_run_is_said_beside_the_figures(model, options, words):
    plan = labkit.plan(model, **{"gpus": 4, "gpu": "B300"} | options)
    assert plan.fits and words in planner.verdict(plan) and words in commands.for_shell(plan)
    assert "It fits" not in planner.verdict(plan) and not any(other.refusal for other in planner.fit(plan))


def test_expert_parallelism_on_two_nodes_goes_through_slurm():
    launch = commands.for_shell(labkit.plan("Mixtral-8x7B", gpus=16, ep_size=8)).splitlines()[1]
    assert launch.startswith("sbatch --time=YOUR_TIME configs/train.sbatch configs/ddp.yaml -m labkit.expert_sft")


def test_a_config_is_launched_only_from_a_folder_with_weights(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(planner.config_of("tiny")))
    (tmp_path / "other.json").write_text(json.dumps(planner.config_of("tiny")))
    assert "needs its weights" in commands.for_shell(labkit.plan(tmp_path / "config.json"))
    (tmp_path / "model.safetensors").touch()
    assert f"--model {tmp_path} " in commands.for_shell(labkit.plan(tmp_path / "config.json"))
    assert "needs its weights" in commands.for_shell(labkit.plan(tmp_path / "other.json"))


@pytest.mark.parametrize(
    ("stored", "bits", "runs"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_use_double_quant": True}, 4.127, True),
        ({"load_in_4bit": True}, 4.5, True),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, 8, False),
        ({"quant_method": "gptq", "bits": 3, "group_size": 32}, 3 + 19 / 32, False),
        (
            {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"num_bits": 4}}}},
            4 + 20 / 128,
            False,
        ),
        ({"quant_method": "gptq", "bits": "3", "group_size": 32.0}, 3 + 19 / 32, False),
        ({"quant_method": "gptq", "bits": 4.0, "group_size": -1}, 4 + 20 / 128, False),
        ({"quant_method": "AWQ"}, 4 + 20 / 128, False),
    ],
)
def test_a_quantized_checkpoint(stored, bits, runs, tmp_path, cli):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(planner.config_of("Llama-3.1-8B") | {"quantization_config": stored}))
    plan, plain = (labkit.plan(model, method="lora") for model in (path, "Llama-3.1-8B"))
    in_linear_layers = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
    saved = plain.peak.parts["weights"] - plan.peak.parts["weights"]
    assert saved == pytest.approx(in_linear_layers * (16 - bits) / 8) and (plan.refusal is None) == runs
    for flags in ([], ["--fit", "--gpu", "H100"], ["--method", "full", "--strategy", "fsdp2"]):
        status, out, err = cli("plan", path, *flags)
        assert (status, out) == (2, "") and "is quantized" in err
    yaml_path = labkit.configs.write(tmp_path, device="cuda")["ddp"]
    assert cli("doctor", yaml_path, "--model", path)[0] == 1
    assert cli("doctor", yaml_path, "--model", path, "--method", "lora")[0] == (0 if runs else 1)


@pytest.mark.parametrize(
    ("gpu", "precision"), [("T4", "fp16"), ("Tesla V100", "fp16"), ("L4", "mixed"), ("16GB", "mixed")]
)
def test_the_card_chooses_the_precision(gpu, precision, tmp_path, cli):
    assert labkit.plan("Qwen3-8B", gpu=gpu).setup.precision == precision
    assert "--precision mixed" in labkit.plan("Qwen3-8B", gpu="T4", precision="mixed").command
    assert cli("configs", tmp_path, "--gpu", gpu)[0] == 0
    in_yaml, in_json = (reading.read(tmp_path / name)[0] for name in ("fsdp2.yaml", "zero3.json"))
    assert layouts.precision_of(in_yaml["mixed_precision"], {}, "mixed") == precision
    assert layouts.precision_of("no", in_json, "mixed") == precision
    assert cli("doctor", tmp_path / "fsdp2.yaml", "--gpu", "T4")[0] == (0 if precision == "fp16" else 1)


def test_a_length_beyond_the_models_context_is_named_and_not_launched():
    plan = labkit.plan("Phi-4", seq_len=20_000)
    assert "up to 16,384 tokens" in planner.verdict(plan) and "lower --seq-len" in commands.for_shell(plan)


def test_the_hosts_memory():
    plan = labkit.plan("Qwen3-8B", gpus=8, gpu="H100", strategy="fsdp2", host_memory="48GB")
    assert plan.host_parts["loading_or_saving"] == 4 * plan.total_params  # one fp32 copy, and not eight
    assert plan.fits is False and "of host memory" in planner.verdict(plan)
    assert "LoRA adapters and use only" in planner.verdict(plan.but(host_memory="16GB"))
    assert plan.but(host_memory="64GB").fits and not plan.but(host_memory="64GB", offload=True).fits


def test_loading_is_a_moment_and_can_be_the_peak():
    options = {"gpus": 2, "gpu": "24GB", "method": "qlora"}
    fsdp2, zero3 = (labkit.plan("Qwen3-32B", strategy=name, **options) for name in ("fsdp2", "zero3"))
    assert fsdp2.fits and "load" in fsdp2.moments[0].name and fsdp2.moments[0].total < 14e9
    assert "load" in zero3.peak.name and zero3.peak_bytes > 19e9


@pytest.mark.parametrize(
    ("options", "evidence"),
    [
        ({"precision": "bf16"}, "gpu"),
        ({"gpus": 8, "strategy": "fsdp2"}, "cpu"),
        ({"gpus": 8, "strategy": "zero3"}, "cpu"),
        ({"gpus": 2, "strategy": "fsdp2", "precision": "fp16"}, "none"),
        ({"precision": "bf16", "fused_kernels": True}, "none"),
    ],
)
def test_a_plan_without_evidence_says_so(options, evidence):
    plan = labkit.plan("Llama-3.1-8B", gpu="H100", **options)
    assert plan.evidence == evidence and ("No measurement backs" in planner.verdict(plan)) == (evidence == "none")


@pytest.mark.slow  # it imports the config of every architecture
def test_an_absurd_size_is_refused_under_every_familys_own_key(monkeypatch):
    monkeypatch.setattr("labkit.planner.meta.build", lambda *_: pytest.fail("transformers was given a try at it"))
    tried = set()
    for family in transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        own_names = transformers.CONFIG_MAPPING[family].attribute_map
        for name in ("num_hidden_layers", "num_attention_heads", "num_local_experts", "hidden_size"):
            key = own_names.get(name, name)
            for value in (10**9, "1000000000", 1e9):
                for config in ({key: value}, {"text_config": {key: value}}):
                    with pytest.raises(labkit.UserError, match=f"{re.escape(key)} is .* the limit"):
                        labkit.plan({"model_type": family, **config})
            tried.add(key)
    assert {"n_layer", "num_layers", "decoder_layers", "n_embd"} <= tried


@pytest.mark.slow
def test_no_familys_own_defaults_are_absurd():
    for family in transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        config_class = transformers.CONFIG_MAPPING[family]
        defaults = {field.name: field.default for field in dataclasses.fields(config_class)}
        assert planner.config_of(
            {key: value for key, value in defaults.items() if type(value) is int} | {"model_type": family}
        )
