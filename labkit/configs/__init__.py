"""Write and check the files that accelerate, DeepSpeed and Slurm read."""

from labkit.configs.templates import write

__all__ = ["write"]
