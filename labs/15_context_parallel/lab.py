# %% [markdown]
r"""
# Lab 15 · Context parallel

**One sequence is too long for one GPU. But every token must see all the tokens before it. How can we split the sequence?**

In **context parallelism** (CP), each rank keeps a part of every sequence, through the whole model. The norms, the MLPs and the loss work on one token at a time, so they need no change. Only attention needs the tokens of the other ranks.

You first learn to compute attention in pieces. That is the idea inside FlashAttention, which you met in lab 03. Then you spread attention over ranks in two different ways: ring attention and Ulysses.

*You need:* lab 01's ring and all-to-all, and labs 12 and 13. *It takes:* 6 hours of your time. The computer needs 1 minute.
"""

# %% tags=["parameters"]
TIER = "cpu"

# %% tags=["setup"]
import json
import math
import os
import uuid

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import labkit
from labkit import plots

lab = labkit.start(TIER)

# %% [markdown]
r"""
## 1. Why long sequences run out of memory

Each attention head has three matrices, with one row for each token: the queries $Q$, the keys $K$ and the values $V$. A row has $d$ numbers, and $d$ is called `head_dim`. The head's output is

$$O = \text{softmax}\!\left(\frac{QK^\top}{\sqrt{d}}\right) V$$

The matrix $S = QK^\top / \sqrt{d}$ holds the **scores**. It has one row for each query and one column for each key, so its size is the *square* of the sequence length. With 131,072 tokens and 32 heads, the scores of one layer take 1.1 TB in bf16.

The next cell measures a small Qwen3 twice. With `eager`, transformers computes the formula as it is written above. With `sdpa`, it calls PyTorch's fused attention kernel.

> **Predict.** When the sequence length doubles, by what factor does each curve grow?
"""

# %%
lengths, peaks = [256, 512, 1024, 2048], {}
for kind in ("eager", "sdpa"):
    model, peaks[kind] = labkit.tiny_model("tiny", attn_implementation=kind), []
    for length in lengths:
        ids = torch.ones(1, length, dtype=torch.long)
        with labkit.MemoryTracker() as tracker:
            model(ids, labels=ids, use_cache=False).loss.backward()
        peaks[kind].append(tracker.peak / 1e6)
plots.lines(peaks, x=lengths, title="Measured: one forward and backward pass", xlabel="tokens", ylabel="peak, MB")

# %% [markdown]
r"""
With `eager`, the memory grows almost four times when the length doubles. With `sdpa`, it only doubles. The fused kernel never holds the whole matrix of scores, and section 2 shows how it avoids that.

But the remaining activations still grow in proportion to the length. Even with activation checkpointing, Qwen3-8B saves the inputs of its 36 layers. That is 0.3 MB for each token. The layer that is being recomputed needs about as much again.
FSDP does not help here, because it shards only the model states.
"""


# %%
def needs(seq_len, **options):
    parts = labkit.plan("Qwen3-8B", gpus=8, strategy="fsdp2", seq_len=seq_len, **options).peak.parts
    return {"activations": parts["activations"] / 1e9, "the rest": (sum(parts.values()) - parts["activations"]) / 1e9}


rows = {f"{thousands}k tokens": needs(1024 * thousands) for thousands in (32, 128, 512)} | {
    "512k tokens, CP 8": needs(1024 * 512, cp_size=8)
}
plots.bars(
    rows,
    limit=85.5,
    limit_label="an H100",
    title="Planned: Qwen3-8B under FSDP on 8 GPUs",
    xlabel="GB on each GPU",
    digits=0,
)

# %% [markdown]
r"""
At 512,000 tokens, the activations alone are several times as large as the GPU. With CP 8, each GPU holds an eighth of the tokens, and the run fits.

Lab 13's tensor parallelism with sequence parallelism would also divide the activations. But it cannot use more ranks than the model has key and value heads, which is 8 here. And it is too slow outside a node. CP has neither limit.
CP does not split the weights, so we let FSDP shard them over the same ranks.

## 2. Attention in pieces

We want to compute attention on a few keys at a time. The difficulty is the softmax. Take one query, with the score $s_j$ for key $j$. Its output is a weighted mean of the values:

$$O = \frac{\sum_j e^{s_j}\, v_j}{Z} \qquad\text{where}\qquad Z = \sum_j e^{s_j}$$

The sum $Z$ runs over *all* the keys. So no weight is known until all the scores are known.

Now cut the keys into two **blocks**, $A$ and $B$. Attend to each block as if the other did not exist. That gives two outputs, $O_A$ and $O_B$. Also keep the two sums that you divided by, $Z_A$ and $Z_B$. Then we can undo each division, add, and divide by the right sum:

$$Z = Z_A + Z_B \qquad\qquad O = \frac{Z_A\,O_A + Z_B\,O_B}{Z}$$

For example, if $Z_A$ = 3 and $Z_B$ = 1, then $O = \frac34 O_A + \frac14 O_B$. This is exact.

![One query attends to two blocks of keys separately, and gets an output and a log-sum-exp from each. The true output is the mean of the two, weighted by each block's share of the total sum.](figures/merge.png)

In a program we cannot store $Z$ itself, because $e^s$ overflows in fp32 at $s$ = 89. So we store its logarithm, $\ell = \log Z$. It is called the **log-sum-exp**, or LSE. With $Z = e^\ell$, the two formulas become

$$\ell = \log\big(e^{\ell_A} + e^{\ell_B}\big) \qquad\qquad O = e^{\ell_A - \ell}\,O_A + e^{\ell_B - \ell}\,O_B$$

The result is again an output with an LSE. So we can merge it with a third block, then with a fourth, and so on. This method is called the **online softmax**.

The function `attend_block` below attends to one block. Attention is *causal*: a query sees only the keys at its own position and at earlier positions. So the function is given each token's position in the whole sequence. The tokens can then be any tokens, in any order.
"""


# %% tags=["setup"]
def scores_of(q, k, q_positions, k_positions):
    """q and k are [batch, heads, tokens, head_dim]. Returns [batch, heads, q's tokens, k's tokens], with -inf for the future."""
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    return scores.masked_fill(k_positions > q_positions[:, None], -math.inf)


def attend_block(q, k, v, q_positions, k_positions):
    """Return the output, with the shape of q, and the LSE, which is [batch, heads, tokens, 1].

    A query that sees no key of this block gets the output 0 and the LSE -inf.
    """
    scores = scores_of(q, k, q_positions, k_positions)
    lse = scores.logsumexp(dim=-1, keepdim=True)
    return (scores - lse).exp().nan_to_num() @ v, lse


# %% [markdown]
r"""
### Exercise: merge two blocks

The arguments are two results of `attend_block` for the same queries. Each output has the shape `[batch, heads, tokens, head_dim]`, and each LSE has the shape `[batch, heads, tokens, 1]`. Return the output and the LSE of both blocks together, in the same shapes.

- An LSE can be in the thousands, and it can be positive or negative.
- An LSE is `-inf` if the query sees no key of that block. This must never cause a NaN. If both LSEs of a query are `-inf`, its merged output is 0, and its merged LSE is `-inf`.

Two rules hold for every exercise of this lab. Do not change the arguments in place. And autograd need not pass through your function, unless the exercise asks for that.
"""


