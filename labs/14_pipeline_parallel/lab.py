# %% [markdown]
r"""
# Lab 14 · Pipeline parallel

**The model needs several nodes, and the network between them is slow. What is the least data that must cross that network?**

In **pipeline parallelism** (PP), each rank keeps several whole layers that follow each other. It sends its output to the rank with the next layers. Very little data is sent.
The price is that the ranks must wait for each other. In this lab you build a pipeline, and you learn to order each rank's work so that the waiting is short.

*You need:* lab 01's send and receive, and labs 02, 12 and 13. *It takes:* 6 hours of your time. The computer needs 2 minutes.
"""

# %% tags=["parameters"]
TIER = "cpu"

# %% tags=["setup"]
import copy
import json
import os
import time
import uuid
from collections import Counter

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

Llama-3.1-70B needs 1.1 TB for its model states alone. With room for the activations, it needs four nodes of eight H100s. Lab 13 showed that tensor parallelism (TP) sends too much to leave a node.
FSDP can run across nodes, but it gathers all the weights twice for every micro-batch. Lab 12 showed that these all-gathers overlap with computation only when each GPU has at least $C/W$ tokens.
There, $C$ was a GPU's FLOPs a second, and $W$ was the bytes a second of its link.

There is a third way. Cut the model between two layers, and put the two parts on different nodes. Then the only data that crosses the cut is the *residual stream*, which is the tensor that one layer passes to the next.
Each part of the model is called a **stage**. (This has nothing to do with the stages of ZeRO.)

How long does the sending take? Take $p$ stages, a model with $N$ weights, and a hidden size of $h$. Count the cost of one token on one stage, in bf16:

1. The stage sends $h$ values forward, and $h$ gradients backward. That is $2 \cdot 2h$ bytes, and it takes $4h/W$ seconds.
2. The stage holds $N/p$ weights, and each weight costs 6 FLOPs. That takes $6N/(pC)$ seconds.

Divide the first time by the second:

$$\frac{\text{time sending}}{\text{time computing}} = \frac{4h \,/\, W}{6N \,/\, (pC)} = \frac{2\,p\,h}{3N} \cdot \frac{C}{W}$$

The number of tokens is not in this formula. So a pipeline sends little at any batch size.

Now put in real numbers. We cut the 70B model, which has $h$ = 8,192, into 8 stages. Each stage runs on 4 GPUs with TP, and each GPU does about $5 \cdot 10^{14}$ FLOPs a second. So a stage has $C = 2 \cdot 10^{15}$.
In this course, a network's speed is always the speed of a whole *node's* link. A node with 400 Gb/s holds two stages, so each stage has 200 Gb/s, or $W$ = 25 GB/s. Then $C/W$ is 80,000, and the sending takes 5% as long as the computing.

> **Predict.** Both layouts below run on 32 GPUs. Both take 128 sequences in a step, in micro-batches of 4. On which networks is the pipeline faster than FSDP?
"""

# %%
networks = [25, 50, 100, 200, 400, 800, 1600, 3200]
layouts = {
    "FSDP over all 32": {"strategy": "fsdp2", "batch": 4},
    "8 stages, each at TP 4": {"strategy": "zero1", "tp_size": 4, "sequence_parallel": True, "pp_size": 8, "batch": 4, "grad_accum": 32},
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
    title="Estimated: a pipeline depends much less on the network",
    xlabel="a node's network, Gb/s",
    ylabel="MFU, %",
)

# %% [markdown]
r"""
The pipeline is faster on networks of up to about 200 Gb/s. Its curve is almost flat, because it sends so little. On a faster network, FSDP is both faster and simpler. The pipeline never reaches FSDP's best MFU, because its ranks wait for each other, and because TP has a cost too.

So a pipeline has two uses. One is a slow network. The other is a job with so many GPUs that the global batch cannot give each of them $C/W$ tokens.

Does the planner agree with our formula? Here are the seconds of sending in one step, at 400 Gb/s.
"""

# %%
pipeline = labkit.plan("Llama-3.1-70B", network_gbps=400, **common, **layouts["8 stages, each at TP 4"])
tokens, hidden, link = 128 * 4096, 8192, 25e9
print(f"by the formula: {tokens * 4 * hidden / link:.2f} s")
print(f"by the planner: {pipeline.time_breakdown['pipeline send']:.2f} s, in a step of {pipeline.step_seconds:.0f} s")

# %% [markdown]
r"""
The planner differs from our formula in two ways. It knows that the two stages of one node exchange their tensors over NVLink, so only half of the bytes cross the network. They take 0.4 seconds.
But it also adds a fixed cost of about 11 ms for each of the 64 messages, which it takes from measured runs. That is 0.7 seconds more. Together, the sending is 4% of the step, which is close to our 5%.

(The pipeline above has only one replica, so ZeRO has nothing to shard. We still chose `"zero1"`, because it computes entirely in bf16. Under `"ddp"`, autocast keeps the residual stream in fp32, and each message is twice as large.)

## 2. Cut the model

![Three ranks each hold a stage. The first has the embedding and some layers, the second only layers, and the last has layers and the head. Activations go to the right, and their gradients come back to the left. Each rank has an autograd graph of its own.](figures/stages.png)

A transformers model consists of an embedding, a list of layers, a final norm and a head. The class `Stage` takes one stage's part of them. The first stage also gets the embedding, and the last stage also gets the norm and the head.
`depths` lists the number of layers in each stage, and `number` says which stage this is.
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
The forward pass is easy to cut. The backward pass needs more care. A message carries only a tensor's values, and not its autograd graph. So the tensor that arrives starts a new graph, and `backward()` stops at that tensor.

