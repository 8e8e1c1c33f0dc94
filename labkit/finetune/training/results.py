"""Open a run's final model, or any of its checkpoints, in one process."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from labkit.errors import UserError
from labkit.finetune.models import loading, quantized, stopping, tiny, weights
from labkit.finetune.training import checkpoints, expert_checkpoints, folders
from labkit.finetune.training.checkpoints import Checkpoint, Opener


@dataclass
class Result:
    folder: Path  # it holds the weights
    flags: dict[str, Any]  # the run's options; empty if the folder is not part of a run
    checkpoint: Checkpoint | None = None  # if the folder is one
    base: str | None = None  # the base model's place, if it has moved since the run
    trust_remote_code: bool = False

    @property
    def config_folder(self) -> Path:
        return self.checkpoint.config_folder if self.checkpoint else self.folder

    @property
    def is_adapter(self) -> bool:
        return (self.folder / "adapter_config.json").is_file() or self.flags.get("variant", "full") != "full"

    @property
    def dtype(self) -> str:
        """Return the name of the type in which the run held the model's weights."""
        precision = self.flags.get("precision")
        if precision is None:
            return "auto"
        has_fp32_weights = precision == "fp32" or (precision != "bf16" and not self.is_adapter)
        if has_fp32_weights:
            return "float32"
        return "float16" if precision == "fp16" else "bfloat16"


def find(path: Path, opener: Opener, *, base: str | None = None, trust_remote_code: bool = False) -> Result:
    """Find the weights in `path`: a run, its `final`, one of its checkpoints, or any model's or adapter's folder."""
    flags: dict[str, Any] = {}
    checkpoint = None
    if (path / "final").is_dir():
        path = path / "final"
    if (path / checkpoints.SEAL).is_file():
        checkpoint = opener.checkpoint(path)
        flags = checkpoint.seal
        if problem := checkpoint.damage(only_the_model=True):
            raise UserError(f"{path} is damaged: {problem}. Name another checkpoint.")
    elif path.resolve().name == "final" and (path / ".." / "report.json").is_file():
        flags = folders.read_report(path / "..")["options"]
    elif sealed := checkpoints.sealed(path):
        raise UserError(f"{path} has not finished: resume it, or name one of its checkpoints, such as {sealed[-1]}.")
    elif not (path / "config.json").is_file() and not (path / "adapter_config.json").is_file():
        raise UserError(f"{path} holds no run, model or adapter.")
    elif path.name.startswith("checkpoint-") and checkpoints.sealed(path.parent):
        raise UserError(f"{path} was cut short while it was saved: name another checkpoint.")
    return Result(path, flags, checkpoint, base, trust_remote_code)


def base_of(result: Result) -> str:
    """Return the Hub id or the folder of the model that the run started from."""
    if result.base:
        return result.base
    named = result.flags.get("model")  # as it was typed, and so perhaps relative to another folder
    beside = result.folder.resolve().parent / "base"  # where a run keeps a tiny model, which exists nowhere else
    if named in tiny.NAMES and beside.is_dir():
        return str(beside)
    if (result.config_folder / "adapter_config.json").is_file():
        recorded = loading.base_of_adapter(result.config_folder)
        if named is None or (Path(recorded).is_absolute() and Path(recorded).is_dir()):
            return recorded
    return str(named)


def load(result: Result, device: str = "cpu") -> tuple[Any, Any]:
    """Return the model as it was trained, with its adapter on if it has one, and its tokenizer."""
    with _explaining_damage(result.folder):
        model = _load_adapter(result, device) if result.is_adapter else _load_full(result).to(device)
    has_tokenizer = (result.config_folder / "tokenizer_config.json").is_file()
    source = str(result.config_folder) if has_tokenizer else base_of(result)
    tokenizer = loading.load_tokenizer(source, trust_remote_code=result.trust_remote_code)
    stopping.add_stop_tokens(model, tokenizer)
    return model.eval(), tokenizer


@contextlib.contextmanager
def _explaining_damage(folder: Path) -> Iterator[None]:
    from safetensors import SafetensorError

    try:
        yield
    except (dcp.CheckpointException, SafetensorError, json.JSONDecodeError, FileNotFoundError) as error:
        cause = next(iter(error.failures.values()))[0] if isinstance(error, dcp.CheckpointException) else error
        raise UserError(f"{folder} is damaged, or belongs to another model: {str(cause)[:200]}") from None


def _load_base(result: Result, **options: Any) -> Any:
    base = base_of(result)
    if base in tiny.NAMES:
        return tiny.model(base)
    try:
        return loading.load_base(base, dtype=result.dtype, trust_remote_code=result.trust_remote_code, **options)
    except UserError as error:
        raise UserError(f"{error} If the base model has moved, name it with --base.") from None


def _load_full(result: Result) -> Any:
    folder = result.folder
    if result.checkpoint is None or any(folder.glob("model*.safetensors")):
        return loading.load_base(str(folder), dtype="auto", trust_remote_code=result.trust_remote_code)
    model = _load_base(result)
    if result.flags["strategy"] == "ep":
        expert_checkpoints.fill(model, result.checkpoint)
    elif (folder / "latest").is_file():
        _fill_from_zero3(model, folder)
    else:
        _fill_from_fsdp(model.state_dict(), folder)
    return model


def _load_adapter(result: Result, device: str) -> Any:
    import peft

    options: dict[str, Any] = {"device_map": {"": device}}
    if result.flags.get("variant") == "qlora":  # the adapter has learned to correct the rounded weights
        options["quantization_config"] = quantized.nf4(result.dtype)
    model = _load_base(result, **options)
    traits = loading.traits_of(base_of(result))
    if traits and traits.packed_as and result.dtype != "auto":
        quantized.retype_packed(model, getattr(torch, result.dtype), torch.uint8)
    if quantized.packed_layers(model) and device == "cpu":
        # Keep the rounded weights, but as floats. Merging into NF4 would round the adapter's changes away.
        model = model.dequantize()
    if result.checkpoint is None or any(result.folder.glob("adapter_model.*")):
        return weights.put_on_adapter(model, result.folder, device)

    model = peft.get_peft_model(model, result.checkpoint.adapter_config(model))
    if (result.folder / "latest").is_file():
        _fill_from_zero3(model, result.folder)
        return model
    state = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    _fill_from_fsdp(state, result.folder)
    peft.set_peft_model_state_dict(model, state)
    return model


@torch.no_grad()
def _fill_from_zero3(model: Any, folder: Path) -> None:
    """Read the trained weights from ZeRO-3's optimizer shards, where a run's config did not gather them."""
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    with contextlib.redirect_stdout(None):
        stored = get_fp32_state_dict_from_zero_checkpoint(str(folder), exclude_frozen_parameters=True)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            parameter.copy_(stored[name])


def _fill_from_fsdp(state: dict[str, torch.Tensor], folder: Path) -> None:
    if not (folder / checkpoints.SHARDED_WEIGHTS).is_dir():
        raise UserError(f"{folder} holds no weights that labkit can read.")
    dcp.load({"model": state}, checkpoint_id=folder / checkpoints.SHARDED_WEIGHTS, no_dist=True)  # in place
