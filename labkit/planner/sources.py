"""Turn what the user typed into a model's shape."""

from __future__ import annotations

import copy
import dataclasses
import functools
import json
import math
import re
from pathlib import Path
from typing import Any

from labkit import families, files
from labkit.errors import TooLarge, UserError, did_you_mean
from labkit.planner import counting, meta, shapes
from labkit.planner.setups import SUFFIXES
from labkit.planner.shapes import Shape
from labkit.traits import ModelTraits

LIMIT = 5_000_000  # bytes of a config.json
MAX_LAYERS = 10_000  # and as many heads or other parts
MAX_EXPERTS = 100_000
MAX_WIDTH = 10**8
LARGEST_INTEGER = 2**64  # under any key
UNNAMED = "the config"  # what a model is called if it was given as a dict, or as the text of its config.json
_SIZE = re.compile(r"([-+]?[\d_]*\.?\d+(?:e[-+]?\d+)?)\s*([kmbt]?)", re.I)
_POSITIVE = (
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "vocab_size",
    "decoder_sparse_step",
    "patch_size",
    "image_size",
    "num_channels",
)
_INTEGER = re.compile(
    r"(intermediate|hidden|vocab)_size$|^(num|n)_.*(heads|layers|experts|tok)$|_dim$|_lora_rank$|^first_k_dense_replace$"
)
# Each family has its own words: n_layer, decoder_layers, num_blocks, depth, moe_num_experts, n_embd, d_model.
_COUNTS_PARTS = re.compile(
    r"(layers|blocks|depths?|experts|heads|codebooks|stages)$|^(n|num)_(\w+_)?(layer|block|expert|head|label)s?(_|$)"
)
_IS_WIDTH = re.compile(r"(size|dim|rank|width|channels)$|^d_|^n_|hidden")


@functools.cache
def presets() -> dict[str, dict[str, Any]]:
    """Return the presets. Each has the sizes from a model's config.json, and the Hub ids that have those sizes."""
    return json.loads(Path(__file__).with_name("presets.json").read_text())


def hub_id(name: str) -> str:
    """Return a preset's Hub id. A tiny model keeps its name, and any other name is taken to be an id already."""
    for preset_name, preset in presets().items():
        if preset_name.lower() == name.strip().lower():
            return preset["hub"][0] if preset["hub"] else preset_name
    return name.strip()


def _bare_size(model: Any) -> int | None:
    """Return the parameters in a size such as 7.5B, or None if the model is not given as a size."""
    if isinstance(model, dict):
        return None
    size = _SIZE.fullmatch(str(model).strip().replace(",", "_"))
    if not size or Path(str(model)).exists():
        return None
    digits, suffix = size.groups()
    total = float(digits.replace("_", "")) * SUFFIXES[suffix.lower()]
    if not (math.isfinite(total) and 1e6 <= total <= 1e15):
        raise UserError(f"A size must be from 1M to 1000T parameters, such as 7.5B or 8e9, not {model}.")
    return round(total)


def load_shape(model: Any) -> Shape:
    if isinstance(model, Shape):
        return model
    if total := _bare_size(model):
        return shapes.typical(total, str(model))
    config = config_of(model)
    is_unnamed = isinstance(model, dict) or is_pasted(str(model))
    name = UNNAMED if is_unnamed else str(model)
    shape = counting.shape_of(config, name) or meta.shape_of(config, name)
    if any(layer.top_k > layer.experts for layer, _ in shape.layers):
        raise UserError(f"{name} routes each token to more experts than it has.")
    traits = dataclasses.replace(ModelTraits.of(config), experts=shape.experts)
    config_json = json.dumps(config, default=str) if is_unnamed else ""
    return dataclasses.replace(shape, traits=traits, config_json=config_json)


def is_pasted(text: str) -> bool:
    """Return whether this is the text of a config.json, and not the name of a model."""
    return text.lstrip().startswith("{")


def config_of(model: Any) -> dict[str, Any]:
    """Return the config.json of a preset, a file, a folder, a Hub id or the config's own text, as a dict."""
    if isinstance(model, dict):
        return _checked(model, UNNAMED)
    text = str(model).strip()
    if is_pasted(text):
        if len(text) > LIMIT:
            raise TooLarge(f"A config may hold at most {LIMIT / 1e6:g} MB.")
        return _checked(parse(text, "The pasted config"), UNNAMED)
    path = Path(text).expanduser()
    if not (text and path.exists()):
        for name, preset in presets().items():
            if text.lower() in (name.lower(), *(hub.lower() for hub in preset["hub"])):
                return copy.deepcopy(preset["config"])
        if text.lower().endswith(".json") or text.startswith((".", "/", "~")):
            raise UserError(f"{text} does not exist.")
        path = _download(text)
    if path.is_dir():
        path = next((p for p in path.iterdir() if p.name.lower() == "config.json"), path / "config.json")
    return _checked(parse(files.read_text(path, LIMIT), str(path)), text)


