"""The commands that prove and measure things on this machine: verify and measure."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

from labkit import files, formats, machine, noise
from labkit.arguments import integer, print_json
from labkit.errors import UserError, did_you_mean
from labkit.finetune import acceptance
from labkit.ranks import launcher


def verify_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--world-size", type=integer(2, 64), help="ranks (default: 2, or what torchrun started)")
    add("--steps", type=integer(1, 1000), help="optimizer steps (default: 8)")
    add("--seed", type=integer(0, 2**31), help="default: 0")
    add("--json", action="store_true", help="print the results as JSON")

    add = parser.add_argument_group(
        "the acceptance run", "It needs no network. Close other programs first."
    ).add_argument
    add("--gpu", action="store_true", help="prove the trainers, the kernels and the planner on this machine's cards")
    add("--parts", metavar="A,B", help=f"each takes under 8 minutes (default: {','.join(acceptance.PARTS)})")
    add("--out", metavar="FILE", type=Path, help="the report (default: the next free gpu-report.json)")
    add(
        "--rehearse",
        metavar="CARDS",
        type=integer(1, 8),
        nargs="?",
        const=1,
        help="run the same parts on the CPU at tiny sizes, as if there were this many cards (default: 1)",
    )


def verify(args: argparse.Namespace) -> int:
    """Check each collective against its closed form, and prove that data parallelism equals one process.

    Also runs under `torchrun -m labkit verify`. With --gpu, run the acceptance run. Exits 1 if anything disagrees.
    """
    plain = {name: value for name in ("world_size", "steps", "seed") if (value := getattr(args, name)) is not None}
    if args.gpu and (plain or launcher.is_launched()):
        raise UserError(
            "--gpu starts its own ranks on all the visible cards: run it without a launcher, --world-size, --steps and --seed."
        )
    if args.gpu:
        return _accept(args)
    if args.parts is not None or args.out or args.rehearse:
        raise UserError("--parts, --out and --rehearse belong to --gpu.")
    import labkit.verify

    report = labkit.verify.verify(**plain)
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
    if report["backend"] == "gloo" and machine.card_count():
        print("These ranks did not use a GPU. To test this machine's cards, run `labkit verify --gpu`.")


def _chosen_parts(typed: str | None) -> list[str]:
    if typed is None:
        return list(acceptance.PARTS)
    names = typed.lower().replace(",", " ").split() or [""]
    for name in names:
        if name not in acceptance.PARTS:
            known = ", ".join(acceptance.PARTS)
            raise UserError(f"There is no part {name!r}{did_you_mean(name, acceptance.PARTS)}. The parts are {known}.")
    return list(dict.fromkeys(names))


def _accept(args: argparse.Namespace) -> int:
    parts = _chosen_parts(args.parts)
    out = args.out or files.free_name(Path("gpu-rehearsal.json" if args.rehearse else "gpu-report.json"))
    if out.exists():
        raise UserError(f"{out} exists already: choose another --out.")
    if args.rehearse:
        machine.hide_cards()
    noise.hush()
    from labkit.finetune.acceptance import runner
    from labkit.verify import gpu_stack

    problems = gpu_stack.problems()
    cards = args.rehearse or machine.card_count()
    if not cards:
        cause = problems[0] if problems else "torch sees no card. To try the same parts on the CPU, add --rehearse."
        print(f"FAIL: nothing has run on a GPU, because {cause}", file=sys.stderr)
        if args.json:
            print_json({"ok": False, "problem": cause}, formats.GPU_REPORT)
        return 1
    for problem in problems:
        print(f"Warning: {problem}", file=sys.stderr)

    with noise.output_to_stderr():
        report = runner.run(parts, out, cards, is_rehearsal=bool(args.rehearse))
    if args.json:
        print_json(report, formats.GPU_REPORT)
    else:
        counts = ", ".join(f"{count} {status}" for status, count in report["counts"].items())
        print(f"\n{counts}. The report is in {out}.")
        if args.rehearse:
            print("This was a rehearsal on the CPU. It proves nothing about a GPU.")
    return 0 if report["ok"] else 1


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
