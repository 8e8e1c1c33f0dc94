"""A run's folder, which holds its checkpoints, final model and report. Nothing is overwritten. Imports no torch."""

from __future__ import annotations

import contextlib
import itertools
import json
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from labkit import files, formats
from labkit.errors import UserError
from labkit.finetune.training import checkpoints
from labkit.finetune.training.checkpoints import Opener

TOKENS = ".tokens-"  # the start of the names of the files that hold a run's tokens while it starts


@dataclass(frozen=True)
class Claim:
    folder: Path  # no other run is writing to it
    start: Path | None  # the checkpoint to resume from


# Choosing the folder. `output_dir` and `resume` are as in `RunConfig`.


def _named_folder(output_dir: str | None, resume: str | None) -> Path | None:
    if output_dir is not None:
        return Path(output_dir).expanduser()
    if resume and not (Path(resume).expanduser() / checkpoints.SEAL).exists():
        return Path(resume).expanduser()  # it names a run and not a checkpoint, so the run continues in that folder
    return None


def finished_run(output_dir: str | None, resume: str | None) -> Path | None:
    """Return the run's folder if that run has reached its end, and otherwise None."""
    folder = _named_folder(output_dir, resume)
    if folder and (folder / "report.json").is_file() and (folder / "final").is_dir():
        return folder
    return None


@contextlib.contextmanager
def claim(output_dir: str | None, resume: str | None, opener: Opener) -> Iterator[Claim]:
    """Choose the run's folder and the checkpoint to start from. The folder is locked until the block ends."""
    folder = _named_folder(output_dir, resume)
    if resume == "" and folder is None:
        raise UserError("--resume needs to know the run: pass --output-dir, or --resume FOLDER.")
    is_in_place = resume == ""
    start = None
    if resume:
        source = Path(resume).expanduser()
        if not checkpoints.sealed(source):
            raise UserError(f"{resume} holds no whole checkpoint.")
        is_in_place = folder is not None and source.resolve() == folder.resolve()
        if not is_in_place:
            start = checkpoints.newest_whole(source, opener)

    folder = folder or _new_folder()
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        if is_in_place:
            start = checkpoints.newest_whole(folder, opener)
        elif start and _is_newest_in(folder, start, opener):
            start = folder / start.resolve().name
        else:
            _require_no_run_in(folder)
        _clear_unfinished(folder, start)
        yield Claim(folder, start)


def _is_newest_in(folder: Path, checkpoint: Path, opener: Opener) -> bool:
    if checkpoint.resolve().parent != folder.resolve():
        return False
    return checkpoints.newest_whole(folder, opener) == folder / checkpoint.resolve().name


def _require_no_run_in(folder: Path) -> None:
    for pattern in ("final", "report.json", "checkpoint-*", "config.json"):
        if found := next(folder.glob(pattern), None):
            raise UserError(
                f"{folder} already holds a run ({found.name}): choose another --output-dir, or continue with --resume."
            )


def seal_to_resume(output_dir: str | None, resume: str | None, opener: Opener) -> dict[str, Any] | None:
    """Return any readable seal of the run that is to be resumed. All the seals of one run hold the same settings."""
    source = output_dir if resume == "" else resume
    if not source:
        return None
    for checkpoint in reversed(checkpoints.sealed(Path(source).expanduser())):
        with contextlib.suppress(checkpoints.Damaged):
            return opener.checkpoint(checkpoint).seal
    return None


def _new_folder() -> Path:
    Path("runs").mkdir(exist_ok=True)
    numbers = itertools.count(1)
    while True:
        folder = Path("runs") / f"sft-{next(numbers)}"
        with contextlib.suppress(FileExistsError):  # only one of two runs can make the same folder
            folder.mkdir()
            return folder


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keep other runs out of the folder. The operating system releases the lock if this process is killed."""
    import filelock

    # A soft lock would outlive a run that is killed, and could then block its resumption.
    lock = filelock.FileLock(folder / ".lock", blocking=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise UserError(f"Another run is writing to {folder} now: choose another --output-dir.") from None
    except (OSError, NotImplementedError):
        pass  # some network file systems have no locks
    try:
        yield
    finally:
        (folder / ".lock").unlink(missing_ok=True)
        lock.release()


def _clear_unfinished(folder: Path, start: Path | None) -> None:
    """Remove what a kill or a full disk left half written."""
    checkpoints.make_way(folder, start)
    shutil.rmtree(folder / ".final.part", ignore_errors=True)
    for path in folder.glob(f"{TOKENS}*"):
        path.unlink(missing_ok=True)


# The results


@contextlib.contextmanager
def final_folder(folder: Path) -> Iterator[Path]:
    """Yield a folder to fill, which is renamed to `final` only once it is complete."""
    draft = folder / ".final.part"
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    yield draft
    if (folder / "final").exists():  # a run was killed after saving its model, but before its report
        (folder / "final").rename(files.free_name(folder / "earlier-final"))
    draft.rename(folder / "final")


def write_report(folder: Path, report: dict[str, Any]) -> None:
    # JSON has no NaN or infinity, though Python writes them.
    valid = json.loads(json.dumps(report), parse_constant=lambda _: None)
    text = json.dumps({"format_version": formats.RUN_REPORT, **valid}, indent=1)
    files.write_atomic(folder / "report.json", text)


def read_report(folder: str | Path) -> dict[str, Any]:
    """Return the contents of the report.json in a run's folder."""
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
    """Return the folder of the run that finished last."""
    reports = list(Path(parent).glob("*/report.json"))
    if not reports:
        raise UserError(f"There is no finished run in {parent}/: run the training cell first.")
    newest = max(reports, key=lambda path: path.stat().st_mtime_ns)
    for other in sorted(Path(parent).glob("sft-*")):
        if not (other / "report.json").exists() and other.stat().st_mtime_ns > newest.stat().st_mtime_ns:
            print(f"{other} has not finished. This is the older run in {newest.parent}.")
    return newest.parent
