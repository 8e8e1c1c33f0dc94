# %% [markdown]
r"""
# Lab 10 · Debugging clinic

**The run hangs. Or worse, it finishes. Where is the fault?**

Ten patients are waiting. Each is a short program with a fault that has cost real people days. For each: look at the symptom, gather
evidence, and only then write the cure. You have three instruments:

- `labkit.RankError` says which rank stopped where.
- `labkit.record()` shows what was really sent.
- **One process** says what the answer should have been.

*You need:* labs 02, 05 and 07. *It takes:* 2 hours, 1 minute of them computing.
"""

# %% tags=["parameters"]
TIER = "cpu"

# %% tags=["setup"]
import importlib.util

import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import labkit
from labkit import parallel, plots

lab = labkit.start(TIER)


# %%
def small_model():
    torch.manual_seed(0)
    return nn.Linear(4, 4)


def batches_of(rank, count):
    return list(torch.randn(count, 8, 4, generator=torch.Generator().manual_seed(rank)))


def examine(patient):
    """Run it on two ranks, and show the results or the error."""
    try:
        for rank, result in enumerate(labkit.spawn(patient, timeout=20)):
            print(f"rank {rank}: {result}")
    except labkit.RankError as error:
        print(error)


# %% [markdown]
r"""
## Ward A · It hangs

Without labkit, each of these would sit in silence until a time-out. A hang means that the ranks disagree about the next collective.
Find the rank that is *not* waiting, and ask what is different about its data or its path through the code.

### Patient 1 · "It stops at the very end of the epoch"

Each rank reads its own files.
"""


# %%
def patient(rank, world_size):
    model = DistributedDataParallel(small_model())
    for x in batches_of(rank, count=[5, 4][rank]):
        model(x).square().mean().backward()


examine(patient)

# %% [markdown]
r"""
### Exercise: uneven batches

Train on this rank's `batches`, however many it has, and drop none. Each step should average over the ranks that still have a batch, and
all ranks must end with the same weights. DDP has a tool for this: read `help(DistributedDataParallel.join)`.
(The report: [pytorch#33148](https://github.com/pytorch/pytorch/issues/33148).)
"""


# %% nbgrader={"solution": true, "grade_id": "train_uneven"}
def train_uneven(model, batches):
    wrapped, optimizer = DistributedDataParallel(model), torch.optim.SGD(model.parameters(), lr=0.1)
    # The loss of a batch x is the mean of the squares of the model's output.
    ### BEGIN SOLUTION
    with wrapped.join(divide_by_initial_world_size=False):
        for x in batches:
            optimizer.zero_grad()
            wrapped(x).square().mean().backward()
            optimizer.step()
    ### END SOLUTION


# %%
labkit.check("train_uneven", train_uneven)

# %% [markdown]
r"""
### Patient 2 · "Training finishes, and saving never does"

Only one rank should write the file, of course.
"""


# %%
def patient(rank, world_size):
    model = fully_shard(small_model(), mesh=dist.init_device_mesh("cpu", (world_size,)))
    if rank == 0:
        torch.save({name: tensor.full_tensor() for name, tensor in model.state_dict().items()}, "clinic.pt")


examine(patient)

# %% [markdown]
r"""
### Exercise: save a sharded model

Write the whole state dict to `path`, from rank 0. Which part of that line is a collective?
([accelerate#2000](https://github.com/huggingface/accelerate/issues/2000))
"""


# %% nbgrader={"solution": true, "grade_id": "save_whole"}
def save_whole(model, path):
    ### BEGIN SOLUTION
    state = {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}
    if dist.get_rank() == 0:
        torch.save(state, path)
    ### END SOLUTION


# %%
labkit.check("save_whole", save_whole)

# %% [markdown]
r"""
### Patient 3 · "It hangs on some batches, and only with experts"

Every rank runs the same code here, on the same number of batches.
"""


