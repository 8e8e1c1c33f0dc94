# %% [markdown]
r"""
# Lab 14 · Pipeline parallel

**The model needs several nodes, and the network between them is slow. What is the least that could cross it?**

In **pipeline parallelism** (PP), each rank keeps a run of whole layers, and hands its output to the next. Almost nothing is sent. The price is that ranks wait for each other, and this lab is about
arranging their work so that they wait little.

*You need:* lab 01's send and receive, and labs 02, 12 and 13. *It takes:* 5 hours, 2 minutes of them computing.
"""

# %% tags=["parameters"]
TIER = "cpu"

# %% tags=["setup"]
import copy
import json
import os
import time
import uuid

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining

import labkit
from labkit import plots

lab = labkit.start(TIER)

# %% [markdown]
r"""
## 1. What must cross the network?

Llama-3.1-70B needs 1.1 TB for its model states alone, so with room for activations, four nodes of H100s. Lab 13 kept TP inside a node. Between the nodes, FSDP gathers all the weights twice for every batch, and lab 12 found that this hides only behind $C/W$ tokens on each GPU.

But cut the model between two layers, and all that crosses the cut is the residual stream: $h$ values for each token in forward, and their gradients in backward. Each run of layers is a **stage**, which has nothing to do with ZeRO's stages. With $p$ stages that share $L$ layers of $P$ weights, in bf16:

$$\frac{\text{time sending}}{\text{time computing}} = \frac{2 \cdot 2h \,/\, W}{6P\,(L/p) \,/\, C} = \frac{2\,p\,h}{3PL} \cdot \frac{C}{W}$$

For this model in 8 stages, with 100 Gb/s for each GPU, where $C/W$ is 40,000, that is 2.6%. The chart below is less hopeful. There, eight GPUs share one link, and each message between stages has a fixed cost, taken from measured runs.

> **Predict.** Both layouts below take 128 sequences in a step, on 32 GPUs. On which networks does the pipeline win?
"""

# %%
networks = [25, 50, 100, 200, 400, 800, 1600, 3200]
layouts = {
    "FSDP over all 32": {"strategy": "fsdp2", "grad_accum": 4},
    "8 stages, each at TP 4": {"tp_size": 4, "sequence_parallel": True, "pp_size": 8, "grad_accum": 128},
}
common = {"gpus": 32, "gpu": "H100", "seq_len": 4096}
curves = {
    name: [100 * labkit.plan("Llama-3.1-70B", network_gbps=gbps, **common, **options).mfu for gbps in networks]
    for name, options in layouts.items()
}
plots.lines(
    curves,
    x=networks,
    log="x",
    title="Estimated: a pipeline hardly needs the network",
    xlabel="a node's network, Gb/s",
    ylabel="MFU, %",
)

# %% [markdown]
r"""
On a fast network, FSDP is both simpler and faster. A pipeline is for slow networks, and for more GPUs than the batch can feed.

## 2. Cut the model

![Three ranks each hold a stage. The first has the embedding and some layers, the second only layers, and the last has layers and the head. Activations go to the right, and their gradients come back to the left. Each rank has an autograd graph of its own.](figures/stages.png)

A transformers model is an embedding, a list of layers, a norm and a head. A stage takes its part of those. `depths` says how many layers each stage has.
"""


# %% tags=["setup"]
class Stage(nn.Module):
    def __init__(self, model, depths, number):
        super().__init__()
        decoder, first = model.model, sum(depths[:number])
        self.embedding = decoder.embed_tokens if number == 0 else nn.Identity()
        self.layers = decoder.layers[first : first + depths[number]]
        self.head = nn.Sequential(decoder.norm, model.lm_head) if number == len(depths) - 1 else nn.Identity()
        self.rotary = decoder.rotary_emb  # it has no weights, so each stage works out the positions for itself

    def forward(self, x):
        x = self.embedding(x)  # [batch, tokens, hidden]
        positions = self.rotary(x, torch.arange(x.shape[1], device=x.device)[None])
        for layer in self.layers:
            x = layer(x, position_embeddings=positions)  # with no mask, attention is causal
        return self.head(x)


# %%
model = labkit.tiny_model("tiny", num_hidden_layers=8)
IDS = torch.randint(1, 512, (8, 32), generator=torch.Generator().manual_seed(0))
front, back = Stage(model, [4, 4], 0), Stage(model, [4, 4], 1)
print("The two stages give the model's logits:", torch.allclose(back(front(IDS)), model(IDS).logits, atol=1e-5))

# %% [markdown]
r"""
A message carries values, and no history. So the tensor that arrives starts a new graph, and `backward()` stops there. We join the graphs by hand. Here it is in one process, with `detach` in the place of the message:
"""

# %%
sent = front(IDS)
arrived = sent.detach().requires_grad_()  # so that backward leaves a gradient in it
back(arrived).square().mean().backward()
print("after the last stage's backward, the embedding has a gradient:", front.embedding.weight.grad is not None)
sent.backward(arrived.grad)  # go on from here, with this as the gradient of `sent`
print("and after the first stage's:                                  ", front.embedding.weight.grad is not None)
model.zero_grad()

