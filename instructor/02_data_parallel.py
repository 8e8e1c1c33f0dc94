# %% [markdown]
r"""
# Lab 02 · Data parallel

**Is training on two ranks the same as training on one, or only similar?**

It is the same, to the last digits, if you get a few details right. You will prove it, then build PyTorch's
`DistributedDataParallel` (DDP) yourself: first a version that is correct, then one that is fast.

*You need:* lab 01's all-reduce and broadcast. *It takes:* 90 minutes, under 1 of them computing.
"""

# %% tags=["parameters"]
TIER = "cpu"

# %% tags=["setup"]
import contextlib
import math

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

The loss of a batch is the mean over its examples, and the gradient of a mean is the mean of the gradients. So if
$N$ ranks take equal parts of a batch, and rank $r$ finds the gradient $g_r$ on its part, the whole batch's gradient is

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
gradients give equal weights after the step, and so on for ever. The weights themselves never need to be sent again.

## 2. Who gets which examples?

Each rank needs its own part of the data, its **shard**. PyTorch's `DistributedSampler` works that out without a single
message: every rank shuffles the indices *in the same way*, and keeps its own share.
"""

# %%
for epoch in range(2):
    for rank in range(3):
        sampler = DistributedSampler(range(10), num_replicas=3, rank=rank)
        sampler.set_epoch(epoch)
        print(f"epoch {epoch}, rank {rank}: {list(sampler)}")

# %% [markdown]
r"""
> **Predict.** Ten examples became twelve. What would happen in the last step if they had not?

A rank with one batch more would wait alone in its all-reduce. So the sampler repeats a few examples.

### Exercise: shard the data

Return the list of indices that `DistributedSampler` gives this rank. The shuffled order is there already. Pad it with
its own first indices until the world size divides its length. Then deal it out like cards: one to rank 0, the next to
rank 1, and so on.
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
- **DDP**: PyTorch does both for us;
- **DDP with `no_sync`**: gradient accumulation. Each batch goes in two pieces, and only the last is followed by an all-reduce;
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
We compared gradients as well as weights, on purpose. Adam divides by the size of the gradient, so with it a
gradient that is $N$ times too large leaves almost no trace in the weights or the loss.

## 4. Build DDP

"By hand" was enough for that model. Real ones have frozen weights, layers that some batches skip, and **buffers**:
tensors that belong to a model but are not trained, such as running averages.

### Exercise: start equal

Give every rank all of rank 0's state, in place. `model.state_dict()` is a good place to look.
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
2. Nothing is sent while backward runs, although the last layer's gradient is ready almost at once.

DDP mends both. It packs the gradients into a few **buckets**, and sends each bucket as soon as it is full, while
backward carries on. That is called **overlap**.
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

`finish()` runs after backward. Wait for each handle, copy the averages back into each `p.grad`, and be ready for the
next step. You may assume that every parameter in a bucket gets a gradient, on every rank.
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
just *after* it passes the cap, not just before.

On a laptop, overlap may or may not shorten the step. Here the "network" is the same cores copying memory, so sending takes time
away from computing. On GPUs the links work while the cores compute, and overlap can hide nearly all of the traffic.

## 6. When the shards are not equal

Section 1 assumed that the ranks take *equal parts*. A language model's loss is a mean over **tokens**, and
equal numbers of examples hold very unequal numbers of tokens. Tokens that should not count, such as padding, get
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

### Exercise: weigh every token equally

`logits` is `[tokens, vocabulary]` and `labels` is `[tokens]`. Return this rank's loss, scaled so that **after DDP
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
## On GPUs

Move the model to the rank's card before you wrap it, as `train` does, and DDP is otherwise the same. Its buckets hold
25 MiB by default. In 16 or 32 bits, runs on different numbers of ranks drift slowly apart, because a sum taken in another order
rounds differently. So make your proofs in `float64`, on a small model. `labkit verify` repeats this lab's proof on any
machine, also under `torchrun`.

## Remember

- Data parallelism is exact: equal starting weights, and averaged gradients at each step.
- Buckets and overlap change the time, never the result. `no_sync` saves the all-reduces that accumulation does not need.
- Average over tokens, not over ranks.
- Every rank still holds the *whole* model, its gradients and its optimizer. DDP buys speed, and no memory.

## Read more

- Li et al., [PyTorch Distributed: Experiences on Accelerating Data Parallel Training](https://arxiv.org/abs/2006.15704), 2020.
- Hugging Face, [Fixing Gradient Accumulation](https://huggingface.co/blog/gradient_accumulation), 2024.

Next: [Lab 03 · Memory planner](03_memory_planner.ipynb), on what that last point costs.
"""
