# %% [markdown]
r"""
# Lab 10 · Debugging clinic

**The run hangs. Or worse, it finishes. Where is the fault?**

Thirteen patients are waiting. Each is a program with a fault of a kind that has cost real people days. You get what its author would tell you, and no more. Look at the symptom, gather evidence, say what is wrong, and only then write the cure.
The hints are behind folds: open them late. At the end you build the test that would have caught many of these before anyone rented a GPU.

*You need:* labs 02, 05 and 07. *It takes:* 4 hours, 1 minute of them computing.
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

Guessing is slow when each guess needs a cluster. So first make the run **small**: a tiny model, two CPU ranks and a few steps. Most faults survive that, and then an experiment takes a second. Next, ask three questions, in this order. Each one rules out a whole family of causes.

![Three questions in a row. If the run does not finish, the ranks disagree or one has died. If it does not equal one process, the fault is in the parallelism. If it does not equal the simplest version, the fault is in the recipe.](figures/triage.png)

You have four instruments. `labkit.RankError` says which rank stopped where. `labkit.record()` shows what was really sent. `labkit.MemoryTracker` shows what is held. And **one process** says what the answer should have been.
Change the patients' cells as much as you like: print things, and take things out.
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

Without labkit, each of these would sit in silence until a time-out. A hang means that the ranks disagree about the next collective.

![Three ranks have each made three all-reduces. Ranks 0 and 2 wait in a fourth, and will report a time-out. Rank 1 never calls it, and reports nothing.](figures/hang.png)

The error will come from the ranks that wait, and tells only half of the story. Find the rank that is *not* waiting, and ask what is different about its data or its path through the code. Remember that many collectives are hidden: in `backward()`, in a wrapper's forward pass, in a save.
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

Train `model` on this rank's `batches`, as they come, and drop none. Each step should average over the ranks that take part in it, and all ranks must end with the same weights.

<details><summary>Hint</summary>

The ranks have five batches and four, and each `backward()` is an all-reduce. Either agree on the number of steps and let a rank with nothing left send zeros, or read `help(DistributedDataParallel.join)`, to the end.
The report: [pytorch#33148](https://github.com/pytorch/pytorch/issues/33148).

</details>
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

`model` is sharded with FSDP2. Write its whole state dict to `path`, as plain tensors, with `torch.save`. Only rank 0 may write.

<details><summary>Hint</summary>

Which part of the patient's last line is a collective? The report: [accelerate#2000](https://github.com/huggingface/accelerate/issues/2000).

</details>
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
### Patient 3 · "It hangs on some batches, and not on others"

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
### Exercise: cure patient 3

Mend `forward` so that it works under plain DDP, with the same output. It must still be a mixture of experts: no expert may work on the other experts' tokens.

<details><summary>Hint</summary>

Recall from lab 02 what a bucket waits for before it is sent. What gradient does a layer get from a batch of no rows? The report: [LlamaFactory#3102](https://github.com/hiyouga/LlamaFactory/issues/3102).

</details>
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
All three had one shape: something that differs between ranks decided whether a collective ran. It was the length of a file, the rank's number, and the router's choice.
"""

# %% [markdown]
r"""
## Ward B · Right on one rank, wrong on two

These finish without a word, and the loss falls. The loss is a poor witness: it falls with half the data, with the wrong learning rate, and with gradients of the wrong size. So run each on one rank and on two, and compare something more telling: the
weights on each rank, the examples, the learning rate, the saved file.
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

Train `model` on this rank's `batches`, with the patient's loss, so that the result is one process's on all the ranks' batches.

<details><summary>Hint</summary>

Return the sum of the weights from each rank. Then put the run inside `labkit.record()`, and count the all-reduces. What does `build` hand back? A launch config can cause the same fault, and the same evidence finds it.

</details>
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
### Patient 5 · "It ends a little worse than it did on one GPU"

On one GPU the loader had `shuffle=True`. Nothing else has changed.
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

Return the same kind of list, for any number of `epochs`, but as a sound run would have it. In every epoch, the ranks must still share out all the `data` between them, and no example may be tied to one rank.

<details><summary>Hint</summary>

Compare the epochs. You built this sampler in lab 02: what did its shuffle depend on? The report: [pytorch#31771](https://github.com/pytorch/pytorch/issues/31771).

</details>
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

This program uses accelerate's `prepare`, as many hand-written loops do. It trains one weight towards 10.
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

The loop below is the patient's, and returns the rate that its optimizer had in each step. Make its `schedule`, so that on any number of ranks the rate falls in a straight line, from 1 in the first step to 0 after the last.

<details><summary>Hint</summary>

Return the patient's rates instead of its losses. accelerate assumes that you counted the steps *before* the data was divided among its `num_processes` ranks, and makes up for it. Here `steps` is already each rank's count.
The report: [accelerate#2142](https://github.com/huggingface/accelerate/issues/2142).

</details>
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

The run used DeepSpeed, and the loss was fine.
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

`model` is as the patient's was. Return its trainable parameters' real values, by name, and no others.

<details><summary>Hint</summary>

Between uses, ZeRO-3 leaves an empty tensor in each weight's place. Inside `with deepspeed.zero.GatheredParameters(p):` it is whole, and afterwards it is empty again. The report: [peft#2071](https://github.com/huggingface/peft/issues/2071).

</details>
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

Comparing with one process cannot find these, because one process is wrong too. Compare with the *simplest* version: one example at a time, no padding, no packing, full precision. Each of those tricks is there for speed, and is meant to change
nothing. So if taking one away changes the result, you have found your fault.
"""

