"""Build the course's web site from executed/, docs/ and the README: `make site`.

The sources are gathered into a temporary folder, and Sphinx builds that. No page is made from labs/, which holds the answers.
"""

from __future__ import annotations

import argparse
import re
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

import downloads
import lab_pages
from sphinx.cmd.build import build_main

from labkit import files
from labkit.widgets import page

HERE = Path(__file__).parent
ROOT = HERE.parent
MARKER = ".labkit-site"  # in a folder that we have built, and so may replace
_PYODIDE = ("pyodide.asm.mjs", "pyodide.asm.wasm", "pyodide-lock.json", "python_stdlib.zip")
# For pages that mention every topic, and so would hide the page that explains it.
_NOT_IN_SEARCH = "---\nno-search: true\n---\n"
_FRONT_PAGE = "the first page of the course's site"  # The manual has no address to link to, but the site has.


def read(path: Path) -> str:
    return path.read_text(encoding="utf-8")


def section(text: str, heading: str) -> str:
    """Return the text under a second-level heading of a Markdown page."""
    found = re.search(rf"^## {re.escape(heading)}\n(.*?)(?=^## |\Z)", text, re.M | re.S)
    if not found:
        raise SystemExit(f'The front page shows the section "{heading}", which has been renamed or removed.')
    return found[1].strip()


def with_links_to_labs(page: str, cells: str, folder: str) -> str:
    """Turn each lab's number into a link, in the table cells that match the pattern `cells`."""
    names = {lab: path.name for lab, path in lab_pages.executed().items()}

    def with_links(cell: re.Match[str]) -> str:
        return re.sub(r"\d\d", lambda lab: f"[{lab[0]}]({folder}/{names[lab[0]]})", cell[0])

    return re.sub(rf"(?<=\| ){cells}(?= \|)", with_links, page)


def glossary_terms(number: str) -> list[str]:
    """Return the terms that a lab explains. A term such as "tensor parallelism (TP)" gives both of its names."""
    rows = re.findall(rf"^\| (.+?)(?: \((\w+)\))? \| .+ \| {number} \|$", read(ROOT / "docs" / "glossary.md"), re.M)
    return [name for names in rows for name in names if name]


def gather_manual(source: Path) -> None:
    for path in (ROOT / "docs").glob("*.md"):
        text = read(path).replace("](../executed/", "](../labs/")
        text = text.replace(_FRONT_PAGE, f"[{_FRONT_PAGE}](../index.md#start-on-your-own-machine)")
        if path.name == "glossary.md":
            text = with_links_to_labs(text, r"\d\d", "../labs")
        if path.name == "architecture.md":
            text = _NOT_IN_SEARCH + text
        files.write_atomic(source / "docs" / path.name, text)
    shutil.copytree(ROOT / "docs" / "images", source / "docs" / "images")
    files.write_atomic(source / "CHANGELOG.md", _NOT_IN_SEARCH + read(ROOT / "CHANGELOG.md"))
    for name in ("LICENSE", "NOTICE"):
        files.write_atomic(source / "_extra" / f"{name}.txt", read(ROOT / name))


def gather_labs_and_front_page(source: Path, address: str, repository: str) -> None:
    readme = read(ROOT / "README.md")
    syllabus = read(ROOT / "docs" / "syllabus.md")
    goals = dict(re.findall(r"\]\(\.\./executed/(\w+\.ipynb)\) \| (.*?) \|", syllabus))
    cards = []
    for number, path in lab_pages.executed().items():
        notebook = lab_pages.gather(path, source, glossary_terms(number))
        cards.append(lab_pages.card(path, notebook, goals.get(path.name, "")))
    parts = {
        "introduction": readme.split("\n\n")[1],
        "cards": f'<div class="cards">{"".join(cards)}</div>',
        "paths": with_links_to_labs(section(syllabus, "Paths"), r"\d\d(, \d\d)+", "labs"),
        "evidence": section(readme, "What has run where"),
        **downloads.parts_of_front_page(address, repository),
    }
    front_page = re.sub(r"\{\{(\w+)\}\}", lambda name: parts[name[1]], read(HERE / "index.md"))
    files.write_atomic(source / "index.md", front_page)


def gather_planner(source: Path, packages: Path) -> None:
    shutil.copy(HERE / "planner.md", source)
    notice = '<p id="planner-notice" role="status">The controls need JavaScript, and a page that a server has sent.</p>'
    download = '<p><a id="planner-download" href="#" download="plan.json" hidden>Download this plan as JSON</a></p>'
    script = '<script type="module" src="_static/planner.js"></script>'
    files.write_atomic(source / "_parts" / "planner.html", notice + page.html() + download + script)

    static = source / "_static"
    shutil.copy(ROOT / "labkit" / "widgets" / "planner.css", static)
    for name in _PYODIDE:
        files.write_atomic(static / "pyodide" / name, (packages / "pyodide" / name).read_bytes())
    files.write_atomic(static / "pyodide" / "pyodide.js", (packages / "pyodide" / "pyodide.mjs").read_bytes())

    # Only the modules that the page has imported here, so that no check is among them.
    modules = [module for name, module in sys.modules.items() if name.partition(".")[0] == "labkit"]
    paths = [Path(str(module.__file__)).resolve() for module in modules] + [ROOT / "labkit/planner/presets.json"]
    with zipfile.ZipFile(static / "labkit.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted(paths):
            archive.write(path, path.resolve().relative_to(ROOT.resolve()))


def build(site: Path, packages: Path, address: str, repository: str) -> int:
    if site.exists() and any(site.iterdir()) and not (site / MARKER).exists():
        raise SystemExit(f"{site} holds something other than this site: choose another folder.")
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(folder, "source"), Path(folder, "site")
        shutil.copytree(HERE / "static", source / "_static")
        shutil.copy(HERE / "conf.py", source)
        mathjax = (packages / "mathjax/es5/tex-svg-full.js").read_bytes()
        files.write_atomic(source / "_static/mathjax/tex-svg-full.js", mathjax)
        gather_manual(source)
        gather_labs_and_front_page(source, address, repository)
        downloads.write(source / "_extra")
        gather_planner(source, packages)

        # A warning, such as of a link that leads nowhere, fails the build and leaves the last site in place.
        if status := build_main([str(source), str(built), "--quiet", "--fail-on-warning", "-d", f"{folder}/trees"]):
            return status
        for name in (MARKER, ".nojekyll"):
            (built / name).touch()
        shutil.rmtree(site, ignore_errors=True)
        shutil.copytree(built, site)
    print(f"The site is in {site}. To see it: python3 -m http.server 0 --bind 127.0.0.1 --directory {site}")
    return 0


def web_address(text: str) -> str:
    if text and not re.fullmatch(r"https?://[^\s<>`?#]+", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not an address such as https://example.org/course")
    return text


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("site", type=Path, help="the folder to write")
    parser.add_argument("--packages", type=Path, required=True, help="the node_modules that has Pyodide and MathJax")
    parser.add_argument("--address", type=web_address, default="", help="where the site will be published")
    parser.add_argument("--repository", type=web_address, default="", help="where visitors can clone the course")
    sys.exit(build(**vars(parser.parse_args())))
