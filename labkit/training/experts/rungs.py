"""Which experts and which precision can run on which machine. Imports no torch."""

from __future__ import annotations

import importlib.util
from dataclasses import dataclass

from labkit.errors import UserError

EXPERTS = ("hf", "loop", "grouped", "te-loop", "te-grouped", "te-fused")
PRECISIONS = ("fp32", "bf16", "fp8", "mxfp8")
# NVIDIA's ladder, and between its rungs the ones that need no Transformer Engine.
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


@dataclass(frozen=True)
class Rung:
    experts: str
    precision: str

    @property
    def engine(self) -> bool:
        return self.experts.startswith("te-")

    @property
    def emulated(self) -> bool:
        return self.precision == "mxfp8" and not self.engine

    @property
    def alignment(self) -> int:
        """Of the rows of any product in this precision."""
        return {"fp8": 16, "mxfp8": 32}.get(self.precision, 1)


def machine() -> tuple[Capability, bool]:
    """This machine's card, and whether Transformer Engine is installed."""
    import torch

    return torch.cuda.get_device_capability() if torch.cuda.is_available() else None, bool(
        importlib.util.find_spec("transformer_engine")
    )


def why_not(experts: str, precision: str, card: Capability, installed: bool) -> str | None:
    """The reason, and the nearest choice that works. The limits are those in Transformer Engine 2.21's source."""
    best = "mxfp8" if card and card[0] in (10, 11) else "fp8" if card and card >= (8, 9) else "bf16"
    where = f"this card is SM {card[0]}.{card[1]}" if card else "there is no GPU here"
    if experts.startswith("te-"):
        plain = "loop" if experts == "te-loop" or precision in ("fp8", "mxfp8") else "grouped"
        nearest = f"--experts {plain}" + " --precision mxfp8, which is emulated" * (precision in ("fp8", "mxfp8"))
        if not card or not installed:
            return f"{experts} needs a GPU and Transformer Engine (labkit's gpu extra), and {'that is not installed' if card else where}: use {nearest}"
        if precision == "fp8" and best == "bf16":
            return f"FP8 needs SM 8.9 or later, and {where}: use --precision bf16"
        if precision == "mxfp8" and best != "mxfp8":
            return f"MXFP8 needs SM 10 or 11, and {where}: use --experts te-grouped --precision {best}"
        if experts == "te-fused" and (precision != "mxfp8" or card[0] != 10):
            return f"the fused MLP needs MXFP8 on SM 10, and {where}: use " + (
                "--precision mxfp8" if card[0] == 10 else f"--experts te-grouped --precision {best}"
            )
    elif precision == "fp8":
        works = card and installed and best != "bf16"
        return f"FP8 runs only through Transformer Engine: use {'--experts te-grouped' if works else '--precision mxfp8, which is emulated'}"
    elif precision == "mxfp8" and experts == "hf":
        return "transformers' own experts have no MXFP8: use --experts loop"
    elif experts == "grouped" and card and card < (8, 0):
        return f"the grouped product needs SM 8.0 or later, and {where}: use --experts loop"
    return None


def choose(experts: str, precision: str | None, card: Capability, installed: bool) -> Rung:
    precision = precision or ("mxfp8" if experts == "te-fused" else "bf16" if card and card >= (8, 0) else "fp32")
    if reason := why_not(experts, precision, card, installed):
        raise UserError(f"{reason[0].upper() + reason[1:] if reason.startswith('the ') else reason}.")
    return Rung(
        "loop" if (experts, precision) == ("grouped", "mxfp8") else experts, precision
    )  # emulation goes expert by expert
