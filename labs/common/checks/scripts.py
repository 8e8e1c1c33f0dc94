"""Launch a student's script on ranks, as torchrun would, and watch what it trains.

The file runs as `__main__` on fresh processes, with torchrun's variables and a store to meet at. Only the imports are
done beforehand, which saves ten seconds a launch.
"""

from __future__ import annotations

import contextlib
import os
import runpy
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from labkit import noise
from labkit.checks.answers import Script
from labkit.checks.trial import Trial
from labkit.finetune.parallel import packed_codes
from labkit.ranks import rendezvous
from labkit.ranks.faults import RankError

Step = dict[str, Any]  # what one rank did between two steps of its optimizer; see `Witness`
_groups_in_use: list[Any] = []
_SETTINGS = ("betas", "eps", "weight_decay")
# Every script loads a model and saves it. `save_pretrained` imports DeepSpeed, if that is installed.
_MODELS = ["transformers.models.auto.modeling_auto", "transformers.models.qwen3.modeling_qwen3", "deepspeed"]


@contextlib.contextmanager
def workspace() -> Iterator[Path]:
    """Make a temporary folder for one case's inputs and outputs."""
    with tempfile.TemporaryDirectory(prefix="labkit-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def launch(
    trial: Trial,
    folder: Path,
    options: Mapping[str, Any],
    *,
    world_size: int = 2,
    nodes: int = 1,
    variables: Mapping[str, str] | None = None,
    witness: Callable[[], Any] | None = None,
    prepare: Callable[[Witness], Any] | None = None,
    preload: Sequence[str] = (),
) -> list[list[Step]]:
    """Run the script on ranks, and return each rank's steps.

    Each of the `options` becomes `--name value`, or only `--name` if it is True. `{rank}` in a value is filled in. In
    each rank, `prepare` runs before the script does, and `witness` can make another watcher than `Witness`.
    """
    seed = trial.seed

    def observe(script: Script, rank: int) -> list[Step]:
        home = folder / f"rank-{rank}"
        home.mkdir(exist_ok=True)
        (home / script.name).write_text(script.text, encoding="utf-8")
        os.chdir(home)
        os.environ.update(_torchrun_variables(rank, world_size, nodes, port), **(variables or {}))
        sys.argv = [script.name, *_command_line(options, rank)]
        torch.manual_seed(seed + 7919 * world_size + rank)  # as in real processes, no two draw the same numbers
        noise.quieten_hugging_face()
        watcher = (witness or Witness)()
        if prepare:
            prepare(watcher)
        try:
            runpy.run_path(str(home / script.name), run_name="__main__")
        except SystemExit as stop:
            if stop.code:
                raise
        return watcher.steps

    with _store() as port:
        try:
            return trial.run(observe, world_size, preload=[*_MODELS, *preload])
        except RankError as error:  # the folder is of no interest, and its name differs each time
            error.args = (str(error).replace(f"{folder}/", ""),)
            raise


@contextlib.contextmanager
def _store() -> Iterator[int]:
    """Start a store on loopback at which the ranks find each other, and yield its port."""
    listener = socket.create_server((rendezvous.HOST, 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(rendezvous.HOST, port, is_master=True, master_listen_fd=listener.detach())
    try:
        yield port
    finally:
        del store


def _torchrun_variables(rank: int, world_size: int, nodes: int, port: int) -> dict[str, str]:
    per_node = world_size // nodes
    variables = {
        "LOCAL_RANK": rank % per_node,
        "LOCAL_WORLD_SIZE": per_node,
        "GROUP_RANK": rank // per_node,
        "MASTER_ADDR": rendezvous.HOST,
        "MASTER_PORT": port,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "OMP_NUM_THREADS": 1,
    }
    return {name: str(value) for name, value in variables.items()}


def _command_line(options: Mapping[str, Any], rank: int) -> list[str]:
    words = []
    for name, value in options.items():
        flag = f"--{name.replace('_', '-')}"
        if value is True:
            words.append(flag)
        elif value is not False:
            words += [flag, str(value).replace("{rank}", str(rank))]
    return words


def keep_process_group() -> None:
    """Keep the process group alive. gloo can hang if DDP frees it while a finished collective is being cleared up."""
    _groups_in_use.append(dist.group.WORLD)


class Witness:
    """Watches the training through hooks on every module and optimizer of this process, whatever the script's style."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.quantized: set[Any] = set()  # the layers
        self._begin_step()
        register_module_forward_hook(self._after_forward, with_kwargs=True)
        register_optimizer_step_pre_hook(self._before_update)

    def _begin_step(self) -> None:
        self.step: Step = {
            "rows": [],  # the input ids of each example
            "passes": 0,  # forward passes through the whole model
            "layer_runs": 0,  # forward passes through an attention layer, recomputed ones included
            "compute_types": [],  # of the linear layers' outputs
            "loss_tokens": 0,  # the labels that count, where the model is given its labels
            "four_bit": [],  # for each kind of quantized layer: its levels, and whether its scales are quantized too
            "code_checksums": [],  # of each quantized layer's codes, as it computed with them
        }

    def _after_forward(self, module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        if isinstance(labels := kwargs.get("labels"), torch.Tensor):
            self.step["loss_tokens"] = int((labels != -100).sum())  # each wrapper round the model is given the same
            self.step["balancing"] = bool(kwargs.get("output_router_logits"))
        if isinstance(module, nn.Embedding) and torch.is_grad_enabled():
            self.step["rows"] += args[0].reshape(-1, args[0].shape[-1]).tolist()
            self.step["passes"] += 1
            self.step["training"] = module.training
        elif hasattr(module, "zero_optimization_stage"):  # DeepSpeed's engine
            self.step["zero_stage"] = int(module.zero_optimization_stage())  # type: ignore[operator]
        elif type(module).__name__.endswith("Attention"):
            self.step["layer_runs"] += 1
        elif hasattr(module, "lm_head"):  # the whole model, at the end of forward
            first_layer = [p for name, p in module.named_parameters() if ".layers.0." in name]
            self.step["resharded"] = all(hasattr(p, "to_local") for p in first_layer)
        elif isinstance(module, nn.Linear):
            self._note("compute_types", str(output.dtype))
            if state := getattr(module, "quant_state", None):
                self._note("four_bit", [state.quant_type, bool(state.nested)])
                self._note("code_checksums", packed_codes.checksum(module))
                self.quantized.add(module)

    def _note(self, key: str, value: Any) -> None:
        if value not in self.step[key]:
            self.step[key].append(value)

    def _before_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        keep_process_group()
        if not self.step["rows"]:
            return  # one optimizer inside another, or a step that only creates the state to be loaded
        weights = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        gradients = [_local(p.grad) for p in weights]
        self.step["trained_values"] = sum(gradient.numel() for gradient in gradients)
        self.step["gradient_squares"] = sum(gradient.double().square().sum().item() for gradient in gradients)
        self.step["master_types"] = sorted({str(p.dtype) for p in weights})
        group = optimizer.param_groups[0]
        self.step["learning_rate"] = float(group["lr"])
        self.step["optimizer"] = {"kind": type(optimizer).__name__} | {name: group.get(name) for name in _SETTINGS}
        self.step["earlier_updates"] = max((int(state.get("step", 0)) for state in optimizer.state.values()), default=0)
        held = sum(2 * _local(layer.weight).nbytes for layer in self.quantized)  # two codes to a byte
        self.step["quantized_share"] = held / max(
            1, sum(layer.in_features * layer.out_features for layer in self.quantized)
        )
        self.steps.append(self.step)
        self._begin_step()


def _local(tensor: Any) -> torch.Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
