"""Time labkit against its peers on this machine. Close other programs first."""

from __future__ import annotations

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from labkit import bench, files, machine, noise
from labkit.errors import UserError, did_you_mean
from labkit.ranks.anywhere import output_to_stderr


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names", metavar="NAME", nargs="*", help=f"any of {', '.join(bench.BENCHMARKS)} (default: all but the longest)"
    )
    parser.add_argument("--gpu", action="store_true", help="run what needs a card instead, in under 10 minutes")
    parser.add_argument("--out", metavar="FILE", type=Path, help="for --gpu (default: the next free gpu-bench.json)")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")


def run(args: argparse.Namespace) -> int:
    noise.hush()
    if args.gpu:
        return _on_gpus(args)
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


def _on_gpus(args: argparse.Namespace) -> int:
    out = args.out or files.free_name(Path("gpu-bench.json"))
    if out.exists():
        raise UserError(f"{out} exists already: choose another --out.")
    from labkit.bench import gpu

    with output_to_stderr():
        report = gpu.run()
    files.write_whole(out, text := json.dumps(report, indent=1))
    lines = [f"ran      {name}" for name in report["results"]]
    lines += [f"{what:<9}{name}: {why}" for what in ("skipped", "failed") for name, why in report[what].items()]
    print(text if args.json else "\n".join([*lines, f"The figures are in {out}."]))
    return 1 if report["failed"] else 0
