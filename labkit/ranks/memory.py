"""Count the bytes that tensors hold, on any device. A storage counts once, however many tensors view it."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode


def tensors_in(value: Any, seen: set[int] | None = None) -> Iterator[torch.Tensor]:
    """Yield this rank's tensors, and their gradients, from a module, an optimizer, a container or a plain object."""
    seen = set() if seen is None else seen
    if id(value) in seen or isinstance(value, type | str | int | float):
        return
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        yield _local_shard(value)
        if value.is_leaf and value.grad is not None:
            yield from tensors_in(value.grad, seen)
    elif isinstance(value, dict | list | tuple | set):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item, seen)
    elif isinstance(value, torch.nn.Module):
        for item in (*value.parameters(), *value.buffers()):
            yield from tensors_in(item, seen)
    elif hasattr(value, "__dict__") and not callable(value) and not hasattr(value, "__spec__"):
        yield from tensors_in(vars(value), seen)


@torch.no_grad()
def _local_shard(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def bytes_in(*values: Any) -> int:
    """Return the bytes of memory behind these tensors. A slice counts as the whole tensor that it keeps alive."""
    storages = [tensor.untyped_storage() for tensor in tensors_in(values)]
    return sum({id(storage): storage.nbytes() for storage in storages}.values())


class Tracker(TorchDispatchMode):
    """Count the bytes of live tensors: those in its arguments, and every tensor that is made in the `with` block.

    Private API: a dispatch mode is the only way to see each new tensor on a CPU. It slows every operator.
    """

    def __init__(self, *existing: Any) -> None:
        super().__init__()
        self.current = self.peak = 0
        self.history: list[int] = []  # `current` after each change
        self._sizes: dict[int, int] = {}
        self._closed = self._paused = False
        self._lock = threading.RLock()
        self.follow(*existing)
        self.history = [self.current]

    def follow(self, *existing: Any) -> None:
        """Count the tensors in these too, from now on."""
        for tensor in tensors_in(existing):
            self._see_tensor(tensor)

    def reset_peak(self) -> int:
        self.peak = self.current
        return self.current

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Do not count the tensors that are made inside this block."""
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def _see_tensor(self, tensor: torch.Tensor) -> None:
        if tensor.layout == torch.strided and not tensor.is_meta and not self._paused:
            # DTensor's collectives wrap their result, and the wrapper's own storage has a size but no memory.
            self._see(getattr(tensor, "elem", tensor).untyped_storage())

    def _see(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self._sizes:
            weakref.finalize(storage, self._resize, id(storage), None)
        self._resize(id(storage), storage.nbytes())

    def _resize(self, key: int, size: int | None) -> None:
        with self._lock:
            change = (size or 0) - self._sizes.pop(key, 0)
            if size is not None:
                self._sizes[key] = size
            if change and not self._closed:
                self.current += change
                self.peak = max(self.peak, self.current)
                self.history.append(self.current)

    def __enter__(self) -> Tracker:
        """Private API: no operator resizes a storage, so this replaces `UntypedStorage.resize_` until the block ends."""
        self._plain_resize = plain = torch.UntypedStorage.resize_

        def resize(storage: torch.UntypedStorage, size: int) -> Any:  # how FSDP frees and restores a layer
            result = plain(storage, size)
            self._see(storage)
            return result

        torch.UntypedStorage.resize_ = resize  # type: ignore[method-assign, assignment]
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        torch.UntypedStorage.resize_ = self._plain_resize  # type: ignore[method-assign]
        self._closed = True
        super().__exit__(*error)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back as operators on the local shards
        result = func(*args, **(kwargs or {}))
        for value in result if isinstance(result, list | tuple) else (result,):
            if isinstance(value, torch.Tensor):
                self._see_tensor(value)
        return result


class CudaTracker:
    """Give the same figures as `Tracker`, from CUDA's own allocator, which does not slow the run."""

    @property
    def current(self) -> int:
        return torch.cuda.memory_allocated()

    @property
    def peak(self) -> int:
        return torch.cuda.max_memory_allocated()

    def reset_peak(self) -> int:
        torch.cuda.reset_peak_memory_stats()
        return self.current
