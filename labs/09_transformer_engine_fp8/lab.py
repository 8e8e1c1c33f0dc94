# %% [markdown]
r"""
# Lab 09 · Transformer Engine and FP8

**Can a model learn when its matrices are multiplied in 8 bits? And where does a "4.6 times faster" come from?**

Once the ranks are all busy, nearly all the time that is left goes into matrix products. Recent GPUs multiply 8-bit floats (**FP8**) twice as fast as bf16, and NVIDIA's **Transformer Engine** (TE) is the library that
drives them. A laptop cannot have the speed, but it can round to the same formats. You will build that, train with it, and then
take a published benchmark apart.

*You need:* lab 06's quantization, and lab 08. *It takes:* 3 hours, 2 minutes of them computing.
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

A float has a sign, an **exponent** that picks a power of two, and a **mantissa** that picks a step between that power and the next. Every bit of exponent doubles the number of powers that it can reach, and every bit of mantissa halves the step.

![The bits of five float types. fp32 has 8 of exponent and 23 of mantissa, bf16 8 and 7, fp16 5 and 10, E5M2 5 and 2, and E4M3 4 and 3. Their largest values fall from 3e38 to 448.](figures/bits.png)

bf16 is fp32 with the end cut off, so it has the same range and needs no scale. In one byte there is no room for both range and precision. The two kinds of FP8 are named by their bits: **E4M3** leans to precision, and is used for weights and activations.
**E5M2** leans to range, and is sometimes used for gradients. E4M3 has so few values that we can list them:
"""

# %%
levels = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()  # all but the negative ones and NaN
print("from 1 to 2:    ", levels[56:65].tolist())
print("from 256 on:    ", levels[120:].tolist())
print("the first, x 512:", (levels[:18] * 512).tolist())

# %% [markdown]
r"""
So there are 8 steps from each power of two to the next, and a value is off by at most 6%. For example, 21 lies between 16 and 32, where the step is 2, so it becomes 20 or 22. The largest value is 448. Below $2^{-6}$ the
step stops shrinking and stays at $2^{-9}$, so anything under $2^{-10}$ becomes 0.
"""

# %% [markdown]
r"""
### Exercise: round to E4M3

Return the nearest E4M3 value to each element of `x`, as ordinary floats, without casting to a float8 type. Clamp to ±448. Find each
value's power of two, and from it the step. Then round to a whole number of steps. `torch.round` sends a tie to the even number, as the
hardware does.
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

# %% [markdown]
r"""
> **Predict.** Each value is now off by a few percent. One output of a matrix product adds up 4,096 products of such values. How far off is it?
"""

# %%
torch.manual_seed(0)
for length in [32, 4096]:
    a, b = torch.randn(64, length), torch.randn(length, 64)
    rounded = a.to(torch.float8_e4m3fn).float() @ b.to(torch.float8_e4m3fn).float()
    print(f"a sum of {length:>4}: {(rounded - a @ b).norm() / (a @ b).norm():.1%} off")

# %% [markdown]
r"""
No further than a short sum is. The roundings go up as often as down, so they do not pile up, and the hardware adds the products in a wider type. What is left is a little noise, and training is used to noise: the gradient of
one batch is far further than that from the gradient of the next.
"""

# %% [markdown]
r"""
## 2. Scaling

The range is the real problem.

> **Predict.** Gradients are often around $10^{-5}$. What is left of them in E4M3?
"""

# %%
gradient = 1e-5 * torch.randn(1000)
print(f"{(gradient.to(torch.float8_e4m3fn).float() == 0).sum()} of 1000 became zero")

# %% [markdown]
r"""
All of them became zero, because they are below $2^{-10}$. These errors all go in one direction, so they do not cancel. So, as in lab 06, we divide by a scale first. It costs almost nothing, because the product of two scaled matrices is simply multiplied by both scales afterwards.
"""

# %% [markdown]
r"""
### Exercise: one scale for the tensor

Choose the scale that puts the largest absolute value at 448. Return the rounded values and the scale, so that `values * scale` is
close to `x`. A tensor of zeros must stay zeros.
"""


# %% nbgrader={"solution": true, "grade_id": "scale_per_tensor"}
def scale_per_tensor(x):
    ### BEGIN SOLUTION
    scale = x.abs().max().clamp(min=1e-30) / 448
    return round_e4m3(x / scale), scale
    ### END SOLUTION


# %%
labkit.check("scale_per_tensor", scale_per_tensor)

# %% [markdown]
r"""
This is the usual recipe on NVIDIA's Ada and Hopper generations, such as the L4 and the H100. TE calls it **current scaling**. Finding the maximum takes an extra pass over the tensor, so **delayed scaling** uses the maxima of the last few steps instead, and hopes that
this one is no larger.