# %% [markdown]
r"""
### Exercise: one batch, there and back

Each rank has one `stage`, in order, and there are at least two. Do one forward and one backward pass, so that each stage's weights get one process's gradients. Use `dist.send(tensor, to)` and `dist.recv(buffer, source)`, between neighbours only.

`x` is the model's input, and is `None` except on the first rank. `loss_of(output)` turns the last stage's output into the loss. `empty()` makes a buffer that suits what passes between stages, in either direction. Return nothing.
"""


# %% nbgrader={"solution": true, "grade_id": "one_batch"}
def one_batch(stage, x, loss_of, empty):
    rank, last = dist.get_rank(), dist.get_world_size() - 1
    ### BEGIN SOLUTION
    if rank > 0:
        x = empty()
        dist.recv(x, rank - 1)
        x.requires_grad_()
    y = stage(x)
    if rank == last:
        loss_of(y).backward()
    else:
        dist.send(y.detach(), rank + 1)
        gradient = empty()
        dist.recv(gradient, rank + 1)
        y.backward(gradient)
    if rank > 0:
        dist.send(x.grad, rank - 1)
    ### END SOLUTION


# %%
labkit.check("one_batch", one_batch)

# %% [markdown]
r"""
## 3. The bubble

Now watch four ranks do that. A laptop has too few cores for four to compute at once, so these stages *sleep* instead: 50 ms for forward, and 100 for backward. The processes, the messages and the waiting are real.
PyTorch's own pipeline runs them, and section 8 comes back to it.

> **Predict.** For what share of the time is a rank at work?
"""


# %%
class Sleep(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, seconds):
        ctx.seconds = seconds
        with labkit.span("F"):
            time.sleep(seconds)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        with labkit.span("B"):
            time.sleep(2 * ctx.seconds)
        return gradient, None


class Sleeper(nn.Linear):
    def __init__(self, seconds=0.05):
        super().__init__(4, 4)
        self.seconds = seconds

    def forward(self, x):
        return Sleep.apply(super().forward(x), self.seconds)


def with_sleepers(rank, world_size, schedule_class, micro_batches, chunks=1):
    numbers = range(rank, chunks * world_size, world_size)
    stages = [
        pipelining.PipelineStage(Sleeper(0.05 / chunks), number, chunks * world_size, torch.device("cpu"))
        for number in numbers
    ]
    schedule = schedule_class(stages if chunks > 1 else stages[0], micro_batches, loss_fn=F.mse_loss)
    x = torch.ones(micro_batches, 4)
    for name in ("warm-up", "step"):
        dist.barrier()
        with labkit.span(name):
            schedule.step(*([x] if rank == 0 else []), target=x)


def watch(function, *args, numbered=True):
    """For each of four ranks, the name, start and end of each piece of its work, in milliseconds."""
    with labkit.record() as recording:
        labkit.spawn(function, *args, world_size=4, timeout=300)
    spans = recording.within("step").spans
    origin = min(span.start for span in spans)
    rows = [[] for _ in range(4)]
    for span in spans:
        number = sum(name[0] == span.name for name, _, _ in rows[span.rank]) if numbered else ""
        rows[span.rank].append((f"{span.name}{number}", 1000 * (span.start - origin), 1000 * (span.end - origin)))
    return rows


def idle_share(rows):
    busy = sum(end - start for row in rows for _, start, end in row)
    return 1 - busy / (len(rows) * max(row[-1][2] for row in rows))


rows = watch(with_sleepers, pipelining.ScheduleGPipe, 1)
plots.schedule(rows, title=f"One batch: the ranks idle for {idle_share(rows):.0%} of the time")

# %% [markdown]
r"""
Four GPUs have the speed of one. The white is called the **bubble**.

A factory would start on the second car while the first is being painted. So cut the step's rows into $m$ **micro-batches**, each of which is lab 00's `batch`, and let their gradients add up, as in lab 02's accumulation. The simplest order is **GPipe**'s: all the forwards, and then all the backwards.

### Exercise: GPipe

`inputs` is a list with an entry for each micro-batch, which is `None` except on the first rank. `loss_of(i, output)` and `empty(i)` now take the micro-batch's number, and micro-batches can differ in shape. The batch's loss is the *sum* of their losses.
Each rank must finish all its forwards before its first backward, and send each output on before it starts the next forward.
"""


# %% nbgrader={"solution": true, "grade_id": "gpipe"}
def gpipe(stage, inputs, loss_of, empty):
    rank, last = dist.get_rank(), dist.get_world_size() - 1
    ### BEGIN SOLUTION
    waiting = []
    for i, x in enumerate(inputs):
        if rank > 0:
            x = empty(i)
            dist.recv(x, rank - 1)
            x.requires_grad_()
        y = stage(x)
        if rank < last:
            dist.send(y.detach(), rank + 1)
        waiting.append((x, y))

    for i, (x, y) in enumerate(waiting):
        if rank == last:
            loss_of(i, y).backward()
        else:
            gradient = empty(i)
            dist.recv(gradient, rank + 1)
            y.backward(gradient)
        if rank > 0:
            dist.send(x.grad, rank - 1)
    ### END SOLUTION


# %%
labkit.check("gpipe", gpipe)

# %%
rows = watch(with_sleepers, pipelining.ScheduleGPipe, 8)
plots.schedule(rows, title=f"GPipe with 8 micro-batches: idle for {idle_share(rows):.0%}")

