"""The start of a launched rank. It checks the input first, and imports the large libraries as late as it can."""

from __future__ import annotations

import contextlib
import gc
import pkgutil
from collections.abc import Iterator
from pathlib import Path

from labkit import machine, noise
from labkit.errors import UserError
from labkit.finetune.training import folders, identity, inputs, preflight
from labkit.finetune.training.checkpoints import Opener
from labkit.finetune.training.config import RunConfig
from labkit.finetune.training.preparation import STANDARD
from labkit.layout import Layout
from labkit.ranks import launcher


def train(config: RunConfig, opener: Opener) -> None:
    """Carry out a whole run. Every rank calls this."""
    if config.layout == Layout() and not launcher.flag("ACCELERATE_USE_FSDP"):
        launcher.run_as_plain_process()
    if config.uses_one_card_per_process:
        launcher.keep_to_one_card()
    config = config.but(hub_kernels=machine.choose_hub_kernels(wanted=config.hub_kernels))
    with heavy_imports():  # only the libraries know their own settings, so a run that has some imports them here
        config = config.checked()
    if config.resume is not None and (finished := folders.finished_run(config.output_dir, config.resume)):
        _require_same_as_finished(finished, config, opener)
        launcher.print_on_main(f"{finished} has finished already, so there is nothing to resume.")
        return
    preflight.require_possible(config)
    preflight.require_deepspeed_agrees(config, config.max_steps)

    seal = folders.seal_to_resume(config.output_dir, config.resume, opener)
    preparation = opener.preparation(seal["preparation"]) if seal else STANDARD
    sets = inputs.read(config, preparation) if launcher.local_rank() == 0 else {}
    if launcher.is_main_process():
        with folders.claim(config.output_dir, config.resume, opener) as claimed:
            _run_loop(config, sets, claimed, opener)
    else:
        _run_loop(config, sets, None, opener)


def _run_loop(config: RunConfig, sets: inputs.Sets, claimed: folders.Claim | None, opener: Opener) -> None:
    launcher.print_on_main("Loading the libraries and the model ...")
    with heavy_imports():
        from labkit.finetune.training import loop

        make_loop = pkgutil.resolve_name(config.loop)
    noise.quieten_hugging_face()
    resolved = make_loop.resolve(config)
    preflight.require_possible(resolved, machine.capability())  # again, now that the card and the precision are known
    preflight.check_launch_files(resolved, asked_for_checkpointing=bool(config.checkpointing))
    preflight.require_deepspeed_agrees(resolved, config.max_steps)
    preflight.warn_if_too_large(resolved)
    loop.execute(make_loop, resolved, sets, claimed, opener)


def _require_same_as_finished(folder: Path, config: RunConfig, opener: Opener) -> None:
    report = opener.report(folders.read_report(folder))
    identity.require_nothing_new(folder, report, config)
    if config.dataset and launcher.is_main_process():
        preparation = opener.preparation(report["data"]["preparation"])
        if inputs.read_training_set(config, preparation).sha256 != report["data"]["sha256"]:
            raise UserError(
                f"{folder} holds a finished run on other data than {config.dataset}: choose another --output-dir."
            )


@contextlib.contextmanager
def heavy_imports() -> Iterator[None]:
    """Import the large libraries inside this block, which makes that quieter and faster."""
    launcher.stay_on_this_machine()
    noise.hush(in_our_trainer=True)
    gc.disable()  # collecting garbage during these imports costs over a second and frees nothing
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
