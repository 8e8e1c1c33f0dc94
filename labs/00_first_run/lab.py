# %% [markdown]
r"""
# Lab 00 · First run

**Can this machine fine-tune a real language model on two processes at once?**

It can, and in a few minutes you will have done it. You will use the same command that trains models on hundreds of GPUs.
In this lab you watch that command work, and then you imitate it in plain PyTorch. The other labs explain each of its parts,
until you can write the whole thing yourself.

*You need:* Python, and to have trained a model in PyTorch once. *It takes:* 1 hour of your time. The computer needs 2 minutes.
The first run downloads a model of 270 MB.

Run a cell with **Shift+Enter**. The folded cell below makes sure that labkit is installed. The cell after it sets the **tier**,
which tells the lab what hardware you have. Use `"cpu"` for a laptop, `"gpu"` for one or two GPUs of 24 GB, and `"cluster"` for more.
(A GPU is also called a *card*.) The tier changes the sizes and the devices, but never the code. Leave it at `"cpu"` for now.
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

There are two reasons to use more than one GPU, and they need different methods.

**The first reason is time.** A model reads and writes text in pieces of words, which are called *tokens*. Training takes about 6 arithmetic
operations for each parameter of the model and each token. For 8 billion parameters and a billion tokens, that is
$6 \times 8 \cdot 10^9 \times 10^9 \approx 5 \cdot 10^{19}$ operations. In practice, a large GPU does about $4 \cdot 10^{14}$ operations
a second, so it needs a day and a half. Eight GPUs that share the work need about four hours.

**The second reason is memory.** Training holds about 16 bytes for each parameter: the weight itself, its gradient, and the optimizer's numbers.
For the same model that is 128 GB, but the GPU has only 80 GB. This run cannot start at all, however long you are willing to wait.

Each method in this course divides something between the GPUs:

| your problem | what you do | labs |
| --- | --- | --- |
| the run is too slow | divide the examples | 01, 02 |
| the model does not fit in memory | divide the weights, the gradients and the optimizer's state | 03, 04, 05 |
| you cannot afford enough cards | train only a small part of the model, and store the rest in fewer bits | 06 |
| the model is made of many small networks, called *experts* | divide the experts | 07, 08, 09 |
| the model still does not fit, or the network is slow | divide each matrix, or divide the layers | 13, 14 |
| the sequences are very long | divide each sequence | 15 |

Labs 10 to 12 teach what every run needs: how to find faults, how to prepare the data, and how to work out the cost.
In lab 16 you choose a method for a given job, and write a whole trainer.
"""

# %% [markdown]
r"""
## 2. Ranks

All of these methods start in the same way. Distributed training is **one program, started several times**.

![A launcher starts one script twice. Each of the two processes has the same code, its own model and examples, and its own GPU. Only messages pass between them.](figures/ranks.png)

Each running copy of the program is an ordinary process with its own memory, and is called a **rank**. The ranks are numbered from 0.
The number of ranks is called the **world size**. No rank is in charge of the others. On a server, each rank uses one GPU.
Here each rank uses a CPU core, which is slower but works in the same way.

`labkit.spawn` starts new ranks, and calls your function once in each rank. It returns a list of the ranks' results.
"""


# %%
def hello(rank, world_size):
    print(f"I am rank {rank} of {world_size}")
    return os.getpid()


process_ids = labkit.spawn(hello, world_size=2)
print("The ranks and this notebook were", len({*process_ids, os.getpid()}), "different processes.")

# %% [markdown]
r"""
Both ranks ran the same code, and only the value of `rank` was different. Run the cell a few times. The two lines may swap places,
because nothing makes one rank wait for the other.

> **Predict.** In the next cell, each rank appends its number to the list `seen`. What does each rank return? What is in the notebook's list afterwards?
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
Rank 0 returned `[0]`, rank 1 returned `[1]`, and the notebook's list is still empty. There were three separate lists, one in each process.
Threads share their variables, but ranks share nothing. If rank 0 needs a value that rank 1 has computed, then rank 1 must *send* it.
This whole course is about what to send, and when to send it.
"""

