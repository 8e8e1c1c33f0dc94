import csv
import json
import statistics
import sys

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import labkit
from labkit import planner
from labkit.options import Choice
from labkit.planner import meta, published, setups, sources
from tests.support import command, shared


def test_the_zero_papers_example():
    states = [labkit.plan("7.5B", gpus=64, strategy=s).model_state_bytes for s in ("ddp", "zero1", "zero2", "zero3")]
    assert states == [120e9, 31.40625e9, 16.640625e9, 1.875e9]


@pytest.mark.parametrize(
    ("options", "each"),
    [
        ({"strategy": "fsdp2"}, 16 / 8),
        ({"strategy": "fsdp1", "reshard": False}, 2 + 14 / 8),
        ({"strategy": "hsdp", "shard_size": 2}, 16 / 2),
        ({"precision": "bf16"}, 8),
        ({"method": "lora"}, 2 + 0.005 * 16),
        ({"method": "qlora", "strategy": "fsdp2", "adapter_fraction": 0.01}, (4.127 / 8 + 0.16) / 8),
        ({"strategy": "zero1", "offload": True}, 4),
    ],
)
def test_textbook_bytes_for_each_parameter(options, each):
    assert labkit.plan(8e9, gpus=8, **options).model_state_bytes == pytest.approx(8e9 * each, rel=1e-12)


def test_expert_adapters():
    def count(rank, **options):
        return labkit.plan(
            "Qwen3-30B-A3B", method="lora", lora_rank=rank, **{"lora_targets": "gate_proj,up_proj,down_proj"} | options
        )

    assert [count(r, expert_layout="separate").trainable_params for r in (16, 1)] == [830_472_192, 51_904_512]
    assert count(16, lora_targets="gate_up_proj,down_proj").trainable_params == 48 * 128 * 16 * (
        2048 + 1536 + 768 + 2048
    )
    assert count(16).to_dict()["expert_adapter_params"] == {
        "separate": 830_472_192,
        "fused": count(16).trainable_params,
    }


def test_the_fused_count_is_pefts():
    from peft import LoraConfig, get_peft_model

    targets = ["gate_proj", "up_proj", "down_proj"]
    model = get_peft_model(meta.build(planner.config_of("tiny-moe"), "x"), LoraConfig(r=4, target_modules=targets))
    assert (
        model.get_nb_trainable_parameters()[0]
        == labkit.plan("tiny-moe", method="lora", lora_rank=4, lora_targets=targets).trainable_params
    )


def test_counts_of_real_configs_and_their_presets():
    for row in csv.DictReader(shared("model_configs/COUNTS.tsv").open(), delimiter="\t"):
        for model in (shared(f"model_configs/{row['name']}.json"), row["name"].lower()):
            plan = labkit.plan(model)
            assert (plan.total_params, plan.active_params) == (int(row["total_params"]), int(row["active_params"]))


def test_error_against_published_peaks():
    errors = [abs(plan.peak_bytes / measured - 1) for plan, measured in published.runs()]
    assert statistics.median(errors) <= 0.03 and max(errors) <= 0.10
    assert min(plan.peak_bytes / measured for plan, measured in published.runs()) > 0.98  # low is the dangerous side


def test_our_copy_of_the_published_peaks_is_faithful(cli):
    found = []
    for row in csv.DictReader(shared("gpu_peaks.csv").open()):
        flags = [
            word for name, value in list(row.items())[1:11] if value for word in (f"--{name.replace('_', '-')}", value)
        ]
        found.append((json.loads(cli("plan", row["model"], *flags, "--json")[1])["peak_bytes"], int(row["peak_bytes"])))
    assert sorted(found) == sorted((plan.peak_bytes, measured) for plan, measured in published.runs())


def test_another_architecture_is_read_from_the_meta_device():
    plan = labkit.plan({"model_type": "gpt2"}, method="lora", lora_targets="c_attn", lora_rank=8)
    assert (plan.total_params, plan.trainable_params) == (124_439_808, 12 * 8 * (768 + 2304))


