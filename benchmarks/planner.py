"""The planner's time and error, against `accelerate estimate-memory` and DeepSpeed's estimator."""

from __future__ import annotations

import asyncio
import statistics
import subprocess
import sys

from benchmarks import Comparison, Skipped, median_seconds
from labkit.planner import Plan, published


def _accelerate(plan: Plan) -> float:
    """Return accelerate's "Training using Adam" figure for 16 bits. It knows neither adapters nor sharding."""
    from accelerate.commands.estimate import estimate_training_usage

    return max(estimate_training_usage(plan.total_params * 4, "float16").values())


def _deepspeed(plan: Plan) -> float:
    """Return DeepSpeed's estimate for ZeRO-3, which FSDP resembles. It counts every parameter as trained."""
    from deepspeed.runtime.zero.stage3 import estimate_zero3_model_states_mem_needs

    largest = plan.shape.embedding_params
    options = {"num_gpus_per_node": plan.layout.world_size, "cpu_offload": False, "cpu_offload_params": False}
    return estimate_zero3_model_states_mem_needs(plan.total_params, largest, **options)[1]


def against_peers() -> list[Comparison]:
    def seconds(*words: str, repeats: int = 3) -> float:
        return median_seconds(
            lambda: subprocess.run([sys.executable, *words], check=True, capture_output=True), repeats
        )

    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ours = seconds("-m", "labkit", "plan", model, "--gpus", "8", "--gpu", "H100", repeats=9)
    try:
        peer = seconds(
            "-m", "accelerate.commands.accelerate_cli", "estimate-memory", model, "--library_name", "transformers"
        )
    except subprocess.CalledProcessError:
        raise Skipped("accelerate estimate-memory needs the Hub") from None
    found = [Comparison("Plan SmolLM2, the whole command", ours, peer, "accelerate estimate-memory", at_most=1 / 30)]
    estimators = {"accelerate estimate-memory": _accelerate}
    if sys.platform == "linux":
        call = "from deepspeed.runtime.zero.stage3 import estimate_zero3_model_states_mem_needs_all_cold as f; f(1.35e8, 2.8e7, 8)"
        found.append(Comparison("The same", ours, seconds("-c", call), "DeepSpeed's estimator"))
        estimators["DeepSpeed's estimator"] = _deepspeed
    # The peers have no notion of a frozen model, so they are also judged on the full fine-tunes alone.
    for what, runs in [
        ("published", published.runs()),
        ("full fine-tuning", [r for r in published.runs() if r[0].setup.trains_base]),
    ]:
        error = statistics.median(100 * abs(plan.peak_bytes / measured - 1) for plan, measured in runs)
        for name, estimate in estimators.items():
            theirs = statistics.median(100 * abs(estimate(plan) / measured - 1) for plan, measured in runs)
            found.append(Comparison(f"Median error on {len(runs)} {what} runs", error, theirs, name, "%"))
    from labkit.widgets import MemoryPlanner

    widget = MemoryPlanner("Qwen3-32B", gpu="24GB")
    turns = iter(range(1000))

    async def drag_slider() -> float:
        """Redraw inside an event loop, as a kernel does. The search for set-ups that fit waits there until the drag ends."""
        return median_seconds(lambda: setattr(widget.controls["batch"], "value", 2 ** (1 + next(turns) % 5)), 25)

    redraw = asyncio.run(drag_slider())
    search = "plan Llama-3.1-70B --gpus 512 --gpu H100 --seq-len 32768 --fit --rank-by time".split()  # noqa: SIM905
    found.append(
        Comparison("Search the layouts on 512 GPUs", seconds("-m", "labkit", *search), 2, "the budget", at_most=1)
    )
    return [*found, Comparison("Redraw the widget, with the search for a change", redraw, 0.1, "the budget", at_most=1)]
