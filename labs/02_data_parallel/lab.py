# %% [markdown]
r"""
# Lab 02 · Data parallel

**Is training on two ranks the same as training on one, or only similar?**

It is the same, to the last digits, if you get a few details right. You will prove it, and build PyTorch's `DistributedDataParallel` (DDP)
yourself: first a version that is correct, then one that is fast. Then you write your first whole training script, which needs nothing from this course to run.

*You need:* lab 01's all-reduce and broadcast. *It takes:* 3 hours, 1 minute of them computing.
"""

# %% tags=["parameters"]
TIER = "cpu"

# %% tags=["setup"]
import contextlib
import math
import os
import uuid

import pandas as pd
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

import labkit
from labkit import plots

lab = labkit.start(TIER)

# %% [markdown]
r"""
## 1. Half a batch each

Why should splitting a batch work at all? Because examples do not affect each other. The loss of a batch is the mean over its examples, and the gradient
of a mean is the mean of the gradients. So if $N$ ranks take equal parts of a batch, and rank $r$ finds the gradient $g_r$ on its part, the whole batch's gradient is

$$g = \frac{1}{N} \sum_r g_r .$$

That is one all-reduce. Let us test it on a small model, in `float64`, where rounding errors are near $10^{-16}$ and
cannot hide a mistake.
"""


# %%
def make_model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8)).double()


def loss_of(model, x):
    return F.mse_loss(model(x), x.sin())  # x: [examples, 8]; the model learns the sine


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors]).cpu()


DATA = torch.randn(64, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def half_each(rank, world_size):
    model = make_model(seed=0)
    loss_of(model, DATA.chunk(world_size)[rank]).backward()
    own = flat(p.grad for p in model.parameters())
    averaged = own.clone()
    dist.all_reduce(averaged, dist.ReduceOp.AVG)
    return own, averaged


(own_0, averaged_0), (own_1, averaged_1) = labkit.spawn(half_each)

model = make_model(seed=0)
loss_of(model, DATA).backward()
whole = flat(p.grad for p in model.parameters())

print(f"rank 0's own gradient against rank 1's:  {(own_0 - own_1).abs().max():.1e}")
print(f"after the all-reduce:                    {(averaged_0 - averaged_1).abs().max():.1e}")
print(f"that, against one process on all 64:     {(averaged_0 - whole).abs().max():.1e}")
assert torch.equal(averaged_0, averaged_1) and (averaged_0 - whole).abs().max() < 1e-12

# %% [markdown]
r"""
The ranks end with *identical* gradients, and those equal the whole batch's up to rounding. Equal weights and equal
gradients give equal weights after the step, and so on for ever. The weights themselves never need to be sent again. Nor does the optimizer's state:
every rank works out the same one for itself.
"""

# %% [markdown]
r"""
## 2. Who gets which examples?

Each rank needs its own part of the data, its **shard**. If all ranks took the same examples, the average of their gradients would be that one gradient, and
the extra GPUs would add nothing. One rank could hand out the work, but PyTorch's `DistributedSampler` needs no message at all. Every rank shuffles
the indices *in the same way*, because all use the same seed, and keeps its own share.

![Ten shuffled indices, and the first two once more, are dealt out in turn to three ranks, so that each has four.](figures/sampler.png)

The seed is made from the epoch's number, which you pass to `set_epoch`.

> **Predict.** Ten examples become twelve. If they did not, rank 0 would have four and the others three. With a batch of one, what would happen in the last step?
"""

# %%
for epoch in range(2):
    for rank in range(3):
        sampler = DistributedSampler(range(10), num_replicas=3, rank=rank)
        sampler.set_epoch(epoch)
        print(f"epoch {epoch}, rank {rank}: {list(sampler)}")

# %% [markdown]
r"""
Rank 0 would wait alone in its fourth all-reduce. A few repeated examples do training no harm. They do spoil an *evaluation*, which should count each example once.
"""

# %% [markdown]
r"""
### Exercise: shard the data

Return the list of indices that `DistributedSampler` gives this rank, without using it. The shuffled order is there already. Pad it with
its own first indices until the world size divides its length. Then deal it out like cards: one to rank 0, the next to
rank 1, and so on. There are at least as many examples as ranks.
"""


# %% nbgrader={"solution": true, "grade_id": "shard_indices"}
def shard_indices(size, rank, world_size, epoch):
    order = torch.randperm(size, generator=torch.Generator().manual_seed(epoch)).tolist()
    ### BEGIN SOLUTION
    order += order[: math.ceil(size / world_size) * world_size - size]
    return order[rank::world_size]
    ### END SOLUTION


# %%
labkit.check("shard_indices", shard_indices)

# %% [markdown]
r"""
## 3. The proof

One gradient is not training. Now we take eight steps of SGD with momentum, so that any error would build up, in
four ways:

- **by hand**: broadcast the weights once, and all-reduce the gradients at each step;
- **DDP**: wrap the model, and PyTorch does both for us;
- **DDP with `no_sync`**: gradient accumulation. DDP would all-reduce after every `backward()`, but only the sum matters. Inside `with model.no_sync():` it
  sends nothing, and the gradients pile up on each rank until the last piece of the batch;
- **control**: no communication at all. A test that cannot fail proves nothing, so this one must.

In the first three, the ranks start from *different* weights, so the broadcast is on trial too.
"""

# %%
BATCH = 4  # on each rank


def batches_of(rank, world_size):
    return DATA[list(DistributedSampler(DATA, world_size, rank))].split(BATCH)


def train(rank, world_size, way):
    model = make_model(seed=0 if way == "control" else rank).to(labkit.device())
    if way == "by hand":
        for p in model.parameters():
            dist.broadcast(p.detach(), src=0)
    elif way != "control":
        model = DistributedDataParallel(model)

    optimizer, history = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), []
    for x in batches_of(rank, world_size):
        optimizer.zero_grad()
        pieces = x.to(labkit.device()).chunk(2 if way == "DDP with no_sync" else 1)
        for piece in pieces:
            with contextlib.nullcontext() if piece is pieces[-1] else model.no_sync():
                (loss_of(model, piece) / len(pieces)).backward()
        if way == "by hand":
            for p in model.parameters():
                dist.all_reduce(p.grad, dist.ReduceOp.AVG)
        optimizer.step()
        history.append(flat([*model.parameters(), *(p.grad for p in model.parameters())]))
    return torch.stack(history)  # [steps, weights and gradients]


