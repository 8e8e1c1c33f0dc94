# %% [markdown]
r"""
# Lab 08 · Expert parallel

**Experts are large and tokens are small. Why not move the tokens?**

In **expert parallelism** (EP), each rank keeps a few experts for good, and tokens travel to them and back. You will build that
journey, and meet a bug that leaves the loss exactly right while the experts' gradients are wrong.

*You need:* lab 01's all-to-all, and labs 02 and 07. *It takes:* 2 hours, 1 minute of them computing.
"""

# %% tags=["parameters"]
TIER = "cpu"

# %% tags=["setup"]
import os
import uuid

import torch
import torch.distributed as dist
import torch.nn.functional as F

import labkit
from labkit import configs, plots
from labkit.parallel import ExpertMesh, LoopKernel, ParallelExperts

lab = labkit.start(TIER)

# %% [markdown]
r"""
## 1. Two kinds of neighbour

Say that we have 4 ranks and 8 experts, and spread the experts over 2 ranks. That is an **EP size** of 2, and it leaves two copies
of every expert. The ranks form a mesh:

```text
             experts 0-3   experts 4-7
EP group        rank 0        rank 1       a row holds every expert once, and swaps tokens
EP group        rank 2        rank 3
               DP group      DP group      a column holds the same experts, and averages their gradients
```

The rest of the model, the **dense** weights, is whole on every rank, and every rank has its own batch. Tokens make the heavy
traffic, so a row is *neighbouring* ranks, which share the fastest links.

A collective can be limited to a **group** of ranks. Making one is itself a collective: every rank must call `dist.new_group` for
*every* group, in the same order, even those that it is not in.
"""


# %%
def evens_and_odds(rank, world_size):
    groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    x = torch.tensor(rank)
    dist.all_reduce(x, group=groups[rank % 2])
    return x.item()


labkit.spawn(evens_and_odds, world_size=4)

# %% [markdown]
r"""
### Exercise: the mesh's groups

Return this rank's EP group and its DP group.
"""


