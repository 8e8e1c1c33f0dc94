# %% [markdown]
r"""
# Lab 03 · Memory planner

**Will it fit? And if not, what is the cheapest thing to change?**

DDP needs the whole model on every card. A model of 8 billion parameters is a download of only 16 GB, but if you fine-tune all its weights, it does not fit on a card of 80 GB.
In this lab you find out where the memory goes. You need only arithmetic, so you can do it before you rent any GPUs. We compare that arithmetic with measurements from real GPUs,
and at the end you write a memory planner of your own.

*You need:* lab 02. *It takes:* 3 hours of your time. The computer needs under 1 minute.

In this course, GB always means $10^9$ bytes. The makers of GPUs count in GiB, which is $2^{30}$ bytes. So a card that is sold as "80 GB" really holds about 85 GB. The planner uses the real size when you name the card.
"""

# %% tags=["parameters"]
TIER = "cpu"

# %% tags=["setup"]
import statistics

import pandas as pd
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import labkit
from labkit import planner, plots
from labkit.widgets import MemoryPlanner

lab = labkit.start(TIER)

# %% [markdown]
r"""
## 1. What a parameter costs

> **Predict.** Lab 00 said that training holds 16 bytes for each parameter. A weight in `float32` (fp32) takes only 4 bytes. After a step of AdamW, what do the other 12 bytes hold?
"""

# %%
model = labkit.tiny_model("tiny")  # a real Qwen3, two layers deep
optimizer = torch.optim.AdamW(model.parameters())
tokens = torch.randint(512, (4, 256))
model(tokens, labels=tokens).loss.backward()
optimizer.step()

count = model.num_parameters()
held = {
    "weights": [p.detach() for p in model.parameters()],
    "gradients": [p.grad for p in model.parameters()],
    "AdamW's mean of the gradient": [state["exp_avg"] for state in optimizer.state.values()],
    "AdamW's mean of its square": [state["exp_avg_sq"] for state in optimizer.state.values()],
}
for name, tensors in held.items():
    print(f"{labkit.bytes_in(tensors) / count:.0f} bytes  {name}")

# %% [markdown]
r"""
The gradient takes 4 bytes. AdamW keeps two running means for each weight, one of its gradient and one of its squared gradient, and these take 8 bytes.
The weights, the gradients and the optimizer's state are together called the **model states**. They take 4 + 4 + 8 = 16 bytes for each parameter, whatever the batch size. For Qwen3-8B, that is 131 GB.

GPUs compute many times faster in the type `bfloat16` (bf16), which takes 2 bytes. A bf16 number can be as large or as small as an fp32 number, but it has fewer than three decimal digits of precision.

> **Predict.** Why do we not keep everything in bf16? A typical weight is 0.02. One step of fine-tuning moves it by about the learning rate, which is 0.00002. How far has a bf16 weight moved after 100 such steps?
"""

# %%
for dtype in [torch.float32, torch.bfloat16]:
    weight = torch.tensor(0.02, dtype=dtype)
    start = weight.item()
    for _ in range(100):
        weight += 2e-5
    print(f"{dtype!s:<15} moved by {weight.item() - start:.5f}")

# %% [markdown]
r"""
The bf16 weight has not moved at all. Near 0.02, the values that bf16 can store are 0.00012 apart. Each update is less than half of that gap, so each result is rounded back to the old value.
The small updates never get a chance to add up.

Rounding does little harm to a matrix product, because its many errors are in both directions and mostly cancel. But rounding destroys a sum of many small updates.
So **mixed precision** training does the matrix products in bf16, and keeps the weights that it updates in fp32:

![The master weights, AdamW's state and the gradients are kept in fp32. A bf16 copy of each weight is made for the forward and backward passes, and its gradient is widened to fp32 again.](figures/mixed_precision.png)

The fp32 weights are called the **master weights**. In PyTorch, you keep the model in fp32 and run it inside `torch.autocast`. Each matrix product then makes bf16 copies of its inputs, and computes with those copies.
"""

# %%
layer = nn.Linear(8, 8)
with torch.autocast("cpu", torch.bfloat16):
    output = layer(torch.randn(2, 8))
    loss = F.cross_entropy(output, torch.tensor([0, 1]))
loss.backward()

for name, tensor in {"weight": layer.weight, "its output": output, "the loss": loss, "its gradient": layer.weight.grad}.items():
    print(f"{name:<13}{tensor.dtype}")

# %% [markdown]
r"""
Mixed precision saves time. It also makes the intermediate results smaller, as section 4 shows. But it saves **no model state at all**, because the master weights and AdamW's means are still in fp32.
The libraries differ only in how they divide the 16 bytes. (DeepSpeed is Microsoft's training library, which you will use in lab 05.)

| | weights | gradients | optimizer | the bf16 copies of the weights |
| --- | --- | --- | --- | --- |
| PyTorch | 4 | 4 | 8, for the two means | are made in the forward pass, and freed when the backward pass has used them |
| DeepSpeed, and most papers | 2 | 2 | 12, for the master weights and the two means | are kept all the time |

You will see both ways of counting in labkit's planner. Its line for the model states counts as the papers do. Its list of the parts of a peak shows what the chosen library really holds.
"""

# %% [markdown]
r"""
## 2. Stop keeping copies

Under DDP, every rank holds all 16 bytes for each parameter, and all the ranks hold the *same* values. **ZeRO**, the zero redundancy optimizer, removes these copies by **sharding**.
To shard a tensor means that each of the $N$ ranks keeps only $1/N$ of it. That part is called the rank's shard.

ZeRO has three **stages**. Stage 1 shards the optimizer's state. Stage 2 also shards the gradients, and stage 3 also shards the weights. Plain DDP is called stage 0.
Lab 04 shows how training can work with sharded tensors. In this lab we only count the bytes.

![Four ranks at four stages. At stage 0 each holds all the weights, gradients and optimizer state. At stage 1 each holds a quarter of the optimizer state, at stage 2 also a quarter of the gradients, and at stage 3 a quarter of everything.](figures/stages.png)

PyTorch's own version of stage 3 is called **FSDP**, for fully sharded data parallel. In the planner, the current version of FSDP is the strategy `fsdp2`, and DeepSpeed's stages are `zero1`, `zero2` and `zero3`.
"""