# %% [markdown]
r"""
The reference is a plain loop in this process. At each step it takes both ranks' batches, joined.
"""

# %%
model = make_model(seed=0)
optimizer, history = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), []
for x_0, x_1 in zip(batches_of(0, 2), batches_of(1, 2), strict=True):
    optimizer.zero_grad()
    loss_of(model, torch.cat([x_0, x_1])).backward()
    optimizer.step()
    history.append(flat([*model.parameters(), *(p.grad for p in model.parameters())]))
reference = torch.stack(history)

gaps = {}
for way in ["by hand", "DDP", "DDP with no_sync", "control"]:
    histories = labkit.spawn(train, way, backend=lab.backend(2))
    gaps[way] = max((history - reference).abs().max().item() for history in histories)
    assert (gaps[way] < 1e-12) == (way != "control")

plots.differences(gaps, tolerance=1e-12, title="Every weight and gradient, at each of eight steps, on both ranks")

# %% [markdown]
r"""
We compared gradients as well as weights, on purpose.

> **Predict.** Someone sums the gradients of 8 ranks instead of averaging them. How far off is the first step of SGD? And of Adam?
"""

# %%
for kind in [torch.optim.SGD, torch.optim.Adam]:
    moved = []
    for factor in [1, 8]:
        weight = torch.zeros(1, requires_grad=True)
        weight.grad = factor * torch.tensor([0.3])
        kind([weight], lr=0.01).step()
        moved.append(weight.item())
    print(f"{kind.__name__:<5} moves {moved[1] / moved[0]:.4f} times as far")

# %% [markdown]
r"""
Adam divides each gradient by its own typical size. So a gradient that is $N$ times too large leaves almost no trace in the weights or the loss, until something
that does care about size, such as gradient clipping, meets it. To test a distributed program, look at its gradients.
"""

