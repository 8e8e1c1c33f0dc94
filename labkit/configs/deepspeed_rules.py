"""Find what is wrong in a DeepSpeed JSON file. The installed DeepSpeed's own models validate its sections."""

from __future__ import annotations

import difflib
import functools
import logging
import math
import re
import typing
from pathlib import Path
from typing import Any

from labkit import machine
from labkit.configs import deepspeed_trainer
from labkit.configs.deepspeed_trainer import RAISES
from labkit.configs.reading import Report, brief, lookup, zero_stage
from labkit.errors import did_you_mean

_GLOBAL_BATCH = "train_batch_size"
_MICRO_BATCH = "train_micro_batch_size_per_gpu"
_ACCUMULATION = "gradient_accumulation_steps"
_BATCH = (_GLOBAL_BATCH, _MICRO_BATCH, _ACCUMULATION)
_SET_BY_TRAINER = (*_BATCH, "gradient_clipping", "optimizer", "scheduler")
# The keys under which accelerate or the Trainer replaces "auto" with a value.
_FILLED_IN = re.compile(
    r"enabled|stage|device|nvme_path|reduce_bucket_size|stage3_(prefetch_bucket_size|param_persistence_threshold|gather_16bit_weights_on_model_save)"
)


@functools.cache
def _models() -> dict[str, Any]:
    """Private API: DeepSpeed validates each section with a pydantic model, and offers no way to ask it."""
    from deepspeed.runtime.precision_config import DeepSpeedBF16Config, DeepSpeedFP16Config
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    return {
        "zero_optimization": DeepSpeedZeroConfig,
        "bf16": DeepSpeedBF16Config,
        "bfloat16": DeepSpeedBF16Config,
        "fp16": DeepSpeedFP16Config,
    }


@functools.cache
def _top_level_keys() -> set[str]:
    """Private API: DeepSpeed has no schema for these. Each is a string in one of its config or constants modules."""
    import deepspeed

    package = Path(deepspeed.__file__).parent
    keys = set()
    for path in [*package.rglob("constants.py"), *package.rglob("config.py")]:
        keys.update(re.findall(r"""["']([a-z][a-z0-9_]{2,})["']""", path.read_text(encoding="utf-8")))
    return keys


def check(config: dict[str, Any], report: Report, world_size: int | None) -> None:
    if machine.is_installed("deepspeed"):
        _check_schema(config, report)
        deepspeed_trainer.check_optimizer_and_scheduler(config, report)
    else:
        report.warning(
            "(all)",
            "DeepSpeed is not installed.",
            "Keys and types are not checked.",
            "install it, on Linux.",
            kind="file",
        )
    _check_batch(config, report, world_size)
    for name, section in config.items():
        if name not in _SET_BY_TRAINER:
            _check_autos(name, section, report)
    bf16_is_on = any(lookup(config, key, "enabled") is True for key in ("bf16", "bfloat16"))
    if bf16_is_on and lookup(config, "fp16", "enabled") is True:
        report.error(
            "fp16.enabled", "fp16 and bf16 are both on.", RAISES, "turn fp16 off, unless your cards lack bf16."
        )
    if "activation_checkpointing" in config:
        report.warning(
            "activation_checkpointing",
            "Hugging Face models do not use DeepSpeed's checkpointing.",
            "The section has no effect.",
            "delete it.",
        )
    _check_zero(config, report)


def _check_zero(config: dict[str, Any], report: Report) -> None:
    zero = config.get("zero_optimization")
    stage = zero_stage(config)
    if not isinstance(zero, dict):
        report.error(
            "zero_optimization", "The section is missing.", "accelerate refuses the file.", "add it, with a stage."
        )
        return
    for key, least in (("offload_param", 3), ("offload_optimizer", 1)):
        if lookup(zero, key, "device") in ("cpu", "nvme") and stage < least:
            report.error(
                f"zero_optimization.{key}",
                f"It needs stage {least} or more, and this is stage {stage}.",
                "Nothing is offloaded.",
                "raise the stage, or delete it.",
            )
        elif lookup(zero, key, "device") == "nvme" and not lookup(zero, key, "nvme_path"):
            report.error(f"zero_optimization.{key}.nvme_path", "It is missing.", RAISES, "name a folder on the drive.")
    _check_partial_offload(config, report)
    if stage == 3 and not any(value for key, value in zero.items() if key.endswith("weights_on_model_save")):
        key = "zero_optimization.stage3_gather_16bit_weights_on_model_save"
        report.error(
            key,
            "It is off.",
            "Trainer.save_model writes no weights that from_pretrained can load.",
            "set it to true.",
            stops_labkit=False,
        )


def _check_partial_offload(config: dict[str, Any], report: Report) -> None:
    """Check an offload ratio below 1. DeepSpeed then updates some weights on the card, and the rest with its CPU Adam."""
    offload = lookup(config, "zero_optimization", "offload_optimizer")
    ratio, device = lookup(offload, "ratio"), lookup(offload, "device")
    if not isinstance(ratio, int | float) or ratio >= 1:
        return
    key = "zero_optimization.offload_optimizer.ratio"
    if device == "nvme":
        report.error(key, "A ratio below 1 needs device: cpu, and not nvme.", RAISES, "use device: cpu, or delete it.")
    elif device == "cpu" and config.get("zero_force_ds_cpu_optimizer") is False and "optimizer" not in config:
        report.error(
            key,
            "A ratio below 1 needs DeepSpeed's own Adam, and zero_force_ds_cpu_optimizer keeps the trainer's.",
            RAISES,
            "delete one of the two.",
        )


