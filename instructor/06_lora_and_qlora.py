# %% [markdown]
r"""
# Lab 06 · LoRA and QLoRA

**Must every weight train? And must a weight that does not train take 16 bits?**

Sharding spreads 16 bytes a parameter over more GPUs. This lab gets rid of them: LoRA brings them down to 2, and QLoRA to
about a half. You will build both, match the real libraries, and see what they cost in quality.

*You need:* labs 03 and 05. *It takes:* 2 hours, 3 minutes of them computing.
"""

# %% tags=["parameters"]
TIER = "cpu"

# %% tags=["setup"]
import os
import uuid

import pandas as pd
import torch
from torch import nn

import labkit
from labkit import configs, plots

lab = labkit.start(TIER)

# %% [markdown]
r"""
## 1. LoRA

Of a parameter's 16 bytes, 14 exist only because it trains. So freeze the weight $W$, and learn a correction to it. If the
correction were as large as $W$ we would gain nothing. **LoRA** (low-rank adaptation) makes it the product of two thin matrices:

$$y = Wx + \frac{\alpha}{r}\, B A x \qquad A: [r, \text{inputs}] \qquad B: [\text{outputs}, r]$$

$A$ and $B$ are the **adapter**. Their width $r$ is its **LoRA rank**, which has nothing to do with a process's rank. The
constant $\alpha$ sets how loudly the adapter speaks.

> **Predict.** $W$ is 4096 × 4096, and $r = 16$. What share of $W$'s parameters does the adapter have?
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
### Exercise: a LoRA layer

Wrap the `nn.Linear` called `base`. Freeze it, and add the parameters `self.A` and `self.B`. Before any training, your layer must
give exactly what `base` gives, and yet be able to learn: start `B` at zero and `A` at small random values. The check compares
you with PEFT, Hugging Face's library.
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

# %% [markdown]
r"""
### Exercise: merge

After training, the adapter can be folded into the weight, and then costs nothing to run. Return the one weight that does what
`weight`, `A` and `B` do together. Leave `weight` as it is.
"""


# %% nbgrader={"solution": true, "grade_id": "merged_weight"}
def merged_weight(weight, A, B, alpha):
    ### BEGIN SOLUTION
    return weight + alpha / len(A) * B @ A
    ### END SOLUTION


# %%
labkit.check("merged_weight", merged_weight)

# %% [markdown]
r"""
## 2. Four bits a weight

Nearly all that is left is the frozen model. It never takes a small update, so it needs little precision. To **quantize** a
weight is to replace it with the number of the nearest of a few **levels**. Four bits can number 16 levels. Where should they lie?

Trained weights follow a bell curve, so evenly spaced levels waste most of themselves on the tails. **NF4** (4-bit NormalFloat)
spaces them so that each is used about equally often, and makes one of them exactly 0.
"""

# %% tags=["setup"]
shares = torch.cat([torch.linspace(0.0322917, 0.5, 8), torch.linspace(0.5, 0.9677083, 9)[1:]])  # of the bell curve's area
NF4 = torch.special.ndtri(shares) / torch.special.ndtri(shares[-1])


def nearest(values, levels):
    """The index of the level that is closest to each value."""
    return (values[..., None] - levels).abs().argmin(dim=-1)


# %% [markdown]
r"""
The levels run from -1 to 1, so the weights are first divided by a **scale**: their largest absolute value.

> **Predict.** One weight in a million is 100 times larger than the rest. What happens if they all share one scale?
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
With one scale, the outlier pushes every other weight to 0. So the weights are cut into **blocks** of 64, each with its own scale,
and an outlier spoils only its own block.

### Exercise: quantize

Return the codes, `[blocks, block]`, and the scales, `[blocks]`. A block may be all zeros, and then its codes should stand for 0.
The check compares you with the bitsandbytes library.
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

# %% [markdown]
r"""
### Exercise: and back

No arithmetic is done in 4 bits. Each time that a layer runs, its weight is turned back into numbers, used, and dropped. That is
why QLoRA is *slower* than LoRA. Return the weight, in the given shape.
"""


