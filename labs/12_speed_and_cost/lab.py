# %% [markdown]
r"""
# Lab 12 · Speed and cost

**It fits. How long will it take, and what will it cost?**

Lab 03 told you whether a run fits. Now you have a dozen set-ups that do, and the dearest costs several times as much as the cheapest. You cannot rent them all to find out. But a step's time comes from only
three things: the arithmetic, the bytes that a GPU moves within its own memory, and the bytes that it sends to others. You will count each, build a formula from them, hold it against
your own machine and against runs on 512 GPUs, and then price a job.

*You need:* labs 03 and 04, and lab 06's LoRA. *It takes:* 4 hours, 2 minutes of them computing. Timings vary from one run to the next, so no check reads a clock.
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

A **FLOP** is one floating-point operation: an addition or a multiplication. Nearly all of a transformer's FLOPs are in matrix products. Take a linear layer with a weight of shape
`[outputs, inputs]`. For one token, each weight is multiplied by one input and added to one sum: **2 FLOPs for each weight**.

Backward has two products of the same size. One gives the gradient of the input, to pass on to the layer before. The other gives the gradient of the weight.

![A linear layer's three matrix products. Forward multiplies the input by the weight. Backward multiplies the output's gradient by the weight to get the input's gradient, and by the input to get the weight's gradient. Each costs 2 FLOPs for each weight and token, and a frozen layer skips the last.](figures/three_products.png)

So training $N$ weights on $T$ tokens takes about $6NT$ FLOPs. From here on $N$ counts weights, and the world size is $n$. The embedding is not among those weights, because it is a look-up. The head is, even when it is the same matrix.

**Attention** has no weights, but two more products. Each query meets each of the $s$ keys of its sequence, and each score then weighs a value. If a token's queries are $q$ numbers wide over all heads,
each product takes $2qs$ FLOPs for that token. Both factors of both products need gradients, so backward again costs twice the forward. With $L$ layers:

$$\text{FLOPs for one token} = 6N + 12\,L\,q\,s$$

Half of those scores are for later tokens, and are *masked* out. Good code skips them. By convention they are counted anyway.

For Qwen3-8B, $N$ is 7.57 billion without the embedding, $L = 36$ and $q = 4096$. At $s = 4096$ that is $45.4 + 7.2 = 52.7$ GFLOPs for each token.

PyTorch can count too. On the `meta` device, tensors have shapes and no values, so a laptop can "run" the real 8B model in seconds.

> **Predict.** At what sequence length does attention take as many FLOPs as all the weights?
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
They are equal near 26,000 tokens. Below a few thousand, $6N$ alone is a fair answer.

### Exercise: the FLOPs of a pass

Return the FLOPs of one forward and backward pass over `batch` sequences of `seq_len` tokens, by arithmetic and within 0.1%. `config` has the keys that were printed above. As in lab 03, a layer has `q_proj`, `k_proj`, `v_proj`
and `o_proj`, and an MLP of three matrices. The queries' width need not be `hidden_size`. Count matrix products and attention, and nothing else.

With `trained=False` all weights are frozen, as under LoRA, and the gradient still flows back through every layer. Leave out the adapters, which are small.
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

# %% [markdown]
r"""
## 2. How much of the GPU do you get?

Makers publish each card's **peak**: the FLOPs that it can do in a second. Read the small print. The headline figure is often for *sparse* weights, and twice the dense one that training can use.
It also depends on the type: 16 bits run on special matrix units, the *tensor cores*, and plain fp32 does not.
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
At its peak, an H100 would train Qwen3-8B on $989 \times 10^{12} / (52.7 \times 10^9) = 18{,}800$ tokens a second. No run gets that. The share that a run does get is its **model FLOPs utilisation**:

