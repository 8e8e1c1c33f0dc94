# %% [markdown]
r"""
# Lab 04 · ZeRO sharding

**How can ranks train a model that none of them holds?**

Lab 03 gave the formulas. Here you build the three stages of ZeRO, each in about ten lines, and prove that each still
trains exactly the model that one process would. Then you measure PyTorch's own versions against the planner.

*You need:* the collectives of lab 01, the hooks of lab 02 and the stages of lab 03. *It takes:* 2 hours, 1 minute of them computing.
"""

# %% tags=["parameters"]
TIER = "cpu"

# %% tags=["setup"]
import math

import pandas as pd
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import labkit
from labkit import plots
from labkit.measure import measure

lab = labkit.start(TIER)

# %% [markdown]
r"""
## 1. The idea

AdamW treats every weight on its own: the update of weight 17 needs only weight 17's gradient and two running means. So it
does not matter *where* each weight is updated. Let us check that, by updating the two halves of a tensor separately.
"""

# %%
whole, first, second = torch.ones(6), torch.ones(3), torch.ones(3)
optimizers = [torch.optim.AdamW([tensor], lr=0.1) for tensor in (whole, first, second)]
for step in range(3):
    whole.grad = torch.sin(torch.arange(6.0) + 2 * step)
    first.grad, second.grad = whole.grad.chunk(2)
    for optimizer in optimizers:
        optimizer.step()

print(whole, torch.cat([first, second]), sep="\n")

# %% [markdown]
r"""
So let each rank be the **owner** of one $N$th of every tensor, its **shard**, and update only that. Now recall lab 01:
all-reduce = reduce-scatter + all-gather. DDP runs both halves and then updates. ZeRO updates *between* them:

```text
DDP    gradients ─ reduce-scatter ─ all-gather ─► whole average ─ update everything
ZeRO   gradients ─ reduce-scatter ─► my shard ─ update my shard ─ all-gather ─► whole weights
```

Collectives need equal sizes, so a tensor is flattened and padded with zeros before it is cut. These helpers are yours to use.
"""


# %% tags=["setup"]
def padded(tensor):
    """Flat, with zeros at the end so that the world size divides its length."""
    n = dist.get_world_size()
    return F.pad(tensor.detach().flatten(), (0, math.ceil(tensor.numel() / n) * n - tensor.numel()))


def gather_whole(shard, shape):
    """Every rank's shard, put together again."""
    pieces = [torch.empty_like(shard) for _ in range(dist.get_world_size())]
    dist.all_gather(pieces, shard.detach())
    return torch.cat(pieces)[: math.prod(shape)].view(shape)


def scatter_average(tensor):
    """This rank's shard of the average of every rank's tensor."""
    chunks = list(padded(tensor).chunk(dist.get_world_size()))
    shard = torch.empty_like(chunks[0])
    dist.reduce_scatter(shard, chunks, dist.ReduceOp.AVG)
    return shard


# %% [markdown]
r"""
> **Predict.** You keep one quarter of a tensor, and delete the tensor. How much memory do you still hold?
"""

# %%
quarter = torch.zeros(1000).chunk(4)[0]
print(f"{quarter.nbytes} bytes of values keep {labkit.bytes_in(quarter)} bytes alive")

# %% [markdown]
r"""
A slice is a **view**: it shares the original's memory, all of it.

### Exercise: take a shard

Return this rank's shard of `tensor`: chunk number `rank` of the padded values, in memory of its own.
"""


# %% nbgrader={"solution": true, "grade_id": "take_shard"}
def take_shard(tensor):
    ### BEGIN SOLUTION
    return padded(tensor).chunk(dist.get_world_size())[dist.get_rank()].clone()
    ### END SOLUTION


# %%
labkit.check("take_shard", take_shard)

# %% [markdown]
r"""
## 2. Stage 1: shard the optimizer

The model stays whole on every rank. The optimizer is given only the shards, so its running means are $N$ times smaller.

### Exercise: ZeRO-1

`average_gradients` must leave the right values in each `shard.grad`: average `p.grad` over the ranks as in lab 02, and
take your shard of it. `update` steps the optimizer, and then makes every `p` whole and current again, in place.

(The large `eps` is on purpose. With the usual one, AdamW would hide a gradient of the wrong size from the check.)
"""


# %% nbgrader={"solution": true, "grade_id": "zero1"}
class Zero1:
    def __init__(self, parameters, lr):
        self.parameters = [p for p in parameters if p.requires_grad]
        self.shards = [take_shard(p) for p in self.parameters]
        self.optimizer = torch.optim.AdamW(self.shards, lr=lr, eps=0.1)

    def average_gradients(self):
        ### BEGIN SOLUTION
        for p, shard in zip(self.parameters, self.shards, strict=True):
            dist.all_reduce(p.grad, dist.ReduceOp.AVG)
            shard.grad = take_shard(p.grad)
        ### END SOLUTION

    @torch.no_grad()
    def update(self):
        ### BEGIN SOLUTION
        self.optimizer.step()
        for p, shard in zip(self.parameters, self.shards, strict=True):
            p.copy_(gather_whole(shard, p.shape))
        ### END SOLUTION

    def step(self):
        self.average_gradients()
        self.update()

    def zero_grad(self):
        for tensor in self.parameters + self.shards:
            tensor.grad = None


