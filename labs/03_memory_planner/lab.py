# %% [markdown]
r"""
# Lab 03 · Memory planner

**Will it fit? And if not, what is the cheapest thing to change?**

DDP needs the whole model on every card. An 8-billion-parameter model is a 16 GB download, and yet fully fine-tuning it overflows a card of 80 GB. You will find out
where the memory goes, with arithmetic that you can do before you rent anything, and hold it against real GPUs. At the end you write a planner of your own.

*You need:* lab 02. *It takes:* 3 hours, under 1 minute of them computing. GB always means $10^9$ bytes. Makers count in larger units, so a card that is sold as 80 GB holds about 85, which the planner knows once you name the card.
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

> **Predict.** Lab 00 said that training holds 16 bytes for each parameter. A weight in `float32` (fp32) takes only 4. After a step of AdamW, what are the other 12?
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
These are the **model states**: 4 + 4 + 8 = 16 bytes, whatever the batch. For Qwen3-8B that is 131 GB.

GPUs compute many times faster in `bfloat16` (bf16), which takes 2 bytes. It has the range of fp32, but under three decimal digits.

> **Predict.** Why not keep everything in bf16? A typical weight is 0.02, and a fine-tuning step moves it by about the learning rate, 0.00002. Where is it after 100 such steps?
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
Near 0.02, neighbouring bf16 values are 0.00012 apart. Each update is less than half of that gap, so each is rounded away, and they never get to add up.

Rounding does little harm to a matrix product, whose errors average out. It is fatal to a running sum. So **mixed precision** uses each type for what it is good at:

![The master weights, AdamW's state and the gradients are kept in fp32. A bf16 copy of each weight is made for the forward and backward passes, and its gradient is widened to fp32 again.](figures/mixed_precision.png)

The fp32 weights are called the **master weights**. In PyTorch, `torch.autocast` does the rest: inside it, each matrix product rounds its inputs to bf16 as it meets them.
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
So mixed precision saves time and, as we shall see, activations. It saves **no model state at all**. Libraries differ only in how they arrange the 16 bytes:

| | weights | gradients | optimizer | the bf16 weights are |
| --- | --- | --- | --- | --- |
| PyTorch | 4 | 4 | 8: two means | made in forward, and kept until backward has used them |
| DeepSpeed, another training library, and the papers | 2 | 2 | 12: master weights, and two means | kept all the time |

You will see both in labkit's planner. Its line for model states counts as the papers do. Where it breaks a peak down, it shows what the library really holds.
"""

# %% [markdown]
r"""
## 2. Stop keeping copies

Under DDP every rank holds all 16 bytes, and all ranks hold the *same* 16. **ZeRO** (the zero redundancy optimizer) removes that waste by **sharding**: each of
$N$ ranks keeps only $1/N$ of a tensor. It comes in stages, and each adds to the one before. Lab 04 shows how that can work. Here we only count.

![Four ranks at four stages. At stage 0 each holds all the weights, gradients and optimizer state. At stage 1 each holds a quarter of the optimizer state, at stage 2 also a quarter of the gradients, and at stage 3 a quarter of everything.](figures/stages.png)

PyTorch's name for stage 3 is **FSDP**, fully sharded data parallel. The planner calls its current version `fsdp2`, and DeepSpeed's stages `zero1` to `zero3`.
"""

# %% [markdown]
r"""
### Exercise: the four formulas

Return the bytes of model state on **one** of `gpus` GPUs, for `params` parameters at a `stage` from 0 to 3. Count as the ZeRO paper does: 2 + 2 + 12.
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

# %%
stages = {f"stage {stage}": labkit.plan("7.5B", gpus=64, strategy=name) for stage, name in enumerate(["ddp", "zero1", "zero2", "zero3"])}
plots.bars(
    {name: {part: size / 1e9 for part, size in plan.model_states.items()} for name, plan in stages.items()},
    title="7.5 billion parameters on 64 GPUs: the example in the ZeRO paper", xlabel="GB on each GPU",
)

# %% [markdown]
r"""
Stage 1 brings most of the gain. But stages 1 and 2 each leave something that no number of GPUs will shrink. Only stage 3 keeps falling.
"""

# %% [markdown]
r"""
## 3. Count the parameters

A transformer is a stack of equal layers, between an **embedding**, which turns each token into a vector of `hidden_size` values, and an output **head** (`lm_head`), which turns the last
vector into a score, or **logit**, for each word of the vocabulary. Here is one layer of Qwen3-8B. A linear layer's weight is `[outputs, inputs]`.

![One transformer layer. Attention has a norm, three projections for queries, keys and values, the heads, and an output projection. The MLP has a norm, gate and up projections, their product, and a down projection.](figures/layer.png)

