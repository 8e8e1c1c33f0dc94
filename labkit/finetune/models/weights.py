"""Make sure that a model or an adapter gets every one of its weights from its files."""

from __future__ import annotations

import re
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

from labkit.errors import UserError


def require_every_weight(name: str, model: Any, report: dict[str, Any]) -> None:
    """Refuse a model that does not match its files. transformers would fill a missing weight with random numbers."""
    if report["missing_keys"]:
        raise UserError(f"The files of {name} lack {_some_weights(report['missing_keys'])}.")
    for key, stored, wanted in sorted(report["mismatched_keys"]):
        raise UserError(f"In {name}, {key} is {list(stored)}, and its config.json implies {list(wanted)}.")
    # The files may hold a part that a text model does not use, such as a vision tower. But a layer's weights matter.
    stacks = tuple(f"{path}." for path, module in model.named_modules() if type(module).__name__ == "ModuleList")
    in_layers = [key for key in report["unexpected_keys"] if key.startswith(stacks)]
    dropped = [key for key in in_layers if key.endswith((".weight", ".bias"))]
    if dropped:
        raise UserError(f"The config.json of {name} has no place for {_some_weights(dropped)}, which its files hold.")


def put_on_adapter(model: Any, folder: Path, device: str) -> Any:
    """Return the model with the adapter in `folder` on it. The files must hold exactly that adapter's weights."""
    from peft import PeftModel

    if not any(folder.glob("adapter_model.*")):
        raise UserError(f"{folder} holds no adapter_model.safetensors.")
    _resize_for_adapter(model, folder, device)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Found missing adapter keys")  # which is refused below
            adapted = PeftModel.from_pretrained(model, str(folder), torch_device=device)
        loaded = adapted.load_adapter(str(folder), "default", torch_device=device)  # only this call returns a report
    except (RuntimeError, ValueError, KeyError) as error:
        cause = " ".join(str(error).split())[:300]
        raise UserError(f"The adapter in {folder} does not fit its base model: {cause}") from None
    if loaded.missing_keys:
        raise UserError(f"The adapter in {folder} lacks {_some_weights(loaded.missing_keys)}.")
    if loaded.unexpected_keys:
        raise UserError(f"The base model of {folder} has no place for {_some_weights(loaded.unexpected_keys)}.")
    return adapted


def _resize_for_adapter(model: Any, folder: Path, device: str) -> None:
    """Resize the model's vocabulary if it was resized for training. PEFT has then saved the whole new embedding."""
    from peft import load_peft_weights

    embedding = model.get_input_embeddings()
    name = next(name for name, module in model.named_modules() if module is embedding)
    is_embedding = re.compile(rf"base_model\.model\.{re.escape(name)}\.(token_adapter\.)?(base_layer\.)?weight")
    for key, weight in load_peft_weights(str(folder), device=device).items():
        if is_embedding.fullmatch(key) and len(weight) != len(embedding.weight):
            model.resize_token_embeddings(len(weight), mean_resizing=False)


def _some_weights(names: Collection[str]) -> str:
    shown = ", ".join(sorted(names)[:3])
    others = f", and {len(names) - 3} more" if len(names) > 3 else ""
    return f"{len(names)} weight(s): {shown}{others}"
