# %% [markdown]
r"""
# Lab 10 · Debugging clinic

**The run hangs. Or worse, it finishes. Where is the fault?**

This lab is a clinic with thirteen patients. Each patient is a program with a fault, and faults of each kind have cost real people days of work. You are told only what the program's author would tell you.
For each patient, look at the symptom, collect evidence, and say what is wrong. Only then write the fix, which we call the cure.

Finding the fault is the skill that this lab teaches, so open the hints only after you have tried. At the end you build a test that finds many of these faults before anyone rents a GPU.

*You need:* labs 02, 05 and 07. *It takes:* 4 hours of your time. The computer needs 1 minute.
"""

# %% tags=["parameters"]
TIER = "cpu"

# %% tags=["setup"]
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

# %% [markdown]
r"""
## How to examine a patient

Trying out guesses is slow when each try needs a cluster. So first make the run **small**: use a tiny model, two CPU ranks and a few steps. Most faults still appear in such a run, and an experiment then takes only a second.

Next, ask the three questions in the picture, in their order. Each answer rules out a whole family of causes. Wards A, B and C of this lab follow the three questions.

![Three questions in a row. If the run does not finish, the ranks disagree or one has died. If it does not equal one process, the fault is in the parallelism. If it does not equal the simplest version, the fault is in the data or the precision.](figures/triage.png)

You have four tools:

- `labkit.RankError` tells you which rank stopped, and at which line.
- `labkit.record()` shows which messages were really sent.
- `labkit.MemoryTracker` shows how much memory is held.
- A run in **one process** tells you what the result should have been.

Change the patients' cells as much as you like. Add `print` calls, and remove lines to see what changes.
"""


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

Without labkit, each of the next three programs would wait with no message until a time-out ends it. A hang means that the ranks disagree about which collective comes next.

![Three ranks have each made three all-reduces. Ranks 0 and 2 wait in a fourth, and will report a time-out. Rank 1 never calls it, and reports nothing.](figures/hang.png)

The time-out error comes from the ranks that are waiting, but they are usually not at fault. Find the rank that is *not* waiting. Then ask what is different about that rank's data, or about its path through the code.
Remember that many collectives are not visible in the code. They happen inside `backward()`, inside a wrapper's forward pass, or inside a function that saves the model.
"""

# %% [markdown]
r"""
### Patient 1 · "It stops at the very end of the epoch"
"""


# %%
def read_files(rank, world_size):
    sizes = [3, 1, 2, 3]  # the batches in each file
    return batches_of(rank, count=sum(sizes[rank::world_size]))


def patient(rank, world_size):
    model = DistributedDataParallel(small_model())
    for x in read_files(rank, world_size):
        model(x).square().mean().backward()


examine(patient)

# %% [markdown]
r"""
### Exercise: cure patient 1

Train `model` in place on this rank's `batches`, in their order, and do not drop any batch. The ranks may have different numbers of batches. In each step, average the gradients over only those ranks that still have a batch.
All the ranks must end with the same weights.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

How many batches does each rank of the patient have? Under DDP, which line of the loop contains a collective?

### Hint 2

Each `backward()` makes an all-reduce, so the rank with one more batch waits for ever. A rank that has run out of batches must keep taking part in the all-reduces. You can do that by hand: agree on the number of steps, and let such a rank send zeros.
DDP also has a method for exactly this. Read `help(DistributedDataParallel.join)` to its end, because you need one of its options.

### Hint 3

Rank 0 has 3 batches, and rank 1 has 2. In the third step, rank 0 has the gradient 6, and rank 1 contributes 0. The sum must be divided by 1, the number of ranks with a batch, and not by 2.
By default, `join` divides by the world size. Use it in a `with` statement around an ordinary training loop, and turn that default off. At its end, `join` also copies the final weights to the ranks that finished early.

### Why the answer works

Inside `join`, a rank that has no more batches answers the other ranks' all-reduces with zeros. The option makes DDP divide by the number of ranks that are still training. A real report of this fault is [pytorch#33148](https://github.com/pytorch/pytorch/issues/33148).
"""

# %% [markdown]
r"""
### Patient 2 · "Training finishes, and saving never does"
"""


# %%
def patient(rank, world_size):
    model = fully_shard(small_model(), mesh=dist.init_device_mesh("cpu", (world_size,)))
    if rank == 0:
        torch.save({name: tensor.full_tensor() for name, tensor in model.state_dict().items()}, "clinic.pt")


examine(patient)

# %% [markdown]
r"""
### Exercise: cure patient 2

`model` is sharded with FSDP2. Write its whole state dict to `path` with `torch.save`, as a dict of ordinary tensors. Only rank 0 may write the file.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Which call in the patient's last line is a collective? Which ranks reach that call?

### Hint 2

`full_tensor()` is an all-gather, so every rank must call it. Split the patient's line into two parts. Every rank builds the dict of whole tensors. Only the writing of the file goes inside the `if`.

### Hint 3

The model has a weight and a bias, and there are two ranks. In the patient, rank 0 starts two all-gathers, and rank 1 starts none. In the cure, both ranks make both all-gathers, so both get the whole dict.
Rank 1 then does nothing with its copy, and rank 0 saves its own.

### Why the answer works

