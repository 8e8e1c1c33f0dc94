"""Write a result's README.md, whose header tells the Hub and its readers which model it was made from."""

from __future__ import annotations

from pathlib import Path

import yaml


def write(folder: Path, base: str, *, is_adapter: bool) -> None:
    """Write the card. It replaces PEFT's, which names the folder that the base came from, even a temporary one."""
    header = {
        "base_model": base,
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-generation",
    }
    if is_adapter:
        text = f"A LoRA adapter for `{base}`. Load it with `peft.AutoPeftModelForCausalLM.from_pretrained`."
    else:
        text = f"A fine-tune of `{base}`. Load it with `transformers.AutoModelForCausalLM.from_pretrained`."
    card = f"---\n{yaml.safe_dump(header, allow_unicode=True)}---\n\n{text}\nIts tokenizer holds its chat template.\n"
    (folder / "README.md").write_text(card, encoding="utf-8")
