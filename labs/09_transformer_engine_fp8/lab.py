# %% [markdown]
r"""
# Lab 09 · Transformer Engine and FP8

**Can a model learn when its matrices are multiplied in 8 bits? And where does a "4.6 times faster" come from?**

When no rank has to wait for messages, almost all of a step's time goes into matrix products. Recent GPUs multiply 8-bit floats (**FP8**) twice as fast as bf16. NVIDIA's library for that is called **Transformer Engine** (TE).

A laptop cannot give you that speed, but it can round numbers to the same formats. In this lab you write that rounding, and train with it. Then you look closely at a published benchmark, to see where its speed-up really comes from.

*You need:* lab 06's quantization, and lab 08. *It takes:* 3 hours of your time. The computer needs 2 minutes.
"""

# %% tags=["parameters"]
TIER = "cpu"

# %% tags=["setup"]
import os
import uuid

import pandas as pd
import torch
import torch.nn.functional as F

import labkit
from labkit import configs, kernel_support, plots

lab = labkit.start(TIER)

# %% [markdown]
r"""
## 1. A float in one byte

A float has three parts. The first is the sign. The **exponent** chooses a power of two. The **mantissa** chooses one of the evenly spaced steps between that power of two and the next.

So the exponent's bits decide the *range*, which is how large and how small a value can be. The mantissa's bits decide the *precision*, because each one halves the size of a step.

![The bits of five float types. fp32 has 8 of exponent and 23 of mantissa, bf16 8 and 7, fp16 5 and 10, E5M2 5 and 2, and E4M3 4 and 3. Their largest values fall from 3e38 to 448.](figures/bits.png)

bf16 is fp32 without the last 16 bits of the mantissa, so it has the same range as fp32. One byte does not have enough bits for both a wide range and good precision. So there are two kinds of FP8, which are named after their numbers of exponent and mantissa bits:

- **E4M3** has more precision. It is used for weights and activations.
- **E5M2** has more range. It is sometimes used for gradients.

E4M3 has so few values that we can print some of them:
"""

# %%
levels = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()  # all but the negative ones and NaN
print("from 1 to 2:    ", levels[56:65].tolist())
print("from 256 on:    ", levels[120:].tolist())
print("the first, x 512:", (levels[:18] * 512).tolist())

# %% [markdown]
r"""
Three mantissa bits give 8 steps from each power of two to the next. So rounding changes a value by at most 6%. For example, 21 lies between 16 and 32, where the step is 16 / 8 = 2. It is rounded to 20 or to 22.

The range is small. The largest value is 448. At the other end, the step stops shrinking below $2^{-6}$, and stays at $2^{-9}$. So any value below half of that step, $2^{-10}$ or about 0.001, is rounded to 0.
"""

# %% [markdown]
r"""
### Exercise: round to E4M3

Return the nearest E4M3 value to each element of `x`, as a tensor of ordinary floats. Do not convert to a float8 type. Values beyond ±448 become ±448.
When a value is exactly halfway between two steps, the hardware chooses the even step. `torch.round` does the same.
"""


# %% nbgrader={"solution": true, "grade_id": "round_e4m3"}
def round_e4m3(x):
    ### BEGIN SOLUTION
    x = x.clamp(-448, 448)
    step = 2 ** (torch.log2(x.abs()).floor().clamp(min=-6) - 3)
    return (x / step).round() * step
    ### END SOLUTION


# %%
labkit.check("round_e4m3", round_e4m3)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

If you knew the size of the step at a value, how would you round the value to a multiple of it? How does the step depend on the value?

### Hint 2

First limit the values to ±448. Then find each value's power of two, from the logarithm of its absolute value, rounded down. Do not let that exponent go below -6. The step is one eighth of that power of two.
Divide by the step, round, and multiply by the step again.

### Hint 3

| the value | its exponent | the step | the value in steps | the result |
| --- | --- | --- | --- | --- |
| 21.5 | 4 | 2 | 10.75 | 22 |
| -0.3 | -2 | 1/32 | -9.6 | -0.3125 |
| 0.003 | -9, raised to -6 | 1/512 | 1.536 | 2/512 |

The logarithm of 0 is minus infinity, and the lower limit turns that into -6 too. So 0 needs no special case.

### Why the answer works

