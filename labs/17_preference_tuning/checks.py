"""The checks of this lab's exercises."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from labkit.checks.catalogue import exercise
from labkit.checks.compare import close, demand, same, same_on_all
from labkit.checks.trial import Trial
from labkit.ranks import memory

from ..common.checks import digits, scripts, trl_runs

Tensor = torch.Tensor
Pair = dict[str, list[int]]
_LIBRARY = ("trl",)
_FP32 = 1e-4  # the tolerance for results that a model has computed in fp32
_USE_LOGSIGMOID = "A sigmoid has been rounded to 0 or an exponential has overflowed. Use F.logsigmoid."


def _margin_loss(margins: Tensor) -> Tensor:
    return -F.logsigmoid(margins)


def _with_gradients(result: Tensor, inputs: Sequence[Tensor], weights: Tensor) -> list[Tensor]:
    """Return the gradients of a weighted sum of the result."""
    demand(result.requires_grad, "No gradient can flow back through the result. Do not detach it.")
    return list(torch.autograd.grad((result * weights).sum(), inputs, materialize_grads=True))


def _same_losses(losses: Tensor, margins: Tensor, suspects: dict[str, Any]) -> None:
    want = _margin_loss(margins)
    is_capped = bool(((want > 50) & (losses > 5) & (losses < 50)).any())
    suspects = suspects | {
        "A small number added to the sigmoid limits the loss. Use F.logsigmoid.": losses if is_capped else None
    }
    same(losses, want, "The losses", suspects=suspects, tolerance=1e-5)


def _same_gradients(gradients: list[Tensor], factors: Tensor, margins: Tensor, what: str) -> None:
    """`factors` multiply the derivative of each pair's loss."""
    slope = factors * (-margins).sigmoid()
    want, hint = (
        [-slope, slope],
        "The gradient is wrong where the margin is exactly 0, as in DPO's first step. Use F.logsigmoid.",
    )
    is_right_elsewhere = close([side[margins != 0] for side in gradients], [side[margins != 0] for side in want], 1e-5)
    same(gradients, want, what, suspects={hint: gradients if is_right_elsewhere else None}, tolerance=1e-5)


@exercise({"ordinary rewards": (1, 5), "margins in the thousands": (2000, 8)}, forbidden=_LIBRARY, small=(1, 2))
def bradley_terry_loss(trial: Trial, scale: float, pairs: int) -> None:
    chosen, rejected, weights = trial.randn(3, pairs)
    if scale > 1:
        chosen = chosen + torch.linspace(-scale, scale, pairs)
    elif pairs > 2:
        chosen[1] = rejected[1]  # Every margin is 0 in DPO's first step.

    def observe(answer: Any, rank: int) -> Any:
        inputs = [x.clone().requires_grad_() for x in (chosen, rejected)]
        losses = answer(*inputs)
        demand(losses.shape == chosen.shape, "Return one loss for each pair, and not their mean or their sum.")
        return losses, _with_gradients(losses, inputs, weights)

    losses, gradients = trial.run(observe)[0]
    margins = chosen - rejected
    demand(losses.isfinite().all() and gradients[0].isfinite().all(), _USE_LOGSIGMOID)
    suspects = {
        "The margin is the chosen reward minus the rejected one.": _margin_loss(-margins),
        "The loss is the negative of the log-probability.": -_margin_loss(margins),
        "Take the logarithm of the sigmoid.": -margins.sigmoid(),
    }
    _same_losses(losses, margins, suspects)
    _same_gradients(gradients, weights, margins, "The gradients of the two rewards")


@exercise({"an ordinary beta": (0.5, 3, 4), "a very small beta": (0.001, 2, 7)}, small=(0.5, 1, 2))
def optimal_policy(trial: Trial, beta: float, prompts: int, completions: int) -> None:
    logps, rewards = trial.randn(prompts, completions).log_softmax(dim=1), 3 * trial.randn(prompts, completions)
    got = trial.call(logps, rewards, beta)
    demand(got.isfinite().all(), "An exponential has overflowed, or has become 0. Stay with logarithms.")
    logits = logps + rewards / beta
    suspects = {
        "That is not yet divided by Z.": logits,
        "Return the logarithm of the probabilities.": logits.softmax(dim=1),
        "Each prompt has its own Z, which is a sum over its completions.": logits - logits.logsumexp(dim=(0, 1)),
        "Z is a sum over the completions, and not over the prompts.": logits.log_softmax(dim=0),
        "Divide the rewards by beta.": (logps + rewards * beta).log_softmax(dim=1),
        "The reference's probabilities are missing.": (rewards / beta).log_softmax(dim=1),
    }
    same(got, logits.log_softmax(dim=1), "The log-probabilities", suspects=suspects)


