# %% [markdown]
r"""
# Lab 16 · Capstone

**Here are a model, some data, a price list and a deadline. What will you run, and can you write it?**

This lab has no new technique and no scaffold. First you choose a layout for each of three jobs, and defend it in writing, as you would before spending somebody's money.
Then you write a whole trainer, on two axes of your choice, in an empty file.

| part | marked by | points |
| --- | --- | --- |
| three layouts | their checks, against the best that the planner finds | 8 each |
| the trainer | its check, in eight parts | 6 each |
| four written defences | your instructor | 7 each |

*You need:* labs 05, 06, 11 and 12. Two of the jobs need the ideas of labs 13 to 15, and the trainer does not. *It takes:* 10 hours, 2 minutes of them computing.
"""

# %% tags=["parameters"]
TIER = "cpu"

# %% tags=["setup"]
import json
import os
import uuid

import pandas as pd
import torch

import labkit
from labkit import plots
from labkit.widgets import MemoryPlanner

lab = labkit.start(TIER)

# %% [markdown]
r"""
## 1. How to choose

Every technique of this course buys one thing and pays with another. So start from the plainest layout, find the limit that stops it, and take the cheapest remedy for that limit alone. Then look again, because the limit has moved.

![Five limits in the order in which to look for them, each with its remedies from the cheapest to the dearest, and the labs that teach them](figures/limits.png)

Three estimates fit on an envelope, and rule out most layouts before you open a planner. For $N$ parameters, and $D$ tokens in the job:

| | formula | from |
| --- | --- | --- |
| the fewest GPUs that can share one copy | $16N$ bytes ÷ a card's memory. A frozen base takes $2N$ in bf16, or about $0.55N$ in NF4. Activations come on top | labs 03 and 06 |
| the hours | $6ND$ ÷ (GPUs × peak FLOPs × MFU × 3600), if the sequences are short | lab 12 |
| what a link allows | the seconds that a pass spends sending, against those that it spends computing | lab 12 |

**A worked job.** Fully fine-tune Phi-4, of 14.7 billion parameters, on 300 million tokens, in steps of 64 sequences of 4,096. You have two nodes of eight A100s, with 100 Gb/s between them.

- Its model states are 16 × 14.7 = 235 GB, so one copy needs at least three cards. DDP is out, and one node is room enough.
- At an MFU of 45%, the hours are 6 × 14.7e9 × 300e6 ÷ (16 × 312e12 × 0.45 × 3600) = 3.3.
- FSDP over all 16 sends the 29 GB of bf16 weights over the network twice in every pass, and then the gradients. At 12.5 GB/s, the weights alone take over 4 seconds, and a pass of one sequence computes for under 3.

> **Predict.** Which of these four layouts comes near the envelope's 3.3 hours, and what holds the others back?
"""

# %%
job = {"model": "Phi-4", "seq_len": 4096, "tokens": "300M", "network_gbps": 100, "gpu": "A100-80GB", "gpus": 16}
layouts = {
    "FSDP, 4 passes of 1": {"strategy": "fsdp2", "batch": 1, "grad_accum": 4},
    "FSDP, 1 pass of 4": {"strategy": "fsdp2", "batch": 4},
    "HSDP, 4 passes of 1": {"strategy": "hsdp", "batch": 1, "grad_accum": 4},
    "HSDP, 1 pass of 4": {"strategy": "hsdp", "batch": 4},
}
plans = {name: labkit.plan(**job, **layout, price=1.6) for name, layout in layouts.items()}
plots.bars(
    {name: plan.hours for name, plan in plans.items()},
    limit=3.3,
    limit_label="the envelope",
    title="Planned: Phi-4 on two nodes of A100s",
    xlabel="hours",
)


