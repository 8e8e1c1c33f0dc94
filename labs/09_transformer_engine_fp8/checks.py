"""The checks of this lab's exercises."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from labkit.checks.catalogue import exercise
from labkit.checks.compare import close, demand, same
from labkit.checks.trial import Trial
from labkit.ranks import memory

_LIBRARY = ("torchao",)
E4M3 = torch.float8_e4m3fn


class _Casts(TorchFunctionMode):
    """Notices whether any tensor of an 8-bit float type is made."""

    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.seen = self.seen or (isinstance(result, torch.Tensor) and "float8" in str(result.dtype))
        return result


def _exact(got: Any, want: torch.Tensor, x: torch.Tensor, advice: str) -> None:
    demand(isinstance(got, torch.Tensor) and got.shape == want.shape, "Return a tensor of the input's shape.")
    if len(wrong := (got.float() != want).flatten().nonzero()):
        given, ours, theirs = (tensor.flatten()[wrong[0]].item() for tensor in (x, got, want))
        demand(False, f"{given:.6g} became {ours:.6g}, and should become {theirs:.6g}. {advice}")


@exercise(
    {
        "ordinary values": ("ordinary", "Three mantissa bits make 8 steps from one power of two to the next."),
        "values halfway between two": ("ties", "A tie goes to the even step, as torch.round has it."),
        "tiny values and zero": ("tiny", "Below 2**-6 the step stays at 2**-9."),
        "values past the largest": ("huge", "Clamp to 448."),
    },
    forbidden=_LIBRARY,
)
def round_e4m3(trial: Trial, kind: str, advice: str) -> None:
    levels = torch.arange(8, 127, dtype=torch.uint8).view(E4M3).float()
    sizes = {
        "ordinary": 2 ** (14 * torch.rand(500) - 6),
        "ties": (levels[1:] + levels[:-1]) / 2,
        "huge": 449 + 9000 * torch.rand(50),
    }
    x = sizes.get(kind, torch.cat([torch.rand(200) / 64, torch.zeros(1)]))
    x = x * (torch.randint(2, x.shape) * 2 - 1)

    def observe(answer: Any, rank: int) -> Any:
        with _Casts() as casts:
            return answer(x.clone()), casts.seen

    got, cast = trial.run(observe)[0]
    demand(not cast, "Your answer casts to float8. That is the library's own rounding: build it yourself.")
    _exact(got, x.clamp(-448, 448).to(E4M3).float(), x, advice)


@exercise({"small gradients": (1e-5,), "large activations": (1e4,), "all zeros": (0,)}, forbidden=_LIBRARY)
def scale_per_tensor(trial: Trial, size: float) -> None:
    x = size * trial.randn(8, 32, dtype=torch.float32)
    x[0, 0] = -6 * size
    values, scale = trial.call(x)
    values = values.float()  # they may be float8
    demand(
        torch.as_tensor(values * scale).isfinite().all(),
        "The result holds NaN or infinity." + ("" if size else " A tensor of zeros must not be divided by 0."),
    )
    if size:
        suspects = {
            "Take the largest absolute value.": x.max() / 448,
            "That is the inverse: x should be about values * scale.": 448 / x.abs().max(),
        }
        same(scale, x.abs().max() / 448, "The scale", suspects=suspects, tolerance=1e-6)
    nearest = (x / (x.abs().max() / 448 if size else 1)).clamp(-448, 448).to(E4M3).float()
    demand((values != nearest).float().mean() < 0.01, "The values are not x / scale, rounded to E4M3.")


@exercise(
    {
        "ordinary values": ("plain",),
        "blocks of very different sizes": ("spread",),
        "a block of zeros": ("zeros",),
        "a maximum just under a power of two": ("edge",),
    },
    forbidden=_LIBRARY,
)
def mx_quantize(trial: Trial, kind: str) -> None:
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    x = trial.randn(12, 32, dtype=torch.float32)  # [blocks, 32]
    if kind == "spread":
        x *= 10.0 ** torch.randint(-8, 8, (12, 1))
    x[0, 0] = 7.9 * 2.0 ** x[0].abs().max().log2().ceil()  # once scaled it is past 448, and must be clamped
    if kind == "zeros":
        x[5] = 0
    if kind == "edge":
        x[7, 0] = torch.tensor(1024.0).nextafter(torch.tensor(0.0))
    x = x.view(4, 96)

    def theirs(mode: Any) -> tuple[torch.Tensor, torch.Tensor]:
        scales, values = to_mx(x, E4M3, 32, mode)
        return values.float(), scales.view(torch.uint8).flatten().long() - 127

    values, exponents = trial.call(x)
    want_values, want_exponents = theirs(ScaleCalculationMode.FLOOR)
    demand(
        kind != "zeros" or exponents.isfinite().all(),
        "An exponent is infinite: a block of zeros takes the lowest, -127.",
    )
    suspects = {
        "Subtract 8, so that the block's largest value lands near the top of E4M3.": want_exponents + 8,
        "That is NVIDIA's rule. This exercise asks for the standard's, which rounds the scale down.": theirs(
            ScaleCalculationMode.RCEIL
        )[1],
        "Round the logarithm down, not up.": theirs(ScaleCalculationMode.CEIL)[1],
    }
    if kind == "edge":
        rounded_up = want_exponents.clone()
        rounded_up[7] += 1
        suspects["In fp32, the logarithm of a value just under a power of two rounds up: use double."] = rounded_up
    same(exponents.flatten(), want_exponents, "The exponents", suspects=suspects)
    _exact(values.reshape(x.shape), want_values, x, "Divide by the block's scale, and round to E4M3.")


@exercise(
    {
        "blocks of 32": (32, False),
        "blocks of 256": (256, False),
        "experts with no rows, and with just enough": (16, True),
    },
    forbidden=_LIBRARY,
)
def aligned_layout(trial: Trial, alignment: int, edges: bool) -> None:
    counts = [alignment * trial.random.randint(0, 2) + trial.random.randint(1, alignment - 1) for _ in range(5)]
    if edges:
        counts[1:4] = 0, 2 * alignment, alignment + 1
    places, sizes = trial.call(torch.tensor(counts), alignment)
    sizes = torch.as_tensor(sizes).tolist()
    demand(len(sizes) == len(counts), "Return the places first, and then one size for each expert.")
    told = f"For the counts {counts} and an alignment of {alignment}, your sizes are {sizes}. "
    for count, size in zip(counts, sizes, strict=True):
        demand(size >= count and size % alignment == 0, told + "Each must be a multiple, with room for its rows.")
    for count, size in zip(counts, sizes, strict=True):
        advice = "A count that is a multiple already, or 0, needs no padding." if count % alignment == 0 else ""
        demand(size < count + alignment, told + f"{size} is more than {count} rows need. {advice}")

    # Write each row's number at its place, and then read the buffer as a grouped product would.
    places = torch.as_tensor(places).long()
    rows = torch.arange(sum(counts))
    demand(places.shape == rows.shape, f"There are {len(rows)} rows, and you gave {places.numel()} places.")
    demand(not places.equal(rows), "Each expert starts after the padding of those before it.")
    demand(places.min() >= 0 and places.max() < sum(sizes), "Some places lie outside the buffer.")
    buffer = torch.full((int(sum(sizes)),), -1).index_put((places,), rows)
    for expert, (part, own) in enumerate(
        zip(buffer.split([int(size) for size in sizes]), rows.split(counts), strict=True)
    ):
        demand(
            part[: len(own)].equal(own),
            f"Expert {expert}'s part of the buffer does not begin with its own rows, in order.",
        )


def _in_mxfp8(matrix: torch.Tensor, dim: int, rule: str) -> torch.Tensor:
    """Round a matrix to MXFP8 as torchao does, with the blocks along `dim`. `rule` is FLOOR or RCEIL."""
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    along_rows = matrix.detach().movedim(dim, 1)
    filled = F.pad(along_rows, (0, -along_rows.shape[1] % 32)).contiguous()
    rounded = MXTensor.to_mx(filled, E4M3, 32, ScaleCalculationMode[rule]).dequantize()
    return rounded[:, : along_rows.shape[1]].movedim(1, dim)


@exercise(
    {
        "the output": (64, "output"),
        "the gradient of x": (64, "x"),
        "the gradient of the weight": (64, "weight"),
        "a number of tokens that 32 does not divide": (45, "weight"),
        "x is kept in 8 bits": (512, "held"),
    },
    forbidden=_LIBRARY,
)
def mxfp8_linear(trial: Trial, tokens: int, aspect: str) -> None:
    def uneven(rows: int, columns: int) -> torch.Tensor:
        """Make a matrix whose rows and columns differ greatly in size, so that the direction of the blocks matters."""
        return torch.randn(rows, columns) * 10 ** (4 * torch.rand(rows, 1) - 2) * 10 ** (4 * torch.rand(columns) - 2)

    inputs, outputs = (96, 32) if tokens % 32 == 0 else (64, 96)
    x, weight, dy = uneven(tokens, inputs), uneven(outputs, inputs), 1e-5 * uneven(tokens, outputs)

    def observe(answer: Any, rank: int) -> Any:
        leaf = x.requires_grad_()
        with memory.Tracker(weight) as tracker:
            before = tracker.current
            y = answer.apply(leaf.clone(), weight.requires_grad_())  # the clone lives only if the layer keeps it
        held = tracker.current - before - memory.bytes_in(y.detach())
        if aspect == "output":
            return {"output": y}
        answer.apply(3 * x, 5 * weight)  # In a model, other layers run between a layer's forward and its backward.
        y.backward(dy)
        return {"output": y, "x": leaf.grad, "weight": weight.grad, "held": held}

    got = trial.run(observe)[0]
    # name: (what it is called, its two factors, the dimension that is summed)
    products = {
        "output": ("The output", x, weight.T, "inputs"),
        "x": ("The gradient of x", dy, weight, "outputs"),
        "weight": ("The gradient of the weight", dy.T, x, "tokens"),
    }
    name = "weight" if aspect == "held" else aspect
    what, left, right, summed = products[name]

    # The layer may follow either rule for its scales. Its output shows which.
    terms = x.detach().abs() @ weight.detach().abs().T
    by_nvidias_rule = _in_mxfp8(x, 1, "RCEIL") @ _in_mxfp8(weight.T, 0, "RCEIL")
    demand(isinstance(got["output"], torch.Tensor), "The output should be a tensor.")
    demand(got["output"].shape == terms.shape, f"The output should be {list(terms.shape)}.")
    follows_nvidia = close(got["output"] / terms, by_nvidias_rule / terms, 1e-5)
    rounded = functools.partial(_in_mxfp8, rule="RCEIL" if follows_nvidia else "FLOOR")
    by_other_rule = functools.partial(_in_mxfp8, rule="FLOOR" if follows_nvidia else "RCEIL")
    suspects = {
        "Neither factor was rounded.": left @ right,
        "The right factor was not rounded.": rounded(left, 1) @ right,
        "The left factor was not rounded.": left @ rounded(right, 0),
        f"The left factor's blocks must run along the {summed}.": rounded(left, 0) @ rounded(right, 0),
        f"The right factor's blocks must run along the {summed}.": rounded(left, 1) @ rounded(right, 1),
        f"Both factors' blocks must run along the {summed}.": rounded(left, 0) @ rounded(right, 1),
    }
    rounded_twice = rounded(left, 1) @ rounded(rounded(right, 1), 0)
    suspects["The right factor was rounded twice. Round it from its fp32 original."] = rounded_twice
    mixes_rules = "chosen by another rule than in your forward pass. Round every scale down, or every scale up."
    suspects[f"Both factors' scales were {mixes_rules}"] = by_other_rule(left, 1) @ by_other_rule(right, 0)
    suspects[f"The left factor's scales were {mixes_rules}"] = by_other_rule(left, 1) @ rounded(right, 0)
    suspects[f"The right factor's scales were {mixes_rules}"] = rounded(left, 1) @ by_other_rule(right, 0)
    want = rounded(left, 1) @ rounded(right, 0)
    size = left.detach().abs() @ right.detach().abs()  # so that small values count as much as large ones
    demand(
        isinstance(got[name], torch.Tensor) and got[name].shape == want.shape, f"{what} should be {list(want.shape)}."
    )
    if aspect == "held":
        demand((got[name] - want).norm() < 0.2 * want.norm(), f"{what} is far from right.")
        each = got["held"] / x.numel()
        demand(each < 1.5, f"Between forward and backward, the layer keeps {each:.1f} bytes for each value of x.")
        return
    suspects = {hint: wrong / size for hint, wrong in suspects.items()}
    same(
        got[name] / size,
        want / size,
        f"{what}, divided by the size of the products that it adds up",
        suspects=suspects,
        tolerance=1e-5,
    )
