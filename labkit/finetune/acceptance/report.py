"""The acceptance run's report. It is written again after every check, and it names no path, user or host."""

from __future__ import annotations

import contextlib
import datetime
import getpass
import json
import math
import re
import socket
from pathlib import Path
from typing import Any

import torch

from labkit import files, formats, machine
from labkit.finetune.acceptance.checks import Finding
from labkit.verify import gpu_stack

_MOST_CHARACTERS = 1500  # of an error, whose end says the most
_OPTIONAL = ("triton", "bitsandbytes", "deepspeed", "torchao", "transformer-engine", "flash-attn")


def without_private_words(text: str) -> str:
    """Cut each path down to its last part, and leave out the names of the user and the host, and IP addresses."""
    text = re.sub(r"""(?<=["'])/[^"'\n]*/""", "", text)  # in quotes, a path may have spaces
    text = re.sub(r"""(?<![\w/])~?/(?:[^\s/"']+/)+""", "", text)
    text = re.sub(r"\b\d{1,3}(?:\.\d{1,3}){3}\b", "ADDRESS", text)
    names = {socket.gethostname(): "HOST"}
    with contextlib.suppress(KeyError, OSError):  # in a container, the user may have no name
        names[getpass.getuser()] = "USER"
    for name, stand_in in names.items():
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", stand_in, text)
    return text


def of_finding(finding: Finding) -> dict[str, Any]:
    measures = [
        {"name": m.name, "value": m.value if math.isfinite(m.value) else None, "tolerance": m.tolerance, "ok": m.holds}
        for m in finding.measures
    ]
    status = "passed" if all(measure.holds for measure in finding.measures) else "failed"
    return {"status": status, "measures": measures, "figures": finding.figures}


def of_reason(status: str, reason: str) -> dict[str, Any]:
    return {"status": status, "reason": without_private_words(reason.strip())[-_MOST_CHARACTERS:]}


class Report:
    def __init__(self, path: Path, parts: list[str], cards: int, *, is_rehearsal: bool) -> None:
        self.path = path
        self.data: dict[str, Any] = {
            "format_version": formats.GPU_REPORT,
            "is_rehearsal": is_rehearsal,  # a rehearsal runs on the CPU, and proves nothing about a card
            "ok": False,
            "date": datetime.date.today().isoformat(),
            "hardware": machine.hardware(),
            "cards": cards,
            "driver": gpu_stack.driver_version(),
            "cuda": torch.version.cuda,
            "versions": machine.versions() | machine.versions(_OPTIONAL),
            "parts": {name: {"is_complete": False, "seconds": 0, "checks": {}} for name in parts},
        }
        self.write()

    def add(self, part: str, check: str, result: dict[str, Any]) -> None:
        self.data["parts"][part]["checks"][check] = result
        self.write()

    def end_part(self, part: str, seconds: float) -> None:
        self.data["parts"][part].update(is_complete=True, seconds=round(seconds))
        self.write()

    def write(self) -> None:
        parts = self.data["parts"].values()
        statuses = [result["status"] for part in parts for result in part["checks"].values()]
        self.data["counts"] = {status: statuses.count(status) for status in ("passed", "failed", "skipped")}
        is_complete = all(part["is_complete"] for part in parts)
        self.data["ok"] = is_complete and "passed" in statuses and "failed" not in statuses
        files.write_atomic(self.path, json.dumps(self.data, indent=1) + "\n")
