# %% [markdown]
r"""
# Lab 07 · Mixture of experts

**How can a model have ten times the parameters, and do no more work for each token?**

It can if each token uses only some of the parameters. Many of the largest open models are built in this way, so sooner or later you will fine-tune one. In this lab you build the layer that makes it possible.
You see how its training can fail, and how to prevent that. Then you put LoRA adapters on such a model, without adding a billion parameters.

*You need:* labs 03 and 06. *It takes:* 3 hours of your time. The computer needs 2 minutes.
"""

# %% tags=["parameters"]
TIER = "cpu"

# %% tags=["setup"]
import math
import os
import uuid

import pandas as pd
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import labkit
from labkit import configs, plots

lab = labkit.start(TIER)

# %% [markdown]
r"""
## 1. The router

In an ordinary model, which is called **dense**, every parameter is used for every token. So a model with twice as many parameters costs twice as much to run.
Much of that work is wasted. For example, the weights that know French verbs do not help with a line of Python.

A **mixture of experts** (MoE) replaces each layer's one MLP with many MLPs, which are called **experts**. A small **router** chooses $k$ of the experts for each token, and only those $k$ run.
The attention block does not change. The router makes a new choice for every token in every layer. Nobody tells the experts what to specialise in: they learn that during training.

![A token goes to a router, which gives each of six experts a probability. Only the two likeliest experts run. Their outputs are weighted by 0.64 and 0.36 and added.](figures/router.png)

The next cell shows this block in a tiny Qwen3-MoE, which has eight experts. The experts are not separate modules. Their matrices are stacked into two 3-D tensors, and we say that the experts are **fused**.
"""

# %%
block = labkit.tiny_model("tiny-moe").model.layers[0].mlp
for name, p in block.named_parameters():
    print(f"{name:<22}{list(p.shape)}")

x = torch.randn(4, 64, generator=torch.Generator().manual_seed(0))
logits, weights, chosen = block.gate(x)  # transformers calls the router the gate
for token in range(len(x)):
    print(f"token {token}: experts {chosen[token].tolist()}, with weights {[round(w, 2) for w in weights[token].tolist()]}")

# %% [markdown]
r"""
The router is one matrix, with one row for each expert. It works in three steps:

1. It multiplies the token's vector by that matrix, which gives one score, or logit, for each expert. A softmax turns the scores into probabilities $p_e$.
2. It chooses the $k$ experts with the highest probabilities. This is called *top-k routing*.
3. It divides those $k$ probabilities by their sum, which gives weights $w_e$ that add up to 1.

The block's output is the weighted sum of the chosen experts' outputs:

$$y = \sum_{e \,\in\, \text{top } k} w_e \cdot \text{expert}_e(x) \qquad w_e = \frac{p_e}{\sum_{\text{top } k} p}$$

Qwen3-30B-A3B has 128 experts in each layer, and $k = 8$. So each token uses one sixteenth of the experts.

> **Predict.** The choice itself has no gradient, because a very small change in a score does not change which experts are chosen. So which of the router's eight rows will get a gradient from token 0?
"""

# %%
(gradient,) = torch.autograd.grad(block(x[None, :1]).square().sum(), block.gate.weight)
sizes = gradient.norm(dim=1) / gradient.norm(dim=1).sum()
print("token 0 chose", chosen[0].tolist())
print("the share of the gradient in each row:", [round(size, 2) for size in sizes.tolist()])

# %% [markdown]
r"""
Only the rows of the two chosen experts get a gradient. The router learns only through the weights $w_e$. If one chosen expert's output lowers the loss more than the other's does, its score goes up.
An expert that was not chosen gets no gradient, even if it would have been the best one. This fact causes the problem of section 3.
"""

# %% [markdown]
r"""
### Exercise: top-k routing

`x` has the shape `[tokens, hidden]`, and `router` has the shape `[experts, hidden]`. Return two tensors of the shape `[tokens, k]`: first the weights $w_e$, and then the numbers of the chosen experts.
In each row, put the expert with the highest probability first. The gradient of the weights must reach both `router` and `x`.
"""


# %% nbgrader={"solution": true, "grade_id": "route"}
def route(x, router, k):
    ### BEGIN SOLUTION
    weights, chosen = (x @ router.T).softmax(dim=-1).topk(k, dim=-1)
    return weights / weights.sum(dim=-1, keepdim=True), chosen
    ### END SOLUTION


# %%
labkit.check("route", route)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Follow the three steps above. Along which dimension must the softmax run, so that each *token's* probabilities add up to 1?

### Hint 2

