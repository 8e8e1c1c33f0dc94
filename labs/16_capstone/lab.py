# %% [markdown]
r"""
# Lab 16 · Capstone

**You are given a model, some data, a price list and a deadline. Which layout will you run, and can you write its trainer?**

This lab teaches no new technique, and gives you no starting code. First you choose a layout for each of three jobs. You explain each choice in writing, as you would before you spend somebody's money.
Then you write a whole trainer in an empty file. It must combine two kinds of parallelism, which you choose.

| part | marked by | points |
| --- | --- | --- |
| three layouts | their checks, which use the planner | 8 each |
| the trainer | its check, in eight parts | 6 each |
| four written defences | your instructor | 7 each |

*You need:* labs 05, 06, 11 and 12. Two of the jobs also need the ideas of labs 13 to 15, but the trainer does not. *It takes:* 10 hours of your time. The computer needs 3 minutes.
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

Every technique of this course saves one resource, and spends more of another. So do not start with the most advanced technique. Start with the simplest layout, and find the limit that stops it. Choose the cheapest technique that removes this limit.
Then look again, because another limit now comes first.

![Five limits in the order in which to look for them, each with its remedies from the cheapest to the dearest, and the labs that teach them](figures/limits.png)

Before you open a planner, make three rough estimates by hand. They already rule out most layouts. Let the model have $N$ parameters, and let the job have $D$ tokens.

1. **How many GPUs must share one copy of the model?** Full fine-tuning needs $16N$ bytes of model states (lab 03). A frozen base model needs $2N$ bytes in bf16, or about $0.55N$ in NF4 (lab 06). Divide by the memory of one GPU, and leave room for the activations.
2. **How many hours does it take?** With short sequences, the job has about $6ND$ FLOPs (lab 12). Divide that by the number of GPUs, their peak FLOPs a second, and the MFU that you expect.
3. **Is the link fast enough?** For one micro-batch, compare the seconds of sending with the seconds of computing (lab 12).

**A worked example.** The job is a full fine-tune of Phi-4, which has 14.7 billion parameters, on 300 million tokens. Each step takes 64 sequences of 4,096 tokens. You have two nodes of eight A100s with 80 GB, and each node has a link of 100 Gb/s.

1. The model states are 16 × 14.7 = 235 GB. So one copy needs at least three GPUs. DDP cannot run, but one node has room for a whole copy.
2. At an MFU of 45%, the job takes 6 × 14.7e9 × 300e6 ÷ (16 × 312e12 × 0.45 × 3600) = 3.3 hours.
3. FSDP over all 16 GPUs gathers the 29 GB of bf16 weights over the network twice for every micro-batch. At 12.5 GB/s, that takes over 4 seconds, and the gradients must be sent too. A micro-batch of one sequence computes for less than 3 seconds. So the network is too slow for that layout.

> **Predict.** Which of these four layouts comes closest to 3.3 hours? What makes the others slower?
"""

# %%
job = {"model": "Phi-4", "seq_len": 4096, "tokens": "300M", "network_gbps": 100, "gpu": "A100-80GB", "gpus": 16}
layouts = {
    "FSDP, 4 micro-batches of 1": {"strategy": "fsdp2", "batch": 1, "grad_accum": 4},
    "FSDP, 1 micro-batch of 4": {"strategy": "fsdp2", "batch": 4},
    "HSDP, 4 micro-batches of 1": {"strategy": "hsdp", "batch": 1, "grad_accum": 4},
    "HSDP, 1 micro-batch of 4": {"strategy": "hsdp", "batch": 4},
}
plans = {name: labkit.plan(**job, **layout, price=1.6) for name, layout in layouts.items()}
plots.bars(
    {name: plan.hours for name, plan in plans.items()},
    limit=3.3,
    limit_label="the estimate by hand",
    title="Planned: Phi-4 on two nodes of A100s",
    xlabel="hours",
)