# %% [markdown]
r"""
### Exercise: the four formulas

A model has `params` parameters, and trains on `gpus` GPUs at a ZeRO `stage` from 0 to 3. Return the bytes of model states on **one** GPU.
Count as the ZeRO paper does: 2 bytes for a weight, 2 for its gradient, and 12 for the optimizer.
"""


# %% nbgrader={"solution": true, "grade_id": "zero_bytes"}
def zero_bytes(params, gpus, stage):
    ### BEGIN SOLUTION
    optimizer = 12 / (gpus if stage >= 1 else 1)
    gradients = 2 / (gpus if stage >= 2 else 1)
    weights = 2 / (gpus if stage >= 3 else 1)
    return params * (weights + gradients + optimizer)
    ### END SOLUTION


# %%
labkit.check("zero_bytes", zero_bytes)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Look at the picture above. At each stage, which of the three parts does a rank hold whole, and which does it hold only a share of?

### Hint 2

Treat the three parts separately. Divide a part's bytes by the number of GPUs if the stage shards that part, and leave them as they are if it does not.
Remember that each stage also shards everything that the earlier stages shard. Add up the three parts, and multiply by the number of parameters.

### Hint 3

On 4 GPUs, the bytes for one parameter are:

| stage | weights | gradients | optimizer | total |
| --- | --- | --- | --- | --- |
| 0 | 2 | 2 | 12 | 16 |
| 1 | 2 | 2 | 3 | 7 |
| 2 | 2 | 0.5 | 3 | 5.5 |
| 3 | 0.5 | 0.5 | 3 | 4 |

### Why the answer works

Each stage divides one more part by the number of GPUs, and the largest part comes first. With many GPUs, stage 1 approaches 4 bytes for each parameter, stage 2 approaches 2, and stage 3 approaches 0.
"""

# %%
stages = {f"stage {stage}": labkit.plan("7.5B", gpus=64, strategy=name) for stage, name in enumerate(["ddp", "zero1", "zero2", "zero3"])}
plots.bars(
    {name: {part: size / 1e9 for part, size in plan.model_states.items()} for name, plan in stages.items()},
    title="7.5 billion parameters on 64 GPUs: the example in the ZeRO paper", xlabel="GB on each GPU",
)

# %% [markdown]
r"""
Stage 1 gives most of the saving, because the optimizer is the largest part. But at stage 1 every GPU still holds all the weights and gradients, and at stage 2 it still holds all the weights.
More GPUs cannot make those parts smaller. Only at stage 3 does the memory keep falling as you add GPUs.
"""

# %% [markdown]
r"""
## 3. Count the parameters

To use these formulas, you need the number of parameters. A transformer has three kinds of part:

1. The **embedding** turns each token into a vector of `hidden_size` values.
2. A stack of layers, which all have the same shapes, transforms those vectors.
3. The output **head** (`lm_head`) turns each final vector into one score for each token of the vocabulary. Such a score is called a **logit**.

The picture shows one layer of Qwen3-8B. The weight of a linear layer has the shape `[outputs, inputs]`.

![One transformer layer. Attention has a norm, three projections for queries, keys and values, the heads, and an output projection. The MLP has a norm, gate and up projections, their product, and a down projection.](figures/layer.png)

A layer has two **blocks**. In the **attention** block, each token collects information from other tokens. The block does this in `num_attention_heads` separate *attention heads*, which have nothing to do with the output head.
For each token, an attention head makes three vectors of `head_dim` values. The *query* says what the token is looking for, the *key* says what it offers, and the *value* is what it passes on to a token whose query matches its key.
Several attention heads share one key and one value, which is called *grouped-query attention*.
So the matrices for the keys and the values have only `num_key_value_heads` heads, and are smaller than the matrix for the queries.

Each block starts with a **norm**. That is a small layer which rescales each token's vector to a standard length, and has one weight for each value of the vector.
Qwen3 has two more norms, `q_norm` and `k_norm`, which the picture leaves out. They rescale each head's query and key.

The second block is the **MLP**. It works on each token separately, and it holds most of the parameters. Each block adds its result to its own input. This running sum, which passes through the whole model, is called the **residual stream**.

A model's `config.json` is a small file that fixes all these shapes. The next cell prints the tiny model's config, and the shapes of its weights.
"""

# %%
tiny_config = planner.config_of("tiny") | {"tie_word_embeddings": False}
print(tiny_config, "\n")
for name, p in model.named_parameters():
    if ".1." not in name:  # layer 1 is the same as layer 0
        print(f"{name:<50}{list(p.shape)}")
print(f"\n{model.num_parameters():,} parameters")

# %% [markdown]
r"""
### Exercise: a dense model

A model is called *dense* if every token uses all its weights. Return the exact number of parameters of a dense Qwen3 model. `config` is a dict with the same keys as `tiny_config`. Use only arithmetic, and do not build the model.

