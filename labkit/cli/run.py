"""Run notebooks with papermill. Exits 1 if a cell raises or an attempted exercise fails its check."""

from __future__ import annotations

import argparse
import ast
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from labkit.arguments import whole
from labkit.course import labs
from labkit.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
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
        help="such as TIER gpu",
    )
    add("--jobs", type=whole(1), default=1, help="notebooks at a time (default: 1)")
    add("--timeout", metavar="S", type=whole(1), help="the most seconds for one cell (default: no limit)")
    add("--json", action="store_true", help="print the summary as JSON")


def _paths(name: str) -> list[Path]:
    path = Path(name).expanduser()
    if path.is_dir():
        if found := sorted(p for p in path.iterdir() if p.suffix.lower() == ".ipynb" and not p.name.startswith(".")):
            return found
        raise UserError(f"{name} holds no notebooks.")
    if path.exists() or path.suffix or len(path.parts) > 1:
        return [path]
    return [labs.student_notebooks()[labs.number(name)]]


def _value(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def run(args: argparse.Namespace) -> int:
    paths = [path for name in args.notebooks for path in _paths(name)] or list(labs.student_notebooks().values())
    from labkit.course.runner import run_all

    parameters = {name: _value(value) for name, value in args.parameter}
    outcomes = run_all(paths, args.out, parameters=parameters, jobs=args.jobs, timeout=args.timeout)
    if args.json:
        print(json.dumps({"format_version": 1, "notebooks": [{**asdict(o), "ok": o.ok} for o in outcomes]}, indent=1))
    else:
        print(
            *outcomes,
            f"{sum(o.ok for o in outcomes)} of {len(outcomes)} ran cleanly; they are in {args.out}",
            sep="\n",
        )
    return 0 if all(outcome.ok for outcome in outcomes) else 1
