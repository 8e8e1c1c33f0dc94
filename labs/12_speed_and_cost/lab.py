# %% [markdown]
r"""
# Lab 12 · Speed and cost

**It fits. How long will it take, and what will it cost?**

Lab 03 told you whether a run fits in memory. Usually a dozen set-ups fit, and the most expensive one costs several times as much as the cheapest. You cannot rent them all to find out which is which.

But the time of a step comes from only three things: the arithmetic, the bytes that a GPU moves inside its own memory, and the bytes that it sends to other GPUs. In this lab you count each of them, and build a formula for the time of a step.
You test the formula on your own machine, and on published runs with up to 512 GPUs. Then you use it to price a job.

*You need:* labs 03 and 04, and lab 06's LoRA. *It takes:* 4 hours of your time. The computer needs 2 minutes. Measured times vary from one run to the next, so no check measures a time.
"""

# %% tags=["parameters"]
TIER = "cpu"

# %% tags=["setup"]
import json
import os
import statistics
import time
import uuid

import pandas as pd
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.flop_counter import FlopCounterMode

import labkit
from labkit import planner, plots
from labkit.planner import CARDS
from labkit.widgets import MemoryPlanner

lab = labkit.start(TIER)

# %% [markdown]
r"""
## 1. Count the arithmetic

A **FLOP** is one floating-point operation, such as an addition or a multiplication. Almost all the FLOPs of a transformer are in its matrix products. Take a linear layer whose weight has the shape
`[outputs, inputs]`. For one token, each weight is multiplied by one input, and the product is added to one sum. So the forward pass takes **2 FLOPs for each weight and each token**.

The backward pass has two more products of the same size. One computes the gradient of the input, which is passed on to the layer before. The other computes the gradient of the weight.

![A linear layer's three matrix products. Forward multiplies the input by the weight. Backward multiplies the output's gradient by the weight to get the input's gradient, and by the input to get the weight's gradient. Each costs 2 FLOPs for each weight and token, and a frozen layer skips the last.](figures/three_products.png)

So training $N$ weights on $T$ tokens takes about $6NT$ FLOPs. From here on, $N$ is the number of weights, and we write $n$ for the world size. The embedding does not count in $N$, because it only looks up a row and multiplies nothing.
The output head does count, even when it is tied to the embedding.

**Attention** makes two more products, which use no weights. Let $s$ be the length of the sequence, and let $q$ be the width of one token's queries over all the heads.

1. The token's queries are multiplied with each of the $s$ keys, which gives the scores. That takes $2qs$ FLOPs.
2. The scores are multiplied with the $s$ values. That takes another $2qs$ FLOPs.
3. In both products, both factors need a gradient. So the backward pass again costs twice as much as the forward pass, and the total is $3 \times 4qs = 12qs$.

With $L$ layers, we get:

$$\text{FLOPs for one token} = 6N + 12\,L\,q\,s$$

In causal attention, half of the scores belong to later tokens, and are *masked*. Good kernels do not compute those. By convention, the formula counts them anyway.

For Qwen3-8B, $N$ is 7.57 billion, $L$ is 36, and $q$ is 4,096. With $s = 4096$, one token takes $45.4 + 7.2 = 52.7$ GFLOPs, where a GFLOP is $10^9$ FLOPs.

PyTorch can count FLOPs too. On the `meta` device, tensors have shapes but no values. So a laptop can go through the real model with 8 billion parameters in a few seconds.

> **Predict.** At what sequence length does attention take as many FLOPs as all the weights together?
"""

# %%
from transformers import AutoConfig, AutoModelForCausalLM


def counted_flops(config, batch, seq_len):
    """Of one forward and backward pass."""
    with torch.device("meta"):
        # Eager attention is written as plain matrix products, which the counter knows.
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), attn_implementation="eager")
        tokens, mask = torch.zeros(batch, seq_len, dtype=torch.long), torch.zeros(batch, 1, seq_len, seq_len)
    with FlopCounterMode(display=False) as counter:
        model(tokens, attention_mask=mask, use_cache=False).logits.sum().backward()
    by_operator = {str(operator): count for operator, count in counter.get_flop_counts()["Global"].items()}
    return {"weights": by_operator["aten.mm"], "attention": by_operator["aten.bmm"]}


qwen = planner.config_of("Qwen3-8B")
print(qwen)
per_token = {}
for seq_len in (512, 4096, 32768):
    per_token[f"{seq_len:,} tokens"] = {part: count / seq_len / 1e9 for part, count in counted_flops(qwen, 1, seq_len).items()}
plots.bars(per_token, title="Qwen3-8B: a token costs more in a longer sequence", xlabel="GFLOPs for one token, forward and backward")

# %% [markdown]
r"""
The two terms are equal when $s = 6N / (12Lq)$, which is about 26,000 tokens. For sequences of up to a few thousand tokens, $6N$ alone is a good estimate.

### Exercise: the FLOPs of a pass

Return the FLOPs of one forward and backward pass over `batch` sequences of `seq_len` tokens each. Use only arithmetic, and be within 0.1%. `config` has the keys that were printed above.
As in lab 03, a layer has the matrices `q_proj`, `k_proj`, `v_proj` and `o_proj`, and an MLP of three matrices. The width of the queries may differ from `hidden_size`. Count the matrix products and attention, and nothing else.

With `trained=False`, all the weights are frozen, as they are under LoRA. The gradient still flows back through every layer. Do not count the adapters, because they are small.
"""


# %% nbgrader={"solution": true, "grade_id": "pass_flops"}
def pass_flops(config, batch, seq_len, trained=True):
    ### BEGIN SOLUTION
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    in_layer = 2 * hidden * (queries + keys) + 3 * hidden * config["intermediate_size"]
    weights = layers * in_layer + hidden * config["vocab_size"]

    for_weights = (6 if trained else 4) * weights
    for_attention = 12 * layers * queries * seq_len
    return batch * seq_len * (for_weights + for_attention)
    ### END SOLUTION


# %%
labkit.check("pass_flops", pass_flops)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Which weights belong in $N$? And for a frozen layer, which of the three products in the picture is not needed? Does freezing change anything in attention, which has no weights?

### Hint 2

Count the weights of one layer as in lab 03, without the norms. Multiply by the number of layers, and add the output head, but not the embedding. Each weight costs 6 FLOPs for each token if it is trained, and 4 if it is frozen.
Add the attention term of the formula, which is the same in both cases. Finally, multiply by the number of tokens in the whole batch.

### Hint 3

Take 1 layer, a hidden size of 4, an MLP width of 8, and a vocabulary of 10. There are 2 query heads and 1 key-value head, each of size 3. So $q$ is 6, and the keys are 3 wide.
The attention matrices have 2 × 4 × (6 + 3) = 72 weights, the MLP has 96, and the head has 40, so $N$ is 208. With $s$ = 5, one token takes 6 × 208 + 12 × 6 × 5 = 1,608 FLOPs, or 1,192 if the weights are frozen.

### Why the answer works

A frozen weight needs no gradient of its own, so one of its three products is left out. Attention's products are between activations, which always need their gradients. The attention term uses the width of the queries, because every query head computes its own scores, even when heads share their keys.
"""

# %% [markdown]
r"""
## 2. How much of the GPU do you get?

