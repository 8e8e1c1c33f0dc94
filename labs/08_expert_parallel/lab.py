# %% [markdown]
r"""
# Lab 08 · Expert parallel

**Experts are large and tokens are small. Why not move the tokens?**

In **expert parallelism** (EP), each rank holds a few of the experts permanently. The tokens are sent to the ranks that hold their experts, and the results are sent back.
Until now, every rank computed the whole model. In this lab, different ranks compute with *different* parts of it. You will build the way out and the way back, and prove that the result trains the same model as one process.

*You need:* lab 01's all-to-all, and labs 02 and 07. *It takes:* 4 hours of your time. The computer needs 1 minute.
"""

# %% tags=["parameters"]
TIER = "cpu"

# %% tags=["setup"]
import os
import uuid

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import labkit
from labkit import configs, plots
from labkit.parallel import ExpertMesh, LoopKernel, ParallelExperts

lab = labkit.start(TIER)

# %% [markdown]
r"""
## 1. Which is cheaper to move?

A token and its expert must be on the same GPU. We can move the expert to the token, or the token to the expert. Let us count the bytes of both, for one layer of Mixtral-8x7B in bf16.

- **Moving the experts** is what FSDP does. The layer's eight experts have 1.4 billion parameters, which take 2.8 GB. A GPU gathers them for the forward pass, gathers them again for the backward pass, and reduce-scatters their gradients.
  That is 3 × 2.8 GB, however few tokens the GPU has.
- **Moving the tokens** is what EP does. One token is 4,096 values, which take 8 kB. It goes to $k = 2$ experts, and the two results come back. In the backward pass, the gradients make the same two trips.
  That is 4 × 2 × 8 kB for each token.

> **Predict.** How many tokens must a GPU have before it is cheaper to move the experts? And how many for Qwen3-30B-A3B, which has small experts, and sends each token to 8 of them?
"""

# %%
tokens = [2**power for power in range(10, 19)]
curves = {}
for name, (experts, k, hidden, inner) in {"Mixtral-8x7B": (8, 2, 4096, 14336), "Qwen3-30B-A3B": (128, 8, 2048, 768)}.items():
    weights, one_token = 3 * (experts * 3 * hidden * inner) * 2, 4 * k * hidden * 2  # bytes
    curves[name] = [weights / (count * one_token) for count in tokens]
    print(f"{name}: the two cost the same at {weights / one_token:,.0f} tokens on each GPU")
plots.lines(curves, x=tokens, log="xy", title="Above 1, it is cheaper to move the tokens", xlabel="tokens on each GPU", ylabel="weights' bytes / tokens' bytes")

# %% [markdown]
r"""
The two costs are equal at about 129,000 tokens for Mixtral, and at about 28,000 for Qwen3. In fine-tuning, a GPU usually has only a few thousand tokens. So it is much cheaper to move the tokens, above all when the experts are large.
"""

# %% [markdown]
r"""
## 2. Two kinds of neighbour

Suppose that we have 4 ranks and 8 experts, and that we divide the experts between 2 ranks. The number of ranks that share one set of experts is called the **EP size**, so here it is 2.
The other two ranks hold a second copy of the experts. We arrange the ranks in a mesh:

![Four ranks in two rows. In each row, the left rank holds experts 0 to 3 and the right one 4 to 7, and they swap tokens. Each column holds the same experts, and is a DP group.](figures/mesh.png)

All the weights that are not experts are called the **dense** weights. Every rank holds all of them, and every rank has its own batch. So the attention blocks run as in plain data parallelism, and only the MoE layers exchange tokens.
That exchange happens in every layer. So we make each row from ranks with *consecutive* numbers, which on a cluster share the fastest links.

For this mesh we need collectives that involve only some of the ranks. Such a set of ranks is called a **group**, and every collective has an argument `group`. Making a group is itself a collective.
So every rank must call `dist.new_group` for *every* group, in the same order, and also for the groups that it is not a member of.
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
Ranks 0 and 2 got their sum, 2, and ranks 1 and 3 got theirs, 4. Inside a group, the members are numbered from 0 again. `group.rank()` is your number in the group, and `group.size()` is the number of members.
"""

