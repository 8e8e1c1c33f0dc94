"""Watch one rank of the capstone's script, whatever its layout.

All that any layout has in common is an AdamW that holds some of the weights, with their gradients. So the witness notes
those at each update. It writes to a file each time, and what it has seen is still there if the script crashes later.
"""

from __future__ import annotations

import gc
import os
import resource
import signal
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from labkit.ranks import ledger
from labkit.ranks.memory import Tracker

from ...common.checks import scripts
from .task import LENGTH

DIED_WRITING, DIED_LATER = 137, 138  # exit statuses
_LARGEST_FILE = 20_000  # bytes: more than a log, and less than any part of a checkpoint
_SECONDS_FOR_THE_OTHERS = 1  # to finish their own files
Update = dict[str, Any]  # what one rank did up to one update of its optimizer, and in it


class MlpWork:
    """Notes what this rank computes in the model's MLPs, which shows how the ranks have split the work.

    Every MLP calls `F.silu` once, on a tensor of [rows, tokens, width]. A call counts when its gradient arrives, so a
    forward pass that activation checkpointing repeats is counted once.
    """

    def __init__(self) -> None:
        self.shapes: list[tuple[int, int, int]] = []
        self.layers: set[int] = set()
        self._silu = F.silu
        F.silu = self._noting_silu  # type: ignore[assignment]
        register_module_forward_hook(self._after_forward)

    def _noting_silu(self, x: torch.Tensor, inplace: bool = False) -> torch.Tensor:
        output = self._silu(x, inplace)
        if output.requires_grad:
            local = _local(x.detach())
            tokens = local.shape[1] if local.dim() == 3 else LENGTH
            shape = (local.numel(), tokens, local.shape[-1])
            output.register_hook(lambda _: self.shapes.append(shape))
        return output

    def _after_forward(self, module: nn.Module, args: Any, output: Any) -> None:
        if type(module).__name__.endswith("MLP"):
            self.layers.add(id(module))

    def take(self) -> Update:
        """Return what was noted since the last update: the values, tokens and width of each call, and the layers."""
        noted = {"mlp_calls": np.array(self.shapes).reshape(-1, 3), "mlp_layers": len(self.layers)}
        self.shapes, self.layers = [], set()
        return noted


class LayoutWitness:
    """Records each update of one rank, and can kill the rank during a save.

    After the update `dies_after`, each of the `victims` dies in the middle of the first large file that it writes. If
    no victim writes one, all the ranks die at the next update.
    """

    def __init__(
        self, folder: Path, *, counts_memory: bool = False, dies_after: int | None = None, victims: Collection[int] = ()
    ) -> None:
        self.steps: list[scripts.Step] = []  # stays empty: `updates_in` reads the files
        self.folder, self.dies_after, self.victims = folder, dies_after, victims
        self.rank = int(os.environ["RANK"])
        self.updates = self.most_rows = 0
        self.tracker = Tracker()
        if counts_memory:
            self.tracker.__enter__()  # until the process ends
        self.mlp_work = MlpWork()
        register_module_forward_hook(self._after_forward)
        register_optimizer_step_pre_hook(self._before_update)
        register_optimizer_step_post_hook(self._after_update)

    def _after_forward(self, module: nn.Module, args: Any, output: Any) -> None:
        if isinstance(module, nn.Embedding) and torch.is_grad_enabled() and args and args[0].dim() == 2:
            self.most_rows = max(self.most_rows, len(args[0]))

    def _before_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        scripts.keep_process_group()
        if not _is_training(optimizer):
            return
        if self.updates == self.dies_after:
            time.sleep(2 * _SECONDS_FOR_THE_OTHERS)  # a victim may be writing in the background
            os._exit(DIED_LATER)
        if self.updates == 0:  # transformers reads weights on other threads, where the tracker does not see them
            self.tracker.follow([thing for thing in gc.get_objects() if issubclass(type(thing), torch.Tensor)])

        group = optimizer.param_groups[0]
        self.update: Update = {
            "time": time.monotonic(),
            "peak": self.tracker.peak,  # since this moment of the last update
            "most_rows": self.most_rows,
            **self.mlp_work.take(),
            "settings": [float(group["lr"]), *group["betas"], group["eps"], group["weight_decay"]],
            "before": _values(_trained(optimizer)),
            "gradient": _values([_gradient_of(weight) for weight in _trained(optimizer)]),
        }
        self.tracker.reset_peak()

    def _after_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not _is_training(optimizer):
            return
        self.updates += 1
        if self.updates > 1:
            del self.update["before"]
        path = self.folder / f"{self.rank}-{self.updates}.npz"
        with open(path.with_suffix(".part"), "wb") as file:
            np.savez(file, after=_values(_trained(optimizer)), **self.update)
        path.with_suffix(".part").rename(path)

        if self.updates == self.dies_after and self.rank in self.victims:
            _die_in_the_next_large_file()


def _die_in_the_next_large_file() -> None:
    """Limit the size of files. The system signals a process that writes past the limit, whichever library writes."""

    def die(*_: Any) -> None:
        time.sleep(_SECONDS_FOR_THE_OTHERS)
        os._exit(DIED_WRITING)

    ledger.listeners.clear()  # the record of its collectives is a large file too
    signal.signal(signal.SIGXFSZ, die)
    resource.setrlimit(resource.RLIMIT_FSIZE, (_LARGEST_FILE, _LARGEST_FILE))


def _is_training(optimizer: torch.optim.Optimizer) -> bool:
    """Tell whether this optimizer step trains the model.

    The step of a wrapper such as ZeRO's does not count, because its inner AdamW is seen too. Nor does a step at a
    learning rate of 0, which only prepares the optimizer to load a checkpoint.
    """
    return isinstance(optimizer, torch.optim.AdamW) and optimizer.param_groups[0]["lr"] != 0


def _trained(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None]


@torch.no_grad()
def _gradient_of(weight: Any) -> torch.Tensor:
    """Return a weight's finished gradient. A DTensor's gradient may still be a partial sum."""
    if isinstance(weight.grad, DTensor) and weight.grad.placements != weight.placements:
        return weight.grad.redistribute(placements=weight.placements)
    return weight.grad


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@torch.no_grad()
def _values(tensors: list[torch.Tensor]) -> np.ndarray:
    """Join this rank's parts into one array. NumPy copies them, so that they do not count as the script's memory."""
    parts = [_local(tensor) for tensor in tensors]
    return np.concatenate([np.zeros(0, np.float32), *(part.detach().float().numpy().ravel() for part in parts)])


def updates_in(folder: Path, world_size: int) -> list[list[Update]]:
    """Read the updates that every rank has finished, as [update][rank]."""
    found: list[list[Update]] = []
    while True:
        paths = [folder / f"{rank}-{len(found) + 1}.npz" for rank in range(world_size)]
        if not all(path.exists() for path in paths):
            return found
        found.append([dict(np.load(path)) for path in paths])