In **attention**, tokens look at each other. It does so in several ways at once, which are confusingly called heads too: `num_attention_heads` of them, each with a query of `head_dim` values. Several heads share one key and value,
so those two matrices are narrower. The **MLP** works on each token alone, and holds most of the parameters. Each of these two **blocks** adds its result to its input, and that running sum is the **residual stream**.

A model's `config.json` is a few hundred bytes, and it fixes every one of these shapes. Here are the tiny model's config and weights.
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

Count a Qwen3 model's parameters, to the last one, by arithmetic. `config` is a dict like `tiny_config`. Some models **tie** the output head to the
embedding, so that the two are one matrix. Do not assume that the heads times `head_dim` equal `hidden_size`.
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

# %% [markdown]
r"""
### Exercise: a mixture of experts

A **mixture of experts** (MoE) replaces each layer's MLP with `num_experts` small ones, of width
`moe_intermediate_size`. A **router**, one matrix of `[num_experts, hidden_size]`, sends each token to
`num_experts_per_tok` of them. Lab 07 builds one.

Return the **total** parameters, and the **active** ones: all but the experts that a given token skips. You can reuse
`count_dense`.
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

# %% [markdown]
r"""
Training costs about 6 arithmetic operations for each active parameter and token: 2 going forward, and 4 going back.

> **Predict.** Qwen3-30B-A3B has 30 billion parameters, 3 billion of them active. Is it cheaper to train than Qwen3-8B?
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
**Compute follows the active parameters, and memory follows the total.** The next token may pick any expert, so all of
them must be there.
"""

# %% [markdown]
r"""
## 4. Activations

Many calculators stop here. But backward needs values from forward: for $y = Wx$, the gradient of $W$ is made from $x$.
Autograd keeps those values, the **activations**, for every token in every layer, until backward has used them. We can watch it do so:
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
The rule is that an operation keeps what its own derivative is made of. A product keeps each factor for the sake of the *other* one's gradient.
"""

# %% [markdown]
r"""
### Exercise: what the MLP keeps

The MLP is `down_proj(silu(gate_proj(x)) * up_proj(x))`. Here `x` is `[tokens, hidden]`, and the values in the middle are
`[tokens, inner]`. Each value takes `itemsize` bytes.

Predict the bytes that it keeps for backward. Leave out the weights, and count each tensor once. If `trained` is false
the three weights are frozen, but the gradient must still pass through to `x`. The check measures the real thing.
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

# %% [markdown]
r"""
Attention is different. Every token's query is scored against every token's key, so each head makes a *square* of tokens × tokens, and the softmax keeps it.

![Plain attention keeps a whole square of scores for each head. Flash attention holds one tile of that square at a time, and keeps only one number for each query.](figures/attention.png)

**Flash attention** works through the square a tile at a time, and keeps only each row's sum. In backward it makes the tiles again. The result is the same.
PyTorch's `scaled_dot_product_attention` (SDPA) does this, and transformers uses it by default.

> **Predict.** You double the length of the sequence. What happens to the memory of each kind?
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
For Qwen3-8B at 8,192 tokens in bf16, one layer's square would be 32 heads × 8,192² × 2 bytes = 4.3 GB, and there are 36 layers. With flash attention a layer keeps only the queries,
keys, values and output, 0.17 GB. Its MLP keeps 0.87 GB. So today's activations grow in step with **the tokens on a GPU**, which is batch × length, and mostly sit in the MLP.

Those two parts alone still come to 37 GB for the one sequence. The usual cure is **activation checkpointing**:

![Four layers. Without checkpointing each keeps its input and everything inside it. With checkpointing each keeps only its input, and the inside of one layer at a time is made again.](figures/checkpointing.png)

Keep only each layer's input, here 0.07 GB, and run the layer forward *again* when backward reaches it. A step then does 8 operations where it did 6: a third more.
Here is every byte of one real step, with and without it.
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
Each tooth in the lower curve is one layer being run again. Notice that the parts of memory are not large at the same
time: gradients appear only as activations go, and all activations are gone before the optimizer starts. **The peak is a maximum over moments, not a sum.** The planner
works out each moment from the config alone. Here is how it does on the step that we just measured:
"""

# %%
config = planner.config_of("tiny") | {"num_hidden_layers": 8}
for name, tracker in trackers.items():
    plan = labkit.plan(config, batch=4, seq_len=256, precision="fp32", loss="full", checkpointing=name.startswith("with "))
    print(f"{name:<22} measured {tracker.peak / 1e6:5.1f} MB, planned {plan.peak_bytes / 1e6:5.1f} MB, at: {plan.peak.name}")