# %% [markdown]
r"""
## 4. Build DDP

"By hand" was enough for that model. Real ones have frozen weights, layers that some batches skip, and **buffers**:
tensors that belong to a model but are not trained, such as running averages.
"""

# %% [markdown]
r"""
### Exercise: start equal

Give every rank all of rank 0's state, in place, without using DDP. `model.state_dict()` is a good place to look.
"""


# %% nbgrader={"solution": true, "grade_id": "broadcast_state"}
def broadcast_state(model):
    ### BEGIN SOLUTION
    for tensor in model.state_dict().values():
        dist.broadcast(tensor, src=0)
    ### END SOLUTION


# %%
labkit.check("broadcast_state", broadcast_state)

# %% [markdown]
r"""
### Exercise: stay equal

This runs after `backward()`. Replace each `p.grad` with its average over the ranks. Two cases need thought:

- A frozen parameter (`p.requires_grad` is false) must keep `p.grad = None`.
- If this rank's batch never used a layer, its `p.grad` is `None` here, but not on the other ranks. Remember the one
  rule of lab 01. What is this rank's share of the average? (Assume that some rank used it. To find the layers that *none* used, DDP
  needs one more all-reduce, and the option `find_unused_parameters`.)
"""


# %% nbgrader={"solution": true, "grade_id": "average_gradients"}
def average_gradients(model):
    ### BEGIN SOLUTION
    for p in model.parameters():
        if p.requires_grad:
            if p.grad is None:
                p.grad = torch.zeros_like(p)
            dist.all_reduce(p.grad, dist.ReduceOp.AVG)
    ### END SOLUTION


# %%
labkit.check("average_gradients", average_gradients)

# %% [markdown]
r"""
## 5. Make it fast

Your DDP is now correct. To see why it is slow, we record one step of a deeper model, averaged in the same way.
"""


# %%
def deep_model():
    torch.manual_seed(0)
    return nn.Sequential(*[nn.Sequential(nn.Linear(512, 512), nn.Tanh()) for _ in range(12)])


def record_a_step(prepare):
    """`prepare(model)` returns the model to call, and a function to run after backward."""

    def steps(rank, world_size):
        model, finish = prepare(deep_model())
        for name in ["warm-up", "warm-up", "step"]:
            model.zero_grad()
            loss = model(torch.randn(256, 512)).square().mean()
            dist.barrier()
            with labkit.span(name):
                with labkit.span("backward"):
                    loss.backward()
                finish()

    with labkit.record() as recording:
        labkit.spawn(steps)
    return recording.within("step")


def one_by_one(model):
    return model, lambda: [dist.all_reduce(p.grad, dist.ReduceOp.AVG) for p in model.parameters()]


recordings = {"one by one": record_a_step(one_by_one)}
plots.timeline(recordings["one by one"], "One all-reduce for each tensor, after backward")

# %% [markdown]
r"""
Two things are wasted.

1. There are 24 messages, and each pays the latency that you measured in lab 01.
2. Nothing is sent while backward runs. Yet backward starts at the *last* layer, whose gradient is final almost at once.

One large message would mend the first, but it could not leave until the very end. DDP settles between the two.

![Two timelines. In the first, six layers run backward and then six messages follow. In the second, each pair of layers fills a bucket, which is sent while the next pair runs, and the update comes much earlier.](figures/buckets.png)

It packs the gradients into a few **buckets**, and sends each bucket as soon as it is full, while backward carries on. That is called **overlap**.
"""

# %% [markdown]
r"""
How much can overlap hide? Take 1 billion parameters on eight GPUs, with 8,192 tokens on each. Backward does 4 operations for each parameter and token, so at
$4 \cdot 10^{14}$ a second it takes 82 ms. Each GPU sends nearly twice its 4 GB of gradients: 16 ms over NVLink, which vanishes behind backward, or 280 ms over a link
of 25 GB/s, which does not. Both times grow with the parameters, so the size of the model cancels out. What counts is **the tokens on each GPU against the speed of the link**.
"""

# %%
CAP_MB = 3

recordings["PyTorch's DDP"] = record_a_step(
    lambda model: (DistributedDataParallel(model, bucket_cap_mb=CAP_MB), lambda: None)
)
plots.timeline(recordings["PyTorch's DDP"], "PyTorch's DDP: a few buckets, sent during backward")