We must join the graphs by hand, in three steps:

1. The later stage marks the tensor that arrived with `requires_grad_()`. Its backward pass then leaves a gradient in that tensor's `.grad`.
2. The later stage sends this gradient back.
3. The earlier stage calls `output.backward(gradient)`. This form of `backward` starts from a tensor that is not a loss, and takes the gradient of the loss with respect to that tensor.

Here are the three steps in one process. `detach` takes the place of the message, because it also keeps the values and drops the graph.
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

Write `one_batch`, which runs on every rank. Rank $r$ holds stage $r$, and there are at least two ranks. Do one forward pass and one backward pass through the whole pipeline. Afterwards, each stage's weights must have the gradients that one process would compute.

- `stage` is this rank's module.
- `x` is the model's input on the first rank. It is `None` on the other ranks.
- `loss_of(output)` turns the last stage's output into the loss.
- `empty()` returns a new buffer with the shape and dtype of the tensors that pass between stages, in either direction.

Use `dist.send(tensor, to)` and `dist.recv(buffer, source)`, and only between neighbouring ranks. Return nothing.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Think of a rank in the middle. It takes part in four messages. What does each message carry, and in which order do they happen? Which two of them does the first rank leave out, and which two does the last rank leave out?

### Hint 2

A middle rank receives its input into a buffer, marks the buffer as needing a gradient, runs its stage, and sends the output on. Then it receives the output's gradient into a second buffer, and runs the backward pass from its output. Last, it sends its input's gradient back.
The first rank already has its input. The last rank starts its backward pass from the loss.

### Hint 3

Take two stages. Stage 0 multiplies by $a$ = 2, stage 1 multiplies by $b$ = 3, and the loss is the output. The input is 5.

1. Rank 0 computes 10, and sends it.
2. Rank 1 computes 30. Its backward pass gives $b$ the gradient 10, and gives its input the gradient 3. It sends the 3.
3. Rank 0 runs its backward pass from its output, with the gradient 3. So $a$ gets the gradient 3 × 5 = 15.

### Why the answer works

The chain rule needs only one thing from the later stages: the gradient of the loss with respect to this stage's output. That gradient is the next stage's `x.grad`, and `y.backward(gradient)` continues from it.
"""

# %% [markdown]
r"""
## 3. The bubble

Now watch four ranks run one batch. A laptop has too few cores for four ranks to compute at the same time. So these stages *sleep* instead of computing: 50 ms in the forward pass, and 100 ms in the backward pass.
The processes, the messages and the waiting are real. PyTorch's own pipeline library runs the stages, and section 8 explains that library. You do not need to read the next cell closely.

> **Predict.** For what share of the time is a rank working?
"""


# %%
class Sleep(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, seconds, mark):
        ctx.seconds, ctx.mark = seconds, mark
        with labkit.span("F" + mark):
            time.sleep(seconds)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        with labkit.span("B" + ctx.mark):
            time.sleep(2 * ctx.seconds)
        return gradient, None, None


class Sleeper(nn.Linear):
    def __init__(self, seconds=0.05, mark=""):
        super().__init__(4, 4)
        self.seconds, self.mark = seconds, mark

    def forward(self, x):
        return Sleep.apply(super().forward(x), self.seconds, self.mark)


def with_sleepers(rank, world_size, schedule_class, micro_batches, chunks=1):
    stages = []
    for chunk in range(chunks):  # Until section 6, each rank has one stage.
        module, number = Sleeper(0.05 / chunks, mark="'" * chunk), rank + chunk * world_size
        stages.append(pipelining.PipelineStage(module, number, chunks * world_size, torch.device("cpu")))
    schedule = schedule_class(stages if chunks > 1 else stages[0], micro_batches, loss_fn=F.mse_loss)
    x = torch.ones(micro_batches, 4)
    for name in ("warm-up", "step"):
        dist.barrier()
        with labkit.span(name):
            schedule.step(*([x] if rank == 0 else []), target=x)


def watch(function, *args):
    """Run four ranks. Return the name, start and end of each piece of each rank's work, in milliseconds."""
    with labkit.record() as recording:
        labkit.spawn(function, *args, world_size=4, timeout=300)
    spans = recording.within("step").spans
    origin = min(span.start for span in spans)
    rows = [[] for _ in range(4)]
    seen = Counter()
    for span in spans:
        name = f"{span.name[0]}{seen[span.rank, span.name]}{span.name[1:]}"  # A rank's third "F" is named "F2".
        seen[span.rank, span.name] += 1
        rows[span.rank].append((name, 1000 * (span.start - origin), 1000 * (span.end - origin)))
    return rows


def idle_share(rows):
    busy = sum(end - start for row in rows for _, start, end in row)
    return 1 - busy / (len(rows) * max(row[-1][2] for row in rows))


rows = watch(with_sleepers, pipelining.ScheduleGPipe, 1)
plots.schedule(rows, title=f"One batch: the ranks idle for {idle_share(rows):.0%} of the time")