Some models **tie** the output head to the embedding, which means that both use one and the same matrix. The key `tie_word_embeddings` says whether they do.
Do not assume that `num_attention_heads` times `head_dim` equals `hidden_size`.
"""


# %% nbgrader={"solution": true, "grade_id": "count_dense"}
def count_dense(config):
    hidden, head_dim = config["hidden_size"], config["head_dim"]
    ### BEGIN SOLUTION
    attention = 2 * hidden * (config["num_attention_heads"] * head_dim + config["num_key_value_heads"] * head_dim)
    layer = attention + 3 * hidden * config["intermediate_size"] + 2 * hidden + 2 * head_dim
    ends = config["vocab_size"] * hidden * (1 if config["tie_word_embeddings"] else 2)
    return config["num_hidden_layers"] * layer + ends + hidden
    ### END SOLUTION


# %%
labkit.check("count_dense", count_dense)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Look at the list of weights that the cell above printed. Can you write each number in each shape with the keys of `tiny_config`? Which weights appear in every layer, and which appear only once?

### Hint 2

Add up one layer first: four attention matrices, three MLP matrices, and four small norm vectors. Multiply that by the number of layers. Then add what stands outside the layers:
the embedding, the last norm, and the output head if it is not tied. Test your function on `tiny_config`, and compare it with the total that was printed above.

### Hint 3

| weight | its number of values |
| --- | --- |
| `q_proj` and `o_proj`, each | hidden size × attention heads × head size |
| `k_proj` and `v_proj`, each | hidden size × key-value heads × head size |
| `gate_proj`, `up_proj` and `down_proj`, each | hidden size × intermediate size |
| the norm before each of the two blocks, and the last norm, each | hidden size |
| `q_norm` and `k_norm`, each | head size |
| the embedding, and the output head, each | vocabulary × hidden size |

### Why the answer works

Qwen3's linear layers have no biases, so each one is a single matrix. The keys and the values use the smaller number of heads. The norms add very little, but an exact count needs them.
A tied output head adds nothing, because it is the embedding's matrix.
"""

# %% [markdown]
r"""
### Exercise: a mixture of experts

A **mixture of experts** (MoE) replaces each layer's one MLP with `num_experts` small MLPs, which are called experts. Each expert has the inner width
`moe_intermediate_size`. Each layer also has a **router**, which is one matrix of the shape `[num_experts, hidden_size]`. The router sends each token to
`num_experts_per_tok` of the experts. You will build such a layer in lab 07.

Return two numbers. The first is the **total** number of parameters. The second is the number of **active** parameters, which is the total without the experts that one token does not use.
The config still has an `intermediate_size`, but this model has no dense MLP. You can call your `count_dense`.
"""


# %% nbgrader={"solution": true, "grade_id": "count_moe"}
def count_moe(config):
    ### BEGIN SOLUTION
    hidden, layers, experts = config["hidden_size"], config["num_hidden_layers"], config["num_experts"]
    router, expert = experts * hidden, 3 * hidden * config["moe_intermediate_size"]
    total = count_dense(config | {"intermediate_size": 0}) + layers * (router + experts * expert)
    return total, total - layers * (experts - config["num_experts_per_tok"]) * expert
    ### END SOLUTION


# %%
labkit.check("count_moe", count_moe)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Which parts of the model are the same as in a dense model? Which config would make `count_dense` count only those parts?

### Hint 2

Call `count_dense` on a copy of the config in which the dense MLP has the width 0. Then add one router and all the experts for each layer. An expert has three matrices, like any MLP.
For the active count, subtract the experts that a token skips, in every layer.

### Hint 3

Take 2 layers, a hidden size of 10, and 8 experts of width 4, of which each token uses 2. One expert has 3 × 10 × 4 = 120 parameters, and a router has 80.
So the layers add 2 × (80 + 8 × 120) = 2,080 to the total. A token skips 6 experts in each layer, so the active count is 2 × 6 × 120 = 1,440 less than the total.

### Why the answer works

Attention, the norms, the embedding and the routers are used by every token, so they are in both counts. Only the experts are chosen, so only the skipped experts are subtracted.
"""

# %% [markdown]
r"""
Training costs about 6 arithmetic operations for each active parameter and each token. The forward pass takes 2 of them, and the backward pass takes 4.

> **Predict.** Qwen3-30B-A3B has 30 billion parameters, and 3 billion of them are active. Is it cheaper to train than Qwen3-8B?
"""

# %%
plans = {name: labkit.plan(name) for name in ["Qwen3-8B", "Qwen3-30B-A3B", "Qwen3-32B"]}
pd.DataFrame(
    {
        name: {
            "total parameters (billions)": plan.total_params / 1e9,
            "active parameters (billions)": plan.active_params / 1e9,
            "model states (GB)": plan.model_state_bytes / 1e9,
            "operations for a token (billions)": 6 * plan.active_params / 1e9,
        }
        for name, plan in plans.items()
    }
).round(1)

# %% [markdown]
r"""
It needs fewer than half the operations, but almost four times the memory. **The computation depends on the active parameters, and the memory depends on the total.**
Any token may choose any expert, so all the experts must be in memory all the time.
"""

# %% [markdown]
r"""
## 4. Activations

Many memory calculators count only the model states. But the backward pass also needs values from the forward pass. For example, in $y = Wx$, the gradient of $W$ is computed from $x$.
So autograd keeps $x$ until the backward pass has used it. Such kept values are called **activations**, and there are some for every token in every layer.
The next cell prints the shape of each tensor that autograd keeps.
"""

# %%
x, w = torch.randn(5, 3, requires_grad=True), torch.randn(3, 7, requires_grad=True)
with torch.autograd.graph.saved_tensors_hooks(lambda t: print("   keeps", list(t.shape)), lambda t: t):
    print("x @ w")
    h = x @ w
    print("x @ w, with w frozen")
    x @ w.detach()
    print("silu(h)")
    s = torch.nn.functional.silu(h)
    print("s * h")
    s * h

# %% [markdown]
r"""
An operation keeps the values that appear in its own derivative. For a product, the gradient of each factor is computed from the *other* factor. So `x @ w` keeps both.
When `w` is frozen, nobody needs the gradient of `w`, so `x` is not kept. SiLU, the MLP's nonlinear function, keeps its input.
"""

# %% [markdown]
r"""
### Exercise: what the MLP keeps

The MLP computes `down_proj(silu(gate_proj(x)) * up_proj(x))`. The input `x` has the shape `[tokens, hidden]`, and the values in the middle have the shape
`[tokens, inner]`. Each value takes `itemsize` bytes.

