# %% [markdown]
r"""
# Lab 13 · Tensor parallel

**FSDP stores a layer in pieces, but gathers it to compute. Could the pieces stay where they are?**

They can. In **tensor parallelism** (TP), each rank keeps a slice of every weight matrix, and computes only with that slice. All the ranks work on the *same* tokens, and they exchange activations instead of weights.

In this lab you split a whole transformer in this way, from the embedding to the loss, and prove that it is still the same model. You also find out why tensor parallelism is seldom used on more than eight GPUs.

*You need:* labs 01, 04 and 12. *It takes:* 6 hours of your time. The computer needs 2 minutes.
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

FSDP divides the model states, but each GPU still computes at least one whole sequence. The next cell plans Llama-3.1-70B with sequences of 32,768 tokens. It uses activation checkpointing, and a batch of one sequence on each GPU.

> **Predict.** How many H100s does this run need, to fit in memory?
"""


# %%
def needs(**options):
    """The GB that one GPU holds at the peak of a step, and the headroom that it needs beyond that."""
    plan = labkit.plan("Llama-3.1-70B", seq_len=32768, strategy="fsdp2", **options)
    parts = plan.peak.parts
    states = parts["weights"] + parts["optimizer"]
    return {
        "weights and optimizer": states / 1e9,
        "activations": parts["activations"] / 1e9,
        "the rest": (sum(parts.values()) - states - parts["activations"]) / 1e9,
        "headroom": (plan.needed_bytes - plan.peak_bytes) / 1e9,
    }


rows = {f"FSDP on {gpus}": needs(gpus=gpus) for gpus in (16, 64, 256, 1024)}
plots.bars(
    rows,
    limit=85.5,
    limit_label="an H100",
    title="Planned: more GPUs do not shrink the activations",
    xlabel="GB on each GPU",
    digits=0,
)

# %% [markdown]
r"""
Even 256 cards are not safely enough, and with 1,024 the run only just fits. More GPUs shrink the model states, but the 61 GB of activations stay. They belong to the one sequence that each GPU holds, so adding GPUs does not divide them.

(All the model states take 16 × 70.6 = 1,130 GB, which is 70 GB on each of 16 GPUs. The first bar shows only 53 GB of that. The peak comes at the start of the backward pass, when the gradients do not exist yet, so only 12 of the 16 bytes are there.)

FSDP has a second limit. Each GPU needs its own sequence, so 1,024 GPUs make a global batch of at least 1,024 sequences. A fine-tune often needs a global batch of only 64.
Both limits have the same solution: several GPUs must share the work on *one* sequence.

## 2. Two ways to cut a matrix

A linear layer computes $Y = XA$, where each row of $X$ is one token. We can cut the matrix $A$ into groups of columns, or into groups of rows.

![Cut by columns, each rank multiplies the whole input by its own columns, and gets its own columns of the output. Cut by rows, each rank multiplies its own columns of the input by its own rows, and gets a partial sum of the whole output.](figures/cuts.png)

- In a **column-parallel** layer, each rank has some of the *outputs*. It needs the whole input, and it computes its own slice of the output.
- In a **row-parallel** layer, each rank has some of the *inputs*. It needs only that slice of the input. Its result has the shape of the whole output, but is only one term of the sum. We call that a *partial sum*.

The two names refer to the matrix $A$ in the formula. PyTorch stores the *transpose* of $A$, with the shape `[outputs, inputs]`. So a column-parallel layer cuts `weight` along dimension 0, and a row-parallel layer cuts it along dimension 1.
The next cell tries both cuts in one process.
"""

# %%
x, weight = torch.randn(3, 8), torch.randn(6, 8)
by_columns = torch.cat([F.linear(x, own) for own in weight.chunk(2, dim=0)], dim=-1)
by_rows = sum(F.linear(part, own) for part, own in zip(x.chunk(2, dim=-1), weight.chunk(2, dim=1), strict=True))
print("columns, joined:", torch.allclose(by_columns, F.linear(x, weight), atol=1e-5))
print("rows, summed:   ", torch.allclose(by_rows, F.linear(x, weight), atol=1e-5))