@exercise(
    {
        "rows of different lengths": (4, 5, torch.float32),
        "one row": (1, 3, torch.float32),
        "bf16 logits": (3, 60, torch.bfloat16),
    },
    forbidden=_LIBRARY,
    small=(1, 1, torch.float32),
)
def sequence_logps(trial: Trial, rows: int, longest: int, dtype: torch.dtype) -> None:
    chance = trial.random
    texts = [
        (digits.random_ids(chance, 2 + row, 2 + row), [*digits.random_ids(chance, 1, longest), 1])
        for row in range(rows)
    ]
    ids, mask = digits.as_batch(texts)
    logits = (3 * torch.randn(*ids.shape, len(digits.VOCABULARY))).to(dtype)
    if rows == 1:
        logits = 100 * logits  # Most probabilities are then rounded to 0.
    weights = torch.randn(rows)

    def observe(answer: Any, rank: int) -> Any:
        own = logits.clone().requires_grad_()
        logps = answer(own, ids, mask)
        demand(list(logps.shape) == [rows], f"The result's shape is {list(logps.shape)}, and should be [{rows}].")
        demand(logps.dtype == torch.float32, "Cast the logits to fp32 first, and return fp32.")
        return logps, _with_gradients(logps, [own], weights)[0]

    def picked(scores: Tensor, targets: Tensor) -> Tensor:
        return scores.gather(2, targets[..., None]).squeeze(2)

    got, gradient = trial.run(observe)[0]
    demand(got.isfinite().all(), "A probability has been rounded to 0 before its logarithm. Use log_softmax.")
    inputs = logits.float().requires_grad_()
    each = picked(inputs[:, :-1].log_softmax(dim=2), ids[:, 1:])
    want, counted = (each * mask[:, 1:]).sum(dim=1), mask[:, 1:]
    suspects = {
        "The logits at one position predict the token at the next position.": picked(inputs.log_softmax(dim=2), ids)
        * mask,
        "Shift the mask together with the ids.": each * mask[:, :-1],
        "The prompt and the padding must not count.": each,
        "The prompt must not count.": each * (ids[:, 1:] != digits.PAD),
        "Take the sum over the tokens, and not the mean.": each * counted / counted.sum(dim=1, keepdim=True),
        "Those are logits. Turn them into log-probabilities first.": picked(inputs[:, :-1], ids[:, 1:]) * counted,
        "Cast to fp32 before the softmax, and not after it.": picked(
            logits[:, :-1].log_softmax(dim=2), ids[:, 1:]
        ).float()
        * counted,
    }
    sums = {hint: values.sum(dim=1) for hint, values in suspects.items()}
    same(got, want, "The log-probabilities", suspects=sums, tolerance=1e-5)
    same(gradient, _with_gradients(want, [inputs], weights)[0], "The gradient of the logits", tolerance=0.01)


@exercise({"ordinary pairs": (1, 5), "very large margins": (9000, 8)}, forbidden=_LIBRARY, small=(1, 1))
def dpo_loss(trial: Trial, scale: float, pairs: int) -> None:
    logps, weights = -trial.randn(4, pairs).abs(), trial.randn(pairs)
    if scale > 1:
        logps[0] -= torch.linspace(0, 2 * scale, pairs)
        logps[1] -= scale
    elif pairs > 2:
        logps[2:, 1] = logps[:2, 1]  # as in the first step, where the policy is the reference
    beta = 0.5 if trial.has_whole_numbers else trial.random.uniform(0.15, 0.6)

    def observe(answer: Any, rank: int) -> Any:
        policy = [x.clone().requires_grad_() for x in logps[:2]]
        three = answer(*policy, *logps[2:], beta)
        demand(isinstance(three, tuple | list) and len(three) == 3, "Return the losses and the two rewards.")
        demand(three[0].shape == weights.shape, "Return one loss for each pair, and not their mean or their sum.")
        return three, _with_gradients(three[0], policy, weights)

    (losses, *rewards), gradients = trial.run(observe)[0]
    demand(losses.isfinite().all(), _USE_LOGSIGMOID)
    moved = logps[:2] - logps[2:]
    for side, got, change, of_policy in zip(("chosen", "rejected"), rewards, moved, logps, strict=False):
        suspects = {
            "Multiply by beta.": change,
            "Subtract the reference's log-probability from the policy's.": -beta * change,
            "The reference is missing.": beta * of_policy,
        }
        same(got, beta * change, f"The {side} rewards", suspects=suspects)
    margins = beta * (moved[0] - moved[1])
    suspects = {
        "The margin is the chosen reward minus the rejected one.": _margin_loss(-margins),
        "The rewards already contain beta.": _margin_loss(beta * margins),
    }
    _same_losses(losses, margins, suspects)
    _same_gradients(gradients, beta * weights, margins, "The gradients of the policy's log-probabilities")


