"""The checks of this lab's exercises."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from labkit import planner
from labkit.checks.catalogue import exercise
from labkit.checks.compare import Wrong, demand, same
from labkit.checks.trial import Trial
from labkit.errors import UserError
from labkit.layout import Layout
from labkit.planner import advice
from labkit.ranks import memory

_PLANNER = ("transformers",)
_CHOICES = ("strategy", "method", "batch", "grad_accum", "checkpointing", "reshard", "optimizer", "shard_size")


@exercise({f"stage {stage}": (stage,) for stage in range(4)}, forbidden=_PLANNER)
def zero_bytes(trial: Trial, stage: int) -> None:
    world_size = trial.random.choice([8, 16, 64])
    params = trial.random.randint(1, 70) * 10**9

    def states(stage: int, **options: Any) -> float:
        layout = Layout.preset(f"zero{stage}" if stage else "ddp", world_size)
        return planner.plan(params, layout=layout, **options).model_state_bytes

    suspects = {"That is PyTorch's 4 + 4 + 8. This exercise counts 2 + 2 + 12.": states(stage, precision="fp32")}
    if stage == 2:  # the two mistakes give the same number
        suspects = {"That is stage 1, or else stage 2 counted as 4 + 4 + 8.": states(1)}
    suspects |= {f"That is stage {other}.": states(other) for other in range(4)}
    suspects["The optimizer also keeps an fp32 master copy: 12 bytes, not 8."] = states(stage, optimizer="sgd")
    suspects["Return bytes, not GB."] = states(stage) / 1e9
    same(
        trial.call(params, world_size, stage),
        states(stage),
        f"zero_bytes({params:.1e}, {world_size}, {stage})",
        suspects=suspects,
    )


def _config(trial: Trial, preset: str, **changes: Any) -> dict[str, Any]:
    """Return a real model's config with a random depth and width, so that the result cannot be looked up."""
    sizes = {"num_hidden_layers": trial.random.randint(3, 40), "hidden_size": 128 * trial.random.randint(9, 30)}
    return {"tie_word_embeddings": False, **planner.config_of(preset), **sizes, **changes}


@exercise(
    {
        "a head for each key": ({"num_key_value_heads": 32},),
        "grouped keys and values": ({},),
        "a tied head": ({"tie_word_embeddings": True},),
    },
    forbidden=_PLANNER,
)
def count_dense(trial: Trial, changes: dict[str, Any]) -> None:
    sizes = {"head_dim": trial.random.choice([64, 96, 160]), "intermediate_size": 256 * trial.random.randint(20, 45)}
    config = _config(trial, "Qwen3-8B", **sizes, **changes)

    def count(**wrong: Any) -> int:
        return planner.load_shape(config | wrong).total_params

    layers = config["num_hidden_layers"]
    suspects = {
        "k_proj and v_proj have num_key_value_heads heads.": count(num_key_value_heads=config["num_attention_heads"]),
        "The head is a second matrix only when it is not tied.": count(
            tie_word_embeddings=not config["tie_word_embeddings"]
        ),
        "Each layer also has q_norm and k_norm.": count() - 2 * layers * config["head_dim"],
        "There is one more norm, after the last layer.": count() - config["hidden_size"],
        "The MLP has three matrices.": count() - layers * config["hidden_size"] * config["intermediate_size"],
    }
    same(trial.call(config), count(), "The count", suspects=suspects, tolerance=1e-14)