# %% nbgrader={"solution": true, "grade_id": "dequantize_nf4"}
def dequantize_nf4(codes, scales, shape):
    ### BEGIN SOLUTION
    return (NF4[codes] * scales[:, None]).view(shape)
    ### END SOLUTION


# %%
labkit.check("dequantize_nf4", dequantize_nf4)

# %% [markdown]
r"""
### Exercise: quantize the scales too

An fp32 scale for every 64 weights adds half a bit to each. **Double quantization** stores the scales in 8 bits, by the same
method, in blocks of 256 and with the 256 `levels` that you are given. Scales are all positive, which would waste the negative
levels, so subtract their mean first.

Return the codes, the scales of those, and the mean.
"""


# %% nbgrader={"solution": true, "grade_id": "double_quantize"}
def double_quantize(scales, levels):
    ### BEGIN SOLUTION
    mean = scales.mean()
    return *quantize_nf4(scales - mean, levels, block=256), mean
    ### END SOLUTION


# %%
labkit.check("double_quantize", double_quantize)

# %% [markdown]
r"""
That makes $4 + 8/64 + 32/(64 \cdot 256) = 4.127$ bits a weight. Here is what bitsandbytes really holds:
"""

# %%
import bitsandbytes as bnb

packed, state = bnb.functional.quantize_4bit(weights, blocksize=64, quant_type="nf4", compress_statistics=True)
held = {"codes, two to a byte": packed, "8-bit scales": state.absmax, "their fp32 scales": state.state2.absmax}
bits = pd.Series({name: 8 * tensor.nbytes / weights.numel() for name, tensor in held.items()})
print(f"{bits.round(3).to_string()}\n{bits.sum():.3f} bits a weight")

# %% [markdown]
r"""
## 3. Full, LoRA and QLoRA

**QLoRA** is LoRA on an NF4 base. We now teach SmolLM2 the order slips of lab 00 in all three ways, each on two ranks under FSDP2.
Adapters start from nothing, so they take a higher learning rate than full fine-tuning does.
"""

# %%
MODEL = labkit.pretrained_or_tiny()
configs.write("configs/lab06", processes=2, device=lab.device_for(2), reshard=False)
RUNS = f"runs/lab06-{uuid.uuid4().hex[:6]}"
os.environ.update(MODEL=MODEL, RUNS=RUNS)

# %% language="bash"
# set -e -o pipefail
# export MALLOC_MMAP_THRESHOLD_=1000000  # Linux: hand freed memory back at once, so that the peaks mean something
# train() {
#     accelerate launch --config_file configs/lab06/fsdp2.yaml -m labkit.sft --model "$MODEL" \
#         --variant $1 --learning-rate $2 --batch 2 --max-steps 6 --output-dir "$RUNS/$1" |
#         grep --line-buffered -E 'training|step (1|3|6)/'
# }
# train full 2e-4
# train lora 2e-3
# train qlora 2e-3

# %%
reports = {variant: labkit.read_report(f"{RUNS}/{variant}") for variant in ["full", "lora", "qlora"]}
display(plots.lines({variant: report["losses"] for variant, report in reports.items()}, title="Three ways to learn", ylabel="loss"))


def summary(variant, report):
    marks = labkit.ask(f"{RUNS}/{variant}/final", labkit.held_out_examples(16), device=lab.device).right
    return {
        "held-out slips right": f"{marks.sum()} of {len(marks)}",
        "trained parameters": f"{report['trainable_params']:,}",
        "weights on a rank (MB)": f"{report['ranks'][0]['local_bytes'] / 1e6:,.1f}",
        "peak on a rank (MB)": f"{report['ranks'][0]['peak_bytes'] / 1e6:,.0f}",
        **{f"{kind} in a step (MB)": f"{size / 1e6:,.1f}" for kind, size in (report["collective_bytes"] or {}).items() if size > 10_000},
        "saved (MB)": f"{sum(size for file, size in report['checkpoints']['final'].items() if 'safetensors' in file) / 1e6:,.1f}",
    }


