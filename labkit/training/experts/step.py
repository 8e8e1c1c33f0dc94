"""One step's gradients: packed forward passes, then the reductions and the clipping."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from labkit.training.encoding import IGNORED
from labkit.training.experts import assembly
from labkit.training.experts.mesh import Mesh

Row = dict[str, list[int]]
BUCKET_BYTES = 25 * 2**20
LOSS_TOKENS = 4096  # logits are made for this many tokens at a time


def collate(rows: list[Row], multiple: int) -> dict[str, Any]:
    """All rows end to end. The padding at the end is one more document, with nothing to learn."""
    ids, labels = ([token for row in rows for token in row[name]] for name in ("input_ids", "labels"))
    documents = [length for row in rows for length in row.get("seq_lengths", [len(row["input_ids"])])]
    real = len(ids)
    if padding := -real % multiple:
        ids, labels, documents = ids + [0] * padding, labels + [IGNORED] * padding, [*documents, padding]
    positions = torch.cat([torch.arange(length) for length in documents])
    # Each token predicts the next, except across a boundary.
    targets = torch.tensor(labels).masked_fill(positions == 0, IGNORED).roll(-1)
    learned = (targets != IGNORED).nonzero().flatten()
    return {
        "input_ids": torch.tensor([ids]),
        "position_ids": positions[None],
        "documents": documents,
        "learned": learned,
        "targets": targets[learned],
        "real": real,
    }


def summed_loss(model: Any, batch: dict[str, Any], balance: bool) -> tuple[torch.Tensor, Any]:
    """The cross-entropy summed over the tokens that carry loss, and if asked the routers' balancing loss."""
    inputs = {name: batch[name].to(model.device, non_blocking=True) for name in ("input_ids", "position_ids")}
    output = model.model(**inputs, documents=batch["documents"], use_cache=False, output_router_logits=balance)
    device = output.last_hidden_state.device
    hidden = output.last_hidden_state[0].index_select(0, batch["learned"].to(device, non_blocking=True))

    def piece(hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = model.lm_head(hidden).float()
        return F.cross_entropy(logits, targets.to(logits.device, non_blocking=True), reduction="sum")

    pieces = list(zip(hidden.split(LOSS_TOKENS), batch["targets"].split(LOSS_TOKENS), strict=True))
    loss = (
        piece(*pieces[0])
        if len(pieces) == 1
        else torch.stack([checkpoint(piece, *p, use_reentrant=False) for p in pieces]).sum()
    )
    if not balance:
        return loss, 0
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    scores = tuple(logits[: batch["real"]] for logits in output.router_logits)
    return loss, load_balancing_loss_func(scores, scores[0].shape[1], model.config.num_experts_per_tok).to(loss.device)


def gradients(
    model: Any,
    mesh: Mesh,
    batches: list[dict[str, Any]],
    learned: int,
    balance: float = 0,
    context: Callable[[], Any] = contextlib.nullcontext,
) -> torch.Tensor:
    """Leaves one process's gradients in the model, and returns the loss. `learned` counts the whole step's tokens.

    Each rank's loss is its share of the global mean, so every reduction is a plain sum, and there is no scale to get wrong.
    """
    losses = []
    for batch in batches:
        with context():
            summed, imbalance = summed_loss(model, batch, bool(balance))
        loss = summed / learned + balance * imbalance / (len(batches) * mesh.world_size)
        loss.backward()
        losses.append(loss.detach())
    total = torch.stack(losses).sum()
    dense, experts = split_gradients(model)
    if mesh.world_size > 1:
        _sum([*dense, total], None)
    if mesh.dp_size > 1:  # backward's all-to-all has already brought in the rest of the EP group
        _sum(experts, mesh.dp_group)
    return total


def split_gradients(model: Any) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Those of the weights that every rank holds, and the experts'. An expert that got no tokens gets zeros."""
    dense = {id(p) for p in assembly.dense_parameters(model).values()}
    found: tuple[list[torch.Tensor], list[torch.Tensor]] = ([], [])
    for p in model.parameters():
        if p.grad is None:
            p.grad = torch.zeros_like(p)
        found[id(p) not in dense].append(p.grad)
    return found


def _sum(tensors: list[torch.Tensor], group: Any) -> None:
    buckets: list[list[torch.Tensor]] = []
    size = 0
    for tensor in tensors:
        if not buckets or size + tensor.nbytes > BUCKET_BYTES or tensor.dtype != buckets[-1][0].dtype:
            buckets.append([])
            size = 0
        buckets[-1].append(tensor)
        size += tensor.nbytes
    for bucket in buckets:
        if len(bucket) == 1 and bucket[0].is_contiguous():
            dist.all_reduce(bucket[0], group=group)
            continue
        dist.all_reduce(flat := torch.cat([tensor.flatten() for tensor in bucket]), group=group)
        for tensor, part in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
            tensor.copy_(part.view_as(tensor))


def clip(model: Any, mesh: Mesh, max_norm: float) -> torch.Tensor:
    """By the norm of the whole model's gradient, which it returns. Dense weights count once, and each expert once."""

    def squares(tensors: list[torch.Tensor]) -> torch.Tensor:
        norms = [torch.linalg.vector_norm(t, dtype=torch.float32).to(model.device) for t in tensors]
        return torch.stack(norms).square().sum() if norms else torch.zeros((), device=model.device)

    dense, experts = map(squares, split_gradients(model))
    if mesh.ep_size > 1:
        dist.all_reduce(experts, group=mesh.ep_group)
    norm = (dense + experts).sqrt()
    torch.nn.utils.clip_grads_with_norm_(model.parameters(), max_norm, norm)
    return norm