# %% [markdown]
r"""
A column-parallel layer produces a slice, and a row-parallel layer needs exactly such a slice as its input. So if a column-parallel layer comes first and a row-parallel layer second, no message is needed between them.
One all-reduce at the end adds up the partial sums.

> **Predict.** The next cell runs such a pair on two ranks, with an ordinary `all_reduce`. It compares three results with one process: the output, the first weight's gradient, and the input's gradient. Which of them will match?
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
The output and the weight's gradient match, but the input's gradient does not. Both ranks used the input, so its true gradient is the *sum* of one term from each rank. Each rank has computed only its own term.
This pair of layers would train correctly, but every layer before it would get a wrong gradient.

## 3. Two operations, each the other's backward

We need two new operations. The paper on Megatron-LM, which introduced tensor parallelism for transformers, calls them $f$ and $g$.

| | where it stands | in the forward pass | in the backward pass |
| --- | --- | --- | --- |
| $f$ | before a column-parallel layer | does nothing, because every rank already has the whole input | all-reduces the gradient |
| $g$ | after a row-parallel layer | all-reduces the partial sums | does nothing |

Each operation's backward pass is the other one's forward pass, so they are called **conjugate**.

![A whole input passes through f, a column-parallel layer, an activation, a row-parallel layer and g, on two ranks. In forward, f does nothing and g is an all-reduce. In backward, g does nothing and f is an all-reduce.](figures/conjugates.png)

Why does $g$ not add up the gradients in its backward pass? After $g$, every rank holds the same values, and so every rank computes the same loss. In lab 02 the ranks had different losses, which had to be combined.
Here there is only one loss, and each rank already has its whole gradient. Adding up the ranks' gradients would count that loss several times.

You add a new operation to autograd with a `torch.autograd.Function`, as in lab 04. `forward` can store values on `ctx` for later. `backward` receives the gradient of the output.
It returns one gradient for each argument of `forward`, with `None` for an argument that is not a tensor:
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
The ranks that share the slices of a layer are called a **TP group**, and their number is the **TP size**. A TP group is often only a part of all the ranks. So every function in this lab takes a `group`.
Pass it to every collective, as in `dist.all_reduce(x, group=group)`. `group.rank()` is this rank's number inside the group, and `group.size()` is the number of ranks in the group.

### Exercise: $f$

The forward pass of `CopyToGroup.apply(x, group)` returns the values of `x`, and sends nothing. The backward pass returns the sum of the gradient over the group.
Do not change the gradient tensor that you are given, because autograd may also pass it to other operations.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

`backward` is not given the group. How does it get it? And what does `dist.all_reduce` do to the tensor that you pass to it?

### Hint 2

In `forward`, store the group on `ctx`, and return `x`. In `backward`, make a copy of the gradient, because the all-reduce works in place. All-reduce the copy over the stored group. Then return two values, because `forward` has two arguments after `ctx`.

### Hint 3

On two ranks, `backward` receives the gradients [1, 2] and [10, 20]. Both ranks must return [11, 22] for `x`, and `None` for the group. The tensors that they received must still hold [1, 2] and [10, 20].
The class `Times` above shows how to store a value on `ctx`, and how to return the `None`.

### Why the answer works

Every rank uses the same `x`, so the true gradient of `x` is the sum of the ranks' terms. The copy keeps the in-place all-reduce from changing a tensor that autograd may still need.
"""

# %% [markdown]
r"""
### Exercise: $g$

The forward pass of `ReduceFromGroup.apply(x, group)` returns the sum of `x` over the group. It must not change `x`. The backward pass sends nothing.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Compare this operation's row of the table with that of $f$. Which code of your `CopyToGroup` can you reuse, and in which method?

### Hint 2

`forward` does what the backward pass of $f$ did: it copies its tensor, all-reduces the copy over the group, and returns the copy. `backward` passes the gradient on unchanged, and returns `None` for the group.

### Hint 3

On two ranks, the partial sums are [1, 2] and [10, 20]. Both ranks return [11, 22]. If the gradient of that result is [5, 7], then each rank's own `x` gets the gradient [5, 7],
because increasing either term by 1 increases the sum by 1.

### Why the answer works

The derivative of a sum with respect to each of its terms is 1. Every rank has the same gradient of the result, so each can use it directly for its own term, with no message.
"""

# %% [markdown]
r"""
## 4. The two layers

Every rank builds its parallel layer from the same whole layer, and keeps only its own slice. The helper `own_slice` cuts out that slice, even when the group's size does not divide the tensor's size.
Its `clone` is important. As in lab 04, a view would keep the whole matrix in memory.
"""


# %% tags=["setup"]
def own_slice(whole, dim, group):
    """This rank's part of a tensor, as a parameter. If the parts cannot be equal, the first are one longer."""
    return nn.Parameter(whole.detach().tensor_split(group.size(), dim)[group.rank()].clone())


# %% [markdown]
r"""
### Exercise: column-parallel

`linear` is a whole `nn.Linear`. Store this rank's part of it as the parameters `self.weight` and `self.bias`, and keep no other tensors of it. If `linear` has no bias, `self.bias` must be `None`.

`forward` takes the whole `x`, of the shape `[..., inputs]`, and returns this rank's slice of the outputs. After the backward pass, `x` must have the same gradient as in one process.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

This rank computes some of the *outputs*. Along which dimension of the weight do the outputs lie? Does the bias belong to the inputs or to the outputs? Which of $f$ and $g$ does this layer need?

### Hint 2

Cut both the weight and the bias along the dimension of the outputs, with `own_slice`. Store the group too. In `forward`, first pass `x` through your `CopyToGroup`. Then apply `F.linear` with your two slices.

### Hint 3

Take a layer with 8 inputs and 6 outputs, on two ranks. Its weight has the shape [6, 8], and its bias has 6 values. Each rank keeps a weight of [3, 8] and a bias of 3 values.
An input of [5, 8] gives an output of [5, 3] on each rank. `F.linear` accepts `None` as its bias, but `own_slice` does not accept `None`.

### Why the answer works

Each output needs all the inputs, one row of the weight and one value of the bias. So a slice of the outputs needs no other rank in the forward pass. Each rank's outputs give only one term of the gradient of `x`, and $f$ adds up those terms.
"""

# %% [markdown]
r"""
Now the row-parallel layer. A bias has one value for each *output*, and a row-parallel layer does not split its outputs. So every rank holds the whole bias.

> **Predict.** Each rank calls `F.linear(part, own, bias)`, and we add up the ranks' results. What is wrong with that sum? Would the loss curve show the mistake?
"""

# %%
x, linear = torch.randn(1, 8), nn.Linear(8, 3).requires_grad_(False)
for ranks in (1, 2, 4):
    parts = zip(x.chunk(ranks, dim=-1), linear.weight.chunk(ranks, dim=1), strict=True)
    error = sum(F.linear(part, own, linear.bias) for part, own in parts) - linear(x)
    print(f"{ranks} rank(s): the sum is off by {(error / linear.bias).mean().abs():.0f} times the bias")

