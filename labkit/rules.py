"""What labkit's trainers can run. The planner, the doctor, the labs' checks and the trainers all ask here."""

from __future__ import annotations

import math
from dataclasses import dataclass

from labkit import families
from labkit.errors import UserError
from labkit.kernel_support import Capability, has_bf16
from labkit.layout import Layout
from labkit.options import Choice, Names
from labkit.traits import UNPACKED_ON_LOADING, ModelTraits, Quantization

# The values of the options that the planner and the trainers share.
METHOD = Choice("full", "lora", "qlora", "moe-lora")
PRECISION = Choice("mixed", "bf16", "fp32", "fp16")
OPTIMIZER = Choice("adamw", "adamw-fused", "adamw-8bit", "sgd")
QUANT_STORAGE = Choice("bfloat16", "float16", "float32", "uint8")  # the types that can hold NF4's packed weights
LORA_TARGETS = Names(everything="all-linear")  # PEFT's word for our default

MOST_STEPS = 10**7  # in one run


@dataclass(frozen=True, kw_only=True)
class Job:
    """A run, as far as the caller knows it. A rule is skipped if it needs a field that is None."""

    layout: Layout
    in_expert_loop: bool = False  # labkit.expert_sft runs it, and not labkit.sft
    method: str | None = None
    optimizer: str | None = None
    precision: str | None = None
    seq_len: int | None = None
    model: ModelTraits | None = None
    card: Capability = None
    sequence_parallel: bool = False


@dataclass(frozen=True)
class Reason:
    """Why a job cannot run, and what to do instead. Its text completes the sentence "It cannot run, because ..."."""

    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.cause}: {self.remedy}"


def require(job: Job) -> None:
    """Raise UserError unless one of labkit's trainers can run the job."""
    if reason := why_not(job) or why_no_launch(job):
        raise UserError(f"This cannot run, because {reason}.")


def why_not(job: Job) -> Reason | None:
    """Return why the job cannot run, or None if it can."""
    if reason := _why_not_split(job):
        return reason
    if job.in_expert_loop and (reason := _why_not_in_expert_loop(job)):
        return reason
    if job.optimizer == "adamw-8bit" and job.layout.engine != "ddp":
        return Reason("8-bit AdamW cannot update sharded weights", "use DDP, or another --optimizer")
    if job.precision in ("mixed", "bf16") and job.card and not has_bf16(job.card):
        instead = "fp32" if job.in_expert_loop else "fp16"
        return Reason(f"a card of SM {job.card[0]}.{job.card[1]} has no bf16", f"use --precision {instead}")
    if job.model and job.method == "full" and (reason := why_not_in_full(job.model)):
        return reason
    if job.model and job.model.stored_as:
        return _why_not_from_quantized(job, job.model.stored_as)
    return None


def _why_not_split(job: Job) -> Reason | None:
    """Return why the model cannot be split in this way, or None if it can."""
    layout = job.layout
    model = job.model or ModelTraits()
    for count, kind in ((model.heads, "attention heads"), (model.kv_heads, "key and value heads")):
        if count and count % layout.tp_size:
            largest = math.gcd(model.heads or 0, model.kv_heads or 0)
            cause = f"a TP size of {layout.tp_size} does not divide the {count} {kind}"
            return Reason(cause, f"use one that divides {largest}")
    if model.layers and layout.pp_size > model.layers:
        return Reason(f"{layout.pp_size} pipeline stages are more than the {model.layers} layers", "use fewer stages")
    if job.seq_len and layout.cp_size > job.seq_len:
        return Reason(f"{layout.cp_size} ranks cannot share {job.seq_len} tokens", "use a smaller CP size")
    if job.in_expert_loop and layout.model_axes:
        cause = "labkit.expert_sft has no tensor, pipeline or context parallelism"
        return Reason(cause, "use either those or expert parallelism, not both")
    return None


def why_no_launch(job: Job) -> Reason | None:
    """Return why `labkit.sft` does not run a layout that other trainers can run, and which lab has a script for it."""
    if job.layout.pp_size > 1:
        return _left_to_a_script("pipeline parallelism", "train_pipeline.py")
    if job.layout.cp_size > 1:
        return _left_to_a_script("context parallelism", "train_context.py")
    if job.layout.tp_size > 1 and (lacking := _lacking_under_tensor_parallelism(job)):
        return _left_to_a_script("tensor parallelism", "train_tp.py", f" with {lacking}")
    return None


