"""Check that a run is the same as the run that it resumes. Imports no torch.

A stored run that lacks an option is taken to have had that option's default. So a new option needs no migration.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from labkit.errors import UserError
from labkit.finetune.training.checkpoints import Checkpoint
from labkit.finetune.training.config import RunConfig
from labkit.options import options_of

_SAME_CHECKPOINTS = {"single": "ddp", "hsdp": "fsdp2"}  # strategies that can resume each other's runs
_CHOSEN_BY_THE_LOOP = ("precision", "quant_storage")  # a report may hold another value than the flag had
_CHOOSE_THE_DATA = ("max_examples", "chat_template", "eval_dataset")  # a seal holds hashes in place of these


def _fixed_flags(config: RunConfig) -> dict[str, Any]:
    """Return the options that a resumed run must keep, by their public names."""
    flags = config.as_flags()
    names = [declared.public_name for declared in options_of(type(config)).values() if declared.is_fixed_on_resume]
    return {name: flags[name] for name in [*names, "settings"]}


def of(config: RunConfig, **facts: Any) -> dict[str, Any]:
    """Return all that must stay the same for the run to stay on its loss curve. Each seal stores it."""
    return {
        "strategy": config.checkpoint_kind,
        "world_size": config.layout.world_size,
        "global_batch": config.global_batch,
        **_fixed_flags(config),
        **facts,
    }


def require_same_run(checkpoint: Checkpoint, config: RunConfig, identity: dict[str, Any]) -> None:
    saved = _fixed_flags(type(config)()) | checkpoint.seal
    for name, now in identity.items():
        if name == "world_size" and not config.layout.uses_deepspeed:
            continue  # only DeepSpeed's files depend on the number of ranks
        if name == "quant_storage" and config.layout.engine in ("ddp", "fsdp2"):
            continue  # these checkpoints hold no packed weights
        then = saved.get(name, now)
        if name == "strategy" and _SAME_CHECKPOINTS.get(then, then) == _SAME_CHECKPOINTS.get(now, now):
            continue
        if then != now:
            raise UserError(
                f"{checkpoint.path} was saved with {name} {then}, and this run has {now}: resume with the same value, "
                "or start a new run from the model that `labkit merge` makes of this checkpoint."
            )


def require_nothing_new(folder: Path, report: dict[str, Any], config: RunConfig) -> None:
    """Refuse flags that differ from a finished run's. `--resume` would do nothing, and seem to have obeyed them."""
    then = type(config)().as_flags() | report["options"]
    steps = len(report["losses"])
    epochs = then["epochs"]
    if epochs is None and then["max_steps"] is None:
        epochs = 1
    if config.max_steps not in (None, steps) or config.epochs not in (None, epochs):
        raise UserError(
            f"{folder} has finished, after {steps} steps. Its learning-rate schedule has ended, so it cannot take "
            f"more steps. To train further, run `labkit merge {folder} --out MODEL`, and then start a new run with "
            "--model MODEL and another --output-dir."
        )

    now = config.as_flags()
    asked_for = ["settings"] if config.settings else []
    for name, declared in options_of(type(config)).items():
        matters = declared.is_fixed_on_resume or name in _CHOOSE_THE_DATA
        if matters and name not in _CHOSEN_BY_THE_LOOP and getattr(config, name) != declared.default:
            asked_for.append(declared.public_name)
    for name in asked_for:
        if now[name] != then[name]:
            raise UserError(
                f"{folder} holds a finished run with {name} {then[name]}, and this run has {now[name]}: "
                "choose another --output-dir."
            )