Between two powers of two, the E4M3 values are evenly spaced, so rounding to E4M3 is rounding to a multiple of the local step. The lower limit on the exponent gives the constant step of the smallest values, which are called subnormal numbers.
"""

# %% [markdown]
r"""
> **Predict.** Each value now has an error of a few percent. One output of a matrix product is the sum of 4,096 products of such values. How large is the error of that sum?
"""

# %%
torch.manual_seed(0)
for length in [32, 4096]:
    a, b = torch.randn(64, length), torch.randn(length, 64)
    rounded = a.to(torch.float8_e4m3fn).float() @ b.to(torch.float8_e4m3fn).float()
    print(f"a sum of {length:>4}: {(rounded - a @ b).norm() / (a @ b).norm():.1%} off")

# %% [markdown]
r"""
The long sum has about the same relative error as the short one. Values are rounded up as often as down, so the errors partly cancel. But the products have random signs and partly cancel too. So both the sum and its error grow like the square root of the length. The hardware also does the additions in a wider type.

What remains is a few percent of random noise, and training can tolerate that. The gradients of two different batches differ from each other by much more.
"""

# %% [markdown]
r"""
## 2. Scaling

So the low precision does little harm. The small range is the real problem.

> **Predict.** The values in a gradient are often about $10^{-5}$. What happens to them in E4M3?
"""

# %%
gradient = 1e-5 * torch.randn(1000)
print(f"{(gradient.to(torch.float8_e4m3fn).float() == 0).sum()} of 1000 became zero")

# %% [markdown]
r"""
They all become zero, because they are below $2^{-10}$. That is not noise that averages out. The whole gradient is lost.

So, as in lab 06, we divide a tensor by a *scale* before we round it, which moves its values into E4M3's range. This costs almost nothing. We multiply the two scaled matrices in FP8, and then multiply the result by their two scales.
"""

# %% [markdown]
r"""
### Exercise: one scale for the tensor

Choose the scale so that the largest absolute value of `x`, divided by the scale, is 448. Return two things: the scaled values rounded to E4M3, and the scale. `values * scale` is then close to `x`.
For a tensor of zeros, `values * scale` must be zeros, and not NaN.
"""


# %% nbgrader={"solution": true, "grade_id": "scale_per_tensor"}
def scale_per_tensor(x):
    ### BEGIN SOLUTION
    scale = x.abs().max().clamp(min=1e-30) / 448
    return round_e4m3(x / scale), scale
    ### END SOLUTION


# %%
labkit.check("scale_per_tensor", scale_per_tensor)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

If `values * scale` is about `x`, do you multiply `x` by the scale or divide it by the scale before you round? What would the scale of a tensor of zeros be?

### Hint 2

Take the largest absolute value, and give it a tiny lower limit so that it is never 0. Divide it by 448 to get the scale. Then divide `x` by the scale, and call your `round_e4m3`.

### Hint 3

Take `x` = [0.000098, -0.000896]. The scale is 0.000896 / 448 = 0.000002. Divided by that scale, `x` is [49, -448]. Near 49 the step is 4, so you return [48, -448] and 0.000002.

### Why the answer works

The largest value lands at the top of E4M3's range, which leaves as much room as possible for the smaller values. The lower limit avoids 0 / 0, and zeros divided by a tiny scale are still zeros.
"""

# %% [markdown]
r"""
This is the usual method on NVIDIA's Ada and Hopper generations of cards, such as the L4 and the H100. TE calls it **current scaling**. To find the maximum, the GPU must read the whole tensor one extra time.
**Delayed scaling** avoids that. It uses the largest maximum of the last few steps, and assumes that this step's maximum is not larger.

Both methods have the same weakness. In large models, a few activations and gradients become far larger than all the others. One such outlier then decides the scale of the whole tensor.

![On the left one scale covers a whole tensor with an outlier in it. On the right the tensor is cut into blocks of 32 values, each with a power of two as its scale, and the outlier affects one block.](figures/blocks.png)

NVIDIA's next generation of cards is called Blackwell, and includes the B200 and the B300. These cards can compute in the format **MXFP8**, where MX stands for microscaling. In MXFP8, each block of 32 neighbouring values has its own scale.
So that the scales take little memory, each scale is a power of two, $2^e$, and only its exponent $e$ is stored, in one byte. That format of scale is called **E8M0**. A value then takes 8 + 8/32 = 8.25 bits.

There are two rules for choosing a block's exponent $e$. The first rule is in the format's standard, which comes from the Open Compute Project (OCP). It **rounds the scale down**:

$$e = \lfloor \log_2 (\text{largest absolute value}) \rfloor - 8, \qquad \text{values} = \text{round}_\text{E4M3}(x / 2^e).$$

The first term is the exponent of the block's largest value. We subtract 8 because E4M3's highest power of two is $2^8 = 256$, and we want the largest value to land just above that.
For example, if the largest value is 0.003, then $e = -9 - 8 = -17$. That value becomes $0.003 \times 2^{17} = 393$, which is rounded to 384.
"""

