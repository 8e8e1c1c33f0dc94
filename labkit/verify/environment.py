"""Can this machine run the course?"""

from __future__ import annotations

import shutil
from typing import Any

from labkit import machine, spawn
from labkit.verify import collectives


def report() -> dict[str, Any]:
    versions, hardware = machine.versions(), machine.hardware()
    problems = [f"{name} is not installed: run `make setup`." for name, version in versions.items() if version is None]
    try:
        sums = [found["all_reduce_sum"] for found in spawn(collectives.tour, world_size=2)]
        works = sums == collectives.closed_forms(2)["all_reduce_sum"]
        detail = "they start, and their all-reduce is right" if works else f"their all-reduce gave {sums}"
    except RuntimeError as error:
        works, detail = False, str(error)
    problems += [] if works else ["two ranks could not work together; a firewall that blocks loopback does that."]
    return {
        "format_version": 1,
        "ok": not problems,
        "problems": problems,
        "versions": versions,
        "optional": machine.versions(("deepspeed", "bitsandbytes", "torchao", "transformer-engine")),
        "hardware": hardware,
        "compiler": next((name for name in ("g++", "clang++", "c++") if shutil.which(name)), None),
        "two_ranks": {"ok": works, "detail": detail},
        "tiers": {
            tier: {"runs": not (reason := machine.why_not(tier, hardware["gpus"])), "reason": reason}
            for tier in machine.TIERS
        },
    }
