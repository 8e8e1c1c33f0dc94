# %% [markdown]
r"""
# Lab 07 · Mixture of experts

**How can a model have ten times the parameters, and do no more work for each token?**

By using only some of them. Many of the largest open models are built this way, so sooner or later you will fine-tune one. You will build the layer that does it, watch it go wrong and mend it, and then
adapt its experts with LoRA without adding a billion parameters.

*You need:* labs 03 and 06. *It takes:* 3 hours, 2 minutes of them computing.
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

In an ordinary, **dense** model, every parameter works on every token. So a model that knows twice as much costs twice as much to run, although what it knows about French verbs is no help with a line of Python.

A **mixture of experts** (MoE) replaces a layer's one MLP with many, the **experts**, and a **router** that picks $k$ of them for each token. Attention stays as it was. The choice is made afresh for every token in every layer, and nobody tells the
experts what to specialise in.

![A token goes to a router, which gives each of six experts a probability. Only the two likeliest experts run. Their outputs are weighted by 0.64 and 0.36 and added.](figures/router.png)

Here is that block in a tiny Qwen3-MoE. The eight experts' matrices are stacked, or **fused**, into two tensors.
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
The router is one matrix. It gives each expert a score, and a softmax turns the scores into probabilities $p_e$. The token goes to the
$k$ likeliest experts, and their outputs are mixed:

$$y = \sum_{e \,\in\, \text{top } k} w_e \cdot \text{expert}_e(x) \qquad w_e = \frac{p_e}{\sum_{\text{top } k} p}$$

Qwen3-30B-A3B has 128 experts in each layer and $k = 8$, so a token uses a sixteenth of them.

> **Predict.** Choosing has no gradient: a small change in a score changes no choice. So which of the router's eight rows will learn anything from token 0?
"""

# %%
(gradient,) = torch.autograd.grad(block(x[None, :1]).square().sum(), block.gate.weight)
sizes = gradient.norm(dim=1) / gradient.norm()
print("token 0 chose", chosen[0].tolist())
print("the share of the gradient in each row:", [round(size, 2) for size in sizes.tolist()])

# %% [markdown]
r"""
The router learns through the weights $w_e$. If one chosen expert's output helped more than the other's, its score goes up. An expert that was not chosen gets no such chance, however good it would have been. Remember that for section 3.
"""

# %% [markdown]
r"""
### Exercise: top-k routing

`x` is `[tokens, hidden]` and `router` is `[experts, hidden]`. Return the weights $w_e$ and the experts' numbers, each `[tokens, k]`, likeliest first. The gradient must reach the router, and `x`.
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

A loop over tokens would be hopelessly slow: a GPU is fast only when one weight is used for many rows at once. Running every expert on every token would be simple, and would save nothing. So loop over the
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
`(F.silu(gate) * up) @ down[e].T`.

Return the mixed output, `[tokens, hidden]`, with gradients for all four float inputs. Each expert must work only on its own tokens, and on all of them at once. Some may have none.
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
"""

# %% [markdown]
r"""
## 3. Collapse

An expert that is chosen gets trained, so it gets better, so it is chosen more. The others never get the practice. Left alone, a few experts can take all the tokens, and the model is then a small dense one that
drags a lot of dead weight. This is called **router collapse**.

The usual guard is a second loss, added to the real one with a small factor. With $E$ experts,

$$L_\text{balance} = E \sum_e f_e \, P_e$$

where $f_e$ is the share of the tokens that chose expert $e$, and $P_e$ is its mean probability. It is $f$ that we want even, but $f$ is a count and has no gradient.
So the loss pushes each $P_e$ down in proportion to how crowded that expert is. An even spread gives $k$, and a full collapse gives $E$.
"""

