"""The checks of this lab's exercises."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import nn

from labkit.checks.catalogue import exercise
from labkit.checks.compare import demand, same
from labkit.checks.trial import Trial
from labkit.finetune.models import tiny

from ..common.checks import adapter_runs, scripts, work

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
    inputs, outputs, lora_rank = 200, 150, trial.random.randint(2, 4)
    base, a, b = _parts(trial, inputs, outputs, lora_rank)
    x = trial.randn(2, 2, inputs).requires_grad_()
    alpha = trial.random.randint(9, 30)

    def observe(answer: Any, rank: int) -> Any:
        layer = answer(base, lora_rank, alpha).double()
        matrices = [getattr(layer, name, None) for name in "AB"]
        demand(all(isinstance(m, nn.Parameter) for m in matrices), "self.A and self.B must be nn.Parameters.")
        shapes = [list(layer.A.shape), list(layer.B.shape)]
        demand(
            shapes == [list(a.shape), list(b.shape)],
            f"A and B are {shapes}, and should be [rank, inputs] and [outputs, rank].",
        )
        seen = {"first": layer(x), "A at first": layer.A.detach().clone(), "B at first": layer.B.detach().clone()}
        layer.A.data, layer.B.data = a, b
        seen["y"], seen["cost"] = work.measured(lambda: layer(x), layer, x)
        seen["y"].square().sum().backward()
        seen["trained"] = [name for name, p in layer.named_parameters() if p.requires_grad]
        return seen | {"gradients": {"A": layer.A.grad, "B": layer.B.grad}, "to x": x.grad}

    got = trial.run(observe)[0]
    theirs = _pefts(base, a, b, alpha)
    if aspect == "start":
        random_start = bool(got["A at first"].any() and got["B at first"].any())
        suspects = {"B must start at zero.": got["first"]} if random_start else {}
        same(got["first"], base(x), "The output before any training", suspects=suspects)
        can_learn = got["A at first"].any() or got["B at first"].any()
        demand(can_learn, "With A and B both at zero, neither ever gets a gradient. Start A at random.")
        directions = torch.linalg.matrix_rank(got["A at first"] if got["A at first"].any() else got["B at first"])
        demand(directions == lora_rank, "The adapter's rows start alike, so they would stay alike. Start A at random.")
        return
    suspects = {
        "Scale the adapter's output by alpha / rank.": _pefts(base, a, b, lora_rank)(x),
        "Divide alpha by the rank.": _pefts(base, a, b, lora_rank * alpha)(x),
    }
    same(got["y"], theirs(x), "The output", suspects=suspects)
    if aspect == "outputs":
        demand(
            got["cost"]["peak"] < base.weight.nbytes,
            "The output is right, but forward made a tensor as large as the weight. Apply A to x first, and then B.",
        )
    else:
        demand(sorted(got["trained"]) == ["A", "B"], f"These would train: {got['trained']}. Freeze the base layer.")
        y = theirs(x)
        y.square().sum().backward()
        want = {"A": theirs.lora_A["default"].weight.grad, "B": theirs.lora_B["default"].weight.grad}
        same(got["gradients"], want, "The adapter's gradients")
        assert x.grad is not None
        adapter_only = x.grad - 2 * y.detach() @ base.weight
        suspects = {"None of it came through the base. Freeze its weights, but do not stop the gradient.": adapter_only}
        same(got["to x"], x.grad, "The gradient of x", suspects=suspects)


@exercise({"a square weight": (6, 6, 2), "a wide weight": (11, 4, 3)}, forbidden=_PEFT, small=(2, 2, 1))
def merged_weight(trial: Trial, inputs: int, outputs: int, lora_rank: int) -> None:
    base, a, b = _parts(trial, inputs, outputs, lora_rank)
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
        suspects={
            "The scale alpha / rank belongs in the merge too.": merged(lora_rank),
            "Divide alpha by the rank.": merged(alpha * lora_rank),
        },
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
    """Quantize a weight with bitsandbytes.

    Return one code for each value, the scales, the levels, and the dequantized weight.
    """
    from bitsandbytes import functional

    packed, state = functional.quantize_4bit(weight, blocksize=64, quant_type="nf4")
    codes = torch.cat([packed >> 4, packed & 15], dim=1).view(-1, 64).long()
    return codes, state.absmax, state.code, functional.dequantize_4bit(packed, state)


@exercise(
    {"ordinary weights": ("plain",), "a negative outlier": ("outlier",), "a block of zeros": ("zeros",)},
    forbidden=_BNB,
    needs="bitsandbytes",
)
def quantize_nf4(trial: Trial, kind: str) -> None:
    weight = _weight(trial, kind)
    _, scales, levels, restored = _bitsandbytes(weight)
    got_codes, got_scales = trial.call(weight)
    blocks = weight.view(-1, 64)
    demand(not got_codes.is_floating_point(), "Return the codes first, as whole numbers, and then the scales.")
    demand(got_codes.shape == blocks.shape, f"The codes are {list(got_codes.shape)}, and should be [blocks, 64].")
    demand(got_scales.numel() == len(blocks), f"There are {len(blocks)} blocks, and each has a scale of its own.")
    demand(got_scales.isfinite().all(), "A scale is NaN or infinite.")
    nonzero = blocks.any(dim=1)  # a block of zeros may have any scale
    suspects = {"Take the largest absolute value.": blocks.amax(1)[nonzero]}
    same(got_scales.flatten()[nonzero], scales[nonzero], "The scales", suspects=suspects, tolerance=1e-6)
    # Where a value lies midway between two levels, either is right.
    errors = [(values - blocks).abs() for values in (levels[got_codes.long()] * scales[:, None], restored.view(-1, 64))]
    demand((errors[0] <= errors[1] + 1e-5 * scales[:, None]).all(), "Some values are not at their nearest level.")
    demand(
        not levels[got_codes[~nonzero].long()].any(),
        "A block of zeros got the codes of other levels. Its largest value is 0, and 0 / 0 is NaN.",
    )
    if kind == "plain":
        _other_levels_and_blocks(trial)


def _other_levels_and_blocks(trial: Trial) -> None:
    """Values that lie exactly on the levels must get the codes that they were made from."""
    levels = torch.tensor([-1, -0.6, -0.1, 0, 0.3, 0.7, 1])
    codes = torch.randint(len(levels), (8, 16))
    codes[:, 0] = 0
    got, _ = trial.call(levels[codes] * (1 + torch.rand(8, 1)), levels, 16)
    demand(
        got.shape == codes.shape, f"With block=16 the codes are {list(got.shape)}. Use the block that you are given."
    )
    demand(got.long().equal(codes), "With other levels the codes are wrong. Use the levels that you are given.")


@exercise({"ordinary weights": ("plain",), "an outlier": ("outlier",)}, forbidden=_BNB, needs="bitsandbytes")
def dequantize_nf4(trial: Trial, kind: str) -> None:
    codes, scales, levels, want = _bitsandbytes(_weight(trial, kind))
    suspects = {
        "Multiply each block by its scale.": levels[codes].view(want.shape),
        "Give it the weight's shape.": want.view(-1, 64),
    }
    same(trial.call(codes, scales, want.shape), want, "The weight", suspects=suspects, tolerance=1e-6)


@exercise({"one group of scales": (256,), "several groups": (1024,)}, forbidden=_BNB, needs="bitsandbytes")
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


@exercise(
    {
        "an NF4 base, with adapters on every linear layer": ("single",),
        "DDP trains the adapter that one process would": ("ddp",),
        "so does FSDP2, and the base is sharded": ("fsdp2",),
    },
    is_script=True,
    needs="bitsandbytes",
)
def qlora_script(trial: Trial, strategy: str) -> None:
    model = tiny.model("tiny").bfloat16()  # as most published models are stored
    with scripts.workspace() as folder:
        rank, steps = {"single": (4, 2), "ddp": (6, 3), "fsdp2": (2, 3)}[strategy]
        task = adapter_runs.AdapterTask(trial, folder, model, rank, steps)
        alone = task.launch("single")
        if strategy == "single":
            kinds = alone.first_step["four_bit"]
            demand(kinds, "No layer is quantized. Pass the quantization_config to from_pretrained.")
            for levels, has_double in kinds:
                demand(levels == "nf4", f"The base is quantized to {levels}, not nf4.")
                demand(has_double, "The scales are not quantized: turn double quantization on.")
            linear = [name for name, _ in model.named_parameters() if name.endswith("_proj.weight")]
            adapter_runs.require_adapters(task.adapters(alone), dict.fromkeys(linear, task.rank), scale=2)
            return
        run = task.launch(strategy)
    if strategy == "fsdp2":
        adapter_runs.require_sharded(run, alone)
        share = run.first_step["quantized_share"]
        demand(share > 0, "No layer is quantized.")
        demand(
            share < 0.75,
            f"Each rank holds {share:.0%} of the quantized weights. accelerate shards uint8 codes only in a plain "
            "nn.Parameter: see section 5.",
        )
        demand(
            run.first_step["code_checksums"] == alone.first_step["code_checksums"],
            "The gathered 4-bit codes differ from those of one process. On a GPU, FSDP2's copy rewrites every float "
            "that reads as NaN, and this check does the same. Store the codes as uint8, in plain parameters: see section 5.",
        )
    adapter_runs.require_same_adapter(run, alone)