# %% [markdown]
r"""
Every rank adds the bias, so the sum contains the bias once for each rank. If you train a new model, the loss curve does not show this. The model simply learns a smaller bias, and works well until you load it on another number of ranks.
A pretrained model is damaged from the first step.

### Exercise: row-parallel

Again store the parameters `self.weight` and `self.bias`, where the bias can be `None`. `forward` takes this rank's slice of the inputs, and returns the whole output on every rank.
After the backward pass, each rank's copy of the bias must have the same gradient as in one process.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

The bias must be in the output exactly once. Should you add it before the partial sums are added up, or after?

### Hint 2

Cut the weight along the dimension of the inputs, and keep the whole bias as a parameter. In `forward`, multiply by your slice of the weight *without* a bias. Pass the result through your `ReduceFromGroup`. Then add the bias, if there is one.

### Hint 3

Take one output, the weight [1, 2, 3, 4], the bias 100, and the input [1, 1, 1, 1]. Rank 0's partial sum is 3, and rank 1's is 7. The all-reduce gives 10 on both ranks, and adding the bias gives 110.
Adding the bias first would give 210. Adding half of it on each rank would give 110, but each copy would then get only half of its gradient.

### Why the answer works

After $g$, every rank holds the whole output, so adding the bias there is the same computation as in one process. Every copy of the bias sees the same gradient, so the copies stay equal with no message.
"""

# %% [markdown]
r"""
## 5. A transformer's two blocks

Between the column-parallel and the row-parallel layer, each rank has only a slice. So any operation in between must be able to work on a slice alone. An activation function such as `silu` can, because it treats each value separately.
So can the element-by-element product in the **gated MLP** of Llama and Qwen:

$$\text{MLP}(x) = \text{down}\big(\text{silu}(\text{gate}(x)) \cdot \text{up}(x)\big)$$

The opposite order, with the row-parallel layer first, would need an extra all-reduce. After a row-parallel layer, each rank has a partial sum. You cannot apply `silu` to partial sums, because $\text{silu}(a) + \text{silu}(b)$ is not $\text{silu}(a + b)$.

### Exercise: the MLP

`gate`, `up` and `down` are whole `nn.Linear` layers with no bias. Keep only this rank's slices of them, as parameters with any names. `forward` takes the whole `x`, and returns the whole output.

You may make only **one all-reduce in the forward pass, and one in the backward pass**.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Which two of the three layers are column-parallel? If you used your `ColumnParallelLinear` for both, how many all-reduces would the backward pass make?

### Hint 2

Each `ColumnParallelLinear` has its own $f$, and each $f$ makes an all-reduce. So apply `CopyToGroup` to `x` yourself, only once, and use its result for both products. Store the slices of `gate` and `up` with `own_slice`. For `down`, you can use your `RowParallelLinear`.

### Hint 3

Take a hidden size of 10, an inner width of 24, and two ranks. Each rank keeps [12, 10] of `gate`, [12, 10] of `up`, and [10, 12] of `down`. The values in the middle have the width 12.
In the backward pass, autograd first adds the gradients from `gate` and from `up` on each rank. Your single $f$ then all-reduces that one tensor.

### Why the answer works

`gate` and `up` are cut at the same places, so their slices can be multiplied element by element, and the product is exactly the slice that `down` needs. One $f$ serves both, because adding before the all-reduce gives the same result as adding after it.
"""

# %% [markdown]
r"""
Attention does combine different values, but only inside one head. So we cut attention between its heads, and give each rank some whole heads. `q`, `k` and `v` are column-parallel, and the output layer `o` is row-parallel.

In **grouped-query attention** (GQA), several neighbouring query heads share one key-value head. All those query heads must be on the same rank as their key-value head.

![Eight query heads share four key and value heads in pairs. Rank 0 gets the first four query heads with their two key and value heads, and rank 1 the rest. Each attends alone, and a row-parallel output layer adds up their results.](figures/heads.png)

So the TP size must divide the number of key-value heads. Qwen3-8B, Llama-3.1-70B and even Llama-3.1-405B all have 8 key-value heads, which suits a node of 8 GPUs.

The next cell has attention itself. It leaves out the rotary positions of lab 05, which rotate each query and key by an angle that depends on its position. They also work inside one head, so they need no change for TP. The function reads the number of heads from its inputs, so it works just as well on one rank's heads.
"""


# %% tags=["setup"]
def attend(q, k, v, head_dim):
    """Causal. q is [batch, tokens, heads * head_dim], as is the result. k and v may have fewer heads."""
    q, k, v = (t.unflatten(-1, (-1, head_dim)).transpose(1, 2) for t in (q, k, v))  # [batch, heads, tokens, head_dim]
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(2)


