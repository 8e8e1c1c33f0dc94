"""A run's folder, with its checkpoints, final model and report. Nothing in it is ever overwritten. Imports no torch."""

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

from labkit import files, formats
from labkit.errors import UserError
from labkit.finetune.training import checkpoints

TOKENS = ".tokens-"  # the start of the names of the files that hold a run's tokens while it starts


# Choosing the folder. `output_dir` and `resume` are as in `RunConfig`.


def _named_folder(output_dir: str | None, resume: str | None) -> Path | None:
    if output_dir is not None:
        return Path(output_dir).expanduser()
    if resume and not (Path(resume).expanduser() / checkpoints.SEAL).exists():
        return Path(resume).expanduser()  # it names a run and not a checkpoint, so the run goes on where it is
    return None


def finished_run(output_dir: str | None, resume: str | None) -> Path | None:
    """The folder, if the run in it has reached its end."""
    folder = _named_folder(output_dir, resume)
    if folder and (folder / "report.json").is_file() and (folder / "final").is_dir():
        return folder
    return None


def claim(output_dir: str | None, resume: str | None = None) -> tuple[Path, Path | None]:
    """A folder for this process alone, and the checkpoint to start from."""
    folder = _named_folder(output_dir, resume)
    if resume == "" and folder is None:
        raise UserError("--resume needs to know the run: pass --output-dir, or --resume FOLDER.")
    source = Path(resume).expanduser() if resume else None
    if source and not checkpoints.sealed(source):
        raise UserError(f"{resume} holds no whole checkpoint.")
    is_in_place = folder is not None and (resume == "" or (source and source.resolve() == folder.resolve()))
    start = checkpoints.newest_whole(source) if source and not is_in_place else None

    folder = folder or _new_folder()
    folder.mkdir(parents=True, exist_ok=True)
    _lock(folder)

    if is_in_place or (start and start.resolve().parent == folder.resolve()):
        own = checkpoints.newest_whole(folder)
        if start is None or (own and own.resolve() == start.resolve()):
            _clear_unfinished(folder, own)
            return folder, own
    for pattern in ("final", "report.json", "checkpoint-*", "config.json"):
        if found := next(folder.glob(pattern), None):
            raise UserError(
                f"{folder} already holds a run ({found.name}): choose another --output-dir, or go on with --resume."
            )
    _clear_unfinished(folder, None)
    return folder, start


def seal_to_resume(output_dir: str | None, resume: str | None) -> dict[str, Any] | None:
    """Return a seal of the run that is to be resumed. All the seals of one run say the same of its settings."""
    source = resume or (output_dir if resume == "" else None)
    for checkpoint in reversed(checkpoints.sealed(Path(source).expanduser())) if source else []:
        with contextlib.suppress(checkpoints.Damaged):
            return checkpoints.read_seal(checkpoint)
    return None


def _new_folder() -> Path:
    Path("runs").mkdir(exist_ok=True)
    numbers = itertools.count(1)
    while True:
        folder = Path("runs") / f"sft-{next(numbers)}"
        with contextlib.suppress(FileExistsError):  # making it is the test, so that two runs cannot take one name
            folder.mkdir()
            return folder


def _lock(folder: Path) -> None:
    """Until this process ends, however it ends."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UserError(f"Another run is writing to {folder} now: choose another --output-dir.") from None
    except OSError:
        pass  # some network file systems have no locks


def _clear_unfinished(folder: Path, start: Path | None) -> None:
    """Remove what a kill or a full disk left half written."""
    checkpoints.make_way(folder, start)
    shutil.rmtree(folder / ".final.part", ignore_errors=True)
    for path in folder.glob(f"{TOKENS}*"):
        path.unlink(missing_ok=True)


# The results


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
    # JSON has no NaN or infinity, though Python writes them.
    valid = json.loads(json.dumps(report), parse_constant=lambda _: None)
    text = json.dumps({"format_version": formats.RUN_REPORT, **valid}, indent=1)
    files.write_atomic(folder / "report.json", text)


def read_report(folder: str | Path) -> dict[str, Any]:
    """The report.json of the run in this folder."""
    path = Path(folder) / "report.json"
    if not path.exists():
        raise UserError(f"{folder} holds no report.json: its run has not started, or was stopped. Launch it again.")
    text = files.read_text(path, 100_000_000)
    try:
        report = json.loads(text)
        version = int(report["format_version"])
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is not a run report.") from None
    if version > formats.RUN_REPORT:
        raise UserError(f"{path} was written by a newer labkit (format {version}): upgrade to read it.")
    return report


def latest_run(parent: str | Path = "runs") -> Path:
    """The folder of the run that finished last."""
    reports = list(Path(parent).glob("*/report.json"))
    if not reports:
        raise UserError(f"There is no finished run in {parent}/: run the training cell first.")
    newest = max(reports, key=lambda path: path.stat().st_mtime_ns)
    for other in sorted(Path(parent).glob("sft-*")):
        if not (other / "report.json").exists() and other.stat().st_mtime_ns > newest.stat().st_mtime_ns:
            print(f"{other} has not finished. This is the older run in {newest.parent}.")
    return newest.parent