# %% nbgrader={"solution": true, "grade_id": "make_groups"}
def make_groups(ep_size):
    rank, n = dist.get_rank(), dist.get_world_size()
    ### BEGIN SOLUTION
    ep_groups = [dist.new_group(list(range(first, first + ep_size))) for first in range(0, n, ep_size)]
    dp_groups = [dist.new_group(list(range(first, n, ep_size))) for first in range(ep_size)]
    return ep_groups[rank // ep_size], dp_groups[rank % ep_size]
    ### END SOLUTION


# %%
labkit.check("make_groups", make_groups)

# %% [markdown]
r"""
## 2. Out

Each token needs $k$ copies, one for each of its experts. An all-to-all sends *consecutive* rows to each rank, so we sort the copies
by expert. Rank 0 holds the first experts, so that sorts them by rank as well.
"""

# %%
chosen = torch.tensor([[2, 0], [1, 2], [0, 3]])  # three tokens, each with two experts
order = chosen.flatten().argsort(stable=True)
print("choices, flattened:", chosen.flatten().tolist())
print("order:             ", order.tolist())
print("experts, sorted:   ", chosen.flatten()[order].tolist())
print("their tokens:      ", (order // 2).tolist())

# %% [markdown]
r"""
### Exercise: permute

`x` is `[tokens, hidden]` and `chosen` is `[tokens, k]`. Return the sorted rows, `[tokens * k, hidden]`; the `order`, which you will
need on the way back; and the number of rows for each of the `experts`.
"""


# %% nbgrader={"solution": true, "grade_id": "permute"}
def permute(x, chosen, experts):
    k = chosen.shape[1]
    ### BEGIN SOLUTION
    order = chosen.flatten().argsort(stable=True)
    return x[order // k], order, chosen.flatten().bincount(minlength=experts)
    ### END SOLUTION


# %%
labkit.check("permute", permute)

# %% [markdown]
r"""
Unlike lab 01's, this all-to-all has pieces of unequal sizes, and gradients must flow back through it. The backward pass of an
all-to-all is the same all-to-all in reverse:
"""


# %% tags=["setup"]
class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, sending, receiving, group):
        ctx.reverse = (receiving, sending, group)
        arrived = rows.new_empty(sum(receiving), rows.shape[1])
        dist.all_to_all_single(arrived, rows.contiguous(), receiving, sending, group)
        return arrived

    @staticmethod
    def backward(ctx, gradient):
        return AllToAll.apply(gradient, *ctx.reverse), None, None, None


def all_to_all(rows, sending, receiving, group):
    """`sending[r]` rows go to the group's rank r, and `receiving[r]` come from it. Both are lists of numbers."""
    return AllToAll.apply(rows, sending, receiving, group)


# %% [markdown]
r"""
### Exercise: dispatch

A rank cannot know how many rows will come until it is told. So first swap the `counts`, with a plain
`dist.all_to_all_single(output, counts, group=group)`. Then send the rows. The counts are for each *expert*, and
`all_to_all` wants a list with one number for each *rank*: the sum over that rank's experts.

Return the rows that arrive, and the counts that arrive as `[n, experts on this rank]`: a row for each sender.
"""


# %% nbgrader={"solution": true, "grade_id": "dispatch"}
def dispatch(rows, counts, group):
    n = group.size()
    ### BEGIN SOLUTION
    received = torch.empty_like(counts)
    dist.all_to_all_single(received, counts, group=group)
    received = received.view(n, -1)
    return all_to_all(rows, counts.view(n, -1).sum(dim=1).tolist(), received.sum(dim=1).tolist(), group), received
    ### END SOLUTION


# %%
labkit.check("dispatch", dispatch)

# %% [markdown]
r"""
## 3. And back

### Exercise: combine

The experts have run, and `results` has one row for each row that arrived, in the same order. Send them home. There they are in your
sorted order again: multiply each by its router weight, and add up each token's $k$ rows.
`results.new_zeros(tokens, hidden).index_add(0, index, rows)` adds row $i$ to place `index[i]`, and keeps the type of `results`.

`counts`, `received` and `order` are as before, and `weights` is `[tokens, k]`. Return `[tokens, hidden]`.
"""


# %% nbgrader={"solution": true, "grade_id": "combine"}
def combine(results, counts, received, order, weights, group):
    (tokens, k), n = weights.shape, group.size()
    ### BEGIN SOLUTION
    rows = all_to_all(results, received.sum(dim=1).tolist(), counts.view(n, -1).sum(dim=1).tolist(), group)
    return rows.new_zeros(tokens, rows.shape[1]).index_add(0, order // k, rows * weights.flatten()[order, None])
    ### END SOLUTION


# %%
labkit.check("combine", combine)

# %% [markdown]
r"""
## 4. The bug that the loss cannot see

`ParallelExperts` is labkit's version of your three functions, with the experts in the middle. We run it on the 2 × 2 mesh and
average the gradients in the natural way: dense weights over all ranks, and each expert over the ranks that hold it.

> **Predict.** Will that match one process?
"""


# %%
def expert_layer(grid, width=16):
    def linear(inputs, outputs):
        return torch.nn.Linear(inputs, outputs, bias=False)

    torch.manual_seed(0)
    router, all_experts = linear(width, 8), LoopKernel(8, width, width, linear)
    own = LoopKernel(8 // grid.ep_size, width, width, linear)
    for local, expert in enumerate(grid.own_experts(8)):
        own.put(local, *all_experts.get(expert))
    return router, ParallelExperts(own, 8, grid)


def one_step(grid, x):
    router, experts = expert_layer(grid)
    weights, chosen = router(x).softmax(dim=-1).topk(2)
    loss = F.mse_loss(experts(x, chosen, weights), x)
    loss.backward()
    return {"loss": loss.detach(), "router's gradient": router.weight.grad, "expert 0's gradient": experts.kernel.down[0].weight.grad}


DATA = torch.randn(4, 64, 16, generator=torch.Generator().manual_seed(1))  # [rank, tokens, hidden]


def naive(rank, world_size):
    grid = ExpertMesh.build("cpu", ep_size=2)
    found = one_step(grid, DATA[rank])
    for name, tensor in found.items():
        dist.all_reduce(tensor, dist.ReduceOp.AVG, group=grid.dp_group if "expert" in name else None)
    return found


spread, alone = labkit.spawn(naive, world_size=4)[0], one_step(ExpertMesh(), DATA.flatten(0, 1))
ratios = {name: (spread[name].norm() / alone[name].norm()).item() for name in alone}
plots.bars(ratios, limit=1, limit_label="one process", title="DP 2 x EP 2, averaged in the natural way", xlabel="times one process's", digits=3)

# %% [markdown]
r"""
The expert's gradient is exactly `ep_size` times too large. The expert served tokens from its whole row, so backward has already
*summed* the gradients of `ep_size` ranks' losses into it. Averaging down the column divides only by the number of rows.

Adam would hide this almost entirely, until clipping, which looks at all gradients together, shrinks the dense ones too.

### Exercise: synchronise

`dense` and `experts` are lists of gradients, as backward left them, from each rank's own mean loss. Change them in place into one
process's gradients on all the ranks' data.
"""


# %% nbgrader={"solution": true, "grade_id": "sync_gradients"}
def sync_gradients(dense, experts, dp_group):
    ### BEGIN SOLUTION
    for gradient in dense:
        dist.all_reduce(gradient, dist.ReduceOp.AVG)
    for gradient in experts:
        dist.all_reduce(gradient, group=dp_group)
        gradient /= dist.get_world_size()
    ### END SOLUTION


# %%
labkit.check("sync_gradients", sync_gradients)

# %% [markdown]
r"""
## 5. Who sends what to whom

Now four ranks with two experts each. First the tokens spread evenly, and then most of them want expert 0.
"""


# %%
def busy_step(rank, world_size, favour):
    _, experts = expert_layer(ExpertMesh.build("cpu", ep_size=4), width=512)
    torch.manual_seed(rank)
    x, scores = torch.randn(1024, 512), torch.randn(1024, 8) + favour * (torch.arange(8) == 0)
    weights, chosen = scores.softmax(dim=-1).topk(1)
    compute = experts.kernel.forward
    experts.kernel.forward = labkit.span("experts at work")(compute)
    with torch.no_grad():
        for name in ["warm-up", "step"]:
            dist.barrier()
            with labkit.span(name):
                experts(x, chosen, weights)
    return (chosen.flatten() // 2).bincount(minlength=4)


even = torch.stack(labkit.spawn(busy_step, 0, world_size=4))
with labkit.record() as recording:
    hot = torch.stack(labkit.spawn(busy_step, 3, world_size=4))

display(plots.heatmap({"balanced": even, "one hot expert": hot}, title="Tokens sent", xlabel="to rank", ylabel="from rank", unit="tokens"))
print(f"The busiest rank has {hot.sum(0).max() / hot.sum(0).float().mean():.1f} times the average load.")
plots.timeline(recording.within("step"), "With a hot expert, every rank waits for rank 0")

# %% [markdown]
r"""
No rank can finish the second all-to-all until rank 0 has done its work. A step takes as long as its *busiest* rank, and that rank
also needs the memory for all those tokens. So under EP, lab 07's balance is a matter of speed as well as quality.

### Exercise: a shared batch

Some code gives every rank of an EP group the *same* batch, which is a habit from other kinds of parallelism. Different EP groups
still get different batches. The gradients come out right. What share of all the computing is repeated work? Return a number from 0 to 1.
"""


# %% nbgrader={"solution": true, "grade_id": "wasted_share"}
def wasted_share(world_size, ep_size):
    ### BEGIN SOLUTION
    return 1 - 1 / ep_size
    ### END SOLUTION


# %%
labkit.check("wasted_share", wasted_share)

# %% [markdown]
r"""
Such a run can still report a fine number of "tokens a second", by counting each copy. Count distinct tokens.

## 6. A whole model

`labkit.expert_sft` does all this for Mixtral and Qwen3-MoE. We train a tiny Mixtral on the 2 × 2 mesh, and in one process with
transformers' own experts. This time we compare the gradient's norm as well as the loss.
"""

# %%
configs.write("configs/lab08", processes=4, device=lab.device_for(4))
RUNS = os.environ["RUNS"] = f"runs/lab08-{uuid.uuid4().hex[:6]}"

# %% language="bash"
# set -e -o pipefail
# COMMON="--model tiny-mixtral --precision fp32 --max-steps 20"
# python -m labkit.expert_sft $COMMON --experts hf --batch 8 --output-dir "$RUNS/one" | grep 'DP '
# accelerate launch --config_file configs/lab08/ddp.yaml -m labkit.expert_sft \
#     $COMMON --ep-size 2 --batch 2 --output-dir "$RUNS/ep" | grep 'DP '

# %%
one, ep = (labkit.read_report(f"{RUNS}/{name}") for name in ["one", "ep"])
print(f"Each rank holds {ep['ranks'][0]['local_params']:,} of {ep['total_params']:,} parameters, and read only those from the files.")
gaps = {name: (torch.tensor(ep[name]) - torch.tensor(one[name])).abs().max().item() for name in ["losses", "grad_norms"]}
gaps["control: one step out of phase"] = (torch.tensor(ep["losses"][1:]) - torch.tensor(one["losses"][:-1])).abs().max().item()
plots.differences(gaps, tolerance=1e-4, title="DP 2 x EP 2, over 20 steps")

# %% [markdown]
r"""
## On GPUs

Beside the small swap of counts, each layer makes two all-to-alls going forward and two going back, and the next computation must wait for each. So keep an EP group
inside one server. Mixtral-8x7B has 47 billion parameters; with one expert on each of eight cards, it trains in full.
"""

# %%
lab.at_scale("cluster", "Mixtral-8x7B", gpus=8, gpu="80GB", ep_size=8, precision="bf16", optimizer="adamw-fused")

# %% language="bash"
# eval "$LAUNCH"

# %% [markdown]
r"""
## Remember

- Sort, swap the counts, send, compute, send back, weigh and add.
- Dense gradients are averaged over all ranks. Experts' gradients are summed over their DP group, and divided by the *world size*.
- The loss cannot see a gradient of the wrong size. Compare gradients.
- The busiest rank sets the pace, so one popular expert slows them all.

## Read more

- Lepikhin et al., [GShard](https://arxiv.org/abs/2006.16668), 2020.
- Gale et al., [MegaBlocks](https://arxiv.org/abs/2211.15841), 2022: experts of unequal load, with no token dropped.

Next: [Lab 09 · Transformer Engine and FP8](09_transformer_engine_fp8.ipynb).
"""