Return the number of bytes that the MLP keeps for the backward pass. Do not count the weights. If two operations keep the same tensor, count that tensor once.
If `trained` is false, the three weights are frozen, but `x` still needs its gradient. The check compares your number with a measurement of a real MLP.
"""


# %% nbgrader={"solution": true, "grade_id": "mlp_activation_bytes"}
def mlp_activation_bytes(tokens, hidden, inner, itemsize, trained):
    ### BEGIN SOLUTION
    values = 3 * inner  # gate, silu(gate) and up
    if trained:
        values += hidden + inner  # the inputs of the linear layers
    return tokens * values * itemsize
    ### END SOLUTION


# %%
labkit.check("mlp_activation_bytes", mlp_activation_bytes)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Write the MLP as five separate operations. For each one, which tensors appear in its derivative? Which of those tensors are needed only for the gradient of a weight?

### Hint 2

List the tensors: the input, the results of the gate and up projections, the result of SiLU, and the product. Then go through the operations, and mark each tensor that one of them keeps.
A linear layer keeps its input only if its weight is trained. Add up the widths of the marked tensors, and multiply by the tokens and the size of a value.

### Hint 3

| operation | what it keeps | when |
| --- | --- | --- |
| the gate and up projections | the input, which both share | only if trained |
| SiLU | the gate's result | always |
| the product | SiLU's result, and the up projection's result | always |
| the down projection | the product | only if trained |

With one token, `hidden` 2, `inner` 5 and `itemsize` 4, that is 88 bytes if trained, and 60 bytes if frozen.

### Why the answer works

SiLU and the product keep three tensors of the inner width, which the gradient needs to pass through them. The linear layers keep their inputs only for their weights' gradients.
So freezing the weights removes less than half of the MLP's activations.
"""

# %% [markdown]
r"""
Attention can need much more memory than the MLP. It computes a score for every pair of a query and a key. So each head makes a *square* matrix of tokens × tokens scores, and the softmax keeps that matrix for the backward pass.

![Plain attention keeps a whole square of scores for each head. Flash attention holds one tile of that square at a time, and keeps only one number for each query.](figures/attention.png)

**FlashAttention** gives the same result without storing the square. It computes one small tile of the square at a time, and keeps only one number for each query, which is the softmax's denominator.
In the backward pass, it computes the tiles again. PyTorch's function `scaled_dot_product_attention` (SDPA) works in this way, and transformers uses it by default.

> **Predict.** You double the length of the sequence. What happens to the memory of plain attention, and to the memory of FlashAttention?
"""


# %%
def plain_attention(q, k, v):
    return (q @ k.mT / q.shape[-1] ** 0.5).softmax(dim=-1) @ v


def kept_by(attention, length):
    q, k, v = (torch.randn(1, 2, length, 64, requires_grad=True) for _ in range(3))  # [batch, heads, tokens, head_dim]
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.detach()), lambda _: None):
        attention(q, k, v)
    return labkit.bytes_in(kept) / 1e6


lengths = [256, 512, 1024, 2048, 3072]
kinds = {"plain": plain_attention, "flash (SDPA)": F.scaled_dot_product_attention}
plots.lines(
    {name: [kept_by(attention, length) for length in lengths] for name, attention in kinds.items()},
    x=lengths, title="What two heads keep for backward", xlabel="tokens", ylabel="MB",
)

# %% [markdown]
r"""
Plain attention keeps about four times as much, because both sides of the square double. FlashAttention keeps twice as much.

Take Qwen3-8B with one sequence of 8,192 tokens, in bf16. One layer's squares would take 32 heads × 8,192² × 2 bytes = 4.3 GB, and there are 36 layers.
With FlashAttention, a layer's attention keeps only its queries, keys, values and output, which take 0.17 GB. The layer's MLP keeps 0.87 GB.
So in today's models, the MLP keeps much more than attention does. All these activations grow in proportion to **the number of tokens on a GPU**, which is the batch size times the sequence length.

Over 36 layers, those two parts still add up to 37 GB for the one sequence. The norms also keep their inputs in fp32, and with those the total is over 60 GB. The usual remedy is **activation checkpointing**, which is also called gradient checkpointing or recomputation:

![Four layers. Without checkpointing each keeps its input and everything inside it. With checkpointing each keeps only its input, and the inside of one layer at a time is made again.](figures/checkpointing.png)

The forward pass keeps only each layer's input, which takes 0.07 GB here. When the backward pass reaches a layer, it runs that layer's forward pass *again*, to get the other activations back.
So only one layer's activations exist at a time. The price is one more forward pass: 8 operations for each parameter and token instead of 6, which is a third more.
The next cell follows the memory through one real step, with and without activation checkpointing.
"""


# %%
def follow_a_step(checkpointing):
    model = labkit.tiny_model("tiny", num_hidden_layers=8).train()
    if checkpointing:
        model.activation_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    for _ in range(2):  # the first step creates the optimizer's state; we keep the second
        with labkit.MemoryTracker(model, optimizer) as tracker:
            output = model(tokens, labels=tokens, use_cache=False)
            output.loss.backward()
            del output
            optimizer.step()
            optimizer.zero_grad()
    return tracker


trackers = {"without checkpointing": follow_a_step(False), "with checkpointing": follow_a_step(True)}
plots.lines(
    {name: [size / 1e6 for size in tracker.history] for name, tracker in trackers.items()},
    title="One step: up through forward, down through backward, then the optimizer",
    xlabel="allocations and releases, in order", ylabel="MB",
)

# %% [markdown]
r"""
In the lower curve, each small spike is one layer whose forward pass runs again.

Notice that the different kinds of memory are not all large at the same time. The gradients are made while the activations are freed, and all the activations are gone before the optimizer starts.
The **peak** is the most memory that is in use at any one moment. So **to find the peak, take the maximum over the moments of a step. Do not add up all the parts.**

The planner computes the memory at each such moment from the model's config alone. The next cell compares its result with the step that we have just measured.
"""

