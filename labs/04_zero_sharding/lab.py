# %% [markdown]
r"""
# Lab 04 · ZeRO sharding

**How can ranks train a model that none of them holds?**

Lab 03 counted how much memory sharding would save, but it did not show how training can work with sharded tensors. In this lab you build the three stages of ZeRO, each in about ten lines.
You prove that each stage still trains exactly the model that one process would train. Then you measure PyTorch's own versions, and write a small FSDP that works for any kind of layer.

*You need:* the collectives of lab 01, the hooks of lab 02 and the stages of lab 03. *It takes:* 3 hours of your time. The computer needs 1 minute.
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

Think about what eight ranks do after DDP's all-reduce. They all have the same gradient and the same optimizer state, so all eight compute the same update. Seven of those
eight computations are not needed, and neither are seven of the eight copies of the optimizer's state.

Could the ranks divide this work? AdamW updates each weight separately. To update weight number 17, it needs only the gradient of weight 17, and the two running means of weight 17.
So it should not matter *which rank* updates which weight. The next cell tests this. It updates a whole tensor with one optimizer, and the tensor's two halves with two separate optimizers.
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
The results are equal. So we can make each of the $N$ ranks the **owner** of $1/N$ of every tensor. That part is the rank's **shard**, and the rank updates only its shard.

This needs two messages. Before the update, each owner needs the average gradient of its own shard, which is a reduce-scatter. After the update, every rank needs the new weights of all the owners,
which is an all-gather. In lab 01 you saw that these two operations together are exactly one all-reduce:

![DDP reduce-scatters the gradients, all-gathers them, and then every rank updates everything. ZeRO reduce-scatters, each rank updates its own third, and the all-gather carries the new weights.](figures/update_between.png)

DDP runs both halves of the all-reduce, and then updates. ZeRO updates *between* the two halves. Its all-gather carries weights instead of gradients, but the number of values is the same.
So ZeRO saves most of the memory, and sends no more bytes than DDP does.

A collective needs the same size on every rank. So we flatten each tensor, and pad it with zeros, before we cut it into shards. You can use the next cell's three helpers in your answers.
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
> **Predict.** You keep one quarter of a tensor, and let go of the tensor itself. How much memory do you still hold?
"""

# %%
quarter = torch.zeros(1000).chunk(4)[0]
print(f"{quarter.nbytes} bytes of values keep {labkit.bytes_in(quarter)} bytes alive")

# %% [markdown]
r"""
You still hold all of it. A slice of a tensor is a **view**: it has no memory of its own, and points into the memory of the original. That memory cannot be freed while any view of it exists.
A sharded optimizer that keeps views computes the right values, but it saves no memory. So the checks in this lab count your bytes as well as comparing your values.
"""

# %% [markdown]
r"""
### Exercise: take a shard

Return this rank's shard of `tensor`, as a 1-D tensor. The shard is chunk number `rank` of the flattened and padded values. It must have its own memory, and not be a view.
`tensor` may be a parameter, but the shard must not be connected to it in autograd's graph.
"""


# %% nbgrader={"solution": true, "grade_id": "take_shard"}
def take_shard(tensor):
    ### BEGIN SOLUTION
    return padded(tensor).chunk(dist.get_world_size())[dist.get_rank()].clone()
    ### END SOLUTION


# %%
labkit.check("take_shard", take_shard)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Which of the three helpers already flattens, pads and detaches a tensor? After you have cut its result into chunks, is one chunk a view or a copy?

### Hint 2

Call `padded`. Cut its result into as many equal chunks as there are ranks, and pick this rank's chunk. Then make a copy of that chunk, so that the padded tensor can be freed.

### Hint 3

Take a tensor with the five values 1 to 5, and two ranks. Padded, it is [1, 2, 3, 4, 5, 0]. Rank 0's shard is [1, 2, 3], and rank 1's is [4, 5, 0].
The method `clone` makes a copy. The methods `detach` and `contiguous` do not, so with them all six values would stay in memory.

### Why the answer works

`padded` detaches the tensor and makes all the chunks equally long. `chunk` returns views, which would keep the whole padded tensor in memory. `clone` copies only this rank's values, so the rest is freed.
"""

# %% [markdown]
r"""
## 2. Stage 1: shard the optimizer