The gathering needs every rank's shard, and only the writing must happen once. So the `if` goes around the writing alone. A real report of this fault is [accelerate#2000](https://github.com/huggingface/accelerate/issues/2000).
"""

# %% [markdown]
r"""
### Patient 3 · "It hangs on some batches, and not on others"

Here every rank runs the same code, and has the same number of batches.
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
### Exercise: cure patient 3

Change `forward` so that it works under DDP with its default options, and gives the same output. It must still be a mixture of experts, so no expert may compute on the other experts' tokens.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

In lab 02, what did a bucket wait for before it was sent? On rank 1 of the patient, does every parameter get a gradient?

### Hint 2

An expert that does not run gets no gradient, so its hook is never called, and its bucket is never sent. Every expert must be part of the computation on every rank. Try what a linear layer does when its input has zero rows.

### Hint 3

Rank 1's tokens all choose expert 0. For expert 1, the mask selects an input of the shape [0, 4]. A linear layer accepts that, and returns an output of the shape [0, 4].
In the backward pass, its weight gets a gradient of zeros, which is enough for DDP. So the cure is the patient's loop with one line less.

### Why the answer works

Running an expert on zero rows costs almost nothing, and it puts the expert's parameters into autograd's graph. They then get a gradient of zeros, so every bucket is sent on every rank. A real report of this fault is [LlamaFactory#3102](https://github.com/hiyouga/LlamaFactory/issues/3102).
"""

# %% [markdown]
r"""
All three patients had the same kind of fault. Something that differs between the ranks decided whether a collective was called. In patient 1 it was the amount of data, in patient 2 the rank's number, and in patient 3 the router's choice.
"""

# %% [markdown]
r"""
## Ward B · It differs from one process

The next four programs finish with no error, and their loss falls. But a falling loss proves very little. It also falls with half of the data, with the wrong learning rate, and with gradients of the wrong size.
So compare each program with the plain one-process program that it should equal. Compare things that tell you more: the weights on each rank, the examples that each rank takes, the learning rate, and the saved file.
"""

# %% [markdown]
r"""
### Patient 4 · "Two GPUs learn no faster than one"
"""


# %%
def build():
    model = DistributedDataParallel(small_model())
    return getattr(model, "module", model)


def patient(rank, world_size):
    model = build()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in batches_of(rank, 20):
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        optimizer.step()
    return f"last loss {loss.item():.3f}"


examine(patient)

# %% [markdown]
r"""
### Exercise: cure patient 4

Train `model` in place on this rank's `batches`, with one step for each batch and with the patient's loss. The result must equal that of one process that takes all the ranks' batches of each step together.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Make the patient return the sum of its weights. Are the two ranks' sums equal? Then run it inside `labkit.record()`. How many all-reduces are there?

### Hint 2

There are no all-reduces, so each rank trains its own model. Look at what `build` returns. DDP averages the gradients only if the forward pass goes through the DDP wrapper, and not through the model inside it.

### Hint 3

Wrap the model in DDP once, before the loop, and keep the wrapper in a variable. For each batch, clear the gradients, call the *wrapper*, go backward from the loss, and take a step.
The optimizer can keep the model's own parameters, because the wrapper shares them.

### Why the answer works

DDP prepares its all-reduces in its own forward pass. The patient threw the wrapper away, so nothing was ever averaged. A wrong launch config can cause the same symptom, and comparing the ranks' weights finds that too.
"""

# %% [markdown]
r"""
### Patient 5 · "It ends a little worse than it did on one GPU"

On one GPU, the `DataLoader` had `shuffle=True`. The author has replaced that with a `DistributedSampler`, and has changed nothing else.
"""


# %%
def patient(rank, world_size):
    data = list(range(8))
    loader = DataLoader(data, batch_size=2, sampler=DistributedSampler(data, shuffle=True))
    return [torch.cat(list(loader)).tolist() for epoch in range(3)]


examine(patient)

# %% [markdown]
r"""
### Exercise: cure patient 5

Return one list for each of the `epochs`, with the examples that this rank takes in that epoch, as a correct run would take them. In every epoch, the ranks together must take all of `data`.
Each epoch must shuffle the data in a new way.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Compare the three epochs in the patient's output. You wrote this sampler in lab 02. What did its random seed depend on?

### Hint 2

The sampler shuffles with a seed that is made from the epoch's number. It does not count the epochs itself, so that number stays 0 unless you change it. Tell the sampler the number *before* you read each epoch from the loader.

### Hint 3

The patient gives rank 0 the same four examples in the same order in all three epochs. In the cure, loop over the epoch numbers. For each one, call the sampler's method `set_epoch`, and then join the loader's batches into one list as the patient does.

### Why the answer works

Every rank sets the same epoch number, so all the ranks still shuffle in the same way, and their shards do not overlap. But each epoch gets a new shuffle. A real report of this fault is [pytorch#31771](https://github.com/pytorch/pytorch/issues/31771).
"""

# %% [markdown]
r"""
### Patient 6 · "The more GPUs, the earlier it stops learning"

Like many hand-written training loops, this program passes its optimizer and its learning rate schedule to accelerate's `prepare`, which adapts them to several ranks. The program trains one weight towards the value 10.
"""


# %%
def patient(rank, world_size, steps=12):
    accelerator, weight = Accelerator(cpu=True), nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.SGD([weight], lr=1.0)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(0, 1 - step / steps))
    optimizer, schedule = accelerator.prepare(optimizer, schedule)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := 0.1 * (weight - 10) ** 2).backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return losses


plots.lines({f"{n} rank(s)": labkit.spawn(patient, world_size=n)[0] for n in [1, 2, 4]}, title="The same program on more ranks", ylabel="loss")

# %% [markdown]
r"""
### Exercise: cure patient 6

The given loop is like the patient's. It takes `steps` steps, and returns the learning rate of each. Create its `schedule`. On any number of ranks, the rate must fall in a straight line. It is 1 in the first step, and would reach 0 after the last step.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Make the patient return its learning rates instead of its losses. On two ranks, after how many steps does the rate reach 0? And on four ranks?

### Hint 2

accelerate assumes that you counted your steps *before* the data was divided among the ranks. To make up for that, each call of the prepared schedule's `step` advances the real schedule once for every rank.
Here `steps` is already the count for each rank. So make the schedule longer, by the factor `accelerator.num_processes`.

### Hint 3

With `steps` = 4 on two ranks, the rates should be 1, 0.75, 0.5 and 0.25. The prepared schedule is at the positions 0, 2, 4 and 6 in those steps. The patient's schedule has the length 4, which gives 1, 0.5, 0 and 0.
A schedule of the length 8 gives the right rates.

### Why the answer works

The prepared schedule advances by the number of ranks in each step, so its length must be multiplied by that number. Logging the learning rate finds this fault at once. A real report of it is [accelerate#2142](https://github.com/huggingface/accelerate/issues/2142).
"""

# %% [markdown]
r"""
### Patient 7 · "My adapter file is a few kilobytes, and will not load"

The run used DeepSpeed's ZeRO-3, and its loss looked normal.
"""


# %%
def patient(rank, world_size):
    model = small_model()
    parallel.shard_with_zero3(model)
    state = {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}
    try:
        small_model().load_state_dict(state)
    except RuntimeError as error:
        return str(error).splitlines()[1].strip()


if lab.has("deepspeed", "this patient"):
    examine(patient)

# %% [markdown]
r"""
### Exercise: cure patient 7

`model` is sharded as in the patient. Return a dict from the name of each trainable parameter to its real, whole values. Leave out the frozen parameters.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Print the shapes of the tensors in the patient's `state`. In lab 05, what did a ZeRO-3 parameter hold while it was not in use?

### Hint 2

While a parameter is not in use, ZeRO-3 leaves an empty tensor in its place. The parameter is whole only inside a block of DeepSpeed's context manager `zero.GatheredParameters`, and it is empty again after that block. So take a copy of its values inside the block.

### Hint 3

Take a weight of 4 × 4. Outside the block its shape is [0], and inside the block it is [4, 4]. If you store the parameter itself in the dict, the dict has an empty tensor again after the block.
Loop over the named parameters, skip the frozen ones, and enter the block for each of the others. Every rank must do this, because entering the block is an all-gather.

### Why the answer works

The block gathers the parameter from all the ranks, and the copy stays whole after DeepSpeed has emptied the parameter again. Load a saved file once before you trust it. A real report of this fault is [peft#2071](https://github.com/huggingface/peft/issues/2071).
"""

# %% [markdown]
r"""
## Ward C · Wrong on any number of ranks

A comparison with one process cannot find the next three faults, because one process is wrong too. Compare with the *simplest* version of the program instead. That version takes one example at a time, with no padding, no packing and full precision.

Batching, padding, packing and low precision are there only for speed, and none of them should change the result by more than rounding. So if the result changes when you remove one of them, you have found the fault.
"""

# %% [markdown]
r"""
### Patient 8 · "The answers are right, and then it rambles on"

We train the tiny model to count and then to stop. A model stops by writing its end-of-sequence token, which we call the stop token. Here that token is 2.
"""

# %%
STOP = 2
PAD = STOP  # this model has no padding token
examples = [[5, 6, 7, STOP], [5, 6, 7, STOP], [9, 8, STOP]]
ids = torch.tensor([example + [PAD] * (4 - len(example)) for example in examples])
labels = ids.masked_fill(ids == PAD, -100)

model = labkit.tiny_model("tiny")
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for _ in range(60):
    optimizer.zero_grad()
    (loss := model(ids, labels=labels).loss).backward()
    optimizer.step()

print(f"loss {loss.item():.2f}; from 5 it writes", model.generate(torch.tensor([[5]]), max_new_tokens=10)[0].tolist())

# %% [markdown]
r"""
### Exercise: cure patient 8

`examples` is a list of lists of tokens. Pad them on the right with the token `pad`. Return the input ids and the labels, as two tensors of the shape `[examples, longest]`.
The model must learn every real token, and no padding. Do not shift the labels by one position, because the model does that itself.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Print the patient's `labels`. A model learns only the tokens whose label is not -100. Which token does it never learn?

### Hint 2

The patient finds the padding by its *value*. But the padding token is also the stop token, so the real stop tokens get the label -100 too. Find the padding by its *position* instead: it is whatever comes after the end of each example.

### Hint 3

Take the example [9, 8, 2], where 2 is both the stop token and `pad`, and a longest length of 4. Its input ids are [9, 8, 2, 2]. The patient's labels are [9, 8, -100, -100], and the right labels are [9, 8, 2, -100].
So pad each example twice: once with `pad` for the ids, and once with -100 for the labels.

### Why the answer works

The stop token was never a training target, so its probability fell, and the model did not stop. Masking by position keeps the real stop tokens. For your own data, `labkit data FILE` shows which tokens are in the loss. A real report of this fault is [trl#976](https://github.com/huggingface/trl/issues/976).
"""

# %% [markdown]
r"""
### Patient 9 · "Packing made it faster, and a little worse"

**Packing** joins several short documents into one row, so that no computation is wasted on padding. The next cell computes the logits of two documents in two ways: packed into one row, and each on its own. It shows the difference for each token.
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
### Exercise: cure patient 9

`documents` is a list of lists of tokens. Return the logits that the documents would have if each ran on its own, joined into one tensor of the shape `[tokens, vocabulary]`. Call the model only **once**, on one packed row.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

In the chart, the first document is right and the second is wrong. With causal attention, which tokens can a token of the second document see?

### Hint 2

The second document's tokens also attend to the first document. They need an attention mask that ends at the boundary between the documents:

![Two attention masks for a row of two documents. With one causal mask, the second document's tokens also see the first's. With a mask for each document, they see only their own.](figures/packing.png)

transformers builds that mask itself, if you pass `position_ids` that start again from 0 for each document. But it does so only when you pass no `attention_mask`, and turn off its cache of keys and values with `use_cache=False`.

### Hint 3

For documents of 3 and 2 tokens, the position ids are [[0, 1, 2, 0, 1]]. They need the same shape as `ids`, which has one row. Make one range of numbers for each document, and join the ranges.
The model returns logits of the shape [1, 5, vocabulary], so remove the first dimension.

### Why the answer works

Position ids that restart do two things. They give each token the position that it would have on its own, and they show transformers where the documents' boundaries are. A real report of this fault is [trl#1230](https://github.com/huggingface/trl/issues/1230).
"""

# %% [markdown]
r"""
### Patient 10 · "It learns with DeepSpeed, and hardly at all with FSDP"

Both runs had the same model, the same data and the same learning rate. The author has reduced the FSDP run to the next cell. In it, one weight should move from 1 towards 2.
"""

# %%
weight, curve = torch.ones(1, dtype=torch.bfloat16, requires_grad=True), []
optimizer = torch.optim.AdamW([weight], lr=1e-3, weight_decay=0)
for _ in range(300):
    optimizer.zero_grad()
    F.mse_loss(weight, torch.full_like(weight, 2)).backward()
    optimizer.step()
    curve.append(weight.item())

print(f"after 300 steps the weight is {curve[-1]}, and its gradient is {weight.grad.item()}")

# %% [markdown]
r"""
### Exercise: cure patient 10

`weight` is a bf16 tensor. Take `steps` steps of plain gradient descent with the learning rate `lr`, and return the final weight. Call `gradient_of(w)` once in each step, to get the gradient.
You must give it a bf16 tensor, because a fast forward pass needs bf16 weights.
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

# %% [markdown] tags=["hints"]
r"""
### Hint 1

The patient's gradient is not zero, so the update is lost somewhere. What is the next bf16 value above 1? How large is one update?

### Hint 2

Near 1, the bf16 values are about 0.008 apart, so an update of 0.001 is rounded away. Lab 03's remedy was to keep master weights. Keep an fp32 copy of the weight for the whole loop, and apply the updates to that copy.
In each step, give `gradient_of` a bf16 version of the copy.
(DeepSpeed makes such a copy by itself. FSDP updates the weights in the type in which they were loaded. That is why the two differ.)

### Hint 3

The weight starts at 1, and each update is 0.001. The fp32 copy becomes 1.001, 1.002, 1.003, 1.004 and so on. Its bf16 version stays at 1 for three steps, and then jumps to 1.0078.
No update is lost, as long as you never make the fp32 copy again from the bf16 version.

### Why the answer works

The small updates add up in fp32, and only the forward pass sees rounded values. DeepSpeed always keeps fp32 master weights. PyTorch updates the weights in the type that you gave it. A real report of this fault is [accelerate#2624](https://github.com/huggingface/accelerate/issues/2624).
"""

# %% [markdown]
r"""
## Ward D · Whole programs

Real programs are longer than six lines. In the next three programs, most of the lines are correct, and more than one thing may be wrong. It would be slow to find the faults by reading every line. So measure first, and let the measurement tell you which lines to read.

For each cure, copy the program into the answer's cell, and change as little as you can.
"""

# %% [markdown]
r"""
### Patient 11 · "It fits, and then it runs out of memory"

Suppose that the card has 8 MB of memory. One step fits easily. But the run runs out of memory after some steps, and that happens sooner when the validation set is larger.
"""


# %%
def patient_11(model, batches, validation):
    """Each batch is inputs and labels. Returns the validation losses, and a few logits from each step, for a log."""
    wrapped = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    validation_losses, samples = [], []
    for step, (x, labels) in enumerate(batches, 1):
        model.train()
        logits = wrapped(x)
        loss = F.cross_entropy(logits, labels)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        samples.append(logits[0, :4].detach())

        if step % 8 == 0:
            model.eval()
            total = torch.zeros(())
            for x, labels in validation:
                total = total + F.cross_entropy(model(x), labels) / len(validation)
            total = total.detach()
            dist.all_reduce(total, dist.ReduceOp.AVG)
            validation_losses.append(total.item())
    return validation_losses, samples


def memory_of(rank, world_size, program):
    torch.manual_seed(rank)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 500))
    data = [(torch.randn(128, 8), torch.randint(500, (128,))) for _ in range(40)]
    with labkit.MemoryTracker(model) as tracker:
        program(model, data[:24], data[24:])
    return [size / 1e6 for size in tracker.history]


history = labkit.spawn(memory_of, patient_11)[0]
plots.lines({"held": history, "the card": [8] * len(history)}, title="24 steps of patient 11", xlabel="allocations and releases, in order", ylabel="MB")

# %% [markdown]
r"""
### Exercise: cure patient 11

Return the same results as the patient, and train the same model. Your memory must not grow with the number of steps, and it must not grow with the size of the validation set.
"""


# %% nbgrader={"solution": true, "grade_id": "steady_memory"}
def steady_memory(model, batches, validation):
    ### BEGIN SOLUTION
    wrapped = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    validation_losses, samples = [], []
    for step, (x, labels) in enumerate(batches, 1):
        model.train()
        logits = wrapped(x)
        F.cross_entropy(logits, labels).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        samples.append(logits[0, :4].detach().clone())  # a view would keep all the logits

        if step % 8 == 0:
            model.eval()
            with torch.no_grad():  # or the sum keeps every batch's activations, for a backward that never comes
                total = sum(F.cross_entropy(model(x), labels) for x, labels in validation) / len(validation)
            dist.all_reduce(total, dist.ReduceOp.AVG)
            validation_losses.append(total.item())
    return validation_losses, samples
    ### END SOLUTION


# %%
labkit.check("steady_memory", steady_memory)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

The chart shows two separate problems: a steady slope, and some tall spikes. Which line runs in every step and keeps something? Which part of the program runs only at the spikes?

### Hint 2

For the slope, remember from lab 04 that a slice is a view, which keeps the whole tensor in memory. `detach` does not change that. For the spikes, `model.eval()` changes layers such as dropout, but it does not turn autograd off.
So the sum of the validation losses keeps the activations of every validation batch.

### Hint 3

One batch's logits are 128 × 500 values, or 256 kB. The patient keeps a view of 4 of those values in each step, so 24 steps keep 6 MB. A copy of the 4 values takes 16 bytes.
So make two changes. Store a copy of the sample, and run the validation loop inside `torch.no_grad()`.

### Why the answer works

The copy lets each step's logits be freed. Under `no_grad`, autograd keeps no activations for a backward pass that never comes, so only one validation batch is in memory at a time.
"""

# %% [markdown]
r"""
### Patient 12 · "The loss turns to NaN, on every rank at once"

The author has already lowered the learning rate and added gradient clipping, but the run still fails at the same step. The model is one attention layer. The id 0 is padding, and the padding is on the left of each row.
Each rank has its own data, so a run on fewer ranks may never meet the batch that causes the fault.
"""


# %%
def patient_12(model, batches):
    """Each batch is ids of [examples, tokens]. Returns each step's loss."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for ids in batches:
        real = ids != 0
        x = model["embedding"](ids)
        q, k, v = model["attention"](x).chunk(3, dim=-1)
        earlier = torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool).tril()
        visible = earlier & real[:, None, :]
        scores = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(~visible, -torch.inf)
        logits = model["head"](x + scores.softmax(dim=-1) @ v)

        targets = ids[:, 1:].masked_fill(~real[:, :-1], -100)
        tokens = (targets != -100).sum()
        dist.all_reduce(tokens)
        loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), targets.flatten(), reduction="sum") / tokens

        optimizer.zero_grad()
        loss.backward()
        for p in model.parameters():
            dist.all_reduce(p.grad)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        dist.all_reduce(loss := loss.detach())
        losses.append(loss.item())
    return losses


