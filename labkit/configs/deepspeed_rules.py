"""What can be wrong in a DeepSpeed JSON file. The sections are validated by the installed DeepSpeed's own models."""

from __future__ import annotations

import difflib
import functools
import importlib.util
import logging
import re
import typing
from pathlib import Path
from typing import Any

from labkit.configs.findings import Report, brief
from labkit.errors import did_you_mean

_RAISES = "DeepSpeed fails as it starts."
_BATCH = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
# Where accelerate or the Trainer replaces "auto" with a value.
_FILLED_IN = re.compile(
    r"enabled|stage|device|nvme_path|reduce_bucket_size|stage3_(prefetch_bucket_size|param_persistence_threshold|gather_16bit_weights_on_model_save)"
)


@functools.cache
def _models() -> dict[str, Any]:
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
    """DeepSpeed has no schema for these. Each is a string in one of its config or constants modules."""
    import deepspeed

    sources = (
        path
        for pattern in ("**/constants.py", "**/config.py")
        for path in Path(deepspeed.__file__).parent.glob(pattern)
    )
    return {
        key
        for path in sources
        for key in re.findall(r"""["']([a-z][a-z0-9_]{2,})["']""", path.read_text(encoding="utf-8"))
    }


def part(config: Any, *path: str) -> Any:
    for key in path:
        config = config.get(key) if isinstance(config, dict) else None
    return config


def stage_of(config: dict[str, Any]) -> int:
    stage = str(part(config, "zero_optimization", "stage"))
    return int(stage) if stage in ("1", "2", "3") else 2 * (stage == "auto")


def check(config: dict[str, Any], report: Report, processes: int | None) -> None:
    if importlib.util.find_spec("deepspeed"):
        _schema(config, report)
    else:
        report.warning(
            "(all)", "DeepSpeed is not installed.", "Keys and types are not checked.", "install it, on Linux."
        )
    _batch(config, report, processes)
    if part(config, "fp16", "enabled") is True and True in (
        part(config, "bf16", "enabled"),
        part(config, "bfloat16", "enabled"),
    ):
        report.error(
            "fp16.enabled", "fp16 and bf16 are both on.", _RAISES, "turn fp16 off, unless your cards lack bf16."
        )
    if "activation_checkpointing" in config:
        report.warning(
            "activation_checkpointing",
            "Hugging Face models do not use DeepSpeed's checkpointing.",
            "Beside the trainer's own it does nothing.",
            "delete it.",
        )
    zero, stage = config.get("zero_optimization"), stage_of(config)
    if not isinstance(zero, dict):
        report.error(
            "zero_optimization", "The section is missing.", "accelerate refuses the file.", "add it, with a stage."
        )
        return
    for key, least in (("offload_param", 3), ("offload_optimizer", 1)):
        if part(zero, key, "device") in ("cpu", "nvme") and stage < least:
            report.error(
                f"zero_optimization.{key}",
                f"It needs stage {least} or more, and this is stage {stage}.",
                "Nothing is offloaded.",
                "raise the stage, or delete it.",
            )
        elif part(zero, key, "device") == "nvme" and not part(zero, key, "nvme_path"):
            report.error(f"zero_optimization.{key}.nvme_path", "It is missing.", _RAISES, "name a folder on the drive.")
    if stage == 3 and not any(value for key, value in zero.items() if key.endswith("weights_on_model_save")):
        key = "zero_optimization.stage3_gather_16bit_weights_on_model_save"
        report.error(
            key,
            "It is off.",
            "Trainer.save_model writes no weights that from_pretrained can load.",
            "set it to true.",
            stops_labkit=False,
        )