Each stage shards one more thing. The picture shows what one rank holds at one moment of the backward pass. When something is sharded, the rank has it whole only for the layer that it is working on.

![What one of four ranks holds. At stage 1, all weights and gradients and a quarter of AdamW's means. At stage 2, a quarter of the gradients too, but for one layer. At stage 3, a quarter of the weights too, but for one layer.](figures/holdings.png)

At stage 1, the forward and backward passes are the same as in DDP. The only change is that we give the optimizer the shards, and not the parameters. So its running means are $N$ times smaller.
Take Qwen3-8B on eight GPUs, counted as 2 + 2 + 12 bytes for each parameter. This one change reduces the model states on each GPU from 131 GB to 45 GB.
"""

# %% [markdown]
r"""
### Exercise: ZeRO-1

`self.parameters` holds the model's whole weights, and `self.shards` holds a copy of this rank's part of each. The optimizer knows only the shards. Write two methods:

- `average_gradients` runs after the backward pass. For each parameter `p`, it must set `shard.grad` to this rank's shard of the average of `p.grad` over the ranks. For now, use an all-reduce as in lab 02.
- `update` must update the shards with the optimizer. It must then bring the new values of all the ranks into every `p`, in place.

Keep no other tensors between steps. In one step, send each gradient once and each weight once.

(`eps` is a small number that AdamW adds to its divisor. We set a large `eps` on purpose. With the usual `eps`, AdamW makes the same update from a gradient that is $N$ times too large, and the check could not see that mistake.)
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

The model computes with the parameters, but the optimizer updates the shards. What must travel from the parameters to the shards before the update? What must travel back after it?

### Hint 2

In `average_gradients`, go through the parameters and their shards together. Average each `p.grad` over the ranks, and then use your `take_shard` on it.
In `update`, let the optimizer take its step first. Then use `gather_whole` on each shard, and *copy* the result into the parameter. An assignment such as `p = ...` changes only your local variable, and not the model.

### Hint 3

Take one weight [1, 1, 1, 1] and two ranks, so that each shard is [1, 1]. The ranks' gradients are [2, 4, 6, 8] and [0, 0, 2, 4], and their average is [1, 2, 4, 6].
Rank 0 sets its shard's gradient to [1, 2], and rank 1 sets [4, 6]. Each optimizer then updates two values. `gather_whole` joins the two updated shards into four values,
and the tensor method `copy_` writes those into the weight.

### Why the answer works

AdamW updates each value separately, so updating the shards gives the same numbers as updating the whole tensor. The optimizer keeps its running means only for the shards, which is the saving.
`copy_` writes into the tensor that the model already uses.
"""

# %% [markdown]
r"""
## 3. Stage 2: shard the gradients

In stage 1, each rank received the whole average gradient, and then used only its own shard of it. A reduce-scatter gives each rank only that shard, and it sends half as many bytes as an all-reduce.
Stage 1 can use a reduce-scatter too, and DeepSpeed's stage 1 does. It then sends no more than DDP.

That saves traffic, but it does not yet save memory. If we wait until the backward pass has ended, then every rank already holds a whole gradient for every parameter.

To save memory, we must act earlier. Most gradients are ready long before the backward pass ends. So we run the reduce-scatter in a hook, which autograd calls as soon as one parameter's gradient is ready, as in lab 02.
After the reduce-scatter, we free that whole gradient at once. A rank then holds only one whole gradient at a time.
"""

# %% [markdown]
r"""
### Exercise: ZeRO-2

Write the hook `on_gradient`, which is called when `p.grad` is ready. Set `shard.grad` to this rank's shard of the average gradient, without an all-reduce. Then free the gradient of `p`.
You may assume that a step has only one backward pass. This class inherits from your `Zero1`.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Which of the three helpers gives each rank its shard of an average? How does Python know that it may free a tensor?

### Hint 2

Give `p.grad` to `scatter_average`, and store the result as the shard's gradient. A tensor is freed when nothing refers to it any more, so then remove the parameter's reference to its gradient.

### Hint 3

The two ranks' gradients are [2, 4, 6, 8] and [0, 0, 2, 4]. The reduce-scatter gives rank 0 the values [1, 2], and rank 1 the values [4, 6]. No rank ever holds the whole average.
Filling `p.grad` with zeros would keep its memory. Look at how `zero_grad` in `Zero1` removes a gradient.

### Why the answer works

The reduce-scatter is the first half of an all-reduce, and it is the only half that the owner needs. The hook frees each whole gradient before the next one is computed, so whole gradients never pile up.
"""

# %% [markdown]
r"""
With gradient accumulation, the hook would *add* to `shard.grad`. This shows the cost of stage 2. In lab 02, `no_sync` saved messages by adding up whole gradients on each rank until the last micro-batch.
Stage 2 has no room for whole gradients, so every micro-batch needs its own reduce-scatter.
"""

# %% [markdown]
r"""
## 4. Stage 3: shard the weights

After stage 2, only the weights are still whole on every rank. But a layer needs its weight only while that layer runs, which is a small part of the step.
So at stage 3 each rank keeps only its shard. It all-gathers the whole weight just before the layer runs, and frees the whole weight right afterwards:

![In forward, each layer gathers its weight, computes, and frees the weight. In backward it gathers the weight again, computes both gradients, frees the weight, and reduce-scatters the weight's gradient.](figures/stage3.png)

This is still *data* parallelism. Every rank computes every layer in full, on its own examples. Only the storage of the weights is divided.

The backward pass must gather the weight a second time. To see why, take $y = xW^T$, and write $dy$ for the gradient of the loss with respect to $y$. The two gradients are

$$dx = dy \; W \qquad \text{and} \qquad dW = dy^T x .$$

The first formula needs $W$. So autograd would normally keep the gathered $W$ of every layer, and at the end of the forward pass we would hold the whole model again.

To prevent that, we write the backward pass ourselves, in a `torch.autograd.Function`. Such a class has a `forward` and a `backward`. The object `ctx` carries values from `forward` to `backward`,
and nothing else is kept. You call the class through its method `apply`. Here is an ordinary linear layer in that form:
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

Write the same layer for a sharded weight. `x` has the shape `[rows, inputs]`. `shard` is this rank's shard of the weight, and `shape` is the whole weight's shape, `[outputs, inputs]`.

- `forward` returns $xW^T$. It must not keep the whole weight for the backward pass.
- `backward` returns one value for each argument of `forward`: the gradient of `x`, the gradient of `shard`, and `None` for `shape`. The gradient of `shard` must be averaged over the ranks.
- If the weight is frozen, then `ctx.needs_input_grad[1]` is false. In that case return `None` for the gradient of `shard`, and send no gradient.

The two methods together may use two all-gathers and one reduce-scatter.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

`PlainLinear` saves the weight in `ctx`. What could you save instead, from which `backward` can get the weight back? And which of the two gradients must be combined with those of the other ranks?

### Hint 2

In `forward`, gather the weight and use it, but save only `x` and the shard. `save_for_backward` takes only tensors, so store `shape` as an ordinary attribute of `ctx`.
In `backward`, gather the weight again for the gradient of `x`. That gradient belongs to this rank's own examples, so it is not sent anywhere. Compute the whole weight's gradient as `PlainLinear` does, and pass it to `scatter_average`.

### Hint 3

Take two ranks, a weight of 4 × 3, and 5 rows on each rank.

| value | its shape | where it comes from |
| --- | --- | --- |
| the shard | 6 | it is given |
| the whole weight | 4 × 3 | `gather_whole`, once in each method |
| the output, and its gradient | 5 × 4 | the first is computed, and the second is given |
| the gradient of `x` | 5 × 3 | the output's gradient, and the whole weight |
| the whole weight's gradient | 4 × 3 | the output's gradient, and `x` |
| the shard's gradient | 6 | `scatter_average` |

### Why the answer works

Autograd records nothing inside a `Function`, so the gathered weight is freed as soon as `forward` returns. The second all-gather is the price of that saving. Each rank's weight gradient comes from its own examples,
so the reduce-scatter both averages the gradients and cuts out this rank's shard.
"""

# %% [markdown]
r"""
Stage 3 needs no special optimizer. The shards *are* the parameters, so an ordinary AdamW updates them.

> **Predict.** In fp32, plain AdamW holds 4 + 4 + 8 bytes for each parameter. On four ranks, how many bytes for each parameter should each of your three stages hold?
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
The formulas of lab 03 give 16 bytes at stage 0. They give 4 + 4 + 2 = 10 at stage 1, 4 + 1 + 2 = 7 at stage 2, and 1 + 1 + 2 = 4 at stage 3. Your versions hold a little more, for three reasons:

- At stages 1 and 2, your shards are copies that exist beside the whole weights. That adds 1 byte.
- At stage 1, the shards' gradients are also copies, beside the whole gradients. That adds another byte.
- At every stage, the temporary tensors of one whole layer exist for a moment.
"""

# %% [markdown]
r"""
## 5. Clipping

Most trainers **clip** the gradient. They treat the gradients of all the parameters as one long vector, and compute its length, which is called its *norm*. If the norm is above a limit,
they scale the whole vector down until its norm equals that limit. Gradient clipping keeps one unusual batch from making a huge update. But with sharded gradients, no rank has the whole vector.

> **Predict.** The gradient is (3, 0.5). Each of two ranks holds one of the two numbers, and the limit is 1. Each rank clips only its own number. Does the result point in the same direction as the gradient?
"""

# %%
gradient = torch.tensor([3.0, 0.5])
for name, clipped in {"as a whole": gradient / gradient.norm(), "rank by rank": gradient.clamp(max=1)}.items():
    angle = torch.rad2deg(torch.atan2(clipped[1], clipped[0]))
    print(f"{name:<13} ({clipped[0]:.2f}, {clipped[1]:.2f}), of length {clipped.norm():.2f}, at {angle:.0f} degrees")

# %% [markdown]
r"""
It does not. Rank 0 scales its number down and rank 1 does not, so the direction changes. The result is also longer than the limit, and no error tells you so.
All the ranks must scale by the *same* factor. So they must first compute the norm of the whole vector together.
"""

# %% [markdown]
r"""
### Exercise: clip over shards

`grads` is a list of this rank's gradient shards. Scale them in place, by the same factor that `torch.nn.utils.clip_grad_norm_` would use on the
whole gradient with the limit `max_norm`. Return the norm that the whole gradient had before clipping. Do not send the gradients: one number from each rank is enough.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

The norm is the square root of a sum of squares. Which can you add up over the ranks: their norms, or their sums of squares?

### Hint 2

Add up the squares of all the values in this rank's shards. All-reduce that one number with a sum, and take the square root. If the norm is above the limit, multiply every shard in place
by the limit divided by the norm. If it is not, leave the shards as they are.

### Hint 3

Rank 0 holds [3], rank 1 holds [4], and the limit is 1. The sums of squares are 9 and 16, which add up to 25. So both ranks get the norm 5, and both multiply by 1/5.
The shards become [0.6] and [0.8], and both ranks return 5. With a limit of 10, nothing would change. Inside a loop, `g = g * c` makes a new tensor, and `g.mul_(c)` changes the existing one.

### Why the answer works

The shards do not overlap, and their padding is zero, so their sums of squares add up to that of the whole gradient. Every rank then has the same norm, and scales by the same factor,
which keeps the direction. The factor is never above 1, because clipping only makes a gradient smaller.
"""

# %% [markdown]
r"""
## 6. PyTorch's versions

PyTorch's own sharding is called **FSDP**, for fully sharded data parallel. There are two versions. You will still see FSDP1 in many configs, but FSDP2 is the one to use today.
The function `measure` trains the same deep MLP in each of the modes below, and counts the bytes that every rank really holds.

| mode | what it is | stage |
| --- | --- | --- |
| `ddp` | nothing is sharded | 0 |
| `zero-optimizer` | DDP with PyTorch's `ZeroRedundancyOptimizer` | 1 |
| `fsdp1-grad-op-pre` | FSDP1 with the strategy `SHARD_GRAD_OP`, which means "shard the **grad**ients and the **op**timizer" | 2 |
| `fsdp2-no-reshard` | FSDP2, set to keep the gathered weights from the forward pass until the backward pass | 2 |
| `fsdp1-full-pre` | FSDP1 with the strategy `FULL_SHARD` | 3 |
| `fsdp2` | FSDP2 with its default settings | 3 |
| `hsdp` | hybrid sharding: stage 3 inside each group of two ranks, and DDP between the groups | 3 |

The ending `pre` stands for FSDP1's setting `BACKWARD_PRE`. With it, the backward pass starts to gather the next layer's weights *before* it computes this layer's gradients.

Neither version of FSDP has an exact stage 2. In the two modes that we list as stage 2, the weights are sharded between steps. But all the weights are whole at the end of the forward pass, and that is when we count them.

> **Predict.** We go from 2 ranks to 4. Which bars become half as long, and which bar does not change?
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
The two stage 3 bars become half as long, because everything in them is sharded. DDP's bar does not change. In the other bars, only the sharded parts shrink. Every bar matches the planner exactly.

Now we look at the price. The next table shows how many bytes go through each kind of collective, in one step on four ranks. The number 1 means the size of the whole model.
The column `cost` adds them up, and counts an all-reduce twice, because it sends twice as much as the others. (In a terminal, the command `labkit measure` makes the same measurements.)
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
- Stage 2 has the cost 2, the same as DDP. So it saves memory and sends no extra bytes.
- Stage 3 gathers the weights twice, so its cost is 3.
- PyTorch's stage 1 also has the cost 3, as yours did. It all-reduces the whole gradient, and then sends the new weights as well.
- HSDP has the highest cost in this table, but only because the table leaves out the factor $(N-1)/N$ of lab 01. With that factor, HSDP's groups of two send 4 × 1/2 = 2, and FSDP2's group of four sends 3 × 3/4 = 2.25. HSDP's real advantage is that only its small all-reduce goes outside the group.
  On a cluster, the group is a node, so everything else uses the fast links.

Do not draw conclusions from the times. On a CPU, gloo carries out a reduce-scatter as a whole all-reduce, and your four ranks may be sharing two cores.
"""

# %% [markdown]
r"""
## 7. An FSDP of your own

`ShardedLinear` has two weaknesses. First, it works for only one kind of layer, so you would have to write a backward pass by hand for every other kind. Second, it sends separate messages for each tensor.
A transformer layer has about a dozen tensors, and some of them are tiny, so most of that time would be latency.

Real FSDP solves both problems by treating a whole layer as one **unit**. It joins all the unit's weights, and gathers them in one message.

Two tools let you run a module with weights that the module does not hold. `layer.to("meta")` frees the layer's weights, and keeps only their names and shapes.
`torch.func.functional_call` runs the layer with tensors that you give it in a dict. In the next cell, those tensors are views of one flat tensor, so the gradient is one flat tensor too.
"""

# %%
layer = nn.Linear(3, 2).to("meta")
values = torch.arange(8.0, requires_grad=True)  # all the layer's weights, end to end
named = {"weight": values[:6].view(2, 3), "bias": values[6:]}

torch.func.functional_call(layer, named, torch.ones(1, 3)).sum().backward()
print(f"the layer holds {layer.weight.device} tensors, and the flat gradient is {values.grad.tolist()}")

# %% [markdown]
r"""
### Build: stage 3 for any layers

`layers` is a list of modules that are applied one after the other. The list is equal on all the ranks. Each layer takes one float tensor and returns one. The layers may differ from each other.
Every layer has weights, and no weight is frozen or tied. There are no buffers and no dropout. Write a class that trains these layers. It may change them.

- `Zero3Trainer(layers, lr)` shards the layers. They will be trained by AdamW, with this learning rate and `eps=0.1`.
- `step(x, loss_of)` takes one training step on this rank's batch `x`. The loss is `loss_of(output)`, where `output` comes from the last layer. The gradients are averaged over the ranks.
- `whole_weights()` returns a list with one dict for each layer. The dict maps each parameter's name to its whole tensor. All the ranks call this method together.

There are three limits:

- Between steps, a rank may hold only its shards, their gradients and AdamW's running means.
- During a step, a rank may hold a few whole layers at a time, but never all of them.
- For each layer, a step may make two all-gathers and one reduce-scatter. It may send nothing else.

Our answer has about 40 lines.
"""


# %% nbgrader={"solution": true, "grade_id": "zero3_trainer"}
class Zero3Trainer:
    def __init__(self, layers, lr):
        ### BEGIN SOLUTION
        self.layers = layers
        self.shards = []
        for layer in layers:
            self.shards.append(take_shard(torch.cat([p.flatten() for p in layer.parameters()])))
            layer.to("meta")
        self.optimizer = torch.optim.AdamW(self.shards, lr=lr, eps=0.1)

    def gather(self, index):
        size = sum(p.numel() for p in self.layers[index].parameters())
        return gather_whole(self.shards[index], (size,))

    def by_name(self, index, flat):
        shapes = {name: p.shape for name, p in self.layers[index].named_parameters()}
        pieces = flat.split([shape.numel() for shape in shapes.values()])
        return {name: piece.view(shape) for (name, shape), piece in zip(shapes.items(), pieces, strict=True)}

    def run(self, index, flat, x):
        return torch.func.functional_call(self.layers[index], self.by_name(index, flat), x)

    def step(self, x, loss_of):
        inputs = []
        with torch.no_grad():  # so that nothing keeps a gathered layer
            for index in range(len(self.layers)):
                inputs.append(x)
                x = self.run(index, self.gather(index), x)

        (gradient,) = torch.autograd.grad(loss_of(x.requires_grad_()), x)
        for index in reversed(range(len(self.layers))):
            x, flat = inputs.pop().detach().requires_grad_(), self.gather(index).requires_grad_()
            gradient, flat_gradient = torch.autograd.grad(self.run(index, flat, x), [x, flat], gradient)
            self.shards[index].grad = scatter_average(flat_gradient)

        self.optimizer.step()
        self.optimizer.zero_grad()

    def whole_weights(self):
        return [self.by_name(index, self.gather(index)) for index in range(len(self.layers))]
        ### END SOLUTION


# %%
labkit.check("zero3_trainer", Zero3Trainer)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

If autograd records the forward pass, it keeps every gathered weight. Activation checkpointing in lab 03 solved a similar problem. What does it keep in the forward pass, and what does it do in the backward pass?

### Hint 2

Give each layer one flat shard, made from all its parameters joined together. Run the forward pass under `torch.no_grad()`, and keep only each layer's input. Then go backward one layer at a time.
Gather the layer again, and run it again on its saved input, this time with autograd. `torch.autograd.grad(output, inputs, gradient_of_output)` then gives you the gradients of the input and of the flat weights.

### Hint 3

An outline, with two helpers. The first helper gathers a layer's flat weights. The second cuts flat weights into a dict of named views, for `functional_call`.

1. In `__init__`, join each layer's flattened parameters, and take this rank's shard. Then move the layer to `"meta"`. Make one AdamW over all the shards.
2. In `step`, go forward without autograd, and append each layer's input to a list.
3. Call `requires_grad_()` on the last output, and compute the gradient of the loss with respect to that output.
4. Go through the layers in reverse. Call `requires_grad_()` on the layer's input and on its gathered flat weights, and run the layer. Ask for both gradients.
   The input's gradient is the output gradient of the layer before. The weights' gradient goes through `scatter_average`, and becomes the shard's gradient.
5. Let the optimizer take its step.

### Why the answer works

The forward pass keeps only the layers' inputs, so each gathered layer is freed at once. The backward pass gathers each layer a second time and runs it again, which lets autograd differentiate any kind of layer.
One flat tensor for each layer means one message for each gather, and one flat gradient for the reduce-scatter.
"""

# %% [markdown]
r"""
The next cell trains four transformer layers with your class and with PyTorch's FSDP2, and compares their messages and their results. FSDP2's function `fully_shard`, which lab 05 explains, does everything that your class does. It is called on each layer, and then on the whole model.
"""


# %%
def one_sharded_step(rank, world_size, yours):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(64, 4, 256, dropout=0, batch_first=True).double() for _ in range(4)]
    x = torch.randn(world_size, 8, 32, 64, dtype=torch.float64)[rank]
    if yours:
        trainer = Zero3Trainer(layers, lr=0.01)
        with labkit.span("step"):
            trainer.step(x, lambda output: (output - x).square().mean())
        return trainer.whole_weights()[0]["linear1.weight"]

    model, mesh = nn.Sequential(*layers), dist.init_device_mesh("cpu", (world_size,))
    for layer in layers:
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=0.1)
    with labkit.span("step"):
        (model(x) - x).square().mean().backward()
        optimizer.step()
    return layers[0].linear1.weight.full_tensor().detach()