def losses_of(rank, world_size, program):
    torch.manual_seed(0)
    model = nn.ModuleDict({"embedding": nn.Embedding(20, 8), "attention": nn.Linear(8, 24), "head": nn.Linear(8, 20)})
    lengths = torch.randint(6, 40, (world_size, 8, 4), generator=torch.Generator().manual_seed(11)).clamp(max=7)[rank]
    batches = torch.randint(1, 20, (world_size, 8, 4, 7))[rank] * (torch.arange(7, 0, -1) <= lengths[..., None])
    return [round(loss, 2) for loss in program(model, list(batches))]


for rank, losses in enumerate(labkit.spawn(losses_of, patient_12)):
    print(f"rank {rank}: {losses}")

# %% [markdown]
r"""
### Exercise: cure patient 12

Return the losses, and train the model, exactly as if each example went through the model on its own, with no padding. A step's loss is still the mean over all its tokens. Do not skip a step or set its gradient to zero, because that only hides the fault.
"""


# %% nbgrader={"solution": true, "grade_id": "finite_losses"}
def finite_losses(model, batches):
    ### BEGIN SOLUTION
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for ids in batches:
        real = ids != 0
        x = model["embedding"](ids)
        q, k, v = model["attention"](x).chunk(3, dim=-1)
        earlier = torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool).tril()
        itself = torch.eye(ids.shape[1], dtype=torch.bool)
        visible = (earlier & real[:, None, :]) | itself  # padding on the left would otherwise see nothing at all
        scores = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(~visible, -torch.inf)
        logits = model["head"](x + scores.softmax(dim=-1) @ v)

        targets = ids[:, 1:].masked_fill(~real[:, :-1], -100)
        tokens = (targets != -100).sum()
        dist.all_reduce(tokens)
        loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), targets.flatten(), reduction="sum") / tokens

        optimizer.zero_grad()
        loss.backward()
        for p in model.parameters():
            dist.all_reduce(p.grad)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        dist.all_reduce(loss := loss.detach())
        losses.append(loss.item())
    return losses
    ### END SOLUTION