The maker of each card publishes its **peak**, which is the largest number of FLOPs that it can do in a second. A TFLOP is $10^{12}$ FLOPs. Read such figures with care, for two reasons:

- The largest figure on a data sheet is often for *sparse* matrices, in which half of the values are zero. Training uses dense matrices, and their peak is half as large.
- The peak depends on the type. 16-bit products run on special hardware for matrices, called *tensor cores*. Plain fp32 products do not, and are much slower.
"""

# %%
columns = {
    "fp32_tflops": "fp32, TFLOPs a second",
    "half_tflops": "16 bits, TFLOPs a second",
    "memory_gb_per_s": "memory, GB/s",
    "link_gb_per_s": "link to other cards, GB/s",
}
names = ("T4", "L4", "RTX-4090", "L40S", "A100-80GB", "H100", "B200")
pd.DataFrame({title: {name: getattr(CARDS[name], field) for name in names} for field, title in columns.items()}).round().astype(int)

# %% [markdown]
r"""
At its peak, an H100 would train Qwen3-8B on $989 \times 10^{12} / (52.7 \times 10^9) = 18{,}800$ tokens a second. No real run reaches that. The share of the peak that a run does reach is called its **model FLOPs utilisation**, or MFU:

$$\text{MFU} = \frac{\text{the model's FLOPs for a token} \times \text{tokens a second}}{\text{GPUs} \times \text{peak}}$$

A well-tuned large run reaches an MFU of 35% to 55%. The numerator counts only the FLOPs that the model needs. The second forward pass of activation checkpointing keeps the GPU busy, but it is not counted.
So for the same job on the same cards, a higher MFU always means a faster run. Two other measures do not have that property:

- *Hardware* FLOPs utilisation, or HFU, also counts the repeated work.
- The "GPU-Util" that `nvidia-smi` shows is the share of the time in which the GPU runs *any* operation. It can be 100% while the MFU is 5%.

You cannot compare the MFU of *different* jobs. LoRA does fewer FLOPs, which lowers the numerator. fp32 has a lower peak, which lowers the denominator. And with very long sequences, the numerator includes many masked scores that are never computed.
To compare different jobs, use the tokens a second.

### Exercise: MFU

Return the MFU of a full fine-tune, as a number from 0 to 1. `tokens_per_second` counts the tokens of all the GPUs together. `peak_flops` is the peak of one GPU, in FLOPs a second. Every sequence has `seq_len` tokens. You can call your `pass_flops`.
"""


# %% nbgrader={"solution": true, "grade_id": "mfu"}
def mfu(config, seq_len, tokens_per_second, gpus, peak_flops):
    ### BEGIN SOLUTION
    for_one_token = pass_flops(config, 1, seq_len) / seq_len
    return for_one_token * tokens_per_second / (gpus * peak_flops)
    ### END SOLUTION


# %%
labkit.check("mfu", mfu)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Your `pass_flops` counts whole sequences. How do you get the FLOPs of one *token* from it?

### Hint 2

Ask `pass_flops` for one sequence of the real length, and divide by that length. Do not ask it for a sequence of one token, because attention would then be far too cheap. Then apply the formula above.

### Hint 3

One token takes 50 GFLOPs, and 8 GPUs together train on 64,000 tokens a second. That is 3,200 TFLOPs a second. Each GPU has a peak of 1,000 TFLOPs, so the MFU is 3,200 / 8,000 = 0.4.

### Why the answer works

The numerator is the useful FLOPs that the whole job does in a second, and the denominator is what all its GPUs could do. A token's cost depends on the length of its sequence, so it must be measured at that length.
"""

# %%
if labkit.passed("mfu"):
    # Measured with checkpointing, by the fms-acceleration project: scripts/benchmarks/refs/a100_80gb.csv, at 876e2ed.
    mistral = planner.config_of("Mistral-7B-v0.1") | {"head_dim": 128}
    print(f"Mistral-7B on one A100, at 3,063 tokens a second: an MFU of {mfu(mistral, 4096, 3063, 1, 312e12):.0%}")

# %% [markdown]
r"""
## 3. The roofline

Where does the other half of the peak go? A part of it is lost in waiting for memory. Before a processor can multiply two numbers, it must read them from its memory, and an H100 can read only 3,350 GB a second. That speed is called the *memory bandwidth*.

A **kernel** is one operation as the device runs it, such as a matrix product, an addition or a softmax. A kernel must do its FLOPs, and it must move its bytes to and from memory. These two can happen at the same time.
So at best, the kernel takes as long as the slower of the two:

$$\text{seconds} \ge \max\left(\frac{\text{FLOPs}}{\text{peak}},\ \frac{\text{bytes}}{\text{bandwidth}}\right)$$

Which of the two is slower depends on how many FLOPs the kernel does for each byte that it moves. That ratio is called the kernel's **arithmetic intensity**. If you draw the best possible speed against the intensity, you get a line in the shape of a roof, the **roofline**.

![The roofline. Speed rises with arithmetic intensity along a slope set by the memory's bandwidth, up to a ridge, and is then flat at the peak. Norms and AdamW sit low on the slope, a product on 16 tokens sits higher on it, and a product on 4,096 tokens sits under the flat part.](figures/roofline.png)

The corner of the roof is called the **ridge**. For an H100, it is at $989 \times 10^{12} / (3350 \times 10^9) = 295$ FLOPs for each byte. A kernel with a higher intensity is limited by the arithmetic, and is called **compute-bound**.
A kernel with a lower intensity is limited by the memory, and is called **memory-bound**.

For example, adding two bf16 tensors does 1 FLOP for every 6 bytes: it reads two values and writes one. So it runs at 1/1,800 of the peak, however well it is written. Norms, `silu` and the optimizer are memory-bound too.
They have almost none of a step's FLOPs, but they take a large part of its time.

A matrix product can be compute-bound, because it reads each weight once and uses it for every token. With few tokens, almost all its bytes are the weights. Each weight takes 2 bytes, and does 2 FLOPs for each token.
So the intensity of a matrix product is about equal to *the number of tokens*.

### Exercise: the roofline of a product

Return the shortest possible time, in seconds, for the product `[tokens, inputs] @ [inputs, outputs]`. The product reads each of its two matrices once, and writes its result once. Each value takes `value_bytes` bytes.
`peak_flops` is in FLOPs a second, and `bandwidth` is in bytes a second.
"""


# %% nbgrader={"solution": true, "grade_id": "roofline_seconds"}
def roofline_seconds(tokens, inputs, outputs, value_bytes, peak_flops, bandwidth):
    ### BEGIN SOLUTION
    flops = 2 * tokens * inputs * outputs
    moved = value_bytes * (tokens * inputs + inputs * outputs + tokens * outputs)
    return max(flops / peak_flops, moved / bandwidth)
    ### END SOLUTION


# %%
labkit.check("roofline_seconds", roofline_seconds)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

The formula above has two times in it. How many FLOPs does this product do? How many values does it move, in how many matrices?

### Hint 2

Count 2 FLOPs for each weight and token, and divide by the peak. Count the values of all three matrices, convert them to bytes, and divide by the bandwidth. The answer is the larger of the two times, and not their sum.

### Hint 3

Take 2 tokens, 10 inputs and 10 outputs, with 2 bytes for each value. The product does 400 FLOPs. It moves 20 + 100 + 20 = 140 values, which are 280 bytes.
With a peak of 1,000 and a bandwidth of 100, the two times are 0.4 s and 2.8 s. The answer is 2.8 s, so this product is memory-bound.

### Why the answer works

Computing and moving bytes can happen at the same time, so the slower of the two sets the limit. The weight's bytes do not grow with the tokens, but the FLOPs do, so more tokens make the product compute-bound.
"""

# %% [markdown]
r"""
Now you measure the roofline of your own machine. The function `seconds_of` follows the three rules of timing:

1. Do not count the first call, because it also sets things up.
2. Take the median of several calls.
3. On a GPU, **synchronize** before you read the clock. Python only puts kernels into a queue, so without that you would measure only the time to queue them.

> **Predict.** Will a product with 64 tokens take 16 times as long as a product with 4 tokens?
"""


# %%
def seconds_of(action, repeats=5):
    times = []
    for _ in range(1 + repeats):
        began = time.perf_counter()
        action()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def measure_roof(rank, world_size):
    device = labkit.device()
    width, dtype, most = (4096, torch.float32, 9) if device.type == "cpu" else (16384, torch.float16, 13)
    weight = torch.randn(width, width, dtype=dtype, device=device)  # too large for any cache
    copy = torch.empty_like(weight)
    copying = 2 * weight.nbytes / seconds_of(lambda: copy.copy_(weight))  # it reads and it writes
    seconds = {}
    for tokens in (2**power for power in range(most + 1)):
        x = torch.randn(tokens, width, dtype=dtype, device=device)
        seconds[tokens] = seconds_of(lambda x=x: x @ weight.T, 3)
    reading = weight.nbytes / seconds[1]  # with one token, a product does little but read the weight
    return width, dtype.itemsize, max(copying, reading), seconds


width, value_bytes, bandwidth, seconds = labkit.spawn(measure_roof, world_size=1, backend=lab.backend(1), timeout=300)[0]
speeds = {tokens: 2 * tokens * width**2 / taken for tokens, taken in seconds.items()}
peak = max(speeds.values())
print(f"peak {peak / 1e9:,.0f} GFLOPs a second, bandwidth {bandwidth / 1e9:,.0f} GB/s, ridge at {peak / bandwidth:.1f} FLOPs a byte")
print(f"64 tokens took {seconds[64] / seconds[4]:.1f} times as long as 4")
plots.lines({"measured": [speed / 1e9 for speed in speeds.values()]}, x=list(speeds), dots=["measured"], log="xy", title="One matrix product on this machine", xlabel="tokens", ylabel="GFLOPs a second")

# %%
if labkit.passed("roofline_seconds"):
    roof = [2 * tokens * width**2 / roofline_seconds(tokens, width, width, value_bytes, peak, bandwidth) for tokens in speeds]
    curves = {"your roofline": [speed / 1e9 for speed in roof], "measured": [speed / 1e9 for speed in speeds.values()]}
    display(plots.lines(curves, x=list(speeds), dots=["measured"], log="xy", title="The measurements under their roof", xlabel="tokens", ylabel="GFLOPs a second"))

# %% [markdown]
r"""
It takes much less than 16 times as long. On the rising part of the curve, most of the time goes into reading the weight, so extra tokens cost very little.

The roofline is an upper limit, and a real kernel can be well below it. For example, a CPU's library first copies the weight into its own layout, which takes extra time. It also uses different code for one or two tokens, so the curve may have a bend there.

A CPU's ridge is at a few FLOPs for each byte, but an H100's is at 295. So a GPU needs hundreds of tokens in every product to reach its full speed. That is why very small batches are slow. It is also why an expert in lab 07 wastes most of its card when it gets only 30 tokens.

## 4. Look at a real step

Formulas tell you what *must* take time. A **profiler** tells you what *did* take time. `torch.profiler` records every operation, with its start and its duration. The next cell profiles one step of a small Qwen3 under FSDP2, on two CPU ranks.
Its helper `trainer` returns a function that takes one training step, and we use that helper for the rest of the lab.

> **Predict.** Matrix products are over 90% of this step's FLOPs. What share of the step's time do they take?
"""

# %%
from peft import LoraConfig, get_peft_model

SMALL = planner.config_of("tiny") | {"hidden_size": 256, "intermediate_size": 768, "head_dim": 64, "num_hidden_layers": 4, "vocab_size": 2048}
SEQ_LEN = 128


def trainer(strategy="fsdp", batch=4, grad_accum=1, checkpointing=False, lora=False):
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SMALL, use_cache=False))
    layers = model.model.layers
    if checkpointing:
        model.activation_checkpointing_enable()
    if lora:
        model = get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
    if strategy == "fsdp":
        for layer in layers:
            fully_shard(layer)
        fully_shard(model)
    else:
        model = DistributedDataParallel(model)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    tokens = torch.randint(SMALL["vocab_size"], (batch, SEQ_LEN))

    def step():
        for _ in range(grad_accum):
            (model(input_ids=tokens, labels=tokens).loss / grad_accum).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def profile_a_step(rank, world_size, path):
    step = trainer()
    step()  # never profile the first
    with torch.profiler.profile() as profiler:
        step()
    if rank == 0:
        profiler.export_chrome_trace(path)
    return {row.key: row.self_cpu_time_total / 1000 for row in profiler.key_averages()}


os.makedirs("runs", exist_ok=True)
TRACE = f"runs/trace-{uuid.uuid4().hex[:6]}.json"
milliseconds = labkit.spawn(profile_a_step, TRACE, timeout=300)[0]
longest = dict(sorted(milliseconds.items(), key=lambda item: -item[1])[:8])
longest["hundreds of others"] = sum(milliseconds.values()) - sum(longest.values())
print(f"Matrix products took {milliseconds['aten::mm'] / sum(milliseconds.values()):.0%} of the time.")
plots.bars({name[:46]: taken for name, taken in longest.items()}, title="Where rank 0's step went", xlabel="milliseconds, without the operations inside each", digits=0)

# %% [markdown]
r"""
The matrix products, in the row `aten::mm`, take a much smaller share of the time than of the FLOPs. The other `aten::` rows are attention and the memory-bound work of section 3.
Rows that begin with `c10d::` start a collective, and rows that begin with `FSDP::` mostly wait for one.

Such a table does not show *when* things happened. For that, you need the profiler's **trace**. The trace is a file with a list of events. Each event has a name, a start `ts`, and a duration `dur`, in microseconds. At work, you would open the file at
[ui.perfetto.dev](https://ui.perfetto.dev), where you can zoom in. Here we sort the events into four rows, and draw them.
"""

# %%
with open(TRACE) as file:
    events = [event for event in json.load(file)["traceEvents"] if event["ph"] == "X"]
origin = min(event["ts"] for event in events)


def intervals(wanted):
    """(start, end) in milliseconds, of each event whose name is wanted."""
    return [((e["ts"] - origin) / 1000, (e["ts"] + e["dur"] - origin) / 1000) for e in events if wanted(e["name"])]


rows = {
    "matrix products": intervals(lambda name: name == "aten::mm"),
    "all computation": intervals(lambda name: name.startswith("aten::")),
    "all-gather": intervals(lambda name: name == "gloo:all_gather"),
    "reduce-scatter": intervals(lambda name: name == "gloo:all_reduce"),  # which is how gloo carries one
}
plots.intervals(rows, title="Rank 0's step under FSDP2: forward, backward, optimizer")

# %% [markdown]
r"""
You can see the pattern of lab 04 in the trace. In the forward pass there is an all-gather before each layer. In the backward pass there is another all-gather before each layer, and a reduce-scatter after it.
Now look at the gaps in the row of all computation. In most of them, a collective is running.

Communication that runs while the rank also computes is called **hidden**, or overlapped. Communication during which the rank computes nothing is called **exposed**. The exposed time is what you would gain from a faster network.
The total time in collectives tells you much less. So in any trace of a distributed run, look at the exposed time first.

### Exercise: exposed communication

Both arguments are lists of intervals `(start, end)`, and either list can be empty. Return the total time during which at least one communication is running and no computation is running.

The lists are not sorted. Two intervals of the same list can overlap, and one can lie inside another, as they do in a real trace. The times are floats, so you cannot go through them one tick at a time. Do not change the lists.
"""


# %% nbgrader={"solution": true, "grade_id": "exposed_time"}
def exposed_time(communication, computation):
    ### BEGIN SOLUTION
    def covered(spans):
        total, reached = 0.0, float("-inf")
        for start, end in sorted(spans):
            total += max(0, end - max(start, reached))
            reached = max(reached, end)
        return total

    # Whatever communication adds to the time that computation covers is exposed.
    return covered(communication + computation) - covered(computation)
    ### END SOLUTION


# %%
labkit.check("exposed_time", exposed_time)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Suppose that you could compute the total time that a list of intervals covers, with overlaps counted once. Which two such totals differ by exactly the exposed time?

### Hint 2

Write a helper for the covered time. Sort the intervals by their start, and remember the furthest end that you have reached so far. Each interval adds only the part that lies beyond that point.
The exposed time is the time that both lists together cover, minus the time that the computation alone covers.

### Hint 3

Take the communication [(0, 4), (1, 2)] and the computation [(3, 6)]. Sorted together, (0, 4) adds 4. (1, 2) adds nothing, because it ends before 4. (3, 6) adds 2. So both lists together cover 6.
The computation alone covers 3, so the exposed time is 3. The furthest end must stay at 4 after the interval (1, 2), and not go back to 2.

### Why the answer works

Every moment that is covered by both lists together, but not by the computation, has communication and no computation. That is the definition of exposed time. One pass over the sorted intervals handles both overlaps and intervals inside others.
"""

# %%
if labkit.passed("exposed_time"):
    sending, computing = rows["all-gather"] + rows["reduce-scatter"], rows["all computation"]
    whole = max(end for _, end in computing)
    print(f"The step took {whole:.0f} ms. Collectives ran for {exposed_time(sending, []):.0f} ms, of which {exposed_time(sending, computing):.0f} ms were exposed.")

# %% [markdown]
r"""
On a laptop, little communication can be hidden, because the same cores do both the computing and the sending. A GPU can run a collective at the same time as its other kernels, so it can hide much more. The next section works out how much.

## 5. When does a GPU wait for the network?

FSDP gathers the next layer's weights while it computes with the current layer. The longer of those two decides the time of a layer.

![Two timelines of FSDP's forward pass. With many tokens, each layer's computation is longer than the next layer's all-gather, so the computation has no gaps. With few tokens the all-gathers take as long as before, and the computation waits between layers.](figures/overlap.png)

We compare the two times for the forward pass, and leave attention out. We need five symbols:

| symbol | meaning |
| --- | --- |
| $C$ | the FLOPs that one GPU really reaches in a second, which is less than its peak |
| $W$ | the bytes that it can send in a second |
| $T$ | the tokens on one GPU in one pass |
| $N$ | the model's weights |
| $n$ | the world size |

1. The forward pass does $2NT$ FLOPs, so it computes for $2NT/C$ seconds.
2. In bf16, the weights take $2N$ bytes. In lab 01, each rank of a ring all-gather or reduce-scatter sent $\frac{n-1}{n}$ of the whole tensor, and in an all-reduce it sent twice that. So the all-gathers take $\frac{n-1}{n} \cdot 2N/W$ seconds.
3. The all-gathers are hidden if the computing takes at least as long:

$$\underbrace{\frac{2NT}{C}}_{\text{computing}} \ \ge\ \underbrace{\frac{n-1}{n}\cdot\frac{2N}{W}}_{\text{sending}} \qquad\text{that is,}\qquad T \ge \frac{n-1}{n}\cdot\frac{C}{W}$$

$N$ has cancelled. A larger model sends more, but it also computes more, by the same factor. So **what decides is the number of tokens on each GPU**. It must be at least about $C/W$, and that number depends only on the hardware.

In its matrix products, an H100 reaches about 500 TFLOPs a second.

- Inside a node, NVLink carries 450 GB/s for each GPU. So $C/W$ is about 1,100 tokens, and one sequence is usually enough.
- Network speeds are given in giga*bits* a second, written Gb/s. Ethernet of 100 Gb/s carries 12.5 GB/s. With that link between the nodes, $C/W$ is 40,000 tokens.

That was the forward pass. In the next exercise, you do the same for the backward pass.

### Exercise: the fewest tokens that hide it all

Return the smallest $T$ at which no communication is exposed, in either the forward or the backward pass. Do not round it. Each of the two passes can hide only its own communication. There is no activation checkpointing and no gradient accumulation.
A weight takes 2 bytes, and a gradient takes `gradient_bytes`. `flops_per_second` is $C$, and `bytes_per_second` is $W$.

| `strategy` | what it sends during the forward pass | what it sends during the backward pass |
| --- | --- | --- |
| `"ddp"` | nothing | an all-reduce of the gradients |
| `"fsdp"` | an all-gather of the weights | another all-gather of the weights, and a reduce-scatter of the gradients |
| `"fsdp-no-reshard"` | an all-gather of the weights | a reduce-scatter of the gradients |
"""


# %% nbgrader={"solution": true, "grade_id": "fewest_tokens"}
def fewest_tokens(strategy, world_size, flops_per_second, bytes_per_second, gradient_bytes):
    ### BEGIN SOLUTION
    # The bytes that each weight sends, in forward and in backward.
    in_forward, in_backward = {
        "ddp": (0, 2 * gradient_bytes),
        "fsdp": (2, 2 + gradient_bytes),
        "fsdp-no-reshard": (2, gradient_bytes),
    }[strategy]
    bytes_for_a_flop = max(in_forward / 2, in_backward / 4)  # a weight and a token take 2 FLOPs in forward, 4 in backward
    ring = (world_size - 1) / world_size
    return ring * bytes_for_a_flop * flops_per_second / bytes_per_second
    ### END SOLUTION


# %%
labkit.check("fewest_tokens", fewest_tokens)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Write the same inequality for the backward pass. How many FLOPs does that pass do for each weight and token? How many bytes does it send for each weight?

### Hint 2

For each of the two passes, divide the bytes that it sends for one weight by the FLOPs that it does for one weight and token. Multiply that by $\frac{n-1}{n} \cdot \frac{C}{W}$, which gives the tokens that this pass needs.
An all-reduce counts twice. Both passes must be hidden, so return the larger of the two results.

### Hint 3

Take `"fsdp"` with gradients of 4 bytes, 2 ranks, and $C/W$ = 1,000. The forward pass sends 2 bytes and does 2 FLOPs, so it needs 1/2 × 1,000 × 2/2 = 500 tokens.
The backward pass sends 2 + 4 = 6 bytes and does 4 FLOPs, so it needs 1/2 × 1,000 × 6/4 = 750 tokens. The answer is 750.

### Why the answer works

The backward pass computes twice as long as the forward pass, so it can hide twice as many bytes. Spare time in one pass cannot hide the other pass's messages, so the pass that needs more tokens decides.
"""

# %% [markdown]
r"""
labkit's planner also estimates times, so we can compare it with this rule. The next cell plans Qwen3-8B under FSDP2 on two nodes of eight H100s, with three different networks between the nodes.

In the planner, and from here on in this course, **a network's speed is given for a whole node**, with all its network cards added together. For FSDP, that total is the $W$ of our formula. The reason is that a ring over all the ranks leaves each node at only one place,
and NCCL runs several such rings side by side to use every network card.

> **Predict.** At about how many tokens will the curve for 100 Gb/s come close to the other two?
"""

# %%
counts = [1024 * 2**power for power in range(8)]
curves = {}
for gbps in (3200, 400, 100):
    options = {"gpus": 16, "gpu": "H100", "strategy": "fsdp2", "seq_len": 1024, "checkpointing": False, "network_gbps": gbps}
    curves[f"{gbps:,} Gb/s"] = [100 * labkit.plan("Qwen3-8B", batch=count // 1024, **options).mfu for count in counts]
plots.lines(curves, x=counts, log="x", title="Estimated: tokens hide a slow network, if you have the memory for them", xlabel="tokens on each GPU in one pass", ylabel="MFU, %")

# %% [markdown]
r"""
For 100 Gb/s, our rule says that the all-gathers are hidden from about 40,000 tokens on. The planner agrees that almost nothing is exposed at 32,768 tokens. But at that point the curve has reached an MFU of only 22%, while the fastest network has 37%.

The reason is that hidden communication is not free. Its kernels use a part of the GPU and of its memory bandwidth, which slows down the computation beside them. The planner calls this *contention*.
The curves come close only at about three times $C/W$, where the communication is short compared with the computation.

So treat $C/W$ as the *least* number of tokens that you need. And in this example you could not even use the right half of the chart, because the activations of so many tokens would not fit in memory.
On a slow network it is better to send less. For example, HSDP shards only inside each node, and uses the network only once in a step.

## 6. Predict a step

You now have all the parts of a formula for the time of a step.

### Build: the time of a step

Return the seconds that one optimizer step of a full fine-tune takes. Use only arithmetic, and be within 1% of the model below. `config` is as in `pass_flops`, and the output head is not tied to the embedding. `run` and `machine` are dicts with these keys:

| key of `run` | meaning |
| --- | --- |
| `strategy` | `"ddp"` or `"fsdp"` |
| `world_size` | the number of ranks |
| `batch`, `seq_len` | the sequences of one micro-batch on one rank, and their length |
| `grad_accum` | the number of micro-batches in a step |
| `checkpointing` | whether activation checkpointing is on |

| key of `machine` | meaning |
| --- | --- |
| `flops` | the FLOPs that one rank reaches in a second |
| `memory` | its memory bandwidth, in bytes a second |
| `link` | the bytes that it can send in a second |
| `value_bytes` | the size of one weight or one gradient when it is sent |
| `overlap` | whether it can send while it computes |

Use this model of a step:

- All the FLOPs of `pass_flops` run at the speed `flops`. Activation checkpointing repeats the whole forward pass, and that repeat counts as a part of the backward pass.
- The forward and backward passes send what the table in section 5 says. They send it for all the parameters, including the embedding. FSDP sends for every micro-batch. DDP sends only for the last micro-batch, as with `no_sync` in lab 02.
- With `overlap`, each forward or backward pass takes the longer of its computing time and its sending time. Without `overlap`, it takes their sum.
- After the last micro-batch, the optimizer moves 28 bytes through memory for each parameter that this rank updates. (It reads four fp32 values, and writes three.)

Our answer has about 25 lines.
"""


# %% nbgrader={"solution": true, "grade_id": "step_seconds"}
def step_seconds(config, run, machine):
    ### BEGIN SOLUTION
    hidden, world_size, passes = config["hidden_size"], run["world_size"], run["grad_accum"]
    heads = config["num_attention_heads"] + config["num_key_value_heads"]
    in_layer = 2 * hidden * heads * config["head_dim"] + 3 * hidden * config["intermediate_size"]
    params = config["num_hidden_layers"] * in_layer + 2 * hidden * config["vocab_size"]

    forward = pass_flops(config, run["batch"], run["seq_len"]) / 3 / machine["flops"]
    backward = (3 if run["checkpointing"] else 2) * forward
    # One all-gather or reduce-scatter of the whole model.
    once = (world_size - 1) / world_size * params * machine["value_bytes"] / machine["link"]

    def together(computing, sending):
        return max(computing, sending) if machine["overlap"] else computing + sending

    if run["strategy"] == "fsdp":
        seconds = passes * (together(forward, once) + together(backward, 2 * once))
        updated = params / world_size
    else:
        seconds = passes * forward + (passes - 1) * backward + together(backward, 2 * once)
        updated = params
    return seconds + 28 * updated / machine["memory"]
    ### END SOLUTION


# %%
labkit.check("step_seconds", step_seconds)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Four small numbers are enough to build the whole step: the time to compute one forward pass, the time to compute one backward pass, the time to send the whole model once, and the optimizer's time. What share of `pass_flops` is the forward pass?

### Hint 2

The forward pass is one third of `pass_flops`. The backward pass takes twice as long as that, or three times as long with activation checkpointing. One all-gather or reduce-scatter sends $\frac{n-1}{n}$ of all the parameters' bytes.
Write a helper that combines a computing time and a sending time, according to `overlap`. Apply it to each forward and each backward pass separately. Under FSDP, a rank updates only its own shard of the parameters.

### Hint 3

Suppose that a forward pass computes for 1 s, a backward pass for 2 s, and one all-gather of the model takes 1.5 s. There are 3 micro-batches, and `overlap` is true.

| | each forward pass | the first two backward passes | the last backward pass | total |
| --- | --- | --- | --- | --- |
| FSDP | the larger of 1 and 1.5 | the larger of 2 and 3 | the larger of 2 and 3 | 13.5 s |
| DDP | 1 | 2 | the larger of 2 and 3 | 10 s |

Then add the optimizer's time. The parameters that are sent include the embedding, although the FLOPs do not.

### Why the answer works

Each pass can hide only its own messages, so the maximum is taken for each pass and not for the whole step. FSDP pays for communication in every micro-batch, and DDP only in the last backward pass. The optimizer is memory-bound, so its time comes from its bytes.
"""

# %% [markdown]
r"""
### On your own ranks

The check compared your code with the model in the brief. It did not test whether that model describes a real machine. Only a measurement can do that.
First we measure the three speeds, with both ranks working at the same time, as they do in training. Then we time real steps.

> **Predict.** Will your formula predict a time that is too short, or too long? Think of the profile in section 4.
"""


# %%
def measure_machine(rank, world_size):
    x, weight, large, copy = torch.randn(512, 256), torch.randn(256, 768), torch.zeros(2**24), torch.zeros(2**24)
    layer = torch.zeros(2**20)  # about as large as one layer's weights
    dist.barrier()
    return {
        "flops": 2 * 512 * 256 * 768 / seconds_of(lambda: x @ weight, 25),
        "memory": 2 * large.nbytes / seconds_of(lambda: copy.copy_(large)),
        "link": 2 * (world_size - 1) / world_size * layer.nbytes / seconds_of(lambda: dist.all_reduce(layer), 15),
        "value_bytes": 4,
        "overlap": False,
    }


def time_steps(rank, world_size, set_ups):
    return {name: seconds_of(trainer(**options), 3) for name, options in set_ups.items()}


laptop = labkit.spawn(measure_machine, timeout=300)[0]
print(f"{laptop['flops'] / 1e9:.0f} GFLOPs a second, memory {laptop['memory'] / 1e9:.0f} GB/s, link {laptop['link'] / 1e9:.1f} GB/s")
set_ups = {f"{strategy}, batch {batch}": {"strategy": strategy, "batch": batch} for strategy in ("ddp", "fsdp") for batch in (1, 4, 8)}
measured = {name: 1000 * taken for name, taken in labkit.spawn(time_steps, set_ups, timeout=600)[0].items()}
print({name: round(taken) for name, taken in measured.items()}, "ms")

# %%
if labkit.passed("step_seconds"):
    fixed = {"world_size": 2, "seq_len": SEQ_LEN, "grad_accum": 1, "checkpointing": False}
    predicted = {name: 1000 * step_seconds(SMALL, fixed | options, laptop) for name, options in set_ups.items()}
    display(plots.bars(measured, marks=predicted, marks_label="your formula", title="A step on two ranks of this machine", xlabel="milliseconds", digits=0))

# %% [markdown]
r"""
The formula's time is too short. It leaves out the memory-bound work between the products, the copies that FSDP makes, and the time that Python itself takes. So treat it as a *lower limit*.

Those missing parts matter most in a narrow model like this one. A layer's matrix products grow with the square of its width, but the other work grows only in proportion to the width.

A lower limit is still useful. If a real run takes several times as long as its limit, then something is wrong, and the profiler can show you what.

### On other people's clusters

MosaicML has published the training speeds of its MPT models, on 8 to 512 GPUs. We give your formula the figures from the cards' data sheets, and one guess: that a GPU reaches 55% of its peak.

We also try labkit's planner on the same runs. The planner uses the same idea, with more parts. It counts the memory-bound kernels, uses a separate speed for attention, and adds the latency of each step of a ring.
"""


# %%
def as_arguments(plan):
    """One published run, for `step_seconds`."""
    shape, setup, card = plan.shape, plan.setup, CARDS[plan.setup.gpu]
    config = {"hidden_size": shape.hidden, "num_hidden_layers": shape.depth, "vocab_size": shape.vocabulary, "head_dim": 128}
    config |= dict.fromkeys(["num_attention_heads", "num_key_value_heads"], shape.hidden // 128)
    config["intermediate_size"] = 8 * shape.hidden // 3  # three matrices of this width hold as much as MPT's two
    run = {"strategy": "fsdp", "world_size": setup.gpus, "batch": setup.batch, "seq_len": setup.seq_len}
    run |= {"grad_accum": setup.grad_accum, "checkpointing": setup.checkpointing}
    link = card.link_gb_per_s if setup.gpus <= 8 else card.network_gbps / 8
    machine = {"flops": 0.55 * card.half_tflops * 1e12, "memory": card.memory_gb_per_s * 1e9, "link": link * 1e9}
    return config, run, machine | {"value_bytes": 2, "overlap": True}


def compare(estimate, who):
    """`estimate` gives the seconds of a plan's step."""
    ratios = [plan.setup.tokens_per_step / estimate(plan) / speed for plan, speed in published]
    errors = [abs(ratio - 1) for ratio in ratios]
    print(f"{who}: median error {statistics.median(errors):.0%}, worst {max(errors):.0%}")
    by_card = {card: [r if card in plan.setup.gpu else None for r, (plan, _) in zip(ratios, published, strict=True)] for card in ("A100", "H100")}
    on_each = [speed / plan.setup.gpus for plan, speed in published]
    curves = {"a perfect estimate": [1] * len(ratios), **by_card}
    return plots.lines(curves, x=on_each, dots=list(by_card), log="x", title=f"{who}, on {len(ratios)} published runs", xlabel="measured tokens a second on each GPU", ylabel="estimated speed / measured")


published = planner.published_speeds()
compare(lambda plan: plan.step_seconds, "The planner")

# %%
if labkit.passed("step_seconds"):
    display(compare(lambda plan: step_seconds(*as_arguments(plan)), "Your formula"))

# %% [markdown]
r"""
With twenty-five lines and one guess, your formula is within a few tens of percent for most runs. That is good enough to choose between offers.

Its errors also have a pattern: the formula is too optimistic for the H100. From the A100 to the H100, the peak grew twice as much as the memory bandwidth did. So on the H100, the memory-bound work that you left out is a larger share of the step, and no single guess is right for both cards.

Be careful with the planner's small errors too. Its seven constants were fitted to these runs, and to others like them. For a model that was left out of the fit, one estimate in ten is wrong by more than 12%. On other kinds of card, it has hardly been tested.

The planner's two worst dots are MPT-30B on eight cards with 8,192 tokens. Those runs were much slower than the same model with 4,096 tokens, and we do not know why.
The planner prints a range with each estimate. Nine runs in ten should be inside that range, and these two are not.

## 7. What the memory savers cost

The earlier labs showed several ways to save memory. Now you can say what each one costs in time. In all four set-ups below, each rank trains on the same 8 sequences, under FSDP.

> **Predict.** Count only the FLOPs. How much slower is activation checkpointing, and how much faster is LoRA? Does gradient accumulation change the time?
"""

# %%
tricks = {
    "plain": {"batch": 8},
    "checkpointing": {"batch": 8, "checkpointing": True},
    "LoRA": {"batch": 8, "lora": True},
    "8 passes of 1": {"batch": 1, "grad_accum": 8},
}
taken = labkit.spawn(time_steps, tricks, timeout=600)[0]
by_flops = {"plain": 1, "checkpointing": 8 / 6, "LoRA": 4 / 6, "8 passes of 1": 1}
plots.bars({name: value / taken["plain"] for name, value in taken.items()}, marks=by_flops, marks_label="by FLOPs alone", title="Measured on this machine", xlabel="a step's time, against the plain one's", digits=2)

# %% [markdown]
r"""
- **Activation checkpointing** raises the FLOPs for each weight and token from 6 to 8. So it makes a step up to a third longer. Turn it off when the run fits without it.
- **LoRA** trains less than 1% of the weights, but it is not 100 times as fast. It skips only the weights' gradients, which lowers the FLOPs from 6 to 4. The memory-bound work stays the same, and so do FSDP's all-gathers.
  LoRA's real saving is memory, and that may let you turn off sharding or activation checkpointing.
- **Gradient accumulation** adds no FLOPs. But under FSDP, every micro-batch gathers the weights and reduces the gradients of the whole model, and a small micro-batch has too few tokens to hide that.
  So use the largest micro-batch that fits, and use accumulation only to reach the rest of the global batch.

Some communication happens only once in a step, such as DDP's all-reduce, or HSDP's all-reduce between the nodes. For that kind, more accumulation helps, because more micro-batches share its cost.

The planner divides the time of a step into its parts. The next cell shows the same four set-ups for Qwen3-8B on eight H100s.
"""

# %%
base = {"gpus": 8, "gpu": "H100", "strategy": "fsdp2", "seq_len": 768, "batch": 8, "checkpointing": False}
changes = {"plain": {}, "checkpointing": {"checkpointing": True}, "LoRA": {"method": "lora", "lora_targets": "q_proj,v_proj"}, "8 passes of 1": {"batch": 1, "grad_accum": 8}}
parts = {name: labkit.plan("Qwen3-8B", **base | change).time_breakdown for name, change in changes.items()}
shown = [part for part in parts["plain"] if any(row[part] > 0.005 for row in parts.values())]
plots.bars({name: {part: row[part] for part in shown} for name, row in parts.items()}, title="Estimated for Qwen3-8B on eight H100s", xlabel="seconds for a step", digits=2)

# %% [markdown]
r"""
Even the plain run has a little recomputation, because the fused loss of lab 03 computes its logits a second time. *Contention* is the time that the computation loses to hidden communication, as in section 5.

## 8. Price a job

When you know the tokens a second, two formulas give you the time and the price of a whole job:

$$\text{hours} = \frac{\text{tokens}}{\text{tokens a second} \times 3600} \qquad\qquad \text{cost} = \text{hours} \times \text{GPUs} \times \text{price of a GPU-hour}$$

Take a realistic job. We train LoRA adapters on Qwen3-32B, for two epochs over 50,000 conversations of 2,000 tokens each. That is 200 million tokens. The next cell plans three ways to run it.
**The prices are made up.** Real prices change every month, so look them up.

> **Predict.** The three machines cost 1.40, 5.40 and 24.00 for an hour. On which one is the whole job cheapest?
"""

# %%
job = {"tokens": "200M", "seq_len": 2048, "strategy": "fsdp2"}
offers = {
    "2 x L4, QLoRA": {"gpus": 2, "gpu": "L4", "price": 0.7, "method": "qlora", "batch": 2, "grad_accum": 12},
    "3 x A100, LoRA": {"gpus": 3, "gpu": "A100-80GB", "price": 1.8, "method": "lora", "batch": 8, "grad_accum": 2},
    "8 x H100, LoRA": {"gpus": 8, "gpu": "H100", "price": 3.0, "method": "lora", "batch": 6},
}
table = {}
for name, offer in offers.items():
    plan = labkit.plan("Qwen3-32B", **job, **offer)
    ranges = plan.to_dict()["ranges"]
    table[name] = {"fits": plan.fits, "rent for an hour": f"{offer['gpus'] * offer['price']:.2f}", "MFU": f"{plan.mfu:.0%}"}
    table[name] |= {what: f"{getattr(plan, what):.3g} ({ranges[what][0]:.3g} to {ranges[what][1]:.3g})" for what in ("hours", "cost")}
pd.DataFrame(table).T

# %% [markdown]
r"""
The machine with the lowest rent gives the most expensive job, because it needs so many hours. What you really buy is useful FLOPs. So compare a card's price with its peak times the MFU that you can reach on it.
The ranges of the other two offers overlap, so the planner cannot say for sure which of those is cheaper.

As long as each GPU still has enough tokens, twice as many GPUs need half the time. The job then costs *the same money*, and finishes sooner.

No formula includes loading, validation, checkpoints, the padding of lab 11, or the failed runs that you will throw away. Allow extra for those. And before a long job, run 20 steps and read the real speed.

The sliders below show the memory, the time and the cost together. Try two experiments:

1. Go from 8 GPUs to 16, and then set the network to 100 Gb/s. What is the bottleneck now? (The planner's *bottleneck* is the largest part of a step. For this, it counts all the communication as one part, and names the largest kind.) To remove it, you need two changes: another strategy, and one of the *More settings*.
2. Go back to 8 GPUs, and double the batch several times. Why does each doubling save less time than the one before? What stops you in the end?
"""

# %%
MemoryPlanner("Qwen3-8B", gpus=8, gpu="H100", seq_len=4096, tokens="500M", price=3.0)

# %% [markdown]
r"""
<details><summary>Open this when you have tried both</summary>

1. The bottleneck is the all-gather, which now crosses the slow network. With `hsdp`, only one all-reduce in each step crosses it. With more gradient accumulation, more tokens share that all-reduce, until the matrix products are the largest part again.
2. A larger batch spreads the fixed costs of a step, such as the communication and the optimizer, over more tokens. When those costs are already a small share, there is little left to save. In the end, the activations no longer fit in memory.

</details>
"""

# %% [markdown]
r"""
### Exercise: the cheapest run that is on time

You must fine-tune all the weights of Qwen3-8B on 500 million tokens. Each step takes 64 sequences of 4,096 tokens. The job must finish within **4 hours**, according to the planner's `hours`.
You can rent up to 16 GPUs of one kind. A node has 8 GPUs, and the network between the nodes has 100 Gb/s.

| `gpu` | `"L40S"` | `"A100-80GB"` | `"H100"` |
| --- | --- | --- | --- |
| the made-up price of a GPU-hour | 1.0 | 1.3 | 3.9 |

Return a dict with the keys `gpu` and `gpus`. You may also set `strategy`, `batch`, `grad_accum`, `checkpointing`, `reshard`, `shard_size` and `optimizer`. The optimizer is `"adamw"` or `"adamw-fused"`. `shard_size` is the number of GPUs in each of HSDP's groups.
All other options keep the planner's defaults.

There is one point for each of three goals. First, the run must fit. Second, it must be on time. Third, it may cost at most 15% more than the cheapest possible run. (The planner's estimates are not exact enough to tell smaller differences apart.)
Use the next cell to explore. You may write a loop over the options, but make a guess first.
"""

# %%
brief = {"seq_len": 4096, "tokens": "500M", "network_gbps": 100}
labkit.plan("Qwen3-8B", **brief, gpu="L40S", price=1.0, gpus=16, strategy="fsdp2", batch=1, grad_accum=4)


# %% nbgrader={"solution": true, "grade_id": "cheapest_on_time"}
def cheapest_on_time():
    ### BEGIN SOLUTION
    return {"gpu": "A100-80GB", "gpus": 16, "strategy": "hsdp", "batch": 1, "grad_accum": 4, "checkpointing": False, "reshard": False}
    ### END SOLUTION


# %%
labkit.check("cheapest_on_time", cheapest_on_time)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Which card gives the most peak FLOPs for its price, among those with fast links inside a node? How many of those cards do you need to finish in 4 hours? Do they fit in one node?

### Hint 2

If you need two nodes, the network is slow, so choose the strategy that uses it only once in a step. Then remove the work that is not needed. Turn off activation checkpointing if the run fits without it, and keep the micro-batch small enough for that.

### Hint 3

The job needs 500 million × 52.7 GFLOPs. At an MFU of 45%, eight A100s need 6.5 hours, and sixteen need 3.3. Eight H100s are on time in one node, but each costs three times as much as an A100, and is only about twice as fast in practice.
The L40S has no NVLink, so FSDP's traffic makes it slow. With 16 GPUs, `batch` times `grad_accum` must be 4.

### Why the answer works

The A100 is the cheapest card that can use its FLOPs well, but one node of them is too slow. On two nodes, HSDP keeps the all-gathers on NVLink. Micro-batches of one sequence leave enough memory to turn off both activation checkpointing and resharding.
"""

# %% [markdown]
r"""
## On GPUs

The same profiler works on GPUs, and there it also records the card's kernels. A trace grows by several megabytes in each step, so profile only a few steps from the middle of a run:

```python
from torch.profiler import ProfilerActivity, profile, schedule

def save(profiler):
    profiler.export_chrome_trace(f"trace-{rank}.json")

with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA], schedule=schedule(wait=5, warmup=2, active=2, repeat=1), on_trace_ready=save) as profiler:
    for batch in loader:
        train_on(batch)
        profiler.step()
```

| what you see in the trace | what limits the run | what to try |
| --- | --- | --- |
| long matrix products (`gemm` kernels) with no gaps | the arithmetic, which is what you want | turn off activation checkpointing, or use lab 09's FP8 |
| many short `elementwise` kernels | the memory bandwidth | kernels that join several operations into one: `torch.compile`, the Liger library, or fused AdamW |
| `nccl` kernels with no computation beside them | the network, or a slower rank | more tokens in a micro-batch, no resharding, or HSDP |
| gaps with no kernel at all | Python, or the data loader | a larger batch, more worker processes in the loader, and no `.item()` inside the step |

If the planner knows your card, `labkit.sft` prints its measured speed beside the estimate at the end of a run.

In a terminal, `labkit plan Qwen3-8B --gpu H100 --dataset chats.jsonl --price 3 --fit --rank-by cost` sorts the strategies and the numbers of GPUs by their cost for your own data. It keeps the `--batch` and `--grad-accum` that you give it.
"""

# %%
lab.at_scale("gpu", "Qwen3-8B", gpus=1, gpu="L4", method="qlora", strategy="ddp")

# %% language="bash"
# eval "$LAUNCH"

# %% [markdown]
r"""
## Review

Answer in a few sentences, or with a short calculation. Double-click the cell below each question to write in it.

**1.** You will fine-tune all the weights of a model with 70 billion parameters, on 2 billion tokens in short sequences. You have 64 H100s, and reach an MFU of 40%. About how many hours does the job take? What would change with 128 H100s, and what must you check first?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_back_of_envelope"}
r"""
### BEGIN SOLUTION
It takes 6 × 70e9 × 2e9 = 8.4e20 FLOPs, and the cards give 64 × 989e12 × 0.4 = 2.5e16 a second: 33,000 seconds, or about 9 hours. Twice the cards halve the hours at the same cost, if the MFU holds.
With the same global batch, each GPU has half the tokens, so check that a pass still has more than C/W of them.
### END SOLUTION
"""

# %% [markdown]
r"""
**2.** Your FSDP run waits for the network. One colleague suggests a smaller model, and another suggests doubling `grad_accum`. How does each suggestion change the share of the time that is spent waiting? What would you do?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_waiting"}
r"""
### BEGIN SOLUTION
Neither changes it. Traffic and computation both grow with the parameters, so the model's size cancels, and under FSDP every accumulated pass sends everything again. (A smaller model helps only by leaving room for a larger batch.)
Put more tokens into each pass, or send less over the slow link: HSDP within each node, where accumulation does help, or no resharding.
### END SOLUTION
"""

# %% [markdown]
r"""
**3.** An H100 has 3.2 times the peak of an A100-80GB, and 1.6 times its memory bandwidth. On the A100, your step spends 70% of its time in large matrix products, and 30% in memory-bound kernels. At best, how much faster is the step on the H100? What happens to its MFU?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_newer_card"}
r"""
### BEGIN SOLUTION
The step takes 0.7 / 3.2 + 0.3 / 1.6 = 0.41 of its old time, so it is about 2.5 times as fast. The peak rose 3.2 times, so the MFU falls to 2.5 / 3.2, about three quarters, of what it was.
Memory-bound work is now nearly half of the step, so fused kernels are worth more on the newer card.
### END SOLUTION
"""

# %% [markdown]
r"""
**4.** You turn on activation checkpointing, and change nothing else. What happens to the tokens a second, the MFU, the HFU, and the GPU-Util of `nvidia-smi`? Then describe a run that activation checkpointing could make *faster*, if you also change one other setting.
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_utilisation"}
r"""
### BEGIN SOLUTION
Tokens a second and MFU both fall, by up to a quarter, since 6 FLOPs have become 8. HFU and GPU-Util hardly move, because the card is as busy as before. A run that waits for the network, or whose products are memory-bound for want of tokens, can gain:
checkpointing frees the memory for a much larger batch, which hides the traffic and needs fewer passes.
### END SOLUTION
"""

# %% [markdown]
r"""
## Remember

- One token takes $6N + 12Lqs$ FLOPs. Activation checkpointing changes the 6 to an 8, and LoRA changes it to a 4.
- MFU is the model's FLOPs in a second, divided by the dense peak. An MFU between 35% and 55% is good.
- A kernel whose arithmetic intensity is below the ridge is limited by memory. A matrix product needs a few hundred tokens to get above the ridge.
- FSDP's communication can be hidden only when each GPU has at least about $C/W$ tokens in a micro-batch. The size of the model does not matter.
- Estimate first, and then measure. If the two differ, read a trace, and look first at the exposed communication.
- Compare the cost of the whole job, and not the rent for an hour.

## Read more

- Chowdhery et al., [PaLM: Scaling Language Modeling with Pathways](https://arxiv.org/abs/2204.02311), 2022, appendix B: MFU.
- Williams, Waterman and Patterson, [Roofline: An Insightful Visual Performance Model for Multicore Architectures](https://doi.org/10.1145/1498765.1498785), 2009.
- Austin et al., [How to Scale Your Model](https://jax-ml.github.io/scaling-book/), 2025: an inequality like that of section 5 for each kind of parallelism.
- MosaicML's [benchmarks](https://github.com/mosaicml/llm-foundry/tree/8c8dd48/scripts/train/benchmarking), which are the source of the runs in section 6.
"""

# %% [markdown]
r"""
## Hand in

Save the notebook, and run `!labkit grade 12_speed_and_cost.ipynb` in a new cell. It checks the saved file as your instructor
will, on new inputs. Then hand in that one file.

Next: [Lab 13 · Tensor parallel](13_tensor_parallel.ipynb).
"""
