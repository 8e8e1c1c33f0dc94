"""The planner's options. A new option is one field of `Setup`: its flag and its control in the widget follow."""

from __future__ import annotations

import math
import re
import shlex
import unicodedata
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from labkit import rules
from labkit.errors import UserError, did_you_mean
from labkit.kernel_support import has_bf16
from labkit.layout import MODEL_AXES, PRESETS, Layout
from labkit.options import FRACTION, SWITCH, Choice, Kind, Number, Options, Text, Whole, as_flag, option, options_of
from labkit.planner import cards

SUFFIXES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}
_COUNT = Whole(1, 10**8)


class _TokenCount(Kind):
    wanted = "a count such as 50M or 2e9, up to 1e16"
    metavar = "N"

    def check(self, value: Any) -> int:
        """Read 50000000, 50,000,000, 5e7 or 50M."""
        without_separators = re.sub(r"[,_](?=\d{3}(?!\d))", "", str(value).strip().lower())
        if re.fullmatch(r"\d{1,3}\.\d{3}", without_separators):
            raise ValueError(value)  # In many countries, 500.000 is half a million.
        found = re.fullmatch(r"(\d*\.?\d+(?:e\+?\d+)?)\s*([kmbt]?)", without_separators)
        count = float(found[1]) * SUFFIXES[found[2]] if found else 0
        if not 1 <= count <= 1e16:
            raise ValueError(value)
        return round(count)


class _Price(Number):
    _CURRENCY = re.compile(r"usd|eur|gbp|chf|cad|aud|cny|rmb|jpy|inr|^[a-z]{1,2}(?=\$)", re.I)
    _FOR_AN_HOUR = re.compile(r"(/|per)\s*(h|hr|hour)$", re.I)

    def __init__(self) -> None:
        super().__init__(0, 10**9)
        self.wanted += ", written like 2.50 or 1200"

    def from_text(self, text: str) -> float:
        """Read a price as a cloud lists it: 2.50, $2.50, 2.50 EUR or $2.50/hr."""
        amount = self._FOR_AN_HOUR.sub("", text.strip())
        amount = self._CURRENCY.sub(" ", amount)
        # Sc is Unicode's category of currency signs. A space takes the sign's place, so "2$50" is not read as 250.
        return float("".join(" " if unicodedata.category(letter) == "Sc" else letter for letter in amount))


class _HostMemory(Kind):
    wanted = "a size such as 64GB"
    metavar = "SIZE"
    most_gigabytes = 100_000

    def check(self, value: Any) -> Any:
        if cards.bytes_in(value, most=self.most_gigabytes) is None:
            raise ValueError(value)
        return value


def _powers(first: int, last: int) -> tuple[int, ...]:
    """Return the powers of two from `first` to `last`."""
    return tuple(2**k for k in range(first.bit_length() - 1, last.bit_length()))


