"""The planner's page, in real browsers."""

import itertools
import json
import re
import shlex
import urllib.parse

import pytest

import labkit
from labkit import labs
from labkit.widgets import fields, page
from tests.support import eventually
from tests.support.browsers import browsing, in_chromium, in_firefox

slow = pytest.mark.slow
PHONE = {"width": 375, "height": 740}

GRID = [
    {"model": model, "gpu": gpu, "gpus": gpus, "strategy": strategy, "method": method}
    for (model, gpu, gpus), strategy, method in itertools.product(
        [("Qwen3-8B", "L4", 2), ("Llama-3.1-70B", "H100", 16), ("Qwen3-30B-A3B", "80GB", 8), ("Gemma-3-4B", "T4", 4)],
        ["ddp", "zero2", "fsdp2", "hsdp"],
        ["full", "lora", "qlora"],
    )
] + [
    {"model": "Llama-3.1-405B", "gpus": 512, "strategy": "zero1", "tp_size": 8, "pp_size": 16, "grad_accum": 64},
    {"model": "Llama-3.1-8B", "gpus": 16, "cp_size": 8, "seq_len": 131072, "total_tokens": "400M", "price": 3},
    {"model": "Mixtral-8x7B", "strategy": "ddp", "ep_size": 8, "precision": "bf16", "checkpointing": "false"},
    {"model": "Qwen3-8B", "objective": "dpo", "batch": 2},
    {"model": "Qwen3-8B", "objective": "dpo", "reference": "precomputed", "strategy": "zero3"},
    {"model": "Qwen3-8B", "objective": "grpo", "method": "lora", "batch": 4, "completion_length": 1536},
]


READ_PLAN = """async hash => {
    await new Promise(done => { addEventListener("hashchange", done); location.hash = hash });
    const download = document.querySelector("#planner-download");
    download.onclick = event => event.preventDefault();
    download.click();
    return {
        saved: await (await fetch(download.href)).text(),
        shown: document.querySelector(".answers").innerText,
        commands: [...document.querySelectorAll(".command code")].map(code => code.innerText),
    };
}"""


@slow
@pytest.mark.parametrize("browser", [in_chromium, in_firefox])
def test_the_pages_planner_equals_the_command(browser, site, cli):
    with browser(site, "planner.html") as evaluate:
        eventually(lambda: evaluate("() => !document.querySelector('fieldset').disabled"))
        for settings in GRID:
            on_page = evaluate(READ_PLAN, urllib.parse.urlencode(settings))
            words = []
            for name, value in (fields.FIRST_OPTIONS | settings).items():
                flag = name.replace("total_", "").replace("_", "-")
                words += [f"--no-{flag}"] if value == "false" else [value] if name == "model" else [f"--{flag}", value]
            words.insert(0, words.pop(words.index(settings["model"])))
            printed = json.loads(cli("plan", *words, "--json")[1])

            wanted = flat(printed)
            for key, value in flat(json.loads(on_page["saved"])).items():
                assert wanted[key] == (pytest.approx(value, rel=1e-9) if isinstance(value, float) else value), settings
            assert f"{printed['needed_bytes'] / 1e9:,.1f} GB" in on_page["shown"]
            lines = dict.fromkeys([*(printed["trial"] or "").splitlines(), *(printed["launch"] or "").splitlines()])
            launch = [line for line in lines if not line.startswith("#")]  # the configs are written once
            assert list(map(shlex.split, on_page["commands"])) == list(map(shlex.split, [printed["command"], *launch]))


def flat(value, path=""):
    if isinstance(value, list):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return {path: value}
    return {key: leaf for name, part in value.items() for key, leaf in flat(part, f"{path}/{name}").items()}


@slow
def test_a_plan_with_a_pasted_config_has_commands_and_is_shared_by_its_link(site, cli):
    from playwright.sync_api import expect

    config = labkit.planner.config_of("Qwen3-8B") | {"num_hidden_layers": 7}
    with browsing(site, viewport=PHONE) as (tab, address):
        tab.goto(f"{address}/planner.html")
        answers = tab.locator(".answers")
        expect(tab.get_by_label("GPUs", exact=True)).to_be_enabled()
        tab.get_by_label("GPUs, as a slider").press("ArrowRight")
        expect(answers).to_contain_text("--gpus 16")
        expect(tab.get_by_label("Network")).to_be_visible()
        tab.get_by_label("Model", exact=True).select_option(fields.OWN)
        for text, said in [("owner/name", "does not ask the Hub"), ('{"model_type": "gpt2"}', "install labkit")]:
            tab.get_by_label("My model").fill(text)
            expect(answers).to_contain_text(said)
        tab.get_by_label("My model").fill("\ufeff" + json.dumps(config, indent=2).replace("\n", "\r\n"))
        tab.get_by_label("Length", exact=True).fill("3,000")
        tab.wait_for_url(re.compile("seq_len=3%2C000"))
        plan = labkit.plan(config, gpus=16, gpu="H100", strategy="fsdp2", seq_len=3000)
        expect(answers).to_contain_text(f"{plan.needed_bytes / 1e9:.1f} of 85.5 GB")
        assert tab.evaluate("document.documentElement.scrollWidth") <= 375
        command, _, launch = map(shlex.split, tab.locator(".command code").all_inner_texts())
        assert json.loads(cli(*command[1:], "--json")[1])["needed_bytes"] == plan.needed_bytes
        assert "YOUR_MODEL" in launch

        link, before = tab.url, answers.inner_html()
        tab.goto("about:blank")
        tab.goto(link)
        expect(tab.get_by_label("Length", exact=True)).to_be_enabled()
        assert answers.inner_html() == before

        tab.goto(f"{address}/planner.html#model=my own&own_model=<img src=x>&gpu=H9000&colour=red")
        expect(answers).to_contain_text("<img src=x>")
        expect(tab.get_by_role("status")).to_contain_text("gpu=H9000, colour=red")


