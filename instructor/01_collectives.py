# %% [markdown]
r"""
# Lab 01 · Collectives

**Ranks share no memory. How do they add up their gradients, and what does it cost?**

Every method in this course is made of the same five operations. You will use each, build the most important one
from plain messages, and predict its traffic to the byte.

*You need:* lab 00's ranks and world size. *It takes:* 75 minutes, under 1 of them computing.
"""

# %% tags=["parameters"]
TIER = "cpu"

# %% tags=["setup"]
import math
import statistics
import time

import numpy as np
import pandas as pd
import torch
import torch.distributed as dist

import labkit
from labkit import plots

lab = labkit.start(TIER)

# %% [markdown]
r"""
## 1. Everyone gets the sum

A **collective** is an operation that all ranks call together. To see what one does, we give each of three ranks a
tensor that is easy to recognise: one counts up from 10, one from 20, and one from 60.

The helper below runs an operation on real ranks, draws what they held before and after, and insists that the result
equals a formula that we write down first.
"""

# %%
N = 3


def start_values(rank):
    return [10.0, 20.0, 60.0][rank] + torch.arange(N)


def show(title, operation, formula):
    after = labkit.spawn(lambda rank, world_size: operation(start_values(rank)), world_size=N)
    for rank in range(N):
        torch.testing.assert_close(after[rank], formula(rank))
    return plots.before_after(title, [start_values(rank) for rank in range(N)], after)


X = torch.stack([start_values(rank) for rank in range(N)])  # [rank, place]: for our formulas only
X

# %% [markdown]
r"""
**All-reduce** combines the ranks' tensors place by place (that is the *reduce*) and leaves the result on every rank
(the *all*). It works in place: it overwrites `x` and returns nothing.
"""


# %%
def all_reduce(x, op=dist.ReduceOp.SUM):
    dist.all_reduce(x, op)
    return x


show("all_reduce, SUM", all_reduce, lambda rank: X.sum(0))

# %% [markdown]
r"""
In these pictures a value keeps the colour of the rank that it came from, and a new value is grey.

> **Predict.** The sum is only the default. With `AVG` and with `MAX`, what will rank 0 hold?
"""

# %%
display(show("all_reduce, AVG", lambda x: all_reduce(x, dist.ReduceOp.AVG), lambda rank: X.mean(0)))
display(show("all_reduce, MAX", lambda x: all_reduce(x, dist.ReduceOp.MAX), lambda rank: X[-1]))

# %% [markdown]
r"""
### Exercise: a mean over all ranks

Each rank has a 1-D tensor of values, such as the loss of each of its examples. The lengths may differ, and may be 0.
Return the mean of **all** the values, on every rank, without sending the values themselves.

The check calls your function inside each rank. There, `dist.get_rank()` and `dist.get_world_size()` say where you
are, and `print` works.
"""


# %% nbgrader={"solution": true, "grade_id": "global_mean"}
def global_mean(values):
    ### BEGIN SOLUTION
    totals = torch.stack([values.sum(), values.new_tensor(len(values))])
    dist.all_reduce(totals)
    return totals[0] / totals[1]
    ### END SOLUTION


# %%
labkit.check("global_mean", global_mean)

# %% [markdown]
r"""
## 2. The other four

**Broadcast** copies one rank's tensor to the rest. Data parallelism uses it once, to make the starting weights equal.
"""


# %%
def broadcast(x):
    dist.broadcast(x, src=0)  # rank 0 sends, and on the others x is overwritten
    return x


show("broadcast from rank 0", broadcast, lambda rank: X[0])

# %% [markdown]
r"""
**All-gather** gives every rank everyone's tensor. You supply the buffers that it fills. In lab 04 it puts a model
together from the pieces that the ranks hold.
"""


# %%
def all_gather(x):
    pieces = [torch.empty_like(x) for _ in range(N)]
    dist.all_gather(pieces, x)
    return torch.cat(pieces)


show("all_gather", all_gather, lambda rank: X.flatten())

# %% [markdown]
r"""
**Reduce-scatter** cuts each tensor into $N$ equal **chunks** and sums them like all-reduce, but rank $r$ gets only
chunk $r$ of the sum.
"""


