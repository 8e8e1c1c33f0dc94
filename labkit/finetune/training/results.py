"""Open what a run has saved, its final model or any checkpoint, in one process; and write it as a plain model."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from labkit import files
from labkit.errors import UserError
from labkit.finetune.models import adapters, loading, quantized, stopping, tiny, weights
from labkit.finetune.training import checkpoints, expert_checkpoints, folders, model_card
from labkit.rules import LORA_TARGETS

_PROBE = "Please send three red lamps to Oslo."
# The largest gap between the merged model's logits and the adapter's, as a share of the largest logit.
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1, torch.float16: 0.1}


@dataclass
class Result:
    folder: Path  # with the weights: `final`, or a checkpoint
    flags: dict[str, Any]  # the run's, as far as they are known
    base: str | None = None  # where the base model is, if not where the run found it
    trust_remote_code: bool = False

    @property
    def is_adapter(self) -> bool:
        return (self.folder / "adapter_config.json").is_file() or self.flags.get("variant", "full") != "full"

    @property
    def dtype(self) -> str:
        """In which the run held the model."""
        precision = self.flags.get("precision")
        if precision is None:
            return "auto"
        has_fp32_weights = precision == "fp32" or (precision != "bf16" and not self.is_adapter)
        if has_fp32_weights:
            return "float32"
        return "float16" if precision == "fp16" else "bfloat16"


def find(path: Path, *, base: str | None = None, trust_remote_code: bool = False) -> Result:
    """`path` is a run, its `final`, one of its checkpoints, or any model's or adapter's folder."""
    if not path.is_dir():
        raise UserError(f"{path} is not a folder.")
    flags: dict[str, Any] = {}
    if (path / "final").is_dir():
        path = path / "final"
    if (path / checkpoints.SEAL).is_file():
        flags = checkpoints.read_seal(path)
        if problem := checkpoints.damage(path, only_the_model=True):
            raise UserError(f"{path} is damaged: {problem}. Name another checkpoint.")
    elif path.resolve().name == "final" and (path / ".." / "report.json").is_file():
        flags = folders.read_report(path / "..")["options"]
    elif sealed := checkpoints.sealed(path):
        raise UserError(f"{path} has not finished: resume it, or name one of its checkpoints, such as {sealed[-1]}.")
    elif not (path / "config.json").is_file() and not (path / "adapter_config.json").is_file():
        raise UserError(f"{path} holds no run, model or adapter.")
    elif path.name.startswith("checkpoint-") and checkpoints.sealed(path.parent):
        raise UserError(f"{path} was cut short while it was saved: name another checkpoint.")
    return Result(path, flags, base, trust_remote_code)


def _own_or_final(result: Result, file: str) -> Path | None:
    """The folder that has this file. Sharded checkpoints of format 1 hold nothing but weights."""
    return next((path for path in (result.folder, result.folder.parent / "final") if (path / file).is_file()), None)


def _base_of(result: Result) -> str:
    if result.base:
        return result.base
    named = result.flags.get("model")  # as it was typed, and so perhaps relative to another folder
    beside = result.folder.resolve().parent / "base"  # where a run keeps a tiny model, which exists nowhere else
    if named in tiny.NAMES and beside.is_dir():
        return str(beside)
    if described_in := _own_or_final(result, "adapter_config.json"):
        recorded = loading.base_of_adapter(described_in)
        if named is None or (Path(recorded).is_absolute() and Path(recorded).is_dir()):
            return recorded
    return str(named)


def load(result: Result, device: str = "cpu") -> tuple[Any, Any]:
    """The model as it was trained, with its adapter on if it has one; and its tokenizer."""
    trusted = result.trust_remote_code
    with _explaining_damage(result.folder):
        model = _load_adapter(result, device) if result.is_adapter else _load_full(result).to(device)
    tokenizer_source = _own_or_final(result, "tokenizer_config.json") or _base_of(result)
    tokenizer = loading.load_tokenizer(str(tokenizer_source), trust_remote_code=trusted)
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
    base = _base_of(result)
    if base in tiny.NAMES:
        return tiny.model(base)
    try:
        return loading.load_base(base, dtype=result.dtype, trust_remote_code=result.trust_remote_code, **options)
    except UserError as error:
        raise UserError(f"{error} If the base model has moved, name it with --base.") from None


def _load_full(result: Result) -> Any:
    folder = result.folder
    if any(folder.glob("model*.safetensors")) or not result.flags.get("strategy"):
        return loading.load_base(str(folder), dtype="auto", trust_remote_code=result.trust_remote_code)
    model = _load_base(result)
    if result.flags["strategy"] == "ep":
        expert_checkpoints.fill(model, folder, result.flags)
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
    traits = loading.traits_of(_base_of(result))
    if traits and traits.packed_as and result.dtype != "auto":
        quantized.retype_packed(model, getattr(torch, result.dtype), torch.uint8)
    if quantized.packed_layers(model) and device == "cpu":
        model = model.dequantize()  # the same rounded weights, as floats: merging into NF4 would round the adapter away
    if any(result.folder.glob("adapter_model.*")) or not result.flags.get("strategy"):
        return weights.put_on_adapter(model, result.folder, device)

    model = peft.get_peft_model(model, _adapter_config(result, model))
    if (result.folder / "latest").is_file():
        _fill_from_zero3(model, result.folder)
        return model
    state = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    _fill_from_fsdp(state, result.folder)
    peft.set_peft_model_state_dict(model, state)
    return model


def _adapter_config(result: Result, model: Any) -> Any:
    """A sharded checkpoint of format 1 does not hold it. Such a run had no settings but these flags."""
    import peft

    if described_in := _own_or_final(result, "adapter_config.json"):
        config = peft.LoraConfig.from_pretrained(described_in)
        config.inference_mode = False  # so that `requires_grad` shows which weights the run has trained
        return config
    flags = result.flags
    targets = LORA_TARGETS.check(flags["lora_targets"])
    return adapters.lora_config(model, flags["variant"], flags["lora_rank"], flags["lora_alpha"], targets)


@torch.no_grad()
def _fill_from_zero3(model: Any, folder: Path) -> None:
    """Where the config did not gather the weights for saving, they lie only among the optimizer's shards."""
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


