"""Find and load a model: a tiny one, a folder, or a Hub id."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from labkit import machine, noise, planner
from labkit.data import templates
from labkit.errors import TooLarge, UserError
from labkit.models import tiny
from labkit.rules import ModelTraits

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PLAIN_TEMPLATE = templates.PLAIN


def pretrained_or_tiny(name: str = SMALL) -> str:
    """`name` once it is downloaded, or "tiny", with a word of explanation, if it cannot be."""
    import huggingface_hub

    noise.quieten_hugging_face()
    if not is_cached(name):
        try:
            huggingface_hub.model_info(name, timeout=10)  # fails fast, where a download would retry
            print(f"Downloading {name} ...", flush=True)
            huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.jinja"])
        except Exception as error:  # each layer of the network has errors of its own
            print(f"Offline: {name} could not be downloaded ({type(error).__name__}).")
            print("This lab will use the tiny model, which starts from random weights.")
            return "tiny"
    return name


def is_cached(name: str) -> bool:
    """Whether the Hub's cache holds the config, the tokenizer and every file of weights."""
    from huggingface_hub import try_to_load_from_cache

    def find(file: str) -> str | None:
        with contextlib.suppress(ValueError):  # not a Hub id
            found = try_to_load_from_cache(name, file)
            return found if isinstance(found, str) else None
        return None

    index = find("model.safetensors.index.json")
    weights = set(json.loads(Path(index).read_text())["weight_map"].values()) if index else {"model.safetensors"}
    return all(find(file) for file in ("config.json", "tokenizer.json", "tokenizer_config.json", *weights))


@contextlib.contextmanager
def explaining_errors(name: str) -> Iterator[None]:
    """Turn the libraries' errors about this model into one sentence."""
    if not Path(name).is_dir() and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise UserError(f"The model {name!r} is not a folder, a Hub id, or one of {', '.join(tiny.NAMES)}.")
    try:
        yield
    except (OSError, ValueError) as error:
        text = " ".join(str(error).split())
        if "gated" in text:
            text = "it is gated, so accept its terms on its Hub page and run `hf auth login`."
        elif "trust_remote_code" in text:
            text = "it runs code of its own, so pass --trust-remote-code if you trust its authors."
        raise UserError(f"The model {name!r} could not be loaded: {text[:300]}") from error


def find_file(name: str, file: str) -> Path | None:
    """One file of a model in a folder or on the Hub, downloaded if need be. None if the model has no such file."""
    import huggingface_hub

    if Path(name).is_dir():
        path = Path(name) / file
        return path if path.is_file() else None
    with explaining_errors(name):
        try:
            return Path(huggingface_hub.hf_hub_download(name, file, local_files_only=is_cached(name)))
        except huggingface_hub.errors.EntryNotFoundError:
            return None


def traits_of(name: str) -> ModelTraits | None:
    """From its config alone. None if that cannot be read: loading the model will say why."""
    try:
        return ModelTraits.of(planner.config_of(name))
    except TooLarge:
        raise
    except UserError:
        return None


def load_tokenizer(name: str, *, trust_remote_code: bool = False, chat_template: str | None = None) -> Any:
    """`chat_template` is as in `--chat-template`."""
    from transformers import AutoTokenizer

    if name in tiny.NAMES:
        tokenizer = tiny.tokenizer()
    else:
        with explaining_errors(name):
            tokenizer = AutoTokenizer.from_pretrained(
                name, trust_remote_code=trust_remote_code, local_files_only=is_cached(name)
            )
    if tokenizer.eos_token is None:
        raise UserError(f"The tokenizer of {name} has no end-of-text token, so it is not that of a model which writes.")
    if chat_template:
        templates.replace(tokenizer, chat_template)
    tokenizer.chat_template = tokenizer.chat_template or PLAIN_TEMPLATE
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def load_model(name: str, *, dtype: Any = "float32", trust_remote_code: bool = False, **options: Any) -> Any:
    """A causal language model. For a folder that holds an adapter, its base model with the adapter on."""
    if name in tiny.NAMES:
        return tiny.model(name)
    if (adapter := Path(name) / "adapter_config.json").is_file():
        from peft import PeftModel

        beside = Path(name).parent / "base"  # where a run keeps a base model that exists nowhere else
        base = str(beside) if beside.is_dir() else json.loads(adapter.read_text())["base_model_name_or_path"]
        model = load_model(base, dtype=dtype, trust_remote_code=trust_remote_code, **options)
        return PeftModel.from_pretrained(model, name, torch_device="cpu")
    return load_base(name, dtype=dtype, trust_remote_code=trust_remote_code, **options)


def nf4(compute_dtype: str, storage: str | None = None) -> Any:
    """QLoRA's quantization. A result must be opened with the same rounding that it was trained on."""
    from transformers import BitsAndBytesConfig

    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=compute_dtype,
        bnb_4bit_quant_storage=storage,
    )


def load_base(name: str, *, dtype: Any = "float32", trust_remote_code: bool = False, **options: Any) -> Any:
    from transformers import AutoModelForCausalLM

    if (Path(name) / "adapter_config.json").is_file():
        raise UserError(f"{name} holds an adapter, not a model: merge it first, with `labkit merge`.")
    if unpacking := _unpacking(traits_of(name)):
        options["quantization_config"] = unpacking
    with explaining_errors(name):
        model = AutoModelForCausalLM.from_pretrained(
            name,
            dtype=dtype,
            trust_remote_code=trust_remote_code,
            local_files_only=is_cached(name),
            use_kernels=machine.choose_hub_kernels(),
            **options,
        )
    keep_packing(model)
    return model


def keep_packing(model: Any) -> None:
    """Private API: on a CPU with AVX512-BF16, bitsandbytes repacks a 4-bit layer in place the first time that it evaluates.

    The layer then computes in bf16 and gives wrong gradients, so one validation would spoil the rest of the run.
    """
    for layer in packed_layers(model).values():
        layer.support_avx512bf16_for_cpu = False


def _unpacking(traits: ModelTraits | None) -> Any:
    """On a card that has kernels for them, transformers would keep these formats, and they cannot be trained."""
    from transformers import FineGrainedFP8Config, Mxfp4Config

    method = traits.stored_as.method if traits and traits.stored_as else None
    if method == "fp8":
        return FineGrainedFP8Config(dequantize=True)
    if method == "mxfp4":
        return Mxfp4Config(dequantize=True)
    return None


def packed_layers(model: Any) -> dict[str, Any]:
    """bitsandbytes' 4-bit linear layers, by name. PEFT's wrapper of one has the same class name."""
    return {
        name: module
        for name, module in model.named_modules()
        if type(module).__name__ == "Linear4bit" and not hasattr(module, "base_layer")
    }


def retype_packed(model: Any, compute_dtype: Any, storage: Any) -> None:
    """Make a checkpoint that came quantized look like one that this run has quantized. Its codes stay as they are."""
    layers = packed_layers(model).values()
    packed = {id(layer.weight) for layer in layers}
    for parameter in model.parameters():
        if id(parameter) not in packed:  # transformers leaves these as they were stored, whatever it is asked for
            parameter.data = parameter.data.to(compute_dtype)
    for layer in layers:
        layer.weight.data = layer.weight.data.flatten().view(storage)[:, None]  # the same bytes: [n, 1]
        layer.weight.quant_storage = layer.quant_storage = storage
        layer.weight.quant_state.dtype = layer.compute_dtype = compute_dtype
