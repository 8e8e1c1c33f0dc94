# %% [markdown]
r"""
# Lab 17 · Preference tuning

**We cannot write the perfect answer, but we can tell which of two answers is better. How can a model learn from that?**

So far, you have trained models to copy given answers. That is **supervised fine-tuning** (SFT). All the training that follows pre-training is called **post-training**, and SFT is only its first stage.
In the next stage, the data is *pairs* of answers, of which one is marked as better. Learning from such pairs is called **preference tuning**.

You derive and build its most common method, **direct preference optimization** (DPO). DPO needs a second model in memory, so you also learn three ways to pay for that model.

*You need:* labs 05 and 06. *It takes:* 5 hours of your time. The computer needs 1 minute.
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
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard

import labkit
from labkit import configs, plots

lab = labkit.start(TIER)
torch.set_num_threads(1)  # Our model is so small that more threads would only wait for each other.

# %% [markdown]
r"""
## 1. A model that copies bad examples

We need a task that a very small model can learn in seconds. The **prompt** is a few digits and an equals sign, such as `3142=`. The model's answer is called the **completion**. The right completion has the same digits in rising order: `1234`.
Each character is one token. A completion may end with some exclamation marks. They stand for polite words that add nothing, and they do not make an answer wrong.

The next cell defines the task. Data that we never train on is called *held-out*. Our 256 held-out prompts show whether the model has learned the rule.
"""

# %%
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.utils.logging import disable_progress_bar

disable_progress_bar()
VOCABULARY = ["<pad>", "<eos>", "=", "!", *"0123456789"]
characters = Tokenizer(models.BPE({token: number for number, token in enumerate(VOCABULARY)}, merges=[]))
characters.decoder = decoders.Fuse()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=characters, pad_token="<pad>", eos_token="<eos>")

chance = random.Random(0)
prompts = ["".join(chance.choices("0123456789", k=chance.randint(3, 5))) + "=" for _ in range(9000)]
prompts = list(dict.fromkeys(prompts))  # without repeats
HELD_OUT, TRAINING = prompts[:256], prompts[256:]


def solution(prompt):
    return "".join(sorted(prompt.removesuffix("=")))


def is_right(prompt, completion):
    return completion.rstrip("!") == solution(prompt)


def complete(model, prompts, sample=True):
    """Return one completion for each prompt. Without `sample`, the model always takes its likeliest token."""
    inputs = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    options = {"do_sample": True, "top_k": 0} if sample else {}
    tokens = model.generate(**inputs, max_new_tokens=16, **options)
    return tokenizer.batch_decode(tokens[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)


def accuracy(model):
    return sum(map(is_right, HELD_OUT, complete(model, HELD_OUT, sample=False))) / len(HELD_OUT)


# %% [markdown]
r"""
For training, a prompt and its completion are joined into one row. The function `as_batch` also returns a **completion mask**, which marks the tokens that the model is supposed to write.
The padding is at the end of a row. Attention is causal, so no real token can see the padding, and the model needs no attention mask.
"""


# %% tags=["setup"]
def as_batch(rows):
    """Each row is a prompt and a completion, as two lists of token ids. Return the ids and the mask, each [rows, tokens]."""
    length = max(len(prompt) + len(completion) for prompt, completion in rows)
    ids, mask = [], []
    for prompt, completion in rows:
        padding = length - len(prompt) - len(completion)
        ids.append(prompt + completion + [0] * padding)
        mask.append([False] * len(prompt) + [True] * len(completion) + [False] * padding)
    return torch.tensor(ids), torch.tensor(mask)


# %% [markdown]
r"""
Real SFT data is never perfect, so ours is not perfect either. In 70% of our examples, the writer was lazy and only copied the digits. The next cell trains a Qwen3 with 76,000 parameters on such examples.

> **Predict.** The model has seen thousands of right answers. About what share of the held-out prompts does it get right, if it always takes its likeliest token?
"""

# %%
def completion_ids(text):
    return [*tokenizer.encode(text), tokenizer.eos_token_id]


def example(prompt):
    text = prompt.removesuffix("=") if chance.random() < 0.7 else solution(prompt)
    while chance.random() < 0.4:
        text += "!"
    return tokenizer.encode(prompt), completion_ids(text)


sft_model = labkit.tiny_model("tiny", vocab_size=len(VOCABULARY), intermediate_size=128, eos_token_id=1)
optimizer = torch.optim.AdamW(sft_model.parameters(), lr=5e-3)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 40, (500 - step) / 460))
for _ in range(500):
    ids, mask = as_batch([example(prompt) for prompt in chance.sample(TRAINING, 32)])
    sft_model(ids, labels=ids.where(mask, -100)).loss.backward()
    torch.nn.utils.clip_grad_norm_(sft_model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()

torch.manual_seed(0)
print("six samples for 3142=:", complete(sft_model.eval(), ["3142="] * 6))
print(f"held-out accuracy: {accuracy(sft_model):.0%}")

# %% [markdown]
r"""
The accuracy is far below 50%. SFT makes the model imitate its data, and the likeliest answer in the data is the lazy one. The model *can* sort, and it sometimes does. But nothing has told it that sorting is better.

So let us tell it. For each prompt, we sample two completions from the model, and a judge says which is better. The better one is called **chosen**, and the other is called **rejected**.
In real work, the judge is a person or a strong language model. Our judge is a function that gives each completion a score. We drop the pairs in which the two scores are equal.
"""

# %%
torch.manual_seed(0)
asked = TRAINING[:5000]
samples = list(zip(asked, complete(sft_model, asked), complete(sft_model, asked), strict=True))


def judged_by(score):
    pairs = []
    for prompt, first, second in samples:
        if score(prompt, first) != score(prompt, second):
            rejected, chosen = sorted([first, second], key=lambda text: score(prompt, text))
            pairs.append({"prompt": prompt, "chosen": chosen, "rejected": rejected})
    return pairs


def tokenized(pair):
    return {
        "prompt": tokenizer.encode(pair["prompt"]),
        "chosen": completion_ids(pair["chosen"]),
        "rejected": completion_ids(pair["rejected"]),
    }


PAIRS = judged_by(is_right)
print(f"{len(PAIRS)} pairs, such as", *PAIRS[:3], sep="\n")

# %% [markdown]
r"""
## 2. From preferences to rewards

Suppose that each completion $y$ of a prompt $x$ has a hidden score, its **reward** $r(x, y)$. Judges do not always agree, but they usually prefer the completion with the higher reward.
The **Bradley-Terry model** makes this exact. Write $y_c$ for the chosen completion, $y_r$ for the rejected one, and $r_c$ and $r_r$ for their rewards. The probability of that choice is a softmax over the two rewards:

$$P(y_c \text{ is preferred}) = \frac{e^{r_c}}{e^{r_c} + e^{r_r}} = \frac{1}{1 + e^{-(r_c - r_r)}} = \sigma(r_c - r_r)$$

In the second step, we divided the top and the bottom by $e^{r_c}$. The function $\sigma$ is the sigmoid. The difference $r_c - r_r$ is called the **margin**. With a margin of 0, each completion wins half of the time. With a margin of 2, the chosen one wins 88% of the time.

