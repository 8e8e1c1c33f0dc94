"""Check a DeepSpeed file against Hugging Face's Trainer: the values that both set, the optimizer and the scheduler."""

from __future__ import annotations

import inspect
from typing import Any

from labkit.configs.reading import Report, brief, lookup
from labkit.errors import did_you_mean

RAISES = "DeepSpeed fails as it starts."
# The Trainer fills in "auto" under these keys, and refuses any value but its own. Each maps to the run's option.
_SHARED = {
    "train_micro_batch_size_per_gpu": "batch",
    "gradient_accumulation_steps": "grad_accum",
    "gradient_clipping": "max_grad_norm",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
    "scheduler.params.warmup_max_lr": "learning_rate",
    "scheduler.params.warmup_num_steps": "warmup_steps",
    "scheduler.params.total_num_steps": "max_steps",
}
_FILLED_IN = {*_SHARED, "optimizer.params.betas", "scheduler.params.warmup_min_lr"}


def check_against_run(config: dict[str, Any], report: Report, world_size: int | None, run: dict[str, Any]) -> None:
    """Report each value in the file that differs from the run's. `run` holds the trainer's options that are known."""
    for key, (wanted, source) in _values_of_trainer(world_size, run).items():
        fixed = lookup(config, *key.split("."))
        if fixed is not None and fixed != "auto" and fixed != wanted:
            fix = 'write "auto".'
            if key.endswith(".enabled"):
                fix = 'write "auto", or choose the same --precision.'
            shown = f"{fixed:g}" if isinstance(fixed, float) else str(fixed)[:80]
            report.error(
                key, f"It is fixed at {shown}, and the run has {source}.", "The Trainer refuses to start.", fix
            )
        elif fixed is None and _defaults(config).get(key, wanted) != wanted:
            problem = f"It is missing, so DeepSpeed takes {_defaults(config)[key]}, and the run has {source}."
            report.error(key, problem, "The run fails, or silently differs from its flags.", 'add it as "auto".')

    both_are_adamw = run.get("optimizer") == "adamw" and _is_adam(config)
    overruled = {"optimizer": "optimizer" in run and not both_are_adamw, "scheduler": "lr_scheduler_type" in run}
    for name, flag in (("optimizer", "--optimizer"), ("scheduler", "--lr-scheduler-type")):
        if name in config and overruled[name]:
            problem = f"The file names its own {name}, and so does {flag}."
            report.error(name, problem, "The flag is silently ignored.", "keep one of the two.")


def _is_adam(config: dict[str, Any]) -> bool:
    return str(lookup(config, "optimizer", "type")).lower() in ("adam", "adamw")


