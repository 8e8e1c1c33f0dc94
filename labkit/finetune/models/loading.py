"""Find and load a model: a tiny one, a folder, or a Hub id."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from labkit import machine, noise, planner
from labkit.errors import TooLarge, UserError
from labkit.finetune.data import templates
from labkit.finetune.models import quantized, tiny, weights
from labkit.traits import ModelTraits

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pretrained_or_tiny(name: str = SMALL) -> str:
    """Download the model and return its `name`. If it cannot be downloaded, say so and return "tiny"."""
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
    """Return whether the Hub's cache holds the model's config, its tokenizer and every file of its weights."""
    from huggingface_hub import try_to_load_from_cache

    def find(file: str) -> str | None:
        with contextlib.suppress(ValueError):  # not a Hub id
            found = try_to_load_from_cache(name, file)
            return found if isinstance(found, str) else None
        return None

    index = find("model.safetensors.index.json")
    shards = set(json.loads(Path(index).read_text())["weight_map"].values()) if index else {"model.safetensors"}
    return all(find(file) for file in ("config.json", "tokenizer.json", "tokenizer_config.json", *shards))


@contextlib.contextmanager
def explaining_errors(name: str) -> Iterator[None]:
    """Turn the libraries' errors about this model into one sentence."""
    from safetensors import SafetensorError

    if not Path(name).is_dir() and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise UserError(f"The model {name!r} is not a folder, a Hub id, or one of {', '.join(tiny.NAMES)}.")
    try:
        yield
    except UserError:
        raise
    except SafetensorError as error:
        raise UserError(f"The model {name!r} has a damaged file of weights: {str(error)[:300]}") from error
    except (OSError, ValueError) as error:
        text = " ".join(str(error).split())
        if _is_unreachable(name, error):
            text = (
                "the Hub could not be reached, and the cache lacks some of its files. Check the network, and try again."
            )
        elif "gated" in text:
            text = "it is gated, so accept its terms on its Hub page and run `hf auth login`."
        elif "trust_remote_code" in text:
            text = "it runs code of its own, so pass --trust-remote-code if you trust its authors."
        raise UserError(f"The model {name!r} could not be loaded: {text[:300]}") from error


def _is_unreachable(name: str, error: Exception) -> bool:
    """Return whether the Hub is out of reach. The libraries report that as if the model lacked a file."""
    import huggingface_hub

    if Path(name).is_dir() or is_cached(name) or not isinstance(error, OSError):
        return False
    try:
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(name, "config.json"))
    except huggingface_hub.errors.HfHubHTTPError as answer:
        return answer.response.status_code >= 500
    except Exception:  # each layer of the network has errors of its own
        return True
    return False


def lasting_name(name: str) -> str:
    """Return a name that works from any folder: a folder's absolute path, or a Hub id as it is."""
    return str(Path(name).resolve()) if name not in tiny.NAMES and Path(name).is_dir() else name


def find_file(name: str, file: str) -> Path | None:
    """Return the path of one of a model's files, downloading it if need be, or None if the model has no such file."""
    import huggingface_hub

    if Path(name).is_dir():
        path = Path(name) / file
        return path if path.is_file() else None
    with explaining_errors(name):
        try:
            return Path(huggingface_hub.hf_hub_download(name, file, local_files_only=is_cached(name)))
        except huggingface_hub.errors.RemoteEntryNotFoundError:
            return None
        except huggingface_hub.errors.LocalEntryNotFoundError:
            if is_cached(name):  # the cache holds the whole model, and the Hub was not asked
                return None
            raise


def traits_of(name: str) -> ModelTraits | None:
    """Return the model's traits from its config. If that cannot be read, return None: loading will say why."""
    try:
        return ModelTraits.of(planner.config_of(name))
    except TooLarge:
        raise
    except UserError:
        return None


def context_of(name: str) -> int | None:
    """Return the most tokens that the model reads at once, if its config says so."""
    traits = traits_of(name)
    return traits.context if traits else None


def load_tokenizer(name: str, *, trust_remote_code: bool = False, chat_template: str | None = None) -> Any:
    """Return the model's tokenizer, with a chat template and a padding token. `chat_template` is the flag's value."""
    from transformers import AutoTokenizer

    if name in tiny.NAMES:
        tokenizer = tiny.tokenizer()
    else:
        with explaining_errors(name):
            tokenizer = AutoTokenizer.from_pretrained(
                name, trust_remote_code=trust_remote_code, local_files_only=is_cached(name)
            )
    # Where transformers finds no file, it makes a tokenizer that has only special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise UserError(f"{name} lacks its tokenizer's files, such as tokenizer.json.")
    if tokenizer.eos_token is None:
        raise UserError(
            f"The tokenizer of {name} has no end-of-text token, so its model cannot learn to end an answer."
        )
    if chat_template:
        templates.replace(tokenizer, chat_template)
    tokenizer.chat_template = tokenizer.chat_template or templates.PLAIN
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def load_model(name: str, *, dtype: Any = "float32", trust_remote_code: bool = False, **options: Any) -> Any:
    """Return a causal language model. For a folder that holds an adapter, return its base with the adapter on."""
    if name in tiny.NAMES:
        return tiny.model(name)
    if (Path(name) / "adapter_config.json").is_file():
        base = base_of_adapter(Path(name))
        model = load_model(base, dtype=dtype, trust_remote_code=trust_remote_code, **options)
        return weights.put_on_adapter(model, Path(name), "cpu")
    return load_base(name, dtype=dtype, trust_remote_code=trust_remote_code, **options)


def base_of_adapter(folder: Path) -> str:
    """Return the model that the adapter's config names. A tiny base is in its run's `base/`, and moves with the run."""
    recorded = str(json.loads((folder / "adapter_config.json").read_bytes())["base_model_name_or_path"])
    was = Path(recorded)
    beside = folder.resolve().parent / "base"
    has_moved = was.is_absolute() and was.name == "base" and not was.is_dir() and beside.is_dir()
    return str(beside) if has_moved else recorded


def load_config(name: str, *, trust_remote_code: bool = False) -> Any:
    from transformers import AutoConfig

    with explaining_errors(name):
        return AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code, local_files_only=is_cached(name))


def load_generation_config(name: str, *, trust_remote_code: bool = False) -> Any:
    """Return the generation config that `from_pretrained` would give the model, without loading the model."""
    from transformers import GenerationConfig

    with explaining_errors(name):
        try:
            return GenerationConfig.from_pretrained(name, local_files_only=is_cached(name))
        except OSError:
            return GenerationConfig.from_model_config(load_config(name, trust_remote_code=trust_remote_code))


def load_base(name: str, *, dtype: Any = "float32", trust_remote_code: bool = False, **options: Any) -> Any:
    """Load a model that is not an adapter, and refuse it unless its files hold every weight."""
    from transformers import AutoModelForCausalLM

    if (Path(name) / "adapter_config.json").is_file():
        raise UserError(f"{name} holds an adapter, not a model: merge it first, with `labkit merge`.")
    if unpacking := quantized.unpacking(traits_of(name)):
        options["quantization_config"] = unpacking
    with explaining_errors(name), noise.reports_after_success():
        model, report = AutoModelForCausalLM.from_pretrained(
            name,
            dtype=dtype,
            trust_remote_code=trust_remote_code,
            local_files_only=is_cached(name),
            use_kernels=machine.choose_hub_kernels(),
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are in the report, and are refused with the rest
            **options,
        )
        weights.require_every_weight(name, model, report)
    quantized.keep_packing(model)
    return model
