"""The options of `labkit grade`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from labkit.classroom import reading
from labkit.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Options:
    """The folder remembers the seed, the sheet, the roster, the late penalty and the assigned editions."""

    upgrade: reading.Upgrade
    lab: str | None = None
    jobs: int = 1
    seconds: float = 10
    seed: int | None = None
    regrade: bool = False
    undo: bool = False
    assigned: Path | None = None
    sheet: Path | None = None
    column: str | None = None
    overwrite: bool = False
    roster: Path | None = None
    encoding: str = "utf-8"  # of the sheet and the roster
    late_penalty: float | None = None
    no_sandbox: bool = False
    is_on_gradescope: bool = False

    def require_consistent(self, source: Path | None, out: Path | None) -> None:
        for name in ("sheet", "roster", "regrade", "undo", "assigned"):
            if getattr(self, name) and not out:
                raise UserError(f"--{name} needs --out, the folder that keeps the term.")
        if self.undo and source:
            raise UserError("--undo takes back the folder's last download, so name no submissions.")
        if (self.column or self.overwrite) and not self.sheet:
            raise UserError("--column and --overwrite belong to --sheet.")
        if source is None and not (out and (out / "records").is_dir()):
            raise UserError("Name the notebook, folder or zip to grade (see labkit grade --help).")
        if source and out and out.resolve() == source.resolve():
            raise UserError("--out must not be the submissions themselves, which are never changed.")