# %% [markdown]
r"""
Each rank works for only a quarter of the time, because only one rank can work at any moment. So four GPUs are no faster than one. The idle time, which is white in the picture, is called the **bubble**.

To fill the bubble, cut the step's rows into $m$ **micro-batches**. While stage 1 works on the first micro-batch, stage 0 can already work on the second. The micro-batches' gradients add up, as in lab 02's gradient accumulation.
So in the planner, `batch` is the size of a micro-batch, and `grad_accum` is $m$.

The order in which each rank does its forward and backward passes is called a **schedule**. The simplest schedule is **GPipe**: each rank does all its forward passes, and then all its backward passes.

### Exercise: GPipe

Write `gpipe`. It is like `one_batch`, but it has several micro-batches, which can differ in shape.

- `inputs` is a list with one entry for each micro-batch. On the first rank, the entries are the model's inputs. On the other ranks, they are `None`.
- `loss_of(i, output)` and `empty(i)` now take the number of the micro-batch.
- The batch's loss is the *sum* of the micro-batches' losses. Afterwards, each stage's weights must have one process's gradients for that loss.

Each rank must finish all its forward passes before its first backward pass. It must send each output before it starts its next forward pass.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Cut your `one_batch` into a forward half and a backward half. Which two tensors of the forward half does the backward half need? Where can you keep them, while the other micro-batches run?

### Hint 2

Write two loops over the micro-batches. The first loop receives an input, runs the stage and sends the output. It also appends the input and the output to a list.
The second loop goes through that list. For each pair, it runs the backward pass from the output, and sends back the input's gradient. All the ranks must go through the list in the same order.

### Hint 3

With three micro-batches, a middle rank does this:

    receive 0, forward 0, send 0;  receive 1, forward 1, send 1;  receive 2, forward 2, send 2
    receive gradient 0, backward 0, send gradient 0;  and the same for 1 and for 2

Every receive needs a new buffer from `empty(i)`. Do not clear the gradients between the micro-batches, and do not divide the loss.

### Why the answer works

Each micro-batch has its own graph, which the stored output keeps alive. Each `backward` adds to the weights' `.grad`, so the result is the gradient of the sum. Messages between two ranks arrive in the order in which they were sent, so they need no labels.
"""

# %%
rows = watch(with_sleepers, pipelining.ScheduleGPipe, 8)
plots.schedule(rows, title=f"GPipe with 8 micro-batches: idle for {idle_share(rows):.0%}")

# %% [markdown]
r"""
Each box in the picture has the number of its micro-batch. In the text, we write F3 for the forward pass of micro-batch 3, and B3 for its backward pass. Let us count the idle time, in slots of one pass each.

1. The last stage waits for $p - 1$ forward passes before it can start. Then it does its own $m$. So the forward half of the step has $m + p - 1$ slots.
2. In the same way, the first stage waits for $p - 1$ backward passes, and then does its own $m$. So the backward half also has $m + p - 1$ slots.
3. In each half, every rank works in $m$ slots, and is idle in the other $p - 1$.

$$\text{bubble} = \frac{p - 1}{m + p - 1}$$

With 8 stages and 32 micro-batches, the ranks are idle for 7/39 of the time, or 18%. (Megatron's papers divide the idle time by the *working* time, so they write $(p-1)/m$.)

This formula is for stages of equal speed. Real stages differ, and then the micro-batches queue in front of the slowest stage.

### Exercise: predict the bubble

`stage_seconds` lists the time that one micro-batch takes in each stage, for its forward and backward passes together. In every stage, the backward pass takes twice as long as the forward pass. Messages take no time.

Return the share of all the ranks' time that is idle, in one step of GPipe. It is a number between 0 and 1. The stages can have different speeds.
"""


# %% nbgrader={"solution": true, "grade_id": "bubble_share"}
def bubble_share(stage_seconds, micro_batches):
    ### BEGIN SOLUTION
    step = sum(stage_seconds) + (micro_batches - 1) * max(stage_seconds)
    return 1 - micro_batches * sum(stage_seconds) / (len(stage_seconds) * step)
    ### END SOLUTION


# %%
labkit.check("bubble_share", bubble_share)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

How long does the first micro-batch need to pass through all the stages? After it has come out, how long is it until the next one comes out? Which stage decides that?

### Hint 2

First find the time of the step. It is the time of one micro-batch through all the stages, plus the slowest stage's time for each further micro-batch. Then find the total time that the ranks spend working.
The ranks together have the step's time multiplied by the number of stages. The idle share is the part of that time that is not work.

### Hint 3

Take stages of 1, 3 and 2 seconds, and 4 micro-batches. The first micro-batch takes 6 seconds. Each of the other three follows 3 seconds later, so the step takes 15 seconds.
The three ranks have 45 seconds together, and they work for 4 × 6 = 24 seconds. So they are idle for 21/45 of the time, or 0.467.

### Why the answer works

