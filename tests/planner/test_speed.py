"""The time model: its error on published runs, and the ways in which it must move."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import labkit
from benchmarks import calibration
from labkit import planner
from labkit.finetune.data import workload
from labkit.planner import cards, speed
from labkit.planner.efficiency import Efficiency
from labkit.planner.setups import OPTIONS as DECLARED
from tests.support import ROOT, shared


def plan(model="Qwen3-8B", **options):
    return labkit.plan(model, **{"gpus": 8, "gpu": "H100", "strategy": "fsdp2"} | options)


@pytest.mark.slow
def test_the_constants_are_the_fit_and_hold_on_models_that_it_has_not_seen():
    runs = calibration.read(shared("gpu_speeds.csv"), shared("speed_models"))
    fitted = calibration.fit(runs)
    for name in calibration.FITTED:
        assert getattr(Efficiency(), name) == pytest.approx(getattr(fitted, name), rel=0.04), name
    errors = np.concatenate(list(calibration.left_out(runs).values()))
    median, ninetieth, _ = calibration.percentiles(errors)
    assert len(errors) == 95 and median < 6 and ninetieth < 15
    assert np.mean(np.abs(errors) < math.log(speed.MEASURED_SPREAD)) >= 0.9


def test_the_runs_that_the_package_holds_are_estimated_well():
    errors = sorted(abs(plan.tokens_per_second / measured - 1) for plan, measured in planner.published_speeds())
    assert errors[len(errors) // 2] < 0.06


def test_the_docs_list_every_constant():
    page = (ROOT / "docs/speed.md").read_text()
    for name, value in vars(Efficiency()).items():
        (row,) = [line for line in page.splitlines() if line.startswith(f"| `{name.removesuffix('_since_hopper')}` |")]
        assert any(f"{value * scale:g}" in row.split("|")[2] for scale in (1, 1e3, 1e6, 1e-9)), name


OPTIONS = st.fixed_dictionaries(
    {
        name: st.sampled_from(DECLARED[name].kind.choices)
        for name in ("strategy", "method", "precision", "optimizer", "expert_layout")
    }
    | {name: st.booleans() for name in ("checkpointing", "reshard", "offload", "packing")}
    | {
        "model": st.sampled_from(["Qwen3-8B", "Qwen3-30B-A3B", "Gemma-2-9B", "DeepSeek-V2-Lite", "tiny", "3B"]),
        "gpu": st.sampled_from(list(cards.CARDS)),
        "gpus": st.sampled_from([1, 2, 3, 8, 12, 16, 23, 256]),
        "ep_size": st.sampled_from([1, 1, 1, 4]),
        "batch": st.integers(1, 16),
        "seq_len": st.integers(1, 40000),
        "grad_accum": st.integers(1, 8),
        "network_gbps": st.floats(1, 4000),
    }
)


@pytest.mark.slow
@settings(max_examples=120, deadline=None)
@given(OPTIONS)
def test_any_plan_adds_up_and_moves_the_right_way(options):
    try:
        found = plan(**options, tokens="1B", price=2)
    except labkit.UserError:
        assume(False)
    setup, step = found.setup, found.step_seconds
    assert sum(found.time_breakdown.values()) == pytest.approx(step) and min(found.time_breakdown.values()) >= 0
    assert found.bottleneck in found.time_breakdown and 0 < found.mfu < 1
    assert found.tokens_per_second == pytest.approx(setup.gpus * setup.tokens * setup.grad_accum / step)
    assert found.cost == pytest.approx(1e9 / found.tokens_per_second / 3600 * setup.gpus * 2)
    data = json.loads(json.dumps(found.to_dict(), allow_nan=False))
    assert all(low < data[name] < high for name, (low, high) in data["ranges"].items())
    assert labkit.plan(options["model"], **data["options"]).cost == found.cost and repr(found)

    slack = 1 + 1e-9
    assert found.but(network_gbps=2 * setup.network_gbps).step_seconds <= step * slack
    assert found.but(checkpointing=False).step_seconds <= step * slack
    assert step <= found.but(batch=2 * setup.batch).step_seconds * slack <= 2 * step * slack**2


def test_the_network_matters_only_between_nodes_and_hsdp_spares_it():
    assert plan(network_gbps=1).step_seconds == plan().step_seconds
    slow = {"gpus": 16, "network_gbps": 100, "grad_accum": 8, "batch": 2}
    assert plan(**slow).bottleneck == "all-gather"
    # Nothing can be faster than its bytes on that link.
    assert (
        plan(**slow).step_seconds > plan(**slow).traffic_bytes / 12.5e9 > 2 * plan(**slow, strategy="hsdp").step_seconds
    )
    assert "3,200 Gb/s" in repr(plan(gpus=16)) and "Gb/s" not in repr(plan(**slow))


def test_each_kind_of_communication_is_named():
    def kinds(model="Qwen3-8B", **options):
        return plan(model, **options).to_dict()["communication_seconds"]

    assert kinds(gpus=1) == {}
    assert kinds(strategy="ddp").keys() == {"all-reduce"} and kinds(strategy="ddp")["all-reduce"]["hidden"] > 0
    assert kinds(strategy="hsdp", offload=True).keys() == {"all-gather", "reduce-scatter", "all-reduce", "offload"}
    assert kinds("Mixtral-8x7B", strategy="ddp", ep_size=8)["all-to-all"]["hidden"] == 0
    assert plan(offload=True).bottleneck == "optimizer"
    assert plan("tiny", gpus=1, checkpointing=False).bottleneck == "starting kernels"


def test_a_bare_size_of_memory_gets_no_time_and_says_why(cli):
    words = ["plan", "Qwen3-8B", "--gpu", "24GB", "--strategy", "ddp", "--tokens", "1M", "--price", 1]
    data = json.loads(cli(*words, "--json")[1])
    assert {data[name] for name in ("step_seconds", "tokens_per_second", "mfu", "hours", "cost")} == {None}
    assert "says nothing of speed" in data["speed_notes"][0] and "says nothing of speed" in cli(*words)[1]
    status, _, error = cli(*words, "--fit", "--rank-by", "time")
    assert status == 2 and "name the card" in error


@pytest.mark.parametrize(("rank_by", "figure"), [("time", "hours"), ("cost", "cost")])
def test_fit_ranks_by_time_or_cost(rank_by, figure, cli):
    words = [
        "plan",
        "Qwen3-8B",
        "--gpu",
        "A100",
        "--tokens",
        "1B",
        "--price",
        2,
        "--fit",
        "--rank-by",
        rank_by,
        "--json",
    ]
    few, everything = (json.loads(cli(*words, *more)[1])["plans"] for more in ([], ["--all"]))
    assert few[0] == everything[0] and not few[0]["options"]["checkpointing"]
    for plans in (few, everything):
        assert [p[figure] for p in plans] == pytest.approx(sorted(p[figure] for p in plans))
    assert all(p["options"]["checkpointing"] for p in json.loads(cli(*words, "--checkpointing")[1])["plans"])
    assert json.loads(cli(*few[0]["command"].split()[1:], "--json")[1])["cost"] == few[0]["cost"]


@given(st.integers(1, 10**15))
def test_token_counts_as_people_write_them(count):
    token_count = DECLARED["total_tokens"].check
    assert token_count(count) == token_count(f"{count:,}") == token_count(f" {count:_} ") == count
    assert token_count(f"{count % 1000 + 1}M") == token_count(f"{count % 1000 + 1}e6") == (count % 1000 + 1) * 10**6


@pytest.mark.parametrize(
    "words",
    ["--tokens 0", "--tokens 1,5B", "--tokens 1e99", "--price -1", "--price nan", "--network-gbps 0", "--epochs 2",
     "--mean-length 9999", "--rank-by time", "--dataset absent.jsonl", "--dataset builtin --tokens 1M"],
)  # fmt: skip
def test_bad_input_is_one_sentence(words, cli):
    status, out, error = cli("plan", "Qwen3-8B", "--gpu", "H100", *words.split())
    assert (status, out) == (2, "") and "Traceback" not in error


def test_a_dataset_gives_the_tokens_that_are_computed_on(tmp_path):
    path = tmp_path / "chats.jsonl"
    path.write_text("".join(json.dumps({"prompt": f"Say {i}.", "completion": "so " * 20}) + "\n" for i in range(50)))
    found = plan("tiny", dataset=path, epochs=3)
    assert (found.setup.mean_length, found.setup.total_tokens) == (128, 3 * 50 * 128)
    assert found.peak_bytes == plan("tiny").peak_bytes and "guess" not in repr(found)
    assert found.hours * 3600 == pytest.approx(3 * 50 / 8 * found.step_seconds)
    assert "guess" in repr(plan("7B", dataset=path))


def test_a_dataset_is_read_with_the_trainers_flags(tmp_path, cli):
    (tmp_path / "own.csv").write_text("a,b\nOne?,Yes.\nTwo?,\n")
    words = ["--dataset", tmp_path / "own.csv", "--prompt-column", "a", "--completion-column", "b", "--skip-bad-rows"]
    assert "1 bad row is" in " ".join(cli("plan", "7B", "--gpu", "L4", *words)[1].split())


def test_enough_tokens_hide_all_of_fsdps_communication():
    found = plan(seq_len=4096, batch=8).to_dict()
    assert all(kind["exposed"] == 0 < kind["hidden"] for kind in found["communication_seconds"].values())
    assert found["time_breakdown"]["contention"] > 0


@given(st.lists(st.integers(1, 700), min_size=1, max_size=60), st.integers(1, 8))
def test_padding_lies_between_the_rows_and_the_limit(lengths, batch):
    assert min(lengths) <= workload.of_lengths(lengths, batch, 700).mean_length <= 700
    assert workload.of_lengths(lengths, 1, 700).mean_length >= round(workload.of_lengths(lengths, 1, 700).mean_tokens)


@pytest.mark.parametrize(
    ("device", "gibibytes", "card"),
    [
        ("NVIDIA H100 80GB HBM3", 79.2, "H100"),
        ("NVIDIA A100-SXM4-40GB", 39.4, "A100-40GB"),
        ("NVIDIA A100-SXM4-80GB", 79.1, "A100-80GB"),
        ("NVIDIA GeForce RTX 4090", 23.6, "RTX-4090"),
        ("NVIDIA RTX A6000", 47.5, "A6000"),
        ("Tesla T4", 14.7, "T4"),
        ("NVIDIA H100 PCIe", 79.2, None),
        ("NVIDIA A100-SXM4-80GB MIG 3g.40gb", 39.3, None),
        ("NVIDIA L40", 44.5, None),
    ],
)
def test_a_card_is_known_by_cudas_name_for_it(device, gibibytes, card):
    assert cards.recognise(device, gibibytes * 2**30) == card


def test_a_report_puts_the_measured_speed_beside_the_estimate(monkeypatch):
    from labkit.finetune.training import report
    from labkit.finetune.training.trl_config import TrlConfig

    monkeypatch.setattr(report.torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(report.machine, "hardware", lambda: {"gpus": [{"name": "NVIDIA L4", "memory_bytes": 23.6e9}]})
    config = TrlConfig(batch=2, precision="mixed", checkpointing=True)
    outcome = SimpleNamespace(
        model_config=planner.config_of("SmolLM2-135M"), has_unplanned_weights=False, tokens_per_second=900
    )
    found = report._speed(config, [64] * 10, outcome)
    padded = labkit.plan("SmolLM2-135M", gpu="L4", batch=2, seq_len=128).tokens_per_second
    assert found["measured_tokens_per_second"] == 900
    assert found["range"][0] < found["estimated_tokens_per_second"] == pytest.approx(padded / 2)