# %% [markdown]
r"""
### Exercise: the mesh's groups

A row of the mesh is called an **EP group**, and its ranks exchange tokens. A column is called a **DP group**, for data parallel, and its ranks hold the same experts.
Return this rank's EP group and its DP group, in that order. Make them with `dist.new_group`. `ep_size` divides the world size.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

How many groups does the whole mesh have? How many of them must each rank create?

### Hint 2

Every rank makes a list of all the rows' groups, and then a list of all the columns' groups. A row is `ep_size` consecutive ranks. A column is every `ep_size`-th rank.
Only at the end does a rank use its own number, to pick one group from each list.

### Hint 3

With 6 ranks and `ep_size` 3, the rows are [0, 1, 2] and [3, 4, 5]. The columns are [0, 3], [1, 4] and [2, 5]. Every rank makes all five groups. Rank 4 is in row 1, because 4 divided by 3 is 1,
and in column 1, because the remainder is 1.

### Why the answer works

All the ranks call `new_group` with the same lists in the same order, so their calls match. The quotient of the rank and `ep_size` is its row, and the remainder is its column.
"""

# %% [markdown]
r"""
## 3. Out

Sending the tokens to their experts is called **dispatch**. The picture shows all its steps, for two ranks and tokens that each choose one expert.

![Each of two ranks sorts its four tokens by expert. An all-to-all sends those for experts 0 and 1 to rank 0, and the rest to rank 1. There they arrive grouped by sender, and are sorted by expert again.](figures/dispatch.png)

If each token chooses $k$ experts, we need $k$ copies of the token, one for each choice. An all-to-all sends a range of *consecutive* rows to each rank. So we first sort the copies by their expert, which is called *permuting*.
Rank 0 holds the first experts and rank 1 holds the next ones, so the copies are then also sorted by the rank that they must go to.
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

`x` has the shape `[tokens, hidden]`, and `chosen` has the shape `[tokens, k]`. `experts` is the number of experts. Return three things:

1. The copies of the tokens, sorted by expert, in the shape `[tokens * k, hidden]`. The gradient must pass through them to `x`.
2. The `order`, as in the cell above. You will need it on the way back.
3. A tensor with the number of rows for each expert. Experts that get no rows have the count 0.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

The entries of `order` are positions in the flattened list of choices. Which token does the choice at position 5 belong to, when each token has 2 choices?

### Hint 2

Compute `order` as the cell above does. Turn each of its entries into the number of a token, and index `x` with those numbers. That makes the copies and sorts them in one step. Count the choices of each expert with `bincount`.

### Hint 3

In the cell above, `order` is [1, 4, 2, 0, 3, 5] and $k$ is 2. Dividing by 2 and rounding down gives the tokens [0, 2, 1, 0, 1, 2]. With five experts, the counts are [2, 1, 2, 1, 0].
Without the argument `minlength`, `bincount` would leave out that last 0.

### Why the answer works

Flattening puts each token's $k$ choices next to each other, so an entry of `order` divided by $k$ is its token. Indexing is differentiable, and its backward pass adds up the gradients of a token's $k$ copies.
"""

# %% [markdown]
r"""
This all-to-all differs from that of lab 01 in two ways. Its pieces have different sizes. And it is in the *middle* of the model, so gradients must pass back through it.

Autograd does not know about messages, so we write the backward pass ourselves, as in lab 04. Suppose that a row went from rank 0 to rank 1. The gradient of that row is computed on rank 1, and must go back to rank 0.
So the backward pass of an all-to-all is another all-to-all, in which the sizes for sending and for receiving are swapped:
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
Now `backward()` contains collectives, and that brings a new danger. Autograd runs the backward pass only for the operations that the loss depends on. Suppose that a rank gets no tokens, and so returns a new tensor of zeros without using what arrived.
Its loss then does not depend on the all-to-all, so it skips that all-to-all in the backward pass. The other ranks call it, and wait for ever. So run the same operations on every rank, even on tensors with zero rows.
"""