CHOICES = {name: option.kind.choices for name, option in setups.OPTIONS.items() if isinstance(option.kind, Choice)}
SETUPS = st.fixed_dictionaries(
    {name: st.sampled_from([c for c in choices if c != "moe-lora"]) for name, choices in CHOICES.items()}
    | {
        "gpus": st.sampled_from([1, 2, 3, 8, 64]),
        "batch": st.integers(1, 8),
        "checkpointing": st.booleans(),
        "reshard": st.booleans(),
        "fused_kernels": st.booleans(),
    }
)


@given(st.sampled_from([*sources.presets(), "7.5B", "2M"]), SETUPS)
def test_any_plan_is_coherent(model, options):
    if not options["checkpointing"]:
        options["selective"] = "none"
    objective = options["objective"]
    if objective != "grpo":
        del options["generator"]
    if objective == "sft" or (objective, options["reference"]) == ("grpo", "precomputed"):
        del options["reference"]
    if objective != "sft":
        options["loss"] = "fused"
        assume(options["strategy"] != "fsdp1")
    plan = labkit.plan(model, gpu=24, **options)
    assert all(size >= 0 for moment in plan.moments for size in moment.parts.values())
    assert plan.but(batch=options["batch"] + 1).peak_bytes >= plan.peak_bytes > 0
    change = planner.cheapest_change(plan)
    assert change is None or (change[1].fits and not plan.fits)


def test_the_printed_command_gives_the_same_plan(cli):
    plan = labkit.plan(
        "Mixtral-8x7B", gpus=4, gpu="h100", strategy="hsdp", reshard=False, method="lora", lora_targets="q_proj,v_proj"
    )
    assert json.loads(cli(*plan.command.split()[1:], "--json")[1])["options"] == json.loads(
        json.dumps(plan.to_dict()["options"])
    )


def test_the_verdict_names_the_change_and_the_catch():
    assert "use the fused loss" in planner.verdict(labkit.plan("Qwen3-8B", gpu=24, method="lora", batch=2, loss="full"))
    assert "cannot be stored in 4 bits" in planner.verdict(labkit.plan("Qwen3-30B-A3B", gpu=24, method="qlora"))


def test_fit_is_ordered(cli):
    plans = json.loads(cli("plan", "Qwen3-8B", "--gpu", "A100", "--fit", "--all", "--json")[1])["plans"]
    order = [(plan["options"]["gpus"], plan["traffic_bytes"]) for plan in plans]
    assert len(order) > 5 and order == sorted(order) and all(plan["fits"] for plan in plans)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("Qwen3-8B --gpus 0", "--gpus must be a whole number from 1"),
        ("Qwen3-30B-A3B --gpus 6 --ep-size 3", "does not divide the 128 experts"),
        ("Qwen3-30B-A3B --gpus 6 --ep-size 4", "does not divide 6 GPUs"),
        ("Qwen3-8B --method moe-lora", "has none"),
        ("Qwen3-8B --method lora --lora-targets qproj", "did you mean q_proj"),
        ("Qwen3-8B --gpu H1000", "did you mean H100"),
        ("Qwen3-8B --fit", "Name the card"),
        ("Qwen-8B", "did you mean Qwen3-8B"),
        ("1e999", "A size must be"),
    ],
)
def test_nonsense_is_refused(cli, words, message):
    status, out, err = cli("plan", *words.split())
    assert (status, out) == (2, "") and message in err


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "vit"},
        {"model_type": "bert"},
        {"model_type": "t5"},
        {"model_type": "zzz"},
        {"a": 1},
        {"model_type": "llama", "hidden_size": -1},
    ],
)
def test_what_is_no_language_model_is_refused(config):
    with pytest.raises(labkit.UserError):
        labkit.plan(config)


def test_a_config_saved_on_windows_needs_no_torch(tmp_path):
    (tmp_path / "CONFIG.JSON").write_text(
        json.dumps(planner.config_of("Qwen3-8B"), indent=1), encoding="utf-8-sig", newline="\r\n"
    )
    code = f"import sys, labkit.cli; labkit.cli.main(['plan', {str(tmp_path)!r}]); assert not {{'torch', 'numpy'}} & set(sys.modules)"
    assert "8,190,735,360" in command(sys.executable, "-c", code).stdout
