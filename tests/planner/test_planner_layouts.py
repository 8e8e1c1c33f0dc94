"""Tensor, pipeline and context parallelism in the planner: its arithmetic, its search, and the order of measured layouts."""

import itertools
import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import labkit
from benchmarks import calibration
from labkit import labs, planner
from labkit.planner import commands, sources, stages
from labkit.planner.efficiency import Efficiency
from tests.support import shared

SIZES = st.sampled_from([1, 2, 3, 4, 32])


@given(
    st.sampled_from([*sources.presets(), "7B"]),
    st.tuples(SIZES, SIZES, SIZES, SIZES),
    st.sampled_from(["ddp", "zero1", "zero3", "fsdp1", "fsdp2"]),
    st.sampled_from(["full", "lora", "qlora"]),
    st.sampled_from([1, 2, 64]),
)
def test_any_layout_whose_sizes_divide_gets_a_time(model, sizes, strategy, method, passes):
    _, tp, pp, cp = sizes
    options = {"gpus": int(np.prod(sizes)), "tp_size": tp, "pp_size": pp, "cp_size": cp, "grad_accum": passes}
    plan = labkit.plan(model, gpu="H100", strategy=strategy, method=method, **options)
    assert 0 < plan.mfu < 1 and plan.step_seconds == pytest.approx(sum(plan.time_breakdown.values()))
    assert sum(plan.stage_layers) == plan.shape.depth and len(plan.stage_layers) == pp
    assert sum(sum(links.values()) for links in plan.traffic_by_axis.values()) == pytest.approx(
        plan.traffic_bytes, abs=9
    )
    assert labkit.plan(model, **json.loads(json.dumps(plan.to_dict()))["options"]).peak_bytes == plan.peak_bytes
    assert plan.label in repr(plan)


@given(st.sampled_from(["Qwen3-8B", "Llama-3.2-3B", "Mixtral-8x7B", "DeepSeek-V2-Lite"]), st.integers(1, 9))
def test_the_ranks_hold_the_model_once(model, pp):
    shape = planner.load_shape(model)
    parts = stages.of(shape, planner.Setup(gpus=2 * pp, tp_size=2, pp_size=pp))
    second_copy = shape.embedding_params if shape.tied and pp > 1 else 0
    held = sum(2 * stage.count * stage.shape.total_params for stage in parts)
    assert held == pytest.approx(shape.total_params + second_copy, rel=0.002)  # norms and routers are on both


def test_the_stages_balance_the_head():
    assert labkit.plan("Llama-3.2-3B", gpus=4, pp_size=4).stage_layers == [8, 8, 8, 4]


def test_the_bubble_is_that_of_the_simulated_clock():
    config = planner.config_of("Llama-2-70B") | {"vocab_size": 8}  # so that the stages are even
    plan = labkit.plan(config, gpus=8, pp_size=8, grad_accum=12, gpu="H100")
    schedules = labs.find("pipeline_parallel").module("checks.schedules")
    ticks = schedules.ticks_of([schedules.order_of_1f1b(s, 8, 12) for s in range(8)], [1] * 8)
    in_passes = plan.step_seconds - plan.time_breakdown["optimizer"]
    assert plan.bubble == pytest.approx(1 - 36 / ticks)
    assert plan.time_breakdown["pipeline bubble"] / in_passes == pytest.approx(plan.bubble, rel=0.02)


