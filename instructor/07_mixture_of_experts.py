# %% [markdown]
r"""
# Lab 07 · Mixture of experts

**How can a model have ten times the parameters, and do no more work for each token?**

By using only some of them. You will build the layer that does so, watch it go wrong and mend it, and then adapt its experts
with LoRA without adding a billion parameters.

*You need:* labs 03 and 06. *It takes:* 90 minutes, 1 of them computing.
"""

# %% tags=["parameters"]
TIER = "cpu"

# %% tags=["setup"]
import os
import uuid

import pandas as pd
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode

import labkit
from labkit import configs, plots

lab = labkit.start(TIER)

# %% [markdown]
r"""
## 1. The router

A mixture of experts (MoE) replaces a layer's one MLP with many, the **experts**, and a **router** that picks $k$ of them for each
token. Here is that block in a tiny Qwen3-MoE. The eight experts' matrices are stacked, or **fused**, into two tensors.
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
The router is one matrix. It gives each expert a score, and a softmax turns the scores into probabilities. The token goes to the
$k$ likeliest experts, and their outputs are mixed:

$$y = \sum_{e \,\in\, \text{top } k} w_e \cdot \text{expert}_e(x) \qquad w_e = \frac{p_e}{\sum_{\text{top } k} p}$$

> **Predict.** Choosing has no gradient. So how does the router learn?

Through the weights $w_e$: if an expert's output helped, its probability goes up. An expert that is not chosen gets no such chance.

### Exercise: top-k routing

`x` is `[tokens, hidden]` and `router` is `[experts, hidden]`. Return the weights and the experts' numbers, each `[tokens, k]`, likeliest first.
"""


# %% nbgrader={"solution": true, "grade_id": "route"}
def route(x, router, k):
    ### BEGIN SOLUTION
    weights, chosen = (x @ router.T).softmax(dim=-1).topk(k, dim=-1)
    return weights / weights.sum(dim=-1, keepdim=True), chosen
    ### END SOLUTION


# %%
labkit.check("route", route)

# %% [markdown]
r"""
## 2. The experts

A loop over tokens would be hopelessly slow, and running every expert on every token would save nothing. So loop over the
*experts*, and give each its own tokens in one batch. `torch.where` finds them:
"""

# %%
expert = int(chosen[0, 0])
rows, slots = torch.where(chosen == expert)
print(f"expert {expert} gets tokens {rows.tolist()}, for which it was choice number {slots.tolist()}")

# %% [markdown]
r"""
### Exercise: the expert layer

Each expert is a gated MLP. `gate_up` is `[experts, 2 * inner, hidden]`, and `down` is `[experts, hidden, inner]`. Multiply by
`gate_up[e].T` and cut the result in two: the first half is `gate` and the second `up`. The expert's output is then
`(F.silu(gate) * up) @ down[e].T`. Return the mixed output, `[tokens, hidden]`.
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

# %% [markdown]
r"""
Now we can measure lab 03's claim. We add experts to transformers' block, and count its parameters and its arithmetic.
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
Sixty-four times the parameters, and only the router's share of the work has grown.

## 3. Collapse

An expert that is chosen gets trained, so it gets better, so it is chosen more. Left alone, a few experts can take all the tokens,
and the rest are dead weight. The usual guard is a second loss, added to the real one with a small factor. With $E$ experts,

$$L_\text{balance} = E \sum_e f_e \, P_e$$

where $f_e$ is the share of the tokens that chose expert $e$, and $P_e$ is its mean probability. $f$ is a count and has no gradient.
So the loss pushes each $P_e$ down in proportion to how crowded that expert is. An even spread gives $k$.

Here one block learns a toy task. Its inputs share a common direction, as a real model's hidden states do. We turn the
balancing loss on halfway.
"""

# %%
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

torch.manual_seed(0)
block = labkit.tiny_model("tiny-moe").model.layers[0].mlp
optimizer = torch.optim.Adam(block.parameters(), lr=3e-3)
common, target = torch.randn(64), torch.randn(64, 64) / 8
block.gate.weight.data -= torch.outer(block.gate.weight.data @ common, common) / common.dot(common)  # start with no favourites
loads = []
for step in range(200):
    x = torch.randn(256, 64) + common
    logits, weights, chosen = block.gate(x)
    loss = F.mse_loss(block.experts(x, chosen, weights), torch.tanh(x @ target))
    if step >= 100:
        loss = loss + 0.05 * load_balancing_loss_func((logits,), num_experts=8, top_k=2)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    loads.append(100 * chosen.flatten().bincount(minlength=8) / chosen.numel())

for step in [0, 99, 199]:
    print(f"step {step:>3}: the two busiest experts take {loads[step].topk(2).values.sum():.0f}% of the work")
plots.heatmap({"the balancing loss starts at step 100": torch.stack(loads).T}, title="Collapse, and recovery", xlabel="step", ylabel="expert", unit="% of the work")

# %% [markdown]
r"""
### Exercise: the load-balancing loss