Both have a weakness. Large models develop a few activations and gradients that are far larger than the rest, and one such outlier sets the scale for everything.

![On the left one scale covers a whole tensor with an outlier in it. On the right the tensor is cut into blocks of 32 values, each with a power of two as its scale, and the outlier affects one block.](figures/blocks.png)

NVIDIA's next generation is Blackwell, with the B200 and B300. Those cards compute directly in **MXFP8**, which gives every 32 neighbouring values a scale of their own. So that the scales take little memory, each is a power of two stored in one byte, a format called **E8M0**. That makes 8.25 bits a value.

There are two rules for choosing a block's exponent $e$. The first is in the format's standard, from the Open Compute Project (OCP). It **rounds the scale down**:

$$e = \lfloor \log_2 (\text{largest absolute value}) \rfloor - 8, \qquad \text{values} = \text{round}_\text{E4M3}(x / 2^e).$$

The 8 is there because E4M3's top power of two is $2^8$. If the largest value is 0.003, then $e = -9 - 8 = -17$, and that value is stored as $0.003 \times 2^{17} = 393$, rounded to 384.
"""

# %% [markdown]
r"""
### Exercise: MXFP8

Follow the standard's rule. Return the values, `[blocks, 32]`, and the exponents, `[blocks]`. Keep $e$ at -127 or above, so a block of zeros gets -127. Take the logarithm in
`double`: in fp32, that of a value just under a power of two rounds up. The check demands every bit that the torchao library gives under that rule.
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

# %% [markdown]
r"""
The standard's rule has a weakness. It puts a block's largest value anywhere from 256 to 512, and E4M3 ends at 448. A largest value of 0.0038 gets $e = -17$ and becomes 498, which is clamped to 448. So it comes back 10% too small. Clamping always makes a value smaller, so
these errors do not cancel each other, as rounding errors do.

NVIDIA therefore uses a second rule, in Transformer Engine. It takes the scale that would put the largest value at exactly 448, and **rounds that scale up** to a power of two:

$$e = \left\lceil \log_2 \frac{\text{largest absolute value}}{448} \right\rceil.$$

Now the largest value lands between 224 and 448, and nothing is clamped. For 0.0038, $e = -16$, and the value becomes 249, rounded to 256. For 0.003, both rules give $e = -17$. They differ only in the blocks that the first rule would clamp. torchao has both rules, and calls them
`FLOOR` and `RCEIL`.

> **Predict.** One value in 32,768 grows and grows. When does each method start to damage the others? And while that value is still small, which method is the least exact?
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
FP8 has an exponent of its own, so an outlier of ten thousand times the rest does no harm, even with one scale. Beyond that, one scale turns more and more of the other values into zero, while MXFP8 loses just one block.

With no large outlier, the standard's rule has the largest of the three errors printed above, because it clamps. With NVIDIA's rule, MXFP8 is as exact as one scale for the tensor. So on NVIDIA's cards, MXFP8's protection from outliers costs no precision.
"""

# %% [markdown]
r"""
## 3. A layer in 8 bits

In lab 06, the 4-bit weights were only for storage. Here the *arithmetic* is in 8 bits, and a linear layer does three matrix products in a step.

![Three matrix products. The output is x times W transposed, summed over the inputs. The gradient of x is dy times W, summed over the outputs. The gradient of W is dy transposed times x, summed over the tokens. In each, the blocks run along the dimension that is summed.](figures/products.png)

The hardware multiplies 32 values by 32 values, adds the products up, and only then applies the two blocks' scales. So **a block must run along the dimension that is summed**. Each of the three tensors appears in two products. For example, `x` needs blocks along the inputs for the output, and
blocks along the tokens for the weight's gradient. These blocks have different scales, so each tensor is quantized twice, both times from the original.
"""

# %% [markdown]
r"""
### Build: an MXFP8 linear layer

Write a `torch.autograd.Function`, like lab 04's. `Mxfp8Linear.apply(x, weight)` stands for `x @ weight.T`, with `x` of `[tokens, inputs]` and `weight` of `[outputs, inputs]`, both in fp32.

- In all three products, both factors are rounded to MXFP8 as in the picture, each from its fp32 original. Then multiply them as ordinary floats.
- Choose the scales by either rule, and use that rule throughout. Your `mx_quantize` has the standard's.
- 32 divides the inputs and the outputs, but not always the tokens. Fill the last block up with zeros.
- Between forward and backward, keep `x` only in 8 bits, with its scales. The saved input then takes about half of what it takes in bf16. `tensor.to(torch.float8_e4m3fn)` stores values that you have already rounded. You may keep `weight` as it is.

Ours has about 30 lines.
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

# %% [markdown]
r"""
Does it learn? We train a small network three times: exactly, with your layer, and with a control that rounds to E4M3 but has no scales.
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
## 4. Grouped GEMM