# %% [markdown]
r"""
### Exercise: the load-balancing loss

`logits` is the router's scores, `[tokens, experts]`. Each token makes `k` choices, so the $f_e$ sum to `k`. $P_e$ comes from the softmax over *all* the experts. Some expert may get no tokens.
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
Does balance make a model any *better*? Only if the task has work for many experts. So here is one that has. Each token belongs to one of eight topics, each topic has a rule of its own, and one expert is too small to learn them all. All
tokens also share a common direction, as a real model's hidden states do. We train one block three times, with different factors on the balancing loss.

> **Predict.** Put the three runs in order of their final *task* loss.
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
With no guard the router settles on its favourites within a few steps, and they cannot learn eight rules. A small factor keeps all the experts in play, and the task is learned far better. A large one is as bad as none: the
load is even, but the router now cares more for that than for sending a token to the expert that knows its topic. Balance is a means, and it has a price. Real models use factors from 0.001 to 0.02.

A pretrained router is balanced already, and a short fine-tune seldom undoes that. Your data may rightly favour some experts, too. So `labkit.sft` leaves this loss off unless you pass `--router-aux-loss`.
"""

# %% [markdown]
r"""
## 4. Capacity

Even a balanced router is only balanced on average. In any one batch some expert gets more than its share, and you cannot know beforehand which, or how much more. That is awkward: memory must be there for the worst case, and compilers like shapes that never change.

The classic answer is to give every expert a fixed number of places, its **capacity**, and to **drop** the tokens that find it full.

![Four experts each have three places. Twelve tokens queue for them. Two experts overflow and drop three tokens, while the other two leave three places empty.](figures/capacity.png)

$$\text{capacity} = \left\lceil \text{capacity factor} \times \frac{\text{tokens} \times k}{E} \right\rceil$$

A dropped token is not lost. Every layer *adds* its output to its input, so the token goes on without that expert's help. For Mixtral, with 8 experts, $k = 2$, 4,096 tokens and a factor of 1.25, each expert has 1,280 places where its fair share is 1,024.

> **Predict.** At a factor of 1.25, what share of the choices is dropped under the balanced router above? And under the collapsed one?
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
A larger factor drops less, and spends more on empty places. Dropping has an odder cost too: a token's output now depends on which *other* tokens are in the batch, so the model changes with the batch size and the number of ranks. The models
in transformers are **dropless**, like your `run_experts`, and pay with shapes that vary. You will meet a capacity in pretraining code, and you should turn it off to fine-tune a model that was trained without one.
"""

# %% [markdown]
r"""
### Build: an MoE layer with fixed shapes

The arguments are those of your earlier exercises. Route the tokens, run the experts with the capacity above, and return the output, `[tokens, hidden]`, and the number of choices that were dropped.

- Places go first to all the tokens' *first* choices, in the order of the tokens; then to their second choices; and so on.
- A dropped choice adds nothing. The token's other weights stay as they were.
- There is no loop over the experts or the tokens. All the experts compute together, on `[experts, capacity, hidden]`, in at most three matrix products beside the router's.
- Gradients reach `x`, the router and the experts.

Ours has about 25 lines.

<details><summary>Hint</summary>

Write the choices as one long queue. With `F.one_hot` and `cumsum`, each can learn how many before it wanted the same expert.

</details>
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
each expert sees only one token in sixteen, so it has far less to learn from. So share the rank out among the experts.
"""

# %% [markdown]
r"""
### Exercise: the experts' rank and alpha

Return the rank and the $\alpha$ for each expert's adapter. The rank is `rank // experts`, but at least 1. Choose $\alpha$, which need not be a whole number, so that the
experts' adapters are scaled exactly as the others are (lab 06).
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
There is one more catch. PEFT finds its targets by the names of `nn.Linear` *modules*, and fused experts are not modules: they are two bare 3-D parameters. For those it has a second option, `target_parameters`. And each family of
models has its own names for them.

We try three configs on two families. The loss would fall in every case, so we look at something better: after a few steps we merge the adapter, and measure how far each part of the model has moved.

> **Predict.** Which of the six will train the experts, and leave the router alone?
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
`all-linear` takes the experts *and* the router in one family, and neither in the other. A name copied from another model's recipe matches nothing, and attention trains alone. The habit to keep is this: print the names of the
trainable parameters before a run, and check afterwards that they have moved.

Why leave the router alone? Every expert has learned to handle the tokens that it used to get. A small change to the router sends tokens to experts that have never seen their like.
"""