# %% [markdown]
r"""
## 5. Against real GPUs

Three more things can set the peak of a real run.

- **Logits.** One for each token and word. With the loss's fp32 copies they take 14 bytes each, so 8,192 tokens of Qwen3's
  152,000 words take 17 GB. A **fused loss** makes them a tile at a time, and never holds them all.
- **Gathered layers and buckets.** A sharded layer must be made whole to run, and DDP's buckets copy all the gradients.
- **The optimizer's temporaries.** Plain AdamW makes one more tensor for every weight. *Fused* AdamW does not.

Below are 21 peaks that other people measured, on A100s ([fms-acceleration](https://github.com/foundation-model-stack/fms-acceleration))
and RTX 3090s ([fsdp_qlora](https://github.com/AnswerDotAI/fsdp_qlora)).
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
Read that error as you would a training loss. These runs were at hand while the planner was written, so they are **not a held-out test**, and a set-up unlike them
can be further off. The lower dots are the lesson: a count of model states alone can miss most of the peak.

Those runs used other people's trainers. The next cell lists the peaks that labkit's own trainer has reached on real cards, if anyone has measured them yet. The command `labkit verify --gpu` measures them.
"""

# %%
labkit.show_gpu_figures("planner", layers="layers", planned_bytes="planned bytes", peak_bytes="measured bytes")

# %% [markdown]
r"""
## 6. Play

A card needs more memory than the peak, and the extra is called **headroom**. CUDA itself takes about 1 GB. PyTorch keeps freed blocks that it cannot always reuse, which is called
**fragmentation**. The plan itself may also be a few percent too low. So the planner has three answers:

| the card has room for | the answer |
| --- | --- |
| the peak and all the headroom | it fits |
| the peak and CUDA's 1 GB, but not all the headroom | it is **uncertain**. The planner prints a trial of three steps, which settles the question |
| less than that | it does not fit |

The planner's methods are
`full`; `lora`, which freezes the model at 2 bytes a parameter and trains a small adapter; `qlora`, which also packs the model into about half a byte; and
`moe-lora`, which is LoRA that reaches the experts. Labs 06 and 07 build those. The strategy `hsdp` shards within groups of GPUs and copies across them.

In its chart, the weights of `zero1` are half those of `ddp`, though stage 1 shards no weights. That is section 1's table: DeepSpeed's are in bf16, and its master weights count with the optimizer.

The bars of `zero3` and `fsdp1` have much more headroom than that of `fsdp2`, although their peaks are close. Those two libraries reuse freed memory later than FSDP2 does, and in published runs they have reserved up to 60% more memory than their tensors should need.

The sliders can also say how long a run takes, once you name a card. That is lab 12's subject. For now, try these:

1. Choose `ddp`. Go from 1 GPU to 2, and the peak *rises*. Which part is new? Then go from 2 to 64. Why does nothing more change?
2. Back at `fsdp2`, set the loss to `full`, under *More settings*, and raise the length. Which moment of the step takes over?
3. Choose Qwen3-30B-A3B, and go from `lora` to `qlora`. Why does that save so little? The verdict says which weights are not packed, and labs 06 and 07 explain its words.
"""

# %%
MemoryPlanner("Qwen3-8B", gpus=8, gpu="80GB")

# %% [markdown]
r"""
## 7. The price of sharding

If stage 3 needs the least memory, why use anything else? Because what a rank does not hold, it must be sent. From lab 01, an all-gather or a reduce-scatter sends about
one whole tensor from each rank, and an all-reduce two. In units of the model's size:

| | for each forward and backward pass | once in a step |
| --- | --- | --- |
| `ddp`, with `no_sync` | | all-reduce the gradients: 2 |
| `zero1` | | reduce the gradients and gather the new weights: 2 |
| `zero2` | reduce-scatter the gradients: 1 | gather the new weights: 1 |
| `zero3`, `fsdp2` | gather the weights, gather them again for backward, reduce-scatter: 3 | |
| `fsdp2` with `reshard=False` | gather the weights, reduce-scatter: 2 | |

To **reshard** is to drop a layer's gathered weights after its forward pass. With `reshard=False` they stay until backward, which saves a gather and costs the memory of the whole model in bf16.

A unit is 2 bytes a parameter if the tensors travel in bf16. DDP's gradients are fp32, so its units are twice as large.

Note the left column. Under DDP with lab 02's `no_sync`, gradient accumulation is free. From stage 2 on, every micro-batch pays again, so fewer and larger ones are cheaper.
`labkit.plan` is the planner as a function, and tells you the traffic too. `labkit plan` is the same in a terminal.
"""

# %%
labkit.plan("Qwen3-8B", gpus=8, gpu="80GB", seq_len=4096, strategy="ddp", batch=2, grad_accum=2, checkpointing=True)