# %% [markdown]
r"""
### Exercise: fill the buckets

Return a list of buckets, each a list of parameters.

- Take the parameters in the order in which backward reaches them: the reverse of the order given.
- Leave out frozen ones.
- Start a new bucket when the next parameter would take this one over `cap_bytes` (its size is `p.nbytes`). A
  parameter that is larger than the cap gets a bucket of its own.
"""


# %% nbgrader={"solution": true, "grade_id": "make_buckets"}
def make_buckets(parameters, cap_bytes):
    ### BEGIN SOLUTION
    buckets = []
    for p in reversed([p for p in parameters if p.requires_grad]):
        if not buckets or sum(q.nbytes for q in buckets[-1]) + p.nbytes > cap_bytes:
            buckets.append([])
        buckets[-1].append(p)
    return buckets
    ### END SOLUTION


# %%
labkit.check("make_buckets", make_buckets)

# %% [markdown]
r"""
To act in the middle of `backward()`, we need a **hook**: a function that autograd calls when a parameter's gradient
is ready.
"""

# %%
model = make_model(seed=0)
for name, p in model.named_parameters():
    p.register_post_accumulate_grad_hook(lambda p, name=name: print(f"{name} is ready: {list(p.grad.shape)}"))

loss_of(model, DATA).backward()

# %% [markdown]
r"""
### Exercise: overlap

The hooks are in place. Write the two methods.

`on_gradient(index)` runs each time a gradient of bucket `index` is ready. Once all of them are, join them into one flat
tensor and start its all-reduce **without waiting**: `dist.all_reduce(..., async_op=True)` returns a handle, as `isend` did.

`finish()` runs after backward. Wait for each handle, and copy the averages back into each `p.grad`. Then be ready for the
next step, with nothing of this one left to pile up. You may assume that every parameter in a bucket gets a gradient, on every rank.
"""


# %% nbgrader={"solution": true, "grade_id": "overlapped_averager"}
class OverlappedAverager:
    def __init__(self, buckets):
        self.buckets = buckets
        self.ready = [0] * len(buckets)  # how many of each bucket's gradients have arrived
        self.in_flight = []  # (bucket, flat tensor, handle)
        for index, bucket in enumerate(buckets):
            for p in bucket:
                p.register_post_accumulate_grad_hook(lambda p, index=index: self.on_gradient(index))

    def on_gradient(self, index):
        ### BEGIN SOLUTION
        bucket = self.buckets[index]
        self.ready[index] += 1
        if self.ready[index] == len(bucket):
            joined = torch.cat([p.grad.flatten() for p in bucket])
            self.in_flight.append((bucket, joined, dist.all_reduce(joined, dist.ReduceOp.AVG, async_op=True)))
        ### END SOLUTION

    def finish(self):
        ### BEGIN SOLUTION
        for bucket, joined, handle in self.in_flight:
            handle.wait()
            for p, piece in zip(bucket, joined.split([p.numel() for p in bucket]), strict=True):
                p.grad.copy_(piece.view_as(p))
        self.ready = [0] * len(self.buckets)
        self.in_flight = []
        ### END SOLUTION


# %%
labkit.check("overlapped_averager", OverlappedAverager)

# %%
if labkit.passed("make_buckets") and labkit.passed("overlapped_averager"):

    def yours(model):
        return model, OverlappedAverager(make_buckets(list(model.parameters()), CAP_MB * 2**20)).finish

    recordings["yours"] = record_a_step(yours)
    display(plots.timeline(recordings["yours"], "Your DDP"))

traffic = {name: recording.to_frame().query("rank == 0").bytes for name, recording in recordings.items()}
pd.DataFrame({name: {"all-reduces": len(sizes), "bytes": sizes.sum()} for name, sizes in traffic.items()}).T

# %% [markdown]
r"""
The same bytes, in fewer messages. PyTorch ends up with fewer buckets than your rule gives, because it closes a bucket
just *after* it passes the cap, not just before. It also sets up its waiting during the *forward* pass, which is why you must call the wrapper and not the model inside it.

On a laptop, overlap may or may not shorten the step. Here the "network" is the same cores copying memory, so sending takes time
away from computing. On GPUs the links work while the cores compute.
"""

