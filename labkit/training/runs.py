"""A run's folder and its report."""

from __future__ import annotations

import itertools
import json
from pathlib import Path
from typing import Any

from labkit import files
from labkit.errors import UserError

FORMAT_VERSION = 1


def claim_folder(asked: str | None) -> Path:
    """A folder in which nothing will be overwritten."""
    if asked is None:
        Path("runs").mkdir(exist_ok=True)
        for number in itertools.count(1):
            try:
                (folder := Path("runs") / f"sft-{number}").mkdir()
                return folder
            except FileExistsError:
                continue
    folder = Path(str(asked)).expanduser()
    if taken := [p.name for name in ("final", "report.json", "checkpoint-*") for p in folder.glob(name)]:
        raise UserError(f"{folder} already holds a run ({taken[0]}): choose another --output-dir.")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def write_report(folder: Path, report: dict[str, Any]) -> None:
    files.write_whole(folder / "report.json", json.dumps({"format_version": FORMAT_VERSION, **report}, indent=1))


def read_report(folder: str | Path) -> dict[str, Any]:
    path = Path(folder) / "report.json"
    try:
        report = json.loads(files.read_text(path, 100_000_000))
        version = int(report["format_version"])
    except UserError:
        raise
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is not a run report.") from None
    if version > FORMAT_VERSION:
        raise UserError(f"{path} was written by a newer labkit (format {version}): upgrade to read it.")
    return report


def latest(parent: str | Path = "runs") -> Path:
    """The folder of the run that finished last."""
    reports = list(Path(parent).glob("*/report.json"))
    if not reports:
        raise UserError(f"There is no finished run in {parent}/: run the training cell first.")
    return max(reports, key=lambda path: path.stat().st_mtime_ns).parent