Multiply the tokens by the transposed router, and take the softmax over the experts. The tensor method `topk` returns the largest values and their indices, already sorted. Divide each row of those values by its own sum.

### Hint 3

One token has the probabilities [0.1, 0.5, 0.1, 0.3], and $k$ is 2. The largest values are [0.5, 0.3], at the indices [1, 3]. Their sum is 0.8, so the weights are [0.625, 0.375].
With `keepdim=True`, the sums keep the shape `[tokens, 1]`, so that each row is divided by its own sum.

### Why the answer works

`topk` passes the gradient on to the values that it selects, so the router learns through the weights. The indices are integers, and have no gradient. Dividing by the sum keeps the size of the block's output independent of how sure the router is.
"""

# %% [markdown]
r"""
## 2. The experts

How should we run the experts? There are three possible ways.

- We could loop over the tokens. That is very slow, because a GPU is fast only when it uses one weight for many rows at once.
- We could run every expert on every token. That is simple, but it saves no work.
- We can loop over the *experts*, and give each expert all its own tokens in one batch. This is the way to do it.

`torch.where` finds the tokens of one expert. It also tells you, for each of those tokens, which of its $k$ choices this expert was:
"""

# %%
expert = int(chosen[0, 0])
rows, slots = torch.where(chosen == expert)
print(f"expert {expert} gets tokens {rows.tolist()}, for which it was choice number {slots.tolist()}")

# %% [markdown]
r"""
### Exercise: the expert layer

`x` has the shape `[tokens, hidden]`. `weights` and `chosen` are the results of routing, each of the shape `[tokens, k]`. `gate_up` has the shape `[experts, 2 * inner, hidden]`, and `down` has the shape `[experts, hidden, inner]`.

Each expert `e` is an MLP like that of lab 03, with its gate and up matrices joined. Multiply the tokens by `gate_up[e].T`, and cut the result into two halves along its last dimension. The first half is `gate`, and the second is `up`.
The expert's output is then `(F.silu(gate) * up) @ down[e].T`.

Fill `out` with the weighted sum of each token's experts. Gradients must reach `x`, `weights`, `gate_up` and `down`. Each expert must compute only on its own tokens, and on all of them at once. Some experts may have no tokens.
"""


# %% nbgrader={"solution": true, "grade_id": "run_experts"}
def run_experts(x, weights, chosen, gate_up, down):
    out = torch.zeros_like(x)
    ### BEGIN SOLUTION
    for expert in range(len(gate_up)):
        rows, slots = torch.where(chosen == expert)
        gate, up = (x[rows] @ gate_up[expert].T).chunk(2, dim=-1)
        out[rows] += (F.silu(gate) * up) @ down[expert].T * weights[rows, slots, None]
    ### END SOLUTION
    return out


# %%
labkit.check("run_experts", run_experts)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

The cell above gave you `rows` and `slots` for one expert. Which of the two selects that expert's inputs? How do you use both together to find its weights? How many experts write to each row of `out`?

### Hint 2

Loop over the experts. Select the expert's rows of `x`, and run the MLP on them. Multiply each row of the result by that token's weight for this expert. Then *add* the result to the same rows of `out`, because other experts add to those rows too.

### Hint 3

Take `chosen` = [[2, 0], [1, 2]] and `weights` = [[0.6, 0.4], [0.7, 0.3]]. For expert 2, `rows` is [0, 1] and `slots` is [0, 1]. Indexing the weights with both gives [0.6, 0.3].
Give those a second dimension of size 1, so that each one multiplies a whole row. For an expert with no tokens, `rows` is empty, and the same code still works.

### Why the answer works

Each expert makes two matrix products, on only its own tokens, so the work is that of $k$ experts for each token. A token chooses an expert at most once, so `rows` has no repeats, and an indexed `+=` is safe.
"""

# %% [markdown]
r"""
Lab 03 said that the work depends only on the active parameters. Now we can measure that. We give transformers' block more and more experts, and count its parameters and its arithmetic.
"""

# %%
measured = {}
for experts in [2, 8, 32, 128]:
    layer = labkit.tiny_model("tiny-moe", num_experts=experts, experts_implementation="eager").model.layers[0].mlp
    with FlopCounterMode(display=False) as counter:
        layer(torch.randn(1, 256, 64))
    measured[f"{experts} experts"] = {
        "parameters": sum(p.numel() for p in layer.parameters()),
        "parameters used by a token": counter.get_total_flops() // 256 // 2,  # a multiplication and an addition for each
    }
pd.DataFrame(measured).T