def _check_autos(path: str, value: Any, report: Report) -> None:
    if isinstance(value, dict):
        for key, inner in value.items():
            _check_autos(f"{path}.{key}", inner, report)
    elif value == "auto" and not _FILLED_IN.fullmatch(path.rpartition(".")[2]):
        report.error(
            path, 'Nothing fills in this "auto".', "accelerate refuses the file.", "write its value, or delete it."
        )


def _without_auto(values: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in values.items() if not (value == "auto" and _FILLED_IN.fullmatch(key))}
    return {key: _without_auto(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _check_schema(config: dict[str, Any], report: Report) -> None:
    for key, value in config.items():
        if key in _models():
            _check_section(key, value, report)
        elif key in _field_names(_models()["zero_optimization"]) and key != "elastic_checkpoint":
            report.error(
                key,
                "It is outside its section.",
                "DeepSpeed silently ignores it.",
                "move it into zero_optimization.",
            )
        elif key not in _top_level_keys() and not key.startswith("_"):
            _report_unknown(key, report)
    clip = config.get("gradient_clipping", "auto")
    if clip != "auto" and (type(clip) not in (int, float) or clip < 0):
        report.error(
            "gradient_clipping",
            f"{brief(clip)} is not a number of at least 0.",
            "The run fails, or is not clipped.",
            'write a number, or "auto".',
        )


def _check_section(key: str, value: Any, report: Report) -> None:
    import pydantic

    if not isinstance(value, dict):
        example = '{"stage": 2}' if key == "zero_optimization" else '{"enabled": true}'
        report.error(key, f"It must be a section, not {brief(value)}.", RAISES, f"write it as {example}.")
        return
    try:
        logging.disable(logging.WARNING)  # it logs deprecations to standard output
        _models()[key].model_validate(_without_auto(value))
    except pydantic.ValidationError as error:
        for problem in error.errors():
            _report_invalid(key, problem, report)
    except (AssertionError, ValueError) as error:
        report.error(key, f"{error}.", RAISES, "change it as the message says.")
    finally:
        logging.disable(logging.NOTSET)


def _report_unknown(key: str, report: Report) -> None:
    """Report an unknown key: as an error if it looks like a misspelt setting, and otherwise as a warning."""
    usual = [*_SET_BY_TRAINER, *_models(), "steps_per_print", "wall_clock_breakdown"]
    near = difflib.get_close_matches(key, usual, n=1, cutoff=0.7)
    near = near or difflib.get_close_matches(key, _top_level_keys(), n=1, cutoff=0.85)
    problem = "DeepSpeed has no such key."
    consequence = "It is silently ignored."
    if near:
        report.error(key, problem, consequence, f"rename it (did you mean {near[0]}?).")
    else:
        report.warning(key, problem, consequence, "delete it.")


def _field_names(model: Any) -> list[str]:
    return [field.alias or name for name, field in model.model_fields.items()]


def _report_invalid(section: str, problem: Any, report: Report) -> None:
    """Report one of pydantic's errors. Its `loc` holds the keys that lead to the value."""
    path = ".".join([section, *map(str, problem["loc"])])
    if problem["type"] != "extra_forbidden":
        report.error(path, f"{brief(problem['input'])} is refused: {problem['msg']}.", RAISES, "change the value.")
        return
    *parents, unknown = problem["loc"]
    model = _models()[section]
    for key in parents:
        annotation = model.model_fields[key].annotation
        optional_of = typing.get_args(annotation)
        model = optional_of[0] if optional_of else annotation
    suggestion = did_you_mean(str(unknown), _field_names(model))
    report.error(path, "DeepSpeed has no such key.", RAISES, f"rename or delete it{suggestion}.")


def _check_batch(config: dict[str, Any], report: Report, world_size: int | None) -> None:
    given = {key: config[key] for key in _BATCH if config.get(key, "auto") != "auto"}
    for key, value in given.items():
        if type(value) is not int or value < 1:
            report.error(key, f"{brief(value)} is not a positive whole number.", RAISES, 'write one, or "auto".')
            return
    if _GLOBAL_BATCH not in config and _MICRO_BATCH not in config:
        report.warning(
            _MICRO_BATCH,
            "No batch size is given.",
            "Only a trainer that supplies one can use this file.",
            'add it as "auto".',
        )
    if _GLOBAL_BATCH not in given:
        return
    # The global batch is the product of three factors. If one is unknown, the others need only divide it.
    factors = [given.get(_MICRO_BATCH), given.get(_ACCUMULATION), world_size]
    product = math.prod(factor or 1 for factor in factors)
    total = given[_GLOBAL_BATCH]
    if total % product or (all(factors) and total != product):
        batch, passes, ranks = factors
        report.error(
            _GLOBAL_BATCH,
            f"{total} is not {batch or 'the micro-batch'} x {passes or 'the accumulation'} x {ranks or 'a whole number of'} GPUs.",
            RAISES,
            'make it GPUs x micro-batch x accumulation, or write "auto".',
        )
