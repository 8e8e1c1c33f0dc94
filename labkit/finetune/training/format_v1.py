"""What it takes to resume a checkpoint of format 1 on its own curve.

Format 1 differs from format 2 in three ways: which tokens carried loss, how examples were packed, and how the expert
loop stored its state. A run keeps the ways that it began with, so its later checkpoints name them too.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from labkit.finetune.data.conversations import Data
from labkit.finetune.data.encoding import Tokens

if TYPE_CHECKING:
    import torch

_MARK = "\ue000" * 3  # private-use characters, to find where a template puts a message


def encode_chats(data: Data, tokenizer: Any, encode_text: Any) -> Iterator[Tokens]:
    """Under the model's own template, each answer and its stop token carried loss. Plain text was as it is today."""
    stops = {i for i, token in tokenizer.added_tokens_decoder.items() if token.special} | {tokenizer.eos_token_id}
    for index in range(len(data)):
        example = data[index]
        yield encode_text(example) if isinstance(example, str) else _encode_chat(example["messages"], tokenizer, stops)


def _encode_chat(chat: list[dict[str, str]], tokenizer: Any, stops: set[int]) -> Tokens:
    text = tokenizer.apply_chat_template(chat, tokenize=False)
    tokens = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    ids = tokens["input_ids"]
    loss = [False] * len(ids)
    for turn, message in enumerate(chat):
        if message["role"] != "assistant":
            continue
        marked = [*chat[:turn], {**message, "content": _MARK}, *chat[turn + 1 :]]
        before, _, after = tokenizer.apply_chat_template(marked, tokenize=False).partition(_MARK)
        start = len(os.path.commonprefix([before, text]))
        end = len(text) - len(os.path.commonprefix([after[::-1], text[::-1]]))
        for i, (left, right) in enumerate(tokens["offset_mapping"]):
            is_stop = ids[i] in stops
            is_space = text[left:right].isspace()
            if right > start and (left < end or is_stop or is_space):
                loss[i] = True
            if left >= end and (is_stop or not is_space):
                break

    last = max((i for i, has_loss in enumerate(loss) if has_loss), default=len(ids) - 1)
    ids, loss = ids[: last + 1], loss[: last + 1]
    if ids[-1] not in stops:
        ids.append(tokenizer.eos_token_id)
        loss.append(True)
    return Tokens(np.array(ids), np.array(loss))


def pack(lengths: list[int], seq_len: int) -> list[list[int]]:
    """Best fit decreasing, as TRL's. Of two equally full rows, TRL fills the earlier and this the later."""
    packs: list[list[int]] = []
    by_room: dict[int, list[list[int]]] = {}  # the packs that have this many tokens free
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        room = min((free for free in by_room if free >= lengths[index]), default=None)
        if room is None:
            packs.append([])
            target, room = packs[-1], seq_len
        else:
            target = by_room[room].pop()
            if not by_room[room]:
                del by_room[room]
        target.append(index)
        by_room.setdefault(room - lengths[index], []).append(target)
    return packs


def load_expert_checkpoint(
    path: Path, model: torch.nn.Module, optimizer: torch.optim.Optimizer, ep_rank: int
) -> list[dict[str, float]]:
    """Each rank of the first EP group saved all that it held, in one file. Returns the record of the steps so far."""
    import torch

    saved = torch.load(path / f"ep-rank-{ep_rank}.pt", map_location="cpu", weights_only=True, mmap=True)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    return saved["history"]


def expert_weights(path: Path, ep_size: int) -> dict[str, torch.Tensor]:
    """Every weight of an expert run's checkpoint, under the key that format 2 gives it."""
    import torch

    weights = {}
    for ep_rank in range(ep_size):
        saved = torch.load(path / f"ep-rank-{ep_rank}.pt", map_location="cpu", weights_only=True, mmap=True)
        for name, tensor in saved["model"].items():
            weights[f"ep_rank_{ep_rank}.{name}" if ".experts.kernel." in name else name] = tensor
    return weights
