# %% [markdown]
r"""
# Lab 05 · FSDP2 and DeepSpeed

**How do you launch a sharded fine-tune, know that it really is sharded, and survive its crash?**

In lab 04 you built ZeRO yourself. At work you will use one of two libraries for it: PyTorch's FSDP2, or DeepSpeed. This lab has two halves, and you can do them on different days.

In the first half you learn the parts of FSDP2. You write a training script that shards the model, uses mixed precision, and can continue after a crash.
In the second half you write the same loop for DeepSpeed. Then you choose between the two libraries with a config file, on one node and on several.

*You need:* lab 04, and your script from lab 02. *It takes:* 5 hours of your time. The computer needs 3 minutes.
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

FSDP2 is one function, `fully_shard(module, mesh=mesh)`. It cuts each of the module's weights along its first dimension, and keeps only this rank's part. It also adds hooks that
gather and free the weights, as you did by hand in lab 04.

A **mesh**, or device mesh, is a set of ranks arranged in a grid. It says which ranks share the weights. For now our mesh is one row that holds all the ranks.

After `fully_shard`, each weight is a **DTensor**, which is short for distributed tensor. A DTensor reports the shape of the whole tensor, but holds only this rank's part of the values.
"""


# %%
def look_inside(rank, world_size):
    layer = torch.nn.Linear(4, 6)
    fully_shard(layer, mesh=dist.init_device_mesh("cpu", (world_size,)))
    return f"{type(layer.weight).__name__} of {list(layer.weight.shape)}, holding {list(layer.weight.to_local().shape)}"


labkit.spawn(look_inside, world_size=3)

# %% [markdown]
r"""
A DTensor has two methods that you will use often. `to_local()` returns this rank's part. `full_tensor()` returns the whole tensor. It is an all-gather, so every rank must call it.

Most other operations behave as if the DTensor were whole. An optimizer updates each part on the rank that holds it. `clip_grad_norm_` adds up the squares over the ranks, as you did in lab 04.

`fully_shard` replaces the module's parameters with new objects. An optimizer that was made earlier would still hold the old ones. So **make the optimizer after sharding**.

Each call of `fully_shard` makes one **unit**. A unit is a set of weights that are gathered together, in one message, when that module runs. A call takes every
weight inside the module that no earlier call has taken. So call it on the inner modules first, and on the whole model last.

![A model with an embedding, three layers and a head. Each layer is a unit of its own. The call on the whole model comes last, and takes the embedding, the last norm and the head.](figures/units.png)

> **Predict.** You could make the whole model one unit, or you could make every matrix a unit. For each choice, how many messages are there, and how large is the largest?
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
With one unit there is one large message. The whole model is then in memory during the whole pass, and no layer can compute until all the weights have arrived.
With a unit for each matrix there are dozens of small messages, and each pays the latency. The usual choice is between these two: one unit for each transformer layer.
"""

# %% [markdown]
r"""
### Exercise: shard a transformer

`model` is a Qwen3. Its transformer layers, which are also called decoder layers, are in `model.model.layers`. Shard all the model's weights over the given `mesh`. Change the model in place, and return nothing.
One whole layer must be gathered at a time, and each layer must be freed again after its forward pass.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Look at the picture of the units. How many calls of `fully_shard` does it show? Which weights are not inside any layer, and which call takes them?

### Hint 2

Call `fully_shard` once for each decoder layer. Then call it once more for the whole model, which takes all the weights that are left. Pass the mesh in every call.
By default, FSDP2 frees a layer's gathered weights after its forward pass, so you need no option for that.

### Hint 3

A model with three layers needs four calls: layer 0, layer 1, layer 2, and then the model. The last unit holds the embedding, the last norm and the output head.
If you called it on the model first, that one call would take every weight. If you left out the mesh, FSDP2 would shard over all the ranks of the job, which may not be the ranks that you were given.

### Why the answer works

Each layer is its own unit, so only one layer is whole at a time. The last call shards the weights outside the layers. It also keeps the embedding and the output head in one unit, which is necessary when they are tied.
"""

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