# %%
def side_by_side(plans):
    """One row for each plan, with what a defence needs."""
    rows = {}
    for name, plan in plans.items():
        low, high = plan.to_dict()["ranges"]["hours"]
        rows[name] = {
            "can run": plan.is_approved,
            "GB needed": f"{plan.needed_bytes / 1e9:.1f} of {plan.card_bytes / 1e9:.1f}",
            "hours": f"{plan.hours:.1f} ({low:.1f} to {high:.1f})",
            "cost": f"{plan.cost:,.1f}",
            "MFU": f"{plan.mfu:.0%}",
            "bottleneck": plan.bottleneck,
        }
    return pd.DataFrame(rows).T


side_by_side(plans)

# %% [markdown]
r"""
All four take the same steps, and learn the same. The first costs more than three times as much as the last. A **defence** of the last says, with numbers:

> *The states are 235 GB, so they must be sharded, and over one node that is 29 GB a card. The network is the limit, and HSDP gathers inside the node and crosses it once a step.
> The nearest other strategy is FSDP over both nodes, which at its best costs 116 against 92. The 44 GB leave a wide margin. The time is an estimate, of 3.1 to 4.1 hours, so I would run 20 steps first and read the tokens a second.*

It names the limit, the remedy, the nearest rival and why that loses, and what could still go wrong.

## 2. Three briefs

For each brief, return a dict of your choices. The prices, for a GPU-hour, are made up. A node has up to eight GPUs.

| you choose | with |
| --- | --- |
| the machine | `gpu` and `gpus`, which you must give |
| what trains, and how it is sharded | `method`, `strategy`, `shard_size`, `reshard` |
| the other axes | `tp_size`, `sequence_parallel`, `pp_size`, `cp_size` |
| the passes | `batch`, `grad_accum`, `checkpointing` |

What you leave out stays at the planner's default: `"full"`, `"ddp"`, sizes of 1, no sequence parallelism, and both checkpointing and resharding on. The precision is mixed, and the optimizer AdamW.
Each brief fixes the sequences in a step, because that changes what the model learns. They are the data-parallel size × `batch` × `grad_accum`. That size counts the groups that take different sequences, sharded or not, and is `gpus` ÷ (`tp_size` × `pp_size` × `cp_size`).

There are four marks, and each needs those before it: the run fits (an uncertain plan does not count), it meets the deadline, it keeps to the budget, and it costs at most 5% more than the best that a search with the planner finds. All go by the planner's middle estimate.
A layout for which labkit has no launch is allowed, since you can write your own. Explore as you like, but do the envelope first: the defence asks for it. The dict itself must be written out, with no call to labkit.

### Exercise: a support bot

A small company wants Qwen3-32B to answer as its support staff do. It has 60 million tokens of past conversations, and wants the adapters by the morning.

| | |
| --- | --- |
| the run | `"lora"` or `"qlora"`; steps of 32 sequences of 2,048 tokens |
| for rent | one machine of 2, 4 or 8 cards, joined by PCIe: `"RTX-4090"` at 0.7, or `"A6000"` at 0.9 |
| the limits | 12 hours, and a budget of 38 |
"""

# %%
support = {"model": "Qwen3-32B", "seq_len": 2048, "tokens": "60M"}
side_by_side({"a first try": labkit.plan(**support, gpu="A6000", price=0.9, gpus=2, method="lora", grad_accum=16)})


# %% nbgrader={"solution": true, "grade_id": "support_bot", "points": 8}
def support_bot():
    ### BEGIN SOLUTION
    return {"gpu": "RTX-4090", "gpus": 8, "method": "qlora", "strategy": "hsdp", "shard_size": 4, "batch": 4}
    ### END SOLUTION


# %%
labkit.check("support_bot", support_bot)

# %% [markdown]
r"""
### Exercise: a legal model

A publisher wants to go on pretraining Llama-3.1-70B, with all its weights, on a billion tokens of case law. The cloud that holds its data has fast GPUs and an ordinary network.

| | |
| --- | --- |
| the run | `"full"`; steps of 128 sequences of 4,096 tokens |
| for rent | 16, 32 or 64 cards, with 100 Gb/s between nodes: `"A100-80GB"` at 1.6, or `"H100"` at 3.0 |
| the limits | 12 hours, and a budget of 1,900 |
"""

