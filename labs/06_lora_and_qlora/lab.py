# %% [markdown]
r"""
# Lab 06 · LoRA and QLoRA

**Must every weight train? And must a weight that does not train take 16 bits?**

Sharding spreads 16 bytes a parameter over more GPUs, and you still pay for all of them. This lab gets rid of those bytes: LoRA brings them down to 2, and QLoRA to
about half a byte. You will build both, match the real libraries, and then write the kind of script that most fine-tuning is done with.

*You need:* labs 03 and 05. *It takes:* 4 hours, 3 minutes of them computing.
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

Of a parameter's 16 bytes, 14 exist only because it trains. Yet fine-tuning teaches a model little, next to all that it knows already. Does the change really need as many numbers as the model has?

Let us look at one. We teach SmolLM2 the order slips of lab 00 again, this time with every weight free to move. One process is enough, and on a CPU all of this is in fp32. The trainer's `--variant` is the planner's `method`.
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
Any matrix can be written as a sum of simple ones, each a column times a row. The number that it takes is the matrix's **rank**, which has nothing to do with a process's rank. The *singular value decomposition*
finds those pieces, largest first. So we can ask how much of a matrix its first $r$ pieces explain.

> **Predict.** We take one MLP matrix, with 576 pieces. How much of the *weight* will 16 of them explain? And how much of the *change* that training made to it?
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
There is a reason for that. For $y = Wx$, one token's gradient of $W$ is exactly a column times a row: the error at the output, times the input. The tokens of one narrow task have similar inputs and need similar
corrections, so their gradients pile up in a few directions.
"""

# %% [markdown]
r"""
## 2. LoRA

If the change is going to be of low rank anyway, we can store it that way from the start. **LoRA** (low-rank adaptation) freezes $W$, and learns the change as a product of two thin matrices.

![The input goes through a large frozen square matrix W. It also goes through a thin matrix A to only 16 values, and through a thin matrix B back to full width. That result is scaled and added.](figures/lora.png)

$$y = Wx + \frac{\alpha}{r}\, B (A x) \qquad A: [r, \text{inputs}] \qquad B: [\text{outputs}, r]$$

$A$ and $B$ are the **adapter**, and $r$ is its **LoRA rank**. The constant $\alpha$ sets how strongly it acts. $B$ starts at zero, so training begins from exactly the model that you had. $A$ must not, because each
of the two gets its gradient through the other.

> **Predict.** In the picture, what share of $W$'s parameters does the adapter have?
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

Wrap the `nn.Linear` called `base`. Freeze it, and add the two matrices as the parameters `self.A` and `self.B`. Before any training, your layer must give exactly what `base` gives, and yet be able to learn.

Frozen does not mean cut off: adapters in earlier layers need the gradient to pass *through* this one. And never make a tensor as large as the weight, or the saving is gone. The check compares
you with PEFT, Hugging Face's library of adapters.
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
Because the gradient must still pass through every layer, LoRA saves less time than you might hope. Of the 6 operations for each parameter and token, only the 2 for the weight's gradient go away. The activations mostly stay too.

**Which rank?** It limits how much the adapter can learn. A format, a tone or one narrow task needs very little, and 8 or 16 is the usual start. A new language or a large body of code needs far more, and there
even 256 can fall short of full fine-tuning. So start at 16, and train once more at 64: if the held-out loss is no better, the rank was not the limit. Three habits matter more than the rank:

- Adapt **every** linear layer, the MLP's too. That beats a higher rank on attention alone.
- Use a learning rate about ten times that of full fine-tuning.
- When you compare ranks, know what $\alpha / r$ is doing. A common choice is $\alpha = 2r$, which keeps it at 2.
"""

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
## 3. Four bits a weight

Nearly all that is left is the frozen model. It never takes a small update, so it needs little precision.

