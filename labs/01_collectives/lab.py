# %% [markdown]
r"""
# Lab 01 · Collectives

**Ranks share no memory. How do they add up their gradients, and what does it cost?**

Lab 00 averaged two gradients as if that were free. For a model of 8 billion parameters, a gradient is 16 GB or more, and every rank needs the
average at every step. Every method in this course is made of plain messages and the same five operations for moving such tensors. You will use each, build the most
important one from plain messages, predict its traffic to the byte, and then design a better one for a real cluster.

*You need:* lab 00's ranks and world size. *It takes:* 2 hours, under 1 minute of them computing.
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

A **collective** is an operation that all ranks call together. They live in `torch.distributed`, which everyone imports as `dist`. Before the first one,
the ranks must have found each other and formed a **process group**. `labkit.spawn` does that for you here, and in lab 02 you do it yourself.

To see what a collective does, we give each of three ranks a tensor that is easy to recognise: one counts up from 10, one from 20, and one from 60.
The helper below runs an operation on real ranks, and draws what they held before and after. If we give it a formula for the result, it insists on that too.
"""

# %%
N = 3


def start_values(rank):
    return [10.0, 20.0, 60.0][rank] + torch.arange(N)


def show(title, operation, formula=None):
    after = labkit.spawn(lambda rank, world_size: operation(start_values(rank)), world_size=N)
    if formula:
        for rank in range(N):
            torch.testing.assert_close(after[rank], formula(rank))
    return plots.before_after(title, [start_values(rank) for rank in range(N)], after)


X = torch.stack([start_values(rank) for rank in range(N)])  # [rank, place]: for our formulas only
X

# %% [markdown]
r"""
**All-reduce** combines the ranks' tensors place by place (that is the *reduce*) and leaves the result on every rank
(the *all*). It works in place: it overwrites `x` and returns nothing. Collectives never make tensors, because a second 16 GB is not
something to allocate behind your back.
"""


# %%
def all_reduce(x, op=dist.ReduceOp.SUM):
    dist.all_reduce(x, op)
    return x


show("all_reduce, SUM", all_reduce, lambda rank: X.sum(0))

# %% [markdown]
r"""
In these pictures a value keeps the colour of the rank that it came from, and a new value is grey.

> **Predict.** The sum is only the default. With `AVG` and with `MAX`, what will rank 0 hold? Which of the pictures will have any colour?
"""

# %%
display(show("all_reduce, AVG", lambda x: all_reduce(x, dist.ReduceOp.AVG)))
display(show("all_reduce, MAX", lambda x: all_reduce(x, dist.ReduceOp.MAX)))

# %% [markdown]
r"""
`AVG` is all that data parallelism needs. `MAX` is how ranks agree on a yes or a no: if any of them has seen an overflow, all of them learn of it.
"""

# %% [markdown]
r"""
### Exercise: a mean over all ranks

Each rank has a 1-D tensor of values, such as the loss of each of its examples. The lengths may differ, and may be 0.
Return the mean of **all** the values, on every rank. Do not send the values themselves: what you send must not grow with their number.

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

**Broadcast** copies one rank's tensor to the rest. Data parallelism uses it once, to make the starting weights equal. The receivers make the
very same call as the sender, and need a tensor of the right shape to be overwritten.
"""


# %%
def broadcast(x):
    dist.broadcast(x, src=0)  # rank 0 sends, and on the others x is overwritten
    return x


show("broadcast from rank 0", broadcast, lambda rank: X[0])

# %% [markdown]
r"""
**All-gather** gives every rank everyone's tensor. Nothing is added up, and the result is $N$ times as large as what went in, where $N$ is the world size.
You supply the buffers that it fills. In lab 04 it puts a model together from the pieces that the ranks hold.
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
chunk $r$ of the sum. It is all-gather's mirror image: the result is $N$ times *smaller* than what went in.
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
> **Predict.** What do a reduce-scatter and then an all-gather do? Work it out from the pictures above.
"""

# %%
show("reduce_scatter, then all_gather", lambda x: all_gather(reduce_scatter(x)))

# %% [markdown]
r"""
$$\text{all-reduce} = \text{reduce-scatter} + \text{all-gather}$$

Keep this one. It is how a fast all-reduce is built, and lab 04 saves most of a model's memory by doing some work
between the two halves.
"""

