"""The rig on which the checks run: it starts trainers and ranks on the cards, or on the CPU in a rehearsal."""

from __future__ import annotations

import collections
import itertools
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

from labkit import configs, machine, noise, processes
from labkit.finetune.acceptance.checks import Skipped
from labkit.finetune.training import folders
from labkit.kernel_support import has_bf16
from labkit.ranks import job, ledger

T = TypeVar("T")

# These work even where the libraries' commands are not on the PATH.
PROGRAMS = {
    "python": [sys.executable],
    "torchrun": [sys.executable, "-m", "torch.distributed.run"],
    "accelerate": [sys.executable, "-m", "accelerate.commands.accelerate_cli"],
}
GLOBAL_BATCH = 8  # rows in a step of a tiny model, on any number of ranks
STEPS = 8
GLOO_LACKS = "gloo-lacks.txt"  # shared_card.py writes this file if gloo cannot do what the run needs


def own_device() -> torch.device:
    """Return the device of a function that `Rig.call` has started."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def require(library: str) -> None:
    if not machine.is_installed(library):
        raise Skipped(f"{library} is not installed")


def _from_the_ranks(errors: str) -> str:
    """Return the error output up to torchrun's own summary, which would push the rank's error out of the report."""
    lines = noise.without_known_lines(errors).splitlines()
    return "\n".join(itertools.takewhile(lambda line: "elastic/multiprocessing/api.py" not in line, lines))


class Rig:
    """One part's folder, time limit and cards. In a rehearsal, `cards` is the number of CPU ranks that stand for cards."""

    def __init__(self, folder: Path, cards: int, seconds: float, *, is_rehearsal: bool) -> None:
        self.folder = folder
        self.cards = cards
        self.is_rehearsal = is_rehearsal
        self.deadline = time.monotonic() + seconds
        self._results: dict[Hashable, Any] = {}
        self._locks: dict[Hashable, threading.Lock] = collections.defaultdict(threading.Lock)

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    @property
    def has_bf16(self) -> bool:
        card = machine.capability()
        return card is None or has_bf16(card)  # a CPU can compute in bf16 too

    @property
    def usual_precision(self) -> str:
        return "mixed" if self.has_bf16 else "fp16"

    def require_cards(self, count: int) -> None:
        if self.cards < count:
            raise Skipped(f"it needs {count} cards")

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return the result of `make`, which runs only for the first check that asks for this key."""
        with self._locks[key]:
            if key not in self._results:
                self._results[key] = make()
            return self._results[key]

    def call(self, function: Callable[..., T], *args: Any, on_cpu: bool = False) -> T:
        """Call a function in a new process, so that it frees the card when it ends. It has no process group."""

        def in_rank(rank: int, world_size: int) -> T:
            for name in ("RANK", "WORLD_SIZE"):
                del os.environ[name]  # or the libraries would look for other ranks
            ledger.listeners.clear()  # there are no other ranks to compare its collectives with
            noise.quieten_hugging_face()
            return function(*args)

        backend = "gloo" if on_cpu or self.is_rehearsal else "nccl"  # gloo's ranks see no card
        (result,) = job.run(in_rank, (), world_size=1, timeout=self.seconds_left, backend=backend, join=False)
        return pickle.loads(result)

    def run(self, program: str, words: Sequence[Any], folder: Path, *, on_cpu: bool = False) -> str:
        """Run one of `PROGRAMS` in the folder, and return its output."""
        package_folder = str(Path(processes.__file__).parents[1])
        variables = {
            "HF_DATASETS_CACHE": str(folder / "cache"),
            "PYTHONPATH": os.pathsep.join(filter(None, [package_folder, os.environ.get("PYTHONPATH")])),
        }
        if on_cpu or self.is_rehearsal:
            variables |= {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
        with subprocess.Popen(
            [*PROGRAMS[program], *map(str, words)],
            cwd=folder,
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        ) as process:
            try:
                output, errors = process.communicate(timeout=self.seconds_left)
            except subprocess.TimeoutExpired:
                raise RuntimeError("It was still running when the part's time ran out.") from None
            finally:
                if process.poll() is None:
                    processes.end_tree(process.pid)
        if (folder / GLOO_LACKS).exists():
            raise Skipped(f"gloo cannot run it on a card: {(folder / GLOO_LACKS).read_text()}")
        if process.returncode:
            raise RuntimeError(f"It ended with status {process.returncode}:\n{_from_the_ranks(errors)}")
        return output

    def config(self, folder: Path, strategy: str, ranks: int, *, on_cpu: bool = False, **options: Any) -> Path:
        """Write labkit's configs into the folder, and return the path of the strategy's."""
        if strategy.startswith("zero"):
            require("deepspeed")
        device = "cpu" if on_cpu or self.is_rehearsal else "cuda"
        return configs.write(folder / "configs", processes=ranks, device=device, **options)[strategy]

    def train(
        self,
        *flags: Any,
        trainer: str = "labkit.sft",
        strategy: str | None = None,
        ranks: int = 1,
        on_cpu: bool = False,
        **config_options: Any,
    ) -> tuple[Path, dict[str, Any]]:
        """Train a tiny model, and return the run's folder and its report. Without a strategy, no launcher is used.

        If there are more ranks than cards, the ranks share one card.
        """
        folder = self.new_folder()
        replicas = ranks // config_options.get("tp_size", 1)
        words = [trainer, "--output-dir", "out", "--max-steps", STEPS, "--batch", GLOBAL_BATCH // replicas, *flags]
        if ranks > self.cards:
            words.insert(0, "labkit.finetune.acceptance.shared_card")
        if strategy is None:
            self.run("python", ["-m", *words], folder, on_cpu=on_cpu)
        else:
            config = self.config(folder, strategy, ranks, **config_options)
            self.run("accelerate", ["launch", "--config_file", config, "-m", *words], folder)
        return folder / "out", folders.read_report(folder / "out")

    def reference(self, *flags: Any, trainer: str = "labkit.sft") -> dict[str, Any]:
        """Return the report of the same run in one CPU process, in fp32."""
        return self.once((trainer, flags), lambda: self.train(*flags, trainer=trainer, on_cpu=True)[1])