# %% [markdown]
r"""
Count the slots in the picture. The last stage waits for $p - 1$ forwards before it can start, and the first stage likewise waits for $p - 1$ backwards. So a step has $m + p - 1$ slots of each kind, and a rank works in $m$ of them:

$$\text{bubble} = \frac{p - 1}{m + p - 1}$$

Eight stages and 32 micro-batches idle for 7/39, or 18%. (Megatron's papers divide by the working time, and write $(p-1)/m$.) That is for equal stages. Real ones differ, and then the micro-batches queue up before the slowest.

### Exercise: predict the bubble

`stage_seconds` lists the time that one micro-batch takes in each stage, forward and backward together, and backward is everywhere twice as long as forward. Messages take no time. Return the share of all the ranks' time that is idle, in a step of GPipe.
Think of how long the first micro-batch takes to get through, and how soon after it each of the others can follow.
"""


# %% nbgrader={"solution": true, "grade_id": "bubble_share"}
def bubble_share(stage_seconds, micro_batches):
    ### BEGIN SOLUTION
    step = sum(stage_seconds) + (micro_batches - 1) * max(stage_seconds)
    return 1 - micro_batches * sum(stage_seconds) / (len(stage_seconds) * step)
    ### END SOLUTION


# %%
labkit.check("bubble_share", bubble_share)


# %%
def your_gpipe(rank, world_size, seconds, micro_batches):
    dist.barrier()
    with labkit.span("step"):
        gpipe(Sleeper(seconds[rank]), [torch.ones(4)] * micro_batches, lambda i, y: y.sum(), lambda i: torch.empty(4))


if labkit.passed("gpipe") and labkit.passed("bubble_share"):
    trials = {f"equal stages, m = {m}": ([0.05] * 4, m) for m in (1, 4, 12)} | {
        "one twice as slow, m = 12": ([0.05, 0.05, 0.05, 0.1], 12)
    }
    measured = {name: 100 * idle_share(watch(your_gpipe, *trial)) for name, trial in trials.items()}
    predicted = {name: 100 * bubble_share(*trial) for name, trial in trials.items()}
    display(
        plots.bars(
            measured,
            marks=predicted,
            marks_label="your formula",
            title="Your GPipe on four ranks",
            xlabel="idle, % of the time",
            digits=0,
        )
    )

# %% [markdown]
r"""
Messages and Python take a little time too, so the bars pass the marks, and by more on a busy machine.

## 4. One forward, one backward

So we want many micro-batches. But each forward leaves activations behind until its backward, and GPipe holds all $m$ at once.

The cure is to start the backwards as soon as possible. In **1F1B**, a stage first does a few *warm-up* forwards, just enough to fill the stages after it. Then it alternates: one forward, one backward. At the end it does the backwards that are left.

> **Predict.** Is the bubble smaller than GPipe's? And which rank needs the most memory?
"""

# %%
rows = watch(with_sleepers, pipelining.Schedule1F1B, 8)
plots.schedule(rows, title=f"1F1B with 8 micro-batches: idle for {idle_share(rows):.0%}")


# %%
def activations_held(rank, world_size, schedule_class, model):
    stage = Stage(model, [2, 2, 2, 2], rank)
    schedule = schedule_class(
        pipelining.PipelineStage(stage, rank, world_size, torch.device("cpu")),
        16,
        loss_fn=lambda logits, _: logits.mean(),
    )
    ids = IDS.repeat(8, 1)
    for _ in range(2):  # the first step makes the gradients and the buffers
        with labkit.MemoryTracker() as tracker:
            schedule.step(*([ids] if rank == 0 else []), target=ids, return_outputs=False)
    return tracker.peak / 1e6


schedules = {"GPipe": pipelining.ScheduleGPipe, "1F1B": pipelining.Schedule1F1B}
peaks = {
    name: labkit.spawn(activations_held, schedule, model, world_size=4, timeout=300)
    for name, schedule in schedules.items()
}
plots.bars(
    {f"{name}, rank {rank}": peak for name in peaks for rank, peak in enumerate(peaks[name])},
    title="The real model, with 16 micro-batches",
    xlabel="peak of a step, MB",
)

# %% [markdown]
r"""
The bubble is the same, only moved about. But stage $s$, counted from 0, now holds at most $p - s$ micro-batches, however many there are. So we can afford the large $m$ that makes the bubble small.

Notice what the first stage holds: $p$ micro-batches of $1/p$ of the layers. That is as much as the whole model would hold for one. **A pipeline divides the weights, and not the activations.**

### Exercise: the order of 1F1B

Return one stage's work, in order, as a list of **actions**. `("F", stage, i)` is the forward of micro-batch `i`, and `("B", stage, i)` its backward. Both kinds go through the micro-batches in order, from 0. There can be fewer micro-batches than stages.
"""


# %% nbgrader={"solution": true, "grade_id": "one_f_one_b"}
def one_f_one_b(stage, stages, micro_batches):
    ### BEGIN SOLUTION
    warm_up = min(stages - 1 - stage, micro_batches)
    order = [("F", stage, i) for i in range(warm_up)]
    for i in range(micro_batches):
        if i + warm_up < micro_batches:
            order.append(("F", stage, i + warm_up))
        order.append(("B", stage, i))
    return order
    ### END SOLUTION