# The reference model


@exercise({"two ranks": (2, 10), "what three ranks hold": (3, 14)}, forbidden=_LIBRARY)
def shard_reference(trial: Trial, world_size: int, layers: int) -> None:
    model = digits.model(
        num_hidden_layers=layers, hidden_size=48, intermediate_size=96, vocab_size=120, attention_dropout=0.5
    )
    ids = torch.randint(2, 14, (1, 4))
    # In the first case the mesh has only some of the ranks, so that FSDP2's default mesh is wrong.
    shape = (2, world_size) if world_size == 2 else (1, world_size)

    def observe(answer: Any, rank: int) -> Any:
        mesh = dist.init_device_mesh("cpu", shape, mesh_dim_names=("others", "own"))["own"]
        sharded = answer(model.train(), mesh)
        demand(sharded is model, "Return the model.")
        weights = list(model.parameters())
        demand(
            all(hasattr(p, "device_mesh") for p in weights), "Some weights are not sharded. Shard the whole model last."
        )
        demand(all(p.device_mesh == mesh for p in weights), "Shard over the mesh that you are given.")
        demand(not any(p.requires_grad for p in weights), "The weights would still get gradients. Freeze them.")
        demand(not model.training, "Dropout is still on. Put the model into evaluation mode.")
        with memory.Tracker(model) as tracker:
            before = tracker.current
            logits = model(ids, use_cache=False).logits
        return logits, tracker.peak - before, all(hasattr(p, "device_mesh") for p in model.parameters())

    got = trial.run(observe, math.prod(shape), preload=digits.PRELOAD)
    same_on_all([logits for logits, _, _ in got], model.eval()(ids).logits, "The logits", tolerance=_FP32)
    _, gathered, is_resharded = got[0]
    share = gathered / memory.bytes_in(model)
    demand(
        share < 0.7,
        f"A forward pass gathered {share:.0%} of the model's size at once. Make each layer a unit, and let it reshard.",
    )
    demand(is_resharded, "After the forward pass, some weights stay gathered. The root does not reshard by default.")


def _pairs(trial: Trial, count: int) -> list[Pair]:
    def completion() -> list[int]:
        return [*digits.random_ids(trial.random, 1, 5), digits.EOS]

    return [
        {"prompt": digits.random_ids(trial.random, 2, 4), "chosen": completion(), "rejected": completion()}
        for _ in range(count)
    ]


def _pair_logps(model: Any, pairs: Sequence[Pair]) -> Tensor:
    """Return [2, pairs]: the chosen completions' log-probabilities, and the rejected ones'."""
    logps, mask = digits.token_logps(
        model, [(pair["prompt"], pair[side]) for side in ("chosen", "rejected") for pair in pairs]
    )
    return (logps * mask).sum(dim=1).view(2, -1)


@exercise(
    {"two ranks": (2, 8, 2), "pairs that do not fill the last round": (3, 11, 3), "fewer pairs than ranks": (3, 1, 2)},
    forbidden=_LIBRARY,
)
def precompute_reference(trial: Trial, world_size: int, count: int, batch: int) -> None:
    model, pairs = digits.model(), _pairs(trial, count)

    def observe(answer: Any, rank: int) -> Any:
        passes = digits.passes_of(model)
        return answer(digits.shard(model), pairs, batch), passes

    got, want = digits.run_sharded(trial, observe, world_size), _pair_logps(model, pairs).T.detach()
    for rank, (table, passes) in enumerate(got):
        demand(
            isinstance(table, Tensor) and table.shape == want.shape,
            f"Rank {rank} must return a tensor of the shape {list(want.shape)}.",
        )
        demand(
            table.ne(0).all(), f"On rank {rank}, some rows are still zero. Every rank needs the other ranks' results."
        )
        is_shuffled = torch.allclose(table.sort(dim=0).values, want.sort(dim=0).values, atol=1e-3)
        suspects = {
            "The chosen completion comes first.": want.flip(1),
            "The values are right, but they are not in the order of the pairs.": table if is_shuffled else None,
        }
        same(table, want, f"The table on rank {rank}", suspects=suspects, tolerance=_FP32)
        demand(
            not any(one.get("has_graph") for one in passes),
            "The reference has built an autograd graph. Use torch.no_grad().",
        )
        digits.require_small_passes(passes, 2 * batch)
        needed = math.ceil(count / (world_size * batch))
        demand(
            len(passes) <= needed,
            f"Rank {rank} made {len(passes)} forward passes. If the ranks share the pairs, {needed} are enough.",
        )


