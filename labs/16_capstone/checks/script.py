"""The check of the capstone's script. The cases share its launches, and each case marks one part of them."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from labkit import noise
from labkit.checks.catalogue import exercise
from labkit.checks.compare import Wrong, demand
from labkit.checks.trial import Trial
from labkit.ranks.faults import RankError

from ...common.checks import scripts
from . import axes
from .launch import RANKS, RANKS_IN_A_NODE, Launch, bytes_between_nodes
from .task import OTHER, UNCLIPPED_STEPS, USUAL, Task
from .witness import DIED_LATER, DIED_WRITING

MEMORY_BUDGET, TRAFFIC_BUDGET = 14_000_000, 2_500_000  # bytes: at a rank's peak, and from a rank to the other node
_TOLERANCE = 0.01  # of a parameter's gradient, as a share of its norm
_ADAMW = [0.9, 0.999, 1e-8, 0.01]
_KILLED_AFTER = 2 * USUAL.every


@dataclass
class Run:
    """The launch that runs to its end, without being killed."""

    launch: Launch
    export: torch.Tensor | Exception  # [weights], or why they did not load


def _first_run(trial: Trial) -> Run:
    task = Task()
    with scripts.workspace() as folder:
        launch = Launch.of(trial, task, folder, task.write(folder), counts_memory=True)
        try:
            return Run(launch, _load_export(trial, task, folder / "out" / "final"))
        except Wrong as wrong:
            return Run(launch, launch.error or wrong)


def _with_other_options(trial: Trial) -> tuple[Launch, Launch]:
    """Return a launch with other options, and a second launch in the same folder after the first has ended."""
    if "other" not in trial.shared:
        task = Task(OTHER)
        with scripts.workspace() as folder:
            options = task.write(folder)
            trial.shared["other"] = Launch.of(trial, task, folder, options), Launch.of(trial, task, folder, options)
    return trial.shared["other"]


def _in_both_launches(trial: Trial, run: Run, require: Callable[[Launch], None]) -> None:
    require(run.launch)
    try:
        require(_with_other_options(trial)[0])
    except Wrong as wrong:
        flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in OTHER._asdict().items())
        raise Wrong(f"The first launch is right, but not one with {flags}. Does it use every option? {wrong}") from None


# The gradients


def _gradients(trial: Trial, run: Run) -> None:
    _in_both_launches(trial, run, _require_unclipped_gradients)


def _require_unclipped_gradients(launch: Launch) -> None:
    micro_batch = launch.task.counts.micro_batch
    launch.require_updates(1)
    for own in (own for update in launch.updates for own in update):
        rate, *settings = own["settings"].tolist()
        wanted = launch.task.learning_rate
        demand(math.isclose(rate, wanted), f"The learning rate was {rate:g}, and --lr is {wanted}.")
        demand(settings == _ADAMW, "Use AdamW with its default settings.")
        demand(
            own["most_rows"] <= micro_batch,
            f"A forward pass took {own['most_rows']} rows, and --micro-batch is {micro_batch}. Accumulate.",
        )
    for step in range(1, UNCLIPPED_STEPS + 1):
        _require_gradient(launch, step)


def _clipped(launch: Launch, step: int) -> torch.Tensor:
    """Return one process's gradient after clipping, as its optimizer would get it."""
    gradient = launch.one_process(step).gradient
    return gradient * min(1, launch.task.max_norm / gradient.norm().item())


def _require_gradient(launch: Launch, step: int) -> None:
    """Compare the gradient with one process's on every rank, so that a copy that has drifted is found too."""
    for rank in range(RANKS):
        got, places = launch.held("gradient", step, rank)
        demand(got.isfinite().all(), f"In step {step}, a gradient on rank {rank} holds NaN or infinity.")
        want = _clipped(launch, step)[places]
        masks = {name: (span.start <= places) & (places < span.stop) for name, span in launch.task.spans().items()}
        held = {name: mask for name, mask in masks.items() if mask.any()}
        wrong = [name for name, mask in held.items() if not _is_near(got[mask], want[mask])]
        if wrong:
            first = held[wrong[0]]
            where = f"In step {step}, rank {rank} has the wrong gradient for {len(wrong)} of its {len(held)} parameters"
            cause = _likely_cause(launch, step, got[first], places[first])
            raise Wrong(f"{where}, such as {wrong[0]}. {cause}")


