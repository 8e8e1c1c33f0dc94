"""The checks of the exercises that turn a conversation into a batch."""

from __future__ import annotations

import copy
import functools
import itertools
import math
import os
from typing import Any

import torch

from labkit.checks.catalogue import exercise
from labkit.checks.compare import Wrong, close, demand
from labkit.checks.trial import Trial
from labkit.finetune.data import builtin
from labkit.finetune.data.encoding import IGNORED, Row
from labkit.finetune.models import tiny

_CALLS = "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
# Each template is what opens a turn, and what follows its stop token.
_LAYOUTS = {"chatml": ("<|im_start|>{{ m.role }}\n", "\n"), "other": ("<|im_start|>[{{ m.role | upper }}]<|pad|>", "")}
_tokenizer = functools.cache(tiny.tokenizer)


def _with_template(layout: str, *, tagged: bool) -> Any:
    opening, ending = _LAYOUTS[layout]
    body = "{{ m.content or '' }}" + _CALLS + "<|im_end|>"
    written = "{% generation %}" + body + "{% endgeneration %}" if tagged else body
    tokenizer = copy.copy(_tokenizer())
    tokenizer.chat_template = (
        f"{{% for m in messages %}}{opening}{{% if m.role == 'assistant' and m.weight != 0 %}}{written}"
        f"{{% else %}}{body}{{% endif %}}{{{{ {ending!r} }}}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{% set m = {{'role': 'assistant'}} %}}{opening}{{% endif %}}"
    )
    if layout == "other":  # as in Llama's, a text has a first token, and a turn ends with another than ChatML's
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.add_special_tokens({"eos_token": "<|eot|>", "bos_token": "<|begin|>"})
        tokenizer.add_bos_token = True
        tokenizer.chat_template = "{{ bos_token }}" + tokenizer.chat_template.replace("<|im_end|>", "<|eot|>")
    return tokenizer


def _conversation(trial: Trial, kind: str) -> list[dict[str, Any]]:
    first, second = trial.random.sample(builtin.training_examples(50), 2)
    chat: list[dict[str, Any]] = [*first, *second[1:]]
    if kind == "tools":
        cities = [trial.random.choice(builtin.CITIES), "Malmö"]
        calls = [{"type": "function", "function": {"name": "stock", "arguments": {"city": city}}} for city in cities]
        reply = {"role": "tool", "content": str(trial.random.randint(10, 99))}
        chat[2:2] = [{"role": "assistant", "content": None, "tool_calls": calls}, reply, reply]
        chat[-1:-1] = [{"role": "assistant", "content": "One moment.", "tool_calls": calls[:1]}, reply]
    if kind == "plain":
        chat[1] = chat[1] | {"content": chat[1]["content"] + " "}
    if kind == "weights":
        chat[2] = chat[2] | {"weight": 0}
        chat[4] = chat[4] | {"weight": 1}
    if kind == "echo":  # the user says the answer first, and has the last word
        chat = [chat[2] | {"role": "user"}, chat[2], chat[2] | {"role": "user"}, chat[2], chat[1]]
    return chat


@exercise(
    {"several turns": ("plain", False), "a generation prompt": ("plain", True), "tool calls": ("tools", False)},
    forbidden=("transformers",),
)
def render_chat(trial: Trial, kind: str, generation_prompt: bool) -> None:
    chat = _conversation(trial, kind)
    chat = chat[1:-1] if generation_prompt else chat
    tokenizer = _with_template("chatml", tagged=False)
    want = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=generation_prompt)
    got = trial.call(chat, generation_prompt)
    demand(isinstance(got, str), "Return one string.")
    if got == want:
        return
    hint = ""
    if "\nNone" in got:
        hint = "A content of None is no text."
    elif "\\u00f6" in got:
        hint = "json.dumps escapes such letters, unless you pass ensure_ascii=False."
    elif got.count("<tool_call>") < want.count("<tool_call>"):
        hint = "A message may have several calls, and a content as well."
    elif " <|im_end|>" not in got and " <|im_end|>" in want:
        hint = "Keep a message's white space as it is."
    elif generation_prompt and want.startswith(got):
        hint = "The generation prompt is the whole opening of an assistant's turn."
    at = max(0, len(os.path.commonprefix([got, want])) - 15)
    raise Wrong(f"Yours has {got[at : at + 50]!r} where the template has {want[at : at + 50]!r}. {hint}".strip())


