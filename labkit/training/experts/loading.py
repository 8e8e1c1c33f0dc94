"""From a model's name to this rank's part of it, ready to train."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from labkit.training import models
from labkit.training.experts import assembly, storage
from labkit.training.experts.mesh import Mesh
from labkit.training.experts.rungs import Rung


def config_of(source: str) -> Any:
    with models.loading(source):
        return transformers.AutoConfig.from_pretrained(source)


def _fetcher(source: str) -> storage.Fetch:
    def fetch(file: str) -> Path | None:
        with models.loading(source):  # the Hub's usual token and cache folder apply
            found = transformers.utils.cached_file(source, file, _raise_exceptions_for_missing_entries=False)
        return Path(found) if found else None

    return fetch


def load(source: str, rung: Rung, mesh: Mesh, device: torch.device) -> tuple[Any, int | None]:
    """The model, and the bytes that this rank read, where we did the reading."""
    dtype = torch.float32 if rung.precision == "fp32" or (rung.emulated and device.type == "cpu") else torch.bfloat16
    if rung.experts == "hf":
        spread = mesh.world_size == 1 and torch.cuda.device_count() > 1  # one process, with its layers over the cards
        model = models.load_base(
            source,
            dtype=dtype,
            attn_implementation=assembly.ATTENTION,
            device_map="balanced" if spread else {"": device},
        )
        return model.train(), None
    model = assembly.empty_model(config_of(source), rung, mesh, dtype, device)
    return model.train(), storage.load(model, _fetcher(source), mesh, source)


def recompute_layers(model: Any, rung: Rung) -> None:
    if not rung.engine:
        model.activation_checkpointing_enable()
        return
    from labkit.training.experts import engine

    def wrapped(forward: Callable[..., Any]) -> Callable[..., Any]:
        return lambda hidden, **others: engine.checkpoint(functools.partial(forward, **others), hidden)

    for layer in model.model.layers:
        layer.forward = wrapped(layer.forward)


def forward_context(rung: Rung) -> Callable[[], Any]:
    if not rung.engine:
        return contextlib.nullcontext
    from labkit.training.experts import engine

    return functools.partial(engine.autocast, rung.precision)
