# %% [markdown]
r"""
# Lab 08 · Expert parallel

**Experts are large and tokens are small. Why not move the tokens?**

In **expert parallelism** (EP), each rank keeps a few experts for good, and tokens travel to them and back. For the first time, ranks will hold *different* parts of the model and compute with only those. You will build that
journey, and prove that it trains the model that one process would.

*You need:* lab 01's all-to-all, and labs 02 and 07. *It takes:* 4 hours, 1 minute of them computing.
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

Take one layer of Mixtral-8x7B, in bf16. Its eight experts have 1.4 billion parameters. Under FSDP, a GPU gathers them for forward, gathers them again for backward, and reduce-scatters their gradients:
three times 2.8 GB, however few tokens it has.

A token is 4,096 values, or 8 kB. It goes to $k = 2$ experts and comes back, and in backward its gradient makes the same two trips: 4 × 2 × 8 kB.

> **Predict.** How many tokens must a GPU have before it is cheaper to move the weights? And in Qwen3-30B-A3B, whose experts are small and whose tokens each go to 8 of them?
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
A fine-tune has a few thousand tokens on each GPU, so the tokens win, and by most where the experts are large.
"""

# %% [markdown]
r"""
## 2. Two kinds of neighbour

Say that we have 4 ranks and 8 experts, and spread the experts over 2 ranks. That is an **EP size** of 2, and it leaves two copies
of every expert. The ranks form a mesh:

![Four ranks in two rows. In each row, the left rank holds experts 0 to 3 and the right one 4 to 7, and they swap tokens. Each column holds the same experts, and is a DP group.](figures/mesh.png)

The rest of the model, the **dense** weights, is whole on every rank, and every rank has its own batch. So attention runs as plain data parallelism, and only the MoE layers involve the neighbours. Tokens make the frequent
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
Inside a group, the ranks are numbered from 0 again: `group.rank()` is your place in it, and `group.size()` its length.
"""

# %% [markdown]
r"""
### Exercise: the mesh's groups

A row of the mesh is an **EP group**, whose ranks swap tokens. A column is a **DP group** (data parallel), whose ranks hold the same experts. Return this rank's EP group and its DP group, made with `dist.new_group`. `ep_size` divides the world size.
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
## 3. Out

Here is the whole journey out, for two ranks and tokens that each choose one expert. It is called **dispatch**.

![Each of two ranks sorts its four tokens by expert. An all-to-all sends those for experts 0 and 1 to rank 0, and the rest to rank 1. There they arrive grouped by sender, and are sorted by expert again.](figures/dispatch.png)

With $k$ choices, each token needs $k$ copies. An all-to-all sends *consecutive* rows to each rank, so we sort the copies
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

`x` is `[tokens, hidden]` and `chosen` is `[tokens, k]`. Return three things: the sorted rows, `[tokens * k, hidden]`, through which the gradient must reach `x`; the `order`, as above, which you will
need on the way back; and a tensor with the number of rows for each of the `experts`.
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
Unlike lab 01's, this all-to-all has pieces of unequal sizes, and it sits in the *middle* of the model, so gradients must flow back through it. Autograd knows nothing of messages, so we tell it. A row that went from rank 0 to rank 1
gets its gradient on rank 1, and that must go home. So the backward pass of an all-to-all is the same all-to-all in reverse:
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
That has a consequence. `backward()` now holds collectives, and autograd runs only the parts that the loss depends on. If a rank gets no tokens and takes a short cut round the all-to-all, it will skip it in backward too, and the others will wait for ever.
"""

# %% [markdown]
r"""
### Exercise: dispatch

A rank cannot know how many rows will come until it is told. So first swap the `counts`, with a plain
`dist.all_to_all_single(output, counts, group=group)`. Then send the rows, each once, so that gradients can flow back. The counts are for each *expert*, and
`all_to_all` wants a list with one number for each *rank* of the `group`: the sum over that rank's experts.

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
## 4. And back

The way home is called **combine**. No counts need to be swapped this time, since everyone sends back exactly what it got. The router's weights never left home, so that is where they are applied.
"""

# %% [markdown]
r"""
### Exercise: combine

The experts have run, and `results` has one row for each row that arrived, in the same order. Send them home. There they are in your
sorted order again: multiply each by its router weight, and add up each token's $k$ rows.
`results.new_zeros(tokens, hidden).index_add(0, index, rows)` adds row $i$ to place `index[i]`, and keeps the type of `results`.

`counts`, `received` and `order` are as before, and `weights` is `[tokens, k]`. Return `[tokens, hidden]`, with gradients for both `results` and `weights`.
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
## 5. Averaging the gradients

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
The expert's gradient is exactly `ep_size` times too large. To see why, let $g_r$ be the gradient that rank $r$'s loss has for one expert. One process would get the mean of all four.

![The losses of ranks 0 and 1 both send gradients to the copy of expert 0 on rank 0, and those of ranks 2 and 3 to its copy on rank 2. Summed over those two copies, the gradient holds four ranks' losses.](figures/gradients.png)

The expert served tokens from its whole row, so backward has already *summed* that row's gradients into it, through the all-to-all. Averaging over the DP group then divides by its own ranks, though the sum holds the losses of all the ranks.

Adam would hide this almost entirely, until clipping, which looks at all gradients together, shrinks the dense ones too.
"""

