"""A visitor gets from the site's first page to a passed exercise, with nothing but the page's own words."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import labkit
from labkit import processes
from tests.packaging.test_install import require_only_checks
from tests.support import BIN, ROOT, command, eventually, needs_network
from tests.support.browsers import browsing

pytestmark = pytest.mark.slow
RELEASE = f"labkit-{labkit.__version__}"
WHEEL = f"{RELEASE}-py3-none-any.whl"
ANSWER = (
    "total, count = values.sum(), torch.tensor(len(values)); "
    "dist.all_reduce(total); dist.all_reduce(count); return total / count"
)


@contextlib.contextmanager
def terminal(commands, folder):
    """Run the commands in an empty folder, in a shell that knows nothing of this checkout. Yield JupyterLab's address."""
    empty = folder / "empty"
    empty.mkdir()
    elsewhere = [part for part in os.environ["PATH"].split(os.pathsep) if Path(part) != BIN]
    variables = {
        name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "MAKE", "VIRTUAL"))
    }
    variables |= {f"JUPYTER{name}_DIR": str(folder / name) for name in ("_RUNTIME", "_CONFIG", "LAB_WORKSPACES")}
    variables |= {
        "PATH": os.pathsep.join([str(Path(sys.base_prefix, "bin")), *elsewhere]),
        "BROWSER": "true",  # a program that opens nothing
        "PIP_CONSTRAINT": str(ROOT / "requirements.txt"),  # so that a library's new release cannot fail this test
    }
    log = folder / "log"
    with log.open("w") as output:
        shell = subprocess.Popen(["bash", "-ec", commands], cwd=empty, env=variables, stdout=output, stderr=output)

    def address():
        assert shell.poll() is None, log.read_text()[-5000:]
        printed = re.search(r"(http://127.0.0.1:\d+/\S*\?token=[0-9a-f]{9,})\n", log.read_text())
        return printed and command("curl", "--silent", printed[1], ok=False).returncode == 0 and printed[1]

    try:
        yield eventually(address, seconds=1500)
    finally:
        processes.end_tree(shell.pid)
        shell.wait()
        shutil.rmtree(empty)  # several GB


@needs_network
@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.parametrize("way", ["from-zip", "from-wheel"])
def test_the_first_pages_commands_lead_to_a_passed_check(way, site, tmp_path):
    from playwright.sync_api import expect

    with browsing(site) as (tab, address):
        tab.context.grant_permissions(["clipboard-read", "clipboard-write"])
        tab.goto(f"{address}/")
        tab.locator(f"#{way} .copybtn").click()
        commands = eventually(lambda: tab.evaluate("navigator.clipboard.readText()"))
        assert commands.startswith(f"curl -fLO {address}/{RELEASE}") and tab.get_by_text("First download").count() == 0

        with terminal(commands, tmp_path) as jupyter:
            lab = tab.context.browser.new_page(viewport={"width": 1300, "height": 1000})
            lab.set_default_timeout(180_000)
            lab.goto(jupyter)
            lab.locator(".jp-MarkdownViewer").get_by_role("link", name="01 · Collectives").first.click()
            lab.get_by_text("Python 3 (ipykernel) | Idle").wait_for()
            cell = lab.locator(".jp-Notebook .jp-Cell.jp-mod-active")
            cell.locator(".jp-InputPrompt").click()
            while "def global_mean" not in cell.text_content():
                index = int(cell.get_attribute("data-windowed-list-index"))
                lab.keyboard.press("Shift+Enter")
                expect(cell).to_have_attribute("data-windowed-list-index", str(index + 1))
            cell.locator(".cm-line", has_text="raise NotImplementedError").click()
            lab.keyboard.press("End")
            lab.keyboard.press("Shift+Home")
            lab.keyboard.insert_text(ANSWER)
            lab.keyboard.press("Shift+Enter")
            expect(cell).to_contain_text('labkit.check("global_mean"')
            lab.keyboard.press("Control+Enter")
            expect(cell.locator(".jp-OutputArea")).to_contain_text(re.compile(r"(\d+) of \1 cases pass"))
            lab.screenshot(path=tmp_path / "passed.png")


def test_the_zip_and_the_wheel_have_the_licence_and_no_answers(site, tmp_path):
    zipfile.ZipFile(site / f"{RELEASE}.zip").extractall(tmp_path / "zip")
    zipfile.ZipFile(site / WHEEL).extractall(tmp_path / "wheel")
    require_only_checks(tmp_path / "zip" / RELEASE, tmp_path / "zip" / RELEASE / "labs")
    require_only_checks(tmp_path / "wheel", tmp_path / "wheel/labkit/labs")
    for name in ("LICENSE", "NOTICE"):
        assert [path.read_bytes() for path in tmp_path.rglob(name)] == [(ROOT / name).read_bytes()] * 2


def test_no_page_and_no_notebook_has_a_placeholder_for_an_address(site):
    for path in [*site.rglob("*.html"), *site.rglob("*.ipynb")]:
        assert not re.search(r"git\+URL|YOUR[-_](URL|REPO)|\{\{(zip|wheel|from_|on_)", path.read_text()), path


def test_without_scripts_or_an_address_the_page_says_to_download_by_hand(site):
    with browsing(site, java_script_enabled=False) as (tab, address):
        tab.goto(f"{address}/")
        assert tab.locator("#from-zip pre").inner_text().startswith(f"python3 -m zipfile -e {RELEASE}.zip")
        assert f"First download {RELEASE}.zip" in tab.locator("article").inner_text()
        assert "git clone" not in tab.locator("article").inner_text()


def test_addresses_that_are_given_to_the_build_are_on_the_page(site, tmp_path):
    """`site` has installed the site's tools, so two workers never do that at once."""
    addresses = ["SITE_URL=https://example.org/it's/", "REPOSITORY=https://example.org/owner/course"]
    command("make", "site", f"SITE={tmp_path / 'site'}", *addresses, cwd=ROOT)
    with browsing(tmp_path / "site", java_script_enabled=False) as (tab, address):
        tab.goto(f"{address}/")
        text = tab.locator("article").inner_text()
    assert f"""curl -fLO 'https://example.org/it'"'"'s/{WHEEL}'\n""" in text and "First download" not in text
    assert "git clone https://example.org/owner/course " in text
    assert "is not an address" in command("make", "site", "SITE_URL=example.org", cwd=ROOT, ok=False).stderr