# %%
def side_by_side(plans):
    """Return a table with one row for each plan. It has the figures that you need to compare layouts."""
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
All four layouts take the same steps, so the model learns the same. But the first costs more than three times as much as the last. FSDP is slow because it sends the weights over the network for every micro-batch. HSDP gathers the weights inside each node, and sends only the gradients over the network.
That all-reduce can overlap only with the *last* backward pass of a step. One large micro-batch hides all of it, but the last of four small micro-batches hides only a part.

You will write a **defence** of each layout that you choose. A defence names the limit, the technique that removes it, the best alternative and why that is worse, and what could still go wrong. Here is a defence of the last layout:

> *The model states are 235 GB, so they must be sharded. Sharded over one node, they take 29 GB of each GPU. The limit is then the network. HSDP gathers the weights inside the node, and uses the network only once in a step.
> The best other strategy is FSDP over both nodes. It costs 116, or 103 without resharding, against our 92. The plan needs 44 GB of each GPU, which leaves a wide margin. The time is only an estimate, between 3.1 and 4.1 hours. So I would first run 20 steps, and measure the tokens a second.*

## 2. Three jobs

For each job, return a dict with your choices. Its keys are options of `labkit.plan`. A node has up to eight GPUs. The prices are for one GPU for one hour, and they are invented.

| you choose | with the keys |
| --- | --- |
| the machine | `gpu` and `gpus`, which you must always give |
| what is trained, and how it is sharded | `method`, `strategy`, `shard_size`, `reshard` |
| the other kinds of parallelism | `tp_size`, `sequence_parallel`, `pp_size`, `cp_size` |
| the micro-batches | `batch`, `grad_accum`, `checkpointing` |

A key that you leave out has the planner's default. The default method is `"full"`, the default strategy is `"ddp"`, and all the sizes are 1. Sequence parallelism is off, and activation checkpointing and resharding are on. Every job uses mixed precision and AdamW.
Under `"ddp"`, mixed precision means autocast, which keeps the residual stream in fp32. So TP and a pipeline send more bytes under `"ddp"` than under the other strategies, even with one replica.

Each job fixes its global batch, which is the number of sequences in one step, because that number changes what the model learns. Your layout must give exactly that number:

> global batch = data-parallel size × `batch` × `grad_accum`
>
> data-parallel size = `gpus` ÷ (`tp_size` × `pp_size` × `cp_size`)

Each job has four marks, and each mark needs the marks before it:

1. The run fits in memory. A plan that the planner calls uncertain does not count.
2. It meets the deadline.
3. It stays within the budget.
4. No other layout is *clearly* cheaper. Yours may cost up to 1.5 times as much as the cheapest layout that meets the deadline.

The marks use the planner's middle estimate. A real run can easily be 1.5 times slower or faster than that estimate. So the last mark does not distinguish between layouts that are closer than this, and you should not search for the last few percent.

You may choose a layout that labkit cannot launch, because you can now write your own trainer. Try as many plans as you like, but make the three estimates by hand first, because your defence needs them. Write the dict out in your answer, with no call to labkit.

### Exercise: a support bot

A small company wants Qwen3-32B to answer as its support staff do. It has 60 million tokens of past conversations, and it wants the adapters by the next morning.

| | |
| --- | --- |
| the run | `"lora"` or `"qlora"`; steps of 32 sequences of 2,048 tokens |
| for rent | one machine of 2, 4 or 8 cards, joined by PCIe: `"RTX-4090"` at 0.7, or `"A6000"` at 0.9 |
| the limits | 12 hours, and a budget of 50 |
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

How large is the frozen base model in bf16, and in NF4? Does it fit on one card of 24 GB, or on one of 48 GB? And which of the two cards gives more FLOPs for its price?

### Hint 2

Compare the cards in `labkit.planner.CARDS` by their peak FLOPs for each unit of rent, and take the better card. If the base model does not fit on it, shard the base model.
The cards are joined only by PCIe, so each all-gather is slow. Make the all-gathers small with the method that you choose. Make them rare with a large `batch` and a small `grad_accum`.