# %% [markdown]
r"""
### Exercise: MXFP8

Quantize `x` by the standard's rule. The given code cuts it into blocks. Return the rounded values, in the shape `[blocks, 32]`, and the exponents $e$, in the shape `[blocks]`.

- One byte holds exponents down to -127. So $e$ must never be below -127, and a block of zeros gets -127.
- Take the logarithm in `double`. In fp32, the logarithm of a value that is just below a power of two is rounded up to a whole number, and $e$ would be too large by one.

The check demands exactly the values that the library torchao gives under this rule.
"""


# %% nbgrader={"solution": true, "grade_id": "mx_quantize"}
def mx_quantize(x):
    blocks = x.reshape(-1, 32)
    ### BEGIN SOLUTION
    exponents = (blocks.abs().amax(dim=1).double().log2().floor() - 8).clamp(min=-127)
    return round_e4m3((blocks / 2 ** exponents[:, None]).float()), exponents
    ### END SOLUTION


# %%
labkit.check("mx_quantize", mx_quantize)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

This is your `scale_per_tensor` once for each row, but with a different formula for the scale. Along which dimension do you take the maximum? What is the logarithm of 0?

### Hint 2

Take each block's largest absolute value, and convert it to `double`. Apply the formula for $e$, and then its lower limit. Divide each block by two to the power of its own exponent. Your `round_e4m3` does the rest, including the limit of 448.

### Hint 3

A block's largest absolute value is 6. Its logarithm is 2.58, which is rounded down to 2, so $e$ is -6. Dividing by $2^{-6}$ turns 6 into 384, and turns 0.1 into 6.4, which is rounded to 6.5.
For a block of zeros, the logarithm is minus infinity, and `clamp` turns that into -127.

### Why the answer works

The scale is a power of two, so dividing by it changes only the exponents of the values, and is exact. All the error comes from the rounding to E4M3, and from the limit of 448.
"""

# %% [markdown]
r"""
The standard's rule has a weakness. After scaling, a block's largest value can be anywhere from 256 to 512, but E4M3 ends at 448. For example, a largest value of 0.0038 gets $e = -17$, and becomes 498. That is cut down, or *clamped*, to 448, so the value comes back 10% too small.
Clamping always makes a value smaller. So these errors do not cancel each other, as rounding errors do.

For that reason, NVIDIA uses a second rule in Transformer Engine. It takes the scale that would put the largest value at exactly 448, and **rounds that scale up** to a power of two:

$$e = \left\lceil \log_2 \frac{\text{largest absolute value}}{448} \right\rceil.$$

With this rule, the largest value lands between 224 and 448, so nothing is clamped. For 0.0038, $e = -16$, and the value becomes 249, which is rounded to 256. For 0.003, both rules give $e = -17$.
The two rules differ only for the blocks that the first rule would clamp. torchao has both rules, and calls them `FLOOR` and `RCEIL`.

> **Predict.** We take 32,768 ordinary values, and make one of them larger and larger. For each of the three methods, at what size does that outlier start to damage the other values? And while the outlier is still small, which method has the largest error?
"""

# %%
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor


def with_one_scale(x):
    scale = x.abs().max() / 448
    return (x / scale).to(torch.float8_e4m3fn).float() * scale


methods = {
    "one scale for the tensor": with_one_scale,
    "MXFP8, scale down (OCP)": lambda x: MXTensor.to_mx(x, torch.float8_e4m3fn, 32, ScaleCalculationMode.FLOOR).dequantize(),
    "MXFP8, scale up (NVIDIA)": lambda x: MXTensor.to_mx(x, torch.float8_e4m3fn, 32, ScaleCalculationMode.RCEIL).dequantize(),
}
ordinary = torch.randn(1024, 32, generator=torch.Generator().manual_seed(0))
outliers, errors = [10.0**k for k in range(1, 8)], {name: [] for name in methods}
for outlier in outliers:
    x = ordinary.clone()
    x[0, 0] = outlier
    for name, rounded in methods.items():
        others = (rounded(x) - x).flatten()[1:]
        errors[name].append(100 * (others.norm() / x.flatten()[1:].norm()).item())

for name, curve in errors.items():
    print(f"{name}: an error of {curve[0]:.2f}% with no large outlier")
plots.lines(errors, x=outliers, log="xy", title="What one outlier does to all the other values", xlabel="the outlier", ylabel="error, %")

# %% [markdown]
r"""
FP8 values have their own exponent. So even with one scale, an outlier that is ten thousand times larger than the other values does no harm. With a still larger outlier, one scale rounds more and more of the other values to zero. MXFP8 loses only the outlier's own block.

Without a large outlier, the standard's rule has the largest of the three errors, because it clamps. With NVIDIA's rule, MXFP8 is as exact as one scale for the whole tensor. So on NVIDIA's cards, MXFP8 protects against outliers, and loses no precision for it.
"""

# %% [markdown]
r"""
## 3. A layer in 8 bits