def test_traffic_is_told_by_axis_and_link():
    plan = labkit.plan(
        "Llama-3.1-70B", gpus=64, strategy="zero1", tp_size=4, pp_size=4, sequence_parallel=True, checkpointing=False
    )
    residual = 2048 * 8192 * 2
    assert plan.fullest_stage > 0 or plan.traffic_by_axis["pipeline"] == {"between nodes": residual // 4}
    assert {axis: list(links) for axis, links in plan.traffic_by_axis.items()} == {
        "data": ["between nodes"],
        "tensor": ["within a node"],
        "pipeline": ["between nodes"],
    }
    in_layers = plan.stage_layers[plan.fullest_stage] * 4 * 1.5 * residual
    assert plan.traffic_by_axis["tensor"]["within a node"] == pytest.approx(in_layers, rel=0.02)
    assert "spans nodes" in planner.verdict(labkit.plan("Llama-2-7B", gpus=16, tp_size=16))


@pytest.mark.parametrize(
    ("options", "lab"),
    [({"pp_size": 2}, 14), ({"cp_size": 2}, 15), ({"tp_size": 2, "sequence_parallel": True}, 13), ({"tp_size": 2}, 13)],
)
def test_a_layout_with_no_launch_points_to_its_lab(options, lab):
    plan = labkit.plan("Qwen3-8B", gpus=8, gpu="B300", **options)
    written = re.search(r"%%writefile (train_\w+\.py)", labs.find(str(lab)).source.read_text())[1]
    assert plan.is_approved and f"start from {written}" in planner.verdict(plan)
    assert commands.for_shell(plan) == f"# No launch command: {plan.no_launch}."


def test_a_tied_vocabulary_that_does_not_divide_has_no_launch():
    config = planner.config_of("Llama-3.2-3B") | {"vocab_size": 128_257}
    assert "tied vocabulary" in labkit.plan(config, gpus=4, strategy="fsdp2", tp_size=2).no_launch
    assert labkit.plan(config, gpus=2, tp_size=2).no_launch is None


def fit(cli, *words):
    return json.loads(cli("plan", *words, "--fit", "--json")[1])


def test_fit_splits_a_sequence_that_fits_no_other_way(cli):
    found = fit(cli, "Llama-3.1-70B", "--gpus", 64, "--gpu", "H100", "--seq-len", 131072, "--all")
    assert (
        found["plans"]
        and all(p["options"]["cp_size"] > 1 for p in found["plans"])
        and "train_context.py" in found["launch"]
    )


def test_fit_keeps_the_tokens_of_a_step_and_prefers_a_pipeline_on_a_slow_network():
    asked = labkit.plan("Llama-3.1-70B", gpus=32, gpu="H100", strategy="fsdp2", grad_accum=4, network_gbps=50)
    found = planner.fit(asked, rank_by="time")
    assert found[0].layout.pp_size > 1
    assert all(p.setup.tokens_per_step == p.layout.world_size * 4 * 2048 for p in found)
    assert all(a.tokens_per_second >= b.tokens_per_second for a, b in itertools.pairwise(found))


def test_fit_launches_the_first_that_labkit_can(cli):
    found = fit(cli, "Llama-3.1-70B", "--gpus", 32, "--gpu", "H100", "--network-gbps", 50, "--rank-by", "time")
    assert found["plans"][0]["no_launch"] and "labkit can launch" in found["launch"] and "sbatch" in found["launch"]


def test_fit_keeps_to_a_layout_that_is_given(cli):
    found = fit(cli, "Qwen3-8B", "--gpu", "H100", "--tp-size", 2, "--all")
    assert {(p["options"]["tp_size"], p["options"]["pp_size"]) for p in found["plans"]} == {(2, 1)}
    assert "tp.yaml" in found["launch"]


@pytest.mark.parametrize("others", [[], ["sequence_parallel=true"]])
def test_the_order_of_measured_layouts(others):
    common = ["gpu=H100", "seq_len=4096", "checkpointing=false", *others]
    runs = calibration.read(shared("layout_speeds.csv"), shared("speed_models"), common)
    correlation, best_of_three = calibration.ordering(runs, calibration.log_errors(runs, Efficiency()))
    assert len(runs) == 663 and correlation >= 0.65 and best_of_three >= 0.93


def test_an_absurd_pipeline_is_refused_at_once():
    with pytest.raises(labkit.UserError, match="from 1 to 1,024"):
        labkit.plan("7B", gpus=10**8, pp_size=10**8)


@pytest.mark.parametrize(
    ("own_tokens", "gbps", "is_hidden"), [(8192, 400, True), (2048, 400, False), (8192, 100, False)]
)
def test_a_ring_is_hidden_where_lab_15s_formula_says(own_tokens, gbps, is_hidden):
    """The formula asks for 5,000 tokens on each rank at 400 Gb/s, and for 20,000 at 100 Gb/s."""
    options = {"gpus": 16, "gpu": "H100", "strategy": "fsdp2", "cp_size": 16, "network_gbps": gbps}
    plan = labkit.plan("Qwen3-8B", seq_len=16 * own_tokens, **options)
    assert (plan.time_breakdown["ring send"] == 0) == is_hidden