# %% [markdown]
r"""
For each puzzle, try options in that cell until you are content, and then return them as a dict: any of `strategy`, `method`, `batch`, `grad_accum`, `checkpointing`, `reshard`
and `optimizer`, which is `"adamw"` or `"adamw-fused"`. Checkpointing is on unless you turn it off. The check supplies the rest of the brief: precision stays mixed, the loss is fused, and nothing is moved to the CPU.

The planner must answer "It fits", so an uncertain plan does not pass. A card that is sold as 24 GB really has 24 GiB, which is 25.8 GB. Plan the last two puzzles with `gpu="24GiB"`.
"""

# %% [markdown]
r"""
### Exercise: 8B in full on eight 80 GB cards

Fully fine-tune Qwen3-8B, on 32 sequences of 4,096 tokens a step. Make it fit. Then make it fit without checkpointing, for
speed. Then keep each GPU's traffic to 80 GB a step as well.
"""


# %% nbgrader={"solution": true, "grade_id": "budget_8b"}
def budget_8b():
    ### BEGIN SOLUTION
    return {"strategy": "zero2", "batch": 1, "grad_accum": 4, "checkpointing": False}
    ### END SOLUTION


# %%
labkit.check("budget_8b", budget_8b)

# %% [markdown]
r"""
### Exercise: 32B on two 24 GB cards

Train Qwen3-32B by any method, on 8 sequences of 2,048 tokens a step. The cards share a slow bus, so each may send 20 GB a step.
"""


# %% nbgrader={"solution": true, "grade_id": "budget_32b"}
def budget_32b():
    ### BEGIN SOLUTION
    return {"strategy": "fsdp2", "method": "qlora", "batch": 4}
    ### END SOLUTION


# %%
labkit.check("budget_32b", budget_32b)

# %% [markdown]
r"""
### Exercise: 30B of experts on four 24 GB cards

Train Qwen3-30B-A3B so that its experts learn too, on 16 sequences of 2,048 tokens a step. Each card may send 200 GB a step.
"""


# %% nbgrader={"solution": true, "grade_id": "budget_moe"}
def budget_moe():
    ### BEGIN SOLUTION
    return {"strategy": "fsdp2", "method": "moe-lora", "batch": 2, "grad_accum": 2}
    ### END SOLUTION


# %%
labkit.check("budget_moe", budget_moe)

# %% [markdown]
r"""
## 8. A planner of your own

Some day you will meet a model that no planner knows. Here is one: a language model of nothing but MLPs, in fp32. `watch_step` trains it, and returns a tracker with the
`peak` and the `history` of its second step.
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

Return that `peak`, in bytes and within 5%, from the six arguments alone: by arithmetic, with no tensors. The check tries few tokens and many, a large vocabulary, and
checkpointing, so a different moment wins each time.

Work as you would on a real model. List the moments that could be the peak, and what is alive at each. Where you are not sure what PyTorch holds, find out: make one
size much larger than the rest, call `watch_step`, and divide. Ours has about 25 lines.

<details><summary>Hint</summary>

Look at the start of backward, inside the last MLP's backward, and inside the optimizer's step. While an operation's backward runs, the gradient that comes in and those
that go out exist side by side, on top of what it had kept.

</details>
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

The planner predicts `torch.cuda.max_memory_allocated()`, and you can print that in any script. Let it run for **two** steps: AdamW's state does not exist until the end of the first, which is why
so many runs die in the second. `nvidia-smi` shows more, because PyTorch holds on to freed memory for reuse; that is no sign of trouble.

For a second opinion, `labkit plan --trace` runs the real model on tensors that have shapes and no values. And every `labkit.sft` report puts the prediction beside the measured peak.
"""

# %% [markdown]
r"""
## Review

Answer in a few sentences, or with a short calculation. Double-click the cell below each question to write in it.

**1.** You want to fine-tune a model of 70 billion parameters in full, on cards of 80 GB, and to keep 20 GB of each free for everything else. Which ZeRO stages could do it, and with how many cards?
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
**2.** A colleague turns on mixed precision "to halve the memory", and the peak hardly moves. Give the reason, and describe a run in which it would have helped.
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
**3.** Run A runs out of memory in `optimizer.step()`. Run B runs out in the loss, at the end of the forward pass. For each, will halving the batch help? What else would you try?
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
**4.** A model's weights take 16 GB in bf16, and its gradients are sent in bf16 too. About how much does each GPU send in a step with `grad_accum` 8, under DDP with `no_sync`, and under stage 3?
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

- Model states take 16 bytes a parameter, with mixed precision or without. ZeRO shards 12 of them, then 14, then all.
- Sharding does nothing for activations. Checkpointing, a smaller batch and a fused loss do.
- The peak is the worst moment of a step. Find that moment before you change anything.
- A mixture of experts computes like its active size, and fills memory like its total.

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
