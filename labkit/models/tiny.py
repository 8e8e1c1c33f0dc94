"""Real architectures at toy sizes, with random weights and a tokenizer that needs no download."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from labkit.data import builtin
from labkit.planner.sources import presets

NAMES = ("tiny", "tiny-moe", "tiny-mixtral")
_SPECIAL = ["<|pad|>", "<|im_start|>", "<|im_end|>"]
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def tokenizer() -> Any:
    """One token for each word of the built-in task, and one for each byte of anything else."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    texts = {text for chat in builtin.training_examples() for message in chat for text in message.values()}
    words = {word for text in texts for word, _ in splitter.pre_tokenize_str(text)}
    tokens = dict.fromkeys([*_SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *sorted(words)])
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [], ignore_merges=True))
    core.pre_tokenizer = splitter
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(_SPECIAL)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<|pad|>", eos_token="<|im_end|>", chat_template=_TEMPLATE
    )


def model(name: str, **changes: Any) -> Any:
    """The same weights on every call, as a downloaded model would have. `changes` override its config."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    special_tokens = {"pad_token_id": 0, "eos_token_id": 2, "bos_token_id": None}
    config = AutoConfig.for_model(**presets()[name]["config"] | special_tokens | changes)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return AutoModelForCausalLM.from_config(config)


def save(name: str, folder: str | Path) -> None:
    model(name).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
