# %% [markdown]
r"""
# Lab 01 · Collectives

**Ranks share no memory. How do they add up their gradients, and what does it cost?**

In lab 00 we averaged two gradients, and did not ask what that costs. For a model of 8 billion parameters, one gradient is 16 GB or more, and every rank needs the
average at every step. Every method in this course moves such tensors with plain messages and with five standard operations.

In this lab you use each of the five operations. You build the most important one from plain messages, and predict exactly how many bytes it sends.
Then you design a better version of it for a real cluster.

*You need:* lab 00's ranks and world size. *It takes:* 2 hours of your time. The computer needs under 1 minute.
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

A **collective** is an operation that all the ranks call together. PyTorch's collectives are in `torch.distributed`, which is usually imported as `dist`.
Before the first collective, the ranks must connect to each other and form a **process group**. Here `labkit.spawn` does that for you. In lab 02 you will do it yourself.

To see what a collective does, we give each of three ranks a tensor that is easy to recognise. Rank 0's tensor counts up from 10, rank 1's from 20, and rank 2's from 60.
The helper `show` runs an operation on real ranks, and draws what each rank held before and after. If we also give it a formula for the result, it checks the result against that formula.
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
**All-reduce** combines the ranks' tensors element by element, usually by adding them. To combine values in this way is called to *reduce* them.
The word *all* says that every rank gets the result.

All-reduce works **in place**: it overwrites `x` with the result, and it returns `None`. So write `dist.all_reduce(x)` on a line of its own, and never `x = dist.all_reduce(x)`.
The other collectives also write into tensors that you give them. A tensor can be 16 GB, so PyTorch lets you decide when to allocate another one.
"""


# %%
def all_reduce(x, op=dist.ReduceOp.SUM):
    dist.all_reduce(x, op)
    return x


show("all_reduce, SUM", all_reduce, lambda rank: X.sum(0))

# %% [markdown]
r"""
In these pictures, a value keeps the colour of the rank that it came from. A newly computed value is grey.

> **Predict.** The sum is only the default way to reduce. What will rank 0 hold after an all-reduce with `AVG`, and after one with `MAX`? Which of the two pictures will have any colour?
"""

# %%
display(show("all_reduce, AVG", lambda x: all_reduce(x, dist.ReduceOp.AVG)))
display(show("all_reduce, MAX", lambda x: all_reduce(x, dist.ReduceOp.MAX)))

# %% [markdown]
r"""
With `AVG`, every rank holds 30, 31 and 32. These are new values, so they are grey. With `MAX`, every rank holds 60, 61 and 62, which all came from rank 2 and keep its colour.

Data parallelism uses `AVG` for the gradients. Ranks use `MAX` to agree on a yes or a no. For example, each rank contributes 1 if its loss has overflowed, and 0 if it has not.
The maximum then tells every rank whether any rank had an overflow.
"""

# %% [markdown]
r"""
### Exercise: a mean over all ranks

Each rank has a 1-D tensor `values`, such as the loss of each of its examples. The ranks' tensors may have different lengths, and some may be empty.
Return the mean of **all** the values of all the ranks. Every rank must return that same number. Do not send the values themselves: the number of bytes that
you send must not depend on how many values there are.

The check calls your function inside each rank. There you can use `dist.get_rank()` and `dist.get_world_size()`, and you can use `print` to see what happens.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Rank 0 has one value, and rank 1 has a thousand. Is the mean of all the values equal to the mean of the two ranks' means? Which two numbers is every mean made of?

### Hint 2

A mean is a sum divided by a count. Sums can be added up over the ranks, and so can counts. So reduce those two numbers, and divide only at the end.
A collective works only on tensors, so the count must be put into a tensor too.

### Hint 3

Rank 0 has [1, 2, 3], and rank 1 has [10]. Rank 0's sum and count are 6 and 3. Rank 1's are 10 and 1. After the all-reduce, both ranks hold 16 and 4, so both return 4.
The mean of the two means would be 6, which is wrong. An empty rank contributes 0 and 0.

### Why the answer works

Means cannot be added up over ranks that have different numbers of values, but sums and counts can. Both numbers go into one tensor, so one collective is enough.
An empty tensor has the sum 0, so a rank with no values needs no special case.
"""

# %% [markdown]
r"""
## 2. The other four

**Broadcast** copies one rank's tensor to all the other ranks. Data parallelism uses it once, to make the starting weights equal. The receiving ranks make
exactly the same call as the sending rank. Each receiver must pass a tensor of the right shape, which the broadcast overwrites.
"""


