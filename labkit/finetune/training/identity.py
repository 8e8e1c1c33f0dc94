"""What makes a run the same as the one that it resumes. Imports no torch."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from labkit.errors import UserError
from labkit.finetune.training.config import RunConfig
from labkit.rules import LORA_TARGETS

# A resumed run follows the same curve only if these flags are as they were.
_FLAGS = (
    "model",
    "variant",
    "lora_rank",
    "lora_alpha",
    "lora_targets",
    "quant_storage",
    "experts",
    "ep_size",
    "precision",
    "optimizer",
    "learning_rate",
    "warmup_steps",
    "router_aux_loss",
    "seed",
    "max_length",
    "packing",
    "eval_fraction",
    "settings",
)
_IN_FORMAT_1: dict[str, Any] = {"eval_fraction": None, "settings": {}}  # which had no such flags
_FILLED_IN_LATER = ("precision", "quant_storage")  # by the loop, to suit the machine
_SAME_CHECKPOINTS = {"single": "ddp", "hsdp": "fsdp2"}  # strategies that can resume each other's runs
_HOW_TO_GO_ON = (
    "Its learning rate has run its whole schedule, so more steps would not go on along its curve. To train further, "
    "start a new run from its result: `labkit merge {folder} --out MODEL`, then --model MODEL and another --output-dir."
)


def of(config: RunConfig, **facts: Any) -> dict[str, Any]:
    flags = config.as_flags()
    return {
        "strategy": config.strategy if config.experts is None else "ep",  # the kind of checkpoint
        "world_size": config.layout.world_size,
        "global_batch": config.global_batch,
        **{name: flags[name] for name in _FLAGS if name in flags},
        **facts,
    }


def require_same_run(checkpoint: Path, saved: dict[str, Any], identity: dict[str, Any]) -> None:
    for name, now in identity.items():
        if name == "world_size" and not identity["strategy"].startswith("zero"):
            continue  # only DeepSpeed's files are tied to the number of ranks
        if name == "quant_storage" and _comparable("strategy", identity["strategy"]) in ("ddp", "fsdp2"):
            continue  # it only labels the same bytes, and these checkpoints hold none of them
        then = (_IN_FORMAT_1 | saved).get(name, now)
        if _comparable(name, then) != _comparable(name, now):
            raise UserError(
                f"{checkpoint} was saved with {name} {then}, and this run has {now}: resume with the same, "
                "or start a new run from the model that `labkit merge` makes of it."
            )


def _comparable(name: str, value: Any) -> Any:
    if name == "strategy":
        return _SAME_CHECKPOINTS.get(value, value)
    if name == "lora_targets":
        return LORA_TARGETS.check(value)
    return value


def require_nothing_new(folder: Path, report: dict[str, Any], config: RunConfig) -> None:
    """`--resume` on a finished run does nothing, so it must not seem to do what its flags ask for."""
    then = _IN_FORMAT_1 | report["options"]
    steps = len(report["losses"])
    other_steps = config.max_steps is not None and config.max_steps != steps
    epochs_then = then.get("epochs") or (None if then["max_steps"] else 1)
    other_epochs = config.epochs is not None and config.epochs != epochs_then
    if other_steps or other_epochs:
        raise UserError(f"{folder} has finished, after {steps} steps. {_HOW_TO_GO_ON.format(folder=folder)}")

    now = config.as_flags()
    defaults = RunConfig(experts=config.experts, model=config.model, method=config.method).as_flags()
    defaults |= {"model": "tiny" if config.experts is None else "tiny-moe", "variant": "full"}
    for name in (*_FLAGS, "max_examples", "chat_template", "eval_dataset"):
        was_asked_for = name in now and name not in _FILLED_IN_LATER and now[name] != defaults[name]
        if was_asked_for and _comparable(name, now[name]) != _comparable(name, then.get(name)):
            raise UserError(
                f"{folder} holds a finished run with {name} {then.get(name)}, and this one has {now[name]}: "
                "choose another --output-dir."
            )
