# %% [markdown]
r"""
# Lab 13 · Tensor parallel

**FSDP stores a layer in pieces, but gathers it to compute. Could the pieces stay where they are?**

In **tensor parallelism** (TP), each rank keeps a slice of every matrix for good, and all the ranks work on the *same* tokens. You will split a whole transformer in this way, from the embedding to the loss,
prove that it is still the same model, and find out why nobody uses it on more than about eight GPUs.

*You need:* labs 01, 04 and 12. *It takes:* 5 hours, 2 minutes of them computing.
"""

# %% tags=["parameters"]
TIER = "cpu"

# %% tags=["setup"]
import json
import os
import uuid

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import labkit
from labkit import configs, planner, plots

lab = labkit.start(TIER)

# %% [markdown]
r"""
## 1. Where FSDP stops

FSDP gives each GPU at least one whole sequence, and one whole layer at a time. Here is Llama-3.1-70B on sequences of 32,768 tokens, with checkpointing and a batch of one.

> **Predict.** How many H100s does it take to fit?
"""


# %%
def needs(**options):
    parts = labkit.plan("Llama-3.1-70B", seq_len=32768, strategy="fsdp2", **options).peak.parts
    states = parts["weights"] + parts["gradients"] + parts["optimizer"]
    return {
        "model states": states / 1e9,
        "activations": parts["activations"] / 1e9,
        "the rest": (sum(parts.values()) - states - parts["activations"]) / 1e9,
    }


rows = {f"FSDP on {gpus}": needs(gpus=gpus) for gpus in (16, 64, 256, 1024)}
plots.bars(
    rows,
    limit=85.5,
    limit_label="an H100",
    title="Planned: more GPUs shrink only the states",
    xlabel="GB on each GPU",
    digits=0,
)

# %% [markdown]
r"""
With 64 cards it just fits, and after that they change little. The activations belong to the one sequence that a GPU holds, and no number of cards divides them. Twice the length would never fit.

There is a second limit. Each GPU brings a sequence of its own, so 1,024 GPUs make a batch of at least 1,024 sequences, and a fine-tune often wants 64. Both limits have one cure: let several GPUs share *one* sequence's work.

## 2. Two ways to cut a matrix

A linear layer computes $Y = XA$. We can cut $A$ into columns, or into rows.

![Cut by columns, each rank multiplies the whole input by its own columns, and gets its own columns of the output. Cut by rows, each rank multiplies its own columns of the input by its own rows, and gets a partial sum of the whole output.](figures/cuts.png)

The names come from that formula. PyTorch stores the *transpose*, `[outputs, inputs]`, so a **column-parallel** layer cuts `weight` along dimension 0, and a **row-parallel** one along dimension 1. Try both in one process:
"""

# %%
x, weight = torch.randn(3, 8), torch.randn(6, 8)
by_columns = torch.cat([F.linear(x, own) for own in weight.chunk(2, dim=0)], dim=-1)
by_rows = sum(F.linear(part, own) for part, own in zip(x.chunk(2, dim=-1), weight.chunk(2, dim=1), strict=True))
print("columns, joined:", torch.allclose(by_columns, F.linear(x, weight), atol=1e-5))
print("rows, summed:   ", torch.allclose(by_rows, F.linear(x, weight), atol=1e-5))

# %% [markdown]
r"""
Look at what goes in and out. A column-parallel layer takes a whole input and gives a slice. A row-parallel layer takes a slice. So the two fit together with no message between them, and one all-reduce at the end adds up the partial sums.

> **Predict.** Here is that pair on two ranks, with a plain `all_reduce`. Which of the three results will match one process?
"""


# %%
def pair(rank, world_size):
    torch.manual_seed(0)
    x, first, second = torch.randn(5, 8).requires_grad_(), torch.randn(12, 8), torch.randn(8, 12)
    first, second = first.chunk(world_size, dim=0)[rank].requires_grad_(), second.chunk(world_size, dim=1)[rank]
    y = F.linear(F.linear(x, first).tanh(), second)
    dist.all_reduce(y.data)  # behind autograd's back
    y.square().sum().backward()
    return {"the output": y.detach(), "the first weight's gradient": first.grad[:6], "the input's gradient": x.grad}


(split, _), (alone,) = labkit.spawn(pair), labkit.spawn(pair, world_size=1)
plots.differences(
    {name: ((split[name] - alone[name]).norm() / alone[name].norm()).item() for name in alone},
    tolerance=1e-5,
    title="A column and a row, with a plain all-reduce",
)

# %% [markdown]
r"""
The input went to both ranks, and so its gradient is the *sum* of what comes back from both. Each rank has only its own term. This pair would train well, and every layer before it badly.

## 3. Two operations, each the other's backward

A copy in forward is a sum in backward, and a sum in forward is a copy in backward. Megatron-LM, which introduced all this, calls the two operations $f$ and $g$. They are **conjugate**.

![A whole input passes through f, a column-parallel layer, an activation, a row-parallel layer and g, on two ranks. In forward, f does nothing and g is an all-reduce. In backward, g does nothing and f is an all-reduce.](figures/conjugates.png)

Why is there no sum in $g$'s backward? After $g$, every rank holds the same values and computes the same loss. That is one loss written down twice, and not two losses as in lab 02. Each rank already has the whole gradient.

You teach autograd a new operation with a `torch.autograd.Function`. `forward` can leave notes on `ctx`. `backward` gets the gradient of the output, and returns one gradient for each argument of `forward`, with `None` for those that are not tensors:
"""