# %% [markdown]
r"""
The last block has 64 times as many parameters as the first. But each token still uses two experts, so only the router's small part of the work has grown.
"""

# %% [markdown]
r"""
## 3. Collapse

An expert that is chosen gets trained. That makes it better, so the router chooses it more often. The other experts get no tokens, so they never improve. In the end, a few experts can get all the tokens.
The model then works like a small dense model, and its other experts only take up memory. This is called **router collapse**.

The usual protection is a second loss, called the *load-balancing loss* or *auxiliary loss*. We multiply it by a small factor, and add it to the real loss. With $E$ experts, it is

$$L_\text{balance} = E \sum_e f_e \, P_e$$

- $f_e$ is the share of the tokens that chose expert $e$. This is the expert's *load*.
- $P_e$ is the router's probability for expert $e$, averaged over the tokens.

We want all the $f_e$ to be equal. But $f_e$ is a count, so it has no gradient, and only $P_e$ has one. The gradient of the loss with respect to $P_e$ is $E f_e$. So the more tokens an expert has, the more strongly its probability is pushed down.

When the load is even, each $f_e$ is $k/E$ and each $P_e$ is $1/E$, so the loss is $k$. When $k$ experts get all the tokens, their $f_e$ is 1 and their $P_e$ add up to 1, so the loss is $E$.
"""

# %% [markdown]
r"""
### Exercise: the load-balancing loss

`logits` holds the router's scores, in the shape `[tokens, experts]`. Return $L_\text{balance}$, with its gradient. Each token chooses `k` experts, so the $f_e$ add up to `k`.
Compute $P_e$ from the softmax over *all* the experts, and not only over the chosen ones. Some experts may get no tokens.
"""


# %% nbgrader={"solution": true, "grade_id": "balance_loss"}
def balance_loss(logits, k):
    tokens, experts = logits.shape
    ### BEGIN SOLUTION
    f = logits.topk(k, dim=-1).indices.flatten().bincount(minlength=experts) / tokens
    p = logits.softmax(dim=-1).mean(dim=0)
    return experts * (f * p).sum()
    ### END SOLUTION


# %%
labkit.check("balance_loss", balance_loss)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Both $f$ and $P$ have one number for each expert. Which of them comes from the indices of the top $k$, and which from the softmax? What do you divide the counts by?

### Hint 2

Find each token's `k` chosen experts, and count how often each expert appears. Divide the counts by the number of tokens. For $P$, take the softmax of each row, and then the mean over the tokens. Multiply the two vectors element by element, add up, and multiply by the number of experts.

### Hint 3

Take two tokens, three experts and `k` = 1, with the probabilities [0.6, 0.3, 0.1] and [0.8, 0.1, 0.1]. Both tokens choose expert 0, so $f$ = [1, 0, 0]. The mean is $P$ = [0.7, 0.2, 0.1].
The loss is 3 × 0.7 = 2.1. `torch.bincount` counts integers, and its argument `minlength` makes it include the experts that nobody chose.

### Why the answer works

The counts say which experts are overloaded, and the mean probabilities carry the gradient to the router. The factor $E$ makes the loss of an even load equal to $k$, for any number of experts, so one factor suits models of all sizes.
"""

# %% [markdown]
r"""
Does an even load make a model *better*? It does only if the task needs many experts, so we make up a task that does. Each token belongs to one of eight topics, and each topic has its own rule. One expert is too small to learn all the rules.
All the tokens also share one common component, as the hidden states of a real model do. We train the same block three times, with three different factors on the load-balancing loss.

> **Predict.** The factors are 0, 0.01 and 3. Put the three runs in the order of their final loss on the *task*.
"""

# %%
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func


def train_block(factor, steps=400):
    torch.manual_seed(0)
    topics, common = torch.randn(8, 64) / 2, torch.randn(64)
    rules = torch.randn(8, 64, 4) @ torch.randn(8, 4, 64) / 16  # [topic, hidden, hidden]
    block = labkit.tiny_model("tiny-moe", moe_intermediate_size=8).model.layers[0].mlp
    optimizer = torch.optim.Adam(block.parameters(), lr=1e-2)
    losses, loads = [], []
    for _ in range(steps):
        topic, content = torch.randint(8, (256,)), torch.randn(256, 64) / 2
        x, target = common + topics[topic] + content, (content[:, None] @ rules[topic])[:, 0]
        logits, weights, chosen = block.gate(x)
        loss = F.mse_loss(block.experts(x, chosen, weights), target)
        optimizer.zero_grad()
        (loss + factor * load_balancing_loss_func((logits,), num_experts=8, top_k=2)).backward()
        optimizer.step()
        losses.append(loss.item())
        loads.append(100 * chosen.flatten().bincount(minlength=8) / chosen.numel())
    return losses, torch.stack(loads).T


runs = {f"factor {factor}": train_block(factor) for factor in [0, 0.01, 3]}
for name, (losses, loads) in runs.items():
    print(f"{name:<12} task loss {sum(losses[-20:]) / 20:.3f}, with {(loads[:, -1] > 2).sum()} of 8 experts in use")
display(plots.heatmap({name: loads for name, (_, loads) in runs.items()}, title="Who does the work", xlabel="step", ylabel="expert", unit="% of the work"))
plots.lines({name: losses for name, (losses, _) in runs.items()}, log="y", title="The task's loss, without the balancing term", ylabel="loss")

# %% [markdown]
r"""
The small factor is the best, and the other two are both much worse.