# %%
legal = {"model": "Llama-3.1-70B", "seq_len": 4096, "tokens": "1B", "network_gbps": 100}
side_by_side({"a first try": labkit.plan(**legal, gpu="H100", price=3.0, gpus=64, strategy="fsdp2", batch=2)})


# %% nbgrader={"solution": true, "grade_id": "legal_model", "points": 8}
def legal_model():
    ### BEGIN SOLUTION
    axes = {"tp_size": 4, "sequence_parallel": True, "pp_size": 8}
    return {"gpu": "H100", "gpus": 64, "strategy": "zero1", **axes, "grad_accum": 64, "checkpointing": False}
    ### END SOLUTION


# %%
labkit.check("legal_model", legal_model)

# %% [markdown]
r"""
### Exercise: a code reader

A tools team wants Llama-3.1-8B to read a whole repository at once. It has only 3,000 examples, each very long, so the steps must be small.

| | |
| --- | --- |
| the run | `"full"`; 400 million tokens, in steps of 2 sequences of 131,072 |
| for rent | 8, 16 or 32 cards, with 100 Gb/s between nodes: `"A100-40GB"` at 1.3, or `"H100"` at 3.0 |
| the limits | 6 hours, and a budget of 400 |

The sliders start from this brief. They serve for the other two as well.
"""

# %%
code = {"model": "Llama-3.1-8B", "seq_len": 131_072, "tokens": "400M", "network_gbps": 100}
MemoryPlanner(**code, gpu="A100-40GB", price=1.3, gpus=8, cp_size=4)


# %% nbgrader={"solution": true, "grade_id": "code_reader", "points": 8}
def code_reader():
    ### BEGIN SOLUTION
    return {"gpu": "H100", "gpus": 16, "strategy": "fsdp2", "cp_size": 8, "reshard": False}
    ### END SOLUTION


# %%
labkit.check("code_reader", code_reader)

# %% [markdown]
r"""
## 3. The trainer

Now the cluster is four processes, which stand for two nodes of two GPUs. The model is too large for one of them, and the link between the nodes is slow.

![Four ranks in two nodes. Each rank has a budget of 14 MB, sending inside a node is free, and each rank may send 2.5 MB to the other node in a step](figures/budgets.png)

### Build: a trainer on two axes

```sh
torchrun --nproc-per-node 4 train.py --model FOLDER --data train.pt --val val.pt --out FOLDER \
    --steps 30 --global-batch 16 --micro-batch 2 --lr 3e-3 --max-norm 1.0 --every 10
```

Fully fine-tune the Qwen3 in `--model`, in fp32, on gloo. Lay the four ranks out as 2 × 2, over any two of the course's axes: replicas, shards, tensor, pipeline or context parallelism.
Use PyTorch and transformers as you like, and no labkit. Each rank steps one `torch.optim.AdamW`, with its default settings and `--lr`.

`--data` and `--val` each hold `input_ids` and `labels`, of shape [rows, tokens], as in lab 02. The labels are not shifted yet, and −100 means no loss. A row may have no loss at all.

| part | what it demands |
| --- | --- |
| gradients | With $G$ the global batch, step $s$, counted from 1, takes rows $(s - 1)G$ to $sG - 1$, going round when they run out. Its gradient is one process's, within 1%, for the mean loss over those rows' tokens. No pass in training takes more than `--micro-batch` rows. $G$ is a multiple of four micro-batches |
| clipping | The whole model's gradient is clipped to `--max-norm` |
| two axes | In a step, each rank exchanges tensors within two different groups of ranks |
| memory | No rank's tensors exceed **14 MB**. That includes a collective's buffers and AdamW's temporaries, and both grow with your largest tensor |
| traffic | In a step, no rank sends more than **2.5 MB** between the nodes. Ranks 0 and 1 are one node. A collective that has ranks on both counts in full, by lab 01's formulas |
| the curve | At the end, `--out/curve.json` is a list with a dict for each step: `"loss"`, and `"grad_norm"` before clipping. After every `--every` steps, the dict also has `"val_loss"`: the mean over all the tokens of `--val`, which may have any number of rows |
| resuming | After every `--every` steps, it also saves a checkpoint in `--out`, in any format. Killed at any moment and started again, it goes on from the last whole one, and ends with the weights and the whole curve of a run that never stopped |
| the export | At the end, `--out/final` holds the trained model, for `from_pretrained` |

The budgets are for the check's run. Its model has 4 layers of width 128, 4 query heads, 2 key and value heads, and a head that is not tied to the embedding. That is 919,000 parameters: 3.7 MB, or 14.7 MB with their gradients and AdamW's two means.
It takes steps of 16 rows of 16 tokens, in micro-batches of 2. Only ordinary steps are measured, and not loading, validation, saving or the export.

**Work out both budgets on paper before you write any code.** Several designs meet them, and the most obvious ones miss. Each part has its own mark, though a fault in one can show in another. Start with the gradients, since
the other marks wait until those are roughly right, and add one part at a time.

> Lab 02's DDP had `no_sync`, for the passes that need not talk. FSDP2 has two such switches: `model.set_requires_gradient_sync(False)` holds back all its reductions, and `model.set_requires_all_reduce(False)` only HSDP's, between the replicas.
"""

