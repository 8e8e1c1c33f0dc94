"""Time labkit against its peers on this machine. Close other programs first."""

from __future__ import annotations

import argparse
import json
import sys
from dataclasses import asdict
from typing import Any

from labkit import bench, machine
from labkit.errors import UserError, did_you_mean
from labkit.ranks.anywhere import output_to_stderr


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names", metavar="NAME", nargs="*", help=f"any of {', '.join(bench.BENCHMARKS)} (default: all but the longest)"
    )
    parser.add_argument("--json", action="store_true", help="print the results as JSON")


def run(args: argparse.Namespace) -> int:
    for name in args.names:
        if name not in bench.BENCHMARKS:
            raise UserError(f"There is no benchmark named {name!r}{did_you_mean(name, bench.BENCHMARKS)}.")
    report: dict[str, Any] = {"format_version": 1, "results": [], "skipped": {}}
    for name in args.names or [name for name in bench.BENCHMARKS if name not in bench.ON_REQUEST]:
        print(f"running {name} ...", file=sys.stderr, flush=True)
        try:
            with output_to_stderr():
                found = bench.run(name)
            report["results"] += [{"name": name, **asdict(c), "ratio": c.ratio, "met": c.met} for c in found]
            text = "\n".join(map(str, found))
        except bench.Skipped as reason:
            report["skipped"][name], text = str(reason), f"{name} was skipped: {reason}"
        if not args.json:
            print(text, flush=True)
    if args.json:
        print(json.dumps({**report, "hardware": machine.hardware(), "versions": machine.versions()}, indent=1))
    return 0
