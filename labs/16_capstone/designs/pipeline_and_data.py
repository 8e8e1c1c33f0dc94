"""A third design for the capstone, from plain collectives: a stage on each node, and replicas inside it."""

import argparse
import json
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from transformers import AutoModelForCausalLM

parser = argparse.ArgumentParser()
for kind, names in {
    str: "model data val out",
    int: "steps global-batch micro-batch every",
    float: "lr max-norm",
}.items():
    for name in names.split():
        parser.add_argument(f"--{name}", type=kind, required=True)
args = parser.parse_args()

dist.init_process_group("gloo")
rank = dist.get_rank()
is_last, replica, neighbour = rank >= 2, rank % 2, (rank + 2) % 4
replicas = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))["dp"].get_group()

model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, use_kernels=False).train()
decoder, half = model.model, len(model.model.layers) // 2
for number in range(len(decoder.layers)):  # the other stage's parts go, and this one's keep their names
    if (number >= half) != is_last:
        decoder.layers[number] = None
if is_last:
    decoder.embed_tokens = None
else:
    decoder.norm = model.lm_head = None
optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)


def through_layers(x):
    positions = decoder.rotary_emb(x, torch.arange(x.shape[1])[None])
    for layer in filter(None, decoder.layers):
        x = layer(x, position_embeddings=positions)
    return x


def receive(ids):
    x = torch.empty(*ids.shape, model.config.hidden_size)
    dist.recv(x, neighbour)
    return x


def first_stage(batches):
    """1F1B: it is one forward pass ahead of its backward passes."""
    waiting = []
    for ids, _ in [*batches, (None, None)]:
        if ids is not None:
            x = through_layers(decoder.embed_tokens(ids))
            waiting.append((ids, x, dist.isend(x.detach(), neighbour)))
        if len(waiting) == 2 or (waiting and ids is None):
            sent_ids, x, sending = waiting.pop(0)
            sending.wait()
            if torch.is_grad_enabled():
                x.backward(receive(sent_ids))


def last_stage(batches, tokens):
    total = 0
    for ids, labels in batches:
        x = receive(ids).requires_grad_()
        logits = model.lm_head(decoder.norm(through_layers(x)))[:, :-1]
        loss = F.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten(), reduction="sum") / tokens
        if torch.is_grad_enabled():
            loss.backward()
            dist.send(x.grad, neighbour)
        total += loss.item()
    return total


def mean_loss(data, rows):
    batches = [(data["input_ids"][own], data["labels"][own]) for own in rows[replica::2].split(args.micro_batch)]
    total = torch.zeros(())
    if is_last:
        total += last_stage(batches, (data["labels"][rows, 1:] != -100).sum())
    else:
        first_stage(batches)
    dist.all_reduce(total)
    return total.item()


def reduce_and_clip():
    for weight in model.parameters():
        dist.all_reduce(weight.grad, group=replicas)
    squares = sum(weight.grad.square().sum() for weight in model.parameters()) / 2  # two ranks hold each weight
    dist.all_reduce(squares)
    nn.utils.clip_grads_with_norm_(model.parameters(), args.max_norm, squares.sqrt())
    return squares.sqrt().item()


curve = []
saved = [step for step in range(args.steps + 1) if os.path.exists(f"{args.out}/step-{step}/whole")]
if saved:
    state = torch.load(f"{args.out}/step-{max(saved)}/stage-{rank // 2}.pt")
    model.load_state_dict(state.pop("model"))
    optimizer.load_state_dict(state.pop("optimizer"))
    curve = state["curve"]

train, val = torch.load(args.data), torch.load(args.val)
for step in range(len(curve) + 1, args.steps + 1):
    rows = torch.arange((step - 1) * args.global_batch, step * args.global_batch) % len(train["labels"])
    curve.append({"loss": mean_loss(train, rows), "grad_norm": reduce_and_clip()})
    optimizer.step()
    optimizer.zero_grad()
    if step % args.every == 0:
        with torch.no_grad():
            curve[-1]["val_loss"] = mean_loss(val, torch.arange(len(val["labels"])))
        folder = f"{args.out}/step-{step}"
        os.makedirs(folder, exist_ok=True)
        if replica == 0:
            path = f"{folder}/stage-{rank // 2}.pt"
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "curve": curve}, path)
        dist.barrier()  # both stages have written theirs
        if rank == 0:
            open(f"{folder}/whole", "w").close()

stages = [None] * 4 if rank == 0 else None
dist.gather_object(model.state_dict(), stages)
if rank == 0:
    model.save_pretrained(f"{args.out}/final", state_dict=stages[0] | stages[2])
    with open(f"{args.out}/curve.json", "w") as file:
        json.dump(curve, file)
dist.barrier()
dist.destroy_process_group()