# %%
config = planner.config_of("tiny") | {"num_hidden_layers": 8}
for name, tracker in trackers.items():
    plan = labkit.plan(config, batch=4, seq_len=256, precision="fp32", loss="full", checkpointing=name.startswith("with "))
    print(f"{name:<22} measured {tracker.peak / 1e6:5.1f} MB, planned {plan.peak_bytes / 1e6:5.1f} MB, at: {plan.peak.name}")

# %% [markdown]
r"""
## 5. Against real GPUs

In a real run, three more things can decide the peak.

- **The logits.** There is one logit for each token of the batch and each entry of the vocabulary. Each takes 2 bytes in bf16. The loss and its backward pass make three fp32 tensors of the same shape, so each logit takes 2 + 3 × 4 = 14 bytes in total.
  Qwen3's vocabulary has 152,000 entries, so the logits of 8,192 tokens take 17 GB. A **fused loss** computes the logits and the loss together, for a few tokens at a time, and so never holds all the logits.
- **Gathered layers and buckets.** Before a sharded layer can run, its weights must be all-gathered. And DDP's buckets are a second copy of all the gradients.
- **The optimizer's temporary tensors.** During its step, plain AdamW makes one more tensor for every weight. *Fused* AdamW does the whole update in one operation, and makes none.

The next cell compares the planner with 21 peaks that other people have measured, on A100 cards ([fms-acceleration](https://github.com/foundation-model-stack/fms-acceleration))
and on RTX 3090 cards ([fsdp_qlora](https://github.com/AnswerDotAI/fsdp_qlora)).
"""

# %%
runs = sorted(planner.published_runs(), key=lambda run: run[1])
measured = [peak / 1e9 for _, peak in runs]
estimates = {
    "the planner's peak": [plan.peak_bytes / 1e9 for plan, _ in runs],
    "model states alone": [plan.model_state_bytes / 1e9 for plan, _ in runs],
}
for name, values in estimates.items():
    errors = [abs(value / truth - 1) for value, truth in zip(values, measured, strict=True)]
    print(f"{name}: median error {statistics.median(errors):.1%}, worst {max(errors):.1%}")

plots.lines(
    {"a perfect estimate": measured, **estimates}, x=measured, dots=list(estimates),
    title="Predicted against measured on GPUs", xlabel="measured peak, GB", ylabel="predicted, GB",
)

# %% [markdown]
r"""
The lower dots count only the model states. They show that such a count can miss most of the peak.

The planner's error is small here, but treat it as you would treat a training loss. We knew these runs when we wrote the planner, so they are **not a held-out test**.
For a set-up that is unlike them, the error can be larger.

Those runs used other people's trainers. The command `labkit verify --gpu` measures the peaks of labkit's own trainer on real cards. The next cell lists those peaks, if anyone has measured them yet.
"""

# %%
labkit.show_gpu_figures("planner", layers="layers", planned_bytes="planned bytes", peak_bytes="measured bytes")

# %% [markdown]
r"""
## 6. Play

A card needs more memory than the peak, and the extra memory is called **headroom**. There are three reasons for it. CUDA itself takes about 1 GB. PyTorch keeps freed blocks of memory for later use,
and cannot always reuse them, which is called **fragmentation**. And the plan may be a few percent too low. So the planner gives one of three answers:

| the card has room for | the answer |
| --- | --- |
| the peak and all the headroom | it fits |
| the peak and CUDA's 1 GB, but not all the headroom | it is **uncertain**. The planner prints the command for a trial of three steps, which settles the question |
| less than that | it does not fit |

The planner knows four methods of training. You will build the last three in labs 06 and 07.

| method | what it does |
| --- | --- |
| `full` | trains all the weights |
| `lora` | freezes the model, which then takes 2 bytes for each parameter, and trains a small adapter |
| `qlora` | is LoRA with the frozen model stored in 4 bits, which is about half a byte for each parameter |
| `moe-lora` | is LoRA with adapters on the experts too |

It also has two strategies that you have not met. `hsdp` shards the model inside each group of GPUs, and every group holds its own copy. `fsdp1` is the older version of `fsdp2`.

Two things in the planner's chart may surprise you:

- The weights of `zero1` take half as much as those of `ddp`, although stage 1 does not shard the weights. The reason is in section 1's table. DeepSpeed's weights are in bf16, and its master weights are counted with the optimizer.
- `zero3` and `fsdp1` get much more headroom than `fsdp2`, although their peaks are close. Those two libraries reuse freed memory later than FSDP2 does. In published runs, they have reserved up to 60% more memory than their tensors need.

If you name a card, the planner also estimates the time, which is the subject of lab 12. For now, try these three experiments:

1. Choose `ddp`, and go from 1 GPU to 2. The peak *rises*. Which part is new? Then go from 2 GPUs to 64. Why does nothing more change?
2. Go back to `fsdp2`. Under *More settings*, set the loss to `full`, which turns the fused loss off. Then raise the length. At which moment of the step is the peak now?
3. Choose Qwen3-30B-A3B, and go from `lora` to `qlora`. Why does that save so little? The planner's notes say which weights stay in 16 bits.
"""

# %%
MemoryPlanner("Qwen3-8B", gpus=8, gpu="80GB")

# %% [markdown]
r"""
<details><summary>Open this when you have tried all three</summary>

1. The new part is DDP's buckets, which are a second copy of the gradients. One GPU has no all-reduce, so it needs no buckets. DDP shards nothing, so more GPUs do not change what each one holds.
2. The peak moves to the loss, where all the logits exist at the same time as all the activations.
3. Most of this model's parameters are in its experts, and the 4-bit library cannot store the experts' weights. Lab 07 explains why.

</details>
"""