def _left_to_a_script(topic: str, script: str, condition: str = "") -> Reason:
    return Reason(f"labkit has no launch for {topic}{condition}", f"start from {script}, in the lab on {topic}")


def _lacking_under_tensor_parallelism(job: Job) -> str | None:
    """Return the first part of the job that `labkit.sft` cannot combine with tensor parallelism."""
    layout = job.layout
    model = job.model or ModelTraits()
    # transformers makes FSDP2 pad a tied weight twice, and then only one of the two padded copies trains.
    shards_tied_weight = model.tied_vocabulary and layout.uses_fsdp and job.method in (None, "full")
    pads_tied_weight = shards_tied_weight and (model.tied_vocabulary or 0) % layout.world_size
    is_in_job = {
        "sequence parallelism": job.sequence_parallel,
        f"{layout.name} in place of fsdp2": layout.engine not in ("ddp", "fsdp2") or layout.replicas > 1,
        "offload": layout.offload,
        "layers that stay gathered": layout.keeps_weights_gathered,
        "quantized weights": job.method == "qlora" or model.stored_as,
        f"a tied vocabulary that {layout.world_size} ranks do not divide": pads_tied_weight,
        "fp16": job.precision == "fp16",
        "8-bit AdamW": job.optimizer == "adamw-8bit",
        f"the {model.model_type} architecture": model.model_type and not model.family.trains_with_tensor_parallelism,
    }
    return next((part for part, is_there in is_in_job.items() if is_there), None)


def why_not_in_full(model: ModelTraits) -> Reason | None:
    """Return why no library could train all of this model's weights, or None if one could."""
    if model.packed_as is None:
        return None
    instead = "start from the unquantized model that it was made from"
    if model.packed_as.is_qloras:
        instead = f"train lora on it, or {instead}"
    return Reason(f"the checkpoint is quantized ({model.packed_as}), and packed weights have no gradients", instead)


def _why_not_from_quantized(job: Job, stored_as: Quantization) -> Reason | None:
    if stored_as.is_qloras:
        return None
    instead = "start from a 16-bit copy of the model"
    checkpoint = f"a checkpoint in {stored_as.method}"
    if stored_as.method not in UNPACKED_ON_LOADING:
        return Reason(f"labkit.sft adapts bitsandbytes' 4-bit checkpoints, and this one is {stored_as}", instead)
    if job.method == "qlora":
        return Reason(f"{checkpoint} cannot be quantized again as it loads", f"use lora, or {instead}")
    if job.layout.uses_deepspeed and job.layout.shards_weights:
        return Reason(f"ZeRO-3 would unpack all of {checkpoint} on every card", f"use FSDP2, or {instead}")
    return None


def _why_not_in_expert_loop(job: Job) -> Reason | None:
    """Return why `labkit.expert_sft` cannot run the job. A cause that no option can remove comes first."""
    layout, model = job.layout, job.model
    trainer = "labkit.expert_sft"
    if model and not model.family.trains_with_expert_parallelism:
        names = " and ".join(f.name for f in families.FAMILIES.values() if f.trains_with_expert_parallelism)
        return Reason(f"{trainer} trains {names} models, and this is a {model.model_type}", "use labkit.sft")
    if model and model.stored_as:
        cause = f"{trainer} reads plain weights, and this checkpoint is quantized ({model.stored_as})"
        return Reason(cause, "start from a 16-bit copy of the model")
    if job.method not in (None, "full"):
        return Reason(f"{trainer} trains every weight", "use adapters without expert parallelism")
    if job.optimizer not in (None, "adamw", "adamw-fused"):
        return Reason(f"{trainer} has one optimizer", "use AdamW")
    if layout.engine != "ddp":
        return Reason(f"{trainer} does its own sharding, and not {layout.name}", "launch it with ddp.yaml")
    if job.precision == "fp16":
        return Reason(f"{trainer} has no fp16", "use --precision fp32")
    if model is None:
        return None
    if model.sliding_window and job.seq_len and model.sliding_window < job.seq_len:
        return Reason(f"this model attends to a window of {model.sliding_window} tokens", "keep --max-length within it")
    if model.activation != "silu":
        return Reason(f"{trainer}'s experts use SiLU, and this model's use {model.activation}", "use labkit.sft")
    if model.experts % layout.ep_size:
        return Reason(f"--ep-size {layout.ep_size} does not divide the {model.experts} experts", "use one that does")
    return None