def _defaults(config: dict[str, Any]) -> dict[str, Any]:
    """Return the values that DeepSpeed takes for missing keys. The Trainer fills in only the keys that are there."""
    defaults: dict[str, Any] = {"gradient_accumulation_steps": 1, "gradient_clipping": 1.0}
    if _is_adam(config):
        adam = {"betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0.0}
        defaults |= {f"optimizer.params.{name}": value for name, value in adam.items()}
    return defaults


def _values_of_trainer(world_size: int | None, run: dict[str, Any]) -> dict[str, tuple[Any, str]]:
    """Return, for each key, the value that the Trainer demands and the option that it comes from."""
    values = {}
    for key, option in _SHARED.items():
        if option in run:
            wanted = max(1, run[option]) if option == "warmup_steps" else run[option]  # DeepSpeed needs at least one
            values[key] = (wanted, f"--{option.replace('_', '-')} {run[option]}")
    if world_size and "batch" in run and "grad_accum" in run:
        total = world_size * run["batch"] * run["grad_accum"]
        values["train_batch_size"] = (total, f"{world_size} ranks x {run['batch']} x {run['grad_accum']} = {total}")
    if "adam_beta1" in run or "adam_beta2" in run:
        betas = [run.get("adam_beta1", 0.9), run.get("adam_beta2", 0.999)]
        values["optimizer.params.betas"] = (betas, f"the betas {betas}")
    if "precision" in run:
        source = f"--precision {run['precision']}"
        values["bf16.enabled"] = (run["precision"] in ("mixed", "bf16"), source)
        values["fp16.enabled"] = (run["precision"] == "fp16", source)
    return values


def check_optimizer_and_scheduler(config: dict[str, Any], report: Report) -> None:
    """Check each section's `params` against the signature of the class that DeepSpeed passes them to."""
    for name, classes in (("optimizer", _optimizers), ("scheduler", _schedulers)):
        if name not in config:
            continue
        section = config[name]
        kind = lookup(section, "type")
        params = lookup(section, "params") or {}
        if not isinstance(kind, str) or not isinstance(params, dict):
            report.error(name, "It needs a type, and a section of params.", RAISES, "add them, or delete it.")
            continue
        for key in section.keys() - {"type", "params", "legacy_fusion"}:
            report.error(f"{name}.{key}", "It is outside params.", "It is silently ignored.", "move it there.")
        known = classes(params)
        if name == "optimizer" and kind.lower() in known:
            kind = kind.lower()  # DeepSpeed's own may be in any case, and PyTorch's may not
        if kind not in known:
            fix = f"name one of DeepSpeed's or PyTorch's{did_you_mean(kind, known)}."
            report.error(f"{name}.type", f"DeepSpeed has no {name} {brief(kind)}.", RAISES, fix)
        elif known[kind] is not None:
            _check_params(name, kind, params, known[kind], report)


def _optimizers(params: dict[str, Any]) -> dict[str, Any]:
    """Return the class for each type of optimizer, or None where DeepSpeed chooses among several classes."""
    import torch
    from deepspeed.ops.adam import FusedAdam
    from deepspeed.ops.lamb import FusedLamb
    from deepspeed.ops.lion import FusedLion
    from deepspeed.runtime.config import DEEPSPEED_OPTIMIZERS

    adam = torch.optim.AdamW if params.get("torch_adam") else FusedAdam
    own = {"adam": adam, "adamw": adam, "adagrad": torch.optim.Adagrad, "lamb": FusedLamb, "lion": FusedLion}
    return _subclasses(torch.optim, torch.optim.Optimizer) | dict.fromkeys(DEEPSPEED_OPTIMIZERS) | own


def _schedulers(_: dict[str, Any]) -> dict[str, Any]:
    from deepspeed.runtime import lr_schedules
    from torch.optim import lr_scheduler

    own = {name: getattr(lr_schedules, name) for name in lr_schedules.VALID_LR_SCHEDULES}
    return _subclasses(lr_scheduler, lr_scheduler.LRScheduler) | own


def _subclasses(module: Any, base: type) -> dict[str, Any]:
    return {name: found for name, found in vars(module).items() if isinstance(found, type) and issubclass(found, base)}


def _check_params(name: str, kind: str, params: dict[str, Any], made_by: type, report: Report) -> None:
    _, *arguments = inspect.signature(made_by).parameters.values()  # the first is the weights, or the optimizer
    defaults = {argument.name: argument.default for argument in arguments}
    if kind in ("adam", "adamw"):  # these choose among DeepSpeed's Adams, or belong to the one for offload
        defaults |= {"torch_adam": False, "adam_w_mode": True, "fp32_optimizer_states": True}

    for key, value in params.items():
        path = f"{name}.params.{key}"
        if key not in defaults:
            fix = f"rename or delete it{did_you_mean(key, defaults)}; it takes {', '.join(defaults)}."
            report.error(path, f"{kind} has no such parameter.", RAISES, fix)
        elif value == "auto":
            if path not in _FILLED_IN:
                report.error(path, 'Nothing fills in this "auto".', RAISES, "write its value.")
        elif isinstance(value, str) and not isinstance(defaults[key], str):
            report.error(path, f"{brief(value)} is text.", RAISES, "write it without quotes.")
    for key, default in defaults.items():
        if default is inspect.Parameter.empty and key not in params:
            report.error(f"{name}.params.{key}", f"{kind} needs it, and it is missing.", RAISES, "add it.")
    if name == "optimizer" and "lr" not in params:
        consequence = "The optimizer silently uses its own default, and not the run's rate."
        report.warning("optimizer.params.lr", "It is missing.", consequence, 'add it as "auto".')
