# %% [markdown]
r"""
# Lab 03 · Memory planner

**Will it fit? And if not, what is the cheapest thing to change?**

An 8-billion-parameter model is a 16 GB download, and fully fine-tuning it overflows an 80 GB card. You will find out
where the memory goes, with arithmetic that you can do before you rent anything, and hold it against real GPUs.

*You need:* lab 02. *It takes:* 90 minutes, under 1 of them computing. GB always means $10^9$ bytes.
"""

# %% tags=["parameters"]
TIER = "cpu"

# %% tags=["setup"]
import statistics

import pandas as pd
import torch

import labkit
from labkit import planner, plots
from labkit.widgets import MemoryPlanner

lab = labkit.start(TIER)

# %% [markdown]
r"""
## 1. Sixteen bytes a parameter

> **Predict.** A weight in `float32` (fp32) takes 4 bytes. After one step of AdamW, how many bytes does the process
> hold for each parameter?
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
These are the **model states**. GPUs compute much faster in `bfloat16` (bf16), which takes 2 bytes. But bf16 has under
three decimal digits, too few to register a small update. So **mixed precision** computes in bf16, and lets the optimizer
update an fp32 **master copy**. It saves no model state at all:

$$\underbrace{2}_{\text{weights}} + \underbrace{2}_{\text{gradients}} + \underbrace{4 + 4 + 4}_{\text{optimizer: master copy and two means}} = 16 \text{ bytes.}$$

Under DDP every rank holds all 16, and all ranks hold the *same* 16. **ZeRO** removes that waste by **sharding**: each of
$N$ ranks keeps $1/N$. It comes in stages, and each adds to the one before.

| stage | also sharded | known as |
| --- | --- | --- |
| 0 | nothing | DDP |
| 1 | the optimizer's state | ZeRO-1 |
| 2 | the gradients | ZeRO-2 |
| 3 | the weights | ZeRO-3, or PyTorch's FSDP (fully sharded data parallel) |

### Exercise: the four formulas

Return the bytes of model state on **one** GPU, in mixed precision.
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
stages = {strategy: labkit.plan("7.5B", gpus=64, strategy=strategy) for strategy in ["ddp", "zero1", "zero2", "zero3"]}
plots.bars(
    {name: {part: size / 1e9 for part, size in plan.model_states.items()} for name, plan in stages.items()},
    title="7.5 billion parameters on 64 GPUs: the example in the ZeRO paper", xlabel="GB on each GPU",
)

# %% [markdown]
r"""
## 2. Count the parameters

A model's `config.json` is a few hundred bytes, and it fixes every shape. Here are the tiny model's config and weights.
A linear layer's weight is `[outputs, inputs]`.
"""

# %%
print(planner.config_of("tiny"), "\n")
for name, p in model.named_parameters():
    if ".1." not in name:  # layer 1 is the same as layer 0
        print(f"{name:<50}{list(p.shape)}")

# %% [markdown]
r"""
Each layer has **attention**, in which tokens look at each other, and an **MLP**, which works on each token alone.
Attention has `num_attention_heads` heads of `head_dim` values for its queries. Several heads share one key and value,
so those two matrices are narrower. The **head** (`lm_head`) turns the last hidden state into a score, or **logit**, for
each word of the vocabulary. Some models **tie** it to the embedding, so that the two are one matrix.

### Exercise: a dense model

Count a Qwen3 model's parameters, to the last one. `config` is a dict with the keys above, and `tie_word_embeddings`.
Do not assume that the heads times `head_dim` equal `hidden_size`.
"""


# %% nbgrader={"solution": true, "grade_id": "count_dense"}
def count_dense(config):
    hidden, head = config["hidden_size"], config["head_dim"]
    ### BEGIN SOLUTION
    attention = 2 * hidden * (config["num_attention_heads"] * head + config["num_key_value_heads"] * head)
    layer = attention + 3 * hidden * config["intermediate_size"] + 2 * hidden + 2 * head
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
> **Predict.** Qwen3-30B-A3B has 30 billion parameters, 3 billion of them active. Is it cheaper to train than Qwen3-8B?

Training costs about 6 arithmetic operations for each active parameter and token: 2 going forward, and 4 going back.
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

## 3. Activations

Many calculators stop here. But backward needs values from forward: for $y = Wx$, the gradient of $W$ is made from $x$.
Autograd keeps those values, the **activations**, for every token in every layer. We can watch it do so:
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
The usual cure is **activation checkpointing**: keep only each layer's input, and run the layer forward *again* when
backward reaches it. That adds about a third to the compute. Here is every byte of one real step, with and without it.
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
time: activations are gone before the optimizer starts. **The peak is a maximum over moments, not a sum.** The planner
works out each moment from the config alone. Here is how it does on the step that we just measured:
"""