- With the factor 0, the router collapses onto a few experts within a few steps. Those few cannot learn all eight rules.
- With 0.01, all the experts stay in use, and the task is learned much better.
- With 3, the load is even, but the load-balancing loss is now stronger than the task's loss. The router spreads the tokens evenly, and no longer sends each token to the expert that knows its topic.

So an even load is not the goal. It is only a way to keep all the experts useful. Real models use factors from 0.001 to 0.02.

A pretrained router is already balanced, and a short fine-tune seldom changes that. It may also be right for your data to use some experts more than others. So `labkit.sft` does not add this loss unless you pass `--router-aux-loss`.
"""

# %% [markdown]
r"""
## 4. Capacity

Even a balanced router is balanced only on average. In each batch, some expert gets more than its share of the tokens. You cannot know in advance which expert that is, or how many tokens it gets.
This causes two problems. You must keep enough memory for the worst case, and compilers make the fastest code when the tensors' shapes never change.

The classic solution gives every expert a fixed number of places for tokens, which is called its **capacity**. A token that arrives when the expert is full is **dropped**.

![Four experts each have three places. Twelve tokens queue for them. Two experts overflow and drop three tokens, while the other two leave three places empty.](figures/capacity.png)

An expert's fair share is the number of choices divided by the number of experts. The capacity is that share times a *capacity factor*, rounded up:

$$\text{capacity} = \left\lceil \text{capacity factor} \times \frac{\text{tokens} \times k}{E} \right\rceil$$

For example, Mixtral has 8 experts and $k = 2$. With 4,096 tokens, the fair share is 1,024. With a capacity factor of 1.25, each expert has 1,280 places.

A dropped token does not disappear from the model. Every block *adds* its output to the residual stream, so the token simply continues without that expert's contribution.

> **Predict.** The capacity factor is 1.25. What share of the choices is dropped with the balanced router of section 3? What share with the collapsed router?
"""

# %%
factors = [0.5, 1, 1.25, 1.5, 2, 3, 4]
dropped = {}
for name, run in {"balanced": "factor 0.01", "collapsed": "factor 0"}.items():
    loads = runs[run][1][:, -50:]  # [expert, step], in % of the choices; a fair share is 12.5
    dropped[name] = [(loads - 12.5 * factor).clamp(min=0).sum(dim=0).mean() for factor in factors]
plots.lines(dropped, x=factors, title="What a capacity costs", xlabel="capacity factor", ylabel="% of the choices dropped")

# %% [markdown]
r"""
The balanced router loses very few choices at a factor of 1.25. The collapsed router loses a large share, because a few experts get almost all the tokens. A larger factor drops fewer choices, but it wastes more computation on empty places.

Dropping has one more cost. Whether a token is dropped depends on the *other* tokens in the batch. So the model's output changes with the batch size and with the number of ranks.

The models in transformers are **dropless**, like your `run_experts`: they drop nothing, and accept shapes that change. You will mostly see a capacity in code for pretraining. If a model was trained without a capacity, do not use one to fine-tune it.
"""

# %% [markdown]
r"""
### Build: an MoE layer with fixed shapes

`x`, `router`, `gate_up`, `down` and `k` are as in your earlier exercises. Route the tokens, and run the experts with the capacity of the formula above. Return two things: the output, of the shape `[tokens, hidden]`, and the number of choices that were dropped.

- The places are given out in a fixed order. First come the *first* choices of all the tokens, in the order of the tokens. Then come all their second choices, and so on.
- A dropped choice adds nothing to the output. The token's other weights do not change.
- Write no loop over the experts or over the tokens. All the experts compute together, on one tensor of the shape `[experts, capacity, hidden]`. The experts may use at most three matrix products.
- Gradients must reach `x`, the router and the experts.