# %% nbgrader={"solution": true, "grade_id": "capstone_script", "points": 48}
# %%writefile train.py
### BEGIN SOLUTION
"""HSDP: the two ranks of a node share one copy, and the nodes average their gradients once a step."""

import argparse
import json
import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM


def summed_loss(model, ids, labels):
    logits = model(ids, use_cache=False).logits[:, :-1]
    return F.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten(), reduction="sum")


def over_all_ranks(value):
    total = torch.tensor(float(value), dtype=torch.float64)
    dist.all_reduce(total)
    return total.item()


def backward(model, ids, labels, micro_batch):
    """Every rank is given the whole step's rows. Returns their loss."""
    rank, world_size = dist.get_rank(), dist.get_world_size()
    tokens = (labels[:, 1:] != -100).sum().item()
    passes = torch.arange(len(ids))[rank::world_size].split(micro_batch)
    own = 0
    for number, rows in enumerate(passes, 1):
        model.set_requires_all_reduce(number == len(passes))  # only the last pass crosses the nodes
        loss = summed_loss(model, ids[rows], labels[rows]) / tokens
        (world_size * loss).backward()  # FSDP averages, and we want the sum
        own += loss.item()
    return over_all_ranks(own)


@torch.no_grad()
def validate(model, ids, labels, micro_batch):
    """Every pass gathers weights, so all ranks must take as many. Rows with no loss make up the number."""
    rank, world_size = dist.get_rank(), dist.get_world_size()
    tokens = (labels[:, 1:] != -100).sum().item()
    spare = -len(ids) % world_size
    ids, labels = F.pad(ids, (0, 0, 0, spare)), F.pad(labels, (0, 0, 0, spare), value=-100)
    passes = torch.arange(len(ids))[rank::world_size].split(micro_batch)
    own = sum(summed_loss(model, ids[rows], labels[rows]).item() for rows in passes)
    model.reshard()  # the root stays gathered after a forward pass that no backward pass follows
    return over_all_ranks(own) / tokens


def save(model, optimizer, curve, out):
    """The curve is written last, and all at once, so it also marks the checkpoint as whole."""
    folder = f"{out}/checkpoint-{len(curve)}"
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder)
    if dist.get_rank() == 0:
        with open(f"{folder}/curve.part", "w") as file:
            json.dump(curve, file)
        os.replace(f"{folder}/curve.part", f"{folder}/curve.json")