To **quantize** is to round onto a short list of allowed values, the **levels**, and to store only *which* of them you chose. With the levels -1, -0.3, 0.3 and 1, the weight 0.4 is rounded to 0.3. That is level
number 2, counting from 0, so we store the **code** 2, in two bits. Four bits can tell 16 levels apart. Where should they lie?

![A bell curve of weights, cut into 16 stripes. NF4's levels under it lie close together in the middle and far apart at the ends. Evenly spaced levels are shown below them.](figures/nf4.png)

Trained weights follow a bell curve, so evenly spaced levels spend too many of themselves on the tails. **NF4** (4-bit NormalFloat) takes its levels at equal steps of the bell curve's *area*, so they
crowd together where the weights do. One level must be exactly 0, which leaves seven for one side and eight, with slightly smaller steps, for the other. The curve has no ends, so the outermost
levels leave about 3% of the area beyond them. (Even levels that include 0 can use only 15 of the codes.)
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

> **Predict.** The levels stand at nearly equal steps of area. Is each of the 16 then used about equally often?
"""

# %%
blocks = weights[64:].view(-1, 64)
used = nearest(blocks / blocks.abs().amax(dim=1, keepdim=True), NF4).flatten().bincount() * 100 / blocks.numel()
print(f"from {used.min():.1f}% to {used.max():.1f}%, where equal use would be {100 / 16:.2f}%")
plots.lines({"used": used}, x=NF4, dots=["used"], title="How often each level is used", xlabel="level", ylabel="% of the weights")

# %% [markdown]
r"""
No. The levels were laid out for a bell curve that fills the range. But a block is divided by its *largest* weight, which pushes the others towards the middle. NF4 is a good guess, and not the best that 16 levels can do.
"""

# %% [markdown]
r"""
### Exercise: quantize

Return the codes, as whole numbers in `[blocks, block]`, and the scales, `[blocks]`. Use the `levels` and the `block` that you are given: a later exercise will pass others. A block may be all zeros.
Then its codes must be that of the level 0, and its scale may be any finite number. The check compares you with the bitsandbytes library.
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
why QLoRA is *slower* than LoRA. Return the weight that these NF4 `codes` and `scales` stand for, in the given `shape`.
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
The scales are not free. An fp32 scale for every 64 weights adds 32 / 64 = half a bit to each, which is 4 GB in a model of 65 billion. But the scales are themselves just a long list of numbers, and you know how
to shrink one of those. That is **double quantization**.

![Blocks of 64 four-bit weights each have an 8-bit scale. Every 256 of those scales share one fp32 scale.](figures/double.png)
"""

# %% [markdown]
r"""
### Exercise: quantize the scales too

`scales` is 1-D, and 256 divides its length. `levels` holds 256 values from -1 to 1, so that a code takes 8 bits. All scales are positive, which would leave the negative levels unused. So first subtract the mean of
*all* the scales. Then quantize what is left exactly as you did the weights, but onto these `levels` and in blocks of 256.

Return three things: the codes, `[blocks, 256]`; each of those blocks' own scale, `[blocks]`; and the mean.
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

**QLoRA** is LoRA on an NF4 base. The adapter is not quantized, and it trains on top of the rounded weights, so it can even learn to make up for some of their error. We repeat the run of section 1 in both ways.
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
Ten steps and sixteen orders are too few to rank the methods: a slip or two is noise. (Offline, the tiny model's frozen weights
are random, and ten steps teach it no slips at all.) The sizes are exact, though:

- These runs are in **fp32**, which is faster on a CPU, so an unquantized weight takes 4 bytes here. On a GPU the frozen ones would take 2.
- QLoRA shrinks the base by less than eight times, because the embedding is not quantized. In a small model that is a large part.
- An adapter is a small file, and is useless without its base.

LoRA also changes the traffic. Only trained parameters have gradients, so DDP has almost nothing to send. FSDP must still gather the *frozen* weights for every pass:
"""

# %%
ways = [("full", "ddp"), ("lora", "ddp"), ("lora", "fsdp2")]
sent = {f"{method}, {strategy}": labkit.plan("Qwen3-8B", gpus=8, method=method, strategy=strategy).traffic_bytes / 1e9 for method, strategy in ways}
plots.bars(sent, title="Qwen3-8B on eight GPUs, by the planner", xlabel="GB that each GPU sends in a step")

# %% [markdown]
r"""
So if the base fits on one card, use DDP. Shard an adapter's base only when you must.
"""

# %% [markdown]
r"""
## 5. Two traps in sharding a quantized model

Sometimes you must: even in NF4, a model of 70 billion parameters takes 40 GB. In transformers you ask for NF4 as you load a model, and each linear layer is quantized as it arrives.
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
These are the same bytes, under two types. Two codes fill a byte, so `uint8` is the natural type, and the default. bitsandbytes keeps the codes in its own class of parameter, `Params4bit`, which also carries their scales in the attribute `quant_state`.

> **Predict.** We hand each version to accelerate's FSDP2, on two ranks. What share of a quantized weight does rank 0 hold?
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
That is **the first trap**. accelerate leaves a `Params4bit` of `uint8` out of the sharding, so every rank holds the whole base. It prints the warning above, which is easy to miss in a long log, and the run trains as usual. You would find out when a model that should fit runs out of memory.

The usual advice, which that warning gives too, is to store the codes in a floating-point type. As you saw, they are then sharded. But that is **the second trap**, and it is worse, because it changes the model.

A float's bits are a sign, an **exponent** that picks a power of two, and a **mantissa** that holds the digits. If the exponent's bits are all ones and the mantissa is not zero, the float is a **NaN** ("not a number"). So many bit patterns are NaNs: 254 in bf16, 2,046 in fp16,
and millions in fp32. Codes are arbitrary bits, so some groups of codes read as a NaN.

Before each all-gather, FSDP2 copies its shards into a buffer. On a CPU that copy keeps every bit. On a GPU, the copy writes every NaN as the same pattern, which is `0x7FFF` for a 16-bit float ([seen on a card](https://github.com/bitsandbytes-foundation/bitsandbytes/issues/1945)).
Each hexadecimal digit is one code, and the low byte is stored first: `FF`, then `7F`. So that float now holds the codes 15, 15, 7 and 15, whichever four it held before. One process and DDP are safe, because they make no such copy.

![Four 4-bit codes fill two bytes. Stored as two uint8 values, they come through the copy unchanged. Stored as one bfloat16 value, they read as a NaN, and the GPU's copy replaces them with other codes.](figures/storage.png)

We can imitate that copy here, on the codes of `weights`, which bitsandbytes quantized at the end of section 3.

> **Predict.** bf16 has 8 exponent bits, and fp16 has 5. In which type do more of the codes read as a NaN?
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
fp16 suffers more, because five bits are all ones far more often than eight are. The damage is large for so few NaNs, because three of the four new codes are 15, the largest level. fp16 is the type that older cards such as the T4 train in. Nothing fails: the run
trains an adapter for a damaged base, and you later load that adapter on the undamaged one. No test on a CPU shows the fault, unless it imitates the GPU as we did.

**The way past both traps is to keep the codes as `uint8`, in a plain `nn.Parameter`.** Integers have no NaN, so the copy is exact. accelerate leaves only a `Params4bit` out of the sharding, and FSDP2 can shard frozen integers from PyTorch 2.13 on. (With an older PyTorch, the next cell does nothing, and the script below needs an upgrade.) A plain parameter cannot carry
the scales, so we keep them on the layer. bitsandbytes looks for them there when its weight has none.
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
In a script, make the codes plain *after* the adapters are on the model, because PEFT reads attributes of the `Params4bit`. Do it *before* FSDP2 shards the model.

DeepSpeed's ZeRO-3 and the older FSDP1 are different. They shard only floats, and their copies keep every bit. With those two, set `bnb_4bit_quant_storage` to the type of the other weights, and do not call `make_codes_plain`.
"""

# %% [markdown]
r"""
## 6. The script that most people run

You have written training loops by hand. For supervised fine-tuning, TRL's `SFTTrainer` has one ready, with all that you had to think of: the sampler, averaging the loss over the tokens of all ranks, clipping and checkpoints. It also tokenizes
the data. Here is one row of `task/chats.jsonl`. Given a `prompt` and a `completion`, it puts the loss on the completion alone.
"""

# %% language="bash"
# head -n 1 task/chats.jsonl

# %% [markdown]
r"""
The pieces go together like this:

```python
config = trl.SFTConfig(output_dir=..., max_steps=..., per_device_train_batch_size=..., learning_rate=..., logging_steps=10)
adapter = peft.LoraConfig(r=..., lora_alpha=..., target_modules="all-linear", task_type="CAUSAL_LM")
data = datasets.load_dataset("json", data_files=..., split="train")

trainer = trl.SFTTrainer(model, config, train_dataset=data, peft_config=adapter)  # puts the adapters on the model
trainer.train()  # shards the model, and then trains it
trainer.save_model(...)  # on every rank: it gathers the shards, and then rank 0 writes
trainer.accelerator.end_training()  # the barrier, and the end of the process group
```

Make the `SFTConfig` first, because that starts the process group. The trainer sets the seed before it makes the adapter, so every rank starts from the same random values. Leave `device_map` out of `from_pretrained`: a quantized model then goes to each rank's own GPU, if there is one. Pass `use_kernels=False`, as in lab 02, so that no kernels are downloaded. Under `accelerate launch`, the config file chooses DDP or FSDP2.

These libraries expect GPUs, and on CPU ranks they go wrong *silently*. Without `use_cpu=True`, each rank trains a model of its own. And accelerate runs DDP where the file says FSDP, because it offers FSDP only to GPUs. The lines below tell accelerate that the CPU ranks are GPUs. The last line stops PyTorch from choosing a Mac's GPU. Put them right after the `SFTConfig`.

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

```sh
accelerate launch --config_file FILE train_qlora.py --model FOLDER --data chats.jsonl --out FOLDER --steps 30 --batch 4 --lr 2e-3 --rank 8
```

- The base is in NF4 with double quantization. It is loaded and computes in bf16 on GPUs, and in fp32 on CPUs. `SFTConfig` sets `bf16=True` by default, so turn that off on a CPU.
- Every linear layer but the head has an adapter of rank `--rank`, with $\alpha$ twice that and no dropout. Only completions carry loss.
- One process, DDP and FSDP2 all train the same adapter, if their global batch is the same.
- Under FSDP2 the quantized weights are sharded, and every code is unchanged after the all-gather. The check rewrites NaNs as a GPU does.
- At the end, `--out` holds the adapter, for PEFT to load.

`--batch` is the batch size on each rank. `--lr` is the learning rate of the first step, and the trainer's default schedule then lowers it. The model on disk may be in any type. Ours has about 50 lines.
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
trainer.accelerator.end_training()
### END SOLUTION

# %%
labkit.check("qlora_script", "train_qlora.py")

# %% [markdown]
r"""
One last trap waits in the config. With `SHARDED_STATE_DICT`, which suits checkpoints, `save_model` writes no weights, and does not say so. An adapter is small, so we pass `--fsdp_state_dict_type FULL_STATE_DICT`, which overrides the config file.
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

Give your script a Hub id for `--model`, and it trains a real one. One thing to watch: on a GPU, TRL casts QLoRA's adapters to bf16, and they stay so under DDP. At LoRA's high learning rates most updates survive that, but at a low one, small updates are rounded away, as in lab 03. Once the trainer is made, you can cast them back with `p.data = p.data.float()`, as `labkit.sft` does.

The other thing is **loading**, which can need more than any step does. Your script puts the *whole* quantized model on each card, and on rank 0 accelerate keeps all of it until the last shard has been sent. For Qwen3-32B on two cards
that is 19 GB, and 10 more for the shards: too much for 24 GB, although training would fit with room to spare. `labkit.sft` quantizes on rank 0, a matrix at a time, keeps the codes in the host's memory, and sends each rank its shard, as
in lab 05. Its `parallel/sharded_loading.py` shows how.

Loaded that way, two gaming cards can train a model of 32 billion parameters.
"""

# %%
lab.at_scale("gpu", "Qwen3-32B", gpus=2, gpu="24GB", strategy="fsdp2", method="qlora")

# %% language="bash"
# eval "$LAUNCH"

# %% [markdown]
r"""
## Review

Answer in a few sentences, or with a short calculation. Double-click the cell below each question to write in it.

**1.** Why does LoRA start one of its matrices at zero, and why not both?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_both_zero"}
r"""
### BEGIN SOLUTION
With $B = 0$ the product is zero, so training starts from the pretrained model and not from a randomly damaged one. But $A$'s gradient is made from $B$, and $B$'s from $Ax$. With both at zero, both gradients are zero for ever. With only $B$ at zero, $B$ moves in the first step and $A$ from the second.
### END SOLUTION
"""

# %% [markdown]
r"""
**2.** A layer of Qwen3-8B has the matrices [4096, 4096] twice, [1024, 4096] twice, and [12288, 4096] or its transpose three times. There are 36 layers. How many parameters do adapters of rank 16 on all of them have, and how much model state do they take?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_lora_size"}
r"""
### BEGIN SOLUTION
An adapter has $r$ × (inputs + outputs). The sums are 2 × 8,192 + 2 × 5,120 + 3 × 16,384 = 75,776, so a layer has 1.21 million, and the model 43.6 million: half a percent. At 16 bytes each that is 0.7 GB, beside 16.4 GB for the frozen model in bf16.
### END SOLUTION
"""

# %% [markdown]
r"""
**3.** A LoRA run of rank 16 runs out of memory on sequences of 32,000 tokens. A colleague lowers the rank to 4. Will that help? What would?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_lora_oom"}
r"""
### BEGIN SOLUTION
Hardly. The adapters are well under 1 GB, and at that length the peak is activations and logits. LoRA does not remove those, because the gradient must still pass through every layer. Use activation checkpointing, a fused loss and a smaller batch. QLoRA would free most of the base's memory for them.
### END SOLUTION
"""

# %% [markdown]
r"""
**4.** After QLoRA, you merge the adapter into the NF4 base, and quantize the sum to NF4 again. Most of what it had learned is gone. Why, and what should you do?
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

- LoRA removes the gradients and optimizer state of the frozen weights. It does not remove activations, or most of the compute.
- Adapt every linear layer, start at rank 16, and raise the rank only if that helps.
- NF4 is 16 levels, a scale for each 64 weights, and quantized scales: 4.127 bits.
- Under FSDP2, keep 4-bit codes as `uint8` in plain parameters. In bitsandbytes' own `uint8` parameters, they stay whole on every rank. If they are stored as floats, FSDP2's copy on a GPU changes some codes.

## Read more

- Hu et al., [LoRA: Low-Rank Adaptation of Large Language Models](https://arxiv.org/abs/2106.09685), 2021.
- Dettmers et al., [QLoRA: Efficient Finetuning of Quantized LLMs](https://arxiv.org/abs/2305.14314), 2023.
- Biderman et al., [LoRA Learns Less and Forgets Less](https://arxiv.org/abs/2405.09673), 2024: where a low rank is not enough.
"""

# %% [markdown]
r"""
## Hand in

Save the notebook, and run `!labkit grade 06_lora_and_qlora.ipynb` in a new cell. It checks the saved file as your instructor
will, on new inputs. Then hand in that one file. You need not hand in your scripts, because the notebook holds them in its `%%writefile` cells.

Next: [Lab 07 · Mixture of experts](07_mixture_of_experts.ipynb).
"""