# %%
labkit.check("zero1", Zero1)

# %% [markdown]
r"""
## 3. Stage 2: shard the gradients

You just averaged a whole gradient and threw most of it away. A reduce-scatter sends half the bytes. And if it runs in a
hook, the moment that a gradient is ready, the whole gradient can be freed at once. Then no rank ever holds all of them.

### Exercise: ZeRO-2

Write the hook: give `shard` its averaged gradient, and free `p`'s. Assume one backward pass in a step; to accumulate, you would add
to `shard.grad`.
"""


# %% nbgrader={"solution": true, "grade_id": "zero2"}
class Zero2(Zero1):
    def __init__(self, parameters, lr):
        super().__init__(parameters, lr)
        for p, shard in zip(self.parameters, self.shards, strict=True):
            p.register_post_accumulate_grad_hook(lambda p, shard=shard: self.on_gradient(p, shard))

    def on_gradient(self, p, shard):
        ### BEGIN SOLUTION
        shard.grad = scatter_average(p.grad)
        p.grad = None
        ### END SOLUTION

    def average_gradients(self):
        pass  # the hooks have done it


# %%
labkit.check("zero2", Zero2)

# %% [markdown]
r"""
## 4. Stage 3: shard the weights

A layer needs its whole weight only while it runs. So keep nothing but the shard, and for each layer in turn:

```text
forward    gather W ─► y = x Wᵀ ─► free W
backward   gather W again ─► gradient of x ─► free W
                             gradient of W ─► reduce-scatter ─► gradient of my shard
```

Left alone, autograd would keep the gathered $W$ for backward, and we would have saved nothing. So we write the backward
pass ourselves, in a `torch.autograd.Function`. Here is an ordinary linear layer in that form:
"""


# %%
class PlainLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):  # x: [rows, inputs], weight: [outputs, inputs]
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad_y):  # returns one gradient for each argument of forward
        x, weight = ctx.saved_tensors
        return grad_y @ weight, grad_y.T @ x


x, weight = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(2, 3), (4, 3)])
torch.autograd.gradcheck(PlainLinear.apply, (x, weight))  # compares with finite differences

# %% [markdown]
r"""
### Exercise: ZeRO-3

Now the sharded version. `shape` is the whole weight's, and its gradient is `None`. The gradient of `shard` must be averaged
over the ranks. If the weight is frozen, `ctx.needs_input_grad[1]` is false: return `None` for it, and send no gradient.
"""


# %% nbgrader={"solution": true, "grade_id": "zero3"}
class ShardedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, shard, shape):
        ### BEGIN SOLUTION
        ctx.save_for_backward(x, shard)
        ctx.shape = shape
        return x @ gather_whole(shard, shape).T
        ### END SOLUTION

    @staticmethod
    def backward(ctx, grad_y):
        ### BEGIN SOLUTION
        x, shard = ctx.saved_tensors
        grad_x = grad_y @ gather_whole(shard, ctx.shape)
        return grad_x, scatter_average(grad_y.T @ x) if ctx.needs_input_grad[1] else None, None
        ### END SOLUTION


# %%
labkit.check("zero3", ShardedLinear)

# %% [markdown]
r"""
Stage 3 needs no special optimizer at all: the shards *are* the parameters. Here are your three stages on four ranks, beside
stage 0: plain AdamW, with nothing sharded.
"""


# %%
def peak_of(rank, world_size, stage):
    torch.manual_seed(0)
    weights = [nn.Parameter(torch.randn(256, 256) / 16) for _ in range(24)]
    if stage == 3:
        weights = [nn.Parameter(take_shard(weight)) for weight in weights]
    optimizer = {1: Zero1, 2: Zero2}.get(stage, torch.optim.AdamW)(weights, 0.01)
    with labkit.MemoryTracker(weights, optimizer) as tracker:
        for _ in range(2):
            x = torch.randn(4, 256)
            for weight in weights:
                x = (ShardedLinear.apply(x, weight, (256, 256)) if stage == 3 else x @ weight.T).tanh()
            x.sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    return tracker.peak / (24 * 256 * 256)


if all(labkit.passed(name) for name in ["zero1", "zero2", "zero3"]):
    peaks = {f"stage {stage}": labkit.spawn(peak_of, stage, world_size=4)[0] for stage in range(4)}
    display(plots.bars(peaks, title="Your ZeRO on four ranks, in fp32", xlabel="peak bytes for each parameter, on one rank"))

