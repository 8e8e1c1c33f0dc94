"""How a launched rank begins. Bad input should not wait, so the large libraries are imported as late as they can be."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator
from pathlib import Path

from labkit import machine, noise
from labkit.errors import UserError, did_you_mean
from labkit.finetune.training import folders, identity, inputs, preflight, settings
from labkit.finetune.training.config import RunConfig
from labkit.finetune.training.conventions import Conventions
from labkit.layout import Layout
from labkit.ranks import launcher


def train(config: RunConfig) -> None:
    if config.layout == Layout() and not launcher.flag("ACCELERATE_USE_FSDP"):
        launcher.run_as_plain_process()
    if config.experts is None:
        launcher.keep_to_one_card()
    config = config.but(hub_kernels=machine.choose_hub_kernels(wanted=config.hub_kernels))
    if config.settings:
        with heavy_imports():  # only the libraries know their settings
            config = settings.resolve(config)
    _require_loggers(config.report_to)
    if config.resume is not None and (finished := folders.finished_run(config.output_dir, config.resume)):
        _require_same_as_finished(finished, config)
        launcher.print_on_main(f"{finished} has finished already, so there is nothing to resume.")
        return
    preflight.require_possible(config)
    preflight.require_deepspeed_agrees(config, config.max_steps)
    conventions = Conventions.of(folders.seal_to_resume(config.output_dir, config.resume))
    sets = inputs.read(config, conventions) if launcher.local_rank() == 0 else {}
    claimed = folders.claim(config.output_dir, config.resume) if launcher.is_main_process() else None

    launcher.print_on_main("Loading the libraries and the model ...")
    with heavy_imports():
        from labkit.finetune.training import run

        make_loop: type[run.Loop]
        if config.experts is None:
            from labkit.finetune.training.trl_loop import TrlLoop

            make_loop = TrlLoop
        else:
            from labkit.finetune.training.expert_loop import ExpertLoop

            make_loop = ExpertLoop
    noise.quieten_hugging_face()
    resolved = make_loop.resolve(config)
    preflight.require_possible(resolved, machine.capability())  # again, now that the card and the precision are known
    preflight.check_launch_files(resolved, asked_for_checkpointing=bool(config.checkpointing))
    preflight.require_deepspeed_agrees(resolved, config.max_steps)
    preflight.warn_if_too_large(resolved)
    run.execute(make_loop, resolved, sets, claimed)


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
        data = inputs.read(config.but(eval_dataset=None), Conventions.of(report["data"]))["train"]
        if data.sha256 != report["data"]["sha256"]:
            raise UserError(
                f"{folder} holds a finished run on other data than {config.dataset}: choose another --output-dir."
            )


@contextlib.contextmanager
def heavy_imports() -> Iterator[None]:
    launcher.stay_on_this_machine()
    noise.hush(in_our_trainer=True)
    gc.disable()  # collecting during these imports costs over a second and frees nothing
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
