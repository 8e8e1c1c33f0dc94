"""What TRL's loop supports: adapters, four optimizers, loggers, and TRL's and PEFT's own settings. Imports no torch."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, Self

from labkit import rules
from labkit.errors import UserError, did_you_mean
from labkit.finetune.training import settings
from labkit.finetune.training.config import RunConfig, fixed
from labkit.options import POSITIVE, Names, Whole, option

# These values of init_lora_weights change the base model too, and a run saves only its adapter.
_CHANGES_THE_BASE = re.compile("pissa.*|olora|loftq|corda|lora_ga|astra")


@dataclass(frozen=True, kw_only=True)
class TrlConfig(RunConfig):
    """Fine-tune a chat model with TRL's SFTTrainer."""

    command = "labkit.sft"
    loop = "labkit.finetune.training.trl_loop:TrlLoop"
    settings_help = (
        "It also takes the settings of SFTConfig and LoraConfig by their names, as in "
        "--lr-scheduler-type cosine --weight-decay 0.1 --lora-dropout 0.05."
    )
    uses_one_card_per_process = True  # a Trainer that saw several cards would try DataParallel

    method: str = fixed("full", rules.METHOD, "Which weights are trained.", key="variant")
    lora_rank: int = fixed(16, Whole(1), "The rank of each adapter.")
    lora_alpha: float = fixed(32, POSITIVE, "An adapter's output is scaled by alpha / rank.")
    lora_targets: tuple[str, ...] = fixed(
        (),
        rules.LORA_TARGETS,
        "The layers that get an adapter, such as q_proj,v_proj.",
        default_help="every linear layer except the head and the routers",
    )
    quant_storage: str | None = fixed(
        None, rules.QUANT_STORAGE, "The type that holds QLoRA's packed weights under DDP. Other strategies choose it."
    )
    precision: str | None = fixed(
        None,
        rules.PRECISION,
        "The number format of the weights and the computation.",
        default_help="as the launch's config says, or else mixed on a GPU, fp16 on one with no bf16, and fp32 on a CPU",
    )
    optimizer: str = fixed("adamw", rules.OPTIMIZER, "The optimizer.")
    report_to: tuple[str, ...] = option(
        ("none",), Names(), "The Trainer's loggers, such as tensorboard or wandb.", flag_settings={"nargs": "+"}
    )

    def setting_types(self) -> dict[str, Any]:
        from peft import LoraConfig
        from trl import SFTConfig

        return settings.types_of(SFTConfig) | settings.types_of(LoraConfig)

    @property
    def lora_settings(self) -> dict[str, Any]:
        """Return the settings that go to PEFT's LoraConfig."""
        from peft import LoraConfig

        known = settings.types_of(LoraConfig)
        return {name: value for name, value in self.settings.items() if name in known}

    @property
    def trainer_settings(self) -> dict[str, Any]:
        """Return the settings that go to TRL's SFTConfig."""
        for_lora = self.lora_settings
        return {name: value for name, value in self.settings.items() if name not in for_lora}

    def checked(self) -> Self:
        _require_loggers(self.report_to)
        config = super().checked()
        if config.settings:
            _require_possible_adapter(config)
        return config

    def plan_options(self) -> dict[str, Any]:
        options = super().plan_options() | {"lora_rank": self.lora_rank, "lora_targets": self.lora_targets}
        if self.checkpointing and (self.settings.get("activation_checkpointing_kwargs") or {}).get("selective"):
            options["selective"] = "attention"
        return options

    def as_flags(self) -> dict[str, Any]:
        return super().as_flags() | {"lora_targets": ",".join(self.lora_targets) or None}


def _require_possible_adapter(config: TrlConfig) -> None:
    given = config.lora_settings
    if given and not config.trains_adapter:
        raise UserError(f"{min(given)} is a setting of an adapter, and --variant full has none.")
    if _CHANGES_THE_BASE.fullmatch(str(given.get("init_lora_weights"))):
        raise UserError(
            f"init_lora_weights {given['init_lora_weights']} changes the base model, but a run saves only its adapter."
        )
    if config.method == "moe-lora" and (clash := given.keys() & {"rank_pattern", "alpha_pattern"}):
        raise UserError(f"Under moe-lora, labkit sets {min(clash)} itself, for the experts: use --lora-rank.")
    if "trainable_token_indices" in given and config.layout.uses_deepspeed and config.layout.shards_weights:
        raise UserError(
            "trainable_token_indices is not supported under ZeRO-3: use --modules-to-save for the embedding."
        )


def _require_loggers(names: tuple[str, ...]) -> None:
    """Refuse a logger that is unknown or not installed. The Trainer would find out only after loading the model."""
    if set(names) <= {"none"} or names == ("all",):
        return
    from transformers.integrations import INTEGRATION_TO_CALLBACK, get_available_reporting_integrations

    known = sorted(INTEGRATION_TO_CALLBACK)
    for name in names:
        if name not in known:
            raise UserError(f"--report-to {name} is unknown{did_you_mean(name, known)}; there are {', '.join(known)}.")
        if name not in get_available_reporting_integrations():
            raise UserError(f"--report-to {name} needs a package that is not installed: try `pip install {name}`.")