# %%
labkit.check("finite_losses", finite_losses)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

A NaN on one rank reaches all the other ranks in the next all-reduce, and it shows in the loss only one step later. So test each rank's gradients *before* the all-reduce, and print the first batch that fails. What is special about that batch?

### Hint 2

That batch is the first one with padding. A padding token on the left has only padding before it, so the mask hides every key from it. The softmax of a row that holds only $-\infty$ is NaN.
The loss ignores that position, but the backward pass multiplies the NaN by 0, which is still NaN. Make sure that every row of the mask has at least one visible key, without changing what the real tokens see.

### Hint 3

Take the ids [0, 5, 6]. In the patient's mask, position 0 sees nothing, position 1 sees itself, and position 2 sees positions 1 and 2. Now let every position also see *itself*.
Only the first row changes, because the real tokens could already see themselves. `torch.eye` makes the diagonal, and `|` combines two masks.

### Why the answer works

With the diagonal visible, the softmax of every row is finite. The padding positions compute some value, but no real token sees them and they have no loss, so their gradient is exactly zero.
"""

# %% [markdown]
r"""
### Patient 13 · "Sixteen GPUs are slower than eight"

The results of this program are right, and on one node its speed was acceptable. On two nodes, the GPUs wait for most of the time. Timing it on a laptop would tell you little about that, but a recording of its messages does.
"""


# %%
def patient_13(model, steps):
    """Each step is a list of micro-batches. Returns each step's mean loss and the norm of its gradient."""
    wrapped = DistributedDataParallel(model)
    optimizer, log = torch.optim.SGD(model.parameters(), lr=0.1), []
    for micro_batches in steps:
        optimizer.zero_grad()
        mean_loss = 0.0
        for x in micro_batches:
            loss = wrapped(x).square().mean() / len(micro_batches)
            loss.backward()
            shared = loss.detach().clone()
            dist.all_reduce(shared, dist.ReduceOp.AVG)
            mean_loss += shared.item()

        squares = 0.0
        for p in model.parameters():
            part = p.grad.square().sum()
            dist.all_reduce(part, dist.ReduceOp.AVG)
            squares += part.item()
        optimizer.step()

        for p in model.parameters():
            dist.broadcast(p.detach(), src=0)
        dist.barrier()
        log.append((mean_loss, squares**0.5))
    return log


