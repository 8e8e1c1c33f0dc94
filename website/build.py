"""Build the course's web site from executed/, docs/ and the README: `make site`.

The sources are gathered into a temporary folder, and Sphinx builds that. Nothing is read from labs/, which holds the answers.
"""

from __future__ import annotations

import argparse
import base64
import re
import shutil
import sys
import tempfile
import zipfile
from html import escape
from pathlib import Path
from typing import Any

import nbformat
from sphinx.cmd.build import build_main

from labkit.widgets import page

HERE = Path(__file__).parent
ROOT = HERE.parent
MARKER = ".labkit-site"  # in a folder that we have built, and so may replace
_PYODIDE = ("pyodide.asm.mjs", "pyodide.asm.wasm", "pyodide-lock.json", "python_stdlib.zip")
_LICENCES = """Pyodide, in pyodide/: Mozilla Public License 2.0. Its source is at https://github.com/pyodide/pyodide
MathJax, in mathjax/: Apache License 2.0. Its source is at https://github.com/mathjax/MathJax-src
"""


def read(path: Path) -> str:
    return path.read_text(encoding="utf-8")


def write(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def section(text: str, heading: str) -> str:
    """Return the text under a second-level heading of a Markdown page."""
    found = re.search(rf"^## {re.escape(heading)}\n(.*?)(?=^## |\Z)", text, re.M | re.S)
    if not found:
        raise SystemExit(f'The front page shows the section "{heading}", which has been renamed or removed.')
    return found[1].strip()


def lab_files() -> dict[str, Path]:
    return {path.name[:2]: path for path in sorted((ROOT / "executed").glob("[0-9][0-9]_*.ipynb"))}


def with_links_to_labs(page: str, cells: str, folder: str) -> str:
    """Turn each lab's number into a link, in the table cells that match the pattern `cells`."""
    names = {lab: path.name for lab, path in lab_files().items()}

    def with_links(cell: re.Match[str]) -> str:
        return re.sub(r"\d\d", lambda lab: f"[{lab[0]}]({folder}/{names[lab[0]]})", cell[0])

    return re.sub(rf"(?<=\| ){cells}(?= \|)", with_links, page)


def gather_lab(path: Path, source: Path) -> Any:
    """Copy an executed lab, with its drawings as files, without its empty answer cells, and with a download link."""
    notebook = nbformat.read(path, as_version=4)
    notebook.metadata.language_info["pygments_lexer"] = "ipython3"  # which knows %%bash
    notebook.cells = [c for c in notebook.cells if c.cell_type == "code" or "nbgrader" not in c.metadata]
    notebook.cells = [cell for cell in notebook.cells if cell.id != "labkit-is-installed"]
    for cell in notebook.cells:
        for name, picture in cell.pop("attachments", {}).items():
            write(source / "labs" / "figures" / name, base64.b64decode(picture["image/png"]))
        cell.source = cell.source.replace("](attachment:", "](figures/")
        for output in cell.get("outputs", ()):
            output.get("data", {}).pop("application/vnd.labkit.check+json", None)  # the same verdict is there as HTML

    write(source / "_extra" / "notebooks" / path.name, (ROOT / "notebooks" / path.name).read_bytes())
    notebook.cells[0].source += (
        f'\n\n<p class="download">This page is a run of the solved lab, with the answers left out. To do it yourself, '
        f'<a href="../notebooks/{path.name}" download>download the notebook</a> and '
        f'<a href="../docs/students.html">install labkit</a>.</p>'
    )
    write(source / "labs" / path.name, nbformat.writes(notebook))
    return notebook


def card(path: Path, notebook: Any, goals: dict[str, str]) -> str:
    """Return a lab's card for the front page: its first drawing, its title, and its goal from the README."""
    text = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    title = text.strip().splitlines()[0].removeprefix("# ")
    drawing = re.findall(r"\]\(figures/([\w.-]+)\)", text)[0]
    goal = goals.get(path.name, "")
    return (
        f'<a class="card" href="labs/{path.stem}.html"><img src="_images/{drawing}" alt="" loading="lazy">'
        f"<b>{escape(title)}</b><span>{escape(goal[:1].upper() + goal[1:])}</span></a>"
    )


def gather_pages(source: Path) -> None:
    for path in (ROOT / "docs").glob("*.md"):
        write(source / "docs" / path.name, read(path).replace("](../executed/", "](../labs/"))
    glossary = source / "docs" / "glossary.md"
    write(glossary, with_links_to_labs(read(glossary), r"\d\d", "../labs"))
    shutil.copytree(ROOT / "docs" / "images", source / "docs" / "images")

    readme = read(ROOT / "README.md")
    goals = dict(re.findall(r"\]\(executed/(\w+\.ipynb)\) \| (.*) \|", readme))
    cards = [card(path, gather_lab(path, source), goals) for path in lab_files().values()]
    parts = {
        "introduction": readme.split("\n\n")[1],
        "cards": f'<div class="cards">{"".join(cards)}</div>',
        "paths": with_links_to_labs(section(read(ROOT / "docs" / "syllabus.md"), "Paths"), r"\d\d(, \d\d)+", "labs"),
        "evidence": section(readme, "What has run where"),
    }
    write(source / "index.md", re.sub(r"\{\{(\w+)\}\}", lambda name: parts[name[1]], read(HERE / "index.md")))


def gather_planner(source: Path, packages: Path) -> None:
    shutil.copy(HERE / "planner.md", source)
    notice = '<p id="planner-notice" role="status">The controls need JavaScript, and a page that a server has sent.</p>'
    download = '<p><a id="planner-download" href="#" download="plan.json" hidden>Download this plan as JSON</a></p>'
    script = '<script type="module" src="_static/planner.js"></script>'
    write(source / "_parts" / "planner.html", notice + page.html() + download + script)

    static = source / "_static"
    shutil.copy(ROOT / "labkit" / "widgets" / "planner.css", static)
    for name in _PYODIDE:
        write(static / "pyodide" / name, (packages / "pyodide" / name).read_bytes())
    write(static / "pyodide" / "pyodide.js", (packages / "pyodide" / "pyodide.mjs").read_bytes())

    # Only the modules that the page has imported here, so that no check is among them.
    modules = [module for name, module in sys.modules.items() if name.partition(".")[0] == "labkit"]
    paths = [Path(str(module.__file__)).resolve() for module in modules] + [ROOT / "labkit/planner/presets.json"]
    with zipfile.ZipFile(static / "labkit.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted(paths):
            archive.write(path, path.resolve().relative_to(ROOT.resolve()))


def build(site: Path, packages: Path) -> int:
    if site.exists() and any(site.iterdir()) and not (site / MARKER).exists():
        raise SystemExit(f"{site} holds something other than this site: choose another folder.")
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(folder, "source"), Path(folder, "site")
        shutil.copytree(HERE / "static", source / "_static")
        shutil.copy(HERE / "conf.py", source)
        write(source / "_static/mathjax/tex-svg-full.js", (packages / "mathjax/es5/tex-svg-full.js").read_bytes())
        write(source / "_static/licences.txt", _LICENCES)
        gather_pages(source)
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("site", type=Path, help="the folder to write")
    parser.add_argument("--packages", type=Path, required=True, help="the node_modules that has Pyodide and MathJax")
    sys.exit(build(**vars(parser.parse_args())))
