"""Run several notebooks without a browser, and say how each run went."""

from __future__ import annotations

import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat
from tqdm import tqdm

from labkit import files
from labkit.checks.verdicts import shown_in
from labkit.classroom import kernels, reading
from labkit.errors import UserError


@dataclass
class Outcome:
    notebook: str
    output: str
    seconds: float
    problem: str | None
    checks_passed: int
    checks_failed: int
    checks_not_attempted: int

    @property
    def ok(self) -> bool:
        return not self.problem and not self.checks_failed

    def __str__(self) -> str:
        counts = {
            "passed": self.checks_passed,
            "failed": self.checks_failed,
            "not attempted": self.checks_not_attempted,
        }
        checks = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
        detail = self.problem or (f"checks: {checks}" if checks else "no checks")
        return f"{'ok    ' if self.ok else 'FAILED'}  {Path(self.output).name}  {self.seconds:.0f} s  {detail}"


def run_all(
    paths: list[Path], out: Path, *, parameters: dict[str, Any], jobs: int, timeout: int | None
) -> list[Outcome]:
    """Run each notebook in a folder of its own under `out`, and save the executed notebook beside that folder."""
    notebooks = [reading.read(path) for path in paths]
    for path, notebook in zip(paths, notebooks, strict=True):
        known = [
            name for cell in notebook.cells if reading.tagged(cell, "parameters") for name in reading.assigned(cell)
        ]
        if unknown := [name for name in parameters if name not in known]:
            raise UserError(f"{path.name} has no parameter {unknown[0]}; it has {', '.join(known) or 'none'}.")
    out.mkdir(parents=True, exist_ok=True)
    targets = _output_paths(paths, out)
    running = [kernels.Kernel() for _ in paths]
    bar = tqdm(total=sum(len(notebook.cells) for notebook in notebooks), unit="cell", leave=False, disable=None)

    def run(index: int) -> tuple[int, kernels.Run, float]:
        folder = targets[index].with_suffix("")
        began = time.monotonic()
        folder.mkdir(exist_ok=True)
        bar.write(f"running {paths[index].name}", file=sys.stderr)
        done = kernels.execute(
            notebooks[index],
            folder,
            parameters=parameters,
            kernel=running[index],
            on_cell=lambda _: bar.update(),
            execution_timeout=timeout,
        )
        return index, done, time.monotonic() - began

    outcomes = {}
    with bar, ThreadPoolExecutor(jobs) as pool:
        futures = [pool.submit(run, index) for index in range(len(paths))]
        try:
            for future in as_completed(futures):
                index, done, seconds = future.result()
                files.write_unless_edited(out, {targets[index].name: nbformat.writes(done.notebook)})
                counts = _tally(done.notebook)
                outcomes[index] = Outcome(str(paths[index]), str(targets[index]), seconds, done.problem, *counts)
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            for kernel in running:
                kernel.end()
            raise
    return [outcomes[index] for index in sorted(outcomes)]


def _output_paths(inputs: list[Path], out: Path) -> list[Path]:
    """Return a path for each input's result. It is never an input, or an earlier result that the user has edited."""
    reserved = {path.resolve() for path in inputs}

    def is_taken(path: Path) -> bool:
        return path.resolve() in reserved or not files.is_unedited(path)

    outputs = []
    for path in inputs:
        outputs.append(files.free_name(out / f"{path.stem}.ipynb", is_taken))
        reserved.add(outputs[-1].resolve())
    return outputs


def _tally(notebook: Any) -> tuple[int, int, int]:
    """Count the checks that passed, those that failed, and those that were not attempted."""
    verdicts = shown_in(notebook.cells)
    passed = sum(v.passed for v in verdicts)
    skipped = sum(not v.attempted for v in verdicts)
    return passed, len(verdicts) - passed - skipped, skipped