# %% [markdown]
r"""
## 3. The one rule

**Every rank must call the same collectives, in the same order, with the same shapes.** Collectives carry no names.
Your third call simply meets everyone else's third call, whatever they meant by it. Here is the commonest way to break the rule:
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
Rank 0 is the only one that wants the average, but it needs everyone's part to make it. The `if` belongs around the `print` alone.

`labkit.spawn` watches its ranks and names the one at fault. A real job has no such help: rank 0 waits in silence
until a time-out many minutes later, and the error comes from rank 0, which did call the collective. And a hang is the lucky outcome.
Had rank 1 gone on to all-reduce another tensor of the same shape, the two calls would have met, and both ranks would have got a wrong number with no error at all.
"""

# %% [markdown]
r"""
### Exercise: gather tensors of different lengths

`dist.all_gather` needs the same shape on every rank, and real data seldom obliges. Each rank has a 1-D tensor `x` of
any length, even 0. Return all of them joined in rank order, as one tensor of `x`'s type, on every rank.

<details><summary>Hint</summary>

A rank cannot make a buffer of a size that it does not know, so this takes two collectives.

</details>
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
`dist.recv(buffer, src)` each *block*: they return only when the message has gone across. There is no mailbox in between to hold 16 GB, so a
send cannot finish until the other side has said where the bytes should go.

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

Until then the tensors belong to the transfer. The buffer may be half filled, and changing `x` would change what is sent. So every handle needs its `wait()`.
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

Our all-reduce will turn the other way, and must work for two ranks or more, not only for `N`. Send `x` to the right
neighbour, and return what the left one sent. Use sends and receives, and no collective. Leave `x` as it was.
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

The obvious all-reduce sends everything to rank 0, which adds it up and sends the sum back.

![On the left, four ranks each exchange their whole tensor with rank 0 in the middle. On the right, five ranks stand in a ring, with an arrow from each to the next.](figures/ring.png)

With 100 ranks, rank 0 receives 99 tensors through one cable while the other cables lie almost idle. Every rank that you add makes it slower.
The trouble is not the total number of bytes, which is about the same in both pictures. It is that one link carries them all.
"""

# %% [markdown]
r"""
The ring keeps every link busy. Its first half is a reduce-scatter in $N-1$ steps. At each step, every rank passes
**one chunk** to the right, and adds the chunk that arrives from the left to its own copy of that chunk. What it has
just added to is what it passes on next. So each chunk travels round the ring and collects everyone's share. The ranks start with *different* chunks,
so all $N$ chunks are on the move at once:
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
"""

# %% [markdown]
r"""
### Exercise: the first half

`x` is 1-D, and the world size divides its length. Return this rank's chunk of the sum, and leave `x` as it was. Send only to the right, as
`pass_right` does, and use no collective. The check counts your bytes.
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

Return the sum of `x` over the ranks, in `x`'s type and under the same rules. This time `x` may have any shape and size. Flatten it, pad it with zeros until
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
    display(plots.lines(curves, x=sizes, dots=["counted"], title="What one rank sends", xlabel="ranks", ylabel="tensors sent"))

# %% [markdown]
r"""
<details><summary>Open this once you have your formula</summary>

More ranks mean more steps, but smaller chunks, and the two nearly cancel. However many ranks there are, each sends less than twice the tensor.
That is why data parallelism scales. No all-reduce between ranks can do with less: each rank's values must leave it, and the sums must arrive.

</details>

Bytes are not the whole cost, though. A link carries so many bytes a second, its **bandwidth**. But a message also pays a fixed delay, its **latency**,
however small it is. So we expect an all-reduce of $B$ bytes to take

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
Your numbers belong to your machine, but the shape is universal: flat, then rising. On the flat part you pay for the message, and the bytes are free.

> **Predict.** You must all-reduce 4 MB. By your fit, how much slower is it in 1,000 pieces than in one?
"""

# %%
pd.DataFrame({"pieces": n, "milliseconds": round(1000 * (n * latency + 4e6 * per_byte), 1)} for n in (1, 10, 1000))

# %% [markdown]
r"""
A language model has hundreds of separate weight tensors, and many are tiny. Lab 02 has to do something about that.
"""

# %% [markdown]
r"""
## 7. Real links

