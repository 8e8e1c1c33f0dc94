# %% [markdown]
r"""
# Lab 05 · FSDP2 and DeepSpeed

**How do you launch a sharded fine-tune, know that it really is sharded, and survive its crash?**

You have built ZeRO. In practice you use one of two libraries: PyTorch's FSDP2, or DeepSpeed. This lab has two halves, which suit two sittings. In the first you learn FSDP2's parts, and write a
training script that shards, mixes precisions and resumes after a crash. In the second you write the same loop for DeepSpeed, and then let a config file do the choosing, on one node and on several.

*You need:* lab 04, and your script from lab 02. *It takes:* 5 hours, 3 minutes of them computing.
"""

# %% tags=["parameters"]
TIER = "cpu"

# %% tags=["setup"]
import os
import uuid

import pandas as pd
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import labkit
from labkit import configs, plots

lab = labkit.start(TIER)

# %% [markdown]
r"""
## 1. Shards and units

FSDP2 is one function. `fully_shard(module, mesh=mesh)` cuts each of the module's weights along its first dimension, and adds hooks that do
what you did by hand in lab 04. A **mesh** is the ranks arranged in a grid; for now, one row. Each weight becomes a
**DTensor**, which knows its whole shape and holds only this rank's part.
"""


# %%
def look_inside(rank, world_size):
    layer = torch.nn.Linear(4, 6)
    fully_shard(layer, mesh=dist.init_device_mesh("cpu", (world_size,)))
    return f"{type(layer.weight).__name__} of {list(layer.weight.shape)}, holding {list(layer.weight.to_local().shape)}"


labkit.spawn(look_inside, world_size=3)

# %% [markdown]
r"""
A DTensor's `to_local()` is the part that is here. Its `full_tensor()` is the whole, and is an all-gather, so every rank must call it. Other operations work as if it were whole: an optimizer updates
each part where it lies, and `clip_grad_norm_` adds up the squares over the ranks, as you did. These are new parameters, so **make the optimizer after sharding**.

Each call of `fully_shard` makes one **unit**: the weights that are gathered together, in one message, when that module runs. A call takes all
the weights below the module that no earlier call has taken, so you work from the inside out.

![A model with an embedding, three layers and a head. Each layer is a unit of its own. The call on the whole model comes last, and takes the embedding, the last norm and the head.](figures/units.png)

> **Predict.** You could make the whole model one unit, or every small module. What does each choice do to the largest message, and to the number of messages?
"""


# %%
def gathers_with(rank, world_size, model, is_unit):
    mesh = dist.init_device_mesh("cpu", (world_size,))
    for module in reversed(list(model.modules())):  # from the inside out
        if module is model or is_unit(module):
            fully_shard(module, mesh=mesh)
    model(torch.randint(512, (1, 8)))


choices = {"one unit": lambda module: False, "a unit for each matrix": lambda module: isinstance(module, torch.nn.Linear)}
for name, is_unit in choices.items():
    with labkit.record() as recording:
        labkit.spawn(gathers_with, labkit.tiny_model("tiny", num_hidden_layers=8), is_unit)
    sizes = recording.to_frame().query("rank == 0 and kind == 'all_gather'").bytes
    print(f"{name:<23} {len(sizes):>2} gathers, the largest of {sizes.max() / 1e6:.2f} MB")

# %% [markdown]
r"""
With one unit, the whole model is in memory for the whole pass, and nothing can compute until all of it has arrived. With tiny units you pay the latency over and over.
The usual choice lies between them.
"""

# %% [markdown]
r"""
### Exercise: shard a transformer

`model` is a Qwen3, and its decoder layers are `model.model.layers`. Shard all of its weights, in place, so that one whole layer is gathered at a time, and is freed again after its forward pass.
"""


# %% nbgrader={"solution": true, "grade_id": "shard_model"}
def shard_model(model, mesh):
    ### BEGIN SOLUTION
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)
    ### END SOLUTION


# %%
labkit.check("shard_model", shard_model)

# %%
if labkit.passed("shard_model"):

    def one_step(rank, world_size, model):
        shard_model(model, dist.init_device_mesh("cpu", (world_size,)))
        tokens = torch.randint(512, (4, 128))
        for name in ["warm-up", "step"]:
            dist.barrier()
            with labkit.span(name):
                with labkit.span("forward"):
                    loss = model(tokens, labels=tokens).loss
                with labkit.span("backward"):
                    loss.backward()

    with labkit.record() as recording:
        labkit.spawn(one_step, labkit.tiny_model("tiny", num_hidden_layers=4))
    display(plots.timeline(recording.within("step"), "Four layers: gather each going forward; gather and reduce each going back"))

