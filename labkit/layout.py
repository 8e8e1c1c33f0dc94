"""Describe how ranks share the work of a run. The planner, the configs, the doctor and the trainers all read `Layout`."""

from __future__ import annotations

import math
from dataclasses import dataclass

from labkit.errors import UserError

GPUS_PER_NODE = 8  # in a typical server

# Each engine, and the ZeRO stages that it can run.
STAGES = {"ddp": (0,), "deepspeed": (0, 1, 2, 3), "fsdp1": (0, 2, 3), "fsdp2": (2, 3)}

# The names that users type, and the engine and stage of each. hsdp is fsdp2 with several replicas.
PRESETS = {
    "ddp": ("ddp", 0),
    "zero1": ("deepspeed", 1),
    "zero2": ("deepspeed", 2),
    "zero3": ("deepspeed", 3),
    "fsdp1": ("fsdp1", 3),
    "fsdp2": ("fsdp2", 3),
    "hsdp": ("fsdp2", 3),
}

# The axes whose ranks work on the same rows together.
MODEL_AXES = {"tp_size": "tensor", "pp_size": "pipeline", "cp_size": "context"}


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The ranks form a grid of pp_size x replicas x shards x cp_size x tp_size, and neighbours differ in the last.

    Expert parallelism adds no ranks: it spreads the experts over `ep_size` of those that the grid has.
    """

    replicas: int = 1  # copies of the model's states, which average their gradients
    shards: int = 1  # the ranks that share one copy, each with data of its own
    tp_size: int = 1  # tensor parallelism: the ranks that split each matrix
    pp_size: int = 1  # pipeline parallelism: the ranks that split the layers
    cp_size: int = 1  # context parallelism: the ranks that split each sequence
    ep_size: int = 1  # expert parallelism: the ranks that split the experts
    engine: str = "ddp"  # the library that holds and moves the states
    stage: int = 0  # as ZeRO counts: 1 shards the optimizer's state, 2 also the gradients, 3 also the weights
    offload: bool = False  # what is sharded lives in the host's memory

    @classmethod
    def preset(
        cls,
        name: str,
        world_size: int,
        *,
        reshard: bool = True,
        shard_size: int | None = None,
        ep_size: int = 1,
        offload: bool = False,
        tp_size: int = 1,
        pp_size: int = 1,
        cp_size: int = 1,
    ) -> Layout:
        """Return the layout that a strategy's name stands for. `reshard` is FSDP's setting, and `shard_size` is HSDP's.

        The strategy gets the ranks that `tp_size`, `pp_size` and `cp_size` leave.
        """
        if name not in PRESETS:
            raise UserError(f"The strategy must be one of {', '.join(PRESETS)}, not {name!r}.")
        _require_count("world_size", world_size)
        dp_size = _dp_size(world_size, {"tp_size": tp_size, "pp_size": pp_size, "cp_size": cp_size})
        if shard_size is not None:
            _require_count("shard_size", shard_size)
            if dp_size % shard_size:
                left = "" if dp_size == world_size else "the data-parallel "
                raise UserError(f"shard_size {shard_size} does not divide {left}{dp_size} GPUs.")

        engine, stage = PRESETS[name]
        if engine == "fsdp2" and world_size == tp_size > 1 and not offload:
            engine, stage = PRESETS["ddp"]  # with no ranks left to shard over, transformers leaves FSDP out
        elif engine in ("fsdp1", "fsdp2") and not reshard:
            stage = 2  # the weights stay gathered from forward to backward, which is when memory peaks

        if name == "ddp":
            shards = 1
        elif name == "hsdp":
            shards = shard_size or default_shard_size(dp_size)
        else:
            shards = dp_size
        return cls(
            replicas=dp_size // shards,
            shards=shards,
            tp_size=tp_size,
            pp_size=pp_size,
            cp_size=cp_size,
            ep_size=ep_size,
            engine=engine,
            stage=stage,
            offload=offload,
        )

    def __post_init__(self) -> None:
        for axis in ("replicas", "shards", "tp_size", "pp_size", "cp_size", "ep_size"):
            _require_count(axis, getattr(self, axis))
        if self.engine not in STAGES:
            raise UserError(f"The engine must be one of {', '.join(STAGES)}, not {self.engine!r}.")
        if self.stage not in STAGES[self.engine]:
            raise UserError(f"{self.engine} has no stage {self.stage!r}: its stages are {STAGES[self.engine]}.")
        if self.stage == 0 and self.shards > 1:
            raise UserError(
                f"At stage 0 each rank holds the whole model, so use replicas={self.shards} in place of shards."
            )
        if self.stage > 0 and self.replicas > 1 and self.engine != "fsdp2":
            raise UserError(
                f"Replicas of a sharded model are HSDP, which labkit runs only with fsdp2, not with {self.engine}."
            )
        if self.stage == 0 and self.offload:
            raise UserError("DDP cannot offload: choose a ZeRO or FSDP strategy.")
        if self.world_size % self.ep_size:
            raise UserError(f"ep_size {self.ep_size} does not divide {self.world_size} GPUs.")
        if self.dp_size % self.ep_size:
            raise UserError(f"ep_size {self.ep_size} does not divide the data-parallel {self.dp_size} GPUs.")

    @property
    def dp_size(self) -> int:
        """Return the number of ranks that each take a different part of the batch."""
        return self.replicas * self.shards

    @property
    def world_size(self) -> int:
        return self.dp_size * self.tp_size * self.pp_size * self.cp_size

    @property
    def model_axes(self) -> dict[str, int]:
        """Return those of tp_size, pp_size and cp_size that are above 1."""
        return {axis: getattr(self, axis) for axis in MODEL_AXES if getattr(self, axis) > 1}

    @property
    def state_shards(self) -> int:
        """Return how many ranks share one copy of the states. A CP group uses the same weights, so its ranks count."""
        return self.shards * self.cp_size if self.stage > 0 else 1

    @property
    def state_replicas(self) -> int:
        """Return how many ranks hold the same part of a weight's state, and add up its gradients."""
        return self.dp_size * self.cp_size // self.state_shards

    @property
    def nodes(self) -> int:
        """Return the fewest typical servers that can each take the same number of ranks."""
        ranks_per_node = max(size for size in range(1, GPUS_PER_NODE + 1) if self.world_size % size == 0)
        return self.world_size // ranks_per_node

    @property
    def name(self) -> str:
        """Return the strategy's name, as users and reports write it."""
        if self.uses_deepspeed:
            return f"zero{self.stage}"
        if self.is_hybrid:
            return "hsdp"
        return self.engine

    @property
    def config_name(self) -> str:
        """Return the name of the file that `labkit configs` writes for this layout, without its suffix."""
        return "tp" if self.tp_size > 1 else self.name

    @property
    def uses_fsdp(self) -> bool:
        return self.engine in ("fsdp1", "fsdp2")

    @property
    def uses_deepspeed(self) -> bool:
        return self.engine == "deepspeed"

    @property
    def is_hybrid(self) -> bool:
        """Return whether this is HSDP: sharded within each group of ranks, and replicated between the groups."""
        return self.engine == "fsdp2" and self.replicas > 1

    @property
    def shards_weights(self) -> bool:
        """Return whether the weights are sharded between steps. At stage 2, FSDP's are, and DeepSpeed's are not."""
        if self.uses_fsdp:
            return self.stage > 0
        return self.stage == 3

    @property
    def keeps_weights_gathered(self) -> bool:
        """Return whether each layer stays gathered from its forward to its backward: `reshard_after_forward=False`."""
        return self.uses_fsdp and self.stage == 2


def default_shard_size(world_size: int) -> int:
    """Return HSDP's default group size: a node, or on one node half of the ranks. It must divide the ranks."""
    largest = GPUS_PER_NODE if world_size > GPUS_PER_NODE else max(2, world_size // 2)
    for size in range(largest, 1, -1):
        if world_size % size == 0:
            return size
    return world_size


def _dp_size(world_size: int, model_axes: dict[str, int]) -> int:
    for axis, size in model_axes.items():
        _require_count(axis, size)
    together = math.prod(model_axes.values())
    if world_size % together:
        sizes = " x ".join(f"{axis} {size}" for axis, size in model_axes.items() if size > 1)
        raise UserError(f"{sizes} does not divide {world_size} GPUs.")
    return world_size // together


def _require_count(name: str, value: int) -> None:
    if not hasattr(value, "__index__") or value < 1:
        raise UserError(f"{name} must be a whole number of at least 1, not {value!r}.")