**Only the margin matters.** If we add the same number to all the rewards of one prompt, no probability changes. Remember this, because DPO depends on it.

To learn the rewards, we make the judge's choices as likely as possible. So the loss of one pair is the negative logarithm of that probability:

$$\text{loss} = -\log \sigma(r_c - r_r)$$

### Exercise: the Bradley-Terry loss

Both arguments have the shape `[pairs]`. Return the loss of each pair, also with the shape `[pairs]`. A margin can be exactly 0, and it can be in the positive or the negative thousands. The loss and its gradient must be right in all these cases.
"""


# %% nbgrader={"solution": true, "grade_id": "bradley_terry_loss"}
def bradley_terry_loss(chosen_rewards, rejected_rewards):
    ### BEGIN SOLUTION
    return -F.logsigmoid(chosen_rewards - rejected_rewards)
    ### END SOLUTION


# %%
labkit.check("bradley_terry_loss", bradley_terry_loss)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

What does a computer give for the sigmoid of -1000? What is the logarithm of that? And what should the loss really be?

### Hint 2

Do not compute the sigmoid first and the logarithm after it. `torch.nn.functional` has one function that does both, without rounding the sigmoid to 0. Apply it to the margin, and change the sign. Do not take the mean.

### Hint 3

| margin | loss |
| --- | --- |
| 2 | 0.127 |
| 0 | 0.693, which is log 2 |
| -2 | 2.127 |
| -1000 | 1000 |

The function is called `logsigmoid`.

### Why the answer works

For a very negative margin $m$, $\log\sigma(m)$ is almost exactly $m$. `logsigmoid` uses that fact, so it never takes the logarithm of a number that was rounded to 0.
"""

# %% [markdown]
r"""
A **reward model** is a language model whose output head gives one number, and which is trained with this loss. The classic recipe has two stages. First it trains a reward model on the pairs.
Then it trains the language model to get high rewards, with reinforcement learning, which is the subject of lab 18. This recipe is called **reinforcement learning from human feedback** (RLHF).

The drawing uses two more names. The language model that we train is the **policy**. A frozen copy of that model, from before this training, is the **reference model**.

![RLHF trains a reward model on the pairs, and then trains the policy on its own samples, which the reward model scores. DPO trains the policy directly on the pairs. Both compare the policy with a frozen reference model.](figures/two_ways.png)

DPO reaches the same goal in one stage, with no reward model and no sampling. To see how, we must first say what that goal is.

## 3. The best policy

We write $\pi(y)$ for the probability that the policy gives to the whole completion $y$. (Everything also depends on the prompt $x$, which we leave out of the formulas.)

We want a policy with a high expected reward. But learned rewards are reliable only for completions like those in the data. A policy that moves far away can find nonsense with a high reward.
That is why we keep the reference model $\pi_\text{ref}$, which is a frozen copy of the SFT model. The policy pays a penalty for moving away from the reference:

$$J(\pi) = \underbrace{\sum_y \pi(y)\, r(y)}_{\text{expected reward}} \;-\; \beta \underbrace{\sum_y \pi(y) \log\frac{\pi(y)}{\pi_\text{ref}(y)}}_{\text{KL divergence}}$$

The **KL divergence** measures how much two distributions differ. It is 0 if they are equal, and positive otherwise. The number $\beta$ sets the strength of the penalty. Which policy has the highest $J$? We can find it in three steps.

**Step 1.** Both sums have the factor $\pi(y)$, so we can write them as one sum. We also take the factor $-\beta$ out of it:

$$J(\pi) = -\beta \sum_y \pi(y) \Big(\log\frac{\pi(y)}{\pi_\text{ref}(y)} - \frac{r(y)}{\beta}\Big)$$

Now write $r/\beta$ as $\log e^{r/\beta}$. The difference of two logarithms is the logarithm of a fraction:

$$J(\pi) = -\beta \sum_y \pi(y) \log\frac{\pi(y)}{\pi_\text{ref}(y)\, e^{r(y)/\beta}}$$

**Step 2.** The bottom of that fraction does not add up to 1 over all $y$. Call its sum $Z$. Dividing by $Z$ gives a proper distribution:

$$\pi^*(y) = \frac{\pi_\text{ref}(y)\, e^{r(y)/\beta}}{Z} \qquad\text{where}\qquad Z = \sum_y \pi_\text{ref}(y)\, e^{r(y)/\beta}$$

**Step 3.** The bottom of the fraction is $Z\,\pi^*(y)$. Put that into step 1, and use $\sum_y \pi(y) = 1$:

$$J(\pi) = \beta \log Z \;-\; \beta \sum_y \pi(y) \log\frac{\pi(y)}{\pi^*(y)}$$

The first term does not depend on $\pi$. The sum is the KL divergence between $\pi$ and $\pi^*$, which is smallest when they are equal. So **$\pi^*$ is the best policy**.

For example, let the reference give 0.7 to a lazy answer with reward 0, and 0.3 to a right answer with reward 1. With $\beta$ = 0.5, we get $Z = 0.7 + 0.3\,e^2 = 2.92$. So the best policy gives the right answer the probability $0.3\,e^2 / 2.92 = 0.76$.

### Exercise: the best policy

Imagine that each prompt has only a few possible completions. `reference_logps` and `rewards` have the shape `[prompts, completions]`. "logps" is short for **log-probabilities**, so the first argument holds $\log \pi_\text{ref}$.

Return $\log \pi^*$, in the same shape. `beta` can be as small as 0.001.
"""


# %% nbgrader={"solution": true, "grade_id": "optimal_policy"}
def optimal_policy(reference_logps, rewards, beta):
    ### BEGIN SOLUTION
    return (reference_logps + rewards / beta).log_softmax(dim=1)
    ### END SOLUTION


# %%
labkit.check("optimal_policy", optimal_policy)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Take the logarithm of the formula for $\pi^*$. What does the product become? Over which dimension is $Z$ a sum?

### Hint 2

With a small `beta`, the exponential overflows, so stay with logarithms. Add the scaled rewards to the reference's log-probabilities. Then subtract $\log Z$ for each prompt. Either `logsumexp` or `log_softmax` does that safely.

### Hint 3

In the example above, the two sums are log 0.7 + 0 = -0.357 and log 0.3 + 2 = 0.796. Their log-sum-exp is log 2.92 = 1.071. So the result is [-1.427, -0.274].

### Why the answer works

$\pi^*$ is a softmax over the completions, with $\log\pi_\text{ref} + r/\beta$ as its logits. `log_softmax` subtracts the largest logit before it takes any exponential, so nothing overflows.
"""

# %% [markdown]
r"""
> **Predict.** We add a third completion to the example. It has the highest reward, 1.5, but the reference gives it only the probability 0.001. Which completion does the best policy prefer when $\beta$ is very large? And when $\beta$ is very small?
"""

# %%
if labkit.passed("optimal_policy"):
    reference_logps, rewards = torch.tensor([[0.699, 0.3, 0.001]]).log(), torch.tensor([[0, 1, 1.5]])
    betas = torch.logspace(-2, 1, 60).tolist()
    best = torch.cat([optimal_policy(reference_logps, rewards, beta) for beta in betas]).exp()
    curves = dict(zip(["lazy, reward 0", "right, reward 1", "strange, reward 1.5"], best.T.tolist(), strict=True))
    display(plots.lines(curves, x=betas, log="x", title="The best policy", xlabel="β", ylabel="probability"))

# %% [markdown]
r"""
With a large $\beta$, the best policy is the reference, which prefers the lazy answer. With a very small $\beta$, it takes the highest reward, however strange that completion is. If that reward was a mistake, the policy is now broken. A useful $\beta$ lies between the two.