# %% [markdown]
r"""
## 2. Mixed precision, FSDP's way

In lab 03, autocast rounded each weight to bf16 as a matrix product met it. FSDP has a better moment to do that: just before the weight is sent.

![A rank's fp32 shard is rounded to bf16 and all-gathered. Forward and backward run in bf16. The gradient is widened to fp32 and reduce-scattered, and AdamW updates the fp32 shard.](figures/precision.png)

The shards are the master weights, so they cost only $1/N$ as much, and the all-gathers carry half the bytes. You ask for this with a `MixedPrecisionPolicy`, which you pass to **every** `fully_shard`.
Its `param_dtype` is for gathering and computing. Its `reduce_dtype` is for averaging the gradients, and fp32 is the safe choice, because a sum over many ranks in bf16 loses digits.
"""


# %%
def types_in_use(rank, world_size):
    layer = torch.nn.Linear(64, 64, bias=False)
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    fully_shard(layer, mesh=dist.init_device_mesh("cpu", (world_size,)), mp_policy=policy)
    output = layer(torch.randn(2, 64))
    output.sum().backward()
    return {"shard": layer.weight.dtype, "output": output.dtype, "gradient": layer.weight.grad.dtype}


with labkit.record() as recording:
    print(labkit.spawn(types_in_use)[0])
sent = recording.to_frame().query("rank == 0")
sent.assign(bytes_for_each_weight=sent.bytes / 64**2)[["kind", "bytes_for_each_weight"]]

# %% [markdown]
r"""
The shards keep whatever type the model was **loaded** in. Most published models are stored in bf16, and `from_pretrained` keeps that unless you pass `dtype=torch.float32`. Forget it, and there are no
master weights: the run looks the same, and lab 03's small updates are rounded away.

Unlike autocast, this policy runs *everything* in bf16, so call `.float()` on the logits before you take the loss.

Cards from before 2020, such as the T4 and the V100, have no bf16, only **fp16**. That has more digits but a far smaller range, and small gradients round to zero in it. So the loss is multiplied by a large
**loss scale** before backward, and the gradients are divided by it afterwards. If they overflow instead, the step is skipped and the scale is halved; after many good steps it is doubled again. `torch.amp.GradScaler` does all this, on FSDP2's shards too, and trainers use it when you ask for `fp16`.
"""

# %% [markdown]
r"""
## 3. Checkpoints

Long runs get interrupted: a card fails, or your time is up. A **checkpoint** is all that is needed to continue: the weights, the optimizer's state, and how far you have got.
(It has nothing to do with activation checkpointing.)

For Qwen3-8B that is 12 bytes a parameter, 98 GB. Gathering it on rank 0 would need that much memory in one place, while every other rank waits. So PyTorch's **distributed
checkpoint** (`dcp`) lets each rank write its own part, all at the same time:
"""

# %%
RUNS = f"runs/lab05-{uuid.uuid4().hex[:6]}"  # a new folder each time, because no run is ever overwritten


def save_a_step(rank, world_size, folder):
    model = fully_shard(torch.nn.Linear(256, 12), mesh=dist.init_device_mesh("cpu", (world_size,)))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(1, 256)).sum().backward()
    optimizer.step()

    model_state, optimizer_state = get_state_dict(model, optimizer)  # dicts of DTensors, by each weight's name
    dcp.save({"model": model_state, "optimizer": optimizer_state}, checkpoint_id=folder)


labkit.spawn(save_a_step, f"{RUNS}/small")
sorted(os.listdir(f"{RUNS}/small"))

# %% [markdown]
r"""
There is a file from each rank, and an index, `.metadata`, which records which part of which tensor each file holds. So any number of ranks can read their own parts back:

![Two files hold rows 0 to 5 and 6 to 11 of a weight. Three ranks each load four rows, and the middle one reads from both files.](figures/resharding.png)

The index is written **last**, once every rank has finished. A folder without it is a save that was cut short.
"""

# %% [markdown]
r"""
### Exercise: load at another world size

Restore a checkpoint like that one into a freshly sharded model and optimizer, so that training goes on exactly as it would have. `dcp.load` takes the same arguments as `dcp.save`, and *fills in* the dict
that you pass it: that is how it knows which parts this rank wants. Not all of an optimizer's state is tensors: the learning rate is part of it too. So afterwards, hand both dicts back with
`set_state_dict(model, optimizer, model_state_dict=..., optim_state_dict=...)`.
"""