`logits` is the router's scores, `[tokens, experts]`. Each token makes `k` choices, so the $f_e$ sum to `k`. Some expert may get no tokens.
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

# %% [markdown]
r"""
A pretrained router is balanced already, and a short fine-tune seldom undoes that. So `labkit.sft` leaves this loss off unless you
pass `--router-aux-loss`.

## 4. LoRA on experts

> **Predict.** Rank-16 adapters on all of Qwen3-8B have 44 million parameters. How many on Qwen3-30B-A3B's experts?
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
Each of the 128 experts in each of the 48 layers gets adapters of its own: 0.83 billion parameters, and 13 GB of model states. Yet
each expert sees only one token in sixteen. So share the rank out among the experts.

### Exercise: the experts' rank and alpha

Return the rank and the $\alpha$ for each expert's adapter. The rank is `rank // experts`, but at least 1. Choose $\alpha$ so that the
experts' adapters are scaled as the others are (lab 06).
"""


# %% nbgrader={"solution": true, "grade_id": "expert_adapter"}
def expert_adapter(rank, alpha, experts):
    ### BEGIN SOLUTION
    own = max(1, rank // experts)
    return own, alpha * own / rank
    ### END SOLUTION


# %%
labkit.check("expert_adapter", expert_adapter)

# %% [markdown]
r"""
That is what `--variant moe-lora` does. There is one more catch. Fused experts are not `nn.Linear` layers, so ordinary LoRA can
miss them, and still train happily on attention alone. We run both under FSDP2, beside a dense model.
"""

# %%
configs.write("configs/lab07", processes=2, device=lab.device_for(2))
RUNS = os.environ["RUNS"] = f"runs/lab07-{uuid.uuid4().hex[:6]}"

# %% language="bash"
# set -e -o pipefail
# train() {
#     accelerate launch --config_file configs/lab07/fsdp2.yaml -m labkit.sft \
#         --model $1 --variant $2 --max-steps 30 --output-dir "$RUNS/$1, $2" | grep --line-buffered -E 'training|step 30'
# }
# train tiny lora
# train tiny-moe lora
# train tiny-moe moe-lora

# %%
names = ["tiny, lora", "tiny-moe, lora", "tiny-moe, moe-lora"]
plots.lines({name: labkit.read_report(f"{RUNS}/{name}")["losses"] for name in names}, title="Every loss falls", ylabel="loss")

# %% [markdown]
r"""
The tiny models' frozen weights are random, so no adapter gets far. And the curves cannot tell us whether the experts learned. The saved adapters can: every $B$ starts at exactly zero, so one that is not
zero has moved.
"""


# %%
def moved(name):
    saved = load_file(f"{RUNS}/{name}/final/adapter_model.safetensors")
    parts = {"attention": "self_attn", "dense MLP": "_proj.lora_B", "experts": "experts"}
    found = dict.fromkeys(parts, 0)
    for key, tensor in saved.items():
        if "lora_B" in key and tensor.any():
            found[next(part for part, word in parts.items() if word in key)] += 1
    return found


table = pd.DataFrame({name: moved(name) for name in names}).T
assert table.experts["tiny-moe, moe-lora"] > 0 and table.experts["tiny-moe, lora"] == 0
table.rename_axis(columns="adapters that moved")

# %% [markdown]
r"""
## On GPUs

NF4 does not quantize fused experts either, so QLoRA saves almost nothing on such a model. Shard it instead.
"""

# %%
lab.at_scale("cluster", "Qwen3-30B-A3B", gpus=max(2, lab.gpus), gpu="80GB", strategy="fsdp2", method="moe-lora", batch=4)

# %% language="bash"
# eval "$LAUNCH"

# %% [markdown]
r"""
Look at what FSDP2 does here: for every layer it gathers all 128 experts, so that each token can use 8. It would be cheaper to
leave the experts where they are and move the *tokens*. That is the next lab.

## Remember

- The router learns only through the weights of the experts that it chose.
- Routing tends to collapse. The balancing loss pushes back.
- Adapters multiply with the experts. Divide the rank, and scale $\alpha$ with it.
- Check that the weights which you meant to train have moved.

## Read more

- Shazeer et al., [Outrageously Large Neural Networks](https://arxiv.org/abs/1701.06538), 2017.
- Fedus et al., [Switch Transformers](https://arxiv.org/abs/2101.03961), 2021: the balancing loss.
- Jiang et al., [Mixtral of Experts](https://arxiv.org/abs/2401.04088), 2024.

Next: [Lab 08 · Expert parallel](08_expert_parallel.ipynb).
"""