# %%
labkit.check("one_f_one_b", one_f_one_b)

# %% [markdown]
r"""
Under GPipe, all messages flowed one way, and then all the other way. Now they cross. Here is the start of 1F1B on two ranks, with the `send` and `recv` that served you so far.

> **Predict.** Where does it stop?
"""


# %%
def crossing(rank, world_size):
    x = torch.zeros(4)
    if rank == 0:
        dist.send(x, 1)  # the output of F0
        dist.send(x, 1)  # the output of F1
        dist.recv(x, 1)  # the gradient for B0
    else:
        dist.recv(x, 0)  # the input of F0
        dist.send(x, 0)  # the gradient from B0
        dist.recv(x, 0)  # the input of F1


try:
    labkit.spawn(crossing)
except labkit.RankError as error:
    print(error)

# %% [markdown]
r"""
`send` returns only once the other rank receives, and each waits for the other to go first. That is a **deadlock**.

![Two ranks each stand in a blocking send to the other, and neither reaches its receive. With isend, each starts its send and goes on to the receive, so both messages arrive.](figures/deadlock.png)

`handle = dist.isend(tensor, to)` only *starts* a send. The tensor must stay as it is until you have called `handle.wait()`, and you must call that some time.

### Exercise: run any order

`order` is this rank's list of actions, and the other arguments are as in `gpipe`. Carry them out in just that order, with no deadlock. The orders that you get are sound: all ranks take the micro-batches through forward in one order, and through backward in one order, though neither need start from 0. A rank may run many forwards ahead of the next.
Once a micro-batch's backward is done, its activations must be freed. You may keep the messages until the end.
"""


# %% nbgrader={"solution": true, "grade_id": "run_order"}
def run_order(order, stage, inputs, loss_of, empty):
    rank, last = dist.get_rank(), dist.get_world_size() - 1

    ### BEGIN SOLUTION
    def receive(i, source):
        buffer = empty(i)
        dist.recv(buffer, source)
        return buffer

    waiting, handles = {}, []
    for kind, _, i in order:
        if kind == "F":
            x = inputs[i] if rank == 0 else receive(i, rank - 1).requires_grad_()
            y = stage(x)
            if rank < last:
                handles.append(dist.isend(y.detach(), rank + 1))
            waiting[i] = (x, y if rank < last else loss_of(i, y))
        else:
            x, y = waiting.pop(i)
            y.backward(receive(i, rank + 1) if rank < last else None)
            if rank > 0:
                handles.append(dist.isend(x.grad, rank - 1))
    for handle in handles:
        handle.wait()
    ### END SOLUTION


# %%
labkit.check("run_order", run_order)

# %% [markdown]
r"""
## 5. A simulated clock

A schedule is only a list of actions, so we can try one with no ranks at all. An action starts when its rank is free and what it needs has ended. Read the simulator now, and pass over its `"W"` until section 6.
"""


# %% tags=["setup"]
def simulate(orders, ticks):
    """`orders` has each rank's actions, and `ticks` each stage's time for a forward. Returns rows for `plots.schedule`."""
    ends, rows = {}, [[] for _ in orders]
    while any(len(row) < len(order) for row, order in zip(rows, orders, strict=True)):
        before = len(ends)
        for row, order in zip(rows, orders, strict=True):
            if len(row) == len(order):
                continue
            kind, stage, i = order[len(row)]
            needs = {"F": [("F", stage - 1, i)], "B": [("F", stage, i), ("B", stage + 1, i)], "W": [("B", stage, i)]}[
                kind
            ]
            needs = [need for need in needs if 0 <= need[1] < len(ticks)]
            if all(need in ends for need in needs):
                start = max([row[-1][2] if row else 0] + [ends[need] for need in needs])
                is_whole_backward = kind == "B" and ("W", stage, i) not in order
                ends[kind, stage, i] = start + ticks[stage] * (2 if is_whole_backward else 1)
                row.append((f"{kind}{i}", start, ends[kind, stage, i]))
        if len(ends) == before:
            raise ValueError(
                f"Deadlock: the ranks wait at {[order[len(row) :][:1] for row, order in zip(rows, orders, strict=True)]}"
            )
    return rows


def gpipe_order(stage, micro_batches):
    return [(kind, stage, i) for kind in "FB" for i in range(micro_batches)]


# %% [markdown]
r"""
Llama-3.2-3B has 28 layers, so four stages of seven look fair. But its head has 394 million weights, as many as four layers. The embedding is as large, and takes no time at all.

> **Predict.** How much slower does that one stage make the step?
"""

# %%
for name, ticks in {"7, 7, 7 and 7 layers": [7, 7, 7, 7 + 4], "8, 8, 8 and 4 layers": [8, 8, 8, 4 + 4]}.items():
    rows = simulate([gpipe_order(stage, 8) for stage in range(4)], ticks)
    display(
        plots.schedule(
            rows, title=f"{name}: {rows[0][-1][2]} ticks, idle for {idle_share(rows):.0%}", xlabel="ticks", until=330
        )
    )

# %% [markdown]
r"""
### Exercise: balance the stages

`costs` lists the time, which need not be a whole number, of each piece of a model, in order: the embedding, each layer, and the head. Cut it into `stages` runs of at least one piece each, so that the slowest run is as fast as it can be. Return how many pieces each has.
There can be 130 pieces and 16 stages, so you cannot try every cut.
"""


