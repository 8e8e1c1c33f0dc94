"""Serve the built site on loopback, under a sub-path, and open it in Chromium or in Firefox."""

import contextlib
import functools
import http.server
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path

import pytest

from labkit import processes
from tests.support import CHROMIUM, CHROMIUM_FLAGS, eventually

FIREFOX = shutil.which("firefox-esr") or shutil.which("firefox")


class Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(site):
    """Yield the site's address."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Quiet, directory=site.parent)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/{site.name}"
        finally:
            server.shutdown()


@contextlib.contextmanager
def browsing(site, **options):
    """Yield a tab of Chromium, and the site's address. Fail on a script's error, a missing file or another host."""
    if not CHROMIUM:
        pytest.skip("needs Chromium")
    from playwright.sync_api import expect, sync_playwright

    problems = []
    with serving(site) as address, sync_playwright() as playwright:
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
        yield tab, address
    assert problems == [], problems


@contextlib.contextmanager
def in_chromium(site, page):
    """Open a page, and yield `evaluate(function, argument)`, which calls a JavaScript function there."""
    with browsing(site) as (tab, address):
        tab.goto(f"{address}/{page}")
        yield tab.evaluate


@contextlib.contextmanager
def in_firefox(site, page):
    """Do what `in_chromium` does, in Firefox."""
    with serving(site) as address, firefox() as driver:
        driver.navigate(f"{address}/{page}")

        def evaluate(function, argument=None):
            return driver.execute_script(f"return ({function})(arguments[0])", [argument], sandbox=None)

        yield evaluate


@contextlib.contextmanager
def firefox():
    """Yield Mozilla's own driver, with a new Firefox. Playwright can drive only a Firefox that it has built itself."""
    if not FIREFOX:
        pytest.skip("needs Firefox")
    from marionette_driver.marionette import Marionette

    with tempfile.TemporaryDirectory() as profile:
        # Firefox takes a free port, and can find no other host.
        Path(profile, "user.js").write_text(
            'user_pref("marionette.port", 0);\nuser_pref("network.dns.disabled", true);\n'
        )
        browser = subprocess.Popen([FIREFOX, "--headless", "--marionette", "--no-remote", "--profile", profile])
        try:
            port_file = Path(profile, "MarionetteActivePort")
            port = eventually(lambda: port_file.exists() and port_file.read_text())
            driver = Marionette("127.0.0.1", int(port))
            driver.start_session()
            driver.timeout.script = 120
            yield driver
            driver.delete_session()
        finally:
            processes.end_tree(browser.pid)
            browser.wait()