def traffic_of(program):
    def run(rank, world_size):
        torch.manual_seed(0)
        program(nn.Sequential(*[nn.Linear(256, 256) for _ in range(6)]), torch.randn(4, 8, 16, 256))

    with labkit.record() as recording:
        labkit.spawn(run)
    return recording


recording = traffic_of(patient_13)
calls = recording.to_frame().query("rank == 0")
print(f"4 steps of a model of 1.6 MB: {len(calls)} collectives, of {calls.bytes.sum() / 1e6:.0f} MB")
plots.timeline(recording, "Patient 13")

# %% [markdown]
r"""
### Exercise: cure patient 13

Return the same log as the patient, and train the same model. After the first few steps, in which DDP sets itself up, a step may send the gradient only once. It may make at most three collectives in total.
"""


# %% nbgrader={"solution": true, "grade_id": "lean_steps"}
def lean_steps(model, steps):
    ### BEGIN SOLUTION
    wrapped = DistributedDataParallel(model)
    optimizer, log = torch.optim.SGD(model.parameters(), lr=0.1), []
    for micro_batches in steps:
        optimizer.zero_grad()
        losses = []
        with wrapped.no_sync():
            for x in micro_batches[:-1]:
                losses.append(wrapped(x).square().mean() / len(micro_batches))
                losses[-1].backward()
        losses.append(wrapped(micro_batches[-1]).square().mean() / len(micro_batches))
        losses[-1].backward()

        mean_loss = sum(losses).detach()
        dist.all_reduce(mean_loss, dist.ReduceOp.AVG)
        norm = sum(p.grad.square().sum() for p in model.parameters()).sqrt()  # every rank has the same gradient by now
        optimizer.step()
        log.append((mean_loss.item(), norm.item()))
    return log
    ### END SOLUTION


