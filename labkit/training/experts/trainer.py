"""The expert-parallel training loop."""

from __future__ import annotations

import argparse
import contextlib
import os
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers

from labkit.errors import UserError
from labkit.ranks.timing import Mark
from labkit.training import batches, checkpoints, launch, models, preflight, reporting, runs, tiny
from labkit.training.conversations import Data
from labkit.training.experts import assembly, loading, mesh, rungs, step, storage
from labkit.training.launch import say
from labkit.training.options import learning_rate
from labkit.training.progress import Progress

_IDENTITY = "model experts precision ep_size seed learning_rate warmup_steps max_length packing router_aux_loss"


def train(options: argparse.Namespace, data: Data, folder: Path | None, checkpoint: Path | None) -> None:
    """`folder` and `checkpoint` are given on rank 0, which tells the others."""
    models.quieten()
    preflight.check(options)
    rung, world_size = _resolve(options), launch.world_size()
    tokenizer = models.load_tokenizer(options.model)
    encoded = batches.prepare(data, tokenizer, options, say)
    global_batch = options.batch * options.grad_accum * world_size
    order = batches.order(len(encoded.rows), global_batch, options.max_steps, options.seed)
    steps = len(order) // global_batch
    identity = {"strategy": "ep", "global_batch": global_batch, "max_steps": steps, "data_sha256": data.sha256}
    identity |= {name: getattr(options, name) for name in _IDENTITY.split()}
    if checkpoint:
        checkpoints.require_same_run(checkpoint, identity)

    with tempfile.TemporaryDirectory() as scratch:
        if (source := options.model) in tiny.NAMES:
            tiny.save(options.model, source := scratch)
        mesh.require_divisible(
            world_size, options.ep_size, assembly.expert_count(loading.config_of(source), options.max_length)
        )
        device = _join_ranks()
        grid = mesh.build(device.type, options.ep_size)
        folder, checkpoint = reporting.everyones((folder, checkpoint))[0]
        assert folder is not None
        model, bytes_read = loading.load(source, rung, grid, device)
    if options.checkpointing:
        loading.recompute_layers(model, rung)
    torch.manual_seed(options.seed + grid.rank)
    optimizer = torch.optim.AdamW(model.parameters(), options.learning_rate, weight_decay=0, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, options.warmup_steps, steps)
    stateful = {"model": model, "optimizer": optimizer, "schedule": schedule}
    history: list[dict[str, float]] = _restore(checkpoint, stateful, grid) if checkpoint else []
    label = f"{rung.precision} (emulated by torchao)" if rung.emulated else rung.precision
    say(
        f"{options.model}: DP {grid.dp_size} x EP {grid.ep_size} on {device.type}, {rung.experts} experts, {label}, global batch {global_batch}"
    )

    progress, tokens, first = Progress(steps), 0, len(history)
    for number in range(first, steps):
        rows = [encoded.rows[i] for i in order[number * global_batch : (number + 1) * global_batch]]
        shares = [rows[start : start + options.batch] for start in range(0, global_batch, options.batch)]
        mine = [step.collate(share, max(16, rung.alignment)) for share in shares[grid.rank :: world_size]]
        learned = torch.tensor(sum(len(batch["targets"]) for batch in mine), device=device)
        if world_size > 1:
            dist.all_reduce(learned)
        start = Mark(device)
        loss = step.gradients(model, grid, mine, int(learned), options.router_aux_loss, loading.forward_context(rung))
        norm = step.clip(model, grid, 1.0)
        optimizer.step()
        rate = schedule.get_last_lr()[0]
        schedule.step()
        optimizer.zero_grad()
        for card in range(torch.cuda.device_count() * (rung.experts == "hf" and world_size == 1)):
            torch.cuda.synchronize(card)  # the baseline's other cards are not on this stream
        history.append(
            {
                "step_ms": Mark(device).ms(start),
                "losses": loss.item(),
                "grad_norms": norm.item(),
                "learning_rates": rate,
            }
        )
        progress.step(number + 1, history[-1]["losses"], tokens := tokens + sum(len(row["input_ids"]) for row in rows))
        if (number + 1) % options.save_steps == 0:
            _save_checkpoint(
                folder / f"checkpoint-{number + 1}", stateful, history, grid, identity, options.keep_checkpoints
            )

    local = sum(p.numel() for p in model.parameters())
    dense = sum(p.numel() for p in assembly.dense_parameters(model).values())
    ranks = reporting.ranks(local_params=local, bytes_read=bytes_read)
    sample = _sample(model, rung, encoded.rows[0]["input_ids"][:16])
    _export(model, tokenizer, folder, grid)
    if launch.leads():
        warm_up, total = max(1, options.warmup_steps - first), dense + (local - dense) * grid.ep_size
        timed = [entry["step_ms"] for entry in history[first + warm_up :]]
        plan = {
            "ep_size": grid.ep_size,
            "optimizer": "adamw-fused",
            "precision": "fp32" if model.dtype == torch.float32 else "bf16",
        }
        if timed:
            say(
                f"After warm-up, the median step took {statistics.median(timed):.1f} ms, and the last {timed[-1]:.1f} ms."
            )
        reporting.write(
            folder,
            options,
            data,
            encoded,
            strategy="ep" if grid.ep_size > 1 else launch.strategy(),
            ep_size=grid.ep_size,
            dp_size=grid.dp_size,
            experts=rung.experts,
            precision=rung.precision,
            emulated=rung.emulated,
            total_params=total,
            trainable_params=total,
            **{name: [entry[name] for entry in history] for name in ("losses", "grad_norms", "learning_rates")},
            step_ms=timed,
            median_step_ms=statistics.median(timed) if timed else None,
            last_step_ms=timed[-1] if timed else None,
            tokens_per_second=progress.tokens_per_second(warm_up),
            ranks=ranks,
            resumed_from=checkpoint and str(checkpoint),
            sample=sample,
            plan=reporting.prediction(model.config.to_dict(), options, encoded, **plan),
        )
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


