"""The checks of this lab's exercises."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from labkit.checks.catalogue import exercise
from labkit.checks.compare import demand, same
from labkit.checks.trial import Trial

from ..common.checks import digits, scripts, trl_runs

Tensor = torch.Tensor
Rollout = dict[str, Any]
_LIBRARY = ("trl",)
_GROUP_OF_ONE = "The standard deviation of one value is NaN. Use the rewards of the whole group, wherever they are."


def _value_and_gradient(trial: Trial, logps: Tensor, *others: Any, weights: Tensor | None = None) -> list[Tensor]:
    """Call the answer. Return its result, and the gradient of `logps`. A result for each token needs `weights`."""
    shape = [] if weights is None else list(weights.shape)

    def observe(answer: Any, rank: int) -> Any:
        own = logps.clone().requires_grad_()
        loss = answer(own, *others)
        wanted = f"a tensor of the shape {shape}" if shape else "a tensor with one value"
        demand(
            isinstance(loss, Tensor) and list(loss.squeeze().shape) == [n for n in shape if n > 1], f"Return {wanted}."
        )
        demand(loss.requires_grad, "No gradient can flow back through the result. Do not detach logps.")
        (loss if weights is None else loss * weights).sum().backward()
        return loss, own.grad

    return trial.run(observe)[0]


def _mask(rows: int, tokens: int) -> Tensor:
    """Return a completion mask in which the rows differ in their prompts' and their completions' lengths."""
    places, row = torch.arange(tokens), torch.arange(rows)[:, None]
    return (places >= 1 + row % 2) & (places < tokens - row // 2)


@exercise({"rewards of 0 and 1": (4, 6, True), "any rewards": (5, 5, False)}, small=(2, 3, False))
def reinforce_loss(trial: Trial, rows: int, tokens: int, is_binary: bool) -> None:
    logps, mask = -trial.randn(rows, tokens).abs(), _mask(rows, tokens)
    rewards = (torch.arange(rows) != 1).double() if is_binary else trial.randn(rows)
    _, gradient = _value_and_gradient(trial, logps, mask, rewards)
    want = -rewards[:, None] * mask / rows
    suspects = {
        "An optimizer lowers the loss, and we want to raise the reward. Change the sign.": -want,
        "Only the tokens that the mask marks belong to the completion.": -rewards[:, None].expand_as(mask) / rows,
        "Take the mean over the rows.": want * rows,
        "Divide by the number of rows, and not by the number of tokens.": want * rows / mask.sum(),
        "Add up the tokens of a row, and take the mean only over the rows.": want / tokens,
        "A completion's log-probability is the sum over its tokens, and not their mean.": want / mask.sum(1, True),
    }
    same(gradient, want, "The gradient of logps", suspects=suspects)


def _advantages(rewards: Tensor, groups: Tensor, correction: int = 1, small: float = 1e-4) -> Tensor:
    together = (groups == groups[:, None]).to(rewards.dtype)  # [rollouts, rollouts]
    sizes = together.sum(dim=1)
    centred = rewards - together @ rewards / sizes
    variances = together @ centred.square() / (sizes - correction).clamp(min=1)
    return centred / (variances.sqrt() + small)


def _same_advantages(got: Any, rewards: Tensor, groups: Tensor, own: slice, what: str, **more: Tensor) -> None:
    demand(isinstance(got, Tensor), "Return a tensor.")
    has_equal_rewards = bool((_advantages(rewards, groups)[own] == 0).any())
    cause = "A group with equal rewards must get the advantage 0." if has_equal_rewards else _GROUP_OF_ONE
    demand(not got.isnan().any(), f"There is a NaN. {cause}")
    suspects = {
        "Each group needs its own mean and standard deviation.": _advantages(rewards, 0 * groups),
        "Use the default standard deviation, which divides by n - 1.": _advantages(rewards, groups, correction=0),
        "Add 1e-4 to the standard deviation.": _advantages(rewards, groups, small=1e-12),
        "Divide by the standard deviation.": 1e12 * _advantages(rewards, groups, small=1e12),
        "Return the advantages in the order of the rollouts.": _advantages(rewards, groups)[
            groups.argsort(stable=True)
        ],
    }
    suspects = {hint: values[own] for hint, values in suspects.items()} | more
    same(got, _advantages(rewards, groups)[own], what, suspects=suspects, tolerance=1e-6)


@exercise(
    {"groups in order": ([4, 4, 4], False), "shuffled groups, and one with no variance": ([2, 5, 3, 4], True)},
    forbidden=_LIBRARY,
    small=([3, 2], False),
)
def group_advantages(trial: Trial, sizes: list[int], is_shuffled: bool) -> None:
    numbers = torch.tensor([40, 7, 0, 19]) if is_shuffled else torch.arange(len(sizes))
    groups, rewards = numbers.repeat_interleave(torch.tensor(sizes)), trial.randn(sum(sizes))
    if is_shuffled:
        rewards[groups == 0] = 1
        order = torch.randperm(len(groups))
        groups, rewards = groups[order], rewards[order]
    handed = rewards.clone()
    got, after = trial.run(lambda answer, rank: (answer(handed, groups), handed))[0]
    demand(after.equal(rewards), "The rewards have been changed in place.")
    _same_advantages(got, rewards, groups, slice(None), "The advantages")


def _clipped(logps: Tensor, old_logps: Tensor, advantages: Tensor, epsilon: float) -> Tensor:
    ratio = (logps - old_logps).exp()
    return -advantages * torch.where(advantages > 0, ratio.clamp(max=1 + epsilon), ratio.clamp(min=1 - epsilon))


@exercise({"the first update": (0, 3, 4), "ratios on both sides of the range": (0.7, 6, 9)}, forbidden=_LIBRARY)
def clipped_loss(trial: Trial, spread: float, rows: int, tokens: int) -> None:
    old_logps, advantages, weights = trial.randn(3, rows, tokens)
    old_logps, epsilon = -old_logps.abs() - 1, trial.random.uniform(0.05, 0.15) + 0.2 * trial.random.randint(0, 1)
    logps = (old_logps + spread * torch.linspace(-1, 1, rows * tokens).view(rows, tokens)).requires_grad_()
    losses, gradient = _value_and_gradient(trial, logps.detach(), old_logps, advantages, epsilon, weights=weights)
    want, ratio = _clipped(logps, old_logps, advantages, epsilon), (logps - old_logps).exp()
    unclipped, clipped = -ratio * advantages, -ratio.clamp(1 - epsilon, 1 + epsilon) * advantages
    suspects = {
        "A loss is the negative of what we want to raise. Change the sign.": -want,
        "Nothing is clipped.": unclipped,
        "Use the epsilon that you are given, and not always 0.2.": _clipped(logps, old_logps, advantages, 0.2),
        "That is always the clipped loss. Take the larger of the clipped and the unclipped loss.": clipped,
        "Take the larger of the two losses, and not the smaller.": unclipped.minimum(clipped),
        "Multiply by the advantage first, and only then compare the two.": -advantages * ratio.clamp(max=1 + epsilon),
        "The ratio has the new probability on top.": _clipped(old_logps, logps, advantages, epsilon),
        "The ratio is the exponential of the difference of the two logarithms.": _clipped(
            (logps / old_logps).log(), 0 * logps, advantages, epsilon
        ),
    }
    same(losses, want, "The losses", suspects=suspects)
    same(gradient, torch.autograd.grad(want, logps, weights)[0], "The gradient of logps")


@exercise({"no KL term": (0, 4, 7), "with the KL term": (1, 5, 5)}, forbidden=_LIBRARY)
def grpo_loss(trial: Trial, has_kl: int, rows: int, tokens: int) -> None:
    logps, old_logps, reference_logps = -2 + 0.4 * trial.randn(3, rows, tokens)
    mask, advantages = _mask(rows, tokens), trial.randn(rows)
    epsilon, beta = trial.random.uniform(0.05, 0.15), has_kl * trial.random.uniform(0.1, 0.5)
    loss, gradient = _value_and_gradient(trial, logps, old_logps, reference_logps, mask, advantages, epsilon, beta)

    logps = logps.clone().requires_grad_()
    clipped, d = _clipped(logps, old_logps, advantages[:, None], epsilon), reference_logps - logps
    each = clipped + beta * (d.exp() - 1 - d)
    usual = _clipped(logps, old_logps, advantages[:, None], 0.2)
    suspects = {
        "That is a mean of the rows' means. Take one mean over all the tokens.": (
            (each * mask).sum(1) / mask.sum(1)
        ).mean(),
        "The prompts and the padding must not count.": each.mean(),
        "Divide by the number of marked tokens, and not by all the positions.": (each * mask).mean(),
        "Divide by the number of marked tokens.": each[mask].sum(),
        "Use the epsilon that you are given, and not always 0.2.": (each - clipped + usual)[mask].mean(),
        "The KL term is missing.": clipped[mask].mean(),
        "The KL term is a penalty, so add it to the loss.": (2 * clipped - each)[mask].mean(),
        "In d, the reference comes first.": (clipped + beta * ((-d).exp() - 1 + d))[mask].mean(),
    }
    if rows == tokens:
        by_column = each - clipped + _clipped(logps, old_logps, advantages, epsilon)
        suspects["The advantages belong to the rows. Give them a second dimension."] = by_column[mask].mean()
    same(loss, each[mask].mean(), "The loss", suspects=suspects)
    same(gradient, torch.autograd.grad(each[mask].mean(), logps)[0], "The gradient of logps")


# On several ranks


def _slices(counts: Sequence[int]) -> list[slice]:
    return [slice(sum(counts[:rank]), sum(counts[: rank + 1])) for rank in range(len(counts))]


@exercise(
    {"a group that is split": ((6, 6),), "unequal shares, and a rank with none": ((5, 0, 7),)},
    forbidden=_LIBRARY,
    small=((2, 2),),
)
def advantages_across_ranks(trial: Trial, counts: tuple[int, ...]) -> None:
    rewards, groups, parts = trial.randn(sum(counts)), torch.arange(sum(counts)) // 4, _slices(counts)
    if 0 in counts:
        groups = (11 * groups + 3)[torch.randperm(len(groups))]
    got = trial.run(lambda answer, rank: answer(rewards[parts[rank]].clone(), groups[parts[rank]].clone()), len(counts))
    for rank, own in enumerate(parts):
        demand(
            len(got[rank]) == counts[rank],
            f"Rank {rank} has {counts[rank]} rollouts, and returned {len(got[rank])} advantages.",
        )
        alone = {"Each rank has used only its own rewards.": _advantages(rewards[own], groups[own])}
        _same_advantages(got[rank], rewards, groups, own, f"The advantages on rank {rank}", **alone)


def _follow_a_script(model: Any) -> None:
    """Make the model write digits that depend on the whole row. It writes EOS after as many as the row's first id says.

    After that it writes digits and EOS in turn, so a completion must be cut at the first.
    """
    seen: dict[str, Tensor] = {}

    def scripted(_: Any, inputs: Any, logits: Tensor) -> Tensor:
        tokens = torch.tensor([_scripted_token(row) for row in seen["ids"].tolist()])
        return 1e4 * F.one_hot(tokens, logits.shape[2])[:, None].expand_as(logits).float()

    model.model.embed_tokens.register_forward_hook(lambda _, inputs, output: seen.update(ids=inputs[0]))
    model.lm_head.register_forward_hook(scripted)


def _scripted_token(row: list[int]) -> int:
    written = len(row) - 1 - row.index(2)  # the tokens after the "="
    wanted = row[0] - 4
    if written >= wanted and (written - wanted) % 3 == 0:
        return digits.EOS
    return 4 + (sum(row) + len(row)) % 10


@exercise(
    {
        "one rank finishes first": ([[1], [4]], 8),
        "rows of different lengths, on three ranks": ([[0, 2], [5, 1, 3], [2]], 9),
        "a completion that reaches the limit": ([[9, 1], [0]], 4),
    },
    forbidden=("transformers.generation",),
)
def generate_in_step(trial: Trial, lengths: list[list[int]], limit: int) -> None:
    model = digits.model()
    prompts = [
        [[4 + n, *digits.random_ids(trial.random, rank + 1, rank + 1)] for n in own] for rank, own in enumerate(lengths)
    ]
    prompts = [[[max(4, token) for token in row] + [2] for row in own] for own in prompts]

    def observe(answer: Any, rank: int) -> Any:
        _follow_a_script(model)
        passes = digits.passes_of(model)
        return answer(digits.shard(model), torch.tensor(prompts[rank]), limit), len(passes)

    got = digits.run_sharded(trial, observe, len(lengths))
    needed = min(limit, 1 + max(map(max, lengths)))
    for rank, (completions, passes) in enumerate(got):
        is_sound = isinstance(completions, list) and len(completions) == len(prompts[rank])
        demand(
            is_sound and all(isinstance(one, list) for one in completions),
            "Return a list with one list of ids for each row.",
        )
        for prompt, completion in zip(prompts[rank], completions, strict=True):
            want: list[int] = []
            while len(want) < limit and digits.EOS not in want:
                want.append(_scripted_token(prompt + want))
            hint = ""
            if completion[: len(prompt)] == prompt:
                hint = "Leave out the prompt."
            elif completion == want[:-1] and digits.EOS in want:
                hint = "A completion includes its EOS."
            elif completion[: len(want)] == want:
                hint = "A completion ends with its first EOS, or at the limit."
            elif completion == want[: len(completion)]:
                hint = "The loop stopped before this completion had ended."
            elif completion[:1] == want[:1]:
                hint = "Append each new token to ids before the next pass."
            demand(
                completion == want,
                f"On rank {rank}, a completion is {completion}, and should be {want}. {hint}".strip(),
            )
        demand(
            passes == needed,
            f"Rank {rank} made {passes} forward passes, and all the completions had ended after {needed}.",
        )


def _loss_of_each(model: Any, rollouts: Sequence[Rollout], groups: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return each rollout's summed loss, for a ratio of 1, and its number of tokens."""
    rewards = torch.tensor([one["reward"] for one in rollouts])
    if groups is None:
        groups = torch.tensor([one["group"] for one in rollouts])
    logps, mask = digits.token_logps(model, [(one["prompt"], one["completion"]) for one in rollouts])
    return -_advantages(rewards, groups) * (logps * mask).sum(dim=1), mask.sum(dim=1)