# %%
labkit.check("lean_steps", lean_steps)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

Group the table `calls` by kind and by size. For each group, ask: if these messages were not sent, what would the ranks disagree about?

### Hint 2

There are four kinds of waste. The gradients are all-reduced for every micro-batch, although lab 02's `no_sync` needs that only for the last one. The loss is all-reduced for every micro-batch, and not once.
The gradient's norm is all-reduced, although every rank already has the same gradient. And the weights are broadcast, although they are already equal.

### Hint 3

| in one step with 8 micro-batches and 12 parameters | the patient | the cure |
| --- | --- | --- |
| all-reduces of the whole gradient | 8 | 1 |
| all-reduces of the loss | 8 | 1, of the sum over the micro-batches |
| all-reduces for the norm | 12 | 0 |
| broadcasts and barriers | 13 | 0 |

Both the forward and the backward pass of a micro-batch must be inside `no_sync`.

### Why the answer works

Averaging is linear, so one all-reduce of the sum gives the same result as one for each micro-batch. After DDP's all-reduce, the ranks have equal gradients, and so they compute equal norms and equal weights with no more messages.
"""

# %% [markdown]
r"""
## Before you rent anything

Some faults can be found in the config file, before anything runs. The command `labkit doctor` looks for them. The config in the next cell looks correct, but it has two faults.