def _resolve(options: argparse.Namespace) -> rungs.Rung:
    if launch.strategy() not in ("single", "ddp"):
        raise UserError(
            f"The config asks for {launch.strategy()}, and labkit.expert_sft does its own sharding: launch it with ddp.yaml."
        )
    if options.experts == "hf" and options.ep_size > 1:
        raise UserError("--experts hf is the baseline without expert parallelism: use --ep-size 1, or --experts loop.")
    rung = rungs.choose(options.experts, options.precision, *rungs.machine())
    options.precision, options.learning_rate = rung.precision, learning_rate(options)
    options.checkpointing = torch.cuda.is_available() if options.checkpointing is None else options.checkpointing
    return rung


def _join_ranks() -> torch.device:
    device = (
        torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        if torch.cuda.is_available()
        else torch.device("cpu")
    )
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if launch.world_size() > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return device


def _save_checkpoint(
    path: Path,
    stateful: dict[str, Any],
    history: list[Any],
    grid: mesh.Mesh,
    identity: dict[str, Any],
    keep: int | None,
) -> None:
    if grid.rank < grid.ep_size:  # the other EP groups hold the same
        path.mkdir(exist_ok=True)
        torch.save(
            {name: part.state_dict() for name, part in stateful.items()} | {"history": history},
            path / f"ep-rank-{grid.rank}.pt",
        )
    if dist.is_initialized():
        dist.barrier()
    if grid.rank == 0:
        checkpoints.seal(path, identity, keep)


def _restore(path: Path, stateful: dict[str, Any], grid: mesh.Mesh) -> list[Any]:
    say(f"Resuming from {path}")
    saved = torch.load(
        path / f"ep-rank-{grid.rank % grid.ep_size}.pt", map_location="cpu", weights_only=True, mmap=True
    )
    for name, part in stateful.items():
        part.load_state_dict(saved[name])
    return saved["history"]


def _sample(model: Any, rung: rungs.Rung, input_ids: list[int]) -> dict[str, Any]:
    """Some logits of the trained model as it stands on the ranks, to hold a reloaded copy against."""
    batch = step.collate([{"input_ids": input_ids, "labels": input_ids}], max(16, rung.alignment))
    with torch.no_grad(), loading.forward_context(rung)():
        inputs = {name: batch[name].to(model.device) for name in ("input_ids", "position_ids")}
        logits = model.eval()(**inputs, documents=batch["documents"], use_cache=False).logits
    return {"input_ids": input_ids, "last_logits": logits[0, len(input_ids) - 1, :32].float().tolist()}


def _export(model: Any, tokenizer: Any, folder: Path, grid: mesh.Mesh) -> None:
    """Every rank must see `folder`."""
    with runs.final_folder(folder) if grid.rank == 0 else contextlib.nullcontext() as draft:
        draft = reporting.everyones(draft)[0]
        if assembly.parallel_experts(model):
            written = {
                key: place
                for part in reporting.everyones(storage.write_own(model, draft, grid))
                for key, place in part.items()
            }
            if grid.rank == 0:
                storage.write_index(draft, written)
                model.config.save_pretrained(draft)
        elif grid.rank == 0:
            model.save_pretrained(draft)
        if grid.rank == 0:
            tokenizer.save_pretrained(draft)