# %% [markdown]
r"""
### Exercise: dispatch

`rows` and `counts` come from `permute`. `group` is the EP group, which has `n` ranks. The group's first rank holds the first experts, its second rank holds the next ones, and so on. Every rank holds the same number of experts.

A rank must know how many rows will arrive before it can receive them. So first exchange the counts, with an ordinary `dist.all_to_all_single(output, counts, group=group)`.
Then send each row once, in such a way that gradients can flow back.

Return two things. The first is the rows that have arrived. The second is the counts that have arrived, in the shape `[n, experts on this rank]`, with one row for each sender.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

`counts` has one number for each *expert*, but the helper `all_to_all` wants one number for each *rank*. How do you get from one to the other? What does each rank hold after the counts have gone through an all-to-all?

### Hint 2

Make an empty tensor like `counts`, and fill it with an all-to-all of the counts. Now look at both tensors as matrices with `n` rows. The row sums of your own counts are the numbers of rows that you send to each rank.
The row sums of the received counts are the numbers that you receive. Pass both to the helper, as Python lists.

### Hint 3

Take two ranks and four experts. Rank 0's counts are [1, 2, 0, 3], and rank 1's are [4, 0, 1, 1]. Rank 0 holds experts 0 and 1, so it receives the counts [[1, 2], [4, 0]].
It sends [3, 3] rows, and receives [3, 4] rows. Rank 1 receives the counts [[0, 3], [1, 1]]. It sends [4, 2] rows, and receives [3, 2].

### Why the answer works

The counts have the same length on every rank, so they can go through an all-to-all with equal pieces. After that, each rank knows the size of every piece of the second all-to-all. That one goes through `AllToAll`, so autograd can send the gradients back.
"""

# %% [markdown]
r"""
## 4. And back

Bringing the experts' results back is called **combine**. This time we need not exchange any counts, because each rank sends back exactly as many rows as it has received.
The router's weights $w_e$ were never sent. They are still on the token's own rank, so that is where we multiply by them.
"""

# %% [markdown]
r"""
### Exercise: combine

The experts have run. `results` has one row for each row that arrived, in the same order. Send the results back to the ranks that the rows came from. Then return, for each token, the sum of its $k$ results, each multiplied by its router weight.
The output has the shape `[tokens, hidden]`, and gradients must reach both `results` and `weights`.

`counts` and `order` come from `permute`, and `received` is the counts that `dispatch` returned. `weights` has the shape `[tokens, k]`.

`results.new_zeros(tokens, hidden).index_add(0, index, rows)` adds row $i$ of `rows` to row `index[i]` of a tensor of zeros. That tensor has the same type as `results`.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

After the way back, are the rows in the order of the tokens, or in the sorted order? Are the weights in that same order?

### Hint 2

Call the helper `all_to_all` as in `dispatch`, but swap its two lists. The rows then come back in the sorted order of `permute`. Flatten the weights, and index them with `order`, so that they are in that order too.
Multiply, and add each row to its own token.

### Hint 3

Take two tokens with `chosen` = [[2, 0], [1, 2]] and `weights` = [[0.6, 0.4], [0.7, 0.3]]. Then `order` is [1, 2, 0, 3]. The four rows that come back have the weights [0.4, 0.7, 0.6, 0.3],
and they belong to the tokens [0, 1, 0, 1]. So token 0 gets 0.4 times the first row plus 0.6 times the third row.

### Why the answer works

The second all-to-all reverses the first, so the rows return in the order in which they left. `order` then gives both the weight and the token of each row. `index_add` adds up a token's $k$ rows, where an indexed assignment would keep only one.
"""

# %% [markdown]
r"""
## 5. Averaging the gradients

`ParallelExperts` is labkit's own version of your three functions, with the experts between dispatch and combine. We run it on the 2 × 2 mesh, and average the gradients in the way that seems natural.
We average the dense weights' gradients over all the ranks, and each expert's gradient over the ranks that hold that expert.

> **Predict.** Will these gradients match those of one process?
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
The loss and the router's gradient match. But the expert's gradient is exactly `ep_size` times too large. To see why, write $g_r$ for the gradient that rank $r$'s loss has for expert 0.
One process would get the mean of all four, $(g_0 + g_1 + g_2 + g_3)/4$.

![The losses of ranks 0 and 1 both send gradients to the copy of expert 0 on rank 0, and those of ranks 2 and 3 to its copy on rank 2. Summed over those two copies, the gradient holds four ranks' losses.](figures/gradients.png)

1. The copy of expert 0 on rank 0 has processed tokens from ranks 0 and 1. So after the backward pass, its gradient is already the *sum* $g_0 + g_1$.
2. In the same way, the copy on rank 2 has $g_2 + g_3$.
3. The average over these two copies is $(g_0 + g_1 + g_2 + g_3)/2$. It adds up four ranks' gradients, but divides by only two.

With Adam, this mistake is almost invisible, because Adam cancels a constant factor (lab 02). But gradient clipping uses the norm of all the gradients together. The experts make that norm too large, so clipping then shrinks the dense gradients too much.
"""