# %%
class Times(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x * factor

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor, None


x = torch.ones(2, requires_grad=True)
Times.apply(x, 3).sum().backward()
x.grad

# %% [markdown]
r"""
The ranks that split a layer are a **TP group**, and their number is the **TP size**. It will not always be all the ranks, so everything in this lab takes a `group`. Pass it to each collective, as in `dist.all_reduce(x, group=group)`. `group.rank()` is your place in it, and `group.size()` its length.

### Exercise: $f$

`CopyToGroup.apply(x, group)` returns `x`'s values, and sends nothing. Backward sums the gradient over the group. Autograd may hand the same gradient tensor to other operations, so leave that tensor as it is.
"""


# %% nbgrader={"solution": true, "grade_id": "copy_to_group"}
class CopyToGroup(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        ### BEGIN SOLUTION
        ctx.group = group
        return x
        ### END SOLUTION

    @staticmethod
    def backward(ctx, gradient):
        ### BEGIN SOLUTION
        gradient = gradient.clone()
        dist.all_reduce(gradient, group=ctx.group)
        return gradient, None
        ### END SOLUTION


# %%
labkit.check("copy_to_group", CopyToGroup)

# %% [markdown]
r"""
### Exercise: $g$

`ReduceFromGroup.apply(x, group)` returns the sum of `x` over the group, and leaves `x` as it is. Backward sends nothing.
"""


# %% nbgrader={"solution": true, "grade_id": "reduce_from_group"}
class ReduceFromGroup(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        ### BEGIN SOLUTION
        total = x.clone()
        dist.all_reduce(total, group=group)
        return total
        ### END SOLUTION

    @staticmethod
    def backward(ctx, gradient):
        ### BEGIN SOLUTION
        return gradient, None
        ### END SOLUTION


# %%
labkit.check("reduce_from_group", ReduceFromGroup)

# %% [markdown]
r"""
## 4. The two layers

Every rank builds its layer from the same whole one, and keeps a slice. This helper cuts it, also where the size does not divide. The `clone` matters: as in lab 04, a view would keep the whole matrix alive.
"""


# %% tags=["setup"]
def own_slice(whole, dim, group):
    """This rank's part of a tensor, as a parameter. If the parts cannot be equal, the first are one longer."""
    return nn.Parameter(whole.detach().tensor_split(group.size(), dim)[group.rank()].clone())


# %% [markdown]
r"""
### Exercise: column-parallel

From an `nn.Linear`, keep this rank's part as the parameters `self.weight` and `self.bias`, and nothing more. If it has no bias, `self.bias` is `None`.
`forward` takes the whole `x`, `[..., inputs]`, and returns this rank's slice of the outputs. After backward, `x` must have one process's gradient.
"""


# %% nbgrader={"solution": true, "grade_id": "column_parallel_linear"}
class ColumnParallelLinear(nn.Module):
    def __init__(self, linear, group):
        super().__init__()
        ### BEGIN SOLUTION
        self.group = group
        self.weight = own_slice(linear.weight, 0, group)
        self.bias = None if linear.bias is None else own_slice(linear.bias, 0, group)
        ### END SOLUTION

    def forward(self, x):
        ### BEGIN SOLUTION
        return F.linear(CopyToGroup.apply(x, self.group), self.weight, self.bias)
        ### END SOLUTION


# %%
labkit.check("column_parallel_linear", ColumnParallelLinear)

# %% [markdown]
r"""
A row-parallel layer's bias has one value for each *output*, and the outputs are not split. So every rank holds all of it.

> **Predict.** Each rank calls `F.linear(part, own, bias)`, and the results are summed. What is wrong with the sum, and would the loss curve show it?
"""

# %%
x, linear = torch.randn(1, 8), nn.Linear(8, 3).requires_grad_(False)
for ranks in (1, 2, 4):
    parts = zip(x.chunk(ranks, dim=-1), linear.weight.chunk(ranks, dim=1), strict=True)
    error = sum(F.linear(part, own, linear.bias) for part, own in parts) - linear(x)
    print(f"{ranks} rank(s): the sum is off by {(error / linear.bias).mean().abs():.0f} times the bias")

# %% [markdown]
r"""
A model that trains from scratch would learn a smaller bias, and look healthy until it was loaded on another number of ranks. A pretrained one is damaged at once.

### Exercise: row-parallel

Again keep `self.weight` and `self.bias`, which can be `None`. `forward` takes this rank's slice of the inputs, and returns the whole output on every rank. Each rank's copy of the bias must get one process's gradient.
"""


# %% nbgrader={"solution": true, "grade_id": "row_parallel_linear"}
class RowParallelLinear(nn.Module):
    def __init__(self, linear, group):
        super().__init__()
        ### BEGIN SOLUTION
        self.group = group
        self.weight = own_slice(linear.weight, 1, group)
        self.bias = None if linear.bias is None else nn.Parameter(linear.bias.detach().clone())
        ### END SOLUTION

    def forward(self, x):
        ### BEGIN SOLUTION
        y = ReduceFromGroup.apply(F.linear(x, self.weight), self.group)
        return y if self.bias is None else y + self.bias
        ### END SOLUTION


# %%
labkit.check("row_parallel_linear", RowParallelLinear)

# %% [markdown]
r"""
## 5. A transformer's two blocks

Whatever stands between the column and the row must work on a slice alone. An activation function such as `silu` does, since it takes one value at a time. So does the product in Llama's and Qwen's **gated MLP**:

$$\text{MLP}(x) = \text{down}\big(\text{silu}(\text{gate}(x)) \cdot \text{up}(x)\big)$$

The other order would fail. After a row-parallel layer each rank has a partial sum, and $\text{silu}(a) + \text{silu}(b)$ is not $\text{silu}(a + b)$.

### Exercise: the MLP

`gate`, `up` and `down` are whole `nn.Linear`s with no bias. Keep only this rank's slices, under any names. `forward` takes the whole `x` and returns the whole output.
You may make **one all-reduce in forward and one in backward**. Count those that two of your column-parallel layers would make.
"""


# %% nbgrader={"solution": true, "grade_id": "parallel_mlp"}
class ParallelMLP(nn.Module):
    def __init__(self, gate, up, down, group):
        super().__init__()
        ### BEGIN SOLUTION
        self.group = group
        self.gate, self.up = own_slice(gate.weight, 0, group), own_slice(up.weight, 0, group)
        self.down = RowParallelLinear(down, group)
        ### END SOLUTION

    def forward(self, x):
        ### BEGIN SOLUTION
        x = CopyToGroup.apply(x, self.group)  # once, for both
        return self.down(F.silu(F.linear(x, self.gate)) * F.linear(x, self.up))
        ### END SOLUTION


# %%
labkit.check("parallel_mlp", ParallelMLP)

# %% [markdown]
r"""
Attention does mix values, but only within a head. So we cut between the heads. In **grouped-query attention** (GQA), several neighbouring query heads share one head of keys and values, and those must land on one rank.

![Eight query heads share four key and value heads in pairs. Rank 0 gets the first four query heads with their two key and value heads, and rank 1 the rest. Each attends alone, and a row-parallel output layer adds up their results.](figures/heads.png)

So the TP size must divide the number of key and value heads. Qwen3-8B, Llama-3.1-70B and even Llama-3.1-405B all have 8, which is no accident: a server has 8 GPUs.

Here is attention itself, without rotary positions, which also work within a head. It never asks how many heads the whole model has.
"""


# %% tags=["setup"]
def attend(q, k, v, head_dim):
    """Causal. q is [batch, tokens, heads * head_dim], as is the result. k and v may have fewer heads."""
    q, k, v = (t.unflatten(-1, (-1, head_dim)).transpose(1, 2) for t in (q, k, v))  # [batch, heads, tokens, head_dim]
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(2)


# %% [markdown]
r"""
### Exercise: attention

In one process it is `o(attend(q(x), k(x), v(x), head_dim))`, with four `nn.Linear`s. As in Qwen2, `q`, `k` and `v` have biases, and `o` has none. Split it on the same terms as the MLP: only this rank's slices, and one all-reduce each way.
If the key and value heads cannot be dealt out evenly, raise a `ValueError` in `__init__`.
"""


# %% nbgrader={"solution": true, "grade_id": "parallel_attention"}
class ParallelAttention(nn.Module):
    def __init__(self, q, k, v, o, head_dim, group):
        super().__init__()
        ### BEGIN SOLUTION
        if k.out_features // head_dim % group.size():
            raise ValueError(f"{group.size()} ranks cannot share {k.out_features // head_dim} key and value heads")
        self.head_dim, self.group = head_dim, group
        self.weights = nn.ParameterList(own_slice(linear.weight, 0, group) for linear in (q, k, v))
        self.biases = nn.ParameterList(own_slice(linear.bias, 0, group) for linear in (q, k, v))
        self.o = RowParallelLinear(o, group)
        ### END SOLUTION

    def forward(self, x):
        ### BEGIN SOLUTION
        x = CopyToGroup.apply(x, self.group)
        q, k, v = (F.linear(x, weight, bias) for weight, bias in zip(self.weights, self.biases, strict=True))
        return self.o(attend(q, k, v, self.head_dim))
        ### END SOLUTION


# %%
labkit.check("parallel_attention", ParallelAttention)

# %% [markdown]
r"""
## 6. The two ends

The embedding and the head are `[vocabulary, hidden]`: 622 million parameters each in Qwen3-8B, or three layers' worth. We cut both along the vocabulary.

![Each of two ranks holds half of the vocabulary. In the embedding, a rank looks up its own words and gives zeros for the others, and the results are summed. In the loss, each rank holds the logits of its own words, and they exchange three numbers for each token.](figures/vocabulary.png)

### Exercise: the embedding

Keep this rank's rows of an `nn.Embedding` as `self.weight`, cut as `own_slice` cuts them. The vocabulary need not divide by the ranks. `forward` takes ids of any shape, the same on every rank, and returns their vectors on every rank.
It makes one all-reduce, and backward makes none. A batch may hold none of a rank's words, and backward must still run there. Leave the ids as they are.
"""


# %% nbgrader={"solution": true, "grade_id": "vocab_parallel_embedding"}
class VocabParallelEmbedding(nn.Module):
    def __init__(self, embedding, group):
        super().__init__()
        ### BEGIN SOLUTION
        self.group = group
        self.weight = own_slice(embedding.weight, 0, group)
        self.first = sum(len(part) for part in embedding.weight.tensor_split(group.size())[: group.rank()])
        ### END SOLUTION

    def forward(self, ids):
        ### BEGIN SOLUTION
        is_own = (ids >= self.first) & (ids < self.first + len(self.weight))
        vectors = F.embedding((ids - self.first).where(is_own, 0), self.weight)
        return ReduceFromGroup.apply(vectors * is_own[..., None], self.group)
        ### END SOLUTION


# %%
labkit.check("vocab_parallel_embedding", VocabParallelEmbedding)

# %% [markdown]
r"""
The head is a column-parallel layer, so each rank gets the logits $z$ of its own words. Gathering them would bring back lab 03's largest tensor: for 8,192 tokens of Qwen3, 5 GB in fp32. But a token's loss needs very little of them:

$$\text{loss} = \log \sum_w e^{z_w} - z_{\text{label}} = \log \sum_w e^{z_w - m} - (z_{\text{label}} - m)$$

Any $m$ gives the same loss. We take the token's largest logit, so that nothing overflows, and it needs no gradient. A maximum, a sum and the label's logit: that is three numbers for each token, in place of 151,936.

### Exercise: the loss

`logits` is `[tokens, this rank's words]`, and its first column is word number `first`. `labels` is `[tokens]`, the same on every rank, with -100 where there is no loss; at least one is not. Return what `F.cross_entropy` gives on the whole logits,
on every rank, with the right gradient for `logits`, and in their type. Leave both arguments as they are. It must survive logits in the thousands, of either sign. Send only a few numbers for each token.
"""


# %% nbgrader={"solution": true, "grade_id": "vocab_parallel_loss"}
def vocab_parallel_loss(logits, labels, first, group):
    ### BEGIN SOLUTION
    largest = logits.detach().amax(dim=-1, keepdim=True)
    dist.all_reduce(largest, dist.ReduceOp.MAX, group=group)
    logits = logits - largest
    total = ReduceFromGroup.apply(logits.exp().sum(dim=-1), group)

    is_own = (labels >= first) & (labels < first + logits.shape[1])
    at_label = logits.gather(1, (labels - first).where(is_own, 0)[:, None])[:, 0]
    at_label = ReduceFromGroup.apply(at_label * is_own, group)
    return (total.log() - at_label)[labels != -100].mean()
    ### END SOLUTION


# %%
labkit.check("vocab_parallel_loss", vocab_parallel_loss)

# %% [markdown]
r"""
## 7. When does it pay?

FSDP could fetch the next layer early. An all-reduce of activations cannot start before they exist, and the next block needs its result. So all of it is exposed. Count it as in lab 12, with $n$ ranks that each reach $C$ FLOPs and send $W$ bytes a second.

A layer with $P$ weights takes $6P/n$ FLOPs for one token on each rank. It makes four all-reduces, each of $h$ values in bf16, where $h$ is `hidden_size`, and a ring sends $2\frac{n-1}{n}$ of each:

$$\frac{\text{time sending}}{\text{time computing}} = \frac{4 \cdot 2\frac{n-1}{n} \cdot 2h \,/\, W}{6P \,/\, (nC)} = \frac{8\,(n-1)\,h}{3P} \cdot \frac{C}{W}$$

This time the *tokens* have cancelled, so a larger batch is no help. $P$ grows with $h^2$, so a wider model is. For Llama-3.1-70B, $h = 8192$ and $P$ is 856 million. On NVLink, where $C/W$ is 1,100, each further rank adds 2.8%, and eight add 20%.
Over a network of 400 Gb/s, $C/W$ is 10,000, and sixteen ranks would send for nearly four times as long as they compute.

### Exercise: the largest TP size

Return the largest $n$ at which that ratio is at most `allowed`, and which your `ParallelAttention` would accept. It need not be a power of two, and it can be 1. `config` is a dict with `hidden_size`, `intermediate_size`,
`num_attention_heads`, `num_key_value_heads` and `head_dim`. $P$ counts the seven matrices of the two blocks.
"""


# %% nbgrader={"solution": true, "grade_id": "largest_tp_size"}
def largest_tp_size(config, flops_per_second, bytes_per_second, allowed):
    ### BEGIN SOLUTION
    hidden, kv_heads = config["hidden_size"], config["num_key_value_heads"]
    weights = (
        2 * hidden * (config["num_attention_heads"] + kv_heads) * config["head_dim"]
        + 3 * hidden * config["intermediate_size"]
    )
    for_each_rank = 8 * hidden / (3 * weights) * flops_per_second / bytes_per_second
    return max(n for n in range(1, kv_heads + 1) if kv_heads % n == 0 and (n - 1) * for_each_rank <= allowed)
    ### END SOLUTION


# %%
labkit.check("largest_tp_size", largest_tp_size)

# %%
if labkit.passed("largest_tp_size"):
    links = {"NVLink\n450 GB/s": 450e9, "PCIe 5\n64 GB/s": 64e9, "Ethernet\n12.5 GB/s": 12.5e9}
    models = {
        name: {"head_dim": 128} | planner.config_of(name)
        for name in ["Llama-3.2-3B", "Qwen3-8B", "Qwen3-32B", "Llama-3.1-70B", "Llama-3.1-405B"]
    }
    sizes = [[largest_tp_size(config, 500e12, speed, 0.25) for speed in links.values()] for config in models.values()]
    display(
        plots.heatmap(
            {"": sizes},
            rows=list(models),
            columns=list(links),
            title="The largest TP size that adds at most 25%, on H100s",
        )
    )

# %% [markdown]
r"""
Hence the rule: **keep a TP group inside one node, on NVLink, and no larger than memory demands.**

## 8. Sequence parallelism

Between the blocks, every rank still holds the same residual stream and runs the same norms. With checkpointing, that stream is all that is saved, so plain TP leaves most of section 1's activations as they are. But a norm works on one token at a time.
So between the blocks, let each rank keep only its share of the *tokens*. That is **sequence parallelism** (SP).

![Along one block, with plain tensor parallelism the norm and the residual stream are whole on both ranks, and an all-reduce ends the block. With sequence parallelism each rank has half of the tokens there, an all-gather begins the block, and a reduce-scatter ends it.](figures/sequence.png)

It sends nothing extra. You saw in lab 01 that an all-reduce *is* a reduce-scatter and then an all-gather. We only do the norm between the two halves.
"""

# %%
rows = {
    "FSDP alone": needs(gpus=64),
    "TP 8": needs(gpus=64, tp_size=8),
    "TP 8 with SP": needs(gpus=64, tp_size=8, sequence_parallel=True),
}
plots.bars(rows, title="Planned: section 1's run on 64 GPUs", xlabel="GB on each GPU", digits=0)

# %% [markdown]
r"""
(In the middle bar, the rest has grown because TRL's loss gathers the whole head.) The two halves are conjugate, and take the places of $f$ and $g$:
"""


# %% tags=["setup"]
class GatherTokens(torch.autograd.Function):
    """[batch, tokens / n, hidden] to [batch, tokens, hidden]."""

    @staticmethod
    def forward(ctx, x, group):
        ctx.group = group
        parts = [x.new_empty(x.shape) for _ in range(group.size())]
        dist.all_gather(parts, x.contiguous(), group)
        return torch.cat(parts, dim=1)

    @staticmethod
    def backward(ctx, gradient):
        return ScatterTokens.apply(gradient, ctx.group), None


class ScatterTokens(torch.autograd.Function):
    """Partial sums of [batch, tokens, hidden] to this rank's tokens of their total, [batch, tokens / n, hidden]."""

    @staticmethod
    def forward(ctx, x, group):
        ctx.group = group
        parts = [part.contiguous() for part in x.chunk(group.size(), dim=1)]
        own = torch.empty_like(parts[0])
        dist.reduce_scatter(own, parts, group=group)
        return own

    @staticmethod
    def backward(ctx, gradient):
        return GatherTokens.apply(gradient, ctx.group), None


# %% [markdown]
r"""
There is a trap in this. A norm's weight is not split, so each rank has a copy. Under plain TP those copies saw the same tokens, got the same gradient, and stayed equal with no message at all.

> **Predict.** Now each copy sees its own tokens. What happens to them?
"""


# %%
def train_a_norm(rank, world_size, summed):
    torch.manual_seed(0)
    norm, mix = nn.RMSNorm(16), torch.randn(16, 16)
    optimizer, history = torch.optim.AdamW(norm.parameters(), lr=0.01), []
    for _ in range(40):
        x = torch.randn(1, 8, 16).chunk(world_size, dim=1)[rank]
        (norm(x) - x @ mix).square().sum().backward()
        if summed:
            dist.all_reduce(norm.weight.grad)
        optimizer.step()
        optimizer.zero_grad()
        history.append(norm.weight.detach().clone())
    return torch.stack(history)


gaps = {
    name: torch.sub(*labkit.spawn(train_a_norm, summed)).abs().amax(dim=1)
    for name, summed in {"left alone": False, "gradients summed": True}.items()
}
plots.lines(gaps, title="Two copies of one norm", ylabel="largest gap between them")

# %% [markdown]
r"""
They **drift** apart, and no error is raised. The checkpoint then saves rank 0's copy, and so a model that never ran. The rule is general: *if the ranks apply their copies of a whole weight to different values, each has only a partial sum of its gradient.*

### Build: a layer with tensor and sequence parallelism

`parts` is a dict of whole modules: two `nn.RMSNorm`s, and seven `nn.Linear`s with no biases, under the names below. In one process, the layer is

```python
h = attention_norm(x)
x = x + o(attend(q(h), k(h), v(h), head_dim))
h = mlp_norm(x)
return x + down(F.silu(gate(h)) * up(h))
```

- Keep both norms, and only this rank's slices of the matrices, as parameters under any names.
- `forward(x)` takes this rank's consecutive share of the tokens, `[batch, tokens / n, hidden]`, and returns the same share. The norms see only those tokens. It sends no more than two all-reduces of the whole `x` would, and nor does backward.
- The loss is the sum of the ranks' losses, each on its own tokens. `finish_backward()` runs once in a step, after one or more backward passes. Every parameter must then have one process's gradient, or its slice of that.

Ours has about 25 lines.
"""


# %% nbgrader={"solution": true, "grade_id": "sequence_parallel_layer"}
class SequenceParallelLayer(nn.Module):
    def __init__(self, parts, head_dim, group):
        super().__init__()
        ### BEGIN SOLUTION
        self.head_dim, self.group = head_dim, group
        self.attention_norm, self.mlp_norm = parts["attention_norm"], parts["mlp_norm"]
        self.weights = nn.ParameterDict()
        for name in ("q", "k", "v", "gate", "up"):
            self.weights[name] = own_slice(parts[name].weight, 0, group)
        for name in ("o", "down"):
            self.weights[name] = own_slice(parts[name].weight, 1, group)

    def linear(self, name, x):
        return F.linear(x, self.weights[name])

    def forward(self, x):
        h = GatherTokens.apply(self.attention_norm(x), self.group)
        h = attend(self.linear("q", h), self.linear("k", h), self.linear("v", h), self.head_dim)
        x = x + ScatterTokens.apply(self.linear("o", h), self.group)

        h = GatherTokens.apply(self.mlp_norm(x), self.group)
        h = F.silu(self.linear("gate", h)) * self.linear("up", h)
        return x + ScatterTokens.apply(self.linear("down", h), self.group)

    def finish_backward(self):
        for norm in (self.attention_norm, self.mlp_norm):
            dist.all_reduce(norm.weight.grad, group=self.group)
        ### END SOLUTION


# %%
labkit.check("sequence_parallel_layer", SequenceParallelLayer)

# %% [markdown]
r"""
## 9. With PyTorch's DTensor

You kept track in your head of whether each tensor was whole, a slice or a partial sum. A **DTensor** carries that as its *placement*: `Replicate()`, `Shard(dim)` or `Partial()`. Where an operation needs another placement,
it makes the collective, and the conjugate in backward. So you need not rewrite a model. You give `parallelize_module` a plan that names its layers.

Here is a real Qwen3, with two controls. Qwen3 has a `q_norm` and a `k_norm`, which all heads share, and which here see only this rank's heads. `SequenceParallel` tells DTensor that a module's input is split along some dimension.

> **Predict.** One control leaves those norms out of the plan. The other gives each rank its own batch, as every earlier lab did. Which of them raises an error?
"""

# %%
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

whole_model = labkit.tiny_model("tiny")
IDS = torch.randint(1, 512, (2, 4, 16), generator=torch.Generator().manual_seed(0))  # two batches


def with_dtensor(rank, world_size, model, plan_norms=True, same_batch=True):
    plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"} | {"self_attn.o_proj": RowwiseParallel()}
    plan |= {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    if plan_norms:  # their input is [batch, tokens, heads, head_dim]
        plan |= {f"self_attn.{name}_norm": SequenceParallel(sequence_dim=2, use_local_output=True) for name in "qk"}
    mesh = dist.init_device_mesh("cpu", (world_size,))
    for layer in model.model.layers:
        parallelize_module(layer, mesh, plan)

    ids = IDS[0 if same_batch else rank]
    with labkit.span("forward"):
        loss = model(ids, labels=ids, use_cache=False).loss
    with labkit.span("backward"):
        loss.backward()
    return {name: p.grad.full_tensor() if isinstance(p, DTensor) else p.grad for name, p in model.named_parameters()}


with labkit.record() as recording:
    runs = {"the whole plan": labkit.spawn(with_dtensor, whole_model, timeout=300)[0]}
runs["control: q_norm and k_norm left out"] = labkit.spawn(with_dtensor, whole_model, False, timeout=300)[0]
runs["control: a batch for each rank"] = labkit.spawn(with_dtensor, whole_model, True, False, timeout=300)[0]

whole_model(IDS[0], labels=IDS[0]).loss.backward()
gaps = {
    name: max(((got[key] - p.grad).norm() / p.grad.norm()).item() for key, p in whole_model.named_parameters())
    for name, got in runs.items()
}
plots.differences(gaps, tolerance=1e-5, title="The worst gradient of a Qwen3 at TP 2")

# %% [markdown]
r"""
Neither does. Left out, each copy of `q_norm` gets the gradient of its own heads alone, which is section 8's drift again. With different batches, the all-reduce adds half of one sentence's result to half of another's, and the shapes agree. **The ranks of a TP group must get the same batch**, so a data loader must count groups, and not ranks.

Now count the messages:
"""

# %%
for name in ("forward", "backward"):
    print(
        f"{name}: {len(recording.within(name).to_frame().query('rank == 0')) / len(whole_model.model.layers):.0f} all-reduces in each layer"
    )

# %% [markdown]
r"""
Your two blocks made two between them in backward. This plan puts an $f$ before each of the five column-parallel layers. The script below mends that by preparing each block's input once.

### With FSDP2, on a 2 × 2 mesh

TP takes the GPUs of a node, and FSDP shards each slice again over the nodes. Apply TP first, and then `fully_shard` along the mesh's other dimension, or **axis**.

![Four ranks in two rows. The ranks of a row are a TP group: they hold different slices, and share one batch. The ranks of a column hold the same slice, sharded between them by FSDP, and have different batches.](figures/mesh.png)

Here, and in the scripts of labs 14 and 15, `--batch` is the global batch. This script has all of the lab in it: both blocks, sequence parallelism, and the two ends, where `loss_parallel` is your loss. Find each of your exercises in its plan.
"""

# %%
# %%writefile train_tp.py
"""torchrun --nproc-per-node 4 train_tp.py --model DIR --data tokens.pt --out DIR --tp-size 2"""

import argparse
import json
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from transformers import AutoModelForCausalLM


def split(model, mesh, policy):
    tokens, whole = Shard(1), Replicate()
    in_layer = {
        "input_layernorm": SequenceParallel(),
        "self_attn": PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": tokens}, desired_input_kwarg_layouts={"hidden_states": whole}
        ),
        **{f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"},
        "self_attn.o_proj": RowwiseParallel(output_layouts=tokens),
        "post_attention_layernorm": SequenceParallel(),
        "mlp": PrepareModuleInput(input_layouts=tokens, desired_input_layouts=whole),
        "mlp.gate_proj": ColwiseParallel(),
        "mlp.up_proj": ColwiseParallel(),
        "mlp.down_proj": RowwiseParallel(output_layouts=tokens),
    }
    if hasattr(model.model.layers[0].self_attn, "q_norm"):
        in_layer |= {f"self_attn.{name}_norm": SequenceParallel(sequence_dim=2, use_local_output=True) for name in "qk"}
    at_ends = {
        "model.embed_tokens": RowwiseParallel(input_layouts=whole, output_layouts=tokens),
        "model.norm": SequenceParallel(),
        "lm_head": ColwiseParallel(input_layouts=tokens, use_local_output=False),
    }
    parallelize_module(model, mesh["tp"], at_ends)
    model.tie_weights()  # splitting has made two parameters of a tied one
    for layer in model.model.layers:
        parallelize_module(layer, mesh["tp"], in_layer)
        fully_shard(layer, mesh=mesh["dp"], mp_policy=policy)
    fully_shard(model, mesh=mesh["dp"], mp_policy=policy)


def backward(model, ids, labels, mesh):
    """On this TP group's rows. Returns the loss of all groups' rows."""
    padding = -ids.shape[1] % mesh["tp"].size()  # the tokens must divide among the ranks
    ids, targets = F.pad(ids, (0, padding)), F.pad(labels[:, 1:], (0, padding + 1), value=-100)
    count = (targets != -100).sum()
    dist.all_reduce(count, group=mesh["dp"].get_group())

    # Left to itself, the model would number only this rank's share of the tokens.
    positions = torch.arange(ids.shape[1], device=ids.device)[None]
    logits = model(ids, position_ids=positions, use_cache=False).logits  # a DTensor, split along the vocabulary
    with loss_parallel():
        loss = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")
        (loss * (mesh["dp"].size() / count.item())).backward()  # FSDP averages over the groups
    loss = loss.detach().to_local() / count
    dist.all_reduce(loss, group=mesh["dp"].get_group())
    return loss.item()


def main():
    parser = argparse.ArgumentParser()
    for name in ("model", "data", "out"):
        parser.add_argument(f"--{name}", required=True)
    for name, default in {"tp-size": 2, "batch": 8, "steps": 10, "lr": 2e-5}.items():  # the batch is global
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
    mesh = dist.init_device_mesh(
        device.type, (dist.get_world_size() // args.tp_size, args.tp_size), mesh_dim_names=("dp", "tp")
    )

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, use_kernels=False).train()
    assert model.config.num_key_value_heads % args.tp_size == 0, "--tp-size must divide the key and value heads"
    split(model, mesh, policy)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    data, curve = torch.load(args.data), []
    for step in range(args.steps):
        rows = torch.arange(step * args.batch, (step + 1) * args.batch) % len(data["labels"])
        rows = rows[mesh["dp"].get_local_rank() :: mesh["dp"].size()]  # by group, and not by rank
        loss = backward(model, data["input_ids"][rows].to(device), data["labels"][rows].to(device), mesh)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        curve.append([loss, norm.full_tensor().item()])

    weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    if dist.get_rank() == 0:
        model.save_pretrained(args.out, state_dict=weights)
        with open(f"{args.out}/curve.json", "w") as file:
            json.dump(curve, file)
        print(f"{mesh.shape[0]} x {mesh.shape[1]} ranks: the loss went from {curve[0][0]:.3f} to {curve[-1][0]:.3f}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

# %%
labkit.save_tiny_task("task")
RUNS = f"runs/lab13-{uuid.uuid4().hex[:6]}"
os.environ.update(RUNS=RUNS, **lab.variables_for(4))

# %% language="bash"
# torchrun --nproc-per-node 4 --rdzv-backend loopback train_tp.py --model task/model --data task/tokens.pt --out "$RUNS/script" --tp-size 2 --lr 3e-3

# %%
model, data, alone = labkit.tiny_model("tiny"), torch.load("task/tokens.pt"), []
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for rows in torch.arange(80).split(8):
    loss = model(data["input_ids"][rows], labels=data["labels"][rows]).loss
    loss.backward()
    alone.append([loss.item(), nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()])
    optimizer.step()
    optimizer.zero_grad()

with open(f"{RUNS}/script/curve.json") as file:
    split, alone = torch.tensor(json.load(file)), torch.tensor(alone)
gaps = dict(zip(["losses", "gradient norms"], (split - alone).abs().amax(dim=0).tolist(), strict=True))
gaps["control: one step out of phase"] = (split[1:] - alone[:-1]).abs().max().item()
plots.differences(gaps, tolerance=1e-4 if lab.device_for(4) == "cpu" else 0.05, title="FSDP 2 x TP 2, over 10 steps")

# %% [markdown]
r"""
## 10. With transformers

Each transformers model also ships a plan of its own, in `config.base_model_tp_plan`. `from_pretrained(name, distributed_config=DistributedConfig(tp_size=2, fsdp_size=2))` applies it, and each rank reads only its own slices from the files.
That plan sums the gradients of `q_norm` and `k_norm`, but it has no sequence parallelism, and it makes the five all-reduces. But TRL's trainer accepts the model, and `labkit.sft` loads it so when the config has a TP size. `--batch` is for each TP group.
"""

# %%
config = configs.write("configs/lab13", processes=2, tp_size=2, device=lab.device_for(4))["tp"]
print(*config.read_text().splitlines()[-3:], sep="\n")

# %% language="bash"
# set -o pipefail
# accelerate launch --config_file configs/lab13/tp.yaml -m labkit.sft --model tiny --batch 8 --max-steps 5 --output-dir "$RUNS/sft" --resume | grep -E 'rank|step|finished'

# %%
report = labkit.read_report(f"{RUNS}/sft")
print(
    f"Each rank holds {report['ranks'][0]['local_params']:,} of {report['total_params']:,} parameters. Only the norms are whole."
)

# %% [markdown]
r"""
## On GPUs

The code is the same, but neither the script nor this launch has been run on a GPU. Three things matter more there.

A slice of a matrix makes a smaller product, and Python takes as long to start it. A small model at TP 8 waits for Python and not for the link, so give each group a larger batch than you would give one GPU.
Dropout needs care: its mask must be the same on all ranks where the activations are whole, and different where they are split. Few language models still use it.
And the script reads the whole model on every rank, which section 10's way avoids.

Try FSDP alone first. Add TP when a sequence does not fit, or when you have more GPUs than sequences.
"""

# %%
lab.at_scale("cluster", "Qwen3-32B", gpus=8, gpu="H200", strategy="fsdp2", tp_size=4, seq_len=8192)

# %% language="bash"
# eval "$LAUNCH"

# %% [markdown]
r"""
## Review

Answer in a few sentences, or with a short calculation. Double-click the cell below each question to write in it.

**1.** A model has 64 layers and a hidden size of 5,120. At TP 4, with 8,192 tokens in bf16 and no checkpointing, how many bytes does a GPU send in the layers of one forward and backward pass? How long is that on NVLink at 450 GB/s, and on PCIe at 32 GB/s?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_tp_traffic"}
r"""
### BEGIN SOLUTION
One all-reduce is of 8,192 × 5,120 × 2 bytes = 84 MB, and a ring of four sends 1.5 times that: 126 MB. There are four in each of 64 layers, so 32 GB. That takes 0.07 s on NVLink and 1 s on PCIe, and none of it can hide behind the computation.
### END SOLUTION
"""

# %% [markdown]
r"""
**2.** Under plain TP, which of these need their gradients summed over the group: the norm before attention, the bias of `o`, and Qwen3's `q_norm`? Which do under sequence parallelism? Give one rule that decides all six.
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_partial_gradients"}
r"""
### BEGIN SOLUTION
A weight that is whole on every rank needs the sum when each rank applies it to different values. Under plain TP, the first norm and the bias see the same whole activations, so they need none, and q_norm sees only this rank's heads, so it does. Under sequence parallelism the norm and the bias see only this rank's tokens, so all three do.
### END SOLUTION
"""

# %% [markdown]
r"""
**3.** On 32 GPUs you change from FSDP alone to TP 4 with FSDP, and keep `labkit.sft`'s `--batch 2`. What happens to the global batch, and to each GPU's model states? A colleague's loader still gives each *rank* its own rows. What will they see?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_tp_batch"}
r"""
### BEGIN SOLUTION
There are now 8 groups, so the global batch falls from 64 to 16. The states are still divided by 32: by 4 through TP, and by 8 through FSDP. If the colleague's rows have equal lengths there is no error, but every all-reduce mixes partial sums of different sentences, so a pretrained model starts at a far higher loss than in one process. With unequal lengths, the all-reduce fails or hangs.
### END SOLUTION
"""

# %% [markdown]
r"""
## Remember

- A column-parallel layer and then a row-parallel one need one all-reduce in forward, and one in backward.
- A copy in forward is a sum in backward, and the other way round.
- Cut attention between heads, and the embedding and the loss along the vocabulary.
- Copies of a weight that meet different values have partial gradients. A TP group shares one batch.
- TP's traffic is exposed and grows with the tokens, so keep it inside a node. Sequence parallelism saves memory for no more traffic.

## Read more

- Shoeybi et al., [Megatron-LM](https://arxiv.org/abs/1909.08053), 2019: $f$, $g$ and the two blocks.
- Korthikanti et al., [Reducing Activation Recomputation in Large Transformer Models](https://arxiv.org/abs/2205.05198), 2022: sequence parallelism.
- Liang et al., [TorchTitan](https://arxiv.org/abs/2410.06511), 2024: DTensor plans in a whole trainer.
"""

# %% [markdown]
r"""
## Hand in

Save the notebook, and run `!labkit grade 13_tensor_parallel.ipynb` in a new cell. It checks the saved file as your instructor
will, on new inputs. Then hand in that one file.

Next: [Lab 14 · Pipeline parallel](14_pipeline_parallel.ipynb).
"""
