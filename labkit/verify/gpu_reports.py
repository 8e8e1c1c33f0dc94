"""Read the reports that `labkit verify --gpu` has written on real cards. The README and the labs quote only these.

`python -m labkit.verify.gpu_reports` prints the README's row on GPUs.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from labkit import formats
from labkit.errors import UserError

FOLDER = Path(__file__).with_name("reports")
NOTHING_YET = "No part of labkit has run on a GPU yet, so there are no measured figures to show here."


def kept() -> list[dict[str, Any]]:
    """Return the kept reports, oldest first."""
    reports = []
    for path in sorted(FOLDER.glob("*.json")):
        report = json.loads(path.read_text(encoding="utf-8"))
        if report["format_version"] > formats.GPU_REPORT:
            raise UserError(f"{path.name} was written by a newer labkit.")
        if report["is_rehearsal"] or not report["hardware"]["gpus"]:
            raise UserError(f"{path.name} is a rehearsal, and {FOLDER.name}/ holds only reports from real cards.")
        reports.append(report)
    return sorted(reports, key=lambda report: report["date"])


def _newest_results() -> dict[str, dict[tuple[str, str], dict[str, Any]]]:
    """Return, for each machine, the newest result of each check that has run there, by its part and its name."""
    machines: dict[str, dict[tuple[str, str], dict[str, Any]]] = {}
    for report in kept():
        machine = f"{report['cards']} x {report['hardware']['gpus'][0]['name']}, torch {report['versions']['torch']}"
        results = machines.setdefault(machine, {})
        for part, found in report["parts"].items():
            for check, result in found["checks"].items():
                if result["status"] != "skipped":
                    results[part, check] = result
    return machines


def readme_rows() -> list[str]:
    """Return the rows on GPUs of the README's table "What has run where"."""
    rows = []
    for machine, results in _newest_results().items():
        parts = ", ".join(f"`{part}`" for part in dict.fromkeys(part for part, _ in results))
        failed = [check for (_, check), result in results.items() if result["status"] == "failed"]
        outcome = f"{len(results) - len(failed)} checks have passed"
        if failed:
            outcome += f", and **these have failed:** {'; '.join(failed)}"
        rows.append(f"| {machine} | the parts {parts} of the [acceptance run](docs/gpus.md): {outcome} |")
    never = "**nothing yet.** The NCCL, CUDA, Transformer Engine and vLLM paths have never run"
    return rows or [f"| any GPU | {never}; see [GPUs and clusters](docs/gpus.md) |"]


def _rows(part: str, figures: dict[str, str]) -> Iterator[dict[str, Any]]:
    for machine, results in _newest_results().items():
        for (its_part, check), result in results.items():
            if its_part == part and "figures" in result:
                own = {title: result["figures"].get(name) for name, title in figures.items()}
                yield {"machine": machine, "run": check, "check": result["status"], **own}


def show(part: str, **figures: str) -> None:
    """Print a table of one part's checks on real cards. Each keyword is a figure's key, and its value is the title."""
    import pandas as pd

    if rows := list(_rows(part, figures)):
        print(pd.DataFrame(rows).to_string(index=False, float_format="{:,.2f}".format))
    else:
        print("This has not been measured on a GPU yet." if kept() else NOTHING_YET)


if __name__ == "__main__":
    print(*readme_rows(), sep="\n")
