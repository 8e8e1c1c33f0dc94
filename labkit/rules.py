"""What labkit's trainers can run. The planner, the doctor, lab 03's puzzles and the trainers all ask here."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from labkit import families
from labkit.errors import UserError
from labkit.kernel_support import Capability, has_bf16
from labkit.layout import Layout
from labkit.options import Choice, Names

# The values of the options that the planner and the trainers share.
METHOD = Choice("full", "lora", "qlora", "moe-lora")
PRECISION = Choice("mixed", "bf16", "fp32", "fp16")
OPTIMIZER = Choice("adamw", "adamw-fused", "adamw-8bit", "sgd")
QUANT_STORAGE = Choice("bfloat16", "float16", "float32", "uint8")  # the types that can hold NF4's packed weights
LORA_TARGETS = Names(everything="all-linear")  # PEFT's word for our default

MOST_STEPS = 10**7  # in one run
# Ways to store a published model that are undone as it loads. It then trains like any other.
UNPACKED_ON_LOADING = ("fp8", "mxfp4")


@dataclass(frozen=True)
class Quantization:
    """How a linear layer's weights are packed."""

    method: str  # as `quant_method` in a config.json
    bits: int  # of a weight's code
    scale_bits: Fraction  # a weight's share of its block's scale

    def __str__(self) -> str:
        return self.method if self.bits == 16 else f"{self.bits}-bit {self.method}"

    @property
    def is_qloras(self) -> bool:
        return (self.method, self.bits) == (NF4.method, NF4.bits)


NF4 = Quantization("bitsandbytes", 4, Fraction(127, 1000))  # with double quantization (Dettmers et al., 2023)


@dataclass(frozen=True)
class ModelTraits:
    """What the rules need to know of a model."""

    model_type: str = ""  # empty for a bare size
    experts: int = 0
    stored_as: Quantization | None = None
    sliding_window: int | None = None
    activation: str = "silu"
    context: int | None = None  # the longest sequence that it was made for
    heads: int | None = None
    kv_heads: int | None = None
    layers: int | None = None
    tied_vocabulary: int | None = None  # its size, if the head is the embedding

    @classmethod
    def of(cls, config: dict[str, Any]) -> ModelTraits:
        """From its config.json."""
        window = config.get("sliding_window")
        with_defaults = {**families.of(config["model_type"]).defaults, **config}
        uses_window = isinstance(window, int) and with_defaults.get("use_sliding_window", True)
        heads = _count(config, "num_attention_heads", "n_head", "n_heads")
        return cls(
            model_type=config["model_type"],
            experts=_count(config, "num_local_experts", "num_experts", "n_routed_experts") or 0,
            stored_as=_quantization_of(config),
            sliding_window=window if uses_window else None,
            activation=str(config.get("hidden_act", "silu")),
            context=_context_of(config),
            heads=heads,
            kv_heads=_count(config, "num_key_value_heads") or heads,
            layers=_count(config, "num_hidden_layers", "n_layer", "n_layers"),
            tied_vocabulary=_count(config, "vocab_size") if config.get("tie_word_embeddings") else None,
        )

    @property
    def family(self) -> families.Family:
        return families.of(self.model_type)

    @property
    def packed_as(self) -> Quantization | None:
        """The checkpoint's quantization, if the weights stay in it while the model runs."""
        if self.stored_as is None or self.stored_as.method in UNPACKED_ON_LOADING:
            return None
        return self.stored_as


def _count(config: dict[str, Any], *keys: str) -> int | None:
    """Under the first of the names that families give it."""
    return next((config[key] for key in keys if isinstance(config.get(key), int)), None)


def _context_of(config: dict[str, Any]) -> int | None:
    """YaRN and dynamic scaling stretch RoPE by a factor, and a config often still names the length before that."""
    if isinstance(config.get("text_config"), dict):
        config = config["text_config"]
    positions = _count(config, "max_position_embeddings", "n_positions", "max_seq_len")
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    if (
        not positions
        or not isinstance(rope, dict)
        or rope.get("rope_type", rope.get("type")) not in ("yarn", "dynamic")
    ):
        return positions
    factor = rope.get("factor")
    if not isinstance(factor, int | float) or not 1 <= factor <= 10**6:
        return positions
    return max(positions, int(factor * (_count(rope, "original_max_position_embeddings") or positions)))


