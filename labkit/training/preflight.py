"""Refuse a run that would fail or mislead, before any model is loaded."""

from __future__ import annotations

import argparse
import contextlib
import sys
from pathlib import Path
from typing import Any

from labkit import planner
from labkit.configs import doctor, findings
from labkit.errors import UserError
from labkit.training import launch


def check(options: argparse.Namespace) -> None:
    """Run the doctor on the config that launched us. Flags on the launcher's command line outrank the file."""
    given = launch.launcher_options()
    if "config_file" not in given or not (path := Path(given["config_file"])).is_file():
        return
    model = None
    with contextlib.suppress(UserError):  # loading it will give the better message
        model = planner.load_shape(options.model) and options.model
    for finding in doctor.examine(path, model=model, checkpointing=bool(options.checkpointing), **_card(options)):
        if finding.level != "error" or finding.key.rpartition(".")[2] in given:
            continue
        if finding.stops_labkit:
            raise UserError(str(finding))
        if finding.key == "(memory)" and launch.leads():  # an estimate must not stop a run that may fit
            print(f"Warning: {finding.problem} To fit, {finding.fix}", file=sys.stderr, flush=True)
    asked = int(given.get("num_processes") or findings.read(path)[0].get("num_processes") or launch.world_size())
    if asked != launch.world_size():
        raise UserError(f"{path} asks for {asked} processes, and {launch.world_size()} started.")


def _card(options: argparse.Namespace) -> dict[str, Any]:
    import torch

    if not torch.cuda.is_available() or not hasattr(options, "variant"):
        return {}
    gpu = f"{torch.cuda.get_device_properties(0).total_memory / 1e9:.1f}GB"
    return {
        "gpu": gpu,
        "method": options.variant,
        "batch": options.batch,
        "seq_len": options.max_length,
        "lora_rank": options.lora_rank,
    }
