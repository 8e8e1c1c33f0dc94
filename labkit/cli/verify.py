"""Check each collective against its closed form, and prove that data parallelism equals one process.

Also runs under `torchrun -m labkit verify`. Exits 1 if anything disagrees."""

from __future__ import annotations

import argparse
import json

from labkit.arguments import whole


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--world-size", type=whole(2, 64), help="ranks (default: 2, or what torchrun started)")
    add("--steps", type=whole(1, 1000), default=8, help="optimizer steps (default: 8)")
    add("--seed", type=whole(0, 2**31), default=0, help="default: 0")
    add("--json", action="store_true", help="print the results as JSON")


def run(args: argparse.Namespace) -> int:
    from labkit.verify import verify

    report = verify(args.world_size, steps=args.steps, seed=args.seed)
    if report is None:  # under torchrun, rank 0 speaks for all
        return 0
    if args.json:
        print(json.dumps(report, indent=1))
        return 0 if report["ok"] else 1
    print(f"{report['world_size']} ranks on {report['backend']}\n\nCollectives, against their closed forms")
    for name, found in report["collectives"].items():
        print(f"  {'ok  ' if found['ok'] else 'FAIL'}  {name}")
    print(f"\nLargest difference from one process after {report['steps']} steps (tolerance {report['tolerance']:g})")
    for name, found in [*report["variants"].items(), ("control", report["control"])]:
        note = ("ranks agree" if found["ranks_agree"] else "ranks differ") + (
            ", as they must" * (name == "control" and found["ok"])
        )
        print(f"  {'ok  ' if found['ok'] else 'FAIL'}  {name:<8} {found['max_difference']:.1e}  {note}")
    print(
        f"\nDDP used {report['bucket_count']} buckets. A 4 MiB all_reduce took {1000 * report['all_reduce_4mib_seconds']:.2f} ms."
    )
    return 0 if report["ok"] else 1
