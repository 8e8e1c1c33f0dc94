# %% [markdown]
r"""
# Lab 15 · Context parallel

**One sequence is too long for one GPU. Every token must see all those before it, so how can we split it?**

In **context parallelism** (CP), each rank keeps a part of every sequence, all the way through the model. Norms, MLPs and the loss take one token at a time, and never notice. Only attention does. You will first learn
to compute attention in pieces, which is the idea inside lab 03's flash attention, or FlashAttention, and then spread it over ranks in two quite different ways.

*You need:* lab 01's ring and all-to-all, and labs 12 and 13. *It takes:* 5 hours, 1 minute of them computing.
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

For each head, with $d$ for `head_dim`, attention is $\text{softmax}(QK^\top / \sqrt{d})\,V$. Written so, it makes a matrix of **scores** with a row and a column for every token. At 131,072 tokens and 32 heads, that is 1.1 TB in bf16, for one layer.

> **Predict.** Here is a small Qwen3 with that formula, which transformers calls `eager`, and with PyTorch's fused kernel, `sdpa`. What does each curve do when the length doubles?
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
The fused kernel never holds the scores, and section 2 shows how. What is left grows only in proportion to the length. But it does grow. Even with checkpointing, Qwen3-8B saves 36 layers' inputs, or 0.3 MB for each token,
and the layer that is being recomputed needs about as much again.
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
Lab 13's TP with sequence parallelism would divide these too, but it stops at the model's 8 key and value heads, and at the edge of a node. CP goes on from there. The weights are not split, so FSDP shards them over the same ranks, as before.

## 2. Attention in pieces

The obstacle is the softmax. A query's weights are $e^{s_j} / \sum_j e^{s_j}$, so none of them is known until *all* its scores are.

But suppose we attend to one **block** of keys, $A$, as if there were no others, and also keep the sum that we divided by. Beside the output $O$ we keep its logarithm $\ell$, the **log-sum-exp** or LSE, because $e^s$ overflows in fp32 at $s = 89$.

![One query attends to two blocks of keys separately, and gets an output and a log-sum-exp from each. The true output is the mean of the two, weighted by each block's share of the total sum.](figures/merge.png)

$$\ell = \log\big(e^{\ell_A} + e^{\ell_B}\big) \qquad\qquad O = e^{\ell_A - \ell}\,O_A + e^{\ell_B - \ell}\,O_B$$

If block $A$'s exponentials add up to 3 and block $B$'s to 1, then $O = \frac34 O_A + \frac14 O_B$. That is exact, and the result is again an output with an LSE, so we can go on to a third block. It is called the **online softmax**.

Here is attention to one block. It is told each token's position in the whole sequence, so the tokens can be any, in any order.
"""


# %% tags=["setup"]
def scores_of(q, k, q_positions, k_positions):
    """q and k are [batch, heads, tokens, head_dim]. Returns [batch, heads, q's tokens, k's tokens], with -inf for the future."""
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    return scores.masked_fill(k_positions > q_positions[:, None], -math.inf)


def attend_block(q, k, v, q_positions, k_positions):
    """The output, shaped as q, and the LSE, [batch, heads, tokens, 1]. A query that sees no key gets 0 and -inf."""
    scores = scores_of(q, k, q_positions, k_positions)
    lse = scores.logsumexp(dim=-1, keepdim=True)
    return (scores - lse).exp().nan_to_num() @ v, lse


# %% [markdown]
r"""
### Exercise: merge two blocks

Return the output and the LSE of both blocks together, in the same shapes. An LSE can be in the thousands, of either sign. It can also be `-inf`, in one block or in both, and no NaN may come of that: where both are, return 0 and `-inf` again.
Throughout this lab, leave the arguments as they are, and nothing needs autograd's gradients unless its brief says so.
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

# %% [markdown]
r"""
### Exercise: blockwise attention

