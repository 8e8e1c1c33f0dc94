"""Say which expert kernels and which precisions can run on which machine. Only `this_machine` imports torch.

The limits of Transformer Engine (TE) are those in the source of its release 2.21.
"""

from __future__ import annotations

from dataclasses import dataclass

from labkit.errors import UserError

EXPERTS = ("hf", "loop", "grouped", "te-loop", "te-grouped", "te-fused")
# All but bf16 update fp32 master weights. bf16 keeps only bf16 weights, which lose small updates: it is for timing.
PRECISIONS = ("fp32", "mixed", "bf16", "fp8", "mxfp8")
# NVIDIA's ladder of speed-ups, and between its steps the ones that need no Transformer Engine.
LADDER = (
    ("hf", "bf16"),
    ("loop", "bf16"),
    ("grouped", "bf16"),
    ("te-loop", "bf16"),
    ("te-grouped", "bf16"),
    ("te-grouped", "fp8"),
    ("te-grouped", "mxfp8"),
    ("te-fused", "mxfp8"),
)
Capability = tuple[int, int] | None  # a card's SM version; None is a CPU

_USE_EMULATION = "--precision mxfp8, which is emulated"


@dataclass(frozen=True)
class KernelChoice:
    experts: str  # one of EXPERTS
    precision: str  # one of PRECISIONS

    @property
    def uses_te(self) -> bool:
        return self.experts.startswith("te-")

    @property
    def emulated(self) -> bool:
        """Return whether torchao emulates MXFP8, by rounding to it and multiplying in higher precision."""
        return self.precision == "mxfp8" and not self.uses_te

    @property
    def planned_as(self) -> str:
        """Return the planner's precision for this choice: the one in which the weights and the activations are kept."""
        if self.emulated:
            return "fp32"
        return "mixed" if self.precision in ("fp8", "mxfp8") else self.precision

    @property
    def alignment(self) -> int:
        """Return the number that the rows of any matrix product must be a multiple of, in this precision."""
        return {"fp8": 16, "mxfp8": 32}.get(self.precision, 1)


def this_machine() -> tuple[Capability, bool]:
    """Return the SM version of this machine's card, and whether Transformer Engine is installed."""
    from labkit import machine  # slow to import, and a plan does not need it

    return machine.capability(), machine.is_installed("transformer_engine")


def ladder_for(card: Capability) -> list[tuple[str, str]]:
    """Return the ladder's rungs, with fp32 in the place of bf16 on a CPU and on a card that has no bf16."""
    unquantized = "bf16" if card and has_bf16(card) else "fp32"
    return [(experts, unquantized if precision == "bf16" else precision) for experts, precision in LADDER]


def has_bf16(card: tuple[int, int]) -> bool:
    """Return whether the card has bf16. Older cards, such as the T4, also lack FlashAttention and grouped products."""
    return card >= (8, 0)


def choose(experts: str, precision: str | None, card: Capability, installed: bool) -> KernelChoice:
    """Fill in `auto` experts and a missing precision, and refuse a choice that this machine cannot run."""
    if experts == "auto":
        experts = default_experts(card)
    precision = precision or _default_precision(experts, card)
    if reason := why_not(experts, precision, card, installed):
        raise UserError(f"This cannot run, because {reason}.")
    if experts == "grouped" and precision == "mxfp8":
        experts = "loop"  # emulation goes expert by expert
    return KernelChoice(experts, precision)


def why_not(experts: str, precision: str, card: Capability, installed: bool) -> str | None:
    """Return why this choice cannot run and which similar one can, or None if it can run."""
    if precision in ("mixed", "bf16") and card and not has_bf16(card):
        return f"{precision} needs SM 8.0 or later, and {_describe(card)}: use --precision fp32"
    if KernelChoice(experts, precision).uses_te:
        return _why_not_with_te(experts, precision, card, installed)
    if precision == "fp8":
        te_would_run = installed and _narrowest_precision(card) in ("fp8", "mxfp8")
        instead = "--experts te-grouped" if te_would_run else _USE_EMULATION
        return f"FP8 runs only through Transformer Engine: use {instead}"
    if precision == "mxfp8" and experts == "hf":
        return "transformers' own experts have no MXFP8: use --experts loop"
    if experts == "grouped" and card and not has_bf16(card):
        return f"the grouped product needs SM 8.0 or later, and {_describe(card)}: use --experts loop"
    return None


def _why_not_with_te(experts: str, precision: str, card: Capability, installed: bool) -> str | None:
    if not card or not installed:
        if precision in ("fp8", "mxfp8"):
            instead = f"--experts loop {_USE_EMULATION}"
        elif experts == "te-loop":
            instead = "--experts loop"
        else:
            instead = "--experts grouped"
        lack = "that is not installed" if card else _describe(card)
        return f"{experts} needs a GPU and Transformer Engine (see labkit's GPU guide), and {lack}: use {instead}"

    narrowest = _narrowest_precision(card)
    best_grouped = f"--experts te-grouped --precision {narrowest}"
    if precision == "fp8" and narrowest not in ("fp8", "mxfp8"):
        return f"FP8 needs SM 8.9 or later, and {_describe(card)}: use --precision {narrowest}"
    if precision == "mxfp8" and narrowest != "mxfp8":
        return f"MXFP8 needs SM 10 or 11, and {_describe(card)}: use {best_grouped}"
    if experts == "te-fused" and (precision != "mxfp8" or card[0] != 10):
        instead = "--precision mxfp8" if card[0] == 10 else best_grouped
        return f"the fused MLP needs MXFP8 on SM 10, and {_describe(card)}: use {instead}"
    return None


def default_experts(card: Capability) -> str:
    return "loop" if card and not has_bf16(card) else "grouped"


def _default_precision(experts: str, card: Capability) -> str:
    if experts == "te-fused":
        return "mxfp8"
    if card and has_bf16(card):
        return "mixed"
    return "fp32"


def _narrowest_precision(card: Capability) -> str:
    """Return the narrowest precision that Transformer Engine supports on this card, of those with master weights."""
    if card and card[0] in (10, 11):
        return "mxfp8"
    if card and card >= (8, 9):
        return "fp8"
    return "mixed" if card and has_bf16(card) else "fp32"


def _describe(card: Capability) -> str:
    if card is None:
        return "there is no GPU here"
    return f"this card is SM {card[0]}.{card[1]}"
