"""Stand for another machine, in every Python that has this folder on its path: SIMULATED_MACHINE says which.

Only the answers to torch's questions about devices are changed, and the real libraries act on them. No tensor can go
to a simulated card.
"""

import importlib.machinery
import os
import sys
from types import SimpleNamespace

MACHINE = os.environ.get("SIMULATED_MACHINE")
# name, bytes, SM version, count
CARDS = {
    "no-card": ("", 0, (0, 0), 0),
    "old-driver": ("NVIDIA GeForce RTX 3090", 24 * 2**30, (8, 6), 1),
    "t4": ("Tesla T4", 15 * 2**30, (7, 5), 1),
    "v100": ("Tesla V100-SXM2-32GB", 32 * 2**30, (7, 0), 1),
    "two-cards": ("NVIDIA GeForce RTX 4090", 24 * 2**30, (8, 9), 2),
}


def as_cuda_build(torch):
    name, memory, (major, minor), installed = CARDS[MACHINE]
    started_by = []

    def count():
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible is None:
            return installed
        return len([card for card in visible.split(",") if card.isdigit() and int(card) < installed])

    def is_available():
        return count() > 0 and MACHINE != "old-driver"

    def start():
        if not is_available():
            raise RuntimeError("The NVIDIA driver on your system is too old" if count() else "No CUDA GPUs")
        started_by.append(os.getpid())
        if started_by[0] != os.getpid():
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")

    def after_start(answer):
        return lambda *_, **__: start() or answer

    properties = SimpleNamespace(name=name, total_memory=memory, major=major, minor=minor, multi_processor_count=40)
    torch.version.cuda = "13.0"
    vars(torch.cuda).update(
        device_count=count,
        is_available=is_available,
        get_device_properties=after_start(properties),
        get_device_capability=after_start((major, minor)),
        get_device_name=after_start(name),
        current_device=after_start(0),
        set_device=after_start(None),
        get_arch_list=lambda: ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"],
        is_bf16_supported=lambda including_emulation=True: is_available() and (including_emulation or major >= 8),
        simulated_starts=started_by,
    )


def as_mac(torch):
    torch._C._get_accelerator = lambda check=False: torch.device("mps")
    torch.backends.mps.is_available = torch.backends.mps.is_built = torch.mps.is_available = lambda: True


class PatchTorch:
    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(torch):
            execute(torch)
            (as_mac if MACHINE == "mac" else as_cuda_build)(torch)

        spec.loader.exec_module = execute_and_patch
        return spec


if MACHINE:
    sys.meta_path.insert(0, PatchTorch())
if MACHINE == "mac":
    sys.modules.update(deepspeed=None, bitsandbytes=None)  # which makes importing them fail