weights = {}
for name, yours in {"PyTorch's FSDP2": False, "yours": True}.items():
    if not yours or labkit.passed("zero3_trainer"):
        with labkit.record() as recording:
            weights[name] = labkit.spawn(one_sharded_step, yours)[0]
        calls = recording.within("step").to_frame().query("rank == 0")
        gap = (weights[name] - weights["PyTorch's FSDP2"]).abs().max()
        print(f"{name:<16} {calls.kind.value_counts().to_dict()}, {calls.bytes.sum():,} bytes, off by {gap:.0e}")

# %% [markdown]
r"""
## On GPUs

Real FSDP does two things better than your class.

First, it does not run each layer twice. It lets autograd keep the gathered weight as usual, but it frees the *memory* behind that tensor. Just before the backward pass needs the weight, it fills that memory again.
(Running a layer twice is also harder with dropout, because both runs must use the same random numbers.)

Second, it **prefetches**. This means that it gathers the next layer's weights while the current layer computes, so that the communication overlaps with the computation.

Prefetching hides the communication only if the computation takes at least as long. Take one layer of Qwen3-8B, which has 193 million parameters.

- Gathering it in bf16 moves about 0.39 GB. That takes 1 ms over NVLink, and 8 ms over a network link of 50 GB/s.
- Its forward pass does 2 operations for each parameter and token. At $4 \cdot 10^{14}$ operations a second, that takes 1 ms for every 1,000 tokens.

So over NVLink, each GPU needs about 1,000 tokens to hide the gather. Over the network it needs 8,000. With fewer tokens, the GPU waits for its weights.
"""

