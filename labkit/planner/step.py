"""Layer 2: the memory allocated at each moment of a training step at which it can peak."""

from __future__ import annotations

from dataclasses import dataclass

from labkit.planner import activations, holdings
from labkit.planner.holdings import Unit
from labkit.planner.setups import Setup
from labkit.planner.shapes import Shape

PARTS = ("weights", "gradients", "optimizer", "activations", "logits", "gathered", "buckets", "temporaries")
TILE_TOKENS, TILE_WORDS = 4096, 32_768  # TRL's fused loss makes its logits one tile of this size at a time


@dataclass(frozen=True)
class Moment:
    name: str
    parts: dict[str, int]

    @property
    def total(self) -> int:
        return sum(self.parts.values())


def moments(shape: Shape, setup: Setup) -> list[Moment]:
    """In order. Memory changes linearly along a run of equal layers, so only each run's ends are listed."""
    return _Step(shape, setup).moments()


class _Step:
    def __init__(self, shape: Shape, setup: Setup) -> None:
        self.shape, self.setup = shape, setup
        self.layers: list[tuple[Unit, activations.Costs]] = []
        self.ends: list[int] = []
        for layer, count in shape.layers:
            first, last = len(self.layers), len(self.layers) + count - 1
            self.ends += sorted({first, min(first + 1, last), last})
            self.layers += [(holdings.of_layer(layer, shape, setup), activations.of_layer(layer, shape, setup))] * count
        self.head = holdings.unit(setup, shape.embedding_params)
        self.embedding = holdings.unit(setup, 0 if shape.tied else shape.embedding_params)
        self.rest = holdings.unit(setup, shape.other_params)
        self.units = [self.embedding, *(unit for unit, _ in self.layers), self.head, self.rest]
        self.all = {
            name: sum(getattr(unit, name) for unit in self.units)
            for name in ("weights", "gradients", "optimizer", "trained")
        }
        self.stream = setup.tokens * shape.hidden * activations.stream_bytes(setup)
        self.fsdp1, self.root = setup.strategy == "fsdp1", setup.ends_in_root

    def at(self, name: str, **parts: float) -> Moment:
        setup = self.setup
        parts.update(weights=self.all["weights"], optimizer=self.all["optimizer"])
        # From the second micro-batch on, the gradients are there already. DeepSpeed keeps their buffer for good.
        if name != "at rest" and (setup.grad_accum > 1 or (setup.stage == 3 and setup.deepspeed)):
            parts["gradients"] = self.all["gradients"]
        if setup.strategy == "ddp" and setup.gpus > 1:
            parts["buckets"] = self.all["gradients"]  # DDP's buckets are a second copy, held for the whole run
        elif setup.deepspeed and self.all["gradients"]:
            parts["buckets"] = (
                parts.get("buckets", 0) + 2 * self.shape.hidden**2 * setup.compute_bytes
            )  # "auto" size, two in turn
        return Moment(name, {part: round(parts.get(part, 0)) for part in PARTS})

    def kept(self, count: int) -> float:
        """The activations of the first `count` layers. Checkpointing keeps only each layer's input."""
        if self.setup.checkpointing:
            return count * self.stream
        return sum(self.setup.tokens * costs.saved + costs.weight_copies for _, costs in self.layers[:count])

    def lingering(self, count: int) -> float:
        """Gathered weights that stay between forward and backward, when `count` layers still await backward."""
        setup = self.setup
        root = self.embedding.gathered if self.root or not setup.reshard else 0
        layers = sum(unit.gathered for unit, _ in self.layers[:count]) if setup.fsdp and not setup.reshard else 0
        return root + layers + self.rest.gathered

    def prefetched(self, unit: Unit) -> float:
        return unit.gathered * (self.setup.reshard or not self.setup.fsdp)

    def moments(self) -> list[Moment]:
        found = [self.at("at rest"), *self.head_moments()]
        for index in reversed(self.ends):
            found += self.layer_moments(index)
        return [*found, self.embedding_moment(), self.optimizer_moment()]

    def head_moments(self) -> list[Moment]:
        shape, setup, head, depth = self.shape, self.setup, self.head, len(self.layers)
        a, full, top = setup.compute_bytes, setup.method == "full", self.layers[-1][0]
        kept = self.kept(depth) + setup.tokens * (
            activations.norm(shape.hidden, shape, setup) + full * a * shape.hidden
        )
        gathered = self.lingering(depth) + head.gathered
        # autocast keeps every weight that it has cast until forward ends
        cast = sum(costs.weight_copies for _, costs in self.layers) * (
            activations.autocast(setup) and setup.checkpointing
        )
        head_copy = a * shape.embedding_params * activations.autocast(setup)
        # FSDP2 gathers into a buffer and copies out of it, and frees the buffer only after the next gather has begun.
        in_transit = max(
            (head.gathered + top.gathered) * (not self.root), 3 * top.gathered - head.gathered * (not self.root)
        ) * (setup.fsdp and not self.fsdp1)
        found = [self.at("forward", activations=kept, gathered=gathered + in_transit, temporaries=cast)]
        logits = setup.tokens * shape.vocabulary
        ahead = self.prefetched(top)
        if setup.loss == "full":
            # The logits, then in fp32: their log-softmax, the gradient of that, and the gradient of the logits.
            held = logits * a * (1 + shape.capped_logits)
            found.append(
                self.at(
                    "loss", activations=kept, logits=held + 8 * logits, gathered=gathered, temporaries=cast + head_copy
                )
            )
            found.append(
                self.at(
                    "loss, backward",
                    activations=kept,
                    logits=held + 12 * logits,
                    gathered=gathered + ahead * self.fsdp1,
                    temporaries=head_copy,
                )
            )
            made = {
                "logits": 2 * a * logits,
                "temporaries": head_copy + self.stream + full * a * shape.embedding_params,
            }
        else:
            # One tile of logits, and fp32 sums for the gradients of the hidden states and of the head.
            tile = a * min(setup.tokens, TILE_TOKENS) * min(shape.vocabulary, TILE_WORDS)
            summed = setup.tokens * shape.hidden + full * shape.embedding_params
            found.append(self.at("loss", activations=kept, logits=tile, gathered=gathered, temporaries=cast))
            made = {"logits": tile, "temporaries": summed * (4 + 2 * (activations.stream_bytes(setup) == 2))}
        return [*found, self.at("backward, head", activations=kept, gathered=gathered + ahead, **made)]

    def layer_moments(self, index: int) -> list[Moment]:
        setup, shape, (unit, costs) = self.setup, self.shape, self.layers[index]
        below = self.layers[index - 1][0] if index else self.embedding
        above = self.layers[index + 1][0] if index + 1 < len(self.layers) else self.head
        head_waits = self.root or shape.tied  # for the embedding: until then it stays whole, with its gradient
        done = sum(u.gradients for u, _ in self.layers[index + 1 :]) + self.head.gradients * (
            not head_waits or setup.stage < 2
        )
        gathered = self.lingering(index) + unit.gathered + self.prefetched(below) * (index > 0 or not self.root)
        shared = {
            "gathered": gathered + head_waits * self.head.gathered,
            "logits": setup.tokens
            * shape.vocabulary
            * setup.compute_bytes
            * (setup.loss == "full"),  # the caller has them
        }
        waiting = head_waits * self.head.raw_gradients
        leaving = above.raw_gradients * (above is not self.head or not head_waits)  # its reduce-scatter is under way
        own = unit.raw_gradients - unit.padding or unit.gradients
        layer = [layer for layer, count in shape.layers for _ in range(count)][index]
        # At the busiest moment only the MLP's last matrix has its gradient. Experts get theirs with most activations still held.
        largest = (
            own * sum(m.params for m in layer.matrices if m.closes and m.role != "attention") / max(layer.params, 1)
        )
        late = setup.tokens * costs.saved * bool(layer.experts) * (setup.method == "full")
        name = f"backward, layer {index + 1}"
        busy = (
            self.kept(index)
            + self.stream * setup.checkpointing * (activations.stream_bytes(setup) == 2)
            + setup.tokens * (costs.saved + costs.working)
        )
        # PEFT's W + BA needs a gradient as large as W, first for the experts' down matrix: a third of them.
        extra = costs.weight_copies * (1 if activations.autocast(setup) else 4 / 3) + unit.dequantized
        return [
            self.at(
                name, gradients=done, activations=busy, buckets=waiting + leaving, temporaries=extra + largest, **shared
            ),
            self.at(
                f"{name}, reduce",
                gradients=done + unit.gradients * (setup.stage < 2),
                activations=self.kept(index) + max(2 * self.stream, late),
                buckets=waiting + leaving + unit.raw_gradients - unit.padding,
                **shared,
            ),
        ]

    def embedding_moment(self) -> Moment:
        shape, setup = self.shape, self.setup
        last = [self.head] if shape.tied else [self.embedding, self.head] if self.root else [self.embedding]
        raw = sum(unit.raw_gradients for unit in last)
        # A tied weight gets a second gradient to add to its first. Reducing copies the gradients into one buffer.
        second = shape.tied * (setup.method == "full") * shape.embedding_params * activations.stream_bytes(setup)
        return self.at(
            "backward, embedding",
            gradients=self.all["gradients"] - sum(unit.gradients for unit in last) * (setup.stage >= 2),
            gathered=sum(unit.gathered for unit in last) * (shape.tied or self.fsdp1),
            buckets=raw * (1 if shape.tied else 2),
            temporaries=second * (2 if setup.stage >= 2 else 1),
            logits=setup.tokens * shape.vocabulary * setup.compute_bytes * (setup.loss == "full"),
        )

    def optimizer_moment(self) -> Moment:
        setup = self.setup
        # Plain AdamW takes the square root of all its second moments at once. DeepSpeed makes fp32 gradients first.
        each = holdings.master_bytes(setup) * (setup.optimizer == "adamw") + 4 * (
            setup.deepspeed and setup.compute_bytes == 2
        )
        return self.at("optimizer step", gradients=self.all["gradients"], temporaries=each * self.all["trained"])