$$\text{MFU} = \frac{\text{the model's FLOPs for a token} \times \text{tokens a second}}{\text{GPUs} \times \text{peak}}$$

Only the model's own FLOPs count. Checkpointing keeps a GPU busy with a second forward pass, and earns nothing for it. That is what makes MFU honest: for one job on one set of cards, a higher MFU is a faster run. (Counting the
repeated work too gives *hardware* FLOPs utilisation, HFU.) A well-tuned large run reaches 35% to 55%. The "GPU-Util" of `nvidia-smi` is something else: the share of time in which *any* kernel runs. It can read 100% at an MFU of 5%.

Between *different* jobs, compare tokens a second. LoRA has fewer FLOPs to its credit, fp32 is held against a lower peak, and very long sequences are flattered by the masked scores that nobody computes.

### Exercise: MFU

Return the MFU of a full fine-tune, as a fraction. `tokens_per_second` is for the whole job, `peak_flops` is one GPU's FLOPs in a second, and every sequence has `seq_len` tokens. You may use `pass_flops`.
"""


# %% nbgrader={"solution": true, "grade_id": "mfu"}
def mfu(config, seq_len, tokens_per_second, gpus, peak_flops):
    ### BEGIN SOLUTION
    for_one_token = pass_flops(config, 1, seq_len) / seq_len
    return for_one_token * tokens_per_second / (gpus * peak_flops)
    ### END SOLUTION


# %%
labkit.check("mfu", mfu)

# %%
if labkit.passed("mfu"):
    # Measured with checkpointing, by the fms-acceleration project: scripts/benchmarks/refs/a100_80gb.csv, at 876e2ed.
    mistral = planner.config_of("Mistral-7B-v0.1") | {"head_dim": 128}
    print(f"Mistral-7B on one A100, at 3,063 tokens a second: an MFU of {mfu(mistral, 4096, 3063, 1, 312e12):.0%}")

# %% [markdown]
r"""
## 3. The roofline

Where does the other half go? Some of it goes on waiting for memory. Before a processor can multiply two numbers it must fetch them, and an H100 fetches "only" 3,350 GB a second.

A **kernel** is one operation as the device runs it: a product, an addition, a softmax. It needs its FLOPs done and its bytes moved. The two can go on together, so at best it takes as long as the slower:

$$\text{seconds} \ge \max\left(\frac{\text{FLOPs}}{\text{peak}},\ \frac{\text{bytes}}{\text{bandwidth}}\right)$$

Which one is slower depends on the kernel's FLOPs for each byte, its **arithmetic intensity**. Draw the best speed against that, and you get a roof.

![The roofline. Speed rises with arithmetic intensity along a slope set by the memory's bandwidth, up to a ridge, and is then flat at the peak. Norms and AdamW sit low on the slope, a product on 16 tokens sits higher on it, and a product on 4,096 tokens sits under the flat part.](figures/roofline.png)

An H100's **ridge** is at $989 \times 10^{12} / (3350 \times 10^9) = 295$ FLOPs for each byte. Kernels to its right are **compute-bound**, and those to its left **memory-bound**.
Adding two bf16 tensors does 1 FLOP for 6 bytes, so it runs at 1/1,800 of the peak, however well it is written. Norms, `silu` and the optimizer are all like that: almost none of the FLOPs, and a good part of the time.

A matrix product escapes, because it uses each weight once for every token. With few tokens, the 2-byte weights are nearly all of its bytes, and each does 2 FLOPs for each token. So its intensity is about *the number of tokens*.

### Exercise: the roofline of a product

Return the least seconds that `[tokens, inputs] @ [inputs, outputs]` can take. It reads both matrices once and writes its result once, and each value takes `value_bytes`. `peak_flops` is in FLOPs a second, and `bandwidth` in bytes a second.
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

# %% [markdown]
r"""
Now measure your own machine's roof. `seconds_of` shows the three rules of timing. Throw the first call away, because it sets things up. Take the median of several. And on a GPU, **synchronize** before you read the clock:
Python only queues kernels, and would otherwise time the queueing.

> **Predict.** Will a product on 64 tokens take 16 times as long as one on 4?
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
Where the dots climb, extra tokens are cheap, because the time goes on reading the weight. The roofline is a bound and not a promise: a CPU's library, for one, first copies the weight into a layout of its own, which can put the
dots well under the slope. It also has other routines for a token or two, so expect a kink there.

A CPU's ridge is at a handful of FLOPs a byte, and an H100's at 295. So a GPU needs hundreds of tokens in every product before it is worth its price. That is why tiny batches are slow, and why an expert of lab 07 that gets 30 tokens wastes its card.

## 4. Look at a real step

Formulas say what must take time. A **profiler** says what did. `torch.profiler` records each operation with its start and its length. Here it watches one step of a small Qwen3 under FSDP2, on two CPU ranks.
`trainer` returns a function that takes one step, and you will use it for the rest of the lab.

> **Predict.** Matrix products are over 90% of this step's FLOPs. What share of its time are they?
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
`aten::mm` is the matrix products. The other `aten::` rows are attention, and section 3's memory-bound work. Rows that start with `c10d::` start a collective, and those with `FSDP::` mostly wait for one.

A table hides *when* things happened. For that there is the **trace**: the file holds a list of events, each with a name, a start `ts` and a length `dur` in microseconds. At work you would drop it on
[ui.perfetto.dev](https://ui.perfetto.dev) and zoom in. Here we sort its events into four rows.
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
Find lab 04's pattern in it: an all-gather before each layer in forward, and in backward another, and a reduce-scatter after the layer. Then look for the gaps in the computation. What is going on in the rows below them?

Communication that runs while the rank computes is **hidden**. Communication during which it computes nothing is **exposed**, and that is the time which a faster network would give back. The total time in collectives tells you little.
The exposed time is the first thing to read from any distributed trace.

### Exercise: exposed communication

Both arguments are lists of `(start, end)`, and either can be empty. Return the total time during which some communication is running and no computation is. The lists are in no order, and the intervals of one list can overlap,
or lie inside one another, as a trace's do. Times are floats, so do not count ticks. Leave the lists as they are.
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

# %%
if labkit.passed("exposed_time"):
    sending, computing = rows["all-gather"] + rows["reduce-scatter"], rows["all computation"]
    whole = max(end for _, end in computing)
    print(f"The step took {whole:.0f} ms. Collectives ran for {exposed_time(sending, []):.0f} ms, of which {exposed_time(sending, computing):.0f} ms were exposed.")

# %% [markdown]
r"""
On a laptop little can hide, because the cores that compute also do the sending. A GPU runs collectives beside its other kernels, and much more can. How much?

## 5. When does a GPU wait for the network?

FSDP fetches the next layer's weights while it computes with this one's. Whichever takes longer sets the pace.

![Two timelines of FSDP's forward pass. With many tokens, each layer's computation is longer than the next layer's all-gather, so the computation has no gaps. With few tokens the all-gathers take as long as before, and the computation waits between layers.](figures/overlap.png)

Let a GPU *reach* $C$ FLOPs a second, and send $W$ bytes a second. It has $T$ tokens in a pass, the model has $N$ weights, and we leave attention out. From lab 01, a ring all-gather or reduce-scatter over $n$ ranks sends
$\frac{n-1}{n}$ of the whole tensor from each, and an all-reduce twice that. The weights travel in bf16. So FSDP's forward pass hides its all-gathers if

$$\underbrace{\frac{2NT}{C}}_{\text{computing}} \ \ge\ \underbrace{\frac{n-1}{n}\cdot\frac{2N}{W}}_{\text{sending}} \qquad\text{that is,}\qquad T \ge \frac{n-1}{n}\cdot\frac{C}{W}$$

$N$ has cancelled. A larger model sends more, and computes more in just the same proportion. **What decides is the tokens on each GPU**, against a number that belongs to the hardware.

In its matrix products, an H100 reaches about 500 TFLOPs a second, and its link to the cards of its own node, NVLink, carries 450 GB/s. So $C/W$ is about 1,100 tokens, and one sequence is enough. Between nodes on Ethernet of 100 giga*bits*, $W$ is 12.5 GB/s, and you need 40,000.

That was the forward pass. Now derive the backward pass yourself.

### Exercise: the fewest tokens that hide it all

Return the smallest $T$, not rounded, at which nothing is exposed in forward or in backward. Each of the two can hide only its own traffic. There is no checkpointing and no accumulation. Weights take 2 bytes, and a gradient takes `gradient_bytes`.

| `strategy` | sends during forward | sends during backward |
| --- | --- | --- |
| `"ddp"` | nothing | an all-reduce of the gradients |
| `"fsdp"` | an all-gather of the weights | the same again, and a reduce-scatter of the gradients |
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

# %% [markdown]
r"""
Here is the same story from labkit's planner, which now gives times too: Qwen3-8B under FSDP2 on two nodes of eight H100s, with three networks between them. NCCL runs several rings side by side, as lab 01 said, so $W$ is all of a node's network links together.

> **Predict.** Where will the curve for 100 Gb/s catch up with the others?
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
The curves close in around $C/W$, and do not quite meet there. Hidden communication is not free: its kernels take a part of the GPU and of its memory's bandwidth. And the right of this picture is out of reach, since those tokens' activations would not fit.
On a slow network, you send less: HSDP shards within each node, and crosses the network once a step.

## 6. Predict a step

You have all the parts. Put them together.

### Build: the time of a step

Return the seconds of one optimizer step of a full fine-tune, by arithmetic and within 1%. `config` is as in `pass_flops`, and the head is not tied. `run` and `machine` are dicts:

| `run` | | `machine` | |
| --- | --- | --- | --- |
| `strategy` | `"ddp"` or `"fsdp"` | `flops` | the FLOPs that a rank reaches in a second |
| `world_size` | the ranks | `memory` | its memory's bandwidth, in bytes a second |
| `batch`, `seq_len` | of one pass on one rank | `link` | the bytes that it sends in a second |
| `grad_accum` | the passes in a step | `value_bytes` | of a weight or a gradient, as it is sent |
| `checkpointing` | true or false | `overlap` | whether it can send while it computes |

Your model of a step is this:

- All of `pass_flops` runs at `flops`. Checkpointing repeats the whole forward pass, as a part of backward.
- Forward and backward send what section 5's table says, for all the parameters, the embedding too. FSDP does so in every pass. DDP does so only in the last, as with lab 02's `no_sync`.
- With `overlap`, a forward or a backward takes the longer of its computing and its sending. Without, it takes their sum.
- Then the optimizer moves 28 bytes through memory for each parameter that this rank updates: it reads four fp32 values and writes three.

Ours has about 25 lines.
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

# %% [markdown]
r"""
### On your own ranks

The check held your code to the model. Whether the model is any good is another question, and only a clock can answer it. First measure the three speeds, with both ranks at work as they will be in training. Then time real steps.

> **Predict.** Will your formula be too fast or too slow? Section 4's profile knows.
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
Your formula leaves out the memory-bound work between the products, FSDP's copies, and Python's own time, so take it as a floor. Those parts weigh most in a narrow model like this one: a layer's products grow with the square of its width,
and the rest only with the width. The gap is useful in itself. When a real run is at several times its floor, there is something to find, and the profiler will find it.

### On other people's clusters

MosaicML published the speeds of its MPT models on 8 to 512 GPUs. Give your formula the makers' figures, and one guess: that a GPU reaches 55% of its peak. Beside it stands labkit's planner, which is the same idea with more
parts. It counts the memory-bound kernels, runs attention at a speed of its own, and charges for each hop of a ring.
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
Twenty-five lines and one guess put most runs within a few tens of percent, which is enough to choose between offers. And they fail in a way that tells you something: they are too hopeful on the H100. Its peak
grew twice as much as its memory's bandwidth did, so the work that you left out is a larger share of its step. No one guess suits both cards.

Be wary of the planner's dots, too. Its seven constants were fitted to these runs and others like them. On a model that was left out of the fit, one estimate in ten is more than 12% off, and on other kinds of card nobody has checked. Its two worst dots are
MPT-30B on eight cards at 8,192 tokens, which ran far slower than the same model at 4,096, for no reason that a formula knows. The range that it prints with each figure is meant to hold nine runs in ten, and those lie outside it.

## 7. What the memory savers cost

Each trick of the earlier labs bought memory with time, or seemed to be free. Now you can say how much. All four set-ups below train on the same 8 sequences on each rank, under FSDP.

> **Predict.** From the FLOPs alone, how much slower is checkpointing, and how much faster is LoRA? And does accumulation change anything?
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
- **Checkpointing** makes 6 FLOPs into 8, so it costs up to a third more. Turn it off when the run fits without.
- **LoRA** trains under 1% of the weights, and is nowhere near 100 times as fast. It skips only the weights' gradients: 6 FLOPs become 4. The memory-bound work stays, and so do FSDP's all-gathers. Its great saving is memory, which may let you drop sharding or checkpointing.
- **Accumulation** adds no FLOPs. But under FSDP every pass gathers and reduces the whole model, with fewer tokens to hide that behind. Use the largest batch that fits, and accumulate only for the rest.
  What is sent only once a step, as DDP's all-reduce is, or HSDP's between nodes, is another matter: there, more passes share its cost.

The planner splits a step into its parts. Here are the same four for Qwen3-8B on eight H100s.
"""

# %%
base = {"gpus": 8, "gpu": "H100", "strategy": "fsdp2", "seq_len": 768, "batch": 8, "checkpointing": False}
changes = {"plain": {}, "checkpointing": {"checkpointing": True}, "LoRA": {"method": "lora", "lora_targets": "q_proj,v_proj"}, "8 passes of 1": {"batch": 1, "grad_accum": 8}}
parts = {name: labkit.plan("Qwen3-8B", **base | change).time_breakdown for name, change in changes.items()}
shown = [part for part in parts["plain"] if any(row[part] > 0.005 for row in parts.values())]
plots.bars({name: {part: row[part] for part in shown} for name, row in parts.items()}, title="Estimated for Qwen3-8B on eight H100s", xlabel="seconds for a step", digits=2)

# %% [markdown]
r"""
The plain run recomputes a little too: the fused loss of lab 03 forms its logits a second time. *Contention* is what hidden communication costs the computation beside it.

## 8. Price a job

The rest is two lines:

$$\text{hours} = \frac{\text{tokens}}{\text{tokens a second} \times 3600} \qquad\qquad \text{cost} = \text{hours} \times \text{GPUs} \times \text{price of a GPU-hour}$$

Take a real job: LoRA on Qwen3-32B, for two epochs over 50,000 chats of 2,000 tokens. That is 200 million tokens. Here are three ways to run it. **The prices are made up**: real ones change by the month, so look them up.

> **Predict.** Which is the cheapest?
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
The machine with the lowest rent is not the cheapest way to do the job. You pay for FLOPs that you use, so compare the price of a card with its peak times your MFU. And as long as each GPU has enough tokens, twice the GPUs take half the time, *for the same money*.

Then add what no formula has: loading, validation, checkpoints, the padding of lab 11, and the two runs that you will throw away. Before a long job, run 20 steps and read the real speed.

The sliders show the memory, the time and the cost at once. Try these:

1. Go from 8 GPUs to 16, and then set the network to 100 Gb/s. What is the bottleneck now? It takes two changes to cure it: a strategy, and one of the *More settings*.
2. Back on 8 GPUs, keep doubling the batch. Why does each doubling save less than the last, and what stops you in the end?
"""

# %%
MemoryPlanner("Qwen3-8B", gpus=8, gpu="H100", seq_len=4096, tokens="500M", price=3.0)

# %% [markdown]
r"""
### Exercise: the cheapest run that is on time

Fully fine-tune Qwen3-8B on 500 million tokens, in steps of 64 sequences of 4,096. It must be done within **4 hours**, by the planner's `hours`. You can rent up to 16 GPUs of one kind, and the network between nodes has 100 Gb/s.

| `gpu` | `"L40S"` | `"A100-80GB"` | `"H100"` |
| --- | --- | --- | --- |
| made-up price of a GPU-hour | 1.0 | 1.3 | 3.9 |

Return a dict with `gpu` and `gpus`, and any of `strategy`, `batch`, `grad_accum`, `checkpointing`, `reshard`, `shard_size` and `optimizer` (`"adamw"` or `"adamw-fused"`). `shard_size` is the number of GPUs in each of HSDP's groups. The rest stays at the planner's defaults. Make it fit, then make it on time, and then bring
its cost within 4% of the least that is possible. Use the next cell to explore: a loop is allowed, but guess first.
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

# %% [markdown]
r"""
## On GPUs

The same profiler works there, and also records the card's kernels. Profile a few steps from the middle of a run, since a trace grows by megabytes a step:

```python
from torch.profiler import ProfilerActivity, profile, schedule

def save(profiler):
    profiler.export_chrome_trace(f"trace-{rank}.json")

with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA], schedule=schedule(wait=5, warmup=2, active=2, repeat=1), on_trace_ready=save) as profiler:
    for batch in loader:
        train_on(batch)
        profiler.step()
```

| in the trace | the run is bound by | try |
| --- | --- | --- |
| long `gemm` kernels, back to back | arithmetic, which is the goal | no checkpointing; lab 09's FP8 |
| many short `elementwise` kernels | memory | fused kernels: `torch.compile`, Liger, fused AdamW |
| `nccl` kernels with nothing beside them | the network, or a slower rank | more tokens in a pass, no resharding, HSDP |
| gaps with no kernel at all | Python, or the data loader | a larger batch, loader workers, no `.item()` inside the step |

On a card that the planner knows, `labkit.sft` ends by printing its measured speed beside the estimate. In a terminal, `labkit plan Qwen3-8B --gpu H100 --dataset chats.jsonl --price 3 --fit --rank-by cost` ranks the strategies and the numbers of GPUs for your own data, at the `--batch` and `--grad-accum` that you give it.
"""

# %%
lab.at_scale("gpu", "Qwen3-8B", gpus=1, gpu="L4", method="qlora", strategy="ddp")

# %% language="bash"
# eval "$LAUNCH"

# %% [markdown]
r"""
## Review

Answer in a few sentences, or with a short calculation. Double-click the cell below each question to write in it.

**1.** You will fully fine-tune a model of 70 billion parameters on 2 billion tokens, in short sequences, on 64 H100s at an MFU of 40%. About how many hours is that? What would 128 H100s change, and what must you check first?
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
**2.** Your FSDP run waits for the network. One colleague says to try a smaller model, and another to double `grad_accum`. What does each do to the share of time spent waiting? What would you do?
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
**3.** An H100 has 3.2 times the peak of an A100-80GB, and 1.6 times its memory bandwidth. On the A100, your step is 70% large matrix products and 30% memory-bound kernels. How much faster is it on the H100 at best, and what happens to its MFU?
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
**4.** You turn checkpointing on, and change nothing else. What happens to the tokens a second, the MFU, the HFU and `nvidia-smi`'s GPU-Util? Describe a run that checkpointing could make *faster*, once you change something else too.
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

- A token takes $6N + 12Lqs$ FLOPs. Checkpointing makes the 6 an 8, and LoRA makes it a 4.
- MFU is the model's FLOPs against the dense peak. Between 35% and 55% is good.
- A kernel below the ridge waits for memory. A product gets above it with a few hundred tokens.
- Communication hides when each GPU has more than about $C/W$ tokens in a pass, whatever the model's size.
- Estimate first, and then measure. Where the two differ, read a trace, and look first at what is exposed.
- Compare the cost of the job, and not the rent of the card.

## Read more

- Chowdhery et al., [PaLM: Scaling Language Modeling with Pathways](https://arxiv.org/abs/2204.02311), 2022, appendix B: MFU.
- Williams, Waterman and Patterson, [Roofline: An Insightful Visual Performance Model for Multicore Architectures](https://doi.org/10.1145/1498765.1498785), 2009.
- Austin et al., [How to Scale Your Model](https://jax-ml.github.io/scaling-book/), 2025: an inequality like section 5's for each kind of parallelism.
- MosaicML's [benchmarks](https://github.com/mosaicml/llm-foundry/tree/8c8dd48/scripts/train/benchmarking), from which section 6's runs come.
"""

# %% [markdown]
r"""
## Hand in

Save the notebook, and run `!labkit grade 12_speed_and_cost.ipynb` in a new cell. It checks the saved file as your instructor
will, on new inputs. Then hand in that one file.

Next: [Lab 13 · Tensor parallel](13_tensor_parallel.ipynb).
"""
