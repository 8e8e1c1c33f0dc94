"""A plan's speed in the user's terms: tokens a second, MFU, hours and cost, each with a range."""

from __future__ import annotations

from dataclasses import dataclass

from labkit.planner import cards, flops, timing
from labkit.planner.cards import Card
from labkit.planner.efficiency import Efficiency
from labkit.planner.setups import Setup
from labkit.planner.shapes import Shape
from labkit.planner.timing import Timing

# An estimate's range runs from the estimate divided by one of these to the estimate multiplied by it.
MEASURED_SPREAD = 1.15  # this range covers nine in ten published runs of a model that was left out of the fit
UNMEASURED_SPREAD = 1.5  # an allowance, for runs that are unlike all the published ones
SPLIT_SPREAD = 2.0  # under tensor or pipeline parallelism; docs/benchmarks.md says how many published runs it covers
_MEASURED_CARDS = ("A100-40GB", "A100-80GB", "H100")


@dataclass(frozen=True)
class Speed:
    shape: Shape
    setup: Setup
    card: Card
    timing: Timing

    @classmethod
    def of(cls, shape: Shape, setup: Setup) -> Speed | None:
        """Return None unless the set-up is supervised and names a card. `why_none` then says why."""
        card = cards.named(setup.gpu)
        if card is None or setup.objective != "sft":
            return None
        return cls(shape, setup, card, timing.of(shape, setup, card, Efficiency()))

    @property
    def tokens_per_second(self) -> float:
        """Return the tokens that all the ranks together train on in a second."""
        return self.setup.tokens_per_step / self.timing.step_seconds

    @property
    def mfu(self) -> float:
        """Return the model FLOPs utilisation as PaLM defined it: attention counts in full, and recomputation not at all."""
        counts = flops.per_step(self.shape, self.setup)
        useful = counts["matrix products"] + counts["attention"]
        return useful / self.timing.step_seconds / self.card.peak_flops(self.setup.precision)

    def hours_for(self, tokens: float) -> float:
        """Return the hours of training steps for these tokens, with no loading, validation or checkpoints."""
        return tokens / self.tokens_per_second / 3600

    def gpu_hours_for(self, tokens: float) -> float:
        return self.hours_for(tokens) * self.setup.layout.world_size

    @property
    def unmeasured(self) -> list[str]:
        """Return the ways in which this run differs from all the published ones that the constants were fitted to."""
        layout, step = self.setup.layout, self.timing
        card_name = cards.name_of(self.setup.gpu)
        is_in_plan = {
            f"the {card_name}": card_name not in _MEASURED_CARDS,
            "DeepSpeed": layout.uses_deepspeed,
            "offload": layout.offload,
            "fused kernels": self.setup.fused_kernels,
            "experts of this kind": bool(self.shape.experts) and self.setup.expert_layout == "fused",
            "expert parallelism": layout.ep_size > 1,
            "context parallelism": layout.cp_size > 1,
            "fp32": self.setup.precision == "fp32",
            "a bare size": self.shape.bare,
            "so much communication": step.lost_to_communication > step.step_seconds / 4,
            "so little work in each kernel": step.work["starting kernels"] > step.step_seconds / 10,
        }
        return [part for part, is_there in is_in_plan.items() if is_there]

    @property
    def is_split(self) -> bool:
        return self.setup.tp_size > 1 or self.setup.pp_size > 1

    def range_of(self, figure: float) -> tuple[float, float]:
        """Return the low and the high end of a figure that is proportional to the time, or to its inverse."""
        spread = UNMEASURED_SPREAD if self.unmeasured else MEASURED_SPREAD
        if self.is_split:
            spread = SPLIT_SPREAD
        return figure / spread, figure * spread

    @property
    def notes(self) -> list[str]:
        setup = self.setup
        notes = []
        if self.is_split:
            notes.append("The range is wide, because measured runs with tensor and pipeline parallelism vary widely.")
        elif self.unmeasured:
            notes.append(
                f"The range is wide, because the estimate was not fitted to any run with {' or '.join(self.unmeasured)}."
            )
        if setup.layout.nodes > 1 and setup.network_gbps is None:
            notes.append(
                f"The estimate assumes a network of {self.card.network_gbps:,g} Gb/s for each node: set --network-gbps if yours differs."
            )
        if setup.layout.nodes == 1 and setup.network_gbps is not None:
            notes.append("These GPUs are in one node, and do not use the network.")
        if setup.mean_length is None:
            notes.append(f"The estimate assumes that every row is {setup.seq_len:,} tokens long.")
        return notes


def why_none(setup: Setup) -> str:
    if setup.objective != "sft":
        return f"There is no time estimate for {setup.objective.upper()}: the planner counts only its memory and its traffic."
    if setup.gpu is None:
        return "There is no time estimate without a card: name one, such as H100."
    return f"There is no time estimate for {setup.gpu}, because a memory size says nothing of speed: name the card, such as L4."
