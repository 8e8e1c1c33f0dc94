"""Turn each executed lab into a page of the site."""

from __future__ import annotations

import base64
import re
import urllib.parse
from html import escape
from pathlib import Path
from typing import Any

import nbformat

from labkit import files, labs, planner
from labkit.widgets import fields


def executed() -> dict[str, Path]:
    """Return the executed notebooks by their labs' numbers."""
    return {path.name[:2]: path for path in sorted((labs.ROOT / "executed").glob("[0-9][0-9]_*.ipynb"))}


def gather(path: Path, source: Path, terms: list[str]) -> Any:
    """Write a lab's page, its drawings and its download, and return the page's notebook.

    `terms` are the glossary's terms that this lab explains.
    """
    notebook = nbformat.read(path, as_version=4)
    notebook.metadata.language_info["pygments_lexer"] = "ipython3"  # which knows %%bash
    cells = []
    for cell in notebook.cells:
        is_written_answer = cell.cell_type != "code" and "nbgrader" in cell.metadata
        if is_written_answer or cell.id == "labkit-is-installed":
            continue
        _move_drawings_to_files(cell, source / "labs" / "figures")
        cells.append(cell)
        for output in cell.get("outputs", ()):
            data = output.get("data", {})
            data.pop("application/vnd.labkit.check+json", None)  # the same verdict is there as HTML
            if controls := data.pop(fields.MIME_TYPE, None):
                cells.append(nbformat.v4.new_markdown_cell(_link_to_planner(controls)))
    notebook.cells = cells

    files.write_atomic(source / "_extra" / "notebooks" / path.name, (labs.NOTEBOOKS / path.name).read_bytes())
    notebook.cells[0].source += (
        f'\n\n<p class="download">This page is a run of the solved lab, with the answers left out. To do it yourself, '
        f'<a href="../index.html#start-on-your-own-machine">install the course</a>. If you have labkit already, '
        f'<a href="../notebooks/{path.name}" download>download the notebook</a>.</p>'
    )
    _add_to_search(notebook, path.name[:2], terms)
    files.write_atomic(source / "labs" / path.name, nbformat.writes(notebook))
    return notebook


def _move_drawings_to_files(cell: Any, folder: Path) -> None:
    for name, picture in cell.pop("attachments", {}).items():
        files.write_atomic(folder / name, base64.b64decode(picture["image/png"]))
    cell.source = cell.source.replace("](attachment:", "](figures/")


def _link_to_planner(controls: dict[str, str]) -> str:
    """Return a link to the planner's page, with the settings that a widget in the lab starts from."""
    first = fields.values_of(planner.plan(fields.FIRST_MODEL, **fields.FIRST_OPTIONS)) | {"precision": fields.AUTO}
    changed = {name: text for name, text in controls.items() if text != fields.as_typed(first[name])}
    address = "../planner.html#" + urllib.parse.urlencode({"model": controls["model"]} | changed)
    return (
        f'<p class="buttons"><a class="button" href="{escape(address)}">Move these sliders in the live planner</a></p>'
    )


def _add_to_search(notebook: Any, number: str, terms: list[str]) -> None:
    """Make the lab the first result for its number, its title and its terms.

    Sphinx's search ignores numbers, and ranks a page that only mentions a term like the page that explains it. But it
    ranks a "main" entry of the index, which is marked with "!", above all else.
    """
    texts = [cell for cell in notebook.cells if cell.cell_type == "markdown"]
    topic = _title(notebook).partition(" · ")[2]
    paragraphs = [paragraph for cell in texts for paragraph in cell.source.strip().split("\n\n")]
    plain = [paragraph for paragraph in paragraphs if not paragraph.startswith(("#", "<", " "))]

    # A search for an entry shows its paragraph, and links to it. A lab writes a term in bold where it explains it.
    entries = {plain[0]: [f"lab {number}", f"lab {int(number)}", topic]}
    for term in terms:
        explaining = [paragraph for paragraph in plain if f"**{term.lower()}" in paragraph.lower()] or plain
        entries.setdefault(explaining[0], []).append(term)
    for paragraph, names in entries.items():
        lines = "\n".join(f"   ! single: {name}" for name in dict.fromkeys(names))
        cell = next(cell for cell in texts if paragraph in cell.source)
        cell.source = cell.source.replace(paragraph, f"```{{eval-rst}}\n.. index::\n{lines}\n```\n\n{paragraph}", 1)


def _title(notebook: Any) -> str:
    return re.findall(r"^# (.*)", notebook.cells[0].source, re.M)[0]


def card(path: Path, notebook: Any, goal: str) -> str:
    """Return a lab's card for the front page: its first drawing, its title and its goal."""
    text = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    drawing = re.findall(r"\]\(figures/([\w.-]+)\)", text)[0]
    return (
        f'<a class="card" href="labs/{path.stem}.html"><img src="_images/{drawing}" alt="" loading="lazy">'
        f"<b>{escape(_title(notebook))}</b><span>{escape(goal[:1].upper() + goal[1:])}</span></a>"
    )