def _quantization_of(config: dict[str, Any]) -> Quantization | None:
    settings = config.get("quantization_config")
    if not settings:
        return None
    if not isinstance(settings, dict):
        raise UserError("The model's quantization_config must be a section of settings.")
    method = str(settings.get("quant_method", "bitsandbytes")).lower()  # the oldest files do not name it
    if method == "bitsandbytes":
        if not (settings.get("load_in_4bit") or settings.get("_load_in_4bit")):
            return Quantization(method, 8, Fraction(0))  # one scale for each row
        if settings.get("bnb_4bit_use_double_quant"):
            return NF4
        return Quantization(method, 4, Fraction(32, 64))
    stated = re.search(r"'(?:bits|w_bit|num_bits|nbits)': (\d+)", str(settings))  # some keep it in a section
    bits = int(stated[1]) if stated else {"fp8": 8, "fbgemm_fp8": 8, "mxfp4": 4, "awq": 4}.get(method, 16)
    if not 1 <= bits <= 16:
        bits = 16  # the file does not say, so count no saving
    group = settings.get("group_size") or settings.get("q_group_size")
    if type(group) is not int or group < 1:
        group = 128
    return Quantization(method, bits, Fraction(16 + bits, group))  # a 16-bit scale and a zero point


@dataclass(frozen=True, kw_only=True)
class Job:
    """A run, as far as the asker knows it. No rule judges what is None."""

    layout: Layout
    in_expert_loop: bool = False  # labkit.expert_sft, and not labkit.sft
    method: str | None = None
    optimizer: str | None = None
    precision: str | None = None
    seq_len: int | None = None
    model: ModelTraits | None = None
    card: Capability = None
    sequence_parallel: bool = False


def why_not(job: Job) -> str | None:
    """Why the job cannot run, and what to do instead. None if it can."""
    if reason := _why_not_split(job):
        return reason
    if job.in_expert_loop and (reason := _why_not_in_expert_loop(job)):
        return reason
    if job.optimizer == "adamw-8bit" and job.layout.engine != "ddp":
        return "8-bit AdamW cannot update sharded weights: use DDP, or another --optimizer"
    if job.precision in ("mixed", "bf16") and job.card and not has_bf16(job.card):
        instead = "fp32" if job.in_expert_loop else "fp16"
        return f"a card of SM {job.card[0]}.{job.card[1]} has no bf16: use --precision {instead}"
    if job.model and job.model.stored_as:
        return _why_not_from_quantized(job, job.model.stored_as)
    return None


def _why_not_split(job: Job) -> str | None:
    """Why no trainer could split this model in this way."""
    layout, model = job.layout, job.model or ModelTraits()
    for count, kind in ((model.heads, "attention heads"), (model.kv_heads, "key and value heads")):
        if count and count % layout.tp_size:
            largest = math.gcd(model.heads or 0, model.kv_heads or 0)
            return f"a TP size of {layout.tp_size} does not divide the {count} {kind}: use one that divides {largest}"
    if model.layers and layout.pp_size > model.layers:
        return f"{layout.pp_size} pipeline stages are more than the {model.layers} layers: use fewer"
    if job.seq_len and layout.cp_size > job.seq_len:
        return f"{layout.cp_size} ranks cannot share {job.seq_len} tokens: use a smaller CP size"
    if job.in_expert_loop and layout.model_axes:
        return "labkit.expert_sft has no tensor, pipeline or context parallelism: use those or the experts', not both"
    return None


def why_no_launch(job: Job) -> str | None:
    """For a layout that is sound, and that other trainers run: why `labkit.sft` does not, and where to turn."""
    layout = job.layout
    if layout.pp_size > 1:
        return "labkit has no launch for pipeline parallelism: start from train_pipeline.py, which lab 14 writes"
    if layout.cp_size > 1:
        return "labkit has no launch for context parallelism: start from train_context.py, which lab 15 writes"
    if layout.tp_size > 1 and (lacking := _lacking_under_tensor_parallelism(job)):
        return (
            f"labkit has no launch for tensor parallelism with {lacking}: start from train_tp.py, which lab 13 writes"
        )
    return None


