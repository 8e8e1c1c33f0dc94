"""The site as `make site` builds it, served under a sub-path, in Chromium."""

import contextlib
import functools
import http.server
import itertools
import json
import os
import re
import shlex
import shutil
import threading
import urllib.parse
import zipfile
from html.parser import HTMLParser

import filelock
import pytest

import labkit
from labkit import labs
from labkit.classroom import build
from labkit.widgets import fields, page
from tests.support import CHROMIUM, CHROMIUM_FLAGS, ROOT, command

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Built once for all of pytest's workers."""
    if not shutil.which("npm"):
        pytest.skip("needs npm")
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    folder = root / "served" / "a-course"
    with filelock.FileLock(root / "site.lock"):
        if not folder.exists():
            command("make", "site", f"SITE={folder}", cwd=ROOT)
    return folder


class Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextlib.contextmanager
def browsing(site, **options):
    """A tab, and the site's address. It fails on a script's error, a missing file or a request to another host."""
    if not CHROMIUM:
        pytest.skip("needs Chromium")
    from playwright.sync_api import expect, sync_playwright

    problems = []
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Quiet, directory=site.parent)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/{site.name}"
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=CHROMIUM, args=CHROMIUM_FLAGS)
            tab = browser.new_page(**options)
            tab.set_default_timeout(120_000)
            expect.set_options(timeout=120_000)
            tab.route(
                lambda url: not url.startswith((address, "blob:")),
                lambda r: (problems.append(r.request.url), r.abort()),
            )
            tab.on("pageerror", lambda error: problems.append(str(error)))
            tab.on("response", lambda response: response.status < 400 or problems.append(response.url))
            try:
                yield tab, address
            finally:
                server.shutdown()
    assert problems == []