@exercise({"total parameters": (False,), "active parameters": (True,)}, forbidden=_PLANNER)
def count_moe(trial: Trial, active: bool) -> None:
    changes = {
        "num_experts": trial.random.randint(16, 200),
        "num_experts_per_tok": trial.random.randint(2, 7),
        "moe_intermediate_size": 64 * trial.random.randint(3, 11),
        "tie_word_embeddings": active,
    }
    config = _config(trial, "Qwen3-30B-A3B", **changes)
    shape = planner.load_shape(config)
    got = trial.call(config)
    demand(isinstance(got, list) and len(got) == 2, "Return two numbers: the total, and the active.")
    got_total, got_active = got
    if active:
        what, got, want = "The active count", got_active, shape.active_params
    else:
        what, got, want = "The total", got_total, shape.total_params
    per_layer = config["num_hidden_layers"] * config["hidden_size"]
    scaled_total = shape.total_params * config["num_experts_per_tok"] / config["num_experts"]
    suspects = {
        "Each layer has a router, and every token uses it.": want - per_layer * config["num_experts"],
        "The experts replace the dense MLP.": want + 3 * per_layer * config["intermediate_size"],
        "Attention and the embeddings are always active; only the experts are chosen.": scaled_total,
    }
    same(got, want, what, suspects=suspects, tolerance=1e-14)


@exercise(
    {
        "training, bf16": (torch.bfloat16, True),
        "training, fp32": (torch.float32, True),
        "frozen weights": (torch.bfloat16, False),
    }
)
def mlp_activation_bytes(trial: Trial, dtype: torch.dtype, trained: bool) -> None:
    tokens = trial.random.randint(3, 20)
    hidden = trial.random.randint(8, 30)
    inner = trial.random.randint(40, 90)
    gate, up, down = (
        torch.zeros(shape, dtype=dtype, requires_grad=trained)
        for shape in [(hidden, inner), (hidden, inner), (inner, hidden)]
    )
    x = torch.zeros(tokens, hidden, dtype=dtype, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.detach()), lambda _: x):
        (torch.nn.functional.silu(x @ gate) * (x @ up)) @ down
    weights = [w.detach() for w in (gate, up, down)]
    want = memory.bytes_in(saved, weights) - memory.bytes_in(weights)
    wide = tokens * inner * dtype.itemsize
    narrow = x.nbytes
    suspects = {
        "One tensor of the inner width is missing. What does SiLU need, and what does the product need?": want - wide,
    }
    if trained:
        suspects["gate_proj and up_proj read the same x, which is kept once."] = want + narrow
        suspects["The input x is kept too."] = want - narrow
    else:
        suspects["A linear layer keeps its input only for the gradient of its weight."] = want + wide + narrow
    what = f"mlp_activation_bytes({tokens}, {hidden}, {inner}, {dtype.itemsize}, {trained})"
    same(trial.call(tokens, hidden, inner, dtype.itemsize, trained), want, what, suspects=suspects)


def _budget(trial: Trial, model: str, sequences: int, most_sent: float | None, **fixed: Any) -> planner.Plan:
    """Return the plan that the answer chose. Fail the case if it breaks the brief or does not fit."""
    got = trial.call()
    demand(isinstance(got, dict), "Return a dict of the planner's options.")
    fixed |= {"offload": False, "precision": "mixed", "loss": "fused", "expert_layout": "fused", "ep_size": 1}
    for name in got.keys() - fixed.keys():
        demand(name in _CHOICES, f"{name} is not yours to choose here. You may set {', '.join(_CHOICES)}.")
    for name in fixed.keys() & got.keys():
        demand(got[name] == fixed[name], f"The brief fixes {name} at {fixed[name]}.")
    try:
        plan = planner.plan(model, **got | fixed)
    except UserError as error:
        raise Wrong(str(error)) from None
    demand(plan.refusal is None, f"It cannot run, because {plan.refusal}.")
    demand(plan.setup.optimizer in ("adamw", "adamw-fused"), "The optimizer must be adamw or adamw-fused.")
    taken = plan.layout.dp_size * plan.setup.batch * plan.setup.grad_accum
    demand(taken == sequences, f"A step must take {sequences} sequences, and GPUs x batch x grad_accum is {taken}.")
    part = max(plan.peak.parts, key=lambda name: plan.peak.parts[name])
    demand(plan.fits, f"{advice.on_memory(plan)} The largest part is {part}.")
    if most_sent:
        sent = plan.traffic_bytes / 1e9
        demand(
            sent <= most_sent, f"It fits, but each GPU sends {sent:.0f} GB in a step, and the budget is {most_sent:g}."
        )
    return plan


