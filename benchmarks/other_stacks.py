"""Compare the planner with runs of other trainers: `python -m benchmarks.other_stacks RUNS.csv [MODELS]`.

The table has the columns settings, labkit_arguments, published_gib, memory_kind and published_tokens_s_gpu.
MODELS is a folder with the config files that its arguments name. No constant of the peak or the time is fitted here.
"""

from __future__ import annotations

import csv
import shlex
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path

from labkit import cli, options, planner
from labkit.planner import Plan, setups

# Words in a run's settings, and the planner's flags for what they say.
_FLAGS = {"selective-op": "--selective products", "compile": "--fused-kernels", "TE +": "--fused-kernels"}


@dataclass(frozen=True)
class Run:
    settings: str
    plan: Plan
    memory_bytes: float | None
    includes_context: bool  # the memory was read from nvidia-smi, and not from PyTorch
    tokens_per_second: float | None

    @property
    def memory_error(self) -> float | None:
        return self.plan.peak_bytes / self.memory_bytes - 1 if self.memory_bytes else None

    @property
    def speed_error(self) -> float | None:
        if not (self.tokens_per_second and self.plan.tokens_per_second):
            return None
        return self.plan.tokens_per_second / self.tokens_per_second - 1


def _plan(row: dict[str, str], models: Path) -> Plan:
    more = [flags for words, flags in _FLAGS.items() if words in row["settings"]]
    args = cli.parser_of("plan").parse_args(shlex.split(" ".join([row["labkit_arguments"], *more])))
    model = models / args.model if args.model.endswith(".json") else args.model
    return planner.plan(model, **options.given(vars(args), setups.OPTIONS.values()))


def read(path: Path, models: Path) -> list[Run]:
    runs = []
    with path.open(encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            plan = _plan(row, models)
            memory = float(row["published_gib"] or 0) * 2**30
            speed = float(row["published_tokens_s_gpu"] or 0) * plan.layout.world_size
            runs.append(Run(row["settings"], plan, memory or None, "nvidia-smi" in row["memory_kind"], speed or None))
    return runs


def main(path: Path, models: Path = Path()) -> None:
    runs = read(path, models)
    print(f"{'error of the plan':<80}{'memory':>8}{'speed':>8}")
    for run in runs:
        errors = ["" if error is None else f"{error:+.0%}" for error in (run.memory_error, run.speed_error)]
        print(f"{run.settings[:78]:<80}{errors[0]:>8}{errors[1]:>8}")
    for name, errors_of_runs in [("memory", [r.memory_error for r in runs]), ("speed", [r.speed_error for r in runs])]:
        sizes = [abs(error) for error in errors_of_runs if error is not None]
        print(f"{name}: {len(sizes)} runs, median {statistics.median(sizes):.1%}, worst {max(sizes):.1%}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