# %% [markdown]
r"""
## 6. When the shards are not equal

Section 1 assumed that the ranks take *equal parts*. A language model's loss is a mean over **tokens**, and
equal numbers of examples hold very unequal numbers of tokens. Tokens that should not count, such as the prompt and the padding, get
the label -100.

> **Predict.** Rank 0 has 2 tokens that count, and rank 1 has 18. Each takes its own mean, and DDP averages the two.
> How much more does one of rank 0's tokens weigh than one of rank 1's?
"""

# %%
counts = [2, 18]
weights = {f"rank {rank}'s {count} tokens, mean of means": 1 / count / len(counts) for rank, count in enumerate(counts)}
weights["any token, in one process"] = 1 / sum(counts)
plots.bars(weights, title="The weight of one token in the gradient", digits=3)

# %% [markdown]
r"""
Nothing crashes and the loss still falls, but short answers now count for more than long ones, and the result
depends on the number of ranks. Popular trainers had this mistake, in gradient accumulation, until late 2024.
"""

# %% [markdown]
r"""
### Exercise: weigh every token equally

`logits` is `[tokens, vocabulary]`, the model's score for each word at each place, and `labels` is `[tokens]`. Return this rank's loss, scaled so that **after DDP
has averaged the gradients** they equal those of one process's mean over all the tokens that count. A rank may have none.

`F.cross_entropy(logits, labels, reduction="sum")` skips the label -100 for you.
"""


# %% nbgrader={"solution": true, "grade_id": "token_weighted_loss"}
def token_weighted_loss(logits, labels):
    ### BEGIN SOLUTION
    tokens = (labels != -100).sum()
    dist.all_reduce(tokens)
    return F.cross_entropy(logits, labels, reduction="sum") * dist.get_world_size() / tokens
    ### END SOLUTION


# %%
labkit.check("token_weighted_loss", token_weighted_loss)

# %% [markdown]
r"""
## 7. A script of your own

So far `labkit.spawn` has started the ranks and introduced them. At work that is the job of PyTorch's launcher, **torchrun**. It does surprisingly little:
it runs your script several times, and gives each copy a few environment variables.

![Two nodes each run torchrun, which starts two processes. Their RANK runs from 0 to 3, and their LOCAL_RANK is 0 or 1 on each node. All four meet at one address.](figures/torchrun.png)

`RANK` counts over the whole job, so it says who does the things that must happen once, such as saving. `LOCAL_RANK` starts from 0 again on each node, so it says
which of this node's GPUs is yours. On one node they are equal, and mixing them up goes unnoticed until the day that you have two.

A cell that begins with `%%writefile` saves its text to a file instead of running it. This is the frame of every distributed script:
"""

# %%
# %%writefile hello.py
import os

import torch
import torch.distributed as dist

device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)  # or every rank would crowd onto GPU 0
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")  # reads the variables, and waits for all the ranks

ranks = torch.ones(1, device=device)
dist.all_reduce(ranks)
if dist.get_rank() == 0:
    print(f"{ranks.item():.0f} ranks have met, on {device.type}")

dist.barrier()  # a rank that exits straight after a collective can crash while that is still being cleared up
dist.destroy_process_group()

# %%
RUNS = f"runs/lab02-{uuid.uuid4().hex[:6]}"
os.environ.update(RUNS=RUNS, **lab.variables_for(2))  # without a GPU for each of two ranks, the scripts see none

# %% language="bash"
# torchrun --nproc-per-node 2 --rdzv-backend loopback hello.py

# %% [markdown]
r"""
`--rdzv-backend` says how the ranks find each other. `loopback` comes with labkit, and keeps the meeting closed to other machines. Without labkit, write `--standalone` in its place.

Now for a model and some data. The next cell saves a tiny Qwen3, and the order slips of lab 00 as tokens.
"""

# %%
labkit.save_tiny_task("task")

data = torch.load("task/tokens.pt")
print({name: list(tensor.shape) for name, tensor in data.items()})
print("input_ids:", data["input_ids"][0, -14:].tolist())
print("labels:   ", data["labels"][0, -14:].tolist())

