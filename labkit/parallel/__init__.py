"""The parts that spread a model over ranks. The names here import torch, and no other large library."""

from labkit.parallel.expert_parallel import ExpertMesh, ParallelExperts
from labkit.parallel.kernels import LoopKernel
from labkit.parallel.sharding import shard_with_zero3

__all__ = ["ExpertMesh", "LoopKernel", "ParallelExperts", "shard_with_zero3"]