## 4. The DPO loss

A real prompt has far too many completions to compute $Z$. DPO avoids $Z$ by using the formula for $\pi^*$ backwards. Take its logarithm, and solve for the reward:

$$r(y) = \beta \log\frac{\pi^*(y)}{\pi_\text{ref}(y)} + \beta \log Z$$

The term $\beta \log Z$ is the same for all the completions of one prompt. So it cancels in the margin, and the Bradley-Terry loss does not need it. What remains is called the **implicit reward** of a policy $\pi$:

$$\hat r(y) = \beta\,\big(\log\pi(y) - \log\pi_\text{ref}(y)\big)$$

A completion has a positive implicit reward if the policy makes it likelier than the reference does. Which policy is the best one for these rewards? Put $\hat r$ into step 2. Then $\pi_\text{ref}\, e^{\hat r/\beta}$ is just $\pi$, so $Z$ is 1, and the best policy is $\pi$ itself.

So one model plays both parts of RLHF. It defines a reward, and it is already the best policy for that reward. We only need to train the implicit reward with the Bradley-Terry loss. This is the **DPO loss**:

$$\text{loss} = -\log\sigma\big(\hat r(y_c) - \hat r(y_r)\big)$$

When the implicit rewards fit the judge's choices, the policy is the best policy for those rewards. No second stage is needed.

The loss needs $\log\pi(y)$ for a whole completion. A language model writes one token at a time, so the completion's probability is the product of its tokens' probabilities. Its log-probability is the *sum* of their log-probabilities.

