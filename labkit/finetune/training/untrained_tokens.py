"""Have an adapter train the rows of a chat template's special tokens, where the base model has never learned them."""

from __future__ import annotations

from typing import Any

from labkit.errors import UserError
from labkit.finetune.models import stopping
from labkit.finetune.parallel import sharding
from labkit.finetune.training.run import Run
from labkit.ranks.api import all_gather_object
from labkit.ranks.launcher import is_main_process


def find(run: Run, model: Any) -> list[int]:
    """Return the data's special tokens if the one that ends an answer is untrained. Every rank must call this."""
    ending = stopping.end_of_turn(run.tokenizer)
    if not run.config.trains_adapter or not run.preparation.teaches_stopping:
        return []
    if ending is None or ending not in run.rows.tokens_used:
        return []
    with sharding.gathered(model.get_output_embeddings().weight) as head:
        is_untrained = is_main_process() and stopping.looks_untrained(head, ending)
    is_new_to_the_model = bool(run.own_stops) and ending not in run.own_stops
    if not all_gather_object(is_untrained or is_new_to_the_model)[0]:
        return []
    special = run.rows.tokens_used & run.tokenizer.added_tokens_decoder.keys()
    return sorted(special - {run.tokenizer.bos_token_id, *run.own_stops} | {ending})


def add_to(adapter: Any, tokens: list[int], run: Run, model: Any) -> list[int]:
    """Change the adapter's LoraConfig so that the rows of these tokens train. Return the tokens that were added."""
    name_of = {module: name.rpartition(".")[2] for name, module in model.named_modules()}
    embedding = name_of[model.get_input_embeddings()]
    head = name_of[model.get_output_embeddings()]
    trained_whole = {name.rpartition(".")[2] for name in adapter.modules_to_save or ()}
    if not tokens or head in trained_whole:
        return []

    layout = run.config.layout
    names = ", ".join(run.tokenizer.convert_ids_to_tokens(tokens))
    cause = f"{run.config.model} has not learned this chat template's tokens ({names}), so it would never stop"
    if layout.tp_size > 1 or layout.engine == "fsdp1":
        raise UserError(f"{cause}: launch with fsdp2.yaml, which trains their rows, or pass --chat-template plain.")
    has_own_choice = embedding in trained_whole or isinstance(adapter.trainable_token_indices, dict)
    if has_own_choice or (layout.uses_deepspeed and layout.shards_weights):
        raise UserError(f"{cause}: pass --modules-to-save {embedding},{head}, or --chat-template plain.")

    rows = sorted({*tokens, *(adapter.trainable_token_indices or ())})
    is_tied = model.get_input_embeddings().weight is model.get_output_embeddings().weight
    adapter.trainable_token_indices = rows if is_tied else {embedding: rows, head: rows}
    return tokens
