"""Write and check the files that accelerate, DeepSpeed and Slurm read."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from labkit import handouts
from labkit.configs import templates
from labkit.configs.templates import Launch


def write(folder: str | Path, *, processes: int = 2, device: str = "auto", **options: Any) -> dict[str, Path]:
    """Write every config into the folder, and return each YAML file's path by its strategy. Edited files are kept.

    `options` are `Launch`'s other fields. A YAML file names its DeepSpeed file by way of `folder`, as it is given.
    """
    if device == "auto":
        import torch

        device = "cuda" if torch.cuda.device_count() * options.get("nodes", 1) >= processes else "cpu"
    contents = templates.everything(Launch(processes, device, **options), Path(folder))
    for name, outcome in handouts.hand_out(Path(folder), contents).items():
        if outcome == "kept":
            print(f"Kept your edited {name}. Delete it to get a new one.")
    return {Path(name).stem: Path(folder) / name for name in contents if name.endswith(".yaml")}
