"""Write and check the files that accelerate, DeepSpeed and Slurm read."""

from __future__ import annotations

from pathlib import Path
from typing import Any


def write(folder: str | Path, **options: Any) -> dict[str, Path]:
    """Write a config for each strategy, and return their paths. The options are those of `labkit configs`."""
    from labkit.configs import templates  # slow to import, and `labkit plan` does not need it

    return templates.write(folder, **options)