@dataclass(frozen=True)
class Setup(Options):
    """The choices that decide a run's memory, time and cost. The defaults are what `labkit.sft` does on a GPU."""

    gpus: int = option(
        1, _COUNT, "The GPUs of all nodes together.", label="GPUs", slider=(*range(1, 8), *_powers(8, 1024))
    )
    gpu: str | float | None = option(
        None, Text("CARD"), "A card's name, such as H100, or its memory, such as 24GB.", label="Card"
    )
    strategy: str = option("ddp", Choice(*PRESETS), "How the GPUs share the model.")
    reshard: bool = option(True, SWITCH, "FSDP frees each layer after forward, and gathers it again for backward.")
    wrap: str = option(
        "auto", Choice("auto", "ends", "root"), "With root, FSDP2 keeps the embedding and the head gathered."
    )
    shard_size: int | None = option(
        None,
        _COUNT,
        "Under HSDP, the GPUs that share one copy of the model.",
        default_help="half of the GPUs, at most 8",
        label="HSDP group",
        slider=_powers(2, 64),
    )
    ep_size: int = option(
        1, _COUNT, "The GPUs over which the experts are spread.", label="Expert group", slider=_powers(1, 64)
    )
    method: str = option("full", rules.METHOD, "Train every weight (full), or only small adapters.")
    lora_rank: int = option(16, _COUNT, "The inner width of each adapter.", label="LoRA rank", slider=_powers(1, 256))
    lora_targets: tuple[str, ...] = option(
        (),
        rules.LORA_TARGETS,
        "The matrices that get an adapter, such as q_proj,v_proj.",
        default_help="all linear layers but the head",
        label="LoRA targets",
    )
    adapter_fraction: float = option(0.005, FRACTION, "The adapters' share of a model that is given only as a size.")
    batch: int = option(
        1, _COUNT, "The sequences of each replica in one forward pass. DPO counts pairs.", slider=_powers(1, 128)
    )
    seq_len: int = option(
        2048, _COUNT, "The tokens in the longest sequence.", label="Length", slider=_powers(128, 2**17)
    )
    grad_accum: int = option(
        1, _COUNT, "The forward passes in one optimizer step.", label="Accumulation", slider=_powers(1, 64)
    )
    precision: str = option(
        "mixed",
        rules.PRECISION,
        "mixed computes in bf16 and updates fp32 weights. fp16 does the same on cards that have no bf16.",
        default_help="mixed or fp16, to suit the card",
    )
    checkpointing: bool = option(True, SWITCH, "Recompute activations in backward, which saves memory and costs time.")
    selective: str = option(
        "none",
        Choice("none", "attention", "products"),
        "What checkpointing keeps: attention's output, as TRL can, or also every second matrix product, as torchtitan does.",
        label="Selective",
    )
    fused_kernels: bool = option(
        False, SWITCH, "torch.compile, Liger or Transformer Engine fuses the work between the matrix products."
    )
    loss: str = option("fused", Choice("fused", "full"), "A fused loss never holds all the logits at once.")
    expert_layout: str = option(
        "fused", Choice("fused", "separate"), "One tensor holds all experts, or each has its own.", label="Experts"
    )
    optimizer: str = option("adamw", rules.OPTIMIZER, "Fused AdamW needs no temporary tensors. SGD has momentum.")
    offload: bool = option(False, SWITCH, "Keep all that is sharded in the host's memory.")
    packing: bool = option(False, SWITCH, "Several examples share a row, and an attention mask keeps them apart.")
    host_memory: str | float | None = option(
        None, _HostMemory(), "The memory of each node, such as 64GB.", default_help="enough"
    )
    network_gbps: float | None = option(
        None,
        Number(0.001, 10**6),
        "A node's whole link to the other nodes, in gigabits a second.",
        default_help="usual for the card",
        label="Network",
    )
    mean_length: int | None = option(
        None, _COUNT, "The mean tokens in a padded row. It sets the time, not the memory.", default_help="the longest"
    )
    total_tokens: int | None = option(
        None,
        _TokenCount(),
        "The tokens of the whole job, with padding, such as 50M.",
        key="tokens",
        label="Job's tokens",
    )
    price: float | None = option(None, _Price(), "The price of one GPU for an hour, in any currency.")
    tp_size: int = option(
        1, _COUNT, "Tensor parallelism: the GPUs that split each matrix.", label="TP size", slider=_powers(1, 32)
    )
    pp_size: int = option(
        1,
        Whole(1, 1024),
        "Pipeline parallelism: the stages. Each accumulation pass is one micro-batch.",
        label="PP size",
        slider=_powers(1, 64),
    )
    cp_size: int = option(
        1, _COUNT, "Context parallelism: the GPUs that split each sequence.", label="CP size", slider=_powers(1, 64)
    )
    sequence_parallel: bool = option(False, SWITCH, "A TP group also splits the tokens, between attention and the MLP.")
    objective: str = option(
        "sft",
        Choice("sft", "dpo", "grpo"),
        "Supervised fine-tuning, preference tuning on pairs of answers, or reinforcement learning.",
    )
    reference: str = option(
        "auto",
        Choice("auto", "model", "precomputed"),
        "Whether a reference model runs in each step. With auto, as in TRL, DPO has one and GRPO has none.",
    )
    generator: str = option(
        "transformers",
        Choice("transformers", "vllm", "server"),
        "What generates GRPO's completions: the model itself, vLLM on the same GPUs, or a server on other GPUs.",
    )
    completion_length: int | None = option(
        None,
        _COUNT,
        "How many of a sequence's tokens GRPO generates. The rest are the prompt.",
        default_help="half of them",
        label="Completion",
        slider=_powers(64, 2**16),
    )

    @classmethod
    def of(cls, *, layout: Layout | None = None, **options: Any) -> Setup:
        """Make a set-up from `labkit.plan`'s keywords. A `layout` stands for the options that describe it."""
        names = {declared.public_name: name for name, declared in OPTIONS.items()}
        options = {names.get(name, name): value for name, value in options.items()}
        for name in options:
            if name not in OPTIONS:
                raise UserError(f"The planner has no option {name}{did_you_mean(name, OPTIONS)}.")
        if layout is not None:
            for name, value in _options_for(layout).items():
                if name in options:
                    raise UserError(f"The layout already sets {name}: give either the layout or {name}.")
                options[name] = value
        setup = cls(**options)
        if "precision" not in options:
            return setup.but(precision=setup.precision_for_card)
        return setup

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mean_length and self.mean_length > self.seq_len:
            raise UserError(f"mean_length {self.mean_length:,} cannot be more than seq_len {self.seq_len:,}.")
        if self.sequence_parallel and self.tp_size == 1:
            raise UserError("sequence_parallel needs tensor parallelism: raise tp_size, or leave it out.")
        if self.selective != "none" and not self.checkpointing:
            raise UserError("selective is a kind of checkpointing: turn checkpointing on, or leave selective out.")
        self._require_suited_to_objective()
        _ = self.layout  # raises if the sizes do not divide the GPUs
        if self.gpu is not None:
            cards.memory_of(self.gpu)  # raises for an unknown card

    def _require_suited_to_objective(self) -> None:
        if self.objective == "sft" and self.reference != "auto":
            raise UserError("Supervised fine-tuning has no reference model: leave out --reference, or set --objective.")
        if self.objective != "grpo" and (self.generator != "transformers" or self.completion_length):
            raise UserError("Only GRPO generates text: leave out --generator and --completion-length, or plan grpo.")
        if self.objective == "sft":
            return
        if self.objective == "grpo" and self.reference == "precomputed":
            raise UserError("GRPO's completions are new in every step, so their reference cannot be precomputed.")
        if self.objective == "grpo" and not 0 < self.completion_tokens < self.seq_len:
            raise UserError(
                f"seq_len counts the prompt and the completion together. So {self.seq_len:,} is too short "
                f"for a completion of {max(1, self.completion_tokens):,} token(s)."
            )
        is_in_plan = {f"--{axis.replace('_', '-')}": getattr(self, axis) > 1 for axis in (*MODEL_AXES, "ep_size")}
        is_in_plan |= {"--packing": self.packing, "--loss full": self.loss == "full", "fsdp1": self.strategy == "fsdp1"}
        for name, is_there in is_in_plan.items():
            if is_there:
                raise UserError(f"The planner cannot plan {self.objective.upper()} with {name}: leave one of them out.")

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
        return None if self.host_memory is None else cards.bytes_in(self.host_memory, most=_HostMemory.most_gigabytes)

    @property
    def precision_for_card(self) -> str:
        card = cards.capability_of(self.gpu)
        if card is None or has_bf16(card):
            return "mixed"
        return "fp32" if self.in_expert_loop else "fp16"

    @property
    def is_mixed(self) -> bool:
        """Return whether the run computes in 16 bits and updates fp32 weights."""
        return self.precision in ("mixed", "fp16")

    @property
    def in_expert_loop(self) -> bool:
        """Return whether `labkit.expert_sft` runs this: the experts are spread, and each rank has all other weights."""
        return self.ep_size > 1 and self.layout.engine == "ddp"

    @property
    def trains_base(self) -> bool:
        """Return whether the model's own weights train, and not adapters beside them."""
        return self.method == "full"

    @property
    def runs_reference(self) -> bool:
        """Return whether each step has a forward pass of the reference model."""
        return self.reference == "model" or (self.reference == "auto" and self.objective == "dpo")

    @property
    def completion_tokens(self) -> int:
        return self.completion_length or self.seq_len // 2

    @property
    def ends_in_root(self) -> bool:
        """Return whether the embedding and the head stay gathered, as they do when only the layers are wrapped.

        accelerate wraps each of them too. `labkit.sft` always fuses the loss, so a full loss means a loop of the
        user's own. For such a loop, `auto` assumes that only the layers are wrapped, which costs more memory.
        """
        if self.layout.engine != "fsdp2":
            return self.layout.engine == "fsdp1"
        if self.wrap == "auto":
            return self.loss == "full"
        return self.wrap == "root"

    @property
    def tokens(self) -> int:
        """Return the tokens in one rank's forward pass, with rows of the greatest length. Memory follows this."""
        return self.batch * math.ceil(self.seq_len / self.cp_size)

    @property
    def usual_tokens(self) -> int:
        """Return the tokens in one rank's forward pass, with rows of the mean length. Time follows this."""
        return self.batch * math.ceil(self.row_length / self.cp_size)

    @property
    def share_between_blocks(self) -> float:
        """Return the share of a rank's tokens that its norms and its residual stream hold."""
        return 1 / self.tp_size if self.sequence_parallel else 1

    @property
    def row_length(self) -> int:
        """Return the mean length of a padded row."""
        return self.mean_length or self.seq_len

    @property
    def tokens_per_step(self) -> int:
        """Return the tokens in one optimizer step, over all ranks, with rows of the mean length."""
        return self.layout.dp_size * self.grad_accum * self.batch * self.row_length

    @property
    def compute_bytes(self) -> int:
        """Return the bytes of one value in a matrix product."""
        return 4 if self.precision == "fp32" else 2

    def command(self, model: str) -> str:
        """Return the `labkit plan` command for this set-up."""
        words = ["labkit", "plan", model]
        for name, declared in OPTIONS.items():
            value = getattr(self, name)
            default = self.precision_for_card if name == "precision" else declared.default
            if value != default or name == "strategy":  # without a strategy, the command compares them all
                words += as_flag(declared.public_name, value)
        return shlex.join(words)


OPTIONS = options_of(Setup)


def _options_for(layout: Layout) -> dict[str, Any]:
    return {
        "gpus": layout.world_size,
        "strategy": "ddp" if layout.stage == 0 else layout.name,  # at stage 0, every engine holds what DDP holds
        "reshard": not layout.keeps_weights_gathered,
        "shard_size": layout.shards if layout.is_hybrid else None,
        "ep_size": layout.ep_size,
        "offload": layout.offload,
        **{axis: getattr(layout, axis) for axis in MODEL_AXES},
    }