Return causal attention's output for a whole sequence, in one process. `q`, `k` and `v` have one shape. No tensor of scores may be larger than `block` queries by `block` keys, and `block` need not divide the length.
Skip each pair of blocks whose keys are all in the future. Do not call PyTorch's fused kernel: this is what is inside it.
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
That is **FlashAttention**, but for one thing. Its two loops run inside a single kernel, with blocks small enough for the memory on the chip itself, so the scores never travel to the GPU's main memory. In lab 12's terms, it turns memory-bound work into arithmetic.

## 3. Ring attention

Your inner loop needs one block of keys at a time, and does not care where it comes from. So let each rank keep its queries, and pass the keys and values round a ring. After $n - 1$ hops, every query has met every key.

![Four ranks each keep their own queries. The blocks of keys and values move one rank to the right at each step, so that after four steps each rank has attended to all four.](figures/ring.png)
"""


# %% tags=["setup"]
def pass_right(*tensors):
    """Send each to the next rank, and return those that come from the one before."""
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

`q`, `k` and `v` are this rank's tokens, and all ranks have equally many. `positions[r]` is a tensor with the positions of rank `r`'s tokens, which need not be consecutive. Return the output and the LSE for this rank's queries.
Only keys and values travel, each for no more hops than it must, and what a rank holds must not grow with the ring.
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

# %% [markdown]
r"""
## 4. The causal imbalance

A good kernel skips the future, as yours did in section 2. Give four ranks a quarter of the sequence each, in order, and count the pairs of a query and a key that each rank must score.

> **Predict.** How many times as much work has the last rank as the first?
"""


# %%
def work_at_each_hop(positions):
    """[rank, hop]: the share of that block's scores which are not masked."""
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
Seven times. And each hop takes as long as its busiest rank, so the ring needs 3.5 blocks' time for an average of 2. As the ring grows, nearly half of all the GPUs' time is lost.

Early tokens are cheap and late ones are dear, so give each rank some of both. That is the **zigzag**.

![The causal triangle of scores, with its rows coloured by rank. Cut into four bands in order, rank 0 has a small corner and rank 3 a long band. Cut into eight bands that go 0, 1, 2, 3, 3, 2, 1, 0, all four have the same area.](figures/zigzag.png)

### Exercise: zigzag

Return a list with each rank's positions, as tensors of integers. Every rank must have as many tokens as the others, and exactly as many pairs to score. Kernels want long blocks, so a rank may have at most two runs of consecutive, rising positions.
`tokens` is a multiple of `2 * ranks`.
"""


# %% nbgrader={"solution": true, "grade_id": "zigzag"}
def zigzag(tokens, ranks):
    ### BEGIN SOLUTION
    chunks = torch.arange(tokens).chunk(2 * ranks)
    return [torch.cat([chunks[rank], chunks[-1 - rank]]) for rank in range(ranks)]
    ### END SOLUTION


# %%
labkit.check("zigzag", zigzag)

# %%
if labkit.passed("zigzag"):
    panels = {"in order": in_order, "your zigzag": work_at_each_hop(zigzag(1024, 4))}
    display(plots.heatmap(panels, title="Work in the ring", xlabel="hop", ylabel="rank", unit="share of a full block"))

# %% [markdown]
r"""
Every hop is now even too. Your `ring_forward` works on these positions as it stands, though it still computes the masked half that a real kernel would skip.

## 5. Backward

Autograd cannot follow `pass_right`. And if it could, it would save every block's scores, which are what we set out not to hold. So we write backward by hand, as FlashAttention does. It saves only the output and the LSE, and makes each block's scores again.

Let $S$ be a block's scores, as `scores_of` gives them. With the LSE of the *whole* row, its true weights need no other block: $P = e^{S - \ell}$. Let $G$ be the gradient of the output. The softmax's backward needs one more sum over the whole row, and by luck we have that too, since it equals $D = \text{rowsum}(G \odot O)$, where $\odot$ multiplies value by value:

$$dV = P^\top G \qquad\quad dS = P \odot \big(G\,V^\top - D\big) \qquad\quad dQ = \frac{dS\,K}{\sqrt d} \qquad\quad dK = \frac{dS^\top Q}{\sqrt d}$$

### Exercise: one block's gradients

