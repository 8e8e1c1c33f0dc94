"""One rank's measurements of one mode."""

from __future__ import annotations

import contextlib
import gc
import hashlib
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from labkit.measure import modes
from labkit.ranks import memory
from labkit.ranks.api import device
from labkit.ranks.recording import record
from labkit.ranks.timing import Mark


@dataclass(frozen=True)
class Workload:
    width: int = 512
    layers: int = 8
    batch: int = 16  # on each rank
    warmup: int = 2
    cycles: int = 5

    @property
    def params(self) -> int:
        return self.layers * self.width * (self.width + 1)

    def model(self) -> nn.Sequential:
        torch.manual_seed(0)
        return nn.Sequential(*[nn.Sequential(nn.Linear(self.width, self.width), nn.Tanh()) for _ in range(self.layers)])

    def rows(self, step: int, rank: int) -> torch.Tensor:
        return torch.randn(self.batch, self.width, generator=torch.Generator().manual_seed(100_000 * step + rank))


def loss_of(model: nn.Module, x: torch.Tensor) -> torch.Tensor:
    return (model(x) - x).square().mean()


def run(rank: int, world_size: int, names: list[str], work: Workload, profile: str | None) -> dict[str, Any]:
    """Measure each mode on this rank. Counting memory is slow, so time is measured in a separate run."""
    found = {}
    for mode in names:
        found[mode] = _count(rank, mode, work) | _time(rank, mode, work, profile)
        gc.collect()
    return found


def _weight_bytes(model: nn.Module) -> int:
    return memory.bytes_in([p.detach() for p in model.parameters()])


def _bytes_in_layers(model: nn.Module) -> int:
    """Count the weights on the layers themselves.

    FSDP1's parameters are flat shards, and never show what it gathered.
    """
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    return memory.bytes_in([tensor.detach() for layer in layers for tensor in (layer.weight, layer.bias)])


def _count(rank: int, mode: str, work: Workload) -> dict[str, Any]:
    on_gpu = device().type == "cuda"
    with contextlib.nullcontext(memory.CudaTracker()) if on_gpu else memory.Tracker() as tracker:
        model, optimizer = modes.wrap(work.model().to(device()), modes.MODES[mode], device())
        gc.collect()
        after_wrap = tracker.current
        for step in range(3):  # DDP settles its buckets in the second
            optimizer.zero_grad()
            steady = tracker.reset_peak()
            with record() as recording:
                loss = loss_of(model, work.rows(step, rank).to(device()))
                after_forward = max(_weight_bytes(model), _bytes_in_layers(model))
                loss.backward()
                optimizer.step()
        peak = tracker.peak
    local_optimizer = getattr(optimizer, "optim", optimizer)  # ZeroRedundancyOptimizer wraps one
    moments = [state[name] for state in local_optimizer.state.values() for name in ("exp_avg", "exp_avg_sq")]
    local = {
        "parameter_bytes": _weight_bytes(model),
        "parameter_bytes_after_forward": after_forward,
        "gradient_bytes": memory.bytes_in([p.grad for p in model.parameters()]),
        "optimizer_bytes": memory.bytes_in(moments),
    }
    return {
        "logical": {
            "parameter_bytes": 4 * work.params,
            "gradient_bytes": 4 * work.params,
            "optimizer_bytes": 8 * work.params,
        },
        "local": local,
        # The textbook counts weights at full size if they stay gathered between forward and backward.
        "model_state_bytes": after_forward + local["gradient_bytes"] + local["optimizer_bytes"],
        "memory": {
            "after_wrap_bytes": after_wrap,
            "steady_bytes": steady,
            "peak_bytes": peak,
            "method": "CUDA's allocator" if on_gpu else "live tensors",
        },
        "device": device().type,
        "collective_bytes": recording.bytes_by_kind(),
    }


def _time(rank: int, mode: str, work: Workload, profile: str | None) -> dict[str, Any]:
    model, optimizer = modes.wrap(work.model().to(device()), modes.MODES[mode], device())

    def step(number: int) -> dict[str, Any]:
        x = work.rows(number, rank).to(device())
        optimizer.zero_grad()
        dist.barrier()
        start = Mark(device())
        loss = loss_of(model, x)
        forward = Mark(device())
        loss.backward()
        backward = Mark(device())
        optimizer.step()
        end = Mark(device())
        spans = {"step": (start, end), "backward": (forward, backward), "optimizer": (backward, end)}
        on_device = {f"{name}_ms": last.ms(first) for name, (first, last) in spans.items()}
        on_host = {f"host_{name}_ms": last.host_ms(first) for name, (first, last) in spans.items()}
        return {"iteration": number, "warmup": number < work.warmup, "loss": loss.item(), **on_device, **on_host}

    iterations = [step(number) for number in range(work.warmup + work.cycles)]
    with torch.no_grad():
        output = model(work.rows(10**6, 0).to(device())).cpu()  # the same rows on every rank
    if profile:
        with torch.profiler.profile() as profiler:
            step(len(iterations))
        profiler.export_chrome_trace(f"{profile}/{mode}.rank{rank}.trace.json")
    return {"iterations": iterations, "output": output, "output_sha256": hashlib.sha256(output.numpy()).hexdigest()}


def one_process(work: Workload, world_size: int, device: str = "cpu") -> torch.Tensor:
    """Train the same model in one process, and return the output that the ranks' models should give."""
    with torch.random.fork_rng(devices=[]):
        model = work.model().to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(work.warmup + work.cycles):
        optimizer.zero_grad()
        loss_of(model, torch.cat([work.rows(step, rank) for rank in range(world_size)]).to(device)).backward()
        optimizer.step()
    return model(work.rows(10**6, 0).to(device)).detach().cpu()
