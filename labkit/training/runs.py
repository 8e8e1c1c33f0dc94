"""A run's folder and its report."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from labkit import files
from labkit.errors import UserError
from labkit.training import checkpoints

FORMAT_VERSION = 1


def _named(asked: str | None, resume: str | None) -> Path | None:
    """With `--resume RUN` and no `--output-dir`, the run goes on where it is."""
    if asked is None and resume and not (Path(resume).expanduser() / checkpoints.SEAL).exists():
        asked = resume
    return None if asked is None else Path(asked).expanduser()


def finished(asked: str | None, resume: str | None) -> Path | None:
    folder = _named(asked, resume)
    return folder if folder and (folder / "report.json").is_file() and (folder / "final").is_dir() else None


def claim(asked: str | None, resume: str | None = None) -> tuple[Path, Path | None]:
    """A folder in which nothing will be overwritten, and the checkpoint to start from. `resume` is as the flag."""
    folder, start = _named(asked, resume), None
    if resume:
        if not (found := checkpoints.whole(Path(resume).expanduser())):
            raise UserError(f"{resume} holds no whole checkpoint.")
        start = found[-1]
    elif resume is not None and folder is None:
        raise UserError("--resume needs to know the run: pass --output-dir, or --resume FOLDER.")
    if folder is None:
        Path("runs").mkdir(exist_ok=True)
        for number in itertools.count(1):
            with contextlib.suppress(FileExistsError):
                (folder := Path("runs") / f"sft-{number}").mkdir()
                break
    assert folder is not None
    folder.mkdir(parents=True, exist_ok=True)
    _lock(folder)
    own = checkpoints.whole(folder)
    if resume == "" or (start and own and start.resolve() == own[-1].resolve()):
        checkpoints.set_aside_unsealed(folder)
        return folder, own[-1] if own else None
    if taken := [p.name for name in ("final", "report.json", "checkpoint-*", "config.json") for p in folder.glob(name)]:
        raise UserError(
            f"{folder} already holds a run ({taken[0]}): choose another --output-dir, or go on with --resume."
        )
    return folder, start


def _lock(folder: Path) -> None:
    """Until this process ends, however it ends."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UserError(f"Another run is writing to {folder} now: choose another --output-dir.") from None
    except OSError:
        pass  # some network file systems have no locks


@contextlib.contextmanager
def final_folder(folder: Path) -> Iterator[Path]:
    """A folder to fill, which becomes `final` only once it is complete."""
    draft = folder / ".final.part"
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    yield draft
    if (folder / "final").exists():  # a run was killed between this and its report
        (folder / "final").rename(files.free_name(folder / "earlier-final"))
    draft.rename(folder / "final")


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