### Hint 3

The base model takes 66 GB in bf16, and about 20 GB in NF4. A 4090 has 24 GB, so even NF4 leaves no room for the activations without sharding. The 4090 gives 165 / 0.7 = 236 TFLOPs for each unit of rent, and the A6000 gives 172.
With 8 cards, each card takes 4 of the 32 sequences. Compare one micro-batch of 4 with four micro-batches of 1, in `side_by_side`.

### Why the answer works

The 4090 is the cheaper card for each FLOP, and sharding the NF4 base makes the model fit on it. One micro-batch in a step means that the weights are gathered as rarely as possible. Several other layouts on 4090s cost about the same.
"""

# %% [markdown]
r"""
### Exercise: a legal model

A publisher wants to continue the pretraining of Llama-3.1-70B on a billion tokens of court decisions, and to train all its weights. The cloud that holds its data has fast GPUs, but only an ordinary network.

| | |
| --- | --- |
| the run | `"full"`; steps of 64 sequences of 8,192 tokens |
| for rent | 16, 32 or 64 cards, with 100 Gb/s for each node: `"A100-80GB"` at 1.6, or `"H100"` at 3.0 |
| the limits | 20 hours, and a budget of 2,500 |
"""

# %%
legal = {"model": "Llama-3.1-70B", "seq_len": 8192, "tokens": "1B", "network_gbps": 100}
side_by_side({"a first try": labkit.plan(**legal, gpu="H100", price=3.0, gpus=64, strategy="fsdp2")})


# %% nbgrader={"solution": true, "grade_id": "legal_model", "points": 8}
def legal_model():
    ### BEGIN SOLUTION
    axes = {"tp_size": 4, "sequence_parallel": True, "pp_size": 8}
    return {"gpu": "H100", "gpus": 64, "strategy": "zero1", **axes, "grad_accum": 32}
    ### END SOLUTION


# %%
labkit.check("legal_model", legal_model)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Does one copy of the model states fit in one node? If it does not, something must cross the network for every micro-batch. Which kind of parallelism sends the least across it?

### Hint 2

Split the layers between the nodes with a pipeline. Inside a node, use tensor parallelism with sequence parallelism, which also divides the activations. If GPUs are left over, they form replicas. ZeRO-1 suits a pipeline, even with only one replica, because it sends bf16.
Then make the bubble small. Each replica needs many more micro-batches than there are stages, so keep `batch` small.

### Hint 3

The model states are 16 × 70.6 = 1,130 GB, and a node has 640 GB. So the states alone almost fill two nodes, and the activations need more.

Here is how to test a layout by hand. Take 64 GPUs, TP 8 and 4 stages. They make 64 / (8 × 4) = 2 replicas, and each replica takes 32 sequences. With `batch` = 4 there are 8 micro-batches, and the bubble is 3/11. With `batch` = 1 it is 3/35.
Then read the plan's table of times. It shows whether the bubble, TP or the replicas' traffic is the next thing to reduce.

### Why the answer works

One copy is larger than a node, so either weights or activations must cross the slow network. A pipeline sends only activations, which are far smaller. TP stays on NVLink inside a node. Micro-batches of one sequence keep both the bubble and the activations small.
"""

