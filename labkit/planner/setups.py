"""The choices that decide a run's memory, time and cost."""

from __future__ import annotations

import dataclasses
import math
import numbers
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from labkit.errors import UserError, did_you_mean
from labkit.kernel_support import has_bf16
from labkit.layout import MODEL_AXES, PRESETS, Layout
from labkit.planner import cards

CHOICES = {
    "strategy": tuple(PRESETS),
    "wrap": ("auto", "ends", "root"),
    "method": ("full", "lora", "qlora", "moe-lora"),
    "precision": ("mixed", "bf16", "fp32", "fp16"),
    "loss": ("fused", "full"),
    "expert_layout": ("fused", "separate"),
    "optimizer": ("adamw", "adamw-fused", "adamw-8bit", "sgd"),
}
QUANT_STORAGE = ("bfloat16", "float16", "float32", "uint8")  # the types that can hold NF4's packed weights
MOST_STAGES = 1024
_COUNTS = ("gpus", "batch", "seq_len", "grad_accum", "lora_rank", "ep_size", "shard_size", "mean_length", *MODEL_AXES)
_SWITCHES = ("reshard", "checkpointing", "offload", "packing", "sequence_parallel")
_SUFFIXES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}


@dataclass(frozen=True)
class Setup:
    """The planner's options, as users write them. The defaults are what `labkit.sft` does on a GPU.

    Some of them spell out `layout`, which the arithmetic reads: gpus, strategy, reshard, offload and the five sizes.
    """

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
    precision: str = "mixed"  # bf16 from fp32 weights; fp16 is the same with fp16, and a scaled loss
    checkpointing: bool = True
    loss: str = "fused"
    expert_layout: str = "fused"
    optimizer: str = "adamw"
    offload: bool = False
    packing: bool = False  # several examples share a row, and a mask keeps them apart
    host_memory: str | float | None = None  # of each node
    network_gbps: float | None = None  # a node's whole link to the others, in gigabits a second
    mean_length: int | None = None  # of a padded row, where rows are shorter than seq_len; it sets time, not memory
    total_tokens: int | None = None  # of the whole job, padding included
    price: float | None = None  # of one GPU for an hour
    tp_size: int = 1
    pp_size: int = 1
    cp_size: int = 1
    sequence_parallel: bool = False  # between its blocks, a TP group also splits the tokens

    @classmethod
    def of(cls, *, layout: Layout | None = None, **options: Any) -> Setup:
        """From options in any letter case. A `layout` stands for the options that spell it out."""
        if "tokens" in options:  # as the flag is called
            options["total_tokens"] = options.pop("tokens")
        if options.get("total_tokens") is not None:
            options["total_tokens"] = token_count(options["total_tokens"])
        known = [field.name for field in dataclasses.fields(cls)]
        for name in options:
            if name not in known:
                raise UserError(f"The planner has no option {name}{did_you_mean(name, known)}.")
            if name in CHOICES:
                options[name] = str(options[name]).strip().lower()
        options["lora_targets"] = split_targets(options.get("lora_targets"))
        if layout is not None:
            for name, value in _options_of(layout).items():
                if name in options:
                    raise UserError(f"The layout says what {name} is: give one of the two.")
                options[name] = value
        setup = cls(**options)
        if "precision" not in options:
            return setup.but(precision=setup.precision_for_card)
        return setup

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise UserError(f"The {name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}.")
        for name in _COUNTS:
            value = getattr(self, name)
            if name in ("shard_size", "mean_length") and value is None:
                continue
            if not hasattr(value, "__index__") or not 1 <= value <= 10**8:
                raise UserError(f"{name} must be a whole number from 1 to 100,000,000, not {value!r}.")
        for name in _SWITCHES:
            if isinstance(getattr(self, name), str):  # "no" would count as true
                raise UserError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        if not 0 < self.adapter_fraction <= 1:
            raise UserError(f"adapter_fraction must be above 0 and at most 1, not {self.adapter_fraction}.")
        if self.mean_length and self.mean_length > self.seq_len:
            raise UserError(f"mean_length {self.mean_length:,} cannot be more than seq_len {self.seq_len:,}.")
        if self.network_gbps is not None and not _is_number(self.network_gbps, 0.001, 1e6):
            raise UserError(f"network_gbps must be a number from 0.001 to 1,000,000, not {self.network_gbps!r}.")
        if self.price is not None and not _is_number(self.price, 0, 1e9):
            raise UserError(f"price must be a number from 0 up, for one GPU and one hour, not {self.price!r}.")
        if self.pp_size > MOST_STAGES:
            raise UserError(f"pp_size can be at most {MOST_STAGES:,}, not {self.pp_size:,}.")
        if self.sequence_parallel and self.tp_size == 1:
            raise UserError("sequence_parallel shares out the tokens of a TP group: raise tp_size, or leave it out.")
        # Both of these refuse what cannot be.
        _ = self.layout
        if self.gpu is not None:
            cards.memory_of(self.gpu)
        if self.host_memory is not None and self.node_bytes is None:
            raise UserError(f"The host's memory must be a size such as 64GB, not {self.host_memory!r}.")

    def but(self, **changes: Any) -> Setup:
        return dataclasses.replace(self, **changes)

    @cached_property
    def layout(self) -> Layout:
        return Layout.preset(
            self.strategy,
            self.gpus,
            reshard=self.reshard,
            shard_size=self.shard_size,
            ep_size=self.ep_size,
            offload=self.offload,
            tp_size=self.tp_size,
            pp_size=self.pp_size,
            cp_size=self.cp_size,
        )

    @property
    def node_bytes(self) -> int | None:
        return None if self.host_memory is None else cards.bytes_in(self.host_memory, most=100_000)

    @property
    def precision_for_card(self) -> str:
        card = cards.capability_of(self.gpu)
        if card is None or has_bf16(card):
            return "mixed"
        return "fp32" if self.in_expert_loop else "fp16"

    @property
    def is_mixed(self) -> bool:
        """Whether it computes in 16 bits, and updates fp32 weights."""
        return self.precision in ("mixed", "fp16")

    @property
    def in_expert_loop(self) -> bool:
        """Whether this is `labkit.expert_sft`'s layout: spread experts, and whole dense weights on every rank."""
        return self.ep_size > 1 and self.layout.engine == "ddp"

    @property
    def trains_base(self) -> bool:
        """Whether the model's own weights train, and not adapters beside them."""
        return self.method == "full"

    @property
    def ends_in_root(self) -> bool:
        """Whether the embedding and the head are one unit that stays gathered, as when only the layers are wrapped.

        accelerate gives each a unit of its own. `labkit.sft` always fuses the loss, so a full loss means a loop
        of the user's own, and there `auto` assumes the plain wrapping, which costs more.
        """
        if self.layout.engine != "fsdp2":
            return self.layout.engine == "fsdp1"
        if self.wrap == "auto":
            return self.loss == "full"
        return self.wrap == "root"

    @property
    def tokens(self) -> int:
        """In one rank's forward pass."""
        return self.batch * math.ceil(self.seq_len / self.cp_size)

    @property
    def usual_tokens(self) -> int:
        """The same, with rows of the usual length."""
        return self.batch * math.ceil(self.row_length / self.cp_size)

    @property
    def share_between_blocks(self) -> float:
        """Of a rank's tokens, those that its norms and its residual stream hold."""
        return 1 / self.tp_size if self.sequence_parallel else 1

    @property
    def row_length(self) -> int:
        """Of a usual row. Time follows this, and memory the longest."""
        return self.mean_length or self.seq_len

    @property
    def tokens_per_step(self) -> int:
        """Over all ranks and passes, in rows of the usual length."""
        return self.layout.dp_size * self.grad_accum * self.batch * self.row_length

    @property
    def compute_bytes(self) -> int:
        """Of one value in a matrix product."""
        return 4 if self.precision == "fp32" else 2

    def command(self, model: str) -> str:
        """The `labkit plan` command for this set-up."""
        words = ["labkit", "plan", model]
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            default = self.precision_for_card if field.name == "precision" else field.default
            if value != default or field.name == "strategy":  # without one, the command compares them all
                words += as_flag(field.name.replace("total_tokens", "tokens"), value)
        return shlex.join(words)


