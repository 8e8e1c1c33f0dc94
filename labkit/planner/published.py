"""The memory peaks and the speeds that others have measured on GPUs, to compare the planner with.

The runs with peaks all used transformers 4, bf16 weights with no fp32 copy, AdamW and checkpointing. Those on two
cards used FSDP1.
"""

from __future__ import annotations

import dataclasses

from labkit.planner.plans import Plan, plan
from labkit.planner.sources import load_shape

# On A100-80GB at 4,096 tokens, with rank-16 adapters on attention: foundation-model-stack/fms-acceleration@876e2ed,
# scripts/benchmarks/refs/a100_80gb.csv and a100_80gb_liger.csv. Model, GPUs, method, batch, loss, bytes.
_FMS = [
    ("Mistral-7B-v0.1", 1, "full", 4, "full", 72_434_837_504),
    ("Mistral-7B-v0.1", 2, "full", 2, "full", 36_225_939_968),
    ("Mistral-7B-v0.1", 1, "full", 8, "full", 72_435_230_720),
    ("Mistral-7B-v0.1", 2, "full", 4, "full", 36_226_136_576),
    ("Mistral-7B-v0.1", 1, "lora", 4, "full", 26_704_571_904),
    ("Mistral-7B-v0.1", 2, "lora", 2, "full", 15_144_870_400),
    ("Mistral-7B-v0.1", 1, "lora", 8, "full", 38_742_912_512),
    ("Mixtral-8x7B", 2, "lora", 2, "full", 57_554_708_992),
    ("Mistral-7B-v0.1", 1, "qlora", 4, "full", 16_373_838_336),
    ("Mistral-7B-v0.1", 2, "qlora", 2, "full", 9_424_594_432),
    ("Mistral-7B-v0.1", 2, "qlora", 4, "full", 15_970_067_968),
    ("Mixtral-8x7B", 1, "qlora", 4, "full", 36_731_843_072),
    ("Mixtral-8x7B", 2, "qlora", 2, "full", 21_126_185_472),
    ("Mistral-7B-v0.1", 1, "qlora", 8, "full", 28_412_178_944),
    ("Mistral-7B-v0.1", 1, "full", 4, "fused", 72_432_723_456),
    ("Mistral-7B-v0.1", 1, "full", 8, "fused", 72_433_116_672),
    ("Mistral-7B-v0.1", 1, "full", 16, "fused", 77_144_641_024),
    ("Mistral-7B-v0.1", 1, "lora", 4, "fused", 23_530_188_288),
    ("Mistral-7B-v0.1", 1, "lora", 8, "fused", 32_393_276_928),
    ("Mistral-7B-v0.1", 1, "lora", 16, "fused", 50_119_454_208),
]
# On RTX 3090: AnswerDotAI/fsdp_qlora@05ed9f2, benchmarks_03_2024.md.
_ANSWER_AI = [("Llama-2-7B", 2, "lora", 1, "full", 8_890_582_303)]

# Full fine-tunes under FSDP1 in mixed precision: mosaicml/llm-foundry@8c8dd48, scripts/train/benchmarking/README.md.
# Model, card, GPUs, reshard, batch, length, passes, checkpointing, tokens a second on each GPU.
_MOSAIC = [
    ("MPT-30b", "H100", 512, True, 8, 2048, 1, True, 2115),
    ("MPT-7b", "H100", 512, True, 6, 2048, 1, False, 9670),
    ("MPT-1b", "H100", 512, False, 12, 2048, 1, False, 39837),
    ("MPT-30b", "H100", 8, True, 1, 8192, 21, True, 1384),
    ("MPT-30b", "H100", 8, True, 3, 2048, 21, True, 2002),
    ("MPT-7b", "H100", 8, True, 1, 65536, 2, True, 1956),
    ("MPT-7b", "H100", 8, True, 2, 32768, 2, True, 3318),
    ("MPT-7b", "H100", 8, True, 8, 8192, 2, True, 6935),
    ("MPT-7b", "H100", 8, True, 6, 2048, 1, False, 10643),
    ("MPT-1b", "H100", 8, True, 1, 65536, 2, True, 5506),
    ("MPT-1b", "H100", 8, True, 2, 16384, 4, False, 19649),
    ("MPT-1b", "H100", 8, True, 14, 2048, 1, False, 45455),
    ("MPT-1b", "H100", 8, True, 56, 512, 4, False, 52275),
    ("MPT-30b", "A100-80GB", 8, True, 1, 8192, 21, True, 574),
    ("MPT-30b", "A100-80GB", 8, True, 3, 2048, 21, True, 916),
    ("MPT-7b", "A100-80GB", 8, True, 1, 65536, 2, True, 1013),
    ("MPT-7b", "A100-80GB", 8, True, 4, 16384, 2, True, 2453),
    ("MPT-7b", "A100-80GB", 8, True, 6, 2048, 2, False, 4641),
    ("MPT-1b", "A100-80GB", 8, True, 2, 16384, 4, False, 9956),
    ("MPT-1b", "A100-80GB", 8, True, 14, 2048, 4, False, 20513),
    ("MPT-30b", "A100-40GB", 128, True, 6, 2048, 1, True, 865),
    ("MPT-7b", "A100-40GB", 128, True, 18, 2048, 1, True, 3623),
    ("MPT-7b", "A100-40GB", 8, True, 12, 2048, 4, True, 3679),
    ("MPT-1b", "A100-40GB", 8, True, 8, 2048, 8, False, 19271),
]
_MPT = {"MPT-1b": (2048, 16, 24), "MPT-7b": (4096, 32, 32), "MPT-30b": (7168, 56, 48)}  # width, heads, layers


def runs() -> list[tuple[Plan, int]]:
    """Return each published run's plan, with its measured peak in bytes."""
    fms = {"seq_len": 4096, "lora_targets": "q_proj,k_proj,v_proj,o_proj"}
    answer_ai = {"seq_len": 512, "lora_rank": 64, "lora_targets": "q_proj,k_proj,v_proj,gate_proj,up_proj,down_proj"}
    runs = []
    for rows, options in [(_FMS, fms), (_ANSWER_AI, answer_ai)]:
        for model, world_size, method, batch, loss, measured in rows:
            planned = plan(
                model,
                gpus=world_size,
                strategy="fsdp1" if world_size > 1 else "ddp",
                method=method,
                batch=batch,
                loss=loss,
                precision="bf16",
                expert_layout="separate",
                **options,
            )
            runs.append((planned, measured))
    return runs


def speeds() -> list[tuple[Plan, float]]:
    """Return each published run's plan, with its measured tokens a second. The constants were fitted to these and more."""
    shapes = {}
    for name, (width, heads, depth) in _MPT.items():
        config = {"model_type": "mpt", "d_model": width, "n_heads": heads, "n_layers": depth, "vocab_size": 50368}
        shapes[name] = dataclasses.replace(load_shape(config), name=name)
    names = ("gpu", "gpus", "reshard", "batch", "seq_len", "grad_accum", "checkpointing")
    runs = []
    for model, *values, on_each in _MOSAIC:
        planned = plan(shapes[model], strategy="fsdp1", **dict(zip(names, values, strict=True)))
        runs.append((planned, float(on_each * planned.layout.world_size)))
    return runs
