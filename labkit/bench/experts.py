"""Our expert parallelism against transformers' own, on the same ranks and the same model."""

from __future__ import annotations

import tempfile

import torch

import labkit
from labkit.bench import Comparison
from labkit.bench.ranks import in_turns
from labkit.training import models, tiny
from labkit.training.experts import loading, mesh, rungs, step


def _steps(rank: int, world_size: int, folder: str) -> list[float]:
    from transformers import AutoModelForCausalLM, DistributedConfig

    models.quieten()
    grid = mesh.build("cpu", world_size)
    ours, _ = loading.load(folder, rungs.Rung("grouped", "fp32"), grid, torch.device("cpu"))
    theirs = AutoModelForCausalLM.from_pretrained(
        folder, distributed_config=DistributedConfig(fsdp_size=world_size, ep_size=world_size)
    ).train()
    tokens = torch.randint(512, (4, 128))
    batch = step.collate([{"input_ids": row, "labels": row} for row in tokens.tolist()], 16)
    sides = [
        (ours, lambda: step.gradients(ours, grid, [batch], world_size * len(batch["targets"]))),
        (theirs, lambda: theirs(tokens, labels=tokens, use_cache=False).loss.backward()),
    ]
    return in_turns(sides, 18)


def against_transformers() -> list[Comparison]:
    models.quieten()
    found = []
    for experts, top_k, inner in ((8, 2, 512), (128, 8, 64)):
        with tempfile.TemporaryDirectory() as folder:
            tiny.model(
                "tiny-moe", hidden_size=256, num_experts=experts, num_experts_per_tok=top_k, moe_intermediate_size=inner
            ).save_pretrained(folder)
            ours, peer = labkit.spawn(_steps, folder, timeout=900)[0]
        found.append(
            Comparison(
                f"Forward, backward and reductions: {experts} experts, EP 2, 512 tokens a rank",
                ours,
                peer,
                "transformers",
                at_most=1,
            )
        )
    return found