# %%
class Experts(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.experts = experts

    def forward(self, x, chosen):  # x: [tokens, hidden]; chosen: [tokens], one expert for each
        out = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows = chosen == number
            if rows.any():  # no need to run an expert that has no tokens
                out[rows] = expert(x[rows])
        return out


def patient(rank, world_size):
    model = DistributedDataParallel(Experts(nn.ModuleList([small_model(), small_model()])))
    model(torch.randn(3, 4), torch.tensor([[0, 1, 1], [0, 0, 0]][rank])).sum().backward()
    return "done"


examine(patient)

# %% [markdown]
r"""
### Exercise: an idle expert

Recall from lab 02 what a bucket waits for. Mend `forward` so that it works under plain DDP, with the same output.
([LlamaFactory#3102](https://github.com/hiyouga/LlamaFactory/issues/3102))
"""


# %% nbgrader={"solution": true, "grade_id": "busy_experts"}
class BusyExperts(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.experts = experts

    def forward(self, x, chosen):
        out = torch.zeros_like(x)
        ### BEGIN SOLUTION
        for number, expert in enumerate(self.experts):
            rows = chosen == number
            out[rows] = expert(x[rows])  # no rows still give a gradient, of zeros
        ### END SOLUTION
        return out


# %%
labkit.check("busy_experts", BusyExperts)

# %% [markdown]
r"""
## Ward B · Right on one rank, wrong on two

These finish without a word. Run each on one rank and on two, and compare something more telling than the loss.

### Patient 4 · "Two GPUs learn no faster than one"

The author needed a method of the inner model, and reached through the wrapper.
"""


# %%
def patient(rank, world_size):
    model = DistributedDataParallel(small_model()).module
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with labkit.span("training"):
        for x in batches_of(rank, 20):
            optimizer.zero_grad()
            (loss := model(x).square().mean()).backward()
            optimizer.step()
    return f"last loss {loss.item():.3f}, sum of the weights {model.weight.sum().item():.4f}"


with labkit.record() as recording:
    examine(patient)
print("collectives during training:", len(recording.within("training").calls))

# %% [markdown]
r"""
### Exercise: one model, not two

Train `model` so that the ranks really share it. A launch config can cause the same fault, and the same evidence finds it.
"""


# %% nbgrader={"solution": true, "grade_id": "train_together"}
def train_together(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    ### BEGIN SOLUTION
    wrapped = DistributedDataParallel(model)
    for x in batches:
        optimizer.zero_grad()
        wrapped(x).square().mean().backward()
        optimizer.step()  # together
    ### END SOLUTION


# %%
labkit.check("train_together", train_together)

# %% [markdown]
r"""
### Patient 5 · "It overfits more than it did on one GPU"

The evidence here is the data itself: the examples that each rank sees, in each of three epochs.
"""


# %%
def patient(rank, world_size):
    data = list(range(8))
    loader = DataLoader(data, batch_size=2, sampler=DistributedSampler(data, shuffle=True))
    return [torch.cat(list(loader)).tolist() for epoch in range(3)]


examine(patient)

# %% [markdown]
r"""
### Exercise: a new order each epoch

Return the same list of lists, mended. You built this sampler in lab 02: what did its shuffle depend on?
([pytorch#31771](https://github.com/pytorch/pytorch/issues/31771))
"""


# %% nbgrader={"solution": true, "grade_id": "epoch_orders"}
def epoch_orders(data, epochs):
    sampler = DistributedSampler(data, shuffle=True)
    loader = DataLoader(data, batch_size=2, sampler=sampler)
    ### BEGIN SOLUTION
    orders = []
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        orders.append(torch.cat(list(loader)).tolist())
    return orders
    ### END SOLUTION


# %%
labkit.check("epoch_orders", epoch_orders)

# %% [markdown]
r"""
### Patient 6 · "The more GPUs, the earlier it stops learning"

The learning rate should fall from 1 to 0 over the 12 steps. This program uses accelerate's `prepare`, as most hand-written loops do.
"""


# %%
def patient(rank, world_size, steps=12):
    accelerator, optimizer = Accelerator(cpu=True), torch.optim.SGD(small_model().parameters(), lr=1.0)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(0, 1 - step / steps))
    optimizer, schedule = accelerator.prepare(optimizer, schedule)
    rates = []
    for _ in range(steps):
        rates.append(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()
    return rates


rates = {f"{n} rank(s)": labkit.spawn(patient, world_size=n)[0] for n in [1, 2, 4]}
plots.lines(rates, title="The same program on more ranks", ylabel="learning rate")

# %% [markdown]
r"""
### Exercise: the schedule

accelerate assumes that you counted the steps *before* the data was divided among the ranks, and makes up for it. Here `steps` is already
each rank's count. Return the rates of that loop, mended for any number of ranks, which is `accelerator.num_processes`.
([accelerate#2142](https://github.com/huggingface/accelerate/issues/2142))
"""


# %% nbgrader={"solution": true, "grade_id": "learning_rates"}
def learning_rates(steps):
    accelerator, optimizer = Accelerator(cpu=True), torch.optim.SGD(nn.Linear(4, 4).parameters(), lr=1.0)
    ### BEGIN SOLUTION
    total = steps * accelerator.num_processes
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(0, 1 - step / total))
    ### END SOLUTION
    optimizer, schedule = accelerator.prepare(optimizer, schedule)
    rates = []
    for _ in range(steps):
        rates.append(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()
    return rates


# %%
labkit.check("learning_rates", learning_rates)

# %% [markdown]
r"""
### Patient 7 · "My adapter file is a few kilobytes, and will not load"

The run used DeepSpeed ZeRO-3, and saved the trainable parameters. Here are their shapes.
"""


# %%
def patient(rank, world_size):
    model = small_model()
    parallel.shard_with_zero3(model)
    return {name: list(p.detach().shape) for name, p in model.named_parameters() if p.requires_grad}


if importlib.util.find_spec("deepspeed"):
    examine(patient)
else:
    print("This patient needs DeepSpeed, which runs on Linux.")

# %% [markdown]
r"""
### Exercise: gather before you save

Between uses, ZeRO-3 leaves an empty tensor in each weight's place. Inside `with deepspeed.zero.GatheredParameters(p):` it is whole, and
afterwards it is empty again. Return the trainable parameters' real values, by name.
([peft#2071](https://github.com/huggingface/peft/issues/2071))
"""


# %% nbgrader={"solution": true, "grade_id": "adapter_state"}
def adapter_state(model):
    import deepspeed

    ### BEGIN SOLUTION
    state = {}
    for name, p in model.named_parameters():
        if p.requires_grad:
            with deepspeed.zero.GatheredParameters(p):
                state[name] = p.detach().clone()
    return state
    ### END SOLUTION


# %%
labkit.check("adapter_state", adapter_state)

# %% [markdown]
r"""
## Ward C · Wrong on any number of ranks

Comparing with one process cannot find these, because one process is wrong too. Compare with the *simplest* version: no padding, no
packing, full precision.

### Patient 8 · "The answers are right, and then it rambles on"

Many models have no padding token, and people use the stop token in its place. Here both are token 2. We train the tiny model to count
and then stop.
"""

# %%
STOP, examples = 2, [[5, 6, 7, 2], [5, 6, 7, 2], [9, 8, 2]]
ids = torch.tensor([example + [STOP] * (4 - len(example)) for example in examples])
labels = ids.masked_fill(ids == STOP, -100)  # padding carries no loss

model = labkit.tiny_model("tiny")
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for _ in range(60):
    optimizer.zero_grad()
    (loss := model(ids, labels=labels).loss).backward()
    optimizer.step()

print(f"loss {loss.item():.2f}; from 5 it writes", model.generate(torch.tensor([[5]]), max_new_tokens=10)[0].tolist())
print("labels:", labels.tolist())

# %% [markdown]
r"""
### Exercise: learn to stop

Each example ends with its stop token. Pad them on the right with `pad`, and return the input ids and the labels. For your own data,
`labkit data FILE` shows which tokens carry loss. ([trl#976](https://github.com/huggingface/trl/issues/976))
"""


# %% nbgrader={"solution": true, "grade_id": "padded_labels"}
def padded_labels(examples, pad):
    longest = max(len(example) for example in examples)
    ### BEGIN SOLUTION
    ids = torch.tensor([example + [pad] * (longest - len(example)) for example in examples])
    labels = torch.tensor([example + [-100] * (longest - len(example)) for example in examples])
    return ids, labels
    ### END SOLUTION


# %%
labkit.check("padded_labels", padded_labels)

# %% [markdown]
r"""
### Patient 9 · "Packing made it faster, and a little worse"

**Packing** joins short documents into one row, so that no compute goes to padding. A document's logits should not depend on what was
packed before it.
"""

# %%
model, documents = labkit.tiny_model("tiny"), [[11, 12, 13, 14, 15], [21, 22, 23, 24]]
with torch.no_grad():
    separate = torch.cat([model(torch.tensor([document])).logits[0] for document in documents])
    packed = model(torch.tensor([documents[0] + documents[1]])).logits[0]

gaps = (packed - separate).abs().amax(dim=1).tolist()
plots.lines({"gap": gaps}, dots=["gap"], title="Packed against separate: five tokens, then four", xlabel="token", ylabel="largest difference")

# %% [markdown]
r"""
### Exercise: keep documents apart

Return the logits, `[tokens, vocabulary]`, from **one** call on one row. transformers keeps documents apart if `position_ids` start again
from 0 for each, but only when it has no `attention_mask` and no cache (`use_cache`). ([trl#1230](https://github.com/huggingface/trl/issues/1230))
"""


# %% nbgrader={"solution": true, "grade_id": "packed_logits"}
def packed_logits(model, documents):
    ids = torch.tensor([[token for document in documents for token in document]])
    ### BEGIN SOLUTION
    positions = torch.cat([torch.arange(len(document)) for document in documents])[None]
    return model(ids, position_ids=positions, use_cache=False).logits[0]
    ### END SOLUTION


# %%
labkit.check("packed_logits", packed_logits)

# %% [markdown]
r"""
### Patient 10 · "It learns with DeepSpeed, and not with FSDP"

The model was loaded in bf16 to save memory. DeepSpeed always keeps an fp32 master copy, and PyTorch keeps only what you give it.
"""

# %%
curves = {}
for dtype in [torch.float32, torch.bfloat16]:
    weight, curve = torch.ones(1, dtype=dtype, requires_grad=True), []
    optimizer = torch.optim.AdamW([weight], lr=1e-3, weight_decay=0)
    for _ in range(300):
        optimizer.zero_grad()
        F.mse_loss(weight, torch.full_like(weight, 2)).backward()
        optimizer.step()
        curve.append(weight.item())
    curves[str(dtype)] = curve

print("the next bf16 value after 1 is", 1 + torch.finfo(torch.bfloat16).eps)
plots.lines(curves, title="One weight on its way from 1 to 2", ylabel="weight")

# %% [markdown]
r"""
### Exercise: a master copy

Take `steps` of plain gradient descent, and return the final weight. `weight` is bf16, and `gradient_of` must be given bf16, as a fast
forward pass would be. Make the small updates count. ([accelerate#2624](https://github.com/huggingface/accelerate/issues/2624))
"""


# %% nbgrader={"solution": true, "grade_id": "descend"}
def descend(weight, gradient_of, lr, steps):
    ### BEGIN SOLUTION
    master = weight.float()
    for _ in range(steps):
        master -= lr * gradient_of(master.bfloat16())
    return master.bfloat16()
    ### END SOLUTION


# %%
labkit.check("descend", descend)

# %% [markdown]
r"""
## Before you rent anything

Some faults can be read straight from the config. This one looks fine, and has two.
"""

# %% language="bash"
# mkdir -p configs/lab10
# cat > configs/lab10/suspect.yaml <<'END'
# distributed_type: FSDP
# num_processes: 8
# mixed_precision: bf16
# fsdp_config:
#   fsdp_version: 2
#   fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
#   fsdp_transformer_layer_cls_to_wrap: LlamaDecoderLayer
#   fsdp_sharding_strategy: SHARD_GRAD_OP
# END
# labkit doctor configs/lab10/suspect.yaml --model Qwen3-8B | fold -s -w 110

# %% [markdown]
r"""
## On GPUs

Outside labkit, set `TORCH_DISTRIBUTED_DEBUG=DETAIL`, and PyTorch checks that the ranks agree on each collective. For a run that hangs
already, `py-spy dump` shows where each process stands. Then shrink the run to a tiny model on two CPU ranks. All ten of these faults
survive that, and there an experiment takes a second.

## Remember

- In a hang, suspect the rank that is *not* waiting.
- Anything that differs by rank (data, an `if`, an idle expert) must not decide whether a collective runs.
- Look at the data, the learning rate and the saved file, not only at the loss.
- Prove a run against one process, with a control that fails. That is the whole course.

## Read more

- Bekman, [Machine Learning Engineering](https://github.com/stas00/ml-engineering): the chapters on debugging.
- Grattafiori et al., [The Llama 3 Herd of Models](https://arxiv.org/abs/2407.21783), 2024, section 3.3: what fails on 16,000 GPUs.
"""
