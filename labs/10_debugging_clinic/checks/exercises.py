"""The checks of this lab's exercises."""

from __future__ import annotations

import copy
import itertools
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from labkit.checks import borrowing
from labkit.checks.catalogue import exercise
from labkit.checks.compare import demand, same, same_on_all
from labkit.checks.trial import Trial
from labkit.finetune.models import tiny
from labkit.parallel import shard_with_zero3

from ...common.checks import models, work


def _alone(model: nn.Module, shards: list[list[torch.Tensor]], divisor: int | None = None) -> dict[str, torch.Tensor]:
    """Run the clinic's training loop in one process.

    Each step takes the next batch of every rank that still has one.
    """
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(max(map(len, shards))):
        losses = [model(shard[step]).square().mean() for shard in shards if step < len(shard)]
        optimizer.zero_grad()
        (torch.stack(losses).sum() / (divisor or len(losses))).backward()
        optimizer.step()
    return dict(model.state_dict())


def _trained(trial: Trial, model: nn.Module, shards: list[list[torch.Tensor]]) -> list[Any]:
    def observe(answer: Any, rank: int) -> Any:
        answer(model, shards[rank])
        return dict(model.state_dict())

    return trial.run(observe, len(shards))


@exercise({"two ranks": (2,), "three ranks": (3,)})
def train_together(trial: Trial, world_size: int) -> None:
    model = models.mlp()
    shards = [models.batches(3) for _ in range(world_size)]
    suspects = {
        "Rank 0 has learned from its own data alone. With DDP, the call must go through the DDP wrapper.": _alone(
            model, shards[:1]
        ),
        "Nothing was trained.": dict(model.state_dict()),
    }
    same_on_all(_trained(trial, model, shards), _alone(model, shards), "The weights", suspects=suspects)


@exercise({"one batch fewer": ([3, 2],), "three ranks, and rank 0 runs out first": ([1, 4, 2],)})
def train_uneven(trial: Trial, counts: list[int]) -> None:
    model = models.mlp()
    shards = [models.batches(count) for count in counts]
    suspects = {
        "The extra batches were dropped.": _alone(model, [shard[: min(counts)] for shard in shards]),
        "The last steps are divided by all the ranks, not by those that had a batch.": _alone(
            model, shards, len(counts)
        ),
    }
    same_on_all(_trained(trial, model, shards), _alone(model, shards), "The weights", suspects=suspects)


@exercise({"two ranks": (2,), "three ranks": (3,)})
def epoch_orders(trial: Trial, world_size: int) -> None:
    data = trial.random.sample(range(1000), 12 * world_size)

    epochs = trial.random.randint(3, 5)
    got = trial.run(lambda answer, rank: answer(data, epochs), world_size)
    demand(all(len(own) == epochs for own in got), f"Return one list of examples for each of the {epochs} epochs.")
    orders = torch.tensor([[torch.as_tensor(order).tolist() for order in own] for own in got])  # [rank, epoch, example]
    for epoch in range(epochs):
        together = sorted(orders[:, epoch].flatten().tolist())
        demand(together == sorted(data), f"In epoch {epoch}, the ranks do not have each example once between them.")
    alike = [(a, b) for a, b in itertools.combinations(range(epochs), 2) if orders[0, a].equal(orders[0, b])]
    demand(len(alike) < epochs * (epochs - 1) / 2, "Every epoch has the same order.")
    demand(alike != [(0, 1)], "The first two epochs are alike: tell the sampler before the epoch, not after.")
    demand(not alike, "Some epochs have the same order.")
    shards = {frozenset(order.tolist()) for order in orders[0]}
    demand(len(shards) > 1, "The order changes, but each rank has the same examples in every epoch.")


