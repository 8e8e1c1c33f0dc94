# %% [markdown]
r"""
# Lab 02 · Data parallel

**Is training on two ranks the same as training on one, or only similar?**

It is the same, apart from rounding, if you get a few details right. In this lab you prove that. You then build your own version of PyTorch's
`DistributedDataParallel` (DDP): first one that is correct, and then one that is fast. Finally you write your first whole training script, which runs without anything from this course.

*You need:* lab 01's all-reduce and broadcast. *It takes:* 3 hours of your time. The computer needs 1 minute.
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

Why is it right to split a batch between ranks? The argument has three steps.

1. The examples in a batch do not affect each other, so each example has its own loss.
2. The loss of a batch is the mean of its examples' losses. If $N$ ranks take equal parts of the batch, that loss is also the mean of the $N$ ranks' losses.
3. The gradient of a mean is the mean of the gradients.

So if rank $r$ computes the gradient $g_r$ on its part, then the gradient of the whole batch is

$$g = \frac{1}{N} \sum_r g_r .$$

One all-reduce with `AVG` computes exactly this. We test it on a small model in `float64`. In that type, rounding errors are about $10^{-16}$, so they are too small
to hide a mistake.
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
After the all-reduce, the two ranks have *identical* gradients, and these equal the gradient of the whole batch, apart from rounding.

If two ranks have equal weights and equal gradients, then they also have equal weights after the step. The same holds for the next step, and for every step after it.
So the weights never need to be sent again. The optimizer's state is never sent either, because every rank computes the same state from the same gradients.
"""

# %% [markdown]
r"""
## 2. Who gets which examples?

Each rank needs its own part of the data, which is called its **shard**. If all the ranks took the same examples, they would all compute the same gradient,
and the extra GPUs would add nothing.

One rank could hand out the examples to the others, but PyTorch's `DistributedSampler` needs no messages at all. Every rank shuffles
the list of indices with the same random seed, so every rank gets *the same order*. Each rank then keeps its own share of that order.

![Ten shuffled indices, and the first two once more, are dealt out in turn to three ranks, so that each has four.](figures/sampler.png)

The sampler makes its seed from the number of the epoch, which you pass to `set_epoch`. So each epoch has a new order.

> **Predict.** In the picture, the sampler repeats two indices, so that ten examples become twelve. Without the repeats, rank 0 would have four examples, and the other ranks three.
> With a batch of one, what would then happen in the last step?
"""

# %%
for epoch in range(2):
    for rank in range(3):
        sampler = DistributedSampler(range(10), num_replicas=3, rank=rank)
        sampler.set_epoch(epoch)
        print(f"epoch {epoch}, rank {rank}: {list(sampler)}")

# %% [markdown]
r"""
Without the repeats, only rank 0 would take a fourth step. It would call an all-reduce that no other rank calls, and the job would hang.
A few repeated examples do no harm to training. They do make an *evaluation* slightly wrong, because an evaluation should count each example exactly once.
"""

# %% [markdown]
r"""
### Exercise: shard the data

Return the list of indices that `DistributedSampler` gives to this rank, but do not use that class. The data has `size` examples, and there are at least as many examples as ranks.
The given code already makes the shuffled `order`.

The sampler pads the order with its own first indices, until the world size divides its length. It then deals the indices out like playing cards:
the first to rank 0, the second to rank 1, and so on.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

How many indices must be added to 10, so that 3 ranks get equal shares? How many must be added to 9? Which positions of the padded list go to rank 1?

### Hint 2

First find the smallest multiple of the world size that is not less than `size`. The difference from `size` is the number of indices to copy from the start of the order to its end.
Then this rank takes the index at position `rank`, and every `world_size`-th index after it. A slice with a step can do that.

### Hint 3

Take the order [4, 0, 3, 1, 2] and two ranks. The next multiple of 2 is 6, so one index is added, and the order becomes [4, 0, 3, 1, 2, 4].
Rank 0 takes positions 0, 2 and 4, which gives [4, 3, 2]. Rank 1 takes positions 1, 3 and 5, which gives [0, 1, 4]. If the size already divides evenly, add nothing.

### Why the answer works

Every rank computes the same padded order, so the ranks' slices cover every example without any message. The padding gives every rank the same number of steps,
and so the same number of collectives.
"""