def _without_auto(values: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in values.items() if not (value == "auto" and _FILLED_IN.fullmatch(key))}
    return {key: _without_auto(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _schema(config: dict[str, Any], report: Report) -> None:
    import pydantic

    usual = [
        *_BATCH,
        *_models(),
        "gradient_clipping",
        "optimizer",
        "scheduler",
        "steps_per_print",
        "wall_clock_breakdown",
    ]
    for key, value in config.items():
        if key in _models() and isinstance(value, dict):
            try:
                logging.disable(logging.WARNING)  # it logs deprecations to standard output
                _models()[key].model_validate(_without_auto(value))
            except pydantic.ValidationError as error:
                for problem in error.errors():
                    _invalid(key, problem, report)
            except (AssertionError, ValueError) as error:
                report.error(key, f"{error}.", _RAISES, "change it as the message says.")
            finally:
                logging.disable(logging.NOTSET)
        elif key in _models():
            report.error(
                key,
                f"It must be a section, not {brief(value)}.",
                _RAISES,
                'write it as {"enabled": true}.' if "16" in key else 'write it as {"stage": 2}.',
            )
        elif key in _names(_models()["zero_optimization"]) and key != "elastic_checkpoint":
            report.error(
                key,
                "It is outside its section.",
                "DeepSpeed ignores it without a word.",
                "move it into zero_optimization.",
            )
        elif key not in _top_level_keys() and not key.startswith("_"):
            near = difflib.get_close_matches(key, usual, 1, 0.7) or difflib.get_close_matches(
                key, _top_level_keys(), 1, 0.85
            )
            fix = f"rename it (did you mean {near[0]}?)." if near else "delete it."
            (report.error if near else report.warning)(
                key, "DeepSpeed has no such key.", "It is ignored without a word.", fix
            )
    if (clip := config.get("gradient_clipping", "auto")) != "auto" and (type(clip) not in (int, float) or clip < 0):
        report.error(
            "gradient_clipping",
            f"{brief(clip)} is not a norm.",
            "The run fails, or is not clipped.",
            'write a number, or "auto".',
        )


def _names(model: Any) -> list[str]:
    return [field.alias or name for name, field in model.model_fields.items()]


def _invalid(section: str, problem: Any, report: Report) -> None:
    path, model = ".".join([section, *map(str, problem["loc"])]), _models()[section]
    if problem["type"] != "extra_forbidden":
        report.error(path, f"{brief(problem['input'])} is refused: {problem['msg']}.", _RAISES, "change the value.")
        return
    for key in problem["loc"][:-1]:
        model = (
            typing.get_args(model.model_fields[key].annotation)[0]
            if typing.get_args(model.model_fields[key].annotation)
            else model.model_fields[key].annotation
        )
    report.error(
        path,
        "DeepSpeed has no such key.",
        _RAISES,
        f"rename or delete it{did_you_mean(str(problem['loc'][-1]), _names(model))}.",
    )


def _batch(config: dict[str, Any], report: Report, processes: int | None) -> None:
    sizes = {key: config[key] for key in _BATCH if config.get(key, "auto") != "auto"}
    for key, value in sizes.items():
        if type(value) is not int or value < 1:
            report.error(key, f"{brief(value)} is not a positive whole number.", _RAISES, 'write one, or "auto".')
            return
    if not sizes.keys() & _BATCH[:2] and not config.keys() & _BATCH[:2]:
        report.warning(
            _BATCH[1],
            "No batch size is given.",
            "Only a trainer that supplies one can use this file.",
            'add it as "auto".',
        )
    if (total := sizes.get(_BATCH[0])) is None:
        return
    known = sizes.get(_BATCH[1], 1) * sizes.get(_BATCH[2], 1) * (processes or 1)
    if total % known or (len(sizes) == 3 and processes and total != known):
        factors = f"{sizes.get(_BATCH[1], 'the micro-batch')} x {sizes.get(_BATCH[2], 'the accumulation')} x {processes or 'a whole number of'} GPUs"
        report.error(
            _BATCH[0],
            f"{total} is not {factors}.",
            _RAISES,
            'make it GPUs x micro-batch x accumulation, or write "auto".',
        )
