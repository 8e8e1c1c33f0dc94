"""Count what DeepSpeed holds differently from DDP and FSDP, with the config files that `labkit configs` writes."""

from __future__ import annotations

from labkit.planner import loading
from labkit.planner.setups import Setup
from labkit.planner.shapes import Shape
from labkit.planner.step import OPTIMIZER_STEP, Moment, Step
from labkit.planner.textbook import BF16, FP32

# Two of ZeRO-3's defaults. Both count values, and not bytes.
MAX_LIVE_PARAMETERS = 10**9  # it prefetches further and further ahead, until this many are gathered
SUB_GROUP_SIZE = 10**9  # its optimizer updates this many at a time


class ZeroStep(Step):
    def __init__(self, shape: Shape, setup: Setup) -> None:
        super().__init__(shape, setup)
        # Under stages 1 and 2, a rank keeps the whole gradient of each tensor that its share reaches into.
        self.own_gradients = self.updated_params * setup.compute_bytes
        self.staging = 0.0  # with offload, each gradient passes through a buffer on its way to the host
        if setup.trains_base and self.layout.stage < 3:
            if self.layout.offload:
                self.staging = loading.largest_tensor(shape, setup)
            elif self.layout.state_shards > 1:
                self.own_gradients += loading.largest_tensor(shape, setup)

    def at(self, name: str, phase: str = "", /, **parts: float) -> Moment:
        stage = self.layout.stage
        if stage == 3:
            parts["gradients"] = self.gradients  # one buffer holds them, and it is never freed
        elif stage == 2 and parts.get("gradients"):
            parts["gradients"] = self.own_gradients  # the first gradient to be reduced allocates the buffer for all
        bucket = self.shape.hidden**2 * self.setup.compute_bytes  # what "auto" makes of reduce_bucket_size
        parts["buckets"] = parts.get("buckets", 0) + 2 * bucket  # one fills while the other is sent
        parts["buckets"] += self.staging
        return super().at(name, phase, **parts)

    def gathered_ahead(self, count: int) -> float:
        """Return the weights that ZeRO-3 has prefetched, while the first `count` layers await backward."""
        still_needed = sum(unit.gathered for unit in [self.embedding, *self.units[:count], self.head])
        # It stops only when it has passed the limit, by up to one tensor.
        limit = MAX_LIVE_PARAMETERS * self.setup.compute_bytes + loading.largest_tensor(self.shape, self.setup)
        return min(still_needed, limit)

    def gathered_at_head(self) -> float:
        return self.gathered_ahead(self.depth)

    def prefetched_at_head(self) -> float:
        return 0  # `gathered_at_head` has it

    def gathered_at_layer(self, index: int) -> float:
        return max(self.gathered_ahead(index + 1), self.units[index].gathered)

    def backward_of_embedding(self) -> Moment:
        moment = super().backward_of_embedding()
        if self.layout.stage != 1:
            return moment
        # ZeRO-1 reduces when backward has ended, and copies its own share while all the gradients are still there.
        reducing = self.at(moment.name, gradients=self.gradients, buckets=self.own_gradients)
        return max(moment, reducing, key=lambda candidate: candidate.total)

    def optimizer_step(self) -> Moment:
        setup = self.setup
        at_once = self.updated_params
        if self.layout.stage == 3:
            at_once = min(at_once, SUB_GROUP_SIZE)
        # The gradients are joined into one tensor, which is then cast to fp32. It is freed before AdamW starts.
        before_the_cast = BF16 if setup.compute_bytes == BF16 else 0
        bytes_each = FP32 + max(before_the_cast, self.adamw_temporary())
        return self.at(OPTIMIZER_STEP, gradients=self.own_gradients, temporaries=at_once * bytes_each)