def resume(model, optimizer, out, steps):
    """Returns the curve so far."""
    whole = [step for step in range(steps + 1) if os.path.exists(f"{out}/checkpoint-{step}/curve.json")]
    if not whole:
        return []
    folder = f"{out}/checkpoint-{max(whole)}"
    weights, moments = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    with open(f"{folder}/curve.json") as file:
        return json.load(file)


def main():
    parser = argparse.ArgumentParser()
    options = {str: "model data val out", int: "steps global-batch micro-batch every", float: "lr max-norm"}
    for kind, names in options.items():
        for name in names.split():
            parser.add_argument(f"--{name}", type=kind, required=True)
    args = parser.parse_args()

    dist.init_process_group("gloo")
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, use_kernels=False).train()
    for unit in [*model.model.layers, model]:
        fully_shard(unit, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    data, val = torch.load(args.data), torch.load(args.val)

    curve = resume(model, optimizer, args.out, args.steps)
    for step in range(len(curve) + 1, args.steps + 1):
        rows = torch.arange((step - 1) * args.global_batch, step * args.global_batch) % len(data["labels"])
        loss = backward(model, data["input_ids"][rows], data["labels"][rows], args.micro_batch)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), args.max_norm).full_tensor().item()
        optimizer.step()
        optimizer.zero_grad()
        curve.append({"loss": loss, "grad_norm": norm})
        if step % args.every == 0:
            curve[-1]["val_loss"] = validate(model, val["input_ids"], val["labels"], args.micro_batch)
            save(model, optimizer, curve, args.out)
            if dist.get_rank() == 0:
                print(f"step {step}: loss {loss:.3f}, validation {curve[-1]['val_loss']:.3f}, saved")

    weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    if dist.get_rank() == 0:
        model.save_pretrained(f"{args.out}/final", state_dict=weights)
        with open(f"{args.out}/curve.json", "w") as file:
            json.dump(curve, file)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
### END SOLUTION

# %%
labkit.check("capstone_script", "train.py")

# %% [markdown]
r"""
## 4. Prove it yourself

At work there is no check. What you have instead is the habit of every lab: run one process on the same rows, and compare. Here is that process, on the course's small task, with 21 rows held out.
"""

# %%
labkit.save_tiny_task("task")
rows = torch.load("task/tokens.pt")
train, val = ({name: column[part].clone() for name, column in rows.items()} for part in (slice(21, None), slice(21)))

RUNS = f"runs/lab16-{uuid.uuid4().hex[:6]}"
os.makedirs(RUNS)
torch.save(train, f"{RUNS}/train.pt")
torch.save(val, f"{RUNS}/val.pt")
os.environ.update(lab.variables_for(4), RUNS=RUNS, CUDA_VISIBLE_DEVICES="")

model, alone = labkit.tiny_model("tiny"), []
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for step in range(1, 31):
    taken = torch.arange((step - 1) * 16, step * 16) % len(train["labels"])
    loss = model(train["input_ids"][taken], labels=train["labels"][taken]).loss
    loss.backward()
    alone.append({"loss": loss.item(), "grad_norm": torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()})
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0:
        alone[-1]["val_loss"] = model(**val).loss.item()
alone = pd.DataFrame(alone, index=range(1, 31))
alone.dropna()

# %% [markdown]
r"""
Now yours, under the real torchrun. The first launch stops after 20 steps, as if its time on the cluster had run out. The second must go on from there.
"""

# %% language="bash"
# grep -q NotImplementedError train.py && echo "This cell runs your script. Come back to it once that is written." && exit
# set -e
# for STEPS in 20 30; do
#     echo "with --steps $STEPS:"
#     torchrun --nproc-per-node 4 --rdzv-backend loopback train.py --model task/model \
#         --data "$RUNS/train.pt" --val "$RUNS/val.pt" --out "$RUNS/mine" \
#         --steps $STEPS --global-batch 16 --micro-batch 2 --lr 3e-3 --max-norm 1.0 --every 10
# done

