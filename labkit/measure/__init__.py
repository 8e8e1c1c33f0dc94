"""Train a deep MLP in each of PyTorch's distributed modes, and measure memory, traffic and time."""

from __future__ import annotations

import csv
import io
import json
import statistics
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from labkit import files, machine
from labkit.errors import UserError, did_you_mean
from labkit.measure import rank
from labkit.measure.modes import MODES
from labkit.measure.rank import Workload
from labkit.planner import Setup, shapes, textbook
from labkit.ranks import anywhere

TOLERANCE = 1e-3  # on the trained model's outputs, in fp32: Adam magnifies rounding in the smallest gradients
MAX_PARAMS = 2 * 10**9


def measure(
    world_size: int | None = None,
    *,
    modes: Sequence[str] = (),
    out: Path | None = None,
    profile: bool = False,
    device: str = "auto",
    **sizes: int,
) -> dict[str, Any] | None:
    """The summary; with `out`, also each rank's files. `sizes` are `Workload`'s. Under torchrun, None on all ranks but the first."""
    world_size, work = anywhere.world_size(world_size), Workload(**sizes)
    group = Setup(world_size, strategy="hsdp").group
    for mode in set(modes) - MODES.keys():
        raise UserError(f"There is no mode {mode!r}{did_you_mean(mode, MODES)}; the modes are {', '.join(MODES)}.")
    if world_size < 2 or ("hsdp" in modes and group == world_size):
        raise UserError("Measuring takes at least 2 ranks, and hsdp a number that makes two groups of two or more.")
    if work.params > MAX_PARAMS:
        raise UserError(f"That model has {work.params:,} parameters, and the limit is {MAX_PARAMS:,}.")
    names = list(dict.fromkeys(modes)) or [mode for mode in MODES if mode != "hsdp" or group < world_size]
    traces = str(out.resolve()) if out and profile else None
    ranks = anywhere.run(rank.run, names, work, group, traces, world_size=world_size, gpus=device != "cpu")
    if ranks is None:
        return None
    reference, first, summary = rank.one_process(work, world_size), ranks[0][names[0]]["output"], {}
    for mode in names:
        states = [found[mode] for found in ranks]
        outputs = [state.pop("output") for state in states]
        gaps = {
            name: max((output - other).abs().max().item() for output in outputs)
            for name, other in [("one_process", reference), ("first_mode", first)]
        }
        checks = {
            "replicas_agree": len({state["output_sha256"] for state in states}) == 1,
            "modes_agree": max(gaps.values()) <= TOLERANCE,
            "max_difference": gaps,
        }
        planned, _ = textbook.model_states(
            shapes.typical(work.params, "mlp"), Setup(world_size, precision="fp32", **MODES[mode])
        )
        checks["planned_model_state_bytes"] = float(sum(planned.values()))
        summary[mode] = checks | {
            "model_state_bytes": statistics.mean(state["model_state_bytes"] for state in states),
            "peak_bytes": max(state["memory"]["peak_bytes"] for state in states),
            "step_ms": statistics.median(row["step_ms"] for row in states[0]["iterations"] if not row["warmup"]),
            "local": states[0]["local"],
            "collective_bytes": states[0]["collective_bytes"],
        }
        for number, state in enumerate(states if out else ()):
            assert out is not None
            _write(
                out / f"{mode}.rank{number}",
                {"mode": mode, "rank": number, "world_size": world_size, **state, **checks},
            )
    ok = all(found["replicas_agree"] and found["modes_agree"] for found in summary.values())
    report = {
        "format_version": 1,
        "ok": ok,
        "world_size": world_size,
        "workload": asdict(work),
        "modes": summary,
        "hardware": machine.hardware(),
    }
    if out:
        files.write_whole(out / "summary.json", json.dumps(report, indent=1))
    return report


def _write(stem: Path, state: dict[str, Any]) -> None:
    rows, text = state.pop("iterations"), io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    files.write_whole(Path(f"{stem}.csv"), text.getvalue())
    files.write_whole(Path(f"{stem}.json"), json.dumps({"format_version": 1, **state}, indent=1))