# %% nbgrader={"solution": true, "grade_id": "load_sharded"}
def load_sharded(model, optimizer, folder):
    ### BEGIN SOLUTION
    model_state, optimizer_state = get_state_dict(model, optimizer)
    dcp.load({"model": model_state, "optimizer": optimizer_state}, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=model_state, optim_state_dict=optimizer_state)
    ### END SOLUTION


# %%
labkit.check("load_sharded", load_sharded)

# %% [markdown]
r"""
## 4. A script that survives

You now have all the parts but a few small ones.

- On a fresh optimizer, `get_state_dict` takes a dummy step, to make the tensors that `dcp.load` will fill. So call it only when you are about to save or load.
- `model.activation_checkpointing_enable()` turns on lab 03's recomputation in a transformers model. It acts only after `model.train()`.
- A checkpoint is for resuming, and `from_pretrained` cannot load it. For the finished model, *every* rank calls
  `get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))`, from the same module as `get_state_dict`. That leaves the whole weights on rank 0, for
  `model.save_pretrained(folder, state_dict=...)`.
- A resumed run must find its place in the data, even on another number of ranks. The easy way is to make a step's examples depend on nothing but the step's number.
"""

# %% [markdown]
r"""
### Build: fine-tune with FSDP2

Start from your script of lab 02. The model, the data, AdamW and the weighing of tokens are as they were there.

```sh
torchrun --nproc-per-node N train_fsdp.py --model FOLDER --data tokens.pt --out FOLDER \
    --steps 60 --global-batch 16 --lr 3e-3 --max-norm 1.0 --save-every 20 [--bf16]
```

- The model is sharded as in section 1's exercise, with activation checkpointing.
- With `--bf16`, it computes in bf16 from fp32 master weights, and averages the gradients in fp32. Without, all is fp32. The model on disk may be in either type.
- The data is shuffled already. With $G$ the global batch, step $s$, counted from 0, takes examples $sG$ to $sG + G - 1$, going round to the start when they run out. The world size divides $G$.
- The gradient is clipped to `--max-norm`.
- After every `--save-every` steps, it writes a distributed checkpoint in a folder of its own in `--out`. Started again with the same `--out`, it goes on from the last **whole** one, on any number of ranks.
- At the end, `--out/final` holds the model, for `from_pretrained`.

The check kills your script in the middle of a save, and starts it again on three ranks. Ours has about 60 lines.
"""

# %% nbgrader={"solution": true, "grade_id": "fsdp_script"}
# %%writefile train_fsdp.py
### BEGIN SOLUTION
import argparse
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
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM

parser = argparse.ArgumentParser()
for kind, names in {str: "model data out", int: "steps global-batch save-every", float: "lr max-norm"}.items():
    for name in names.split():
        parser.add_argument(f"--{name}", type=kind, required=True)
parser.add_argument("--bf16", action="store_true")
args = parser.parse_args()

device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()

model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, use_kernels=False).train()
model.activation_checkpointing_enable()
mesh = dist.init_device_mesh(device.type, (world_size,))
policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16 if args.bf16 else None, reduce_dtype=torch.float32)
for unit in [*model.model.layers, model]:
    fully_shard(unit, mesh=mesh, mp_policy=policy)  # this also moves it to the device
optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)

saved = [step for step in range(args.steps + 1) if os.path.exists(f"{args.out}/checkpoint-{step}/.metadata")]
done = max(saved, default=0)
if done:
    model_state, optimizer_state = get_state_dict(model, optimizer)
    dcp.load({"model": model_state, "optimizer": optimizer_state}, checkpoint_id=f"{args.out}/checkpoint-{done}")
    set_state_dict(model, optimizer, model_state_dict=model_state, optim_state_dict=optimizer_state)

data = torch.load(args.data)
for step in range(done, args.steps):
    examples = (step * args.global_batch + torch.arange(args.global_batch)) % len(data["labels"])
    tokens = (data["labels"][examples, 1:] != -100).sum().item()  # every rank can count the whole step's
    mine = examples[rank::world_size]
    logits = model(data["input_ids"][mine].to(device), use_cache=False).logits[:, :-1].float()
    targets = data["labels"][mine, 1:].to(device)
    loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum") * world_size / tokens
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), args.max_norm)
    optimizer.step()
    optimizer.zero_grad()

    if (step + 1) % args.save_every == 0:
        model_state, optimizer_state = get_state_dict(model, optimizer)
        dcp.save({"model": model_state, "optimizer": optimizer_state}, checkpoint_id=f"{args.out}/checkpoint-{step + 1}")
        if rank == 0:
            print(f"step {step + 1}: saved, with a loss of {loss.item():.3f} on rank 0")

whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
if rank == 0:
    model.save_pretrained(f"{args.out}/final", state_dict=whole)
dist.barrier()
dist.destroy_process_group()
### END SOLUTION

# %%
labkit.check("fsdp_script", "train_fsdp.py")

# %% [markdown]
r"""
Launch it. Then try what the check did: raise `--steps`, press Stop after a save, and run the cell again.
"""

# %%
labkit.save_tiny_task("task")
os.environ.update(RUNS=RUNS, **lab.variables_for(2))

# %% language="bash"
# grep -q NotImplementedError train_fsdp.py && echo "This cell runs your script. Come back to it once that is written." && exit
# torchrun --nproc-per-node 2 --rdzv-backend loopback train_fsdp.py --model task/model --data task/tokens.pt --out "$RUNS/mine" \
#     --steps 40 --global-batch 16 --lr 3e-3 --max-norm 1.0 --save-every 20
# ls "$RUNS/mine"

# %% [markdown]
r"""
## 5. The same loop in DeepSpeed

FSDP2 changes the model and leaves the loop to you. DeepSpeed, the library that ZeRO came from, takes over the loop. You describe the run in a dict, and get back an **engine** that
stands in for both the model and the optimizer:

| with FSDP2 | with DeepSpeed |
| --- | --- |
| `dist.init_process_group(...)` | `deepspeed.init_distributed()` |
| `fully_shard(...)` | `engine, _, _, _ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)` |
| `model(x)`, on your device | `engine(x)`, on `engine.device` |
| `loss.backward()` | `engine.backward(loss)` |
| clip, `optimizer.step()`, `zero_grad()` | `engine.step()` |
| `dcp.save`, `dcp.load` | `engine.save_checkpoint(folder)`, `engine.load_checkpoint(folder)` |

All that is missing on the right has moved into the config. Here is one, for stage 3. DeepSpeed calls one rank's `batch` the *micro-batch*.
"""

# %%
for folder, ranks in {"configs/lab05": 2, "configs/lab05/four": 4}.items():
    configs.write(folder, processes=ranks, device=lab.device_for(ranks))

# %% language="bash"
# cat configs/lab05/zero3.json

# %% [markdown]
r"""
`"auto"` is not DeepSpeed's own: it leaves a value for Hugging Face's trainer to fill in. In your own script, write the number or leave the key out. Of the three batch sizes, DeepSpeed works out any one from the other two.

To **offload** is to keep something in the memory of the **host**, which is the machine's ordinary RAM, instead of the GPU's. The optimizer's state is the best candidate, since it is 12 of the 16 bytes and is touched only once in a step. The price is that the CPU then does the update.
"""

# %% [markdown]
r"""
### Exercise: a DeepSpeed config to a brief

Return the config as a dict, with no `"auto"` in it.

- A step takes `global_batch` examples, on `gpus` ranks that each take `batch` at a time.
- Train in bf16 and shard everything. Keep the optimizer's state in the host's memory, and the weights on the GPUs.
- When a trainer saves the model, it must load with plain `from_pretrained`.
"""


# %% nbgrader={"solution": true, "grade_id": "deepspeed_config"}
def deepspeed_config(gpus, global_batch, batch):
    ### BEGIN SOLUTION
    return {
        "train_batch_size": global_batch,
        "train_micro_batch_size_per_gpu": batch,
        "gradient_accumulation_steps": global_batch // (gpus * batch),
        "bf16": {"enabled": True},
        "zero_optimization": {
            "stage": 3,
            "offload_optimizer": {"device": "cpu"},
            "stage3_gather_16bit_weights_on_model_save": True,
        },
    }
    ### END SOLUTION


# %%
labkit.check("deepspeed_config", deepspeed_config)

