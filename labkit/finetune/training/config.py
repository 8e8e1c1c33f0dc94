"""Everything that decides a run. Imports no torch."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from labkit.finetune.data.formats import NAMEABLE_COLUMNS
from labkit.finetune.models import tiny
from labkit.layout import Layout

# The two fields whose flags, and so whose keys in reports and checkpoints, have TRL's or an older name.
_FLAG_NAMES = {"method": "variant", "seq_len": "max_length"}
_ONLY_FOR_TRL = ("method", "lora_rank", "lora_alpha", "lora_targets", "quant_storage", "optimizer", "report_to")


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """`labkit.sft --help` explains each field. Where one is None, the loop fills it in to suit the machine."""

    layout: Layout = field(default_factory=Layout)
    experts: str | None = None  # the expert loop's kernel; a run without one goes through TRL's loop

    # The model, and what of it trains
    model: str = "tiny"
    trust_remote_code: bool = False
    hub_kernels: bool = False
    method: str = "full"
    lora_rank: int = 16
    lora_alpha: float = 32
    lora_targets: tuple[str, ...] = ()
    quant_storage: str | None = None
    precision: str | None = None
    checkpointing: bool | None = None

    # The data
    dataset: str | None = None
    split: str = "train"
    encoding: str = "utf-8"
    max_examples: int | None = None
    columns: dict[str, str] = field(default_factory=dict)  # our name for a column: the user's
    ignore_fields: tuple[str, ...] = ()
    skip_bad_rows: bool = False
    chat_template: str | None = None
    seq_len: int = 512
    packing: bool = False

    # The validation
    eval_dataset: str | None = None
    eval_split: str = "test"
    eval_fraction: float | None = None
    eval_steps: int | None = None

    # The optimization
    batch: int = 4
    grad_accum: int = 1
    max_steps: int | None = None
    epochs: float | None = None
    optimizer: str = "adamw"
    learning_rate: float | None = None
    warmup_steps: int = 0
    router_aux_loss: float = 0.0
    seed: int = 0
    settings: dict[str, Any] = field(default_factory=dict)  # of SFTConfig and LoraConfig, by their own names

    # The output
    output_dir: str | None = None
    save_steps: int = 250
    keep_checkpoints: int | None = None
    resume: str | None = None  # a run or a checkpoint; "" means `output_dir`
    report_to: tuple[str, ...] = ("none",)

    def but(self, **changes: Any) -> RunConfig:
        return dataclasses.replace(self, **changes)

    @property
    def global_batch(self) -> int:
        """The rows in one optimizer step, over all ranks."""
        return self.batch * self.grad_accum * self.layout.dp_size

    @property
    def peak_learning_rate(self) -> float:
        if self.learning_rate:
            return self.learning_rate
        if self.model in tiny.NAMES:
            return 3e-3  # it starts from random weights
        return 2e-5 if self.method == "full" else 2e-4

    @property
    def strategy(self) -> str:
        """As a report names it."""
        if self.layout.ep_size > 1:
            return "ep"
        if self.layout == Layout():
            return "single"
        return self.layout.config_name

    def as_flags(self) -> dict[str, Any]:
        """The value of each flag of this run's trainer, as reports and checkpoints store them."""
        values = {f.name: getattr(self, f.name) for f in dataclasses.fields(self)}
        del values["layout"], values["columns"]
        values["learning_rate"] = self.peak_learning_rate
        values["lora_targets"] = ",".join(self.lora_targets) or None
        for name in NAMEABLE_COLUMNS:
            values[f"{name}_column"] = self.columns.get(name)
        if self.experts is None:
            del values["experts"]
        else:
            values["ep_size"] = self.layout.ep_size
            for name in _ONLY_FOR_TRL:
                del values[name]
        return {_FLAG_NAMES.get(name, name): value for name, value in values.items()}