# %% [markdown]
r"""
### Exercise: synchronise

`dense` is a list of the dense weights' gradients, and `experts` is a list of this rank's experts' gradients. Both are as the backward pass left them. Each rank's loss was the mean over its own tokens, and all the ranks had the same number of tokens.

Change the tensors in place, so that they equal the gradients of one process on the data of all the ranks. Return nothing.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

For each of the two kinds of gradient, ask two questions. Which ranks hold a copy of this weight? And how many ranks' losses are in the sum of those copies' gradients?

### Hint 2

The dense gradients are averaged over all the ranks, as in lab 02. An expert's gradient is *added up* over the DP group only, because the other ranks hold different experts. Then divide it by the number of ranks whose losses it contains.

### Hint 3

Take four ranks and an EP size of 2, and let $g_0$ to $g_3$ be 1, 2, 3 and 6. One process would get 3. After the backward pass, the expert's two copies hold 3 and 9. Their sum is 12, and you must divide that by 4, and not by 2.
`g /= 4` changes a tensor in place, and `g = g / 4` does not.

### Why the answer works

The all-to-all's backward pass has already added up the gradients of one EP group. The sum over the DP group adds the other EP groups, so the total holds every rank's loss. Dividing by the world size turns that total into the mean.
"""

# %% [markdown]
r"""
## 6. Who sends what to whom

Under data parallelism, every rank had the same amount of work. Under expert parallelism, the router decides how much work each rank gets. The next cell runs four ranks with two experts each.
In the first run the tokens spread evenly. In the second, most of them choose expert 0, which is then called a *hot* expert.

> **Predict.** In the second run, ranks 1 to 3 have very little to compute. Do they finish early?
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
plots.timeline(recording.within("step"), "One layer, with a hot expert")

# %% [markdown]
r"""
They do not. They need their results from rank 0, so they wait until rank 0 has done its work. They wait in the last all-to-all, which brings the results back. A step takes as long as its *busiest* rank.

The busiest rank also needs memory for all those tokens. So a run can go well for hours, and then run out of memory on one very uneven batch. In lab 07, an even load was about the model's quality. Under EP it is also about speed and memory.
That is why some systems set a capacity, although it drops tokens.
"""

# %% [markdown]
r"""
### Exercise: a shared batch

