"""Settings that have no flag of labkit's, and that users pass by their names in transformers, TRL or PEFT."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import re
import typing
from collections.abc import Callable, Iterable
from typing import Any

import yaml

from labkit.errors import UserError, did_you_mean

# Patterns for the settings that labkit must set itself, and what the user can do instead.
_OWNED = {
    "per_device_(train|eval)_batch_size|auto_find_batch_size": "use --batch",
    "gradient_accumulation_steps": "use --grad-accum",
    "num_train_epochs": "use --epochs",
    "optim|optim_target_modules": "use --optimizer",
    "bf16.*|fp16.*": "use --precision",
    "(activation|gradient)_checkpointing": "use --checkpointing",
    "router_aux_loss_coef": "use --router-aux-loss",
    "data_seed": "use --seed",
    "chat_template_path|eos_token": "use --chat-template",
    "dataset_text_field": "use --text-column",
    "packing_strategy|padding_free|eval_packing": "use --packing",
    "(completion|assistant)_only_loss": "the data decides what carries loss, as `labkit data` shows",
    "dataset_.*|truncation_mode|shuffle_dataset|train_sampling_strategy|length_column_name|remove_unused_columns|"
    "label_names|dataloader_drop_last|dataloader_in_order|ignore_data_skip|average_tokens_across_devices": (
        "labkit prepares and orders the rows, so that every world size takes the same steps"
    ),
    "eval_.*|do_.*|.*_metrics|prediction_loss_only": "use --eval-dataset or --eval-fraction, and --eval-steps",
    "load_best_model_at_end|metric_for_best_model|greater_is_better": "run `labkit merge` on the best checkpoint",
    "save_.*|enable_jit_checkpoint": "use --save-steps and --keep-checkpoints",
    "resume_from_checkpoint|restore_callback_states_from_checkpoint": "use --resume",
    "logging_.*|disable_tqdm": "every step is logged, for the report",
    "push_to_hub|hub_.*": "upload the result of `labkit merge`",
    "fsdp.*|deepspeed|parallelism_config|accelerator_config|use_cpu|ddp_backend|local_rank": "the launch decides it",
    "model_init_kwargs|base_model_name_or_path|revision": "use --model",
    "r": "use --lora-rank",
    "target_modules": "use --lora-targets",
    "target_parameters": "use --variant moe-lora",
    "task_type|peft_type|peft_version|auto_mapping|inference_mode": "it describes the adapter that labkit saves",
}
# The settings of the optimizer and its schedule, with transformers' defaults. Both loops take them.
OPTIMIZER_DEFAULTS: dict[str, Any] = {
    "lr_scheduler_type": "linear",
    "lr_scheduler_kwargs": None,
    "weight_decay": 0.0,
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "adam_epsilon": 1e-8,
    "max_grad_norm": 1.0,
}
# Each of these must be at least 0, and below its bound.
_BOUNDS = {"weight_decay": math.inf, "max_grad_norm": math.inf, "adam_beta1": 1, "adam_beta2": 1, "lora_dropout": 1}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def types_of(config_class: type) -> dict[str, Any]:
    """Return the type of each setting of a library's dataclass."""
    hints = typing.get_type_hints(config_class)
    return {field.name: hints[field.name] for field in dataclasses.fields(config_class) if field.init}


def convert(texts: dict[str, str], types: dict[str, Any], *, flags: Iterable[str], hint: str) -> dict[str, Any]:
    """Convert each setting from text to its type. Refuse a setting that is unknown, or that labkit sets itself.

    `flags` are the names of the trainer's own options, and `hint` says which settings it takes.
    """
    values = {}
    for name, text in texts.items():
        if name not in types:
            near = did_you_mean(flag_of(name), map(flag_of, [*flags, *types]))
            raise UserError(f"{flag_of(name)} is not a flag of this trainer{near}. {hint}")
        for pattern, advice in _OWNED.items():
            if re.fullmatch(pattern, name):
                raise UserError(f"labkit sets {name} itself: {advice}.")
        value = values[name] = _value_of(name, text, types[name])
        if name in _BOUNDS and not 0 <= value < _BOUNDS[name]:
            below = "" if _BOUNDS[name] == math.inf else f" and below {_BOUNDS[name]}"
            raise UserError(f"{flag_of(name)} must be at least 0{below}, not {value}.")
    if values.keys() & {"lr_scheduler_type", "lr_scheduler_kwargs"}:
        learning_rate_factor(OPTIMIZER_DEFAULTS | values, 1.0, warmup_steps=1, steps=2)  # which refuses a bad schedule
    return values


def _value_of(name: str, text: str, wanted: Any) -> Any:
    """Return the first reading of the text that has the wanted type: a YAML value, the text itself, or a list a,b."""
    import pydantic

    value = _as_yaml(text)
    items = [_as_yaml(item.strip()) for item in text.split(",")]
    readings = [items, value] if "," in text and isinstance(value, str) else [value, text, items]
    problems = []
    for reading in readings:
        try:
            as_json = json.dumps(reading, allow_nan=False, default=str)  # as a checkpoint will store it
            pydantic.TypeAdapter(wanted).validate_json(as_json, strict=True)
        except pydantic.ValidationError as error:
            problems.append(error.errors()[0]["msg"])
        except ValueError:
            problems.append("A number must be finite")
        else:
            return json.loads(as_json)
    raise UserError(f"{flag_of(name)} cannot be {text[:60]!r}. {problems[0]}.")


def _as_yaml(text: str) -> Any:
    try:
        value = yaml.safe_load(text)
    except yaml.YAMLError:
        return text
    if isinstance(value, dict):
        return {key: _as_yaml(item) if isinstance(item, str) else item for key, item in value.items()}
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return float(value)  # YAML reads 1e-8 as text
    return value


def learning_rate_factor(
    settings: dict[str, Any], peak: float, warmup_steps: int, steps: int
) -> Callable[[int], float]:
    """Return transformers' schedule, as a function from a step (counted from 0) to a share of the peak rate."""
    import torch
    from transformers import SchedulerType, get_scheduler

    name = settings["lr_scheduler_type"]
    options = settings["lr_scheduler_kwargs"]
    known = [kind.value for kind in SchedulerType]
    if name not in known:
        raise UserError(
            f"lr_scheduler_type {name} is unknown{did_you_mean(name, known)}; there are {', '.join(known)}."
        )
    if options and name in ("linear", "constant", "constant_with_warmup"):
        raise UserError(f"The schedule {name} cannot be made with lr_scheduler_kwargs: it takes none.")
    optimizer = torch.optim.SGD([torch.zeros(1)], peak)
    try:
        schedule = get_scheduler(name, optimizer, warmup_steps, steps, scheduler_specific_kwargs=options)
    except (TypeError, ValueError) as error:
        raise UserError(f"The schedule {name} cannot be made with lr_scheduler_kwargs {options}: {error}") from None
    if not isinstance(schedule, torch.optim.lr_scheduler.LambdaLR):
        raise UserError(
            f"The schedule {name} follows a metric, but labkit needs a schedule that depends only on the step."
        )
    return schedule.lr_lambdas[0]
