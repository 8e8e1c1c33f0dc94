"""Checks for lab 06."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import nn

from labkit.checks.catalogue import exercise
from labkit.checks.compare import demand, same
from labkit.checks.trial import Trial

_PEFT = ("peft",)
_BNB = ("bitsandbytes", "torchao")


def _pefts(base: nn.Linear, a: torch.Tensor, b: torch.Tensor, alpha: float) -> Any:
    import peft

    config = peft.LoraConfig(r=len(a), lora_alpha=alpha, target_modules=["0"])
    layer = peft.inject_adapter_in_model(config, nn.Sequential(copy.deepcopy(base)))[0].double()
    layer.lora_A["default"].weight.data = a.clone()
    layer.lora_B["default"].weight.data = b.clone()
    return layer


def _parts(trial: Trial, inputs: int, outputs: int, rank: int) -> tuple[nn.Linear, torch.Tensor, torch.Tensor]:
    return nn.Linear(inputs, outputs, dtype=torch.float64), trial.randn(rank, inputs), trial.randn(outputs, rank)


@exercise(
    {
        "it starts as the base layer": ("start",),
        "outputs equal PEFT's": ("outputs",),
        "only the adapter trains": ("gradients",),
    },
    forbidden=_PEFT,
)
def lora_linear(trial: Trial, aspect: str) -> None:
    base, a, b = _parts(trial, 9, 5, 3)
    x = trial.randn(2, 4, 9)
    alpha = 12

    def observe(answer: Any, rank: int) -> Any:
        layer = answer(base, 3, alpha).double()
        first = layer(x)
        shapes = [list(layer.A.shape), list(layer.B.shape)]
        first.sum().backward()
        learns = any(p.grad is not None and bool(p.grad.any()) for p in (layer.A, layer.B))
        if shapes != [[3, 9], [5, 3]]:
            return {"shapes": shapes}
        layer.zero_grad()
        layer.A.data, layer.B.data = a, b
        (y := layer(x)).square().sum().backward()
        trained = [name for name, p in layer.named_parameters() if p.requires_grad]
        return {"first": first, "learns": learns, "y": y, "trained": trained, "gradients": [layer.A.grad, layer.B.grad]}

    got = trial.run(observe)[0]
    theirs = _pefts(base, a, b, alpha)
    demand("shapes" not in got, f"A and B are {got.get('shapes')}, and should be [rank, inputs] and [outputs, rank].")
    if aspect == "start":
        same(got["first"], base(x), "The output before any training", suspects={"B must start at zero.": got["first"]})
        demand(got["learns"], "With A and B both at zero, neither ever gets a gradient. Start A at random.")
        return
    suspects = {
        "Scale the adapter's output by alpha / rank.": _pefts(base, a, b, 3)(x),
        "Divide alpha by the rank.": _pefts(base, a, b, 3 * alpha)(x),
    }
    same(got["y"], theirs(x), "The output", suspects=suspects)
    if aspect == "gradients":
        demand(sorted(got["trained"]) == ["A", "B"], f"These would train: {got['trained']}. Freeze the base layer.")
        theirs(x).square().sum().backward()
        same(
            got["gradients"],
            [theirs.lora_A["default"].weight.grad, theirs.lora_B["default"].weight.grad],
            "The gradients of A and B",
        )


@exercise({"a square weight": (6, 6), "a wide weight": (11, 4)}, forbidden=_PEFT)
def merged_weight(trial: Trial, inputs: int, outputs: int) -> None:
    base, a, b = _parts(trial, inputs, outputs, 2)
    alpha = trial.random.randint(5, 30)
    weight = base.weight.detach()
    got, kept = trial.run(lambda answer, rank: (answer(weight, a, b, alpha), weight))[0]

    def merged(alpha: float) -> torch.Tensor:
        (layer := _pefts(base, a, b, alpha)).merge()
        return layer.base_layer.weight

    same(
        got,
        merged(alpha),
        "The merged weight",
        suspects={"The scale alpha / rank belongs in the merge too.": merged(2)},
    )
    demand(kept.equal(weight), "You changed the base weight in place, so the original is gone. Return a new tensor.")


def _weight(trial: Trial, kind: str) -> torch.Tensor:
    weight = trial.randn(6, 128, dtype=torch.float32) / 50
    if kind == "outlier":
        weight[1, 3] = -4
    if kind == "zeros":
        weight[2, :64] = 0
    return weight


def _bitsandbytes(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """Its codes, one to a value; its scales; its levels; and the weight that it gives back."""
    from bitsandbytes import functional

    packed, state = functional.quantize_4bit(weight, blocksize=64, quant_type="nf4")
    codes = torch.cat([packed >> 4, packed & 15], dim=1).view(-1, 64).long()
    return codes, state.absmax, state.code, functional.dequantize_4bit(packed, state)


@exercise(
    {"ordinary weights": ("plain",), "a negative outlier": ("outlier",), "a block of zeros": ("zeros",)}, forbidden=_BNB
)
def quantize_nf4(trial: Trial, kind: str) -> None:
    weight = _weight(trial, kind)
    _, scales, levels, restored = _bitsandbytes(weight)
    got_codes, got_scales = trial.call(weight)
    blocks = weight.view(-1, 64)
    suspects = {
        "Take the largest absolute value.": blocks.amax(1),
        "Each block of 64 has a scale of its own.": weight.abs().max(),
    }
    same(got_scales.flatten().squeeze(), blocks.abs().amax(1), "The scales", suspects=suspects, tolerance=1e-6)
    demand(
        got_codes.shape == blocks.shape and not got_codes.is_floating_point(),
        "The codes must be whole numbers, [blocks, 64].",
    )
    # Where a value lies midway between two levels, either is right.
    errors = [(values - blocks).abs() for values in (levels[got_codes.long()] * scales[:, None], restored.view(-1, 64))]
    demand((errors[0] <= errors[1] + 1e-5 * scales[:, None]).all(), "Some values are not at their nearest level.")
    demand(
        kind != "zeros" or not levels[got_codes[4].long()].any(),
        "A block of zeros has the scale 0, and 0 / 0 is NaN. Its codes should mean 0.",
    )


@exercise({"ordinary weights": ("plain",), "an outlier": ("outlier",)}, forbidden=_BNB)
def dequantize_nf4(trial: Trial, kind: str) -> None:
    codes, scales, levels, want = _bitsandbytes(_weight(trial, kind))
    suspects = {
        "Multiply each block by its scale.": levels[codes].view(want.shape),
        "Give it the weight's shape.": want.view(-1, 64),
    }
    same(trial.call(codes, scales, want.shape), want, "The weight", suspects=suspects, tolerance=1e-6)


@exercise({"one group of scales": (256,), "several groups": (1024,)}, forbidden=_BNB)
def double_quantize(trial: Trial, count: int) -> None:
    from bitsandbytes import functional

    weight = trial.randn(count, 64, dtype=torch.float32) * torch.linspace(1, 3, count)[:, None]
    state = functional.quantize_4bit(weight, blocksize=64, quant_type="nf4", compress_statistics=True)[1]
    scales = weight.abs().amax(1)
    levels = state.state2.code
    codes, outer, mean = trial.call(scales, levels)
    same(mean, state.offset, "The mean", tolerance=1e-5)
    groups = scales.view(-1, 256)
    suspects = {
        "Subtract the mean first.": groups.amax(1),
        "Use groups of 256 here.": (scales - state.offset).view(-1, 64).abs().amax(1),
    }
    same(outer.flatten(), state.state2.absmax, "The scales of the scales", suspects=suspects, tolerance=1e-5)
    ours = levels[codes.long()].view(-1, 256) * state.state2.absmax[:, None] + state.offset
    theirs = functional.dequantize_blockwise(state.absmax, state.state2).view(-1, 256) + state.offset
    demand(
        ((ours - groups).abs() <= (theirs - groups).abs() + 1e-4).all(), "Some scales are not at their nearest level."
    )
