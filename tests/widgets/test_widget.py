"""The sliders, without a browser. test_browser.py moves them in JupyterLab."""

import html
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import labkit
from labkit import planner
from labkit.cli import parser_of
from labkit.planner import setups
from labkit.widgets import MemoryPlanner, answers, fields


def shown(widget, **values):
    for name, value in values.items():
        widget.controls[name].value = value
    return html.unescape(re.sub("<[^>]+>", " ", widget.picture.value))


def test_it_explains_nonsense_and_leaves_a_picture():
    widget = MemoryPlanner()
    shown(widget, method="lora", lora_targets="<b>")
    assert "has no matrix &lt;b&gt;" in widget.picture.value and "It fits" not in widget.picture.value
    assert widget._repr_mimebundle_()["image/png"].startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "options",
    [
        {"gpus": 3, "gpu": "a100", "seq_len": 3001, "mean_length": 700, "tokens": "1.5B", "price": 1.25},
        {"gpus": 16, "gpu": "T4", "strategy": "hsdp", "shard_size": 4, "network_gbps": 25.0, "host_memory": "64GB"},
        {"gpus": 1, "gpu": "20GiB", "strategy": "ddp", "method": "qlora", "lora_targets": "q_proj", "packing": True},
    ],
)
def test_it_starts_at_the_plan_that_it_is_given(options):
    options = {"strategy": "fsdp2"} | options
    ours, theirs = MemoryPlanner("Qwen3-8B", **options).plan, labkit.plan("Qwen3-8B", **options)
    assert ours.setup.but(gpu=options["gpu"]) == theirs.setup and ours.step_seconds == theirs.step_seconds


def test_a_control_that_does_not_apply_blocks_nothing():
    widget = MemoryPlanner("Mixtral-8x7B", strategy="hsdp", method="lora", offload=True)
    assert "“HSDP group” 3 does not divide" in shown(widget, shard_size=3)
    assert "“Expert group” (under More settings) 3 does not divide" in shown(widget, strategy="ddp", ep_size=3)
    assert "There is no plan" not in shown(widget, lora_targets="nothing", method="full", model="Llama-3.2-3B")
    assert widget.plan.layout == labkit.Layout.preset("ddp", 8)


def test_the_verdict_and_both_charts_give_one_figure():
    widget = MemoryPlanner()
    marked = re.findall(r'class="figure marked">([\d.]+) GB', widget.picture.value)
    assert len(marked) >= 2 and set(marked) == {f"{widget.plan.needed_bytes / 1e9:.1f}"}


def test_a_model_of_ones_own(tmp_path):
    config = json.dumps(planner.config_of("Phi-4"))
    (tmp_path / "config.json").write_text(config)
    widget = MemoryPlanner()
    assert "Type your model" in shown(widget, model=fields.OWN)
    for text in (config, f'"{tmp_path}"', "microsoft/phi-4"):
        assert "It fits" in shown(widget, own_model=text)
        assert widget.plan.total_params == planner.load_shape("Phi-4").total_params
    assert "not valid JSON" in shown(widget, own_model=config[:-5])


@pytest.mark.parametrize(("text", "price"), [("2,5", 2.5), ("0,125", 0.125), ("1,200", 1200), (" 3 ", 3), ("", None)])
def test_a_price_as_people_write_it(text, price):
    widget = MemoryPlanner()
    shown(widget, price=text)
    assert widget.plan.setup.price == price


def values_of(field):
    if field.choices:
        return st.sampled_from(field.choices)
    if field.stops:
        return st.sampled_from([-1, 0, 1, 2, 3, 16, 5000, 10**9])
    return (
        st.booleans() if field.is_switch else st.sampled_from(["", "0", "7B", "100", "-1", "nan", "<i>", "{", "1e999"])
    )


FIRST = fields.values_of(labkit.plan(fields.FIRST_MODEL, **fields.FIRST_OPTIONS))


@given(st.lists(st.sampled_from(fields.FIELDS).flatmap(lambda f: st.tuples(st.just(f.name), values_of(f))), max_size=6))
def test_any_values_give_a_plan_or_a_sentence_in_the_controls_words(changes):
    held = FIRST | dict(changes)
    outcome = fields.outcome_of(held, fields.typed_shape)
    assert "<i>" not in answers.of(outcome)
    if outcome.plan is None:
        assert outcome.problem and not any(
            field.name in outcome.problem for field in fields.FIELDS if "_" in field.name
        )
    else:
        assert outcome.plan.setup.batch == held["batch"]


def test_every_option_of_the_planner_has_a_control_and_a_flag():
    assert MemoryPlanner().controls.keys() >= setups.OPTIONS.keys()
    assert vars(parser_of("plan").parse_args(["7B"])).keys() >= setups.OPTIONS.keys()