class Links(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.ids, self.targets = {"", "top"}, []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        found = dict(attributes)
        self.ids.add(found.get("id"))
        self.targets += [(tag, found[name]) for name in ("href", "src") if found.get(name)]


@slow
def test_every_link_leads_somewhere_and_only_links_leave_the_site(site):
    pages = {path: Links(path.read_text()) for path in site.rglob("*.html")}
    assert len(pages) > len(labs.everything()) + len(list((ROOT / "docs").glob("*.md")))
    for path, links in pages.items():
        for tag, target in links.targets:
            url = urllib.parse.urlsplit(target)
            if url.scheme:
                assert tag == "a", (path, target)
                continue
            file = (path.parent / url.path).resolve() if url.path else path
            assert file.is_file() and file.is_relative_to(site.resolve()), (path, target)
            assert not url.fragment or url.fragment in pages[file].ids, (path, target)


@slow
@pytest.mark.parametrize("lab", labs.everything())
def test_a_labs_page_and_download_have_no_answers(lab, site):
    found = labs.find(lab)
    student = found.notebook.read_bytes()
    assert (site / "notebooks" / f"{found.name}.ipynb").read_bytes() == student

    shown = re.sub(r"<[^>]*>|&\w+;|&#\w+;|\W", "", (site / "labs" / f"{found.name}.html").read_text())
    given = re.sub(r"\W", "", "".join(cell.source for cell in build.without_answers(build.solved(found)).cells))
    answers = re.findall(r"### BEGIN SOLUTION\n(.*?)### END SOLUTION", found.source.read_text(), re.S)
    lines = [re.sub(r"\W", "", line) for answer in answers for line in answer.splitlines()]
    # Lab 05 prints a config on purpose, to show the keys.
    secrets = [line for line in lines if len(line) > 30 and line not in given and not line.startswith("fsdp_")]
    assert secrets and [line for line in secrets if line in shown] == []
    assert re.sub(r"\W", "", found.source.read_text().splitlines()[4]) in shown  # so the page can be searched this way


@slow
def test_the_planners_archive_holds_no_check(site):
    names = zipfile.ZipFile(site / "_static" / "labkit.zip").namelist()
    assert "labkit/planner/step.py" in names and not any("checks" in name for name in names)


@slow
def test_a_folder_of_something_else_is_not_replaced(site, tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    assert "choose another folder" in command("make", "site", f"SITE={tmp_path}", cwd=ROOT, ok=False).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]


@slow
def test_every_page_shows_its_formulas_and_fits_a_phone(site):
    with browsing(site, viewport={"width": 375, "height": 740}, color_scheme="dark") as (tab, address):
        for path in [site / "index.html", *sorted(site.glob("[dl]*/*.html"))]:
            tab.goto(f"{address}/{path.relative_to(site)}")
            if formulas := tab.locator(".math").count():
                tab.evaluate("MathJax.startup.promise")
                assert tab.locator(".math mjx-container").count() == formulas, path
                assert tab.locator("[data-mjx-error], mjx-container [fill=red]").count() == 0, path
            assert tab.evaluate("document.documentElement.scrollWidth") <= 375, path
            prose = tab.evaluate(
                "() => { const a = document.querySelector('article').cloneNode(true);"
                "a.querySelectorAll('pre, code, .math').forEach(e => e.remove()); return a.textContent }"
            )
            assert not re.search(r"\$|\*\*|\| ---", prose), path  # Markdown that was not understood


@slow
def test_one_can_search_turn_the_pages_and_download(site):
    from playwright.sync_api import expect

    with browsing(site, viewport={"width": 1400, "height": 900}) as (tab, address):
        tab.goto(f"{address}/")
        expect(tab.locator("a.card")).to_have_count(len(labs.everything()))
        tab.get_by_placeholder("Search").fill("zigzag")
        tab.keyboard.press("Enter")
        tab.locator("#search-results").get_by_role("link", name="Context parallel").first.click()
        tab.locator("a.next-page").click()
        expect(tab.locator("article h1")).to_contain_text("Capstone")
        tab.locator("a.prev-page").click()
        with tab.expect_download() as download:
            tab.get_by_role("link", name="download the notebook").click()
        assert download.value.path().read_bytes() == labs.find("15").notebook.read_bytes()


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


@slow
def test_the_pages_planner_equals_the_command(site, cli):
    from playwright.sync_api import expect

    with browsing(site) as (tab, address):
        tab.goto(f"{address}/planner.html")
        expect(tab.get_by_label("GPUs", exact=True)).to_be_enabled()
        for settings in GRID:
            changed = "h => new Promise(done => { addEventListener('hashchange', done); location.hash = h })"
            tab.evaluate(changed, urllib.parse.urlencode(settings))
            words = []
            for name, value in (fields.FIRST_OPTIONS | settings).items():
                flag = name.replace("total_", "").replace("_", "-")
                words += [f"--no-{flag}"] if value == "false" else [value] if name == "model" else [f"--{flag}", value]
            words.insert(0, words.pop(words.index(settings["model"])))
            printed = json.loads(cli("plan", *words, "--json")[1])

            saved = "a => { a.onclick = e => e.preventDefault(); a.click(); return fetch(a.href).then(r => r.text()) }"
            inside = json.loads(tab.get_by_text("Download this plan").evaluate(saved))
            wanted = flat(printed)
            for key, value in flat(inside).items():
                assert wanted[key] == (pytest.approx(value, rel=1e-9) if isinstance(value, float) else value), settings
            shown = tab.locator(".answers").inner_text()
            assert f"{printed['needed_bytes'] / 1e9:,.1f} GB" in shown
            assert shlex.split(tab.locator(".command code").first.inner_text()) == shlex.split(printed["command"])
            lines = dict.fromkeys([*(printed["trial"] or "").splitlines(), *(printed["launch"] or "").splitlines()])
            launch = [shlex.split(line) for line in lines if not line.startswith("#")]  # the configs are written once
            assert [shlex.split(line) for line in tab.locator(".command code").all_inner_texts()[1:]] == launch


def flat(value, path=""):
    if isinstance(value, list):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return {path: value}
    return {key: leaf for name, part in value.items() for key, leaf in flat(part, f"{path}/{name}").items()}


@slow
def test_a_plan_with_a_pasted_config_is_shared_by_its_link(site):
    from playwright.sync_api import expect

    config = labkit.planner.config_of("Qwen3-8B") | {"num_hidden_layers": 7}
    with browsing(site, viewport={"width": 375, "height": 740}) as (tab, address):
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


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_the_workflow_passes_actionlint():
    command("actionlint", ROOT / ".github/workflows/site.yml")