In lab 06, we used 4 bits only to store the weights, and computed in a wider type. Here the *multiplications* themselves use 8 bits. In one training step, a linear layer makes three matrix products. We write $dy$ for the gradient of its output.

![Three matrix products. The output is x times W transposed, summed over the inputs. The gradient of x is dy times W, summed over the outputs. The gradient of W is dy transposed times x, summed over the tokens. In each, the blocks run along the dimension that is summed.](figures/products.png)

Each output value of a matrix product is a sum along one dimension. The hardware takes 32 values from each matrix along that dimension, multiplies them in pairs, and adds up the 32 products. Only then does it multiply by the two scales.
That works only if all 32 values of each matrix share one scale. So **a block must run along the dimension that is summed**.

Each of the three tensors $x$, $W$ and $dy$ appears in two of the products, and is summed along a different dimension in each. For example, the output needs $x$ with blocks along the inputs, and the weight's gradient needs $x$ with blocks along the tokens.
Those two sets of blocks have different scales. So each tensor is quantized twice, and both times from the original values.
"""

# %% [markdown]
r"""
### Build: an MXFP8 linear layer

Write a `torch.autograd.Function`, like the one in lab 04. `Mxfp8Linear.apply(x, weight)` computes `x @ weight.T` in MXFP8. `x` has the shape `[tokens, inputs]`, and `weight` has the shape `[outputs, inputs]`. Both are in fp32.

- In each of the three products, round both factors to MXFP8, with the blocks as in the picture. Always round from the fp32 original. Then multiply the rounded values as ordinary floats.
- Use either rule for the scales, but use the same rule everywhere. Your `mx_quantize` has the standard's rule.
- The numbers of inputs and of outputs are multiples of 32. The number of tokens may not be, so fill the last block with zeros.
- Between the forward and the backward pass, keep `x` only in 8 bits, together with its scales. That takes about half the memory of bf16. `tensor.to(torch.float8_e4m3fn)` stores values that you have already rounded in one byte each. You may keep `weight` as it is.

You must add the method `backward` yourself. Our answer has about 30 lines.
"""


# %% nbgrader={"solution": true, "grade_id": "mxfp8_linear"}
class Mxfp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ### BEGIN SOLUTION
        ctx.save_for_backward(weight, *Mxfp8Linear.pack(x.T))  # backward sums x along the tokens
        return Mxfp8Linear.rounded(x) @ Mxfp8Linear.rounded(weight).T

    @staticmethod
    def backward(ctx, grad_y):  # grad_y: [tokens, outputs]
        weight, values, exponents = ctx.saved_tensors
        rounded = Mxfp8Linear.rounded
        grad_x = rounded(grad_y) @ rounded(weight.T).T
        grad_weight = rounded(grad_y.T) @ Mxfp8Linear.unpack(values, exponents).T
        return grad_x, grad_weight

    @staticmethod
    def pack(matrix):
        """With blocks along each row: values of [rows, blocks, 32], and exponents of [rows, blocks, 1]."""
        filled = F.pad(matrix, (0, -matrix.shape[1] % 32))
        values, exponents = mx_quantize(filled)
        values = values.reshape(len(matrix), -1, 32).to(torch.float8_e4m3fn)
        return values, exponents.reshape(len(matrix), -1, 1).to(torch.int8)

    @staticmethod
    def unpack(values, exponents):
        return (values.double() * 2 ** exponents.double()).float().flatten(1)

    @staticmethod
    def rounded(matrix):
        return Mxfp8Linear.unpack(*Mxfp8Linear.pack(matrix))
        ### END SOLUTION


# %%
labkit.check("mxfp8_linear", Mxfp8Linear)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Your `mx_quantize` always makes its blocks along the *last* dimension. What can you do to a matrix to get blocks along its first dimension? And which of the two versions of $x$ does the backward pass need?

### Hint 2

Write two helpers. The first adds zeros at the end of each row of a matrix, until the row's length is a multiple of 32. It returns 8-bit values and exponents. The second turns those back into floats.
Write every product as a left matrix times a *transposed* right matrix. Then the sum runs over the last dimension of both matrices, and the same helpers serve for all six factors. In `forward`, quantize the transpose of `x` too, and save only that version.

### Hint 3

| the product | the left matrix | the right matrix, before it is transposed | the blocks run along the |
| --- | --- | --- | --- |
| the output | $x$ | $W$ | inputs |
| the gradient of $x$ | $dy$ | $W^T$ | outputs |
| the gradient of $W$ | $dy^T$ | $x^T$ | tokens |

With 45 tokens, both matrices of the last product are padded to 64 columns. The zeros add nothing to the sum, so you need not cut them off again.

### Why the answer works

When the sum runs over the last dimension of both factors, one pair of helpers puts every block in the right direction. The backward pass needs $x$ only with blocks along the tokens, so `forward` makes that version from the original, and saves it in one byte for each value.
The weight is saved in fp32, so that the backward pass can round it in the other direction without rounding it twice.
"""