> **Predict.** The model is a Qwen3. Which two lines are wrong?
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
The class to wrap was copied from a config for Llama, and no layer of Qwen3 has that name. And `fsdp_sharding_strategy` is a key of FSDP1, which FSDP2 does not use.

To find the other faults, you need a test that runs the training code. You have been doing that test by hand since lab 02: compare the ranks with each other, and with one process.
In the build you write it as a function, which you can then use on any training code. Such a test before a long run is often called a *preflight* test.
"""

# %% [markdown]
r"""
### Build: a preflight test

`preflight(model, batch, loss_of, backward)` runs on every rank.

- `model` is this rank's copy of the model, and has no gradients yet.
- `batch` holds this rank's examples, in the shape `[rows, features]`. The ranks may have different numbers of rows.
- `loss_of(model, batch)` returns the mean loss over a batch. It sends no messages, and you can trust it.
- `backward(model, batch)` is the code to test. All the ranks must call it together, and only once. If it is correct, it leaves in every trainable parameter the gradient that one process would get from all the ranks' rows.

Return the first word in the table that is true for **any** rank. Every rank must return the same word.

| word | meaning |
| --- | --- |
| `"start"` | the ranks' weights were already different before anything ran |
| `"missing"` | a trainable parameter has no gradient. It is correct for a frozen parameter to have none |
| `"nan"` | a gradient holds a value that is not finite |
| `"disagree"` | the ranks have different gradients |
| `"scale"` | the whole gradient equals that of one process times one constant factor, which is not 1 |
| `"wrong"` | the gradient differs from that of one process in some other way |
| `"ok"` | none of the above |

Everything is in `float64`. Rounding causes relative errors below $10^{-9}$, and a fault causes a relative error above $10^{-4}$. The gradients themselves may be very large or very small.
Your test must not hang when only some of the ranks lack a gradient, as in patient 3. Our answer has about 35 lines.
"""


# %% nbgrader={"solution": true, "grade_id": "preflight"}
def preflight(model, batch, loss_of, backward):
    ### BEGIN SOLUTION
    def from_all(value):
        values = [None] * dist.get_world_size()
        dist.all_gather_object(values, value)
        return values

    def flat(tensors):
        return torch.cat([tensor.detach().flatten() for tensor in tensors])

    def differ(got, want):
        return (got - want).norm() > 1e-6 * want.norm()

    # Every decision is made from what all the ranks have sent, so they all decide alike.
    weights = from_all(flat(model.parameters()))
    if any(differ(other, weights[0]) for other in weights):
        return "start"

    trainable = [p for p in model.parameters() if p.requires_grad]
    whole_batch = torch.cat(from_all(batch))
    reference = flat(torch.autograd.grad(loss_of(model, whole_batch), trainable))

    backward(model, batch)
    if any(from_all(any(p.grad is None for p in trainable))):
        return "missing"
    gradients = from_all(flat(p.grad for p in trainable))
    if not all(gradient.isfinite().all() for gradient in gradients):
        return "nan"
    if any(differ(other, gradients[0]) for other in gradients):
        return "disagree"
    if not differ(gradients[0], reference):
        return "ok"
    factor = gradients[0].dot(reference) / reference.dot(reference)
    return "wrong" if differ(gradients[0], factor * reference) else "scale"
    ### END SOLUTION


# %%
labkit.check("preflight", preflight)

# %% [markdown] tags=["hints"]
r"""
### Hint 1

If one rank sees a problem and returns at once, what happens to the other ranks at their next collective? How can you make sure that all the ranks always make the same decision?

### Hint 2

Let every rank collect what all the ranks have, and decide only from that collected data. `dist.all_gather_object` gathers any Python objects, also of different sizes. Join each rank's weights or gradients into one flat vector.
Compare two vectors by the norm of their difference, *relative* to the norm of one of them. For the reference, gather all the batches, and use `torch.autograd.grad`, which does not touch `p.grad`.

### Hint 3

An outline, in the order of the table:

1. Gather the flat weights, including the frozen ones, and compare them.
2. Compute the reference gradient on all the ranks' rows together. Then call `backward`.
3. Gather one true or false value from each rank, which says whether it lacks a gradient.
4. Gather the flat gradients. Test that they are finite, then that they are equal, and then that they equal the reference.
5. If they do not, find the factor that fits best. For a gradient $g$ and the reference $r$, it is $(g \cdot r) / (r \cdot r)$. With $g$ = [2, 4] and $r$ = [1, 2], it is 10 / 5 = 2. If $r$ times that factor equals $g$, the word is `"scale"`.

