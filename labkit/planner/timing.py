"""Estimate the time of one step: each kind of work, and the communication that does not overlap with work."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from labkit.planner import attention, elementwise, flops, links, stages, textbook, traffic
from labkit.planner.cards import Card
from labkit.planner.efficiency import Efficiency
from labkit.planner.setups import Setup
from labkit.planner.shapes import Shape

WORK = (
    "matrix products",
    "attention",
    "memory-bound work",
    "recomputation",
    "starting kernels",
    "optimizer",
    "contention",
    "pipeline bubble",
)
_WITHIN_A_PASS = ("tensor all-reduce", "pipeline send", "ring send", "all-to-all")


@dataclass(frozen=True)
class Timing:
    """The parts of one step, in seconds."""

    work: dict[str, float]
    exposed: dict[str, float]  # communication, by kind, during which the card computes nothing
    hidden: dict[str, float]  # communication that overlaps with computation, and so costs only `contention`

    @property
    def step_seconds(self) -> float:
        return sum(self.work.values()) + sum(self.exposed.values())

    @property
    def lost_to_communication(self) -> float:
        return sum(self.exposed.values()) + self.work["contention"]

    @property
    def bottleneck(self) -> str:
        """Name the largest part. All communication counts as one part, which is named after its largest kind."""
        if self.lost_to_communication >= max(self.work.values()):
            return max(self.exposed, key=lambda kind: self.exposed[kind] + self.hidden[kind])
        return max(self.work, key=lambda name: self.work[name])


def of(shape: Shape, setup: Setup, card: Card, efficiency: Efficiency) -> Timing:
    """Return the timing of the slowest pipeline stage. It idles while one micro-batch passes through the other stages."""
    timed = []
    through_all_stages = 0.0
    for stage in stages.of(shape, setup):
        of_stage, one_pass = _of_stage(stage.shape, setup, card, efficiency)
        timed.append((of_stage, one_pass))
        through_all_stages += one_pass * stage.count
    slowest, its_pass = max(timed, key=lambda pair: pair[1])
    slowest.work["pipeline bubble"] = through_all_stages - its_pass
    return slowest


def _of_stage(shape: Shape, setup: Setup, card: Card, efficiency: Efficiency) -> tuple[Timing, float]:
    """Return a stage's timing without the pipeline bubble, and the seconds that one micro-batch keeps it busy."""
    one_pass = _one_pass(shape, setup, card, efficiency)
    work = dict.fromkeys(WORK, 0.0)
    work["recomputation"] = setup.grad_accum * sum(one_pass["recomputation"].values())
    for phase in ("forward", "backward"):
        for name, seconds in one_pass[phase].items():
            work[name] += setup.grad_accum * seconds
    exposed, hidden = _communication(shape, setup, card, efficiency, one_pass)
    in_passes = sum(work.values()) + sum(exposed.get(kind, 0) for kind in _WITHIN_A_PASS)

    work["optimizer"] = _optimizer(shape, setup, card, efficiency)
    work["contention"] = efficiency.contention * sum(hidden.values())
    return Timing(work, exposed, hidden), in_passes / setup.grad_accum


def _one_pass(shape: Shape, setup: Setup, card: Card, efficiency: Efficiency) -> dict[str, dict[str, float]]:
    """Return the seconds of one pass, by phase and then by kind of work."""
    peak = card.peak_flops(setup.precision)
    bandwidth = card.memory_gb_per_s * 1e9 * efficiency.of_memory(card)
    attention_flops = peak * efficiency.of_attention(card, is_flash=attention.can_use_flash(shape, setup, card))

    def product_seconds(product: flops.Product) -> float:
        """Add the time to compute and the time to move the bytes. A roofline's maximum is too fast for narrow products."""
        computing = product.flops / (peak * efficiency.of_products(card, setup.precision))
        moving = product.values * setup.compute_bytes / bandwidth
        return computing + moving

    in_layers = elementwise.bytes_in_layers(shape, setup)
    in_loss = elementwise.bytes_in_loss(shape, setup)
    kernels = elementwise.kernels(shape, setup)
    all_reduces = elementwise.Count(*traffic.all_reduces_in_layers(shape, setup))
    in_python = kernels * efficiency.kernel_seconds + all_reduces * efficiency.collective_seconds
    bytes_and_python = {
        "forward": (in_layers.forward + in_loss.forward, in_python.forward),
        "recomputation": (in_layers.forward, in_python.forward) if setup.checkpointing else (0, 0),
        "backward": (in_layers.backward + in_loss.backward, in_python.backward),
    }
    phases = {}
    for phase, arithmetic in flops.of_pass(shape, setup).items():
        moved, starting = bytes_and_python[phase]
        parts = {
            "matrix products": sum(map(product_seconds, arithmetic.products)),
            "attention": arithmetic.attention * attention.share_of_pairs(shape, setup) / attention_flops,
            "memory-bound work": moved / bandwidth,
        }
        # Python runs ahead of the card, so it costs time only when the card has caught up.
        parts["starting kernels"] = max(0, starting - sum(parts.values()))
        phases[phase] = parts
    return phases


def _optimizer(shape: Shape, setup: Setup, card: Card, efficiency: Efficiency) -> float:
    layout = setup.layout
    updated = float(textbook.local_params(*textbook.trained_params(shape, setup), layout, sharded=True))
    moved = updated * elementwise.optimizer_bytes(setup)
    if layout.offload:
        return moved * (layout.world_size // layout.nodes) / efficiency.host_bytes_per_second
    return moved / (card.memory_gb_per_s * 1e9 * efficiency.of_memory(card))


def _communication(
    shape: Shape, setup: Setup, card: Card, efficiency: Efficiency, one_pass: dict[str, dict[str, float]]
) -> tuple[dict[str, float], dict[str, float]]:
    """Return the exposed and the hidden seconds of each kind of communication. It can overlap with `one_pass`."""
    forward, recomputation, backward = (sum(parts.values()) for parts in one_pass.values())
    backward += recomputation
    transfers = traffic.between_ranks(shape, setup, setup.usual_tokens) + traffic.with_host(shape, setup)
    durations = [(transfer, links.seconds(transfer, setup, card, efficiency)) for transfer in transfers]

    def wanted(during: str) -> float:
        return sum(seconds for transfer, seconds in durations if transfer.during == during)

    passes = setup.grad_accum
    room = {
        "forward": passes * forward,
        "backward": passes * backward,
        "last backward": max(0, backward - wanted("backward") / passes),
        "forward attention": passes * one_pass["forward"]["attention"],
        "backward attention": passes * (one_pass["recomputation"]["attention"] + one_pass["backward"]["attention"]),
    }
    exposed: dict[str, float] = defaultdict(float)
    hidden: dict[str, float] = defaultdict(float)
    for transfer, seconds in durations:
        overlapping = 0.0
        if transfer.during:  # where there is too little room, each transfer gets its share
            overlapping = seconds * min(1, room[transfer.during] / wanted(transfer.during))
        hidden[transfer.kind] += overlapping
        exposed[transfer.kind] += seconds - overlapping
    return dict(exposed), dict(hidden)