# %% [markdown]
r"""
## Review

Answer in a few sentences, or with a short calculation. Double-click the cell below each question to write in it.

**1.** Why do stages 1 and 2 need no more traffic than DDP? Why does stage 3 need 1.5 times as much?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_free_memory"}
r"""
### BEGIN SOLUTION
DDP's all-reduce is a reduce-scatter and an all-gather. Stages 1 and 2 make the same two, with the update between them, so the all-gather carries weights instead of gradients. Stage 3 drops the
weights after forward, and so must gather them once for forward and again for backward: three model sizes against two.
### END SOLUTION
"""

# %% [markdown]
r"""
**2.** Some optimizers, such as Muon, compute the update of a weight matrix from its *whole* gradient matrix. What goes wrong if you give your flat shards to such an optimizer? What would you have to do instead?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_other_optimizers"}
r"""
### BEGIN SOLUTION
ZeRO relies on each value being updated on its own. A flat shard is an arbitrary piece of a matrix, so the optimizer would compute something else, silently, and the result would depend on the world size. Either gather each
matrix's gradient for the update, or shard by giving whole matrices to owners.
### END SOLUTION
"""

# %% [markdown]
r"""
**3.** Under stage 3, you go from 8 GPUs to 800, and keep the same batch on each GPU. Name two parts of a GPU's memory that do not shrink at all. What happens to the number of bytes that each GPU sends?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_what_is_left"}
r"""
### BEGIN SOLUTION
The activations, with the logits, which belong to the GPU's own batch; and the gathered layers in flight, with their whole gradients. Each GPU still receives and sends nearly the whole model three times: the factor $(N-1)/N$ only goes
from 7/8 to almost 1. The messages are smaller and there are more steps, so the latency grows.
### END SOLUTION
"""

# %% [markdown]
r"""
## Remember

- ZeRO changes which rank stores and updates each value. It does not change the result.
- Stages 1 and 2 replace the all-reduce with a reduce-scatter and an all-gather, so they send no more than DDP. Stage 3 gathers the weights twice, so it sends 1.5 times as much.
- Use the lowest stage that fits in memory.
- Any computation that needs *all* the gradients, such as their norm, now needs a collective.

## Read more

- Rajbhandari et al., [ZeRO](https://arxiv.org/abs/1910.02054), 2020.
- Zhao et al., [PyTorch FSDP: Experiences on Scaling Fully Sharded Data Parallel](https://arxiv.org/abs/2304.11277), 2023.
"""

# %% [markdown]
r"""
## Hand in

Save the notebook, and run `!labkit grade 04_zero_sharding.ipynb` in a new cell. It checks the saved file as your instructor
will, on new inputs. Then hand in that one file.

Next: [Lab 05 · FSDP2 and DeepSpeed](05_fsdp2_and_deepspeed.ipynb), where you put the real libraries to work.
"""
