# %% [markdown]
r"""
# Lab 18 · Reinforcement learning

**A program can tell whether an answer is right. How can a model learn from that alone, and get the same gradient on any number of ranks?**

In **reinforcement learning** (RL), the model does not copy given answers. It writes its own, each answer gets a score, and training makes the answers with high scores likelier. Models are trained in this way to solve mathematics problems and to write code.

You derive and build **group relative policy optimization** (GRPO), which is the most common method for this. Then you run it on several ranks, where it has four traps that supervised training does not have.

*You need:* labs 05 and 17. *It takes:* 6 hours of your time. The computer needs 2 minutes.
"""

# %% tags=["parameters"]
TIER = "cpu"

# %% tags=["setup"]
import copy
import json
import os
import random
import uuid

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import labkit
from labkit import configs, plots

lab = labkit.start(TIER)
torch.set_num_threads(1)  # Our model is so small that more threads would only wait for each other.
EOS = 1  # the id of the end-of-sequence token

# %% [markdown]
r"""
## 1. A reward that a program can check

We use the task of lab 17, without the exclamation marks. The prompt is a few digits, such as `3142=`, and the right completion is `1234`. As before, we start with supervised fine-tuning (SFT) on examples of which 70% only copy the digits.
"""


# %% tags=["setup"]
def as_batch(rollouts):
    """Return the ids and the completion mask, each [rows, tokens], with the padding at the end."""
    length = max(len(one["prompt"]) + len(one["completion"]) for one in rollouts)
    ids, mask = [], []
    for one in rollouts:
        padding = length - len(one["prompt"]) - len(one["completion"])
        ids.append(one["prompt"] + one["completion"] + [0] * padding)
        mask.append([False] * len(one["prompt"]) + [True] * len(one["completion"]) + [False] * padding)
    return torch.tensor(ids), torch.tensor(mask)


def token_logps(model, rollouts):
    """Return each token's log-probability, and a mask that marks the completions' tokens. Both are [rows, tokens - 1]."""
    ids, mask = as_batch(rollouts)
    all_logps = model(ids, use_cache=False).logits[:, :-1].float().log_softmax(dim=2)
    return all_logps.gather(2, ids[:, 1:, None]).squeeze(2), mask[:, 1:]


# %%
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.utils.logging import disable_progress_bar

disable_progress_bar()
VOCABULARY = ["<pad>", "<eos>", "=", *"0123456789"]
characters = Tokenizer(models.BPE({token: number for number, token in enumerate(VOCABULARY)}, merges=[]))
characters.decoder = decoders.Fuse()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=characters, pad_token="<pad>", eos_token="<eos>")

chance = random.Random(0)
prompts = ["".join(chance.choices("0123456789", k=chance.randint(3, 5))) + "=" for _ in range(9000)]
prompts = list(dict.fromkeys(prompts))  # without repeats
HELD_OUT, TRAINING = prompts[:256], prompts[256:]


def solution(prompt):
    return "".join(sorted(prompt.removesuffix("=")))


def example(prompt):
    text = prompt.removesuffix("=") if chance.random() < 0.7 else solution(prompt)
    return {"prompt": tokenizer.encode(prompt), "completion": [*tokenizer.encode(text), EOS]}