# %% [markdown]
r"""
### Exercise: fine-tune with DeepSpeed

Write `train_deepspeed.py`. It is your FSDP2 script at ZeRO stage 3, in fp32, without `--save-every`, `--bf16` and activation checkpointing. The steps and `--out/final` must be the same. Four things are new:

- Pass in PyTorch's own AdamW. If the config names the optimizer, DeepSpeed compiles its own.
- Set `reduce_bucket_size` to a million or so. By default that one buffer takes 2 GB, however small the model is.
- Between uses, stage 3 leaves an empty tensor in each weight's place. They are whole inside `with deepspeed.zero.GatheredParameters(list(model.parameters())):`, which every rank must enter.
- On CPUs, DeepSpeed would spend a minute compiling a faster all-reduce. To skip that, put `deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False` after the imports.

DeepSpeed runs only on Linux. Elsewhere, write the script all the same: your instructor's machine can check it.
"""

# %% nbgrader={"solution": true, "grade_id": "deepspeed_script"}
# %%writefile train_deepspeed.py
### BEGIN SOLUTION
import argparse

import deepspeed
import torch
import torch.distributed as dist
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

parser = argparse.ArgumentParser()
for kind, names in {str: "model data out", int: "steps global-batch", float: "lr max-norm"}.items():
    for name in names.split():
        parser.add_argument(f"--{name}", type=kind, required=True)
args = parser.parse_args()

deepspeed.init_distributed()
rank, world_size = dist.get_rank(), dist.get_world_size()

model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, use_kernels=False).train()
config = {
    "train_batch_size": args.global_batch,
    "gradient_accumulation_steps": 1,
    "gradient_clipping": args.max_norm,
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 1_000_000},  # the default bucket alone takes 2 GB
}
adamw = torch.optim.AdamW(model.parameters(), lr=args.lr)
engine, _, _, _ = deepspeed.initialize(model=model, optimizer=adamw, config=config)

data = torch.load(args.data)
for step in range(args.steps):
    examples = (step * args.global_batch + torch.arange(args.global_batch)) % len(data["labels"])
    tokens = (data["labels"][examples, 1:] != -100).sum().item()
    mine = examples[rank::world_size]
    logits = engine(data["input_ids"][mine].to(engine.device), use_cache=False).logits[:, :-1]
    targets = data["labels"][mine, 1:].to(engine.device)
    loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum") * world_size / tokens
    engine.backward(loss)
    engine.step()
    if rank == 0 and (step + 1) % 20 == 0:
        print(f"step {step + 1}: a loss of {loss.item():.3f} on rank 0")

with deepspeed.zero.GatheredParameters(list(model.parameters())):
    if rank == 0:
        model.save_pretrained(f"{args.out}/final")
dist.barrier()
dist.destroy_process_group()
### END SOLUTION

# %%
labkit.check("deepspeed_script", "train_deepspeed.py")

# %% [markdown]
r"""
Two libraries and two scripts, but the same examples in the same steps. Compare the losses with your FSDP2 run above.
"""

# %%
STRATEGIES = ["fsdp2", "zero3"] if lab.has("deepspeed", "each launch with ZeRO-3 in this lab") else ["fsdp2"]
os.environ["STRATEGIES"] = " ".join(STRATEGIES)

# %% language="bash"
# [[ $STRATEGIES == *zero3* ]] || exit 0
# grep -q NotImplementedError train_deepspeed.py && echo "This cell runs your script. Come back to it once that is written." && exit
# torchrun --nproc-per-node 2 --rdzv-backend loopback train_deepspeed.py --model task/model --data task/tokens.pt --out "$RUNS/engine" \
#     --steps 40 --global-batch 16 --lr 3e-3 --max-norm 1.0

# %% [markdown]
r"""
## 6. Let a config choose

You have now written the same loop three times. Hugging Face's trainers write it once, and leave the sharding to `accelerate`. The script never mentions it, and the launcher's
config decides. `labkit configs DIR` writes one for each strategy. Here is FSDP2's. You have done most of its lines by hand:
"""

# %% language="bash"
# cat configs/lab05/fsdp2.yaml

# %% [markdown]
r"""
For DeepSpeed, the YAML only points to the JSON file above. Give each setting one owner: if two files or flags both set it, you get an error at best.

`labkit.sft` is such a script. We train the tiny Qwen3 with it three times: in one process, with FSDP2, and with ZeRO-3. The global batch is 8 each time, so the two
ranks take 4 each. We ask for fp32, so that rounding cannot excuse a difference.
"""

