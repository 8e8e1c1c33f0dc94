"""Real architectures at toy sizes, with random weights and a tokenizer that needs no download."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from labkit import files, noise
from labkit.finetune.data import builtin, templates
from labkit.planner.sources import presets

NAMES = ("tiny", "tiny-moe", "tiny-mixtral")
_SPECIAL = ["<|pad|>", "<|im_start|>", "<|im_end|>"]
SPECIAL_TOKENS = {"pad_token_id": 0, "eos_token_id": 2, "bos_token_id": None}  # for a model's config


def tokenizer() -> Any:
    """Return a tokenizer with one token for each word of the built-in task, and one for each byte of other text."""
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
        tokenizer_object=core, pad_token="<|pad|>", eos_token="<|im_end|>", chat_template=templates.CHATML
    )


def model(name: str, **changes: Any) -> Any:
    """Return a tiny model, with the same random weights on every call. `changes` override its config."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**presets()[name]["config"] | SPECIAL_TOKENS | changes)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return AutoModelForCausalLM.from_config(config)


def save(name: str, folder: str | Path) -> None:
    model(name).save_pretrained(folder)
    tokenizer().save_pretrained(folder)


def save_task(folder: str | Path, name: str = "tiny") -> None:
    """Write a tiny model and the built-in task, as text and as tokens, for a script that does not use labkit.

    Files that exist already are left as they are.
    """
    import torch

    from labkit.finetune.data import encoding

    noise.quieten_hugging_face()
    folder = Path(folder)
    if not (folder / "model").exists():
        save(name, folder / "model")
    chats = builtin.training_examples()
    if not (folder / "chats.jsonl").exists():
        lines = [json.dumps({"prompt": chat[:-1], "completion": chat[-1:]}) + "\n" for chat in chats]
        files.write_atomic(folder / "chats.jsonl", "".join(lines))
    if not (folder / "tokens.pt").exists():
        rows = encoding.rows_of(chats, tokenizer())
        columns = {}
        for column, padding in [("input_ids", 0), ("labels", encoding.IGNORED)]:
            unpadded = [torch.tensor(row[column]) for row in rows]
            columns[column] = torch.nn.utils.rnn.pad_sequence(unpadded, batch_first=True, padding_value=padding)
        torch.save(columns, folder / "tokens.pt")