`out` and `lse` are those of the whole rows, and `d_out` is $G$. Return this block's terms of the gradients of `q`, `k` and `v`, in that order. Every query sees some key of the sequence, but perhaps none of this block. The positions are in any order, and the scores can be large.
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

# %% [markdown]
r"""
A query's terms all arise on its own rank. A key's arise on every rank that it visits, and must end up at its home.

### Build: ring attention, forward and backward

Write a `torch.autograd.Function`, as in lab 13. `RingAttention.apply(q, k, v, positions)` takes the arguments of `ring_forward`, and returns only the output.

- The loss is the sum of the ranks' losses. After backward, each rank's `q`, `k` and `v` have one process's gradients for those tokens.
- Between forward and backward, a rank holds no scores, and no other rank's keys or values. The way to keep tensors is `ctx.save_for_backward(...)`, and they come back in `ctx.saved_tensors`.
- In backward too, it holds only a few blocks at a time, however long the ring. It talks only to its two neighbours, and with $n$ ranks it sends at most $4n$ tensors of `k`'s size.

Use any of your functions above. Ours has about 20 lines.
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

# %% [markdown]
r"""
## 6. Ulysses: trade tokens for heads

Heads never look at each other, which is why lab 13 could cut between them. So there is a way with no online softmax at all. A rank has *some tokens of all heads*. One all-to-all gives it *all tokens of some heads*. It runs any ordinary attention kernel on those, and a second all-to-all trades back.
This is DeepSpeed's **Ulysses**.

![A grid of tokens by heads. Before attention each rank holds a band of tokens across all heads. An all-to-all gives each a band of heads across all tokens, and after attention a second all-to-all restores the bands of tokens.](figures/ulysses.png)

Each rank has whole heads, so the causal work is even with no zigzag. And an all-to-all of equal pieces is its own backward:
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

Each rank has an equal, consecutive part of the sequence, in the order of the ranks. `q` is `[batch, heads, tokens / n, head_dim]`. Return causal attention's output in that shape, with gradients for all three arguments.
`F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)` is your kernel.

`k` and `v` can have fewer heads, each for a run of neighbouring query heads. The number of query heads is a multiple of $n$. So is the number of key heads, or else $n$ is a multiple of that, and then several ranks need the same one.
Send no more copies of a key or a value than there are ranks that need it.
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

# %% [markdown]
r"""
## 7. Inside a real model

Attention is not quite the only thing that looks beyond one token. A model numbers its tokens from 0, for its rotary positions. And given `labels`, it shifts them, so that each token predicts the next.

> **Predict.** Each of two ranks hands its half of this row to the model, as `input_ids` and as `labels`. What goes wrong?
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
"lamps" has position 0, and nobody learns that it follows "red". Neither raises an error. So both the positions and the targets must be made from the *whole* row, before it is cut.

### Exercise: cut a batch

`input_ids` and `labels` are `[batch, tokens]`, and the labels are not yet shifted. Return this rank's consecutive share of three tensors, all of one shape: the ids, their positions, and each one's target, with -100 where there is none.
If the ranks do not divide the tokens, first pad the rows at the end, as little as you can, with any id. Padding has no target, and its positions count on.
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

# %% [markdown]
r"""
transformers lets you register an attention of your own, and calls it once the rotary positions are applied. So here are your functions inside a Qwen3, on four ranks, with each of the two mistakes as a control.

Every rank has the whole weights and other tokens, so its gradients are partial sums. In a fine-tune, the first rank may hold nothing but prompt. So divide by the tokens of *all* ranks, and sum.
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
## 8. Which, and when does it pay?

### Exercise: count the bytes

Return the bytes that one rank sends to others in one layer's *forward* pass, in bf16, for one sequence of `tokens`. `method` is `"ring"` or `"ulysses"`. Count what your own functions send, but with `kv_heads` heads of keys and values in the ring too.
The piece of an all-to-all that stays at home is not sent. Return `None` where Ulysses cannot run, because the ranks do not divide the query heads. Otherwise the sizes are as in its exercise.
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
Grouped queries make the keys small, so on a few ranks the ring sends less. But each rank passes on nearly all the keys, however many ranks there are, while under Ulysses its traffic shrinks with its share. The curves cross at five.

