"""What a launched rank does before it imports the libraries."""

from __future__ import annotations

import contextlib
import gc
import os
from collections.abc import Iterator

from labkit import noise, processes
from labkit.ranks import loopback


@contextlib.contextmanager
def heavy_imports() -> Iterator[None]:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        processes.die_with_parent()  # torchrun gives each rank a session of its own, which would outlive it
    loopback.stay_on_this_machine()
    noise.hush()
    gc.disable()  # collecting during these imports costs over a second and frees nothing
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