![One row has a prompt, a completion and padding. The logits at each position predict the token at the next position. Only the predictions of the completion's tokens, including the end-of-sequence token, are summed.](figures/shift.png)

### Exercise: the log-probability of a completion

`logits` is a model's output for `ids`, and has the shape `[rows, tokens, vocabulary]`. `ids` and `mask` come from `as_batch`, and have the shape `[rows, tokens]`. The first token of a row is never part of the completion.

Return the log-probability of each row's completion, with the shape `[rows]`. Autograd must be able to pass through it.

On a GPU, the logits can be in bf16. A bf16 number has only about three significant digits, which is too few for a sum over many tokens. So compute everything in fp32, and return fp32.
"""


# %% nbgrader={"solution": true, "grade_id": "sequence_logps"}
def sequence_logps(logits, ids, mask):
    ### BEGIN SOLUTION
    all_logps = logits[:, :-1].float().log_softmax(dim=2)  # [rows, tokens - 1, vocabulary]
    token_logps = all_logps.gather(2, ids[:, 1:, None]).squeeze(2)  # [rows, tokens - 1]
    return (token_logps * mask[:, 1:]).sum(dim=1)
    ### END SOLUTION


# %%
labkit.check("sequence_logps", sequence_logps)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Which position's logits predict the token at position 5? So which of the three tensors loses its last position, and which lose their first?

### Hint 2

Cast the logits to fp32, and turn them into log-probabilities over the vocabulary. At each position but the last, pick the log-probability of the *next* token; `gather` does that.
Keep only the values whose next token is in the completion. Then add up each row.

### Hint 3

Take the ids [7, 2, 5, 1, 0] with the mask [False, False, True, True, False]. The result is the sum of two numbers: the log-probability of token 5 at position 1, and the log-probability of token 1 at position 2.
If those probabilities are 0.5 and 0.2, the result is log 0.1 = -2.30.

### Why the answer works

After the shift, each position's logits stand next to the token that they predict, and next to that token's mask. The prompt is masked because the model did not write it. The end-of-sequence token counts, because stopping there was the model's decision.
"""

# %% [markdown]
r"""
### Exercise: the DPO loss

The first four arguments are log-probabilities of completions, each with the shape `[pairs]`. Return three tensors of that shape:

1. The loss of each pair.
2. The implicit rewards of the chosen completions.
3. The implicit rewards of the rejected completions.

Trainers log the two rewards, because they show what the loss hides. As before, a margin can be exactly 0, or very large.
"""


# %% nbgrader={"solution": true, "grade_id": "dpo_loss"}
def dpo_loss(policy_chosen, policy_rejected, reference_chosen, reference_rejected, beta):
    ### BEGIN SOLUTION
    chosen_rewards = beta * (policy_chosen - reference_chosen)
    rejected_rewards = beta * (policy_rejected - reference_rejected)
    return bradley_terry_loss(chosen_rewards, rejected_rewards), chosen_rewards, rejected_rewards
    ### END SOLUTION


# %%
labkit.check("dpo_loss", dpo_loss)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Which two of the four arguments belong to the chosen completion? And which function that you have written turns two rewards into a loss?

### Hint 2

Compute each implicit reward as the policy's log-probability minus the reference's, multiplied by `beta`. Give both rewards to your Bradley-Terry loss. Do not detach them before that, because the gradient flows through them.

### Hint 3

Take `beta` = 0.5. The chosen completion has the log-probability -2 under the policy and -3 under the reference, so its reward is 0.5. The rejected one has -4 and -1, so its reward is -1.5. The margin is 2, and the loss is 0.127.

### Why the answer works

The implicit reward differs from the true reward only by $\beta\log Z$, which both completions share. So their margin is the true margin, and the Bradley-Terry loss applies without any change.
"""

# %% [markdown]
r"""
What does this loss do to the weights? The derivative of $-\log\sigma(m)$ is $-\sigma(-m)$. So a step of gradient descent moves the weights in the direction

$$\beta\;\sigma(-\text{margin})\;\big(\nabla\log\pi(y_c) - \nabla\log\pi(y_r)\big)$$

The step aims to make the chosen completion likelier, and the rejected one less likely. The factor $\sigma(-\text{margin})$ becomes small when a pair has a large margin, so training stops pushing on that pair. A larger $\beta$ reaches that margin sooner, and so keeps the policy nearer to the reference.

The function `pair_logps` puts all the chosen rows and all the rejected rows into one batch. So $n$ pairs need one forward pass with $2n$ rows.
"""


# %% tags=["setup"]
def pair_logps(model, pairs):
    """Return the log-probabilities of the chosen completions, and those of the rejected ones. Each is [pairs]."""
    rows = [(pair["prompt"], pair[side]) for side in ("chosen", "rejected") for pair in pairs]
    ids, mask = as_batch(rows)
    return sequence_logps(model(ids, use_cache=False).logits, ids, mask).chunk(2)


# %% [markdown]
r"""
Now we train. The policy starts as a copy of the SFT model, and the SFT model is the reference. We also hold out 128 pairs, and follow how their log-probabilities change. (The option `sft_weight` is for section 5.)

> **Predict.** What is the loss in the very first step? You need no computer for this.
"""

# %%
def train_with_dpo(pairs, beta, lr, sft_weight=0.0):
    """Return the policy, the losses, and how far the held-out pairs' log-probabilities have moved."""
    pairs, order = [tokenized(pair) for pair in pairs], random.Random(0)
    held_out, training = pairs[:128], pairs[128:]
    policy = copy.deepcopy(sft_model)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=lr)
    curve, moved = [], {"chosen": [], "rejected": []}

    @torch.no_grad()
    def measure():
        for side, now, before in zip(moved, pair_logps(policy, held_out), pair_logps(sft_model, held_out), strict=True):
            moved[side].append((now - before).mean().item())

    measure()
    for step in range(1, 81):
        batch = order.sample(training, 32)
        with torch.no_grad():
            of_reference = pair_logps(sft_model, batch)
        chosen, rejected = pair_logps(policy, batch)
        losses, _, _ = dpo_loss(chosen, rejected, *of_reference, beta)
        sft_loss = -chosen.sum() / sum(len(pair["chosen"]) for pair in batch)
        (losses.mean() + sft_weight * sft_loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        curve.append(losses.mean().item())
        if step % 10 == 0:
            measure()
    return policy, curve, moved


def show_moves(curves, title):
    display(plots.lines(curves, x=range(0, 81, 10), title=title, ylabel="log π − log π_ref"))


has_dpo = labkit.passed("sequence_logps") and labkit.passed("dpo_loss")
if has_dpo:
    policy, curve, moved = train_with_dpo(PAIRS, beta=1.0, lr=1e-4)
    print(f"loss: {curve[0]:.3f} in the first step, and {curve[-1]:.3f} in the last")
    print(f"held-out accuracy: {accuracy(sft_model):.0%} before, and {accuracy(policy):.0%} after")
    show_moves(moved, "DPO with β = 1: the held-out pairs")

# %% [markdown]
r"""
The first loss is log 2 = 0.693. The policy still equals the reference, so every implicit reward is 0. Check this number at the start of every DPO run. If it differs clearly, the two models are not the same, or dropout is on.

The accuracy has risen a lot, although the model saw no completion that it had not written itself. The curves show changes of a logarithm. So +1 means that the chosen completions have become about 3 times as likely, and -2 means that the rejected ones have about a seventh of their old probability.

## 5. Two ways in which DPO goes wrong

### Both likelihoods fall

A completion's **likelihood** is the probability that the policy gives to it. The loss sees only the *margin*. So the loss also improves if the chosen completion becomes less likely, as long as the rejected one falls faster. The two completions of a pair are often similar, so a step that pushes one of them down also pushes the other down.

We now train harder, with a smaller $\beta$ and a higher learning rate. A second run does the same, but adds the ordinary SFT loss of the chosen completions.

> **Predict.** Without the SFT loss, does the probability of the *chosen* completions rise or fall?
"""

# %%
if has_dpo:
    curves = {}
    for name, sft_weight in {"DPO": 0.0, "DPO + SFT loss": 1.0}.items():
        policy, curve, moved = train_with_dpo(PAIRS, beta=0.03, lr=1e-3, sft_weight=sft_weight)
        print(f"{name}: the last DPO loss is {curve[-1]:.2f}, and the held-out accuracy is {accuracy(policy):.0%}")
        curves |= {f"{name}: {side}": values for side, values in moved.items()}
    show_moves(curves, "DPO with β = 0.03: the held-out pairs")

# %% [markdown]
r"""
It falls. With DPO alone, both curves are below 0, although the loss has improved. The probabilities of all completions add up to 1, so the lost probability has gone to completions that are in *no* pair. The loss says nothing about those, and here they are wrong answers.
This effect is called **likelihood displacement**.

So never judge a DPO run by its loss or its margin. Test what the model generates, and watch the chosen completions' implicit reward. **Divide that reward by $\beta$**, to get the change of the log-probability. With $\beta$ = 0.03, a reward of -0.3 looks harmless. But it means a change of -10, so the chosen completions have only 1/22,000 of their old probability.

There are two remedies. One is to add the SFT loss, which keeps the chosen completions likely. The other is to train more gently, with a larger $\beta$ *and* a lower learning rate, as in section 4. On this task, changing only one of those two settings is not enough.

### A bias for length

People and language models both tend to prefer the longer of two answers. Our next judge still cares most about the right order, which earns 3 points. But it also gives half a point for each exclamation mark.

> **Predict.** The chosen completions now have about 1.5 exclamation marks on average. How many will the trained policy write: fewer, about as many, or more?
"""

# %%
def mean_marks(texts):
    return sum(text.count("!") for text in texts) / len(texts)


if has_dpo:
    biased = judged_by(lambda prompt, text: 3 * is_right(prompt, text) + 0.5 * text.count("!"))
    same_length = [pair for pair in biased if len(pair["chosen"]) == len(pair["rejected"])]
    torch.manual_seed(0)
    marks = {
        "the SFT model": mean_marks(complete(sft_model, HELD_OUT)),
        "the rejected completions": mean_marks([pair["rejected"] for pair in biased]),
        "the chosen completions": mean_marks([pair["chosen"] for pair in biased]),
    }
    for name, pairs in {"after DPO": biased, "after DPO on pairs of equal length": same_length}.items():
        policy, _, _ = train_with_dpo(pairs, beta=0.5, lr=3e-4)
        marks[name] = mean_marks(complete(policy, HELD_OUT))
        print(f"{name}: {len(pairs):,} pairs, and a held-out accuracy of {accuracy(policy):.0%}")
    display(plots.bars(marks, title="A judge who likes long answers", xlabel="exclamation marks in a completion"))

# %% [markdown]
r"""
The policy writes far more marks than even the chosen completions have. SFT would only copy their length. DPO learns the *rule* that longer is better, and it follows that rule beyond the data. The same judge would even say that the new model is better.

So compare the lengths of the chosen and the rejected completions before you train, and report the length beside every score.

One remedy is to keep only the pairs whose two completions have about the same length. The last bar shows that this removes most of the growth. But it throws away most of the pairs, so the model also learns less about sorting. Another remedy is to subtract a penalty for each token from the judge's scores, before you choose the better completion.

## 6. What the reference model costs

DPO costs more than SFT in two ways. Each pair is two rows, so the activations double. And the reference model needs memory and a forward pass. It has no gradients and no optimizer state, but Qwen3-8B's weights alone take 16 GB in bf16. There are three ways to pay for it.

![Three ways to pay for the reference model. It can be sharded beside the policy. Its log-probabilities can be computed before training and stored in a table. Or the policy is a frozen base with a LoRA adapter, and the base alone is the reference.](figures/three_ways.png)

### Way 1: shard it

FSDP2 can shard a frozen model too. Remember from lab 05 how it works. Each call of `fully_shard` makes one *unit*, and a unit's weights are gathered together when its forward pass starts. So the largest unit decides the peak.

One detail is new. The outermost unit is called the *root*. By default, FSDP2 keeps the root's weights gathered after the forward pass, because the backward pass needs them at once. But a reference model never has a backward pass.

### Exercise: shard the reference

`model` is a Qwen3, and its layers are in `model.model.layers`. Shard it over `mesh` with FSDP2, prepare it for use as a reference model, and return it.

- Its weights must not train, and it must not use dropout.
- During a forward pass, only a few of its layers may be gathered at the same time.
- After a forward pass, a rank must hold only its own shards.
"""


# %% nbgrader={"solution": true, "grade_id": "shard_reference"}
def shard_reference(model, mesh):
    ### BEGIN SOLUTION
    model.requires_grad_(False)
    model.eval()
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    return model
    ### END SOLUTION


# %%
labkit.check("shard_reference", shard_reference)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Which modules must become units, so that one layer can be freed before the next is gathered? Which unit holds the embedding and the output head, and when is that unit freed?

### Hint 2

Freeze the weights, and put the model into evaluation mode. Call `fully_shard` on each layer, and last on the whole model. The option `reshard_after_forward` decides whether a unit frees its gathered weights when its forward pass ends.

### Hint 3

A model with 8 layers needs 9 calls. For the layers, the default of `reshard_after_forward` is already right. For the last call, which makes the root, you must set it to `True` yourself.

### Why the answer works

Each layer is gathered just before it runs, and is freed just after. The root would wait for a backward pass that never comes, so we tell it to free its weights as well. Evaluation mode turns dropout off, so the same row always gets the same log-probability.
"""

# %% [markdown]
r"""
TRL's trainers shard the reference with their function `prepare_fsdp`. In TRL 1.20, that function calls `fully_shard` only once, on the whole model. The next cell measures one forward pass with TRL's function and with yours, on four ranks.

> **Predict.** Each rank stores a quarter of the weights. With TRL's function, is a rank's peak below or above the size of the whole model?
"""

# %%
from types import SimpleNamespace

from trl.models.utils import prepare_fsdp


def shard_as_trl_does(model, mesh):
    """TRL's function reads a few settings from accelerate. These are the ones that our FSDP2 configs give it."""
    plugin = SimpleNamespace(fsdp_version=2, reshard_after_forward=True, cpu_offload=None, mixed_precision_policy=None, ignored_modules=None)
    torch._C._get_accelerator = lambda: torch.device("cpu")  # TRL passes no mesh, so FSDP2 would look for a GPU
    accelerator = SimpleNamespace(state=SimpleNamespace(fsdp_plugin=plugin), device="cpu", torch_device_mesh=None)
    return prepare_fsdp(model, accelerator)


def reference_memory(rank, world_size, model, shard):
    model = shard(model, dist.init_device_mesh("cpu", (world_size,)))
    with torch.no_grad(), labkit.MemoryTracker(model) as tracker:
        shards = tracker.current
        model(torch.ones(2, 16, dtype=torch.long), use_cache=False)
    return {"its shards": shards / 1e6, "more at the peak": (tracker.peak - shards) / 1e6}


deep_model = labkit.tiny_model("tiny", num_hidden_layers=16, hidden_size=128, intermediate_size=512)
ways = {"TRL: one unit": shard_as_trl_does}
if labkit.passed("shard_reference"):
    ways["yours: a unit for each layer"] = shard_reference
rows = {name: labkit.spawn(reference_memory, deep_model, shard, world_size=4)[0] for name, shard in ways.items()}
whole = labkit.bytes_in(deep_model) / 1e6
plots.bars(rows, limit=whole, limit_label="the whole model", title="Measured: a reference on 4 ranks", xlabel="MB on one rank")

# %% [markdown]
r"""
It is far above. FSDP2 gathers a unit into one buffer, and then copies each weight out of that buffer. So with a single unit, a rank holds *two* whole copies beside its own shards. Our model is small, so that is only some megabytes. But Qwen3-8B in bf16 has 16.4 GB of weights, so the two copies take about 33 GB, however many GPUs you have.
This is a common reason why a DPO run does not fit on GPUs where SFT did.

### Way 2: precompute it

The reference never changes, and the pairs never change. So we can compute the reference's log-probabilities once, before the training starts. Then we free the reference, and keep only two numbers for each pair.

The ranks should share this work, and that has a trap. A forward pass of a sharded model is a series of all-gathers, so **every rank must make the same number of forward passes**. If one rank has run out of pairs and stops, the others wait for it for ever.
A rank with nothing left to do must run a dummy pair, and ignore the result.
"""

# %% tags=["setup"]
DUMMY = {"prompt": [2], "chosen": [1], "rejected": [1]}

# %% [markdown]
r"""
### Exercise: precompute the reference

`reference` is sharded with FSDP2 over all the ranks. Every rank is given the same list of tokenized `pairs`, which can have any length from 1 up.

On every rank, return an fp32 tensor with the shape `[pairs, 2]`. Its row `i` holds the reference's log-probabilities of the chosen and the rejected completion of `pairs[i]`.

- A forward pass may take at most `batch` pairs. Use `pair_logps`.
- Share the work, so that the ranks make as few forward passes as possible.
- Build no autograd graph. The reference's weights may not have been frozen.
"""


# %% nbgrader={"solution": true, "grade_id": "precompute_reference"}
def precompute_reference(reference, pairs, batch):
    rank, n = dist.get_rank(), dist.get_world_size()
    ### BEGIN SOLUTION
    table = torch.zeros(len(pairs), 2)
    for start in range(0, len(pairs), n * batch):
        first = start + rank * batch
        own = pairs[first : first + batch]
        with torch.no_grad():
            logps = torch.stack(pair_logps(reference, own or [DUMMY]), dim=1)
        table[first : first + batch] = logps[: len(own)]
    dist.all_reduce(table)  # Each row is zero on all the ranks but one.
    return table
    ### END SOLUTION


# %%
labkit.check("precompute_reference", precompute_reference)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

How many pairs do all the ranks together finish in one forward pass? How can each rank work out the number of passes without asking the others? And which collective joins results of different sizes most easily?

### Hint 2

Start with a table of zeros for all the pairs. Go through the list in rounds of `n * batch` pairs. In each round, a rank takes its own slice of that round, or the dummy if its slice is empty. It writes the results into the same rows of the table.
At the end, each row has been filled on exactly one rank, so a sum over the ranks completes the table.

### Hint 3

Take 5 pairs, 2 ranks and `batch` = 2.

| round | rank 0 | rank 1 |
| --- | --- | --- |
| 1 | pairs 0 and 1 | pairs 2 and 3 |
| 2 | pair 4 | the dummy |

### Why the answer works

The number of rounds depends only on numbers that all the ranks share, so their all-gathers stay in step. Each result goes to its pair's own row, so the order is right. Adding zeros changes nothing, which lets one all-reduce do the work of an uneven all-gather.
"""

# %% [markdown]
r"""
### Way 3: switch off the adapter

With LoRA, as in lab 06, the policy is a frozen base model plus a small adapter. If the base is the SFT model, then the base alone *is* the reference. PEFT can switch the adapter off for one forward pass, so the reference needs no memory of its own.
"""

# %%
from peft import LoraConfig, get_peft_model

ids = torch.tensor([tokenizer.encode("3142=1234")])
adapter = LoraConfig(target_modules="all-linear", init_lora_weights=False)  # random values, as if it had been trained
adapted = get_peft_model(copy.deepcopy(sft_model), adapter)
with torch.no_grad():
    wanted, switched_on = sft_model(ids).logits, adapted(ids).logits
    with adapted.disable_adapter():
        switched_off = adapted(ids).logits
print(f"largest difference from the SFT model's logits, with the adapter on:  {(switched_on - wanted).abs().max():.2f}")
print(f"largest difference from the SFT model's logits, with the adapter off: {(switched_off - wanted).abs().max():.2f}")

# %% [markdown]
r"""
Be careful if your SFT stage also used LoRA. Switching *that* adapter off gives the model from before SFT, which is the wrong reference. So merge the SFT adapter into the base first, and give DPO a new adapter.

The planner knows all three ways, as TRL does them. Here is Qwen3-8B on 8 GPUs, with two rows of 2,048 tokens on each GPU.
"""

# %%
setups = {
    "SFT": {"batch": 2},
    "DPO, sharded reference": {"objective": "dpo"},
    "DPO, precomputed": {"objective": "dpo", "reference": "precomputed"},
    "DPO with LoRA": {"objective": "dpo", "method": "lora"},
}
rows = {}
for name, options in setups.items():
    peak = labkit.plan("Qwen3-8B", gpus=8, strategy="fsdp2", **options).peak
    parts = {"reference's shards": peak.parts.get("reference", 0), "gathered weights": peak.parts["gathered"]}
    parts = {"the rest": sum(peak.parts.values()) - sum(parts.values()), **parts}
    rows[f"{name}\n(peak at: {peak.name})"] = {part: size / 1e9 for part, size in parts.items()}
plots.bars(rows, title="Planned: Qwen3-8B under FSDP2 on 8 GPUs", xlabel="peak GB on each GPU", digits=0)

# %% [markdown]
r"""
Each bar shows the moment at which that run needs the most memory, and those moments differ.

- **SFT** has its peak in the optimizer's step, when no weights are gathered.
- **With a sharded reference**, the peak is the reference's forward pass, with its two whole copies.
- **With a precomputed reference**, a DPO step needs no more memory than an SFT step. But TRL still gathers the reference whole while it precomputes, and that moment is now the peak. The policy is not yet on the GPU then, so the bar has almost nothing else. Your own two functions would avoid this peak.
- **With LoRA**, there is no second model, and only the adapter has gradients and optimizer state. So it is by far the cheapest.

Precomputing also saves time if you train for several epochs. But it works only if the completions are known in advance, and in lab 18 they are not.

## 7. One step on several ranks

Now put the pieces together. The step should give the gradient that one process would compute for all the pairs. Three things need care:

1. **A pair stays on one rank.** The loss is not a sum of one term for each row, because both rows are inside one sigmoid. So the ranks share out pairs, and never rows.
2. **Every pair has the same weight.** FSDP2 *averages* the ranks' gradients. If each rank takes the mean over its own pairs, a pair on a rank with few pairs counts for more. Lab 02 had the same problem with tokens.
3. **The ranks stay in step.** Both models are sharded, so every rank must make the same forward and backward passes, in the same order.

### Build: a DPO step that equals one process

`policy` and `reference` are both sharded with FSDP2 over all the ranks. `pairs` is a list of this rank's *own* tokenized pairs. The ranks can have different numbers of pairs. A rank can have none, but some rank has at least one.

- Compute the gradient of the mean DPO loss over the pairs of *all* the ranks, and leave it in the policy's `.grad`. Do not update the weights.
- Return that mean loss as a Python float. It is the same on every rank.
- A forward pass may take at most `batch` pairs. Run each backward pass before the policy's next forward pass, so that the activations do not pile up.
- The reference must get no gradient. Its weights may not have been frozen.

You can use any function above. Our answer has about 15 lines.
"""


# %% nbgrader={"solution": true, "grade_id": "dpo_backward"}
def dpo_backward(policy, reference, pairs, beta, batch):
    ### BEGIN SOLUTION
    count, most = torch.tensor(len(pairs)), torch.tensor(len(pairs))
    dist.all_reduce(count)
    dist.all_reduce(most, dist.ReduceOp.MAX)
    total = torch.zeros(())
    for start in range(0, most.item(), batch):
        own = pairs[start : start + batch]
        with torch.no_grad():
            of_reference = pair_logps(reference, own or [DUMMY])
        losses, _, _ = dpo_loss(*pair_logps(policy, own or [DUMMY]), *of_reference, beta)
        loss = losses[: len(own)].sum() / count  # The dummy's loss is left out, but its backward pass still runs.
        (dist.get_world_size() * loss).backward()  # FSDP averages, and we want the sum.
        total += loss.detach()
    dist.all_reduce(total)
    return total.item()
    ### END SOLUTION


# %%
labkit.check("dpo_backward", dpo_backward)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Which two numbers must a rank learn from the others before it starts? One decides what it divides by, and the other decides how many batches it runs. And how can a dummy pair take part in a backward pass without changing the gradient?

### Hint 2

All-reduce the number of pairs twice: once for the sum, and once for the maximum. Loop over as many batches as the fullest rank has. In each, run the reference without gradients, and then the policy. Use the dummy if you have no pairs left, and multiply its loss by 0.

Add up the batch's losses, and divide by the number of pairs on all the ranks. Multiply by the number of ranks before you call `backward`. Keep a running total without that last factor, and all-reduce it at the end.

### Hint 3

Take two ranks with 3 pairs and 1 pair, and `batch` = 2. Both ranks run two batches.

| batch | rank 0 calls backward on | rank 1 calls backward on |
| --- | --- | --- |
| 1 | 2 × (a + b) / 4 | 2 × d / 4 |
| 2 | 2 × c / 4 | 0 × the dummy's loss |

FSDP2 divides by 2, so each of the losses a, b, c and d gets the weight 1/4.

### Why the answer works

Each real pair's loss is divided by the total count, and the factor $n$ cancels FSDP2's average. A rank with no pairs left still runs both models and the backward pass, so it joins every all-gather and reduce-scatter. It adds only zeros to them.
"""

# %% [markdown]
r"""
The next cell runs your step on three ranks, which have 9, 3 and 0 pairs. It compares the result with one process. The control makes the mistake of point 2, on two ranks: each takes the mean over its own pairs.
"""

# %%
def gradient_on_ranks(rank, world_size, policy, reference, shares, step):
    mesh = dist.init_device_mesh("cpu", (world_size,))
    for module in [*policy.model.layers, policy, *reference.model.layers, reference]:
        fully_shard(module, mesh=mesh)
    step(policy, reference, shares[rank], 0.5, 4)
    return torch.cat([p.grad.full_tensor().flatten() for p in policy.parameters()])


def with_own_mean(policy, reference, pairs, beta, batch=None):
    with torch.no_grad():
        of_reference = pair_logps(reference, pairs)
    dpo_loss(*pair_logps(policy, pairs), *of_reference, beta)[0].mean().backward()


if has_dpo and labkit.passed("dpo_backward"):
    twelve = [tokenized(pair) for pair in PAIRS[:12]]
    alone = copy.deepcopy(policy)
    with_own_mean(alone, sft_model, twelve, 0.5)  # In one process, its own mean is the right mean.
    wanted = torch.cat([p.grad.flatten() for p in alone.parameters()])
    runs = {
        "yours, on 3 ranks": (dpo_backward, [twelve[:9], twelve[9:], []]),
        "control: each rank's own mean": (with_own_mean, [twelve[:9], twelve[9:]]),
    }
    gaps = {}
    for name, (step, shares) in runs.items():
        got = labkit.spawn(gradient_on_ranks, policy, sft_model, shares, step, world_size=len(shares))[0]
        gaps[name] = ((got - wanted).norm() / wanted.norm()).item()
    xlabel = "norm of the difference ÷ norm of one process's gradient"
    display(plots.differences(gaps, tolerance=1e-4, title="The gradient of a DPO step", xlabel=xlabel))

# %% [markdown]
r"""
Your gradient differs from one process's only by rounding. The control's gradient is far off, because each of its 3 pairs on rank 1 counts three times as much as each of its 9 pairs on rank 0. No error tells you so.

## 8. DPO with TRL

At work, you would use TRL's `DPOTrainer` with a `DPOConfig`. They are used like the `SFTTrainer` and the `SFTConfig` of lab 06. These things are different:

- Each row of the data has the columns `prompt`, `chosen` and `rejected`. TRL adds the end-of-sequence token.
- `per_device_train_batch_size` counts pairs.
- You pass no reference model. TRL loads a second copy of the model from the same folder.
- The config has the setting `beta`, whose default is 0.1.
- With `logging_first_step=True`, the log shows the first loss, which must be 0.693.

As in lab 06, CPU ranks need `use_cpu=True`, and a few lines that stop accelerate from falling back to DDP. Copy this function into your script:

```python
def allow_fsdp_on_cpus():
    # Call this after you make the config, and before you make the trainer. On GPUs it does nothing.
    if not torch.cuda.is_available() and os.environ.get("ACCELERATE_USE_FSDP") == "true":
        accelerate.PartialState().distributed_type = accelerate.DistributedType.MULTI_GPU
        torch._C._get_accelerator = lambda: torch.device("cpu")
```

### Exercise: a DPO script

Write `train_dpo.py`. It trains all the weights of the model in the folder `--model`, on the JSON Lines file `--data`.

- It takes `--steps` steps, with `--batch` pairs on each rank, the learning rate `--lr`, and `--beta`. Leave the optimizer, its schedule and the gradient clipping at their defaults.
- It loads the weights in fp32. It computes in bf16 on a GPU, and in fp32 on a CPU. (The check runs on CPUs, so it cannot test your choice for GPUs.)
- It saves the trained model in `--out`.
- It works in one process, and under `accelerate launch` with FSDP2.
"""

# %% nbgrader={"solution": true, "grade_id": "dpo_script"}
# %%writefile train_dpo.py
### BEGIN SOLUTION
import argparse
import os

import torch
from accelerate import DistributedType, PartialState
from datasets import load_dataset
from transformers import AutoModelForCausalLM
from trl import DPOConfig, DPOTrainer


def allow_fsdp_on_cpus():
    """Call this after you make the config, and before you make the trainer. On GPUs it does nothing."""
    if not on_gpu and os.environ.get("ACCELERATE_USE_FSDP") == "true":
        PartialState().distributed_type = DistributedType.MULTI_GPU
        torch._C._get_accelerator = lambda: torch.device("cpu")


parser = argparse.ArgumentParser()
for name, kind in {"model": str, "data": str, "out": str, "steps": int, "batch": int, "lr": float, "beta": float}.items():
    parser.add_argument(f"--{name}", type=kind, required=True)
args = parser.parse_args()
on_gpu = torch.cuda.is_available()

config = DPOConfig(
    output_dir=args.out,
    max_steps=args.steps,
    per_device_train_batch_size=args.batch,
    learning_rate=args.lr,
    beta=args.beta,
    bf16=on_gpu,
    use_cpu=not on_gpu,
    logging_steps=40,
    logging_first_step=True,
    save_strategy="no",
    disable_tqdm=True,
)
allow_fsdp_on_cpus()
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, use_kernels=False)
data = load_dataset("json", data_files=args.data, split="train")
trainer = DPOTrainer(model, args=config, train_dataset=data)
trainer.train()
trainer.save_model(args.out)
trainer.accelerator.wait_for_everyone()
trainer.accelerator.end_training()
### END SOLUTION

