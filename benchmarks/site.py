"""How soon the site's planner redraws, in Chromium."""

from __future__ import annotations

import functools
import http.server
import importlib.util
import itertools
import shutil
import statistics
import subprocess
import tempfile
import threading
from pathlib import Path
from typing import Any

from benchmarks import Comparison, Skipped
from labkit import labs

# From a plan that fits to one that no change can save. The search for a change takes most of the time.
_MODELS = ("Qwen3-8B", "Qwen3-32B", "Llama-3.1-70B", "Qwen3-30B-A3B", "Llama-3.1-405B", "DeepSeek-V3")
_CHANGES = {"gpu": ("H100", "L4"), "strategy": ("fsdp2", "ddp"), "method": ("full", "qlora"), "batch": ("1", "8")}
_TIMED_CHANGE = """settings => {
    const form = document.querySelector(".labkit-planner form");
    for (const [name, value] of Object.entries(settings)) form.elements[name].value = value;
    const began = performance.now();
    form.elements.model.dispatchEvent(new Event("input", { bubbles: true }));
    document.body.offsetHeight;  // which lays the page out
    const drawn = document.querySelector(".answers").textContent.includes(settings.model);
    return drawn ? (performance.now() - began) / 1000 : null;
}"""


class _Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, format: str, *args: Any) -> None:
        pass


def redraw() -> list[Comparison]:
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    has_tools = chromium and shutil.which("npm") and importlib.util.find_spec("playwright")
    if not has_tools or not (labs.ROOT / "website").is_dir():
        raise Skipped("it needs a clone of the repository, npm, Playwright and Chromium")
    with tempfile.TemporaryDirectory() as scratch:
        site = Path(scratch, "site")
        subprocess.run(["make", "site", f"SITE={site}"], cwd=labs.ROOT, check=True, capture_output=True)
        with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(_Quiet, directory=site)) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            try:
                seconds = _time_changes(f"http://127.0.0.1:{server.server_port}/planner.html", chromium)
            finally:
                server.shutdown()
    what = f"Redraw the site's planner, over {len(seconds)} set-ups"
    return [
        Comparison(f"{what}: the median", statistics.median(seconds), 0.1, "the budget", at_most=1),
        Comparison(f"{what}: the slowest", max(seconds), 0.1, "the budget", at_most=1),
    ]


def _time_changes(address: str, chromium: str | None) -> list[float]:
    from playwright.sync_api import expect, sync_playwright

    seconds = []
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"]).new_page()
        tab.goto(address)
        expect(tab.get_by_label("GPUs", exact=True)).to_be_enabled(timeout=120_000)
        for model, *values in itertools.product(_MODELS, *_CHANGES.values()):
            settings = {"model": model} | dict(zip(_CHANGES, values, strict=True))
            taken = tab.evaluate(_TIMED_CHANGE, settings)
            if taken is None:
                raise RuntimeError(f"the page shows no plan for {settings}, so its speed means nothing")
            seconds.append(taken)
    return seconds