# %%
def broadcast(x):
    dist.broadcast(x, src=0)  # rank 0 sends, and on the others x is overwritten
    return x


show("broadcast from rank 0", broadcast, lambda rank: X[0])

# %% [markdown]
r"""
**All-gather** gives every rank the tensors of all the ranks. Nothing is added up. We write $N$ for the world size, so the result is $N$ times as large as each rank's input.
You give it a list of $N$ empty tensors, called *buffers*, and it fills them. In lab 04, all-gather puts a layer together from the pieces that the ranks hold.
"""


# %%
def all_gather(x):
    pieces = [torch.empty_like(x) for _ in range(N)]
    dist.all_gather(pieces, x)
    return torch.cat(pieces)


show("all_gather", all_gather, lambda rank: X.flatten())

# %% [markdown]
r"""
**Reduce-scatter** cuts each rank's tensor into $N$ equal **chunks**, and adds up the ranks' tensors as all-reduce does. But rank $r$ gets only
chunk $r$ of the sum. So the result is $N$ times *smaller* than each rank's input, which is the opposite of all-gather.
"""


# %%
def reduce_scatter(x):
    mine = torch.empty(len(x) // N)
    dist.reduce_scatter(mine, list(x.chunk(N)))
    return mine


show("reduce_scatter", reduce_scatter, lambda rank: X.sum(0)[rank : rank + 1])

# %% [markdown]
r"""
**All-to-all** also cuts each tensor into $N$ chunks, and sends a different chunk to each rank. Chunk $j$ of rank $i$ becomes chunk $i$ of rank $j$. If you write the ranks'
tensors as the rows of a matrix, all-to-all transposes that matrix. In lab 08, all-to-all sends each token to the rank that can process it.
"""


# %%
def all_to_all(x):
    received = torch.empty_like(x)
    dist.all_to_all_single(received, x)
    return received


show("all_to_all", all_to_all, lambda rank: X[:, rank])

# %% [markdown]
r"""
> **Predict.** We run a reduce-scatter, and then an all-gather of its result. What does each rank hold at the end? Work it out from the pictures above.
"""

# %%
show("reduce_scatter, then all_gather", lambda x: all_gather(reduce_scatter(x)))

# %% [markdown]
r"""
Each rank holds the whole sum. The reduce-scatter gave each rank one chunk of the sum, and the all-gather gave every rank all of those chunks. So the two together are an all-reduce:

$$\text{all-reduce} = \text{reduce-scatter} + \text{all-gather}$$

Remember this equation. You will use it in section 5 to build a fast all-reduce. Lab 04 saves most of the memory of training by updating the weights
between these two halves.
"""

# %% [markdown]
r"""
## 3. The one rule

**Every rank must call the same collectives, in the same order, with the same shapes.** The reason is that collectives have no names.
One rank's third call is matched with the third call of every other rank, whatever those calls were meant for. The next cell shows the most common way to break the rule.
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
Only rank 0 wants the average, but the average needs every rank's loss. So every rank must call the all-reduce, and only the `print` belongs inside the `if`.

`labkit.spawn` watches its ranks, and tells you which rank is at fault. A real job gives you no such help. There, rank 0 waits with no message
until a time-out ends the job, many minutes later. The error then comes from rank 0, although rank 1 is the one that skipped the call.

A job that waits like this is said to *hang*, and something worse than a hang can happen. Suppose that rank 1 had gone on to all-reduce another tensor of the same shape.
The two calls would have been matched, and both ranks would have got a wrong number with no error at all.
"""

# %% [markdown]
r"""
### Exercise: gather tensors of different lengths

`dist.all_gather` needs the same shape on every rank, but real data often has different lengths. Each rank has a 1-D tensor `x` of
any length, which may be 0. Return one tensor that holds rank 0's values, then rank 1's values, and so on. It must have the same `dtype` as `x`, and every rank must return it.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

A rank must make its buffers before the all-gather. What does it need to know about the other ranks first, and how can it find that out?

### Hint 2

Use two all-gathers. The first one collects every rank's length, as a tensor of one element. Then each rank adds zeros to its tensor until it is as long as the longest.
This is called *padding*. The second all-gather collects the padded tensors. Finally, use the lengths to cut the padding off each piece.

### Hint 3

Rank 0 has [5, 0], and rank 1 has [7, 8, 9]. The first all-gather gives both ranks the lengths 2 and 3. Rank 0 pads its tensor to [5, 0, 0].
The second all-gather gives both ranks [5, 0, 0] and [7, 8, 9]. Keep 2 values of the first piece and 3 of the second, which gives [5, 0, 7, 8, 9].
The first 0 is real data, so you cannot find the padding by looking for zeros. `x.new_zeros(n)` makes zeros of the same `dtype` as `x`.

### Why the answer works

The lengths have the same shape on every rank, so they can be gathered directly. After that, every rank knows the longest length, and can pad to the same shape.
The lengths also say exactly where each piece's padding begins.
"""

# %% [markdown]
r"""
## 4. Messages

A collective is built from messages that go from one rank to one other rank. `dist.send(x, dst)` sends a message, and `dist.recv(buffer, src)` receives one.
Both calls *block*, which means that they do not return until the message has been transferred. There is no place between the ranks to store a message of 16 GB.
So a send cannot finish until the other rank has called `recv`, and has given a buffer for the bytes.

Now arrange the ranks in a circle, which is called a **ring**. Each rank has a *right* neighbour, `(rank + 1) % N`, and a *left* neighbour, `(rank - 1) % N`.

> **Predict.** Every rank first sends to one neighbour, and then receives from the other. What happens?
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
No rank ever finishes. Every rank waits in `send` for its neighbour to call `recv`, but that neighbour is waiting in `send` too. This is called a **deadlock**.

To avoid it, *start* both transfers first, and only then wait for them. `dist.isend` and `dist.irecv` start a transfer and return at once.
Each returns a *handle*, and the handle's `wait()` blocks until that transfer is done.

Do not use the tensors before `wait()` has returned. The buffer may be only half filled, and if you change `x`, you may change what is sent. So call `wait()` on every handle.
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

The all-reduce that you will build passes its chunks to the right. Send `x` to the right neighbour, and return the tensor that the left neighbour has sent.
`x` has the same shape on every rank. Your function must work for any world size from two up, so do not use `N`. Use only sends and receives, and no collective. Do not change `x`.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Look at `pass_left` above. Which two things in it decide the direction? Which name in it would be wrong with four ranks?

### Hint 2

Make an empty buffer with the shape of `x`. Start a send to the right neighbour, and start a receive from the left neighbour. Wait for both, and then return the buffer.
Ask `dist` for the rank and for the world size.

### Hint 3

With four ranks, rank 0 sends to rank 1 and receives from rank 3. Rank 3 sends to rank 0 and receives from rank 2. Python's `%` gives both of these
wrapped numbers: 4 % 4 is 0, and -1 % 4 is 3.

### Why the answer works

Each rank starts its send and its receive before it waits for either, so no rank blocks while its neighbour is also blocked. The result goes into a new buffer,
because `x` must stay unchanged while it is being sent.
"""

# %% [markdown]
r"""
## 5. Build the ring all-reduce

The simplest all-reduce sends every tensor to rank 0. Rank 0 adds the tensors up, and sends the sum back to every rank.

![On the left, four ranks each exchange their whole tensor with rank 0 in the middle. On the right, five ranks stand in a ring, with an arrow from each to the next.](figures/ring.png)

With 100 ranks, rank 0 must receive 99 tensors through its one cable, or *link*, while the other links have almost nothing to do. Every rank that you add makes this slower.
The total number of bytes is about the same in both pictures. The problem on the left is that one link has to carry all of them.
"""

# %% [markdown]
r"""
The ring all-reduce, on the right, uses all the links at the same time. Its first half is a reduce-scatter, which takes $N-1$ steps. In each step, every rank does two things:

1. It sends **one chunk** to its right neighbour.
2. It receives one chunk from its left neighbour, and adds it to its own copy of that same chunk.

In the next step, the rank sends the chunk that it has just added to. So each chunk travels round the ring, and every rank on the way adds its own values to it.
Each rank starts with a *different* chunk, so all $N$ chunks travel at the same time. The picture shows whose values have been added into each chunk after each step.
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
Follow chunk 0 in the picture. In the first step, rank 1 sends it to rank 2, which adds its own values. In the second step, rank 2 sends it to rank 0, which adds its own values.
Chunk 0 now holds the values of all three ranks, and it is on rank 0, where a reduce-scatter must leave it.

In general, we number the steps $s = 0, \dots, N-2$. In step $s$, rank $r$ sends chunk $(r - s - 1) \bmod N$.
"""

# %% [markdown]
r"""
### Exercise: the first half

Write the ring's reduce-scatter. `x` is 1-D, and its length is a multiple of the world size. On rank $r$, return chunk $r$ of the sum of all the ranks' tensors. Do not change `x`.
Send only to the right neighbour, and use no collective. You can call your `pass_right`. The check counts the bytes that you send, and allows $N-1$ chunks.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

The formula above says which chunk *you* send in step $s$. Your left neighbour uses the same formula with its own rank. So which chunk arrives at your rank?

### Hint 2

Loop over the $N-1$ steps. In each step, give `pass_right` the chunk that the formula names. It returns the chunk that your left neighbour has sent.
Add that to your own chunk with the *same number as the one that arrived*, which is not the number that you sent. After the loop, one of your chunks is complete.

### Hint 3

With three ranks, the steps are:

| step | rank 0 | rank 1 | rank 2 |
| --- | --- | --- | --- |
| 0 | sends chunk 2, adds to chunk 1 | sends chunk 0, adds to chunk 2 | sends chunk 1, adds to chunk 0 |
| 1 | sends chunk 1, adds to chunk 0 | sends chunk 2, adds to chunk 1 | sends chunk 0, adds to chunk 2 |

Print the two chunk numbers that your code uses in each step, and compare them with this table.

### Why the answer works

The left neighbour is rank $r - 1$, so in step $s$ it sends chunk $r - s - 2$. That is the chunk to add to, and it is the chunk that this rank sends in the next step.
In the last step, $s = N - 2$, the chunk that arrives is $r - N$, which is $r$ modulo $N$. It has visited every other rank, so it is complete.
"""

# %% [markdown]
r"""
### Exercise: the whole all-reduce

After the reduce-scatter, each rank has one finished chunk of the sum. The second half of the all-reduce is an all-gather, which takes $N-1$ more steps.
In the first step, each rank sends its own finished chunk to the right. In each later step, it sends the chunk that it has just received. Nothing is added in this half.

Return the sum of `x` over all the ranks, with the shape and the `dtype` of `x`. This time `x` may have any shape, and the world size need not divide its number of elements.
The other rules are the same: do not change `x`, send only to the right, and use no collective. You may send $2(N-1)$ chunks.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Your `ring_reduce_scatter` needs a 1-D tensor that cuts into equal chunks. What can you add to `x` to get such a tensor, without changing the sum?
In the second half, which chunk number arrives in each step?

### Hint 2

Flatten `x`, and pad it with zeros until the world size divides its length. Call your reduce-scatter. Then pass finished chunks to the right $N-1$ times, and store each chunk that arrives
under its own chunk number. Finally, join the chunks in the order of their numbers, cut off the padding, and restore the shape.

### Hint 3

Take three ranks, and an `x` of 2 × 5 = 10 values. Pad it to 12 values, so that each chunk has 4. After the reduce-scatter, rank 1 holds chunk 1.
In step 0, rank 1 sends chunk 1 and receives chunk 0. In step 1, it sends chunk 0 and receives chunk 2. So the chunks reach it in the order 1, 0, 2,
but it must join them in the order 0, 1, 2. Then it keeps the first 10 values.

### Why the answer works

Zeros add nothing to a sum, so padding does not change the real values. In the all-gather, the chunk that arrives in step $s$ started $s + 1$ places to the left,
so its number is $r - s - 1$. Each chunk is stored under its number, because the chunks arrive in a different order on each rank.
"""

# %% [markdown]
r"""
`labkit.record()` records every message that the ranks send inside its `with` block. The next cell uses it to show your ring at work.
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

A tensor has `nbytes` bytes. Return the number of bytes that **one rank** sends in a ring all-reduce of that tensor. Ignore the padding.

> **Predict.** We go from 2 ranks to 1,000 ranks. Does each rank then send 500 times as many bytes, twice as many, or the same number?
"""


# %% nbgrader={"solution": true, "grade_id": "ring_bytes_sent"}
def ring_bytes_sent(nbytes, world_size):
    ### BEGIN SOLUTION
    return 2 * (world_size - 1) * nbytes / world_size
    ### END SOLUTION


# %%
labkit.check("ring_bytes_sent", ring_bytes_sent)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

How many times does one rank call `pass_right` in your all-reduce? How large is each message?

### Hint 2

Count the steps of both halves. In each step a rank sends one chunk, and a chunk is an equal share of the tensor. Multiply the number of steps by the size of a chunk.

### Hint 3

Take 1,200 bytes and four ranks. A chunk has 300 bytes. The reduce-scatter has 3 steps, and so has the all-gather. One rank sends 6 chunks, which is 1,800 bytes.

### Why the answer works

Each half has $N - 1$ steps, and each step sends one chunk of $B/N$ bytes. The total is $2B(N-1)/N$, which is always less than $2B$.
"""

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
<details><summary>Open this when you have your formula</summary>

Each rank sends about twice as many bytes. With 2 ranks it sends the size of the tensor once, and with 1,000 ranks it sends 1.998 times that size.
More ranks need more steps, but the chunks are smaller, and the two effects almost cancel. This is why data parallelism works with very many ranks.
No all-reduce that only sends messages between the ranks can send less, because each rank must send out its own values and must receive the sums.

</details>

The number of bytes is not the whole cost. The **bandwidth** of a link is the number of bytes that it carries in a second. Each message also has a fixed delay, however small the message is.
That delay is called the **latency**. A ring all-reduce of $B$ bytes has $2(N-1)$ steps, and each step sends one message of $B/N$ bytes. So it takes

$$t = 2(N-1)\left(\text{the link's latency} + \frac{B/N}{\text{the link's bandwidth}}\right).$$

For a given number of ranks, that is a fixed time, plus a time that grows in proportion to $B$. So we can also describe the *whole all-reduce* by one latency and one bandwidth:

$$t = \text{latency} + \frac{B}{\text{bandwidth}}.$$

The next cell times PyTorch's own all-reduce, for sizes from 4 bytes to 64 MiB. It then finds the values of these two numbers that fit the times best.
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
Your numbers depend on your machine, but the curve has the same shape everywhere. It is flat for small messages, where almost all the time is latency.
It rises for large messages, where almost all the time goes into moving the bytes.

> **Predict.** You must all-reduce 4 MB. Use the latency and the bandwidth printed above. How much longer does it take in 1,000 small pieces than in one piece?
"""

# %%
pd.DataFrame({"pieces": n, "milliseconds": round(1000 * (n * latency + 4e6 * per_byte), 1)} for n in (1, 10, 1000))

# %% [markdown]
r"""
The bytes are the same in every row, but 1,000 pieces pay the latency 1,000 times. That takes far longer than moving the 4 MB. This matters, because a language model
has hundreds of separate weight tensors, and many of them are tiny. In lab 02 you will join their gradients into a few large messages.
"""

# %% [markdown]
r"""
## 7. Real links

On your laptop, all the links between ranks are equally fast. In a cluster they are not. The GPUs are installed in servers, which are called **nodes**. A node usually has eight GPUs.

![Two nodes of four GPUs each. Inside a node, thick lines join the GPUs through NVLink at 450 GB/s. Thin lines lead from each GPU to a network between the nodes, at 50 GB/s.](figures/nodes.png)

The speeds in the picture are for H100 cards, in each direction. A fast link called **NVLink** joins the GPUs inside one node. Cheaper cards have no NVLink,
and use the machine's ordinary connection, **PCIe**, at about 32 GB/s. Between nodes, each GPU has its own network link of 50 GB/s.

Take the gradient of Qwen3-8B, which is 16 GB with 16-bit numbers. In a large ring, each rank sends about twice that, or 32 GB.

- Inside one node, this takes 32 / 450 = 0.07 s.
- Now let the ring run through two nodes. Only two of the ring's links cross the network, but each of them must still carry 32 GB. That takes 32 / 50 = 0.64 s.

In every step, all the ranks wait for the slow links. So **a ring is only as fast as its slowest link.** During all that time, the network links of the other GPUs carry nothing.
We could do better if every GPU sent a small part of the data through its own network link, all at the same time:

![Two nodes of three ranks. Fast messages pass between the ranks within each node. Three slow messages cross between the nodes, side by side.](figures/two_levels.png)
"""

# %% [markdown]
r"""
### Build: an all-reduce for two kinds of link

Write an all-reduce that sends little data between nodes. This is known as a *hierarchical* all-reduce. Ranks `0` to `node_size - 1` are in the first node,
the next `node_size` ranks are in the second node, and so on. `node_size` divides the world size.

Return the sum of `x` over all the ranks, with the shape and the `dtype` of `x`. Do not change `x`. We write $B$ for the size of `x` in bytes. Apart from a little padding, these limits hold:

- Use only sends and receives. Any rank may send to any other rank.
- No rank may send more than $2B$ in total, which is what the ring sends.
- No rank may send more than $2B$ / `node_size` **to other nodes**. With eight ranks in a node, each slow link then carries an eighth of what it carries in the ring.

`x` has a few hundred values, and may have any shape. Your function must also work when there is only one node, and when each node has only one rank. Our answer has about 35 lines.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

An all-reduce is a reduce-scatter and then an all-gather. Suppose that you do only the reduce-scatter, among the ranks of one node. How large is the piece that each rank then holds,
and what is still missing from that piece?

### Hint 2

Work in three phases. First, reduce-scatter inside each node. Second, all-reduce each piece among the ranks that hold that same piece in the different nodes.
Third, all-gather inside each node. All three phases are rings, but over different sets of ranks. So write ring helpers that take a *list of ranks*,
and use a rank's position in that list where you used its rank before.

### Hint 3

Take six ranks in two nodes, 0 to 2 and 3 to 5, and 600 values.

1. The rings [0, 1, 2] and [3, 4, 5] each do a reduce-scatter. Rank 1 now holds values 200 to 399, added up over the first node. Rank 4 holds the same values for the second node.
2. The rings [0, 3], [1, 4] and [2, 5] each do an all-reduce of their 200 values. Only this phase crosses the network.
3. The rings [0, 1, 2] and [3, 4, 5] each do an all-gather.

If you pad the tensor once, to a multiple of the world size, then every cut is even. A ring of one rank takes zero steps.

### Why the answer works

After the reduce-scatter inside a node, each rank holds only $B$ / `node_size` bytes. The all-reduce between the nodes sends less than twice that piece, which meets the limit.
The ranks at the same position in each node form their own ring, so all the network links work at the same time. The total that a rank sends is the same as in one large ring.
"""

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
Each square shows how much one rank sent to another. The squares in the top right and bottom left quarters are the slow links between the nodes.
With one ring, two slow links each carry 1.67 times the tensor. With two levels, six slow links each carry 0.33 times the tensor, so the slow part takes a fifth of the time.
"""

# %% [markdown]
r"""
## On GPUs

On GPUs you make the same calls, and the NCCL library carries them out. At work you simply write `dist.all_reduce(x)`. When NCCL starts, it looks at the machine's links.
It then sets up several rings side by side, so that every network card carries a share of the data. Each of a ring's $2(N-1)$ steps pays the latency once,
so for small tensors or very many ranks, NCCL sends the data along a tree instead, which needs fewer steps.

NCCL cannot decide *which* ranks have to exchange the most data. You will make that choice in labs 05, 08 and 13 to 16, and you will again keep the heavy traffic inside a node.

One more thing is different on a GPU. A call returns as soon as its work is *queued*, which is before the work is done. So a timer must wait for the result, as our timer in section 6 did.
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
**2.** Each rank keeps its metrics in a dict. A rank adds a key to its dict when that metric first appears in the rank's own data. At the end, each rank loops over its dict, and all-reduces each value.
Give two ways in which this can go wrong, and one way to fix it.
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

| collective | what each rank has at the end | what each rank sends | what it is used for |
| --- | --- | --- | --- |
| broadcast | one rank's tensor | at most $B$ | making the starting weights equal |
| all-reduce | the sum | the next two rows added together | averaging gradients |
| reduce-scatter | its own chunk of the sum | $B\,(N-1)/N$ | giving each rank a part of the gradient |
| all-gather | every rank's chunk | $B\,(N-1)/N$ | putting weights together from their parts |
| all-to-all | one chunk from each rank | $B\,(N-1)/N$ | sending tokens to other ranks |

$B$ is the size of the whole tensor, and $N$ is the world size.

- Every rank must call the same collectives, in the same order, with the same shapes.
- A few large messages are faster than many small ones, because each message pays the latency.
- A ring is only as fast as its slowest link.

## Read more

- Patarasuk and Yuan, [Bandwidth Optimal All-reduce Algorithms for Clusters of Workstations](https://doi.org/10.1016/j.jpdc.2008.09.002), 2009.
- Sergeev and Del Balso, [Horovod](https://arxiv.org/abs/1802.05799), 2018: the library that made the ring all-reduce common in deep learning.
"""

# %% [markdown]
r"""
## Hand in

Save the notebook, and run `!labkit grade 01_collectives.ipynb` in a new cell. It checks the saved file as your instructor
will, on new inputs. Then hand in that one file.

Next: [Lab 02 · Data parallel](02_data_parallel.ipynb).
"""