# %% [markdown]
r"""
### Exercise: a code reader

A team wants Llama-3.1-8B to read a whole repository of code at once. It has only 3,000 examples, and each is very long. So the global batch must be small.

| | |
| --- | --- |
| the run | `"full"`; 400 million tokens, in steps of 2 sequences of 131,072 |
| for rent | 8, 16 or 32 cards, with 100 Gb/s for each node: `"A100-40GB"` at 1.3, or `"H100"` at 3.0 |
| the limits | 7 hours, and a budget of 500 |

The sliders below start from this job. You can also use them for the other two jobs.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

A step has only two sequences. So how large can the data-parallel size be? What must the other GPUs split? And is $6ND$ still a good estimate for sequences this long?

### Hint 2

First find how many GPUs of which kind can meet the deadline, with attention's FLOPs included. At most two groups of GPUs can take different sequences, so each group must split one sequence among its GPUs.
Use lab 15's formula to see whether a ring could cross this network. The model states must be sharded too.

### Hint 3

At this length, a token costs 45 GFLOPs in the matrices. Lab 12's formula adds 206 GFLOPs for attention, but a causal kernel skips half of them. So the job has 148e9 × 400e6 = 5.9e19 FLOPs.
With activation checkpointing, an H100 does about 250 TFLOPs of them a second, so one H100 would need 66 hours. Divide that by 8, 16 and 32 GPUs.

At 100 Gb/s, a ring hides its traffic only with about 20,000 tokens on each rank. CP 16 would give each rank 8,192.

### Why the answer works

Eight H100s are too slow for the deadline. Sixteen give each of the two sequences one node, so context parallelism stays on NVLink. With 32 GPUs, each sequence would be split across the slow network, so the cost would rise much more than the speed.
"""

# %% [markdown]
r"""
## 3. The trainer

Now your cluster is four processes. They stand for two nodes with two GPUs each. The model is too large for one of these GPUs, and the link between the nodes is slow.

![Four ranks in two nodes. Each rank has a budget of 14 MB, sending inside a node is free, and each rank may send 2.5 MB to the other node in a step](figures/budgets.png)

### Build: a trainer on two axes

Write the script `train.py`, which is launched like this:

```sh
torchrun --nproc-per-node 4 train.py --model FOLDER --data train.pt --val val.pt --out FOLDER \
    --steps 30 --global-batch 16 --micro-batch 2 --lr 3e-3 --max-norm 1.0 --every 10
```

It must fine-tune all the weights of the Qwen3 in `--model`, which is stored in fp32. Train in fp32, with the gloo backend. Arrange the four ranks as a 2 × 2 mesh. Each axis of the mesh is one kind of parallelism, and you choose the two: replicas, shards, tensor parallelism, pipeline parallelism or context parallelism.
You can use PyTorch and transformers freely, but not labkit. Each rank must use one `torch.optim.AdamW`, with the learning rate `--lr` and otherwise its default settings.

The files `--data` and `--val` each hold a dict with `input_ids` and `labels`, as in lab 02. Both tensors have the shape [rows, tokens]. The labels are not shifted yet, and a label of −100 carries no loss. A row may have no loss at all.

The check has eight parts:

1. **Gradients.** Let $G$ be the global batch, and count the steps from 1. Step $s$ takes the rows from $(s - 1)G$ to $sG - 1$. After the last row, continue with row 0. The step's loss is the mean over all the tokens of those rows that carry a loss.
   Its gradient must equal one process's, within 1%. No forward pass in training may take more than `--micro-batch` rows. $G$ is a multiple of four times `--micro-batch`.
2. **Clipping.** Clip the gradient of the whole model to the norm `--max-norm`.
3. **Two axes.** In each step, every rank exchanges tensors within two different groups of ranks, one for each axis. The four ranks must share the work: no two of them may repeat the same computation in an MLP. Each takes other rows, other tokens, other layers, or another slice of the matrices.
4. **Memory.** The tensors of a rank may never take more than **14 MB**. This includes the buffers of collectives and the temporary tensors of AdamW. Both of these grow with your largest tensor.
5. **Traffic.** In one step, no rank may send more than **2.5 MB** between the nodes. Ranks 0 and 1 are one node, and ranks 2 and 3 are the other. If a collective has ranks on both nodes, all its bytes count, by lab 01's formulas.
6. **The curve.** At the end, write `curve.json` into `--out`. It holds a list with one dict for each step. The dict has the step's `"loss"`, and its `"grad_norm"` before clipping.
   After every `--every` steps, the dict also has `"val_loss"`. That is the mean loss over all the tokens of `--val`, after the step's update. `--val` can have any number of rows.
7. **Resuming.** After every `--every` steps, also save a checkpoint into `--out`, in any format. The script can be killed at any moment, even during a save, and started again.
   It must then continue from the last complete checkpoint. It must end with the same weights and the same whole curve as a run that never stopped.
8. **The export.** At the end, the folder `final` in `--out` must hold the trained model, so that `from_pretrained` can load it.

The two budgets are for the check's main run. Its model has 4 layers of width 128, with 4 query heads and 2 key and value heads. The head is not tied to the embedding. The model has 919,000 parameters, which take 3.7 MB. With their gradients and AdamW's two states, they take 14.7 MB.
Each step of that run takes 16 rows of 16 tokens, in micro-batches of 2 rows. The budgets apply only to ordinary steps. They do not apply to loading, validation, saving or the export.

**Work out both budgets on paper before you write any code.** Several designs meet them, but the most obvious designs do not. Each part has its own mark, although a mistake in one part can also fail another.
Start with the gradients, because the other parts are marked only when the gradients are roughly right. Then add one part at a time. The check launches your script several times, so it takes a minute or two.

> Lab 02's DDP had `no_sync`, which skips the all-reduce for all the micro-batches but the last. FSDP2 has two such switches. `model.set_requires_gradient_sync(False)` skips all its reductions. `model.set_requires_all_reduce(False)` skips only HSDP's all-reduce between the replicas.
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
    """Every rank is given all the step's rows, and computes on its own share. Return the loss of all the rows."""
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
    """Every forward pass gathers weights, so all the ranks must do equally many. We add rows with no loss for that."""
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
    """Load the last complete checkpoint, if there is one. Return the curve so far."""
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