# %%
if labkit.passed("capstone_script"):
    from transformers import AutoModelForCausalLM

    with open(f"{RUNS}/mine/curve.json") as file:
        mine = pd.DataFrame(json.load(file), index=range(1, 31))
    curves = {"one process": alone["loss"], "four ranks, resumed after step 20": mine["loss"]}
    display(plots.lines(curves, dots=list(curves)[1:], title="Measured: your trainer", ylabel="loss"))

    exported = AutoModelForCausalLM.from_pretrained(f"{RUNS}/mine/final")
    gaps = {name: (mine[name] - alone[name]).abs().max() for name in alone}
    gaps["val_loss of the export"] = abs(exported(**val).loss.item() - alone["val_loss"][30])
    gaps["control: one step out of phase"] = (mine["loss"] - alone["loss"].shift()).abs().max()
    display(plots.differences(gaps, tolerance=1e-3, title="Over 30 steps"))

# %% [markdown]
r"""
## On GPUs

Your script is most of a real trainer. Before it spends money, change these. None of it has run on a GPU for this course.

| change | how | lab |
| --- | --- | --- |
| the device | NCCL, `torch.cuda.set_device` with `LOCAL_RANK`, and a mesh whose last axis stays inside a node | 02, 05 |
| the precision | compute in bf16, and keep the master weights and the gradients' reduction in fp32 | 05 |
| the loading | do not read the whole model on every rank | 05, 06 |
| the data | a chat template, a loss mask, and a shuffle that a checkpoint can take up again | 02, 11 |
| the learning rate | raise it from 0 over the first steps and then let it fall, and save the schedule's state too | 10 |

Then go up in steps. Compare a tiny model with one process, as you just did. Run the real model for 20 steps, and hold its memory and speed against the plan. Kill it once, and resume. Only then start the job.

## Defend your choices

Write each as you would to the person who pays, in 100 to 200 words. A full defence has an envelope's estimate, the limit that decided the layout, the nearest rival with the figure by which it loses, and the largest risk with what you would measure first.
The reasoning is marked, so a layout that missed its last mark can still be well defended. Double-click the cell below each question to write in it.

**1.** Defend your layout for the support bot.
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 7, "grade_id": "defend_support_bot"}
r"""
### BEGIN SOLUTION
The frozen base is 66 GB in bf16, or about 20 GB in NF4 with its embeddings, so memory is the first limit. The 4090 gives 236 peak TFLOPs for each unit of rent and the A6000 gives 172, so I want 4090s, and even NF4 leaves no room on one of those: it must be sharded. LoRA takes about 4 × 32e9 × 60e6 = 7.7e18 FLOPs, which is 32 card-hours at an MFU of 40%.
Eight 4090s with QLoRA, sharded over groups of four, need 19 GB each, and take 4.3 hours for 24. Four cards cost the same, but their 8.6 hours have a range of up to 13, which misses the morning. Plain LoRA on eight costs 27, because it gathers four times the bytes over PCIe; I would pay that if NF4 lost quality on the validation set.
The plan's memory for QLoRA under FSDP2 has been measured only on CPUs, and these cards may not reach PCIe's full speed, so I would first run 20 steps on rows of full length.
### END SOLUTION
"""

# %% [markdown]
r"""
**2.** Defend your layout for the legal model. Say what crosses the network, and how often.
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 7, "grade_id": "defend_legal_model"}
r"""
### BEGIN SOLUTION
The states are 16 × 70.6 = 1,130 GB, which is more than a node, so HSDP within a node cannot hold them. The job is 4.2e20 FLOPs, or 6.2 hours on 64 H100s at 30%. FSDP would send 141 GB of weights over a 12.5 GB/s link twice in each pass, and takes 25 hours: the network is the limit.
A pipeline of eight stages, one on each node, sends only activations between nodes, 67 MB for each micro-batch and each way. TP 4 with sequence parallelism stays on NVLink, and makes room to turn checkpointing off. With 64 micro-batches the bubble is 10%. That is 7.3 hours for 1,411. TP 8 halves the bubble, but its smaller matrices and longer all-reduces cost 1,712. A100s cost the same, and take 13.8 hours.
The planner's range for a pipeline is wide, from 3.7 to 14.7 hours, and its upper end misses both limits. I would time ten steps, and look for a stage that the head makes slow.
### END SOLUTION
"""

