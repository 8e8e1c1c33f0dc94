"""A second design for the capstone: tensor parallelism inside a node, and replicas between the nodes."""

import argparse
import json
import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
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
mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
replica, replicas, tp_group = mesh["dp"].get_local_rank(), mesh["dp"].get_group(), mesh["tp"].get_group()

model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, use_kernels=False).train()
columns = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"]
plan = {name: ColwiseParallel() for name in columns} | {
    "self_attn.o_proj": RowwiseParallel(),
    "mlp.down_proj": RowwiseParallel(),
}
for layer in model.model.layers:
    parallelize_module(layer, mesh["tp"], plan)
optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def mean_loss(data, rows):
    """Over both replicas' rows, with a backward pass for each micro-batch if gradients are on."""
    tokens, total = (data["labels"][rows, 1:] != -100).sum(), torch.zeros(())
    for own in rows[replica::2].split(args.micro_batch):
        logits = model(data["input_ids"][own], use_cache=False).logits[:, :-1]
        loss = F.cross_entropy(logits.flatten(0, 1), data["labels"][own, 1:].flatten(), reduction="sum") / tokens
        if torch.is_grad_enabled():
            loss.backward()
        total += loss.detach()
    dist.all_reduce(total, group=replicas)
    return total.item()


@torch.no_grad()
def reduce_and_clip():
    split, whole = torch.zeros(()), torch.zeros(())  # sums of squares
    for name, weight in model.named_parameters():
        gradient = local(weight.grad)
        if name.endswith(("q_norm.weight", "k_norm.weight")):  # each rank has seen only its own heads
            dist.all_reduce(gradient, group=tp_group)
        dist.all_reduce(gradient, group=replicas)
        (split if isinstance(weight, DTensor) else whole).add_(gradient.square().sum())
    dist.all_reduce(split, group=tp_group)
    norm = (split + whole).sqrt().item()
    for weight in model.parameters():
        local(weight.grad).mul_(min(1.0, args.max_norm / (norm + 1e-6)))
    return norm


curve = []
saved = [step for step in range(args.steps + 1) if os.path.exists(f"{args.out}/checkpoint-{step}/.metadata")]
if saved:
    weights, moments = get_state_dict(model, optimizer)
    state = {"model": weights, "optimizer": moments, "curve": ""}
    dcp.load(state, checkpoint_id=f"{args.out}/checkpoint-{max(saved)}")
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    curve = json.loads(state["curve"])

train, val = torch.load(args.data), torch.load(args.val)
for step in range(len(curve) + 1, args.steps + 1):
    rows = torch.arange((step - 1) * args.global_batch, step * args.global_batch) % len(train["labels"])
    curve.append({"loss": mean_loss(train, rows), "grad_norm": reduce_and_clip()})
    optimizer.step()
    optimizer.zero_grad()
    if step % args.every == 0:
        with torch.no_grad():
            curve[-1]["val_loss"] = mean_loss(val, torch.arange(len(val["labels"])))
        weights, moments = get_state_dict(model, optimizer)
        state = {"model": weights, "optimizer": moments, "curve": json.dumps(curve)}
        dcp.save(state, checkpoint_id=f"{args.out}/checkpoint-{step}")

weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
if dist.get_rank() == 0:
    model.save_pretrained(f"{args.out}/final", state_dict=weights)
    with open(f"{args.out}/curve.json", "w") as file:
        json.dump(curve, file)
dist.barrier()
dist.destroy_process_group()
