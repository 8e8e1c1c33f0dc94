# %% [markdown]
r"""
# Lab 04 · ZeRO sharding

**How can ranks train a model that none of them holds?**

Lab 03 counted what sharding would save, and took on trust that it can be done. Here you build the three stages of ZeRO, each in about ten lines, and prove that each still
trains exactly the model that one process would. You measure PyTorch's own versions against the planner, and then write a small FSDP that works for any layers.

*You need:* the collectives of lab 01, the hooks of lab 02 and the stages of lab 03. *It takes:* 3 hours, 1 minute of them computing.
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

Think of what eight ranks do after DDP's all-reduce. All have the same gradient and the same optimizer state, so all eight work out the very same update. Seven of those
computations are wasted, and so are seven copies of the state that they need.

Could they share the job? AdamW treats every weight on its own: the update of weight 17 needs only weight 17's gradient and two running means. So it
should not matter *where* each weight is updated. Let us check that, by updating the two halves of a tensor separately.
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
So let each rank be the **owner** of one $N$th of every tensor, its **shard**, and update only that. An owner needs the average gradient of its own shard, and no other.
Afterwards, everyone needs the owner's new weights. You know both operations from lab 01, where all-reduce = reduce-scatter + all-gather:

![DDP reduce-scatters the gradients, all-gathers them, and then every rank updates everything. ZeRO reduce-scatters, each rank updates its own third, and the all-gather carries the new weights.](figures/update_between.png)

DDP runs both halves and then updates. ZeRO updates *between* them. The second half now carries weights instead of gradients, but there are just as many. That is the surprise of ZeRO:
most of the memory can be had for no extra traffic.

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
A slice is a **view**: it shares the original's memory, all of it. A sharded optimizer that keeps views gives the right answers and saves nothing. So the checks in this lab count bytes as well as values.
"""

# %% [markdown]
r"""
### Exercise: take a shard

Return this rank's shard of `tensor`: chunk number `rank` of the padded values, in memory of its own. `tensor` may be a parameter, and the shard must be cut off from its autograd history.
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

Each stage gives up one more thing that a rank used to hold whole. The picture shows one moment in backward. What a rank does not own, it has only for the layer that it is working on.

![What one of four ranks holds. At stage 1, all weights and gradients and a quarter of AdamW's means. At stage 2, a quarter of the gradients too, but for one layer. At stage 3, a quarter of the weights too, but for one layer.](figures/holdings.png)

At stage 1, forward and backward are just as in DDP. The only change is that the optimizer is given the shards instead of the parameters, so its running means are $N$ times smaller.
For Qwen3-8B on eight GPUs, in DeepSpeed's count, that alone takes the model states from 131 GB to 45.
"""

# %% [markdown]
r"""
### Exercise: ZeRO-1

`average_gradients` must leave the right values in each `shard.grad`: this rank's shard of the average of `p.grad` over the ranks. For now, average as in lab 02, and
take your shard of that. `update` steps the optimizer, and then makes every `p` whole and current again, in place. Keep nothing else between steps, and send each tensor once.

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

You just averaged a whole gradient and threw most of it away. A reduce-scatter sends half the bytes, and gives each rank just the part that it wants.

That saves traffic, but not yet memory: by the time that backward has ended, every rank holds all its own gradients. The trick is in the timing. A gradient is finished long before backward is. If
the reduce-scatter runs in a hook, at the moment that a gradient is ready, the whole gradient can be freed at once. Then no rank ever holds more than one of them.
"""

# %% [markdown]
r"""
### Exercise: ZeRO-2

Write the hook: give `shard` its averaged gradient, with no all-reduce, and free `p`'s. Assume one backward pass in a step.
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
With gradient accumulation you would *add* to `shard.grad`. And there is the cost of stage 2: lab 02's `no_sync` worked by letting whole gradients pile up, which is just what we no longer have room for.
So every micro-batch must pay for its own reduce-scatter.
"""