@torch.no_grad()
def merge(result: Result, out: Path, dtype: str | None = None) -> float | None:
    """Write a model that plain transformers loads. For an adapter, returns how far merging moved the logits."""
    with files.new_folder(out) as draft:
        model, tokenizer = load(result)
        if dtype:
            model = model.to(getattr(torch, dtype))
        inputs = torch.tensor([tokenizer(_PROBE)["input_ids"]])
        before = model(input_ids=inputs).logits.float()  # [1, tokens, vocabulary]
        if not torch.isfinite(before).all():
            raise UserError(
                f"The model in {result.folder} gives logits that are not finite: use an earlier checkpoint."
            )
        gap = None
        if result.is_adapter:
            model = model.merge_and_unload()
            gap = (model(input_ids=inputs).logits.float() - before).abs().max().item()
            if not gap <= _TOLERANCE[model.dtype] * before.abs().max().item():
                raise UserError(
                    f"Merging moves the logits by {gap:.3g}, which is more than rounding: nothing was written."
                )
        if model.get_input_embeddings().weight.data_ptr() != model.get_output_embeddings().weight.data_ptr():
            model.config.tie_word_embeddings = False  # an adapter may have trained one of the two alone
        model.config.use_cache = model.generation_config.use_cache = True  # training turns it off
        model.save_pretrained(draft)
        tokenizer.save_pretrained(draft)
        if result.is_adapter or "model" in result.flags:
            model_card.write(draft, loading.lasting_name(_base_of(result)), is_adapter=False)
    return gap