# %% language="bash"
# set -e -o pipefail
# COMMON="--max-steps 60 --save-steps 60 --precision fp32 --resume"
# python -m labkit.sft $COMMON --batch 8 --output-dir "$RUNS/one" | tail -n 2
# for STRATEGY in $STRATEGIES; do
#     accelerate launch --config_file configs/lab05/$STRATEGY.yaml -m labkit.sft \
#         $COMMON --batch 4 --output-dir "$RUNS/$STRATEGY" | grep -E 'rank|step 60|Saved|finished'
# done

# %%
reports = {name: labkit.read_report(f"{os.environ['RUNS']}/{name}") for name in ["one", *STRATEGIES]}
display(plots.lines({name: report["losses"] for name, report in reports.items()}, title="The curves lie one on top of the other", ylabel="loss"))


def gap(losses, reference=reports["one"]["losses"]):
    return max(abs(a - b) for a, b in zip(losses, reference, strict=False))


gaps = {name: gap(reports[name]["losses"]) for name in STRATEGIES}
gaps["control: one step out of phase"] = gap(reports["fsdp2"]["losses"][1:])
plots.differences(gaps, tolerance=1e-4, title="The loss at each of 60 steps")

# %% [markdown]
r"""
Equal curves show that nothing broke. They do **not** show that anything was sharded: DDP would draw the same curve, and a
config that is not quite right can silently fall back to it. The only proof is to count what each rank holds.
"""

# %%
pd.DataFrame(
    {
        name: {
            "parameters": f"{report['total_params']:,}",
            "on rank 0": f"{report['ranks'][0]['local_params']:,}",
            "planned model states (MB)": f"{report['plan']['model_state_bytes'] / 1e6:.2f}",
            "process's peak (MB)": f"{report['ranks'][0]['peak_bytes'] / 1e6:.0f}",
            "tokens a second": f"{report['tokens_per_second']:,.0f}",
        }
        for name, report in reports.items()
    }
)

# %% [markdown]
r"""
Each rank holds half. A model this small gains nothing by it: on a CPU the process's memory is nearly all libraries, and a step
is nearly all latency. Shard because you must, not for speed.

The libraries differ in their checkpoints. Here is what each run has written:
"""

# %%
for name, report in reports.items():
    print(name)
    for file, size in report["checkpoints"]["checkpoint-60"].items():
        if size > 100_000:
            print(f"  {size / 1e6:5.2f} MB  {file}")

# %% [markdown]
r"""
DeepSpeed's files are each rank's flat buffers, so without a conversion they fit only the same number of ranks. FSDP2's are the distributed checkpoints that you know.

Let us see one at work. We start the FSDP2 run again, and kill it without warning as it *begins to write* its second checkpoint. The trainer writes several files beside
`dcp`'s, so `labkit.sft` adds a marker of its own, `labkit.json`, after them all, and ignores a checkpoint without it.
"""

# %% language="bash"
# accelerate launch --config_file configs/lab05/fsdp2.yaml -m labkit.sft \
#     --max-steps 60 --save-steps 20 --precision fp32 --batch 4 --output-dir "$RUNS/killed" > /dev/null &
# LAUNCHER=$!
# while kill -0 $LAUNCHER && [ ! -d "$RUNS/killed/checkpoint-40" ]; do sleep 0.01; done
# { kill -9 $LAUNCHER; wait $LAUNCHER; } 2> /dev/null  # bash may report the death before or during the wait
#
# cd "$RUNS/killed" && ls -d checkpoint-* checkpoint-*/labkit.json

# %% [markdown]
r"""
We resume on **four** ranks, each with a batch of 2, so that the global batch is still 8.

> **Predict.** From which step will it go on? How close will it stay to a run that never stopped?
"""

# %% language="bash"
# set -o pipefail
# accelerate launch --config_file configs/lab05/four/fsdp2.yaml -m labkit.sft \
#     --max-steps 60 --save-steps 20 --precision fp32 --batch 2 --output-dir "$RUNS/killed" --resume | grep -v '^step'

# %%
resumed = labkit.read_report(f"{os.environ['RUNS']}/killed")
print(f"{len(resumed['losses'])} steps; largest difference from one process that never stopped: {gap(resumed['losses']):.1e}")
assert gap(resumed["losses"]) < 1e-4

# %% [markdown]
r"""
## 7. Several nodes

On several nodes, one launcher runs on each. All get the same config and the address of node 0, where the ranks meet, and differ
only in `--machine_rank`. On most clusters a scheduler called Slurm starts them, from a script like this:
"""

# %%
configs.write("configs/lab05/two-nodes", processes=16, nodes=2, device="cuda")
with open("configs/lab05/two-nodes/train.sbatch") as script:
    print(script.read())