# %%
def reduce_scatter(x):
    mine = torch.empty(len(x) // N)
    dist.reduce_scatter(mine, list(x.chunk(N)))
    return mine


show("reduce_scatter", reduce_scatter, lambda rank: X.sum(0)[rank : rank + 1])

# %% [markdown]
r"""
**All-to-all** sends a different chunk to each rank: chunk $j$ of rank $i$ becomes chunk $i$ of rank $j$. It is a
transpose across processes. In lab 08 it carries tokens to the rank that can process them.
"""


# %%
def all_to_all(x):
    received = torch.empty_like(x)
    dist.all_to_all_single(received, x)
    return received


show("all_to_all", all_to_all, lambda rank: X[:, rank])

# %% [markdown]
r"""
> **Predict.** What do a reduce-scatter and then an all-gather do?
"""

# %%
show("reduce_scatter, then all_gather", lambda x: all_gather(reduce_scatter(x)), lambda rank: X.sum(0))

# %% [markdown]
r"""
$$\text{all-reduce} = \text{reduce-scatter} + \text{all-gather}$$

Keep this one. It is how a fast all-reduce is built, and lab 04 saves most of a model's memory by doing some work
between the two halves.

## 3. The one rule

**Every rank must call the same collectives, in the same order, with the same shapes.** Collectives carry no names.
Your third call simply meets everyone else's third call. Here is the commonest way to break the rule:
"""


# %%
def log_the_loss(rank, world_size):
    loss = torch.tensor([0.5 + rank])
    if rank == 0:  # only rank 0 prints, so only rank 0 needs the average ... right?
        dist.all_reduce(loss, dist.ReduceOp.AVG)
        print(loss)


try:
    labkit.spawn(log_the_loss)
except labkit.RankError as error:
    print(error)

# %% [markdown]
r"""
`labkit.spawn` watches its ranks and names the one at fault. A real job has no such help: rank 0 waits in silence
until a time-out many minutes later, and the error comes from rank 0, which did call the collective.

### Exercise: gather tensors of different lengths

`dist.all_gather` needs the same shape on every rank, and real data seldom obliges. Each rank has a 1-D tensor `x` of
any length. Return all of them joined in rank order, on every rank.

*Hint:* a rank cannot make a buffer of a size that it does not know, so this takes two collectives.
"""


# %% nbgrader={"solution": true, "grade_id": "gather_uneven"}
def gather_uneven(x):
    ### BEGIN SOLUTION
    lengths = [torch.zeros(1, dtype=torch.long) for _ in range(dist.get_world_size())]
    dist.all_gather(lengths, torch.tensor([len(x)]))
    longest = int(max(lengths))
    pieces = [x.new_empty(longest) for _ in lengths]
    dist.all_gather(pieces, torch.cat([x, x.new_zeros(longest - len(x))]))
    return torch.cat([piece[:length] for piece, length in zip(pieces, lengths, strict=True)])
    ### END SOLUTION


# %%
labkit.check("gather_uneven", gather_uneven)

# %% [markdown]
r"""
## 4. Messages

Underneath, a collective is a set of messages from one rank to another. `dist.send(x, dst)` and
`dist.recv(buffer, src)` each *block*: they return only when the message has gone across.

Stand the ranks in a **ring**. Each has a *right* neighbour, `(rank + 1) % N`, and a *left* one, `(rank - 1) % N`.

> **Predict.** Every rank sends to one neighbour, and then receives from the other. What happens?
"""


# %%
def send_then_receive(rank, world_size):
    x, buffer = start_values(rank), torch.empty(N)
    dist.send(x, dst=(rank - 1) % world_size)
    dist.recv(buffer, src=(rank + 1) % world_size)


try:
    labkit.spawn(send_then_receive, world_size=N)
except labkit.RankError as error:
    print(str(error).splitlines()[0])

# %% [markdown]
r"""
A **deadlock**: everyone is speaking and nobody is listening. The cure is to *start* both transfers and only then wait.
`dist.isend` and `dist.irecv` return at once, with a handle whose `wait()` blocks until that transfer is done.
"""


# %%
def pass_left(x):
    rank, buffer = dist.get_rank(), torch.empty_like(x)
    transfers = [dist.isend(x, dst=(rank - 1) % N), dist.irecv(buffer, src=(rank + 1) % N)]
    for transfer in transfers:
        transfer.wait()
    return buffer


show("isend and irecv: everyone passes to the left", pass_left, lambda rank: X[(rank + 1) % N])

# %% [markdown]
r"""
### Exercise: pass to the right

Our all-reduce will turn the other way, and must work for any number of ranks, not only `N`. Send `x` to the right
neighbour, and return what the left one sent. Leave `x` as it was.
"""


# %% nbgrader={"solution": true, "grade_id": "pass_right"}
def pass_right(x):
    ### BEGIN SOLUTION
    rank, n = dist.get_rank(), dist.get_world_size()
    buffer = torch.empty_like(x)
    for transfer in [dist.isend(x, dst=(rank + 1) % n), dist.irecv(buffer, src=(rank - 1) % n)]:
        transfer.wait()
    return buffer
    ### END SOLUTION


# %%
labkit.check("pass_right", pass_right)

# %% [markdown]
r"""
## 5. Build the ring all-reduce

The obvious all-reduce sends everything to rank 0, which adds it up and sends the sum back. With 100 ranks, rank 0
then receives 99 tensors through one cable while the other cables lie idle.

The ring keeps every cable busy. Its first half is a reduce-scatter in $N-1$ steps. At each step, every rank passes
**one chunk** to the right, and adds the chunk that arrives from the left to its own copy of that chunk. What it has
just added to is what it passes on next. So each chunk travels round the ring and collects everyone's share:
"""

# %%
holds = [[{rank} for chunk in range(N)] for rank in range(N)]  # holds[rank][chunk]: whose values are summed there
steps = [holds]
for step in range(N - 1):
    holds = [list(chunks) for chunks in holds]
    for rank in range(N):
        arriving = (rank - step - 2) % N
        holds[rank][arriving] = holds[rank][arriving] | steps[-1][rank - 1][arriving]
    steps.append(holds)

plots.ring("Ring reduce-scatter: whose values each chunk holds", steps)

# %% [markdown]
r"""
Follow chunk 0. It starts at rank 1, picks up rank 2's share, and ends complete at rank 0. In general, at step
$s = 0, \dots, N-2$, rank $r$ sends chunk $(r - s - 1) \bmod N$.

### Exercise: the first half

`x` is 1-D, and the world size divides its length. Return this rank's chunk of the sum. Use `pass_right`, and no
collective. The check counts your bytes.
"""


# %% nbgrader={"solution": true, "grade_id": "ring_reduce_scatter"}
def ring_reduce_scatter(x):
    rank, n = dist.get_rank(), dist.get_world_size()
    chunks = list(x.clone().chunk(n))
    ### BEGIN SOLUTION
    for step in range(n - 1):
        chunks[(rank - step - 2) % n] += pass_right(chunks[(rank - step - 1) % n])
    return chunks[rank]
    ### END SOLUTION


# %%
labkit.check("ring_reduce_scatter", ring_reduce_scatter)

# %% [markdown]
r"""
### Exercise: the whole all-reduce

Now each rank has one finished chunk. The second half is an all-gather: for $N-1$ more steps, pass on the finished
chunk that you got last, starting with your own.

Return the sum of `x` over the ranks. This time `x` may have any shape and size. Flatten it, pad it with zeros until
it cuts into equal chunks, and undo both at the end.
"""


# %% nbgrader={"solution": true, "grade_id": "ring_all_reduce"}
def ring_all_reduce(x):
    rank, n = dist.get_rank(), dist.get_world_size()
    ### BEGIN SOLUTION
    padding = math.ceil(x.numel() / n) * n - x.numel()
    chunks = {rank: ring_reduce_scatter(torch.cat([x.flatten(), x.new_zeros(padding)]))}
    for step in range(n - 1):
        chunks[(rank - step - 1) % n] = pass_right(chunks[(rank - step) % n])
    return torch.cat([chunks[i] for i in range(n)])[: x.numel()].view(x.shape)
    ### END SOLUTION


# %%
labkit.check("ring_all_reduce", ring_all_reduce)

# %% [markdown]
r"""
`labkit.record()` notes every message that the ranks send inside its block. Here is your ring at work.
"""

# %%
if labkit.passed("ring_all_reduce"):

    def one_ring(rank, world_size):
        x = torch.ones(3_000_000)
        dist.barrier()  # a collective that moves no data: everyone waits here until all have arrived
        with labkit.span("ring"):  # gives this stretch a name in the recording
            ring_all_reduce(x)

    with labkit.record() as recording:
        labkit.spawn(one_ring, world_size=3)
    ring = recording.within("ring")
    display(ring.to_frame().query("rank == 0").round(4))
    display(plots.timeline(ring, "Your all-reduce of 12 MB: four steps, each a send and a receive"))

# %% [markdown]
r"""
## 6. What it costs

### Exercise: count the bytes

How many bytes does **one rank** send in a ring all-reduce of a tensor of `nbytes`? Ignore padding.

> **Predict.** Go from 2 ranks to 1,000. Does each rank send 500 times as much, twice as much, or the same?
"""


# %% nbgrader={"solution": true, "grade_id": "ring_bytes_sent"}
def ring_bytes_sent(nbytes, world_size):
    ### BEGIN SOLUTION
    return 2 * (world_size - 1) * nbytes / world_size
    ### END SOLUTION


# %%
labkit.check("ring_bytes_sent", ring_bytes_sent)

# %%
if labkit.passed("ring_all_reduce") and labkit.passed("ring_bytes_sent"):
    x, sizes, counted = torch.ones(240), [2, 3, 4, 6, 8], []
    for n in sizes:
        with labkit.record() as recording:
            labkit.spawn(lambda rank, world_size: ring_all_reduce(x), world_size=n)
        counted.append(recording.to_frame().query("rank == 0 and kind == 'send'").bytes.sum() / x.nbytes)
    curves = {"your formula": [ring_bytes_sent(1, n) for n in sizes], "counted": counted}
    title = "However many ranks, each sends less than twice the tensor"
    display(plots.lines(curves, x=sizes, dots=["counted"], title=title, xlabel="ranks", ylabel="tensors sent"))

# %% [markdown]
r"""
Each rank sends $2(N-1)/N$ times the tensor, which never reaches 2. That is why data parallelism scales.

Bytes are not the whole cost, though. A message also pays a fixed delay, its **latency**, however small it is.
So we expect an all-reduce of $B$ bytes to take

$$t = \text{latency} + \frac{B}{\text{bandwidth}}.$$

Let us time PyTorch's own all-reduce, from 4 bytes to 64 MiB.
"""

# %%
SIZES = [4**k for k in range(1, 14)]  # bytes


def time_all_reduce(rank, world_size):
    medians = []
    for nbytes in SIZES:
        x, times = torch.zeros(nbytes // 4, device=labkit.device()), []
        for _ in range(9 if nbytes > 2**20 else 41):
            began = time.perf_counter()
            dist.all_reduce(x)
            x[0].item()  # a GPU works in the background; asking for a value waits for it
            times.append(time.perf_counter() - began)
        medians.append(statistics.median(times))
    return medians


seconds = np.array(labkit.spawn(time_all_reduce, backend=lab.backend(2), timeout=300)[0])

# Weighted by 1 / time, so that the fit cares about small messages as much as large ones.
per_byte, latency = np.polyfit(SIZES, seconds, 1, w=1 / seconds)
print(f"latency {latency * 1e6:,.0f} microseconds, bandwidth {1e-9 / per_byte:.2f} GB/s")
print(f"4 MiB takes {1000 * seconds[SIZES.index(4 * 2**20)]:.2f} ms")
print(f"below about {latency / per_byte / 1000:,.0f} kB, latency costs more than the bytes do")

plots.lines(
    {"latency + bytes / bandwidth": 1000 * (latency + per_byte * np.array(SIZES)), "measured": 1000 * seconds},
    x=SIZES, dots=["measured"], log="xy", xlabel="bytes", ylabel="milliseconds",
    title="Small messages all cost the same",
)

# %% [markdown]
r"""
Your numbers belong to your machine, but the shape is universal: flat, then rising. By your fit, this is what it
costs to all-reduce the same 4 MB in different numbers of pieces:
"""

# %%
pd.DataFrame({"pieces": n, "milliseconds": round(1000 * (n * latency + 4e6 * per_byte), 1)} for n in (1, 10, 1000))

# %% [markdown]
r"""
A language model has hundreds of separate weight tensors. Lab 02 has to do something about that.

## On GPUs

The calls are the same, and NCCL carries them. Two things change. A call returns once the work is *queued* on the GPU,
so a timer must wait for the result, as ours did. And the links differ hugely: cards in one server talk over NVLink at
hundreds of GB/s, while servers talk to each other at tens. A ring runs at the pace of its slowest link. Its
$2(N-1)$ steps also each pay the latency, so with very many ranks NCCL switches to a tree.

## Remember

| collective | each rank ends with | each rank sends | used for |
| --- | --- | --- | --- |
| broadcast | one rank's tensor | at most $B$ | equal starting weights |
| all-reduce | the sum | $2B\,(N-1)/N$ | averaging gradients |
| reduce-scatter | its chunk of the sum | $B\,(N-1)/N$ | sharded gradients |
| all-gather | every chunk | $B\,(N-1)/N$ | sharded weights |
| all-to-all | its chunk from each rank | $B\,(N-1)/N$ | routing tokens |

$B$ is the size of the whole tensor. Every rank must make the same calls in the same order, and few large messages
beat many small ones.

## Read more

- Patarasuk and Yuan, [Bandwidth Optimal All-reduce Algorithms for Clusters of Workstations](https://doi.org/10.1016/j.jpdc.2008.09.002), 2009.
- Sergeev and Del Balso, [Horovod](https://arxiv.org/abs/1802.05799), 2018: the ring comes to deep learning.

Next: [Lab 02 · Data parallel](02_data_parallel.ipynb).
"""