# %% [markdown]
r"""
## 3. A task, and a model that cannot do it

**Fine-tuning** takes a model that is already trained, and trains it further on examples of the task that you want it to do.
Our task is to turn a customer's request into an order slip. Each example is a short conversation, and is also called a **row** of the data.
The model learns to write the last message of the conversation. When a model learns from examples of the right answer, as it does here,
we call it **supervised fine-tuning**, or **SFT**.
"""

# %%
for message in labkit.training_examples()[0]:
    print(f"{message['role']:>9}:  {message['content']}")

# %% [markdown]
r"""
The model is [SmolLM2-135M-Instruct](https://huggingface.co/HuggingFaceTB/SmolLM2-135M-Instruct), a real chat
model with 135 million parameters. We test it on **held-out** orders, which are orders that we never train on.
So the model cannot pass the test by remembering its training data.

> **Predict.** The model has never seen an order slip. What will it answer?
"""

# %%
MODEL = labkit.pretrained_or_tiny()  # without a network: a tiny model with random weights

held_out = labkit.held_out_examples(16)
before = labkit.ask(MODEL, held_out, device=lab.device)
print(f"{before.right.sum()} of {len(before)} right")
before.head(4)

# %% [markdown]
r"""
The model writes text, but none of its answers is a slip in our format. Nothing has told it what the format is. Fine-tuning will teach it.
"""

# %% [markdown]
r"""
## 4. Data parallelism

The simplest way to use two ranks is to give each rank a copy of the model, and half of the examples. This is called **data parallelism**,
and each copy of the model is called a *replica*.

![Eight examples are split between two ranks. Each rank runs the whole model on four of them and gets a gradient. The two gradients are averaged, and both ranks make the same update.](figures/data_parallel.png)

Different examples give different gradients. If each rank updated its weights with its own gradient, the two replicas would soon be two different models.
So the ranks average their gradients before each update. Both ranks start with the same weights and apply the same update, and so the replicas stay equal.
PyTorch's class for this is `DistributedDataParallel`, or **DDP**.
"""

# %% [markdown]
r"""
A **step** is one update of the weights. Three numbers decide how many examples go into a step:

![A grid of 24 examples, with a row for each of two ranks and a column for each of three forward passes. Each place in the grid holds four examples. All 24 go into one update.](figures/global_batch.png)

- `batch` is the number of examples that **one rank** takes in one forward pass. These examples are also called a *micro-batch*.
  The rank's memory limits how large a micro-batch can be.
- `world_size` is the number of ranks.
- `grad_accum` is the number of micro-batches that each rank takes before the update. The rank adds up their gradients, which is called
  **gradient accumulation**. It gives you a large batch, with the memory of a small one. It needs no special tool, because `backward()` always
  *adds* to the gradients that are already there.

The product of the three numbers is the **global batch**. In the grid it is 4 × 2 × 3 = 24. The update depends only on which examples are in the
global batch, and not on how they were divided. So two ranks that take one micro-batch each make the same update as one rank that takes two.
"""

# %% [markdown]
r"""
### Exercise: how many steps?

An **epoch** is one pass over the data. Return the number of steps in one epoch, when the data has this many `examples`.
If some examples are left over at the end, they make one more step, which is smaller than the others.

Replace the two placeholder lines with your code. Then run that cell, and run the check below it.
"""


# %% nbgrader={"solution": true, "grade_id": "steps_per_epoch"}
def steps_per_epoch(examples, batch, world_size, grad_accum):
    ### BEGIN SOLUTION
    return math.ceil(examples / (batch * world_size * grad_accum))
    ### END SOLUTION


# %%
labkit.check("steps_per_epoch", steps_per_epoch)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

How many examples does one step use up, over all the ranks?

### Hint 2

Work out the global batch from the three numbers. Then divide the examples by it. A part of a step still counts as a step, so think about which way to round.

### Hint 3

Take 50 examples, with `batch` 4, 2 ranks and `grad_accum` 3. One step uses 24 examples. Two steps use 48, and the last 2 examples make a third step, so the
answer is 3. With exactly 48 examples, the answer is 2. Python's `math` module has a function that rounds up.

### Why the answer works

