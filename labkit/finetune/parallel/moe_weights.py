"""Read only this rank's experts from a model's safetensors files, and write files that plain transformers loads.

On the Hub each expert is three matrices, under its family's names. transformers can also save them fused.
"""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
from safetensors.torch import save_file

from labkit import families
from labkit.errors import UserError
from labkit.finetune.models import loading
from labkit.finetune.parallel.expert_parallel import ExpertMesh, dense_parameters, expert_blocks
from labkit.ranks.api import all_gather_object

INDEX = "model.safetensors.index.json"
_MATRICES = ("gate_proj", "up_proj", "down_proj")


def _renamed(key: str, names: Mapping[str, str]) -> str:
    return ".".join(names.get(word, word) for word in key.split("."))


class _Reader:
    """Reads a model's tensors by the names that they have in memory. A file is downloaded only when it is needed."""

    def __init__(self, source: str, family: families.Family, open_files: contextlib.ExitStack) -> None:
        self.source = source
        self.open_files = open_files
        self.opened: dict[str, Any] = {}
        self.bytes_read = 0
        if index := loading.find_file(source, INDEX):
            self.file_of = json.loads(index.read_bytes())["weight_map"]
        else:
            self.file_of = dict.fromkeys(self._open("model.safetensors").keys(), "model.safetensors")
        standard_names = {stored: standard for standard, stored in family.checkpoint_names.items()}
        self.stored_names = {_renamed(name, standard_names): name for name in self.file_of}
        self.fused = any(name.endswith("experts.gate_up_proj") for name in self.stored_names)

    def _open(self, file: str) -> Any:
        if file not in self.opened:
            path = loading.find_file(self.source, file)
            if path is None:
                raise UserError(f"{self.source} lacks the file {file}.")
            try:
                self.opened[file] = self.open_files.enter_context(safetensors.safe_open(path, "pt"))
            except safetensors.SafetensorError as error:
                raise UserError(f"{path} is damaged ({error}).") from None
        return self.opened[file]

    def read(self, name: str, shape: tuple[int, ...], index: int | slice = slice(None)) -> torch.Tensor:
        stored_name = self.stored_names[name]
        tensor = self._open(self.file_of[stored_name]).get_slice(stored_name)[index]
        if tensor.shape != shape:
            raise UserError(
                f"In {self.source}, {stored_name} is {list(tensor.shape)}, and its config implies {list(shape)}."
            )
        self.bytes_read += tensor.nbytes
        return tensor

    def read_expert(self, block: str, expert: int, hidden: int, inner: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return one expert's gate_up, [2 * inner, hidden], and down, [hidden, inner]."""
        if self.fused:
            gate_up = self.read(f"{block}.gate_up_proj", (2 * inner, hidden), expert)
            return gate_up, self.read(f"{block}.down_proj", (hidden, inner), expert)
        gate = self.read(f"{block}.{expert}.gate_proj.weight", (inner, hidden))
        up = self.read(f"{block}.{expert}.up_proj.weight", (inner, hidden))
        return torch.cat([gate, up]), self.read(f"{block}.{expert}.down_proj.weight", (hidden, inner))

    def require_same_names(self, model: Any) -> None:
        """Refuse files that lack a weight or hold an extra one. Every rank checks all experts, so all refuse together."""
        wanted = set(dense_parameters(model))
        for name, block in expert_blocks(model).items():
            if self.fused:
                wanted |= {f"{name}.gate_up_proj", f"{name}.down_proj"}
            else:
                for expert in range(block.experts):
                    wanted |= {f"{name}.{expert}.{matrix}.weight" for matrix in _MATRICES}
        if missing := wanted - self.stored_names.keys():
            raise UserError(f"{self.source} lacks weights: {len(missing)} of them, such as {min(missing)}.")
        unexpected = self.stored_names.keys() - wanted
        if model.config.tie_word_embeddings:
            unexpected.discard("lm_head.weight")
        if unexpected:
            example = self.stored_names[min(unexpected)]
            raise UserError(f"{self.source} has unexpected weights: {len(unexpected)} of them, such as {example}.")


@torch.no_grad()
def load_pretrained(model: Any, source: str, mesh: ExpertMesh) -> int:
    """Fill the model from a folder or a Hub id, and return the bytes read."""
    with contextlib.ExitStack() as open_files:
        reader = _Reader(source, families.of(model.config.model_type), open_files)
        reader.require_same_names(model)
        for name, parameter in dense_parameters(model).items():
            parameter.copy_(reader.read(name, parameter.shape))
        for name, block in expert_blocks(model).items():
            _, down = block.kernel.stored(0)
            hidden, inner = down.shape
            for local_index, expert in enumerate(mesh.own_experts(block.experts)):
                block.kernel.put(local_index, *reader.read_expert(name, expert, hidden, inner))
        return reader.bytes_read


def save_pretrained(model: Any, folder: Path, mesh: ExpertMesh) -> None:
    """Save the model. Every rank must call this, and each writes the files of its own experts."""
    if not expert_blocks(model):  # with --experts hf, the model is transformers' own
        if mesh.rank == 0:
            model.save_pretrained(folder)
        return

    written: dict[str, tuple[str, int]] = {}  # each tensor's file and bytes
    family = families.of(model.config.model_type)
    if mesh.rank == 0:
        written |= _write(folder / "model-dense.safetensors", dict(dense_parameters(model)), family)
    if mesh.rank < mesh.ep_size:  # the first EP group; the others hold the same
        for name, block in expert_blocks(model).items():
            tensors = {}
            for local_index, expert in enumerate(mesh.own_experts(block.experts)):
                gate_up, down = block.kernel.get(local_index)
                for matrix, tensor in zip(_MATRICES, (*gate_up.chunk(2), down), strict=True):
                    tensors[f"{name}.{expert}.{matrix}.weight"] = tensor
            layer = re.sub(r"\D", "", name)
            written |= _write(folder / f"model-layer{layer}-experts{mesh.rank}.safetensors", tensors, family)

    for by_one_rank in all_gather_object(written):
        written |= by_one_rank
    if mesh.rank == 0:
        index = {
            "metadata": {"total_size": sum(size for _, size in written.values())},
            "weight_map": {name: file for name, (file, _) in written.items()},
        }
        (folder / INDEX).write_text(json.dumps(index, indent=1))
        model.config.save_pretrained(folder)


def _write(path: Path, tensors: dict[str, torch.Tensor], family: families.Family) -> dict[str, tuple[str, int]]:
    """Write one file under the family's names. Return each tensor's file name and bytes."""
    stored = {}
    for name, tensor in tensors.items():
        stored[_renamed(name, family.checkpoint_names)] = tensor.detach().to("cpu", copy=True).contiguous()
    save_file(stored, path, {"format": "pt"})
    return {name: (path.name, tensor.nbytes) for name, tensor in stored.items()}