# %% [markdown]
r"""
The labels are the tokens themselves, with -100 for all but the answer. Hugging Face's library of models is called transformers. Three things about it are all that you need:

- `AutoModelForCausalLM.from_pretrained(folder, use_kernels=False)` loads a model, ready for evaluation until you call `.train()`. `model.save_pretrained(folder)` saves one. Without `use_kernels=False`, transformers downloads GPU kernels from the Hugging Face Hub, which fails on a cluster with no internet.
- `model(input_ids).logits` is `[batch, tokens, vocabulary]`. The logits at place $i$ predict the token at place $i + 1$, so `logits[:, :-1]` goes with `labels[:, 1:]`.
- A token looks only at those before it, which is called **causal** attention. The padding is at the end, so it needs no attention mask.
"""

# %% [markdown]
r"""
### Build: fine-tune under torchrun

Write the whole script, with PyTorch and transformers. It is started like this:

```sh
torchrun --nproc-per-node N train_ddp.py --model FOLDER --data tokens.pt --out FOLDER --epochs 2 --batch 8 --lr 3e-3
```

- It trains all the weights with `torch.optim.AdamW` at the rate `--lr`, and its other settings left as they are. It uses each rank's own GPU if there are GPUs.
- In each epoch the ranks share out all the examples, in a new order, `--batch` at a time on each rank. A few may be repeated, as the sampler does it.
- Each step equals one process's step on all the ranks' examples, with every token that counts weighing the same.
- At the end, rank 0 of the whole job, and no other, saves the model in `--out`.

Use `argparse` for the options. This time you may use DDP itself. Print the loss now and then, from one rank. Ours has about 50 lines.
The check really starts your file on several ranks, once as if they were on two nodes with GPUs.
"""

# %% nbgrader={"solution": true, "grade_id": "ddp_script"}
# %%writefile train_ddp.py
### BEGIN SOLUTION
import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from transformers import AutoModelForCausalLM

parser = argparse.ArgumentParser()
for name, kind in {"model": str, "data": str, "out": str, "epochs": int, "batch": int, "lr": float}.items():
    parser.add_argument(f"--{name}", type=kind, required=True)
args = parser.parse_args()

device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
is_main = dist.get_rank() == 0

model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, use_kernels=False).to(device).train()
wrapped = DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)

data = torch.load(args.data)
dataset = TensorDataset(data["input_ids"], data["labels"])
sampler = DistributedSampler(dataset)
loader = DataLoader(dataset, batch_size=args.batch, sampler=sampler)

for epoch in range(args.epochs):
    sampler.set_epoch(epoch)
    for input_ids, labels in loader:
        logits = wrapped(input_ids.to(device)).logits[:, :-1].flatten(0, 1)  # [tokens, vocabulary]
        targets = labels[:, 1:].flatten().to(device)
        tokens = (targets != -100).sum()
        dist.all_reduce(tokens)
        loss = F.cross_entropy(logits, targets, reduction="sum") * dist.get_world_size() / tokens
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    last_loss = loss.detach()
    dist.all_reduce(last_loss, dist.ReduceOp.AVG)  # every rank calls it, though only one prints
    if is_main:
        print(f"epoch {epoch + 1}: loss {last_loss.item():.3f}")

if is_main:
    model.save_pretrained(args.out)
dist.barrier()
dist.destroy_process_group()
### END SOLUTION

# %%
labkit.check("ddp_script", "train_ddp.py")

# %% [markdown]
r"""
Now launch it yourself, and put the held-out orders to the model that *your* script has trained.
"""

# %% language="bash"
# grep -q NotImplementedError train_ddp.py && echo "This cell runs your script. Come back to it once that is written." && exit
# torchrun --nproc-per-node 2 --rdzv-backend loopback train_ddp.py \
#     --model task/model --data task/tokens.pt --out "$RUNS/ddp" --epochs 6 --batch 16 --lr 3e-3
# cp task/model/{tokenizer*,chat_template*} "$RUNS/ddp"