The model states take 14.7 MB, and a rank may hold 14 MB. So how many ranks must share one copy? The whole gradient takes 3.7 MB, and a rank may send 2.5 MB to the other node. So what may cross between the nodes, and how often in a step?

### Hint 2

One design is lab 05's HSDP. Each node holds one copy of the model, sharded over its two ranks, and the two nodes are replicas. Each rank then sends only its half of the gradient to the other node. That is within the budget if it happens once in a step, and not once for each micro-batch.

All four ranks take different rows. Divide each summed loss by the number of targets in the *whole* step, and remember that FSDP averages the gradients over all four ranks.
In validation, every forward pass gathers weights, so the ranks must do equally many passes. A checkpoint is complete only when all the ranks have written their files. So write a small marker file last, and resume only from a folder that has the marker.

### Hint 3

Here is an outline of that design. Run the check after each part.

1. Start the process group, and make a 2 × 2 mesh whose *second* axis is the shards. Load the model, shard each layer and then the whole model, and make the optimizer.
2. In each step, give each rank 4 of the 16 rows, in two micro-batches. Turn the all-reduce on only for the last micro-batch. If the step has 100 targets, call `backward` on each summed loss multiplied by 4/100.
3. Clip, update, and clear the gradients. The norm that `clip_grad_norm_` returns is a DTensor. The step's loss for the curve needs an all-reduce.
4. For validation, add rows whose labels are all −100, until the ranks have equally many rows.
5. Save the model and the optimizer with `torch.distributed.checkpoint`, as in lab 05, into a new folder for each checkpoint. Then one rank writes the curve under a temporary name, and renames it. That file is the marker.
6. At the start, load the newest folder that has a marker. The length of its curve says which step comes next.
7. At the end, all the ranks gather the full state dict, and one rank saves it with `save_pretrained`.

### Why the answer works

Sharding over two ranks halves the model states to 7.4 MB, which leaves room for the gathered layers and the activations. All the gathering stays inside a node. Between the nodes, each rank all-reduces its half of the gradient once, which sends 1.84 MB.
Renaming a file happens completely or not at all, so a kill can never leave a marker on an incomplete checkpoint. TP inside a node with replicas between the nodes also meets the budgets, and so does a pipeline between the nodes.
"""

# %% [markdown]
r"""
## 4. Prove it yourself