# %% nbgrader={"solution": true, "grade_id": "merge_blocks"}
def merge_blocks(out_a, lse_a, out_b, lse_b):
    ### BEGIN SOLUTION
    lse = torch.logaddexp(lse_a, lse_b)
    share_a, share_b = (lse_a - lse).exp().nan_to_num(), (lse_b - lse).exp().nan_to_num()
    return share_a * out_a + share_b * out_b, lse
    ### END SOLUTION


# %%
labkit.check("merge_blocks", merge_blocks)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

The formulas have three exponentials with an LSE in them. Which of them overflow when an LSE is 1,000, and which cannot? And what does `-inf` minus `-inf` give?

### Hint 2

First compute the merged LSE. PyTorch has a function for $\log(e^a + e^b)$ that never overflows: `torch.logaddexp`. Then compute each block's share, which is the exponential of its LSE minus the merged LSE.
If both LSEs are `-inf`, that difference is NaN, so replace a NaN share by 0. Last, multiply each output by its share, and add.

### Hint 3

| $\ell_A$ | $\ell_B$ | $\ell$ | the share of A | the share of B |
| --- | --- | --- | --- | --- |
| log 3 | 0 | log 4 | 0.75 | 0.25 |
| 1000 | 1000 | 1000.69 | 0.5 | 0.5 |
| -inf | 2 | 2 | 0 | 1 |
| -inf | -inf | -inf | 0 | 0 |

In the first row, the outputs 8 and 4 merge to 0.75 × 8 + 0.25 × 4 = 7.

### Why the answer works

The merged LSE is at least as large as either block's LSE. So both exponents are at most 0, and the shares lie between 0 and 1. A query that sees no key at all has no weights, so both its shares are 0.
"""

# %% [markdown]
r"""
### Exercise: blockwise attention

Compute causal attention for a whole sequence, in one process. `q`, `k` and `v` all have the shape `[batch, heads, tokens, head_dim]`. Return only the output, which has that shape too.

- No tensor of scores may be larger than `block` queries by `block` keys. `block` need not divide the number of tokens.
- If all the keys of a block come after all the queries of a block, skip that pair of blocks.
- Use `attend_block` and your `merge_blocks`. Do not call PyTorch's fused kernel, because you are building what is inside it.
"""


# %% nbgrader={"solution": true, "grade_id": "blockwise_attention"}
def blockwise_attention(q, k, v, block):
    ### BEGIN SOLUTION
    blocks, outputs = torch.arange(q.shape[2]).split(block), []
    for number, rows in enumerate(blocks):
        out, lse = attend_block(q[:, :, rows], k[:, :, rows], v[:, :, rows], rows, rows)
        for columns in blocks[:number]:
            out, lse = merge_blocks(
                out, lse, *attend_block(q[:, :, rows], k[:, :, columns], v[:, :, columns], rows, columns)
            )
        outputs.append(out)
    return torch.cat(outputs, dim=2)
    ### END SOLUTION


# %%
labkit.check("blockwise_attention", blockwise_attention)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Draw the matrix of scores as a grid of blocks. For one row of that grid, which blocks have any score that is not masked? And which output and LSE should that row start with, before the first merge?

### Hint 2

Cut the positions 0, 1, 2, … into blocks. Write an outer loop over the blocks of queries. For each, first attend to the keys of the same block. Then loop over the *earlier* blocks of keys: attend to each, and merge it into the running result.
Give `attend_block` the positions in the whole sequence. At the end, join the blocks' outputs along the dimension of the tokens.

### Hint 3

With 5 tokens and `block` = 2, the blocks of positions are [0, 1], [2, 3] and [4].

| queries | attend to the keys |
| --- | --- |
| [0, 1] | [0, 1] |
| [2, 3] | [2, 3] and [0, 1] |
| [4] | [4], [0, 1] and [2, 3] |

That makes 6 calls of `attend_block`. If you prefer to start each row from an empty result, its output is 0 and its LSE is `-inf`.

### Why the answer works

Merging is exact in any order, so the running result always equals attention over the keys that have been seen so far. Only one block of scores exists at a time. The blocks after the diagonal are completely masked, so skipping them saves almost half the work.
"""

# %%
if labkit.passed("blockwise_attention"):
    q, k, v = torch.randn(3, 1, 4, 2048, 16)
    peaks = {}
    for block in (2048, 512, 128):
        with labkit.MemoryTracker() as tracker:
            blockwise_attention(q, k, v, block)
        peaks[f"blocks of {block}"] = tracker.peak / 1e6
    display(plots.bars(peaks, title="Your attention on 2,048 tokens", xlabel="peak, MB"))

# %% [markdown]
r"""
Smaller blocks need far less memory, and the result is the same.

You have written the algorithm of **FlashAttention**. The real FlashAttention runs both loops inside one GPU kernel. Its blocks are small enough for the fast memory on the GPU's chip, so the scores are never written to the GPU's main memory.
That also makes it faster. In lab 12's terms, eager attention is memory-bound, and FlashAttention is compute-bound.

## 3. Ring attention

Your inner loop needs only one block of keys at a time. That block could also come from another rank. So give each rank a part of the sequence. Each rank keeps its own queries. The keys and values move round a ring, as the chunks did in lab 01.
Each move is called a *hop*. After $n - 1$ hops, every query has met every key. This is **ring attention**.

![Four ranks each keep their own queries. The blocks of keys and values move one rank to the right at each step, so that after four steps each rank has attended to all four.](figures/ring.png)

The function `pass_right` does one hop. All the ranks must call it together.
"""


# %% tags=["setup"]
def pass_right(*tensors):
    """Send the tensors to the next rank. Return a list of the tensors that the rank before has sent."""
    rank, n = dist.get_rank(), dist.get_world_size()
    arriving = [tensor.new_empty(tensor.shape) for tensor in tensors]
    messages = [dist.P2POp(dist.isend, tensor.contiguous(), (rank + 1) % n) for tensor in tensors]
    messages += [dist.P2POp(dist.irecv, buffer, (rank - 1) % n) for buffer in arriving]
    for handle in dist.batch_isend_irecv(messages):
        handle.wait()
    return arriving


# %% [markdown]
r"""
### Exercise: round the ring

Write the forward pass of ring attention. `q`, `k` and `v` hold this rank's tokens, with the shape `[batch, heads, own tokens, head_dim]`. All the ranks have the same number of tokens.
`positions` is a list, and `positions[r]` is a tensor with the positions of rank `r`'s tokens. These positions need not be consecutive, and they can be in any order.

Return the output and the LSE of this rank's queries, over the keys of all the ranks.

- Send only keys and values, only to a neighbour, and for no more hops than are needed.
- The memory that a rank holds must not grow with the number of ranks.
"""


# %% nbgrader={"solution": true, "grade_id": "ring_forward"}
def ring_forward(q, k, v, positions):
    rank, n = dist.get_rank(), dist.get_world_size()
    ### BEGIN SOLUTION
    out, lse = attend_block(q, k, v, positions[rank], positions[rank])
    for hop in range(1, n):
        k, v = pass_right(k, v)
        out, lse = merge_blocks(out, lse, *attend_block(q, k, v, positions[rank], positions[(rank - hop) % n]))
    return out, lse
    ### END SOLUTION