One step uses one global batch, which is the product of the three numbers. Rounding up counts the smaller last step, and it adds nothing when the division is exact.
"""

# %% [markdown]
r"""
Every exercise works in this way. The check makes new inputs each time, and gives a point for each case that passes. If a case fails, the check names the likely
mistake, or shows you the inputs and the expected result. Try a wrong answer on purpose, to see what that looks like.

**If you are stuck,** open the hints below the check, one at a time. The first asks a question, the second gives the approach, and the third works through a small case.
`labkit.hint("steps_per_epoch")` shows the same hints. If you are still stuck, `labkit.solution("steps_per_epoch")` shows the worked answer.
In a class, solutions are available only after your instructor has released them. You can also leave an exercise and go on, because the rest of the lab still runs.

Your answer may use PyTorch, the lab's helper functions and your own earlier answers. It may not use labkit, because you will not have labkit at work.
"""

# %% [markdown]
r"""
## 5. Launch

Outside a notebook, a program called a **launcher** starts the ranks. We use Hugging Face's launcher, `accelerate`. It reads a small config file,
which the next cell writes and prints.
"""

# %%
RANKS = 1 if lab.gpus == 1 else 2  # on GPUs, each rank needs a card of its own

paths = configs.write("configs/lab00", processes=RANKS, device=lab.device)
print(paths["ddp"].read_text())

# %% [markdown]
r"""
Only two lines of this file matter today. `num_processes` is the world size, and `distributed_type: MULTI_GPU` is accelerate's name for DDP, also on CPUs. You can ignore the other lines.

We will train with **LoRA**. LoRA freezes the model's own weights, and trains a small set of extra weights, called the *adapter*. You will build an adapter in lab 06.
If you are offline, you have a tiny model with random weights instead. That model has learned nothing yet, so we train all its weights, and for more steps.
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
A cell that begins with `%%bash` runs in a shell, so the next cell is exactly what you would type in a terminal.
`accelerate` starts the ranks. Each rank runs `labkit.sft`, which is a training script that uses the `SFTTrainer` of the TRL library.
The words after `labkit.sft` are options for that script.

The stop button (■) ends all the ranks. If you stop the run, you can run the cell again: `--resume` lets the script use the same folder, and go on from what it has saved.
"""

# %% language="bash"
# accelerate launch --config_file configs/lab00/ddp.yaml -m labkit.sft --model "$MODEL" $OPTIONS --output-dir "$RUN" --resume

# %% [markdown]
r"""
## 6. Did it work?

The run has saved a report in its folder, with the loss of each step. The **loss** measures how unlikely the model finds the right answer.
If the model gives each token of the answer the probability $p$, then the loss is $-\ln p$. So a loss of 2.3 means that the model gives the right token
a probability of one in ten, and a loss of 0 means that it is certain of the right token.
"""

# %%
report = labkit.read_report(RUN)
plots.lines({"loss": report["losses"]}, title="The model learns to write slips", ylabel="loss")

# %% [markdown]
r"""
A falling loss shows only that the model fits its training data. To see whether the model has learned the task, we ask it the held-out orders again.
"""

# %%
after = labkit.ask(f"{RUN}/final", held_out, device=lab.device)
print(f"{before.right.sum()} of {len(before)} right before, {after.right.sum()} after")
after.assign(before=before.answer, after=after.answer)[["request", "before", "after", "right"]].head(6)

# %% [markdown]
r"""
One question is still open. Did the two ranks train **one** model together, or did each rank train its own? The loss would fall in both cases,
and a small mistake in a config really does give you two separate models.

To answer it, the report holds a hash of each rank's trained weights. Two hashes are equal only if the weights are equal. The ranks trained on different
examples, so their weights can be equal only if the ranks averaged their gradients.
"""

# %%
for rank in report["ranks"]:
    print(f"rank {rank['rank']}: {rank['weights_sha256'][:24]}")

assert len({rank["weights_sha256"] for rank in report["ranks"]}) == 1

# %% [markdown]
r"""
The hashes are equal, so the ranks trained one model. We will test our claims in this way all through the course, because a mistake in distributed training
often gives a wrong result with no error message.
"""

# %% [markdown]
r"""
## 7. Do it by hand

