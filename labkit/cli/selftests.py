"""The commands that prove and measure things on this machine: verify, measure and bench."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

from labkit import files, formats, noise
from labkit.arguments import integer, print_json
from labkit.errors import UserError
from labkit.ranks import launcher


def verify_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--world-size", type=integer(2, 64), help="ranks (default: 2, or what torchrun started)")
    add("--steps", type=integer(1, 1000), default=8, help="optimizer steps (default: 8)")
    add("--seed", type=integer(0, 2**31), default=0, help="default: 0")
    add("--json", action="store_true", help="print the results as JSON")


def verify(args: argparse.Namespace) -> int:
    """Check each collective against its closed form, and prove that data parallelism equals one process.

    Also runs under `torchrun -m labkit verify`. Exits 1 if anything disagrees.
    """
    import labkit.verify

    report = labkit.verify.verify(args.world_size, steps=args.steps, seed=args.seed)
    if report is None:  # under torchrun, the main process speaks for all
        return 0
    if args.json:
        print_json(report)
    else:
        _print_verification(report)
    return 0 if report["ok"] else 1


def _print_verification(report: dict[str, Any]) -> None:
    marks = {True: "ok  ", False: "FAIL"}
    print(f"{report['world_size']} ranks on {report['backend']}\n\nCollectives, against their closed forms")
    for name, found in report["collectives"].items():
        print(f"  {marks[found['ok']]}  {name}")
    print(f"\nLargest difference from one process after {report['steps']} steps (tolerance {report['tolerance']:g})")
    for name, found in [*report["variants"].items(), ("control", report["control"])]:
        note = "ranks agree" if found["ranks_agree"] else "ranks differ"
        if name == "control" and found["ok"]:
            note += ", as they must"
        print(f"  {marks[found['ok']]}  {name:<8} {found['max_difference']:.1e}  {note}")
    milliseconds = 1000 * report["all_reduce_4mib_seconds"]
    print(f"\nDDP used {report['bucket_count']} buckets. A 4 MiB all_reduce took {milliseconds:.2f} ms.")


def measure_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--world-size", type=integer(2, 64), help="ranks (default: 2, or what torchrun started)")
    add("--modes", metavar="A,B", default="", help="such as ddp,fsdp2 (default: all that the ranks allow)")
    add("--width", type=integer(1), default=512, help="of each layer (default: 512)")
    add("--layers", type=integer(1, 1000), default=8, help="default: 8")
    add("--batch", type=integer(1), default=16, help="rows on each rank (default: 16)")
    add("--warmup", type=integer(0), default=2, help="steps before the timed ones (default: 2)")
    add("--cycles", type=integer(1), default=5, help="timed steps (default: 5)")
    add("--out", metavar="DIR", type=Path, help="a folder with no measurement (default: the next free runs/measure-N)")
    add("--profile", action="store_true", help="also save one step of each mode as a Chrome trace")
    add("--json", action="store_true", help="print the summary as JSON")


def measure(args: argparse.Namespace) -> int:
    """Train a deep MLP with DDP, ZeroRedundancyOptimizer, FSDP1, FSDP2 and HSDP, and measure each. Also under torchrun.

    Writes a CSV of iterations and a JSON of state for each mode and rank. Exits 1 if the modes disagree.
    """
    import labkit.measure

    out = labkit.measure.free_folder(args.out)
    if launcher.is_main_process():
        print(f"Measuring into {out} ...", file=sys.stderr, flush=True)
    sizes = {name: getattr(args, name) for name in ("width", "layers", "batch", "warmup", "cycles")}
    modes = [mode.strip().lower() for mode in args.modes.split(",") if mode.strip()]
    report = labkit.measure.measure(args.world_size, modes=modes, out=out, profile=args.profile, **sizes)
    if report is None:
        return 0
    if args.json:
        print_json(report, formats.MEASUREMENT)
    else:
        _print_measurement(report)
    return 0 if report["ok"] else 1


def _print_measurement(report: dict[str, Any]) -> None:
    print(f"{'MB on each rank':<20}{'states':>9}{'planned':>9}{'peak':>9}{'moved':>9}{'step ms':>9}  agrees")
    for mode, found in report["modes"].items():
        moved = sum(found["collective_bytes"].values())
        sizes = (found["model_state_bytes"], found["planned_model_state_bytes"], found["peak_bytes"], moved)
        columns = "".join(f"{size / 1e6:>9.2f}" for size in sizes)
        agrees = "yes" if found["replicas_agree"] and found["modes_agree"] else "NO"
        print(f"{mode:<20}{columns}{found['step_ms']:>9.1f}  {agrees}")


def bench_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--gpu", action="store_true", help="run what needs a GPU, in under 10 minutes")
    add("--out", metavar="FILE", type=Path, help="the report (default: the next free gpu-bench.json)")
    add("--json", action="store_true", help="print the results as JSON")


def bench(args: argparse.Namespace) -> int:
    """Measure memory and speed on this machine's GPUs, beside the planner's estimates. Close other programs first."""
    if not args.gpu:
        raise UserError("Pass --gpu. To time labkit against its peers, run `make bench` in the course's repository.")
    noise.hush()
    out = args.out or files.free_name(Path("gpu-bench.json"))
    if out.exists():
        raise UserError(f"{out} exists already: choose another --out.")
    from labkit.finetune import gpu_bench as gpu

    with noise.output_to_stderr():
        report = gpu.run(out)
    if args.json:
        print_json(report, formats.GPU_BENCHMARK)
    else:
        for name, result in report["results"].items():
            print(f"ran      {name}")
            if result.get("planned_range"):
                low, high = result["planned_range"]
                print(
                    f"         a step took {result['measured_seconds']:.3f} s, and the plan says {low:.3f} to {high:.3f}"
                )
        for outcome in ("skipped", "failed"):
            for name, reason in report[outcome].items():
                print(f"{outcome:<9}{name}: {reason}")
        print(f"The figures are in {out}.")
    return 1 if report["failed"] else 0
