"""How much memory a card needs beyond a plan's peak. docs/planner.md has the measurements behind each figure.

A plan fits if the card has room for the peak and all of its headroom. It does not fit if there is no room for the peak
and CUDA's context. Between the two, the answer is uncertain.
"""

from __future__ import annotations

from labkit.planner.setups import Setup

CONTEXT_BYTES = 10**9  # CUDA's context, its libraries and NCCL's buffers

# How far below the real peak a plan may be, as a share of the peak, for each level of evidence.
ERROR = {"gpu": 0.02, "cpu": 0.05, "none": 0.15}

# PyTorch's allocator keeps freed blocks, and cannot always reuse them.
# With `ERROR`, these cover the worst published readings.
CACHED = {"fused": 0.2, "full": 0.3}  # of the memory that a step allocates and frees, for each kind of loss
CACHED_ACROSS_STREAMS = 0.6  # of the whole peak. FSDP1 and ZeRO-3 free a block only once another stream has caught up


def of(setup: Setup, evidence: str, peak_bytes: int, bytes_at_rest: int) -> dict[str, int]:
    layout = setup.layout
    if layout.engine == "fsdp1" or (layout.uses_deepspeed and layout.shards_weights):
        cached = CACHED_ACROSS_STREAMS * peak_bytes
    else:
        cached = CACHED[setup.loss] * (peak_bytes - bytes_at_rest)
    return {"cuda_context": CONTEXT_BYTES, "fragmentation": round(cached), "error": round(ERROR[evidence] * peak_bytes)}
