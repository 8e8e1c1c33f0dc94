"""Checks for lab 11."""

from __future__ import annotations

import copy
import functools
import itertools
import math
import os
from typing import Any

import torch

from labkit.checks.catalogue import exercise
from labkit.checks.compare import Wrong, close, demand, same
from labkit.checks.trial import Trial
from labkit.data import builtin
from labkit.data.encoding import IGNORED, Row
from labkit.models import tiny
from labkit.ranks.faults import RankError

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
    if layout == "other":  # as in Llama's, a turn ends with another token than ChatML's
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.add_special_tokens({"eos_token": "<|eot|>"})
        tokenizer.chat_template = tokenizer.chat_template.replace("<|im_end|>", "<|eot|>")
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
    demand(got_ids == ids, "input_ids are not the tokens of the whole conversation under this tokenizer's template.")
    demand(len(labels) == len(ids), f"There are {len(ids)} tokens and {len(labels)} labels.")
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


def _rows(trial: Trial, lengths: list[int], *, plain_text: bool = False) -> list[Row]:
    """Random tokens, with the stop token, 2, in the prompt and at the end."""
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


@exercise({"a token for padding": (0,), "padding with the stop token": (2,)}, forbidden=("trl", "transformers"))
def pad_rows(trial: Trial, pad_id: int) -> None:
    lengths = trial.random.sample(range(4, 14), 4)
    rows = _rows(trial, lengths)
    got = _tensors(trial, ("input_ids", "attention_mask", "labels"), rows, pad_id)

    def padded(lists: list[list[int]], filler: int, side: str = "right") -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(values) for values in lists], True, filler, side)

    all_ids, all_labels = ([row[name] for row in rows] for name in ("input_ids", "labels"))
    ids, labels = padded(all_ids, pad_id), padded(all_labels, IGNORED)
    suspects = {"Pad on the right.": padded(all_ids, pad_id, "left"), "Pad with pad_id.": padded(all_ids, 0)}
    same(got["input_ids"], ids, "input_ids", suspects=suspects)
    by_value = "You have taken every stop token for padding. Go by each row's length."
    mask = padded([[1] * length for length in lengths], 0)
    same(got["attention_mask"], mask, "attention_mask", suspects={by_value: ids != pad_id})
    suspects = {
        by_value: labels.masked_fill(ids == pad_id, IGNORED),
        "The padding carries loss: its label is -100.": padded(all_labels, pad_id),
        "The prompts carry loss: pad each row's own labels.": padded(all_ids, IGNORED),
    }
    same(got["labels"], labels, "labels", suspects=suspects)


def _rows_needed(lengths: list[int], capacity: int, *, best: bool = True) -> int:
    """With each example, in the given order, put into the fullest row that has room; or else into the first."""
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
    hint = {
        "tail": "Take the longest first, and look at every row that is open.",
        "exact": "Take the longest first. An example that fills a row exactly does fit.",
        "best": "Of the rows with room, take the fullest, and not the first.",
    }[kind]
    demand(len(packs) <= enough, f"You use {len(packs)} rows, and {enough} are enough. {hint}")


@exercise({"conversations": (False,), "plain text": (True,)}, forbidden=("trl", "transformers"))
def join_pack(trial: Trial, plain_text: bool) -> None:
    lengths = trial.random.sample(range(3, 9), 3)
    rows = _rows(trial, lengths, plain_text=plain_text)
    got = _tensors(trial, ("input_ids", "position_ids", "labels"), rows)
    ids, labels = (torch.tensor([[value for row in rows for value in row[name]]]) for name in ("input_ids", "labels"))
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    same(got["input_ids"], ids, "input_ids")
    suspects = {"They must start at 0 again in each example.": torch.arange(sum(lengths))[None]}
    same(got["position_ids"], positions, "position_ids", suspects=suspects)
    demand(got["labels"].shape == ids.shape, f"labels must have the shape of input_ids, {list(ids.shape)}.")
    suspects = {
        "The last token of one example is being taught to predict the first of the next.": labels[:, 1:],
        "Keep each row's own mask.": ids.masked_fill(positions == 0, IGNORED)[:, 1:],
    }
    # The model never reads the very first label, so either value will do there.
    same(got["labels"][:, 1:], labels.masked_fill(positions == 0, IGNORED)[:, 1:], "labels", suspects=suspects)