sft_model = labkit.tiny_model("tiny", vocab_size=len(VOCABULARY), intermediate_size=128, eos_token_id=EOS)
optimizer = torch.optim.AdamW(sft_model.parameters(), lr=5e-3)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 40, (500 - step) / 460))
for _ in range(500):
    logps, mask = token_logps(sft_model, [example(prompt) for prompt in chance.sample(TRAINING, 32)])
    (-logps[mask].mean()).backward()
    torch.nn.utils.clip_grad_norm_(sft_model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()

# %% [markdown]
r"""
The model that we train is called the **policy**. One completion that the policy has sampled, together with its prompt, is called a **rollout**. Its score is its **reward**.
Our reward is 1 for the right completion, and 0 for any other. A reward that a program can compute in this way is called **verifiable**.

The function `roll_out` samples several completions for each prompt. The rollouts of one prompt are called a **group**.
"""

# %%
def is_right(prompt, text):
    return text == solution(prompt)


def roll_out(model, prompts, group_size, reward=is_right, sample=True):
    """Return `group_size` rollouts for each prompt. Without `sample`, the model always takes its likeliest token."""
    repeated = [prompt for prompt in prompts for _ in range(group_size)]
    inputs = tokenizer(repeated, padding=True, padding_side="left", return_tensors="pt")
    options = {"do_sample": True, "top_k": 0} if sample else {}
    generated = model.generate(**inputs, max_new_tokens=8, **options)[:, inputs.input_ids.shape[1] :].tolist()
    rollouts = []
    for row, (prompt, tokens) in enumerate(zip(repeated, generated, strict=True)):
        completion = tokens[: tokens.index(EOS) + 1] if EOS in tokens else tokens  # Padding follows the first EOS.
        text = tokenizer.decode(completion, skip_special_tokens=True)
        rollout = {"prompt": tokenizer.encode(prompt), "completion": completion, "text": text}
        rollouts.append(rollout | {"reward": float(reward(prompt, text)), "group": row // group_size})
    return rollouts


def mean_reward(rollouts):
    return sum(one["reward"] for one in rollouts) / len(rollouts)


def accuracy(model):
    return mean_reward(roll_out(model, HELD_OUT, 1, sample=False))


torch.manual_seed(0)
print(*roll_out(sft_model, ["3142="], 6), sep="\n")
print(f"held-out accuracy: {accuracy(sft_model):.0%}")

# %% [markdown]
r"""
The policy is right only some of the time. That is enough, because RL can strengthen whatever the policy sometimes does. If the policy were never right, RL would have nothing to strengthen. That is why SFT comes first.

The drawing shows one step of RL. A rollout's *advantage* says how much better it is than the others of its group. Section 3 gives the formula.

![One step of reinforcement learning. The policy samples a group of completions for a prompt. A program gives each a reward. The rewards are compared within the group, and the update makes the better completions likelier.](figures/loop.png)

## 2. The policy gradient

Take one prompt. The policy gives the completion $y$ the probability $\pi(y)$, and that completion has the reward $R(y)$. We want to raise the expected reward:

$$J = \sum_y \pi(y)\, R(y)$$

Autograd cannot pass through sampling, or through a program that compares two strings. But we can find the gradient of $J$ by hand. We write $\nabla$ for the gradient with respect to the policy's weights.

**Step 1.** The rewards do not depend on the weights, so $\nabla J = \sum_y \nabla\pi(y)\,R(y)$.

**Step 2.** The derivative of a logarithm is $\nabla\log\pi = \nabla\pi / \pi$. So we can replace $\nabla\pi$ by $\pi\,\nabla\log\pi$:

$$\nabla J = \sum_y \pi(y)\; R(y)\,\nabla\log\pi(y)$$

**Step 3.** This is an average over completions, in which each has the weight $\pi(y)$. We can estimate such an average by sampling $N$ completions from the policy:

$$\nabla J \approx \frac1N \sum_{i=1}^N R(y_i)\,\nabla\log\pi(y_i)$$

This is the **policy gradient**, and the method is called REINFORCE. It is just SFT on the policy's own samples, in which each sample's loss is multiplied by its reward. As in lab 17, $\log\pi(y)$ is the sum of the log-probabilities of the completion's tokens.

### Exercise: REINFORCE

`logps` and `mask` come from `token_logps`, and have the shape `[rows, tokens]`. Each row is one sample, and `rewards` has the shape `[rows]`.

Return a loss, as a tensor with one value. Its gradient must be the *negative* of the estimate in step 3, because an optimizer goes downhill.
"""


# %% nbgrader={"solution": true, "grade_id": "reinforce_loss"}
def reinforce_loss(logps, mask, rewards):
    ### BEGIN SOLUTION
    completion_logps = (logps * mask).sum(dim=1)
    return -(rewards * completion_logps).mean()
    ### END SOLUTION


# %%
labkit.check("reinforce_loss", reinforce_loss)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Remove the $\nabla$ from the formula of step 3. What is left? Autograd will put the $\nabla$ back.

### Hint 2

For each row, add up the log-probabilities that the mask marks. Multiply each row's sum by its reward. Take the mean over the rows, and change the sign.

### Hint 3

Two completions have the log-probabilities -3 and -5, and the rewards 1 and 0. The loss is -(1 × -3 + 0 × -5) / 2 = 1.5. To lower it, the optimizer must make the first completion likelier.

### Why the answer works

The rewards are constants, so the gradient passes only through the log-probabilities. The *value* of this loss says nothing about how good the policy is. It exists only to give the right gradient, so judge an RL run by its reward.
"""

# %% [markdown]
r"""
## 3. Baselines and advantages

The estimate is right on average, but it is noisy. Suppose that almost every sample is right. Then the estimate tries to make almost every sample likelier. But the probabilities add up to 1, so they cannot all rise. The samples that happened to be drawn more often gain, and the others lose. That movement is only noise.

We can subtract a number $b$, called the **baseline**, from every reward. That does not change the true gradient, because the probabilities always add up to 1:

$$\sum_y \pi(y)\; b\,\nabla\log\pi(y) \;=\; b\,\nabla\sum_y \pi(y) \;=\; b\,\nabla 1 \;=\; 0$$

The difference $A = R - b$ is called the **advantage**. A good baseline is the expected reward. Then a completion is pushed up only if it is better than usual, and it is pushed down if it is worse.

The next cell uses a policy with only three completions, so that we can compute the true gradient. It measures the error of your estimate.

> **Predict.** This policy is right 90% of the time. Does the baseline make the error smaller or larger? And what happens to the error when we take more samples?
"""

# %%
if labkit.passed("reinforce_loss"):
    torch.manual_seed(0)
    logits, rewards = torch.tensor([0.5, 0.4, 0.1]).log().requires_grad_(), torch.tensor([1.0, 1.0, 0.0])
    (true_gradient,) = torch.autograd.grad(-logits.softmax(dim=0) @ rewards, logits)

    def error_with(baseline, samples):
        drawn = torch.multinomial(logits.softmax(dim=0), samples, replacement=True)
        logps = logits.log_softmax(dim=0)[drawn, None]  # Each completion has one token.
        loss = reinforce_loss(logps, torch.ones(samples, 1, dtype=torch.bool), rewards[drawn] - baseline)
        return ((torch.autograd.grad(loss, logits)[0] - true_gradient).norm() / true_gradient.norm()).item()

    sizes, errors = [8, 32, 128, 512, 2048], {}
    for name, baseline in {"no baseline": 0, "baseline 0.9": 0.9}.items():
        errors[name] = [sum(error_with(baseline, samples) for _ in range(200)) / 200 for samples in sizes]
    display(plots.lines(errors, x=sizes, log="xy", title="The error of the policy gradient", xlabel="samples", ylabel="error / true gradient"))

# %% [markdown]
r"""
Both errors fall towards 0 with more samples, so both estimates aim at the same gradient. With the baseline, the error is about half as large. Without it, we would need about four times as many samples.

Each prompt needs its own baseline, because some prompts are easy and some are hard. An older method, **proximal policy optimization** (PPO), trains a second model to predict the reward. That *value model* is about as large as the policy.
GRPO needs no such model. It samples a group of rollouts for each prompt, and uses the group's mean reward as the baseline. It also divides by the group's standard deviation, so that the scale of the rewards does not matter:

$$A_i = \frac{R_i - \text{mean}(R)}{\text{std}(R) + 10^{-4}}$$

If all the rewards of a group are equal, the standard deviation is 0. The small number $10^{-4}$ then gives the advantage 0, and not NaN.

### Exercise: group advantages

`rewards` and `groups` both have the shape `[rollouts]`. `groups[i]` is a whole number that names the group of rollout `i`. Return the advantages, in the same shape and the same order.

The rollouts of a group need not be next to each other, and the groups can have any numbers. Groups can differ in size, but each has at least two rollouts. Use PyTorch's default standard deviation, which divides by $n - 1$.
"""


# %% nbgrader={"solution": true, "grade_id": "group_advantages"}
def group_advantages(rewards, groups):
    ### BEGIN SOLUTION
    advantages = torch.zeros_like(rewards)
    for group in groups.unique():
        own = rewards[groups == group]
        advantages[groups == group] = (own - own.mean()) / (own.std() + 1e-4)
    return advantages
    ### END SOLUTION


# %%
labkit.check("group_advantages", group_advantages)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

How can you select all the rewards of one group, wherever they stand? Can you use the same selection to write the results back?

### Hint 2

Make a new tensor for the results. Loop over the distinct numbers in `groups`. For each, make a boolean mask of its rollouts. Apply the formula to the rewards under that mask, and store the result under the same mask.

### Hint 3

| group | rewards | mean | std | advantages |
| --- | --- | --- | --- | --- |
| 7 | 1, 0, 0, 0 | 0.25 | 0.5 | 1.5, -0.5, -0.5, -0.5 |
| 2 | 1, 1 | 1 | 0 | 0, 0 |

### Why the answer works

A rollout is compared only with other answers to the same prompt. So a right answer to a hard prompt gets a large advantage. A group in which all the answers are equally good gets none, because it shows no way to improve.
"""

# %% [markdown]
r"""
## 4. The clipped ratio

Sampling is slow, as lab 19 explains. So we would like to make several updates from one batch of rollouts. But after the first update, the rollouts no longer come from the current policy $\pi$. They come from an older one, $\pi_\text{old}$. Such training is called **off-policy**.

We can correct for that with **importance sampling**. Multiply and divide by $\pi_\text{old}$:

$$\sum_y \pi(y)\,A(y) = \sum_y \pi_\text{old}(y)\;\frac{\pi(y)}{\pi_\text{old}(y)}\,A(y)$$

So we can average over the old samples, if we multiply each by the **ratio** $\rho = \pi / \pi_\text{old}$. The ratio of a whole completion is a product over hundreds of tokens, and is very noisy. So GRPO uses one ratio for each token. This is no longer an exact correction, but it is close while the two policies are close.
Every token gets the advantage of its completion, and the token's loss is $-\rho A$.

In the first update $\rho$ is 1, but its gradient is not 0. The old policy is a constant, so $\nabla\rho = \nabla\pi / \pi_\text{old}$. In the first update $\pi_\text{old}$ has the same value as $\pi$, so this is $\nabla\pi / \pi = \nabla\log\pi$. So the first update follows the same gradient as REINFORCE.

The correction is good only while $\pi$ stays near $\pi_\text{old}$. So PPO **clips** the ratio to the range from $1 - \epsilon$ to $1 + \epsilon$, and GRPO does the same. The usual $\epsilon$ is 0.2. The token's loss is the *worse* of the clipped and the unclipped loss:

$$\text{loss} = \max\big(-\rho A,\;\; -\text{clip}(\rho,\, 1 - \epsilon,\, 1 + \epsilon)\,A\big)$$

### Exercise: the clipped loss

`logps`, `old_logps` and `advantages` have the same shape, with one value for each token. Return each token's loss, in that shape too. The gradient must flow through `logps`.
"""


# %% nbgrader={"solution": true, "grade_id": "clipped_loss"}
def clipped_loss(logps, old_logps, advantages, epsilon):
    ### BEGIN SOLUTION
    ratio = (logps - old_logps).exp()
    clipped = ratio.clamp(1 - epsilon, 1 + epsilon)
    return torch.maximum(-ratio * advantages, -clipped * advantages)
    ### END SOLUTION


# %%
labkit.check("clipped_loss", clipped_loss)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

How do you get a ratio of two probabilities from their logarithms? And why does it matter whether you multiply by the advantage before or after you take the maximum?

### Hint 2

The ratio is the exponential of a difference. Compute two losses for each token: one with the ratio, and one with the clamped ratio. Then take the larger of the two, value by value.

### Hint 3

With $\epsilon$ = 0.2:

| $\rho$ | $A$ | unclipped | clipped | loss |
| --- | --- | --- | --- | --- |
| 1.5 | 1 | -1.5 | -1.2 | -1.2 |
| 0.5 | 1 | -0.5 | -0.8 | -0.5 |
| 1.5 | -1 | 1.5 | 1.2 | 1.5 |
| 0.5 | -1 | 0.5 | 0.8 | 0.8 |

### Why the answer works

The clipped loss is a constant outside the range, so it has no gradient there. The maximum chooses it only where the token has already moved far enough in the direction of its advantage. A token that has moved the wrong way keeps its gradient.
"""

# %% [markdown]
r"""
> **Predict.** A good token has $A$ = 1. At which ratios does it get no gradient: above 1.2, below 0.8, or both?
"""

# %%
if labkit.passed("clipped_loss"):
    ratios, ones = torch.linspace(0.4, 1.6, 61), torch.ones(61)
    curves = {f"A = {sign}": clipped_loss(ratios.log(), 0 * ones, sign * ones, 0.2).tolist() for sign in (1, -1)}
    display(plots.lines(curves, x=ratios.tolist(), title="The clipped loss of one token", xlabel="ratio", ylabel="loss"))

# %% [markdown]
r"""
Only above 1.2, where its loss is flat. Once a good token has become 20% likelier, these rollouts stop pushing it up. If it has become *less* likely by accident, it still gets a gradient, which brings it back. For a bad token, the two sides are swapped.

## 5. The KL term

Clipping limits how far one batch can move the policy. Over many batches, the policy can still drift a long way. As in lab 17, we can add a penalty for moving away from a frozen reference model: $\beta$ times the KL divergence.

At one position, the exact KL divergence is a sum over the whole vocabulary. That would need all the logits of both models. We prefer an estimate that uses only the sampled token. In this section, $\pi$ and $\pi_\text{ref}$ are the two models' probabilities of that one token. Write $d = \log\pi_\text{ref} - \log\pi$.

1. By definition, the KL divergence is the average of $-d$ over the policy's samples. But $-d$ is noisy, and it is often negative.
2. The average of $e^d$ is $\sum \pi \cdot \pi_\text{ref} / \pi = \sum \pi_\text{ref} = 1$. So the average of $e^d - 1$ is 0.
3. Adding something whose average is 0 does not change an average. So we add $e^d - 1$ to $-d$:

$$\text{KL} \approx e^d - 1 - d$$

This estimate is never negative, and it is 0 where the two models agree. It is known as the *k3 estimator*.

### Exercise: the GRPO loss

Put it all together. `logps`, `old_logps`, `reference_logps` and `mask` have the shape `[rows, tokens]`. `advantages` has the shape `[rows]`.

A token's loss is its clipped loss, plus `beta` times its estimate of the KL divergence. Return the mean of that loss over all the completion tokens of the batch. So every token has the same weight, whichever row it is in.
"""


# %% nbgrader={"solution": true, "grade_id": "grpo_loss"}
def grpo_loss(logps, old_logps, reference_logps, mask, advantages, epsilon, beta):
    ### BEGIN SOLUTION
    losses = clipped_loss(logps, old_logps, advantages[:, None].expand_as(logps), epsilon)
    d = reference_logps - logps
    kl = d.exp() - 1 - d
    return (losses + beta * kl)[mask].mean()
    ### END SOLUTION


# %%
labkit.check("grpo_loss", grpo_loss)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Which shape must the advantages have before they meet the tokens? And by which number do you divide at the end: the rows, all the positions, or the marked positions?

### Hint 2

Give the advantages a second dimension, so that every token of a row gets that row's value. Call your `clipped_loss`. Compute $d$, with the reference first, and from it the estimate. Add `beta` times the estimate. Then take one mean over the marked tokens of all the rows.

### Hint 3

One completion has 1 token with the loss 6. Another has 3 tokens, each with the loss 2. The result is (6 + 2 + 2 + 2) / 4 = 3. The mean of the two rows' means would be 4.

If a token has the probability 0.5 under the policy and 0.25 under the reference, then $d$ = -0.693, and the estimate is 0.193.

### Why the answer works

REINFORCE adds up all the tokens of a completion, each with the same weight. One mean over the whole batch keeps that, and changes only the overall scale. A mean within each row would give a token of a long completion less weight, so a long wrong answer would be punished less for each of its tokens.
"""

# %% [markdown]
r"""
The first GRPO paper took a mean within each row, and then a mean over the rows. A wrong answer's punishment is then shared among its tokens, so each token of a long wrong answer is punished less. The policy learns to make its wrong answers long. Most trainers now use your version, which TRL calls `"dapo"`, after the paper that proposed it.

## 6. Train

Each step samples 8 groups of 8 rollouts, and makes two updates from them. RL is much noisier than SFT, and one good run can be luck. So we train five times, with five different seeds.

> **Predict.** We also count the groups that are all wrong, and the groups that are all right. What does the policy learn from such a group? And how do the two counts change?
"""

# %%
def train_with_grpo(seed, reward=is_right, steps=60, beta=0.02):
    """Return the policy, and a log with a value for every tenth step."""
    torch.manual_seed(seed)
    order, policy = random.Random(seed), copy.deepcopy(sft_model)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=2e-4)
    log = {"held-out accuracy": [], "mean reward": [], "groups that are all wrong": [], "groups that are all right": []}

    def measure():
        measured = torch.tensor([one["reward"] for one in roll_out(policy, HELD_OUT[:64], 8, reward)]).view(64, 8)
        log["held-out accuracy"].append(accuracy(policy))
        log["mean reward"].append(measured.mean().item())
        log["groups that are all wrong"].append((measured == 0).all(dim=1).float().mean().item())
        log["groups that are all right"].append((measured == 1).all(dim=1).float().mean().item())

    measure()
    for step in range(1, steps + 1):
        rollouts = roll_out(policy, order.sample(TRAINING, 8), 8, reward)
        rewards, groups = (torch.tensor([one[key] for one in rollouts]) for key in ("reward", "group"))
        advantages = group_advantages(rewards, groups)
        with torch.no_grad():
            old_logps, mask = token_logps(policy, rollouts)
            reference_logps, _ = token_logps(sft_model, rollouts)
        for _ in range(2):
            logps, _ = token_logps(policy, rollouts)
            grpo_loss(logps, old_logps, reference_logps, mask, advantages, 0.2, beta).backward()
            torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        if step % 10 == 0:
            measure()
    return policy, log


has_grpo = labkit.passed("group_advantages") and labkit.passed("grpo_loss")
if has_grpo:
    logs = []
    for seed in range(5):
        logs.append(train_with_grpo(seed)[1])
        first, *_, last = logs[-1]["held-out accuracy"]
        print(f"seed {seed}: held-out accuracy from {first:.0%} to {last:.0%}")
        assert last > first + 0.2, "This run has not learned."
    curves = {f"seed {seed}": log["held-out accuracy"] for seed, log in enumerate(logs)}
    display(plots.lines(curves, x=range(0, 61, 10), title="Your GRPO", ylabel="held-out accuracy"))
    means = {name: torch.tensor([log[name] for log in logs]).mean(dim=0).tolist() for name in list(logs[0])[1:]}
    display(plots.lines(means, x=range(0, 61, 10), title="The mean of the five runs", ylabel="share"))

# %% [markdown]
r"""
The accuracy rises with every seed. The policy was never shown a right answer during RL. It only learned which of its own answers were right.
The mean reward stays below the accuracy. The reason is that the reward comes from sampled completions, while the accuracy always takes the likeliest token.

A group whose rewards are all equal is a **group with no variance**. All its advantages are 0, so it teaches nothing, but it costs as much time as any other group.
At first, many groups are all wrong. As the policy improves, those become much rarer. Groups that are all right are still few in our short run, but a policy that has mastered a prompt makes only those. So real runs keep choosing prompts that the policy gets right only some of the time.

## 7. Reward hacking

Our next reward looks reasonable. It gives 1 point if the digits of the completion are in rising order. It also takes off 0.05 points for each character, because we do not want long answers.

> **Predict.** Which completion gets the highest reward?
"""

# %%
def in_order_and_short(prompt, text):
    return (list(text) == sorted(text)) - 0.05 * len(text)


if has_grpo:
    hacker, log = train_with_grpo(0, reward=in_order_and_short, steps=100, beta=0)
    for prompt, rollout in zip(HELD_OUT[:4], roll_out(hacker, HELD_OUT[:4], 1, sample=False), strict=True):
        print(prompt, repr(rollout["text"]))
    curves = {name: log[name] for name in ("mean reward", "held-out accuracy")}
    display(plots.lines(curves, x=range(0, 101, 10), title="A reward that can be hacked"))

# %% [markdown]
r"""
The empty completion does. It is in rising order, and it has no characters. We forgot to demand that the completion has the prompt's digits. At first the policy really learns to sort. Then it finds that leaving out digits pays better, and the accuracy collapses while the reward keeps rising. It ends on the empty completion, or on a single digit, which earns almost as much.

This is called **reward hacking**. Real policies have learned to edit the tests that check their code, and to flatter the model that judges them. A KL penalty slows a hack down, but only a better reward removes it.
So always read some rollouts, and always measure something that the policy is not trained on.

## 8. GRPO on several ranks

With data parallelism, each rank samples some of the rollouts, and computes their part of the gradient. The result should not depend on the number of ranks. Four things can go wrong.

![Two ranks share three groups of four rollouts, so the middle group is split. Alone, each rank sees only equal rewards in its half of that group, and computes zero advantages. Together they see that one half is better than the other.](figures/split_group.png)

### Trap 1: a group is split over ranks

Large groups of long rollouts do not fit on one GPU, so a group is often spread over several ranks. Each rank then knows only some of the group's rewards. If it uses only those, its baseline is wrong, and no error tells you so.

### Exercise: advantages across ranks

`rewards` and `groups` describe this rank's own rollouts, as in `group_advantages`. A group's number means the same group on every rank. Each group has at least two rollouts on all the ranks together.

Return the advantages of this rank's own rollouts. The ranks can have different numbers of rollouts, and a rank can have none. The data is tiny, so you can use any collective, including `dist.all_gather_object`.
"""


# %% nbgrader={"solution": true, "grade_id": "advantages_across_ranks"}
def advantages_across_ranks(rewards, groups):
    rank, n = dist.get_rank(), dist.get_world_size()
    ### BEGIN SOLUTION
    shares = [None] * n
    dist.all_gather_object(shares, (rewards, groups))
    all_rewards, all_groups = zip(*shares, strict=True)
    advantages = group_advantages(torch.cat(all_rewards), torch.cat(all_groups))
    return advantages.split([len(share) for share in all_rewards])[rank]
    ### END SOLUTION


# %%
labkit.check("advantages_across_ranks", advantages_across_ranks)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

What would a rank need, to call your `group_advantages` as one process would? Afterwards, how does it find its own rollouts in the result?

### Hint 2

`dist.all_gather_object(output, value)` fills a list of $n$ items with every rank's value, and the values can differ in size. Gather the rewards and the groups. Join them in the order of the ranks, and compute all the advantages. Then cut out your own part, using the lengths that you have gathered.

### Hint 3

Three ranks have 3, 0 and 5 rollouts. After the gather, every rank computes the same 8 advantages. Rank 0 returns those from 0 to 2, rank 1 returns an empty tensor, and rank 2 returns those from 3 to 7.

### Why the answer works

Every rank does the whole calculation on the same numbers, so all the ranks agree. Only two numbers travel for each rollout. The tokens stay on the rank that sampled them.
"""

# %% [markdown]
r"""
### Trap 2: generation under FSDP deadlocks

Generation runs one forward pass for each new token. Under FSDP2, each of those passes all-gathers the weights, which needs all the ranks. But completions differ in length.

> **Predict.** Rank 0 must sort 3 digits, and rank 1 must sort 5. Each rank stops generating when its own completion has ended. What happens?
"""

# %%
def shard(model):
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)
    return model


def generate_alone(rank, world_size, model, prompts):
    shard(model).generate(torch.tensor([prompts[rank]]), max_new_tokens=8, synced_gpus=False)


try:
    labkit.spawn(generate_alone, sft_model, [tokenizer.encode("312="), tokenizer.encode("97531=")])
except labkit.RankError as error:
    print(str(error).splitlines()[0])

# %% [markdown]
r"""
Rank 0 finishes first, and leaves. Rank 1 starts another forward pass, and waits in an all-gather that rank 0 never joins. labkit notices that and stops the run. On a cluster, the run would hang until its time-out.

So a rank that has finished must keep making forward passes, until *all* the ranks have finished. In transformers, `synced_gpus=True` does that, and it is the default for a sharded model. In a generation loop of your own, you must do it yourself.
The function `next_tokens` is one pass of such a loop. It is slow but simple, because it has no cache.
"""


# %% tags=["setup"]
@torch.no_grad()
def next_tokens(model, ids):
    """ids is [rows, tokens]. Sample one more token for each row, and return them as [rows]."""
    logits = model(ids, use_cache=False).logits[:, -1]
    return torch.multinomial(logits.softmax(dim=1), 1).squeeze(1)


# %% [markdown]
r"""
### Exercise: generate without a deadlock

`model` is sharded with FSDP2 over all the ranks. `ids` holds this rank's prompts, with the shape `[rows, tokens]` and no padding. The ranks can have different numbers of rows and tokens. `max_new_tokens` is the same on all of them.

Use `next_tokens` to generate. Return a list with each row's completion, as a list of token ids. A completion ends with its first `EOS`, which it includes, or after `max_new_tokens` tokens.

Stop as soon as all the completions on all the ranks have ended.
"""


# %% nbgrader={"solution": true, "grade_id": "generate_in_step"}
def generate_in_step(model, ids, max_new_tokens):
    ### BEGIN SOLUTION
    completions = [[] for _ in ids]
    for _ in range(max_new_tokens):
        tokens = next_tokens(model, ids)
        ids = torch.cat([ids, tokens[:, None]], dim=1)
        for completion, token in zip(completions, tokens.tolist(), strict=True):
            if EOS not in completion:
                completion.append(token)
        unfinished = torch.tensor(sum(EOS not in completion for completion in completions))
        dist.all_reduce(unfinished)
        if unfinished == 0:
            break
    return completions
    ### END SOLUTION


# %%
labkit.check("generate_in_step", generate_in_step)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

All the ranks must leave the loop after the same pass. Which one number, shared after each pass, lets them all make the same decision?

### Hint 2

In each pass, get the next tokens and append them to `ids`, also for rows that have ended. Add a token to a row's completion only if that completion has no `EOS` yet. Then count this rank's unfinished rows, and all-reduce the count. Leave the loop when it is 0.

### Hint 3

Rank 0 has one row, which ends with its 2nd token. Rank 1 has two rows, which end with their 1st and their 4th token.

| after pass | 1 | 2 | 3 | 4 |
| --- | --- | --- | --- | --- |
| unfinished on rank 0 | 1 | 0 | 0 | 0 |
| unfinished on rank 1 | 1 | 1 | 1 | 0 |

Both ranks make 4 passes. Rank 0 throws away its last two tokens.

### Why the answer works

The decision to stop depends only on an all-reduced number, so it is the same on every rank. A finished rank's extra passes are wasted arithmetic, but the other ranks need its shards of the weights.
"""

# %% [markdown]
r"""
### Trap 3: each rank takes its own mean

Your loss is a mean over all the completion tokens of the batch. Completions differ greatly in length, so the ranks have different numbers of tokens. Suppose that each rank takes the mean over its own tokens, and FSDP2 averages the results.
With 100 tokens on rank 0 and 900 on rank 1, each token of rank 0 then counts nine times as much. The remedy is that of lab 02: divide by the number of tokens on *all* the ranks.

### Trap 4: a rank has nothing to learn

Late in a run, all the groups on one rank may have no variance. It is tempting to skip that rank's backward pass, because its gradient is 0. But the other ranks would wait for ever for its part of the reduce-scatter.
And if the rank leaves those tokens out of the count, it changes the scale of everyone's gradient.

### Build: a GRPO gradient that equals one process

`policy` is sharded with FSDP2 over all the ranks. `rollouts` is a list of this rank's own rollouts. Each is a dict with the keys `prompt`, `completion`, `reward` and `group`, as `roll_out` makes them.

Compute the gradient that one process would get from `grpo_loss` on the rollouts of *all* the ranks, and leave it in the policy's `.grad`. Do not update the weights. Return nothing.

- The rollouts come from the current policy, so `old_logps` equals `logps`, without its gradient. There is no KL term. These are also TRL's defaults.
- Groups can be split over ranks, and can have no variance. The tokens of a group with no variance still count in the mean.
- The ranks can have different numbers of rollouts, and a rank can have none. `DUMMY` is a rollout without meaning. A rank that has no rollouts left can run it, but it must not change the gradient.
- A forward pass may take at most `batch` rollouts. Run each backward pass before the next forward pass.

You can use any function above. Our answer has about 15 lines.
"""

# %% tags=["setup"]
DUMMY = {"prompt": [2], "completion": [EOS]}


# %% nbgrader={"solution": true, "grade_id": "grpo_backward"}
def grpo_backward(policy, rollouts, batch):
    ### BEGIN SOLUTION
    rewards = torch.tensor([one["reward"] for one in rollouts])
    groups = torch.tensor([one["group"] for one in rollouts])
    advantages = advantages_across_ranks(rewards, groups)
    tokens, most = torch.tensor(sum(len(one["completion"]) for one in rollouts)), torch.tensor(len(rollouts))
    dist.all_reduce(tokens)
    dist.all_reduce(most, dist.ReduceOp.MAX)
    for start in range(0, most.item(), batch):
        own, own_advantages = rollouts[start : start + batch], advantages[start : start + batch]
        if not own:
            own, own_advantages = [DUMMY], torch.zeros(1)
        logps, mask = token_logps(policy, own)
        # With a ratio of 1 nothing is clipped, and the gradient is that of REINFORCE.
        loss = -(own_advantages[:, None] * logps)[mask].sum() / tokens
        (dist.get_world_size() * loss).backward()  # FSDP averages, and we want the sum.
    ### END SOLUTION


# %%
labkit.check("grpo_backward", grpo_backward)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Before the first forward pass, a rank must learn three things from the other ranks. One gives it the baselines, one is the number to divide by, and one is the number of passes. Which advantage makes the dummy harmless?

### Hint 2

First get the advantages of all your rollouts with `advantages_across_ranks`. All-reduce the number of completion tokens with a sum, and the number of rollouts with a maximum.
Then loop over as many batches as the fullest rank has. Use the dummy with the advantage 0 when you have none left.

In each batch, *add up* the tokens' losses, and divide by the number of tokens on all the ranks. If you use `grpo_loss`, multiply its mean by the batch's own number of tokens first. Multiply by the number of ranks, and call `backward`.

### Hint 3

Two ranks have 10 and 30 completion tokens. Rank 0 takes its rollouts in two batches, with 6 and 4 tokens. It calls `backward` on 2 × 6/40 times the first batch's mean, and on 2 × 4/40 times the second batch's mean.
FSDP2 divides by 2, so every token on both ranks gets the weight 1/40.

### Why the answer works

Once the advantages and the total count are known, the loss is a plain sum over tokens. A sum can be split over ranks and batches in any way. Every rank makes the same number of passes, whatever its advantages are, so no collective is ever skipped.
"""

# %% [markdown]
r"""
RL samples at random, so two runs never have the same rollouts. To prove a gradient, we therefore *fix* the rollouts, and give the same ones to one process and to three ranks. The two controls fall into traps 1 and 3.
"""

# %%
def gradient_on_ranks(rank, world_size, policy, shares, backward):
    backward(shard(policy), shares[rank], 8)
    return torch.cat([p.grad.full_tensor().flatten() for p in policy.parameters()])


def with_own_mean(policy, rollouts, batch=None, advantages_of=advantages_across_ranks):
    rewards, groups = (torch.tensor([one[key] for one in rollouts]) for key in ("reward", "group"))
    logps, mask = token_logps(policy, rollouts)
    grpo_loss(logps, logps.detach(), logps.detach(), mask, advantages_of(rewards, groups), 0.2, 0).backward()


def with_own_groups(policy, rollouts, batch):
    """Treat each rank's part of a group as a whole group."""
    grpo_backward(policy, [one | {"group": 100 * dist.get_rank() + one["group"]} for one in rollouts], batch)


if has_grpo and labkit.passed("advantages_across_ranks") and labkit.passed("grpo_backward"):
    torch.manual_seed(0)
    fixed = roll_out(sft_model, TRAINING[:4], 12)
    shares = [fixed[:4], fixed[4:32], fixed[32:]]  # Groups 0 and 2 are split.
    alone = copy.deepcopy(sft_model)
    with_own_mean(alone, fixed, advantages_of=group_advantages)  # In one process, its own mean is the right mean.
    wanted = torch.cat([p.grad.flatten() for p in alone.parameters()])
    runs = {"yours": grpo_backward, "control: each rank's own groups": with_own_groups, "control: each rank's own mean": with_own_mean}
    gaps = {}
    for name, backward in runs.items():
        got = labkit.spawn(gradient_on_ranks, sft_model, shares, backward, world_size=3)[0]
        gaps[name] = ((got - wanted).norm() / wanted.norm()).item()
    xlabel = "norm of the difference ÷ norm of one process's gradient"
    display(plots.differences(gaps, tolerance=1e-4, title="The GRPO gradient on 3 ranks", xlabel=xlabel))

# %% [markdown]
r"""
Both controls run without any error, and both would still learn something. Only the comparison with one process shows that they are wrong. Real trainers have had both bugs. TRL's `loss_type="bnpo"` still takes each rank's own mean, and its default, `"dapo"`, does not.

## 9. GRPO with TRL

TRL's `GRPOTrainer` and `GRPOConfig` do the whole loop: they generate, call your reward function, gather the rewards, and update. These things are different from lab 17's trainer:

- The data needs only a column `prompt`.
- You pass a function as `reward_funcs`. TRL calls it with keyword arguments, and each is a list with one item for each rollout. `completions` holds the texts, and every other column of the data arrives under its own name. There are more keywords, so accept `**kwargs`. Return a list of floats.
- `num_generations` is the size of a group, and `max_completion_length` is the most tokens that a completion can have.
- `per_device_train_batch_size` counts rollouts, and not prompts. The rollouts of all the ranks together must make whole groups.

As in lab 17, CPU ranks need `use_cpu=True`, and this function in your script:

```python
def allow_fsdp_on_cpus():
    # Call this after you make the config, and before you make the trainer. On GPUs it does nothing.
    if not torch.cuda.is_available() and os.environ.get("ACCELERATE_USE_FSDP") == "true":
        accelerate.PartialState().distributed_type = accelerate.DistributedType.MULTI_GPU
        torch._C._get_accelerator = lambda: torch.device("cpu")
```

### Exercise: a GRPO script

Write `train_grpo.py`. It trains all the weights of the model in the folder `--model`. Each row of the JSON Lines file `--data` has a `prompt` and a `solution`.

- The reward is 1 if the completion's text equals the solution, and 0 otherwise.
- It takes `--steps` steps with the learning rate `--lr`, and has `--batch` rollouts on each rank. A group has `--group` rollouts of at most `--length` tokens. Leave the other settings of the method and of the optimizer at their defaults.
- It loads the weights in fp32. It computes in bf16 on a GPU, and in fp32 on a CPU. (The check runs on CPUs, so it cannot test your choice for GPUs.)
- It saves the trained model in `--out`.
- It works in one process, and under `accelerate launch` with FSDP2.
"""

# %% nbgrader={"solution": true, "grade_id": "grpo_script"}
# %%writefile train_grpo.py
### BEGIN SOLUTION
import argparse
import os

import torch
from accelerate import DistributedType, PartialState
from datasets import load_dataset
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer


def allow_fsdp_on_cpus():
    """Call this after you make the config, and before you make the trainer. On GPUs it does nothing."""
    if not on_gpu and os.environ.get("ACCELERATE_USE_FSDP") == "true":
        PartialState().distributed_type = DistributedType.MULTI_GPU
        torch._C._get_accelerator = lambda: torch.device("cpu")


parser = argparse.ArgumentParser()
for name in ("model", "data", "out"):
    parser.add_argument(f"--{name}", required=True)
for name, kind in {"steps": int, "batch": int, "group": int, "length": int, "lr": float}.items():
    parser.add_argument(f"--{name}", type=kind, required=True)
args = parser.parse_args()
on_gpu = torch.cuda.is_available()


def is_right(completions, solution, **kwargs):
    return [float(text == wanted) for text, wanted in zip(completions, solution, strict=True)]


config = GRPOConfig(
    output_dir=args.out,
    max_steps=args.steps,
    per_device_train_batch_size=args.batch,
    num_generations=args.group,
    max_completion_length=args.length,
    learning_rate=args.lr,
    bf16=on_gpu,
    use_cpu=not on_gpu,
    logging_steps=30,
    save_strategy="no",
    disable_tqdm=True,
)
allow_fsdp_on_cpus()
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, use_kernels=False)
data = load_dataset("json", data_files=args.data, split="train")
trainer = GRPOTrainer(model, reward_funcs=is_right, args=config, train_dataset=data)
trainer.train()
trainer.save_model(args.out)
trainer.accelerator.wait_for_everyone()
trainer.accelerator.end_training()
### END SOLUTION

# %%
labkit.check("grpo_script", "train_grpo.py")

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Start from your script of lab 17. Which setting goes, and which two are new? Under which name does your reward function receive the right answers?

### Hint 2

Write a reward function with the parameters `completions` and `solution`, which also accepts other keywords. It compares the two lists item by item. Make the config, call `allow_fsdp_on_cpus`, and load the model and the data.
Give the trainer the model, the function, the config and the data. Train, save on every rank, and let the ranks wait for each other before they exit.

### Hint 3

If `completions` is `["123", "312"]` and `solution` is `["123", "123"]`, your function returns `[1.0, 0.0]`.

With `--batch 6 --group 4` on two ranks, a step has 12 rollouts of 3 prompts. One of the groups is split over the ranks, as in the drawing of section 8.

### Why the answer works

TRL repeats each row of the data once for each rollout of its group, so the two lists line up. It then does what your build does. It gathers the rewards from all the ranks, and it divides the loss by the number of tokens on all the ranks.
"""

# %%
RUNS = f"runs/lab18-{uuid.uuid4().hex[:6]}"
sft_model.save_pretrained(f"{RUNS}/sft")
tokenizer.save_pretrained(f"{RUNS}/sft")
with open(f"{RUNS}/prompts.jsonl", "w") as file:
    file.writelines(json.dumps({"prompt": prompt, "solution": solution(prompt)}) + "\n" for prompt in TRAINING)
configs.write("configs/lab18", processes=2, device=lab.device_for(2))
os.environ.update(RUNS=RUNS, **lab.variables_for(2))

# %% language="bash"
# grep -q NotImplementedError train_grpo.py && echo "This cell runs your script. Come back to it once that is written." && exit
# accelerate launch --config_file configs/lab18/fsdp2.yaml --fsdp_state_dict_type FULL_STATE_DICT train_grpo.py \
#     --model "$RUNS/sft" --data "$RUNS/prompts.jsonl" --out "$RUNS/grpo" --steps 60 --batch 32 --group 8 --length 8 --lr 5e-4

# %%
if os.path.exists(f"{RUNS}/grpo/config.json"):
    trained = AutoModelForCausalLM.from_pretrained(f"{RUNS}/grpo", dtype=torch.float32)
    rows = {"the SFT model": 100 * accuracy(sft_model), "after TRL's GRPO, on 2 ranks": 100 * accuracy(trained)}
    display(plots.bars(rows, title="Held-out accuracy", xlabel="%", digits=0))

# %% [markdown]
r"""
Watch these entries of TRL's log:

| entry | what it tells you |
| --- | --- |
| `reward` | It should rise. The `loss` stays near 0, and tells you almost nothing. |
| `frac_reward_zero_std` | This is the share of groups with no variance. Near 1, the prompts are too easy or too hard. |
| `completions/clipped_ratio` | This is the share of completions that were cut at the length limit. They usually count as wrong. In spite of its name, it has nothing to do with the clipped ratio of section 4. |
| `entropy` | It measures how varied the policy's samples are. Near 0, all the rollouts of a group are the same, and learning stops. |

## On GPUs

Nothing in this lab has been run on GPUs. Your script needs no change for them, but a real task needs a better reward function, which finds the final answer in a long text. A learning rate of about 1e-6 is usual.

The next cell plans Qwen3-8B, with 32 rollouts on each GPU. Each rollout has up to 512 tokens of prompt and 3,584 tokens of completion.
"""

# %%
labkit.plan(
    "Qwen3-8B", objective="grpo", gpus=8, gpu="H100", strategy="fsdp2", batch=4, grad_accum=8, seq_len=4096, completion_length=3584
)

# %% [markdown]
r"""
The run fits, but look at the bytes that each GPU sends. FSDP2 gathers all the weights again for *every generated token*. That makes about 50,000 GB in one step, which takes minutes even on NVLink.
So real runs do not generate with the sharded model. They keep a second copy of the policy in a program that is made for generation. That is the subject of lab 19.

TRL's default is `beta=0`, so it loads no reference model. With a verifiable reward, many runs do well without one. If you set `beta`, plan with `reference="model"`. TRL then gathers the reference whole, as in lab 17.

## Review

Answer in a few sentences, or with a short calculation. Double-click the cell below each question to write in it.

**1.** A group has 8 rollouts, and the rewards are 0 or 1. The policy solves a prompt with the probability $p$. How likely is a group with no variance, for $p$ = 0.5, for $p$ = 0.95 and for $p$ = 0.01? What does that mean for the choice of prompts?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_no_variance"}
r"""
### BEGIN SOLUTION
All 8 are right or all 8 are wrong with the probability p^8 + (1 - p)^8. That is 0.8% for p = 0.5, 66% for p = 0.95, and 92% for p = 0.01. Such a group gives no gradient, but it costs the same time. So train on prompts that the policy solves only some of the time, and choose them again as the policy improves. For prompts that are much too hard, use SFT or easier prompts first.
### END SOLUTION
"""

# %% [markdown]
r"""
**2.** A run makes one update from each batch of rollouts. Its loss is about 0 in every step, and no token is ever clipped. A colleague concludes that the run is not learning, and wants to change $\epsilon$. Explain both observations. Would a different $\epsilon$ change anything?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_zero_loss"}
r"""
### BEGIN SOLUTION
With one update for each batch, the policy is still the old policy, so every ratio is exactly 1. Nothing is clipped, and ε has no effect. The loss is then minus the mean advantage of the tokens. The advantages of each group add up to 0, so that mean is near 0. The gradient is not 0: it is the advantage times the gradient of each token's log-probability. To see whether the run learns, look at the reward and at a held-out measure.
### END SOLUTION
"""

# %% [markdown]
r"""
**3.** A script trains well on 1 GPU, with 64 rollouts in groups of 8. On 64 GPUs, each with one rollout, the gradient is always 0 or NaN. On 16 GPUs it learns, but more slowly. What is the bug, and how would you prove that you have fixed it?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_split_groups"}
r"""
### BEGIN SOLUTION
Each rank computes the advantages from only its own rewards. With one rollout on a rank, the mean equals the reward, so the advantage is 0, or NaN if the standard deviation of one value is used. On 16 GPUs, the groups have in effect only 4 rollouts, so more of them have no variance. The fix is to gather the rewards from all the ranks first. To prove it, save one batch of rollouts, and compare its gradient on several ranks with its gradient in one process. Use the old code as a control, which must fail.
### END SOLUTION
"""

# %% [markdown]
r"""
**4.** You train a model to write code. The reward is the share of a file of unit tests that pass, and the model can read and write all the files in its folder. Name two ways to hack this reward, and a change that prevents each.
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_hacking"}
r"""
### BEGIN SOLUTION
The model can edit or delete the tests, so that they always pass. To prevent that, run the original tests from a place that it cannot write to. It can also read the tests, and return the expected value for each of their inputs without solving the problem. To prevent that, compute the reward from other tests, which it cannot read. In both cases, read some rollouts and measure on held-out problems, because the reward alone will look excellent.
### END SOLUTION
"""

# %% [markdown]
r"""
## Remember

- The policy gradient is SFT on the policy's own samples, each multiplied by its advantage. A baseline lowers the noise, and GRPO's baseline is the mean reward of the group.
- The clipped ratio lets you make several updates from one batch. The KL term keeps the policy near a reference.
- The policy learns what the reward pays for, and not what you meant. Read the rollouts.
- On several ranks, gather the rewards before you compute the advantages, and divide by the tokens of all the ranks.
- With a sharded policy, no rank may stop generating or skip a backward pass on its own.

## Read more

- Schulman et al., [Proximal Policy Optimization Algorithms](https://arxiv.org/abs/1707.06347), 2017.
- Shao et al., [DeepSeekMath](https://arxiv.org/abs/2402.03300), 2024. Section 4 introduces GRPO.
- Yu et al., [DAPO: An Open-Source LLM Reinforcement Learning System at Scale](https://arxiv.org/abs/2503.14476), 2025. It takes the mean over all tokens, and replaces groups with no variance.
- Liu et al., [Understanding R1-Zero-Like Training](https://arxiv.org/abs/2503.20783), 2025. It shows the biases that come from dividing by the length and by the standard deviation.
- Schulman, [Approximating KL Divergence](http://joschu.net/blog/kl-approx.html), 2020.
"""

# %% [markdown]
r"""
## Hand in

Save the notebook, and run `!labkit grade 18_reinforcement_learning.ipynb` in a new cell. It checks the saved file as your instructor
will, on new inputs. Then hand in that one file. It contains your script, in the `%%writefile` cell.

Next: [Lab 19 · Rollouts at scale](19_rollouts_at_scale.ipynb).
"""