# %% [markdown]
r"""
### Exercise: attention

`q`, `k`, `v` and `o` are four whole `nn.Linear` layers. In one process, the block computes `o(attend(q(x), k(x), v(x), head_dim))`. As in Qwen2, `q`, `k` and `v` have biases, and `o` has none.

Split this block under the same rules as the MLP. Keep only this rank's slices, as parameters of the module. Make one all-reduce in the forward pass, and one in the backward pass.
If the key-value heads cannot be divided evenly among the ranks, raise a `ValueError` in `__init__`.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

This block has the same structure as the MLP, with three column-parallel layers in place of two. How can you compute the number of key-value heads from the layer `k` and from `head_dim`?

### Hint 2

First test whether the group's size divides the number of key-value heads. Then slice the weights *and the biases* of `q`, `k` and `v` along their outputs. In `forward`, apply $f$ once, compute the three slices, call `attend` on them, and finish with a row-parallel `o`.
If you keep the slices in a list, use `nn.ParameterList`. A module does not find the parameters inside an ordinary list.

### Hint 3

Take 8 query heads, 4 key-value heads, `head_dim` 16, and two ranks. `q` has 128 outputs, and `k` and `v` have 64 each. Rank 0 gets the first 64 outputs of `q`, which are 4 heads, and the first 32 of `k` and `v`, which are 2 heads.
With 3 key-value heads, `k` would have 48 outputs. Two ranks can divide 48, but that cut would go through the middle of a head. So test the number of heads, and not the number of outputs.

### Why the answer works

Each head's outputs are consecutive, so an even cut gives every rank whole heads, and the query heads stay with their key-value head. Attention then needs no communication. Its result is this rank's slice of the input of `o`.
"""

# %% [markdown]
r"""
## 6. The two ends

The embedding and the output head each have the shape `[vocabulary, hidden]`. In Qwen3-8B, each has 622 million parameters, which is as many as three layers. So we split them too. We cut both along the vocabulary, so that each rank holds the rows of some token ids.

![Each of two ranks holds half of the vocabulary. In the embedding, a rank looks up its own words and gives zeros for the others, and the results are summed. In the loss, each rank holds the logits of its own words, and they exchange three numbers for each token.](figures/vocabulary.png)

### Exercise: the embedding

`embedding` is a whole `nn.Embedding`. Store this rank's rows as the parameter `self.weight`, and cut them as `own_slice` does. The group's size may not divide the vocabulary.

`forward` takes a tensor of ids, of any shape, which is the same on every rank. It returns the ids' vectors on every rank. It may make one all-reduce, and the backward pass may make none. Do not change the ids.
It can happen that none of the ids belongs to this rank. The backward pass must work on this rank even then.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Each id's row is on exactly one rank. What must the other ranks contribute for that id, so that a sum over the ranks gives the right vector? And which row of *your slice* belongs to a given id?

### Hint 2

In `__init__`, work out the first id of this rank's slice, from the lengths of the slices before it. In `forward`, make a mask of the ids that are in your range, and subtract the first id.
Replace the other ids with any valid row number, such as 0, and look up all of them. Multiply the vectors by the mask, so that the foreign ids give zeros. Then apply $g$.

### Hint 3

With 7 ids on three ranks, the slices have 3, 2 and 2 rows, so they start at the ids 0, 3 and 5. Take the ids [4, 0, 6] on rank 1. Only the id 4 is in its range, and that is row 1 of its slice.
So it looks up the rows [1, 0, 0], and multiplies the three vectors by [1, 0, 0]. Because every rank always does a lookup, its output is always connected to its weight in autograd's graph.

### Why the answer works

For each id, one rank contributes the real vector and the others contribute zeros, so the sum is the whole lookup. The mask also makes the gradient zero for the rows that only stood in for foreign ids.
"""

# %% [markdown]
r"""
The output head is a column-parallel layer, so each rank gets the logits of its own part of the vocabulary. We could all-gather them, but the logits are the largest tensor of a step. For 8,192 tokens of Qwen3, they take 5 GB in fp32.
Luckily, the loss needs very little from them. Write $z_w$ for one token's logit for the vocabulary entry $w$.

1. The softmax gives the label the probability $e^{z_\text{label}} / \sum_w e^{z_w}$. The loss is minus the logarithm of that, which is $\log \sum_w e^{z_w} - z_\text{label}$.
2. If we subtract any number $m$ from all the logits, the probabilities do not change. We choose $m$ to be the token's largest logit, so that no exponential can overflow:

$$\text{loss} = \log \sum_w e^{z_w - m} - (z_{\text{label}} - m)$$

The loss does not depend on $m$, so $m$ needs no gradient. For each token, the ranks must agree on only three numbers: the maximum $m$, the sum of the exponentials, and the label's logit. They send those three numbers, and not 151,936 logits.

### Exercise: the loss

`logits` has the shape `[tokens, this rank's part of the vocabulary]`, and its first column belongs to the id `first`. `labels` has the shape `[tokens]`, and is the same on every rank. A label of -100 means that the token has no loss. At least one token has a loss.

On every rank, return the same value that `F.cross_entropy` would give for the whole logits, in the type of the logits. The backward pass must give `logits` the right gradient.
Your function must work for logits in the thousands, both positive and negative. Send only a few numbers for each token, and do not change the arguments.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

For each of the three numbers, what can a rank compute from its own logits? Which kind of all-reduce combines the ranks' results? Which of the three must pass a gradient back?

### Hint 2

Take each token's largest logit, detach it, and all-reduce it with `MAX`. Subtract it from the logits. Add up the exponentials on this rank, and pass that sum through your $g$.
For the label's logit, use the same trick as in the embedding: the rank that owns the label contributes its logit, the others contribute zero, and $g$ adds them up. Apply the formula, and take the mean over the tokens whose label is not -100.

### Hint 3

One token has the logits [1, 3] on rank 0 and [2, 0] on rank 1, and its label is 2. That is the first column of rank 1.

| | rank 0 | rank 1 | combined |
| --- | --- | --- | --- |
| the largest logit | 3 | 2 | $m$ = 3 |
| the sum of the exponentials | $e^{-2} + e^0$ = 1.135 | $e^{-1} + e^{-3}$ = 0.418 | 1.553 |
| the label's logit minus $m$ | 0 | -1 | -1 |

The loss is $\ln 1.553 + 1 = 1.44$. The tensor method `gather` picks one column from each row.

### Why the answer works

The sum of the exponentials and the label's logit are both sums of one term from each rank, which is exactly what $g$ computes. Every rank then has the whole loss, so the backward pass of $g$ rightly sends nothing. The maximum only keeps the numbers small, so an ordinary all-reduce is enough for it.
"""

