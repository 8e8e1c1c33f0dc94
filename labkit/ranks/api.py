"""Run a function on ranks."""

from __future__ import annotations

import ctypes
import inspect
import numbers
import os
import pickle
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from labkit import machine, noise
from labkit.errors import UserError
from labkit.ranks import job, launcher

if TYPE_CHECKING:
    import torch

MAX_RANKS = 64
T = TypeVar("T")


def spawn(fn: Callable[..., T], *args: Any, world_size: int = 2, timeout: float = 60, backend: str = "gloo") -> list[T]:
    """Run `fn(rank, world_size, *args)` on fresh processes and return their results, by rank.

    The processes have already joined one process group: gloo, or with `backend="nccl"` one GPU each. They get
    copies of `args` and of whatever `fn` uses from the notebook. A failure, a disagreement between ranks, or
    `timeout` seconds without a finish raises `RankError`.
    """
    _validate(fn, args, world_size, timeout, backend)
    results = job.run(fn, args, world_size=int(world_size), timeout=timeout, backend=backend)
    return [pickle.loads(result) for result in results]


def spawn_or_join(fn: Callable[..., T], *args: Any, world_size: int, use_gpus: bool = True) -> list[T] | None:
    """Run `fn` as `spawn` does, or on torchrun's ranks if torchrun started this process.

    Under torchrun only the main process gets the results, and the others get None. The backend is NCCL if each rank can
    have a GPU of its own.
    """
    import torch
    import torch.distributed as dist

    ranks_on_this_node = int(os.environ.get("LOCAL_WORLD_SIZE", world_size))
    backend = "nccl" if use_gpus and machine.card_count() >= ranks_on_this_node else "gloo"
    with noise.output_to_stderr():
        if not launcher.is_launched():
            return spawn(fn, *args, world_size=world_size, timeout=3600, backend=backend)
        launcher.stay_on_this_machine()
        if backend == "nccl":
            torch.cuda.set_device(launcher.local_rank())
        dist.init_process_group(backend)
        results = all_gather_object(fn(dist.get_rank(), world_size, *args))
        leave_the_group()
    return results if launcher.is_main_process() else None


def leave_the_group() -> None:
    """Wait for every rank, and end the process group. If a rank exited earlier, the launcher would end all the ranks."""
    import torch.distributed as dist

    if not dist.is_initialized():
        return
    if "gloo" in dist.get_backend():
        # A thread of gloo's frees each collective when it is done. If Python is exiting by then, the process aborts
        # (pytorch#179291). An extra reference that is never given back keeps the last collective from being freed.
        barrier = dist.barrier(async_op=True)
        barrier.wait()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(barrier))
    else:
        dist.barrier()
    dist.destroy_process_group()


def all_gather_object(value: T) -> list[T]:
    """Return every rank's value, in the order of the ranks. Without a process group, this process is the only rank."""
    import torch.distributed as dist

    if not dist.is_initialized():
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def device() -> torch.device:
    """Return the device for this rank's tensors: its own GPU under NCCL, and the CPU otherwise."""
    import torch
    import torch.distributed as dist

    if dist.is_initialized() and dist.get_backend() == "nccl":
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def _validate(fn: Any, args: tuple[Any, ...], world_size: Any, timeout: Any, backend: str) -> None:
    if not callable(fn):
        raise UserError(f"spawn needs a function, not {type(fn).__name__}: pass `train`, not `train(...)`.")
    if not isinstance(world_size, numbers.Integral) or not 1 <= int(world_size) <= MAX_RANKS:
        raise UserError(f"world_size must be a whole number from 1 to {MAX_RANKS}, not {world_size!r}.")
    if not isinstance(timeout, numbers.Real) or not float(timeout) > 0:
        raise UserError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    if backend not in ("gloo", "nccl"):
        raise UserError(f"backend must be 'gloo' or 'nccl', not {backend!r}.")
    if backend == "nccl" and (cards := machine.card_count()) < int(world_size):
        raise UserError(f"NCCL needs one GPU for each of {world_size} ranks, and this machine has {cards}.")
    try:
        inspect.signature(fn, follow_wrapped=False).bind(0, world_size, *args)
    except TypeError as error:
        name = getattr(fn, "__name__", "fn")
        raise UserError(
            f"spawn calls {name}(rank, world_size, *args), but {name} takes other arguments: {error}."
        ) from None
    except ValueError:
        pass  # a built-in with no signature to look at