# %% [markdown]
r"""
Can a network learn with such a layer? We train a small network three times: in fp32, with your layer, and with a control. The control rounds to E4M3, but uses no scales.
"""


# %%
class Unscaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        x, weight = x.to(torch.float8_e4m3fn).float(), weight.to(torch.float8_e4m3fn).float()
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad_y):
        (x, weight), grad_y = ctx.saved_tensors, grad_y.to(torch.float8_e4m3fn).float()
        return grad_y @ weight, grad_y.T @ x


def learn(linear):
    torch.manual_seed(0)
    first, second = ((torch.randn(shape) / 8).requires_grad_() for shape in [(128, 64), (32, 128)])
    rule, optimizer, losses = torch.randn(64, 32) / 8, torch.optim.Adam([first, second], lr=3e-3), []
    for _ in range(200):
        x = torch.randn(128, 64)
        loss = F.mse_loss(linear(F.silu(linear(x, first)), second), torch.tanh(x @ rule))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


curves = {"fp32": learn(F.linear), "E4M3 with no scales": learn(Unscaled.apply)}
if labkit.passed("mxfp8_linear"):
    curves["your MXFP8"] = learn(Mxfp8Linear.apply)
plots.lines(curves, log="y", title="The scales are what makes it work", ylabel="loss")

# %% [markdown]
r"""
With MXFP8, the loss follows that of fp32 closely. Without scales, the network learns much less, because its small gradients are rounded to zero.
"""

# %% [markdown]
r"""
## 4. Grouped GEMM

Faster products do not help if the GPU spends its time waiting. A matrix product is often called a **GEMM**, for general matrix multiply. Each GEMM runs as a **kernel**, which is a small program on the GPU. Python must start each kernel, and that takes a few microseconds.

The loop over the experts in lab 07 starts several kernels for each expert. Qwen3-30B-A3B has 128 experts in each of 48 layers, so one step starts tens of thousands of kernels. Each of them has too few rows to keep the whole card busy.

A **grouped GEMM** computes the products of all the experts in one kernel. Each expert may have any number of rows, so no tokens need to be dropped. You give it the rows, sorted by expert, and the position at which each expert's rows end:
"""

# %%
rows, stacked, counts = torch.randn(10, 16), torch.randn(3, 16, 8), [3, 0, 7]
grouped = F.grouped_mm(rows, stacked, offs=torch.tensor(counts).cumsum(0).int())
torch.allclose(grouped, torch.cat([part @ weight for part, weight in zip(rows.split(counts), stacked, strict=True)]), atol=1e-5)

# %% [markdown]
r"""
In this example the second expert has no rows, so its weights should get a gradient of zero. On a B200, `grouped_mm` has [left other values there](https://github.com/pytorch/pytorch/issues/172439).
In your own code, set the gradient of an expert with no rows to zero yourself. labkit's trainers do that.

Now we combine grouped GEMM with MXFP8. For the weight's gradient, the blocks of 32 run along the tokens. One block must not hold tokens of two different experts, because those go into different products.
So we pad each expert's rows with zeros, up to a multiple of 32. TE's fastest kernel needs a multiple of 256. This multiple is called the **alignment**, and in the picture it is 4:

![Three rows for one expert and five for another are moved into a buffer of twelve. The first expert gets four places, an expert with no rows gets none, and the last gets eight.](figures/aligned.png)
"""

# %% [markdown]
r"""
### Exercise: the aligned layout

`counts` is a tensor with the number of rows of each expert. The rows are sorted by expert. Return two tensors. The first gives, for each row, its position in the padded buffer. The second gives each expert's padded size.

Each padded size is the smallest multiple of `alignment` that has room for the expert's rows. Each expert's rows come first in its part of the buffer, in their old order, and the padding comes after them.
"""


# %% nbgrader={"solution": true, "grade_id": "aligned_layout"}
def aligned_layout(counts, alignment):
    ### BEGIN SOLUTION
    sizes = (counts + alignment - 1) // alignment * alignment
    padding = sizes - counts
    return torch.arange(counts.sum()) + (padding.cumsum(0) - padding).repeat_interleave(counts), sizes
    ### END SOLUTION


# %%
labkit.check("aligned_layout", aligned_layout)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Compare a row's old position with its new position. By how much has it moved? Is that distance different for two rows of the same expert?

