"""Write a run's result as one plain model, with any adapter merged into its weights."""

from __future__ import annotations

from pathlib import Path

import torch

from labkit import files
from labkit.errors import UserError
from labkit.finetune.models import loading
from labkit.finetune.training import model_card, results

_PROBE = "Please send three red lamps to Oslo."
# The largest gap between the merged model's logits and the adapter's, as a share of the largest logit.
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1, torch.float16: 0.1}


@torch.no_grad()
def merge(result: results.Result, out: Path, dtype: str | None = None) -> float | None:
    """Write a model that plain transformers loads. For an adapter, return how far merging moved the logits."""
    with files.new_folder(out) as draft:
        model, tokenizer = results.load(result)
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
                    f"Merging moves the logits by {gap:.3g}, which is more than rounding can explain, so nothing was written."
                )
        if model.get_input_embeddings().weight.data_ptr() != model.get_output_embeddings().weight.data_ptr():
            model.config.tie_word_embeddings = False  # an adapter may have trained one of the two alone
        model.config.use_cache = model.generation_config.use_cache = True  # training turns it off
        model.save_pretrained(draft)
        tokenizer.save_pretrained(draft)
        if result.is_adapter or "model" in result.flags:
            model_card.write(draft, loading.lasting_name(results.base_of(result)), is_adapter=False)
    return gap