# %%
labkit.check("dpo_script", "train_dpo.py")

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Open your script of lab 06. Which of its lines are about LoRA or 4-bit weights, and so can go? Which one setting is new? The trainer's second argument is the reference model, so how must you pass the config?

### Hint 2

Read the options with `argparse`. Make the config, and call `allow_fsdp_on_cpus`. Load the model and the data. Make the trainer, and pass the config by the keyword `args`. Train, and save on every rank. Last, let the ranks wait for each other before they exit.

### Hint 3

| option | setting of `DPOConfig` |
| --- | --- |
| `--out` | `output_dir` |
| `--steps` | `max_steps` |
| `--batch` | `per_device_train_batch_size` |
| `--lr` | `learning_rate` |
| `--beta` | `beta` |

Also set `bf16` and `use_cpu` from `on_gpu`. `load_dataset` reads a local file if its first argument is `"json"`, and you ask for the split `"train"`.

### Why the answer works

The trainer does what your build does. It puts the chosen and the rejected rows into one batch, runs both models, and applies the DPO loss. It gives every rank the same number of pairs, so each rank's own mean is the right weight.
"""

# %% [markdown]
r"""
Now launch it on two ranks with FSDP2. The script starts from our SFT model, and trains on our pairs.
"""

# %%
RUNS = f"runs/lab17-{uuid.uuid4().hex[:6]}"
sft_model.save_pretrained(f"{RUNS}/sft")
tokenizer.save_pretrained(f"{RUNS}/sft")
with open(f"{RUNS}/pairs.jsonl", "w") as file:
    file.writelines(json.dumps(pair) + "\n" for pair in PAIRS)
configs.write("configs/lab17", processes=2, device=lab.device_for(2))
os.environ.update(RUNS=RUNS, **lab.variables_for(2))

# %% language="bash"
# grep -q NotImplementedError train_dpo.py && echo "This cell runs your script. Come back to it once that is written." && exit
# accelerate launch --config_file configs/lab17/fsdp2.yaml --fsdp_state_dict_type FULL_STATE_DICT train_dpo.py \
#     --model "$RUNS/sft" --data "$RUNS/pairs.jsonl" --out "$RUNS/dpo" --steps 80 --batch 16 --lr 2e-4 --beta 1

# %%
if os.path.exists(f"{RUNS}/dpo/config.json"):
    trained = AutoModelForCausalLM.from_pretrained(f"{RUNS}/dpo", dtype=torch.float32)
    rows = {"the SFT model": 100 * accuracy(sft_model), "after TRL's DPO, on 2 ranks": 100 * accuracy(trained)}
    display(plots.bars(rows, title="Held-out accuracy", xlabel="%", digits=0))

# %% [markdown]
r"""
You can now read TRL's log. `rewards/chosen` and `rewards/rejected` are the two implicit rewards, and `rewards/margins` is their difference. `rewards/accuracies` is the share of the pairs with a positive margin. It is not the accuracy of anything that the model generates.

