"""Refuse a run that would fail or mislead, before anything slow is loaded."""

from __future__ import annotations

import argparse
from pathlib import Path

import yaml

from labkit import files
from labkit.errors import UserError
from labkit.training import launch


def check(options: argparse.Namespace) -> None:
    given = launch.launcher_options()
    if "config_file" not in given or not Path(given["config_file"]).is_file():
        return
    path = Path(given["config_file"])
    config = yaml.safe_load(files.read_text(path, 1_000_000))
    asked = int(given.get("num_processes", config.get("num_processes", launch.world_size())))
    if asked != launch.world_size():
        raise UserError(
            f"{path} asks for {asked} processes, and {launch.world_size()} started: run `labkit doctor {path}`."
        )
