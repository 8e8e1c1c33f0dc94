"""How a launched rank begins. Bad input should not wait, so the large libraries are imported as late as they can be."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from labkit import machine, noise, planner, processes
from labkit.configs import doctor, reading
from labkit.data import conversations
from labkit.errors import UserError
from labkit.ranks import launcher
from labkit.training import folders
from labkit.training.config import RunConfig


def train(config: RunConfig) -> None:
    if config.resume is not None and (finished := folders.finished_run(config.output_dir, config.resume)):
        launcher.print_on_main(f"{finished} has finished already, so there is nothing to resume.")
        return
    data = conversations.load(
        config.dataset, max_examples=config.max_examples, split=config.split, columns=config.columns
    )
    claimed = folders.claim(config.output_dir, config.resume) if launcher.is_main_process() else None

    if config.experts is None:
        launcher.keep_to_one_card()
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
    run.execute(make_loop, config, data, claimed)


@contextlib.contextmanager
def heavy_imports() -> Iterator[None]:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        processes.die_with_parent()  # torchrun gives each rank a session of its own, which would outlive it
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
