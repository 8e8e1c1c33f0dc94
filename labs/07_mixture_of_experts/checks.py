"""The checks of this lab's exercises."""

from __future__ import annotations

import functools
import math
from collections import Counter
from typing import Any

import torch

from labkit import planner
from labkit.checks.catalogue import exercise
from labkit.checks.compare import demand, same
from labkit.checks.trial import Trial
from labkit.finetune.models import tiny
from labkit.planner.adapters import expert_rank

from ..common.checks import adapter_runs, scripts, work
from ..common.checks.models import moe_block

_LIBRARY = ("transformers", "peft")


def _gradients(loss: torch.Tensor, inputs: list[torch.Tensor]) -> list[torch.Tensor | None]:
    """Return the gradient of each input, or None for an input on which the loss does not depend."""
    if not loss.requires_grad:
        return [None] * len(inputs)
    return list(torch.autograd.grad(loss, inputs, allow_unused=True))


@exercise(
    {"two of eight": (8, 2, False), "four of sixteen": (16, 4, False), "the router gets a gradient": (8, 2, True)},
    forbidden=_LIBRARY,
)
def route(trial: Trial, experts: int, top_k: int, backward: bool) -> None:
    router = moe_block(experts, top_k).gate
    tokens = experts // 2 + 1
    x = trial.randn(tokens, 8).requires_grad_()
    push = trial.randn(tokens, top_k)
    weight = router.weight.detach().requires_grad_()

    def observe(answer: Any, rank: int) -> Any:
        weights, chosen = answer(x, weight, top_k)
        return (
            weights,
            chosen,
            _gradients((weights * push).sum(), [weight, x]),
        )

    weights, chosen, (gradient, to_x) = trial.run(observe)[0]
    logits, want, want_chosen = router(x)
    demand(not chosen.is_floating_point(), "Return the weights first, and then the experts' numbers.")
    in_any_order = chosen.shape == want_chosen.shape and chosen.sort().values.equal(want_chosen.sort().values)
    same(
        chosen, want_chosen, "The chosen experts", suspects={"Put the likeliest first.": chosen} if in_any_order else {}
    )
    suspects = {
        "Rescale each token's weights to sum to 1.": logits.softmax(-1).topk(top_k).values,
        "Those are logits: apply the softmax.": logits.topk(top_k).values,
    }
    same(weights, want, "The weights", suspects=suspects, tolerance=1e-5)
    if backward:
        demand(gradient is not None, "The weights carry no gradient, so the router could never learn.")
        theirs = torch.autograd.grad((want * push).sum(), [router.weight, x])
        same(gradient, theirs[0], "The router's gradient", tolerance=1e-4)
        same(to_x, theirs[1], "The gradient of x", tolerance=1e-4)


@exercise(
    {
        "outputs": (4, 12, ""),
        "gradients": (4, 12, "gradients"),
        "experts with no tokens": (16, 2, "gradients"),
        "only chosen experts compute": (8, 64, "work"),
    },
    forbidden=_LIBRARY,
    small=(3, 2, ""),
)
def run_experts(trial: Trial, experts: int, tokens: int, aspect: str) -> None:
    top_k = 3 if aspect == "gradients" else 2
    hidden, inner = (48, 40) if aspect == "work" else (8, 6)
    block = moe_block(experts, top_k, hidden=hidden, inner=inner)
    x = trial.randn(tokens, hidden)
    _, weights, chosen = block.gate(x)
    inputs = [t.detach().requires_grad_() for t in (x, weights, block.experts.gate_up_proj, block.experts.down_proj)]

    def observe(answer: Any, rank: int) -> Any:
        y, cost = work.measured(lambda: answer(inputs[0], inputs[1], chosen, *inputs[2:]), inputs)
        return y, _gradients(y.square().sum(), inputs), cost

    y, gradients, cost = trial.run(observe)[0]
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
        weights_used = tokens * top_k * 3 * hidden * inner
        demand(
            cost["operations"] <= 1.5 * 2 * weights_used,
            f"You did {cost['operations'] / (2 * weights_used):.0f} times the arithmetic needed. Give each expert only its own tokens.",
        )
        demand(
            cost["products"] <= 3 * experts,
            f"You made {cost['products']} matrix products for {experts} experts. Give each expert all its tokens in one batch.",
        )
        demand(
            cost["peak"] < weights_used * x.element_size() / 2,
            "You made a copy of an expert's weights for every token. Bring the tokens to the weights instead.",
        )