# %% [markdown]
r"""
### Exercise: an FSDP2 config to a brief

Write accelerate's YAML for this job. Section 6's file shows the keys, but it was written for one machine. Leave out its `gpu_ids`, `main_process_port` and `mpirun_config`: the script above tells the nodes where to meet.

- Two nodes of eight GPUs each, in bf16.
- The GPUs have memory to spare and the network is slow, so gather each decoder layer only once for forward and backward, not twice.
- The nodes have little RAM. Nothing may be offloaded to it, and ranks must not each hold the whole model, either when loading it or when saving.
"""


# %% nbgrader={"solution": true, "grade_id": "fsdp_config"}
def fsdp_config():
    # Return the file's text.
    ### BEGIN SOLUTION
    return """
distributed_type: FSDP
num_processes: 16
num_machines: 2
mixed_precision: bf16
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: false
  fsdp_cpu_ram_efficient_loading: true
  fsdp_state_dict_type: SHARDED_STATE_DICT
"""
    ### END SOLUTION

# %%
labkit.check("fsdp_config", fsdp_config)

# %% [markdown]
r"""
Links between nodes are much slower than those inside one, and plain FSDP2 would gather every layer across them, twice. But if one node has room for the model states, there is no need to shard any further.
**HSDP** (hybrid sharded data parallel) shards only *within* each node, and keeps a copy on each.

![A mesh of two nodes with four ranks each. Along a row, the ranks hold four different quarters of the model. Down a column they hold the same quarter, and all-reduce its gradient.](figures/hsdp.png)

It is your all-reduce of lab 01 again. For Qwen3-8B on two nodes of eight, the slow links carry only each rank's eighth of the gradient, 4 GB in fp32, while the gathers stay on NVLink. The price is memory: the model
states are divided by 8, not 16.

All that it takes is a mesh with two dimensions. `fully_shard` replicates along the first, and shards along the second.
"""

# %% [markdown]
r"""
### Exercise: a mesh for HSDP

Return a mesh that `fully_shard` accepts for this, on `"cpu"`, for any world size and `node_size`. `dist.init_device_mesh` lays the ranks out row by row, in the
shape that you give it. FSDP2 also wants the dimensions to have names, which are yours to choose: see `mesh_dim_names`.
"""