def redrawn(**changes):
    values = fields.values_of(labkit.plan(fields.FIRST_MODEL, **fields.FIRST_OPTIONS)) | changes
    texts = {name: json.dumps(value) if isinstance(value, int) else value for name, value in values.items()}
    return json.loads(page.redraw(json.dumps(texts)))


@pytest.mark.parametrize("text", ["", "2.5", "many", "1e3"])
def test_a_count_that_is_no_whole_number_is_refused_unless_it_is_hidden(text):
    assert "“GPUs” must be a whole number" in redrawn(gpus=text)["answers"]
    assert redrawn(lora_rank=text) == redrawn()


@slow
def test_links_within_the_page_keep_the_plan_in_the_address(site):
    from playwright.sync_api import expect

    with browsing(site, viewport={"width": 1300, "height": 500}) as (tab, address):
        link = f"{address}/planner.html#model=Qwen3-32B&gpus=16"
        tab.goto(link)
        tab.add_style_tag(content="html { scroll-behavior: auto }")  # with no animation
        for _ in ("while Python loads", "after it has loaded"):
            for anchor in ("h1 .headerlink", ".back-to-top", ".skip-to-content"):
                tab.evaluate("scrollTo(0, 400)")
                tab.locator(anchor).evaluate(
                    "a => new Promise(done => { addEventListener('hashchange', done); a.click() })"
                )
                assert tab.evaluate("location.href") == link
                tab.wait_for_function("scrollY < 200")
            expect(tab.get_by_label("GPUs", exact=True)).to_be_enabled()
        tab.reload()
        expect(tab.locator(".answers")).to_contain_text("labkit plan Qwen3-32B --gpus 16")


@slow
def test_a_phone_keeps_the_verdict_in_view_and_marks_a_bad_field(site):
    from playwright.sync_api import expect

    is_on_top = """e => {
        const box = e.getBoundingClientRect();
        return e.contains(document.elementFromPoint(box.left + 20, box.top + 12));
    }"""
    with browsing(site, viewport=PHONE) as (tab, address):
        tab.goto(f"{address}/planner.html")
        tab.get_by_text("More settings").click()
        for label, text, verdict in [
            ("Batch", "128", "No"),
            ("CP size", "4k", "There is no plan"),
            ("CP size", "1", "No"),
        ]:
            box = tab.get_by_label(label, exact=True)
            box.fill(text)
            box.evaluate("e => e.scrollIntoView({block: 'center', behavior: 'instant'})")
            expect(tab.locator(".tile b").first).to_have_text(verdict)
            assert tab.locator(".tiles").evaluate(is_on_top) and box.evaluate(is_on_top)
            is_bad = text == "4k"
            expect(tab.locator("[aria-invalid=true]")).to_have_count(int(is_bad))
            assert not is_bad or box.evaluate("e => getComputedStyle(e).outlineColor") == "rgb(213, 94, 0)"


@slow
def test_a_set_up_that_fits_is_one_click_away_and_back_returns(site):
    from playwright.sync_api import expect

    with browsing(site) as (tab, address):
        tab.goto(f"{address}/planner.html#model=Llama-3.1-70B&gpus=8&strategy=ddp&offload=true")  # offload is hidden
        tab.get_by_role("button", name="32 GPUs, fsdp2").click()
        expect(tab.locator(".tile b").first).to_have_text("Yes")
        assert "gpus=32&strategy=fsdp2" in tab.evaluate("location.hash") and "offload" not in tab.evaluate(
            "location.hash"
        )
        tab.go_back()
        expect(tab.locator(".tile b").first).to_have_text("No")
        expect(tab.get_by_label("GPUs", exact=True)).to_have_value("8")


@slow
@pytest.mark.parametrize(
    ("lab", "command"),
    [
        ("memory_planner", "labkit plan Qwen3-8B --gpus 8 --gpu 80GB --strategy fsdp2"),
        ("speed_and_cost", "--gpu H100 --strategy fsdp2 --seq-len 4096 --tokens 500000000 --price 3.0"),
        ("capstone", "--price 1.3 --cp-size 4"),
    ],
)
def test_a_labs_sliders_link_to_the_same_plan(lab, command, site):
    from playwright.sync_api import expect

    with browsing(site) as (tab, address):
        tab.goto(f"{address}/labs/{labs.find(lab).name}.html")
        tab.get_by_role("link", name="in the live planner").click()
        expect(tab.locator(".command code").first).to_contain_text(command)
        expect(tab.get_by_role("status")).to_be_hidden()