# %% [markdown]
r"""
## 7. When does it pay?

FSDP can gather the next layer's weights early, while the current layer computes. Tensor parallelism cannot do that. Its all-reduce cannot start before the activations have been computed, and the next block cannot start without the result.
So in your layers, all this communication is exposed.

(The best libraries hide a part of it. In the backward pass, Megatron-LM all-reduces the input's gradient while it computes the weight's gradient. It can also cut a product into pieces, and send one piece while it computes the next.
Neither your layers nor the plans of section 9 do that, so we count all of it here.)

We compare the two times as in lab 12. There are $n$ ranks in the TP group. Each reaches $C$ FLOPs a second, and sends $W$ bytes a second. A layer has $P$ weights, and $h$ is `hidden_size`. For one token in one layer:

1. The layer takes $6P$ FLOPs, and each rank does $1/n$ of them. So the computing takes $6P / (nC)$ seconds.
2. Each of the two blocks makes one all-reduce in the forward pass and one in the backward pass, which makes four. Each all-reduce has $h$ values in bf16, which are $2h$ bytes.
3. In a ring all-reduce, a rank sends $2\frac{n-1}{n}$ times the tensor. So the sending takes $4 \cdot 2\frac{n-1}{n} \cdot 2h / W$ seconds.

$$\frac{\text{time sending}}{\text{time computing}} = \frac{4 \cdot 2\frac{n-1}{n} \cdot 2h \,/\, W}{6P \,/\, (nC)} = \frac{8\,(n-1)\,h}{3P} \cdot \frac{C}{W}$$

Both times grow with the number of tokens, so a larger batch does not help. A wider model does help, because $P$ grows with $h^2$.

For Llama-3.1-70B, $h$ is 8,192 and $P$ is 856 million. On NVLink, $C/W$ is 1,100. Each extra rank then adds 2.8% to the time, and a TP size of 8 adds 20%. A TP group of 16 needs two nodes.
If each node's network has 400 Gb/s, then $C/W$ is 10,000, and the ranks spend almost four times as long sending as computing.

### Exercise: the largest TP size

Return the largest $n$ that meets two conditions. The ratio in the formula is at most `allowed`, and your `ParallelAttention` would accept that many ranks. The result need not be a power of two, and it can be 1.

`config` is a dict with the keys `hidden_size`, `intermediate_size`, `num_attention_heads`, `num_key_value_heads` and `head_dim`. $P$ counts the seven matrices of the two blocks. `flops_per_second` is $C$, and `bytes_per_second` is $W$.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Which values of $n$ does `ParallelAttention` accept at all? There are only a few, so do you need to solve the inequality?

### Hint 2

Count $P$ as in lab 03: four attention matrices and three MLP matrices. Then try every $n$ from 1 to the number of key-value heads. Keep those that divide the number of key-value heads and whose ratio is small enough, and return the largest.

### Hint 3

A model has 12 key-value heads, each extra rank adds 5%, and `allowed` is 0.22. The ratio allows up to 5 ranks, because 4 × 5% is 20%. The sizes that divide 12 are 1, 2, 3, 4, 6 and 12. So the answer is 4.
With $n$ = 1 the ratio is 0, so there is always an answer.

### Why the answer works

The ratio grows with $n$, and the heads allow only the divisors of the key-value heads. Trying each divisor checks both conditions, with no rounding to get wrong.
"""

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
This gives the usual rule: **keep a TP group inside one node, where it can use NVLink, and make it no larger than the memory requires.**

## 8. Sequence parallelism

Tensor parallelism splits only the activations *inside* the two blocks. Between the blocks, every rank still holds the whole residual stream, and computes the same norms. With activation checkpointing, each layer's input is all that is kept, and that input is the residual stream.
So plain TP does not remove most of the 61 GB of activations in section 1.

But a norm and a residual addition work on each token separately. So between the blocks, each rank can keep only its own share of the *tokens*. This is called **sequence parallelism** (SP).

![Along one block, with plain tensor parallelism the norm and the residual stream are whole on both ranks, and an all-reduce ends the block. With sequence parallelism each rank has half of the tokens there, an all-gather begins the block, and a reduce-scatter ends it.](figures/sequence.png)

A block now starts with an all-gather, which collects all the tokens. It ends with a reduce-scatter, which adds up the partial sums and gives each rank its own tokens. This sends no extra bytes.
As you saw in lab 01, an all-reduce *is* a reduce-scatter followed by an all-gather. We have only moved the norm and the residual addition in between those two halves.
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
With sequence parallelism, the activations are finally divided by the TP size. In the middle bar, the part called "the rest" has grown. That bar is planned for the trainer of the TRL library, whose loss gathers the whole output head on every rank.
TRL has no sequence parallelism, so the last bar is planned for a loop of your own, which keeps the head split.

The all-gather and the reduce-scatter take the places of $f$ and $g$. They are conjugate too, so the backward pass of each is the other one:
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
Sequence parallelism has a trap. A norm's weight is not split, so each rank has its own copy of it. Under plain TP, all those copies saw the same tokens and got the same gradient. So they stayed equal without any message.