def _is_near(got: torch.Tensor, want: torch.Tensor) -> bool:
    return bool((got - want).norm() <= _TOLERANCE * want.norm())


def _likely_cause(launch: Launch, step: int, got: torch.Tensor, places: torch.Tensor) -> str:
    task, want = launch.task, _clipped(launch, step)[places]

    def is_like(other: torch.Tensor) -> bool:
        return _is_near(got, other * got.norm() / other.norm())

    if is_like(want):
        return (
            f"It is {got.norm() / want.norm():.3g}x one process's. Which reductions sum, and which average? And does "
            "your clipping leave a gradient alone when its norm is under --max-norm?"
        )
    error = f"It is off by {(got - want).norm() / want.norm():.1%}."
    if step > 1 and is_like((launch.one_process(step).gradient + launch.whole("gradient", step - 1))[places]):
        return "The last step's gradient is still in it. Clear it."
    if step > 1:
        return (
            f"{error} The step before was right. Does every rank compute with the weights that the optimizers have just "
            "updated? Does this step take the rows that the brief gives it? Is all of it in fp32?"
        )

    # If it is a weighted sum of the rows' own gradients, the weights show the mistake. They should all be 1.
    each_row = task.gradient_of_each_row[:, places].T  # [values, rows]
    weights = torch.linalg.lstsq(each_row.double(), got.double()[:, None], driver="gelsd").solution[:, 0].float()
    if len(places) > 2 * task.counts.global_batch and _is_near(each_row @ weights, got):
        is_seen = each_row.norm(dim=0) > 0
        if missing := ((weights.abs() < 0.01) & is_seen).nonzero().flatten().tolist():
            return f"It has nothing of the rows {missing}: some ranks or passes never add theirs."
        return (
            f"Its rows count from {weights[is_seen].min():.2g}x to {weights[is_seen].max():.2g}x as much as they "
            "should. Every token of a step must weigh the same."
        )
    return (
        f"{error} Are the labels shifted, and -100 left out? If each rank computes only a part of this gradient, are "
        "the parts summed? Is all of it in fp32?"
    )


def _clipping(trial: Trial, run: Run) -> None:
    launch = run.launch
    step, max_norm = UNCLIPPED_STEPS + 1, launch.task.max_norm
    _require_right_direction(launch)
    first, large = (launch.whole("gradient", number).norm().item() for number in (1, step))
    demand(
        math.isclose(large, _clipped(launch, step).norm(), rel_tol=_TOLERANCE),
        f"Step {step} needs clipping, and with --max-norm {max_norm:g} the optimizer got a gradient of norm {large:.3g}. "
        "The norm is over the whole model, with each weight counted once.",
    )
    demand(first < max_norm * (1 - _TOLERANCE), "Step 1's gradient is scaled to --max-norm, and should be below it.")
    try:
        _require_unclipped_gradients(launch)
    except Wrong:
        return  # that has cost its own mark
    for later in range(step, USUAL.steps + 1):
        _require_gradient(launch, later)


def _require_right_direction(launch: Launch) -> None:
    """Demand a gradient that points roughly the right way.

    Without this, a script that never communicates would meet the budgets. The size is not judged, so that a gradient
    with a wrong scale does not lose every mark.
    """
    for rank in range(RANKS):
        got, places = launch.held("gradient", 1, rank)
        demand(
            torch.cosine_similarity(got, launch.one_process(1).gradient[places], dim=0) > 0.85,
            "This part is marked only when the gradients point roughly in the same direction as one process's.",
        )


# The layout


def _two_axes(trial: Trial, run: Run) -> None:
    _require_right_direction(run.launch)
    axes.require_two(run.launch)


