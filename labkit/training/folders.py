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

SEAL = "labkit.json"  # written last into a checkpoint, once every rank has finished its part
_MARK = ".labkit-run"  # in a run's folder: the checkpoints here are ours, even before one is sealed
SHARDED_WEIGHTS = "pytorch_model_fsdp_0"  # in a checkpoint of FSDP2, or of tensor parallelism
TOKENS = ".tokens-"  # the start of the names of the files that hold a run's tokens while it starts


# Choosing the folder. `output_dir` and `resume` are as in `RunConfig`.


def _named_folder(output_dir: str | None, resume: str | None) -> Path | None:
    if output_dir is not None:
        return Path(output_dir).expanduser()
    if resume and not (Path(resume).expanduser() / SEAL).exists():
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
    start = None
    if resume:
        start = _newest_checkpoint(Path(resume).expanduser())
        if start is None:
            raise UserError(f"{resume} holds no whole checkpoint.")

    folder = folder or _new_folder()
    folder.mkdir(parents=True, exist_ok=True)
    _lock(folder)

    own = _newest_checkpoint(folder)
    goes_on_in_place = resume == "" or (start and own and start.resolve() == own.resolve())
    if goes_on_in_place:
        _clear_unfinished(folder)
        return folder, own
    for pattern in ("final", "report.json", "checkpoint-*", "config.json"):
        if found := next(folder.glob(pattern), None):
            raise UserError(
                f"{folder} already holds a run ({found.name}): choose another --output-dir, or go on with --resume."
            )
    _clear_unfinished(folder)
    return folder, start


def seal_to_resume(output_dir: str | None, resume: str | None) -> dict[str, Any] | None:
    """That of the checkpoint which `claim` will start from."""
    source = resume or (output_dir if resume == "" else None)
    checkpoint = _newest_checkpoint(Path(source).expanduser()) if source else None
    return read_seal(checkpoint) if checkpoint else None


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


# Checkpoints


def _checkpoints_by_step(folder: Path) -> list[Path]:
    steps = {path: path.name.removeprefix("checkpoint-") for path in folder.glob("checkpoint-*")}
    return sorted((path for path, step in steps.items() if step.isdigit()), key=lambda path: int(steps[path]))


def sealed_checkpoints(folder: Path) -> list[Path]:
    """Those that no kill cut short, oldest first. `folder` is a run, or one checkpoint."""
    return [path for path in [folder, *_checkpoints_by_step(folder)] if (path / SEAL).is_file()]


def _newest_checkpoint(folder: Path) -> Path | None:
    sealed = sealed_checkpoints(folder)
    return sealed[-1] if sealed else None


def _clear_unfinished(folder: Path) -> None:
    """Remove what a kill or a full disk left half written."""
    is_ours = (folder / _MARK).exists() or bool(sealed_checkpoints(folder))
    for path in _checkpoints_by_step(folder):
        if (path / SEAL).is_file():
            continue
        if is_ours:
            shutil.rmtree(path)
        else:  # it may be another trainer's, and whole
            path.rename(files.free_name(path.with_name(f"earlier-{path.name}")))
    shutil.rmtree(folder / ".final.part", ignore_errors=True)
    for path in folder.glob(f"{TOKENS}*"):
        path.unlink(missing_ok=True)


def mark_as_ours(folder: Path) -> None:
    (folder / _MARK).touch()


def seal(checkpoint: Path, contents: dict[str, Any]) -> None:
    """Mark the checkpoint as complete."""
    files.write_atomic(checkpoint / SEAL, json.dumps({"format_version": formats.CHECKPOINT, **contents}, indent=1))


def prune(folder: Path, keep: int) -> None:
    """Delete all but the newest checkpoints."""
    for old in sealed_checkpoints(folder)[:-keep]:
        (old / SEAL).unlink()  # first, so that a kill cannot leave half a checkpoint that looks complete
        shutil.rmtree(old)


def read_seal(checkpoint: Path) -> dict[str, Any]:
    try:
        found = dict(json.loads((checkpoint / SEAL).read_bytes()))
        version = int(found["format_version"])
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{checkpoint / SEAL} is damaged: resume from an earlier checkpoint.") from None
    if version > formats.CHECKPOINT:
        raise UserError(f"{checkpoint} was written by a newer labkit: upgrade to resume it.")
    return found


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


def file_sizes(folder: Path) -> dict[str, int]:
    return {str(path.relative_to(folder)): path.stat().st_size for path in sorted(folder.rglob("*")) if path.is_file()}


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
