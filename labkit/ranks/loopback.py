"""Keep a one-machine run off the network."""

import os
import sys

INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


def stay_on_this_machine() -> None:
    """Bind gloo and NCCL to loopback, unless the launcher's variables say that there are several nodes."""
    if os.environ.get("LOCAL_WORLD_SIZE", "1") == os.environ.get("WORLD_SIZE", "1"):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", INTERFACE)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", INTERFACE)
