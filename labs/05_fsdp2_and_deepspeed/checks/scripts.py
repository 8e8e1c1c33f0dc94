"""The checks of this lab's two training scripts."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from labkit.checks.catalogue import exercise
from labkit.checks.compare import Wrong, demand
from labkit.checks.trial import Trial
from labkit.finetune.parallel import sharding
from labkit.ranks.faults import RankError

from ...common.checks import scripts
from ...common.checks.fine_tunes import FineTune

_EXAMPLES, _STEPS = 16, 5
_SAVE_EVERY, _FATAL_SAVE = 5, 15  # this leaves two whole checkpoints, and as text 5 sorts after 10
_KILLED = 137  # the exit status of that death
_FSDP = ["torch.distributed.fsdp", "torch.distributed.checkpoint.state_dict"]


def _options(task: FineTune, folder: Path, batch: int, max_norm: float) -> dict[str, Any]:
    return task.options | {"out": folder / "out", "steps": _STEPS, "global_batch": batch, "max_norm": max_norm}


def _examples_of_step(step: int, batch: int) -> list[int]:
    return [number % _EXAMPLES for number in range(step * batch, (step + 1) * batch)]


def _require_steps(
    task: FineTune, ranks: list[list[scripts.Step]], batch: int, first: int = 0, last: int = _STEPS
) -> None:
    steps = task.examples_of(ranks)
    demand(len(steps) == last - first, f"With --steps {last}, the optimizer updated the weights {len(steps)} times.")
    for number, step in enumerate(steps, first):
        wanted = _examples_of_step(number, batch)
        demand(
            sorted(example for own in step for example in own) == sorted(wanted),
            f"In step {number} the ranks took the examples {step}. Between them they should take {wanted}.",
        )
    share = max(steps[0]["trained_values"] for steps in ranks) / task.model.num_parameters()
    demand(share < 0.6, f"A rank's optimizer updates {share:.0%} of the weights: the model is not sharded.")


def _watch_saves(witness: scripts.Witness) -> None:
    """Record each save in this rank. In the fatal save, the rank dies after writing its files and before the index."""
    from torch.distributed.checkpoint import FileSystemWriter

    finish = FileSystemWriter.finish

    def finish_or_die(*args: Any, **kwargs: Any) -> None:
        if len(witness.steps) >= _FATAL_SAVE:
            os._exit(_KILLED)
        if witness.steps:
            witness.steps[-1]["saved"] = True
        finish(*args, **kwargs)

    FileSystemWriter.finish = finish_or_die  # type: ignore[method-assign]


@exercise(
    {
        "it trains the model that one process would": ("values",),
        "layer by layer, with activation checkpointing": ("memory",),
        "bf16, with master weights": ("bf16",),
        "killed in a save, it resumes on three ranks": ("resume",),
    },
    is_script=True,
)
def fsdp_script(trial: Trial, aspect: str) -> None:
    max_norm = 0.3 if aspect in ("memory", "resume") else 1000
    batch = 4 if aspect == "values" else 6
    done, last = 0, _STEPS
    with scripts.workspace() as folder:
        task = FineTune(folder, _EXAMPLES, uneven=True, stored_in_bf16=aspect == "bf16")
        options = _options(task, folder, batch, max_norm) | {"save_every": 2, "bf16": aspect == "bf16"}
        if aspect == "resume":
            done, last = _FATAL_SAVE - _SAVE_EVERY, _FATAL_SAVE + 1
            options |= {"save_every": _SAVE_EVERY, "steps": last}
            _launch_and_kill(trial, folder, options)
            ranks = scripts.launch(trial, folder, options, world_size=3, preload=_FSDP)
        else:
            ranks = scripts.launch(trial, folder, options, prepare=_watch_saves, preload=_FSDP)
        saved = task.read_result(folder / "out" / "final", "--out/final")
        if aspect == "values":
            steps_when_started_again = len(scripts.launch(trial, folder, options, preload=_FSDP)[0])
    if done:
        demand(
            len(ranks[0]) == last - done,
            f"With --save-every {_SAVE_EVERY}, it was killed while saving after {_FATAL_SAVE} steps. So the last whole "
            f"checkpoint is the one after {done}. It went on from step {last - len(ranks[0])}.",
        )
    _require_steps(task, ranks, batch, done, last)
    if aspect == "values":
        saves = [number for number, step in enumerate(ranks[0], 1) if step.get("saved") and number < last]
        demand(saves == [2, 4], f"With --save-every 2, it saved after the steps {saves}, counted from 1.")
        demand(
            steps_when_started_again <= 1,
            f"With a checkpoint after 4 of its {last} steps, the script took {steps_when_started_again} steps when it "
            "was started again. It must continue from the last complete checkpoint.",
        )

    step = ranks[0][0]
    wanted = "torch.bfloat16" if aspect == "bf16" else "torch.float32"
    flag = "With" if aspect == "bf16" else "Without"
    demand(
        step["compute_types"] == [wanted], f"{flag} --bf16, layers computed in {' and '.join(step['compute_types'])}."
    )
    demand(step["master_types"] == ["torch.float32"], "The optimizer updates bf16 weights. Load the model in fp32.")
    for call in trial.calls("reduce_scatter"):
        demand("bfloat16" not in call.tensors, "The gradients are averaged in bf16: set the policy's reduce_dtype.")
    earlier = [[_examples_of_step(number, batch)] for number in range(done)]
    task.require_one_process(ranks, saved, earlier=earlier, max_norm=max_norm, in_bf16=aspect == "bf16")
    if aspect == "memory":
        model_bytes = 4 * task.model.num_parameters()
        largest = max((call.bytes for call in trial.calls("all_gather")), default=model_bytes)
        demand(largest < model_bytes / 2, "The whole model is gathered at once. Make each layer a unit.")
        demand(step["resharded"], "The layers are still whole at the end of forward. Let them reshard.")
        layers = task.model.config.num_hidden_layers
        demand(
            step["layer_runs"] > layers * step["passes"], "No layer ran a second time: activation checkpointing is off."
        )


def _launch_and_kill(trial: Trial, folder: Path, options: dict[str, Any]) -> None:
    try:
        scripts.launch(trial, folder, options, prepare=_watch_saves, preload=_FSDP)
    except RankError as error:
        if f"status {_KILLED}" not in str(error).partition("\n")[0]:
            raise
    else:
        raise Wrong(f"With --save-every {_SAVE_EVERY}, it wrote no distributed checkpoint after {_FATAL_SAVE} steps.")


@exercise(
    {"it trains the model that one process would": (2, 1000), "three ranks, with clipping": (3, 0.3)},
    is_script=True,
    needs="deepspeed",
)
def deepspeed_script(trial: Trial, world_size: int, max_norm: float) -> None:
    batch, steps = (4, 5) if world_size == 2 else (6, 4)
    with scripts.workspace() as folder:
        # Stage 3 leaves tensors of under 100,000 values whole, which would hide a save that gathers nothing.
        task = FineTune(folder, _EXAMPLES, uneven=True, stored_in_bf16=world_size == 3, vocab_size=1600)
        ranks = scripts.launch(
            trial,
            folder,
            _options(task, folder, batch, max_norm) | {"steps": steps},
            world_size=world_size,
            prepare=lambda _: sharding.prepare_deepspeed_for_cpu(),
            preload=["deepspeed"],
        )
        saved = task.read_result(folder / "out" / "final", "--out/final")
    task.examples_of(ranks)
    stage = ranks[0][0].get("zero_stage")
    demand(stage is not None, "The forward pass did not go through a DeepSpeed engine.")
    demand(stage == 3, f"The engine runs ZeRO stage {stage}, and the brief asks for 3.")
    demand(ranks[0][0]["compute_types"] == ["torch.float32"], "The layers computed in bf16. Load the model in fp32.")
    _require_steps(task, ranks, batch, last=steps)
    task.require_one_process(ranks, saved, max_norm=max_norm)