The slowest stage is never idle once its first micro-batch has arrived, so one micro-batch leaves it every `max(stage_seconds)`. The other stages only add the time of one micro-batch each. The forward and the backward half have the same proportions, so they can be counted together.
"""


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
The measured bars are a little longer than the marks of your formula. Messages and Python also take some time, and they take more on a busy machine.

## 4. One forward, one backward

The formula tells us to use many micro-batches. But each forward pass stores activations, and they stay in memory until that micro-batch's backward pass. GPipe does all the forward passes first, so it holds the activations of all $m$ micro-batches at once.

The solution is to start each backward pass as early as possible. The schedule that does so is called **1F1B**, for "one forward, one backward". Each stage goes through three phases:

1. *Warm-up.* The stage does a few forward passes: just enough to give every later stage one micro-batch to work on.
2. *Steady state.* The stage alternates between one forward pass and one backward pass.
3. *Cool-down.* The stage does the backward passes that are left.

> **Predict.** Is the bubble of 1F1B smaller than the bubble of GPipe? And which rank needs the most memory?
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
The bubble is the same as GPipe's. The idle slots have only moved. What has changed is the memory. Count the stages from 0. Stage $s$ now holds at most $p - s$ micro-batches, however large $m$ is. So the first rank holds the most activations, and the last rank holds the fewest.
We can now afford the large $m$ that makes the bubble small.

Look at what the first stage holds. It has $p$ micro-batches, each for $1/p$ of the layers. That is as much as the whole model would hold for one micro-batch. **A pipeline divides the weights between the ranks, but it does not divide the activations.**

### Exercise: the order of 1F1B

Return the work of one stage under 1F1B, as a list of **actions** in the order in which they run. `stage` is this stage's number, from 0. `stages` is $p$, and `micro_batches` is $m$.

The action `("F", stage, i)` is the forward pass of micro-batch `i`, and `("B", stage, i)` is its backward pass. Both kinds of action take the micro-batches in order, from 0. There can be fewer micro-batches than stages.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Look at the picture of 1F1B above. How many forward passes does each rank do before its first backward pass? How does that number depend on the number of stages after it?

### Hint 2

The warm-up has one forward pass for each later stage, but never more than there are micro-batches. After the warm-up, go through the backward passes in order. Before each of them, add the next forward pass, if there is one left.

### Hint 3

Take 3 stages and 4 micro-batches. The bars separate the three phases.

    stage 0:  F0 F1 | F2 B0 F3 B1 | B2 B3
    stage 1:  F0 | F1 B0 F2 B1 F3 B2 | B3
    stage 2:  | F0 B0 F1 B1 F2 B2 F3 B3 |

With only one micro-batch, every stage has F0 B0.

### Why the answer works

The first gradient returns only after micro-batch 0 has passed through all the later stages. Each later stage needs a micro-batch of its own during that time, so fewer forward passes would leave a stage idle. More would hold more activations, and end no sooner.
"""

# %% [markdown]
r"""
Under GPipe, all the messages first went in one direction, and then they all went in the other. Under 1F1B, two neighbours can send to each other at the same time. The next cell has the first messages of 1F1B on two ranks, with the `send` and `recv` that you have used so far.

> **Predict.** At which line does each rank stop?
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
Both ranks stop at their second line. `send` returns only when the other rank calls `recv`. Here both ranks are in a `send`, and each waits for the other to receive. Neither can ever go on. This is a **deadlock**.

![Two ranks each stand in a blocking send to the other, and neither reaches its receive. With isend, each starts its send and goes on to the receive, so both messages arrive.](figures/deadlock.png)

The fix is a send that does not wait. `handle = dist.isend(tensor, to)` only *starts* the send, and returns at once. You must call `handle.wait()` at some later time, and you must not change the tensor before then.

### Exercise: run any order

Write `run_order`, which can run any schedule. `order` is this rank's list of actions. The other arguments and the result are as in `gpipe`.

- Do the actions in exactly that order, with no deadlock.
- All the ranks do their forward passes in the same order of micro-batches. They also do their backward passes in the same order. These two orders can differ, and they need not start from 0.
- A rank may be many forward passes ahead of the next rank.
- When a micro-batch's backward pass is done, its activations must be freed. You may keep the messages until the end.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Your `gpipe` already has the code for one forward action and for one backward action. Which calls in it can block while the neighbour is also blocked? And when is it certainly safe to wait for a send?

### Hint 2

Write one loop over the actions, with one branch for "F" and one for "B". Keep each micro-batch's input and output in a dict, under the micro-batch's number, and remove them in its backward action.
Start every send with `isend`, and collect the handles in a list. The receives can stay blocking. Wait for all the handles after the loop.

### Hint 3

Here is a middle rank with the order F2 F0 B0 B2.

| action | receives | starts to send | the dict then has |
| --- | --- | --- | --- |
| F2 | input 2 | output 2 | 2 |
| F0 | input 0 | output 0 | 2 and 0 |
| B0 | the gradient of output 0 | the gradient of input 0 | 2 |
| B2 | the gradient of output 2 | the gradient of input 2 | nothing |

Then it waits for its four handles.

### Why the answer works

A rank now blocks only in a receive, and there it really needs the data. So it can wait only for an action that must come first in any case, and a valid schedule has no cycle of such actions. `backward` frees the activations of its graph.
"""

# %% [markdown]
r"""
## 5. A simulated clock

A schedule is only a list of actions for each rank. So we can find its time without running any rank. The simulator below counts time in *ticks*. It follows one rule: an action starts when its rank is free, and when the actions that it needs have ended.

- A forward pass needs the same micro-batch's forward pass on the stage before.
- A backward pass needs its own forward pass, and the same micro-batch's backward pass on the stage after.

Read the simulator now. You can ignore the action `"W"` until section 6.
"""


# %% tags=["setup"]
def needs_of(action, stages):
    """Return the actions that must end before this action can start."""
    kind, stage, i = action
    if kind == "F":
        return [("F", stage - 1, i)] if stage > 0 else []
    if kind == "B":
        return [("F", stage, i)] + ([("B", stage + 1, i)] if stage < stages - 1 else [])
    return [("B", stage, i)]