In lab 03, `torch.autocast` rounded each weight to bf16 just before a matrix product used it. FSDP does the rounding earlier, just before it sends the weight.

![A rank's fp32 shard is rounded to bf16 and all-gathered. Forward and backward run in bf16. The gradient is widened to fp32 and reduce-scattered, and AdamW updates the fp32 shard.](figures/precision.png)

This has two advantages. The fp32 master weights are the shards, so each rank holds only $1/N$ of them. And the all-gathers carry bf16, which is half as many bytes.

You ask for this with a `MixedPrecisionPolicy`, which you must pass to **every** call of `fully_shard`. The policy has two settings:

- `param_dtype` is the type in which the weights are gathered, and in which the layers compute.
- `reduce_dtype` is the type in which the gradients are averaged. The safe choice is fp32, because a sum over many ranks loses digits in bf16.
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
The shards keep the type in which the model was **loaded**. Most published models are stored in bf16, and `from_pretrained` loads them in bf16 unless you pass `dtype=torch.float32`.
If you forget that argument, you have no fp32 master weights. The run looks normal, but small updates are rounded away, as you saw in lab 03.

Autocast keeps some operations, such as the loss, in fp32. This policy does not: it runs the *whole* model in bf16. So call `.float()` on the logits before you compute the loss.

Cards from before 2020, such as the T4 and the V100, cannot compute in bf16. Their 16-bit type is **fp16**, which has more digits but a much smaller range. Small gradients become zero in fp16.
The remedy is *loss scaling*, which works like this:

1. Before the backward pass, multiply the loss by a large number, called the **loss scale**. All the gradients become that much larger.
2. After the backward pass, divide the gradients by the loss scale, in fp32.
3. If any gradient has overflowed, skip the step and halve the loss scale. After many steps with no overflow, double it.

`torch.amp.GradScaler` does all this, also for FSDP2's shards. Trainers use it when you ask for `fp16`.
"""

# %% [markdown]
r"""
## 3. Checkpoints

Long runs get interrupted, for example when a card fails or your time on the cluster ends. A **checkpoint** is a saved copy of everything that the run needs to continue:
the weights, the optimizer's state, and the number of steps done. (It has nothing to do with activation checkpointing, although the word is the same.)

The weights and AdamW's two means take 12 bytes for each parameter, which is 98 GB for Qwen3-8B. To gather all that on rank 0, you would need 98 GB in one place, and the other ranks would have to wait.
So PyTorch's **distributed checkpoint** package, `dcp`, lets each rank write its own shards. All the ranks write at the same time:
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
The folder has one file from each rank, and an index called `.metadata`. The index records which part of which tensor is in each file. With the index, each rank of a later run can find its own parts,
even if that run has a different number of ranks:

![Two files hold rows 0 to 5 and 6 to 11 of a weight. Three ranks each load four rows, and the middle one reads from both files.](figures/resharding.png)

The index is written **last**, after every rank has finished its file. So if a folder has no `.metadata`, the save was interrupted, and you must not load it.
"""

# %% [markdown]
r"""
### Exercise: load at another world size

`folder` holds a checkpoint that was saved as in the cell above. `model` and `optimizer` are new, and already sharded. Load the checkpoint into them, so that training continues exactly as it would have. Return nothing.

You need two more functions:

- `dcp.load` takes the same arguments as `dcp.save`. It does not return the state. It *fills in* the dict that you pass to it, and it reads from that dict which parts this rank needs.
- `set_state_dict(model, optimizer, model_state_dict=..., optim_state_dict=...)` puts two state dicts back into the model and the optimizer.
  This matters for the optimizer's values that are not tensors, such as the learning rate.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

`dcp.load` needs a dict of the right structure to fill in. Where did the dict come from that `dcp.save` was given?

### Hint 2

There are three calls. Get the two state dicts from the new model and optimizer, just as the saving code did. Give them to `dcp.load`, under the same two keys that were used for saving.
Then put the filled dicts back.

### Hint 3

Take a weight of 12 rows that two ranks have saved, and three ranks that load it. On rank 1, `get_state_dict` returns a DTensor that holds rows 4 to 7, with random values.
`dcp.load` sees which rows those are, and overwrites them from the two files. But a learning rate is a plain number, so loading can only replace it *in the dict*. The optimizer gets it only from `set_state_dict`.

### Why the answer works

The new state dicts describe this run's sharding, so `dcp.load` can read exactly the parts that each rank needs, from any number of files. Tensors are filled in place, but plain numbers are not,
so `set_state_dict` is needed to restore the whole optimizer.
"""

# %% [markdown]
r"""
## 4. A script that survives

You need four more facts for a whole script.

- A new optimizer has no state yet. So `get_state_dict` makes it take an empty step, to create the tensors that `dcp.load` will fill. That step would disturb a run that starts from the beginning.
  So call `get_state_dict` only when you are about to save or to load.
- `model.activation_checkpointing_enable()` turns on activation checkpointing in a transformers model. It has an effect only in training mode, after `model.train()`.
- A distributed checkpoint is only for resuming, and `from_pretrained` cannot load it. To save the finished model, *every* rank calls
  `get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))`. Both names come from the same module as `get_state_dict`. The call gathers the whole weights on rank 0.
  Rank 0 then passes them to `model.save_pretrained(folder, state_dict=...)`.
- A resumed run must continue at the right place in the data, even with a different number of ranks. The easiest way is to compute each step's examples from the step's number alone.
"""

# %% [markdown]
r"""
### Build: fine-tune with FSDP2

Start from your script of lab 02. The model, the data, AdamW's settings and the choice of device are the same as there, and every token of a step must again have the same weight. The script is started like this:

```sh
torchrun --nproc-per-node N train_fsdp.py --model FOLDER --data tokens.pt --out FOLDER \
    --steps 60 --global-batch 16 --lr 3e-3 --max-norm 1.0 --save-every 20 [--bf16]
```

- The model is sharded layer by layer, as in section 1's exercise. Activation checkpointing is on.
- With `--bf16`, the model computes in bf16 from fp32 master weights, and the gradients are averaged in fp32. Without `--bf16`, everything is in fp32. The model on disk may be stored in either type.
- The data is already shuffled. Write $G$ for the global batch, and count the steps from 0. Step $s$ takes the examples $sG$ to $sG + G - 1$. After the last example, continue with the first.
  The ranks share a step's examples equally, and the world size always divides $G$.
- The gradient is clipped to the norm `--max-norm`.
- After every `--save-every` steps, the script writes a distributed checkpoint, each in its own folder inside `--out`.
- If the script is started again with the same `--out`, it continues from the last **complete** checkpoint. The number of ranks may then be different.
- At the end, `--out/final` holds the model in a form that `from_pretrained` can load.
- Print the loss on rank 0 every 20 steps, so that you can compare runs. The check does not read it.

The check kills your script in the middle of a save, and starts it again on three ranks. Our answer has about 60 lines.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

The script starts, and finds some folders in `--out`. How can it tell which of them are complete, and how many steps each one holds? What else does it need to know to choose the next examples?

### Hint 2

Put the number of finished steps into each checkpoint's folder name. At the start, look for the highest number whose folder has a `.metadata` file, and compare the numbers as integers.
Load that checkpoint as in `load_sharded`, and start the loop at that step. Write and test the script in stages: first sharding and the loop, then `--bf16`, then the checkpoints.

### Hint 3

An outline of the script:

1. Parse the options, choose the device and join the process group, as in lab 02.
2. Load the model in fp32. Switch it to training mode, and turn on activation checkpointing.
3. Make the mesh and the policy. Shard each layer and then the model, which also moves the shards to the device. Only then make the optimizer.
4. Find the last complete checkpoint, and load it if there is one.
5. In each step, compute the step's example numbers, modulo the number of examples. Take this rank's share. Scale the loss as in lab 02, go backward, clip, step, and clear the gradients.
6. With `--save-every 20`, save after 20, 40 and 60 finished steps. All the ranks take part in a save.
7. At the end, gather the whole weights with all the ranks, and save them on rank 0.

### Why the answer works

A step's examples depend only on its number, so the step number and the checkpoint are all that a resumed run needs, on any number of ranks. `.metadata` is written last, so its presence proves that a checkpoint is complete.
The model is loaded in fp32, which makes the shards the master weights. FSDP2 averages the gradients as DDP does, so the loss is scaled as in lab 02.
"""

# %% [markdown]
r"""
Launch your script. Then try an interruption yourself: raise `--steps`, press the stop button after a save, and run the cell again. The script should continue from that save.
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

FSDP2 changes the model, and leaves the training loop to you. DeepSpeed, the library in which ZeRO first appeared, does more of the loop itself. You describe the run in a config, which is a dict.
DeepSpeed gives you back an **engine**, which you use in the place of both the model and the optimizer:

| with FSDP2 | with DeepSpeed |
| --- | --- |
| `dist.init_process_group(...)` | `deepspeed.init_distributed()` |
| `fully_shard(...)` | `engine, _, _, _ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)` |
| `model(x)`, with `x` on your device | `engine(x)`, with `x` on `engine.device` |
| `loss.backward()` | `engine.backward(loss)` |
| clip, `optimizer.step()`, `zero_grad()` | `engine.step()` |
| `dcp.save`, `dcp.load` | `engine.save_checkpoint(folder)`, `engine.load_checkpoint(folder)` |

The right column does not mention the stage, the precision or the limit for clipping, because those are all in the config. The next cells write and show a config for stage 3.
In it, the `batch` of one rank is called the *micro-batch*.
"""

# %%
for folder, ranks in {"configs/lab05": 2, "configs/lab05/four": 4}.items():
    configs.write(folder, processes=ranks, device=lab.device_for(ranks))

# %% language="bash"
# cat configs/lab05/zero3.json

# %% [markdown]
r"""
The value `"auto"` is not part of DeepSpeed. It asks Hugging Face's trainer to fill in the value. In your own script, write the real value, or leave the key out.

The config has three batch sizes: the global batch, the micro-batch and the number of accumulation steps. If you give any two of them, DeepSpeed computes the third.

DeepSpeed can also **offload** tensors. That means to keep them in the memory of the **host**, which is the machine's ordinary RAM, and not in the GPU's memory. The optimizer's state is the best thing to offload,
because it takes 12 of the 16 bytes and is used only once in each step. The price is that the CPU must then compute the update, which is slower.
"""

# %% [markdown]
r"""
### Exercise: a DeepSpeed config to a brief

Return a DeepSpeed config for the following job, as a dict. It must not contain `"auto"`.

- A step takes `global_batch` examples. There are `gpus` ranks, and each takes `batch` examples at a time.
- Train in bf16, and shard the weights, the gradients and the optimizer's state.
- Offload the optimizer's state to the host's memory, but keep the weights on the GPUs.
- When a trainer saves the model, the result must be whole weights that `from_pretrained` can load.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Read the file `zero3.json` above. Which of its keys belongs to each of the four demands? Which of its values must you replace?

### Hint 2

You need the batch sizes, the section for bf16, and the section `zero_optimization`. In that last section, set the stage, the device for the offloaded optimizer, and the key that gathers the weights when the model is saved.
Leave out every key that the brief does not need.

### Hint 3

With 4 GPUs, a global batch of 48 and a micro-batch of 2, one round of micro-batches takes 8 examples. So there are 6 accumulation steps. That must be an integer, so use `//` and not `/`.
The key `offload_optimizer` holds a dict whose `device` is `"cpu"`. The key for saving has `gather` in its name. In a Python dict, write `True` where the JSON file has `true`.

### Why the answer works

The three batch sizes obey lab 00's formula for the global batch. Only stage 3 shards the weights. At that stage no rank has whole weights, so a save must be told to gather them.
"""

# %% [markdown]
r"""
### Exercise: fine-tune with DeepSpeed

Write `train_deepspeed.py`, which trains with DeepSpeed at ZeRO stage 3, in fp32. It has the same options as your FSDP2 script, except for `--save-every` and `--bf16`. It needs no checkpoints and no activation checkpointing.
The model on disk may again be stored in bf16.
It must take the same examples in each step, clip in the same way, print its loss in the same way, and save the same `--out/final`.

You need four facts about DeepSpeed:

- Pass PyTorch's own AdamW to `deepspeed.initialize`. If you name the optimizer in the config instead, DeepSpeed compiles its own version, which takes minutes.
- In the section `zero_optimization`, set `reduce_bucket_size` to about a million. With the default value, that one buffer takes 2 GB, however small the model is.
- At stage 3, each parameter is an empty tensor while it is not in use. The parameters are whole inside `with deepspeed.zero.GatheredParameters(list(model.parameters())):`. Every rank must enter that block.
- On CPUs, DeepSpeed spends a minute compiling a faster all-reduce. To skip that, write `deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False` after the imports.

DeepSpeed runs only on Linux. On another system, write the script anyway. Your instructor's machine can check it.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Put your FSDP2 script beside the table at the start of this section. Which of its lines does the engine replace? Which of its settings must move into the config?

### Hint 2

Keep the options, the choice of examples and the scaled loss. Remove the mesh, the policy, the checkpoints and your own clipping. The config needs the batch sizes, the stage, the bucket size,
and the key `gradient_clipping`. The engine averages the gradients over the ranks, as DDP does.

### Hint 3

An outline of the script:

1. Parse the options, and call `deepspeed.init_distributed()`.
2. Load the model in fp32, and switch it to training mode. Make AdamW and the config, with one accumulation step. Then make the engine.
3. In each step, choose this rank's examples and call the *engine* on them. Compute the loss as before. Then call the engine's `backward` and `step`.
4. At the end, enter the `GatheredParameters` block on every rank. Inside that block, call `save_pretrained` on rank 0 only.

### Why the answer works

The engine does the sharding, the averaging, the clipping, the update and the clearing of gradients, so the loop has only three calls. The loss is scaled as under DDP, because the engine also divides by the world size.
The `if` for rank 0 is inside the `with` block, because entering the block is a collective.
"""

# %% [markdown]
r"""
The two scripts use different libraries, but they take the same examples in the same steps. So their losses should be equal. Compare the output of the launch below with that of your FSDP2 run above.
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

You have now written the same training loop three times. Hugging Face's trainers have the loop only once, and they leave the sharding to the library `accelerate`. The training script does not mention sharding at all.
The launcher's config file chooses it.

The command `labkit configs DIR` writes one config for each strategy. The next cell shows the one for FSDP2. Most of its lines stand for something that you have done by hand.
"""

# %% language="bash"
# cat configs/lab05/fsdp2.yaml

# %% [markdown]
r"""
For DeepSpeed, accelerate's YAML file only points to the JSON file that you saw above. Set each option in only one place. If two files or flags set the same option, you get an error, or one of them is ignored without a warning.

`labkit.sft` is a training script of this kind. We use it to train the tiny Qwen3 three times: in one process, with FSDP2, and with ZeRO-3. The global batch is always 8, so each of the two
ranks takes 4 examples. We train in fp32, so that rounding errors are too small to hide a real difference.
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
The equal curves show that the training is right. They do **not** show that anything was sharded, because DDP would give the same curve. And with a small mistake in the config,
accelerate can fall back to DDP without telling you. The only proof of sharding is to count the parameters that each rank holds.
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
Each rank holds half of the parameters, so both runs were really sharded. Such a small model gains nothing from that. On a CPU, almost all of the process's memory is taken by the libraries, and almost all of a step's time
is latency. Sharding is a way to make a model fit. It does not make training faster.

The two libraries write different kinds of checkpoint. The next cell lists the large files that each run has written.
"""

# %%
for name, report in reports.items():
    print(name)
    for file, size in report["checkpoints"]["checkpoint-60"].items():
        if size > 100_000:
            print(f"  {size / 1e6:5.2f} MB  {file}")

# %% [markdown]
r"""
FSDP2's files are the distributed checkpoint of section 3. DeepSpeed's files hold each rank's flat buffers as they are. So you can load them only on the same number of ranks, unless you convert them first.

Now we test a checkpoint. We start the FSDP2 run again, and kill it without warning at the moment when it *begins to write* its second checkpoint.

A trainer writes several more files beside those of `dcp`, so `.metadata` alone does not prove that its checkpoint is complete. `labkit.sft` therefore writes one more file, `labkit.json`, after all the others.
It ignores any checkpoint that does not have that file.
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
Now we resume the run on **four** ranks. Each takes a batch of 2, so the global batch is still 8.

> **Predict.** From which step will the run continue? How close will its losses be to those of a run that never stopped?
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
The run continues from the last checkpoint that has its `labkit.json`. That is the one after step 20, unless the second save was fast enough to finish before the kill.
The losses differ from those of one process only by rounding errors, although the run was killed and then changed its number of ranks.
"""

# %% [markdown]
r"""
## 7. Several nodes

For a job on several nodes, you start one launcher on each node. All the launchers get the same config, and the address of node 0, where the ranks find each other. They differ
only in the option `--machine_rank`, which is the node's number. On most clusters, a job scheduler called Slurm starts the launchers for you. You give it a script like this one:
"""

# %%
configs.write("configs/lab05/two-nodes", processes=16, nodes=2, device="cuda")
with open("configs/lab05/two-nodes/train.sbatch") as script:
    print(script.read())

# %% [markdown]
r"""
### Exercise: an FSDP2 config to a brief

Return the text of accelerate's YAML file for the job below. The file in section 6 shows the keys, but it was written for one machine. Leave out its keys `gpu_ids`, `main_process_port` and `mpirun_config`,
because the Slurm script above tells the nodes how to find each other.

- The job has two nodes with eight GPUs each, and trains in bf16 with FSDP2. Each decoder layer is one unit.
- The GPUs have spare memory, and the network is slow. So each layer should be gathered only once for the forward and the backward pass together.
- The nodes have little RAM, so nothing may be offloaded. The ranks must not each hold the whole model, either while they load it or while they save it.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Go through section 6's file one line at a time. Does the line still hold for this job? In particular, does `num_processes` count the ranks of one node, or of the whole job?

### Hint 2

Set the numbers of processes and machines, and the precision. In the section `fsdp_config`, look for the key that frees a layer after its forward pass,
the key about RAM while loading, and the key that says which kind of state dict is saved.

### Hint 3

| the demand | the key |
| --- | --- |
| 16 ranks in total, on 2 nodes | `num_processes` and `num_machines` |
| bf16 | `mixed_precision` |
| FSDP2, with one unit for each layer | `distributed_type`, `fsdp_version` and `fsdp_auto_wrap_policy` |
| one gather for both passes | `fsdp_reshard_after_forward`, which in FSDP2 is true or false |
| little RAM | `fsdp_cpu_ram_efficient_loading`, `fsdp_state_dict_type` and `fsdp_offload_params` |

Return the text as one string in triple quotes. YAML depends on indentation, so the keys of `fsdp_config` must be indented more than the others.

### Why the answer works

`num_processes` is the world size of the whole job. Without resharding, a layer's weights stay gathered until the backward pass, which trades GPU memory for traffic.
The two last keys make rank 0 hand out the weights when loading, and make each rank write only its shards when saving.
"""

# %% [markdown]
r"""
The links between nodes are much slower than the links inside a node. Plain FSDP2 gathers every layer across those slow links, twice for each micro-batch.
But if the GPUs of one node together have room for the model states, there is no need to shard across nodes.
**HSDP**, or hybrid sharded data parallel, shards the model only *inside* each node. Each node holds one whole copy.

![A mesh of two nodes with four ranks each. Along a row, the ranks hold four different quarters of the model. Down a column they hold the same quarter, and all-reduce its gradient.](figures/hsdp.png)

This is the same idea as your two-level all-reduce in lab 01. The gradients are reduce-scattered inside each node, and then only each rank's shard is all-reduced between the nodes.
Take Qwen3-8B on two nodes of eight GPUs. The all-gathers stay on NVLink, and each slow link carries only an eighth of the gradient. In fp32, that is 4 GB of the gradient's 33 GB. The price is memory: the model
states are divided by 8, and not by 16.

To get HSDP, you only have to give `fully_shard` a mesh with two dimensions. It keeps copies along the first dimension, and shards along the second.
"""

# %% [markdown]
r"""
### Exercise: a mesh for HSDP

Return a mesh on `"cpu"` with which `fully_shard` does HSDP. Each node has `node_size` consecutive ranks, and `node_size` divides the world size.

`dist.init_device_mesh` fills the shape that you give it with the ranks, row by row. FSDP2 also demands that the two dimensions have names. Pass any two names in the argument `mesh_dim_names`.
"""


# %% nbgrader={"solution": true, "grade_id": "hybrid_mesh"}
def hybrid_mesh(node_size):
    ### BEGIN SOLUTION
    return dist.init_device_mesh("cpu", (dist.get_world_size() // node_size, node_size), mesh_dim_names=("replicate", "shard"))
    ### END SOLUTION


# %%
labkit.check("hybrid_mesh", hybrid_mesh)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

In the picture, is a node a row or a column of the mesh? How many rows are there?

### Hint 2

The ranks of one node must be one row, because FSDP2 shards along the second dimension. So the shape is the number of nodes, and then the size of a node. Compute the number of nodes from the world size.

### Hint 3

Take six ranks in nodes of three. The shape (2, 3) gives the rows [0, 1, 2] and [3, 4, 5], which are the two nodes. The shape (3, 2) would give [0, 1], [2, 3] and [4, 5],
and ranks 2 and 3 would then share a layer across two nodes. Section 1 shows the call for a mesh with one dimension.

### Why the answer works

The mesh is filled row by row, so a row of `node_size` ranks is exactly one node. The frequent all-gathers run along a row, on the fast links. Only the all-reduce of the gradient shards runs down a column.
"""

# %% [markdown]
r"""
## On GPUs

For a large model, your scripts need one more change. At present, each rank loads the whole model into the host's memory before it shards the model. Eight ranks that each load Qwen3-8B in fp32 need 262 GB.

The remedy uses the `meta` device, on which a tensor has a shape but no memory. The next cell shows the steps:

1. Every rank builds the model on `meta` and shards it, which takes no memory.
2. `to_empty` gives each rank real memory for its own shards only.
3. Only rank 0 reads the file. It then sends the tensors to the other ranks, one tensor at a time.

One small table is not stored in the model's file, so it must be computed again. It belongs to the **rotary positions** (RoPE), which tell attention the position of each token. RoPE rotates each query and key
by angles that depend on the token's position, and the table holds the frequencies of those rotations.

On GPUs, use `"cuda"` for the mesh, for `to_empty` and for that table. Rank 0's copy of the whole model stays in the host's memory.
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

    whole = AutoModelForCausalLM.from_pretrained("task/model", dtype=torch.float32, use_kernels=False).state_dict() if rank == 0 else {}
    read = labkit.bytes_in(whole)
    set_model_state_dict(model, whole, options=StateDictOptions(full_state_dict=True, broadcast_from_rank0=True))
    logits = model(torch.arange(8)[None]).logits.detach()
    return read, logits


wanted = labkit.tiny_model("tiny")(torch.arange(8)[None]).logits
for rank, (read, logits) in enumerate(labkit.spawn(load_once, timeout=120)):
    print(f"rank {rank} read {read / 1e6:.2f} MB, and its logits are within {(logits - wanted).abs().max():.0e} of one process's")

# %% [markdown]
r"""
In a trainer's config, the key `fsdp_cpu_ram_efficient_loading` asks for this way of loading. But the key only makes rank 0 send out the tensors. In transformers 5.27, every rank still reads the whole file,
unless the script builds the other ranks' models on `meta`, as `labkit.sft` does. So measure the host's memory before you trust such a setting. The planner also estimates the host's memory.

Apart from that, the command for a real model differs from ours only in its sizes. At the cluster tier, the next cells fine-tune all the weights of Qwen3-8B. They use rows of the full length,
because the order slips have only about 40 tokens, which would test neither the memory plan nor the speed.
"""

# %%
lab.at_scale("cluster", "Qwen3-8B", gpus=max(4, lab.gpus), gpu="80GB", strategy="fsdp2", batch=4)

# %% language="bash"
# eval "$LAUNCH"

# %% [markdown]
r"""
Which library should you choose? FSDP2 comes with PyTorch, it lets you keep your own training loop, and its checkpoints load at any world size. DeepSpeed has exact stages 1 and 2, and
more ways to offload. Both train the same model, so choose the one that has what your job needs.
"""

# %% [markdown]
r"""
## Review

Answer in a few sentences, or with a short calculation. Double-click the cell below each question to write in it.

**1.** One script makes its optimizer first, and calls `fully_shard` afterwards. A second script calls `fully_shard` on the whole model, and on no other module. What goes wrong in each script?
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
**2.** To save time, a colleague writes only the weights into each checkpoint. Name three things that are different after a resume, compared with a run that never stopped.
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
**3.** You have four nodes, each with eight cards of 80 GB. You want to fine-tune all the weights of a model with 8 billion parameters. Would you choose plain FSDP2 or HSDP? What about 70 billion parameters? Give the numbers.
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
**4.** A run that was launched with an FSDP config gives exactly the same losses as one process. What does that prove, and what does it not prove? What would you print to find out the rest?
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

- Make one FSDP unit for each decoder layer, and one for the rest of the model. Make the optimizer afterwards.
- Load the model in fp32, and let the mixed precision policy round it to bf16.
- A checkpoint is complete only when every rank has finished writing. To resume with the same losses, keep the same global batch.
- Equal losses do not prove that a model is sharded. Count the parameters on each rank.
- Shard over no more GPUs than you need. If one node is enough, use HSDP.

## Read more

- Liang et al., [TorchTitan](https://arxiv.org/abs/2410.06511), 2024: FSDP2 and distributed checkpoints at scale.
- Ren et al., [ZeRO-Offload](https://arxiv.org/abs/2101.06840), 2021.
"""

# %% [markdown]
r"""
## Hand in

Save the notebook, and run `!labkit grade 05_fsdp2_and_deepspeed.ipynb` in a new cell. It checks the saved file as your instructor
will, on new inputs. Then hand in that one file. You need not hand in your scripts, because the notebook holds them in its `%%writefile` cells.

Next: [Lab 06 · LoRA and QLoRA](06_lora_and_qlora.ipynb).
"""