@exercise(
    {
        "several turns": ("chatml", "plain"),
        "tool calls": ("chatml", "tools"),
        "a turn of weight 0": ("chatml", "weights"),
        "another template, and repeated words": ("other", "echo"),
    },
    forbidden=("trl",),
)
def loss_mask(trial: Trial, layout: str, kind: str) -> None:
    chat = _conversation(trial, kind)
    found = _with_template(layout, tagged=True).apply_chat_template(chat, return_assistant_tokens_mask=True)
    ids, wanted = found["input_ids"], [bool(bit) for bit in found["assistant_masks"]]
    tokenizer = _with_template(layout, tagged=False)

    def observe(answer: Any, rank: int) -> Any:
        row = answer(tokenizer, chat)
        demand(hasattr(row, "keys") and {"input_ids", "labels"} <= row.keys(), "Return a dict of input_ids and labels.")
        return [torch.as_tensor(row[name]).tolist() for name in ("input_ids", "labels")]

    got_ids, labels = trial.run(observe, preload=["transformers.tokenization_utils_tokenizers"])[0]
    demand(
        got_ids[:2] != [tokenizer.bos_token_id] * 2,
        "The text begins twice: the template printed its first token, and the tokenizer added another. Pass add_special_tokens=False.",
    )
    demand(got_ids == ids, "input_ids are not the tokens of the whole conversation under this tokenizer's template.")
    demand(len(labels) == len(ids), f"There are {len(ids)} tokens and {len(labels)} labels.")
    demand(not set(labels) <= {0, 1}, "A label is the token's own id, or -100, and not 1 or 0.")
    demand(
        all(label in (token, IGNORED) for token, label in zip(ids, labels, strict=True)),
        "Each label is its own token or -100. Do not shift them: the model does that.",
    )
    wrong = [place for place, label in enumerate(labels) if (label != IGNORED) != wanted[place]]
    if not wrong:
        return
    run = [place for offset, place in enumerate(wrong) if place == wrong[0] + offset]
    text = tokenizer.decode([ids[place] for place in run if wanted[place] == wanted[run[0]]])
    if wanted[run[0]]:
        hint = "The model must learn to stop." if text == tokenizer.eos_token else "The model has to write that."
        raise Wrong(f"{text[:80]!r} carries no loss. {hint}")
    if kind == "weights" and chat[2]["content"] in text:
        hint = "That turn has weight 0."
    elif run[0] > 0 and wanted[run[0] - 1]:
        hint = "The model's turn is over at its stop token."
    elif text.lower().rstrip().endswith(("assistant", "<|pad|>")):
        hint = "The generation prompt is written for the model, and not by it."
    else:
        hint = "The model only reads that."
    raise Wrong(f"{text[:80]!r} carries loss. {hint}")


def random_rows(trial: Trial, lengths: list[int], *, plain_text: bool = False) -> list[Row]:
    """Make rows of random tokens. The stop token, 2, appears in the prompt and at the end."""
    rows = []
    for length in lengths:
        ids = [trial.random.randrange(3, 60) for _ in range(length)]
        prompt = trial.random.randint(1, length - 1)
        ids[prompt - 1] = ids[-1] = 2
        rows.append({"input_ids": ids, "labels": list(ids) if plain_text else [IGNORED] * prompt + ids[prompt:]})
    return rows


def _tensors(trial: Trial, names: tuple[str, ...], rows: list[Row], *others: Any) -> dict[str, torch.Tensor]:
    def observe(answer: Any, rank: int) -> Any:
        before = copy.deepcopy(rows)
        batch = answer(rows, *others)
        demand(rows == before, "The rows that you were given have changed, and the next epoch will use them again.")
        demand(hasattr(batch, "keys") and set(batch) == set(names), f"Return a dict of just {', '.join(names)}.")
        for name in names:
            demand(getattr(batch[name], "dtype", None) == torch.long, f"{name} must be a tensor of torch.long.")
        return dict(batch)

    return trial.run(observe)[0]


def _same_tokens(got: torch.Tensor, want: torch.Tensor, what: str, suspects: dict[str, torch.Tensor]) -> None:
    """Compare two [rows, tokens] tensors of ids.

    A failure shows a row, because a difference between ids means nothing.
    """
    demand(got.shape == want.shape, f"{what} has the shape {list(got.shape)}, and should have {list(want.shape)}.")
    for row, (ours, theirs) in enumerate(zip(got.tolist(), want.tolist(), strict=True)):
        hint = next((hint for hint, wrong in suspects.items() if close(got, wrong)), "")
        demand(ours == theirs, f"Row {row} of {what} is {ours}, and should be {theirs}. {hint}".strip())


@exercise({"a token for padding": (0,), "padding with the stop token": (2,)}, forbidden=("trl", "transformers.data"))
def pad_rows(trial: Trial, pad_id: int) -> None:
    lengths = trial.random.sample(range(4, 14), 4)
    rows = random_rows(trial, lengths)
    got = _tensors(trial, ("input_ids", "attention_mask", "labels"), rows, pad_id)

    def padded(lists: list[list[int]], filler: int, side: str = "right") -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(values) for values in lists], True, filler, side)

    all_ids, all_labels = ([row[name] for row in rows] for name in ("input_ids", "labels"))
    ids, labels = padded(all_ids, pad_id), padded(all_labels, IGNORED)
    suspects = {"Pad on the right.": padded(all_ids, pad_id, "left"), "Pad with pad_id.": padded(all_ids, 0)}
    _same_tokens(got["input_ids"], ids, "input_ids", suspects)
    by_value = "You have taken every stop token for padding. Go by each row's length."
    mask = padded([[1] * length for length in lengths], 0)
    suspects = {
        by_value: ids != pad_id,
        "The prompt carries no loss, but the model must still read it.": labels != IGNORED,
    }
    _same_tokens(got["attention_mask"], mask, "attention_mask", suspects)
    suspects = {
        by_value: labels.masked_fill(ids == pad_id, IGNORED),
        "The padding carries loss: its label is -100.": padded(all_labels, pad_id),
        "The prompts carry loss: pad each row's own labels.": padded(all_ids, IGNORED),
    }
    _same_tokens(got["labels"], labels, "labels", suspects)