Then again, Ulysses must wait for its all-to-alls, while a ring can send the next block as it computes with this one. When does that hide it?

As in lab 12, a rank reaches $C$ FLOPs and sends $W$ bytes a second. Let it have $T$ tokens, whose queries are $h_q$ wide over all heads, and whose keys are $h_k$ wide. A hop takes $4h_qT^2$ FLOPs, and with the zigzag half of that. It sends $2h_kT$ values of 2 bytes. So the ring hides if

$$\frac{2h_qT^2}{C} \ \ge\ \frac{4h_kT}{W} \qquad\text{that is,}\qquad T \ \ge\ 2\,\frac{h_k}{h_q}\cdot\frac{C}{W}$$

In Qwen3-8B, $h_k/h_q$ is a quarter. So a rank needs 550 tokens on NVLink, and 5,000 on a network of 400 Gb/s. Any sequence that needs CP has more.

There is a third way, and it is the simplest: each rank all-gathers the keys and values, and attends to them in one call.

| | ring | Ulysses | all-gather |
| --- | --- | --- | --- |
| how it works | keys visit each rank in turn | tokens are traded for heads | each rank gathers all the keys at once |
| most ranks | no limit | the query heads | one layer's keys and values must fit |
| traffic | levels off at all the keys and values, and hides | shrinks, and is exposed | a ring's, and is exposed |
| causal balance | needs the zigzag | even | needs the zigzag |
| kernel | must return its LSE; masks are awkward | any, with any mask | must let the queries start later than the keys |

So Ulysses suits the inside of a node, and a ring the network between nodes. The longest runs nest them on a mesh: each row trades tokens for heads, and then the ranks of a column, which hold the same heads, form a ring. None of them makes attention cheaper: at 131,072 tokens it is already most of this model's FLOPs.

## 9. A script

The all-gather is what trained Llama 3. This script uses it, with FSDP2 over the same ranks and checkpointing, which also frees the gathered keys.
For Ulysses, copy in `AllToAll` and your `ulysses_attention`, and call that in the place of `gathered_attention`.
"""

# %%
# %%writefile train_context.py
"""torchrun --nproc-per-node 2 train_context.py --model DIR --data tokens.pt --out DIR"""

import argparse
import json
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.attention.bias import causal_lower_right
from transformers import AttentionInterface, AutoModelForCausalLM


class GatherTokens(torch.autograd.Function):
    """Lab 13's, for [batch, heads, tokens, head_dim]."""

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