# %% [markdown]
r"""
## 7. The price of sharding

Stage 3 needs the least memory, so why would you use any other stage? Because a rank must receive whatever it does not hold, and that takes time.

In lab 01 you found what each rank sends. In an all-gather or a reduce-scatter, it sends about the size of the whole tensor once. In an all-reduce, it sends about twice that size.
The table counts what each rank sends, where 1 means the size of the whole model.

| | for each micro-batch | once in a step |
| --- | --- | --- |
| `ddp`, with `no_sync` | | all-reduce the gradients: 2 |
| `zero1` | | reduce the gradients, and all-gather the new weights: 2 |
| `zero2` | reduce-scatter the gradients: 1 | all-gather the new weights: 1 |
| `zero3`, `fsdp2` | all-gather the weights for the forward pass, all-gather them again for the backward pass, and reduce-scatter the gradients: 3 | |
| `fsdp2` with `reshard=False` | all-gather the weights, and reduce-scatter the gradients: 2 | |

To **reshard** a layer means to free its gathered weights after its forward pass. With `reshard=False`, the weights stay until the backward pass. That saves one all-gather, but each GPU must then hold the whole model in bf16.

If the tensors are sent in bf16, the size of the model is 2 bytes for each parameter. DDP sends its gradients in fp32, so for DDP it is 4 bytes.

Look at the column for each micro-batch. Under DDP with `no_sync`, gradient accumulation adds no traffic. From stage 2 on, every micro-batch causes its own traffic. So at those stages, a few large micro-batches are cheaper than many small ones.

`labkit.plan` is the planner as a Python function, and it reports the traffic too. In a terminal, the command `labkit plan` does the same.
"""

# %%
labkit.plan("Qwen3-8B", gpus=8, gpu="80GB", seq_len=4096, strategy="ddp", batch=2, grad_accum=2, checkpointing=True)

# %% [markdown]
r"""
The next three exercises are puzzles. For each one, change the call in the cell above to the puzzle's model and cards, and try options until the plan meets the puzzle's limits. Then return your options as a dict.

- You may set `strategy`, `method`, `batch`, `grad_accum`, `checkpointing`, `reshard` and `optimizer`. The optimizer is `"adamw"` or `"adamw-fused"`. Activation checkpointing is on unless you turn it off.
- The check sets the model, the cards and the length. It also keeps mixed precision and the fused loss, and moves nothing to the CPU.
- The number of sequences in a step is the global batch of lab 00: GPUs × `batch` × `grad_accum`.
- The planner must answer "It fits". An uncertain plan does not pass.

A card that is sold as 24 GB really has 24 GiB, which is 25.8 GB. So plan the last two puzzles with `gpu="24GiB"`.
"""

# %% [markdown]
r"""
### Exercise: 8B in full on eight 80 GB cards

Fine-tune all the weights of Qwen3-8B, with 32 sequences of 4,096 tokens in each step. There is one point for each of three goals. First, the plan must fit.
Second, it must fit without activation checkpointing, which makes it faster. Third, each GPU must also send at most 80 GB in a step.
"""


# %% nbgrader={"solution": true, "grade_id": "budget_8b"}
def budget_8b():
    ### BEGIN SOLUTION
    return {"strategy": "zero2", "batch": 1, "grad_accum": 4, "checkpointing": False}
    ### END SOLUTION


# %%
labkit.check("budget_8b", budget_8b)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Without activation checkpointing, which setting decides how large the activations are? If you make that setting small, what happens to the number of micro-batches, and so to the traffic of each strategy?

### Hint 2

Turn activation checkpointing off, and use the smallest micro-batch. Then choose `grad_accum` to reach 32 sequences. Try the strategies in the order of section 7's table.
You want the first one that fits, because each later one sends more for every micro-batch.

### Hint 3

Eight GPUs with one sequence each need 4 micro-batches to make 32. The model takes 16.4 GB in bf16, and with 8 ranks each collective sends 7/8 of that, or 14.3 GB.
So the budget allows five such transfers. By the table, stage 3 needs 4 × 3 = 12 of them. How many do stage 1 and stage 2 need, and which of those two fits in memory?

### Why the answer works

With one sequence at a time, the activations fit without checkpointing. Stage 1 still holds too many model states. Stage 2 fits, and needs four reduce-scatters and one all-gather, which is about 72 GB.
Stage 3 also fits, but it sends more than twice as much.
"""

# %% [markdown]
r"""
### Exercise: 32B on two 24 GB cards

Train Qwen3-32B by any method, with 8 sequences of 2,048 tokens in each step. The plan must fit. The link between the two cards is slow, so for the second point, each card may send at most 20 GB in a step.
"""


# %% nbgrader={"solution": true, "grade_id": "budget_32b"}
def budget_32b():
    ### BEGIN SOLUTION
    return {"strategy": "fsdp2", "method": "qlora", "batch": 4}
    ### END SOLUTION


# %%
labkit.check("budget_32b", budget_32b)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

The two cards hold about 51 GB together. How many bytes can you afford for each of 32 billion parameters? Which method is that small?

### Hint 2

First choose the method that makes the frozen weights smallest. Then check whether one card has room for all those weights and a batch, or whether they must be sharded.
If they are sharded, every micro-batch gathers them again, so use as few micro-batches as the memory allows.

### Hint 3

In bf16 the weights take 66 GB, which is more than both cards together. In 4 bits they take about 19 GB, which leaves too little room on one card, but enough when they are sharded over two.
Each all-gather then makes a card send half of them. One micro-batch needs two all-gathers. How many micro-batches can a budget of 20 GB pay for, and how large must `batch` then be?

### Why the answer works

Only QLoRA makes the weights small enough, and they must still be sharded over the two cards. The sharded weights are gathered twice for each micro-batch, so the budget allows only one micro-batch.
With activation checkpointing, four sequences at a time fit.
"""

