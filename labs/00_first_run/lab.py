# %% [markdown]
r"""
# Lab 00 · First run

**Can this machine fine-tune a real language model on two processes at once?**

It can, and in a few minutes you will have done it. The command that you are about to run is the one that trains models on
hundreds of GPUs. Today you watch it work, and imitate it in plain PyTorch. The other labs take it apart, until you can write it yourself.

*You need:* Python, and to have trained a model in PyTorch once. *It takes:* 1 hour, 2 minutes of it computing.
The first run downloads a model of 270 MB.

Run a cell with **Shift+Enter**. The folded one below makes sure that labkit is installed, and the next sets the **tier**: `"cpu"` for a laptop, `"gpu"` for one or two
GPUs, or *cards*, of 24 GB, `"cluster"` for more. A tier changes sizes and devices, never the code. Leave it at `"cpu"` for now.
"""

# %% tags=["parameters"]
TIER = "cpu"

# %% tags=["setup"]
import copy
import math
import os
import uuid

import torch
import torch.nn.functional as F

import labkit
from labkit import configs, machine, plots

lab = labkit.start(TIER)

# %%
print(machine.describe())

# %% [markdown]
r"""
## 1. Why more than one GPU?

There are two reasons, and they call for different cures.

**Time.** Training takes about 6 arithmetic operations for each parameter of the model and each *token* (the word pieces that a model reads
and writes). For 8 billion parameters and a billion tokens, that is $6 \times 8 \cdot 10^9 \times 10^9 \approx 5 \cdot 10^{19}$. A large GPU
manages some $4 \cdot 10^{14}$ a second in practice, so it needs a day and a half. Eight could do it in an afternoon, if they shared the work.

**Memory.** Training also holds about 16 bytes for each parameter. For the same model that is 128 GB, and the GPU has 80. No amount of
patience helps with that.

| if the run is | you divide up | labs |
| --- | --- | --- |
| too slow | the examples | 01, 02 |
| too large | the model's memory | 03, 04, 05 |
| too large for the cards that you can afford | nothing: you train less of the model, in fewer bits | 06 |
| of a model that is made of many *experts* | the experts | 07, 08, 09 |
| too large even so, or on a slow network | each matrix, or the layers | 13, 14 |
| on very long sequences | each sequence | 15 |

Labs 10 to 12 are for every run: finding faults, preparing the data, and working out the cost. In lab 16 you choose a method, and write a whole trainer.
"""

# %% [markdown]
r"""
## 2. Ranks

All of these start the same way. Distributed training is **one program, started several times**.

![A launcher starts one script twice. Each of the two processes has the same code, its own model and examples, and its own GPU. Only messages pass between them.](figures/ranks.png)

Each copy is an ordinary process with its own memory, and is called a **rank**. The ranks are numbered from 0, and their count is the
**world size**. No rank is in charge of the others. On a server, each rank drives one GPU. Here each gets a CPU core, which changes the speed
and little else.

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

> **Predict.** Each rank appends its number to the list `seen`. What does each rank return, and what is in the notebook's list afterwards?
"""

# %%
seen = []


def remember(rank, world_size):
    seen.append(rank)
    return seen


print("the ranks return:", labkit.spawn(remember, world_size=2))
print("the notebook has:", seen)

# %% [markdown]
r"""
There were three lists, one in each process. Threads share their variables, but ranks share nothing. If rank 0 is to know something that
rank 1 has worked out, rank 1 must *send* it. This whole course is about what to send, and when.
"""

# %% [markdown]
r"""
## 3. A task, and a model that cannot do it

**Fine-tuning** continues the training of a finished model on examples of what you want from it. Our examples
turn a customer's request into an order slip. Each is a short conversation, and one **row** of the data. The model learns to write its
last message. Learning from examples of the right answer is called **supervised fine-tuning**, or **SFT**.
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
## 4. Data parallelism

The simplest way to use two ranks is to give each a copy of the model, and half of the examples. That is **data parallelism**.

![Eight examples are split between two ranks. Each rank runs the whole model on four of them and gets a gradient. The two gradients are averaged, and both ranks make the same update.](figures/data_parallel.png)

Different examples give different gradients, so left alone the copies would drift apart. Averaging the gradients prevents that. Both ranks start
with the same weights and apply the same update, so they remain copies of one model. PyTorch calls this `DistributedDataParallel`, or **DDP**.
"""