# %% [markdown]
r"""
### Exercise: adapt the experts with TRL

Write `train_experts.py`. It has the options of your script from lab 06, and works in the same way, but with no quantization.

- Attention's four projections get adapters of rank `--rank`, with $\alpha$ twice that. The router stays frozen.
- Both fused tensors of experts get adapters too, with the rank and $\alpha$ of the last exercise. `LoraConfig`'s `rank_pattern` and `alpha_pattern` are dicts from the end of a parameter's name to its own value.
- It works for Qwen3-MoE and for Granite, with any number of experts. Their configs name that number differently, but the weights' shapes tell it.
- Set `router_aux_loss_coef=0` in the `SFTConfig`. TRL would add the balancing loss on each rank's own tokens, and the result would then depend on the number of ranks.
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
trainer.accelerator.end_training()
### END SOLUTION

# %%
labkit.check("experts_script", "train_experts.py")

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

NF4 does not quantize fused experts either, so QLoRA saves almost nothing on such a model. Shard it instead. `labkit.sft` calls your script's recipe `moe-lora`.
"""

# %%
lab.at_scale("cluster", "Qwen3-30B-A3B", gpus=max(2, lab.gpus), gpu="80GB", strategy="fsdp2", method="moe-lora", batch=4)

# %% language="bash"
# eval "$LAUNCH"

# %% [markdown]
r"""
Look at what FSDP2 does here: for every layer it gathers all 128 experts, 1.2 GB, so that each token can use 8 of them. Would it be cheaper to
leave the experts where they are and move the *tokens*? That is the next lab.
"""

# %% [markdown]
r"""
## Review

Answer in a few sentences, or with a short calculation. Double-click the cell below each question to write in it.

**1.** With $k = 1$, the formula of section 1 gives the one chosen expert a weight of exactly 1. What does the router then learn from the task? How would you mend that?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_top_one"}
r"""
### BEGIN SOLUTION
Nothing. The weight is $p_e / p_e$, a constant, so no gradient reaches the router, and the choice has none either. Do not normalise: weigh the expert's output by $p_e$ itself, as the Switch Transformer does.
### END SOLUTION
"""

# %% [markdown]
r"""
**2.** A layer has 64 experts, $k = 4$ and a capacity factor of 1.25, and gets 8,192 tokens. What is the capacity? If 1,000 tokens choose one expert, how many does it drop? At least what share of the experts' arithmetic is spent on empty places?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_capacity"}
r"""
### BEGIN SOLUTION
The fair share is 8,192 × 4 / 64 = 512, so the capacity is 640, and that expert drops 360. There are 1.25 places for each choice, so at least 0.25 / 1.25 = 20% of them are empty, and more when choices are dropped.
### END SOLUTION
"""

# %% [markdown]
r"""
**3.** Rank 0's batch is all code and rank 1's is all French. The router sends each to a different half of the experts, evenly. Is the model balanced? What does a balancing loss that each rank computes on its own tokens do to it?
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

- The router learns only through the weights of the experts that it chose.
- Routing tends to collapse. A little balancing loss prevents that, and a lot does harm of its own.
- A capacity buys fixed shapes with dropped tokens and empty places.
- Adapters multiply with the experts. Divide the rank, and scale $\alpha$ with it.
- Check that the weights which you meant to train have moved.

## Read more

- Shazeer et al., [Outrageously Large Neural Networks](https://arxiv.org/abs/1701.06538), 2017.
- Fedus et al., [Switch Transformers](https://arxiv.org/abs/2101.03961), 2021: the balancing loss, and capacity.
- Jiang et al., [Mixtral of Experts](https://arxiv.org/abs/2401.04088), 2024.
"""

# %% [markdown]
r"""
## Hand in

Save the notebook, and run `!labkit grade 07_mixture_of_experts.ipynb` in a new cell. It checks the saved file as your instructor
will, on new inputs. Then hand in that one file. You need not hand in your scripts, because the notebook holds them in its `%%writefile` cells.

Next: [Lab 08 · Expert parallel](08_expert_parallel.ipynb).
"""