@exercise(
    {
        "rows that divide evenly": (2, 8, 2, False),
        "uneven shares, and a row without loss": (3, 10, 2, False),
        "a sharded model": (2, 9, 2, True),
        "fewer rows than ranks, sharded": (3, 2, 4, True),
    }
)
def validation_loss(trial: Trial, world_size: int, count: int, batch_size: int, is_sharded: bool) -> None:
    from torch.distributed.fsdp import fully_shard

    model = tiny.model("tiny", attention_dropout=0.5, initializer_range=0.3)
    rows = _rows(trial, trial.random.sample(range(4, 30), count))
    if count == 10:
        rows[-1]["labels"] = [IGNORED] * len(rows[-1]["labels"])
    was_training = count != 10
    losses = [_token_losses(model.eval(), row) for row in rows]

    def observe(answer: Any, rank: int) -> Any:
        passes = []

        def on_forward(module: Any, args: Any, kwargs: Any) -> None:
            demand(not module.training, "The model is in training mode, so dropout is on: call model.eval().")
            demand(not torch.is_grad_enabled(), "The forward pass keeps a graph, and so every activation: use no_grad.")
            passes.append(len(args[0] if args else kwargs["input_ids"]))

        if is_sharded:
            mesh = torch.distributed.init_device_mesh("cpu", (world_size,))
            for module in [*model.model.layers, model]:
                fully_shard(module, mesh=mesh, reshard_after_forward=True)
        model.train(was_training).register_forward_pre_hook(on_forward, with_kwargs=True)
        loss = answer(model, rows, batch_size)
        demand(isinstance(loss, float), f"Return a Python float, and not {type(loss).__name__}.")
        demand(model.training == was_training, "Leave the model in the mode in which you found it.")
        return {"loss": loss, "passes": passes}

    try:
        got = trial.run(observe, world_size, preload=["transformers.models.qwen3.modeling_qwen3"])
    except RankError as error:
        if is_sharded and error.reason in ("skipped", "mismatch", "order", "deadlock"):
            hint = "A sharded forward pass is a collective: does every rank make the same number of them?"
            raise Wrong(f"{hint}\n{error}") from None
        raise
    _judge_validation_loss([found["loss"] for found in got], losses, rows)
    share = math.ceil(count / world_size)
    for rank, found in enumerate(got):
        passes = found["passes"]
        demand(
            max(passes, default=0) <= batch_size,
            f"A batch had {max(passes, default=0)} rows, and batch_size is {batch_size}.",
        )
        demand(sum(passes) <= share + batch_size, f"Rank {rank} ran {sum(passes)} of the {count} rows: share them out.")
        demand(
            len(passes) <= math.ceil(share / batch_size) + 1,
            f"Rank {rank} made {len(passes)} passes: use whole batches.",
        )


@torch.no_grad()
def _token_losses(model: Any, row: Row) -> torch.Tensor:
    """[the tokens that carry loss]"""
    targets = torch.tensor(row["labels"][1:])
    logits = model(torch.tensor([row["input_ids"]])).logits[0, :-1]
    return torch.nn.functional.cross_entropy(logits, targets, reduction="none")[targets != IGNORED].double()


def _judge_validation_loss(got: list[float], losses: list[torch.Tensor], rows: list[Row]) -> None:
    world_size, everything = len(got), torch.cat(losses)
    demand(
        not any(map(math.isnan, got)),
        "The loss is NaN. The mean of a batch with no token that carries loss is 0 / 0: add up sums.",
    )
    demand(
        close(got, [got[0]] * world_size, 1e-6),
        f"The ranks return different losses, {got}: all-reduce before you divide.",
    )
    shares = [torch.cat([torch.zeros(0), *losses[rank::world_size]]) for rank in range(world_size)]
    repeated = losses + losses[: -len(losses) % world_size]
    suspects = {
        "That is the mean of the ranks' means. Add up losses and tokens, and divide last.": torch.stack(
            [share.mean() for share in shares]
        ).mean(),
        "That is the mean of the rows' means. Every token must count the same.": torch.stack(
            [row.mean() for row in losses]
        ).nanmean(),
        "Some rows count twice. A filler must add no loss and no tokens.": torch.cat(repeated).mean(),
        "The rows that do not divide evenly were left out.": torch.cat(
            [torch.zeros(0), *losses[: len(losses) // world_size * world_size]]
        ).mean(),
        "Divide by the tokens that carry loss, and not by all.": everything.sum()
        / sum(len(row["labels"]) for row in rows),
    }
    if not close(got[0], everything.mean(), 2e-5):
        usual = "Does position t predict label t + 1, and does each token that carries loss count exactly once?"
        hint = next((hint for hint, wrong in suspects.items() if close(got[0], wrong, 2e-5)), usual)
        raise Wrong(f"The loss is {got[0]:.5f}, and one process finds {everything.mean():.5f}. {hint}")


# Each curve, the patience, and the places of the best evaluation and of the stop
_CURVES = {
    "a rise": ([9, 5, 3, 4, 6, 7, 8, 8], 3, 2, 5),
    "noise on the way down": ([9, 7, 8, 5, 6, 4, 5], 2, 5, 6),
    "a lower loss that comes too late": ([9, 4, 7, 6, 1, 2], 2, 1, 3),
    "a tie, and a NaN": ([9, 4, 4, math.nan, 5, 3], 3, 1, 4),
}


@exercise({name: (name,) for name in _CURVES})
def early_stopping(trial: Trial, name: str) -> None:
    curve, patience, best, stop = _CURVES[name]
    lead = trial.random.randint(0, 4)
    every, scale = trial.random.randint(2, 50), trial.random.uniform(0.1, 2)
    curve = [*range(9 + lead, 9, -1), *curve]
    history = [{"step": every * (place + 1), "loss": scale * loss} for place, loss in enumerate(curve)]
    steps = [entry["step"] for entry in history]
    best, stop = best + lead, stop + lead
    suspects = {
        "Return steps, and not places in the list.": [best, stop],
        "Stop at the evaluation that uses up the patience, and not one later.": [steps[best], steps[stop] + every],
        "A running trainer cannot see what comes after its stop.": [steps[curve.index(min(curve))], steps[stop]],
    }
    hints = {
        "noise on the way down": "A new lowest loss starts the count again.",
        "a lower loss that comes too late": "Compare with the lowest loss so far, and not with the one before.",
        "a tie, and a NaN": "Only a loss that is strictly lower is better, and every comparison with NaN is false.",
    }
    got = trial.call(history, patience)
    if name in hints and not close(got, [steps[best], steps[stop]]):
        suspects.setdefault(hints[name], got)
    same(got, [steps[best], steps[stop]], "The best step and the stop", suspects=suspects)