### Hint 2

Round each count up to a multiple of the alignment, and work out how much padding each expert gets. A row moves by the padding of all the *earlier* experts. `cumsum` gives those totals.
`repeat_interleave` repeats each expert's total once for each of its rows, so you need no loop.

### Hint 3

Take the picture's counts [3, 0, 5], and the alignment 4. The padded sizes are [4, 0, 8], so the padding is [1, 0, 3]. The padding *before* each expert is [0, 1, 1].
The old positions 0 to 7 become [0, 1, 2, 4, 5, 6, 7, 8]. A count that is already a multiple of the alignment gets no padding.

### Why the answer works

Adding `alignment - 1` before the integer division rounds up, and leaves exact multiples unchanged. The cumulative sum includes an expert's own padding, which comes after its rows, so that is subtracted again.
"""

# %% [markdown]
r"""
## 5. The same in Transformer Engine

On a GPU, you do not write this rounding yourself. You make three changes. You replace `nn.Linear` with TE's layer. You choose a **recipe**, which is TE's word for a method of scaling. And you run the forward pass inside TE's own `autocast`.
The backward pass stays outside that block, but it uses FP8 too.

**The next script is not run here.** It needs an Ada, Hopper or later card. We have checked its calls against the source code of TE 2.21, but it has never run on a GPU.
"""

# %%
# %%writefile te_experts.py
import torch
import torch.nn.functional as F
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

HIDDEN, INNER, EXPERTS = 1024, 2048, 4

# The weights are fp32: they are the master weights, and TE rounds a copy of each for its products.
dense = te.Linear(HIDDEN, HIDDEN, bias=False, params_dtype=torch.float32)
gate_up = te.GroupedLinear(EXPERTS, HIDDEN, 2 * INNER, bias=False, params_dtype=torch.float32)
down = te.GroupedLinear(EXPERTS, INNER, HIDDEN, bias=False, params_dtype=torch.float32)
optimizer = torch.optim.AdamW([*dense.parameters(), *gate_up.parameters(), *down.parameters()], lr=1e-4)

has_mxfp8 = torch.cuda.get_device_capability()[0] in (10, 11)  # data-centre Blackwell
scaling = recipe.MXFP8BlockScaling() if has_mxfp8 else recipe.Float8CurrentScaling()

sizes = torch.tensor([256, 0, 512, 256])  # each expert's rows, from aligned_layout
rows = torch.randn(1024, HIDDEN, device="cuda")
for step in range(10):
    with torch.autocast("cuda", torch.bfloat16), te.autocast(enabled=True, recipe=scaling):
        gate, up = gate_up(dense(rows), sizes).chunk(2, dim=-1)  # one grouped GEMM, in FP8
        output = down(F.silu(gate) * up, sizes)  # the activation between the two is in bf16
    loss = F.mse_loss(output.float(), rows)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.4f}")

# %% [markdown]
r"""
Only TE's layers compute in FP8. The embedding, the norms, the softmax, the router and the loss stay in wider types. They take little of the time, and rounding would harm them the most.

If you use activation checkpointing, call `te.checkpoint`. PyTorch's own function would repeat the forward pass outside TE's `autocast`, and so not in FP8.
"""

# %% [markdown]
r"""
## 6. The ladder

NVIDIA has a tutorial that makes the training of Mixtral faster in several stages. We call this sequence a ladder, and each stage a **rung**. In `labkit.expert_sft`, you choose a rung with the options `--experts` and `--precision`.

| `--experts` | how the experts run |
| --- | --- |
| `hf` | in transformers' own model, with no expert parallelism |
| `loop` | one expert at a time |
| `grouped` | with a grouped GEMM |
| `te-loop`, `te-grouped` | in the same two ways, but with TE's layers |
| `te-fused` | as a **fused MLP**, which does both products and the `silu` between them in as few kernels as possible |

