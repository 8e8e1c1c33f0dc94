"""Count the allocated memory at each moment of a step. All sizes are in bytes."""

from __future__ import annotations

from dataclasses import dataclass

from labkit.planner import activations, loading, units
from labkit.planner.setups import Setup
from labkit.planner.shapes import Layer, Shape
from labkit.planner.textbook import BF16, FP32
from labkit.planner.units import Unit

PARTS = ("weights", "gradients", "optimizer", "activations", "logits", "gathered", "buckets", "temporaries")
AT_REST, OPTIMIZER_STEP = "at rest", "optimizer step"
TILE_TOKENS, TILE_WORDS = 4096, 32_768  # TRL's fused loss makes its logits one tile of this size at a time
CHUNK_TOKENS = 4096  # the expert loop makes all the logits of this many tokens at a time


@dataclass(frozen=True)
class Moment:
    name: str
    parts: dict[str, int]
    phase: str  # neighbouring moments that a chart shows as one have the same phase

    @property
    def total(self) -> int:
        return sum(self.parts.values())


class Step:
    """One step under DDP or FSDP. `ZeroStep` has what DeepSpeed does differently."""

    def __init__(self, shape: Shape, setup: Setup) -> None:
        self.shape = shape
        self.setup = setup
        self.layout = setup.layout

        # One entry for each decoder layer, from the first to the last.
        self.layers: list[Layer] = []
        self.units: list[Unit] = []
        self.costs: list[activations.Costs] = []
        for layer, count in shape.layers:
            self.layers += [layer] * count
            self.units += [units.of_layer(layer, shape, setup)] * count
            self.costs += [activations.of_layer(layer, shape, setup)] * count
        self.depth = len(self.layers)

        self.head = units.unit(setup, shape.embedding_params if shape.has_head else 0)
        has_own_embedding = shape.has_embedding and not shape.tied  # if tied, it is the head
        self.embedding = units.unit(setup, shape.embedding_params if has_own_embedding else 0)
        self.last_layer = self.units[-1] if self.units else units.unit(setup, 0)  # a last stage may have only the head
        self.rest = units.unit(setup, shape.other_params)  # the final norm, and any vision tower

        every_unit = [self.embedding, *self.units, self.head, self.rest]
        self.weights = sum(unit.weights for unit in every_unit)
        self.gradients = sum(unit.gradients for unit in every_unit)
        self.optimizer = sum(unit.optimizer for unit in every_unit)
        self.updated_params = sum(unit.updated for unit in every_unit)

        self.residual_tokens = setup.tokens * setup.share_between_blocks
        self.hidden_states = self.residual_tokens * shape.hidden * activations.residual_bytes(setup)  # [tokens, hidden]
        self.logit_count = setup.tokens * shape.logits  # [tokens, vocabulary]
        self.mask = 0
        if activations.has_mask(shape, setup):
            # The layers share [batch, seq_len, seq_len] booleans. Without SDPA it is two masks of floats, one with a window.
            bytes_each = 2 * setup.compute_bytes if shape.traits.family.bytes_per_score else 1
            self.mask = setup.tokens * setup.seq_len * bytes_each
        # A head that is one unit with the embedding, or is the embedding, is reduced only at the end of backward.
        self.head_waits = setup.ends_in_root or shape.tied

    def loading(self) -> Moment:
        parts = loading.on_card(self.shape, self.setup, self.weights)
        return Moment("load the model", {part: round(parts.get(part, 0)) for part in PARTS}, "loading")

    # What is there at every moment of a step

    def at(self, name: str, phase: str = "", /, **parts: float) -> Moment:
        """Return a moment that has these parts, and also the memory that is held for the whole run."""
        layout = self.layout
        parts.update(weights=self.weights, optimizer=self.optimizer)
        if self.setup.grad_accum > 1 and name not in (AT_REST, OPTIMIZER_STEP):
            parts["gradients"] = self.gradients  # from the second micro-batch on, they are there already
        if layout.engine == "ddp" and layout.state_replicas > 1 and not self.setup.in_expert_loop:
            parts["buckets"] = self.gradients  # DDP's buckets are a second copy, held for the whole run
        return Moment(name, {part: round(parts.get(part, 0)) for part in PARTS}, phase or name)

    def at_rest(self) -> Moment:
        return self.at(AT_REST)

    def saved_by_layers(self, count: int) -> float:
        """Return the activations that the first `count` layers keep for backward."""
        if self.setup.checkpointing:
            inputs = count * self.hidden_states
            return self.mask + inputs + sum(self.setup.tokens * costs.kept for costs in self.costs[:count])
        return self.mask + sum(self.setup.tokens * costs.saved + costs.weight_copies for costs in self.costs[:count])

    def still_gathered(self, count: int) -> float:
        """Return the weights that stay gathered from forward to backward, while the first `count` layers await backward."""
        size: float = 0
        if self.setup.ends_in_root or self.layout.keeps_weights_gathered:
            size += self.embedding.gathered
        if self.layout.keeps_weights_gathered:
            size += sum(unit.gathered for unit in self.units[:count])
        return size + self.rest.gathered

    def prefetched(self, unit: Unit) -> float:
        """Return the bytes that backward gathers ahead for the next unit. A unit that stayed gathered adds none."""
        return 0 if self.layout.keeps_weights_gathered else unit.gathered

    def prefetched_at_head(self) -> float:
        return self.prefetched(self.last_layer)

    def returned_logits(self) -> float:
        """Return the logits that the caller holds, in the model's output, until backward ends. A fused loss has none.

        FSDP1 is planned as the Trainer ran it in the published runs, and the Trainer drops the output first.
        """
        if self.setup.loss == "fused" or self.layout.engine == "fsdp1":
            return 0
        return self.logit_count * self.setup.compute_bytes

    # Forward, the loss and the head

    def saved_at_head(self) -> float:
        shape, setup = self.shape, self.setup
        if not shape.has_head:
            return self.saved_by_layers(self.depth) + self.hidden_states  # the output that it sends on
        per_token = activations.norm(shape.hidden, shape, setup) * setup.share_between_blocks  # the final norm
        if setup.trains_base:
            per_token += shape.hidden * setup.compute_bytes  # the head's input
        return self.saved_by_layers(self.depth) + setup.tokens * per_token

    def gathered_at_head(self) -> float:
        return self.still_gathered(self.depth) + self.head.gathered

    def autocast_cache(self) -> float:
        """Return the cast weights that autocast keeps until forward ends. Without checkpointing they count as saved."""
        if activations.uses_autocast(self.setup) and self.setup.checkpointing:
            return sum(costs.cached_copies for costs in self.costs)
        return 0

    def all_gather_buffers(self) -> float:
        """Return what FSDP2's buffers add to `gathered_at_head`, at the worse of two moments.

        FSDP2 gathers into a buffer, copies out of it, and frees the buffer only after the next gather has begun.
        """
        if self.layout.engine != "fsdp2":
            return 0
        layer = self.last_layer.gathered
        if self.setup.ends_in_root:
            return 3 * layer  # the last layer's weights, their buffer, and the buffer of the layer before
        in_last_layer = 3 * layer - self.head.gathered  # the same three, while the head is not yet gathered
        in_head = self.head.gathered + layer  # the head's buffer, and the last layer's
        return max(in_head, in_last_layer)

    def end_of_forward(self) -> Moment:
        return self.at(
            "forward",
            activations=self.saved_at_head(),
            gathered=self.gathered_at_head() + self.all_gather_buffers(),
            temporaries=self.autocast_cache(),
        )

    def loss(self) -> list[Moment]:
        if self.setup.loss == "full":
            return self.full_loss()
        return self.chunked_loss() if self.setup.in_expert_loop else self.fused_loss()

    def full_loss(self) -> list[Moment]:
        """Return the moments of transformers' own loss, which holds several tensors of [tokens, vocabulary]."""
        shape, setup = self.shape, self.setup
        saved = self.saved_at_head()
        gathered = self.gathered_at_head()
        last_layer = self.prefetched_at_head()
        logits = self.logit_count * setup.compute_bytes
        fp32_logits = self.logit_count * FP32
        outputs = 2 * logits if shape.capped_logits else logits  # a cap keeps its tanh too
        head_matrix = shape.embedding_params * setup.compute_bytes  # [vocabulary, hidden]
        cast_head = head_matrix if activations.uses_autocast(setup) else 0
        head_gradient = head_matrix if setup.trains_base else 0

        forward = self.at(
            "loss",
            activations=saved,
            logits=outputs + 2 * fp32_logits,  # their cast to fp32, and its log-softmax
            gathered=gathered,
            temporaries=self.autocast_cache() + cast_head,
        )
        # The log-softmax, its gradient, and the gradient of the logits. DTensor's split loss makes one more on the way.
        in_backward = 4 if setup.tp_size > 1 else 3
        backward = self.at(
            "loss, backward",
            "loss",
            activations=saved,
            logits=outputs + in_backward * fp32_logits,
            gathered=gathered + last_layer if self.layout.engine == "fsdp1" else gathered,  # FSDP1 prefetches sooner
            temporaries=cast_head,
        )
        head = self.at(
            "backward, head",
            activations=saved,
            logits=2 * logits,  # the logits, and their gradient
            gathered=gathered + last_layer,
            temporaries=cast_head + self.hidden_states + head_gradient,  # the middle one is the gradient of its input
        )
        return [forward, backward, head]

    def fused_loss(self) -> list[Moment]:
        """Return the moments of TRL's loss, which computes one tile of logits at a time, and again in backward."""
        shape, setup = self.shape, self.setup
        saved = self.saved_at_head()
        gathered = self.gathered_at_head()
        whole_head = shape.logits * shape.hidden
        if shape.head_slices > 1:
            gathered += whole_head * activations.residual_bytes(setup)
        tile = min(setup.tokens, TILE_TOKENS) * TILE_WORDS * setup.compute_bytes

        # The tiles' gradients are summed in fp32, and then cast if the model is in bf16.
        summed = setup.tokens * shape.hidden  # for the head's input: [tokens, hidden]
        if setup.trains_base:
            summed += whole_head  # for the head: [vocabulary, hidden]
        bytes_each = FP32 + BF16 if activations.residual_bytes(setup) == BF16 else FP32

        # FSDP2 frees the buffer in which it has gathered the head only when forward ends.
        heads_buffer = self.head.gathered if self.layout.engine == "fsdp2" and not setup.ends_in_root else 0
        forward = self.at(
            "loss", activations=saved, logits=tile, gathered=gathered + heads_buffer, temporaries=self.autocast_cache()
        )
        head = self.at(
            "backward, head",
            activations=saved,
            logits=tile,
            gathered=gathered + self.prefetched_at_head(),
            temporaries=summed * bytes_each,
        )
        return [forward, head]

    def chunked_loss(self) -> list[Moment]:
        """Return the moments of the expert loop's loss, which is a full loss over one chunk of tokens at a time."""
        shape, setup = self.shape, self.setup
        saved = self.saved_at_head()
        fp32_logits = min(setup.tokens, CHUNK_TOKENS) * shape.vocabulary * FP32
        cast_head = shape.embedding_params * BF16 if activations.uses_autocast(setup) else 0
        earlier_chunks = self.head.gradients if setup.tokens > CHUNK_TOKENS else 0

        # Forward has the logits and their log-softmax. Backward has the log-softmax and the gradient of each.
        forward = self.at(
            "loss", activations=saved, logits=2 * fp32_logits, temporaries=self.autocast_cache() + cast_head
        )
        backward = self.at(
            "loss, backward",
            "loss",
            gradients=earlier_chunks,
            activations=saved,
            logits=3 * fp32_logits,
            temporaries=cast_head,
        )
        return [forward, backward]

    # Backward through the layers

    @property
    def adapts_under_fsdp1(self) -> bool:
        return self.layout.engine == "fsdp1" and not self.setup.trains_base

    def kept_by_hooks(self, index: int) -> float:
        """Return the memory that the later layers still hold, although their backward is done.

        FSDP1 learns that a frozen layer is done from a hook on its input, and removes the hooks only when backward
        ends. Under reentrant checkpointing, as in transformers 4, that input is a leaf, which keeps its gradient too.
        So each finished layer holds twice what it held before, and the peak is at the first layer, not the last.
        """
        if not (self.adapts_under_fsdp1 and self.setup.checkpointing):
            return 0
        return 2 * self.hidden_states * (self.depth - 1 - index)

    def gradients_above(self, index: int) -> float:
        """Return the finished gradients of the later layers and of the head."""
        size = sum(unit.gradients for unit in self.units[index + 1 :])
        if self.layout.stage < 2 or not self.head_waits:
            size += self.head.gradients
        return size

    def gathered_at_layer(self, index: int) -> float:
        size = self.still_gathered(index) + self.units[index].gathered
        if index > 0:
            size += self.prefetched(self.units[index - 1])
        elif not self.setup.ends_in_root:
            size += self.prefetched(self.embedding)
        if self.head_waits:
            size += self.head.gathered
        return size

    def unreduced_above(self, index: int) -> float:
        """Return the gradients that are still at full size: the later layer's, and the head's if it is reduced last."""
        is_last_layer = index == self.depth - 1
        size: float = 0
        if self.head_waits or is_last_layer:
            size += self.head.unreduced
        if not is_last_layer:
            size += self.units[index + 1].unreduced
        return size

    def layer_temporaries(self, index: int) -> float:
        """Return the temporary tensors at the busiest moment of a layer's backward, in the MLP's last matrix."""
        layer, unit = self.layers[index], self.units[index]
        copies = self.costs[index].weight_copies
        if not activations.uses_autocast(self.setup):
            copies *= 4 / 3  # PEFT's W + BA needs a gradient like W, first for the down matrix: a third of the experts
        # Of the layer's own gradients, only that matrix's exists yet.
        own_gradients = unit.unreduced - unit.padding if self.layout.stage >= 2 else unit.gradients
        down_params = sum(m.params for m in layer.matrices if m.closes and m.role != "attention")
        down_gradient = own_gradients * down_params / max(layer.params, 1)
        return copies + unit.dequantized + down_gradient

    def backward_of_layer(self, index: int) -> list[Moment]:
        """Return two moments: the busiest of the layer's backward, and its end, when its gradients await reduction."""
        setup = self.setup
        unit, costs = self.units[index], self.costs[index]
        name = f"backward, layer {index + 1}"
        below = self.saved_by_layers(index) + self.kept_by_hooks(index)
        gradients = self.gradients_above(index)
        gathered = self.gathered_at_layer(index)
        unreduced = self.unreduced_above(index)

        # A checkpoint holds the layer's input. In fp32 that is the very tensor which the first norm saves.
        checkpoint: float = 0
        if setup.checkpointing and activations.residual_bytes(setup) == BF16:
            checkpoint = self.hidden_states
        # Under FSDP1 each adapter is a unit, so the next layer is prefetched only after this one's first adapter.
        not_yet_prefetched: float = 0
        if self.adapts_under_fsdp1 and index > 0:
            not_yet_prefetched = self.prefetched(self.units[index - 1])
        busiest = self.at(
            name,
            "layers",
            gradients=gradients,
            activations=below + checkpoint + setup.tokens * (costs.saved + costs.working),
            logits=self.returned_logits(),
            gathered=gathered - not_yet_prefetched,
            buckets=unreduced,
            temporaries=self.layer_temporaries(index),
        )

        remaining: float = 2 * self.hidden_states  # the gradients that enter and leave the layer
        if self.layers[index].experts and setup.trains_base:
            # Experts are most of their layer, and get their gradients while most activations are still held.
            remaining = max(remaining, setup.tokens * costs.saved)
        if self.layout.stage < 2:
            gradients += unit.gradients  # nothing shards them, so they are finished as they are made
        end = self.at(
            f"{name}, reduce",
            "layers",
            gradients=gradients,
            activations=below + remaining,
            logits=self.returned_logits(),
            gathered=gathered,
            buckets=unreduced + unit.unreduced - unit.padding,
        )
        return [busiest, end]

    # The end of the step

    def backward_of_embedding(self) -> Moment:
        shape, setup = self.shape, self.setup
        if shape.tied:
            last_units = [self.head]
        elif setup.ends_in_root:
            last_units = [self.embedding, self.head]
        else:
            last_units = [self.embedding]
        gradients_are_sharded = self.layout.stage >= 2

        gradients = self.gradients
        if gradients_are_sharded:
            gradients -= sum(unit.gradients for unit in last_units)  # theirs are not yet reduced

        gathered: float = 0
        if shape.tied or self.layout.engine == "fsdp1":
            gathered = sum(unit.gathered for unit in last_units)

        buckets = sum(unit.unreduced for unit in last_units)
        if not shape.tied:
            buckets *= 2  # reducing copies the gradients into one buffer

        # A tied weight gets a second gradient, [vocabulary, hidden], to add to the one that it got as the head.
        second_gradient = 0
        if shape.tied and setup.trains_base:
            second_gradient = shape.embedding_params * activations.residual_bytes(setup)
            if gradients_are_sharded:
                second_gradient *= 2  # and their sum is a new tensor

        # DTensor makes the gradient of the whole vocabulary, and only then keeps this rank's slice of it.
        unsplit = 0
        if setup.tp_size > 1 and setup.trains_base:
            unsplit = setup.tp_size * shape.embedding_params * activations.residual_bytes(setup)

        return self.at(
            "backward, embedding",
            gradients=gradients,
            logits=self.returned_logits(),
            gathered=gathered,
            buckets=buckets,
            temporaries=second_gradient + unsplit,
        )

    def adamw_temporary(self) -> int:
        """Return the bytes that plain AdamW needs for each parameter: it takes all the square roots at once."""
        if self.setup.optimizer == "adamw" and not self.setup.in_expert_loop:  # that loop always uses fused AdamW
            return units.master_bytes(self.setup)
        return 0

    def optimizer_step(self) -> Moment:
        temporaries = self.adamw_temporary() * self.updated_params
        return self.at(OPTIMIZER_STEP, gradients=self.gradients, temporaries=temporaries)
