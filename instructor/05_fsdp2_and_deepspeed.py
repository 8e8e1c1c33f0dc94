# %% [markdown]
r"""
# Lab 05 · FSDP2 and DeepSpeed

**How do you launch a sharded fine-tune, know that it really is sharded, and survive its crash?**

You have built ZeRO. In practice you use one of two libraries: PyTorch's FSDP2, or DeepSpeed. You will run both on a real
transformer, prove both against one process, kill a run on purpose, and resume it on a different number of ranks.

*You need:* lab 04. *It takes:* 2 hours, 2 minutes of them computing.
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
from torch.distributed.fsdp import fully_shard

import labkit
from labkit import configs, plots

lab = labkit.start(TIER)

# %% [markdown]
r"""
## 1. FSDP2 by hand

FSDP2 is one function. `fully_shard(module, mesh=mesh)` cuts each of the module's weights along its first dimension, and adds
the hooks that you wrote in lab 04. A **mesh** is the ranks arranged in a grid; for now, one row. Each weight becomes a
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
Each call makes one **unit**: the weights that are gathered together, in one message, when that module runs. A call takes all
the weights below the module that no earlier call has taken.

> **Predict.** You call `fully_shard` once, on the whole model. How much memory does that save during forward?

None: the one unit is the whole model. With a unit for every small matrix, you would pay the latency hundreds of times.
The usual choice is one unit for each decoder layer.

### Exercise: shard a transformer

`model` is a Qwen3, and its layers are `model.model.layers`. Shard all of its weights, in place, so that one layer is gathered at a time.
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
## 2. The same, as a config

With `accelerate`, the training script never mentions sharding. The config decides. `labkit configs DIR` writes one for each
strategy, and so does this cell.
"""

# %%
configs.write("configs/lab05", processes=2, device=lab.device_for(2))
configs.write("configs/lab05/four", processes=4, device=lab.device_for(4))

os.environ.update(
    RUNS=f"runs/lab05-{uuid.uuid4().hex[:6]}",  # a new folder each time, because no run is ever overwritten
    OMP_NUM_THREADS="1",  # one thread for each rank
    DS_ACCELERATOR=lab.device_for(2),  # so that DeepSpeed need not guess
)

# %% language="bash"
# diff configs/lab05/ddp.yaml configs/lab05/fsdp2.yaml | grep '^[<>]'

# %% [markdown]
r"""
DeepSpeed keeps its settings in a JSON file of its own, which the YAML points to. `"auto"` leaves a value to the trainer. Give
each setting one owner: if two files or flags both set it, you get an error at best.
"""

# %% language="bash"
# tail -n 3 configs/lab05/zero3.yaml
# cat configs/lab05/zero3.json

# %% [markdown]
r"""
## 3. Three launches, one curve

We train the tiny Qwen3 three times: in one process, with FSDP2, and with ZeRO-3. The global batch is 8 each time, so the two
ranks take 4 each. We ask for fp32, so that rounding cannot excuse a difference.
"""

# %% language="bash"
# set -e -o pipefail
# COMMON="--max-steps 60 --save-steps 60 --precision fp32"
# python -m labkit.sft $COMMON --batch 8 --output-dir "$RUNS/one" | tail -n 2
# for STRATEGY in fsdp2 zero3; do
#     accelerate launch --config_file configs/lab05/$STRATEGY.yaml -m labkit.sft \
#         $COMMON --batch 4 --output-dir "$RUNS/$STRATEGY" | grep -E 'rank|step 60|Saved'
# done

# %%
reports = {name: labkit.read_report(f"{os.environ['RUNS']}/{name}") for name in ["one", "fsdp2", "zero3"]}
display(plots.lines({name: report["losses"] for name, report in reports.items()}, title="Three curves, one on top of the other", ylabel="loss"))


def gap(losses, reference=reports["one"]["losses"]):
    return max(abs(a - b) for a, b in zip(losses, reference, strict=False))


gaps = {name: gap(reports[name]["losses"]) for name in ["fsdp2", "zero3"]}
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

### Exercise: an FSDP2 config to a brief

Write the YAML for this job. `fsdp2.yaml` above shows the keys.

- Two nodes (servers) of eight GPUs each, in bf16.
- Memory is plentiful and the network is slow, so gather each decoder layer only once in a pass, not twice.
- The nodes have little RAM: ranks must not each hold the whole model, either when loading it or when saving.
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
### Exercise: a DeepSpeed config to a brief

Return the JSON as a dict, with numbers in place of `"auto"`. DeepSpeed calls one rank's `batch` the *micro-batch*.

- A step takes `global_batch` examples, on `gpus` ranks that each take `batch` at a time.
- Train in bf16 and shard everything. Keep the optimizer's state in the host's memory, and the weights on the GPUs.
- The saved model must load with plain `from_pretrained`.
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
## 4. Checkpoints

A run leaves two kinds of thing. `final` is the model, gathered into one file for anyone to load. A **checkpoint** is all that
is needed to *continue*: weights, optimizer state and the position in the data. (It has nothing to do with activation
checkpointing.) Each rank writes its own part, at the same time.
"""