# %% [markdown]
r"""
In fp32 the formulas give 16, 10, 7 and 4 bytes. Stages 1 and 2 lie a little above them, because your shards are copies that
live beside the whole weights. Each stage also has one whole layer in flight.

## 5. Clipping

Most trainers **clip** the gradient: if its norm (its length, with all parameters taken as one vector) is over a limit, they
scale it down to that limit. But now no rank has the whole vector. If each clipped its own shards, each would scale by a
different factor, and the step would point in a different direction.

### Exercise: clip over shards

`grads` is the list of this rank's gradient shards. Scale them in place as `torch.nn.utils.clip_grad_norm_` would scale the
whole, and return the norm from before. Send only one number.
"""


# %% nbgrader={"solution": true, "grade_id": "clip_sharded"}
def clip_sharded(grads, max_norm):
    ### BEGIN SOLUTION
    squares = sum(grad.square().sum() for grad in grads)
    dist.all_reduce(squares)
    norm = squares.sqrt()
    for grad in grads:
        grad.mul_(min(1.0, max_norm / norm))
    return norm
    ### END SOLUTION


# %%
labkit.check("clip_sharded", clip_sharded)

# %% [markdown]
r"""
## 6. PyTorch's versions

PyTorch calls its sharding **FSDP** (fully sharded data parallel), and the mixed form **HSDP** (hybrid sharded).

| here | in PyTorch |
| --- | --- |
| stage 1 | DDP with `ZeroRedundancyOptimizer` |
| stage 2 | FSDP that keeps the weights gathered from forward to backward: "no reshard", or `SHARD_GRAD_OP` in the older FSDP1 |
| stage 3 | FSDP2 (`fully_shard`), or `FULL_SHARD` in FSDP1 |
| | HSDP: stage 3 within a group of ranks, and DDP between groups |

`measure` trains one deep MLP in each, and counts the bytes that every rank really holds. `labkit measure` does the same in a terminal.

> **Predict.** From 2 ranks to 4, which bars halve, and which does not move?
"""

# %%
MODES = ["ddp", "zero-optimizer", "fsdp1-grad-op-pre", "fsdp2-no-reshard", "fsdp1-full-pre", "fsdp2"]
PARTS = {"weights": "parameter_bytes_after_forward", "gradients": "gradient_bytes", "optimizer": "optimizer_bytes"}

for ranks, modes in {2: MODES, 4: [*MODES, "hsdp"]}.items():
    report = measure(ranks, modes=modes, width=256, device=lab.device)
    results = report["modes"]
    assert report["ok"]  # every mode trained the model that one process trains
    assert all(found["model_state_bytes"] == found["planned_model_state_bytes"] for found in results.values())
    bars = {mode: {part: found["local"][key] / 1e6 for part, key in PARTS.items()} for mode, found in results.items()}
    planned = {mode: found["planned_model_state_bytes"] / 1e6 for mode, found in results.items()}
    display(plots.bars(bars, marks=planned, marks_label="the planner", title=f"Model states on {ranks} ranks", xlabel="MB on each rank"))

# %% [markdown]
r"""
They match the planner to the byte. Now the price. The table gives each collective's bytes in one step on four ranks, in units
of the model's size. An all-reduce costs twice what the others do, as you showed in lab 01.
"""

# %%
model_bytes = results["ddp"]["local"]["parameter_bytes"]
table = pd.DataFrame({mode: found["collective_bytes"] for mode, found in results.items()}).T.fillna(0) / model_bytes
table["cost"] = table.sum(axis=1) + table["all_reduce"]
table["peak MB"] = [found["peak_bytes"] / 1e6 for found in results.values()]
table["step ms"] = [found["step_ms"] for found in results.values()]
table.round(1)

# %% [markdown]
r"""
Stage 2 costs what DDP costs: the memory that it saves is free. Stage 3 gathers twice, so it costs 3 against 2. PyTorch's stage 1 pays extra
as yours did, for a whole all-reduce and then the weights. HSDP moves the most, but only its small all-reduce leaves the group.

Take the times lightly. On a CPU, gloo carries out a reduce-scatter as a whole all-reduce, and four ranks may share two cores.

## On GPUs

Real implementations add two things to yours. They gather a whole transformer layer in one message, to pay the latency less
often. And they **prefetch**: they gather the next layer while this one computes. That hides the traffic only if the layer has
enough tokens to keep the GPU busy meanwhile. With small batches or slow links, stage 3 waits.

## Remember

- ZeRO changes where the work is done, never the result.
- With a reduce-scatter in place of the all-reduce, stages 1 and 2 send no more than DDP. Stage 3 needs half as much again.
- Use the lowest stage that fits.
- Anything that looks at *all* gradients, such as a norm, now needs a collective.

## Read more

- Rajbhandari et al., [ZeRO](https://arxiv.org/abs/1910.02054), 2020.
- Zhao et al., [PyTorch FSDP: Experiences on Scaling Fully Sharded Data Parallel](https://arxiv.org/abs/2304.11277), 2023.

Next: [Lab 05 · FSDP2 and DeepSpeed](05_fsdp2_and_deepspeed.ipynb).
"""