The next cell shows which rungs this machine can run. `loop` with the precision `mxfp8` does not need TE, because torchao *emulates* MXFP8. Like your layer, it rounds the values, and then multiplies them as ordinary floats. It rounds the scales up, as TE does.
"""

# %%
RANKS = 1 if lab.gpus == 1 else 2
configs.write("configs/lab09", processes=RANKS, device=lab.device)
card, installed = kernel_support.this_machine() if lab.gpus else (None, False)

ladder = [*kernel_support.ladder_for(card), ("loop", "mxfp8")]
unquantized = ladder[0][1]  # bf16, or fp32 on a CPU and on a card that has no bf16
reasons = {rung: kernel_support.why_not(*rung, card, installed) for rung in ladder}
for (experts, precision), reason in reasons.items():
    print(f"--experts {experts:<10} --precision {precision:<5}  {'no' if reason else 'yes'}")
print(next(filter(None, reasons.values()), "Every rung can run."))  # why the first of the others cannot

possible = [f"{experts}:{precision}" for (experts, precision), reason in reasons.items() if not reason]
RUNS = f"runs/lab09-{uuid.uuid4().hex[:6]}"
os.environ.update(RUNS=RUNS, RUNGS=" ".join(possible), RANKS=str(RANKS))

# %% language="bash"
# set -e -o pipefail
# for RUNG in $RUNGS; do
#     EXPERTS=${RUNG%:*}
#     accelerate launch --config_file configs/lab09/ddp.yaml -m labkit.expert_sft --model tiny-mixtral \
#         --experts $EXPERTS --precision ${RUNG#*:} --ep-size $([ $EXPERTS = hf ] && echo 1 || echo $RANKS) \
#         --batch 8 --max-steps 40 --warmup-steps 5 --output-dir "$RUNS/$RUNG" --resume | grep -E 'DP |finished'
# done

# %%
reports = {rung: labkit.read_report(f"{RUNS}/{rung}") for rung in possible}
curves = {unquantized: reports[f"loop:{unquantized}"]["losses"], "MXFP8, emulated": reports["loop:mxfp8"]["losses"]}
print(f"largest gap between the curves: {max(abs(a - b) for a, b in zip(*curves.values(), strict=True)):.3f}")
display(plots.lines(curves, title="Training survives the rounding", ylabel="loss"))

times = {rung + ", emulated" * report["emulated"]: report["median_step_ms"] for rung, report in reports.items()}
plots.bars(times, title="Measured here, on a tiny Mixtral", xlabel="median milliseconds a step")

# %% [markdown]
r"""
The two curves are not identical, which shows that the rounding really happens. They stay close together, which shows that training tolerates it.

These times say little about GPUs. The emulation is extra work, the all-to-alls take time, and this model is too small to gain anything from expert parallelism.

Only the *products* use 8 bits. So FP8 saves time, but it does not make the model states smaller. The type in which the weights are stored is a separate choice:

- The FP8 and MXFP8 rungs keep fp32 master weights, as the script above does.
- **The `bf16` rungs, which run only on a GPU, keep no master weights.** That is fine for measuring time. But as you saw in lab 08, at the learning rate of a fine-tune most weights then never move.
- To train with bf16 products, use `--precision mixed`. That is the default on a GPU.
"""

# %% [markdown]
r"""
## 7. Read a benchmark

