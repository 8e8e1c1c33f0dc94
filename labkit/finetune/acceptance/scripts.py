"""The part `scripts`: each lab's own training script must train the same model on the cards as on the CPU.

A lab lists its scripts in `on_gpu.py`. Only the course's repository has that file and the answers.
"""

from __future__ import annotations

import shlex
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from labkit import labs
from labkit.finetune.acceptance.checks import Check, Finding, Measure, Skipped
from labkit.finetune.acceptance.rig import Rig, require
from labkit.finetune.models import tiny

LOSS_TOLERANCE = 0.1  # the difference between the two trained models' losses, as a share of what the CPU's has gained


@dataclass(frozen=True)
class Script:
    """How to launch a script. It also gets --model, --data and --out."""

    name: str
    flags: str
    model: str = "tiny"
    data: str = "tokens.pt"  # one of the files that `tiny.save_task` writes
    strategy: str | None = None  # the config for `accelerate launch`. Without one, torchrun launches the script
    needs: tuple[str, ...] = ()  # optional libraries
    needs_bf16: bool = False
    least_cards: int = 1
    # A task other than the built-in one has a function that writes model/, the data and tokens.pt into a folder.
    save_task: Callable[[Path], None] | None = None
    tolerance: float = LOSS_TOLERANCE


def checks(rig: Rig) -> list[Check]:
    ranks = min(rig.cards, 2)
    found = []
    for lab in labs.everything().values():
        if (lab.folder / "on_gpu.py").exists():
            for script in lab.module("on_gpu").scripts(ranks):
                name = f"lab {lab.number}, {script.name}" + (f", {script.strategy}" if script.strategy else "")
                found.append(Check(name, partial(_compare, rig, lab, script, ranks)))
    return found or [Check("the labs' scripts", _not_in_a_clone)]


def _not_in_a_clone() -> Finding:
    raise Skipped("they are answers, which only the course's repository has")


def text_of(lab: labs.Lab, script: Script) -> str:
    """Return the cell of the lab's source that writes the script. A machine for this run may have no jupytext."""
    _, _, rest = lab.source.read_text(encoding="utf-8").partition(f"# %%writefile {script.name}\n")
    return rest.partition("\n# %%")[0]


def _compare(rig: Rig, lab: labs.Lab, script: Script, ranks: int) -> Finding:
    rig.require_cards(script.least_cards)
    for library in script.needs:
        require(library)
    if script.needs_bf16 and not rig.has_bf16:
        raise Skipped("this card has no bf16")
    task = rig.folder / (f"task-{lab.number}" if script.save_task else script.model)
    save_task = script.save_task or partial(tiny.save_task, name=script.model)
    rig.once(task, partial(rig.call, save_task, task, on_cpu=True))
    on_cards = _train(rig, lab, script, ranks, task, on_cpu=False)
    on_cpu = _train(rig, lab, script, ranks, task, on_cpu=True)

    before, wanted, loss = rig.call(_losses, task, [task / "model", on_cpu, on_cards], on_cpu=True)
    if not wanted < before:
        raise RuntimeError("The script has learned nothing on the CPU, so there is nothing to compare with.")
    measure = Measure("loss", abs(loss - wanted) / (before - wanted), script.tolerance)
    return Finding([measure], {"loss_before": before, "loss_on_cpu": wanted, "loss": loss})


def _train(rig: Rig, lab: labs.Lab, script: Script, ranks: int, task: Path, *, on_cpu: bool) -> Path:
    """Launch the script, and return the folder in which it has saved its model or its adapter."""
    folder = rig.new_folder()
    (folder / script.name).write_text(text_of(lab, script), encoding="utf-8")
    words = [script.name, "--model", task / "model", "--data", task / script.data, "--out", "out"]
    words += shlex.split(script.flags)
    if script.strategy:
        config = rig.config(folder, script.strategy, ranks, on_cpu=on_cpu)
        launch = ["launch", "--config_file", config, "--fsdp_state_dict_type", "FULL_STATE_DICT"]
        rig.run("accelerate", [*launch, *words], folder, on_cpu=on_cpu)
    else:
        rig.run("torchrun", ["--nproc-per-node", ranks, "--rdzv-backend", "loopback", *words], folder, on_cpu=on_cpu)
    final = folder / "out/final"
    return final if final.exists() else folder / "out"


@torch.no_grad()
def _losses(task: Path, folders: list[Path]) -> list[float]:
    """Return each saved model's loss on the task. For an adapter, transformers loads the base too."""
    from transformers import AutoModelForCausalLM

    rows = {name: column[:128] for name, column in torch.load(task / "tokens.pt").items()}
    models = [AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32) for folder in folders]
    return [model(**rows).loss.item() for model in models]
