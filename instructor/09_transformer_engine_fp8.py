# %% [markdown]
r"""
# Lab 09 · Transformer Engine and FP8

**Can a model learn when its matrices are multiplied in 8 bits? And where does a "4.6 times faster" come from?**

Recent GPUs multiply 8-bit floats (**FP8**) twice as fast as bf16, and NVIDIA's **Transformer Engine** (TE) is the library that
drives them. A laptop cannot have the speed, but it can do exactly the same rounding. You will build that, train with it, and then
take a published benchmark apart.

*You need:* lab 06's quantization, and lab 08. *It takes:* 2 hours, 1 minute of them computing.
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

A float has a sign, an **exponent** that picks a power of two, and a **mantissa** that picks a step between that power and the next.
**E4M3** has 4 bits of exponent and 3 of mantissa. There are so few values that we can list them:
"""

# %%
levels = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()  # all but the negative ones and NaN
print("from 1 to 2:    ", levels[56:65].tolist())
print("from 256 on:    ", levels[120:].tolist())
print("the first, x 512:", (levels[:18] * 512).tolist())

# %% [markdown]
r"""
So there are 8 steps from each power of two to the next, and a value is off by at most 6%. The largest is 448. Below $2^{-6}$ the
step stops shrinking and stays at $2^{-9}$, so anything under $2^{-10}$ becomes 0.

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
## 2. Scaling

> **Predict.** Gradients are often around $10^{-5}$. What is left of them in E4M3?
"""

# %%
gradient = 1e-5 * torch.randn(1000)
print(f"{(gradient.to(torch.float8_e4m3fn).float() == 0).sum()} of 1000 became zero")

# %% [markdown]
r"""
So, as in lab 06, we divide by a scale first. The product of two scaled matrices is simply multiplied by both scales afterwards.

### Exercise: one scale for the tensor

Choose the scale that puts the largest absolute value at 448. Return the rounded values and the scale, so that `values * scale` is
close to `x`. A tensor of zeros must stay zeros. This is the usual recipe on Ada and Hopper cards, such as the H100.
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
### Exercise: MXFP8

One outlier sets that scale for the whole tensor. **MXFP8**, which Blackwell cards compute directly, gives every 32 neighbouring values
a scale of their own. To keep those small, each is a power of two stored in one byte, a format called **E8M0**. For each block,

$$e = \lfloor \log_2 (\text{largest absolute value}) \rfloor - 8, \qquad \text{values} = \text{round}_\text{E4M3}(x / 2^e).$$

The 8 is there because E4M3's top power of two is $2^8$. Keep $e$ at -127 or above, so a block of zeros gets -127. Take the logarithm in
`double`: in fp32, that of a value just under a power of two rounds up. Return the values, `[blocks, 32]`, and the
exponents, `[blocks]`. The check demands every bit that the torchao library gives.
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
> **Predict.** One value in 32,768 grows and grows. When does each method start to damage the others?
"""

# %%
from torchao.prototype.mx_formats.mx_tensor import MXTensor

ordinary = torch.randn(1024, 32, generator=torch.Generator().manual_seed(0))
outliers, errors = [10.0**k for k in range(1, 8)], {"one scale for the tensor": [], "MXFP8": []}
for outlier in outliers:
    x = ordinary.clone()
    x[0, 0] = outlier
    scale = x.abs().max() / 448
    restored = [(x / scale).to(torch.float8_e4m3fn).float() * scale, MXTensor.to_mx(x, torch.float8_e4m3fn, 32).dequantize()]
    for curve, values in zip(errors.values(), restored, strict=True):
        curve.append(100 * ((values - x).flatten()[1:].norm() / x.flatten()[1:].norm()).item())

plots.lines(errors, x=outliers, log="xy", title="What one outlier does to all the other values", xlabel="the outlier", ylabel="error, %")

# %% [markdown]
r"""
FP8 has an exponent of its own, so unlike NF4 it shrugs off an outlier of ten thousand times the rest. Beyond that, one scale flushes
more and more of the others to zero, while MXFP8 loses just one block.

## 3. Grouped GEMM

**GEMM** is the trade's word for a matrix product. Lab 07's loop starts two small ones for each expert, and a GPU spends much of that time
waiting to be told what to do. A **grouped GEMM** does all the experts in one call. It takes the rows sorted by expert, and where each
expert's rows end:
"""

# %%
rows, stacked, counts = torch.randn(10, 16), torch.randn(3, 16, 8), [3, 0, 7]
grouped = F.grouped_mm(rows, stacked, offs=torch.tensor(counts).cumsum(0).int())
torch.allclose(grouped, torch.cat([part @ weight for part, weight in zip(rows.split(counts), stacked, strict=True)]), atol=1e-5)

