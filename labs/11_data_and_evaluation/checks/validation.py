"""The checks of the exercises on validation and early stopping."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch

from labkit.checks.catalogue import exercise
from labkit.checks.compare import Wrong, close, demand, same
from labkit.checks.trial import Trial
from labkit.finetune.data.encoding import IGNORED, Row
from labkit.finetune.models import tiny
from labkit.ranks.faults import RankError

from .exercises import random_rows


@exercise(
    {
        "rows that divide evenly, some of them plain text": (2, 8, 2, False, "plain text"),
        "uneven shares, and a row without loss": (3, 10, 2, False, "no loss"),
        "a sharded model": (2, 9, 2, True, "chat"),
        "fewer rows than ranks, sharded": (3, 2, 4, True, "chat"),
        "a whole batch without loss, sharded": (2, 4, 1, True, "no loss"),
    }
)
def validation_loss(
    trial: Trial, world_size: int, count: int, batch_size: int, is_sharded: bool, last_row: str
) -> None:
    from torch.distributed.fsdp import fully_shard

    model = tiny.model("tiny", attention_dropout=0.5, initializer_range=0.3)
    rows = random_rows(trial, trial.random.sample(range(4, 30), count))
    if last_row == "no loss":
        rows[-1]["labels"] = [IGNORED] * len(rows[-1]["labels"])
    if last_row == "plain text":
        rows[-1]["labels"] = list(rows[-1]["input_ids"])
    was_training = last_row != "no loss"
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
    _judge_validation_loss([found["loss"] for found in got], losses, rows, batch_size)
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
            f"Rank {rank} made {len(passes)} passes: fill each batch.",
        )


@torch.no_grad()
def _token_losses(model: Any, row: Row) -> torch.Tensor:
    """Return the loss of each token of the row that carries loss."""
    targets = torch.tensor(row["labels"][1:])
    logits = model(torch.tensor([row["input_ids"]])).logits[0, :-1]
    return torch.nn.functional.cross_entropy(logits, targets, reduction="none")[targets != IGNORED].double()


def _judge_validation_loss(got: list[float], losses: list[torch.Tensor], rows: list[Row], batch_size: int) -> None:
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
    batches = [
        torch.cat(losses[rank::world_size][start : start + batch_size])
        for rank in range(world_size)
        for start in range(0, len(losses[rank::world_size]), batch_size)
    ]
    labelled = sum(label != IGNORED for row in rows for label in row["labels"])
    all_tokens = sum(len(row["labels"]) for row in rows)
    that_divide = torch.cat([torch.zeros(0), *losses[: len(losses) // world_size * world_size]])

    def means(parts: list[torch.Tensor]) -> torch.Tensor:
        return torch.stack([part.mean() for part in parts])

    suspects = {
        "Nothing predicts a row's first token, so its label does not count.": everything.sum() / labelled,
        "That is the mean of the batches' means. Every token must count the same.": means(batches).nanmean(),
        "That is the mean of the ranks' means. Add up losses and tokens, and divide last.": means(shares).mean(),
        "That is the mean of the rows' means. Every token must count the same.": means(losses).nanmean(),
        "Some rows count twice. A filler must add no loss and no tokens.": torch.cat(repeated).mean(),
        "The rows that do not divide evenly were left out.": that_divide.mean(),
        "Divide by the tokens that carry loss, and not by all.": everything.sum() / all_tokens,
    }
    if not close(got[0], everything.mean(), 2e-5):
        usual = "Do you divide only once, at the end? Does position t predict label t + 1? Does each token count exactly once?"
        hint = next((hint for hint, wrong in suspects.items() if close(got[0], wrong, 2e-5)), usual)
        raise Wrong(f"The loss is {got[0]:.5f}, and one process finds {everything.mean():.5f}. {hint}")


# Each curve, and the patience
_CURVES: dict[str, tuple[list[float], int]] = {
    "a rise": ([9, 5, 3, 4, 6, 7, 8, 8], 3),
    "noise on the way down": ([9, 7, 8, 5, 6, 4, 5], 2),
    "a lower loss that comes too late": ([9, 4, 7, 6, 1, 2], 2),
    "a tie, and a NaN": ([9, 4, 4, math.nan, 5, 3], 3),
    "the first is the best": ([4, 6, 5, 7, 8], 3),
}
_MISTAKES = {
    "late": "Stop at the evaluation that uses up the patience, and not one later.",
    "no reset": "A new lowest loss starts the count again.",
    "previous": "Compare with the lowest loss so far, and not with the one before.",
    "tie": "An equal loss is not a new lowest.",
    "nan wins": "NaN is not a new lowest. Every comparison with it is false.",
    "nan is free": "A NaN uses up one evaluation of the patience, as any other miss does.",
    "first is a miss": "The first evaluation is the lowest so far, and uses up no patience.",
}


def _stop_early(history: list[dict[str, Any]], patience: int, mistake: str = "") -> list[int]:
    best, waited = history[0], int(mistake == "first is a miss")
    for previous, entry in itertools.pairwise(history):
        loss, to_beat = entry["loss"], (previous if mistake == "previous" else best)["loss"]
        if loss < to_beat or (mistake == "tie" and loss == to_beat) or (mistake == "nan wins" and math.isnan(loss)):
            best = entry
            waited = waited if mistake == "no reset" else 0
        elif not (mistake == "nan is free" and math.isnan(loss)):
            waited += 1
        if waited >= patience + int(mistake == "late"):
            return [best["step"], entry["step"]]
    return [best["step"], history[-1]["step"]]


@exercise({name: (name,) for name in _CURVES})
def early_stopping(trial: Trial, name: str) -> None:
    curve, patience = _CURVES[name]
    if name != "the first is the best":
        curve = [*range(9 + trial.random.randint(0, 4), 9, -1), *curve]
    every, scale = trial.random.randint(2, 50), trial.random.uniform(0.1, 2)
    history = [{"step": every * (place + 1), "loss": scale * loss} for place, loss in enumerate(curve)]
    best, stop = _stop_early(history, patience)
    got = trial.call(history, patience)
    shown = f"For the losses {[round(entry['loss'], 2) for entry in history]}, one every {every} steps, at patience {patience}"
    demand(
        isinstance(got, list) and len(got) == 2 and None not in got,
        f"{shown}: return two steps, also if the patience never runs out.",
    )

    suspects = {
        "Return the best step first.": [stop, best],
        "Return steps, and not places in the list.": [best // every - 1, stop // every - 1],
        "A running trainer cannot see what comes after its stop.": [every * (curve.index(min(curve)) + 1), stop],
    }
    fitting = [hint for mistake, hint in _MISTAKES.items() if _stop_early(history, patience, mistake) == got]
    suspects[" Or: ".join(fitting)] = got
    same(got, [best, stop], shown, suspects=suspects)