# %% nbgrader={"solution": true, "grade_id": "balance_stages"}
def balance_stages(costs, stages):
    ### BEGIN SOLUTION
    # For the first `end` pieces in the stages so far: the slowest stage of the best cut, and that cut.
    best = {end: (sum(costs[:end]), [end]) for end in range(1, len(costs) + 1)}
    for count in range(2, stages + 1):
        best = {
            end: min(
                (max(best[cut][0], sum(costs[cut:end])), [*best[cut][1], end - cut]) for cut in range(count - 1, end)
            )
            for end in range(count, len(costs) + 1)
        }
    return best[len(costs)][1]
    ### END SOLUTION


# %%
labkit.check("balance_stages", balance_stages)

# %% [markdown]
r"""
## 6. A smaller bubble

More micro-batches mean a larger batch, and there is a limit to that. At a given $m$, the bubble is the time for one micro-batch to cross the other stages, there and back. Two ideas make that crossing shorter.

![Left: with interleaving, eight small stages go twice round four ranks. Right: a backward pass splits into B, the gradient of the input, which the stage before waits for, and W, the gradient of the weights, which only the optimizer waits for.](figures/two_ideas.png)

**Interleaving** gives each rank $v$ small stages in the place of one large one. The pipeline fills $v$ times as fast, and sends $v$ times as many messages.

**Zero-bubble** schedules use lab 12's two products of backward. The stage before needs only the input's gradient, **B**. The weights' gradient, **W**, can be put off to fill a gap. But a micro-batch's activations are held until its W is done. With twice the memory the bubble can vanish, hence the name. We will use no more memory than 1F1B does.

### Exercise: the schedule puzzle

There are 4 ranks and 8 micro-batches. Return the four ranks' orders, such that `simulate` ends within `budget` ticks.

- Cut the model into 4 stages with a forward of 2 ticks, or into 8 stages with a forward of 1. Stage `s` lives on rank `s % 4`.
- A `"B"` takes twice as long as a forward. If `may_split`, you can list a `("W", stage, i)` somewhere after it, and then each takes as long as a forward.
- **Memory:** no rank may ever hold more than 1F1B's first rank does. That is 4 micro-batches' forwards with 4 stages, or 8 with 8, each held until its backward is wholly done.

| what can reach it | `budget` | `may_split` |
| --- | --- | --- |
| 1F1B | 66 | no |
| interleaving | 57 | no |
| a split backward | 54 | yes |
| both | 51 | yes |

Each rank has 48 ticks of work. Write the orders by a rule, or let a program choose the next action whenever a rank is free. To interleave, send the micro-batches round in groups of four, and let the memory rule set the warm-up: Megatron's own is longer, and holds more.
The cell after the check draws your schedule unless it deadlocks. With 8 stages, each number shows twice in a row, once for each of the rank's stages.
"""


# %% nbgrader={"solution": true, "grade_id": "schedule_puzzle"}
def schedule_puzzle(budget, may_split):
    ### BEGIN SOLUTION
    chunks = 1 if budget in (66, 54) else 2
    orders = []
    for rank in range(4):
        own = [rank + 4 * chunk for chunk in range(chunks)]
        groups = [range(4), range(4, 8)]
        forwards = [("F", stage, i) for group in groups for stage in own for i in group]
        backwards = [(stage, i) for group in groups for stage in reversed(own) for i in group]
        warm_up = 4 * chunks - 1 - rank
        order = forwards[:warm_up]
        for place, backward in enumerate(backwards):
            order += [*forwards[warm_up + place :][:1], ("B", *backward)]
            if may_split and place >= rank:  # a later rank holds fewer forwards, so it can put off more
                order.append(("W", *backwards[place - rank]))
        if may_split:
            order += [("W", *backward) for backward in backwards[len(backwards) - rank :]]
        orders.append(order)
    return orders
    ### END SOLUTION


# %%
labkit.check("schedule_puzzle", schedule_puzzle)