# %%
labkit.check("ring_forward", ring_forward)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

After two hops, which rank's keys does this rank hold? You need to know that, because `attend_block` needs their positions. And which keys must this rank send at the next hop?

### Hint 2

Start with attention to this rank's own keys. Then do $n - 1$ hops. At each hop, replace your keys and values by the ones that `pass_right` returns. Work out which rank they started on. Attend to them with that rank's positions, and merge the result at once.

### Hint 3

On three ranks, each rank holds the keys of these ranks:

| | at the start | after hop 1 | after hop 2 |
| --- | --- | --- | --- |
| rank 0 | 0 | 2 | 1 |
| rank 1 | 1 | 0 | 2 |
| rank 2 | 2 | 1 | 0 |

So after hop 2, rank 0 attends with its own queries and `positions[0]`, and with keys whose positions are `positions[1]`.

### Why the answer works

This is the inner loop of your blockwise attention, but each block of keys arrives in a message. A block moves one rank to the right at each hop, so after `hop` hops it has come from `rank - hop`. Each block is merged and then dropped, so the memory does not grow with the ring.
"""

# %% [markdown]
r"""
## 4. The causal imbalance

A good kernel skips the masked scores, as yours did in section 2. So the ranks can have very different amounts of work. Give four ranks a quarter of the sequence each, in order. The next cell shows how much of each block of scores is not masked.

> **Predict.** Add up each rank's work over all the hops. How many times as much work does the last rank have as the first?
"""


# %%
def work_at_each_hop(positions):
    """Return a table of [rank, hop]. It has the share of the block's scores that are not masked."""
    n = len(positions)
    return torch.tensor(
        [
            [(positions[(rank - hop) % n] <= positions[rank][:, None]).float().mean() for hop in range(n)]
            for rank in range(n)
        ]
    ).round(decimals=2)


in_order = work_at_each_hop(torch.arange(1024).chunk(4))
plots.heatmap(
    {"in order": in_order}, title="Work in the ring", xlabel="hop", ylabel="rank", unit="share of a full block"
)

# %% [markdown]
r"""
The last rank has seven times as much work: 3.5 blocks against 0.5. The average is 2 blocks. But every hop must wait for its busiest rank, so the ring takes the time of 3.5 blocks. In a long ring, almost half of all the GPUs' time is lost.

An early token has few keys to attend to, and a late token has many. So give each rank some early tokens and some late tokens. The usual way to do that is called the **zigzag**.

![The causal triangle of scores, with its rows coloured by rank. Cut into four bands in order, rank 0 has a small corner and rank 3 a long band. Cut into eight bands that go 0, 1, 2, 3, 3, 2, 1, 0, all four have the same area.](figures/zigzag.png)

### Exercise: zigzag

Share the positions from 0 to `tokens - 1` among the ranks. Return a list with one tensor of integers for each rank. `tokens` is a multiple of `2 * ranks`.

- Every rank must have the same number of tokens.
- Every rank must have exactly the same number of scores that are not masked. The query at position $i$ has $i + 1$ of them.
- Kernels are fast only on long blocks. So a rank's tensor may consist of at most two runs of consecutive, rising positions.
"""


# %% nbgrader={"solution": true, "grade_id": "zigzag"}
def zigzag(tokens, ranks):
    ### BEGIN SOLUTION
    chunks = torch.arange(tokens).chunk(2 * ranks)
    return [torch.cat([chunks[rank], chunks[-1 - rank]]) for rank in range(ranks)]
    ### END SOLUTION


# %%
labkit.check("zigzag", zigzag)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

How would you sort the numbers 1 to 8 into four pairs with equal sums?

### Hint 2

Cut the positions into twice as many equal chunks as there are ranks. Give each rank one chunk that is counted from the start, and the chunk that is equally far from the end. Join the two into one tensor.

### Hint 3

With 8 tokens and 2 ranks, the chunks are [0, 1], [2, 3], [4, 5] and [6, 7]. Rank 0 gets [0, 1, 6, 7], with 1 + 2 + 7 + 8 = 18 scores. Rank 1 gets [2, 3, 4, 5], with 3 + 4 + 5 + 6 = 18 scores.

### Why the answer works

A chunk's work grows by the same amount from each chunk to the next. From one rank to the next, the early chunk gains that amount, and the late chunk loses it. So the sum stays the same.
"""

# %%
if labkit.passed("zigzag"):
    panels = {"in order": in_order, "your zigzag": work_at_each_hop(zigzag(1024, 4))}
    display(plots.heatmap(panels, title="Work in the ring", xlabel="hop", ylabel="rank", unit="share of a full block"))

# %% [markdown]
r"""
With the zigzag, every rank has half a block of work at every hop, so no rank waits. Your `ring_forward` accepts these positions without any change. It still computes the masked half of each block, which a real kernel would skip.

## 5. The backward pass

We must write the backward pass ourselves, for two reasons. Autograd cannot follow a tensor through `pass_right`. And autograd would save the scores of every block, which is the memory that we want to avoid.
So we do what FlashAttention does. The forward pass saves only its inputs, its output and the LSE. The backward pass computes each block's scores again.

Let us derive the gradients. The forward pass has three steps:

$$S = \frac{QK^\top}{\sqrt d} \qquad\qquad P = \text{softmax}(S) = e^{S - \ell} \qquad\qquad O = PV$$

$P$ holds the attention weights, and $\ell$ is the LSE of each query over *all* the keys. A $d$ in front of a name means the gradient of the loss with respect to that tensor. (Only the $d$ under the root is `head_dim`.) We are given $dO$, and we go through the three steps in reverse.

**Step 1: through $O = PV$.** For any matrix product $Y = AB$, the gradients are $dA = dY B^\top$ and $dB = A^\top dY$. So

$$dP = dO\,V^\top \qquad\qquad dV = P^\top dO$$

**Step 2: through the softmax.** Take one query, so that $s$ and $p$ are one row of $S$ and $P$. Its weights are $p_k = e^{s_k} / Z$. When the score $s_j$ rises by a small amount $\epsilon$, two things happen:

- The numerator of $p_j$ grows by the factor $e^\epsilon$, which is almost exactly $1 + \epsilon$. This raises $p_j$ by $p_j\,\epsilon$.
- That numerator is also a term of the sum $Z$. So $Z$ rises by $e^{s_j}\epsilon = Z\,p_j\,\epsilon$, which means that it grows by the factor $1 + p_j\,\epsilon$. This lowers *every* weight $p_k$ by $p_k\,p_j\,\epsilon$.

Multiply each change by that weight's gradient, add them up, and divide by $\epsilon$:

$$ds_j = p_j\,dp_j - p_j \sum_k p_k\,dp_k = p_j\,(dp_j - D) \qquad\text{where}\qquad D = \sum_k p_k\,dp_k$$

$D$ is one number for each query. But it is a sum over *all* the keys, and we have only one block of them. Luckily, there is another way to get $D$. By step 1, $dp_k$ is the dot product of the query's row $do$ with the value $v_k$. So

$$D = \sum_k p_k\,(do \cdot v_k) = do \cdot \sum_k p_k\,v_k = do \cdot o$$