### Why the answer works

Every rank decides from the same gathered data, so all the ranks return at the same point, and none is left waiting. The flag for a missing gradient is gathered before the gradients, because a missing one cannot be flattened.
A relative comparison works for gradients of any size.
"""

# %% [markdown]
r"""
The next cell uses your test on PyTorch's own DDP, in three situations. Before you run it, decide which word each one should get.
"""

# %%
if labkit.passed("preflight"):

    def mean_square(model, x):
        return model(x).square().mean()

    def examine_ddp(rank, world_size, rows, through_wrapper):
        def backward(model, x):
            wrapped = DistributedDataParallel(model)
            mean_square(wrapped if through_wrapper else wrapped.module, x).backward()

        return preflight(small_model().double(), batches_of(rank, 1)[0][: rows[rank]].double(), mean_square, backward)

    uses = {"as intended": ([8, 8], True), "without the wrapper": ([8, 8], False), "with batches of 8 and 3 rows": ([8, 3], True)}
    for name, use in uses.items():
        print(f"{name:<30}{labkit.spawn(examine_ddp, *use)[0]}")

# %% [markdown]
r"""
<details><summary>Open this when you have decided</summary>

Used as intended, DDP is `"ok"`. If the forward pass skips the wrapper, nothing is averaged, so the word is `"disagree"`. With batches of 8 and 3 rows, the word is `"wrong"`.
DDP gives both ranks the same weight, so each of the 3 rows counts more than each of the 8, as in section 6 of lab 02.

</details>
"""

# %% [markdown]
r"""
## On GPUs

At work you will not have labkit's tools, but there is another tool for each job.

| to find out | use |
| --- | --- |
| which ranks disagree about a collective | the environment variable `TORCH_DISTRIBUTED_DEBUG=DETAIL`, which makes PyTorch compare each call across the ranks |
| where each rank is, in a run that already hangs | `py-spy dump --pid PID`, once for every rank |
| what holds the memory | `torch.cuda.memory_allocated()`, printed in each step, and then PyTorch's memory snapshots |
| which operation made the first NaN in the backward pass | `torch.autograd.set_detect_anomaly(True)` |
| where the time goes | `torch.profiler`, for a few steps |

When a job dies, every rank prints an error. Almost all of those errors say only that the connection to another rank was lost. So look for the *earliest* error in the logs.
"""

# %% [markdown]
r"""
## Review

Answer in a few sentences, or with a short calculation. Double-click the cell below each question to write in it.

**1.** A job on 64 GPUs dies after several hours. 63 ranks report a time-out in an all-reduce, and rank 41 reports nothing. Which rank do you look at? Name two likely causes, and say how you could tell which of them it is.
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_timeout"}
r"""
### BEGIN SOLUTION
At rank 41, the one that was not waiting. Either it took another path through the code, for instance because its data ran out or held an odd batch, or it died or stalled, killed for want of host memory or on a failing card. A stack dump, or the system's log, tells which. So does a rerun with the same data: a fault in the code comes back at the same step, on any hardware.
### END SOLUTION
"""

# %% [markdown]
r"""
**2.** For which of the thirteen patients would your preflight test have returned `"ok"`? Choose three of them. For each, name a simple test that would find its fault.
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_preflight_blind"}
r"""
### BEGIN SOLUTION
Any three of those whose first gradient equals one process's. For example: patient 5, by printing the first examples of two epochs; 6, by logging the learning rate; 7, by loading the saved file at once; 8, by printing which tokens carry loss; 9, by comparing packed logits with separate ones; 10, by counting the
weights that have moved; 11, by printing the memory at each step; 13, by counting a step's collectives.
### END SOLUTION
"""

# %% [markdown]
r"""
**3.** To keep a run going after a NaN, a colleague adds `if loss.isnan(): continue` before `backward()` in a DDP loop. Give two reasons why that is a bad cure.
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_nan_skip"}
r"""
### BEGIN SOLUTION
The loss differs between ranks, so one rank skips its all-reduce while the others make theirs. They then pair gradients of different steps, and the run hangs at its end. The decision must be shared, by an all-reduce of the flag. And it hides the cause: in patient 12 the loss was still finite in the step whose gradient was not, so
the weights were ruined before the test fired.
### END SOLUTION
"""

# %% [markdown]
r"""
## Remember

- First make the run small. Then measure, before you read the code.
- When a run hangs, look at the rank that is *not* waiting.
- Nothing that differs between the ranks may decide whether a collective is called. That includes the data, the rank's number and the router's choices.
- Look at the data, the learning rate and the saved file, and not only at the loss.
- To prove that a run is right, compare it with one process, and include a control that fails.

## Read more

- Bekman, [Machine Learning Engineering](https://github.com/stas00/ml-engineering): the chapters on debugging.
- Grattafiori et al., [The Llama 3 Herd of Models](https://arxiv.org/abs/2407.21783), 2024, section 3.3: what fails on 16,000 GPUs.
"""

# %% [markdown]
r"""
## Hand in

Save the notebook, and run `!labkit grade 10_debugging_clinic.ipynb` in a new cell. It checks the saved file as your instructor
will, on new inputs. Then hand in that one file.

Next: [Lab 11 · Data and evaluation](11_data_and_evaluation.ipynb).
"""