At work, nobody gives you a check. So do what every lab of this course has done: run one process on the same rows, and compare the results. The next cell is that one process. It trains on the course's small task, and holds out 21 rows for validation.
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
Now run your script with the real torchrun. The first launch stops after 20 steps, as if its time on the cluster had run out. The second launch must continue from that point.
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

Your script is already most of a real trainer. Make these five changes before you run it on rented GPUs. None of this has been run on a GPU for this course.

| change | how | labs |
| --- | --- | --- |
| the device | Use NCCL, and call `torch.cuda.set_device` with `LOCAL_RANK`. Keep the last axis of the mesh inside a node. | 02, 05 |
| the precision | Compute in bf16. Keep the master weights in fp32, and reduce the gradients in fp32. | 05 |
| the loading | Do not read the whole model on every rank. | 05, 06 |
| the data | Add a chat template and a loss mask. Shuffle the rows in a way that a resumed run can repeat. | 02, 11 |
| the learning rate | Add a warm-up and a decay. Save the schedule's state in the checkpoint too. | 10 |

Then scale up in stages:

1. Compare a tiny model with one process, as you have just done.
2. Run the real model for 20 steps. Compare its memory and its speed with the plan.
3. Kill that run once, and resume it.
4. Only then start the real job.

## Defend your choices

Write each defence for the person who pays for the run, in 100 to 200 words. A full defence has four parts:

- your own estimates of the memory and the hours, made by hand;
- the limit that decided the layout, and how your layout removes it;
- the best alternative, with a figure that shows how it compares;
- the largest risk, and what you would measure first.

Only the reasoning is marked here. So you can defend a layout well even if it missed a mark of its check. Double-click the cell below each question to write in it.

**1.** Defend your layout for the support bot.
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 7, "grade_id": "defend_support_bot"}
r"""
### BEGIN SOLUTION
The frozen base model takes 66 GB in bf16, or about 20 GB in NF4. So memory is the first limit. A 4090 gives 236 peak TFLOPs for each unit of rent, and an A6000 gives 172, so I want 4090s. Even the NF4 model leaves no room on one 4090, so it must be sharded. LoRA needs about 4 × 32e9 × 60e6 = 7.7e18 FLOPs. At an MFU of 40%, that is 32 hours of one card.
I choose eight 4090s with QLoRA, sharded over groups of four. Each card needs 19 GB, and the job takes 4.3 hours and costs 24. Four cards cost the same, but they could take up to 13 hours, which misses the morning. Plain LoRA on eight cards costs 27, which the estimate cannot tell from 24. I would switch to it if NF4 lowered the quality on the validation set.
These cards may not reach the full speed of PCIe. So I would first run 20 steps on rows of full length, and measure the memory and the speed.
### END SOLUTION
"""