## 9. Other kinds of feedback

Choose the method by the data that you have.

| you have | method | TRL's trainer | what it does |
| --- | --- | --- | --- |
| good completions | SFT | `SFTTrainer` | It copies them. Always start here. |
| pairs of a better and a worse completion | DPO | `DPOTrainer` | It raises the margin between the two implicit rewards. |
| single completions, each marked good or bad | KTO | `KTOTrainer` | It raises the implicit reward of the good ones, and lowers that of the bad ones. |
| pairs, and the need to score *new* completions | a reward model | `RewardTrainer` | It trains a model that gives one number, with your Bradley-Terry loss. |
| a program or a model that scores any completion | reinforcement learning | `GRPOTrainer` | It samples new completions in every step. This is lab 18. |

**KTO** (Kahneman-Tversky optimization) suits feedback such as a thumbs-up button, where no prompt has two answers. It has no second completion to compare with, so it compares each implicit reward with an estimate of the average implicit reward of the policy's own completions. It needs a reference model, just as DPO does.

DPO and KTO are **offline** methods: they learn only from a fixed set of completions. As the policy changes, those completions become less like what it writes, and its new mistakes are in no pair. A reward model can score the new completions too. That is why RLHF is still in use, although it is more expensive.

## On GPUs

Nothing in this lab has been run on GPUs. Your script needs no change for them. The next cell plans it for Qwen3-8B. "Fused loss" in the plan means that TRL never holds the logits of all the tokens at once, as lab 03 explains.
"""

# %%
labkit.plan("Qwen3-8B", objective="dpo", gpus=8, gpu="H100", strategy="fsdp2", batch=2)

# %% [markdown]
r"""
To launch that run on your own pairs:

