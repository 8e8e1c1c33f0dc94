"""Peaks of allocated memory that others have measured on GPUs, to hold the planner against.

All used transformers 4, bf16 weights with no fp32 copy, AdamW and checkpointing; on two cards, FSDP1.
"""

from __future__ import annotations

from labkit.planner.plans import Plan, plan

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


def runs() -> list[tuple[Plan, int]]:
    """The plan of each run, and its measured peak."""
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
