"""JupyterLab as `make lab` starts it, in Chromium."""

import os
import re
import shutil
import subprocess
import sys
import urllib.error
import urllib.request

import nbformat
import pytest
from conftest import eventually
from nbformat.v4 import new_code_cell, new_notebook

from labkit import processes
from labkit.course import labs, reading
from labkit.widgets import MemoryPlanner

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
FLAGS = ["--disable-gpu", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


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
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS).new_page(
            viewport={"width": 1250, "height": 1250}
        )
        page.set_default_timeout(180_000)
        expect.set_options(timeout=180_000)
        page.goto(f"{address}/lab/tree/a.ipynb?token={token}")
        page.get_by_text("Python 3 (ipykernel) | Idle").wait_for()
        page.locator(".jp-Cell .cm-content").first.click()
        page.keyboard.press("Control+Enter")
        output = page.locator(".jp-OutputArea")
        expect(output).to_contain_text("It does not fit")
        before = output.locator("svg[role=img]").first.inner_html()
        output.locator(".widget-slider", has_text="GPUs").locator(".noUi-handle").press("ArrowRight")
        expect(output).to_contain_text("--gpus 3")
        expect(output).to_contain_text("It fits")
        assert output.locator("svg[role=img]").first.inner_html() != before
        page.screenshot(path=tmp_path / "widget.png")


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
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)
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


def test_the_widget_explains_nonsense_and_leaves_a_picture():
    widget = MemoryPlanner()
    widget.controls["method"].value = "lora"
    widget.controls["lora_targets"].value = "<b>"
    assert "has no matrix &lt;b&gt;" in widget.picture.value
    assert widget._repr_mimebundle_()["image/png"].startswith(b"\x89PNG")
