"""Checks for lab 07."""

from __future__ import annotations

from typing import Any

import torch

from labkit import planner
from labkit.checks.catalogue import TRAINING_CODE, exercise
from labkit.checks.compare import demand, same
from labkit.checks.trial import Trial
from labkit.planner.adapters import expert_rank

_LIBRARY = ("transformers", "peft", "labkit.planner", *TRAINING_CODE)


def moe_block(experts: int, top_k: int, *, normalise: bool = True) -> Any:
    """transformers' own block, 8 wide, with random weights."""
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

    sizes = {"hidden_size": 8, "moe_intermediate_size": 6, "num_experts": experts, "num_experts_per_tok": top_k}
    block = Qwen3MoeSparseMoeBlock(
        Qwen3MoeConfig(**sizes, norm_topk_prob=normalise, experts_implementation="eager")
    ).double()
    for p in block.parameters():
        torch.nn.init.normal_(p, std=0.5)
    return block


@exercise(
    {"two of eight": (8, 2, False), "four of sixteen": (16, 4, False), "the router gets a gradient": (8, 2, True)},
    forbidden=_LIBRARY,
)
def route(trial: Trial, experts: int, top_k: int, backward: bool) -> None:
    router = moe_block(experts, top_k).gate
    x = trial.randn(10, 8)
    push = trial.randn(10, top_k)
    weight = router.weight.detach().requires_grad_()

    def observe(answer: Any, rank: int) -> Any:
        weights, chosen = answer(x, weight, top_k)
        return (
            weights,
            chosen,
            torch.autograd.grad((weights * push).sum(), weight)[0] if weights.requires_grad else None,
        )

    weights, chosen, gradient = trial.run(observe)[0]
    logits, want, want_chosen = router(x)
    demand(not chosen.is_floating_point(), "Return the weights first, and then the experts' numbers.")
    same(chosen, want_chosen, "The chosen experts")
    suspects = {
        "Rescale each token's weights to sum to 1.": logits.softmax(-1).topk(top_k).values,
        "Those are logits: apply the softmax.": logits.topk(top_k).values,
    }
    same(weights, want, "The weights", suspects=suspects, tolerance=1e-5)
    if backward:
        demand(gradient is not None, "The weights carry no gradient, so the router could never learn.")
        same(
            gradient,
            torch.autograd.grad((want * push).sum(), router.weight)[0],
            "The router's gradient",
            tolerance=1e-4,
        )


@exercise(
    {
        "outputs": (4, 12, ""),
        "gradients": (4, 12, "gradients"),
        "experts with no tokens": (16, 2, "gradients"),
        "only chosen experts compute": (8, 16, "work"),
    },
    forbidden=_LIBRARY,
)
def run_experts(trial: Trial, experts: int, tokens: int, aspect: str) -> None:
    block = moe_block(experts, 2)
    x = trial.randn(tokens, 8)
    _, weights, chosen = block.gate(x)
    inputs = [t.detach().requires_grad_() for t in (x, weights, block.experts.gate_up_proj, block.experts.down_proj)]

    def observe(answer: Any, rank: int) -> Any:
        from torch.utils.flop_counter import FlopCounterMode

        with FlopCounterMode(display=False) as counter:
            y = answer(inputs[0], inputs[1], chosen, *inputs[2:])
        return y, torch.autograd.grad(y.square().sum(), inputs, allow_unused=True), counter.get_total_flops()

    y, gradients, operations = trial.run(observe)[0]
    want = block.experts(inputs[0], chosen, inputs[1])
    later = inputs[1].masked_fill(chosen != chosen.amax(1, keepdim=True), 0)
    suspects = {
        "Multiply each expert's output by its weight.": block.experts(x, chosen, torch.ones_like(weights)),
        "Each token kept only one expert's output: add, do not overwrite.": block.experts(x, chosen, later),
    }
    same(y, want, "The output", suspects=suspects)
    if aspect == "gradients":
        theirs = torch.autograd.grad(
            want.square().sum(), [*inputs[:2], block.experts.gate_up_proj, block.experts.down_proj]
        )
        names = ["x", "weights", "gate_up", "down"]
        same(dict(zip(names, gradients, strict=True)), dict(zip(names, theirs, strict=True)), "The gradients")
    if aspect == "work":
        needed = 2 * tokens * 2 * 3 * 8 * 6
        demand(
            operations <= 1.5 * needed,
            f"You did {operations / needed:.0f} times the arithmetic needed. Give each expert only its own tokens.",
        )


@exercise(
    {"one expert for each token": (1, False), "two for each token": (2, False), "the gradient": (2, True)},
    forbidden=_LIBRARY,
)
def balance_loss(trial: Trial, top_k: int, backward: bool) -> None:
    from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

    bias = torch.linspace(2, -9, 6)  # the last expert is never chosen
    logits = (trial.randn(40, 6, dtype=torch.float32) + bias).requires_grad_()

    def observe(answer: Any, rank: int) -> Any:
        loss = answer(logits, top_k)
        return loss, torch.autograd.grad(loss, logits)[0] if loss.requires_grad else None

    loss, gradient = trial.run(observe)[0]
    want = load_balancing_loss_func((logits,), 6, top_k)
    suspects = {
        "Multiply by the number of experts.": want / 6,
        "f counts tokens, not choices: it sums to k.": want / top_k,
    }
    same(loss, want, "The loss", suspects=suspects, tolerance=1e-5)
    if backward:
        demand(gradient is not None, "The loss carries no gradient: P must come from the softmax.")
        same(gradient, torch.autograd.grad(want, logits)[0], "The gradient", tolerance=1e-4)


@exercise({"eight experts": ("Mixtral-8x7B", 32), "more experts than rank": ("Qwen3-30B-A3B", 16)}, forbidden=_LIBRARY)
def expert_adapter(trial: Trial, model: str, rank: int) -> None:
    alpha = rank * trial.random.randint(2, 5)
    shape = planner.load_shape(model)
    got_rank, got_alpha = trial.call(rank, alpha, shape.experts)
    want = expert_rank(rank, shape.experts)
    demand(got_rank != 0, "A rank of 0 is no adapter at all: keep at least 1.")
    same(got_rank, want, f"The experts' rank, from {rank} and {shape.experts} experts")
    louder = {"With alpha unchanged, the experts' adapters are scaled up by as much as their rank fell.": alpha / want}
    same(got_alpha / got_rank, alpha / rank, "The scale alpha / rank", suspects=louder)