On your laptop every link is the same. In a cluster they are not. GPUs come in servers, called **nodes**, usually of eight.

![Two nodes of four GPUs each. Inside a node, thick lines join the GPUs through NVLink at 450 GB/s. Thin lines lead from each GPU to a network between the nodes, at 50 GB/s.](figures/nodes.png)

The figures are for H100 cards, in each direction. **NVLink** joins the GPUs of one node. Cheaper cards have only the machine's own bus, **PCIe**, at about 32 GB/s. Take Qwen3-8B's gradient, 16 GB in 16 bits. In a large ring each rank sends about 32 GB. Inside one node that
takes 32 / 450 = 0.07 s. Now let the ring run through two nodes. Only two of its links cross the network, but each of those must carry the same 32 GB, which takes
0.64 s. **A ring runs at the pace of its slowest link.** Meanwhile the other GPUs' network links carry nothing.

Every GPU has a network link of its own, so we could do better by using them all at once:

![Two nodes of three ranks. Fast messages pass between the ranks within each node. Three slow messages cross between the nodes, side by side.](figures/two_levels.png)
"""

# %% [markdown]
r"""
### Build: an all-reduce for two kinds of link

Ranks `0` to `node_size - 1` are in the first node, the next `node_size` ranks in the second, and so on. `node_size` divides the world size.
Return the sum of `x` over all the ranks, in `x`'s shape, and leave `x` as it was. With $B$ the size of `x`, and a little padding aside:

- Use only sends and receives. Any rank may talk to any other.
- No rank may send more than $2B$ in all. That is the ring's price.
- No rank may send more than $2B$ / `node_size` **to other nodes**. With nodes of eight, that makes the slow part eight times as fast.

`x` has some hundreds of values, and any shape. It must also work for one node, and for nodes of one rank. Ours has about 35 lines.

<details><summary>Hint</summary>

An all-reduce has two halves. Between them, how much of the tensor is each rank responsible for? It will help to have ring functions that work on any list of ranks.

</details>
"""


# %% nbgrader={"solution": true, "grade_id": "two_level_all_reduce"}
def two_level_all_reduce(x, node_size):
    ### BEGIN SOLUTION
    rank, world_size = dist.get_rank(), dist.get_world_size()

    def pass_on(chunk, ring):
        place, buffer = ring.index(rank), torch.empty_like(chunk)
        transfers = [dist.isend(chunk, dst=ring[(place + 1) % len(ring)]), dist.irecv(buffer, src=ring[place - 1])]
        for transfer in transfers:
            transfer.wait()
        return buffer

    def reduce_scatter_in(ring, values):
        place, n = ring.index(rank), len(ring)
        chunks = list(values.clone().chunk(n))
        for step in range(n - 1):
            chunks[(place - step - 2) % n] += pass_on(chunks[(place - step - 1) % n], ring)
        return chunks[place]

    def all_gather_in(ring, own):
        place, n = ring.index(rank), len(ring)
        chunks = {place: own}
        for step in range(n - 1):
            chunks[(place - step - 1) % n] = pass_on(chunks[(place - step) % n], ring)
        return torch.cat([chunks[i] for i in range(n)])

    my_node = [other for other in range(world_size) if other // node_size == rank // node_size]
    same_place = [other for other in range(world_size) if other % node_size == rank % node_size]
    flat = torch.cat([x.flatten(), x.new_zeros(-x.numel() % world_size)])

    part = reduce_scatter_in(my_node, flat)  # this node's sum of one node_size-th of the tensor
    part = all_gather_in(same_place, reduce_scatter_in(same_place, part))  # only that part crosses the slow links
    return all_gather_in(my_node, part)[: x.numel()].view(x.shape)
    ### END SOLUTION


# %%
labkit.check("two_level_all_reduce", two_level_all_reduce)

# %%
if labkit.passed("ring_all_reduce") and labkit.passed("two_level_all_reduce"):
    x, crossing = torch.ones(600), {}
    for name, function in {"one ring": ring_all_reduce, "two levels": lambda x: two_level_all_reduce(x, 3)}.items():
        with labkit.record() as recording:
            labkit.spawn(lambda rank, world_size, function: function(x), function, world_size=6)
        sends = recording.to_frame().query("kind == 'send'")
        crossing[name] = np.zeros((6, 6))
        np.add.at(crossing[name], (sends["rank"], sends["peer"].astype(int)), sends["bytes"] / x.nbytes)
    panels = {name: sent.round(2) for name, sent in crossing.items()}
    display(plots.heatmap(panels, title="Two nodes: ranks 0 to 2, and 3 to 5", xlabel="to rank", ylabel="from rank", unit="tensors sent"))

# %% [markdown]
r"""
The slow links are the top right and bottom left quarters of each picture. Compare the largest number there.
"""

# %% [markdown]
r"""
## On GPUs

