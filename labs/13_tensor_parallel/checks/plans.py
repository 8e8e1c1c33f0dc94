"""The check of the exercise in which the student writes a plan for DTensor."""

from __future__ import annotations

import copy
from collections import Counter
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from labkit.checks.catalogue import exercise
from labkit.checks.compare import Wrong, close, demand, same
from labkit.checks.trial import Trial
from labkit.ranks.recording import span

_COLUMNS, _ROWS = ("q", "k", "v", "up"), ("o", "down")


class Branches(nn.Module):
    """The notebook's class of this name."""

    def __init__(self, hidden: int, head_dim: int) -> None:
        super().__init__()
        self.head_dim = head_dim
        self.q, self.k, self.v, self.o = (nn.Linear(hidden, hidden) for _ in range(4))
        self.up, self.down = nn.Linear(hidden, 4 * hidden), nn.Linear(4 * hidden, hidden)

    def forward(self, h: torch.Tensor) -> torch.Tensor:
        q, k, v = (linear(h).unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for linear in (self.q, self.k, self.v))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return self.o(attended) + self.down(F.gelu(self.up(h)))


class OneNormLayer(nn.Module):
    """The notebook's class of this name."""

    def __init__(self, hidden: int, head_dim: int) -> None:
        super().__init__()
        self.norm, self.branches = nn.LayerNorm(hidden), Branches(hidden, head_dim)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.branches(self.norm(x))


def _apply(plan: Any, layer: OneNormLayer, world_size: int) -> None:
    """Apply the plan, and demand that it has cut each matrix in the right direction."""
    from torch.distributed.tensor import Shard
    from torch.distributed.tensor.parallel import ParallelStyle, parallelize_module

    demand(isinstance(plan, dict), "Return a dict from the names of submodules to styles.")
    names = [name for name, _ in layer.named_modules() if name]
    for name, style in plan.items():
        demand("*" in name or name in names, f"The layer has no submodule {name!r}. It has {', '.join(names)}.")
        demand(isinstance(style, ParallelStyle), f"The style of {name} must be an object, such as ColwiseParallel().")
    parallelize_module(layer, dist.init_device_mesh("cpu", (world_size,)), plan)
    for name in (*_COLUMNS, *_ROWS):
        placements = getattr(layer.get_parameter(f"branches.{name}.weight"), "placements", None)
        demand(placements, f"branches.{name} is not in the plan, so every rank holds all of it.")
        demand(
            placements == (Shard(0 if name in _COLUMNS else 1),),
            f"branches.{name} is cut in the wrong direction. In each branch, the first layers are column-parallel, "
            "and the last layer is row-parallel.",
        )


def _forward(layer: OneNormLayer, x: torch.Tensor, tokens: int) -> torch.Tensor:
    """Run the layer. A tensor of the wrong kind or shape is named where it first appears, before it can cause an error."""

    def after_column(module: nn.Module, args: Any, output: torch.Tensor) -> None:
        demand(
            output.shape[1] == tokens,
            f"The column-parallel layers see {output.shape[1]} of the {tokens} tokens. Attention needs all the "
            "tokens, so gather the input of branches.",
        )

    def after_row(module: nn.Module, args: Any, output: torch.Tensor) -> None:
        demand(
            not hasattr(output, "placements"),
            "A row-parallel layer passes on a DTensor, which cannot be added to x. Use its local output.",
        )
        demand(
            output.shape == x.shape,
            f"A row-parallel layer gives {list(output.shape)}, and x is {list(x.shape)}. Its output must be this "
            "rank's share of the tokens: see output_layouts.",
        )

    def after_norm(module: nn.Module, args: Any, output: Any) -> None:
        own = output.to_local() if hasattr(output, "placements") else output
        demand(
            own.shape[1] < tokens, "The norm works on all the tokens. Gather them after the norm, and not before it."
        )

    layer.norm.register_forward_hook(after_norm)
    for name in (*_COLUMNS, *_ROWS):
        layer.branches.get_submodule(name).register_forward_hook(after_column if name in _COLUMNS else after_row)
    try:
        return layer(x)
    except RuntimeError as error:
        raise Wrong(f"With your plan, the layer's forward pass fails: {str(error).splitlines()[0]}") from None


@exercise(
    {
        "the output": (2, "output"),
        "the gradients, on three ranks": (3, "gradients"),
        "one all-gather, and no all-reduce": (2, "messages"),
    }
)
def layer_plan(trial: Trial, world_size: int, aspect: str) -> None:
    hidden, tokens = 12, 6
    layer = OneNormLayer(hidden, head_dim=2).double()
    x, gradient = trial.randn(2, tokens, hidden), trial.randn(2, tokens, hidden)

    def observe(answer: Any, rank: int) -> Any:
        own_layer, own_x = copy.deepcopy(layer), x.chunk(world_size, 1)[rank].clone().requires_grad_()
        _apply(answer(), own_layer, world_size)
        with span("forward"):
            y = _forward(own_layer, own_x, tokens)
        y.backward(gradient.chunk(world_size, 1)[rank])
        gradients: dict[str, Any] = {name: p.grad for name, p in own_layer.named_parameters()}
        wholes = {name: g.full_tensor() if hasattr(g, "placements") else g for name, g in gradients.items()}
        return y * 1, own_x.grad * 1, wholes  # type: ignore[operator]

    got = trial.run(observe, world_size, preload=["torch.distributed.tensor.parallel"])
    y = layer(x.requires_grad_())
    y.backward(gradient)
    for rank, (own_y, _, _) in enumerate(got):
        same(own_y, y.chunk(world_size, 1)[rank], f"The output on rank {rank}")
    if aspect == "gradients":
        of_norm = sum(gradients["norm.weight"] for _, _, gradients in got)
        demand(
            not close(of_norm, layer.norm.weight.grad),
            "Each rank's norm has only the gradient of its own tokens, so the copies would drift apart. Put the norm "
            "into the plan.",
        )
        for rank, (_, of_x, gradients) in enumerate(got):
            same(of_x, torch.as_tensor(x.grad).chunk(world_size, 1)[rank], f"The gradient of x on rank {rank}")
            # The bias of k adds the same number to all of a query's scores, so its gradient is only rounding noise.
            wanted = {name: p.grad for name, p in layer.named_parameters() if name != "branches.k.bias"}
            same(gradients, wanted, f"The gradients on rank {rank}")
    if aspect == "messages":
        counts = Counter(call.kind for call in trial.calls(within="forward"))
        demand(
            counts["all_gather"] <= 1 and not counts["all_reduce"],
            f"The output is right, but the forward pass made {dict(counts)}. Gather the input of branches once, "
            "for all its layers.",
        )