The last sum is the query's output $o$, which the forward pass has saved. So $D$ needs no keys at all. For all the queries at once, with $\odot$ for multiplying value by value:

$$D = \text{rowsum}(dO \odot O) \qquad\qquad dS = P \odot (dP - D)$$

**Step 3: through $S = QK^\top / \sqrt d$.** This is a matrix product again:

$$dQ = \frac{dS\,K}{\sqrt d} \qquad\qquad dK = \frac{dS^\top Q}{\sqrt d}$$

Now look at what one block of keys needs. Its columns of $P$ need only its own scores and $\ell$. Its columns of $dS$ need only its own values and $D$. So each block can be done alone. One block of queries and one block of keys together give one term of $dQ$ for those queries, and one term of $dK$ and of $dV$ for those keys.

The next cell tests step 2 against autograd, for one query with three keys.
"""

# %%
s, values, do = torch.tensor([1.0, 0.0, 2.0], requires_grad=True), torch.randn(3, 4), torch.randn(4)
p = s.softmax(dim=0)
o = p @ values
o.backward(do)
dp = values @ do
print(f"D as a sum over the keys: {p @ dp:.4f}, and from the output: {do @ o:.4f}")
print("ds by our formula:", (p * (dp - do @ o)).detach())
print("ds by autograd:   ", s.grad)

# %% [markdown]
r"""
### Exercise: one block's gradients

`q` holds some queries, and `k` and `v` hold one block of keys and values. `out` and `lse` are the output and the LSE of these queries over *all* the keys of the sequence. `d_out` is $dO$, and has the shape of `out`.

Return this block's terms of the gradients of `q`, `k` and `v`, in that order. Each has the shape of its tensor.

Every query sees some key of the sequence, but it may see no key of this block. The positions can be in any order. The scores can be in the thousands.
"""


# %% nbgrader={"solution": true, "grade_id": "block_gradients"}
def block_gradients(q, k, v, q_positions, k_positions, out, lse, d_out):
    ### BEGIN SOLUTION
    weights = (scores_of(q, k, q_positions, k_positions) - lse).exp()
    of_row = (d_out * out).sum(dim=-1, keepdim=True)
    d_scores = weights * (d_out @ v.mT - of_row) / math.sqrt(q.shape[-1])
    return d_scores @ k, d_scores.mT @ q, weights.mT @ d_out
    ### END SOLUTION


# %%
labkit.check("block_gradients", block_gradients)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

In which order can you compute $P$, $dP$, $D$, $dS$ and the three results? Which of them must use the whole row's `lse` or `out`, and not something that you compute from this block?

### Hint 2

Get the block's scores from `scores_of`, which masks them and divides by $\sqrt d$. Subtract `lse`, and only then take the exponential. Do not call softmax. Compute $D$ by summing over the last dimension, and keep that dimension so that it broadcasts.
Then follow the formulas. `x.mT` swaps the last two dimensions of `x`.

### Hint 3

Take 3 queries, a block of 2 keys, and $d$ = 4. Without the batch and the heads, the shapes are:

| tensor | shape |
| --- | --- |
| $S$, $P$, $dP$, $dS$ | [3, 2] |
| $\ell$, $D$ | [3, 1] |
| $O$, $dO$, $dQ$ | [3, 4] |
| $dK$, $dV$ | [2, 4] |

A row of this $P$ adds up to *less* than 1, because the other blocks have the rest. Both $dQ$ and $dK$ are divided by $\sqrt 4$, but $dV$ is not.

### Why the answer works

The LSE and $D$ are the only two quantities that depend on the other blocks, and both come from what the forward pass has saved. A masked score is `-inf`, so its weight is 0, and it adds nothing to any gradient.
"""

# %% [markdown]
r"""
In the ring, each rank computes these terms for its own queries and for every block of keys. All the terms of $dQ$ are computed on the rank that owns those queries, so that rank simply adds them up.
The terms of $dK$ and $dV$ are different. Every rank computes a term for every block. So these terms must be added up across the ranks, and the sum must reach the rank that owns those keys.

### Build: ring attention, forward and backward

Write a `torch.autograd.Function`, as in lab 13. `RingAttention.apply(q, k, v, positions)` takes the same arguments as `ring_forward`, and returns only the output.

- The loss is the sum of the ranks' losses. After the backward pass, each rank's `q`, `k` and `v` must have the gradients that one process would compute for those tokens.
- Between the forward and the backward pass, a rank holds no scores, and no keys or values of another rank. Keep tensors with `ctx.save_for_backward(...)`, and get them back from `ctx.saved_tensors`. Other layers can call your function in between.
- In the backward pass too, a rank holds only a few blocks at a time, however many ranks there are.
- A rank exchanges messages only with its two neighbours. With $n$ ranks, its backward pass sends at most $4n$ tensors of `k`'s size.

You can use any of your functions above. Our answer has about 20 lines.
"""


# %% nbgrader={"solution": true, "grade_id": "ring_attention"}
class RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, positions):
        ### BEGIN SOLUTION
        out, lse = ring_forward(q, k, v, positions)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.positions = positions
        return out
        ### END SOLUTION

    @staticmethod
    def backward(ctx, d_out):
        ### BEGIN SOLUTION
        q, k, v, out, lse = ctx.saved_tensors
        rank, n, positions = dist.get_rank(), dist.get_world_size(), ctx.positions
        dq, dk, dv = torch.zeros_like(q), torch.zeros_like(k), torch.zeros_like(v)
        for hop in range(n):
            if hop > 0:
                k, v = pass_right(k, v)
            terms = block_gradients(q, k, v, positions[rank], positions[(rank - hop) % n], out, lse, d_out)
            dq += terms[0]
            # These travel with their keys, and one last hop brings them home.
            dk, dv = pass_right(dk + terms[1], dv + terms[2])
        return dq, dk, dv, None
        ### END SOLUTION


# %%
labkit.check("ring_attention", RingAttention)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

In the backward pass, the keys go round the ring again. What else could travel together with each block of keys? After the last rank has added its term, is the block on the rank that owns it?

### Hint 2

`forward` calls your `ring_forward`. It saves `q`, `k`, `v`, the output and the LSE, and stores the positions on `ctx`.

`backward` starts with three tensors of zeros for the gradients. It goes through $n$ blocks, starting with its own. For each block, it calls `block_gradients` and adds the three terms. $dQ$ stays on this rank. $dK$ and $dV$ are passed to the right, together with their keys.
The keys need $n - 1$ hops, but their gradients need $n$. Return four values, because `forward` has four arguments.

### Hint 3

Follow the keys of rank 0, on three ranks. Call the three ranks' terms of their gradient $t_0$, $t_1$ and $t_2$.

| after | the block is on | its $dK$ is then |
| --- | --- | --- |
| no hop | rank 0 | $t_0$ |
| hop 1 | rank 1 | $t_0 + t_1$ |
| hop 2 | rank 2 | $t_0 + t_1 + t_2$ |
| hop 3, without the keys | rank 0 | $t_0 + t_1 + t_2$ |

The blocks of the other two ranks make the same journey at the same time.

### Why the answer works