def parse(text: str, name: str) -> Any:
    """Parse the JSON of a config. Errors call it `name`."""
    try:
        return json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise UserError(f"{name} is not valid JSON ({error}).") from None
    except ValueError:  # Python refuses to read an integer of thousands of digits
        raise TooLarge(f"{name} holds a number with thousands of digits.") from None


def _download(name: str) -> Path:
    unknown = f"{name!r} is not a preset{did_you_mean(name, presets())}, a file or a size"
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise UserError(f"{unknown}, and a Hub id has the form owner/name.")
    import huggingface_hub

    try:
        if not isinstance(found := huggingface_hub.try_to_load_from_cache(name, "config.json"), str):
            huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(name, "config.json"))  # fails fast offline
            found = huggingface_hub.hf_hub_download(name, "config.json")
        return Path(found)
    except huggingface_hub.errors.GatedRepoError:
        raise UserError(f"{name} is gated: accept its terms on its Hub page, and run `hf auth login`.") from None
    except Exception as error:  # each layer of the network has errors of its own
        raise UserError(
            f"{unknown}, and its config could not be fetched from the Hub ({type(error).__name__})."
        ) from None


def _checked(config: Any, name: str) -> dict[str, Any]:
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise UserError(f"{name} is not a language model's config: it has no model_type.")
    config = {**config, "model_type": config["model_type"].strip()}
    _require_sane_sizes(config, name)
    family = families.of(config["model_type"])
    for section in ("text_config", "vision_config"):
        if isinstance(config.get(section), dict):
            config[section] = _numbers(config[section], name, strict=bool(family.text_type))
    return _numbers(config, name, strict=family.is_counted and not family.text_type)


def _numbers(config: dict[str, Any], name: str, strict: bool) -> dict[str, Any]:
    """Turn sizes such as "4096" and 4096.0 into integers. With `strict`, also refuse a size that is not valid.

    `strict` is for the families that the planner counts itself. transformers checks the others.
    """
    config = dict(config)
    for key, value in config.items():
        if key not in _POSITIVE and not _INTEGER.search(key):
            continue
        if re.fullmatch(r"\d{1,20}(\.0)?", str(value)):
            config[key] = value = int(float(value))
        if strict and not _is_valid_size(key, value):
            raise UserError(f"In {name}, {key} must be a positive whole number, not {repr(value)[:20]}.")
    heads, kv_heads = config.get("num_attention_heads"), config.get("num_key_value_heads")
    if strict and heads and kv_heads and heads % kv_heads:
        raise UserError(f"In {name}, {kv_heads} key-value heads cannot be shared among {heads} heads.")
    return config


def _require_sane_sizes(config: dict[str, Any], name: str) -> None:
    """Refuse absurd sizes in any section. transformers would try to build a billion layers before it complained."""
    waiting = list(config.items())
    while waiting:
        key, value = waiting.pop()
        if isinstance(value, dict):
            waiting += value.items()
        elif isinstance(value, list):
            waiting += [(key, item) for item in value]
        elif isinstance(value, int) and abs(value) > LARGEST_INTEGER:
            raise TooLarge(f"In {name}, {key} is far too large a number: the limit is {LARGEST_INTEGER:,}.")
        elif re.fullmatch(r"\d+(\.\d+)?(e\+?\d+)?|inf", str(value)) and float(value) > _limit_of(str(key)):
            raise TooLarge(f"In {name}, {key} is {str(value)[:20]}, and the limit is {_limit_of(str(key)):,}.")


def _limit_of(key: str) -> float:
    if _COUNTS_PARTS.search(key):
        return MAX_EXPERTS if "expert" in key else MAX_LAYERS
    if _IS_WIDTH.search(key):
        return MAX_WIDTH
    return math.inf


def _is_valid_size(key: str, value: Any) -> bool:
    if key in _POSITIVE:
        return type(value) is int and value >= 1
    if value is None:
        return "head" in key or "lora" in key  # these have defaults
    return type(value) is int and value >= 0