# %%
if labkit.passed("ddp_script"):
    answers = labkit.ask(f"{RUNS}/ddp", labkit.held_out_examples(16))
    print(f"{answers.right.sum()} of {len(answers)} right")
    display(answers.head(3))

# %% [markdown]
r"""
## On GPUs

Your script should need no change there: give `--nproc-per-node` the number of cards. On several nodes, start torchrun on each, with `--nnodes`, and
`--rdzv-backend c10d --rdzv-endpoint HOST:PORT` naming one of them. DDP's buckets hold 25 MiB by default.

In 16 or 32 bits, runs on different numbers of ranks drift slowly apart, because a sum taken in another order rounds differently. So make your proofs
on a small model, over a few steps, and in `float64` if you can. `labkit verify` repeats this lab's proof on any machine.
"""

# %% [markdown]
r"""
## Review

Answer in a few sentences, or with a short calculation. Double-click the cell below each question to write in it.

**1.** Instead of averaging the gradients, a colleague lets each rank take its own step and then averages the *weights*, after every step. With plain SGD, is that the same
training? With Adam?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_average_weights"}
r"""
### BEGIN SOLUTION
With plain SGD, yes: the update is linear in the gradient, so the mean of $w - \eta g_r$ is $w - \eta \bar g$. With Adam, no. Each rank divides its own gradient
by the root of its own mean square before the average is taken, and the mean of those ratios is not the ratio of the means. The optimizers' states differ between ranks too.
### END SOLUTION
"""

# %% [markdown]
r"""
**2.** What goes wrong if DDP's buckets are very small? And if there is just one, for the whole model?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_bucket_size"}
r"""
### BEGIN SOLUTION
Very small buckets make many messages, and each pays the latency. A single bucket pays it once, but is not full until backward has ended, so nothing overlaps and the whole transfer
adds to the step. The best size is just large enough that its bytes cost more than its latency.
### END SOLUTION
"""

# %% [markdown]
r"""
**3.** A run takes `grad_accum` 8, on gradients of 4 GB and many ranks. About how many bytes does each rank send in a step, with and without `no_sync`? Why is the result the same?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_no_sync"}
r"""
### BEGIN SOLUTION
An all-reduce sends nearly twice the tensor: 8 GB. Without `no_sync` there is one for each of the 8 backward passes, so 64 GB, and with it only 8 GB. The sum over
micro-batches and the mean over ranks are both linear, so their order makes no difference.
### END SOLUTION
"""

# %% [markdown]
r"""
**4.** A script picks its GPU by `RANK`, and calls `torch.save` when `LOCAL_RANK` is 0. It works on one node of 8 GPUs. What happens on two?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_local_rank"}
r"""
### BEGIN SOLUTION
Ranks 8 to 15 ask for GPUs 8 to 15, which their node does not have, and fail. Once that is mended, ranks 0 and 8 both have a `LOCAL_RANK` of 0, so two processes write the same
files at once, which can damage them on a shared disk. The GPU goes by `LOCAL_RANK`, and the saving by `RANK`.
### END SOLUTION
"""

# %% [markdown]
r"""
## Remember

- Data parallelism is exact: equal starting weights, and averaged gradients at each step.
- Buckets and overlap change the time, never the result. `no_sync` saves the all-reduces that accumulation does not need.
- Average over tokens, not over ranks.
- A script needs five things that a plain one does not: its device, `init_process_group`, the wrapper, a sampler with `set_epoch`, and one rank to save.
- Every rank still holds the *whole* model, its gradients and its optimizer. DDP buys speed, and no memory.

## Read more

- Li et al., [PyTorch Distributed: Experiences on Accelerating Data Parallel Training](https://arxiv.org/abs/2006.15704), 2020.
- Hugging Face, [Fixing Gradient Accumulation](https://huggingface.co/blog/gradient_accumulation), 2024.
"""

# %% [markdown]
r"""
## Hand in

Save the notebook, and run `!labkit grade 02_data_parallel.ipynb` in a new cell. It checks the saved file as your instructor
will, on new inputs. Then hand in that one file. Your scripts travel inside it, in their `%%writefile` cells.

Next: [Lab 03 · Memory planner](03_memory_planner.ipynb), on what it costs to hold the whole model.
"""