A key's gradient is the sum of one term from each rank's queries. The running sum travels with the key, so every rank adds its term to the right sum. After $n$ hops, the sum is complete, and it is back on the rank that owns the key. This is lab 01's ring reduce-scatter.
"""

# %% [markdown]
r"""
## 6. Ulysses: split the heads instead

Attention heads are independent of each other. That is why lab 13 could give each rank its own heads. It also gives us a second way to do CP, which needs no online softmax:

1. Before attention, each rank has *some of the tokens, for all the heads*.
2. An all-to-all regroups the data. Each rank then has *all the tokens, for some of the heads*.
3. Each rank runs an ordinary attention kernel on its heads.
4. A second all-to-all restores the first layout.

This method comes from DeepSpeed, and is called **Ulysses**.

![A grid of tokens by heads. Before attention each rank holds a band of tokens across all heads. An all-to-all gives each a band of heads across all tokens, and after attention a second all-to-all restores the bands of tokens.](figures/ulysses.png)

Every rank computes whole heads, so all the ranks have the same work, and no zigzag is needed. The backward pass is simple too. Each gradient must go back to the rank that its piece came from, and that is the same all-to-all again:
"""


# %% tags=["setup"]
class AllToAll(torch.autograd.Function):
    """x is [n, ...]. `x[r]` goes to rank r, and `result[r]` has come from rank r."""

    @staticmethod
    def forward(ctx, x):
        result = x.new_empty(x.shape)
        dist.all_to_all_single(result, x.contiguous())
        return result

    @staticmethod
    def backward(ctx, gradient):
        return AllToAll.apply(gradient)


# %% [markdown]
r"""
### Exercise: Ulysses

Each of the $n$ ranks has an equal, consecutive part of the sequence, in the order of the ranks. `q` has the shape `[batch, heads, tokens / n, head_dim]`. Return the output of causal attention for this rank's tokens, in that same shape.
Autograd must be able to compute the gradients of all three arguments. Communicate only with `AllToAll.apply`. Use `F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)` as your kernel.

The model can use grouped-query attention, as in lab 13. Then `k` and `v` have fewer heads than `q`, and each key head serves a group of neighbouring query heads. The number of query heads is a multiple of $n$. For the key heads there are two cases:

- Their number is a multiple of $n$. Each rank gets its own key heads.
- $n$ is a multiple of their number. Then several ranks need the same key head.

Send a key head or a value head only to the ranks that need it, and only once to each.
"""


# %% nbgrader={"solution": true, "grade_id": "ulysses_attention"}
def ulysses_attention(q, k, v):
    n = dist.get_world_size()

    ### BEGIN SOLUTION
    def to_heads(x):
        return torch.cat(AllToAll.apply(torch.stack(x.chunk(n, dim=1))).unbind(), dim=2)

    def to_tokens(x):
        return torch.cat(AllToAll.apply(torch.stack(x.chunk(n, dim=2))).unbind(), dim=1)

    copies = max(1, n // k.shape[1])
    k, v = k.repeat_interleave(copies, dim=1), v.repeat_interleave(copies, dim=1)
    return to_tokens(
        F.scaled_dot_product_attention(to_heads(q), to_heads(k), to_heads(v), is_causal=True, enable_gqa=True)
    )
    ### END SOLUTION


# %%
labkit.check("ulysses_attention", ulysses_attention)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

`AllToAll.apply` sends `x[r]` to rank `r`. What does rank `r` need from this rank? And when the $n$ pieces have arrived, along which dimension do they belong together?

### Hint 2

Write a helper for the first direction. It cuts a tensor into $n$ pieces along the heads, stacks them along a new first dimension, and calls the all-to-all. Then it joins the pieces that arrived along the tokens. The helper for the way back is the same, with the two dimensions swapped.

If there are fewer key heads than ranks, first repeat each key head and each value head until there are $n$. The copies of one head must be next to each other.

### Hint 3

Take 2 ranks, 4 heads and 6 tokens. Without the batch and `head_dim`, the shapes of `q` are:

    [4 heads, 3 tokens]      at the start
    [2, 2 heads, 3 tokens]   cut and stacked, and also after the all-to-all
    [2 heads, 6 tokens]      joined, for the kernel

With 4 ranks and the key heads A and B, the ranks need A, A, B and B. That is what `repeat_interleave` gives. `repeat` would give A, B, A, B.

### Why the answer works

The piece from rank `r` holds the tokens of rank `r`, so joining the pieces in order restores the sequence. Each rank then has complete heads, and the ordinary causal kernel is right. Every step has a backward pass in autograd, and the backward pass of `repeat_interleave` adds up the gradients of the copies.
"""

# %% [markdown]
r"""
## 7. Inside a real model

Besides attention, two small things in a language model also depend on the whole sequence.

- **The positions.** A model numbers the tokens that it is given from 0, and uses those numbers for its rotary position embedding. As lab 05 explained, that rotates each query and key by an angle that depends on its position.
- **The targets.** When a model is given `labels`, it shifts them by one, so that each token predicts the next token.

> **Predict.** We cut the row "Send three red lamps to Oslo" into two halves. Each of two ranks gives its half to the model, as `input_ids` and as `labels`. Which two things go wrong?
"""

# %%
for rank, half in enumerate([["Send", "three", "red"], ["lamps", "to", "Oslo"]]):
    print(
        f"rank {rank}:",
        ", ".join(
            f"{position} {word} → {target}"
            for position, (word, target) in enumerate(zip(half, [*half[1:], "nothing"], strict=True))
        ),
    )

# %% [markdown]
r"""
First, "lamps" gets position 0, although it is the fourth token. Second, "red" has no target, so the model never learns that "lamps" follows it. Neither mistake raises an error. So we must make both the positions and the targets from the *whole* row, before we cut it.

### Exercise: cut a batch

`input_ids` and `labels` have the shape `[batch, tokens]`, and the labels are not yet shifted. Return three tensors of `torch.long` with the same shape, for this rank's consecutive part of the rows:

1. The ids.
2. The position of each id in its whole row.
3. The target of each id, which is the label of the next token. It is -100 if there is no next token.

If `ranks` does not divide the number of tokens, first pad the rows at the end, with as few tokens as possible. You can pad with any valid id. The padding has the target -100, and its positions continue the count.
"""


# %% nbgrader={"solution": true, "grade_id": "cut_batch"}
def cut_batch(input_ids, labels, rank, ranks):
    ### BEGIN SOLUTION
    padding = -input_ids.shape[1] % ranks
    input_ids = F.pad(input_ids, (0, padding))
    targets = F.pad(labels[:, 1:], (0, padding + 1), value=-100)
    positions = torch.arange(input_ids.shape[1]).expand_as(input_ids)
    return [whole.chunk(ranks, dim=1)[rank] for whole in (input_ids, positions, targets)]
    ### END SOLUTION


# %%
labkit.check("cut_batch", cut_batch)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Which rank has the label that the last token of rank 0 must predict? So in which order must you shift and cut?

### Hint 2

Build all three tensors for the whole rows, and cut them last. Pad the ids to the next multiple of `ranks`. For the targets, drop the first label of each row, and pad with -100 to the same length as the ids.
The positions count from 0 to that length, and are the same in every row.

### Hint 3

Take the ids [11, 12, 13, 14, 15] with the labels [-100, -100, 13, 14, 15], on two ranks.