def gathered_attention(q, k, v):
    seen = (dist.get_rank() + 1) * q.shape[2]  # the keys up to this rank's last token
    k, v = (GatherTokens.apply(x)[:, :, :seen].repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    # is_causal would line the first query up with the first key. Here the last must line up with the last.
    return F.scaled_dot_product_attention(q, k, v, attn_mask=causal_lower_right(q.shape[2], seen))


def attention(module, q, k, v, mask, sliding_window=None, **_):
    assert sliding_window is None, "this attention has no sliding window"
    return gathered_attention(q, k, v).transpose(1, 2), None


def backward(model, ids, labels):
    """Every rank is given the whole rows. Returns their loss."""
    rank, n = dist.get_rank(), dist.get_world_size()
    share = -(-ids.shape[1] // n)
    positions = torch.arange(rank * share, (rank + 1) * share, device=ids.device)
    count = (labels[:, 1:] != -100).sum()
    ids, labels = F.pad(ids, (0, n)), F.pad(labels, (0, n), value=-100)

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

PyTorch has a ring attention of its own, with the zigzag, which takes over `scaled_dot_product_attention`. accelerate turns it on from a config, and transformers' and TRL's trainers then cut each batch as you did.
It needs a GPU's kernels, so **this config is not run here**, and it has never been run for this course. Nor has the script above run on a GPU.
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
Launch a TRL script of your own with it, with `attn_implementation="sdpa"`, and with `pad_to_multiple_of=8` for the zigzag's 2 × 4 pieces. Its attention is plainly causal, and cannot keep packed examples apart, so TRL refuses packing with it.
For Ulysses, accelerate has `parallelism_config_sp_size`, under DeepSpeed. That "sp" is not lab 13's sequence parallelism, which leaves attention's tokens whole. The names are a muddle, so ask what is split *inside attention*.

Memory is not the only limit. A model that was trained on 32,768 tokens does not understand position 100,000 until its rotary positions are rescaled and it is trained on them.

## Review

Answer in a few sentences, or with a short calculation. Double-click the cell below each question to write in it.

**1.** A colleague says: "FlashAttention made attention linear in the length, so a million tokens is only a matter of memory." What is right in that, and what is wrong? With lab 12's formula, what share of Qwen3-8B's FLOPs is attention at 1,048,576 tokens?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_linear_memory"}
r"""
### BEGIN SOLUTION
Its memory is linear, because the scores exist one block at a time. But every pair is still scored, so the arithmetic is quadratic. A token takes 12 × 36 × 4,096 × 1,048,576 = 1,855 GFLOPs in attention, against 45 in the matrices: 98%, or 95% if the masked half is skipped. Each token costs about twenty times what it does in a short sequence.
### END SOLUTION
"""

# %% [markdown]
r"""
**2.** A model has 28 query heads and 4 key and value heads. You must split each sequence over 16 GPUs, on two nodes. Why will Ulysses alone not do? What would you combine, and which part would cross the network?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_ring_or_ulysses"}
r"""
### BEGIN SOLUTION
Ulysses deals out whole query heads, and 16 does not divide 28; nor does 8. Use Ulysses over groups of 4 inside a node, where each rank gets 7 query heads and one key head, and a ring over the 4 groups. Only the ring crosses the network, which suits it: its messages are small under grouped queries, and hide behind the computation. A ring over all 16 works too.
### END SOLUTION
"""

# %% [markdown]
r"""
**3.** In a fine-tune at CP 4, each row is a long document and then a short answer, which alone carries loss. A script takes the mean loss on each rank, and lets FSDP average the gradients. What happens? Would you let the three ranks with no loss skip their backward pass?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_cp_loss"}
r"""
### BEGIN SOLUTION
Three ranks take a mean over no tokens, which is NaN. If that is patched to 0, the average makes the gradient a quarter of what it should be. Sum each rank's losses, divide by the tokens of all ranks, and undo FSDP's average. They must not skip backward: the answer attended to their keys and values, so gradients come to them through attention, and the last rank would wait for them for ever.
### END SOLUTION
"""

# %% [markdown]
r"""
## Remember

- An output with its LSE can be merged exactly with another. That gives FlashAttention within a GPU, and ring attention between them.
- Backward makes the scores again from the LSE. A key's gradient travels with it, and one more hop takes it home.
- Causal work grows with the position, so give each rank an early piece and a late one.
- Ulysses trades tokens for heads. On many ranks it sends less, but it is exposed, and stops at the number of heads.
- Number the positions and shift the labels before you cut, and divide the loss by all ranks' tokens.

## Read more

- Milakov and Gimelshein, [Online normalizer calculation for softmax](https://arxiv.org/abs/1805.02867), 2018.
- Dao, [FlashAttention-2](https://arxiv.org/abs/2307.08691), 2023: both passes, block by block.
- Liu, Zaharia and Abbeel, [Ring Attention with Blockwise Transformers for Near-Infinite Context](https://arxiv.org/abs/2310.01889), 2023.
- Jacobs et al., [DeepSpeed Ulysses](https://arxiv.org/abs/2309.14509), 2023.
- Grattafiori et al., [The Llama 3 Herd of Models](https://arxiv.org/abs/2407.21783), 2024, section 3.3: all four axes in one run.
"""

# %% [markdown]
r"""
## Hand in

Save the notebook, and run `!labkit grade 15_context_parallel.ipynb` in a new cell. It checks the saved file as your instructor
will, on new inputs. Then hand in that one file.

Next: [Lab 16 · Capstone](16_capstone.ipynb).
"""