pd.DataFrame({variant: summary(variant, report) for variant, report in reports.items()})

# %% [markdown]
r"""
Six steps and sixteen orders are too few to rank the methods: a slip or two is noise. (Offline, the tiny model's frozen weights
are random, and six steps teach it no slips at all.) The sizes are exact, though:

- Only trained parameters have gradients, so LoRA's reduce-scatter is small. But FSDP still gathers the *frozen* weights for every
  pass. If the base fits on one card, plain DDP sends far less.
- QLoRA shrinks the base by less than you might expect, because the embedding is not quantized.
- An adapter is a small file, and is useless without its base.

## 4. The storage trap

Two 4-bit codes fill a byte, so bitsandbytes stores them as `uint8` by default. But FSDP was built for floating-point weights.
The older FSDP1 at least says so:
"""


# %%
def fsdp1_with_bytes(rank, world_size):
    from torch.distributed.fsdp import FullyShardedDataParallel

    layer = nn.Module()
    layer.packed = nn.Parameter(torch.zeros(32, 1, dtype=torch.uint8), requires_grad=False)
    FullyShardedDataParallel(layer, device_id=torch.device("cpu"))


try:
    labkit.spawn(fsdp1_with_bytes)
except labkit.RankError as refusal:
    print(str(refusal).splitlines()[0])

# %% [markdown]
r"""
> **Predict.** What does FSDP2 do? We try it on the tiny model.
"""

# %% language="bash"
# set -o pipefail
# accelerate launch --config_file configs/lab06/fsdp2.yaml -m labkit.sft \
#     --variant qlora --quant-storage uint8 --max-steps 3 --output-dir "$RUNS/uint8" | grep '^step'

# %% [markdown]
r"""
It trains, and the loss falls. Now count what each rank holds, as in lab 05.
"""

# %%
shares_held = {}
for report in [reports["qlora"], labkit.read_report(f"{RUNS}/uint8")]:
    for rank in report["ranks"]:
        name = f"stored as {report['quantization']['storage']}, rank {rank['rank']}"
        shares_held[name] = 100 * rank["local_quantized_params"] / report["quantization"]["quantized_params"]
plots.bars(shares_held, title="The share of the quantized weights on each rank", xlabel="%", digits=0)

# %% [markdown]
r"""
accelerate left the base out of the sharding, with one warning among many. You would learn of it when a model that should fit runs
out of memory. The cure is a disguise: keep the same bytes in a tensor that *claims* to be of the other weights' type
(`bnb_4bit_quant_storage`). FSDP only moves them, so it never finds out. `labkit.sft` does that by default.

## On GPUs

With both halves together, two gaming cards can train a model of 32 billion parameters.
"""

# %%
lab.at_scale("gpu", "Qwen3-32B", gpus=2, gpu="24GB", strategy="fsdp2", method="qlora")

# %% language="bash"
# eval "$LAUNCH"

# %% [markdown]
r"""
## Remember

- LoRA removes the gradients and optimizer state of the frozen weights. It does not remove activations, or most of the compute.
- NF4 is 16 levels, a scale for each 64 weights, and quantized scales: 4.127 bits.
- Merge an adapter into a 16-bit base. Merging into NF4 rounds the sum to 4 bits again.
- Quantized weights shard only when they are stored in the training type. Count, and be sure.

## Read more

- Hu et al., [LoRA: Low-Rank Adaptation of Large Language Models](https://arxiv.org/abs/2106.09685), 2021.
- Dettmers et al., [QLoRA: Efficient Finetuning of Quantized LLMs](https://arxiv.org/abs/2305.14314), 2023.
- Biderman et al., [LoRA Learns Less and Forgets Less](https://arxiv.org/abs/2405.09673), 2024.

Next: [Lab 07 · Mixture of experts](07_mixture_of_experts.ipynb).
"""