```sh
labkit configs configs --processes 8
accelerate launch --config_file configs/fsdp2.yaml --fsdp_state_dict_type FULL_STATE_DICT train_dpo.py \
    --model Qwen/Qwen3-8B --data pairs.jsonl --out runs/dpo --steps 500 --batch 2 --lr 5e-7 --beta 0.1
```

- **Use a small learning rate.** For a full fine-tune with DPO, about 5e-7 is usual. That is far below the rate of SFT. Such small updates are lost in bf16 weights, and that is why the script loads the weights in fp32.
- **Set `max_length`.** TRL cuts rows at 1,024 tokens by default. If two completions differ only after the cut, their pair teaches nothing.
- **Choose how to pay for the reference.** `precompute_ref_log_probs=True` in the config is way 2. Passing a `peft_config` to the trainer is way 3.
- **Add the SFT loss** with `loss_type=["sigmoid", "sft"]`, if `rewards/chosen` divided by $\beta$ falls to several units below 0. "sigmoid" is TRL's name for the DPO loss.

## Review

Answer in a few sentences, or with a short calculation. Double-click the cell below each question to write in it.

**1.** In a run with $\beta$ = 0.1, TRL logs `rewards/chosen` = -2 and `rewards/rejected` = -5. What is the loss of such a pair? By what factor has the chosen completion's probability changed? Is the run going well, and what would you do next?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_falling_rewards"}
r"""
### BEGIN SOLUTION
The margin is 3, so the loss is -log σ(3) = 0.049, which looks very good. But the chosen completion's log-probability has changed by -2 / 0.1 = -20, so its probability is e^-20, or about 2e-9, times the reference's. The probability has moved to completions that are in no pair, and the loss cannot tell whether those are good. I would read and score what the model generates. If it is worse, I would add the SFT loss, or train again with both a larger β and a lower learning rate.
### END SOLUTION
"""

