"""The checks of the exercises in which the student splits the layers by hand."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from labkit.checks.catalogue import exercise
from labkit.checks.compare import close, demand, same, same_on_all
from labkit.checks.trial import Trial
from labkit.ranks import memory
from labkit.ranks.recording import span

from ...common.checks import groups

_LIBRARY = ("torch.distributed.tensor.parallel", "torch.distributed.nn", "transformers")
HIDDEN = 10
Parts = dict[str, Any]  # whole modules, by name
Formula = Callable[[Parts, torch.Tensor], torch.Tensor]


def _linear(inputs: int, outputs: int, *, bias: bool = False) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=bias, dtype=torch.float64)


def _require_traffic(trial: Trial, phase: str, all_reduces: int, of_bytes: int = 0) -> None:
    calls = trial.calls(rank=groups.last_rank(trial), within=phase)
    if all_reduces == 0:
        demand(not calls, f"The values are right, but {phase} sent a message, and it needs none.")
    demand(
        len(calls) <= all_reduces,
        f"The values are right, but {phase} made {len(calls)} collectives, and one all-reduce is enough.",
    )
    demand(
        sum(call.bytes for call in calls) <= all_reduces * of_bytes,
        f"The values are right, but {phase} sent more than one all-reduce of the activations.",
    )


def _require_held(held: int, needed: float) -> None:
    demand(
        held <= needed,
        f"A rank holds {held / needed:.1f} times the memory that it needs. Keep only clones of its slices, and no whole module.",
    )


# The two operations


def _through_operation(trial: Trial, size: int) -> tuple[torch.Tensor, torch.Tensor, list[dict[str, Any]]]:
    """Run an operation forward and backward.

    Return the inputs, the gradients given to the outputs, and each rank's results.
    """
    shape = (2, 2) if size == 2 else (2, 3, 4)
    xs, gradients = trial.randn(size, *shape), trial.randn(size, *shape)

    def observe(answer: Any, rank: int, group: Any) -> Any:
        x, gradient = xs[rank].clone().requires_grad_(), gradients[rank].clone()
        with span("forward"):
            y = answer.apply(x, group)
        with span("backward"):
            y.backward(gradient)
        return {"y": y, "x": x, "x.grad": x.grad, "gradient": gradient}

    return xs, gradients, groups.run(trial, observe, size)


@exercise({"two ranks": (2,), "a group of three among four ranks": (3,)}, forbidden=_LIBRARY, small=(2,))
def copy_to_group(trial: Trial, size: int) -> None:
    xs, gradients, got = _through_operation(trial, size)
    for rank, seen in enumerate(got):
        same(seen["y"], xs[rank], f"The output on rank {rank}", suspects={"Forward only passes x on.": xs.sum(0)})
        suspects = {
            "That is this rank's term alone. Sum over the group.": gradients[rank],
            "The terms are parts of one gradient: sum them, and do not average.": gradients.mean(0),
        }
        same(seen["x.grad"], gradients.sum(0), f"The gradient on rank {rank}", suspects=suspects)
        demand(
            close(seen["gradient"], gradients[rank]), "all_reduce has changed autograd's own tensor. Clone it first."
        )
    _require_traffic(trial, "forward", 0)
    _require_traffic(trial, "backward", 1, xs[0].nbytes)


@exercise({"two ranks": (2,), "a group of three among four ranks": (3,)}, forbidden=_LIBRARY, small=(2,))
def reduce_from_group(trial: Trial, size: int) -> None:
    xs, gradients, got = _through_operation(trial, size)
    for rank, seen in enumerate(got):
        suspects = {"That is this rank's part alone.": xs[rank], "Sum the parts, and do not average.": xs.mean(0)}
        same(seen["y"], xs.sum(0), f"The output on rank {rank}", suspects=suspects)
        demand(
            close(seen["x"], xs[rank]), "all_reduce has changed x, which an earlier operation may need. Clone it first."
        )
        suspects = {"Each rank has the whole gradient already, so backward sums nothing.": gradients.sum(0)}
        same(seen["x.grad"], gradients[rank], f"The gradient on rank {rank}", suspects=suspects)
    _require_traffic(trial, "forward", 1, xs[0].nbytes)
    _require_traffic(trial, "backward", 0)


# The two layers

# The group's size, whether there is a bias, the shape of the whole x, and the outputs.
_LINEARS = {
    "two ranks, no bias": (2, False, (5, 8), 6),
    "with a bias": (2, True, (2, 3, 13), 10),
    "three ranks, and sizes that do not divide": (3, True, (2, 3, 13), 10),
}
_SMALL_LINEAR = (2, True, (1, 4), 2)


def _through_linear(
    trial: Trial, linear: nn.Linear, dim: int, xs: list[torch.Tensor], gradients: list[torch.Tensor]
) -> list[dict[str, Any]]:
    """Run a parallel linear layer forward and backward on each rank. Its weight should be cut along `dim`."""
    handed = copy.deepcopy(linear)

    def observe(answer: Any, rank: int, group: Any) -> Any:
        layer, x = answer(handed, group), xs[rank].detach().clone().requires_grad_()
        bias = getattr(layer, "bias", "missing")
        demand(isinstance(getattr(layer, "weight", None), nn.Parameter), "self.weight must be an nn.Parameter.")
        wanted = type(None) if handed.bias is None else nn.Parameter
        demand(isinstance(bias, wanted), "self.bias must be an nn.Parameter, or None if the layer has no bias.")
        own = handed.weight.tensor_split(len(xs), dim)[rank]
        cut_across = handed.weight.tensor_split(len(xs), 1 - dim)[rank]
        suspects = {
            f"PyTorch's weight is [outputs, inputs], so cut dimension {dim}.": cut_across.shape,
            "Cut it as own_slice does.": handed.weight.chunk(len(xs), dim)[rank].shape,
        }
        same(list(layer.weight.shape), list(own.shape), f"The weight's shape on rank {rank}", suspects=suspects)
        held = memory.bytes_in(layer, vars(layer))
        with span("forward"):
            y = layer(x)
        demand(
            y.shape == gradients[rank].shape,
            f"The output is {list(y.shape)}, and should be {list(gradients[rank].shape)}.",
        )
        with span("backward"):
            y.backward(gradients[rank])
        return {"y": y, "x": x.grad, "weight": layer.weight.grad, "bias": getattr(bias, "grad", None), "held": held}

    return groups.run(trial, observe, len(xs))


def _grad(tensor: torch.Tensor) -> torch.Tensor:
    return torch.as_tensor(tensor.grad)


@exercise(_LINEARS, forbidden=_LIBRARY, small=_SMALL_LINEAR)
def column_parallel_linear(trial: Trial, size: int, has_bias: bool, shape: tuple[int, ...], outputs: int) -> None:
    linear = _linear(shape[-1], outputs, bias=has_bias)
    for parameter in linear.parameters():
        parameter.data = trial.randn(*parameter.shape)
    x, gradient = trial.randn(*shape).requires_grad_(), trial.randn(*shape[:-1], outputs)
    gradients = list(gradient.tensor_split(size, -1))
    got = _through_linear(trial, linear, 0, [x] * size, gradients)
    y = linear(x)
    y.backward(gradient)
    for rank, seen in enumerate(got):
        weight = linear.weight.tensor_split(size)[rank]
        same(
            seen["y"],
            y.tensor_split(size, -1)[rank],
            f"The output on rank {rank}",
            suspects={"The bias is missing.": F.linear(x, weight)},
        )
        suspects = {"That is this rank's term alone. Pass x through CopyToGroup.": gradients[rank] @ weight}
        same(seen["x"], _grad(x), f"The gradient of x on rank {rank}", suspects=suspects)
        for name, whole in linear.named_parameters():
            same(seen[name], _grad(whole).tensor_split(size)[rank], f"The {name}'s gradient on rank {rank}")
        _require_held(seen["held"], weight.nbytes + 8 * len(weight))
    _require_traffic(trial, "forward", 0)
    _require_traffic(trial, "backward", 1, x.nbytes)


@exercise(_LINEARS, forbidden=_LIBRARY, small=_SMALL_LINEAR)
def row_parallel_linear(trial: Trial, size: int, has_bias: bool, shape: tuple[int, ...], outputs: int) -> None:
    linear = _linear(shape[-1], outputs, bias=has_bias)
    for parameter in linear.parameters():
        parameter.data = trial.randn(*parameter.shape)
    x, gradient = trial.randn(*shape).requires_grad_(), trial.randn(*shape[:-1], outputs)
    got = _through_linear(trial, linear, 1, list(x.tensor_split(size, -1)), [gradient] * size)
    y = linear(x)
    y.backward(gradient)
    bias = linear.bias if has_bias else torch.zeros(outputs)
    for rank, seen in enumerate(got):
        weight = linear.weight.tensor_split(size, 1)[rank]
        partial = F.linear(x.tensor_split(size, -1)[rank], weight)
        suspects = {
            "That is this rank's partial sum.": partial + bias,
            "The bias was added on every rank, and then summed. Add it after the sum.": y + (size - 1) * bias,
            "The bias is missing.": y - bias,
        }
        same(seen["y"], y, f"The output on rank {rank}", suspects=suspects)
        same(seen["x"], _grad(x).tensor_split(size, -1)[rank], f"The gradient of x on rank {rank}")
        same(seen["weight"], _grad(linear.weight).tensor_split(size, 1)[rank], f"The weight's gradient on rank {rank}")
        if has_bias:
            suspects = {"Dividing the bias divides its gradient too. Add it whole, after the sum.": _grad(bias) / size}
            same(seen["bias"], _grad(bias), f"The bias's gradient on rank {rank}", suspects=suspects)
        _require_held(seen["held"], weight.nbytes + 8 * len(bias))
    _require_traffic(trial, "forward", 1, y.nbytes)
    _require_traffic(trial, "backward", 0)


# Blocks. Their parameters can have any names and shapes, so a gradient is judged by the step that it makes.

RATE = 0.1


def _mlp(parts: Parts, x: torch.Tensor) -> torch.Tensor:
    return parts["down"](F.silu(parts["gate"](x)) * parts["up"](x))


def _attention(parts: Parts, x: torch.Tensor, head_dim: int) -> torch.Tensor:
    q, k, v = (parts[name](x).unflatten(-1, (-1, head_dim)).transpose(1, 2) for name in "qkv")
    attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return parts["o"](attended.transpose(1, 2).flatten(2))


def _layer(parts: Parts, x: torch.Tensor, head_dim: int) -> torch.Tensor:
    x = x + _attention(parts, parts["attention_norm"](x), head_dim)
    return x + _mlp(parts, parts["mlp_norm"](x))


def _mlp_parts(inner: int) -> Parts:
    return {"gate": _linear(HIDDEN, inner), "up": _linear(HIDDEN, inner), "down": _linear(inner, HIDDEN)}


def _attention_parts(heads: int, kv_heads: int, head_dim: int, *, bias: bool) -> Parts:
    widths = {"q": heads, "k": kv_heads, "v": kv_heads}
    parts = {name: _linear(HIDDEN, count * head_dim, bias=bias) for name, count in widths.items()}
    return parts | {"o": _linear(heads * head_dim, HIDDEN)}


def _require_registered(module: nn.Module) -> None:
    loose = {t for t in memory.tensors_in(vars(module)) if isinstance(t, nn.Parameter)} - set(module.parameters())
    demand(
        not loose,
        "Some slices are not in .parameters(), so no optimizer would train them. Use nn.ParameterList or nn.ParameterDict.",
    )


@torch.no_grad()
def _step(module: nn.Module) -> None:
    for parameter in module.parameters():
        if parameter.grad is not None:
            parameter.sub_(RATE * parameter.grad)


def _alone(parts: Parts, formula: Formula, xs: torch.Tensor, gradients: torch.Tensor) -> dict[str, torch.Tensor]:
    """Compute the reference in one process, with a pass for each of `xs`.

    `after` is the first output again, after a step.
    """
    parts, xs = copy.deepcopy(parts), xs.clone().requires_grad_()
    ys = torch.stack([formula(parts, x) for x in xs])
    ys.backward(gradients)
    _step(nn.ModuleDict(parts))
    return {"y": ys[0], "x": _grad(xs)[0], "after": formula(parts, xs[0])}


def _examine_block(trial: Trial, size: int, parts: Parts, formula: Formula, *settings: Any) -> None:
    x, gradient = trial.randn(2, 5, HIDDEN), trial.randn(2, 5, HIDDEN)

    def observe(answer: Any, rank: int, group: Any) -> Any:
        block, own = answer(*parts.values(), *settings, group), x.clone().requires_grad_()
        _require_registered(block)
        held = memory.bytes_in(block, vars(block))
        with span("forward"):
            y = block(own)
        demand(y.shape == x.shape, f"The output is {list(y.shape)}, and should be {list(x.shape)}.")
        with span("backward"):
            y.backward(gradient)
        _step(block)
        return {"y": y, "x": own.grad, "after": block(own), "held": held}

    got, want = groups.run(trial, observe, size), _alone(parts, formula, x[None], gradient[None])
    partial_sums = sum(seen["y"] for seen in got)
    demand(not close(partial_sums, want["y"]), "Each rank's output is a partial sum. Add them up with ReduceFromGroup.")
    same_on_all([seen["y"] for seen in got], want["y"], "The output")
    terms = sum(seen["x"] for seen in got)
    demand(not close(terms, want["x"]), "Each rank has only its own term of x's gradient. Pass x through CopyToGroup.")
    suspects = {"It has been summed twice: x needs one CopyToGroup on its way.": size * want["x"]}
    same_on_all([seen["x"] for seen in got], want["x"], "The gradient of x", suspects=suspects)
    suspects = {"No weight has moved. Are the slices nn.Parameters of the module?": want["y"]}
    same_on_all([seen["after"] for seen in got], want["after"], "The output after one step", suspects=suspects)
    _require_held(got[-1]["held"], memory.bytes_in(parts) / size)
    _require_traffic(trial, "forward", 1, x.nbytes)
    _require_traffic(trial, "backward", 1, x.nbytes)


@exercise({"two ranks": (2, 24), "three ranks, and a width that does not divide": (3, 23)}, forbidden=_LIBRARY)
def parallel_mlp(trial: Trial, size: int, inner: int) -> None:
    _examine_block(trial, size, _mlp_parts(inner), _mlp)


@exercise(
    {"two ranks": (2, 4, 4), "grouped queries on three ranks": (3, 12, 3), "heads that do not divide": (2, 6, 3)},
    forbidden=_LIBRARY,
)
def parallel_attention(trial: Trial, size: int, heads: int, kv_heads: int) -> None:
    head_dim = 2 * size
    parts = _attention_parts(heads, kv_heads, head_dim, bias=True)
    if kv_heads % size == 0:
        return _examine_block(trial, size, parts, functools.partial(_attention, head_dim=head_dim), head_dim)
    sound = _attention_parts(heads, size, head_dim, bias=True)

    def refuses(answer: Any, rank: int, group: Any) -> bool:
        answer(*sound.values(), head_dim, group)
        try:
            answer(*parts.values(), head_dim, group)
        except ValueError:
            return True
        return False

    demand(
        all(groups.run(trial, refuses, size)),
        f"{size} ranks took {kv_heads} key and value heads, and so cut one in two. Raise a ValueError.",
    )


# The two ends


@exercise({"two ranks": (2, 12), "three ranks, and a vocabulary that does not divide": (3, 13)}, forbidden=_LIBRARY)
def vocab_parallel_embedding(trial: Trial, size: int, words: int) -> None:
    embedding = nn.Embedding(words, HIDDEN, dtype=torch.float64)
    ids = torch.stack([torch.randperm(words), torch.randint(words, (words,))])  # every word, and some twice
    gradient = trial.randn(2, words, HIDDEN)

    def observe(answer: Any, rank: int, group: Any) -> Any:
        layer, own = answer(embedding, group), ids.clone()
        demand(isinstance(getattr(layer, "weight", None), nn.Parameter), "self.weight must be an nn.Parameter.")
        held = memory.bytes_in(layer, vars(layer))
        with span("forward"):
            y = layer(own)
        with span("backward"):
            (y * gradient).sum().backward()
        demand(
            layer(torch.zeros(3, dtype=torch.long)).requires_grad,
            "With none of its words in the batch, a rank's output has no graph, and its backward would fail.",
        )
        return {"y": y, "ids": own, "weight": layer.weight.grad, "held": held, "one row": layer(ids[1])}

    got = groups.run(trial, observe, size)
    y = embedding(ids)
    y.backward(gradient)
    for rank, seen in enumerate(got):
        demand(seen["ids"].equal(ids), "The ids have been changed, and they are the labels too.")
        demand(seen["y"].shape == y.shape, f"The output is {list(seen['y'].shape)}, and should be {list(y.shape)}.")
        wrong = ids[~seen["y"].isclose(y).all(dim=-1)].unique().tolist()
        demand(
            len(wrong) < words - 2,
            f"Nearly every vector is wrong on rank {rank}. A rank must add zeros for the words that it does not hold, and its place is group.rank().",
        )
        demand(
            not wrong,
            f"The vectors of the words {wrong} are wrong on rank {rank}. Which word does each rank's slice begin with, and end with?",
        )
        same(seen["one row"], y[1], "The output for ids of one dimension")
        own = _grad(embedding.weight).tensor_split(size)[rank]
        same(seen["weight"], own, f"The weight's gradient on rank {rank}")
        _require_held(seen["held"], own.nbytes + 8 * words)  # room for a table of ids
    _require_traffic(trial, "forward", 1, y.nbytes)
    _require_traffic(trial, "backward", 0)


@exercise(
    {
        "two ranks": (2, "plain"),
        "three uneven slices, and labels of -100": (3, "ignored"),
        "logits in the thousands": (2, "large"),
    },
    forbidden=_LIBRARY,
)
def vocab_parallel_loss(trial: Trial, size: int, kind: str) -> None:
    tokens, words = (12, 61) if kind != "ignored" else (15, 53)
    share = 1 if kind == "plain" else 0.25  # as under gradient accumulation, so the loss's own gradient is not always 1
    logits, labels = trial.randn(tokens, words), torch.randint(words, (tokens,))
    firsts = [int(part[0]) for part in torch.arange(words).tensor_split(size)]
    labels[:4] = torch.tensor([0, firsts[1] - 1, firsts[1], words - 1])
    if kind == "ignored":
        labels[5::2] = -100
    if kind == "large":
        logits = 300 * logits + torch.linspace(-6000, 6000, tokens)[:, None]
        logits[0::2, : firsts[1]] += 3000  # so each rank has some tokens' largest logit, by far
        logits[1::2, firsts[1] :] += 3000

    def observe(answer: Any, rank: int, group: Any) -> Any:
        own = logits.tensor_split(size, 1)[rank].clone().requires_grad_()
        handed = own * 1, labels.clone()
        with span("step"):
            loss = answer(*handed, firsts[rank], group)
            demand(
                handed[0].equal(own) and handed[1].equal(labels), "The logits or the labels have been changed in place."
            )
            (share * loss).backward()
        return loss, own.grad

    got = groups.run(trial, observe, size)
    want = F.cross_entropy(logits.requires_grad_(), labels)
    (share * want).backward()
    counted = (labels != -100).sum()
    of_ignored = (logits.logsumexp(1) - logits.amax(1))[labels == -100].sum()
    for rank, (loss, gradient) in enumerate(got):
        demand(
            loss.isfinite().all(), "The loss is not finite. Subtract each token's own largest logit, over all ranks."
        )
        suspects = {
            "That is the sum over the tokens, and not their mean.": want * counted,
            "Divide by the tokens that have a label.": want * counted / tokens,
            "Tokens with a label of -100 have no loss.": (want * counted + of_ignored) / tokens,
        }
        same(loss, want, f"The loss on rank {rank}", suspects=suspects)
        own = _grad(logits).tensor_split(size, 1)[rank]
        suspects = {
            "Your backward pass ignores the gradient that it is given, and assumes that it is 1.": own / share,
            "Every rank has the whole loss, so the sums need ReduceFromGroup, whose backward adds nothing.": size * own,
        }
        same(gradient, own, f"The gradient on rank {rank}", suspects=suspects, tolerance=1e-7)
    numbers = trial.traffic(rank=groups.last_rank(trial), within="step") / (8 * tokens)
    demand(
        numbers <= 4 * size,
        f"The loss is right, but it sent {numbers:.0f} numbers for each token. Do not gather the logits.",
    )


@exercise({"the link is the limit": ("link",), "the heads are the limit": ("heads",), "a slow link": ("slow",)})
def largest_tp_size(trial: Trial, limit: str) -> None:
    kv_heads, hidden = 12, 1024 * trial.random.randint(4, 8)
    config = {"hidden_size": hidden, "intermediate_size": 3 * hidden + 1, "head_dim": 128}
    config |= {"num_attention_heads": 96, "num_key_value_heads": kv_heads}
    weights = hidden * (2 * (96 + kv_heads) * 128 + 9 * hidden + 3)
    flops, allowed = trial.random.uniform(2e14, 6e14), trial.random.uniform(0.1, 0.4)
    # The n at which the ratio is exactly what is allowed: just to either side of a size that divides the heads.
    edges = {"link": [2.98, 3.02, 5.98, 6.02, 11.9], "heads": [12.1, 30, 100], "slow": [1.2, 1.98, 2.02]}[limit]
    links = [8 * (edge - 1) * hidden * flops / (3 * weights * allowed) for edge in edges]
    got = trial.run(lambda answer, rank: [answer(dict(config), flops, link, allowed) for link in links])[0]
    for edge, link, size in zip(edges, links, got, strict=True):
        suspects = {
            "The size must divide the key and value heads.": int(edge),
            "It is the key and value heads that the size must divide.": max(
                n for n in range(1, int(edge) + 1) if 96 % n == 0
            ),
        }
        want = max(n for n in range(1, int(edge) + 1) if kv_heads % n == 0)
        same(size, want, f"For {config}, C / W = {flops / link:,.0f} and allowed = {allowed:.3f}", suspects=suspects)


@exercise(
    {
        "outputs, and the input's gradient": (2, "outputs"),
        "the weights' gradients, on three ranks": (3, "weights"),
        "two passes in a step": (2, "passes"),
        "what it holds and sends": (2, "cost"),
    },
    forbidden=_LIBRARY,
)
def sequence_parallel_layer(trial: Trial, size: int, aspect: str) -> None:
    head_dim = 2 * size
    parts = _attention_parts(12, 6, head_dim, bias=False) | _mlp_parts(24)
    for name in ("attention_norm", "mlp_norm"):
        parts[name] = nn.RMSNorm(HIDDEN, eps=1e-3, dtype=torch.float64)
        nn.init.uniform_(parts[name].weight, 0.5, 1.5)
    passes = 2 if aspect == "passes" else 1
    xs, gradients = trial.randn(passes, 2, 6, HIDDEN), trial.randn(passes, 2, 6, HIDDEN)

    def observe(answer: Any, rank: int, group: Any) -> Any:
        layer = answer(dict(parts), head_dim, group)
        _require_registered(layer)
        seen: dict[str, Any] = {"held": memory.bytes_in(layer, vars(layer))}
        for whole, gradient in reversed(list(zip(xs, gradients, strict=True))):
            x = whole.chunk(size, 1)[rank].clone().requires_grad_()
            with span("forward"), _NormInputs() as norms:
                y = layer(x)
            demand(y.shape == x.shape, f"The output is {list(y.shape)}, and should be {list(x.shape)}.")
            with span("backward"):
                y.backward(gradient.chunk(size, 1)[rank])
        if aspect in ("weights", "passes"):
            layer.finish_backward()
            seen["norms"] = [p.grad for p in layer.parameters() if p.dim() == 1]
            _step(layer)
        return seen | {"y": y, "x": x.grad, "after": layer(x), "normed": norms.largest}

    got, want = (
        groups.run(trial, observe, size),
        _alone(parts, functools.partial(_layer, head_dim=head_dim), xs, gradients),
    )
    for rank, seen in enumerate(got):
        own = {name: value.chunk(size, 1)[rank] for name, value in want.items()}
        same(seen["y"], own["y"], f"The output on rank {rank}")
        suspects_twice = "Is it summed twice? GatherTokens' backward sums already, so CopyToGroup has no place here."
        demand(close(seen["x"], own["x"]), f"The gradient of x is wrong on rank {rank}. {suspects_twice}")
        if aspect in ("weights", "passes"):
            demand(
                close(seen["norms"], got[0]["norms"]) and close(got[-1]["norms"], got[0]["norms"]),
                "The norms' gradients differ between the ranks, so their copies will drift apart. Each is a partial sum.",
            )
            demand(
                close(seen["after"], own["after"]),
                "After one step, the layer differs from one process's. Sum the norms' gradients once, and leave the slices' alone.",
            )
    if aspect == "cost":
        _require_held(got[0]["held"], memory.bytes_in(parts) / size + 2 * 8 * HIDDEN)
        demand(got[0]["normed"] <= xs[0].numel() / size, "A norm ran on all the tokens. Gather them after it.")
        for phase in ("forward", "backward"):
            # An all-reduce costs as much as an all-gather and a reduce-scatter.
            sent = trial.traffic(within=phase) + trial.traffic("all_reduce", within=phase)
            demand(
                sent <= 4 * xs[0].nbytes + 4 * 8 * HIDDEN, f"In {phase}, it sent more than two all-reduces of x would."
            )


class _NormInputs(torch.overrides.TorchFunctionMode):
    largest = 0  # values in the input of one norm

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") == "rms_norm":
            self.largest = max(self.largest, args[0].numel())
        return func(*args, **(kwargs or {}))
