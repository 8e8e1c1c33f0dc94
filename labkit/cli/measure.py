"""Train a deep MLP with DDP, ZeroRedundancyOptimizer, FSDP1, FSDP2 and HSDP, and measure each. Also under torchrun.

Writes a CSV of iterations and a JSON of state for each mode and rank. Exits 1 if the modes disagree."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

from labkit import files
from labkit.arguments import whole
from labkit.errors import UserError
from labkit.training import launch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--world-size", type=whole(2, 64), help="ranks (default: 2, or what torchrun started)")
    add("--modes", metavar="A,B", default="", help="such as ddp,fsdp2 (default: all that the ranks allow)")
    add("--width", type=whole(1), default=512, help="of each layer (default: 512)")
    add("--layers", type=whole(1, 1000), default=8, help="default: 8")
    add("--batch", type=whole(1), default=16, help="rows on each rank (default: 16)")
    add("--warmup", type=whole(0), default=2, help="steps before the timed ones (default: 2)")
    add("--cycles", type=whole(1), default=5, help="timed steps (default: 5)")
    add(
        "--out",
        metavar="DIR",
        type=Path,
        help="a folder with no measurement in it (default: the next free runs/measure-N)",
    )
    add("--profile", action="store_true", help="also save one step of each mode as a Chrome trace")
    add("--json", action="store_true", help="print the summary as JSON")


def run(args: argparse.Namespace) -> int:
    out = args.out or files.free_name(Path("runs/measure"), taken=lambda path: (path / "summary.json").exists())
    if (out / "summary.json").exists():
        raise UserError(f"{out} already holds a measurement: choose another --out.")
    from labkit.measure import measure

    out.mkdir(parents=True, exist_ok=True)
    if launch.leads():
        print(f"Measuring into {out} ...", file=sys.stderr, flush=True)
    sizes = {name: getattr(args, name) for name in ("width", "layers", "batch", "warmup", "cycles")}
    modes = [mode.strip().lower() for mode in args.modes.split(",") if mode.strip()]
    report = measure(args.world_size, modes=modes, out=out, profile=args.profile, **sizes)
    if report is None:
        return 0
    lines = [f"{'MB on each rank':<20}{'states':>9}{'planned':>9}{'peak':>9}{'moved':>9}{'step ms':>9}  agrees"]
    for mode, m in report["modes"].items():
        held = (
            m["model_state_bytes"],
            m["planned_model_state_bytes"],
            m["peak_bytes"],
            sum(m["collective_bytes"].values()),
        )
        agrees = "yes" if m["replicas_agree"] and m["modes_agree"] else "NO"
        lines.append(f"{mode:<20}{''.join(f'{size / 1e6:>9.2f}' for size in held)}{m['step_ms']:>9.1f}  {agrees}")
    print(json.dumps(report, indent=1) if args.json else "\n".join(lines))
    return 0 if report["ok"] else 1
