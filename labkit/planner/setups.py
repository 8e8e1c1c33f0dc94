"""The choices that decide a run's memory."""

from __future__ import annotations

import dataclasses
import shlex
from dataclasses import dataclass
from typing import Any

from labkit.errors import UserError, did_you_mean
from labkit.planner import cards

CHOICES = {
    "strategy": ("ddp", "zero1", "zero2", "zero3", "fsdp1", "fsdp2", "hsdp"),
    "wrap": ("auto", "ends", "root"),
    "method": ("full", "lora", "qlora", "moe-lora"),
    "precision": ("mixed", "bf16", "fp32"),
    "loss": ("fused", "full"),
    "expert_layout": ("fused", "separate"),
    "optimizer": ("adamw", "adamw-fused", "adamw-8bit", "sgd"),
}
_COUNTS = ("gpus", "batch", "seq_len", "grad_accum", "lora_rank", "ep_size")
NODE = 8  # cards in a typical server: HSDP's default group


@dataclass(frozen=True)
class Setup:
    """The defaults are what `labkit.sft` does on a GPU."""

    gpus: int = 1
    gpu: str | float | None = None
    strategy: str = "ddp"
    reshard: bool = True  # FSDP frees a layer's weights after forward, and gathers them again for backward
    wrap: str = "auto"  # FSDP2: see `ends_in_root`
    shard_size: int | None = None  # HSDP: the ranks that share one copy
    ep_size: int = 1
    method: str = "full"
    lora_rank: int = 16
    lora_targets: tuple[str, ...] = ()  # none named: every linear layer but the head
    adapter_fraction: float = 0.005  # of a bare size
    batch: int = 1
    seq_len: int = 2048
    grad_accum: int = 1
    precision: str = "mixed"
    checkpointing: bool = True
    loss: str = "fused"
    expert_layout: str = "fused"
    optimizer: str = "adamw"
    offload: bool = False

    @classmethod
    def of(cls, **options: Any) -> Setup:
        known = [field.name for field in dataclasses.fields(cls)]
        for name in options.keys() - known:
            raise UserError(f"The planner has no option {name}{did_you_mean(name, known)}.")
        targets = options.get("lora_targets") or ()
        names = [name.strip() for name in (targets.split(",") if isinstance(targets, str) else targets)]
        options["lora_targets"] = tuple(name for name in names if name not in ("", "all-linear"))
        for name in options.keys() & CHOICES.keys():
            options[name] = str(options[name]).strip().lower()
        return cls(**options)

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise UserError(f"The {name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}.")
        for name in _COUNTS + ("shard_size",) * (self.shard_size is not None):
            value = getattr(self, name)
            if not hasattr(value, "__index__") or not 1 <= value <= 10**8:
                raise UserError(f"{name} must be a whole number from 1 to 100,000,000, not {value!r}.")
        for name in ("ep_size", "shard_size"):
            if self.gpus % (getattr(self, name) or 1):
                raise UserError(f"{name} {getattr(self, name)} does not divide {self.gpus} GPUs.")
        if not 0 < self.adapter_fraction <= 1:
            raise UserError(f"adapter_fraction must be above 0 and at most 1, not {self.adapter_fraction}.")
        if self.offload and self.strategy == "ddp":
            raise UserError("DDP cannot offload: choose a ZeRO or FSDP strategy.")
        if self.gpu is not None:
            cards.memory_of(self.gpu)

    def but(self, **changes: Any) -> Setup:
        return dataclasses.replace(self, **changes)

    @property
    def fsdp(self) -> bool:
        return self.strategy in ("fsdp1", "fsdp2", "hsdp")

    @property
    def ends_in_root(self) -> bool:
        """Whether the embedding and the head are one unit that stays gathered, as when only the layers are wrapped.

        accelerate gives each a unit of its own. `labkit.sft` always fuses the loss, so a full loss means a loop
        of the user's own, and there `auto` assumes the plain wrapping, which costs more.
        """
        plain = self.wrap == "root" or (self.wrap == "auto" and self.loss == "full")
        return self.strategy == "fsdp1" or (self.fsdp and plain)

    @property
    def deepspeed(self) -> bool:
        return self.strategy.startswith("zero")

    @property
    def stage(self) -> int:
        """The ZeRO stage that the textbook gives this strategy."""
        return int(self.strategy[-1]) if self.deepspeed else (3 if self.reshard else 2) if self.fsdp else 0

    @property
    def group(self) -> int:
        """The ranks over which a sharded tensor is spread."""
        if self.strategy != "hsdp":
            return self.gpus
        most = NODE if self.gpus > NODE else max(2, self.gpus // 2)
        return self.shard_size or next((size for size in range(most, 1, -1) if self.gpus % size == 0), self.gpus)

    @property
    def tokens(self) -> int:
        return self.batch * self.seq_len

    @property
    def compute_bytes(self) -> int:
        return 4 if self.precision == "fp32" else 2

    def command(self, model: str) -> str:
        """The `labkit plan` command for this set-up."""
        words = ["labkit", "plan", model]
        for field in dataclasses.fields(self):
            value, flag = getattr(self, field.name), field.name.replace("_", "-")
            if isinstance(value, bool) and value != field.default:
                words.append(f"--{flag}" if value else f"--no-{flag}")
            elif value != field.default or flag == "strategy":
                words += [f"--{flag}", ",".join(value) if isinstance(value, tuple) else str(value)]
        return shlex.join(words)