| | rank 0 | rank 1 |
| --- | --- | --- |
| ids | 11, 12, 13 | 14, 15, 0 |
| positions | 0, 1, 2 | 3, 4, 5 |
| targets | -100, 13, 14 | 15, -100, -100 |

### Why the answer works

After the shift, each token is next to its own target, so no cut can separate the two. The padding is at the end, so causal attention hides it from all the real tokens. Its targets are -100, so it adds nothing to the loss.
"""

# %% [markdown]
r"""
Now we put your functions into a real model. transformers lets you register your own attention function. It calls that function with the queries, keys and values, after it has applied the rotary embedding.

The loss needs care. The ranks have different numbers of tokens that carry a loss. In a fine-tune, the first rank may have only prompt tokens, and so no loss at all. So each rank divides its summed loss by the number of targets on *all* the ranks.
Every rank holds all the weights, but computes on other tokens. So its gradients are only one term of the whole gradient, and the ranks must add them up.

The next cell runs a Qwen3 on four ranks, and compares its gradients with one process. The two mistakes from above are the controls.
"""

# %%
from transformers import AttentionInterface

whole_model = labkit.tiny_model("tiny")
IDS = torch.randint(1, 512, (2, 30), generator=torch.Generator().manual_seed(0))
LABELS = IDS.where(torch.arange(30) >= 10, -100)


def in_a_model(rank, world_size, model, mistake=None):
    def attention(module, q, k, v, mask, **_):
        return ulysses_attention(q, k, v).transpose(1, 2), None  # it wants [batch, tokens, heads, head_dim]

    AttentionInterface.register("ulysses", attention)
    model.set_attn_implementation("ulysses")
    ids, positions, targets = cut_batch(IDS, LABELS, rank, world_size)
    if mistake == "positions":
        positions = None
    if mistake == "labels":
        targets = torch.cat([targets[:, :-1], torch.full((2, 1), -100)], dim=1)
    count = (targets != -100).sum()
    dist.all_reduce(count)

    logits = model(ids, position_ids=positions, use_cache=False).logits
    (F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum") / count).backward()
    for p in model.parameters():
        dist.all_reduce(p.grad)
    return {name: p.grad for name, p in model.named_parameters()}


if labkit.passed("ulysses_attention") and labkit.passed("cut_batch"):
    runs = {
        "Ulysses on 4 ranks": None,
        "control: positions from 0 on each": "positions",
        "control: labels shifted after the cut": "labels",
    }
    got = {
        name: labkit.spawn(in_a_model, whole_model, mistake, world_size=4, timeout=300)[0]
        for name, mistake in runs.items()
    }
    alone = torch.autograd.grad(whole_model(IDS, labels=LABELS).loss, list(whole_model.parameters()))
    gaps = {
        name: max(
            ((own - want).norm() / want.norm()).item() for own, want in zip(got[name].values(), alone, strict=True)
        )
        for name in runs
    }
    display(plots.differences(gaps, tolerance=1e-5, title="The worst gradient of a Qwen3"))

# %% [markdown]
r"""
## 8. Ring or Ulysses?

Both methods give the same result. They differ in how much they send, and in whether the sending can overlap with computation.

### Exercise: count the bytes

Return the number of bytes that one rank sends to the other ranks in the *forward* pass of one layer. The values are in bf16, and there is one sequence of `tokens` tokens in all. `method` is `"ring"` or `"ulysses"`.

- Count what your own two functions send. In both methods, the keys and the values have `kv_heads` heads each.
- In an all-to-all, a rank keeps one piece for itself. That piece is not sent.
- Ulysses cannot run if `ranks` does not divide `heads`. Return `None` in that case. Otherwise, the sizes follow the rules of the Ulysses exercise.
"""


# %% nbgrader={"solution": true, "grade_id": "context_bytes"}
def context_bytes(method, tokens, ranks, heads, kv_heads, head_dim):
    ### BEGIN SOLUTION
    one_head = tokens / ranks * head_dim * 2  # of this rank's tokens
    if method == "ring":
        return (ranks - 1) * 2 * kv_heads * one_head
    if heads % ranks:
        return None
    return (ranks - 1) / ranks * (2 * heads + 2 * max(kv_heads, ranks)) * one_head
    ### END SOLUTION


# %%
labkit.check("context_bytes", context_bytes)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

How many bytes does one head of one rank's tokens have? For each method, which tensors are sent, how many heads does each of them have, and how often is it sent?

### Hint 2

The ring sends the keys and the values once at each hop. Ulysses has four all-to-alls: for the queries, the keys, the values and the output. In each of them, all but one of a rank's pieces are sent.
Under Ulysses, the keys and the values have at least as many heads as there are ranks, because of the copies.

### Hint 3

Take 8 tokens, 4 ranks, 8 query heads, 2 key heads, and a `head_dim` of 10. One head of one rank's tokens has 2 × 10 × 2 = 40 bytes.

- The ring makes 3 hops with 2 + 2 heads. That is 12 heads, or 480 bytes.
- Ulysses has 8 + 4 + 4 + 8 = 24 heads in its all-to-alls, and sends 3/4 of them. That is 18 heads, or 720 bytes.

### Why the answer works

In the ring, a rank forwards the keys and values of all the ranks but one, so its traffic approaches a constant. Under Ulysses, a rank sends only its own tokens, so its traffic falls as more ranks share the sequence.
"""

# %%
if labkit.passed("context_bytes"):
    sizes = [2, 4, 8, 16, 32]
    curves = {
        method: [context_bytes(method, 131072, n, 32, 8, 128) / 1e6 for n in sizes] for method in ("ring", "ulysses")
    }
    display(
        plots.lines(
            curves,
            x=sizes,
            title="Qwen3-8B on 131,072 tokens: one layer's forward",
            xlabel="ranks",
            ylabel="MB sent by each rank",
        )
    )

# %% [markdown]
r"""
On up to four ranks, the ring sends less. It sends only the keys and values, and grouped-query attention makes those small. But each rank forwards almost all the keys of the sequence, however many ranks there are.
Under Ulysses, a rank sends only its own tokens, so its traffic falls with more ranks. On eight ranks or more, Ulysses sends less.

The ring has another advantage. Ulysses must wait for its all-to-alls, but a ring can send the next block while it computes on the current block. When does this overlap hide all of the ring's traffic?

As in lab 12, a rank does $C$ FLOPs a second, and sends $W$ bytes a second. Let each rank have $T$ tokens. Let $h_q$ be the width of a token's queries over all the heads, and $h_k$ the width of its keys. Now look at one hop:

1. **Computing.** The block has $T^2$ pairs of a query and a key. Each pair costs $2h_q$ FLOPs for its scores, and $2h_q$ more for the output. With the zigzag, half of the pairs are skipped. So the hop takes $2h_qT^2/C$ seconds.
2. **Sending.** The keys and the values have $2h_kT$ numbers together, of 2 bytes each. So the sending takes $4h_kT/W$ seconds.

The sending is hidden if the computing takes at least as long:

$$\frac{2h_qT^2}{C} \ \ge\ \frac{4h_kT}{W} \qquad\text{that is,}\qquad T \ \ge\ 2\,\frac{h_k}{h_q}\cdot\frac{C}{W}$$

In Qwen3-8B, $h_k/h_q$ is a quarter. On NVLink, $C/W$ is about 1,100, so a rank needs 550 tokens.

Now let the ring cross a network where each *node* has 400 Gb/s, or 50 GB/s. In one ring, only one rank of each node sends to the next node, so that rank has the whole link. Then $C/W$ is 10,000, and a rank needs 5,000 tokens.
If several rings share a node, they also share its link, and they need more tokens.

> **Predict.** The planner estimates one ring of 16 H100s on two such nodes. With 2,048 tokens on each rank, is any of the ring's traffic exposed? And with 8,192?
"""