# %% [markdown]
r"""
A **step** is one update of the weights. Three numbers decide how many examples it uses:

![A grid of 24 examples, with a row for each of two ranks and a column for each of three forward passes. Each place in the grid holds four examples. All 24 go into one update.](figures/global_batch.png)

- `batch`: the examples that **one rank** takes in one forward pass. Its memory sets the limit. This is also called the *micro-batch*.
- `world_size`: the ranks.
- `grad_accum`: the forward passes whose gradients are added up before the update. This **gradient accumulation**
  gives a large batch without the memory for one. It needs no special tool, because `backward()` always *adds* to the gradients that are there.

Their product is the **global batch**, and it is the only batch size that the optimizer feels. So ranks and accumulation can stand in for each
other: one does side by side what the other does in turn.
"""

# %% [markdown]
r"""
### Exercise: how many steps?

An **epoch** is one pass over the data. Return the number of steps in an epoch of this many `examples`. Examples left over at the end make
one more, smaller step.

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
Every exercise works like this. A check makes up new inputs each time, scores each case, and names the likely mistake. Try a wrong answer on
purpose to see it. An answer may use PyTorch, the lab's helpers and your own earlier answers. It may not use labkit, which you will not have at work.
"""

# %% [markdown]
r"""
## 5. Launch

Outside a notebook, ranks are started by a **launcher**. Ours is Hugging Face's `accelerate`, which reads a small config file.
"""

# %%
RANKS = 1 if lab.gpus == 1 else 2  # on GPUs, each rank needs a card of its own

paths = configs.write("configs/lab00", processes=RANKS, device=lab.device)
print(paths["ddp"].read_text())

# %% [markdown]
r"""
Two lines matter today: `num_processes` is the world size, and `distributed_type` asks for DDP. The rest tell the ranks how to find each other.

We will train with **LoRA**, which freezes the model and trains a small add-on, the *adapter*, in its place
(you build one in lab 06). The tiny offline model knows nothing worth freezing, so it trains in full, and for longer.
"""

# %%
if MODEL == "tiny":
    options = "--variant full --max-steps 200 --batch 16"
else:
    options = "--variant lora --max-steps 16 --batch 4 --learning-rate 1e-3"

RUN = f"runs/lab00-{uuid.uuid4().hex[:6]}"  # a new folder each time that this cell runs
os.environ.update(MODEL=MODEL, OPTIONS=options, RUN=RUN)  # so that the next cell can read them

# %% [markdown]
r"""
A cell that begins with `%%bash` runs in a shell, so this is exactly what you would type in a terminal.
`accelerate` starts the ranks, and each runs `labkit.sft`, a training script built on the `SFTTrainer` of the TRL library. Everything after its
name is the script's own options.

The stop button (■) ends all the ranks. Thanks to `--resume`, you can then simply run the cell again.
"""

# %% language="bash"
# accelerate launch --config_file configs/lab00/ddp.yaml -m labkit.sft --model "$MODEL" $OPTIONS --output-dir "$RUN" --resume

# %% [markdown]
r"""
## 6. Did it work?

The run has left a report in its folder. The **loss** measures how surprised the model is by the right answer. If it gave each of the answer's
tokens the probability $p$, the loss would be $-\ln p$. So at 2.3 it gives the right token one chance in ten, and at 0 it is certain.
"""

# %%
report = labkit.read_report(RUN)
plots.lines({"loss": report["losses"]}, title="The model learns to write slips", ylabel="loss")

# %% [markdown]
r"""
A falling loss shows that the model fits its training data. The held-out orders show whether it learned the task.
"""

# %%
after = labkit.ask(f"{RUN}/final", held_out, device=lab.device)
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
"""

# %% [markdown]
r"""
## 7. Do it by hand

Each lab has a **build**: you get a goal, and the design is yours.
"""

# %% [markdown]
r"""
### Build: data parallelism in one process

You cannot send messages yet, so pretend. `replicas` is a list of equal models, one for each imaginary rank. Train them, in place, for one epoch on
the inputs `x`, `[examples, features]`, and the targets `y`, `[examples, outputs]`.

- Take the examples in order, and share them out as in the grid of section 4. A replica sees only its own, at most `batch` at a time.
- The last step may be smaller, and some replica may then have no examples at all.
- Each step must be exactly the one that a single model would take on the whole global batch, with the loss `F.mse_loss` and
  `torch.optim.SGD` at the rate `lr`. So all the replicas end equal.