# %% [markdown]
r"""
### Patient 8 · "The answers are right, and then it rambles on"

We train the tiny model to count and then stop. Its stop token is 2.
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

`examples` are lists of tokens. Pad them on the right with `pad`, and return the input ids and the labels, each `[examples, longest]`, so that the model learns all that it should and nothing else. The model does the shift by one place itself.

<details><summary>Hint</summary>

Print the patient's labels. A model learns only the tokens that carry loss. For your own data, `labkit data FILE` shows which those are. The report: [trl#976](https://github.com/huggingface/trl/issues/976).

</details>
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

**Packing** joins short documents into one row, so that no compute goes to padding. Here are the logits of two documents, packed and on their own.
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

Return the logits, `[tokens, vocabulary]`, that the documents would have on their own, from **one** call of the model on one row.

<details><summary>Hint: what is wrong</summary>

The first document is right and the second is not. What can each token see?

![Two attention masks for a row of two documents. With one causal mask, the second document's tokens also see the first's. With a mask for each document, they see only their own.](figures/packing.png)

</details>

<details><summary>Hint: how to tell transformers</summary>

It keeps documents apart if `position_ids` start again from 0 for each, but only when it has no `attention_mask` and no cache (`use_cache`). The report: [trl#1230](https://github.com/huggingface/trl/issues/1230).

</details>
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
### Patient 10 · "It learns with DeepSpeed, and hardly at all with FSDP"

The same model, the same data and the same learning rate. The author has shrunk the FSDP run to this, where one weight should make its way from 1 to 2.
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

Take `steps` of plain gradient descent from `weight`, which is bf16, and return the final weight. Call `gradient_of` once in each step. It must be given bf16, as a fast forward pass would be.

<details><summary>Hint</summary>

The gradient is fine, so the update is being lost. What is the next bf16 value after 1? DeepSpeed always keeps fp32 master weights, and PyTorch keeps only what you give it.
The report: [accelerate#2624](https://github.com/huggingface/accelerate/issues/2624).

</details>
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
## Ward D · Whole programs

Real faults do not come in six lines. These programs are longer, most of what is in them is innocent, and there may be more than one thing wrong. Reading is a slow way in. Measure first, and let the measurement tell you which lines to read.
For each cure, copy the program into the answer, and change as little as you can.
"""

# %% [markdown]
r"""
### Patient 11 · "It fits, and then it runs out of memory"

Suppose that the card has 8 MB. One step fits with room to spare. The run dies some way in, and sooner when the validation set is larger.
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

Return the same results, and train the same model, in memory that grows neither with the number of steps nor with the size of the validation set.

<details><summary>Hint</summary>

The picture shows two things: a slope and some spikes. For the spikes, what does `model.eval()` *not* turn off? For the slope, lab 04 began with a question about a quarter of a tensor.

</details>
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

# %% [markdown]
r"""
### Patient 12 · "The loss turns to NaN, on every rank at once"

The author has lowered the learning rate and added clipping, and it fails at the very same step. The model is one attention layer. The id 0 is padding, which stands on the left. Each rank has data of its own, so a run on fewer ranks sees less of it.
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

Return the losses, and train the model, exactly as if each example went through the model on its own, with no padding. A step's loss is still the mean over all its tokens. Skipping a step, or setting its gradient to zero, is no cure.

<details><summary>Hint</summary>

The first NaN that you see is seldom the first that there is. A NaN on one rank reaches all the others in the next all-reduce, and the loss only a step later. So test each rank's gradients *before* the all-reduce, and print the batch that fails.
Then ask what the softmax of a row of nothing but $-\infty$ is.

</details>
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

