"""The parts of the trainers that the labs use to spread a model over ranks. They import only torch."""

from labkit.finetune.parallel.expert_parallel import ExpertMesh, ParallelExperts
from labkit.finetune.parallel.kernels import LoopKernel
from labkit.finetune.parallel.sharding import shard_with_zero3

__all__ = ["ExpertMesh", "LoopKernel", "ParallelExperts", "shard_with_zero3"]