@exercise(
    {
        "one expert for each token": (40, 6, 1, False),
        "two for each token": (25, 9, 2, False),
        "the gradient": (40, 6, 2, True),
    },
    forbidden=_LIBRARY,
)
def balance_loss(trial: Trial, tokens: int, experts: int, top_k: int, backward: bool) -> None:
    from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

    bias = torch.linspace(2, -10, experts)  # the last expert is never chosen
    logits = (trial.randn(tokens, experts, dtype=torch.float32) + bias).requires_grad_()

    def observe(answer: Any, rank: int) -> Any:
        loss = answer(logits, top_k)
        return loss, torch.autograd.grad(loss, logits)[0] if loss.requires_grad else None

    loss, gradient = trial.run(observe)[0]
    want = load_balancing_loss_func((logits,), experts, top_k)
    suspects = {
        "Multiply by the number of experts.": want / experts,
        "f counts tokens, not choices: it sums to k.": want / top_k,
    }
    same(loss, want, "The loss", suspects=suspects, tolerance=1e-5)
    if backward:
        demand(gradient is not None, "The loss carries no gradient: P must come from the softmax.")
        same(gradient, torch.autograd.grad(want, logits)[0], "The gradient", tolerance=1e-4)


@exercise({"eight experts": ("Mixtral-8x7B", 32), "more experts than rank": ("Qwen3-30B-A3B", 16)}, forbidden=_LIBRARY)
def expert_adapter(trial: Trial, model: str, rank: int) -> None:
    alpha = 8 * trial.random.randint(2, 7) + 4
    shape = planner.load_shape(model)
    got_rank, got_alpha = trial.call(rank, alpha, shape.experts)
    want = expert_rank(rank, shape.experts)
    demand(got_rank != 0, "A rank of 0 is no adapter at all: keep at least 1.")
    same(got_rank, want, f"The experts' rank, from {rank} and {shape.experts} experts")
    louder = {"With alpha unchanged, the experts' adapters are scaled up by as much as their rank fell.": alpha / want}
    louder["Your alpha was rounded to a whole number, and need not be one."] = alpha * want // rank / want
    same(got_alpha / got_rank, alpha / rank, "The scale alpha / rank", suspects=louder)


def _turned_away(chosen: torch.Tensor, capacity: int, *, by_token: bool = False) -> torch.Tensor:
    """Mark the choices that find their expert full, as the tokens arrive one by one. The result is [tokens, k]."""
    tokens, k = chosen.shape
    queue = [(token, slot) for slot in range(k) for token in range(tokens)]
    arrivals: Counter[int] = Counter()
    is_dropped = torch.zeros(tokens, k, dtype=torch.bool)
    for choice in sorted(queue) if by_token else queue:
        arrivals[int(chosen[choice])] += 1
        is_dropped[choice] = arrivals[int(chosen[choice])] > capacity
    return is_dropped