# %%
config = planner.config_of("tiny") | {"num_hidden_layers": 8}
for name, tracker in trackers.items():
    plan = labkit.plan(config, batch=4, seq_len=256, precision="fp32", loss="full", checkpointing=name.startswith("with "))
    print(f"{name:<22} measured {tracker.peak / 1e6:5.1f} MB, planned {plan.peak_bytes / 1e6:5.1f} MB, at: {plan.peak.name}")

# %% [markdown]
r"""
## 4. Against real GPUs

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
    print(f"{name}: median error {statistics.median(errors):.0%}, worst {max(errors):.0%}")

plots.lines(
    {"a perfect estimate": measured, **estimates}, x=measured, dots=list(estimates),
    title="Predicted against measured on GPUs", xlabel="measured peak, GB", ylabel="predicted, GB",
)

# %% [markdown]
r"""
## 5. Play

The planner adds some **headroom** to the peak, for CUDA itself and for memory lost between allocations. Its methods are
`full`; `lora`, which freezes the model at 2 bytes a parameter; `qlora`, which also packs it into about half a byte; and
`moe-lora`, which is LoRA that reaches the experts. The strategy `hsdp` shards within groups of GPUs and copies across them.

Try these:

1. Choose `ddp` and add GPUs. Why does nothing change?
2. Back at `fsdp2`, set the loss to `full` and raise the tokens. Which moment of the step takes over?
3. Choose Qwen3-30B-A3B, and go from `lora` to `qlora`. Read the verdict.
"""

# %%
MemoryPlanner("Qwen3-8B", gpus=8, gpu="80GB")

# %% [markdown]
r"""
## 6. Three budgets

`labkit.plan` is the same planner as a function, and `labkit plan` is the same in a terminal. It also tells you how much
each GPU sends in a step. Sharded weights are gathered again for *every* forward pass, so accumulation is not free.
"""

# %%
labkit.plan("Qwen3-8B", gpus=8, gpu="80GB", seq_len=4096, strategy="ddp", batch=2, grad_accum=2, checkpointing=True)

# %% [markdown]
r"""
For each puzzle, return a dict of such options: any of `strategy`, `method`, `batch`, `grad_accum`, `checkpointing`, `reshard`
and `optimizer`. The check supplies the rest of the brief. Precision stays mixed, and nothing is offloaded to the CPU.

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
## On GPUs

The planner predicts `torch.cuda.max_memory_allocated()`. `nvidia-smi` shows more, because PyTorch holds on to freed memory
for reuse; that is no sign of trouble. For a second opinion, `labkit plan --trace` runs the real model on tensors that have
shapes and no values. And every `labkit.sft` report puts the prediction beside the measured peak.

## Remember

- Model states take 16 bytes a parameter. ZeRO shards 12 of them, then 14, then all.
- Sharding does nothing for activations. Checkpointing, a smaller batch and a fused loss do.
- The peak is the worst moment of a step. Find that moment before you change anything.
- A mixture of experts computes like its active size, and fills memory like its total.

## Read more

- Rajbhandari et al., [ZeRO: Memory Optimizations Toward Training Trillion Parameter Models](https://arxiv.org/abs/1910.02054), 2020.
- Micikevicius et al., [Mixed Precision Training](https://arxiv.org/abs/1710.03740), 2018.
- Chen et al., [Training Deep Nets with Sublinear Memory Cost](https://arxiv.org/abs/1604.06174), 2016.

Next: [Lab 04 · ZeRO sharding](04_zero_sharding.ipynb), where you build all three stages.
"""