# %% [markdown]
r"""
### Exercise: synchronise

`dense` and `experts` are lists of gradients, as backward left them, from each rank's own mean loss. All ranks have the same number of tokens. Change them in place into one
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
## 6. Who sends what to whom

Under data parallelism every rank had the same amount of work. Now the router decides. Here are four ranks with two experts each. First the tokens spread evenly, and then most of them want expert 0.

> **Predict.** Ranks 1 to 3 then have very little to compute. Do they finish early?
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
No rank can finish the second all-to-all until rank 0 has done its work. A step takes as long as its *busiest* rank, and that rank
also needs the memory for all those tokens. A run can go well for hours, and then run out of memory on one lopsided batch. So under EP, lab 07's balance is a matter of speed as well as quality, and you can see why a capacity is tempting.
"""

# %% [markdown]
r"""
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
"""

# %% [markdown]
r"""
## 7. The whole layer

### Build: an expert-parallel layer

Write an `nn.Module` that does all of it. Every rank makes one from the same whole tensors, shaped as in lab 07: `router` is `[experts, hidden]`, `gate_up` is `[experts, 2 * inner, hidden]`, and `down` is `[experts, hidden, inner]`.
It keeps them as the parameters `self.router`, `self.gate_up` and `self.down`, but of the last two **only this rank's experts**, in memory of their own.

- `forward(x)` takes this rank's tokens, `[tokens, hidden]`, and returns what lab 07's dropless layer would. Only tokens and counts travel, and only within the EP group. Each expert works on all its own tokens at once, and on no others.
- `finish_backward()` runs after `backward()` on each rank's own mean loss, over equal numbers of tokens. It turns the three gradients into one process's, and returns the norm of the *whole* layer's gradient, the same on every rank.

It must survive a rank whose experts get no tokens. Use any of your functions above. The part that you have not met is the last row of the picture in section 3. Ours has about 40 lines.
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

# %% [markdown]
r"""
At work you would ask a library. transformers spreads a model's experts as it loads it, and shards the dense weights with FSDP2 on the way. Here is all of it, held against one process:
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

`labkit.expert_sft` is a training script built from the parts that you wrote, for Mixtral and Qwen3-MoE. We train a tiny Mixtral on the 2 × 2 mesh, and in one process with
transformers' own experts. This time we compare the gradient's norm as well as the loss.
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

Beside the small swap of counts, each layer makes two all-to-alls going forward and two going back. FSDP could fetch the next layer early, but tokens cannot be sent before they exist, so the next computation must wait for each.
Keep an EP group inside one node.

Mixtral-8x7B has 47 billion parameters. With one expert on each of eight cards, a card holds 7.2 billion, or 116 GB at 16 bytes each. Benchmarks often squeeze that into 80 GB by keeping *everything* in bf16, with no master weights.

> **Predict.** Lab 03 warned against that. At a fine-tuning rate of 0.00002, what share of the experts' weights does not move at all in 20 steps?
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
Only the smallest weights can still learn, and the loss falls just enough to hide it. So `--precision bf16`, which unlike lab 05's `--bf16` keeps no master weights, is for measuring speed. To train, keep the default, `--precision mixed`, which has fp32 master weights, and pay for the larger cards:
"""

# %%
lab.at_scale("cluster", "Mixtral-8x7B", gpus=8, gpu="B200", ep_size=8, precision="mixed", optimizer="adamw-fused")

# %% language="bash"
# eval "$LAUNCH"

# %% [markdown]
r"""
On cards of 80 GB, train adapters instead: by the planner, lab 07's recipe fits this model on two of them.
"""

# %% [markdown]
r"""
## Review

Answer in a few sentences, or with a short calculation. Double-click the cell below each question to write in it.

**1.** A model has 32 MoE layers, a hidden size of 4,096 and $k = 2$, and computes in bf16. Each of 8 GPUs has 8,192 tokens, and the EP size is 8. With an even router, how many bytes does a GPU send in one forward and backward pass?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_ep_traffic"}
r"""
### BEGIN SOLUTION
One all-to-all carries 8,192 × 2 × 4,096 × 2 bytes = 134 MB, and 7/8 of that leaves the GPU: 117 MB. There are four in each of 32 layers, so 15 GB. The dense weights' all-reduce comes on top. The experts' gradients need none, since each expert has only one copy.
### END SOLUTION
"""

# %% [markdown]
r"""
**2.** With 16 ranks and an EP size of 8, a script averages each expert's gradient over its DP group. By what factor is it wrong? Why might the loss curve look fine, and what test would show the fault?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_ep_scale"}
r"""
### BEGIN SOLUTION
It is 8 times too large: the sum holds 16 ranks' losses, and is divided by 2. Adam divides the factor out again, so the curve differs only through clipping and its `eps`. Compare the gradients, or their norm, with one process's on the same global batch.
### END SOLUTION
"""

# %% [markdown]
r"""
**3.** You have 16 GPUs on two nodes, and a model with 64 experts. What would an EP size of 16 gain over one of 8, and what would it cost? Which traffic crosses between the nodes in each case?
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

- Sort, swap the counts, send, compute, send back, weigh and add.
- Dense gradients are averaged over all ranks. Experts' gradients are summed over their DP group, and divided by the *world size*.
- The loss cannot see a gradient of the wrong size. Compare gradients.
- The busiest rank sets the pace, so one popular expert slows them all.

## Read more

- Lepikhin et al., [GShard](https://arxiv.org/abs/2006.16668), 2020.
- Gale et al., [MegaBlocks](https://arxiv.org/abs/2211.15841), 2022: experts of unequal load, with no token dropped.
"""

# %% [markdown]
r"""
## Hand in

Save the notebook, and run `!labkit grade 08_expert_parallel.ipynb` in a new cell. It checks the saved file as your instructor
will, on new inputs. Then hand in that one file.

Next: [Lab 09 · Transformer Engine and FP8](09_transformer_engine_fp8.ipynb).
"""
