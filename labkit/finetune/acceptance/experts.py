"""The part `experts`: each expert kernel, in each precision, must give the loss and gradients of the CPU in fp32."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import torch

from labkit import kernel_support, machine, planner
from labkit.finetune.acceptance import random_models
from labkit.finetune.acceptance.checks import Check, Finding, Measure, Skipped, largest
from labkit.finetune.acceptance.rig import Rig, own_device, require
from labkit.kernel_support import KernelChoice

# Every kernel accepts these widths.
_SIZES = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_local_experts": 4}
_TOKENS = 256
_CHOICES = (
    *((experts, precision) for experts in ("hf", "loop", "grouped") for precision in ("fp32", "mixed")),
    ("loop", "mxfp8"),
    ("te-grouped", "mixed"),
    *kernel_support.LADDER,
)
# The norm of a gradient's error, as a share of its own norm. bf16 rounds a value by up to 0.4%, and FP8 by up to 6%.
GRADIENT_TOLERANCE = {"fp32": 1e-3, "mixed": 0.04, "bf16": 0.04, "fp8": 0.25, "mxfp8": 0.25}
LOSS_TOLERANCE = {"fp32": 1e-4, "mixed": 0.01, "bf16": 0.01, "fp8": 0.05, "mxfp8": 0.05}


def checks(rig: Rig) -> list[Check]:
    return [Check(", ".join(choice), partial(_compare, rig, KernelChoice(*choice))) for choice in _CHOICES]


def require_kernel(choice: KernelChoice) -> None:
    if choice.uses_te and not machine.card_count():
        raise Skipped("Transformer Engine needs a GPU")
    if choice.uses_te:
        require("transformer_engine")
    if reason := kernel_support.why_not(choice.experts, choice.precision, *kernel_support.this_machine()):
        raise Skipped(reason)
    if choice.emulated:
        require("torchao")


def _compare(rig: Rig, choice: KernelChoice) -> Finding:
    require_kernel(choice)
    source = random_models.saved(rig, planner.config_of("tiny-mixtral") | _SIZES)
    in_fp32 = partial(rig.call, _loss_and_gradients, source, KernelChoice("hf", "fp32"), on_cpu=True)
    wanted_loss, wanted = rig.once("reference", in_fp32)
    loss, gradients = rig.call(_loss_and_gradients, source, choice)

    errors, of_idle_experts = [], []
    for name, reference in wanted.items():
        if reference.any():
            errors.append(((gradients[name] - reference).norm() / reference.norm()).item())
        else:
            of_idle_experts.append(gradients[name].abs().max().item())
    return Finding(
        [
            Measure("loss", abs(loss - wanted_loss), LOSS_TOLERANCE[choice.precision]),
            Measure("the worst gradient", largest(errors), GRADIENT_TOLERANCE[choice.precision]),
            Measure("the gradient of an expert with no tokens", largest(of_idle_experts), 0),
        ]
    )


def _route_in_turn(block: Any, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    """Deal the tokens out to all the experts but the last. Rounding could otherwise send a token to another expert."""
    hidden, chosen, weights = inputs  # [tokens, hidden], [tokens, top_k] and [tokens, top_k]
    in_turn = torch.arange(chosen.numel(), device=chosen.device) % (_SIZES["num_local_experts"] - 1)
    return hidden, in_turn.view_as(chosen), torch.full_like(weights, 1 / weights.shape[1])


def _loss_and_gradients(source: Path, choice: KernelChoice) -> tuple[float, dict[str, torch.Tensor]]:
    from labkit.finetune.parallel import moe_model
    from labkit.finetune.parallel.expert_parallel import ExpertMesh
    from labkit.finetune.training import expert_loop

    machine.choose_hub_kernels()
    mesh = ExpertMesh()
    model, _ = moe_model.load(str(source), choice, mesh, own_device())
    for layer in model.model.layers:
        layer.mlp.experts.register_forward_pre_hook(_route_in_turn)
    tokens = torch.randint(3, 500, (_TOKENS,), generator=torch.Generator().manual_seed(0)).tolist()
    batch = moe_model.collate([{"input_ids": tokens, "labels": tokens}], choice)
    loss = expert_loop.compute_gradients(model, mesh, choice, [batch], len(batch.targets))

    gradients = {}
    for name, weight in model.named_parameters():
        if ".mlp." not in name:
            gradients[name] = weight.grad
    for index, layer in enumerate(model.model.layers):
        for expert in range(_SIZES["num_local_experts"]):
            gate_up, down = _gradients_of_expert(layer.mlp.experts, expert, choice)
            gradients[f"layer {index}, expert {expert}, gate_up"] = gate_up
            gradients[f"layer {index}, expert {expert}, down"] = down
    return loss.item(), {name: gradient.float().cpu() for name, gradient in gradients.items()}


def _gradients_of_expert(block: Any, expert: int, choice: KernelChoice) -> tuple[torch.Tensor, torch.Tensor]:
    if choice.experts == "hf":
        return block.gate_up_proj.grad[expert], block.down_proj.grad[expert]
    return block.kernel.get(expert, gradients=True)
