"""JupyterLab as `make lab` starts it, in Chromium."""

import contextlib
import os
import re
import socket
import subprocess
import urllib.error
import urllib.request

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

from labkit import labs, processes
from labkit.classroom import reading, start_page
from tests.support import BIN, CHROMIUM, CHROMIUM_FLAGS, command, eventually

SMALLEST_TEXT = "e => Math.min(...[...e.querySelectorAll('*')].map(x => parseFloat(getComputedStyle(x).fontSize)))"


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def server_on(folder):
    """Start JupyterLab on the folder, and yield its address and its token."""
    homes = {f"JUPYTER{name}_DIR": str(folder / name) for name in ("_RUNTIME", "_CONFIG", "LAB_WORKSPACES")}
    words = ["--no-browser", "--LabApp.extension_manager=readonly"]  # which would ask PyPI
    with (folder / "log").open("w") as log:
        server = subprocess.Popen([BIN / "labkit", "lab", folder, *words], stderr=log, env=os.environ | homes)
    try:
        pattern = r"(http://127.0.0.1:(\d+))/\S*\?token=([0-9a-f]{9,})"
        address, port, token = eventually(lambda: re.search(pattern, (folder / "log").read_text())).groups()
        eventually(lambda: is_listening(int(port)))  # The server prints its address before it listens there.
        yield address, token
    finally:
        processes.end_tree(server.pid)
        server.wait()


@pytest.fixture
def jupyter(tmp_path):
    with server_on(tmp_path) as found:
        yield found


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_a_student_lands_on_the_start_page_and_a_restart_strands_no_work(tmp_path):
    from playwright.sync_api import expect, sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=CHROMIUM_FLAGS)
        page = browser.new_page(viewport={"width": 1300, "height": 1000})
        page.set_default_timeout(180_000)
        expect.set_options(timeout=180_000)
        with server_on(tmp_path) as (address, token):
            again = command("labkit", "lab", tmp_path, env={"JUPYTER_RUNTIME_DIR": str(tmp_path / "_RUNTIME")})
            assert f"open already, at {address}" in again.stdout
            page.goto(f"{address}/?token={token}")
            start = page.locator(".jp-MarkdownViewer")
            expect(start.locator("tbody tr")).to_have_count(len(labs.everything()))
            page.screenshot(path=tmp_path / "start.png")
            start.get_by_role("link", name="First run").first.click()
            page.get_by_text("Python 3 (ipykernel) | Idle").wait_for()
            expect(page.locator(".jp-CodeCell .cm-lineNumbers:visible").first).to_be_visible()
            assert page.get_by_text("Jupyter news").count() == 0
            page.locator(".jp-CodeCell .cm-content", has_text="TIER =").first.click()
            page.keyboard.type("  # not saved yet")
            page.screenshot(path=tmp_path / "first.png")

        with server_on(tmp_path) as (same_address, new_token):
            assert same_address == address and new_token != token
            (tmp_path / start_page.NAME).unlink()

            def save():
                page.keyboard.press("Escape")  # a dialog may say that the server had gone
                page.locator(".jp-CodeCell .cm-content", has_text="TIER =").first.focus()
                page.keyboard.press("Control+s")
                page.wait_for_timeout(500)
                return "not saved yet" in (tmp_path / "00_first_run.ipynb").read_text()

            eventually(save)
            eventually((tmp_path / start_page.NAME).exists)  # each save writes it again


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_closing_a_lab_ends_its_kernel(jupyter, tmp_path):
    """Or else the idle kernels of earlier labs would fill a laptop."""
    from playwright.sync_api import sync_playwright

    address, token = jupyter
    nbformat.write(new_notebook(metadata={"kernelspec": reading.KERNEL}), tmp_path / "a.ipynb")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=CHROMIUM_FLAGS).new_page()
        page.set_default_timeout(180_000)
        page.goto(f"{address}/lab/tree/a.ipynb?token={token}")
        page.get_by_text("Python 3 (ipykernel) | Idle").wait_for()

        def kernels():
            return page.request.get(f"{address}/api/kernels?token={token}").json()

        assert len(kernels()) == 1
        page.add_locator_handler(page.get_by_role("button", name="Discard"), lambda button: button.click())
        page.locator(".lm-DockPanel-tabBar .lm-mod-current .lm-TabBar-tabCloseIcon").click()
        page.locator(".jp-NotebookPanel").wait_for(state="detached")
        eventually(lambda: kernels() == [])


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
        expect(output.get_by_role("button", name="4 GPUs, fsdp2")).to_be_visible()
        before = output.locator(".bars").first.inner_html()
        output.locator(".field", has=page.get_by_label("GPUs", exact=True)).locator(".noUi-handle").press("ArrowRight")
        expect(output).to_contain_text("--gpus 3")
        expect(output).to_contain_text("It fits")
        assert output.locator(".bars").first.inner_html() != before

        # A number that is no stop of its slider counts as it is typed.
        page.get_by_label("Length", exact=True).fill("50000")
        expect(output).to_contain_text("--seq-len 50000")
        expect(output).to_contain_text("up to 40,960 tokens")
        for text in ("4k", "2.5"):  # typed key by key, because a browser's box for numbers drops some keys
            page.get_by_label("Length", exact=True).clear()
            page.get_by_label("Length", exact=True).press_sequentially(text)
            expect(output).to_contain_text(f"not '{text}'")
            expect(output.locator(".at-fault")).to_contain_text("Length")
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
def test_a_lab_shows_its_drawing_in_a_dark_theme(jupyter, tmp_path):
    from playwright.sync_api import expect, sync_playwright

    address, token = jupyter
    theme = tmp_path / "_CONFIG/lab/user-settings/@jupyterlab/apputils-extension/themes.jupyterlab-settings"
    theme.parent.mkdir(parents=True)
    theme.write_text('{"theme": "JupyterLab Dark"}')
    notebook = nbformat.read(labs.find("01").notebook, as_version=4)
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
        page.screenshot(path=tmp_path / "lab.png")


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_hints_open_one_at_a_time_below_a_failed_check(jupyter, tmp_path):
    from playwright.sync_api import expect, sync_playwright

    address, token = jupyter
    lab = reading.read(labs.find("01").notebook, whole=True)
    (hints,) = [cell for cell in lab.cells if cell.id == "hints-global_mean"]
    wrong = "def global_mean(values):\n    total = values.sum()\n    dist.all_reduce(total)\n    return total + 1\n"
    code = f"import torch.distributed as dist\nimport labkit\n{wrong}labkit.check('global_mean', global_mean)"
    notebook = new_notebook(cells=[new_code_cell(code), hints], metadata={"kernelspec": reading.KERNEL})
    nbformat.write(notebook, tmp_path / "a.ipynb")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=CHROMIUM_FLAGS)
        page = browser.new_page(viewport={"width": 1300, "height": 1100})
        page.set_default_timeout(180_000)
        expect.set_options(timeout=180_000)
        page.goto(f"{address}/lab/tree/a.ipynb?token={token}")
        page.get_by_text("Python 3 (ipykernel) | Idle").wait_for()
        page.locator(".jp-CodeCell .cm-content").first.click()
        page.keyboard.press("Control+Enter")
        expect(page.locator(".jp-OutputArea")).to_contain_text("A small case that also fails")
        titles = page.locator(".jp-RenderedMarkdown summary:visible")
        for step in range(3):
            expect(titles).to_have_count(step + 1)
            titles.last.click()
        page.screenshot(path=tmp_path / "hints.png")
