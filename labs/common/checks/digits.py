"""The post-training labs' task of sorting digits, at a size that a check can afford."""

from __future__ import annotations

import json
import random
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from labkit import noise
from labkit.checks.compare import demand
from labkit.checks.trial import Trial
from labkit.finetune.models import tiny
from labkit.ranks.faults import RankError

VOCABULARY = ["<pad>", "<eos>", "=", "!", *"0123456789"]
PAD, EOS = 0, 1
PRELOAD = ["transformers.models.qwen3.modeling_qwen3", "torch.distributed.fsdp"]
# A GPU samples other rollouts than a CPU, so an RL run's gain on it may differ from the CPU's by this share.
TOLERANCE_WITH_SAMPLING = 0.5
Row = tuple[list[int], list[int]]  # the ids of a prompt, and those of its completion


def tokenizer() -> Any:
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    characters = Tokenizer(models.BPE({token: number for number, token in enumerate(VOCABULARY)}, merges=[]))
    characters.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=characters, pad_token="<pad>", eos_token="<eos>")


def row_of(prompt: str, completion: str) -> Row:
    return [VOCABULARY.index(c) for c in prompt], [*(VOCABULARY.index(c) for c in completion), EOS]


def model(noise_scale: float = 0.1, **changes: Any) -> Any:
    """Return a very small Qwen3. Random noise on its weights makes it differ on every call."""
    sizes = {"vocab_size": len(VOCABULARY), "hidden_size": 16, "intermediate_size": 32, "head_dim": 8}
    made = tiny.model("tiny", **sizes | {"eos_token_id": EOS} | changes)
    with torch.no_grad():
        for p in made.parameters():
            p += noise_scale * torch.randn_like(p)
    return made


def random_ids(chance: random.Random, shortest: int, longest: int) -> list[int]:
    return chance.choices(range(2, len(VOCABULARY)), k=chance.randint(shortest, longest))


def as_batch(rows: Sequence[Row]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the ids and the completion mask, each [rows, tokens], with the padding at the end."""
    length = max(len(prompt) + len(completion) for prompt, completion in rows)
    ids = torch.full((len(rows), length), PAD)
    mask = torch.zeros(len(rows), length, dtype=torch.bool)
    for number, (prompt, completion) in enumerate(rows):
        end = len(prompt) + len(completion)
        ids[number, :end] = torch.tensor(prompt + completion)
        mask[number, len(prompt) : end] = True
    return ids, mask


def token_logps(model: Any, rows: Sequence[Row]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each token's log-probability, and the completion mask. Both are [rows, tokens - 1]."""
    ids, mask = as_batch(rows)
    logps = model(ids, use_cache=False).logits[:, :-1].log_softmax(dim=2)
    return logps.gather(2, ids[:, 1:, None]).squeeze(2), mask[:, 1:]


def shard(model: Any, mesh: Any = None) -> Any:
    """Inside a rank: shard a model with FSDP2, with one unit for each layer."""
    from torch.distributed.fsdp import fully_shard

    mesh = mesh or dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    return model


def run_sharded(trial: Trial, observe: Callable[[Any, int], Any], world_size: int) -> list[Any]:
    """Run an answer that uses a sharded model. If the ranks fall out of step, name the usual cause first."""
    try:
        return trial.run(observe, world_size, preload=PRELOAD)
    except RankError as error:
        if error.reason in ("skipped", "mismatch", "order", "deadlock"):
            cause = "With a sharded model, all the ranks must make the same forward and backward passes, and the same collectives."
            error.args = (f"{cause} Here, {error}",)
        raise


def flat_gradient(model: Any) -> torch.Tensor | None:
    """Return all the gradients as one tensor, or None if one is missing. For a sharded model, all ranks must call it."""
    gradients = [p.grad for p in model.parameters()]
    if any(gradient is None for gradient in gradients):
        return None
    return flat(gradients)


def flat(tensors: Iterable[Any]) -> torch.Tensor:
    return torch.cat([(t.full_tensor() if hasattr(t, "full_tensor") else t).detach().flatten() for t in tensors])


def passes_of(model: Any) -> list[dict[str, Any]]:
    """Return a list that gets an entry for each of the model's forward passes, and for each backward pass."""
    passes: list[dict[str, Any]] = []

    def note(_: Any, inputs: Any, output: torch.Tensor) -> None:
        passes.append({"kind": "forward", "rows": len(output), "has_graph": output.requires_grad})
        if output.requires_grad:
            output.register_hook(lambda _: passes.append({"kind": "backward"}))

    model.model.norm.register_forward_hook(note)
    return passes


def require_small_passes(passes: list[dict[str, Any]], most_rows: int) -> None:
    """Demand that no forward pass has too many rows, and that autograd never holds the activations of more."""
    waiting = 0
    for one in passes:
        if one["kind"] == "backward":
            waiting = 0
            continue
        demand(one["rows"] <= most_rows, f"A forward pass took {one['rows']} rows, and one batch has {most_rows}.")
        waiting += one["rows"] if one["has_graph"] else 0
        demand(waiting <= most_rows, "Run each batch's backward pass before the next batch's forward pass.")


def random_prompt(chance: random.Random, digits: str = "0123456789", longest: int = 4) -> str:
    return "".join(chance.choices(digits, k=chance.randint(2, longest))) + "="


def solution(prompt: str) -> str:
    return "".join(sorted(prompt.removesuffix("=")))


def half_trained(
    prompts: Sequence[str], steps: int, ways: Sequence[str] = ("{rising}", "{falling}"), **sizes: Any
) -> Any:
    """Return a model that has been trained to answer in each of these ways equally often."""
    chance, trained = random.Random(0), model(0, **sizes)

    def answer_to(prompt: str) -> str:
        return chance.choice(ways).format(rising=solution(prompt), falling=solution(prompt)[::-1])

    optimizer = torch.optim.AdamW(trained.parameters(), lr=0.01)
    for _ in range(steps):
        rows = [row_of(prompt, answer_to(prompt)) for prompt in chance.choices(prompts, k=32)]
        logps, mask = token_logps(trained, rows)
        (-logps[mask].mean()).backward()
        torch.nn.utils.clip_grad_norm_(trained.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return trained


def save(model: Any, folder: Path) -> None:
    noise.quieten_hugging_face()
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)


def write_lines(path: Path, rows: Iterable[dict[str, str]]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def save_task(folder: Path) -> None:
    """Write a model and data for the labs' scripts. `tokens.pt` has the right answers, on which a run is measured."""
    chance = random.Random(0)
    prompts = [random_prompt(chance, "1234", longest=3) for _ in range(256)]
    prompts = [prompt for prompt in prompts if len(set(prompt)) > 2]  # so that the two orders differ
    save(half_trained(prompts, 150, hidden_size=32, intermediate_size=64), folder / "model")
    pairs = [{"prompt": p, "chosen": solution(p), "rejected": solution(p)[::-1]} for p in prompts]
    write_lines(folder / "pairs.jsonl", pairs)
    write_lines(folder / "prompts.jsonl", [{"prompt": p, "solution": solution(p)} for p in prompts])
    ids, mask = as_batch([row_of(p, solution(p)) for p in prompts])
    torch.save({"input_ids": ids, "labels": ids.where(mask, -100)}, folder / "tokens.pt")