@exercise(
    {
        "with room for all, it is transformers' layer": (6, 2, 6.0, ""),
        "full experts drop tokens": (6, 2, 0.8, ""),
        "gradients, with three choices": (8, 3, 1.1, "gradients"),
        "all experts compute together": (16, 2, 1.25, "work"),
    },
    forbidden=_LIBRARY,
)
def capacity_moe(trial: Trial, experts: int, top_k: int, factor: float, aspect: str) -> None:
    hidden = 10 if aspect == "gradients" else 8
    block = moe_block(experts, top_k, hidden=hidden)
    tokens = trial.random.choice([37, 41, 43])  # no number of places comes out whole
    x = (
        trial.randn(tokens, hidden) + trial.randn(hidden)
    ).requires_grad_()  # with a common direction, so the load is uneven
    inputs = [x, block.gate.weight, block.experts.gate_up_proj, block.experts.down_proj]
    handed = [tensor.detach().requires_grad_() for tensor in inputs]

    def observe(answer: Any, rank: int) -> Any:
        result, cost = work.measured(lambda: answer(*handed, top_k, factor))
        demand(isinstance(result, tuple | list) and len(result) == 2, "Return the output, and the number dropped.")
        return *result, _gradients(result[0].square().sum(), handed), cost

    y, dropped, gradients, cost = trial.run(observe)[0]
    _, weights, chosen = block.gate(x)
    capacity = math.ceil(factor * tokens * top_k / experts)
    is_dropped = _turned_away(chosen, capacity)

    def without(lost: torch.Tensor) -> torch.Tensor:
        return block.experts(x, chosen, weights.masked_fill(lost, 0))

    left = weights.masked_fill(is_dropped, 0)
    suspects = {
        "Nothing was dropped.": without(torch.zeros_like(is_dropped)),
        "Each expert has one place too few: round the capacity up.": without(_turned_away(chosen, capacity - 1)),
        "Each expert has one place too many.": without(_turned_away(chosen, capacity + 1)),
        "All first choices come before any second choice.": without(_turned_away(chosen, capacity, by_token=True)),
        "The weights that are left must not be rescaled.": block.experts(
            x, chosen, left / left.sum(1, True).clamp(min=1e-30)
        ),
    }
    want = without(is_dropped)
    same(y, want, f"With a capacity of {capacity}, the output", suspects=suspects, tolerance=1e-5)
    same(dropped, is_dropped.sum(), "The number of dropped choices")
    if aspect == "gradients":
        names = ["x", "router", "gate_up", "down"]
        theirs = torch.autograd.grad(want.square().sum(), inputs)
        same(
            dict(zip(names, gradients, strict=True)),
            dict(zip(names, theirs, strict=True)),
            "The gradients",
            tolerance=1e-4,
        )
    if aspect == "work":
        most = 6  # the router's, three for the experts, and two for those who move the tokens by einsum
        demand(
            cost["products"] <= most, f"You made {cost['products']} matrix products. Run all the experts in one batch."
        )
        _require_fixed_shapes(trial, [tensor.detach() for tensor in inputs], top_k, factor)


def _require_fixed_shapes(trial: Trial, inputs: list[torch.Tensor], top_k: int, factor: float) -> None:
    x, *weights = inputs
    variants = {
        "as it is": (x, *weights, top_k, factor),
        "with room for all": (x, *weights, top_k, len(weights[0])),
        "and tokens that are all alike": (x[:1].repeat(len(x), 1), *weights, top_k, len(weights[0])),
        "twice the tokens and experts": (*[torch.cat([tensor, -tensor]) for tensor in inputs], top_k, factor),
    }

    def observe(answer: Any, rank: int) -> Any:
        return [work.measured(functools.partial(answer, *arguments))[1] for arguments in variants.values()]

    plain, roomy, alike, larger = trial.run(observe)[0]
    demand(
        plain["operations"] < roomy["operations"] == alike["operations"],
        "The arithmetic should depend on the capacity, and not on the routing. Work on [experts, capacity, hidden].",
    )
    demand(
        larger["calls"] <= plain["calls"] + 5,
        "With more tokens and experts it takes more steps: there is a loop over them.",
    )


@exercise(
    {
        "Qwen3-MoE: adapters on attention and on the experts": ({}, "single"),
        "Granite, with another number of experts": ({"model_type": "granitemoe", "num_local_experts": 4}, "single"),
        "FSDP2 trains the adapter that one process would": ({}, "fsdp2"),
    },
    is_script=True,
)
def experts_script(trial: Trial, changes: dict[str, Any], strategy: str) -> None:
    from transformers import AutoConfig, AutoModelForCausalLM

    model = tiny.model("tiny-moe")
    if changes:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**planner.config_of("tiny") | changes))
        model.bfloat16()  # as most published models are stored
    rank = 12 if changes else trial.random.choice([4, 6])
    with scripts.workspace() as folder:
        task = adapter_runs.AdapterTask(trial, folder, model, rank, steps=2 if changes else 3)
        alone = task.launch("single")
        if strategy == "single":
            wanted = {}
            for name, weight in model.named_parameters():
                if weight.dim() == 3:
                    wanted[name] = expert_rank(task.rank, len(weight))
                elif name.endswith("_proj.weight"):
                    wanted[name] = task.rank
            adapter_runs.require_adapters(task.adapters(alone), wanted, scale=2)
            return
        run = task.launch(strategy)
    demand(not run.first_step["balancing"], "The balancing loss is on, and each rank has its own: set its factor to 0.")
    adapter_runs.require_sharded(run, alone)
    adapter_runs.require_same_adapter(run, alone)