# %% [markdown]
r"""
**2.** Defend your layout for the legal model. Say what crosses the network, and how often.
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 7, "grade_id": "defend_legal_model"}
r"""
### BEGIN SOLUTION
The model states are 16 × 70.6 = 1,130 GB. That is more than a node has, so HSDP within a node cannot hold them. The job has 4.2e20 FLOPs, which is 7.4 hours on 64 H100s at an MFU of 25%. FSDP would send 141 GB of weights over a link of 12.5 GB/s twice for each micro-batch. It takes 25 hours and costs 4,814. So the network is the limit.
I choose a pipeline of eight stages on 64 H100s, with TP 4 and two replicas. TP stays on NVLink. Only the activations and their gradients cross the network, which is 134 MB each way for each micro-batch of a replica. With 32 micro-batches, the bubble is 18%. The job takes 9.1 hours, and costs 1,740.
The best alternative is 32 H100s in four stages, which costs 1,387. But the estimates for pipelines are uncertain by a factor of two. That layout could take 29 hours, and mine at most 18, which still meets the deadline. I would first time ten steps, and look for a slow last stage.
### END SOLUTION
"""

# %% [markdown]
r"""
**3.** Defend your layout for the code reader. Why would twice as many GPUs not halve the time?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 7, "grade_id": "defend_code_reader"}
r"""
### BEGIN SOLUTION
At this length, attention costs 103 GFLOPs for each token, if the masked half is skipped, and the matrices cost 45. So 6ND is three times too low. The job has 5.9e19 FLOPs, and eight H100s would need over 8 hours. A step has two sequences, so there can be only two replicas. With 16 GPUs, eight GPUs must therefore share each sequence.
I choose CP 8, which keeps each ring inside a node. FSDP shards the 128 GB of model states over all 16 GPUs. Without resharding, it gathers the weights over the network only once in a step. Each GPU needs 39 GB. The job takes 5.0 hours, and costs 240. TP 8 costs 245, which the estimate cannot tell from 240.
With 32 GPUs, each sequence must be split across two nodes, and the slow network then carries traffic in every layer. The best such layout takes 4.3 hours and costs 408. No measurement supports the planner's time for CP, and the upper end of its range misses the deadline. So I would first time five steps.
### END SOLUTION
"""

# %% [markdown]
r"""
**4.** Defend your trainer's design. Work out how many bytes one rank holds, and how many it sends between the nodes in one step. Name another design that misses a budget, and say by how much. Would your design also be right for the legal model?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 7, "grade_id": "defend_trainer"}
r"""
### BEGIN SOLUTION
I use HSDP, with shards inside a node and replicas between the nodes. A rank holds half of the 14.7 MB of model states, which is 7.4 MB. It also holds the gathered embedding and head, about two gathered layers of 0.8 MB each, one layer's gradient, and one micro-batch's activations. Together, that is less than 14 MB.
Between the nodes, a rank all-reduces its half of the gradient with one other rank, once in a step. That sends 2 × ½ × 1.84 = 1.84 MB. An all-reduce after each of the two micro-batches would send 3.7 MB, which is over the budget. FSDP over all four ranks holds less, but it sends ¾ × 3.7 MB three times for each micro-batch, or 16 MB in a step. DDP's model states alone are over the memory budget.
My design would not suit the legal model, because its model states do not fit in one node. There, one copy must be spread over several nodes, and a pipeline does that with the least traffic.
### END SOLUTION
"""

# %% [markdown]
r"""
## Remember

- Choose the global batch first. The layout changes what a run costs, but it must not change what the model learns.
- Find the limit, and choose the cheapest technique that removes it. Put the axis that communicates most on the fastest link.
- An estimate has a range. Measure twenty real steps before you trust a plan.
- Trust a parallel run only when its gradients equal one process's. Trust a checkpoint only when you have killed the run and resumed it.

## Read more

- Narayanan et al., [Efficient Large-Scale Language Model Training on GPU Clusters Using Megatron-LM](https://arxiv.org/abs/2104.04473), 2021. It compares the costs of the kinds of parallelism.
- Liang et al., [TorchTitan](https://arxiv.org/abs/2410.06511), 2024. It describes a full-size trainer that is built like yours.
- Tazi et al., [The Ultra-Scale Playbook](https://huggingface.co/spaces/nanotron/ultrascale-playbook), 2025. It measures thousands of layouts.
- Austin et al., [How to Scale Your Model](https://jax-ml.github.io/scaling-book/), 2025. It takes the estimates by hand much further.
"""

# %% [markdown]
r"""
## Hand in

Save the notebook, and run `!labkit grade 16_capstone.ipynb` in a new cell. It checks the saved file as your instructor
will, on new inputs. Then hand in that one file. It contains your script, in the `%%writefile` cell.

Next: [Lab 17 · Preference tuning](17_preference_tuning.ipynb), which starts the three labs on post-training.
"""
