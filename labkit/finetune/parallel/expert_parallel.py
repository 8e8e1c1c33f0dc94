"""Expert parallelism: the experts stay where they are, and the tokens travel.

The ranks form a DP x EP mesh. Each row is an EP group of neighbouring ranks, and holds every expert once.
Every rank holds the dense weights: all those that are not an expert's.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from labkit.finetune.parallel.kernels import Kernel

BUCKET_BYTES = 25 * 2**20  # of gradients in one all-reduce; DDP's default


@dataclass(frozen=True)
class ExpertMesh:
    """This rank's place in the mesh. The defaults are those of one process."""

    rank: int = 0
    world_size: int = 1
    ep_size: int = 1
    ep_group: Any = None  # the ranks with which this one exchanges tokens
    dp_group: Any = None  # the ranks that hold the same experts as this one

    @classmethod
    def build(cls, device_type: str, ep_size: int) -> ExpertMesh:
        """Make the process groups, and return this rank's place. Every rank must call this."""
        if not dist.is_initialized():
            return cls()
        world_size = dist.get_world_size()
        mesh = dist.init_device_mesh(device_type, (world_size // ep_size, ep_size), mesh_dim_names=("dp", "ep"))
        return cls(dist.get_rank(), world_size, ep_size, mesh.get_group("ep"), mesh.get_group("dp"))

    @property
    def dp_size(self) -> int:
        """Return the size of `dp_group`, which is the number of copies of each expert."""
        return self.world_size // self.ep_size

    @property
    def ep_rank(self) -> int:
        return self.rank % self.ep_size

    def own_experts(self, experts: int) -> range:
        per_rank = experts // self.ep_size
        return range(self.ep_rank * per_rank, (self.ep_rank + 1) * per_rank)


# Forward: dispatch, compute, combine


class _AllToAll(torch.autograd.Function):
    """An all-to-all that sends rows in forward, and sends their gradients back the same way in backward."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, send_sizes: list[int], recv_sizes: list[int], group: Any) -> torch.Tensor:
        ctx.send_sizes = send_sizes
        ctx.recv_sizes = recv_sizes
        ctx.group = group
        received = rows.new_empty(sum(recv_sizes), *rows.shape[1:])
        dist.all_to_all_single(received, rows.contiguous(), recv_sizes, send_sizes, group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return _AllToAll.apply(gradient, ctx.recv_sizes, ctx.send_sizes, ctx.group), None, None, None


def group_by_expert(counts: list[list[int]], alignment: int) -> tuple[list[int], list[int]]:
    """Return how far each run of rows must move, in order of arrival, and each expert's padded number of rows.

    Rows arrive sorted by sender and then by expert, and `counts[sender][expert]` is the length of each run. Kernels
    want them sorted by expert, with each expert's rows padded to a multiple of `alignment`.
    """
    totals = [sum(from_each_sender) for from_each_sender in zip(*counts, strict=True)]
    sizes = [math.ceil(total / alignment) * alignment for total in totals]
    next_free = [0, *itertools.accumulate(sizes)]  # where each expert's next run goes
    shifts = []
    arrived = 0
    for from_one_sender in counts:
        for expert, count in enumerate(from_one_sender):
            shifts.append(next_free[expert] - arrived)
            next_free[expert] += count
            arrived += count
    return shifts, sizes


class ParallelExperts(nn.Module):
    """Replaces transformers' fused experts, after the model's own router. `kernel` holds this rank's experts."""

    def __init__(self, kernel: Kernel, experts: int, mesh: ExpertMesh) -> None:
        super().__init__()
        self.kernel = kernel
        self.experts = experts
        self.mesh = mesh

    def forward(self, x: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """Return the experts' output, [tokens, hidden]. x is [tokens, hidden]; chosen and weights are [tokens, top_k]."""
        top_k = chosen.shape[1]

        # 1. Make a row for each pair of a token and one of its experts, sorted by expert and so also by rank.
        expert_of_pair = chosen.flatten()  # [tokens * top_k]
        order = expert_of_pair.argsort(stable=True)
        token_of_row = order // top_k
        rows = x.index_select(0, token_of_row)  # [tokens * top_k, hidden]
        # Under autocast, the experts would cast the rows to 16 bits anyway. Doing it here halves the traffic.
        if torch.is_autocast_enabled(x.device.type):
            rows = rows.to(torch.get_autocast_dtype(x.device.type))

        # 2. Tell each rank how many rows its experts will get. (bincount would wait for the device.)
        send_counts = expert_of_pair.new_zeros(self.experts)  # [experts]
        send_counts.scatter_add_(0, expert_of_pair, torch.ones_like(expert_of_pair))
        recv_counts = self._exchange_counts(send_counts)  # [senders * local experts]
        # The sizes of an all-to-all must be on the host. One copy for both is the layer's only wait for the device.
        sent, received = torch.stack([send_counts, recv_counts]).view(2, self.mesh.ep_size, -1).tolist()
        send_sizes = [sum(to_one_rank) for to_one_rank in sent]
        recv_sizes = [sum(from_one_rank) for from_one_rank in received]

        # 3. Dispatch the rows, run this rank's experts, and send the results home.
        rows = self._exchange_rows(rows, send_sizes, recv_sizes)  # [received, hidden]
        rows = self._run_local_experts(rows, recv_counts, received)
        rows = self._exchange_rows(rows, recv_sizes, send_sizes)  # [tokens * top_k, hidden]

        # 4. Combine: each token's output is the weighted sum of its rows.
        weight_of_row = weights.flatten().index_select(0, order)
        weighted = rows * weight_of_row[:, None]
        return weighted.new_zeros(x.shape).index_add_(0, token_of_row, weighted).to(x.dtype)

    def _exchange_counts(self, send_counts: torch.Tensor) -> torch.Tensor:
        if self.mesh.ep_size == 1:
            return send_counts
        recv_counts = torch.empty_like(send_counts)
        dist.all_to_all_single(recv_counts, send_counts, group=self.mesh.ep_group)
        return recv_counts

    def _exchange_rows(self, rows: torch.Tensor, send_sizes: list[int], recv_sizes: list[int]) -> torch.Tensor:
        if self.mesh.ep_size == 1:
            return rows
        return _AllToAll.apply(rows, send_sizes, recv_sizes, self.mesh.ep_group)

    def _run_local_experts(
        self, rows: torch.Tensor, counts: torch.Tensor, host_counts: list[list[int]]
    ) -> torch.Tensor:
        """Apply this rank's experts to `rows`, [received, hidden], and return the results in the same order.

        `counts` and `host_counts` hold the same numbers, on the device and on the host.
        """
        if len(rows) == 0:
            return rows  # not a fresh tensor: backward must still reach this rank's all-to-all
        shifts, sizes = group_by_expert(host_counts, self.kernel.alignment)
        if not any(shifts) and sum(sizes) == len(rows):
            return self.kernel(rows, sizes)  # they are in order already
        shift_of_run = torch.tensor(shifts).to(rows.device, non_blocking=True)
        shift_of_row = shift_of_run.repeat_interleave(counts, output_size=len(rows))
        place_of_row = torch.arange(len(rows), device=rows.device) + shift_of_row
        by_expert = rows.new_zeros(sum(sizes), rows.shape[1]).index_add_(0, place_of_row, rows)  # [padded, hidden]
        return self.kernel(by_expert, sizes).index_select(0, place_of_row)


# After backward: reduce and clip


def expert_blocks(model: nn.Module) -> dict[str, ParallelExperts]:
    return {name: module for name, module in model.named_modules() if isinstance(module, ParallelExperts)}


def dense_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters that every rank holds: all except the experts'."""
    of_experts = {id(p) for block in expert_blocks(model).values() for p in block.parameters()}
    return {name: p for name, p in model.named_parameters() if id(p) not in of_experts}


def _dense_and_expert_gradients(model: nn.Module) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    dense_names = dense_parameters(model)
    dense = []
    experts = []
    for name, parameter in model.named_parameters():
        if parameter.grad is None:  # an expert that got no tokens must still take part in the all-reduce
            parameter.grad = torch.zeros_like(parameter)
        if name in dense_names:
            dense.append(parameter.grad)
        else:
            experts.append(parameter.grad)
    return dense, experts


def sum_gradients(model: nn.Module, mesh: ExpertMesh, *, along_with: torch.Tensor) -> None:
    """Sum the gradients over all the ranks' tokens. `along_with`, such as the loss, is summed in the same collective."""
    dense, experts = _dense_and_expert_gradients(model)
    if mesh.world_size > 1:
        _all_reduce_in_buckets([*dense, along_with], group=None)
    if mesh.dp_size > 1:  # backward's all-to-all has already brought in the tokens of the rest of the EP group
        _all_reduce_in_buckets(experts, mesh.dp_group)


def _all_reduce_in_buckets(tensors: list[torch.Tensor], group: Any) -> None:
    for bucket in _buckets(tensors):
        if len(bucket) == 1 and bucket[0].is_contiguous():
            dist.all_reduce(bucket[0], group=group)  # a large tensor needs no copy
            continue
        flat = torch.cat([tensor.flatten() for tensor in bucket])
        dist.all_reduce(flat, group=group)
        for tensor, summed in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
            tensor.copy_(summed.view_as(tensor))


def _buckets(tensors: list[torch.Tensor]) -> list[list[torch.Tensor]]:
    buckets: list[list[torch.Tensor]] = []
    size = 0
    for tensor in tensors:
        if not buckets or size + tensor.nbytes > BUCKET_BYTES or tensor.dtype != buckets[-1][0].dtype:
            buckets.append([])
            size = 0
        buckets[-1].append(tensor)
        size += tensor.nbytes
    return buckets


def clip_grad_norm(model: nn.Module, mesh: ExpertMesh, max_norm: float) -> torch.Tensor:
    """Clip by the norm of the whole model's gradients, and return that norm. Each weight counts only once."""
    dense, experts = _dense_and_expert_gradients(model)
    device = dense[0].device
    dense_squares = _sum_of_squares(dense, device)
    expert_squares = _sum_of_squares(experts, device)
    if mesh.ep_size > 1:
        dist.all_reduce(expert_squares, group=mesh.ep_group)
    norm = (dense_squares + expert_squares).sqrt()
    torch.nn.utils.clip_grads_with_norm_(model.parameters(), max_norm, norm)
    return norm


def _sum_of_squares(tensors: list[torch.Tensor], device: torch.device) -> torch.Tensor:
    if not tensors:
        return torch.zeros((), device=device)
    norms = [torch.linalg.vector_norm(tensor, dtype=torch.float32).to(device) for tensor in tensors]
    return torch.stack(norms).square().sum()