# %%
for own_tokens in (2048, 8192):
    ring = labkit.plan(
        "Qwen3-8B", gpus=16, gpu="H100", strategy="fsdp2", cp_size=16, seq_len=16 * own_tokens, network_gbps=400
    )
    print(f"{own_tokens:,} tokens on each rank: the ring's sends are exposed for {ring.time_breakdown['ring send']:.2f} s")

# %% [markdown]
r"""
The planner agrees with the formula. With 2,048 tokens on each rank, which is well below 5,000, some of the traffic is exposed. With 8,192, all of it is hidden. A sequence that really needs CP has more tokens than that on each rank.

There is also a third method, and it is the simplest. Each rank all-gathers the keys and the values, and then attends to all of them with an ordinary kernel.

| | ring | Ulysses | all-gather |
| --- | --- | --- | --- |
| How does it work? | The keys visit each rank in turn. | Each rank gets all the tokens of some heads. | Each rank gathers all the keys at once. |
| What limits it? | Nothing limits the number of ranks. | The number of ranks must divide the query heads. | One layer's keys and values must fit on a rank. |
| How much does a rank send? | almost all the keys and values | less, the more ranks there are | as much as in the ring |
| Does the sending overlap with computing? | yes | no | no |
| Does it need the zigzag? | yes | no | yes |
| Which kernel does it need? | one that returns its LSE | any kernel, with any mask | one that lets the queries start later than the keys |

So Ulysses suits the fast links inside a node, and the ring suits the network between nodes. The longest runs combine them on a 2D mesh. The ranks of each row use Ulysses. The ranks of each column then hold the same heads, and form a ring.

None of these methods reduces the arithmetic of attention. They only share it among more GPUs. At 131,072 tokens, attention is already most of this model's FLOPs.

## 9. A script

Llama 3 was trained with the all-gather method and the zigzag, and this script does the same. Each rank has an early chunk and a late chunk of queries. It calls the kernel once for each chunk, with the keys up to that chunk's end.

The script also uses FSDP2 over the same ranks, and activation checkpointing. The checkpointing frees each layer's gathered keys after that layer's forward pass.
"""

# %%
# %%writefile train_context.py
"""torchrun --nproc-per-node 2 train_context.py --model DIR --data tokens.pt --out DIR"""

import argparse
import json
import math
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.attention.bias import causal_lower_right
from transformers import AttentionInterface, AutoModelForCausalLM


class GatherTokens(torch.autograd.Function):
    """All-gather the tokens of a [batch, heads, tokens, head_dim]. As in lab 13, the backward pass is a reduce-scatter."""

    @staticmethod
    def forward(ctx, x):
        parts = [x.new_empty(x.shape) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, x.contiguous())
        return torch.cat(parts, dim=2)

    @staticmethod
    def backward(ctx, gradient):
        parts = [part.contiguous() for part in gradient.chunk(dist.get_world_size(), dim=2)]
        own = torch.empty_like(parts[0])
        dist.reduce_scatter(own, parts)
        return own


def own_chunks():
    """The zigzag cuts a sequence into 2n chunks. Return the numbers of this rank's two chunks."""
    rank, n = dist.get_rank(), dist.get_world_size()
    return [rank, 2 * n - 1 - rank]


def gather_in_order(x):
    """Gather all the ranks' tokens, and put them back into the order of the sequence."""
    chunks = GatherTokens.apply(x).chunk(2 * dist.get_world_size(), dim=2)
    early, late = chunks[0::2], chunks[1::2]  # Each rank has sent an early chunk, and then a late chunk.
    return torch.cat([*early, *reversed(late)], dim=2)


def gathered_attention(q, k, v):
    copies = q.shape[1] // k.shape[1]
    k = gather_in_order(k).repeat_interleave(copies, dim=1)
    v = gather_in_order(v).repeat_interleave(copies, dim=1)
    outputs = []
    for number, queries in zip(own_chunks(), q.chunk(2, dim=2), strict=True):
        size = queries.shape[2]
        seen = (number + 1) * size  # the keys up to this chunk's last token
        # is_causal would line the first query up with the first key. Here the last query belongs to the last key.
        mask = causal_lower_right(size, seen)
        outputs.append(F.scaled_dot_product_attention(queries, k[:, :, :seen], v[:, :, :seen], attn_mask=mask))
    return torch.cat(outputs, dim=2)


def attention(module, q, k, v, mask, sliding_window=None, **_):
    assert sliding_window is None, "this attention has no sliding window"
    return gathered_attention(q, k, v).transpose(1, 2), None


def backward(model, ids, labels):
    """Every rank is given the whole rows, and computes on its own tokens. Return the loss of the whole rows."""
    n = dist.get_world_size()
    size = math.ceil(ids.shape[1] / (2 * n))
    chunks = torch.arange(2 * n * size, device=ids.device).view(2 * n, size)
    positions = chunks[own_chunks()].flatten()
    count = (labels[:, 1:] != -100).sum()
    ids, labels = F.pad(ids, (0, 2 * n)), F.pad(labels, (0, 2 * n), value=-100)

    logits = model(ids[:, positions], position_ids=positions[None], use_cache=False).logits
    loss = F.cross_entropy(logits.flatten(0, 1).float(), labels[:, positions + 1].flatten(), reduction="sum") / count
    (n * loss).backward()  # FSDP averages, and we want the sum
    loss = loss.detach()
    dist.all_reduce(loss)
    return loss.item()