The next cell shows figures that **NVIDIA has measured, and not we**. They are for Mixtral-8x7B on eight B300 cards, with an EP size of 2 and four copies of each expert. The sequences have 8,192 tokens, and the global batch is 48
([TransformerEngine](https://github.com/NVIDIA/TransformerEngine), `docs/examples/te_mixtral`). The first rung, which the others are compared with, is called the *baseline*.

> **Predict.** The last rung is 4.56 times as fast as the baseline. How much of that speed-up comes from FP8?
"""

# %%
published = pd.Series({"Hugging Face, bf16": 2472, "expert parallel, loop": 747, "grouped GEMM": 635, "fused MLP, MXFP8": 542})
display(plots.bars(published.to_dict(), title="Published by NVIDIA: not measured here", xlabel="median milliseconds a step", digits=0))
pd.DataFrame({"against the baseline": published.iloc[0] / published, "against the rung before": published.shift() / published}).round(2).iloc[1:]

# %% [markdown]
r"""
At most a factor of 1.17 comes from FP8. The baseline is *one process*, whose layers are spread over the eight cards. So most of the time, one card works while seven wait.
The first rung above it makes all the cards work at once, which gives a factor of 3.3. Any real parallelism would do that. The two rungs with better kernels together give 1.38, and the rung with MXFP8 gives 1.17 of that.

If the products are twice as fast in FP8, why is the step not twice as fast? Because only the products are faster. Attention, the all-to-alls and the optimizer take as long as before, and quantizing is new work.

Suppose that a share $s$ of the step's time becomes twice as fast. The step then takes $(1 - s) + s/2$ of its old time, so the speed-up is

$$\frac{1}{1 - s/2}.$$

This is known as **Amdahl's law**. A speed-up of 1.17 is what you get for $s = 0.29$. On an expensive run, that is still worth having. But whenever you read about a speed-up, ask four questions:

1. What is the baseline, and would anyone really train that way?
2. Does each rung change only one thing? Here the last rung changes both the precision and the kernel.
3. Do the runs do the same work? They need the same global batch, and each token must be counted only once (lab 08).
4. Is there a loss curve beside the times, to show that the model still learns?
"""

# %% [markdown]
r"""
## On GPUs

FP8 needs an Ada, Hopper or later card. MXFP8 needs a Blackwell card for data centres, such as the B200. Transformer Engine must be compiled for your version of PyTorch, and the course's GPU guide has the commands for that. With TE installed, section 6 lists more rungs.

A tiny model cannot keep a GPU busy, so this lab's times mean little on a GPU too. Run `labkit verify --gpu --parts experts,ladder` instead. That command first compares each rung's gradients with those of the CPU, and then times the ladder on a large model.
labkit's own calls to TE have never run on a GPU, so do not trust a rung's time until its gradients have passed. The next cell lists the ladder's times on real cards, if anyone has measured them yet.
"""

# %%
labkit.show_gpu_figures("ladder", median_step_ms="ms for a step", speed_up="speed-up")

# %% [markdown]
r"""
The next launch trains Mixtral on the same cards as the benchmark, but with fp32 master weights. The master weights double the model states, so we divide the experts between all eight cards. The launch computes in bf16.
If you have Transformer Engine, add `--experts te-grouped --precision mxfp8`. The experts' products then use MXFP8, and the master weights stay the same.
"""

# %%
lab.at_scale("cluster", "Mixtral-8x7B", gpus=8, gpu="B300", ep_size=8, precision="mixed", optimizer="adamw-fused", seq_len=8192)

# %% language="bash"
# eval "$LAUNCH"

# %% [markdown]
r"""
## Review

Answer in a few sentences, or with a short calculation. Double-click the cell below each question to write in it.

**1.** A tensor holds the values 0.5, 3 and 2,240, and has one scale. What is the scale? After rounding to E4M3 and multiplying by the scale again, what is each value?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_by_hand"}
r"""
### BEGIN SOLUTION
The scale is 2,240 / 448 = 5, so the values become 0.1, 0.6 and 448. Between 1/16 and 1/8 the step is 1/128, so 0.1 becomes 13/128, and comes back as 0.508. Between 0.5 and 1 the step is 1/16, so 0.6 becomes 0.625, and comes back as 3.125. The largest comes back exactly.
### END SOLUTION
"""

# %% [markdown]
r"""
**2.** NF4 and FP8 both round weights to a few bits. What does each of them save, and what does each cost? Which would you choose to make a model fit on one card?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_nf4_or_fp8"}
r"""
### BEGIN SOLUTION
NF4 is storage for frozen weights. It saves memory, and costs time, because each weight is turned back to 16 bits for every product. FP8 is arithmetic. It saves time in the products and some activations, but the master weights and the optimizer stay, so it saves no model states, and it needs a recent card.
To fit a model, choose NF4 with LoRA.
### END SOLUTION
"""

# %% [markdown]
r"""
**3.** Your step spends 40% of its time in matrix products, 35% in all-to-alls, and 25% in everything else. What is the largest speed-up that FP8's faster products can give you? What speed-up would you get by halving the time of the all-to-alls?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_amdahl"}
r"""
### BEGIN SOLUTION
The step falls to 0.2 + 0.6 = 0.8 of its time, a gain of 1.25 at best, and less once quantizing is paid for. Halving the all-to-alls gives 1 / 0.825 = 1.21, nearly as much, with no change to the arithmetic.
### END SOLUTION
"""

# %% [markdown]
r"""
## Remember

- E4M3 has 8 steps from each power of two to the next. Its range is small, so a tensor always needs a scale.
- MXFP8 gives every block of 32 values its own scale, which is a power of two. So an outlier harms only its own block. The blocks run along the dimension that is summed.
- The standard rounds a block's scale down, which can clamp its largest value. NVIDIA rounds the scale up.
- FP8 makes the matrix products faster, and makes their saved activations smaller. It does not make the model states smaller, because you still need master weights.
- A grouped GEMM needs the rows sorted by expert. For MXFP8, each expert's rows must also be padded to a multiple of the block size.
- A speed-up is a comparison with a baseline, so always ask what the baseline is.

## Read more

- Micikevicius et al., [FP8 Formats for Deep Learning](https://arxiv.org/abs/2209.05433), 2022.
- Rouhani et al., [Microscaling Data Formats for Deep Learning](https://arxiv.org/abs/2310.10537), 2023.
- Mishra et al., [Recipes for Pre-training LLMs with MXFP8](https://arxiv.org/abs/2506.08027), 2025: why NVIDIA rounds the scale up.
"""

# %% [markdown]
r"""
## Hand in

Save the notebook, and run `!labkit grade 09_transformer_engine_fp8.ipynb` in a new cell. It checks the saved file as your instructor
will, on new inputs. Then hand in that one file.

Next: [Lab 10 · Debugging clinic](10_debugging_clinic.ipynb).
"""
