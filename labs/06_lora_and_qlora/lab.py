# %% [markdown]
r"""
# Lab 06 · LoRA and QLoRA

**Must every weight train? And must a weight that does not train take 16 bits?**

Sharding spreads the 16 bytes of each parameter over more GPUs, but you still have to rent memory for all of them. This lab removes most of those bytes. LoRA reduces them to 2 bytes for each parameter, and QLoRA to
about half a byte. You will build both methods, and check that they match the real libraries. Then you write the kind of script with which most fine-tuning is done.

*You need:* labs 03 and 05. *It takes:* 4 hours of your time. The computer needs 3 minutes.
"""

# %% tags=["parameters"]
TIER = "cpu"

# %% tags=["setup"]
import functools
import os
import uuid
import warnings

import pandas as pd
import torch
from torch import nn

import labkit
from labkit import configs, plots

lab = labkit.start(TIER)

# %% [markdown]
r"""
## 1. How much does fine-tuning change?

Of a parameter's 16 bytes, 14 are needed only because the parameter is trained. But fine-tuning teaches a model very little, compared with what it already knows.
Do we really need one trained number for every weight, to describe such a small change?

To find out, we look at a real change. We teach SmolLM2 the order slips of lab 00 again, and this time we train all its weights. One process is enough for that, and on a CPU we train in fp32.
The trainer's option `--variant` has the same values as the planner's `method`.
"""

# %%
MODEL = labkit.pretrained_or_tiny()
RUNS = f"runs/lab06-{uuid.uuid4().hex[:6]}"
os.environ.update(MODEL=MODEL, RUNS=RUNS, COMMON="--batch 4 --max-steps 10 --precision fp32 --resume")
os.environ["MALLOC_MMAP_THRESHOLD_"] = "4000000"  # Linux: hand freed memory back at once, so that the peaks mean something

# %% language="bash"
# set -o pipefail
# python -m labkit.sft --model "$MODEL" --variant full --learning-rate 2e-4 $COMMON --output-dir "$RUNS/full" | grep -E 'training|step +(1|5|10)/|finished'

# %% [markdown]
r"""
Take a column vector and a row vector. Their product is a matrix of a very simple kind. Any matrix can be written as a sum of such simple pieces, and the smallest number of pieces that it needs is called the **rank** of the matrix.
(This meaning of the word has nothing to do with the rank of a process.)

The *singular value decomposition* finds these pieces, and sorts them from the largest to the smallest. We measure the size of a matrix by the sum of the squares of its values. The pieces' sizes add up to the size of the whole matrix. So we can ask which share of it the first $r$ pieces *explain*.

> **Predict.** We take one MLP matrix, which has 576 pieces. How much of the *weight* will the first 16 pieces explain? And how much of the *change* that training has made to that weight?
"""

# %%
import transformers
from transformers import AutoModelForCausalLM