def main():
    parser = argparse.ArgumentParser()
    for name in ("model", "data", "out"):
        parser.add_argument(f"--{name}", required=True)
    for name, default in {"batch": 8, "steps": 10, "lr": 2e-5}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    args = parser.parse_args()

    device, policy = torch.device("cpu"), MixedPrecisionPolicy()
    if torch.cuda.is_available():
        device, policy = (
            torch.device("cuda", int(os.environ["LOCAL_RANK"])),
            MixedPrecisionPolicy(torch.bfloat16, torch.float32),
        )
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))

    AttentionInterface.register("split", attention)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, attn_implementation="split", use_kernels=False).train()
    model.activation_checkpointing_enable()
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh, mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    data, curve = torch.load(args.data), []
    for step in range(args.steps):
        rows = torch.arange(step * args.batch, (step + 1) * args.batch) % len(data["labels"])
        loss = backward(model, data["input_ids"][rows].to(device), data["labels"][rows].to(device))
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        curve.append([loss, norm.full_tensor().item()])

    weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    if dist.get_rank() == 0:
        model.save_pretrained(args.out, state_dict=weights)
        with open(f"{args.out}/curve.json", "w") as file:
            json.dump(curve, file)
        print(f"{mesh.size()} ranks share each sequence: the loss went from {curve[0][0]:.3f} to {curve[-1][0]:.3f}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

# %%
labkit.save_tiny_task("task")
RUNS = f"runs/lab15-{uuid.uuid4().hex[:6]}"
os.environ.update(RUNS=RUNS, **lab.variables_for(2))

# %% language="bash"
# torchrun --nproc-per-node 2 --rdzv-backend loopback train_context.py --model task/model --data task/tokens.pt --out "$RUNS" --lr 3e-3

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
    split, alone = torch.tensor(json.load(file)), torch.tensor(alone)
gaps = dict(zip(["losses", "gradient norms"], (split - alone).abs().amax(dim=0).tolist(), strict=True))
gaps["control: one step out of phase"] = (split[1:] - alone[:-1]).abs().max().item()
plots.differences(gaps, tolerance=1e-4 if lab.device_for(2) == "cpu" else 0.05, title="CP 2 with FSDP2, over 10 steps")

# %% [markdown]
r"""
## On GPUs

The script above has not been run on GPUs.

PyTorch has its own ring attention, with the zigzag. It replaces `scaled_dot_product_attention` while a model runs. accelerate turns it on from a config, and the trainers of transformers and TRL then cut each batch as you did.
It needs the attention kernels of a GPU. So **the next cell only writes and checks the config**, and this config has never been run for this course.
"""

# %% language="bash"
# cat > cp.yaml <<END
# compute_environment: LOCAL_MACHINE
# distributed_type: FSDP
# num_processes: 8
# mixed_precision: bf16
# fsdp_config:
#   fsdp_version: 2
#   fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
#   fsdp_state_dict_type: FULL_STATE_DICT
# parallelism_config:
#   parallelism_config_dp_shard_size: 2  # two sequences at a time; FSDP shards over all 2 x 4 ranks
#   parallelism_config_cp_size: 4  # the ranks that share one sequence
#   parallelism_config_cp_comm_strategy: alltoall  # despite its name, the ring; allgather is the default
# END
# labkit doctor cp.yaml --model Qwen3-8B --gpu H100 --seq-len 131072

# %% [markdown]
r"""
To use this config, launch your own TRL script with it, and set two options. `attn_implementation="sdpa"` chooses the attention that PyTorch replaces. `pad_to_multiple_of=8` makes each row divisible into the zigzag's 2 × 4 chunks.
This attention supports only the plain causal mask. It cannot keep packed examples apart, so TRL refuses to use packing with it.

For Ulysses, accelerate has the setting `parallelism_config_sp_size`, which works with DeepSpeed. Here "sp" stands for "sequence parallelism", but it is *not* the sequence parallelism of lab 13, which splits the tokens only outside attention and the MLP.
Libraries use these names in different ways. So when you meet one, ask what each rank holds *inside attention*.

Memory is not the only limit on the length. A model that was trained on 32,768 tokens does not understand position 100,000. Its rotary embedding must first be rescaled, and the model must then be trained on long sequences.

## Review

Answer in a few sentences, or with a short calculation. Double-click the cell below each question to write in it.

**1.** A colleague says: "FlashAttention made attention linear in the length, so a million tokens is only a matter of memory." Which part of that is right, and which part is wrong?
Use lab 12's formula for the FLOPs of a token. What share of Qwen3-8B's FLOPs is attention, at 1,048,576 tokens? The model has 36 layers, its queries are 4,096 wide, and its matrices cost 45 GFLOPs for each token.
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_linear_memory"}
r"""
### BEGIN SOLUTION
The memory of FlashAttention is linear in the length, because only one block of scores exists at a time. But it still computes a score for every pair of tokens, so its arithmetic is quadratic. One token costs 12 × 36 × 4,096 × 1,048,576 = 1,855 GFLOPs in attention, and 45 GFLOPs in the matrices. So attention is 98% of the FLOPs, or 95% if the masked half is skipped. Each token costs about twenty times as much as in a short sequence.
### END SOLUTION
"""

# %% [markdown]
r"""
**2.** A model has 28 query heads, and 4 key and value heads. You must split each sequence over 16 GPUs, on two nodes. Why is Ulysses alone not enough? Which methods would you combine, and which of them would cross the network?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_ring_or_ulysses"}
r"""
### BEGIN SOLUTION
Ulysses gives each rank whole query heads, and neither 16 nor 8 divides 28. So use Ulysses in groups of 4 ranks inside a node. Each rank then gets 7 query heads and one key head. Use a ring over the 4 groups. Only the ring crosses the network. That suits the ring, because grouped-query attention makes its messages small, and because they overlap with the computation. One ring over all 16 ranks also works.
### END SOLUTION
"""

# %% [markdown]
r"""
**3.** A fine-tune runs with CP 4, and each rank has a consecutive quarter of a row. Each row is a long document followed by a short answer, and only the answer carries a loss. The script takes the mean loss on each rank, and lets FSDP average the gradients.
What goes wrong? Three of the ranks have no loss. Could they skip their backward pass?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_cp_loss"}
r"""
### BEGIN SOLUTION
Three ranks take a mean over no tokens, which is NaN. If the script replaces that NaN by 0, FSDP's average makes the gradient a quarter of what it should be. The fix is to sum each rank's losses, divide by the number of targets on all the ranks, and multiply by 4 to undo FSDP's average. The three ranks must not skip their backward pass. The answer has attended to their keys and values, so they receive gradients through attention. The last rank would also wait for them for ever.
### END SOLUTION
"""

# %% [markdown]
r"""
## Remember

- Two outputs of attention can be merged exactly, if each comes with its LSE. FlashAttention uses this within a GPU, and ring attention uses it between GPUs.
- The backward pass computes the scores again, and gets the weights from the LSE. In the ring, a key's gradient travels with the key, and one more hop returns it to its owner.
- A late token has more work than an early token. The zigzag gives each rank an early chunk and a late chunk.
- Ulysses gives each rank all the tokens of some heads. On many ranks it sends less than the ring. But its traffic is exposed, and the number of heads limits the number of ranks.
- Number the positions and shift the labels before you cut a row. Divide the loss by the number of targets on all the ranks.

## Read more

- Milakov and Gimelshein, [Online normalizer calculation for softmax](https://arxiv.org/abs/1805.02867), 2018.
- Dao, [FlashAttention-2](https://arxiv.org/abs/2307.08691), 2023. It gives the forward and the backward pass, block by block.
- Liu, Zaharia and Abbeel, [Ring Attention with Blockwise Transformers for Near-Infinite Context](https://arxiv.org/abs/2310.01889), 2023.
- Jacobs et al., [DeepSpeed Ulysses](https://arxiv.org/abs/2309.14509), 2023.
- Grattafiori et al., [The Llama 3 Herd of Models](https://arxiv.org/abs/2407.21783), 2024. Section 3.3 combines data, tensor, pipeline and context parallelism in one run.
"""

# %% [markdown]
r"""
## Hand in

Save the notebook, and run `!labkit grade 15_context_parallel.ipynb` in a new cell. It checks the saved file as your instructor
will, on new inputs. Then hand in that one file.

Next: [Lab 16 · Capstone](16_capstone.ipynb).
"""