# %% [markdown]
r"""
## 3. The proof

So far we have compared only one gradient. Now we compare eight steps of training. We use SGD with momentum, which carries any error over into the later steps.
We train in four ways:

- **By hand.** We broadcast the weights once at the start, and all-reduce the gradients in each step.
- **DDP.** We wrap the model in `DistributedDataParallel`, which does both of those things for us.
- **DDP with `no_sync`.** This is gradient accumulation under DDP. Normally DDP all-reduces in every `backward()`, but we need only the average of the final sum.
  Inside `with model.no_sync():`, DDP sends nothing, and each rank adds up its own gradients. The last micro-batch runs outside that block, and all-reduces the sum.
- **Control.** The ranks do not communicate at all. This run must fail the comparison, which shows that the comparison can find a mistake.

In the first three runs, the ranks start from *different* weights, so that the broadcast is tested too.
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
The reference is an ordinary training loop in this one process. In each step it joins the two ranks' batches, and trains on both together.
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
All three real methods match the single process to about $10^{-16}$, and the control does not. We compared the gradients as well as the weights. The next cell shows why that matters.

> **Predict.** Someone adds up the gradients of 8 ranks, and forgets to divide by 8. How much too far does SGD move a weight in the first step? How much too far does Adam move it?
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
SGD moves the weight 8 times too far, but Adam moves it exactly as far as before. Adam divides each gradient by the typical size of that gradient, so a constant factor cancels out.

This means that with Adam, a gradient that is $N$ times too large has almost no effect on the weights or on the loss. The mistake stays hidden until something depends on the gradient's size,
such as gradient clipping, which scales a gradient down when it is too large. So when you test a distributed program, compare its gradients, and not only its loss.
"""

# %% [markdown]
r"""
## 4. Build DDP

The few lines of "by hand" were enough for that simple model. Real models have three more things:

- **frozen** weights, which are not trained;
- layers that some batches do not use;
- **buffers**, which are tensors that belong to the model but are not parameters. A running average is an example.
"""

# %% [markdown]
r"""
### Exercise: start equal

The ranks start with different models. Overwrite every rank's parameters and buffers with those of rank 0. Change the model in place, return nothing, and do not use DDP.
"""


# %% nbgrader={"solution": true, "grade_id": "broadcast_state"}
def broadcast_state(model):
    ### BEGIN SOLUTION
    for tensor in model.state_dict().values():
        dist.broadcast(tensor, src=0)
    ### END SOLUTION


# %%
labkit.check("broadcast_state", broadcast_state)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Which collective copies a tensor from one rank to all the others? Does `model.parameters()` list everything that can differ between two models?

### Hint 2

`model.state_dict()` holds the parameters, frozen or not, and also the buffers. Its tensors share their memory with the model's own, so writing into them changes the model.
Broadcast each of them from rank 0.

### Hint 3

Take a model with a weight, a bias and a buffer `running_mean`. Its state dict has three tensors, in the same order on every rank. So every rank makes three broadcasts, with rank 0 as the source.
Do not write `if rank == 0`: the ranks that receive must make the same calls as the rank that sends.

### Why the answer works

The state dict covers the buffers and the frozen weights, which training would never make equal. Its tensors are detached views of the model's own, so a broadcast
writes straight into the model, and autograd does not object.
"""

# %% [markdown]
r"""
### Exercise: stay equal

This function runs after `backward()`. Replace each `p.grad` with its average over the ranks, and return nothing. There are two special cases:

- A frozen parameter, for which `p.requires_grad` is false, must keep `p.grad = None`.
- This rank's batch may not have used some layer. That layer's `p.grad` is then `None` on this rank, although the other ranks have a gradient for it.
  Every rank must still end with the average over all the ranks.