You can call your `route`. Our answer has about 25 lines.
"""


# %% nbgrader={"solution": true, "grade_id": "capacity_moe"}
def capacity_moe(x, router, gate_up, down, k, capacity_factor):
    ### BEGIN SOLUTION
    tokens, hidden = x.shape
    experts = len(router)
    capacity = math.ceil(capacity_factor * tokens * k / experts)
    weights, chosen = route(x, router, k)

    # One queue of all the choices, with every token's first before any token's second.
    expert = chosen.T.flatten()  # [k * tokens]
    weight = weights.T.flatten()
    token = torch.arange(tokens).repeat(k)

    wants = F.one_hot(expert, experts)  # [k * tokens, experts]
    place = (wants.cumsum(dim=0) * wants).sum(dim=1) - 1  # in its expert's own queue
    fits = place < capacity
    expert, weight, token, place = expert[fits], weight[fits], token[fits], place[fits]

    inputs = x.new_zeros(experts, capacity, hidden)
    inputs[expert, place] = x[token]
    gate, up = (inputs @ gate_up.mT).chunk(2, dim=-1)  # each [experts, capacity, inner]
    outputs = (F.silu(gate) * up) @ down.mT  # [experts, capacity, hidden]

    y = torch.zeros_like(x).index_add(0, token, outputs[expert, place] * weight[:, None])
    return y, int((~fits).sum())
    ### END SOLUTION


# %%
labkit.check("capacity_moe", capacity_moe)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Each choice needs two numbers to find its row in the tensor `[experts, capacity, hidden]`. One is its expert. What is the other, and how does it tell you whether the choice is dropped?

### Hint 2

Put all the choices into one long queue, in the order of the brief. A choice's *place* is the number of earlier choices in the queue that want the same expert. `F.one_hot` and `cumsum` compute all the places without a loop.
Keep the choices whose place is below the capacity. Write their tokens into a tensor of zeros, run all the experts with batched matrix products, read the results back, and add them to their tokens with their weights.

### Hint 3

Take three tokens with `chosen` = [[0, 1], [0, 1], [1, 0]], and a capacity of 2. Transpose `chosen` before you flatten it, so that the first choices come first:

| position in the queue | 0 | 1 | 2 | 3 | 4 | 5 |
| --- | --- | --- | --- | --- | --- | --- |
| token | 0 | 1 | 2 | 0 | 1 | 2 |
| expert | 0 | 0 | 1 | 1 | 1 | 0 |
| place | 0 | 1 | 0 | 1 | 2 | 2 |

The last two choices have the place 2, so they are dropped. The operator `@` multiplies each expert's rows by its own matrix when both tensors are 3-D, and `.mT` transposes the last two dimensions.
A token appears several times in the queue, so add the results with `index_add`. An indexed `+=` would keep only one of them.

### Why the answer works

The cumulative sum of the one-hot choices counts, for each choice, the earlier choices of the same expert. That count is its place. All the experts then have the same number of rows, so two batched products run them all.
The empty places hold zeros and are never read back. The indexing operations pass gradients, so no backward pass has to be written.
"""