def _rows_needed(lengths: list[int], capacity: int, *, best: bool = True) -> int:
    """Count the rows that packing needs, taking the examples in the given order.

    With `best`, each example goes into the fullest row that has room. Otherwise it goes into the first that has room.
    """
    room: list[int] = []
    for length in lengths:
        fitting = [row for row, free in enumerate(room) if free >= length]
        if fitting:
            room[min(fitting, key=room.__getitem__) if best else fitting[0]] -= length
        else:
            room.append(capacity - length)
    return len(room)


@exercise(
    {"a long tail": ("tail",), "exact fits": ("exact",), "where the best fit matters": ("best",)}, forbidden=("trl",)
)
def pack_examples(trial: Trial, kind: str) -> None:
    capacity = trial.random.randint(90, 130)
    while True:  # until the lengths tell the rule from its likely mistakes
        if kind == "exact":
            halves = [trial.random.randint(1, capacity - 1) for _ in range(8)]
            lengths = [capacity, *halves, *(capacity - half for half in halves)]
        elif kind == "tail":
            lengths = [min(capacity, math.ceil(trial.random.expovariate(3 / capacity))) for _ in range(60)]
        else:
            lengths = [trial.random.randint(capacity // 10, 3 * capacity // 4) for _ in range(14)]
        trial.random.shuffle(lengths)
        longest_first = sorted(lengths, reverse=True)
        enough = _rows_needed(longest_first, capacity)
        if kind == "best":
            rival = _rows_needed(longest_first, capacity, best=False)
        else:
            rival = _rows_needed(lengths, capacity)
        if rival > enough:
            break

    packs = trial.run(lambda answer, _: [[int(index) for index in pack] for pack in answer(list(lengths), capacity)])[0]
    demand(
        sorted(itertools.chain(*packs)) == list(range(len(lengths))),
        f"Each index from 0 to {len(lengths) - 1} must be in exactly one row. Return indices, and not lengths.",
    )
    fullest = max(sum(lengths[index] for index in pack) for pack in packs)
    demand(
        fullest <= capacity,
        f"A row holds {fullest} tokens, and the capacity is {capacity}. Do the indices still refer to the list as it was given?",
    )
    if kind == "exact" and all(len(pack) < 2 or sum(lengths[index] for index in pack) < capacity for pack in packs):
        hint = "An example that fills a row exactly does fit."
    elif [max(lengths[index] for index in pack) for pack in packs if pack] != sorted(
        (lengths[pack[0]] for pack in packs if pack), reverse=True
    ):
        hint = "Take the longest first."
    else:
        hint = "Look at every row that is open, and of those with room take the fullest. An exact fit counts."
    demand(len(packs) <= enough, f"You use {len(packs)} rows, and {enough} are enough. {hint}")


@exercise({"conversations": (False,), "plain text": (True,)}, forbidden=("trl", "transformers.data"))
def join_pack(trial: Trial, plain_text: bool) -> None:
    lengths = trial.random.sample(range(3, 9), 3)
    rows = random_rows(trial, lengths, plain_text=plain_text)
    got = _tensors(trial, ("input_ids", "position_ids", "labels"), rows)
    ids, labels = (torch.tensor([[value for row in rows for value in row[name]]]) for name in ("input_ids", "labels"))
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    _same_tokens(got["input_ids"], ids, "input_ids", {})
    suspects = {"They must start at 0 again in each example.": torch.arange(sum(lengths))[None]}
    _same_tokens(got["position_ids"], positions, "position_ids", suspects)
    demand(got["labels"].shape == ids.shape, f"labels must have the shape of input_ids, {list(ids.shape)}.")
    want = labels.masked_fill(positions == 0, IGNORED)
    suspects = {
        "The last token of one example is being taught to predict the first of the next.": labels.clone(),
        "Keep each row's own mask.": ids.masked_fill(positions == 0, IGNORED),
        "A label stands under its own token, so the one to mask is each example's first, and not its last.": labels.masked_fill(
            positions.roll(-1) == 0, IGNORED
        ),
    }
    for tensor in [got["labels"], *suspects.values()]:
        tensor[0, 0] = IGNORED  # the model never reads the very first label, so any value will do there
    _same_tokens(got["labels"], want, "labels", suspects)