def _memory(trial: Trial, run: Run) -> None:
    launch = run.launch
    _require_right_direction(launch)
    peak, rank = max(
        (int(launch.updates[step - 1][rank]["peak"]), rank) for step in launch.ordinary_steps() for rank in range(RANKS)
    )
    share = len(launch.places[rank]) / len(launch.task.start)
    demand(
        peak <= MEMORY_BUDGET,
        f"Rank {rank} peaks at {peak / 1e6:.1f} MB, and the budget is {MEMORY_BUDGET / 1e6:g}. Its optimizer updates "
        f"{share:.0%} of the weights, and those with their gradients and AdamW's means are "
        f"{16 * len(launch.places[rank]) / 1e6:.1f} MB. Gathered weights, activations, a collective's buffers and AdamW's temporaries count too. The last two grow with the largest tensor.",
    )


def _traffic(trial: Trial, run: Run) -> None:
    launch = run.launch
    _require_right_direction(launch)
    for step in launch.ordinary_steps():
        for rank in range(RANKS):
            crossing = [call for call in launch.calls_in(step, rank) if bytes_between_nodes(call)]
            sent: dict[str, float] = collections.defaultdict(float)
            for call in crossing:
                sent[call.kind] += bytes_between_nodes(call)
            parts = ", ".join(f"{size / 1e6:.2f} MB by {kind}" for kind, size in sent.items())
            demand(
                sum(sent.values()) <= TRAFFIC_BUDGET,
                f"In one step, rank {rank} sends {sum(sent.values()) / 1e6:.2f} MB between the nodes ({parts}), and the "
                f"budget is {TRAFFIC_BUDGET / 1e6:g}. Which axis crosses them, and does it communicate in every micro-batch?",
            )


# What it writes


def _curve(trial: Trial, run: Run) -> None:
    _in_both_launches(trial, run, _require_curve_of_one_process)


def _require_curve_of_one_process(launch: Launch) -> None:
    got, want = launch.curve(), []
    for step in range(1, launch.task.counts.steps + 1):
        loss, gradient = launch.one_process(step)
        want.append({"loss": loss, "grad_norm": gradient.norm().item()})
        if step % launch.task.counts.every == 0:
            want[-1]["val_loss"] = launch.task.validation_loss(launch.whole("after", step))
    _require_curve(got, want, "one process has")


def _require_curve(got: list[dict[str, Any]], want: list[dict[str, Any]], whose: str) -> None:
    meanings = {
        "loss": "It is the mean over all the step's tokens, before the update.",
        "grad_norm": "It is the whole gradient's, before clipping.",
        "val_loss": "It is the mean over all of --val's tokens, each counted once, after the update.",
    }
    for step, (entry, wanted) in enumerate(zip(got, want, strict=True), 1):
        for key in [key for key in meanings if key in wanted]:
            value = entry.get(key)
            demand(type(value) in (int, float), f"In curve.json, step {step} (counted from 1) has no number {key!r}.")
            demand(
                math.isclose(entry[key], wanted[key], rel_tol=2e-3 if key == "grad_norm" else 1e-4),
                f"In step {step}, {key} is {value:.5f}, and {whose} {wanted[key]:.5f}. {meanings[key]}",
            )


def _resume(trial: Trial, run: Run) -> None:
    """Compare a resumed run with the script's own unbroken run, so that a wrong gradient does not fail this case too."""
    whole, task = run.launch, run.launch.task
    _require_right_direction(whole)
    curve, weights = whole.curve(), whole.whole("after", USUAL.steps)
    demand(
        len({str(entry.get("loss")) for entry in curve}) == USUAL.steps, "curve.json must have each step's own loss."
    )
    resumed = _kill_and_resume(trial, task)

    story = f"With --every {USUAL.every}, it was killed while saving after step {_KILLED_AFTER}, and started again."
    if resumed.error and resumed.curve_text is None:
        raise Wrong(
            f"{story} Did it take a half-written checkpoint for a whole one, or one that only some ranks had "
            f"finished?\n{resumed.error}"
        )
    done = USUAL.steps - len(resumed.updates)
    demand(
        done in (USUAL.every, _KILLED_AFTER),
        f"{story} It should go on after step {USUAL.every}, and it went on after step {done}.",
    )
    for rank in range(RANKS):
        got, want = resumed.updates[-1][rank]["after"], whole.updates[-1][rank]["after"]
        way = (weights - task.start).norm().item()
        demand(
            got.shape == want.shape and np.linalg.norm(got - want) <= _TOLERANCE * way,
            f"{story} Rank {rank} ends with other weights than without the kill. A checkpoint needs the weights, "
            "AdamW's state and the place in the data.",
        )
    try:
        _require_curve(resumed.curve(), curve, "the run that was not killed has")
    except Wrong as wrong:
        raise Wrong(f"{story} {wrong}") from None
    _, again = _with_other_options(trial)
    demand(
        len(again.updates) <= OTHER.steps - OTHER.every,
        f"With --steps {OTHER.steps} and --every {OTHER.every}, it was started again after its last checkpoint. It should "
        f"go on after step {OTHER.every}, but it repeated {len(again.updates)} steps.",
    )