# %%
if labkit.passed("capacity_moe"):
    x = torch.randn(256, 64, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        theirs = block(x[None])[0]
        for factor in [0.5, 1, 1.25, 4]:
            y, count = capacity_moe(x, block.gate.weight, block.experts.gate_up_proj, block.experts.down_proj, 2, factor)
            print(f"factor {factor:<4}  {count:>3} of 512 choices dropped, {(y - theirs).norm() / theirs.norm():4.0%} away from transformers' dropless block")

# %% [markdown]
r"""
## 5. LoRA on experts

> **Predict.** Adapters of rank 16 on all the linear layers of Qwen3-8B have 44 million parameters. How many parameters do adapters of rank 16 have on the experts of Qwen3-30B-A3B?
"""

# %%
on_experts = {"method": "lora", "lora_targets": "gate_proj,up_proj,down_proj", "expert_layout": "separate"}
counts = {
    "Qwen3-8B, rank 16 on everything": labkit.plan("Qwen3-8B", method="lora"),
    "Qwen3-30B-A3B, rank 16 on each expert": labkit.plan("Qwen3-30B-A3B", lora_rank=16, **on_experts),
    "Qwen3-30B-A3B, rank 1 on each expert": labkit.plan("Qwen3-30B-A3B", lora_rank=1, **on_experts),
}
plots.bars({name: plan.trainable_params / 1e6 for name, plan in counts.items()}, title="Adapter parameters", xlabel="millions", digits=0)

# %% [markdown]
r"""
They have 0.83 billion parameters, which need 13 GB of model states. The reason is that each of the 128 experts in each of the 48 layers gets its own adapters.

Such large adapters are not needed. Each expert sees only one token in sixteen, so it has much less data to learn from. So we divide the rank among all the experts. Their adapters together are then about as large as one adapter of the full rank, except that a rank cannot be less than 1.
"""

# %% [markdown]
r"""
### Exercise: the experts' rank and alpha

The model's other adapters have the LoRA rank `rank` and the constant `alpha`. Return the rank and the $\alpha$ for each expert's adapter. The experts' rank is `rank // experts`, but at least 1.
Choose their $\alpha$ so that their adapters have the same scale as the others. In lab 06, an adapter's scale was $\alpha / r$. The new $\alpha$ need not be a whole number.
"""


# %% nbgrader={"solution": true, "grade_id": "expert_adapter"}
def expert_adapter(rank, alpha, experts):
    ### BEGIN SOLUTION
    own = max(1, rank // experts)
    return own, alpha * own / rank
    ### END SOLUTION


# %%
labkit.check("expert_adapter", expert_adapter)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

If you make the rank eight times smaller and keep $\alpha$, what happens to the scale?

### Hint 2

Compute the experts' rank first, with its lower limit. Then choose $\alpha$ so that $\alpha$ divided by that rank equals the old scale. Use the rank that you really return, and not the number of experts.

### Hint 3

Take `rank` 16 and `alpha` 24, so that the scale is 1.5. With 8 experts, the new rank is 2, and the new $\alpha$ is 3. With 128 experts, 16 // 128 is 0, so the new rank is 1, and the new $\alpha$ is 1.5.

### Why the answer works

The scale is $\alpha / r$, so $\alpha$ must shrink by the same factor as the rank. Otherwise the experts' adapters would have a much stronger effect than the others, as if they had a higher learning rate.
"""

# %% [markdown]
r"""
There is one more difficulty. PEFT's option `target_modules` finds `nn.Linear` *modules* by their names. But fused experts are not modules. They are two 3-D parameters. For those, PEFT has a second option, `target_parameters`.
And each family of models has different names for those parameters.

We try three LoRA configs on two families of models. The loss would fall in all six runs, so it cannot tell us what was trained. Instead, we train for a few steps, merge the adapter, and measure how much each part of the model has changed.

The runs use Qwen3-MoE and Granite, which is IBM's family of MoE models.

> **Predict.** Which of the six runs will train the experts, and leave the router unchanged?
"""

# %%
import warnings

from peft import LoraConfig, get_peft_model

families = {"Qwen3": {}, "Granite": {"model_type": "granitemoe", "num_local_experts": 8}}
attention = ["q_proj", "k_proj", "v_proj", "o_proj"]
targets = {
    "all-linear": {"target_modules": "all-linear"},
    "mlp.experts.*": {"target_modules": attention, "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]},
    "experts.*": {"target_modules": attention, "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
}


def moved(changes, options):
    model = labkit.tiny_model("tiny-moe", **changes)
    before = {name: p.detach().clone() for name, p in model.named_parameters()}
    with warnings.catch_warnings(action="ignore"):  # as easy to miss as in a real log
        model = get_peft_model(model, LoraConfig(r=4, lora_alpha=8, **options))
    optimizer, ids = torch.optim.AdamW(model.parameters(), lr=2e-3), torch.arange(128).view(4, 32)
    for _ in range(5):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    after = dict(model.merge_and_unload().named_parameters())
    parts = {"attention": ["self_attn"], "router": [".gate.", "router"], "experts": ["experts"]}
    names = {part: [name for name in before if any(word in name for word in words)] for part, words in parts.items()}
    return [round(max(100 * ((after[name] - before[name]).norm() / before[name].norm()).item() for name in own)) for own in names.values()]


found = {f"{family}, {name}": moved(changes, options) for name, options in targets.items() for family, changes in families.items()}
plots.heatmap({"": list(found.values())}, rows=list(found), columns=["attention", "router", "experts"], title="Which weights has the adapter changed?", unit="change, % of the weights")

# %% [markdown]
r"""
Three runs do that: the two with `experts.*`, and Qwen3 with `mlp.experts.*`. The other three go wrong with no error:

- `all-linear` trains the experts *and* the router in Qwen3. Older versions of transformers stored Qwen3's experts and router as `nn.Linear` modules, and PEFT has a special rule that still treats them so. It has no such rule for Granite, so there it trains neither of them.
- `mlp.experts.*` matches nothing in Granite, whose block is not called `mlp`. So only the attention is trained.

So before every run, print the names of the trainable parameters. After the run, check that those weights have changed.

Why do we leave the router frozen? Each expert has learned to handle the kind of token that the router sends to it. Even a small change in the router can send tokens to experts that have never seen such tokens.
"""

# %% [markdown]
r"""
### Exercise: adapt the experts with TRL

Write `train_experts.py`. It has the same options as your script of lab 06, and it works in the same way, but it does not quantize the model.

- The four attention projections, `q_proj`, `k_proj`, `v_proj` and `o_proj`, get adapters of rank `--rank`. Their $\alpha$ is twice the rank. The router stays frozen.
- Both fused tensors of the experts also get adapters, with the rank and the $\alpha$ of the last exercise. `LoraConfig` has the options `rank_pattern` and `alpha_pattern` for that. Each is a dict, from the end of a parameter's name to the value for that parameter.
- The script works for Qwen3-MoE and for Granite, with any number of experts. The two configs have different keys for that number, so read it from the shape of a weight.
- Set `router_aux_loss_coef=0` in the `SFTConfig`. Otherwise TRL adds the load-balancing loss, computed on each rank's own tokens, and the result depends on the number of ranks.
"""

# %% nbgrader={"solution": true, "grade_id": "experts_script"}
# %%writefile train_experts.py
### BEGIN SOLUTION
import argparse
import os

import torch
from accelerate import DistributedType, PartialState
from datasets import load_dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

parser = argparse.ArgumentParser()
for name, kind in {"model": str, "data": str, "out": str, "steps": int, "batch": int, "lr": float, "rank": int}.items():
    parser.add_argument(f"--{name}", type=kind, required=True)
args = parser.parse_args()

on_gpu = torch.cuda.is_available()
config = SFTConfig(
    output_dir=args.out,
    max_steps=args.steps,
    per_device_train_batch_size=args.batch,
    learning_rate=args.lr,
    router_aux_loss_coef=0,
    bf16=on_gpu,
    use_cpu=not on_gpu,
    logging_steps=10,
    save_strategy="no",
    disable_tqdm=True,
)
if not on_gpu and os.environ.get("ACCELERATE_USE_FSDP") == "true":
    config.distributed_state.distributed_type = DistributedType.MULTI_GPU
    PartialState().distributed_type = DistributedType.MULTI_GPU
    torch._C._get_accelerator = lambda: torch.device("cpu")

model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16 if on_gpu else torch.float32, use_kernels=False)
fused = ["experts.gate_up_proj", "experts.down_proj"]
experts = next(len(p) for name, p in model.named_parameters() if name.endswith(fused[0]))
expert_rank = max(1, args.rank // experts)
adapter = LoraConfig(
    r=args.rank,
    lora_alpha=2 * args.rank,
    target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
    target_parameters=fused,
    rank_pattern=dict.fromkeys(fused, expert_rank),
    alpha_pattern=dict.fromkeys(fused, 2 * expert_rank),
    task_type="CAUSAL_LM",
)
data = load_dataset("json", data_files=args.data, split="train")

trainer = SFTTrainer(model, config, train_dataset=data, peft_config=adapter)
trainer.train()
trainer.save_model(args.out)
trainer.accelerator.wait_for_everyone()
trainer.accelerator.end_training()
### END SOLUTION

# %%
labkit.check("experts_script", "train_experts.py")

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Which of the three configs above worked for both families? In a fused tensor, which dimension counts the experts?

### Hint 2

Copy your script of lab 06. Remove the quantization and the step that makes the codes plain. After you have loaded the model, find one fused parameter by the end of its name, and read the number of experts from it.
Then change the `LoraConfig`: name the four attention modules and the two fused parameters, and add the two patterns.

### Hint 3

Take `--rank 12` and a model with 4 experts. The attention adapters get rank 12 and $\alpha$ 24. The experts get rank 3 and $\alpha$ 6. So `rank_pattern` has two entries with the value 3, and `alpha_pattern` has two entries with the value 6.
The keys of both dicts are the same two names that you give to `target_parameters`. Those names must not start with `mlp`.

### Why the answer works

PEFT matches the ends of names, so names that start at `experts` work in both families. Naming the attention modules keeps the router out. The two patterns lower the experts' rank and $\alpha$ together, so every adapter has the scale 2.
"""

# %%
labkit.save_tiny_task("task-moe", "tiny-moe")
configs.write("configs/lab07", processes=2, device=lab.device_for(2))
os.environ.update(RUNS=f"runs/lab07-{uuid.uuid4().hex[:6]}", **lab.variables_for(2))

# %% language="bash"
# grep -q NotImplementedError train_experts.py && echo "This cell runs your script. Come back to it once that is written." && exit
# accelerate launch --config_file configs/lab07/fsdp2.yaml --fsdp_state_dict_type FULL_STATE_DICT train_experts.py \
#     --model task-moe/model --data task-moe/chats.jsonl --out "$RUNS/mine" --steps 20 --batch 4 --lr 2e-3 --rank 16

# %% [markdown]
r"""
## On GPUs

The 4-bit library quantizes only `nn.Linear` modules, so it cannot quantize fused experts. QLoRA therefore saves almost no memory on such a model, and you must shard the model instead. In `labkit.sft`, the method of your script is called `moe-lora`.
"""

# %%
lab.at_scale("cluster", "Qwen3-30B-A3B", gpus=max(2, lab.gpus), gpu="80GB", strategy="fsdp2", method="moe-lora", batch=4)

# %% language="bash"
# eval "$LAUNCH"

# %% [markdown]
r"""
Think about what FSDP2 does in this run. For every layer it gathers all 128 experts, which take 1.2 GB, although each token uses only 8 of them. Would it be cheaper to
leave each expert on one rank, and to send the *tokens* to the experts? That is the subject of the next lab.
"""

# %% [markdown]
r"""
## Review

Answer in a few sentences, or with a short calculation. Double-click the cell below each question to write in it.

**1.** With $k = 1$, the formula of section 1 gives the one chosen expert a weight of exactly 1. What does the router then learn from the task's loss? How would you fix that?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_top_one"}
r"""
### BEGIN SOLUTION
Nothing. The weight is $p_e / p_e$, a constant, so no gradient reaches the router, and the choice has none either. Do not normalise: weigh the expert's output by $p_e$ itself, as the Switch Transformer does.
### END SOLUTION
"""

# %% [markdown]
r"""
**2.** A layer has 64 experts, $k = 4$ and a capacity factor of 1.25. It gets 8,192 tokens. What is the capacity? If 1,000 tokens choose the same expert, how many does that expert drop?
What is the smallest possible share of the experts' computation that is spent on empty places?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_capacity"}
r"""
### BEGIN SOLUTION
The fair share is 8,192 × 4 / 64 = 512, so the capacity is 640, and that expert drops 360. There are 1.25 places for each choice, so at least 0.25 / 1.25 = 20% of them are empty, and more when choices are dropped.
### END SOLUTION
"""

# %% [markdown]
r"""
**3.** Rank 0's batch holds only code, and rank 1's batch holds only French. The router spreads the code evenly over one half of the experts, and the French evenly over the other half. Is the load balanced?
Each rank computes the load-balancing loss on its own tokens. What does that loss do to this model?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_balance_ranks"}
r"""
### BEGIN SOLUTION
Over the global batch it is perfectly balanced. But each rank sees half of the experts idle, gets twice the least possible loss, and pushes its own tokens towards the other half. That works against the specialisation that we wanted. Averaging the counts $f_e$ over the ranks first would mend it.
### END SOLUTION
"""

# %% [markdown]
r"""
## Remember

- The router learns only through the weights of the experts that it has chosen.
- Without protection, the router can collapse onto a few experts. A small load-balancing loss prevents that, and a large one harms the task.
- A capacity gives fixed shapes. The price is that some tokens are dropped, and some places stay empty.
- Each expert needs its own adapter. So divide the LoRA rank among the experts, and lower $\alpha$ by the same factor.
- After a run, check that the weights that you meant to train have really changed.

## Read more

- Shazeer et al., [Outrageously Large Neural Networks](https://arxiv.org/abs/1701.06538), 2017.
- Fedus et al., [Switch Transformers](https://arxiv.org/abs/2101.03961), 2021: the load-balancing loss, and capacity.
- Jiang et al., [Mixtral of Experts](https://arxiv.org/abs/2401.04088), 2024.
"""

# %% [markdown]
r"""
## Hand in

Save the notebook, and run `!labkit grade 07_mixture_of_experts.ipynb` in a new cell. It checks the saved file as your instructor
will, on new inputs. Then hand in that one file. You need not hand in your scripts, because the notebook holds them in its `%%writefile` cells.

Next: [Lab 08 · Expert parallel](08_expert_parallel.ipynb).
"""
