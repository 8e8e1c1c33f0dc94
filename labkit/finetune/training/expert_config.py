"""What the expert loop supports: a choice of kernels, FP8, and the settings of AdamW. Imports no torch."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from labkit import kernel_support, rules
from labkit.errors import UserError
from labkit.finetune.training import settings
from labkit.finetune.training.config import RunConfig, fixed
from labkit.options import Choice, Text, Whole


@dataclass(frozen=True, kw_only=True)
class ExpertConfig(RunConfig):
    """Fine-tune all the weights of a mixture of experts, with its experts spread over the ranks."""

    command = "labkit.expert_sft"
    loop = "labkit.finetune.training.expert_loop:ExpertLoop"
    settings_help = f"It also takes transformers' {', '.join(map(settings.flag_of, settings.OPTIMIZER_DEFAULTS))}."
    uses_one_card_per_process = False  # with --experts hf, one process spreads the layers over all the cards

    model: str = fixed("tiny-moe", Text("MODEL"), "A Hub id, a folder, tiny-moe or tiny-mixtral.")
    ep_size: int = fixed(1, Whole(1), "The number of ranks over which the experts are spread.")
    experts: str = fixed(
        "auto",
        Choice("auto", *kernel_support.EXPERTS),
        "The kernel that computes the experts.",
        default_help="grouped, or loop on a card that is too old for the grouped product",
    )
    precision: str | None = fixed(
        None,
        Choice(*kernel_support.PRECISIONS),
        "The number format of the computation. All except bf16 keep fp32 master weights.",
        default_help="mixed on a GPU that has bf16, and fp32 elsewhere",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.layout.world_size % self.ep_size:
            raise UserError(f"--ep-size {self.ep_size} does not divide the {self.layout.world_size} ranks.")
        object.__setattr__(self, "layout", dataclasses.replace(self.layout, ep_size=self.ep_size))  # it is frozen

    def setting_types(self) -> dict[str, Any]:
        types = {name: type(default) for name, default in settings.OPTIMIZER_DEFAULTS.items()}
        return types | {"lr_scheduler_kwargs": dict | None}

    @property
    def checkpoint_kind(self) -> str:
        return "ep"  # also with --ep-size 1

    def as_job(self, **facts: Any) -> rules.Job:
        return super().as_job(in_expert_loop=True, **facts)

    def plan_options(self) -> dict[str, Any]:
        choice = kernel_support.KernelChoice(self.experts, str(self.precision))
        return super().plan_options() | {"precision": choice.planned_as}
