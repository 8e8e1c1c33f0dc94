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

import torch

from labkit import files, formats, machine
from labkit.errors import UserError, did_you_mean
from labkit.measure import rank
from labkit.measure.modes import MODES
from labkit.measure.rank import Workload
from labkit.planner import Setup, shapes, textbook
from labkit.ranks import api, launcher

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
    """Measure each mode, and return the summary. With `out`, also write each rank's files there.

    `sizes` are the fields of `Workload`. Under torchrun, every rank except the first gets None.
    """
    world_size = launcher.choose_world_size(world_size)
    work = Workload(**sizes)
    names = _choose_modes(modes, world_size)
    if work.params > MAX_PARAMS:
        raise UserError(f"That model has {work.params:,} parameters, and the limit is {MAX_PARAMS:,}.")
    if out:
        out.mkdir(parents=True, exist_ok=True)
    traces = str(out.resolve()) if out and profile else None
    by_rank = api.spawn_or_join(rank.run, names, work, traces, world_size=world_size, use_gpus=device != "cpu")
    if by_rank is None:
        return None

    first = by_rank[0][names[0]]
    references = {"one_process": rank.one_process(work, world_size, first["device"]), "first_mode": first["output"]}
    summary = {}
    for mode in names:
        states = [found[mode] for found in by_rank]
        checks = _compare(states, references)
        checks["planned_model_state_bytes"] = _planned_bytes(work, mode, world_size)
        summary[mode] = checks | _summarise(states)
        if out:
            for number, state in enumerate(states):
                about = {"mode": mode, "rank": number, "world_size": world_size}
                _write(out / f"{mode}.rank{number}", about | state | checks)
    ok = all(found["replicas_agree"] and found["modes_agree"] for found in summary.values())
    report = {
        "format_version": formats.MEASUREMENT,
        "ok": ok,
        "world_size": world_size,
        "workload": asdict(work),
        "modes": summary,
        "hardware": machine.hardware(),
    }
    if out:
        files.write_atomic(out / "summary.json", json.dumps(report, indent=1))
    return report


def free_folder(asked: Path | None) -> Path:
    """Return the folder that the user asked for, or the next free runs/measure-N. It must hold no measurement."""

    def is_taken(folder: Path) -> bool:
        return (folder / "summary.json").exists()

    if asked and is_taken(asked):
        raise UserError(f"{asked} already holds a measurement: choose another --out.")
    return asked or files.free_name(Path("runs/measure"), is_taken)


def _choose_modes(asked: Sequence[str], world_size: int) -> list[str]:
    for mode in asked:
        if mode not in MODES:
            raise UserError(f"There is no mode {mode!r}{did_you_mean(mode, MODES)}; the modes are {', '.join(MODES)}.")
    possible = list(MODES)
    if world_size < 2 or not MODES["hsdp"].layout(world_size).is_hybrid:
        possible.remove("hsdp")
    if world_size < 2 or not set(asked) <= set(possible):
        raise UserError(
            "Measuring needs at least 2 ranks. The mode hsdp needs at least two groups of two ranks or more."
        )
    return list(dict.fromkeys(asked)) or possible


def _compare(states: list[dict[str, Any]], references: dict[str, torch.Tensor]) -> dict[str, Any]:
    """Compare the outputs of the ranks' trained models with one another, and with each reference."""
    gaps = {
        name: max((state["output"] - reference).abs().max().item() for state in states)
        for name, reference in references.items()
    }
    return {
        "replicas_agree": len({state["output_sha256"] for state in states}) == 1,
        "modes_agree": max(gaps.values()) <= TOLERANCE,
        "max_difference": gaps,
    }


def _planned_bytes(work: Workload, mode: str, world_size: int) -> float:
    setup = Setup.of(layout=MODES[mode].layout(world_size), precision="fp32")
    states, _ = textbook.model_states(shapes.typical(work.params, "mlp"), setup)
    return float(sum(states.values()))


def _summarise(states: list[dict[str, Any]]) -> dict[str, Any]:
    timed = [row["step_ms"] for row in states[0]["iterations"] if not row["warmup"]]
    return {
        "model_state_bytes": statistics.mean(state["model_state_bytes"] for state in states),
        "peak_bytes": max(state["memory"]["peak_bytes"] for state in states),
        "step_ms": statistics.median(timed),
        "local": states[0]["local"],
        "collective_bytes": states[0]["collective_bytes"],
    }


def _write(stem: Path, state: dict[str, Any]) -> None:
    del state["output"]  # a tensor; its hash stays
    rows = state.pop("iterations")
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    files.write_atomic(Path(f"{stem}.csv"), text.getvalue())
    files.write_atomic(Path(f"{stem}.json"), json.dumps({"format_version": formats.MEASUREMENT, **state}, indent=1))
