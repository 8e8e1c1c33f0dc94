# %% [markdown]
r"""
# Lab 00 · First run

**Can this machine fine-tune a real language model on two processes at once?**

It can, and in a few minutes you will have done it. The command that you are about to run is the one that
trains models on hundreds of GPUs. Today you only watch it work. The other labs take it apart.

*You need:* Python, and to have trained a model in PyTorch once. *It takes:* 20 minutes, 2 of them computing.
The first run downloads a model of 270 MB.

Run a cell with **Shift+Enter**. The next one sets the **tier**: `"cpu"` for a laptop, `"gpu"` for one or two
cards of 24 GB, `"cluster"` for more. A tier changes sizes and devices, never the code. Leave it at `"cpu"` for now.
"""

# %% tags=["parameters"]
TIER = "cpu"

# %% tags=["setup"]
import math
import os

import labkit
from labkit import configs, machine, plots

lab = labkit.start(TIER)

# %%
print(machine.describe())

# %% [markdown]
r"""
## 1. Ranks

Distributed training is one program, started several times. Each copy is an ordinary process with its own memory,
and is called a **rank**. The ranks are numbered from 0, and their count is the **world size**. On a server, each
rank drives one GPU. Here each gets a CPU core, which changes the speed and little else.

`labkit.spawn` starts fresh ranks, calls your function in each, and brings back what they return.
"""


# %%
def hello(rank, world_size):
    print(f"I am rank {rank} of {world_size}")
    return os.getpid()


process_ids = labkit.spawn(hello, world_size=2)
print("The ranks and this notebook were", len({*process_ids, os.getpid()}), "different processes.")

# %% [markdown]
r"""
Both ranks ran the same code. Only `rank` told them apart. Run the cell a few times: the lines may swap places,
because nothing makes one rank wait for the other.

## 2. A task, and a model that cannot do it

**Fine-tuning** continues the training of a finished model on examples of what you want from it. Our examples
turn a customer's request into an order slip. Each is a short conversation, and the model learns to write its
last message.
"""

# %%
for message in labkit.training_examples()[0]:
    print(f"{message['role']:>9}:  {message['content']}")

# %% [markdown]
r"""
The model is [SmolLM2-135M-Instruct](https://huggingface.co/HuggingFaceTB/SmolLM2-135M-Instruct), a real chat
model with 135 million parameters. We test it on **held-out** orders, which training will never see, so it cannot
pass by remembering.

> **Predict.** Nobody has shown it a slip yet. What will it answer?
"""

# %%
MODEL = labkit.pretrained_or_tiny()  # without a network: a tiny model with random weights

held_out = labkit.held_out_examples(16)
before = labkit.ask(MODEL, held_out, device=lab.device)
print(f"{before.right.sum()} of {len(before)} right")
before.head(4)

# %% [markdown]
r"""
## 3. Describe the launch

The simplest way to use two ranks is **data parallelism**:

```text
            ┌─ 4 examples ─► rank 0: whole model ─► gradient ─┐            ┌─► same update
8 examples ─┤                                                 ├─ average ──┤
            └─ 4 examples ─► rank 1: whole model ─► gradient ─┘            └─► same update
```

Both ranks start with the same weights and apply the same update, so they remain copies of one model. PyTorch
calls this `DistributedDataParallel`, or **DDP**.

Ranks are started by a **launcher**. Ours is Hugging Face's `accelerate`, which reads a small config file.
"""

# %%
RANKS = 1 if lab.gpus == 1 else 2  # on GPUs, each rank needs a card of its own

paths = configs.write("configs/lab00", processes=RANKS, device=lab.device)
print(paths["ddp"].read_text())

# %% [markdown]
r"""
### Exercise: how many steps?

A **step** is one update of the weights. Three numbers decide how many examples it uses:

- `batch`: the examples that **one rank** takes in one forward pass;
- `world_size`: the ranks;
- `grad_accum`: the forward passes whose gradients are added up before the update. This **gradient accumulation**
  gives a large batch without the memory for one.

Their product is the **global batch**, and it is the only batch size that the optimizer feels. An **epoch** is one
pass over the data. Return the number of steps in an epoch. Examples left over at the end make one more, smaller step.

Replace the two placeholder lines with your code, then run that cell and the check below it.
"""


