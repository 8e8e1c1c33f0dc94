"""Say what measurements a plan's peak has been compared with. The errors are in docs/benchmarks.md."""

from __future__ import annotations

from labkit.planner import textbook
from labkit.planner.setups import Setup
from labkit.planner.shapes import Shape

IN_WORDS = {
    "gpu": "Plans of this kind have been compared with peaks that others measured on GPUs.",
    "cpu": "Plans of this kind have been compared with the real model on CPUs or fake tensors, and not on a GPU.",
}


def stack(setup: Setup) -> str:
    """Name the software that the plan describes. Another trainer lays out its memory in another way."""
    if setup.objective != "sft":
        software = f"TRL's {setup.objective.upper()}Trainer with transformers 5"
    elif setup.layout.engine == "fsdp1":
        software = "transformers 4's Trainer"
    elif setup.in_expert_loop:
        software = "labkit.expert_sft"
    elif setup.loss == "full" or setup.pp_size > 1 or setup.cp_size > 1 or setup.sequence_parallel:
        software = "a PyTorch loop over transformers 5's model"
    else:
        software = "TRL's SFTTrainer with transformers 5, as labkit.sft runs it"
    kernels = "fused or compiled kernels" if setup.fused_kernels else "the model's own layers, not compiled"
    return f"This plan is for {software}, with {kernels}."


def level(shape: Shape, setup: Setup) -> str:
    """Return gpu, cpu or none."""
    if shape.bare or unmeasured(shape, setup):
        return "none"
    return "gpu" if _is_like_published(shape, setup) else "cpu"


def _is_like_published(shape: Shape, setup: Setup) -> bool:
    layout = setup.layout
    same_layout = layout.world_size == 1 or (layout.engine == "fsdp1" and layout.stage == 3)
    same_settings = setup.precision == "bf16" and setup.optimizer == "adamw" and setup.checkpointing
    same_settings = same_settings and setup.selective == "none" and not (layout.offload or layout.uses_deepspeed)
    same_experts = not shape.experts or setup.expert_layout == "separate"
    same_family = shape.traits.family.has_published_peaks
    is_supervised = setup.objective == "sft"
    return is_supervised and same_layout and not layout.model_axes and same_settings and same_experts and same_family


def unmeasured(shape: Shape, setup: Setup) -> list[str]:
    """Return the parts of this plan that follow only the libraries' source code, with no measurement to check them."""
    layout = setup.layout
    packed_as = textbook.quantization(shape, setup)
    is_published = _is_like_published(shape, setup)
    is_in_plan = {
        "fused kernels": setup.fused_kernels,
        "DeepSpeed with tensor, pipeline or context parallelism": layout.uses_deepspeed and bool(layout.model_axes),
        "FSDP1 with these settings": layout.engine == "fsdp1" and not is_published,
        "expert parallelism with sharding": layout.ep_size > 1 and not setup.in_expert_loop,
        f"{packed_as} weights": packed_as is not None and not packed_as.is_qloras,
        "split experts": bool(shape.experts) and layout.tp_size > 1,
        "a pipeline with sharded weights": layout.pp_size > 1 and layout.shards_weights,
        "a combination of tensor, pipeline and context parallelism": len(layout.model_axes) > 1,
        "vLLM": setup.generator != "transformers",
        f"{setup.objective.upper()} with offload, experts or 4-bit weights": setup.objective != "sft"
        and bool(layout.offload or shape.experts or packed_as),
        "fp16": setup.precision == "fp16",
        "8-bit AdamW": setup.optimizer == "adamw-8bit",
        f"the {shape.traits.model_type} architecture": not shape.bare and not shape.traits.family.is_counted,
    }
    return [part for part, is_there in is_in_plan.items() if is_there]


def cautions(shape: Shape, setup: Setup) -> list[str]:
    """Return the warnings that go with the verdict."""
    found = []
    if parts := unmeasured(shape, setup):
        found.append(
            f"No measurement backs this plan's figures for {', or for '.join(parts)}. "
            "Leave a margin, and try a few steps first."
        )
    return found
