"""The settings of TRL's `SFTConfig` and PEFT's `LoraConfig` that have no flag here, and that users pass by name."""

from __future__ import annotations

import dataclasses
import json
import math
import re
from typing import Any

import yaml

from labkit.errors import UserError, did_you_mean
from labkit.finetune.training.config import RunConfig

# The names that labkit must own, as patterns, and what to do instead.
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
# These change the base model too, and a run saves only its adapter.
_CHANGES_THE_BASE = re.compile("pissa.*|olora|loftq|corda|lora_ga|astra")
# All that the expert loop takes, with transformers' defaults.
EXPERT_DEFAULTS: dict[str, Any] = {
    "lr_scheduler_type": "linear",
    "lr_scheduler_kwargs": None,
    "weight_decay": 0.0,
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "adam_epsilon": 1e-8,
    "max_grad_norm": 1.0,
}
_BOUNDS = {"weight_decay": math.inf, "max_grad_norm": math.inf, "adam_beta1": 1, "adam_beta2": 1, "lora_dropout": 1}


def _fields(config_class: type) -> dict[str, str]:
    """Each setting's type, as text."""
    return {field.name: str(field.type) for field in dataclasses.fields(config_class) if field.init}


def _lora_fields() -> dict[str, str]:
    from peft import LoraConfig

    return _fields(LoraConfig)


def _sft_fields() -> dict[str, str]:
    from trl import SFTConfig

    return _fields(SFTConfig)


def of_lora(config: RunConfig) -> dict[str, Any]:
    return {name: value for name, value in config.settings.items() if name in _lora_fields()}


def of_trainer(config: RunConfig) -> dict[str, Any]:
    return {name: value for name, value in config.settings.items() if name not in _lora_fields()}


def resolve(config: RunConfig) -> RunConfig:
    """Give each setting its type, and refuse any that would not be obeyed."""
    if config.experts is None:
        types = _sft_fields() | _lora_fields()
    else:
        types = {name: "dict" if value is None else type(value).__name__ for name, value in EXPERT_DEFAULTS.items()}
    typed = {}
    for name, value in config.settings.items():
        flag = "--" + name.replace("_", "-")
        instead = next((advice for pattern, advice in _OWNED.items() if re.fullmatch(pattern, name)), None)
        if name in types and instead:
            raise UserError(f"labkit sets {name} itself: {instead}.")
        if name not in types:
            near = did_you_mean(flag, ["--" + known.replace("_", "-") for known in [*config.as_flags(), *types]])
            others = "a setting of SFTConfig or LoraConfig" if config.experts is None else f"one of {', '.join(types)}"
            raise UserError(f"{flag} is not a flag of this trainer, nor {others}{near}.")
        typed[name] = _typed(name, value, types[name])
    config = config.but(settings=typed)
    _require_schedule(typed)
    if config.experts is None:
        _require_adapter_for(of_lora(config), config.method)
    if "trainable_token_indices" in typed and config.layout.uses_deepspeed and config.layout.shards_weights:
        raise UserError(
            "trainable_token_indices is not supported under ZeRO-3: use --modules-to-save for the embedding."
        )
    return config


def _typed(name: str, given: Any, annotation: str) -> Any:
    allowed = set(re.findall(r"\w+", re.sub(r"\b(list|dict)\[[^]]*]", r"\1", annotation)))
    takes_text = bool(allowed & {"str", "Literal"})
    value = given
    if isinstance(given, str) and (allowed & {"bool", "int", "float", "list", "dict"} or not takes_text):
        value = _parsed(given)
    if isinstance(value, str) and "list" in allowed and ("," in value or not takes_text):
        value = [_parsed(item.strip()) for item in value.split(",")]
    if type(value) is int and "int" not in allowed:
        value = [value] if "list" in allowed else float(value)

    kind = type(value).__name__
    if kind == "NoneType":
        fits = bool(allowed & {"None", "NoneType", "Optional"})
    elif kind == "dict":
        fits = "dict" in allowed or any(word.endswith("Config") for word in allowed)
    else:
        fits = kind in allowed or (kind == "str" and takes_text)
    if not fits or (kind == "float" and not math.isfinite(value)):
        wanted = " or ".join(sorted(allowed & {"bool", "int", "float", "str", "list", "dict"})) or "other value"
        raise UserError(f"{name} takes a {wanted}, not {str(given)[:60]!r}.")
    if name in _BOUNDS and not 0 <= value < _BOUNDS[name]:
        below = "" if _BOUNDS[name] == math.inf else f" and below {_BOUNDS[name]}"
        raise UserError(f"{name} must be at least 0{below}, not {value}.")
    return json.loads(json.dumps(value, default=str))  # as a checkpoint will store it


def _parsed(text: str) -> Any:
    try:
        value = yaml.safe_load(text)
    except yaml.YAMLError:
        return text
    if isinstance(value, dict):
        return {key: _parsed(item) if isinstance(item, str) else item for key, item in value.items()}
    if isinstance(value, str) and re.fullmatch(r"[-+]?[\d.]+e[-+]?\d+", value, re.I):
        return float(value)  # YAML reads 1e-8 as text
    return value


def _require_schedule(settings: dict[str, Any]) -> None:
    if settings.keys() & {"lr_scheduler_type", "lr_scheduler_kwargs"}:
        learning_rate_factor(EXPERT_DEFAULTS | settings, 1.0, warmup_steps=1, steps=2)


def learning_rate_factor(settings: dict[str, Any], peak: float, warmup_steps: int, steps: int) -> Any:
    """transformers' schedule, as a function from a step, counted from 0, to the share of the peak."""
    import torch
    from transformers import SchedulerType, get_scheduler

    name, options = settings["lr_scheduler_type"], settings["lr_scheduler_kwargs"]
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
        raise UserError(f"The schedule {name} follows a metric, and labkit's depend on the step alone.")
    return schedule.lr_lambdas[0]


def _require_adapter_for(settings: dict[str, Any], method: str) -> None:
    if settings and method == "full":
        raise UserError(f"{min(settings)} is a setting of an adapter, and --variant full has none.")
    if _CHANGES_THE_BASE.fullmatch(str(settings.get("init_lora_weights"))):
        raise UserError("That init_lora_weights changes the base model, and a run saves only its adapter.")
    if method == "moe-lora" and (clash := settings.keys() & {"rank_pattern", "alpha_pattern"}):
        raise UserError(f"labkit sets {min(clash)} itself under moe-lora, for the experts: use --lora-rank.")