You may assume that each parameter that is not frozen was used by at least one rank. (PyTorch's DDP raises an error if any rank skips a layer, unless you pass `find_unused_parameters=True`. That option costs one more all-reduce.)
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Every rank must call the same collectives. What happens if a rank skips the all-reduce for a layer that it did not use? What is the true gradient of this rank's loss for that layer?

### Hint 2

Go through the parameters in order, and skip only the frozen ones, because those are the same on every rank. If a layer was not used, this rank's loss does not depend on it, so its gradient is zero.
Give the parameter a gradient of zeros, and then all-reduce it like any other.

### Hint 3

Take two ranks and one weight. Rank 0's gradient is 6. Rank 1 did not use the weight, so its gradient is `None`. Rank 1 sets its gradient to 0, and both ranks call the all-reduce.
Both end with (6 + 0) / 2 = 3. `dist.ReduceOp.AVG` divides by the world size for you.

### Why the answer works

Whether a parameter is frozen is the same on every rank, so skipping it keeps the ranks' calls matched. Whether a gradient is `None` depends on the rank's data, so it must not decide
whether the rank calls a collective. Zeros are the true gradient of an unused layer.
"""

# %% [markdown]
r"""
## 5. Make it fast

Your DDP is now correct, but it is slow. To see why, we record one step of a deeper model, whose gradients are averaged one by one, as in your function.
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
The timeline shows two kinds of waste.

1. There are 24 messages, and each one pays the latency that you measured in lab 01.
2. Nothing is sent while the backward pass runs. But the backward pass starts at the *last* layer, so that layer's gradient is ready almost at once, and could be sent early.

One large message for the whole model would fix the first problem. But that message could not be sent until the backward pass had ended, so it would not fix the second. DDP takes a middle way.

![Two timelines. In the first, six layers run backward and then six messages follow. In the second, each pair of layers fills a bucket, which is sent while the next pair runs, and the update comes much earlier.](figures/buckets.png)

DDP packs the gradients into a few large groups, called **buckets**. It sends each bucket as soon as all its gradients are ready, while the backward pass continues with the earlier layers.
When communication and computation run at the same time like this, we say that they **overlap**.
"""

# %% [markdown]
r"""
Overlap can hide the communication only if the backward pass takes longer than the communication. Take a model of 1 billion parameters on eight GPUs, with 8,192 tokens on each GPU.

- Of lab 00's 6 operations for each parameter and token, the forward pass does 2, and the backward pass does 4. At $4 \cdot 10^{14}$ operations a second, it takes $4 \times 10^9 \times 8192 \,/\, (4 \cdot 10^{14})$ s, which is 82 ms.
- The gradients take 4 GB in 32 bits, and in the all-reduce each GPU sends 2 × 7/8 × 4 = 7 GB. Over NVLink, at 450 GB/s, that takes 16 ms, which the backward pass hides completely.
- Over a link of 25 GB/s, the same all-reduce takes 280 ms. Most of that time cannot be hidden.

A model that is twice as large doubles both times, so the size of the model does not decide which time is longer. What decides it is **the number of tokens on each GPU, compared with the speed of the link**.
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

`parameters` is a list in the order of the forward pass. Return a list of buckets, where each bucket is a list of parameters.

- Take the parameters in the order in which the backward pass reaches them, which is the reverse of the given order.
- Leave out the frozen parameters.
- The size of a parameter is `p.nbytes`. Add each parameter to the current bucket, unless the bucket would then hold more than `cap_bytes`. In that case, start a new bucket.
  So a parameter that is larger than the cap gets a bucket of its own.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

You need to decide, for each parameter, between two actions. What must you know about the current bucket to decide? What happens with the very first parameter, when there is no bucket yet?

### Hint 2

Go through the parameters from last to first, and skip the frozen ones. *Before* you add a parameter, work out how many bytes the last bucket would hold with it.
If there is no bucket yet, or if that number is greater than the cap, first append a new, empty bucket. Then add the parameter to the last bucket.

### Hint 3

Take parameters a, b, c and d, of 30, 4, 4 and 6 bytes, and a cap of 10. Start with d, which opens the first bucket. c brings that bucket to exactly 10, which is allowed.
b would bring it to 14, so b opens a second bucket. a would bring that one to 34, so a opens a third. The result is [[d, c], [b], [a]].

### Why the answer works

In reverse order, each bucket fills as early as possible during the backward pass. A frozen parameter never gets a gradient, so a bucket that held one would never be ready.
The test comes before the parameter is added, so only a bucket with a single parameter can be over the cap.
"""

# %% [markdown]
r"""
To send a bucket in the middle of `backward()`, we need a **hook**. A hook is a function that you register with a parameter. Autograd calls it as soon as that parameter's gradient
is ready. The next cell shows the order in which the hooks are called.
"""

# %%
model = make_model(seed=0)
for name, p in model.named_parameters():
    p.register_post_accumulate_grad_hook(lambda p, name=name: print(f"{name} is ready: {list(p.grad.shape)}"))

loss_of(model, DATA).backward()

# %% [markdown]
r"""
### Exercise: overlap

The given `__init__` registers the hooks. Write the other two methods. You may assume that every parameter in a bucket gets a gradient, on every rank.

`on_gradient(index)` is called each time that one gradient of bucket `index` is ready. When all the gradients of that bucket are ready, start **one** all-reduce for the whole bucket,
and **do not wait** for it. `dist.all_reduce(..., async_op=True)` returns at once with a handle, as `isend` did in lab 01.

`finish()` is called after `backward()`. When it returns, each `p.grad` must hold the average over the ranks. The object must also be ready for the next step, and must keep no tensors from this step.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

An all-reduce takes one tensor, but a bucket has several. If you join them into a new tensor, where does the average end up? How does it get back into each `p.grad`?

### Hint 2

In `on_gradient`, count the gradient in `self.ready`. When the count reaches the length of the bucket, flatten the bucket's gradients, join them, and start the all-reduce.
Store the bucket, the joined tensor and the handle in `self.in_flight`. In `finish`, wait for each handle, cut the joined tensor into pieces, and copy each piece into its gradient.
Then reset both attributes.

### Hint 3

Take a bucket with a 2 × 3 weight and a bias of 2 values. The first call only counts. The second call joins 6 + 2 = 8 values, and starts their all-reduce.
After `wait()`, the first 6 values belong to the weight and must be given the shape 2 × 3. The last 2 belong to the bias. `tensor.split([6, 2])` makes those pieces.

### Why the answer works

The hook only starts the transfer, so the backward pass continues while the bucket travels. `torch.cat` makes a copy, so the averages must be copied back, and that is safe only after `wait()`.
The gradients become ready in the same order on every rank, so the ranks start their all-reduces in the same order.
"""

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
Every row of the table has the same bytes, but buckets need far fewer messages. PyTorch's DDP makes fewer buckets than your rule does, because it closes a bucket
just *after* the bucket has passed the cap, and not just before.

PyTorch's DDP also prepares for its all-reduces during the *forward* pass. So you must always call the DDP wrapper. If you call the model inside the wrapper, no gradients are averaged.

On a laptop, overlap may or may not make the step shorter. Here the same CPU cores do both the computing and the sending, so the sending takes time
away from the computing. On GPUs, the links can carry data while the GPU computes.
"""

# %% [markdown]
r"""
## 6. When the shards are not equal

Section 1 assumed that the ranks take *equal parts* of the batch. But a language model's loss is a mean over **tokens**, and not over examples.
Two ranks with the same number of examples can have very different numbers of tokens.

Some tokens should not count in the loss at all, such as the prompt and the padding. By convention, these tokens get the label -100.

> **Predict.** Rank 0 has 2 tokens that count, and rank 1 has 18. Each rank takes the mean over its own tokens, and DDP then averages the two gradients.
> How many times more does one of rank 0's tokens count than one of rank 1's?
"""

# %%
counts = [2, 18]
weights = {f"rank {rank}'s {count} tokens, mean of means": 1 / count / len(counts) for rank, count in enumerate(counts)}
weights["any token, in one process"] = 1 / sum(counts)
plots.bars(weights, title="The weight of one token in the gradient", digits=3)

# %% [markdown]
r"""
It counts nine times more. Each of rank 0's tokens has the weight $\frac{1}{2} \cdot \frac{1}{2}$, and each of rank 1's has $\frac{1}{2} \cdot \frac{1}{18}$. In one process, every token would have the weight $\frac{1}{20}$.

Nothing crashes, and the loss still falls. But short answers now count for more than long ones, and the result
depends on the number of ranks. Until late 2024, popular trainers made this same mistake in their gradient accumulation.
"""

# %% [markdown]
r"""
### Exercise: weigh every token equally

`logits` has the shape `[tokens, vocabulary]`. It holds the model's score for each possible token at each position. `labels` has the shape `[tokens]`, and some labels are -100.
A rank may have no tokens that count.

Return this rank's loss. The check calls `backward()` on it, and then averages the gradients over the ranks, as DDP would. **After that averaging**, the gradients must equal those of one process
that takes the mean over all the counted tokens of all the ranks.

`F.cross_entropy(logits, labels, reduction="sum")` returns the sum of the tokens' losses, and skips the label -100.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

In one process, what is each token's loss divided by? Does one rank know that number by itself? And what does DDP divide by afterwards?

### Hint 2

Count this rank's tokens whose label is not -100, and all-reduce that count. Divide this rank's *sum* of losses by the count of all the ranks.
DDP will later divide the gradients by the world size, so multiply the loss by the world size to cancel that. Do not all-reduce the loss itself.

### Hint 3

Rank 0 has 2 tokens, and rank 1 has 18, so the total is 20. Each rank returns its sum of losses times 2 / 20. DDP then multiplies each gradient by 1 / 2.
So every token has the weight 2/20 × 1/2 = 1/20, as it does in one process. A rank with no tokens has the sum 0, and must still take part in the all-reduce.

### Why the answer works

One process divides each token's loss by the total number of tokens. The all-reduce gives every rank that total. The factor `world_size` turns DDP's average into a sum,
so the ranks' terms add up to the loss of one process. Only the count is sent, and no gradient has to pass through that collective.
"""

# %% [markdown]
r"""
## 7. A script of your own

So far, `labkit.spawn` has started the ranks and connected them. At work, PyTorch's launcher **torchrun** starts them. It does very little:
it runs your script several times, and gives each copy a few environment variables.

![Two nodes each run torchrun, which starts two processes. Their RANK runs from 0 to 3, and their LOCAL_RANK is 0 or 1 on each node. All four meet at one address.](figures/torchrun.png)

- `RANK` numbers the processes of the whole job. Use it to choose one process for work that must happen only once, such as saving the model.
- `LOCAL_RANK` starts from 0 again on each node. Use it to choose which of the node's GPUs this process takes.

On one node the two numbers are equal. So if you mix them up, you will not notice until you first run on two nodes.

A cell that begins with `%%writefile` does not run its code. It saves the code to a file. The next cell saves a script with the lines that every distributed script needs:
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
`--rdzv-backend` says how the ranks find each other, which is called the *rendezvous*. The value `loopback` comes with labkit, and does not let other machines connect.
If you do not have labkit, write `--standalone` in the place of this option.

Your script also needs a model and some data. The next cell saves a tiny Qwen3 model. It also saves the order slips of lab 00, already turned into tokens.
"""

# %%
labkit.save_tiny_task("task")

data = torch.load("task/tokens.pt")
print({name: list(tensor.shape) for name, tensor in data.items()})
print("input_ids:", data["input_ids"][0, -14:].tolist())
print("labels:   ", data["labels"][0, -14:].tolist())

# %% [markdown]
r"""
The labels are a copy of the tokens, in which everything but the answer is replaced by -100.

You will load the model with transformers, which is Hugging Face's library of models. You need to know three things about it:

- `AutoModelForCausalLM.from_pretrained(folder, use_kernels=False)` loads a model. The model is in evaluation mode until you call `.train()`. `model.save_pretrained(folder)` saves it.
  Without `use_kernels=False`, transformers downloads *kernels*, which are compiled functions for GPUs, from the Hugging Face Hub, and that fails on a cluster with no internet.
- `model(input_ids).logits` has the shape `[batch, tokens, vocabulary]`. The logits at position $i$ predict the token at position $i + 1$.
  So in the loss, compare `logits[:, :-1]` with `labels[:, 1:]`.
- Each token can look only at itself and at the tokens before it. This is called **causal** attention. Our padding is at the end of each row, so no real token can see it, and you need no attention mask.
"""

# %% [markdown]
r"""
### Build: fine-tune under torchrun

Write a whole training script, with PyTorch and transformers. It is started like this:

```sh
torchrun --nproc-per-node N train_ddp.py --model FOLDER --data tokens.pt --out FOLDER --epochs 2 --batch 8 --lr 3e-3
```

- The script trains all the weights with `torch.optim.AdamW`. The learning rate is `--lr`, and AdamW's other settings keep their defaults.
- If there are GPUs, each rank uses its own GPU.
- In each epoch, the ranks share out all the examples, in a new order. Each rank takes `--batch` examples in a step. A few examples may be repeated, as `DistributedSampler` repeats them.
- Each step equals the step that one process would take on all the ranks' examples. Every token that counts has the same weight.
- At the end, rank 0 of the whole job saves the model in `--out`. No other rank writes there.

Use `argparse` for the options. This time you may use PyTorch's DDP and its sampler. It helps to print the loss from one rank now and then. Our answer has about 50 lines.

Run the cell to save the file, and then run the check. The check starts your file on several real ranks. In one case it pretends that they are on two nodes with GPUs.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Imagine an ordinary training loop for one process. Which of its parts must change when several copies run at once? Think about the device, the data, the gradients, the loss and the saving.

### Hint 2

Start from `hello.py`, which chooses the device and joins the process group. Load the model, and wrap it in DDP. Give a `DistributedSampler` to a `DataLoader`, and tell the sampler the number of each epoch.
Scale the loss as in your `token_weighted_loss`. The script cannot see the notebook's functions, so copy what you need into it.

### Hint 3

An outline of the script:

1. Parse the six options. Choose the device, and call `init_process_group`.
2. Load the model, move it to the device, and switch it to training mode. Make the DDP wrapper and the optimizer.
3. Load the data with `torch.load`. It is a dict with `input_ids` and `labels`. A `TensorDataset` can hold both.
4. In each epoch, call `set_epoch`. For each batch, call the *wrapper*, shift the logits and the labels by one, and flatten them. Then compute the loss, clear the old gradients, go backward and step.
5. On rank 0, save the model that is inside the wrapper. Then end as `hello.py` ends.

### Why the answer works

DDP broadcasts the weights and averages the gradients, so the loop itself is an ordinary one. The sampler gives each rank different examples, and `set_epoch` changes their order in each epoch.
The all-reduced count of tokens makes each step equal to one process's step. The GPU is chosen by `LOCAL_RANK` and the saving by `RANK`, so the script also works on several nodes.
"""

# %% [markdown]
r"""
Now launch your script yourself. The cell after that asks the held-out orders of the model that *your* script has trained.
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

Your script should run on GPUs with no change. Set `--nproc-per-node` to the number of cards. For several nodes, start torchrun on each node. Give it `--nnodes`, and
`--rdzv-backend c10d --rdzv-endpoint HOST:PORT`, where `HOST` is one of the nodes. DDP's buckets hold 25 MiB by default.

With 16-bit or 32-bit numbers, runs on different numbers of ranks slowly move apart. The reason is that a sum is rounded differently when its terms are added in another order.
So when you want to prove that two runs are equal, use a small model, only a few steps, and `float64` if you can. The command `labkit verify` repeats this lab's proof on any machine.
"""

# %% [markdown]
r"""
## Review

Answer in a few sentences, or with a short calculation. Double-click the cell below each question to write in it.

**1.** A colleague does not average the gradients. Instead, each rank takes its own step, and after every step the ranks average their *weights*. With plain SGD, does that give the same
result as DDP? Does it with Adam?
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
**2.** What goes wrong if DDP's buckets are very small? What goes wrong if there is only one bucket, for the whole model?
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
**3.** A run on many ranks has `grad_accum` 8, and its gradients take 4 GB. About how many bytes does each rank send in one step with `no_sync`, and how many without it? Why do both give the same gradient?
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
**4.** A script chooses its GPU by `RANK`, and calls `torch.save` when `LOCAL_RANK` is 0. It works on one node of 8 GPUs. What happens on two such nodes?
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

- Data parallelism gives the same result as one process, if the ranks start with equal weights and average their gradients in each step.
- Buckets and overlap make a step faster, and do not change its result. With gradient accumulation, `no_sync` leaves out the all-reduces that are not needed.
- Divide the loss by the number of tokens on all the ranks, and not by each rank's own number. Then multiply it by the world size, because DDP divides the gradients by that.
- A distributed script needs five more things than an ordinary one: its own device, `init_process_group`, the DDP wrapper, a sampler with `set_epoch`, and one rank that saves.
- Every rank still holds the *whole* model, all its gradients and all the optimizer's state. So DDP makes training faster, but it saves no memory.

## Read more

- Li et al., [PyTorch Distributed: Experiences on Accelerating Data Parallel Training](https://arxiv.org/abs/2006.15704), 2020.
- Hugging Face, [Fixing Gradient Accumulation](https://huggingface.co/blog/gradient_accumulation), 2024.
"""

# %% [markdown]
r"""
## Hand in

Save the notebook, and run `!labkit grade 02_data_parallel.ipynb` in a new cell. It checks the saved file as your instructor
will, on new inputs. Then hand in that one file. You need not hand in your scripts, because the notebook holds them in its `%%writefile` cells.

Next: [Lab 03 · Memory planner](03_memory_planner.ipynb), on what it costs to hold the whole model.
"""