# %% [markdown]
r"""
In backward, the weight's gradient sums over *tokens*, so there MXFP8's blocks of 32 run along the tokens. A block must not straddle two
experts. Each expert's rows are therefore padded with zeros to a multiple of 32, and to 256 for TE's fastest kernel.

```text
counts 3, 0, 5 and an alignment of 4:    a a a . | b b b b b . . .      places 0 1 2 4 5 6 7 8, sizes 4 0 8
```

### Exercise: the aligned layout

`counts` is a tensor of each expert's rows. Return the place of each row in the padded buffer, and each expert's padded size.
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
## 4. The ladder

NVIDIA's Mixtral tutorial speeds a run up in stages. Each **rung** of that ladder is a choice of `--experts` and `--precision` in
`labkit.expert_sft`. The last is a **fused MLP**: both products and the activation between them in as few kernels as possible. Here is what this machine can run. `loop` with `mxfp8` needs no TE: torchao *emulates* it, by rounding as the hardware
would and then multiplying as usual.
"""

# %%
RANKS = 1 if lab.gpus == 1 else 2
configs.write("configs/lab09", processes=RANKS, device=lab.device)
card, installed = kernel_support.this_machine() if lab.gpus else (None, False)
unquantized = "bf16" if lab.gpus else "fp32"

ladder = [(experts, unquantized if precision == "bf16" else precision) for experts, precision in kernel_support.LADDER] + [("loop", "mxfp8")]
reasons = {rung: kernel_support.why_not(*rung, card, installed) for rung in ladder}
for (experts, precision), reason in reasons.items():
    print(f"--experts {experts:<10} --precision {precision:<5}  {'no: ' + reason.partition(': use')[0] if reason else 'yes'}")

possible = [f"{experts}:{precision}" for (experts, precision), reason in reasons.items() if not reason]
RUNS = f"runs/lab09-{uuid.uuid4().hex[:6]}"
os.environ.update(RUNS=RUNS, RUNGS=" ".join(possible), RANKS=str(RANKS))

# %% language="bash"
# set -e -o pipefail
# for RUNG in $RUNGS; do
#     EXPERTS=${RUNG%:*}
#     accelerate launch --config_file configs/lab09/ddp.yaml -m labkit.expert_sft --model tiny-mixtral \
#         --experts $EXPERTS --precision ${RUNG#*:} --ep-size $([ $EXPERTS = hf ] && echo 1 || echo $RANKS) \
#         --batch 8 --max-steps 40 --warmup-steps 5 --output-dir "$RUNS/$RUNG" | grep 'DP '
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
The curves differ, so the rounding is real, and they stay together, so it is tolerable. Only the *products* are in 8 bits. The weights and
the optimizer stay wide, so FP8 saves time and not model states. Emulation is extra work, and says nothing of the hardware's speed.

## 5. Read a benchmark

These figures are **NVIDIA's, not ours**: Mixtral-8x7B on eight B300 cards, with EP 2 and DP 4, 8,192 tokens and a global batch of 48
([TransformerEngine](https://github.com/NVIDIA/TransformerEngine), `docs/examples/te_mixtral`).

> **Predict.** The last rung is 4.56 times as fast as the first. How much of that is FP8?
"""

# %%
published = pd.Series({"Hugging Face, bf16": 2472, "expert parallel, loop": 747, "grouped GEMM": 635, "fused MLP, MXFP8": 542})
display(plots.bars(published.to_dict(), title="Published by NVIDIA: not measured here", xlabel="median milliseconds a step", digits=0))
pd.DataFrame({"against the first": published.iloc[0] / published, "against the rung before": published.shift() / published}).round(2).iloc[1:]

# %% [markdown]
r"""
The baseline is *one process* with its layers spread over the eight cards, so the cards mostly take turns. The first rung, worth 3.3 times,
is putting them all to work, which any real parallelism would do. The kernels together give 1.38, and the rung with MXFP8 gives 1.17.

That is a good gain on a large bill. But ask these of any speed-up:

1. What is the baseline, and would anyone run that?
2. Does each rung change one thing? The last one here changes both the precision and the kernel.
3. Is the work the same: the same global batch, and distinct tokens (lab 08)?
4. Is there a loss curve beside the times?

## On GPUs

FP8 needs an Ada, Hopper or later card, and MXFP8 a data-centre Blackwell. Install labkit's `gpu` extra, and the table above will show more
rungs. A tiny model cannot keep a GPU busy, so for times that mean something run `labkit bench --gpu`, or this, with each rung's flags added:
"""

# %%
lab.at_scale("cluster", "Mixtral-8x7B", gpus=8, gpu="B300", ep_size=2, precision="bf16", optimizer="adamw-fused", seq_len=8192)

# %% language="bash"
# eval "$LAUNCH"

# %% [markdown]
r"""
labkit's own calls to TE have been checked against its source, but have not yet run on a GPU. Before you trust them, run
`pytest tests/test_transformer_engine.py`, which compares each kernel with plain PyTorch.

## Remember

- E4M3 has 8 steps for each power of two, and little range, so it always needs a scale.
- MXFP8 gives each 32 values a power-of-two scale, and so confines an outlier.
- Grouped GEMM wants rows sorted by expert and padded to the block.
- A speed-up is a ratio. Look at what is underneath it.

## Read more

- Micikevicius et al., [FP8 Formats for Deep Learning](https://arxiv.org/abs/2209.05433), 2022.
- Rouhani et al., [Microscaling Data Formats for Deep Learning](https://arxiv.org/abs/2310.10537), 2023.

Next: [Lab 10 · Debugging clinic](10_debugging_clinic.ipynb).
"""