# %% [markdown]
r"""
### Exercise: 30B of experts on four 24 GB cards

Train Qwen3-30B-A3B with a method that also trains its experts, with 16 sequences of 2,048 tokens in each step. The plan must fit. For the second point, each card may send at most 200 GB in a step.
"""


# %% nbgrader={"solution": true, "grade_id": "budget_moe"}
def budget_moe():
    ### BEGIN SOLUTION
    return {"strategy": "fsdp2", "method": "moe-lora", "batch": 2, "grad_accum": 2}
    ### END SOLUTION


# %%
labkit.check("budget_moe", budget_moe)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Which of the four methods change the experts at all? Which of those can fit in 4 × 25.8 GB?

### Hint 2

Full training needs 16 bytes for each parameter, which is far too much. So choose the LoRA method that puts adapters on the experts, and shard the frozen weights.
Then look for a `batch` that is small enough to fit, and large enough that the traffic of all the micro-batches stays within the budget.

### Hint 3

The frozen weights take 61 GB in bf16, so each of the four cards holds about 15 GB. Each all-gather makes a card send 3/4 of 61 GB, or 46 GB, and a micro-batch needs two all-gathers.
Each card must take 4 sequences in a step. Work out the traffic for one, two and four micro-batches, and ask the planner which of those fit.

### Why the answer works

`moe-lora` is the only method that both trains the experts and fits. Its frozen weights must be sharded, and each micro-batch then costs about 92 GB of traffic. Two micro-batches of two sequences
stay within the budget, and fit in memory.
"""

# %% [markdown]
r"""
## 8. A planner of your own

One day you will meet a model that no planner knows, and you will have to work out its peak yourself. The next cell has such a model. It is a language model whose layers are only MLPs, and it trains in fp32.
`watch_step` trains it for two steps. It returns a tracker that has the `peak` and the `history` of the memory in the second step.
"""


# %%
def watch_step(tokens, vocabulary, hidden, inner, layers, checkpointing):
    embedding, head = nn.Embedding(vocabulary, hidden), nn.Linear(hidden, vocabulary, bias=False)
    shapes = [(hidden, inner), (hidden, inner), (inner, hidden)]
    blocks = nn.ModuleList(nn.ModuleList(nn.Linear(*shape, bias=False) for shape in shapes) for _ in range(layers))
    model = nn.ModuleList([embedding, blocks, head])
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)  # plain AdamW, as it runs on a GPU

    def mlp(x, gate, up, down):
        return x + down(F.silu(gate(x)) * up(x))

    def loss_of(ids):
        x = embedding(ids)
        for block in blocks:
            x = checkpoint(mlp, x, *block, use_reentrant=False) if checkpointing else mlp(x, *block)
        return F.cross_entropy(head(x), ids)

    for _ in range(2):
        with labkit.MemoryTracker(model, optimizer) as tracker:
            loss_of(torch.randint(vocabulary, (tokens,))).backward()
            optimizer.step()
            optimizer.zero_grad()
    return tracker


tracker = watch_step(tokens=512, vocabulary=1000, hidden=64, inner=256, layers=4, checkpointing=False)
plots.lines({"held": [size / 1e6 for size in tracker.history]}, title="One step of the model of MLPs", xlabel="allocations and releases, in order", ylabel="MB")

# %% [markdown]
r"""
### Build: predict the peak

Return the `peak` that `watch_step` measures, in bytes, with an error of at most 5%. Compute it from the six arguments by arithmetic, and make no tensors.
The check tries few tokens, many tokens, a large vocabulary and activation checkpointing. The peak is at a different moment of the step in different cases.

Work as you would with a real model. List the moments at which the peak could be, and the tensors that exist at each moment. If you are not sure what PyTorch holds, measure it.
Make one size much larger than the others, call `watch_step`, and divide the peak by that size. Our answer has about 25 lines.
"""


# %% nbgrader={"solution": true, "grade_id": "peak_bytes"}
def peak_bytes(tokens, vocabulary, hidden, inner, layers, checkpointing):
    ### BEGIN SOLUTION
    # Everything is counted in values, of 4 bytes each.
    head = vocabulary * hidden
    one_mlp = 3 * hidden * inner
    params = 2 * head + layers * one_mlp
    at_rest = 3 * params  # the weights, and AdamW's two means

    narrow, wide, logits = tokens * hidden, tokens * inner, tokens * vocabulary
    inside_mlp = 4 * wide  # gate, silu(gate), up, and their product
    kept_by_layer = narrow if checkpointing else narrow + inside_mlp
    activations = layers * kept_by_layer

    # One MLP in backward: its product's gradient takes the product's place, and gives rise to two more.
    busy_mlp = narrow + 2 * wide + (inside_mlp if checkpointing else 0)

    moments = {
        "the loss's backward": activations + narrow + 3 * logits,  # the log-softmax, its gradient, the logits' gradient
        "the last MLP's backward": activations + busy_mlp + head + one_mlp / 3,
        "the first MLP's backward": kept_by_layer + busy_mlp + params - head,
        "the optimizer's step": 2 * params,  # the gradients, and a temporary for each weight
    }
    return 4 * (at_rest + max(moments.values()))
    ### END SOLUTION


# %%
labkit.check("peak_bytes", peak_bytes)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Look at the chart above, and call `watch_step` with other sizes. At which places can the curve be highest? Which tensors exist during the whole step, and which exist only at one of those places?

### Hint 2

The weights and AdamW's two means exist all the time. Add to them the largest of three moments: the start of the backward pass, in the loss; the backward pass of the last MLP; and the optimizer's step.
While an operation runs backward, its incoming gradient and its outgoing gradients exist together, beside everything that is still kept. With activation checkpointing, a layer keeps only its input,
and the layer that is running backward has its inner tensors again.

### Hint 3

Count in values, and multiply by 4 bytes at the end. Write $P$ for the number of parameters, and $T$ for the tokens.

| what | about how many values |
| --- | --- |
| always there | $3P$ |
| what one layer keeps | $T \times$ `hidden`, and without checkpointing also four tensors of $T \times$ `inner` |
| in the loss's backward | what all the layers keep, and three tensors of $T \times$ `vocabulary` |
| in the last MLP's backward | what all the layers keep, and two more tensors of $T \times$ `inner`. With checkpointing, add that layer's four inner tensors |
| in the optimizer's step | the gradients and one temporary for each weight, which is $2P$, and no activations |

If you are still a few percent off, add the gradients that already exist at each moment, and one more tensor of $T \times$ `hidden`.

### Why the answer works

The peak is the memory that is always there, plus the largest of the moments. With few tokens, the optimizer's step is the largest. With a large vocabulary, the loss is the largest.
With many tokens, an MLP's backward pass is the largest. Adding the moments together would count tensors that never exist at the same time.
"""