def mlp_weight(name):
    model = labkit.tiny_model("tiny") if name == "tiny" else AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model.model.layers[len(model.model.layers) // 2].mlp.up_proj.weight.detach()


def explained(matrix):
    squares = torch.linalg.svdvals(matrix).square()
    return 100 * squares.cumsum(0) / squares.sum()


before, after = mlp_weight(MODEL), mlp_weight(f"{RUNS}/full/final")
curves = {"the change": explained(after - before), "the weight": explained(before)}
print("16 pieces explain", " and ".join(f"{curve[15]:.0f}% of {name}" for name, curve in curves.items()))
plots.lines(curves, log="x", title="How much the first pieces explain", xlabel="rank", ylabel="% of the squares explained")

# %% [markdown]
r"""
The first 16 pieces explain only a small part of the weight, but they explain a much larger part of the change. So the change is close to a matrix of low rank.

There is a reason for this. Take $y = Wx$. The gradient of $W$ for one token is exactly one column times one row: the gradient of the output $y$, times the input $x$.
The tokens of one narrow task have similar inputs, and need similar corrections. So their gradients are similar pieces, and their sum needs only a few pieces too.
"""

# %% [markdown]
r"""
## 2. LoRA

If the change will have a low rank anyway, we can store it in that form from the start. **LoRA**, or low-rank adaptation, freezes the weight $W$. It learns the change as the product of two thin matrices, $B$ and $A$.

![The input goes through a large frozen square matrix W. It also goes through a thin matrix A to only 16 values, and through a thin matrix B back to full width. That result is scaled and added.](figures/lora.png)

$$y = Wx + \frac{\alpha}{r}\, B (A x) \qquad A: [r, \text{inputs}] \qquad B: [\text{outputs}, r]$$

$A$ and $B$ together are the **adapter**, and $r$ is its **LoRA rank**. The constant $\alpha$ sets how strong the adapter's effect is.

$B$ starts at zero. The adapter then adds nothing, so training begins from exactly the pretrained model. $A$ must start with random values, because the gradient of $B$ is computed from $Ax$, and the gradient of $A$ is computed from $B$.
If both started at zero, both gradients would be zero, and nothing would ever change.

> **Predict.** In the picture, $W$ is 4,096 × 4,096 and $r$ is 16. What share of $W$'s number of parameters does the adapter have?
"""

# %%
print(f"{16 * (4096 + 4096) / 4096**2:.2%}")
plans = {method: labkit.plan("Qwen3-8B", method=method) for method in ["full", "lora", "qlora"]}
plots.bars(
    {method: {part: size / 1e9 for part, size in plan.model_states.items()} for method, plan in plans.items()},
    title="Model states of Qwen3-8B on one GPU", xlabel="GB",
)

# %% [markdown]
r"""
The adapter has 2 × 16 × 4,096 parameters, which is less than 1% of the weight's. Only the adapter needs gradients and optimizer state, so those parts almost vanish from the chart.
The frozen weights need no fp32 master copy either, so they take 2 bytes each.
Section 4 explains the last bar. It counts every weight as 4 bits. In practice the embedding and the head stay in 16 bits, which adds about 2 GB.
"""

# %% [markdown]
r"""
### Exercise: a LoRA layer

Write a module that wraps the `nn.Linear` called `base`. Freeze `base`, and add the two matrices as parameters named `self.A` and `self.B`, with the shapes in the formula.

- Before any training, your layer must give exactly the same output as `base`, and it must be able to learn.
- The gradient must still pass *through* `base` to the input `x`, because the adapters of earlier layers need it.
- Never make a tensor as large as the weight, because that would use the memory that LoRA is meant to save.

The check compares your layer with that of PEFT, which is Hugging Face's library of adapters.
"""


# %% nbgrader={"solution": true, "grade_id": "lora_linear"}
class LoRALinear(nn.Module):
    def __init__(self, base, rank, alpha):
        super().__init__()
        self.base = base
        ### BEGIN SOLUTION
        self.base.requires_grad_(False)
        self.A = nn.Parameter(torch.randn(rank, base.in_features) / base.in_features**0.5)
        self.B = nn.Parameter(torch.zeros(base.out_features, rank))
        self.scale = alpha / rank
        ### END SOLUTION

    def forward(self, x):  # x: [..., inputs]
        ### BEGIN SOLUTION
        return self.base(x) + self.scale * (x @ self.A.T) @ self.B.T
        ### END SOLUTION


# %%
labkit.check("lora_linear", LoRALinear)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

In the formula, why are there brackets around $Ax$? How large would $BA$ be? And what is the difference between freezing a weight and running a layer under `torch.no_grad()`?

### Hint 2

In `__init__`, turn off `requires_grad` for the parameters of `base`. Make $A$ from small random values and $B$ from zeros, wrap both in `nn.Parameter`, and store the scale.
In `forward`, multiply the input by $A$ first, and that result by $B$. Scale it, and add it to the output of `base`.

### Hint 3

Take `base` with 200 inputs and 150 outputs, and rank 4. Then $A$ is 4 × 200, and $B$ is 150 × 4. In PyTorch the vectors are rows, so each matrix is used transposed.
An input of 5 × 200 becomes 5 × 4 after $A$, and 5 × 150 after $B$. `base.in_features` and `base.out_features` give the sizes. A good size for the random values is one over the square root of the number of inputs.

### Why the answer works

Turning off `requires_grad` stops the weight's own gradient, but still lets the gradient pass through to `x`. Applying $A$ first keeps every intermediate tensor thin.
With $B$ at zero the output is unchanged, and the random $A$ gives $B$ a gradient in the first step.
"""

# %% [markdown]
r"""
LoRA saves much memory, but it saves less time than you might expect, because the gradient must still pass through every layer. Training does 6 operations for each parameter and token:
2 in the forward pass, 2 for the input's gradient, and 2 for the weight's gradient. LoRA removes only the last 2. Most of the activations are still needed too.

**Which rank should you choose?** The rank limits how much the adapter can learn. A format, a tone or one narrow task needs very little, and the usual choice is 8 or 16. A new language or a large body of code needs much more,
and there even a rank of 256 can be worse than training all the weights. So start with 16, and then train once more with 64. If the loss on held-out data is no better, then the rank was not the limit.

Three other choices matter more than the rank:

- Put an adapter on **every** linear layer, including those of the MLP. That works better than a higher rank on the attention layers alone.
- Use a learning rate about ten times as large as for full fine-tuning.
- When you change the rank, the scale $\alpha / r$ changes too, unless you also change $\alpha$. A common choice is $\alpha = 2r$, which keeps the scale at 2.
"""

# %% [markdown]
r"""
### Exercise: merge

After training, you can add the adapter into the weight, which is called *merging*. The merged model runs as fast as the original one. Return the single weight that gives the same output as
`weight`, `A` and `B` together. Do not change `weight`.
"""


# %% nbgrader={"solution": true, "grade_id": "merged_weight"}
def merged_weight(weight, A, B, alpha):
    ### BEGIN SOLUTION
    return weight + alpha / len(A) * B @ A
    ### END SOLUTION


# %%
labkit.check("merged_weight", merged_weight)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

In the formula of section 2, both terms are a matrix times $x$. Can you write the sum as one matrix times $x$? Where do you find $r$, which is not an argument?

### Hint 2

Multiply the two thin matrices, in the order that gives the shape of the weight. Scale that product as the layer does, and add it to the weight. The rank is one of the sizes of `A`.

### Hint 3

Take $A$ = [[1, 2]] and $B$ = [[3], [0]], so that $r$ is 1, and take $\alpha$ = 2. The product $BA$ is [[3, 6], [0, 0]]. Scaled by 2/1, it is [[6, 12], [0, 0]], and you add that to the weight.
The operator `+=` would change the weight in place, so do not use it.

### Why the answer works

The layer is linear, so $Wx + s\,B(Ax) = (W + s\,BA)\,x$, with the scale $s = \alpha / r$. Here it is fine to make a tensor of the weight's size, because it is made only once, after training.
"""

# %% [markdown]
r"""
## 3. Four bits a weight

With LoRA, almost all the remaining memory is the frozen model. In lab 03, weights needed fp32 so that small updates could add up. Frozen weights get no updates, so they can be stored with very little precision.

To **quantize** a number means to round it to one of a few allowed values, which are called **levels**. We then store only the number of the level, which is called the **code**.
For example, take the four levels -1, -0.3, 0.3 and 1. The weight 0.4 is rounded to 0.3. Counting from 0, that is level number 2, so we store the code 2, which takes two bits.

With four bits we can have 16 levels. Where should we put them?

![A bell curve of weights, cut into 16 stripes. NF4's levels under it lie close together in the middle and far apart at the ends. Evenly spaced levels are shown below them.](figures/nf4.png)

Trained weights roughly follow a normal distribution, or bell curve: most are near zero, and few are large. Evenly spaced levels would waste many levels on the large values.
The format **NF4** (4-bit NormalFloat) places its levels so that each has about the same *area* of the bell curve. So the levels are close together where there are many weights.

Two details explain the numbers in the next cell. First, one level must be exactly 0. That leaves seven levels for the negative side, and eight, a little closer together, for the positive side.
Second, the bell curve has no ends, so the outermost levels are placed where about 3% of the area lies beyond them.
"""

# %% tags=["setup"]
shares = torch.cat([torch.linspace(0.0322917, 0.5, 8), torch.linspace(0.5, 0.9677083, 9)[1:]])  # of the bell curve's area
# ndtri(p) is the point that has the share p of the normal distribution to its left.
NF4 = torch.special.ndtri(shares) / torch.special.ndtri(shares[-1])


def nearest(values, levels):
    """The index of the level that is closest to each value."""
    return (values[..., None] - levels).abs().argmin(dim=-1)


# %% [markdown]
r"""
The levels run from -1 to 1. So before we round the weights, we divide them by a **scale**, which is their largest absolute value. To get the weights back, we multiply the levels by the same scale.

> **Predict.** One weight in a million is 100 times larger than the others. Such a value is called an *outlier*. What happens to the other weights if they all share one scale?
"""

# %%
weights = torch.randn(2**20, generator=torch.Generator().manual_seed(0))
weights[0] = 100


def error(levels, block):
    groups = weights.view(-1, block)
    largest = groups.abs().max(dim=1, keepdim=True).values
    return ((levels[nearest(groups / largest, levels)] * largest - groups).norm() / groups.norm()).item()


errors = {
    "NF4, one scale for all": error(NF4, len(weights)),
    "even levels, a scale for each 64": error(torch.linspace(-1, 1, 15), 64),
    "NF4, a scale for each 64": error(NF4, 64),
}
plots.bars(errors, title="The error of 4-bit weights", xlabel="relative to the weights", digits=3)

# %% [markdown]
r"""
With one scale, all the other weights become so small that they are rounded to the level 0. Almost all the information is lost.

So we cut the weights into **blocks** of 64, and give each block its own scale. An outlier then harms only its own block. The chart also shows that NF4's levels give a smaller error than evenly spaced levels.
(Evenly spaced levels that include 0 can use only 15 of the 16 codes.)

> **Predict.** Each level has about the same area of the bell curve. Will each of the 16 levels then be used about equally often?
"""

# %%
blocks = weights[64:].view(-1, 64)
used = nearest(blocks / blocks.abs().amax(dim=1, keepdim=True), NF4).flatten().bincount() * 100 / blocks.numel()
print(f"from {used.min():.1f}% to {used.max():.1f}%, where equal use would be {100 / 16:.2f}%")
plots.lines({"used": used}, x=NF4, dots=["used"], title="How often each level is used", xlabel="level", ylabel="% of the weights")

# %% [markdown]
r"""
No, the middle levels are used more often. The levels were placed for a bell curve that fills the range from -1 to 1. But we divide each block by its *largest* weight, and that moves all the other weights towards the middle.
So NF4 is a good choice of 16 levels, but it is not the best possible one.
"""

# %% [markdown]
r"""
### Exercise: quantize

The given code cuts the weight into `blocks`, of the shape `[blocks, block]`. Return two tensors. The first holds the codes, as integers, in that same shape. The second holds the scales, in the shape `[blocks]`.

Use the arguments `levels` and `block`, because a later exercise passes other values for them. A block may hold only zeros. All its codes must then be the code of the level 0, and its scale may be any finite number.
The check compares your result with the library bitsandbytes.
"""


# %% nbgrader={"solution": true, "grade_id": "quantize_nf4"}
def quantize_nf4(weight, levels=NF4, block=64):
    blocks = weight.reshape(-1, block)
    ### BEGIN SOLUTION
    scales = blocks.abs().amax(dim=1)
    return nearest(blocks / scales[:, None].clamp(min=1e-30), levels), scales
    ### END SOLUTION


# %%
labkit.check("quantize_nf4", quantize_nf4)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

The function `error`, two cells above, already quantizes in blocks. What does it divide each block by? What would that division give for a block of zeros?

### Hint 2

Take the largest absolute value in each row of `blocks`. Divide each row by its own scale, and give the result to the helper `nearest`. To avoid 0 / 0, divide by a scale that is never less than some tiny positive number.

### Hint 3

Take the levels [-1, -0.3, 0, 0.3, 1], and the block [0.5, -2, 0.1, 0]. Its scale is 2, and not 0.5. Divided by 2, it is [0.25, -1, 0.05, 0], so its codes are [3, 0, 2, 2].
The scales have the shape `[blocks]`, and need a second dimension of size 1 before you can divide the rows by them. The method `clamp` sets a lower limit.

### Why the answer works

Dividing by the largest absolute value maps each block onto the range from -1 to 1, where the levels are. With a tiny lower limit on the divisor, a block of zeros stays zeros, and so gets the code of the level 0.
"""

# %% [markdown]
r"""
### Exercise: and back

A GPU does not compute with these 4-bit codes. Each time that a layer runs, its weight is turned back into ordinary numbers, used, and then freed. This is called *dequantizing*, and the extra work
makes QLoRA *slower* than LoRA.

`codes` has the shape `[blocks, 64]`, and `scales` has the shape `[blocks]`. The levels are `NF4`. Return the weight that they stand for, in the given `shape`.
"""


# %% nbgrader={"solution": true, "grade_id": "dequantize_nf4"}
def dequantize_nf4(codes, scales, shape):
    ### BEGIN SOLUTION
    return (NF4[codes] * scales[:, None]).view(shape)
    ### END SOLUTION


# %%
labkit.check("dequantize_nf4", dequantize_nf4)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Quantizing had two steps: divide by the scale, and find the nearest level. What is the opposite of each step, and in which order do you apply them?

### Hint 2

Look up the level of each code. You can index the 1-D tensor of levels with the whole tensor of codes at once. Multiply each row by its own scale, and then give the result the right shape.

### Hint 3

Take the levels [-1, -0.3, 0, 0.3, 1], the codes [3, 0, 2, 2] and the scale 2. The levels of those codes are [0.3, -1, 0, 0], so the weights are [0.6, -2, 0, 0].
The original block was [0.5, -2, 0.1, 0], and the difference is the error of quantization.

### Why the answer works

Indexing the levels with the codes gives values from -1 to 1, in the shape of the codes. Each row is one block, so it is multiplied by that block's scale. Only the largest weight of each block comes back exactly.
"""

# %% [markdown]
r"""
The scales take memory too. One fp32 scale for every 64 weights adds 32 / 64 = half a bit to each weight. In a model of 65 billion parameters, that is 4 GB.
But the scales are also just a long list of numbers, so we can quantize them in the same way. This is called **double quantization**.

![Blocks of 64 four-bit weights each have an 8-bit scale. Every 256 of those scales share one fp32 scale.](figures/double.png)
"""

# %% [markdown]
r"""
### Exercise: quantize the scales too

`scales` is 1-D, and its length is a multiple of 256. `levels` holds 256 values from -1 to 1, so each code takes 8 bits.

All the scales are positive, so the negative levels would never be used. To use them, first subtract the mean of *all* the scales. Then quantize the result just as you quantized the weights, but with these `levels`, and in blocks of 256.

Return three things: the codes, of the shape `[blocks, 256]`; the scale of each of those blocks, of the shape `[blocks]`; and the mean.
"""


# %% nbgrader={"solution": true, "grade_id": "double_quantize"}
def double_quantize(scales, levels):
    ### BEGIN SOLUTION
    mean = scales.mean()
    return *quantize_nf4(scales - mean, levels, block=256), mean
    ### END SOLUTION


# %%
labkit.check("double_quantize", double_quantize)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

You already have a function that quantizes any tensor in blocks. Which of its arguments must be different this time?

### Hint 2

Compute one mean over all the scales, and subtract it. Give the result to your `quantize_nf4`, with the given levels and the larger block size. Return its two results, and the mean as the third.

### Hint 3

With blocks of 2 instead of 256, take the scales [1, 3, 5, 7]. Their mean is 4, so you quantize [-3, -1, 1, 3]. Both blocks get the new scale 3. You return the codes, [3, 3] and 4.
Return three separate items, and not a pair and a number.

### Why the answer works

Subtracting the mean centres the scales on zero, so that all 256 levels are used. After that it is ordinary block quantization. The mean must be stored too, because dequantizing has to add it back.
"""

# %% [markdown]
r"""
Each weight now takes 4 bits for its code, 8/64 bits for its block's scale, and 32/(64 × 256) bits for the scale of the scales. That makes 4.127 bits. The next cell counts what bitsandbytes really holds.
"""

# %%
HAS_NF4 = lab.has("bitsandbytes", "each cell below that uses the library's NF4")
if HAS_NF4:
    import bitsandbytes as bnb

    packed, state = bnb.functional.quantize_4bit(weights, blocksize=64, quant_type="nf4", compress_statistics=True)
    held = {"codes, two to a byte": packed, "8-bit scales": state.absmax, "their fp32 scales": state.state2.absmax}
    bits = pd.Series({name: 8 * tensor.nbytes / weights.numel() for name, tensor in held.items()})
    print(f"{bits.round(3).to_string()}\n{bits.sum():.3f} bits a weight")

# %% [markdown]
r"""
## 4. Full, LoRA and QLoRA

**QLoRA** is LoRA on a frozen model that is stored in NF4. The frozen model is also called the *base*. The adapter is not quantized. It is trained together with the rounded weights, so it can even learn to correct some of their error.
We now repeat the run of section 1, once with LoRA and once with QLoRA.
"""

# %%
VARIANTS = ["lora", "qlora"] if HAS_NF4 else ["lora"]
os.environ["VARIANTS"] = " ".join(VARIANTS)

# %% language="bash"
# set -e -o pipefail
# for VARIANT in $VARIANTS; do
#     python -m labkit.sft --model "$MODEL" --variant $VARIANT --learning-rate 2e-3 $COMMON --output-dir "$RUNS/$VARIANT" |
#         grep --line-buffered -E 'training|step +(1|5|10)/|finished'
# done

# %%
reports = {variant: labkit.read_report(f"{RUNS}/{variant}") for variant in ["full", *VARIANTS]}
display(plots.lines({variant: report["losses"] for variant, report in reports.items()}, title="Three ways to learn", ylabel="loss"))


def summary(variant, report):
    marks = labkit.ask(f"{RUNS}/{variant}/final", labkit.held_out_examples(16), device=lab.device).right
    saved = sum(size for file, size in report["checkpoints"]["final"].items() if "safetensors" in file)
    return {
        "held-out slips right": f"{marks.sum()} of {len(marks)}",
        "trained parameters": f"{report['trainable_params']:,}",
        "weights, fp32 unless quantized (MB)": f"{report['ranks'][0]['local_bytes'] / 1e6:,.1f}",
        "peak of the process (MB)": f"{report['ranks'][0]['peak_bytes'] / 1e6:,.0f}",
        "saved, in fp32 (MB)": f"{saved / 1e6:,.1f}",
    }


pd.DataFrame({variant: summary(variant, report) for variant, report in reports.items()})

# %% [markdown]
r"""
Ten steps and sixteen orders are too few to say which method learns best. A difference of one or two slips is only chance. (If you are offline, the tiny model's frozen weights
are random, and it learns no slips at all in ten steps.) The sizes in the table are exact, however:

- These runs are in **fp32**, which is faster on a CPU. So here a weight that is not quantized takes 4 bytes. On a GPU, a frozen weight would take 2 bytes.
- From 32 bits to 4 bits, you would expect the base to become eight times smaller. It shrinks less, because the embedding is not quantized, and in a small model the embedding is a large part.
- A saved adapter is a small file, but you cannot use it without its base.

LoRA also changes the traffic between ranks. Only the trained parameters have gradients, so DDP has almost nothing to send. But FSDP must still gather the *frozen* weights for every forward and backward pass:
"""

# %%
ways = [("full", "ddp"), ("lora", "ddp"), ("lora", "fsdp2")]
sent = {f"{method}, {strategy}": labkit.plan("Qwen3-8B", gpus=8, method=method, strategy=strategy).traffic_bytes / 1e9 for method, strategy in ways}
plots.bars(sent, title="Qwen3-8B on eight GPUs, by the planner", xlabel="GB that each GPU sends in a step")

# %% [markdown]
r"""
So if the base fits on one card, train the adapter with DDP. Shard the base only when it does not fit.
"""

# %% [markdown]
r"""
## 5. Two traps in sharding a quantized model

Sometimes the base does not fit on one card. Even in NF4, a model of 70 billion parameters takes 40 GB. This section shows how to shard such a model safely.

In transformers, you ask for NF4 when you load a model. Each linear layer is then quantized as it is read from the file.
"""

# %%
from transformers import BitsAndBytesConfig

labkit.save_tiny_task("task")


def load_in_nf4(storage):
    quantization = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",  # the default is another set of levels, fp4
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.float32,  # what a weight is turned back into
        bnb_4bit_quant_storage=storage,  # the type of the tensor that holds the codes
    )
    return AutoModelForCausalLM.from_pretrained("task/model", dtype=torch.float32, quantization_config=quantization, device_map={"": "cpu"})


if HAS_NF4:
    for storage in [torch.uint8, torch.float32]:
        weight = load_in_nf4(storage).model.layers[0].mlp.up_proj.weight
        print(f"a [192, 64] weight as {weight.dtype!s:<13} has the shape {list(weight.shape)} and {weight.nbytes} bytes")

# %% [markdown]
r"""
The two tensors hold the same bytes, and only their types differ. Two codes fill one byte, so `uint8` is the natural type, and it is the default.
bitsandbytes keeps the codes in its own class of parameter, `Params4bit`. That parameter also holds the scales, in its attribute `quant_state`.

> **Predict.** We give each version to accelerate, and ask for FSDP2 on two ranks. What share of a quantized weight will rank 0 hold?
"""


# %%
def share_held(rank, world_size, storage, change=None):
    from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState

    PartialState(cpu=True).distributed_type = DistributedType.MULTI_GPU  # accelerate offers FSDP only to GPUs
    transformers.logging.disable_progress_bar()
    model = load_in_nf4(storage)
    whole = model.model.layers[0].mlp.up_proj.weight.nbytes
    if change:
        change(model)
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="transformer_based_wrap")
    with warnings.catch_warnings(record=True) as caught:
        model, _ = Accelerator(cpu=True, fsdp_plugin=plugin).prepare(model, torch.optim.AdamW(model.parameters()))
    for warning in caught:
        print("accelerate says:", warning.message)
    return labkit.bytes_in(model.model.layers[0].mlp.up_proj.weight.data) / whole


if HAS_NF4:
    for storage in [torch.uint8, torch.float32]:
        share = labkit.spawn(functools.partial(share_held, storage=storage), timeout=300)[0]
        print(f"stored as {storage!s:<13}: rank 0 holds {share:.0%}")

# %% [markdown]
r"""
With `uint8`, rank 0 holds all of it. This is **the first trap**. accelerate does not shard a `Params4bit` of the type `uint8`, so every rank holds the whole base. It prints the warning above, which is easy to miss in a long log,
and the run trains as usual. You would notice only when a model that should fit runs out of memory.

The warning gives the usual advice, which is to store the codes in a floating-point type. As you saw, they are then sharded. But this is **the second trap**. It is worse than the first, because it changes the model's weights. Here is how that happens.

1. The bits of a float are a sign, an **exponent** and a **mantissa**. The exponent chooses a power of two, and the mantissa holds the digits.
2. If all the exponent's bits are 1, and the mantissa is not zero, then the float is a **NaN**, which means "not a number". Many different bit patterns are NaNs: 254 in bf16, 2,046 in fp16, and millions in fp32.
3. Our codes can be any bits. So when we label them as floats, some groups of codes look like a NaN.
4. Before each all-gather, FSDP2 copies its shards into a buffer. On a CPU, that copy keeps every bit. On a GPU, the copy replaces every NaN with one standard pattern.
   For a 16-bit float that pattern is `0x7FFF` ([seen on a card](https://github.com/bitsandbytes-foundation/bitsandbytes/issues/1945)).

Each hexadecimal digit of that pattern is one code, and the low byte `FF` is stored before the high byte `7F`. So every float that looked like a NaN holds the codes 15, 15, 7 and 15 after the copy.
One process and DDP are safe, because they never make this copy.

![Four 4-bit codes fill two bytes. Stored as two uint8 values, they come through the copy unchanged. Stored as one bfloat16 value, they read as a NaN, and the GPU's copy replaces them with other codes.](figures/storage.png)

The next cell imitates the GPU's copy. It uses the codes that bitsandbytes made from `weights` at the end of section 3.

> **Predict.** bf16 has 8 exponent bits, and fp16 has 5. In which type will more groups of codes look like a NaN?
"""

# %%
if HAS_NF4:
    exact = bnb.functional.dequantize_4bit(packed, state)
    for storage in [torch.bfloat16, torch.float16]:
        copied = packed.flatten().clone()  # [bytes]
        is_nan = copied.view(storage).isnan()  # [bytes / 2]
        copied.view(torch.int16)[is_nan] = 0x7FFF  # as the GPU's copy does
        damaged = bnb.functional.dequantize_4bit(copied.view_as(packed), state)
        change = (damaged - exact).norm() / exact.norm()
        print(f"stored as {storage!s:<14}: {is_nan.float().mean():.2%} of the floats are NaNs, and the weights change by {change:.0%}")

# %% [markdown]
r"""
fp16 has more NaNs, because five bits are all 1 much more often than eight bits are. Older cards such as the T4 train in fp16. A few NaNs cause a large change, because three of the four new codes are 15, which is the largest level.

You get no error message. The run trains an adapter for a damaged base, and later you load that adapter on the undamaged base. No test on a CPU finds this fault, unless it imitates the GPU's copy as we did.

**To avoid both traps, keep the codes as `uint8`, and put them into a plain `nn.Parameter`.** This works for three reasons:

- Integers have no NaN, so the copy keeps every bit.
- accelerate leaves out only a `Params4bit`, so it does shard a plain parameter.
- FSDP2 can shard frozen integers, from PyTorch 2.13 on. (With an older PyTorch, the next cell does nothing, and you must upgrade before you write the script below.)

A plain parameter has no place for the scales, so we store them on the layer. bitsandbytes looks for them there when the weight does not have them.
"""


# %%
def make_codes_plain(model):
    for layer in model.modules():
        if isinstance(layer, bnb.nn.Linear4bit):
            layer.quant_state = layer.weight.quant_state  # the scales are small, and every rank keeps them all
            layer.weight = nn.Parameter(layer.weight.data, requires_grad=False)


if HAS_NF4 and torch.__version__ >= "2.13":
    share = labkit.spawn(functools.partial(share_held, storage=torch.uint8, change=make_codes_plain), timeout=300)[0]
    print(f"stored as torch.uint8, in a plain parameter: rank 0 holds {share:.0%}")

# %% [markdown]
r"""
In a script, the order matters. Make the codes plain *after* the adapters have been put on the model, because PEFT reads attributes of the `Params4bit`. And do it *before* FSDP2 shards the model.

DeepSpeed's ZeRO-3 and the older FSDP1 behave differently. They can shard only floats, and their copies keep every bit. With those two, set `bnb_4bit_quant_storage` to the type of the model's other weights, and do not call `make_codes_plain`.
"""

# %% [markdown]
r"""
## 6. The script that most people run

So far you have written your training loops by hand. For supervised fine-tuning, the library TRL has a finished loop, `SFTTrainer`. It does everything that you had to think of: it shards the data,
averages the loss over the tokens of all the ranks, clips the gradient and writes checkpoints. It also turns the text into tokens.

The next cell shows one row of `task/chats.jsonl`. When a row has a `prompt` and a `completion`, the trainer computes the loss only on the completion.
"""

# %% language="bash"
# head -n 1 task/chats.jsonl

# %% [markdown]
r"""
A script with TRL has these parts:

```python
config = trl.SFTConfig(output_dir=..., max_steps=..., per_device_train_batch_size=..., learning_rate=..., logging_steps=10)
adapter = peft.LoraConfig(r=..., lora_alpha=..., target_modules="all-linear", task_type="CAUSAL_LM")
data = datasets.load_dataset("json", data_files=..., split="train")

trainer = trl.SFTTrainer(model, config, train_dataset=data, peft_config=adapter)  # puts the adapters on the model
trainer.train()  # shards the model, and then trains it
trainer.save_model(...)  # on every rank: it gathers the shards, and then rank 0 writes
trainer.accelerator.wait_for_everyone()  # the barrier. Without it, a rank can crash as it exits
trainer.accelerator.end_training()  # ends the process group
```

- Make the `SFTConfig` before you load the model, because making it starts the process group.
- Do not pass `device_map` to `from_pretrained`. Without it, a quantized model goes to each rank's own GPU, if there is one. Pass `use_kernels=False`, as in lab 02, so that no kernels are downloaded.
- You need not set a seed. The trainer sets one before it makes the adapter, so every rank starts with the same random values.
- The script does not choose between DDP and FSDP2. The config file of `accelerate launch` does that.

These libraries expect GPUs. On CPU ranks they do two wrong things, with no error message. First, each rank trains a model of its own, unless you pass `use_cpu=True` to the `SFTConfig`.
Second, accelerate runs DDP when the config file asks for FSDP, because it offers FSDP only on GPUs. The lines below fix that, by telling accelerate that the CPU ranks are GPUs.
The last line stops PyTorch from choosing a Mac's GPU. Put these lines right after the `SFTConfig`.

```python
on_gpu = torch.cuda.is_available()
if not on_gpu and os.environ.get("ACCELERATE_USE_FSDP") == "true":
    config.distributed_state.distributed_type = accelerate.DistributedType.MULTI_GPU
    accelerate.PartialState().distributed_type = accelerate.DistributedType.MULTI_GPU
    torch._C._get_accelerator = lambda: torch.device("cpu")
```
"""

# %% [markdown]
r"""
### Build: sharded QLoRA with TRL

Write a QLoRA script with TRL. It is started like this:

```sh
accelerate launch --config_file FILE train_qlora.py --model FOLDER --data chats.jsonl --out FOLDER --steps 30 --batch 4 --lr 2e-3 --rank 8
```

- `--steps` is the number of steps, and `--batch` is the batch size on each rank. `--lr` is the learning rate of the first step. The trainer's default schedule then lowers it.
- The base is stored in NF4, with double quantization. The model on disk may be in any type.
- On GPUs, the model is loaded in bf16 and computes in bf16. On CPUs, use fp32 for both. `SFTConfig` sets `bf16=True` by default, so turn that off on a CPU.
- Every linear layer except the output head gets an adapter. Its rank is `--rank`, its $\alpha$ is twice the rank, and it has no dropout. The loss is computed only on the completions.
- One process, DDP and FSDP2 must all train the same adapter, when their global batch is the same.
- Under FSDP2, the quantized weights must be sharded, and the all-gather must not change any code. The check rewrites NaNs as a GPU does.
- At the end, `--out` holds the adapter, in a form that PEFT can load.

Our answer has about 50 lines.
"""

# %% nbgrader={"solution": true, "grade_id": "qlora_script"}
# %%writefile train_qlora.py
### BEGIN SOLUTION
import argparse
import os

import torch
from accelerate import DistributedType, PartialState
from bitsandbytes.nn import Linear4bit
from datasets import load_dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from trl import SFTConfig, SFTTrainer

parser = argparse.ArgumentParser()
for name, kind in {"model": str, "data": str, "out": str, "steps": int, "batch": int, "lr": float, "rank": int}.items():
    parser.add_argument(f"--{name}", type=kind, required=True)
args = parser.parse_args()

on_gpu = torch.cuda.is_available()
dtype = torch.bfloat16 if on_gpu else torch.float32
config = SFTConfig(
    output_dir=args.out,
    max_steps=args.steps,
    per_device_train_batch_size=args.batch,
    learning_rate=args.lr,
    bf16=on_gpu,
    use_cpu=not on_gpu,
    logging_steps=10,
    save_strategy="no",
    disable_tqdm=True,
)
if not on_gpu and os.environ.get("ACCELERATE_USE_FSDP") == "true":
    config.distributed_state.distributed_type = DistributedType.MULTI_GPU
    PartialState().distributed_type = DistributedType.MULTI_GPU
    torch._C._get_accelerator = lambda: torch.device("cpu")

quantization = BitsAndBytesConfig(
    load_in_4bit=True,
    bnb_4bit_quant_type="nf4",
    bnb_4bit_use_double_quant=True,
    bnb_4bit_compute_dtype=dtype,
    bnb_4bit_quant_storage=torch.uint8,  # on a GPU, FSDP2 would rewrite floats that read as NaN
)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype, quantization_config=quantization, use_kernels=False)
adapter = LoraConfig(r=args.rank, lora_alpha=2 * args.rank, target_modules="all-linear", task_type="CAUSAL_LM")
data = load_dataset("json", data_files=args.data, split="train")

trainer = SFTTrainer(model, config, train_dataset=data, peft_config=adapter)
for layer in trainer.model.modules():
    if trainer.is_fsdp_enabled and isinstance(layer, Linear4bit):  # accelerate shards uint8 only in a plain parameter
        layer.quant_state = layer.weight.quant_state
        layer.weight = torch.nn.Parameter(layer.weight.data, requires_grad=False)
trainer.train()
trainer.save_model(args.out)
trainer.accelerator.wait_for_everyone()
trainer.accelerator.end_training()
### END SOLUTION

# %%
labkit.check("qlora_script", "train_qlora.py")

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Almost every line that you need is somewhere in sections 5 and 6. The hard part is their order. Which call puts the adapters on the model, which call shards it, and what must happen between those two?

### Hint 2

Take the quantization settings from `load_in_nf4`, with `uint8` as the storage. Take the trainer from section 6. After you have made the trainer, and before you call its `train`, do what `make_codes_plain` does to `trainer.model`.
That step is needed only under FSDP2, and `trainer.is_fsdp_enabled` tells you whether FSDP2 is in use.

### Hint 3

An outline of the script:

1. Parse the seven options, and choose the type from whether there is a GPU.
2. Make the `SFTConfig`, with `bf16` and `use_cpu` set for this machine. Then add the lines for CPU ranks.
3. Make the `BitsAndBytesConfig`, and load the model. Pass the type both as the model's `dtype` and as the type to compute in.
4. Make the `LoraConfig`, load the data, and make the trainer.
5. Under FSDP2, replace each 4-bit layer's weight with a plain parameter.
6. Train, save on every rank, and end the training.

### Why the answer works

TRL supplies the loop, and accelerate supplies the sharding, so the script mostly fills in configs. The one step of your own is between making the trainer and training. By then PEFT has read the 4-bit parameters,
and FSDP2 has not yet sharded them. As plain `uint8` parameters, the codes are sharded, and are copied exactly.
"""

# %% [markdown]
r"""
There is one more trap, in the config file. It sets the state dict type to `SHARDED_STATE_DICT`, which is right for checkpoints. But with that setting, `save_model` writes no weights, and gives no warning.
An adapter is small enough to gather on one rank. So we pass `--fsdp_state_dict_type FULL_STATE_DICT` to the launcher, which overrides the config file.
"""

# %%
configs.write("configs/lab06", processes=2, device=lab.device_for(2))
os.environ.update(lab.variables_for(2))

# %% language="bash"
# [[ $VARIANTS == *qlora* ]] || { echo "Skipped: this needs bitsandbytes."; exit; }
# grep -q NotImplementedError train_qlora.py && echo "This cell runs your script. Come back to it once that is written." && exit
# accelerate launch --config_file configs/lab06/fsdp2.yaml --fsdp_state_dict_type FULL_STATE_DICT train_qlora.py \
#     --model task/model --data task/chats.jsonl --out "$RUNS/mine" --steps 20 --batch 4 --lr 2e-3 --rank 8
# ls "$RUNS/mine"

# %% [markdown]
r"""
## On GPUs

If you give your script the name of a model on the Hugging Face Hub for `--model`, it trains that real model. Watch for two things.

**The adapter's type.** On a GPU, TRL converts QLoRA's adapters to bf16, and under DDP they stay in bf16. At LoRA's usual high learning rates, most updates are large enough to survive.
At a low learning rate, small updates are rounded away, as in lab 03. After you have made the trainer, you can convert each trained parameter back with `p.data = p.data.float()`. `labkit.sft` does that.

**Loading.** Loading the model can need more memory than any training step. Your script puts the *whole* quantized model on each card. On rank 0, accelerate keeps that whole copy until it has sent out the last shard.
Take Qwen3-32B on two cards of 24 GB. Rank 0 needs 19 GB for the whole model and 10 GB for its shards, which does not fit, although the training itself would fit easily.

`labkit.sft` avoids this. It quantizes one matrix at a time on rank 0, keeps the codes in the host's memory, and sends each rank only its shard, as in lab 05. You can read how in `labkit/finetune/parallel/sharded_loading.py`.
With that way of loading, two gaming cards can train a model of 32 billion parameters.
"""

# %%
lab.at_scale("gpu", "Qwen3-32B", gpus=2, gpu="24GB", strategy="fsdp2", method="qlora")

# %% language="bash"
# eval "$LAUNCH"

# %% [markdown]
r"""
## Review

Answer in a few sentences, or with a short calculation. Double-click the cell below each question to write in it.

**1.** Why does LoRA start one of its two matrices at zero? Why does it not start both at zero?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_both_zero"}
r"""
### BEGIN SOLUTION
With $B = 0$ the product is zero, so training starts from the pretrained model and not from a randomly damaged one. But $A$'s gradient is made from $B$, and $B$'s from $Ax$. With both at zero, both gradients are zero for ever. With only $B$ at zero, $B$ moves in the first step and $A$ from the second.
### END SOLUTION
"""

# %% [markdown]
r"""
**2.** One layer of Qwen3-8B has two matrices of [4096, 4096], two of [1024, 4096], and three of [12288, 4096] or its transpose. There are 36 layers. You put an adapter of rank 16 on each of these matrices.
How many parameters do the adapters have, and how much memory do their model states take?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_lora_size"}
r"""
### BEGIN SOLUTION
An adapter has $r$ × (inputs + outputs). The sums are 2 × 8,192 + 2 × 5,120 + 3 × 16,384 = 75,776, so a layer has 1.21 million, and the model 43.6 million: half a percent. At 16 bytes each that is 0.7 GB, beside 16.4 GB for the frozen model in bf16.
### END SOLUTION
"""

# %% [markdown]
r"""
**3.** A LoRA run with rank 16 runs out of memory on sequences of 32,000 tokens. A colleague lowers the rank to 4. Will that help? What would help?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_lora_oom"}
r"""
### BEGIN SOLUTION
Hardly. The adapters are well under 1 GB, and at that length the peak is activations and logits. LoRA does not remove those, because the gradient must still pass through every layer. Use activation checkpointing, a fused loss and a smaller batch. QLoRA would free most of the base's memory for them.
### END SOLUTION
"""

# %% [markdown]
r"""
**4.** After QLoRA, you merge the adapter into the dequantized base, and quantize the sum to NF4 again. The model has now lost most of what it learned. Why? What should you do instead?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_merge_nf4"}
r"""
### BEGIN SOLUTION
The adapter's change to a weight is usually much smaller than the gap between two of the 16 levels. The base weights sit exactly on levels, so most sums round straight back to where they were. Merge into a 16-bit copy of the base and keep that, or keep the adapter separate.
### END SOLUTION
"""

# %% [markdown]
r"""
## Remember

- LoRA removes the gradients and the optimizer state of the frozen weights. It does not remove the activations, or most of the computation.
- Put an adapter on every linear layer. Start with rank 16, and raise the rank only if that lowers the held-out loss.
- NF4 has 16 levels, and one scale for every 64 weights. With the scales quantized too, a weight takes 4.127 bits.
- Under FSDP2, keep 4-bit codes as `uint8` in plain parameters. In bitsandbytes' own `uint8` parameters, they stay whole on every rank. If they are stored as floats, FSDP2's copy on a GPU changes some codes.

## Read more

- Hu et al., [LoRA: Low-Rank Adaptation of Large Language Models](https://arxiv.org/abs/2106.09685), 2021.
- Dettmers et al., [QLoRA: Efficient Finetuning of Quantized LLMs](https://arxiv.org/abs/2305.14314), 2023.
- Biderman et al., [LoRA Learns Less and Forgets Less](https://arxiv.org/abs/2405.09673), 2024: tasks for which a low rank is not enough.
"""

# %% [markdown]
r"""
## Hand in

Save the notebook, and run `!labkit grade 06_lora_and_qlora.ipynb` in a new cell. It checks the saved file as your instructor
will, on new inputs. Then hand in that one file. You need not hand in your scripts, because the notebook holds them in its `%%writefile` cells.

Next: [Lab 07 · Mixture of experts](07_mixture_of_experts.ipynb).
"""