The hard part is to give every example the same weight, in the last step too. Ours has about 25 lines.
"""


# %% nbgrader={"solution": true, "grade_id": "train_replicas"}
def train_replicas(replicas, x, y, batch, grad_accum, lr):
    ### BEGIN SOLUTION
    world_size = len(replicas)
    optimizers = [torch.optim.SGD(replica.parameters(), lr=lr) for replica in replicas]
    global_batch = batch * world_size * grad_accum

    for step_x, step_y in zip(x.split(global_batch), y.split(global_batch), strict=True):
        for optimizer in optimizers:
            optimizer.zero_grad()

        # Each micro-batch's loss counts by its share of the step, so the gradients only need adding up.
        micro_batches = zip(step_x.split(batch), step_y.split(batch), strict=True)
        for number, (inputs, targets) in enumerate(micro_batches):
            replica = replicas[number % world_size]
            share = len(inputs) / len(step_x)
            (share * F.mse_loss(replica(inputs), targets)).backward()

        # Real ranks do this part with messages.
        for copies in zip(*(replica.parameters() for replica in replicas), strict=True):
            total = sum(p.grad for p in copies if p.grad is not None)
            for p in copies:
                p.grad = total.clone()

        for optimizer in optimizers:
            optimizer.step()
    ### END SOLUTION


# %%
labkit.check("train_replicas", train_replicas)

# %% [markdown]
r"""
Here your function makes a global batch of 12 in three different ways. A **control** is a run that must fail the comparison, to show that the comparison can fail. This one has a global batch of 6.
"""

# %%
if labkit.passed("train_replicas"):
    torch.manual_seed(0)
    first, x = torch.nn.Linear(4, 1).double(), torch.randn(100, 4, dtype=torch.float64)

    def weights_after(world_size, batch, grad_accum):
        replicas = [copy.deepcopy(first) for _ in range(world_size)]
        train_replicas(replicas, x, x.sum(dim=1, keepdim=True), batch, grad_accum, lr=0.1)
        return replicas[0].weight

    ways = {"3 ranks of 4": (3, 4, 1), "3 ranks of 2, twice": (3, 2, 2), "3 ranks of 1, four times": (3, 1, 4), "control: 3 ranks of 2": (3, 2, 1)}
    gaps = {name: (weights_after(*way) - weights_after(1, 12, 1)).abs().max().item() for name, way in ways.items()}
    display(plots.differences(gaps, tolerance=1e-12, title="Against one model that takes 12 examples at a time"))

# %% [markdown]
r"""
## On GPUs

Set `TIER = "gpu"` and run the lab again. The config then gives each rank a card and computes in 16 bits, and the
ranks talk through NVIDIA's library, NCCL, in place of gloo, which serves CPUs. The launch command stays the same.

To train on your own examples, add `--dataset my_file.jsonl` to it.
"""

# %% [markdown]
r"""
## Review

Answer in a few sentences, or with a short calculation. Double-click the cell below each question to write in it.

**1.** A recipe uses 8 GPUs, `batch` 4 and `grad_accum` 2. You have 2 smaller GPUs, which fit only 2 examples at a time. What do you set, to train the
same model? If a GPU handles examples at the same rate as theirs, how much longer do you wait?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_more_gpus"}
r"""
### BEGIN SOLUTION
The global batch is 8 × 4 × 2 = 64. With 2 ranks of 2, `grad_accum` must be 16, and nothing else changes: the steps and the learning rate stay.
Each GPU handles 32 examples in a step instead of 8, so the run takes four times as long.
### END SOLUTION
"""

# %% [markdown]
r"""
**2.** A colleague's two ranks never exchange their gradients, and rank 0 saves the model. The loss falls nicely. What has the saved model learned
from, and how would you show your colleague the fault?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_two_models"}
r"""
### BEGIN SOLUTION
Only from rank 0's half of the examples, at half the intended batch size. Rank 1's work is thrown away. The loss cannot show that. Compare the
ranks' weights, or a fingerprint of them, after a step: they differ, and under data parallelism they would be identical.
### END SOLUTION
"""

# %% [markdown]
r"""
**3.** A model needs 128 GB to train, and your cards have 80 GB each. Does DDP on two cards help? Does gradient accumulation? Say why.
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_too_large"}
r"""
### BEGIN SOLUTION
Neither helps. Under DDP each rank holds the whole model, with its gradients and its optimizer, so each card still needs 128 GB. Accumulation
only shrinks the memory that grows with the batch. The model's own memory must be divided up (labs 03 to 05) or made smaller (lab 06).
### END SOLUTION
"""

# %% [markdown]
r"""
## Remember

- A rank is a process. Every rank runs the same program, on different data, and ranks share nothing but messages.
- Global batch = batch × world size × gradient accumulation. Add ranks, and you have changed the batch size.
- A falling loss does not prove that a distributed run is right.

## Read more

- Ben Allal et al., [SmolLM2: When Smol Goes Big](https://arxiv.org/abs/2502.02737), 2025.
- Goyal et al., [Accurate, Large Minibatch SGD](https://arxiv.org/abs/1706.02677), 2017: what a larger global batch
  does to training.
"""

# %% [markdown]
r"""
## Hand in

Save the notebook, and run `!labkit grade 00_first_run.ipynb` in a new cell. It checks the saved file as your instructor
will, on new inputs. Then hand in that one file.

Next: [Lab 01 · Collectives](01_collectives.ipynb), on how ranks talk.
"""
