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
from labkit.widgets import MemoryPlanner, answers, fields, page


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


PRICES = {"2,5": 2.5, "0,125": 0.125, "1,200": 1200, "10,000": 10_000, "¥1,200.50": 1200.5, " 3 ": 3, "": None}
PRICES |= dict.fromkeys(
    ["$2.50", "US$2.50", "R$ 2,50", "2,50 €", "£ 2.50", "2.50 USD", "eur 2.5", "$2.50/hr", "2.5 per hour"], 2.5
)


@pytest.mark.parametrize(("text", "price"), PRICES.items())
def test_a_price_as_people_write_it(text, price):
    widget = MemoryPlanner()
    assert "There is no plan" not in shown(widget, price=text)
    assert widget.plan.setup.price == price


@pytest.mark.parametrize("text", ["$", "2$50", "$2/min", "-$2", "$2-3", "2k", "1.200,50", "1,20,000"])
def test_a_price_that_could_be_misread_is_refused(text):
    assert f"“Price” must be a number from 0 to 1,000,000,000, written like 2.50 or 1200, not {text!r}" in shown(
        MemoryPlanner(), price=text
    )


def test_the_command_reads_a_price_too(cli):
    out = cli("plan", "Qwen3-8B", "--gpu", "H100", "--strategy", "fsdp2", "--price", "$2.50", "--json")[1]
    assert json.loads(out)["options"]["price"] == 2.5


@given(st.integers(1, 10**8))
def test_commas_between_thousands_change_no_number(number):
    assert fields.outcome_of(FIRST | {"seq_len": f"{number:,}"}, fields.typed_shape).plan.setup.seq_len == number


def marked(widget):
    return [name for name, row in widget._rows.items() if "at-fault" in row._dom_classes]


@pytest.mark.parametrize("text", ["4k", "2.5", "2,5", "1e3", "-1", "", " 16 ", "10,000"])
@pytest.mark.parametrize("name", ["gpus", "seq_len"])
def test_the_widget_reads_a_number_as_the_page_does(name, text):
    widget = MemoryPlanner()
    shown(widget, **{name: text})
    on_page = json.loads(page.redraw(json.dumps(FIRST | {name: text})))
    assert widget.picture.value == on_page["answers"]
    assert marked(widget) == on_page["at_fault"] == ([] if text in (" 16 ", "10,000") else [name])


@pytest.mark.parametrize(
    ("values", "names"),
    [
        ({"gpus": "x", "price": "y", "lora_rank": "hidden"}, ["gpus", "price"]),
        ({"model": fields.OWN, "own_model": "{"}, ["own_model"]),
        ({"gpu": fields.OWN, "own_gpu": "big"}, ["own_gpu"]),
        ({"tp_size": 3}, ["tp_size"]),
        ({"mean_length": "9999"}, ["seq_len", "mean_length"]),
        ({"method": "lora", "lora_targets": "nothing"}, ["lora_targets"]),
    ],
)
def test_the_controls_at_fault_are_marked_until_they_are_corrected(values, names):
    widget = MemoryPlanner()
    before = {name: widget.controls[name].value for name in values}
    shown(widget, **values)
    assert marked(widget) == names
    shown(widget, **before)
    assert marked(widget) == []


@pytest.mark.parametrize(
    ("model", "values", "flags"),
    [
        ("Qwen3-8B", {"gpus": 1}, ["--gpu", "H100"]),
        ("Qwen3-32B", {"gpus": 2, "gpu": "24GB", "method": "qlora"}, ["--gpu", "24GB", "--method", "qlora"]),
        ("Llama-3.1-70B", {}, ["--gpu", "H100", "--gpus", 64]),  # Nothing fits on 8.
        (
            "Llama-3.1-8B",
            {"seq_len": 131072, "batch": 2},
            ["--gpu", "H100", "--seq-len", 131072, "--batch", 2],
        ),
    ],
)
def test_the_offers_are_those_of_fit_and_a_click_gives_that_plan(model, values, flags, cli):
    wanted = json.loads(cli("plan", model, "--fit", *flags, "--json")[1])["plans"]
    assert len(wanted) >= 2
    for index, plan in enumerate(wanted):
        widget = MemoryPlanner(model)
        shown(widget, strategy="ddp", offload=True, reshard=False, shard_size=5, **values)  # DDP hides these three
        buttons = [button for button in widget.offers.children[1:] if button.description[0].isdigit()]
        assert len(buttons) == len(wanted)
        buttons[index].click()
        assert (
            widget.plan.needed_bytes == plan["needed_bytes"]
            and widget.plan.layout.world_size == plan["options"]["gpus"]
        )
        assert "It fits" in shown(widget) and widget.offers.children == ()


def test_the_first_offer_is_the_verdicts_advice_and_the_others_say_what_they_change():
    widget = MemoryPlanner("Qwen3-8B", gpus=1, gpu="T4")
    shown(widget, lora_rank=256)  # It is hidden, and the advice is for the default rank.
    _, advised, pipeline, *_ = widget.offers.children
    assert re.fullmatch(r"16 GPUs, ddp, TP 8, PP 2, 16 passes: .* \(labkit has no launch\)", pipeline.description)
    advised.click()
    assert advised.description == f"Use QLoRA: {widget.plan.needed_bytes / 1e9:.1f} GB" and widget.plan.fits
    assert widget._more.selected_index == 0


def test_nothing_is_offered_where_nothing_would_help():
    (sentence,) = MemoryPlanner("Llama-3.1-405B", gpu="1GB").offers.children
    assert "No other strategy" in sentence.value
    too_long = MemoryPlanner("Qwen3-8B", seq_len=131072)
    assert too_long.offers.children == () and "Too long" in shown(too_long)


def test_a_count_of_tokens_that_could_be_misread_is_refused():
    assert "not '500.000'" in shown(MemoryPlanner(), total_tokens="500.000")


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
