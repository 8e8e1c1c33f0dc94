"""The commands that hand out, update and run notebooks: init, lab, update and run."""

from __future__ import annotations

import argparse
import ast
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Any

from labkit import labs
from labkit.arguments import integer, print_json
from labkit.classroom import handing_out
from labkit.errors import UserError


def init_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path)
    parser.add_argument(
        "--lab", nargs="+", action="extend", default=[], help="copy only these labs, such as 00 01 (default: all)"
    )


def init(args: argparse.Namespace) -> int:
    """Copy the student notebooks into a folder. A notebook that you have edited is never replaced."""
    folder = args.folder.expanduser()
    outcomes = handing_out.copy_to(folder, labs.numbers(args.lab))
    for name, outcome in outcomes.items():
        note = "  (it holds your work)" if outcome == "kept" else ""
        print(f"{outcome:<10}{args.folder / name}{note}")
    _say_which_are_out_of_date(folder, outcomes)
    return 0


def _say_which_are_out_of_date(folder: Path, outcomes: dict[str, str]) -> None:
    kept = [name for name, outcome in outcomes.items() if outcome == "kept"]
    if names := [name for name in kept if handing_out.is_out_of_date(folder / name)]:
        print(f"These notebooks are out of date: {', '.join(names)}.")
        # The full path also works in JupyterLab's terminal, which starts inside the folder.
        command = f"labkit update {shlex.quote(str(folder.resolve()))}"
        print(f"Run `{command}` to get the new text and exercises. It keeps your answers.")


def lab_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path)
    parser.add_argument("options", nargs=argparse.REMAINDER, help="options for JupyterLab, such as --no-browser")


def lab(args: argparse.Namespace) -> int:
    """Copy the student notebooks into a folder, as init does, and open JupyterLab on a page with your progress."""
    from labkit.classroom import jupyterlab, start_page

    folder = args.folder.expanduser()
    outcomes = handing_out.copy_to(folder)
    for name, outcome in outcomes.items():
        if outcome in ("written", "updated"):
            print(f"{outcome:<10}{args.folder / name}")
    _say_which_are_out_of_date(folder, outcomes)
    start_page.write(folder)
    if address := jupyterlab.running_at(folder):
        print(f"JupyterLab has {args.folder} open already, at {address}")
    else:
        jupyterlab.become(folder, args.options)
    return 0


def update_arguments(parser: argparse.ArgumentParser) -> None:
    help_text = "a folder of notebooks, or one notebook (default: the current folder)"
    parser.add_argument("folder", metavar="DIR", type=Path, nargs="?", default=Path(), help=help_text)


def update(args: argparse.Namespace) -> int:
    """Bring saved notebooks to this edition. Your answers and own cells are carried over, and the old files are kept.

    Save your notebooks and close their tabs first. Exits 1 if a notebook could not be updated.
    """
    from labkit.classroom import start_page, updating
    from labkit.migrate import notebooks

    target = args.folder.expanduser()
    if not target.exists():
        raise UserError(f"{target} does not exist.")
    paths = handing_out.notebooks_in(target) if target.is_dir() else [target]
    statuses = set()
    for path in paths:
        outcome = updating.update(path, notebooks.upgrade)
        statuses.add(outcome.status)
        print(f"{outcome.status:<10}{path}")
        for notice in outcome.notices:
            print(f"{'':<12}{notice}")
    if "updated" in statuses:
        if (paths[0].parent / start_page.NAME).exists():
            start_page.write(paths[0].parent)
        print(
            "If an updated notebook is open in JupyterLab, choose File > Reload Notebook from Disk before you save it."
        )
    return 1 if "failed" in statuses else 0


def run_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("notebooks", metavar="NOTEBOOK", nargs="*", help="a file, a folder or a lab number (default: every lab)")
    add("--out", metavar="DIR", type=Path, required=True, help="where the executed notebooks go")
    add(
        "-p",
        "--parameter",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "VALUE"),
        help="a parameter, such as TIER gpu",
    )
    add("--jobs", type=integer(1), default=1, help="notebooks at a time (default: 1)")
    add("--timeout", metavar="S", type=integer(1), help="the most seconds for one cell (default: no limit)")
    add("--json", action="store_true", help="print the summary as JSON")


def run(args: argparse.Namespace) -> int:
    """Run notebooks with papermill. Exits 1 if a cell raises or an attempted exercise fails its check."""
    paths = handing_out.find_notebooks(args.notebooks)
    parameters = {name: _literal_or_text(value) for name, value in args.parameter}
    from labkit.classroom.runner import run_all

    outcomes = run_all(paths, args.out, parameters=parameters, jobs=args.jobs, timeout=args.timeout)
    clean = [outcome for outcome in outcomes if outcome.ok]
    if args.json:
        print_json({"notebooks": [{**asdict(outcome), "ok": outcome.ok} for outcome in outcomes]})
    else:
        print(*outcomes, sep="\n")
        print(f"{len(clean)} of {len(outcomes)} ran cleanly; they are in {args.out}")
    return 0 if clean == outcomes else 1


def _literal_or_text(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