def simulate(orders, ticks):
    """Return each rank's timeline, as a list of (name, start, end).

    `orders` has each rank's actions. `ticks` has each stage's time for one forward pass.
    """
    waiting = [list(order) for order in orders]
    ends, rows = {}, [[] for _ in orders]
    while any(waiting):
        needs = {rank: needs_of(order[0], len(ticks)) for rank, order in enumerate(waiting) if order}
        ready = [rank for rank in needs if all(need in ends for need in needs[rank])]
        if not ready:
            raise ValueError(f"Deadlock: the ranks wait at {[order[:1] for order in waiting]}")
        for rank in ready:
            kind, stage, i = action = waiting[rank].pop(0)
            free_at = rows[rank][-1][2] if rows[rank] else 0
            start = max([free_at] + [ends[need] for need in needs[rank]])
            is_whole_backward = kind == "B" and ("W", stage, i) not in orders[rank]
            ends[action] = start + ticks[stage] * (2 if is_whole_backward else 1)
            mark = "'" * (stage // len(orders))  # In section 6, this marks a rank's second stage.
            rows[rank].append((f"{kind}{i}{mark}", start, ends[action]))
    return rows


def gpipe_order(stage, micro_batches):
    return [(kind, stage, i) for kind in "FB" for i in range(micro_batches)]


# %% [markdown]
r"""
Let us use the simulator to choose where to cut a model. Llama-3.2-3B has 28 layers, so four stages of seven layers look fair. But the last stage also has the head. The head has 394 million weights, so it takes as long as four layers.
The embedding is just as large, but it only looks up rows, so it takes almost no time.

> **Predict.** The last stage takes 11 ticks, and the others take 7. If we move three of its layers to the other stages, how much shorter is the step?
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
The step falls from 327 ticks to 264, which is 19% shorter. The total work is the same, but the slowest stage now takes 8 ticks instead of 11. So a good cut makes the *slowest* stage as fast as possible.

### Exercise: balance the stages

`costs` lists the time of each piece of a model, in order: the embedding, each layer, and the head. A time need not be a whole number. Cut this list into `stages` parts, without changing its order. Each part must have at least one piece, and its time is the sum of its pieces' times.

Find the cut whose slowest part is as fast as possible. Return a list with the number of pieces in each part. If several cuts are equally good, return any of them. There can be 130 pieces and 16 stages, so you cannot try every cut.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Suppose that you already know the best way to cut every *beginning* of the list into two stages. How would you find the best way to cut the whole list into three?

### Hint 2

Use dynamic programming. For each length `end`, store the best cut of the first `end` pieces, and the time of its slowest stage. With one stage, that is simply their sum.
To add a stage, try each place where the new, last stage could start. The slowest stage is then either the new stage, or the slowest of the stored cut before it. Keep the best place. Leave at least one piece for each earlier stage.

### Hint 3

Take the costs [1, 1, 2, 4]. With one stage, the first 1, 2, 3 and 4 pieces take 1, 2, 4 and 8. Now cut all four pieces into two stages:

| the last stage has | the stored cut takes | the last stage takes | the slowest |
| --- | --- | --- | --- |
| 3 pieces | 1 | 7 | 7 |
| 2 pieces | 2 | 6 | 6 |
| 1 piece | 4 | 4 | 4 |

So the answer is [3, 1]. For three stages, you would first make this table for every length.

### Why the answer works

Once the last stage is chosen, the pieces before it should be cut as well as possible, and that smaller problem is already solved. So we try about `stages` × `len(costs)`² places, instead of every cut. Another right way is to search for the smallest limit under which a greedy cut needs no more stages than there are.
"""

# %% [markdown]
r"""
## 6. A smaller bubble

More micro-batches make the bubble smaller, but they also make the global batch larger, and a model learns badly if that batch is too large. So how can we shrink the bubble at a fixed $m$?

Write $t_F$ for the time of one rank's forward pass, and $t_B$ for the time of its backward pass. Under 1F1B, each rank is idle while one micro-batch passes through the $p - 1$ other ranks, forward and back:

$$\text{idle time of 1F1B} = (p - 1)\,(t_F + t_B)$$

Two ideas make this time shorter.

![Left: with interleaving, eight small stages go twice round four ranks. Right: a backward pass splits into B, the gradient of the input, which the stage before waits for, and W, the gradient of the weights, which only the optimizer waits for.](figures/two_ideas.png)

We will work through both on a small example, with $p$ = 2 ranks and $m$ = 4 micro-batches. A rank's forward pass takes $t_F$ = 2 ticks, and its backward pass takes 4. So each rank has 24 ticks of work. Under 1F1B it is idle for 6 more ticks, and the step takes 30.

In the next cell, we write each rank's order as text, and `draw` simulates it.
"""

# %%
def draw(name, *texts):
    """Simulate and draw two ranks' orders. F2 is micro-batch 2 on the rank's first stage, and F2' is on its second."""
    orders = [
        [(word[0], rank + 2 * word.count("'"), int(word[1])) for word in text.split()]
        for rank, text in enumerate(texts)
    ]
    rows = simulate(orders, [1, 1, 1, 1] if "'" in texts[0] else [2, 2])
    ticks = max(row[-1][2] for row in rows)
    return plots.schedule(rows, title=f"{name}: {ticks} ticks", xlabel="ticks", until=30)


draw("1F1B", "F0   F1 B0  F2 B1  F3 B2   B3", "F0 B0  F1 B1  F2 B2  F3 B3")

# %% [markdown]
r"""
### Interleaving

With **interleaving**, each rank holds $v$ small stages instead of one large stage. With $v$ = 2, our model has four stages. Rank 0 holds stages 0 and 2, and rank 1 holds stages 1 and 3. So a micro-batch visits the ranks in the order 0, 1, 0, 1.

A small stage takes only $1/v$ of the time, so the next rank can start $v$ times sooner:

$$\text{idle time with interleaving} = \frac{(p - 1)\,(t_F + t_B)}{v}$$

In our example that is 3 ticks. The price is $v$ times as many messages. A rank's order is built in three steps:

1. **List the forward passes.** Take the micro-batches in groups of $p$. The group goes through the rank's first stage, and then through its second. Here that gives F0 F1 F0' F1', and then F2 F3 F2' F3'. The mark ' means the rank's second stage.
   Why groups of $p$? When rank 0 has done $p$ forward passes, micro-batch 0 has just gone round all the ranks, and is back for its second stage.
2. **List the backward passes.** The groups are the same, but a gradient reaches the second stage first: B0' B1' B0 B1, and then B2' B3' B2 B3.
3. **Merge the two lists, as 1F1B does.** The warm-up has one forward pass for each stage after the rank's first stage. That is 3 on rank 0, and 2 on rank 1. Then the rank alternates between the two lists, starting with a forward pass.

> **Predict.** At which tick does rank 1 start its first forward pass? Under 1F1B, it started at tick 2.
"""

# %%
draw(
    "Interleaved",
    "F0 F1 F0'   F1' B0'  F2 B1'  F3 B0  F2' B1  F3' B2'   B3' B2 B3",
    "F0 F1   F0' B0'  F1' B1'  F2 B0  F3 B1  F2' B2'  F3' B3'   B2 B3",
)

# %% [markdown]
r"""
Rank 1 starts at tick 1, because rank 0's first stage is half as long as before. The step takes 24 + 3 = 27 ticks.

### Splitting the backward pass

Lab 12 showed that a layer's backward pass consists of two matrix products, each as large as the forward pass. One product gives the gradient of the layer's *input*. The other gives the gradient of its *weights*.

The stage before waits only for the input's gradient. Nothing needs the weights' gradient until the optimizer's step. So we split the backward pass into two actions. From now on, **B** computes only the input's gradient, and **W** computes the weights' gradient.
A W can run at any time after its B. Schedules that use this freedom are called **zero-bubble** schedules.

Write $t_W$ for the time of a W. The B then takes $t_B - t_W$. The split helps twice:

1. The gradient passes through the other ranks faster, because each of them sends it on right after its B. That saves $t_W$ on each of the $p - 1$ other ranks.
2. The last rank delays $p - 1$ of its W actions until after its last B. So the last gradient leaves that rank $(p - 1)\,t_W$ sooner. The delayed W actions run while this gradient travels back, when the rank would otherwise be idle.

$$\text{idle time with a split backward pass} = (p - 1)\,(t_F + t_B - 2\,t_W)$$

In our example, $t_W$ is 2 ticks, so the idle time is 2 + 4 − 4 = 2 ticks.

Delaying a W costs memory, because a forward pass's activations are needed until its W is done. Under 1F1B, rank $r$ holds $r$ fewer forward passes than rank 0. So rank $r$ has room to **do each W only after $r$ more B actions**, and the fullest rank needs no more memory than before.
Below, rank 0 does each W right after its B. Rank 1 does W0 only after B1.
"""

# %%
draw(
    "A split backward pass",
    "F0   F1 B0 W0  F2 B1 W1  F3 B2 W2   B3 W3",
    "F0 B0  F1 B1 W0  F2 B2 W1  F3 B3 W2   W3",
)

# %% [markdown]
r"""
The step takes 24 + 2 = 26 ticks. The paper by Qi et al. calls this schedule ZB-H1. With twice the memory, its schedule ZB-H2 fills the remaining idle time too, and that is where the name "zero bubble" comes from.

The two ideas can be combined. Build the interleaved order, and then add the W actions by the same rule: on rank $r$, each W comes after $r$ more B actions, of either stage. Every action is $v$ times shorter, so the idle time of the last formula is divided by $v$.

### Exercise: the schedule puzzle

Now there are 4 ranks and 8 micro-batches. Return a list of four orders, one for each rank, for which `simulate` ends within `budget` ticks.

- Cut the model into 4 stages, each with a forward pass of 2 ticks. Or cut it into 8 stages, each with a forward pass of 1 tick. Stage `s` is on rank `s % 4`. An action has the *stage's* number, as in `("F", 5, 0)`.
- A `"B"` takes twice as long as a forward pass. If `may_split` is true, you can also list a `("W", stage, i)` somewhere after it. Then the B and the W each take as long as a forward pass.
- **Memory:** no rank may hold more activations than the first rank does under 1F1B. With 4 stages, that is 4 forward passes at once. With 8 stages, it is 8. A forward pass is held until its whole backward pass is done, including its W.

Each rank has 48 ticks of work. The check calls your function with these four cases:

| the schedule | its idle time, by the formulas | `budget` | `may_split` |
| --- | --- | --- | --- |
| 1F1B | 3 × 6 | 66 | no |
| interleaved | 3 × 6 / 2 | 57 | no |
| a split backward pass | 3 × 2 | 54 | yes |
| both together | 3 × 2 / 2 | 51 | yes |

Write a program that builds the orders by the rules above. The cell after the check draws your schedule, unless it ends in a deadlock.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

The three worked examples have the same form: a warm-up, and then two lists in alternation. What changes when a rank has two stages? What changes when the backward pass is split? Start with the first case, which your `one_f_one_b` already solves.

### Hint 2

For each rank, list its forward actions and its backward actions, with the micro-batches in groups of four. The backward list takes the rank's stages in reverse order.
The warm-up has one forward action for each stage after the rank's first stage. After the warm-up, add the next forward action, if one is left, and then the next B.

If you may split, rank $r$ follows each B with the W of the B that came $r$ places earlier in its list. The last $r$ W actions go at the end. This rule works with one stage on a rank, and also with two.

### Hint 3

Here is how rank 1 starts in each case. With 8 stages, F0 is `("F", 1, 0)`, and F0' is `("F", 5, 0)`.

    66:  F0 F1 | F2 B0  F3 B1  F4 B2 ...
    57:  F0 F1 F2 F3 F0' F1' | F2' B0'  F3' B1'  F4 B2'  F5 B3'  F6 B0 ...
    54:  F0 F1 | F2 B0  F3 B1 W0  F4 B2 W1 ...
    51:  F0 F1 F2 F3 F0' F1' | F2' B0'  F3' B1' W0'  F4 B2' W1'  F5 B3' W2'  F6 B0 W3' ...

### Why the answer works

The warm-up is as long as the memory rule allows on rank 0, and one shorter on each later rank. So rank $r$ has room for exactly $r$ delayed W actions. They run at the end of the step, while the last gradient travels back through the $r$ ranks before it.
"""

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
Here is PyTorch's own interleaved schedule on the sleeping ranks, with two stages on each rank. Compare its idle share with that of 1F1B in section 4. The formulas give 16% and 27%.
PyTorch follows Megatron, whose warm-up is longer than ours. That holds more activations, but a message then has more time to arrive before it is needed.
"""

# %%
rows = watch(with_sleepers, pipelining.ScheduleInterleaved1F1B, 8, 2)
plots.schedule(rows, title=f"Interleaved 1F1B with 8 micro-batches: idle for {idle_share(rows):.0%}")

# %% [markdown]
r"""
## 7. A whole language model

Your pipeline needs two more things before it can fine-tune a real language model.

**Tied weights.** Many small models *tie* the head to the embedding, which means that both use the same weight matrix. In one process, that matrix gets the sum of two gradients, one from each use.
In a pipeline, the embedding is on the first rank, and the head is on the last. So each of these ranks has its own copy, and each copy gets only one of the two gradients.

**The mean over tokens.** The micro-batches have different numbers of tokens that carry a loss. As in lab 02, the mean of the micro-batches' mean losses is not the mean over all the tokens. It gives too much weight to the tokens of a short micro-batch.

> **Predict.** Which of these two mistakes changes the embedding's gradient more?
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
The two mistakes are about equally bad: each error is more than half as large as the gradient itself. Neither mistake raises an error, so only a comparison with one process finds them.

### Build: a pipelined language model

Write the class `Pipeline`. Every rank makes one from the same transformers `model`, such as the Qwen3 above, and from the same `depths`. There are at least two ranks. A stage's depth can be 0.

- A `Pipeline` keeps only its own stage. It trains the model's own parameters, and not copies of them.
- `step(batches)` gets a list of micro-batches, which is the same on every rank. Each micro-batch is a pair `(input_ids, labels)`, and both have the shape `[rows, tokens]`. The micro-batches differ in both sizes.
- As in transformers, the labels are not yet shifted, and a label of -100 carries no loss. A micro-batch may have no loss at all.
- `step` returns the mean loss over all the batch's tokens, as a number, on every rank.
- The gradients are empty before `step`. Afterwards, this stage's gradients must be one process's gradients for that loss. If `model.config.tie_word_embeddings` is set, this must hold for the tied weight on both the first and the last rank.
- A rank holds exactly as many micro-batches at once as it does under 1F1B.
- The tied weight's gradient is sent once in a step, and only between the first and the last rank.

You can use `Stage` and any of your functions above. The tensors between the stages have the shape `[rows, tokens, model.config.hidden_size]`, and the dtype `model.dtype`. Our answer has about 30 lines.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

`run_order` and `one_f_one_b` already do the pipeline's work. What must you pass as `loss_of` and as `empty`? `run_order` computes the gradient of the *sum* of the losses, so by what must each loss be divided? And what is still missing after `run_order` returns?

### Hint 2

In `__init__`, make this rank's `Stage`, and a process group of the first and the last rank. Remember from lab 08 that *every* rank must call `dist.new_group`. Store the hidden size and the dtype, but not the model.

In `step`, first count the shifted labels that carry a loss, in all the micro-batches. `loss_of` sums a micro-batch's cross-entropy, divides by that count, and adds the result to a running total.
After `run_order`, the two ends all-reduce the tied weight's gradient. Then the last rank broadcasts the total.

### Hint 3

Take two micro-batches of one row each, with the labels [-100, 7, 8, 9] and [4, -100, 5]. A row's first label is never predicted, so they have 3 and 1 targets, and the count is 4.
If their summed losses are 6 and 4, then `loss_of` returns 1.5 and 1.0, and `step` returns 2.5 on every rank.

The logits have the shape [rows, tokens, vocabulary]. The logits of all the positions but the last predict the labels of all the positions but the first.

### Why the answer works

Every rank has all the labels, so each can count the tokens with no message. Each token's loss is divided by the same count, so the sum over the micro-batches is the mean over the tokens. The all-reduce adds the gradients of the tied weight's two uses, as autograd does in one process. Both copies then get the same update, and stay equal.
"""

# %% [markdown]
r"""
## 8. With PyTorch's pipelining

The library `torch.distributed.pipelining` has the same two parts as your code. A `PipelineStage` wraps one stage's module, and takes care of the buffers and the messages. A schedule, such as `Schedule1F1B`, holds the order of the actions.
The schedule's `step` takes the whole batch on the first rank, and the targets on the last rank. It cuts both into micro-batches itself.

By default, the library divides the gradients by the number of micro-batches. With a mean loss for each micro-batch, that gives the mean of means. So we pass `scale_grads=False`, and divide by the number of tokens ourselves.

The next cell runs four of the library's schedules on the model of section 2, and compares the gradients with one process. The control uses the default scaling, so it must fail.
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
All four schedules give one process's gradients. A schedule changes only *when* each piece of work is done.

A whole training script needs three more things.

- **Clipping** needs the norm of the gradients of *all* the stages. So the ranks all-reduce their sums of squares. A tied weight is on two ranks, but it must be counted only once.
- **Saving** must collect the stages, because no rank has trained the whole model.
- **Padding.** The library needs all the micro-batches to have the same shape, so the rows are padded to one length.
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

The script is written for GPUs, but it has not been run on them.

Your `run_order` could hang on GPUs. NCCL handles the messages between two GPUs strictly in the order in which each GPU asked for them. So a send that is still waiting also blocks the receive that comes after it, even if you used `isend`.
When two messages cross, you must start them together, in one call of `dist.batch_isend_irecv`. The library does that.

Large runs combine three kinds of parallelism, which is called **3D parallelism**:

- tensor parallelism inside each node,
- pipeline parallelism between the nodes,
- data parallelism over the GPUs that are left. Each replica is a whole pipeline, and takes its share of the batch.

For example, 256 GPUs with TP 8 and 16 stages make two replicas, because one pipeline needs 8 × 16 = 128 GPUs. The replicas usually use ZeRO-1. FSDP would gather a stage's weights again for every micro-batch, and a pipeline has many small micro-batches.

TRL and accelerate cannot train with a pipeline, so labkit cannot launch one. torchtitan and Megatron-LM can. The planner can still estimate such a run. Here is that example for Llama-3.1-405B:
"""

# %%
labkit.plan(
    "Llama-3.1-405B",
    gpus=256,
    gpu="H100",
    strategy="zero1",
    tp_size=8,
    sequence_parallel=True,
    pp_size=16,
    seq_len=4096,
    grad_accum=128,
    network_gbps=400,
)

# %% [markdown]
r"""
## Review

Answer in a few sentences, or with a short calculation. Double-click the cell below each question to write in it.

**1.** You have 64 GPUs and a TP size of 4. The global batch has 64 sequences, and each micro-batch has one. The GPUs that one pipeline does not need form more replicas.
How large is the bubble with 4 stages, and with 16 stages? Why does it change so little? How large would both bubbles be with a global batch of 16?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_bubble"}
r"""
### BEGIN SOLUTION
With 4 stages there are 4 replicas. So m = 16, and the bubble is 3/19 = 16%. With 16 stages there is one replica. So m = 64, and the bubble is 15/79 = 19%. More stages leave fewer replicas, so m grows together with p, and the bubble depends mainly on their ratio. With a global batch of 16, m equals p, and the bubbles are 3/7 = 43% and 15/31 = 48%.
### END SOLUTION
"""

# %% [markdown]
r"""
**2.** A run under 1F1B runs out of memory on its first stage, because of the activations. Which of these four changes reduce the activations? Assume that $m$ stays larger than $p$.

- Twice as many stages.
- Half as many micro-batches, of the same size.
- Micro-batches of half the size.
- Activation checkpointing.
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_stage_memory"}
r"""
### BEGIN SOLUTION
The first stage holds p micro-batches, each for 1/p of the layers. With twice as many stages, it holds twice as many micro-batches for half as many layers, so its activations do not change. Only its model states shrink. Fewer micro-batches change nothing while m is larger than p, and they make the bubble larger. The other two changes help. Smaller micro-batches halve the activations, and activation checkpointing keeps only each layer's input.
### END SOLUTION
"""

# %% [markdown]
r"""
**3.** A colleague's pipeline never adds up the two gradients of a tied weight. Its first loss equals one process's first loss. The later losses fall as they should. But the saved model gives bad answers. Explain all three observations.
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_tied_ends"}
r"""
### BEGIN SOLUTION
Both copies of the weight start equal, so the first forward pass is right. After that, the copies get different gradients, and they drift apart. The run now trains a good model whose head is not tied, so the loss falls. But the config still says that the weights are tied, so only one copy is saved or loaded. That copy is then also used for the job that the other copy was trained for. Comparing the gradients with one process would have shown the mistake in the first step.
### END SOLUTION
"""

# %% [markdown]
r"""
## Remember

- A pipeline sends only the residual stream and its gradient at each cut. So it suits slow networks.
- With $p$ equal stages and $m$ micro-batches, the ranks are idle for $(p-1)/(m+p-1)$ of a step. If the stages differ, the slowest one decides the speed. Count the head when you cut the model.
- 1F1B has the same bubble as GPipe, but it holds at most $p$ micro-batches. Its messages cross, so its sends must not block.
- Interleaving and zero-bubble schedules make the bubble smaller without a larger batch.
- Add up a tied weight's gradients from the first and the last rank. Divide the loss by the number of tokens in the whole batch.

## Read more

- Huang et al., [GPipe](https://arxiv.org/abs/1811.06965), 2018.
- Narayanan et al., [Efficient Large-Scale Language Model Training on GPU Clusters Using Megatron-LM](https://arxiv.org/abs/2104.04473), 2021. It explains 1F1B, interleaving and 3D parallelism.
- Qi et al., [Zero Bubble Pipeline Parallelism](https://arxiv.org/abs/2401.10241), 2023.
"""

# %% [markdown]
r"""
## Hand in

Save the notebook, and run `!labkit grade 14_pipeline_parallel.ipynb` in a new cell. It checks the saved file as your instructor
will, on new inputs. Then hand in that one file.

Next: [Lab 15 · Context parallel](15_context_parallel.ipynb).
"""