@exercise({"two ranks": (2,), "three ranks": (3,)})
def save_whole(trial: Trial, world_size: int) -> None:
    model = models.mlp()
    with tempfile.TemporaryDirectory() as folder:

        def observe(answer: Any, rank: int) -> Any:
            from torch.distributed.fsdp import fully_shard

            # With three ranks each is given a path of its own, which shows who writes.
            path = f"{folder}/model-{rank if world_size == 3 else 0}.pt"
            answer(fully_shard(model, mesh=dist.init_device_mesh("cpu", (world_size,))), path)
            dist.barrier()
            if rank > 0:
                return None
            demand(Path(path).is_file(), "Rank 0 wrote nothing to the path.")
            return torch.load(path, weights_only=False)

        saved = trial.run(observe, world_size)[0]
        writers = sorted(int(path.stem[-1]) for path in Path(folder).glob("model-?.pt"))
    demand(
        isinstance(saved, dict) and "0.weight" in saved, "The file should hold the state dict, by the weights' names."
    )
    demand(len(saved["0.weight"]) == models.WIDTH, "The file holds only rank 0's shard of each weight.")
    same(saved, dict(model.state_dict()), "The saved weights")
    demand(writers == [0], f"Ranks {writers} all wrote the file. On a shared disk they would write over each other.")


@exercise({"two ranks": (2,), "three ranks": (3,)})
def learning_rates(trial: Trial, world_size: int) -> None:
    steps = trial.random.randint(6, 12)

    def observe(answer: Any, rank: int) -> Any:
        used = []
        register_optimizer_step_pre_hook(lambda optimizer, *_: used.append(optimizer.param_groups[0]["lr"]))
        return answer(steps), used

    def falling(pace: float) -> torch.Tensor:
        return torch.linspace(1, 1 - pace, steps + 1, dtype=torch.float64)[:-1].clamp(min=0)

    suspects = {
        f"The schedule runs {world_size} times too fast.": falling(world_size),
        "Now it runs too slowly: correct for the ranks once.": falling(1 / world_size),
        "The schedule is right for two ranks only.": falling(world_size / 2),
    }
    returned, used = zip(*trial.run(observe, world_size, preload=["accelerate"]), strict=True)
    demand(
        len(used[0]) == steps, f"The optimizer took {len(used[0])} steps, not {steps}. Return the rates of a real loop."
    )
    same_on_all(used, falling(1), "The optimizer's rates", suspects=suspects, tolerance=1e-6)
    same_on_all(returned, falling(1), "The rates that you return", tolerance=1e-6)


@exercise(
    {
        "an expert is idle on one rank": ([[0, 1, 2], [0, 0, 1]],),
        "and on every rank": ([[0, 0, 1], [1, 1, 0], [0, 0, 0]],),
    }
)
def busy_experts(trial: Trial, choices: list[list[int]]) -> None:
    layers = nn.ModuleList(list(models.mlp())[::2])
    chosen = torch.tensor(choices).repeat(1, 8)  # [rank, tokens]
    xs = models.batches(len(choices), rows=chosen.shape[1])

    def observe(answer: Any, rank: int) -> Any:
        model = DistributedDataParallel(answer(layers))
        for _ in range(2):
            model.zero_grad()
            model(xs[rank], chosen[rank]).square().mean().backward()
        return models.gradients(layers), *work.measured(lambda: model.module(xs[rank], chosen[rank]))

    got, ys, costs = zip(*trial.run(observe, len(choices)), strict=True)
    outputs = [layers[int(expert)](row) for expert, row in zip(chosen.flatten(), torch.cat(xs), strict=True)]
    same(torch.cat(ys), torch.stack(outputs), "The output")
    torch.stack(outputs).square().mean().backward()
    same_on_all(
        got,
        {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in layers.named_parameters()},
        "The gradients",
    )
    times = costs[0]["operations"] / (2 * chosen.shape[1] * models.WIDTH**2)
    demand(
        times < 1.5, f"It no longer hangs, but does {times:.0f} times the arithmetic: every expert gets every token."
    )