def _kill_and_resume(trial: Trial, task: Task) -> Launch:
    """Kill the second node during its save, and launch again. If the second node writes nothing, kill the first."""
    for victims in (range(RANKS_IN_A_NODE, RANKS), range(RANKS_IN_A_NODE)):
        with scripts.workspace() as folder:
            options = task.write(folder)
            error = Launch.of(trial, task, folder, options, dies_after=_KILLED_AFTER, victims=victims).error
            cause = str(error).partition("\n")[0]
            if f"status {DIED_WRITING}" in cause:
                return Launch.of(trial, task, folder, options)
            if error and f"status {DIED_LATER}" not in cause:
                raise error
    raise Wrong(f"With --every {USUAL.every}, it wrote no checkpoint after step {_KILLED_AFTER}.")


def _export(trial: Trial, run: Run) -> None:
    launch = run.launch
    _require_right_direction(launch)
    if isinstance(run.export, Exception):
        raise run.export
    trained = launch.whole("after", USUAL.steps)
    for name, span in launch.task.spans().items():
        saved, start, end = (vector[span.start : span.stop] for vector in (run.export, launch.task.start, trained))
        demand(not saved.equal(start), f"The exported {name} is the starting one, and not what the ranks trained.")
        demand(_is_near(saved - start, end - start), f"The exported {name} is not what the ranks held at the end.")
    if launch.error:
        raise launch.error


def _load_export(trial: Trial, task: Task, folder: Path) -> torch.Tensor:
    """Load the exported model in a rank with limited memory, because the script's folder may hold anything."""
    demand((folder / "config.json").is_file(), "--out/final holds no model: write it with save_pretrained.")

    def load(script: Any, rank: int) -> Any:
        from transformers import AutoModelForCausalLM

        noise.quieten_hugging_face()
        model, report = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True, ignore_mismatched_sizes=True
        )
        unread = [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]
        return sorted(unread), model.state_dict()

    try:
        unread, weights = trial.run(load)[0]
    except RankError as error:
        reason = str(error).partition("\n")[0].replace(f"{folder.parent}/", "")
        raise Wrong(f"from_pretrained cannot load --out/final: {reason}") from None
    for name, weight in task.model.named_parameters():
        is_whole = name not in unread and name in weights and weights[name].shape == weight.shape
        demand(is_whole, f"from_pretrained finds no whole {name} in --out/final. Gather it, under that name.")
    return torch.cat([weights[name].flatten() for name in task.spans()])


@exercise(
    {
        "gradients: accumulated, they equal one process's": (_gradients,),
        "clipping, by the whole model's norm": (_clipping,),
        "two axes": (_two_axes,),
        "the memory budget": (_memory,),
        "the traffic budget": (_traffic,),
        "the curve, with validation": (_curve,),
        "killed in a save, it resumes on the same curve": (_resume,),
        "an export that transformers loads": (_export,),
    },
    is_script=True,
)
def capstone_script(trial: Trial, mark: Callable[[Trial, Run], None]) -> None:
    if "run" not in trial.shared:
        trial.shared["run"] = _first_run(trial)
    trial.printed = trial.shared["run"].launch.printed
    mark(trial, trial.shared["run"])