> **Predict.** Under sequence parallelism, each copy of the norm sees different tokens. What happens to the copies during training?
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
The copies **drift** apart, and there is no error message. The ranks then train with different norm weights, but a checkpoint saves only those of rank 0. So the saved model is not the model that was trained.

The cause is general. *If each rank applies its copy of a weight to different values, then each rank has only a partial sum of that weight's gradient.* You must add up those gradients over the group.

### Build: a layer with tensor and sequence parallelism

`parts` is a dict of whole modules, with the names in the code below. It has two `nn.RMSNorm` modules, and seven `nn.Linear` layers with no biases. In one process, the layer computes:

```python
h = attention_norm(x)
x = x + o(attend(q(h), k(h), v(h), head_dim))
h = mlp_norm(x)
return x + down(F.silu(gate(h)) * up(h))
```

- `__init__` keeps both norms, and only this rank's slices of the seven matrices. Store them as parameters, with any names.
- `forward(x)` takes this rank's share of the tokens, in the shape `[batch, tokens / n, hidden]`. Rank 0 has the first tokens, rank 1 has the next ones, and so on. It returns the output for those same tokens. The norms may see only this rank's tokens.
- The forward pass may send no more bytes than two all-reduces of the whole `x` would send. The same limit holds for the backward pass.
- Each rank computes a loss on its own tokens, and the true loss is the sum of the ranks' losses. `finish_backward()` is called once in a step, after one or more backward passes.
  After that call, every parameter must have the gradient that it has in one process, or its own slice of that gradient.

Our answer has about 25 lines.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

In each block, where do `GatherTokens` and `ScatterTokens` go? Do you still need $f$ and $g$? Which parameters are whole on every rank, but see only some of the tokens?

### Hint 2

Each block has the same five steps: apply the norm to your own tokens, gather all the tokens, compute with your slices, scatter the partial sums, and add the result to the residual stream.
The two new operations replace $f$ and $g$, so do not use your earlier classes, which contain those. Use `own_slice` and `F.linear` directly. In `finish_backward`, add up the two norms' gradients over the group.

### Hint 3

Take two ranks, 6 tokens, a hidden size of 10, and an MLP of width 24. In the MLP block, one rank has:

| after | the shape | what it holds |
| --- | --- | --- |
| the norm | [batch, 3, 10] | its own tokens |
| `GatherTokens` | [batch, 6, 10] | all the tokens |
| `gate` and `up` | [batch, 6, 12] | its slice, for all the tokens |
| `down` | [batch, 6, 10] | a partial sum |
| `ScatterTokens` | [batch, 3, 10] | the whole sum, for its own tokens |

`o` and `down` are cut along dimension 1, and the other five matrices along dimension 0. An `nn.ParameterDict` can hold them.

### Why the answer works

The backward pass of the all-gather is a reduce-scatter, which already adds up the ranks' terms, so no $f$ is needed. Each matrix slice has seen all the tokens, so its gradient is complete.
Each norm has seen only this rank's tokens, so its gradient is summed. That happens once in a step, because a sum after every backward pass would count the earlier passes again.
"""

# %% [markdown]
r"""
## 9. With PyTorch's DTensor

In your layers, you had to remember whether each tensor was whole, a slice or a partial sum. PyTorch's **DTensor** stores that fact with the tensor, and calls it the tensor's *placement*:

| placement | what each rank holds |
| --- | --- |
| `Replicate()` | the whole tensor |
| `Shard(dim)` | a slice along the dimension `dim` |
| `Partial()` | a partial sum |

When an operation needs another placement, DTensor makes the right collective, and it makes the conjugate collective in the backward pass. So you do not have to rewrite a model.
You call `parallelize_module(module, mesh, plan)`, where the *plan* is a dict from the names of submodules to *styles*. There are three main styles:

| style | its weight | the input that it expects by default | the output that it gives by default |
| --- | --- | --- | --- |
| `ColwiseParallel()` | is cut along the outputs | `Replicate()` | `Shard(-1)` |
| `RowwiseParallel()` | is cut along the inputs | `Shard(-1)` | `Replicate()`, after an all-reduce |
| `SequenceParallel()` | is whole, and its gradient is summed | `Shard(1)`, which is a share of the tokens | `Shard(1)` |

The next cell applies a plan without sequence parallelism to a real Qwen3. Qwen3 has two extra norms, `q_norm` and `k_norm`. All the heads share their weights, but each rank applies them only to its own heads.
That is the same situation as in section 8, so we give them the style `SequenceParallel`, and tell it that the split dimension is that of the heads.

> **Predict.** There are two controls. The first leaves those two norms out of the plan. The second gives each rank its own batch, as in all the earlier labs. Which of them raises an error?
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
Neither control raises an error, but both have wrong gradients.

- Without the norms in the plan, each copy of `q_norm` gets only the gradient from its own heads. The copies would drift apart, as in section 8.
- With different batches, the all-reduce adds one rank's partial sum for one sentence to the other rank's partial sum for another sentence. The shapes are equal, so nothing notices.

So **all the ranks of a TP group must get the same batch**. A data loader must divide the data among the TP groups, and not among the ranks.

Next we count this plan's messages:
"""

# %%
for name in ("forward", "backward"):
    print(
        f"{name}: {len(recording.within(name).to_frame().query('rank == 0')) / len(whole_model.model.layers):.0f} all-reduces in each layer"
    )

# %% [markdown]
r"""
Your own two blocks made only two all-reduces in the backward pass. This plan makes five, because each of the five column-parallel layers has its own $f$. To fix that, and to add sequence parallelism, you need three more parts of DTensor.