# %% [markdown]
r"""
**3.** Defend your layout for the code reader. Why would twice as many GPUs not halve the time?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 7, "grade_id": "defend_code_reader"}
r"""
### BEGIN SOLUTION
At this length, causal attention takes 103 GFLOPs for each token against 45 in the matrices, so 6ND is three times too low: the job is 5.9e19 FLOPs, and eight H100s would take over 8 hours. A step has two sequences, so there can be only two replicas, and 16 GPUs must split each sequence eight ways.
CP 8 keeps each ring inside a node. FSDP shards the 128 GB of states over all 16, and without resharding it gathers them over the network only once a step. That needs 39 GB, and takes 5.3 hours for 254. TP 8 is 4% cheaper, but its estimate has the wider range, and it would stop at the model's 8 key heads.
With 32 GPUs, the split must leave the node: a ring over the network takes 47 hours, and a pipeline with one micro-batch idles half the time. No measurement backs the time of context parallelism, and the margin is 13%, so I would time five steps first.
### END SOLUTION
"""

# %% [markdown]
r"""
**4.** Defend your trainer's design. Work out what one rank holds, and what it sends between the nodes in a step. Name a design that misses a budget, and by how much. Would yours still be the right one for the legal model?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 7, "grade_id": "defend_trainer"}
r"""
### BEGIN SOLUTION
I use HSDP: shards inside a node, and replicas between nodes. A rank holds half of the 14.7 MB of states, 7.4 MB. To that come the gathered embedding and head, about two gathered layers of 0.8 MB with a layer's gradient, and one micro-batch's activations, which leaves it under 14.
Between nodes it all-reduces its half of the gradient with one other rank, which sends 2 × ½ × 1.84 = 1.84 MB, once a step. With the all-reduce in both passes that would be 3.7 MB, over the budget. FSDP over all four holds less, but sends about ¾ × 3.7 MB three times in each pass, 16 MB in all. DDP's states alone are over the memory budget.
It would not do for the legal model, whose states do not fit in one node. There the copy itself must cross nodes, and a pipeline does that with the fewest bytes.
### END SOLUTION
"""

# %% [markdown]
r"""
## Remember

- Fix the tokens in a step first. The layout changes what a run costs, and must not change what it learns.
- Find the limit, and take the cheapest remedy for it. Put the axis that talks most on the fastest link.
- An estimate has a range. Twenty real steps are worth more than any plan.
- Trust a parallel run when its gradients equal one process's, and a checkpoint when you have killed the run and resumed it.

## Read more

- Narayanan et al., [Efficient Large-Scale Language Model Training on GPU Clusters Using Megatron-LM](https://arxiv.org/abs/2104.04473), 2021: how the axes trade against each other.
- Liang et al., [TorchTitan](https://arxiv.org/abs/2410.06511), 2024: a trainer like yours, grown up.
- Tazi et al., [The Ultra-Scale Playbook](https://huggingface.co/spaces/nanotron/ultrascale-playbook), 2025: thousands of layouts, measured.
- Austin et al., [How to Scale Your Model](https://jax-ml.github.io/scaling-book/), 2025: the envelope, taken much further.
"""

# %% [markdown]
r"""
## Hand in

Save the notebook, and run `!labkit grade 16_capstone.ipynb` in a new cell. It checks the saved file as your instructor
will, on new inputs. Then hand in that one file. Your script travels inside it, in its `%%writefile` cell.
"""