# %% [markdown]
r"""
### Patient 13 · "Sixteen GPUs are slower than eight"

The results are right, and on one node the speed was bearable. On two, the GPUs are idle for most of the time. A clock on a laptop would say little about that, but a recording does.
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

Return the same log, and train the same model. Once the run is under way, a step may send the gradient once, and make at most three collectives in all.

<details><summary>Hint</summary>

Group the recording by kind and size. For each group, ask what the ranks would disagree about if it were not there. Lab 02 has both the tool for accumulation and the reason why the weights need no sending.

</details>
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

# %% [markdown]
r"""
## Before you rent anything

Some faults can be read straight from the config. This one looks fine, and has two.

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
For the rest you need a test, and you have been running one by hand since lab 02. Write it down, and you can put it in front of any training code that you are given.
"""

# %% [markdown]
r"""
### Build: a preflight test

`preflight(model, batch, loss_of, backward)` runs on every rank.

- `model` is this rank's copy, with no gradients yet, and `batch` is this rank's examples, `[rows, features]`. The ranks may have different numbers of rows.
- `loss_of(model, batch)` is the plain mean loss, with nothing distributed in it. You can trust it.
- `backward(model, batch)` is the code on trial. All ranks must call it together, and only once. It should leave one process's gradients, for all the ranks' rows, in every trainable parameter.

Return the first of these words that applies to **any** rank, and return the same word on all of them:

| word | means |
| --- | --- |
| `"start"` | the ranks' weights differed before anything ran |
| `"missing"` | a trainable parameter has no gradient. Frozen ones rightly have none |
| `"nan"` | a gradient is not finite |
| `"disagree"` | the ranks ended with different gradients |
| `"scale"` | the gradient is one process's, times one factor that is not 1 |
| `"wrong"` | it differs from one process's in some other way |
| `"ok"` | none of these |

All is in `float64`. Rounding stays below a relative error of $10^{-9}$, and a fault is above $10^{-4}$, but the gradients themselves may be of any size. Your test must not hang when only some ranks lack a gradient, as in patient 3. Ours has about 35 lines.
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

# %% [markdown]
r"""
Here it examines PyTorch's own DDP, used in three ways. Do you agree with its verdicts?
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

    uses = {"as intended": ([8, 8], True), "round the wrapper": ([8, 8], False), "with batches of 8 and 3 rows": ([8, 3], True)}
    for name, use in uses.items():
        print(f"{name:<30}{labkit.spawn(examine_ddp, *use)[0]}")

# %% [markdown]
r"""
## On GPUs

You will not have labkit's instruments there, but each has a counterpart.

| to learn | use |
| --- | --- |
| which ranks disagree about a collective | `TORCH_DISTRIBUTED_DEBUG=DETAIL`, with which PyTorch compares each call across the ranks |
| where each rank is, in a run that hangs already | `py-spy dump --pid PID`, for every rank |
| what holds the memory | `torch.cuda.memory_allocated()`, printed at each step; then PyTorch's memory snapshots |
| which operation made the first NaN in backward | `torch.autograd.set_detect_anomaly(True)` |
| where the time goes | `torch.profiler`, for a few steps |

When a job dies, every rank prints an error. Nearly all of them only say that a neighbour went away, so look for the *earliest*.
"""

# %% [markdown]
r"""
## Review

Answer in a few sentences, or with a short calculation. Double-click the cell below each question to write in it.

**1.** A job on 64 GPUs dies after hours. 63 ranks report a time-out in an all-reduce, and rank 41 reports nothing. Where do you look, what are two likely causes, and what would tell them apart?
"""

# %% [markdown] nbgrader={"solution": true, "grade": true, "points": 2, "grade_id": "review_timeout"}
r"""
### BEGIN SOLUTION
At rank 41, the one that was not waiting. Either it took another path through the code, for instance because its data ran out or held an odd batch, or it died or stalled, killed for want of host memory or on a failing card. A stack dump, or the system's log, tells which. So does a rerun with the same data: a fault in the code comes back at the same step, on any hardware.
### END SOLUTION
"""

# %% [markdown]
r"""
**2.** Which of the thirteen patients would your preflight test have passed as `"ok"`? Choose three, and name a cheap check for each.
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
**3.** To survive NaNs, a colleague adds `if loss.isnan(): continue` before `backward()` in a DDP loop. Give two reasons why that is a bad cure.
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

- Make it small, and then measure before you read.
- In a hang, suspect the rank that is *not* waiting.
- Anything that differs by rank (data, an `if`, an idle expert) must not decide whether a collective runs.
- Look at the data, the learning rate and the saved file, not only at the loss.
- Prove a run against one process, with a control that fails. That is the whole course.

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