A faster product is no use if the GPU is waiting. **GEMM** is the trade's word for a matrix product, and each one is a **kernel**: a small program that Python must start on the GPU, at a cost of some microseconds. Lab 07's loop starts several for each
expert. In Qwen3-30B-A3B that is 128 experts in 48 layers, tens of thousands of kernels in a step, each with too few rows to fill the card.

A **grouped GEMM** does all the experts in one call, with no limit on the tokens of an expert, and so with no dropped tokens. It takes the rows sorted by expert, and where each expert's rows end:
"""

# %%
rows, stacked, counts = torch.randn(10, 16), torch.randn(3, 16, 8), [3, 0, 7]
grouped = F.grouped_mm(rows, stacked, offs=torch.tensor(counts).cumsum(0).int())
torch.allclose(grouped, torch.cat([part @ weight for part, weight in zip(rows.split(counts), stacked, strict=True)]), atol=1e-5)

# %% [markdown]
r"""
The second expert here has no rows, so its weights should get a gradient of zero. On a B200, `grouped_mm` has [left other values there](https://github.com/pytorch/pytorch/issues/172439). In your own code, set the gradient of an expert with no rows to zero, as labkit's trainers do.

Now put the two ideas together. For the weight's gradient, MXFP8's blocks run along the tokens, and a block must not straddle two
experts. Each expert's rows are therefore padded with zeros to a multiple of 32, and to 256 for TE's fastest kernel. Here the multiple, or **alignment**, is 4:

![Three rows for one expert and five for another are moved into a buffer of twelve. The first expert gets four places, an expert with no rows gets none, and the last gets eight.](figures/aligned.png)
"""

# %% [markdown]
r"""
### Exercise: the aligned layout

`counts` is a tensor of each expert's rows. Return the place of each row in the padded buffer, and each expert's padded size, with no more padding than it needs.
`repeat_interleave` spares you a loop over the rows.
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

# %% [markdown]
r"""
## 5. The same in Transformer Engine

On a GPU you do none of this rounding yourself. You swap `nn.Linear` for TE's layer, choose a **recipe** for the scaling, and put the forward pass inside TE's own autocast. Backward stays outside, and uses FP8 all the same.

**This script is not run here.** It needs an Ada, Hopper or later card. Its calls have been checked against the source of TE 2.21, but it has never run on a GPU.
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
Only TE's layers change. The embedding, the norms, the softmax, the router and the loss stay in wider types: they take little of the time, and are the most easily harmed. With activation checkpointing, use `te.checkpoint`, because PyTorch's own
would recompute outside the FP8 context.
"""

# %% [markdown]
r"""
## 6. The ladder

NVIDIA's Mixtral tutorial speeds a run up in stages. Each **rung** of that ladder is a choice of `--experts` and `--precision` in
`labkit.expert_sft`. `hf` is transformers' own model. `loop` runs one expert at a time, `grouped` uses a grouped GEMM, and the `te-` rungs do the same with TE's layers. The top rung, `te-fused`, is a **fused MLP**: both products and the `silu` between them in as few kernels as possible. Here is what this machine can run. `loop` with `mxfp8` needs no TE: torchao *emulates* it. Like your layer, it rounds
and then multiplies as usual, and it rounds the scales up, as TE does.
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
The curves differ, so the rounding is real, and they stay together, so it is tolerable. Do not read much into the times. Emulation is extra work, the all-to-alls take time, and this model is too small to gain from splitting its experts.

Only the *products* are in 8 bits, so FP8 saves time, but does not shrink the model states. What the weights themselves are kept in is a separate choice. The rungs in FP8 and MXFP8 keep fp32 master weights, as the script above does. **The `bf16` rungs, which only a GPU runs, keep no master weights.** That
is fine for timing, but lab 08 showed what it costs: at a fine-tuning rate, most weights never move. To train in bf16, use `--precision mixed`, which is the default on a GPU.
"""

# %% [markdown]
r"""
## 7. Read a benchmark

These figures are **NVIDIA's, not ours**: Mixtral-8x7B on eight B300 cards, with EP 2 and DP 4, 8,192 tokens and a global batch of 48
([TransformerEngine](https://github.com/NVIDIA/TransformerEngine), `docs/examples/te_mixtral`).

> **Predict.** The last rung is 4.56 times as fast as the baseline. How much of that is FP8?
"""

# %%
published = pd.Series({"Hugging Face, bf16": 2472, "expert parallel, loop": 747, "grouped GEMM": 635, "fused MLP, MXFP8": 542})
display(plots.bars(published.to_dict(), title="Published by NVIDIA: not measured here", xlabel="median milliseconds a step", digits=0))
pd.DataFrame({"against the baseline": published.iloc[0] / published, "against the rung before": published.shift() / published}).round(2).iloc[1:]

# %% [markdown]
r"""
The baseline is *one process* with its layers spread over the eight cards, so the cards mostly take turns. The first step up, worth 3.3 times,
is putting them all to work, which any real parallelism would do. The kernels together give 1.38, and the rung with MXFP8 gives 1.17.

Why not 2, if the products are twice as fast? Because only the products are. Attention, the all-to-alls and the optimizer take as long as before, and quantizing is new work. If a share $s$ of a step becomes twice as fast, the step gains
$1 / (1 - s/2)$, which is known as **Amdahl's law**. A gain of 1.17 is what you would get from $s = 0.29$.

That is still good, on a large bill. But ask these of any speed-up:

1. What is the baseline, and would anyone run that?
2. Does each rung change one thing? The last one here changes both the precision and the kernel.
3. Is the work the same: the same global batch, and distinct tokens (lab 08)?
4. Is there a loss curve beside the times?
"""

# %% [markdown]
r"""
## On GPUs

FP8 needs an Ada, Hopper or later card, and MXFP8 a data-centre Blackwell. Transformer Engine must be compiled for your PyTorch: the course's GPU guide has the commands. With it, section 6 will list more
rungs. A tiny model cannot keep a GPU busy, so its times mean little there. Run `labkit verify --gpu --parts experts,ladder` instead. It first compares each rung's gradients with the CPU's, and then times the ladder on a large model.
labkit's own calls to TE have never run on a GPU, so do not trust a rung's time until its gradients have passed. The next cell lists the ladder's times on real cards, if anyone has measured them yet.
"""

# %%
labkit.show_gpu_figures("ladder", median_step_ms="ms for a step", speed_up="speed-up")

# %% [markdown]
r"""
This launch trains Mixtral with fp32 master weights, on the benchmark's cards. Master weights double the model states, so the experts are spread over all eight. It computes in bf16. With Transformer Engine, `--experts te-grouped --precision mxfp8` does the experts' products in MXFP8, and keeps the same master weights.
"""

# %%
lab.at_scale("cluster", "Mixtral-8x7B", gpus=8, gpu="B300", ep_size=8, precision="mixed", optimizer="adamw-fused", seq_len=8192)

# %% language="bash"
# eval "$LAUNCH"

# %% [markdown]
r"""
## Review

Answer in a few sentences, or with a short calculation. Double-click the cell below each question to write in it.

**1.** A tensor holds 0.5, 3 and 2,240, and has one scale. What is the scale, and what does each value come back as after E4M3?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_by_hand"}
r"""
### BEGIN SOLUTION
The scale is 2,240 / 448 = 5, so the values become 0.1, 0.6 and 448. Between 1/16 and 1/8 the step is 1/128, so 0.1 becomes 13/128, and comes back as 0.508. Between 0.5 and 1 the step is 1/16, so 0.6 becomes 0.625, and comes back as 3.125. The largest comes back exactly.
### END SOLUTION
"""

# %% [markdown]
r"""
**2.** NF4 and FP8 both round weights to a few bits. What does each one save, and what does each cost? Which would you choose to fit a model on one card?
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
**3.** A profile shows 40% of your step in matrix products, 35% in all-to-alls and 25% in everything else. What is the most that FP8's faster products can give you? What would halving the all-to-alls give?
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

- E4M3 has 8 steps for each power of two, and little range, so it always needs a scale.
- MXFP8 gives each 32 values a power-of-two scale, along the dimension that is summed, and so confines an outlier. The standard rounds that scale down, which can clamp a value. NVIDIA rounds it up.
- FP8 speeds up the products, and shrinks what they keep for backward. The model states stay: keep master weights.
- Grouped GEMM wants rows sorted by expert and padded to the block.
- A speed-up is a ratio. Look at what is underneath it.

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
