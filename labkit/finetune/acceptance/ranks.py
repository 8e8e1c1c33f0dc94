"""The part `ranks`: collectives must equal their closed forms, and each way to share a run must equal one process."""

from __future__ import annotations

import json
from functools import partial
from typing import Any

from labkit.finetune.acceptance.checks import IN_16_BITS, Check, Finding, Measure, Skipped, compare_curves
from labkit.finetune.acceptance.rig import GLOBAL_BATCH, Rig, require
from labkit.ranks import api
from labkit.verify import TOLERANCE, collectives


def checks(rig: Rig) -> list[Check]:
    ranks = max(size for size in (1, 2, 4, GLOBAL_BATCH) if size <= rig.cards)
    where = f"{ranks} cards" if ranks > 1 else "a world of one"
    curve = partial(_curve, rig, ranks=ranks)
    found = [
        Check(f"collectives, on {where}", partial(_collectives, rig, ranks)),
        Check(f"FSDP2, on {where}", partial(curve, "fsdp2")),
        Check(f"FSDP2 with offload, on {where}", partial(curve, "fsdp2", offload=True)),
        Check(f"ZeRO-2, on {where}", partial(curve, "zero2")),
        Check(f"ZeRO-3, on {where}", partial(curve, "zero3")),
        Check(f"QLoRA under ZeRO-3, on {where}", partial(curve, "zero3", "--variant", "qlora")),
    ]
    if ranks == 1:
        found += [
            Check("DDP, on two gloo ranks that share the card", partial(_curve, rig, "ddp", ranks=2)),
            Check("FSDP2, on two gloo ranks that share the card", partial(_curve, rig, "fsdp2", ranks=2)),
        ]
    return [
        *found,
        Check("DDP in float64", partial(_data_parallel, rig, ranks)),
        Check("DDP", partial(curve, "ddp", least_cards=2)),
        Check("HSDP", partial(curve, "hsdp", least_cards=4)),
        Check("tensor parallelism", partial(curve, "tp", least_cards=2, tp_size=2)),
        Check("expert parallelism", partial(_experts, rig, ranks)),
    ]


def _collectives(rig: Rig, ranks: int) -> Finding:
    backend = "gloo" if rig.is_rehearsal else "nccl"
    results = api.spawn(collectives.tour, world_size=ranks, backend=backend, timeout=rig.seconds_left)
    closed_forms = collectives.closed_forms(ranks)
    wrong = [name for name, expected in closed_forms.items() if [own[name] for own in results] != expected]
    return Finding([Measure("wrong collectives", len(wrong), 0)], {"wrong": wrong})


def _data_parallel(rig: Rig, ranks: int) -> Finding:
    """Run plain `labkit verify`, which takes NCCL when each rank can have a card."""
    rig.require_cards(2)
    words = ["-m", "labkit", "verify", "--world-size", ranks, "--json"]
    report = json.loads(rig.run("python", words, rig.new_folder()))
    measures = [Measure(way, found["max_difference"], TOLERANCE) for way, found in report["variants"].items()]
    return Finding(measures, {name: report[name] for name in ("backend", "all_reduce_4mib_seconds")})


def _curve(rig: Rig, strategy: str, *flags: str, ranks: int, least_cards: int = 1, **config_options: Any) -> Finding:
    rig.require_cards(least_cards)
    if "qlora" in flags:
        require("bitsandbytes")
    if strategy == "tp" and not rig.has_bf16:
        raise Skipped("labkit.sft has no tensor parallelism in fp16")
    _, report = rig.train(*flags, strategy=strategy, ranks=ranks, **config_options)
    figures = {"precision": report["options"]["precision"], "local_params": report["ranks"][0]["local_params"]}
    return Finding(compare_curves(report, rig.reference(*flags), IN_16_BITS), figures)


def _experts(rig: Rig, ranks: int) -> Finding:
    rig.require_cards(2)
    _, report = rig.train("--ep-size", 2, trainer="labkit.expert_sft", strategy="ddp", ranks=ranks)
    return Finding(compare_curves(report, rig.reference(trainer="labkit.expert_sft"), IN_16_BITS))