The calls are the same, and NCCL carries them. At work you write `dist.all_reduce(x)` and no more: NCCL looks at the links when it starts, and lays out
several rings side by side so that every network card has its share. Its $2(N-1)$ steps each pay the latency, so for small tensors or very many ranks it switches to a tree.
But the choice that you just made, of *which* ranks do the heavy talking, comes back as yours to make in labs 05, 08 and 13 to 16.

One more thing changes. A call returns once the work is *queued* on the GPU, so a timer must wait for the result, as ours did.
"""

# %% [markdown]
r"""
## Review

Answer in a few sentences, or with a short calculation. Double-click the cell below each question to write in it.

**1.** A gradient of 4 GB is all-reduced over 16 ranks in a ring. Each link carries 25 GB/s, and each step has a latency of 20 microseconds.
How long does it take? How long would the same 4 GB take as 4,000 separate all-reduces?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_ring_time"}
r"""
### BEGIN SOLUTION
Each rank sends 2 × 15/16 × 4 GB = 7.5 GB, which takes 0.30 s. The 30 steps add 0.6 ms of latency, which is nothing. In 4,000 pieces the bytes
are the same, but the latency is paid 4,000 times: 2.4 s more, so 2.7 s in all, and nine times as long.
### END SOLUTION
"""

# %% [markdown]
r"""
**2.** Each rank keeps its metrics in a dict, which it fills in the order in which they turn up in its own data. At the end it all-reduces each value in a loop over the dict. Give two ways in which this can go wrong, and a cure.
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_same_order"}
r"""
### BEGIN SOLUTION
If the ranks have the same keys in different orders, the calls still match, and different metrics are silently added together. If one rank lacks a key, it makes one call fewer, and the others hang. Agree on one list of names beforehand, and go through it in a fixed order, with zeros for what is missing; better, in one tensor.
### END SOLUTION
"""

# %% [markdown]
r"""
**3.** Name the collective for each job. (a) Each rank has scored a part of the test set, and all want every score. (b) Only rank 0 has loaded the weights.
(c) Each rank has a whole gradient, but will update only its own $N$th of the model. (d) All must stop if any rank's loss is NaN.
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_which_collective"}
r"""
### BEGIN SOLUTION
(a) All-gather. (b) Broadcast. (c) Reduce-scatter. (d) All-reduce of a flag, with `MAX` or `SUM`, which every rank calls at every step, whether or not its own loss is NaN.
### END SOLUTION
"""

# %% [markdown]
r"""
## Remember

| collective | each rank ends with | each rank sends | used for |
| --- | --- | --- | --- |
| broadcast | one rank's tensor | at most $B$ | equal starting weights |
| all-reduce | the sum | the next two rows together | averaging gradients |
| reduce-scatter | its chunk of the sum | $B\,(N-1)/N$ | sharded gradients |
| all-gather | every chunk | $B\,(N-1)/N$ | sharded weights |
| all-to-all | its chunk from each rank | $B\,(N-1)/N$ | routing tokens |

$B$ is the size of the whole tensor. Every rank must make the same calls in the same order. Few large messages
beat many small ones, and the slowest link sets the pace.

## Read more

- Patarasuk and Yuan, [Bandwidth Optimal All-reduce Algorithms for Clusters of Workstations](https://doi.org/10.1016/j.jpdc.2008.09.002), 2009.
- Sergeev and Del Balso, [Horovod](https://arxiv.org/abs/1802.05799), 2018: the ring comes to deep learning.
"""

# %% [markdown]
r"""
## Hand in

Save the notebook, and run `!labkit grade 01_collectives.ipynb` in a new cell. It checks the saved file as your instructor
will, on new inputs. Then hand in that one file.

Next: [Lab 02 · Data parallel](02_data_parallel.ipynb).
"""