# %% [markdown]
r"""
## 4. Stage 3: shard the weights

The weights are the last thing that every rank holds whole. But a layer needs its weight only while it runs, and that is a small part of the time. So keep nothing but the shard, and borrow the rest:

![In forward, each layer gathers its weight, computes, and frees the weight. In backward it gathers the weight again, computes both gradients, frees the weight, and reduce-scatters the weight's gradient.](figures/stage3.png)

This is still *data* parallelism. Every rank runs every layer, whole, on its own examples. Only the storage is divided.

Why gather a second time? For $y = xW^T$, the gradient of $x$ is made from $W$. Left alone, autograd would keep the gathered $W$ for that, in every layer, and by the end of forward we would
hold the whole model again. So we write the backward pass ourselves, in a `torch.autograd.Function`. Its `ctx` carries whatever forward wants to tell backward. Here is an ordinary linear layer in that form:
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

Now the sharded version, which keeps no whole weight between forward and backward. `shape` is the whole weight's, and its gradient is `None`. The gradient of `shard` must be averaged
over the ranks. Use two all-gathers and one reduce-scatter. If the weight is frozen, `ctx.needs_input_grad[1]` is false: return `None` for it, and send no gradient.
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
Stage 3 needs no special optimizer at all: the shards *are* the parameters.

> **Predict.** In fp32, plain AdamW holds 4 + 4 + 8 bytes for each parameter. What should each of your three stages hold, on four ranks?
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
The formulas give 16, 10, 7 and 4 bytes. Stages 1 and 2 take one byte more, because your shards are copies that live beside the whole weights. Stage 1 takes another, for the same copy of the gradients. Each stage also has one whole layer in flight.
"""

# %% [markdown]
r"""
## 5. Clipping

Most trainers **clip** the gradient: if its norm (its length, with all parameters taken as one vector) is over a limit, they
scale it down to that limit. That keeps one strange batch from wrecking the model. But now no rank has the whole vector.

> **Predict.** The gradient is (3, 0.5), with one number on each of two ranks, and the limit is 1. Each rank clips what it has. Does the step still point the same way?
"""

# %%
gradient = torch.tensor([3.0, 0.5])
for name, clipped in {"as a whole": gradient / gradient.norm(), "rank by rank": gradient.clamp(max=1)}.items():
    angle = torch.rad2deg(torch.atan2(clipped[1], clipped[0]))
    print(f"{name:<13} ({clipped[0]:.2f}, {clipped[1]:.2f}), of length {clipped.norm():.2f}, at {angle:.0f} degrees")

# %% [markdown]
r"""
It is neither the right length nor the right direction, and nothing would tell you. All ranks must scale by the *same* factor, so they must agree on the whole norm first.
"""

# %% [markdown]
r"""
### Exercise: clip over shards

`grads` is the list of this rank's gradient shards. Scale them in place as `torch.nn.utils.clip_grad_norm_` would scale the
whole, and return the norm from before. Do not send the gradients: one number from each rank is enough.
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

PyTorch calls its sharding **FSDP** (fully sharded data parallel). It has written it twice. FSDP1 is still in many configs, and FSDP2 is the one to use today.
`measure` trains one deep MLP in each of these modes, and counts the bytes that every rank really holds.

| mode | what it is | stage |
| --- | --- | --- |
| `ddp` | nothing sharded | 0 |
| `zero-optimizer` | DDP with `ZeroRedundancyOptimizer` | 1 |
| `fsdp1-grad-op-pre` | FSDP1 with the strategy `SHARD_GRAD_OP`: "shard the **grad**ients and the **op**timizer" | 2 |
| `fsdp2-no-reshard` | FSDP2, keeping the weights gathered from forward to backward | 2 |
| `fsdp1-full-pre` | FSDP1 with `FULL_SHARD` | 3 |
| `fsdp2` | FSDP2 as it comes | 3 |
| `hsdp` | hybrid sharding: stage 3 within a group of two ranks, and DDP between the groups | 3 |

`pre` is FSDP1's setting `BACKWARD_PRE`: in backward, it asks for the next layer's weights *before* it computes this layer's gradients. Neither FSDP has a true stage 2. Both
shard the weights between steps, but hold them all at the end of forward, which is when we count.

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
of the model's size. An all-reduce costs twice what the others do, as you showed in lab 01. `labkit measure` does all this in a terminal.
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
as yours did, for a whole all-reduce and then the weights. HSDP moves the most by this count, which leaves out lab 01's $(N-1)/N$. What matters is that only its small all-reduce leaves the group.

Take the times lightly. On a CPU, gloo carries out a reduce-scatter as a whole all-reduce, and four ranks may share two cores.
"""