Each lab has one larger exercise, called a **build**. A build gives you a goal and no given code, so the design is yours.
"""

# %% [markdown]
r"""
### Build: data parallelism in one process

You have not learned to send messages yet, so in this build one process plays all the ranks. `replicas` is a list of equal models, one for each pretended rank.
Train these models in place for one epoch, and return nothing. The inputs `x` have the shape `[examples, features]`, and the targets `y` have the shape `[examples, outputs]`.

- Take the examples in order, and share them out as in the grid of section 4. The first `batch` examples go to replica 0, the next `batch` examples go to replica 1,
  and so on. After the last replica, start again with replica 0.
- Each replica computes only on its own examples, and on at most `batch` of them at a time.
- The last step may have fewer examples than the others. Some replica may then have no examples at all.
- Each step must make exactly the update that a single model would make on the whole global batch. That model uses the loss `F.mse_loss`, and the optimizer
  `torch.optim.SGD` with the learning rate `lr`. So all the replicas have equal weights at the end.

The hard part is to make every example count equally, in the last step too. Our answer has about 25 lines.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

`F.mse_loss` gives the *mean* over one micro-batch. Suppose that one micro-batch has 3 examples and another has 1. How do you get the mean over all 4 examples from those two means?

### Hint 2

Cut the data into steps, and cut each step into micro-batches. Multiply each micro-batch's loss by its share of the step's examples before you call `backward()`.
The right gradient is then the plain sum of all the replicas' gradients. Give that sum to every replica, and let every replica's optimizer take its step.

### Hint 3

Take a last step of 7 examples, with `batch` 3 and two replicas. Replica 0 gets examples 0 to 2, and their loss counts 3/7. Replica 1 gets examples 3 to 5, which also count 3/7.
Replica 0 then gets example 6, which counts 1/7. For each step:

1. Clear the gradients of every replica.
2. Run each micro-batch forward and backward on its own replica.
3. For each parameter, add up the replicas' gradients. A replica that had no examples has `p.grad` equal to `None`.
4. Set that sum as the gradient on every replica, and update every replica.

### Why the answer works

The loss of the global batch is a weighted sum of the micro-batches' losses, where each weight is the micro-batch's share of the examples. A gradient of a sum is the sum
of the gradients, so it does not matter which replica computes which term. Every replica applies the same total, so the replicas stay equal. Dividing by
`world_size * grad_accum` instead would be right only when all the micro-batches are full.
"""

# %% [markdown]
r"""
The next cell uses your function to make a global batch of 12 in three different ways. It compares each result with one model that takes 12 examples at a time.

The fourth run is a **control**. A control is a run that is wrong on purpose, and must fail the comparison. It shows that the comparison is able to find a mistake.
This control has a global batch of 6.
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
The first three runs differ from the single model only by rounding errors. The control differs by many orders of magnitude more, because a different global batch makes different updates.
"""

# %% [markdown]
r"""
## On GPUs

Set `TIER = "gpu"` and run the lab again. The config then gives each rank its own card, and the model computes with 16-bit numbers.
On CPUs, the ranks send their messages through a library called gloo. On GPUs they use NVIDIA's library, NCCL. The launch command stays the same.

To train on your own examples, add `--dataset my_file.jsonl` to the launch command.
"""

# %% [markdown]
r"""
## Review

Answer in a few sentences, or with a short calculation. Double-click the cell below each question to write in it.

**1.** A published recipe uses 8 GPUs, with `batch` 4 and `grad_accum` 2. You have 2 smaller GPUs, and each has room for only 2 examples at a time.
Which settings do you use to train the same model? If your GPUs handle as many examples a second as theirs, how much longer does your run take?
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
**2.** A colleague's two ranks never exchange their gradients, and rank 0 saves the model. The loss falls as usual. Which examples has the saved model learned
from? How would you show your colleague that there is a fault?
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

- A rank is a process. Every rank runs the same program on different data. Ranks share no memory, so they must send messages.
- Global batch = batch × world size × gradient accumulation. If you add ranks and change nothing else, the global batch grows.
- A falling loss does not prove that a distributed run is right. Compare the ranks' weights, or compare the run with one process.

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