**`output_layouts` and `input_layouts`** change a style's default placements. For example, `RowwiseParallel(output_layouts=Shard(1))` turns its partial sums into a share of the tokens. That is a reduce-scatter, like your `ScatterTokens`.

**`PrepareModuleInput`** is a style that does not cut any weight. It changes the placement of a module's input, before that module runs. You tell it the placement that the input has, in `input_layouts`, and the placement that you want, in `desired_input_layouts`.
From `Shard(1)` to `Replicate()`, that is an all-gather, like your `GatherTokens`. If you put this style on a whole block, all the column-parallel layers inside it share one collective, in both directions.
(For an input that is passed by keyword, the two options are `input_kwarg_layouts` and `desired_input_kwarg_layouts`.)

**`use_local_output`** decides what kind of tensor a style passes on. If it is true, the output is an ordinary tensor that holds only this rank's part. If it is false, the output stays a DTensor, which reports the whole shape.
An operation cannot mix the two kinds, so this choice matters:

- It is true by default for `ColwiseParallel` and `RowwiseParallel`. So the code between them, such as `attend`, sees ordinary tensors with this rank's heads, and needs no change.
- It is false by default for `SequenceParallel` and `PrepareModuleInput`, because their outputs usually go to another style, which understands DTensors.
- The plan above set it to true for `q_norm` and `k_norm`, because their outputs go into the model's own attention code.

When a style receives an ordinary tensor, it assumes that the tensor has the placement that it expects.

### Exercise: write a plan

The next cell has a layer of the kind that the models GPT-J and Falcon use. It has only one norm, and its attention and its MLP both read that norm's output. Return a plan that gives this layer tensor parallelism and sequence parallelism.

- The layer's input is an ordinary tensor with this rank's share of the tokens, in the shape `[batch, tokens / n, hidden]`. Its output must be an ordinary tensor with the same tokens.
- All six matrices must be split among the ranks. Every parameter must get the same gradient as in one process.
- The norm may work only on this rank's tokens.
- The forward pass may make only **one** all-gather, and no all-reduce.

The keys of a plan are the names of submodules, as `named_modules()` gives them, such as `"branches.q"`.
"""

# %% tags=["setup"]
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, PrepareModuleInput, RowwiseParallel, SequenceParallel


class Branches(nn.Module):
    def __init__(self, hidden, head_dim):
        super().__init__()
        self.head_dim = head_dim
        self.q, self.k, self.v, self.o = (nn.Linear(hidden, hidden) for _ in range(4))
        self.up, self.down = nn.Linear(hidden, 4 * hidden), nn.Linear(4 * hidden, hidden)

    def forward(self, h):  # h: [batch, tokens, hidden]
        attended = self.o(attend(self.q(h), self.k(h), self.v(h), self.head_dim))
        return attended + self.down(F.gelu(self.up(h)))


class OneNormLayer(nn.Module):
    def __init__(self, hidden, head_dim):
        super().__init__()
        self.norm, self.branches = nn.LayerNorm(hidden), Branches(hidden, head_dim)

    def forward(self, x):
        return x + self.branches(self.norm(x))


# %% nbgrader={"solution": true, "grade_id": "layer_plan"}
def layer_plan():
    # The check calls parallelize_module(layer, mesh, layer_plan()) on a OneNormLayer.
    ### BEGIN SOLUTION
    tokens, whole = Shard(1), Replicate()
    plan = {
        "norm": SequenceParallel(),
        "branches": PrepareModuleInput(input_layouts=tokens, desired_input_layouts=whole),
    }
    plan |= {f"branches.{name}": ColwiseParallel() for name in ("q", "k", "v", "up")}
    plan |= {f"branches.{name}": RowwiseParallel(output_layouts=tokens) for name in ("o", "down")}
    return plan
    ### END SOLUTION


# %%
labkit.check("layer_plan", layer_plan)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Follow one tensor through the layer, and write down its placement at each point. Where must all the tokens be present? Where must a rank again have only its own tokens, so that it can add the result to `x`?

### Hint 2

The plan has eight entries. The norm works on a share of the tokens. The module `branches` needs its input gathered once. Four of its matrices are column-parallel, with the default placements.
The other two are row-parallel, and each must give its output as a share of the tokens.

### Hint 3

| the submodule | its input | its output | like your |
| --- | --- | --- | --- |
| `norm` | `Shard(1)` | `Shard(1)` | norm, with `finish_backward` |
| `branches` | `Shard(1)`, to be changed to `Replicate()` | | `GatherTokens` |
| `q`, `k`, `v` and `up` | `Replicate()` | `Shard(-1)` | slices along dimension 0 |
| `o` and `down` | `Shard(-1)` | `Shard(1)` | slices along dimension 1, and `ScatterTokens` |

Every default of `use_local_output` is already right here. Remember that the names of the six matrices begin with `branches.`.

### Why the answer works

`PrepareModuleInput` gathers the tokens once for all four column-parallel layers, and its backward pass reduce-scatters their summed gradient once. The row-parallel layers end with a reduce-scatter, and pass on ordinary tensors, which can be added to `x`.
`SequenceParallel` makes the norm's weights DTensors, so DTensor knows that their gradients are partial sums.
"""

