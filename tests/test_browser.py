"""JupyterLab as `make lab` starts it, in Chromium."""

import os
import re
import subprocess
import sys
import urllib.error
import urllib.request

import nbformat
import pytest
from conftest import CHROMIUM, CHROMIUM_FLAGS, eventually
from nbformat.v4 import new_code_cell, new_notebook

from labkit import processes
from labkit.course import labs, reading

SMALLEST_TEXT = "e => Math.min(...[...e.querySelectorAll('*')].map(x => parseFloat(getComputedStyle(x).fontSize)))"


@pytest.fixture
def jupyter(tmp_path):
    env = {
        **os.environ,
        **{f"JUPYTER{name}_DIR": str(tmp_path / name) for name in ("_RUNTIME", "_CONFIG", "LAB_WORKSPACES")},
    }
    words = ["--ip=127.0.0.1", "--port=0", "--no-browser", "--allow-root", f"--notebook-dir={tmp_path}"]
    quiet = [
        "--LabApp.news_url=",
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    with (tmp_path / "log").open("w") as log:
        server = subprocess.Popen([sys.executable, "-m", "jupyterlab", *words, *quiet], stderr=log, env=env)
    try:
        yield eventually(
            lambda: re.search(r"(http://127.0.0.1:\d+)/lab\?token=([0-9a-f]{9,})", (tmp_path / "log").read_text())
        ).groups()
    finally:
        processes.end_tree(server.pid)
        server.wait()


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_a_slider_redraws_the_figure(jupyter, tmp_path):
    from playwright.sync_api import expect, sync_playwright

    address, token = jupyter
    with pytest.raises(urllib.error.HTTPError, match="403"):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{address}/api/contents")
    cell = new_code_cell("from labkit.widgets import MemoryPlanner\nMemoryPlanner('Qwen3-8B', gpus=2, gpu='80GB')")
    nbformat.write(new_notebook(cells=[cell], metadata={"kernelspec": reading.KERNEL}), tmp_path / "a.ipynb")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=CHROMIUM_FLAGS).new_page(
            viewport={"width": 1400, "height": 1350}
        )
        page.set_default_timeout(180_000)
        expect.set_options(timeout=180_000)
        page.goto(f"{address}/lab/tree/a.ipynb?token={token}")
        page.get_by_text("Python 3 (ipykernel) | Idle").wait_for()
        page.locator(".jp-Cell .cm-content").first.click()
        page.keyboard.press("Control+Enter")
        output = page.locator(".jp-OutputArea")
        expect(output).to_contain_text("It does not fit")
        before = output.locator(".bars").first.inner_html()
        output.locator(".field", has=page.get_by_label("GPUs", exact=True)).locator(".noUi-handle").press("ArrowRight")
        expect(output).to_contain_text("--gpus 3")
        expect(output).to_contain_text("It fits")
        assert output.locator(".bars").first.inner_html() != before

        # A number that is no stop of its slider counts as it is typed.
        page.get_by_label("Length", exact=True).fill("50000")
        expect(output).to_contain_text("--seq-len 50000")
        expect(output).to_contain_text("up to 40,960 tokens")
        page.get_by_label("Length", exact=True).fill("3000")
        expect(page.get_by_label("Price")).to_be_hidden()
        page.get_by_label("Card", exact=True).select_option(label="H100: 85.5 GB")
        page.get_by_label("Job's tokens").fill("200M")
        page.get_by_label("Price").fill("2,5")
        expect(output).to_contain_text("At 2.5 for a GPU-hour, the job costs")
        page.screenshot(path=tmp_path / "widget.png")

        page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        output.get_by_role("button", name="Copy").first.click()
        expect(output).to_contain_text("Copied")
        assert page.evaluate("navigator.clipboard.readText()").endswith("--seq-len 3000 --tokens 200000000 --price 2.5")

        page.keyboard.press("Control+b")  # folds the file browser away
        page.set_viewport_size({"width": 700, "height": 2100})
        page.get_by_text("More settings").click()
        expect(page.get_by_label("Accumulation")).to_be_visible()
        assert output.locator(".answers").evaluate(SMALLEST_TEXT) >= 12
        assert output.locator(".labkit-planner").evaluate("e => e.scrollWidth <= e.clientWidth + 4")
        page.screenshot(path=tmp_path / "narrow.png")

        page.get_by_title("Restart the kernel", exact=False).first.click()
        page.get_by_role("button", name="Confirm Kernel Restart").click()
        expect(page.get_by_label("Batch")).to_be_hidden()
        assert "Run this cell again" in output.locator(".labkit-planner").evaluate(
            "e => getComputedStyle(e, '::before').content"
        )
        page.screenshot(path=tmp_path / "restarted.png")


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_a_lab_shows_its_drawing_and_folds_its_hint_in_a_dark_theme(jupyter, tmp_path):
    from playwright.sync_api import expect, sync_playwright

    address, token = jupyter
    theme = tmp_path / "_CONFIG/lab/user-settings/@jupyterlab/apputils-extension/themes.jupyterlab-settings"
    theme.parent.mkdir(parents=True)
    theme.write_text('{"theme": "JupyterLab Dark"}')
    notebook = nbformat.read(labs.student_notebooks()["01"], as_version=4)
    first = next(number for number, cell in enumerate(notebook.cells) if "### Build" in cell.source)
    notebook.cells = notebook.cells[first - 1 : first + 1]
    nbformat.write(notebook, tmp_path / "a.ipynb")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=CHROMIUM_FLAGS)
        page = browser.new_page(viewport={"width": 1250, "height": 1700})
        page.set_default_timeout(180_000)
        expect.set_options(timeout=180_000)
        page.goto(f"{address}/lab/tree/a.ipynb?token={token}")
        expect(page.get_by_alt_text("Two nodes of four GPUs each")).to_have_js_property("naturalWidth", 880)
        hint = page.locator("details p", has_text="An all-reduce has two halves")
        expect(hint).to_be_hidden()
        page.locator("summary", has_text="Hint").click()
        expect(hint).to_be_visible()
        page.screenshot(path=tmp_path / "lab.png")