# %% [markdown]
r"""
## 7. An FSDP of your own

`ShardedLinear` has two faults. It knows only one kind of layer, so you would need a hand-written backward for every other. And it sends a message for each tensor, where a
transformer layer has a dozen, some of them tiny. Real FSDP mends both by treating a whole layer as one **unit**.

Two tools will help you to run a module with weights that it does not own. `layer.to("meta")` frees its weights and leaves their shapes. `functional_call` runs it with tensors that you supply:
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

`layers` is a list of modules, equal on all ranks, which are applied one after the other. Each takes one float tensor and returns one. Each has weights, none of them frozen or tied, and has no buffers or dropout. Write a class that
takes them over:

- `Zero3Trainer(layers, lr)` shards them, to be trained by AdamW with this rate and `eps=0.1`, as above.
- `step(x, loss_of)` takes one step on this rank's batch. Its loss is `loss_of(output)`, and the gradients are averaged over the ranks.
- `whole_weights()` returns, on every rank, a list with each layer's weights as a dict by name.

Between steps a rank may hold only its shards, with their gradients and AdamW's means. During a step it may hold a few whole layers, but never all. For each layer, a step may make two all-gathers and one
reduce-scatter, and no other message. Ours has about 40 lines.

<details><summary>Hint</summary>

Autograd keeps a weight only if you let it record the forward pass. Recall what activation checkpointing keeps, and what it does in backward. `torch.autograd.grad(output, inputs, gradient_of_output)` runs one piece of backward.

</details>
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

# %% [markdown]
r"""
Here it is beside the real thing, on four transformer layers. With PyTorch's FSDP2, all that you wrote is the two lines with `fully_shard`.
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

Real FSDP adds two things to yours. It need not run a layer twice, which with dropout would take saving the random state too: it lets autograd keep the gathered weight, frees the *memory* behind that tensor, and fills it again just in time. And it
**prefetches**: it gathers the next layer while this one computes.

That hides the traffic only if a layer has enough work to do meanwhile. A layer of Qwen3-8B has 193 million parameters, so gathering it moves about 0.39 GB: 1 ms over NVLink, or 8 ms over a network of 50 GB/s.
Its forward pass does 2 operations for each parameter and token, which at $4 \cdot 10^{14}$ a second is 1 ms for each 1,000 tokens. With a small batch or a slow link, stage 3 waits.
"""

# %% [markdown]
r"""
## Review

Answer in a few sentences, or with a short calculation. Double-click the cell below each question to write in it.

**1.** Why do stages 1 and 2 need no more traffic than DDP, while stage 3 needs half as much again?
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
**2.** Some optimizers, such as Muon, work out a weight matrix's update from its *whole* gradient matrix. What goes wrong if you give one your flat shards, and what would you have to do?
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
**3.** Under stage 3 you go from 8 GPUs to 800, with the same batch on each. Name two parts of a GPU's memory that do not shrink at all. What happens to the bytes that each GPU sends?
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

- ZeRO changes where the work is done, never the result.
- With a reduce-scatter in place of the all-reduce, stages 1 and 2 send no more than DDP. Stage 3 needs half as much again.
- Use the lowest stage that fits.
- Anything that looks at *all* gradients, such as a norm, now needs a collective.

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