# %% [markdown]
r"""
### With FSDP2, on a 2 × 2 mesh

In a large run, TP is combined with FSDP. A TP group uses the GPUs of one node, and FSDP shards each slice again over the nodes. The ranks form a mesh with two dimensions, which are also called its **axes**.
Apply the TP plan first, along one axis. Then call `fully_shard` along the other axis.

![Four ranks in two rows. The ranks of a row are a TP group: they hold different slices, and share one batch. The ranks of a column hold the same slice, sharded between them by FSDP, and have different batches.](figures/mesh.png)

The next script has everything from this lab in it: both blocks, sequence parallelism, the embedding and the loss. Read its function `split`, and find each of your exercises in the plans.
The output head has `use_local_output=False`, so the logits stay a DTensor that is split along the vocabulary. Inside `loss_parallel()`, `F.cross_entropy` then does what your `vocab_parallel_loss` does.

In this script, and in the scripts of labs 14 and 15, `--batch` is the global batch.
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

Each transformers model comes with its own plan, in `config.base_model_tp_plan`. To apply it, call `from_pretrained(name, distributed_config=DistributedConfig(tp_size=2, fsdp_size=2))`. Each rank then reads only its own slices from the files.

That plan correctly sums the gradients of `q_norm` and `k_norm`. It has no sequence parallelism, and it makes five all-reduces in each layer's backward pass. Its advantage is that TRL's trainer accepts such a model.
`labkit.sft` loads the model in this way when the launch config has a TP size. There, `--batch` is the batch of each TP group.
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

The code is the same on GPUs, but neither the script nor this launch has been run on one. Three things matter more there:

- **Small products.** A slice of a matrix makes a smaller product, but Python takes just as long to start it. A small model with a TP size of 8 spends its time waiting for Python, and not for the link. So give each TP group a larger batch than you would give one GPU.
- **Dropout.** Where the activations are whole, all the ranks of a group must use the same dropout mask. Where they are split, the masks must differ. Few language models still use dropout.
- **Loading.** The script reads the whole model on every rank. The method of section 10 avoids that.

Always try FSDP alone first. Add TP when one sequence does not fit on a GPU, or when you have more GPUs than sequences in a step.
"""

# %%
lab.at_scale("cluster", "Qwen3-32B", gpus=8, gpu="H200", strategy="fsdp2", tp_size=4, seq_len=8192)

# %% language="bash"
# eval "$LAUNCH"

# %% [markdown]
r"""
## Review

Answer in a few sentences, or with a short calculation. Double-click the cell below each question to write in it.

**1.** A model has 64 layers and a hidden size of 5,120. It runs with a TP size of 4 on 8,192 tokens, in bf16 and without activation checkpointing. How many bytes does one GPU send for the layers, in one forward and backward pass?
How long does that take on NVLink at 450 GB/s, and on PCIe at 32 GB/s?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_tp_traffic"}
r"""
### BEGIN SOLUTION
One all-reduce has 8,192 × 5,120 × 2 bytes = 84 MB. In a ring of four, a GPU sends 1.5 times that, which is 126 MB. Each of the 64 layers makes four all-reduces, so the total is 32 GB.
That takes 0.07 s on NVLink, and 1 s on PCIe. With the layers of this lab, none of that time overlaps with computation.
### END SOLUTION
"""

# %% [markdown]
r"""
**2.** Take three weights that are whole on every rank: the norm before attention, the bias of `o`, and Qwen3's `q_norm`. Under plain TP, which of their gradients must be summed over the group? Which must be summed under sequence parallelism? Give one rule that decides all six cases.
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_partial_gradients"}
r"""
### BEGIN SOLUTION
A weight that is whole on every rank needs the sum when each rank applies it to different values. Under plain TP, the first norm and the bias see the same whole activations, so they need none, and q_norm sees only this rank's heads, so it does. Under sequence parallelism the norm and the bias see only this rank's tokens, so all three do.
### END SOLUTION
"""

# %% [markdown]
r"""
**3.** On 32 GPUs, you change from FSDP alone to FSDP with a TP size of 4. You keep `--batch 2` in `labkit.sft`. What happens to the global batch, and to the model states on each GPU?
A colleague makes the same change, but their data loader still gives each *rank* its own rows. What will they see?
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

- A column-parallel layer followed by a row-parallel layer needs one all-reduce in the forward pass, and one in the backward pass.
- If several ranks use the same tensor in the forward pass, its gradient is a sum over those ranks. If the forward pass sums over the ranks, the backward pass needs no message.
- Cut attention between its heads. Cut the embedding, the output head and the loss along the vocabulary.
- If the ranks apply their copies of a weight to different values, you must sum that weight's gradient.
- All the ranks of a TP group must get the same batch.
- TP's traffic grows with the tokens and is hard to hide, so keep a TP group inside one node. Sequence parallelism saves more memory, and sends no more bytes.

## Read more

- Shoeybi et al., [Megatron-LM](https://arxiv.org/abs/1909.08053), 2019: $f$, $g$ and the two blocks.
- Korthikanti et al., [Reducing Activation Recomputation in Large Transformer Models](https://arxiv.org/abs/2205.05198), 2022: sequence parallelism.
- Liang et al., [TorchTitan](https://arxiv.org/abs/2410.06511), 2024: DTensor plans in a whole trainer, and how to overlap their communication.
"""

# %% [markdown]
r"""
## Hand in

Save the notebook, and run `!labkit grade 13_tensor_parallel.ipynb` in a new cell. It checks the saved file as your instructor
will, on new inputs. Then hand in that one file.

Next: [Lab 14 · Pipeline parallel](14_pipeline_parallel.ipynb).
"""