# %%
for name, report in reports.items():
    print(name)
    for file, size in report["checkpoints"]["checkpoint-60"].items():
        if size > 100_000:
            print(f"  {size / 1e6:5.2f} MB  {file}")

# %% [markdown]
r"""
DeepSpeed's files are each rank's flat buffers, so they fit only the same number of ranks. FSDP2 uses PyTorch's **distributed
checkpoint** (`dcp`), which records which part of which tensor each file holds. Any number of ranks can read their own parts back.

### Exercise: load at another world size

A checkpoint was written like this:

```python
model_state, optimizer_state = get_state_dict(model, optimizer)
dcp.save({"model": model_state, "optimizer": optimizer_state}, checkpoint_id=folder)
```

Restore it into a freshly sharded model and optimizer. `dcp.load` takes the same arguments as `dcp.save`, and *fills in* the tensors
that you pass it: that is how it knows which parts this rank wants. Afterwards, hand them back with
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
Now for real. We start the FSDP2 run again, and kill it without warning as it *begins to write* its second checkpoint. That is
the worst moment: the newest folder may be half written. So `labkit.sft` adds a small file, `labkit.json`, only after every rank
has finished, and ignores a checkpoint without it.
"""

# %% language="bash"
# accelerate launch --config_file configs/lab05/fsdp2.yaml -m labkit.sft \
#     --max-steps 60 --save-steps 20 --precision fp32 --batch 4 --output-dir "$RUNS/killed" > /dev/null &
# LAUNCHER=$!
# while kill -0 $LAUNCHER && [ ! -d "$RUNS/killed/checkpoint-40" ]; do sleep 0.01; done
# kill -9 $LAUNCHER
# wait $LAUNCHER 2> /dev/null
#
# cd "$RUNS/killed" && ls -d checkpoint-* checkpoint-*/labkit.json

# %% [markdown]
r"""
> **Predict.** We resume on **four** ranks. What must `--batch` be, for the run to stay on its curve?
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
## 5. Several nodes

On several nodes, one launcher runs on each. All get the same config and the address of node 0, where the ranks meet, and differ
only in `--machine_rank`. On most clusters a scheduler called Slurm starts them, from a script like this:
"""

# %%
configs.write("configs/lab05/two-nodes", processes=16, nodes=2, device="cuda")
with open("configs/lab05/two-nodes/train.sbatch") as script:
    print(script.read())

# %% [markdown]
r"""
Links between nodes are much slower than those inside one, and FSDP2 would gather every layer across them. **HSDP** shards only
*within* each node, and keeps a copy on each. Then only the gradients cross the slow links. All that it takes is a mesh with two
dimensions. `fully_shard` copies along the first, and shards along the second:

```text
              shard ─►
replicate   0  1  2  3     node 0
    │       4  5  6  7     node 1
    ▼
```

### Exercise: a mesh for HSDP

Return that mesh, on `"cpu"`, for any world size and `node_size`. `dist.init_device_mesh` lays the ranks out row by row, in the
shape that you give it.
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

The command for a real model differs only in its sizes. At the cluster tier, this fully fine-tunes Qwen3-8B.
"""

# %%
lab.at_scale("cluster", "Qwen3-8B", gpus=max(4, lab.gpus), gpu="80GB", strategy="fsdp2", batch=4)

# %% language="bash"
# eval "$LAUNCH"

# %% [markdown]
r"""
Which library? FSDP2 comes with PyTorch, and its checkpoints move between world sizes. DeepSpeed has a true stage 1 and 2, and
more ways to offload. They train the same model, so choose by what your job needs.

## Remember

- One FSDP unit for each decoder layer, and one for the rest.
- A matching loss does not prove sharding. Count each rank's parameters.
- A checkpoint is whole only when every rank has finished writing it.
- To resume on the same curve, keep the global batch.

## Read more

- Liang et al., [TorchTitan](https://arxiv.org/abs/2410.06511), 2024: FSDP2 and distributed checkpoints at scale.
- Ren et al., [ZeRO-Offload](https://arxiv.org/abs/2101.06840), 2021.

Next: [Lab 06 · LoRA and QLoRA](06_lora_and_qlora.ipynb).
"""