# %%
if labkit.passed("peak_bytes"):
    sizes, counts = {"vocabulary": 500, "hidden": 128, "inner": 384, "layers": 8}, [16, 128, 256, 512, 768, 1024]
    curves = {}
    for name, checkpointing in {"without checkpointing": False, "with": True}.items():
        curves[f"{name}: yours"] = [peak_bytes(count, **sizes, checkpointing=checkpointing) / 1e6 for count in counts]
        curves[f"{name}: measured"] = [watch_step(count, **sizes, checkpointing=checkpointing).peak / 1e6 for count in counts]
    dots = [name for name in curves if name.endswith("measured")]
    display(plots.lines(curves, x=counts, dots=dots, title="Where a curve is flat, tokens cost no memory", xlabel="tokens", ylabel="peak, MB"))

# %% [markdown]
r"""
## On GPUs

The planner predicts the value of `torch.cuda.max_memory_allocated()`, which you can print in any script. Let the script run for **two** steps before you read it. AdamW creates its state only at the end of the first step,
which is why many runs get through one step and then run out of memory in the second.

The tool `nvidia-smi` shows a larger number, because PyTorch keeps freed memory for later use. That is normal.

For a second estimate, use `labkit plan --trace`. It runs the real model on fake tensors, which have shapes but no values. Also, each report of `labkit.sft` shows the planned peak beside the measured one.
"""

# %% [markdown]
r"""
## Review

Answer in a few sentences, or with a short calculation. Double-click the cell below each question to write in it.

**1.** You want to fine-tune all the weights of a model with 70 billion parameters. Your cards have 80 GB, and you keep 20 GB of each card free for everything but the model states.
Which ZeRO stages could do it, and how many cards would you need?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_seventy"}
r"""
### BEGIN SOLUTION
Stage 1 keeps 4 bytes a parameter on every card, 280 GB, and stage 2 keeps 2, 140 GB, so no number of cards helps either. Stage 3 spreads all 1,120 GB. At 60 GB a card that takes 19 cards,
so three nodes of eight.
### END SOLUTION
"""

# %% [markdown]
r"""
**2.** A colleague turns on mixed precision "to halve the memory", but the peak hardly changes. Give the reason. Then describe a run in which mixed precision would have lowered the peak.
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_mixed_memory"}
r"""
### BEGIN SOLUTION
Model states take 16 bytes a parameter either way, because the master weights and AdamW's means stay in fp32. Their peak must be set by the model states, for instance in the optimizer's step.
Mixed precision halves most activations, so it helps a run with many tokens on each GPU and no checkpointing.
### END SOLUTION
"""

# %% [markdown]
r"""
**3.** Run A runs out of memory in `optimizer.step()`. Run B runs out of memory in the loss, at the end of the forward pass. For each run, would it help to halve the batch? What else would you try?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_which_cure"}
r"""
### BEGIN SOLUTION
For A it will not: the activations are gone by then, and only model states and the optimizer's temporaries are left. Use fused AdamW, a higher stage, more GPUs, or LoRA. For B it will, since
activations and logits both grow with the tokens. A fused loss removes the logits at almost no cost, and checkpointing removes most activations for a third more compute.
### END SOLUTION
"""

# %% [markdown]
r"""
**4.** A model's weights take 16 GB in bf16, and its gradients are also sent in bf16. `grad_accum` is 8. About how much does each GPU send in one step under DDP with `no_sync`? How much under stage 3?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_accumulation"}
r"""
### BEGIN SOLUTION
DDP all-reduces once in a step: 2 × 16 = 32 GB. Stage 3 gathers twice and reduce-scatters once for every micro-batch: 8 × 3 × 16 = 384 GB, twelve times as much.
### END SOLUTION
"""

# %% [markdown]
r"""
## Remember

- The model states take 16 bytes for each parameter, with or without mixed precision. ZeRO stage 1 shards 12 of those bytes, stage 2 shards 14, and stage 3 shards all 16.
- Sharding does not make the activations smaller. Activation checkpointing, a smaller micro-batch and a fused loss do.
- The peak is the memory at the worst moment of a step. Find out which moment that is before you change any setting.
- For a mixture of experts, the computation depends on the active parameters, and the memory depends on the total.

## Read more

- Rajbhandari et al., [ZeRO: Memory Optimizations Toward Training Trillion Parameter Models](https://arxiv.org/abs/1910.02054), 2020.
- Micikevicius et al., [Mixed Precision Training](https://arxiv.org/abs/1710.03740), 2018.
- Chen et al., [Training Deep Nets with Sublinear Memory Cost](https://arxiv.org/abs/1604.06174), 2016.
- Dao et al., [FlashAttention](https://arxiv.org/abs/2205.14135), 2022.
"""

# %% [markdown]
r"""
## Hand in

Save the notebook, and run `!labkit grade 03_memory_planner.ipynb` in a new cell. It checks the saved file as your instructor
will, on new inputs. Then hand in that one file.

Next: [Lab 04 · ZeRO sharding](04_zero_sharding.ipynb), where you build all three stages.
"""