# %% nbgrader={"solution": true, "grade_id": "hybrid_mesh"}
def hybrid_mesh(node_size):
    ### BEGIN SOLUTION
    return dist.init_device_mesh("cpu", (dist.get_world_size() // node_size, node_size), mesh_dim_names=("replicate", "shard"))
    ### END SOLUTION


# %%
labkit.check("hybrid_mesh", hybrid_mesh)

# %% [markdown]
r"""
## On GPUs

Your scripts need one more thing for a large model. Each rank loads all of it into the host's memory before sharding, and eight fp32 copies of Qwen3-8B are 262 GB. The cure is the `meta` device, on which a
tensor has a shape and no memory. Every rank builds the model there and shards it, which costs nothing. Rank 0 alone reads the file, and the tensors are dealt out from it one at a time.

One table is in no file, and must be made again: that of the **rotary positions** (RoPE), which tell attention where each token stands, by turning its query and key through angles. On GPUs, the mesh, `to_empty` and that table go to `"cuda"`, and rank 0's copy stays on the host.
"""

# %%
import transformers
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from transformers import AutoConfig, AutoModelForCausalLM


def load_once(rank, world_size):
    transformers.logging.disable_progress_bar()
    config = AutoConfig.from_pretrained("task/model")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    mesh = dist.init_device_mesh("cpu", (world_size,))
    for unit in [*model.model.layers, model]:
        fully_shard(unit, mesh=mesh)
    model.to_empty(device="cpu")  # memory for this rank's shards, with nothing in it yet
    model.model.rotary_emb = type(model.model.rotary_emb)(config)  # RoPE's table is in no file, so make it again

    whole = AutoModelForCausalLM.from_pretrained("task/model", dtype=torch.float32).state_dict() if rank == 0 else {}
    read = labkit.bytes_in(whole)
    set_model_state_dict(model, whole, options=StateDictOptions(full_state_dict=True, broadcast_from_rank0=True))
    logits = model(torch.arange(8)[None]).logits.detach()
    return read, logits


wanted = labkit.tiny_model("tiny")(torch.arange(8)[None]).logits
for rank, (read, logits) in enumerate(labkit.spawn(load_once, timeout=120)):
    print(f"rank {rank} read {read / 1e6:.2f} MB, and its logits are within {(logits - wanted).abs().max():.0e} of one process's")

# %% [markdown]
r"""
In a trainer's config, `fsdp_cpu_ram_efficient_loading` asks for this, but it does only the dealing out. transformers 5.27 still reads the file on every rank, unless the script builds the others' models on `meta`,
as `labkit.sft` does. So look at the host's memory before you believe such a setting. The planner gives that figure too.

Otherwise, the command for a real model differs only in its sizes. At the cluster tier, this fully fine-tunes Qwen3-8B, on rows of full length. The order slips have about 40 tokens, which would test neither the plan nor the speed.
"""

# %%
lab.at_scale("cluster", "Qwen3-8B", gpus=max(4, lab.gpus), gpu="80GB", strategy="fsdp2", batch=4)

# %% language="bash"
# eval "$LAUNCH"

# %% [markdown]
r"""
Which library? FSDP2 comes with PyTorch, leaves you your own loop, and its checkpoints move between world sizes. DeepSpeed has a true stage 1 and 2, and
more ways to offload. They train the same model, so choose by what your job needs.
"""

# %% [markdown]
r"""
## Review

Answer in a few sentences, or with a short calculation. Double-click the cell below each question to write in it.

**1.** A script makes its optimizer, and only then calls `fully_shard`. Another calls `fully_shard` on the whole model and on nothing else. What goes wrong in each?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_optimizer_first"}
r"""
### BEGIN SOLUTION
`fully_shard` replaces the parameters with new, sharded ones. The first script's optimizer still holds the old ones, which never get a gradient, so nothing trains, and they keep the whole model in memory too. The second trains correctly, but its one unit
gathers all the weights and holds all the gradients at once, so the peak is much higher and nothing overlaps.
### END SOLUTION
"""

# %% [markdown]
r"""
**2.** To save time, a colleague's checkpoints hold only the weights. Name three things that differ after a resume.
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_weights_only"}
r"""
### BEGIN SOLUTION
AdamW's means start from zero again, so the first steps are noisy and as large as the learning rate allows in every direction. The schedule starts over, with its warm-up. And the data starts from the top, so early examples are seen twice and late ones
perhaps never. The state of the random generators, for dropout, is a fourth.
### END SOLUTION
"""

# %% [markdown]
r"""
**3.** You have four nodes of eight 80 GB cards. For a full fine-tune of 8 billion parameters, would you choose FSDP2 or HSDP? And for 70 billion? Give the numbers.
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_hsdp_choice"}
r"""
### BEGIN SOLUTION
For 8B, HSDP: 128 GB of model states over the 8 cards of a node is 16 GB each, and the gathers then stay inside the node. For 70B there are 1,120 GB. Over 8 cards that is 140 GB each, which does not fit, and over 16 it is 70, which leaves no room. So shard over all 32, at
35 GB each.
### END SOLUTION
"""

# %% [markdown]
r"""
**4.** A run launched with an FSDP config gives exactly the losses of one process. What has that proved, what has it not, and what would you print to settle it?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_is_it_sharded"}
r"""
### BEGIN SOLUTION
It has proved that the ranks train one model, with the right data and gradients. It has not proved any sharding, because DDP gives the same losses. Print each rank's local parameter count, the sum of `p.to_local().numel()`, which should be about the total
divided by the world size; or its allocated memory.
### END SOLUTION
"""

# %% [markdown]
r"""
## Remember

- One FSDP unit for each decoder layer, and one for the rest. Make the optimizer afterwards.
- Load in fp32, and let the policy do the rounding.
- A checkpoint is whole only when every rank has finished writing it. To resume on the same curve, keep the global batch.
- A matching loss does not prove sharding. Count each rank's parameters.
- Shard no wider than you must.

## Read more

- Liang et al., [TorchTitan](https://arxiv.org/abs/2410.06511), 2024: FSDP2 and distributed checkpoints at scale.
- Ren et al., [ZeRO-Offload](https://arxiv.org/abs/2101.06840), 2021.
"""

# %% [markdown]
r"""
## Hand in

Save the notebook, and run `!labkit grade 05_fsdp2_and_deepspeed.ipynb` in a new cell. It checks the saved file as your instructor
will, on new inputs. Then hand in that one file. Your scripts travel inside it, in their `%%writefile` cells.

Next: [Lab 06 · LoRA and QLoRA](06_lora_and_qlora.ipynb).
"""
