"""Fit the time model's constants to measured runs: `python -m benchmarks.calibration RUNS.csv [--models DIR]`.

The table has a `model`, a `tokens_per_second_per_gpu`, perhaps a `source`, and otherwise options of `labkit plan`.
If it has runs with tensor or pipeline parallelism, their constants are fitted, and the others are left as they are.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from labkit import planner
from labkit.arguments import Parser, run_command
from labkit.classroom.grading import csv_files
from labkit.errors import UserError
from labkit.planner import Setup, Shape, cards, timing
from labkit.planner.efficiency import Efficiency
from labkit.planner.speed import why_none

FITTED = (
    "products",
    "products_since_hopper",
    "attention",
    "attention_since_hopper",
    "memory",
    "contention",
    "hop_seconds",
)
FITTED_TO_LAYOUTS = ("collective_seconds", "network_hop_seconds", "stage_seconds")
NOISE = 0.03  # a run that is further off than this weighs less, so that one bad run cannot pull the fit
_SPEED = "tokens_per_second_per_gpu"


@dataclass(frozen=True)
class Run:
    model: str
    shape: Shape
    setup: Setup
    card: cards.Card
    tokens_per_second: float


def read(path: Path, models: Path | None = None, common: Sequence[str] = ()) -> list[Run]:
    """Read a table of runs. `models` holds NAME.json for models that are not presets, and `common` has NAME=VALUE pairs."""
    shared = {name: text for name, _, text in (pair.partition("=") for pair in common)}
    lines = csv_files.Table(path).lines
    header = [name.lower() for name in lines[0].cells] if lines else []
    if len(lines) < 2 or not {"model", _SPEED} <= set(header):
        raise UserError(f"{path} needs the columns model and {_SPEED}, and a run.")
    shapes: dict[str, Shape] = {}
    runs = []
    for line in lines[1:]:
        cells = {name: line[column] for column, name in enumerate(header) if line[column] and name != "source"}
        model, on_each = cells.pop("model", ""), csv_files.number(cells.pop(_SPEED, ""))
        if not on_each:
            raise UserError(f"{path}, line {line.number}: {_SPEED} must be a positive number.")
        if model not in shapes:
            own = models and models / f"{model}.json"
            shapes[model] = planner.load_shape(own if own and own.exists() else model)
        options = {name: _value(text) for name, text in (shared | cells).items()}
        if options.get("tp_size", 1) == 1:
            options.pop("sequence_parallel", None)
        setup = Setup.of(**options)
        card = cards.named(setup.gpu)
        if card is None:
            raise UserError(f"{path}, line {line.number}: {why_none(setup)}")
        runs.append(Run(model, shapes[model], setup, card, on_each * setup.gpus))
    return runs


def _value(text: str) -> Any:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    number = csv_files.number(text)
    if number is None:
        return text
    return int(number) if number == int(number) else number


def log_errors(runs: Sequence[Run], efficiency: Efficiency) -> np.ndarray:
    """Return the logarithm of each run's estimated speed over its measured speed."""
    seconds = [timing.of(run.shape, run.setup, run.card, efficiency).step_seconds for run in runs]
    return np.log([run.setup.tokens_per_step / run.tokens_per_second for run in runs]) - np.log(seconds)


def _fitted_to(runs: Sequence[Run]) -> tuple[str, ...]:
    return FITTED_TO_LAYOUTS if any(run.setup.layout.model_axes for run in runs) else FITTED


def fit(runs: Sequence[Run]) -> Efficiency:
    """Return the constants that explain these runs best. The search is over their logarithms, to keep them positive."""
    from scipy.optimize import least_squares

    names = _fitted_to(runs)

    def constants(logs: np.ndarray) -> Efficiency:
        return replace(Efficiency(), **dict(zip(names, np.exp(logs).tolist(), strict=True)))

    start = np.log([getattr(Efficiency(), name) for name in names])
    found = least_squares(
        lambda logs: log_errors(runs, constants(logs)), start, loss="soft_l1", f_scale=NOISE, ftol=1e-5
    )
    return constants(found.x)


def left_out(runs: Sequence[Run]) -> dict[str, np.ndarray]:
    """Return each model's errors under constants that were fitted to the other models alone."""
    errors = {}
    for model in dict.fromkeys(run.model for run in runs):
        others = [run for run in runs if run.model != model]
        if others:
            errors[model] = log_errors([run for run in runs if run.model == model], fit(others))
    return errors


def percentiles(errors: np.ndarray) -> list[float]:
    """Return the median, the 90th percentile and the worst error, in percent of the measured speed."""
    return np.percentile(100 * np.abs(np.expm1(errors)), [50, 90, 100]).tolist()


def ordering(runs: Sequence[Run], errors: np.ndarray) -> list[float]:
    """Score how well the estimates order the layouts of one model on one number of GPUs, as means over such groups.

    The first score is Spearman's rank correlation. The second is the measured speed of the best among the three
    highest estimates, as a share of the best measured speed of all.
    """
    table = pd.DataFrame(
        [(r.model, r.setup.gpus, r.tokens_per_second) for r in runs], columns=["model", "gpus", "real"]
    )
    table["estimate"] = table.real * np.exp(errors)
    scores = [
        (group.estimate.rank().corr(group.real.rank()), group.nlargest(3, "estimate").real.max() / group.real.max())
        for _, group in table.groupby(["model", "gpus"])
        if len(group) > 1
    ]
    return np.mean(scores, axis=0).tolist()


def _calibrate(runs: Path, models: Path | None, common: list[str]) -> int:
    measured = read(runs, models, common)
    fitted = fit(measured)
    for name in _fitted_to(measured):
        print(f"{name:<34}{getattr(fitted, name):>8.3g}   (shipped: {getattr(Efficiency(), name):g})")
    unseen = left_out(measured)
    rows = {"shipped constants": log_errors(measured, Efficiency())}
    rows |= {f"{model} left out": errors for model, errors in unseen.items()}
    if unseen:
        rows["each model left out in turn"] = np.concatenate(list(unseen.values()))
    print(f"\n{'error in %':<30}runs  median    90th   worst")
    for name, errors in rows.items():
        print(f"{name:<30}{len(errors):>4}" + "".join(f"{value:>8.1f}" for value in percentiles(errors)))
    if _fitted_to(measured) == FITTED_TO_LAYOUTS:
        print(f"\n{'the order of layouts':<30}rank correlation   best of the first three")
        orders = {"shipped constants": ordering(measured, rows["shipped constants"])}
        for model, errors in unseen.items():
            orders[f"{model} left out"] = ordering([run for run in measured if run.model == model], errors)
        for name, (correlation, best) in orders.items():
            print(f"{name:<30}{correlation:>16.2f}{best:>26.1%}")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="benchmarks.calibration", description=__doc__)
    parser.add_argument("runs", type=Path)
    parser.add_argument(
        "--models", metavar="DIR", type=Path, help="holds NAME.json for each model that is not a preset"
    )
    parser.add_argument(
        "--common", metavar="NAME=VALUE", nargs="+", default=[], help="options of all runs, which the table lacks"
    )
    return run_command(parser.prog, lambda: _calibrate(**vars(parser.parse_args(argv))))


if __name__ == "__main__":
    sys.exit(main())
