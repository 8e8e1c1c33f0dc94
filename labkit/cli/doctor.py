"""With no file, report on this environment. With accelerate or DeepSpeed configs, find what is wrong in them.

Exits 0 if there is no error (warnings allowed), 1 if there is one, and 2 if a file cannot be read."""

from __future__ import annotations

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from labkit import machine, planner
from labkit.arguments import whole
from labkit.planner import cards
from labkit.planner.setups import CHOICES
from labkit.ranks.anywhere import output_to_stderr


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", metavar="FILE", type=Path, nargs="*", help="accelerate YAML or DeepSpeed JSON")
    add("--model", help="also check its layer classes and, given a card, that it fits")
    add("--gpu", help="the card, such as H100 or 24GB (default: this machine's, if any)")
    add("--gpus", "--processes", type=whole(1), help="the world size, for a DeepSpeed file on its own")
    add("--method", "--variant", choices=CHOICES["method"], help="default: full")
    add("--batch", type=whole(1), help="on each GPU (default: 1)")
    add("--seq-len", type=whole(1), help="default: 2048")
    add("--checkpointing", action=argparse.BooleanOptionalAction, help="whether the trainer's own is on")
    add("--quant-storage", choices=["bfloat16", "float16", "float32", "uint8"], help="QLoRA's bnb_4bit_quant_storage")
    add("--json", action="store_true", help="print the findings as JSON")


def run(args: argparse.Namespace) -> int:
    if not args.files:
        return _environment(args.json)
    from labkit.configs import doctor

    options = {
        name: value
        for name in ("gpu", "gpus", "method", "batch", "seq_len", "checkpointing")
        if (value := getattr(args, name)) is not None
    }
    if args.gpu:
        cards.memory_of(args.gpu)
    if args.model:
        planner.load_shape(args.model)
        if not args.gpu and (here := machine.hardware()["gpus"]):
            options["gpu"] = f"{here[0]['memory_bytes'] / 1e9:.1f}GB"
    with output_to_stderr():
        each = [
            doctor.examine(path, model=args.model, beside=args.files, quant_storage=args.quant_storage, **options)
            for path in args.files
        ]
    found = list(dict.fromkeys(finding for findings in each for finding in findings))
    errors = sum(finding.level == "error" for finding in found)
    if args.json:
        print(
            json.dumps(
                {"format_version": 1, "ok": not errors, "findings": [asdict(finding) for finding in found]}, indent=1
            )
        )
    else:
        notes = ["Pass --gpu to learn whether it fits."] * bool(args.model and "gpu" not in options)
        print(
            *found,
            f"{errors} error(s) and {len(found) - errors} warning(s) in {len(args.files)} file(s).",
            *notes,
            sep="\n",
        )
    return 1 if errors else 0


def _environment(as_json: bool) -> int:
    from labkit.verify import environment

    report = environment.report()
    if as_json:
        print(json.dumps(report, indent=1))
    else:
        extras = ", ".join(f"{name} {version or 'missing'}" for name, version in report["optional"].items())
        print(
            machine.describe(),
            extras,
            f"C++ compiler: {report['compiler'] or 'none (only DeepSpeed offload on GPUs needs one)'}",
            sep="\n",
        )
        print(
            f"Two ranks: {report['two_ranks']['detail']}",
            *(f"error: {problem}" for problem in report["problems"]),
            sep="\n",
        )
    return 0 if report["ok"] else 1
