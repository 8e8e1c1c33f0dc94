"""How a launched rank begins. Bad input should not wait, so the large libraries are imported as late as they can be."""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from labkit import machine, noise, planner
from labkit.configs import doctor, reading
from labkit.errors import UserError, did_you_mean
from labkit.ranks import launcher
from labkit.training import folders, format_v1, identity, inputs, settings
from labkit.training.config import RunConfig


def train(config: RunConfig) -> None:
    if config.experts is None:
        launcher.keep_to_one_card()
    if config.settings:
        with heavy_imports():  # only the libraries know their settings
            config = settings.resolve(config)
    _require_loggers(config.report_to)
    if config.resume is not None and (finished := folders.finished_run(config.output_dir, config.resume)):
        _require_same_as_finished(finished, config)
        launcher.print_on_main(f"{finished} has finished already, so there is nothing to resume.")
        return
    masks = format_v1.masks_of(folders.seal_to_resume(config.output_dir, config.resume))
    sets = inputs.read(config, masks) if launcher.local_rank() == 0 else {}
    claimed = folders.claim(config.output_dir, config.resume) if launcher.is_main_process() else None

    launcher.print_on_main("Loading the libraries and the model ...")
    with heavy_imports():
        from labkit.training import run

        make_loop: type[run.Loop]
        if config.experts is None:
            from labkit.training.trl_loop import TrlLoop

            make_loop = TrlLoop
        else:
            from labkit.training.expert_loop import ExpertLoop

            make_loop = ExpertLoop
    noise.quieten_hugging_face()
    check_launch_config(config)
    run.execute(make_loop, config, sets, claimed)


def _require_loggers(names: tuple[str, ...]) -> None:
    """The Trainer would find out only once the model has loaded."""
    if set(names) <= {"none"}:
        return
    with heavy_imports():
        from transformers.integrations import INTEGRATION_TO_CALLBACK, get_available_reporting_integrations

    for name in names:
        if name in ("none", "all") and len(names) == 1:
            continue
        if name not in INTEGRATION_TO_CALLBACK:
            known = sorted(INTEGRATION_TO_CALLBACK)
            raise UserError(f"--report-to {name} is unknown{did_you_mean(name, known)}; there are {', '.join(known)}.")
        if name not in get_available_reporting_integrations():
            raise UserError(f"--report-to {name} needs a package that is not installed: try `pip install {name}`.")


def _require_same_as_finished(folder: Path, config: RunConfig) -> None:
    report = folders.read_report(folder)
    identity.require_nothing_new(folder, report, config)
    if config.dataset and launcher.is_main_process():
        data = inputs.read(config.but(eval_dataset=None), format_v1.masks_of(report["data"]))["train"]
        if data.sha256 != report["data"]["sha256"]:
            raise UserError(
                f"{folder} holds a finished run on other data than {config.dataset}: choose another --output-dir."
            )


@contextlib.contextmanager
def heavy_imports() -> Iterator[None]:
    launcher.stay_on_this_machine()
    noise.hush()
    gc.disable()  # collecting during these imports costs over a second and frees nothing
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def check_launch_config(config: RunConfig) -> None:
    """Run the doctor on the file that launched us, and refuse a run that would fail or mislead."""
    flags = launcher.accelerate_options()
    path = Path(flags.get("config_file", ""))
    if not path.is_file():
        return
    findings = doctor.examine(
        path, model=_plannable(config.model), checkpointing=bool(config.checkpointing), **_plan_options(config)
    )
    for finding in findings:
        overridden = finding.key.rpartition(".")[2] in flags  # the launcher's command line outranks the file
        if finding.level != "error" or overridden:
            continue
        if finding.stops_labkit:
            raise UserError(str(finding))
        if finding.key == "(memory)" and launcher.is_main_process():  # an estimate must not stop a run that may fit
            print(f"Warning: {finding.problem} To fit, {finding.fix}", file=sys.stderr, flush=True)

    in_file, _ = reading.read(path)
    asked = flags.get("num_processes") or in_file.get("num_processes")
    if asked and int(asked) != config.layout.world_size:
        raise UserError(f"{path} asks for {asked} processes, and {config.layout.world_size} started.")


def _plannable(model: str) -> str | None:
    try:
        planner.load_shape(model)
    except UserError:
        return None  # loading it will give the better message
    return model


def _plan_options(config: RunConfig) -> dict[str, Any]:
    """What the doctor needs to say whether the run fits this card. No config file tells it the expert loop's layout."""
    import torch

    if not torch.cuda.is_available() or config.experts is not None:
        return {}
    return {
        "gpu": machine.card_size(),
        "method": config.method,
        "batch": config.batch,
        "seq_len": config.seq_len,
        "lora_rank": config.lora_rank,
    }