# %% nbgrader={"solution": true, "grade_id": "steps_per_epoch"}
def steps_per_epoch(examples, batch, world_size, grad_accum):
    ### BEGIN SOLUTION
    return math.ceil(examples / (batch * world_size * grad_accum))
    ### END SOLUTION


# %%
labkit.check("steps_per_epoch", steps_per_epoch)

# %% [markdown]
r"""
Every exercise works like this. A check makes up new inputs each time, scores each case, and names the likely
mistake. Try a wrong answer on purpose to see it. Before you hand a lab in, save it and run
`!labkit grade 00_first_run.ipynb` in a new cell: that prints the report that your instructor will get.

## 4. Train

We will train with **LoRA**, which freezes the model and trains a small add-on, the *adapter*, in its place
(you build one in lab 06). The tiny offline model knows nothing worth freezing, so it trains in full, and for longer.
"""

# %%
if MODEL == "tiny":
    options = "--variant full --max-steps 200 --batch 16"
else:
    options = "--variant lora --max-steps 16 --batch 4 --learning-rate 1e-3"

os.environ.update(MODEL=MODEL, OPTIONS=options)  # so that the next cell can read them

# %% [markdown]
r"""
A cell that begins with `%%bash` runs in a shell, so this is exactly what you would type in a terminal.
`accelerate` starts the ranks, and each runs `labkit.sft`: supervised fine-tuning, by way of TRL's `SFTTrainer`.
"""

# %% language="bash"
# accelerate launch --config_file configs/lab00/ddp.yaml -m labkit.sft --model "$MODEL" $OPTIONS

# %% [markdown]
r"""
## 5. Did it work?

Each run gets a new folder with a report in it. The **loss** measures how surprised the model is by the right
answer, averaged over its *tokens* (the word pieces that a model reads and writes). At 0 it is not surprised at all.
"""

# %%
run = labkit.latest_run()
report = labkit.read_report(run)
plots.lines({"loss": report["losses"]}, title="The model learns to write slips", ylabel="loss")

# %% [markdown]
r"""
A falling loss shows that the model fits its training data. The held-out orders show whether it learned the task.
"""

# %%
after = labkit.ask(run / "final", held_out, device=lab.device)
print(f"{before.right.sum()} of {len(before)} right before, {after.right.sum()} after")
after.assign(before=before.answer, after=after.answer)[["request", "before", "after", "right"]].head(6)

# %% [markdown]
r"""
One doubt remains. Did the ranks train **one** model together, or one each? The loss would fall either way, and a
small mistake in a config really does produce the second. So the report holds a fingerprint of each rank's trained
weights. The ranks saw different examples, so their fingerprints can match only if they shared their gradients.
"""

# %%
for rank in report["ranks"]:
    print(f"rank {rank['rank']}: {rank['weights_sha256'][:24]}")

assert len({rank["weights_sha256"] for rank in report["ranks"]}) == 1

# %% [markdown]
r"""
That habit runs through the whole course. Distributed training seldom fails loudly, so we measure every claim.

## On GPUs

Set `TIER = "gpu"` and run the lab again. The config then gives each rank a card and computes in 16 bits, and the
ranks talk through NVIDIA's library, NCCL, in place of gloo, which serves CPUs. The launch command stays the same.

To train on your own examples, add `--dataset my_file.jsonl` to it.

## Remember

- A rank is a process. Every rank runs the same program, on different data.
- Global batch = batch × world size × gradient accumulation. Add ranks, and you have changed the batch size.
- A falling loss does not prove that a distributed run is right.

## Read more

- Ben Allal et al., [SmolLM2: When Smol Goes Big](https://arxiv.org/abs/2502.02737), 2025.
- Goyal et al., [Accurate, Large Minibatch SGD](https://arxiv.org/abs/1706.02677), 2017: what a larger global batch
  does to training.

Next: [Lab 01 · Collectives](01_collectives.ipynb), on how ranks talk.
"""