def _lacking_under_tensor_parallelism(job: Job) -> str | None:
    layout, model = job.layout, job.model or ModelTraits()
    # transformers has FSDP2 pad such a weight twice, and then only one of the two padded copies trains.
    words = model.tied_vocabulary if layout.uses_fsdp and job.method in (None, "full") else None
    is_in_job = {
        "sequence parallelism": job.sequence_parallel,
        f"{layout.name} in place of fsdp2": layout.engine not in ("ddp", "fsdp2") or layout.replicas > 1,
        "offload": layout.offload,
        "layers that stay gathered": layout.keeps_weights_gathered,
        "quantized weights": job.method == "qlora" or model.stored_as,
        f"a tied vocabulary that {layout.world_size} ranks do not divide": words and words % layout.world_size,
        "fp16": job.precision == "fp16",
        "8-bit AdamW": job.optimizer == "adamw-8bit",
        f"the {model.model_type} architecture": model.model_type and not model.family.trains_with_tensor_parallelism,
    }
    return next((part for part, is_there in is_in_job.items() if is_there), None)


def require(job: Job) -> None:
    if reason := why_not(job) or why_no_launch(job):
        raise UserError(f"This cannot run, because {reason}.")


def why_not_in_full(model: ModelTraits) -> str | None:
    """Why no library could train all of this model's weights."""
    if model.packed_as is None:
        return None
    instead = "start from the model that it was made from"
    if model.packed_as.is_qloras:
        instead = f"train lora on it, or {instead}"
    return f"the checkpoint is quantized ({model.packed_as}), and packed weights have no gradients: {instead}"


def _why_not_from_quantized(job: Job, stored_as: Quantization) -> str | None:
    assert job.model is not None
    if job.method == "full" and (reason := why_not_in_full(job.model)):
        return reason
    if stored_as.is_qloras:
        return None
    instead = "start from a 16-bit copy of the model"
    if stored_as.method not in UNPACKED_ON_LOADING:
        return f"labkit.sft adapts bitsandbytes' 4-bit checkpoints, and this one is {stored_as}: {instead}"
    if job.method == "qlora":
        return f"a checkpoint in {stored_as.method} cannot be quantized again as it loads: use lora, or {instead}"
    if job.layout.uses_deepspeed and job.layout.shards_weights:
        return f"ZeRO-3 would unpack all of a checkpoint in {stored_as.method} on every card: use FSDP2, or {instead}"
    return None


def _why_not_in_expert_loop(job: Job) -> str | None:
    """What no setting can mend comes first."""
    layout, model = job.layout, job.model
    if model and not model.family.trains_with_expert_parallelism:
        names = " and ".join(f.name for f in families.FAMILIES.values() if f.trains_with_expert_parallelism)
        return f"labkit.expert_sft trains {names} models, and this is a {model.model_type}: use labkit.sft"
    if model and model.stored_as:
        return f"labkit.expert_sft reads plain weights, and this checkpoint is quantized ({model.stored_as})"
    if job.method not in (None, "full"):
        return "labkit.expert_sft trains every weight: use adapters without expert parallelism"
    if job.optimizer not in (None, "adamw", "adamw-fused"):
        return "labkit.expert_sft has one optimizer: use AdamW"
    if layout.engine != "ddp":
        return f"labkit.expert_sft does its own sharding, and not {layout.name}: launch it with ddp.yaml"
    if job.precision == "fp16":
        return "labkit.expert_sft has no fp16: use --precision fp32"
    if model is None:
        return None
    if model.sliding_window and job.seq_len and model.sliding_window < job.seq_len:
        return f"this model attends to a window of {model.sliding_window} tokens: keep --max-length within it"
    if model.activation != "silu":
        return f"labkit.expert_sft's experts use SiLU, and this model's use {model.activation}"
    if model.experts % layout.ep_size:
        return f"--ep-size {layout.ep_size} does not divide the {model.experts} experts"
    return None
