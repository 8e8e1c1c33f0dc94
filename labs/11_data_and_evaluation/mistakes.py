"""Wrong answers with the hints that they must get, and other right answers. docs/instructors.md has the format."""

from ..common.mutants import reasons

MISTAKES = {
    "render_chat": [
        ("message['content'] or ''", "message['content']", "None is no text"),
        (", ensure_ascii=False", "", "ensure_ascii"),
        ('message.get("tool_calls", [])', 'message.get("tool_calls", [])[:1]', "several calls"),
        ('"<|im_start|>assistant\\n"', '"<|im_start|>assistant"', "whole opening"),
    ],
    "loss_mask": [
        ("start) + 1", "start)", "learn to stop"),
        ("start) + 1", "start) + 2", "over at its stop token"),
        ("add_generation_prompt=True", "add_generation_prompt=False", "generation prompt is written for"),
        (' and message.get("weight", 1) != 0', "", "weight 0"),
        (
            "tokenizer.apply_chat_template(messages)[",
            "tokenizer(tokenizer.apply_chat_template(messages, tokenize=False))[",
            "begins twice",
        ),
        ('"labels": labels}', '"labels": [*labels[1:], IGNORED]}', "Do not shift"),
        ("tokenizer.eos_token_id", 'tokenizer.convert_tokens_to_ids("<|im_end|>")', "another template"),
    ],
    "pad_rows": [
        ('"labels": labels}', '"labels": labels.masked_fill(input_ids == pad_id, IGNORED)}', "every stop token"),
        ('"attention_mask": attention_mask', '"attention_mask": (input_ids != pad_id).long()', "every stop token"),
        ("in rows], IGNORED)", "in rows], pad_id)", "padding carries loss"),
    ],
    "pack_examples": [
        ("-lengths[index]", "index", "longest first"),
        ("room[row] >= lengths", "room[row] > lengths", "exactly does fit"),
        ("min(with_room, key=lambda row: room[row])", "with_room[0]", "the fullest"),
    ],
    "join_pack": [
        ('[IGNORED, *row["labels"][1:]]', 'row["labels"]', "first of the next"),
        ('[IGNORED, *row["labels"][1:]]', '[*row["labels"][:-1], IGNORED]', "not its last"),
        ("torch.tensor([position_ids])", "torch.arange(len(labels))[None]", "at 0 again"),
    ],
    "validation_loss": [
        (
            "math.ceil(math.ceil(len(rows) / world_size) / batch_size)",
            "math.ceil(len(mine) / batch_size)",
            "same number",
            "a sharded model",
        ),
        (
            "    dist.all_reduce(totals)\n",
            "    totals /= totals[1].clone()\n    dist.all_reduce(totals)\n",
            "ranks' means",
        ),
        ("[filler]", "rows[:1]", "one process finds", "a sharded model"),
        (
            "rows[rank::world_size]",
            "(rows * 2)[: math.ceil(len(rows) / world_size) * world_size][rank::world_size]",
            "count twice",
        ),
        ("totals[1] += (targets != IGNORED)", 'totals[1] += (batch["labels"] != IGNORED)', "first token"),
        (
            "            logits = model(",
            '            if some and (batch["labels"] == IGNORED).all():\n                continue\n            logits = model(',
            "same number",
            "a whole batch without loss, sharded",
        ),
        ("    model.eval()\n", "", "dropout is on"),
        ("model.train(was_training)", "model.train()", "mode in which"),
        ("dist.get_rank(), dist.get_world_size()", "0, 1", "share them out"),
    ],
    "early_stopping": [
        ("best, waited = entry, 0", "best = entry", "starts the count again"),
        ('entry["loss"] < best["loss"]', 'not entry["loss"] >= best["loss"]', "NaN"),
        ("in history[1:]", "in history", "uses up no patience"),
        ("waited == patience", "waited > patience", "not one later"),
    ],
    "near_duplicates": [
        ("words_of(text)", "text.split()", "words_of first"),
        ("len(ngrams[i] | ngrams[j])", "min(len(ngrams[i]), len(ngrams[j]))", "size of the union"),
        (">= threshold", "> threshold", "equals the threshold"),
        ("len(words) - n + 1", "len(words) - n", "last n-gram is missing"),
        ("tuple(words[start", "frozenset(words[start", "order of the words"),
        ("tuple(words[start", '"".join(words[start', "exactly one n-gram", "texts that are shorter than an n-gram"),
    ],
}
STYLES = {
    "validation_loss": [
        ("rows[rank::world_size]", "rows[len(rows) * rank // world_size : len(rows) * (rank + 1) // world_size]"),
        ("[filler]", "[filler] * batch_size"),
    ],
}

RIGHT_MUTANTS = {
    "validation_loss": {
        "in validation_loss: zeros without dtype=torch.float64": "fp32 is exact enough for these sums.",
        "in validation_loss: zeros without device=device": reasons.ONLY_ON_A_GPU,
        "in validation_loss: tensor.to(device) -> tensor": reasons.ONLY_ON_A_GPU,
        "in validation_loss: model without attention_mask=batch['attention_mask']": "The padding is on the right, where causal attention hides it from every real token.",
        "in validation_loss: predictions.float() -> predictions": "The checked model computes in fp32 already.",
    },
}