def _losses(policy: Any, reference: Any, pairs: Sequence[Pair], beta: float) -> Tensor:
    chosen, rejected = _pair_logps(policy, pairs) - _pair_logps(reference, pairs).detach()
    return _margin_loss(beta * (chosen - rejected))


@exercise(
    {
        "equal shares": ((2, 2), 2),
        "unequal shares, in several passes": ((2, 7), 3),
        "a rank with no pairs": ((3, 0, 1), 1),
    },
    forbidden=_LIBRARY,
)
def dpo_backward(trial: Trial, counts: tuple[int, ...], batch: int) -> None:
    policy, reference, beta = digits.model(), digits.model(), trial.random.uniform(0.2, 0.8)
    shares, world_size = [_pairs(trial, count) for count in counts], len(counts)

    def observe(answer: Any, rank: int) -> Any:
        passes, of_reference = digits.passes_of(policy), digits.passes_of(reference)
        loss = answer(digits.shard(policy), digits.shard(reference), shares[rank], beta, batch)
        demand(isinstance(loss, float), "Return the loss as a Python float.")
        return loss, digits.flat_gradient(policy), passes, of_reference

    got = digits.run_sharded(trial, observe, world_size)
    losses = _losses(policy, reference, [pair for share in shares for pair in share], beta)

    def gradient_of(loss: Any) -> Tensor:
        return digits.flat(torch.autograd.grad(loss, list(policy.parameters()), retain_graph=True))

    own_means = sum(part.mean() for part in losses.split(list(counts)) if len(part)) / world_size
    want = gradient_of(losses.mean())
    suspects = {
        "FSDP2 averages the ranks' gradients. Multiply the loss by the number of ranks.": want / world_size,
        "Divide by the number of pairs on all the ranks.": want * world_size,
        "Each rank has taken the mean of its own pairs. Divide by the number of pairs on all the ranks.": gradient_of(
            own_means
        ),
    }
    for rank, (loss, gradient, passes, of_reference) in enumerate(got):
        demand(gradient is not None, "The policy has no gradient. Call backward, and do not clear the result.")
        same(gradient, want, "The gradient", suspects=suspects, tolerance=_FP32)
        own = losses.split(list(counts))[rank].sum() / len(losses)
        hints = {
            "That is only this rank's part. Add up the ranks' parts.": own,
            "The factor that undoes FSDP2's average does not belong in the loss that you return.": world_size
            * losses.mean(),
            "The dummy's loss must not count.": loss if loss > losses.mean() and len(set(counts)) > 1 else None,
        }
        same(loss, losses.mean().item(), f"The loss on rank {rank}", suspects=hints, tolerance=_FP32)
        demand(
            not any(one.get("has_graph") for one in of_reference),
            "The reference has built an autograd graph. Use torch.no_grad().",
        )
        digits.require_small_passes(passes + of_reference, 2 * batch)


@exercise({"one process": (1,), "two ranks with FSDP2": (2,)}, is_script=True)
def dpo_script(trial: Trial, world_size: int) -> None:
    chance, model, steps = trial.random, digits.model(0.02), 2 + world_size
    prompts = [digits.random_prompt(chance) for _ in range(6)]  # exactly one step's pairs, so their order cannot matter
    texts = [
        {"prompt": prompt, "chosen": digits.solution(prompt), "rejected": prompt[1:-1] + "!"} for prompt in prompts
    ]
    options = {"steps": steps, "batch": len(texts) // world_size, "lr": round(chance.uniform(0.002, 0.005), 4)}
    beta = round(chance.uniform(0.02, 0.06), 3)  # small enough that the gradient is not clipped
    pairs = []
    for text in texts:
        prompt, chosen = digits.row_of(text["prompt"], text["chosen"])
        pairs.append({"prompt": prompt, "chosen": chosen, "rejected": digits.row_of("", text["rejected"])[1]})

    with scripts.workspace() as folder:
        trl_runs.save_in_bf16(model, folder / "model")
        digits.write_lines(folder / "pairs.jsonl", texts)
        ranks = trl_runs.launch(
            trial, folder, options | {"data": folder / "pairs.jsonl", "beta": beta}, world_size, "dpo"
        )
        rows = len(ranks[0][0]["rows"])
        demand(rows == 2 * options["batch"], f"With --batch {options['batch']}, a rank took {rows // 2} pairs.")
        reference, replay = copy.deepcopy(model), trl_runs.Replay(model, steps, options["lr"])
        norms = [replay.step(_losses(model, reference, pairs, beta).mean()) for _ in range(steps)]
        ratio = trl_runs.gradient_norm(ranks, 0) / norms[0]
        demand(
            abs(ratio - 1) < 0.01,
            f"The first gradient is {ratio:.2f}x that of the DPO loss. Does the config get --beta?",
        )
        replay.require_saved_in(folder / "out", "Are the other settings the defaults?")