@exercise({"padding is the stop token": (2,), "padding has a token of its own": (0,)})
def padded_labels(trial: Trial, pad: int) -> None:
    examples = [[*trial.random.sample(range(3, 99), length), 2] for length in (3, 7, 1)]
    examples[0][1] = 2  # the end of an earlier turn
    ids, labels = trial.call(examples, pad)
    want = torch.tensor([example + [-100] * (8 - len(example)) for example in examples])
    same(ids, want.masked_fill(want == -100, pad), "The input ids")
    labels = torch.as_tensor(labels)
    demand(labels.shape == want.shape, f"The labels are {list(labels.shape)}, and should be {list(want.shape)}.")
    mistakes = {
        "The real stop tokens are masked too. Mask by position, not by value.": want.masked_fill(want == pad, -100),
        "The padding carries loss.": torch.as_tensor(ids),
        "They are shifted by one place, which the model does itself.": F.pad(want[:, 1:], (0, 1), value=-100),
    }
    # Nothing predicts the first token, so its label may be anything.
    same(labels[:, 1:], want[:, 1:], "The labels", suspects={hint: wrong[:, 1:] for hint, wrong in mistakes.items()})


@exercise({"two documents": ([5, 3],), "four documents": ([2, 6, 1, 4],)})
def packed_logits(trial: Trial, lengths: list[int]) -> None:
    model = tiny.model("tiny")
    documents = [trial.random.sample(range(3, 512), length) for length in lengths]

    def observe(answer: Any, rank: int) -> Any:
        calls: list[Any] = []
        model.model.embed_tokens.register_forward_hook(lambda _, inputs, output: calls.append(list(inputs[0].shape)))
        return answer(model, documents), calls

    got, calls = trial.run(observe, preload=["transformers.models.qwen3.modeling_qwen3"])[0]
    want = torch.cat([model(torch.tensor([document])).logits[0] for document in documents])
    row = torch.tensor([[token for document in documents for token in document]])
    leaky = model(row).logits[0]
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    masked = model(row, position_ids=positions, attention_mask=torch.ones_like(positions)).logits[0]
    suspects = {
        "The documents still see each other.": leaky,
        "The positions restart, but a mask or a cache still hides the boundaries from transformers.": masked,
    }
    same(got, want, "The logits", suspects=suspects, tolerance=1e-4)
    demand(
        calls == [[1, sum(lengths)]], "The logits are right, but nothing is packed: call the model once, on one row."
    )


@exercise({"small steps add up": (1e-4, 400), "large steps still work": (0.05, 10)})
def descend(trial: Trial, rate: float, steps: int) -> None:
    weight = (1 + torch.rand(50) / 2).bfloat16()
    target = 3 + torch.rand(50)

    def observe(answer: Any, rank: int) -> Any:
        types = []

        def gradient_of(w: torch.Tensor) -> torch.Tensor:
            types.append(str(w.dtype))
            return w - target.to(w.dtype)

        return answer(weight.clone(), gradient_of, rate, steps), types

    got, types = trial.run(observe)[0]
    want = target + (weight.float() - target) * (1 - rate) ** steps
    same(got, want, "The weight", suspects={"It has not moved: each update is rounded away.": weight}, tolerance=0.008)
    demand(len(types) == steps, f"In {steps} steps, you asked for the gradient {len(types)} times.")
    demand(
        set(types) == {"torch.bfloat16"},
        "The gradient must still be computed from bf16 weights. Only the update needs fp32.",
    )


@exercise({"the adapter is whole": (2,)}, needs="deepspeed")
def adapter_state(trial: Trial, world_size: int) -> None:
    model = models.mlp("frozen").float()

    def observe(answer: Any, rank: int) -> Any:
        with borrowing.allowed():
            shard_with_zero3(model)
        return answer(model)

    got = trial.run(observe, world_size)[0]
    want = {name: p for name, p in model.named_parameters() if p.requires_grad}
    demand(set(got) == set(want), "Return the trainable parameters, and only those, by name.")
    demand(
        all(tensor.numel() for tensor in got.values()),
        "The tensors are empty. Gather each, and copy it before it is freed again.",
    )
    same(got, want, "The adapter")
