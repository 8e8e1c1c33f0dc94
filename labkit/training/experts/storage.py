"""Read this rank's weights from safetensors files, and write a checkpoint that plain transformers loads."""

from __future__ import annotations

import contextlib
import functools
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors
import torch
from safetensors.torch import save_file

from labkit.errors import UserError
from labkit.training.experts import assembly
from labkit.training.experts.mesh import Mesh

INDEX = "model.safetensors.index.json"
Fetch = Callable[[str], Path | None]  # a file of the model by name, downloaded if need be
_MIXTRAL = {"mlp": "block_sparse_moe", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
_PARTS = ("gate_proj", "up_proj", "down_proj")


def _ours(key: str) -> str:
    return ".".join(
        next((ours for ours, theirs in _MIXTRAL.items() if theirs == word), word) for word in key.split(".")
    )


def _published(key: str, family: str) -> str:
    return ".".join(_MIXTRAL.get(word, word) if family == "mixtral" else word for word in key.split("."))


def load(model: Any, fetch: Fetch, mesh: Mesh, name: str) -> int:
    """Returns the bytes read. Other ranks' experts are checked by name, and neither read nor downloaded."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def opened(file: str) -> Any:
            if (path := fetch(file)) is None:
                raise UserError(f"{name} lacks the file {file}.")
            try:
                return stack.enter_context(safetensors.safe_open(path, "pt"))
            except safetensors.SafetensorError as error:
                raise UserError(f"{path} is damaged ({error}).") from None

        index = fetch(INDEX)
        files = (
            json.loads(index.read_bytes())["weight_map"]
            if index
            else dict.fromkeys(opened("model.safetensors").keys(), "model.safetensors")
        )
        keys = {_ours(key): key for key in files}
        dense, blocks = assembly.dense_parameters(model), assembly.parallel_experts(model)
        fused = any(key.endswith("experts.gate_up_proj") for key in keys)
        wanted = set(dense)
        for prefix, block in blocks.items():
            stacked = {f"{prefix}.gate_up_proj", f"{prefix}.down_proj"}
            wanted |= (
                stacked if fused else {f"{prefix}.{e}.{part}.weight" for e in range(block.experts) for part in _PARTS}
            )
        spare = {"lm_head.weight"} if model.config.tie_word_embeddings else set()
        for what, odd in (("lacks", wanted - keys.keys()), ("has unexpected", keys.keys() - wanted - spare)):
            if odd:
                raise UserError(f"{name} {what} weights: {len(odd)} of them, such as {keys.get(min(odd), min(odd))}.")
        total = 0

        def read(key: str, shape: tuple[int, ...], part: Any = slice(None)) -> torch.Tensor:
            nonlocal total
            tensor = opened(files[keys[key]]).get_slice(keys[key])[part]
            if tensor.shape != shape:
                raise UserError(
                    f"In {name}, {keys[key]} is {list(tensor.shape)}, and its config implies {list(shape)}."
                )
            total += tensor.nbytes
            return tensor

        with torch.no_grad():
            for key, parameter in dense.items():
                parameter.copy_(read(key, parameter.shape))
        for prefix, block in blocks.items():
            hidden, inner = block.kernel.stored(0)[1].shape
            for local, expert in enumerate(mesh.own_experts(block.experts)):
                if fused:
                    gate_up, down = (
                        read(f"{prefix}.gate_up_proj", (2 * inner, hidden), expert),
                        read(f"{prefix}.down_proj", (hidden, inner), expert),
                    )
                else:
                    gate_up = torch.cat(
                        [read(f"{prefix}.{expert}.{part}.weight", (inner, hidden)) for part in _PARTS[:2]]
                    )
                    down = read(f"{prefix}.{expert}.down_proj.weight", (hidden, inner))
                block.kernel.put(local, gate_up, down)
        return total


def write_own(model: Any, folder: Path, mesh: Mesh) -> dict[str, tuple[str, int]]:
    """The first EP group writes its experts, a file for each layer, and rank 0 the rest. Returns each key's file and bytes."""
    written: dict[str, tuple[str, int]] = {}

    def write(file: str, tensors: dict[str, torch.Tensor]) -> None:
        named = {
            _published(key, model.config.model_type): t.detach().to("cpu", copy=True).contiguous()
            for key, t in tensors.items()
        }
        save_file(named, folder / file, {"format": "pt"})
        written.update({key: (file, tensor.nbytes) for key, tensor in named.items()})

    if mesh.rank == 0:
        write("model-dense.safetensors", dict(assembly.dense_parameters(model)))
    for prefix, block in assembly.parallel_experts(model).items() if mesh.rank < mesh.ep_size else ():
        tensors: dict[str, torch.Tensor] = {}
        for local, expert in enumerate(mesh.own_experts(block.experts)):
            gate_up, down = block.kernel.get(local)
            tensors |= {
                f"{prefix}.{expert}.{part}.weight": t for part, t in zip(_PARTS, (*gate_up.chunk(2), down), strict=True)
            }
        write(f"model-layer{re.sub(r'[^0-9]', '', prefix)}-experts{mesh.rank}.safetensors", tensors)
    return written


def write_index(folder: Path, written: dict[str, tuple[str, int]]) -> None:
    index = {
        "metadata": {"total_size": sum(size for _, size in written.values())},
        "weight_map": {key: file for key, (file, _) in written.items()},
    }
    (folder / INDEX).write_text(json.dumps(index, indent=1))
