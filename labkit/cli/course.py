"""The commands that hand out and run notebooks: init, lab and run."""

from __future__ import annotations

import argparse
import ast
from dataclasses import asdict
from pathlib import Path
from typing import Any

from labkit import labs
from labkit.arguments import integer, print_json
from labkit.classroom import handing_out


def init_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path)
    parser.add_argument(
        "--lab", nargs="+", action="extend", default=[], help="only these, such as 00 01 (default: all)"
    )


def init(args: argparse.Namespace) -> int:
    """Copy the student notebooks into a folder. A notebook that you have edited is never replaced."""
    for name, outcome in handing_out.copy_to(args.folder.expanduser(), labs.numbers(args.lab)).items():
        note = "  (it holds your work)" if outcome == "kept" else ""
        print(f"{outcome:<10}{args.folder / name}{note}")
    return 0


def lab_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path)
    parser.add_argument("options", nargs=argparse.REMAINDER, help="for JupyterLab, such as --no-browser")


def lab(args: argparse.Namespace) -> int:
    """Bring the folder's notebooks up to date, as init does, and open JupyterLab on a page with your progress."""
    from labkit.classroom import jupyterlab, start_page

    folder = args.folder.expanduser()
    for name, outcome in handing_out.copy_to(folder).items():
        if outcome in ("written", "updated"):
            print(f"{outcome:<10}{args.folder / name}")
    start_page.write(folder)
    if address := jupyterlab.running_at(folder):
        print(f"JupyterLab has {args.folder} open already, at {address}")
    else:
        jupyterlab.become(folder, args.options)
    return 0


def run_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("notebooks", metavar="NOTEBOOK", nargs="*", help="a file, a folder or a lab number (default: every lab)")
    add("--out", metavar="DIR", type=Path, required=True, help="where the executed notebooks go")
    add("-p", "--parameter", nargs=2, action="append", default=[], metavar=("NAME", "VALUE"), help="such as TIER gpu")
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