@exercise(
    {"it fits": (False, None), "without checkpointing": (True, None), "within the traffic budget too": (True, 80)}
)
def budget_8b(trial: Trial, fast: bool, most_sent: float | None) -> None:
    plan = _budget(trial, "Qwen3-8B", 32, most_sent, gpus=8, gpu="80GB", seq_len=4096, method="full")
    demand(not (fast and plan.setup.checkpointing), "It fits, but checkpointing is still on.")


@exercise({"it fits": (None,), "within the traffic budget too": (20,)})
def budget_32b(trial: Trial, most_sent: float | None) -> None:
    _budget(trial, "Qwen3-32B", 8, most_sent, gpus=2, gpu="24GiB", seq_len=2048, lora_targets="", lora_rank=16)


@exercise({"it fits": (None,), "within the traffic budget too": (200,)})
def budget_moe(trial: Trial, most_sent: float | None) -> None:
    plan = _budget(
        trial, "Qwen3-30B-A3B", 16, most_sent, gpus=4, gpu="24GiB", seq_len=2048, lora_targets="", lora_rank=16
    )
    demand(plan.setup.method == "moe-lora", "It fits, but the experts learn nothing: only attention has adapters.")


def _measured_peak(tokens: int, vocabulary: int, hidden: int, inner: int, layers: int, checkpointing: bool) -> int:
    """Measure a step's peak memory in the same way as `watch_step` in the notebook."""
    embedding, head = nn.Embedding(vocabulary, hidden), nn.Linear(hidden, vocabulary, bias=False)
    shapes = [(hidden, inner), (hidden, inner), (inner, hidden)]
    blocks = [nn.ModuleList(nn.Linear(*shape, bias=False) for shape in shapes) for _ in range(layers)]
    model = nn.ModuleList([embedding, *blocks, head])
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)

    def mlp(x: torch.Tensor, gate: nn.Module, up: nn.Module, down: nn.Module) -> torch.Tensor:
        return x + down(F.silu(gate(x)) * up(x))

    def loss_of(ids: torch.Tensor) -> torch.Tensor:
        x = embedding(ids)
        for block in blocks:
            x = checkpoint(mlp, x, *block, use_reentrant=False) if checkpointing else mlp(x, *block)
        return F.cross_entropy(head(x), ids)

    for _ in range(2):
        with memory.Tracker(model, optimizer) as tracker:
            loss_of(torch.randint(vocabulary, (tokens,))).backward()
            optimizer.step()
            optimizer.zero_grad()
    return tracker.peak


@exercise(
    {
        "few tokens": ((24, 300, 64, 192, 6), False),
        "many tokens, and many layers": ((600, 100, 32, 96, 12), False),
        "a large vocabulary": ((400, 3000, 32, 96, 3), False),
        "checkpointing": ((1000, 60, 32, 96, 10), True),
        "checkpointing, and a large vocabulary": ((600, 800, 32, 96, 10), True),
    }
)
def peak_bytes(trial: Trial, typical: tuple[int, ...], checkpointing: bool) -> None:
    tokens, vocabulary, hidden, inner, layers = (round(size * trial.random.uniform(0.8, 1.25)) for size in typical)
    sizes = (tokens, vocabulary, hidden, inner, layers, checkpointing)

    def observe(answer: Any, rank: int) -> Any:
        with memory.Tracker() as tracker:
            predicted = answer(*sizes)
        return predicted, tracker.peak

    got, allocated = trial.run(observe)[0]
    demand(allocated < 1000, "Your answer makes tensors. Work the peak out from the sizes alone.")
    demand(isinstance(got, int | float), "Return a number of bytes.")
    want = _measured_peak(*sizes)
    advice = " Each value takes 4 bytes." if abs(4 * got / want - 1) <= 0.05 else ""
    demand(
        abs(got / want - 1) <= 0.05,
        f"peak_bytes{sizes} is {got:,.0f}, and watch_step{sizes} measures {want:,}: you are {got / want - 1:+.0%} off."
        + advice,
    )