# %%
BUDGET, MAY_SPLIT = 54, True  # choose the case to draw
try:
    orders = schedule_puzzle(BUDGET, MAY_SPLIT)
    stages = len({stage for order in orders for _, stage, _ in order})
    rows = simulate(orders, [8 // stages] * stages)
    display(plots.schedule(rows, title=f"Your schedule: {max(row[-1][2] for row in rows)} ticks", xlabel="ticks"))
except (NotImplementedError, TypeError, ValueError) as error:
    print(f"Nothing to draw. {error}")

# %% [markdown]
r"""
Here is PyTorch's interleaved schedule on the sleeping ranks, with two stages on each. Hold it against the 1F1B of section 4.
"""

# %%
rows = watch(with_sleepers, pipelining.ScheduleInterleaved1F1B, 8, 2, numbered=False)
plots.schedule(rows, title=f"Interleaved 1F1B with 8 micro-batches: idle for {idle_share(rows):.0%}")

# %% [markdown]
r"""
## 7. A whole language model

Two things stand between your pipeline and a real fine-tune.

Many small models **tie** the head to the embedding: one weight, used at both ends. In a pipeline those ends are on different ranks, so each has a copy, and each copy gets only the gradient of its own use.

And micro-batches have different numbers of tokens that carry loss. As in lab 02, a mean of their means is not the mean over the tokens.

> **Predict.** Which of the two mistakes changes the embedding's gradient more?
"""

# %%
tied = labkit.tiny_model("tiny", tie_word_embeddings=True)
LABELS = IDS.where(torch.arange(32) >= torch.arange(1, 32, 4)[:, None], -100)  # from 31 tokens with loss down to 3


def embedding_gradient(model, micro_batches=1):
    model = copy.deepcopy(model)
    for ids, labels in zip(IDS.chunk(micro_batches), LABELS.chunk(micro_batches), strict=True):
        (model(ids, labels=labels).loss / micro_batches).backward()
    return model.model.embed_tokens.weight.grad


two_copies = copy.deepcopy(tied)
two_copies.lm_head.weight = copy.deepcopy(tied.lm_head.weight)
right = embedding_gradient(tied)
wrong = {
    "each end keeps its own gradient": embedding_gradient(two_copies),
    "a mean of 4 micro-batches' means": embedding_gradient(tied, 4),
}
plots.bars(
    {name: 100 * ((gradient - right).norm() / right.norm()).item() for name, gradient in wrong.items()},
    title="The error in the embedding's gradient",
    xlabel="%",
    digits=0,
)

# %% [markdown]
r"""
### Build: a pipelined language model

Every rank makes a `Pipeline` from the same transformers `model`, such as the Qwen3 above, and the same `depths`. There are at least two ranks, and a depth can be 0.

- It keeps only its own stage, and trains the model's own parameters, not copies of them.
- `step(batches)` gets a list of micro-batches, the same on every rank. Each is `(input_ids, labels)`, both `[rows, tokens]`, and they differ in both sizes. As in transformers, the labels are not yet shifted, and -100 carries no loss. A micro-batch may have no loss at all.
- It returns the mean loss over all the batch's tokens, as a number, on every rank. The gradients were empty, and afterwards this stage's are one process's for that loss. If `model.config.tie_word_embeddings` is set, that holds at both ends.
- A rank never holds more micro-batches than under 1F1B, and never fewer, so that the pipeline stays full. The tied weight's gradient travels once in a step, and only between the two ends.

Use any of your functions above. `model.config.hidden_size` and `model.dtype` describe what passes between the stages. Ours has about 30 lines.
"""


# %% nbgrader={"solution": true, "grade_id": "pipelined_model"}
class Pipeline:
    def __init__(self, model, depths):
        ### BEGIN SOLUTION
        self.rank, self.stages = dist.get_rank(), dist.get_world_size()
        self.stage = Stage(model, depths, self.rank)
        self.hidden, self.dtype = model.config.hidden_size, model.dtype
        self.ends = dist.new_group([0, self.stages - 1])  # every rank must help to make it
        is_an_end = self.rank in (0, self.stages - 1)
        self.tied = model.lm_head.weight if model.config.tie_word_embeddings and is_an_end else None

    def step(self, batches):
        count = sum((labels[:, 1:] != -100).sum() for _, labels in batches)
        total = torch.zeros((), dtype=self.dtype)

        def loss_of(i, logits):
            loss = (
                F.cross_entropy(logits[:, :-1].flatten(0, 1), batches[i][1][:, 1:].flatten(), reduction="sum") / count
            )
            total.add_(loss.detach())
            return loss

        def empty(i):
            return torch.empty(*batches[i][0].shape, self.hidden, dtype=self.dtype)

        order = one_f_one_b(self.rank, self.stages, len(batches))
        run_order(order, self.stage, [ids for ids, _ in batches], loss_of, empty)
        if self.tied is not None:
            dist.all_reduce(self.tied.grad, group=self.ends)
        dist.broadcast(total, self.stages - 1)
        return total.item()
        ### END SOLUTION


# %%
labkit.check("pipelined_model", Pipeline)

# %% [markdown]
r"""
## 8. With PyTorch's pipelining

`torch.distributed.pipelining` has the same two parts as your code. A `PipelineStage` wraps a module, and owns the buffers and the messages. A schedule is an order. `step` takes the whole batch on the first rank
and the targets on the last, and cuts both into micro-batches itself.

By default it divides the gradients by the number of micro-batches, which is the mean of means. We turn that off, and divide by the tokens ourselves. Here are four of its schedules on the model of section 2, with the default as the control:
"""

# %%
TARGETS = F.pad(LABELS[:, 1:], (0, 1), value=-100)  # shifted


def with_library(rank, world_size, model, schedule_class, chunks=1, by_tokens=True):
    def loss_fn(logits, targets):
        summed = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
        return summed / ((TARGETS if by_tokens else targets) != -100).sum()

    count = chunks * world_size
    modules = {number: Stage(model, [8 // count] * count, number) for number in range(rank, count, world_size)}
    stages = [
        pipelining.PipelineStage(module, number, count, torch.device("cpu")) for number, module in modules.items()
    ]
    schedule = schedule_class(stages if chunks > 1 else stages[0], 4, loss_fn=loss_fn, scale_grads=not by_tokens)
    schedule.step(*([IDS] if rank == 0 else []), target=TARGETS)
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


runs = {
    "GPipe": (pipelining.ScheduleGPipe,),
    "1F1B": (pipelining.Schedule1F1B,),
    "interleaved 1F1B": (pipelining.ScheduleInterleaved1F1B, 2),
    "interleaved zero bubble": (pipelining.ScheduleInterleavedZeroBubble, 2),
    "control: a mean of means": (pipelining.Schedule1F1B, 1, False),
}
alone = copy.deepcopy(model)
alone(IDS, labels=LABELS).loss.backward()
gaps = {}
for name, options in runs.items():
    first, second = labkit.spawn(with_library, model, *options, timeout=300)
    gaps[name] = max(
        (((first | second)[key] - p.grad).norm() / p.grad.norm()).item() for key, p in alone.named_parameters()
    )
plots.differences(gaps, tolerance=1e-5, title="The worst gradient of a Qwen3 in a pipeline")

# %% [markdown]
r"""
A whole script needs two things more. Clipping takes the norm of *all* the stages' gradients, with a tied weight counted once. And no rank has the whole model, so saving must collect it. The library wants all micro-batches in one shape, so the rows are padded.
"""

# %%
# %%writefile train_pipeline.py
"""torchrun --nproc-per-node 2 train_pipeline.py --model DIR --data tokens.pt --out DIR --depths 3 1"""

import argparse
import json
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from transformers import AutoModelForCausalLM


class Stage(nn.Module):
    def __init__(self, model, depths, number):
        super().__init__()
        decoder, first = model.model, sum(depths[:number])
        self.embedding = decoder.embed_tokens if number == 0 else nn.Identity()
        self.layers = decoder.layers[first : first + depths[number]]
        self.head = nn.Sequential(decoder.norm, model.lm_head) if number == len(depths) - 1 else nn.Identity()
        self.rotary = decoder.rotary_emb

    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16, enabled=x.is_cuda):
            x = self.embedding(x)
            positions = self.rotary(x, torch.arange(x.shape[1], device=x.device)[None])
            for layer in self.layers:
                x = layer(x, position_embeddings=positions)
            return self.head(x)


def clip(stage, counted_elsewhere, max_norm):
    squares = sum(p.grad.square().sum() for p in stage.parameters() if p is not counted_elsewhere)
    dist.all_reduce(squares)
    nn.utils.clip_grads_with_norm_(stage.parameters(), max_norm, squares.sqrt())
    return squares.sqrt().item()


def save(model, stage, folder):
    """Rank 0 has read the whole model, and puts each stage's trained weights into it."""
    own = set(stage.parameters())
    parts = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
    dist.gather_object({name: p.detach().cpu() for name, p in model.named_parameters() if p in own}, parts)
    if dist.get_rank() == 0:
        for part in parts:
            model.load_state_dict(part, strict=False)
        model.cpu().save_pretrained(folder)


def main():
    parser = argparse.ArgumentParser()
    for name in ("model", "data", "out"):
        parser.add_argument(f"--{name}", required=True)
    parser.add_argument("--depths", type=int, nargs="+", required=True, help="the layers of each stage")
    for name, default in {"micro-batches": 4, "batch": 8, "steps": 10, "lr": 2e-5}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    args = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, last = dist.get_rank(), dist.get_world_size() - 1
    ends = dist.new_group([0, last])

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, use_kernels=False).train()
    assert len(args.depths) == last + 1 and sum(args.depths) == len(model.model.layers), (
        "--depths must deal out all the layers, to all the ranks"
    )
    stage = Stage(model, args.depths, rank).to(device)
    tied = model.lm_head.weight if model.config.tie_word_embeddings and rank in (0, last) else None
    optimizer = torch.optim.AdamW(stage.parameters(), lr=args.lr)

    def loss_fn(logits, own_targets):
        return (
            F.cross_entropy(logits.flatten(0, 1).float(), own_targets.flatten(), reduction="sum")
            / (targets != -100).sum()
        )

    schedule = Schedule1F1B(
        PipelineStage(stage, rank, last + 1, device), args.micro_batches, loss_fn=loss_fn, scale_grads=False
    )
    data, curve = torch.load(args.data), []
    for step in range(args.steps):
        rows = torch.arange(step * args.batch, (step + 1) * args.batch) % len(data["labels"])
        ids, targets = (
            data["input_ids"][rows].to(device),
            F.pad(data["labels"][rows, 1:], (0, 1), value=-100).to(device),
        )
        losses = []  # only the last stage gets any
        schedule.step(*([ids] if rank == 0 else []), target=targets, losses=losses, return_outputs=False)
        if tied is not None:
            dist.all_reduce(tied.grad, group=ends)
        norm = clip(stage, tied if rank == last else None, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        curve.append([sum(loss.item() for loss in losses), norm])

    save(model, stage, args.out)
    dist.barrier()
    if rank == last:
        with open(f"{args.out}/curve.json", "w") as file:
            json.dump(curve, file)
        print(f"{last + 1} stages: the loss went from {curve[0][0]:.3f} to {curve[-1][0]:.3f}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

# %%
labkit.save_tiny_task("task")
RUNS = f"runs/lab14-{uuid.uuid4().hex[:6]}"
os.environ.update(RUNS=RUNS, **lab.variables_for(2))

# %% language="bash"
# torchrun --nproc-per-node 2 --rdzv-backend loopback train_pipeline.py --model task/model --data task/tokens.pt --out "$RUNS" --depths 1 1 --lr 3e-3

# %%
model, data, alone = labkit.tiny_model("tiny"), torch.load("task/tokens.pt"), []
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for rows in torch.arange(80).split(8):
    loss = model(data["input_ids"][rows], labels=data["labels"][rows]).loss
    loss.backward()
    alone.append([loss.item(), nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()])
    optimizer.step()
    optimizer.zero_grad()

with open(f"{RUNS}/curve.json") as file:
    staged, alone = torch.tensor(json.load(file)), torch.tensor(alone)
gaps = dict(zip(["losses", "gradient norms"], (staged - alone).abs().amax(dim=0).tolist(), strict=True))
gaps["control: one step out of phase"] = (staged[1:] - alone[:-1]).abs().max().item()
plots.differences(gaps, tolerance=1e-4 if lab.device_for(2) == "cpu" else 0.05, title="Two stages, over 10 steps")

# %% [markdown]
r"""
## On GPUs

The script has not been run on GPUs. It is written for them, and your `run_order` is not quite. NCCL carries out the messages between two GPUs in the order in which each of them asked, so a send that waits also holds up the receive behind it, even after `isend`.
Messages that cross must go into one `dist.batch_isend_irecv`, as they do in the library.

Large runs use all three axes: TP inside a node, a pipeline between nodes, and data parallelism over the GPUs that are left. Each replica is a whole pipeline with its share of the batch: 64 GPUs at TP 4 with 8 stages make two. Their strategy is usually ZeRO-1, because FSDP would gather each stage's weights again for every micro-batch.
TRL and accelerate cannot train in a pipeline, and so labkit has no launch for one. torchtitan and Megatron-LM can. The planner still plans it:
"""

# %%
labkit.plan(
    "Llama-3.1-70B",
    gpus=64,
    gpu="H100",
    strategy="zero1",
    tp_size=4,
    sequence_parallel=True,
    pp_size=8,
    seq_len=4096,
    grad_accum=64,
    network_gbps=400,
)

# %% [markdown]
r"""
## Review

Answer in a few sentences, or with a short calculation. Double-click the cell below each question to write in it.

**1.** You have 64 GPUs, a TP size of 4, and a global batch of 64 sequences in micro-batches of one. The GPUs that are left over make replicas. What is the bubble with 4 stages, and with 16? Why does it change so little, and what would it be with a global batch of 16?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_bubble"}
r"""
### BEGIN SOLUTION
With 4 stages there are 4 replicas, so m = 16 and the bubble is 3/19 = 16%. With 16 stages there is one, so m = 64 and it is 15/79 = 19%. More stages leave fewer replicas, so m grows with p, and only their ratio matters. With a batch of 16, m equals p, and the bubbles are 3/7 = 43% and 15/31 = 48%.
### END SOLUTION
"""

# %% [markdown]
r"""
**2.** A run under 1F1B runs out of memory on its first stage, because of activations. Which of these helps: twice the stages, half as many micro-batches of the same size, micro-batches of half the size, or checkpointing? Assume that $m$ stays above $p$.
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_stage_memory"}
r"""
### BEGIN SOLUTION
The first stage holds p micro-batches of L/p layers. Twice the stages leave that product as it is, and free only model states. Fewer micro-batches change nothing while m is above p, and enlarge the bubble. Smaller micro-batches halve the activations, and checkpointing keeps only each layer's input, so those two help.
### END SOLUTION
"""

# %% [markdown]
r"""
**3.** A colleague's pipeline never sums the two gradients of a tied weight. Its first loss equals one process's, and the later ones fall nicely. The saved model is poor. Explain all three.
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_tied_ends"}
r"""
### BEGIN SOLUTION
Both copies start equal, so the first forward is right. After that they get different gradients and drift apart, and the run trains a perfectly good model with an untied head. But the config still says tied, so only one copy is saved or loaded, and it then serves for a use that it was not trained for. Comparing gradients with one process's would have shown it at step one.
### END SOLUTION
"""

# %% [markdown]
r"""
## Remember

- A pipeline sends only the residual stream at each cut, so it suits slow networks.
- Equal stages idle for $(p-1)/(m+p-1)$ of a step. Otherwise the slowest sets the pace, so count the head.
- 1F1B has GPipe's bubble, and holds at most $p$ micro-batches. Its messages cross, so its sends must not block.
- Interleaving, and putting off the weights' gradients, shorten the bubble at the same batch.
- Sum a tied weight's gradients over both ends, and divide the loss by the whole batch's tokens.

## Read more

- Huang et al., [GPipe](https://arxiv.org/abs/1811.06965), 2018.
- Narayanan et al., [Efficient Large-Scale Language Model Training on GPU Clusters Using Megatron-LM](https://arxiv.org/abs/2104.04473), 2021: 1F1B, interleaving, and how to combine the axes.
- Qi et al., [Zero Bubble Pipeline Parallelism](https://arxiv.org/abs/2401.10241), 2023.
"""

# %% [markdown]
r"""
## Hand in

Save the notebook, and run `!labkit grade 14_pipeline_parallel.ipynb` in a new cell. It checks the saved file as your instructor
will, on new inputs. Then hand in that one file.

Next: [Lab 15 · Context parallel](15_context_parallel.ipynb).
"""
