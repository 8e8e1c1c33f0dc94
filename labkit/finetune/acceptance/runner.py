"""Run the parts of the acceptance run, and print and record each check's result as it comes."""

from __future__ import annotations

import importlib
import os
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any
from unittest import mock

from labkit import machine
from labkit.finetune.acceptance import report
from labkit.finetune.acceptance.checks import Check, Skipped
from labkit.finetune.acceptance.rig import Rig

PART_SECONDS = 450  # with the imports, a part stays under eight minutes
REHEARSAL_SECONDS = 3600  # a slow CPU is no fault
_LEAST_SECONDS = 45  # a check is not started with less time than this
_TIMED_PARTS = ("planner", "ladder")  # their checks run one at a time, since each needs the whole card
_OFFLINE = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}


def run(parts: list[str], out: Path, cards: int, *, is_rehearsal: bool) -> dict[str, Any]:
    """Run the parts, write the report to `out` as they go, and return it."""
    record = report.Report(out, parts, cards, is_rehearsal=is_rehearsal)
    with mock.patch.dict(os.environ, _OFFLINE):
        for part in parts:
            _say(f"\n{part}")
            began = time.monotonic()
            with tempfile.TemporaryDirectory(prefix="labkit-", ignore_cleanup_errors=True) as scratch:
                seconds = REHEARSAL_SECONDS if is_rehearsal else PART_SECONDS
                _run_part(part, Rig(Path(scratch), cards, seconds, is_rehearsal=is_rehearsal), record)
            record.end_part(part, time.monotonic() - began)
    return record.data


def _run_part(part: str, rig: Rig, record: report.Report) -> None:
    checks = importlib.import_module(f"{__package__}.{part}").checks(rig)
    # A tiny run spends nearly all its time on imports, so several can share the card.
    at_once = 1 if part in _TIMED_PARTS else min(max(machine.usable_cores() // 2, 2), 6)
    pool = ThreadPoolExecutor(at_once)
    try:
        names = {pool.submit(_result_of, check, rig): check.name for check in checks}
        for done in as_completed(names):
            record.add(part, names[done], done.result())
            _say(_in_words(names[done], done.result()))
    finally:
        pool.shutdown(cancel_futures=True)


def _result_of(check: Check, rig: Rig) -> dict[str, Any]:
    if rig.seconds_left < _LEAST_SECONDS:
        return report.of_reason("skipped", "the part's time ran out")
    try:
        return report.of_finding(check.run())
    except Skipped as reason:
        return report.of_reason("skipped", str(reason))
    except Exception as error:  # one broken check must not cost the others their time on the card
        traceback.print_exception(error)  # in full, since the report keeps only its end
        return report.of_reason("failed", f"{type(error).__name__}: {error}")


def _in_words(name: str, result: dict[str, Any]) -> str:
    mark = {"passed": "ok", "failed": "FAIL", "skipped": "skip"}[result["status"]]
    lines = [f"  {mark:<5} {name}"]
    if "reason" in result:
        lines[0] += f": {result['reason'].splitlines()[-1]}"
    for measure in result.get("measures", []):
        value = "not finite" if measure["value"] is None else f"{measure['value']:.2g}"
        remark = "" if measure["ok"] else "  <- too large"
        lines.append(f"          {measure['name']}: {value} (tolerance {measure['tolerance']:g}){remark}")
    return "\n".join(lines)


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