def _has_dummy_in(error: Tensor, of_dummy: Tensor) -> bool:
    """Tell whether a gradient's error is a multiple of the dummy's own gradient."""
    return bool(F.cosine_similarity(error, of_dummy, dim=0).abs() > 0.99)


@exercise(
    {
        "a group that is split": ((6, 6), 6, None),
        "unequal shares, in several passes": ((2, 10), 3, None),
        "a rank whose groups have no variance": ((4, 8), 4, 0),
        "a rank with no rollouts": ((3, 0, 5), 2, None),
    },
    forbidden=_LIBRARY,
)
def grpo_backward(trial: Trial, counts: tuple[int, ...], batch: int, without_variance: int | None) -> None:
    policy, chance, parts = digits.model(), trial.random, _slices(counts)
    prompts = [digits.random_ids(chance, 2, 4) for _ in range(sum(counts) // 4)]
    rollouts = []
    for number in range(sum(counts)):
        group = number // 4
        completion = [*digits.random_ids(chance, 1 + number // 3, 3 + number // 3), digits.EOS]
        reward = 1.0 if group == without_variance else chance.random()
        rollouts.append({"prompt": prompts[group], "completion": completion, "reward": reward, "group": 5 * group})

    def observe(answer: Any, rank: int) -> Any:
        passes = digits.passes_of(policy)
        answer(digits.shard(policy), rollouts[parts[rank]], batch)
        return digits.flat_gradient(policy), passes

    def gradient_of(loss: Any) -> Tensor:
        return digits.flat(torch.autograd.grad(loss, list(policy.parameters()), retain_graph=True))

    got = digits.run_sharded(trial, observe, len(counts))
    losses, tokens = _loss_of_each(policy, rollouts)
    want = gradient_of(losses.sum() / tokens.sum())
    ranks = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    in_own_groups, _ = _loss_of_each(policy, rollouts, 100 * ranks + torch.arange(len(ranks)) // 4)
    own_means = sum(losses[own].sum() / tokens[own].sum().clamp(min=1) for own in parts) / len(counts)
    suspects: dict[str, Any] = {
        "FSDP2 averages the ranks' gradients. Multiply the loss by the number of ranks.": want / len(counts),
        "Each rank has taken the mean over its own tokens. Divide by the tokens of all the ranks.": gradient_of(
            own_means
        ),
        "Each rank has computed advantages from only its own rewards.": gradient_of(in_own_groups.sum() / tokens.sum()),
        "Divide by the number of completion tokens, and not by the number of rollouts.": want
        * tokens.sum()
        / len(tokens),
        "The tokens of a group with no variance count too.": want * tokens.sum() / tokens[losses != 0].sum(),
        "A loss is the negative of what we want to raise. Change the sign.": -want,
        "The ratio has no gradient if old_logps is logps itself. Detach old_logps.": 0 * want,
    }
    of_dummy = gradient_of(digits.token_logps(policy, [([2], [digits.EOS])])[0].sum())
    for gradient, passes in got:
        demand(gradient is not None, "The policy has no gradient. Call backward, and do not clear the result.")
        suspects["The dummy must not change the gradient. Give it the advantage 0."] = (
            gradient if _has_dummy_in(gradient - want, of_dummy) else None
        )
        same(gradient, want, "The gradient", suspects=suspects, tolerance=1e-4)
        digits.require_small_passes(passes, batch)


@functools.cache
def _half_trained() -> tuple[Any, list[str]]:
    """Return a model that sorts these prompts about half of the time."""
    prompts = ["21=", "31=", "42=", "312=", "241=", "3142="]
    # A reward that accepts any text with the solution in it would pay for the last way.
    return digits.half_trained(prompts, 100, ["{rising}", "{rising}", "{falling}", "{rising}!"]), prompts


def _rollout_in(row: list[int]) -> Rollout:
    """Read one row of TRL's batch. The prompt has padding on its left, and the completion has padding on its right."""
    first = next(place for place, token in enumerate(row) if token != digits.PAD)
    end = row.index(2) + 1
    prompt, completion = row[first:end], row[end:]
    if digits.EOS in completion:
        completion = completion[: completion.index(digits.EOS) + 1]
    asked, text = (
        "".join(digits.VOCABULARY[token] for token in ids if token > digits.EOS) for ids in (prompt, completion)
    )
    reward = float(text == digits.solution(asked))
    return {"prompt": prompt, "completion": completion, "reward": reward, "group": int(asked[:-1])}


@exercise({"one process": (1, 4, 3), "two ranks with FSDP2": (2, 6, 4)}, is_script=True)
def grpo_script(trial: Trial, world_size: int, group: int, length: int) -> None:
    original, prompts = _half_trained()
    model, batch, steps = copy.deepcopy(original), 6 * group // 2 // world_size, 2 + world_size
    options = {"steps": steps, "batch": batch, "group": group, "length": length}
    learning_rate = round(trial.random.uniform(0.001, 0.002), 4)
    with scripts.workspace() as folder:
        trl_runs.save_in_bf16(model, folder / "model")
        digits.write_lines(folder / "prompts.jsonl", [{"prompt": p, "solution": digits.solution(p)} for p in prompts])
        ranks = trl_runs.launch(
            trial, folder, options | {"data": folder / "prompts.jsonl", "lr": learning_rate}, world_size, "grpo"
        )
        replay = trl_runs.Replay(model, steps, learning_rate)
        for step in range(steps):
            rollouts = [_rollout_in(row) for own in ranks for row in own[step]["rows"]]
            demand(
                len(rollouts) == batch * world_size,
                f"With --batch {batch}, a rank took {len(ranks[0][step]['rows'])} rollouts.",
            )
            found = sum(one["group"] == rollouts[0]["group"] for one in rollouts)
            demand(found == group, f"With --group {group}, a prompt had {found} rollouts.")
            longest = max(len(one["completion"]) for one in rollouts)
            demand(longest <= length, f"With --length {length}, a completion had {longest} tokens.")
            losses, tokens = _loss_of_each(model, rollouts)
            norm, seen = replay.step(losses.sum() / tokens.sum()), trl_runs.gradient_norm(ranks, step)
            demand(
                seen > 0 or norm == 0,
                "The gradient is 0, so all the rewards of each group were equal. Look at your reward function.",
            )
        replay.require_saved_in(
            folder / "out", "Is the reward 1 exactly for the right answers, and are the other settings the defaults?"
        )