Some programs give the *same* batch to every rank of an EP group. (The habit comes from lab 13's tensor parallelism, where it is right.) Different EP groups
still get different batches. The gradients are correct, but some of the work is done more than once. Return the share of all the work that is only a repeat, as a number from 0 to 1.
"""


# %% nbgrader={"solution": true, "grade_id": "wasted_share"}
def wasted_share(world_size, ep_size):
    ### BEGIN SOLUTION
    return 1 - 1 / ep_size
    ### END SOLUTION


# %%
labkit.check("wasted_share", wasted_share)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

How many different batches are there, and how many ranks compute one batch each?

### Hint 2

Inside one EP group, one rank's work is useful, and the other ranks repeat it. Work out the useful share first, and subtract it from 1. Check whether the number of EP groups changes that share.

### Hint 3

Take 8 ranks and an EP size of 4. There are 2 different batches, but 8 batches are computed. So 6 of the 8 are repeats, and the answer is 0.75.

### Why the answer works

Every batch is computed `ep_size` times, and only one of those is needed. That is the same in every EP group, so the world size does not matter.
"""

# %% [markdown]
r"""
Such a run can still report a high number of tokens a second, if it counts every copy of a token. When you measure speed, count each token only once.
"""

# %% [markdown]
r"""
## 7. The whole layer

### Build: an expert-parallel layer

Write an `nn.Module` that does everything in this lab. Every rank creates it from the same whole tensors, which have the shapes of lab 07. `router` is `[experts, hidden]`, `gate_up` is `[experts, 2 * inner, hidden]`, and `down` is `[experts, hidden, inner]`.

- `__init__` stores them as the parameters `self.router`, `self.gate_up` and `self.down`. The last two must hold **only this rank's experts**, in their own memory, and not as views of the whole tensors.
- `forward(x)` takes this rank's tokens, in the shape `[tokens, hidden]`. It returns what the dropless layer of lab 07 would return, with top-`k` routing. Only tokens and counts may be sent, and only inside the EP group.
  Each expert computes on all its own tokens at once, and on no other tokens.
- `finish_backward()` is called after `backward()`. Each rank's loss was the mean over its own tokens, and the ranks had equal numbers of tokens. The method turns the three gradients into those of one process.
  It returns the norm of the *whole* layer's gradient, which is the same number on every rank.

The layer must also work when a rank's experts get no tokens. You can call any of your functions above. One step is new: look at the last row of the picture in section 3. Our answer has about 40 lines.
"""


# %% nbgrader={"solution": true, "grade_id": "expert_parallel_layer"}
class ExpertParallelLayer(nn.Module):
    def __init__(self, router, gate_up, down, k, ep_size):
        super().__init__()
        ### BEGIN SOLUTION
        self.k = k
        self.ep_group, self.dp_group = make_groups(ep_size)
        place = self.ep_group.rank()
        self.router = nn.Parameter(router.detach().clone())
        self.gate_up = nn.Parameter(gate_up.detach().chunk(ep_size)[place].clone())
        self.down = nn.Parameter(down.detach().chunk(ep_size)[place].clone())

    def forward(self, x):
        weights, chosen = (x @ self.router.T).softmax(dim=-1).topk(self.k)
        weights = weights / weights.sum(dim=-1, keepdim=True)
        rows, order, counts = permute(x, chosen, len(self.router))
        rows, received = dispatch(rows, counts, self.ep_group)
        return combine(self.run_own_experts(rows, received), counts, received, order, weights, self.ep_group)

    def run_own_experts(self, rows, received):
        senders, own = received.shape
        expert_of_row = torch.arange(own).repeat(senders).repeat_interleave(received.flatten())
        results = torch.zeros_like(rows)
        for expert in range(own):  # even with no rows, so that backward reaches the all-to-all and every weight
            its = expert_of_row == expert
            gate, up = (rows[its] @ self.gate_up[expert].T).chunk(2, dim=-1)
            results[its] = (F.silu(gate) * up) @ self.down[expert].T
        return results

    def finish_backward(self):
        experts = [self.gate_up.grad, self.down.grad]
        sync_gradients([self.router.grad], experts, self.dp_group)

        # A row of the mesh holds each expert once. The router is on every rank, and must count only once.
        squares = sum(gradient.square().sum() for gradient in experts)
        dist.all_reduce(squares, group=self.ep_group)
        return (squares + self.router.grad.square().sum()).sqrt()
        ### END SOLUTION


# %%
labkit.check("expert_parallel_layer", ExpertParallelLayer)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

The rows arrive sorted by sender first, and only inside each sender's rows by expert. Which tensor tells you the expert of each row? And for the norm: which ranks together hold every expert exactly once?

### Hint 2

`forward` has five steps: route, permute, dispatch, run your own experts, and combine. Use the received counts to give every arrived row the number of its local expert. For each local expert, select its rows, and write its results back to the *same* positions.
Do that even for an expert with no rows. For the norm, first synchronise the gradients. Add up the experts' squares over the EP group, and then add the router's squares once.

### Hint 3

A rank has two experts and two senders, and has received the counts [[1, 2], [3, 0]]. Read row by row, those counts belong to the local experts 0, 1, 0, 1. Repeat each of those numbers by its count, with `repeat_interleave`.
The six rows then belong to the experts [0, 1, 1, 0, 0, 0]. A comparison with 0 gives a mask for the rows of expert 0.

For the norm, suppose that the router's squares add up to 4, and the experts' squares to 2 on one rank of the EP group and to 3 on the other. The norm is the square root of 4 + 2 + 3.

### Why the answer works

The results go back to the positions that their rows arrived in, so `combine` can send them home unchanged. Every expert runs even with zero rows, which keeps the all-to-all in every rank's backward pass.
One EP group holds each expert exactly once, and every rank holds the router, so the router's squares are added after the all-reduce.
"""

# %% [markdown]
r"""
At work, you would use a library for this. transformers can divide a model's experts between the ranks while it loads the model, and it shards the dense weights with FSDP2 at the same time.
The next cell is all the code that you need for that. It also compares the gradient with that of one process.
"""

# %%
import transformers
from transformers import AutoModelForCausalLM, DistributedConfig

labkit.save_tiny_task("task-moe", "tiny-moe")
IDS = torch.randint(512, (2, 4, 16), generator=torch.Generator().manual_seed(0))  # [rank, batch, tokens]


def with_transformers(rank, world_size):
    transformers.logging.disable_progress_bar()
    spread = DistributedConfig(fsdp_size=world_size, ep_size=world_size)
    model = AutoModelForCausalLM.from_pretrained("task-moe/model", distributed_config=spread).train()
    model(IDS[rank], labels=IDS[rank], use_cache=False).loss.backward()
    gradient = model.model.layers[0].mlp.experts.down_proj.grad
    return len(gradient.to_local()), gradient.full_tensor()


held, gradient = labkit.spawn(with_transformers, timeout=300)[0]
model = labkit.tiny_model("tiny-moe")
model(IDS.flatten(0, 1), labels=IDS.flatten(0, 1)).loss.backward()
alone = model.model.layers[0].mlp.experts.down_proj.grad
print(f"rank 0 holds {held} of 8 experts, and their gradient is {(gradient - alone).norm() / alone.norm():.0e} off one process's")

# %% [markdown]
r"""
## 8. A whole run

`labkit.expert_sft` is a training script for Mixtral and Qwen3-MoE, and it is built from the same parts that you have written. We train a tiny Mixtral on the 2 × 2 mesh. We also train it in one process, with
transformers' own experts. Section 5 showed that the loss can hide a wrong gradient, so we compare the gradient's norm as well as the loss.
"""

# %%
configs.write("configs/lab08", processes=4, device=lab.device_for(4))
RUNS = os.environ["RUNS"] = f"runs/lab08-{uuid.uuid4().hex[:6]}"

# %% language="bash"
# set -e -o pipefail
# COMMON="--model tiny-mixtral --precision fp32 --max-steps 20 --resume"
# python -m labkit.expert_sft $COMMON --experts hf --batch 8 --output-dir "$RUNS/one" | grep -E 'DP |finished'
# accelerate launch --config_file configs/lab08/ddp.yaml -m labkit.expert_sft \
#     $COMMON --ep-size 2 --batch 2 --output-dir "$RUNS/ep" | grep -E 'DP |finished'

# %%
one, ep = (labkit.read_report(f"{RUNS}/{name}") for name in ["one", "ep"])
print(f"Each rank holds {ep['ranks'][0]['local_params']:,} of {ep['total_params']:,} parameters, and read only those from the files.")
gaps = {name: (torch.tensor(ep[name]) - torch.tensor(one[name])).abs().max().item() for name in ["losses", "grad_norms"]}
gaps["control: one step out of phase"] = (torch.tensor(ep["losses"][1:]) - torch.tensor(one["losses"][:-1])).abs().max().item()
plots.differences(gaps, tolerance=1e-4, title="DP 2 x EP 2, over 20 steps")

# %% [markdown]
r"""
## On GPUs

Each MoE layer makes two all-to-alls of tokens in the forward pass, and two in the backward pass. FSDP can gather the next layer's weights early, but tokens cannot be sent before the previous block has computed them.
So the GPU waits during every one of these all-to-alls. For that reason, keep each EP group inside one node, where the links are fast.

Mixtral-8x7B has 47 billion parameters. With one expert on each of eight cards, each card holds 7.2 billion parameters, including the dense ones. At 16 bytes each, they need 116 GB.
Benchmarks often make that fit into 80 GB by keeping *everything* in bf16, with no fp32 master weights.

> **Predict.** In lab 03 you saw that bf16 rounds small updates away. With a learning rate of 0.00002, what share of the experts' weights will not have moved at all after 20 steps?
"""

# %%
stuck = {}
for dtype in [torch.float32, torch.bfloat16]:
    model = labkit.tiny_model("tiny-mixtral", experts_implementation="eager").to(dtype)
    weight = model.model.layers[0].mlp.experts.down_proj
    start, optimizer = weight.detach().clone(), torch.optim.AdamW(model.parameters(), lr=2e-5, weight_decay=0)
    for _ in range(20):
        model(IDS[0], labels=IDS[0]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    stuck[f"weights in {dtype}"] = 100 * (weight == start).float().mean().item()
plots.bars(stuck, title="Weights that 20 steps have not moved", xlabel="%", digits=0)

# %% [markdown]
r"""
In bf16, most of the weights have not moved. Only the weights that are very close to zero can still change, because there the bf16 values lie closer together. The loss still falls a little, so the problem is easy to miss.

The option `--precision bf16` of `labkit.expert_sft` keeps no master weights. (The option `--bf16` of your script in lab 05 did keep them.) So use it only to measure speed.
To train, use the default, `--precision mixed`. That has fp32 master weights, and so it needs larger cards:
"""

# %%
lab.at_scale("cluster", "Mixtral-8x7B", gpus=8, gpu="B200", ep_size=8, precision="mixed", optimizer="adamw-fused")

# %% language="bash"
# eval "$LAUNCH"

# %% [markdown]
r"""
If your cards have only 80 GB, train adapters instead. According to the planner, the `moe-lora` method of lab 07 fits this model on two such cards.
"""

# %% [markdown]
r"""
## Review

Answer in a few sentences, or with a short calculation. Double-click the cell below each question to write in it.

**1.** A model has 32 MoE layers, a hidden size of 4,096 and $k = 2$, and it computes in bf16. There are 8 GPUs with 8,192 tokens each, and the EP size is 8. The router spreads the tokens evenly.
How many bytes of tokens does one GPU send in one forward and backward pass?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_ep_traffic"}
r"""
### BEGIN SOLUTION
One all-to-all carries 8,192 × 2 × 4,096 × 2 bytes = 134 MB, and 7/8 of that leaves the GPU: 117 MB. There are four in each of 32 layers, so 15 GB. The dense weights' all-reduce comes on top. The experts' gradients need none, since each expert has only one copy.
### END SOLUTION
"""

# %% [markdown]
r"""
**2.** A script has 16 ranks and an EP size of 8. It averages each expert's gradient over its DP group. By what factor is that gradient wrong? Why might the loss curve look normal? Which test would show the fault?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_ep_scale"}
r"""
### BEGIN SOLUTION
It is 8 times too large: the sum holds 16 ranks' losses, and is divided by 2. Adam divides the factor out again, so the curve differs only through clipping and its `eps`. Compare the gradients, or their norm, with one process's on the same global batch.
### END SOLUTION
"""

# %% [markdown]
r"""
**3.** You have 16 GPUs on two nodes, and a model with 64 experts. What do you gain with an EP size of 16 instead of 8, and what does it cost? For each of the two sizes, which traffic goes between the nodes?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_ep_size"}
r"""
### BEGIN SOLUTION
With 16, each GPU holds 4 experts instead of 8, which halves their memory, and their gradients need no all-reduce. But half of every all-to-all crosses the slow links, four times in each layer, and the computation waits for it. With 8, tokens stay inside a node. The experts' gradients cross instead, once in a step however many micro-batches it has. The dense gradients cross in both cases.
### END SOLUTION
"""

# %% [markdown]
r"""
## Remember

- An expert-parallel layer sorts its tokens by expert, exchanges the counts, sends the tokens, runs the experts, sends the results back, and adds them up with the router's weights.
- Dense gradients are averaged over all the ranks. The experts' gradients are added up over their DP group, and then divided by the *world size*.
- The loss does not show a gradient of the wrong size, so compare the gradients themselves.
- Every rank waits for the busiest rank. So one hot expert slows down the whole group.

## Read more

- Lepikhin et al., [GShard](https://arxiv.org/abs/2006.16668), 2020.
- Gale et al., [MegaBlocks](https://arxiv.org/abs/2211.15841), 2022: experts with uneven loads, and no dropped tokens.
"""

# %% [markdown]
r"""
## Hand in

Save the notebook, and run `!labkit grade 08_expert_parallel.ipynb` in a new cell. It checks the saved file as your instructor
will, on new inputs. Then hand in that one file.

Next: [Lab 09 · Transformer Engine and FP8](09_transformer_engine_fp8.ipynb).
"""
