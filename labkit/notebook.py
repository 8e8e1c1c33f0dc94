"""Get a notebook's kernel ready for a lab."""

from __future__ import annotations

import dataclasses
import math
import os
import shlex
import sys
import sysconfig
from dataclasses import dataclass
from typing import Any

from labkit import configs, machine, noise, planner, rules
from labkit.errors import UserError
from labkit.planner import commands
from labkit.ranks import fork_server, launcher, shell


@dataclass(frozen=True)
class Hardware:
    """What `labkit.start` returns: the tier, and how a lab may use this machine at that tier."""

    tier: str
    gpus: int  # how many the lab may use: none at the cpu tier

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"

    def device_for(self, world_size: int) -> str:
        """Return "cuda" if each rank can have a GPU of its own, and "cpu" otherwise."""
        return "cuda" if self.gpus >= world_size else "cpu"

    def backend(self, world_size: int) -> str:
        """Return "nccl" if each rank can have a GPU of its own, and "gloo" otherwise."""
        return "nccl" if self.gpus >= world_size else "gloo"

    def variables_for(self, world_size: int) -> dict[str, str]:
        """Return the environment variables for a script that picks its own device.

        They hide the GPUs if there are too few.
        """
        variables = {"DS_ACCELERATOR": self.device_for(world_size), "OMP_NUM_THREADS": "1"}
        variables |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), launcher.LOOPBACK)
        if self.gpus < world_size:
            variables["CUDA_VISIBLE_DEVICES"] = ""
        return variables

    def at_scale(self, tier: str, model: str, **options: Any) -> None:
        """Print the plan and the command of a run that needs `tier`. If it can run here, put the command in $LAUNCH.

        `options` are the planner's, and name the cards that the run is meant for.
        """
        plan = planner.plan(model, **options)
        if reason := commands.obstacle(plan):
            os.environ["LAUNCH"] = ""
            print(f"{model}: {planner.verdict(plan)}\n\nNot run here: {reason}.")
            return
        world_size = plan.layout.world_size
        folder = f"configs/{world_size}-gpus"
        configs.write(folder, **commands.config_options(plan))
        # Only rows of full length test the plan, and give times that mean something.
        command = shlex.join(
            [*commands.launch_words(plan, folder), "--dataset", commands.LONG_DATASET, "--max-steps", "20"]
        )
        print(f"{model} on {world_size} x {plan.setup.gpu}. {planner.verdict(plan)}\n\n{command}\n")
        reason = self._why_not(tier, plan)
        os.environ["LAUNCH"] = "" if reason else command
        print(f"Not run here: {reason}." if reason else "The next cell runs it.")

    def _why_not(self, tier: str, plan: planner.Plan) -> str | None:
        if machine.TIERS.index(self.tier) < machine.TIERS.index(tier):
            return f'it belongs to TIER = "{tier}"'
        world_size = plan.layout.world_size
        hardware = machine.hardware()
        large_enough = machine.count_with_memory(hardware["gpus"], plan.least_bytes)  # a short run settles it
        if large_enough < world_size:
            return f"it needs {world_size} GPUs with {plan.least_bytes / 1e9:.0f} GB each, and this machine has {large_enough}"
        host_bytes = hardware.get("memory_bytes", math.inf)
        if host_bytes < plan.host_needed_bytes:
            return f"it needs {plan.host_needed_bytes / 1e9:.0f} GB of host memory, and this machine has {host_bytes / 1e9:.0f}"
        if plan.layout.nodes > 1:
            return "it needs several nodes"
        if plan.setup.method == "qlora" and not machine.is_installed("bitsandbytes"):
            return "it needs bitsandbytes"
        if plan.layout.ep_size > 1:  # its command names a precision, where labkit.sft's config suits the card
            reason = rules.why_not(dataclasses.replace(plan.job, card=machine.capability()))
            return str(reason) if reason else None
        return None

    def has(self, library: str, for_what: str) -> bool:
        """Tell whether an optional library is installed. If it is not, print what the lab skips."""
        if not machine.is_installed(library):
            print(f"Skipped: {for_what} needs {library}, which is not installed here.")
        return machine.is_installed(library)


def start(tier: str = "cpu") -> Hardware:
    """Check the tier, let `%%bash` cells find this kernel's programs, and warm up the fork server."""
    tier = str(tier).strip().lower()
    if tier not in machine.TIERS:
        raise UserError(f"TIER must be one of {', '.join(machine.TIERS)}, not {tier!r}.")
    # A kernel can run from an environment that was never activated, and then its programs are not on PATH.
    ours = list(dict.fromkeys([os.path.dirname(sys.executable), sysconfig.get_path("scripts")]))
    others = [entry for entry in os.environ.get("PATH", os.defpath).split(os.pathsep) if entry not in ours]
    os.environ["PATH"] = os.pathsep.join(ours + others)
    noise.hush()
    machine.choose_hub_kernels()
    _take_over_bash_cells()
    fork_server.get()
    if tier == "cpu":
        machine.hide_cards()
        return Hardware(tier, 0)
    were_hidden = machine.show_cards()
    gpus = machine.hardware()["gpus"]
    if were_hidden and not gpus and machine.cards_of_driver():
        print("This kernel started at the cpu tier, which hid the cards from it: restart it.")
    if reason := machine.why_not(tier, gpus):
        where = "the GPUs that it has" if gpus else "the CPU"
        print(f"This machine is below the {tier} tier: {reason}. What fits will run on {where}.")
    return Hardware(tier, len(gpus))


def _take_over_bash_cells() -> None:
    """Run `%%bash` cells ourselves.

    IPython's own `%%bash` answers Stop with a traceback, and can leave ranks running.
    """
    ipython = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if ipython is None:
        return

    def bash(options: str, cell: str) -> None:
        if options.strip():
            ipython.run_cell_magic("script", f"bash {options}", cell)  # --bg, --out and the like are IPython's
        else:
            shell.run(cell)

    ipython.register_magic_function(bash, magic_kind="cell")