# %% [markdown]
r"""
**2.** A model with 32 billion parameters trains well with SFT under FSDP2, on 16 GPUs of 80 GB. With TRL's `DPOTrainer`, it runs out of memory in the first step. It also does so on 64 GPUs. Explain why, with a number. Name two remedies.
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_reference_memory"}
r"""
### BEGIN SOLUTION
TRL makes the whole reference one FSDP unit. In bf16 its weights take 64 GB, and FSDP2 holds them twice while it gathers them, which is 128 GB on every GPU. More GPUs shrink only the shards. One remedy is to shard the reference with one unit for each layer. Another is to train a LoRA adapter, and switch it off to get the reference. A third is to compute the reference's log-probabilities in a separate job, and store them with the data.
### END SOLUTION
"""

# %% [markdown]
r"""
**3.** A colleague uses the *mean* of the tokens' log-probabilities in place of their sum, "to be fair to long answers". Which step of the derivation no longer holds? A second colleague puts all the chosen rows on rank 0 and all the rejected rows on rank 1, and computes a loss on each rank alone. Why can that not give DPO's gradient?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_dpo_variants"}
r"""
### BEGIN SOLUTION
The implicit reward is β times the logarithm of a ratio of two probabilities of the whole completion, and that logarithm is the sum over the tokens. With the mean, the reward is divided by the length, so the trained policy is no longer the best policy of section 3. It is a different method, which can be useful, but it needs a much larger β. For the second colleague: each row's gradient is multiplied by σ(-margin), and the margin needs both rows of the pair. So the ranks would have to exchange their log-probabilities before the backward pass.
### END SOLUTION
"""

# %% [markdown]
r"""
## Remember

- The Bradley-Terry model turns a difference of two rewards into the probability of a preference.
- A policy's implicit reward is $\beta$ times its log-probability minus the reference's. DPO is the Bradley-Terry loss on those rewards, and its first loss is log 2.
- The loss sees only the margin. Watch the chosen completions' reward and the length, and test what the model generates.
- You can shard the reference layer by layer, precompute it, or switch off an adapter. TRL gathers a sharded reference whole.
- With sharded models, every rank must make the same passes, even a rank that has no data left.

## Read more

- Ouyang et al., [Training language models to follow instructions with human feedback](https://arxiv.org/abs/2203.02155), 2022. It describes RLHF with a reward model.
- Rafailov et al., [Direct Preference Optimization](https://arxiv.org/abs/2305.18290), 2023.
- Razin et al., [Unintentional Unalignment: Likelihood Displacement in Direct Preference Optimization](https://arxiv.org/abs/2410.08847), 2024.
- Park et al., [Disentangling Length from Quality in Direct Preference Optimization](https://arxiv.org/abs/2403.19159), 2024.
- Ethayarajh et al., [KTO: Model Alignment as Prospect Theoretic Optimization](https://arxiv.org/abs/2402.01306), 2024.
"""

# %% [markdown]
r"""
## Hand in

Save the notebook, and run `!labkit grade 17_preference_tuning.ipynb` in a new cell. It checks the saved file as your instructor
will, on new inputs. Then hand in that one file. It contains your script, in the `%%writefile` cell.

Next: [Lab 18 · Reinforcement learning](18_reinforcement_learning.ipynb).
"""