def _is_number(value: Any, least: float, most: float) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and least <= float(value) <= most


def token_count(text: str | float) -> int:
    """From 50000000, 50,000,000, 5e7 or 50M."""
    plain = re.sub(r"[,_](?=\d{3}(?!\d))", "", str(text).strip().lower())
    found = re.fullmatch(r"(\d*\.?\d+(?:e\+?\d+)?)\s*([kmbt]?)", plain)
    count = float(found[1]) * _SUFFIXES[found[2]] if found else 0
    if not 1 <= count <= 1e16:
        raise UserError(f"The job's tokens must be a count such as 50M or 2e9, up to 1e16, not {str(text)[:40]!r}.")
    return round(count)


def split_targets(targets: str | Iterable[str] | None) -> tuple[str, ...]:
    """LoRA's targets, from "a,b" or a list. PEFT's `all-linear` is our default, and so names none."""
    if isinstance(targets, str):
        targets = targets.split(",")
    names = (name.strip() for name in targets or ())
    return tuple(name for name in names if name not in ("", "all-linear"))


def as_flag(name: str, value: Any) -> list[str]:
    """An option as words of a command line."""
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{flag}" if value else f"--no-{flag}"]
    if isinstance(value, tuple):
        return [f"--{flag}", ",".join(value)]
    return [f"--{flag}", str(value)]


def _options_of(layout: Layout) -> dict[str, Any]:
    return {
        "gpus": layout.world_size,
        "strategy": "ddp" if layout.stage == 0 else layout.name,  # at stage 0, every engine holds what DDP holds
        "reshard": not layout.keeps_weights_gathered,
        "shard_size": layout.shards if layout.is_hybrid else None,
        "ep_size": layout.ep_size,
        "offload": layout.offload,
        **{axis: getattr(layout, axis) for axis in MODEL_AXES},
    }
