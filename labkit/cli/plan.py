"""Will a fine-tuning run fit, and if not, what should change? Without --strategy, compares them all."""

from __future__ import annotations

import argparse
import dataclasses
import json
import textwrap

from labkit import planner
from labkit.arguments import positive, whole
from labkit.configs import handover
from labkit.errors import UserError
from labkit.planner import setups, text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a preset, a config.json or its folder, a Hub id, or a size such as 7.5B"
    )

    def add(flag: str, about: str, *aliases: str, **options: object) -> None:
        name = flag[2:].replace("-", "_")
        if name in setups.CHOICES:
            options.update(choices=setups.CHOICES[name], type=str.lower)
        default = getattr(setups.Setup(), name)
        suffix = f" (default: {default})" if default and name != "strategy" else ""
        parser.add_argument(flag, *aliases, help=about + suffix, default=None, **options)  # type: ignore[arg-type]

    count, switch = whole(1), argparse.BooleanOptionalAction
    add("--gpus", "how many", type=count)
    add("--gpu", "a card, such as H100, or its memory, such as 24GB")
    add("--strategy", "how the ranks share the model")
    add("--reshard", "FSDP: free each layer between forward and backward", action=switch)
    add("--wrap", "FSDP2: the embedding and head are units of their own (ends), or stay in the root")
    add("--shard-size", "HSDP: the GPUs that share one copy (default: half of them, at most 8)", type=count)
    add("--ep-size", "the GPUs over which the experts are spread", type=count)
    add("--method", "which weights train")
    add("--lora-rank", "of each adapter", type=count)
    add("--lora-targets", "such as q_proj,v_proj (default: every linear layer but the head)", metavar="A,B")
    add("--adapter-fraction", "the adapter's share of a bare size", type=positive)
    add("--batch", "sequences on each GPU", type=count)
    add("--seq-len", "tokens in a sequence", type=count)
    add("--grad-accum", "forward passes in a step", type=count)
    add("--precision", "mixed computes in bf16 and updates in fp32")
    add("--checkpointing", "recompute each layer's activations in backward", action=switch)
    add("--loss", "fused never holds all the logits")
    add("--expert-layout", "one tensor for all experts, or a Linear for each")
    add("--optimizer", "sgd has momentum")
    add("--offload", "keep what is sharded in the host's memory", "--cpu-offload", action=switch)
    parser.add_argument(
        "--fit", action="store_true", help="list the set-ups that fit on up to --gpus (default: 8) cards"
    )
    parser.add_argument(
        "--trace", action="store_true", help="also trace the real model on fake tensors (about a minute)"
    )
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")


def run(args: argparse.Namespace) -> int:
    given = {field.name: getattr(args, field.name) for field in dataclasses.fields(setups.Setup)}
    defaults = {"strategy": "fsdp2", "gpus": 8 if args.fit else 1}
    plan = planner.plan(args.model, **defaults | {name: value for name, value in given.items() if value is not None})
    if args.trace and (args.fit or not args.strategy or plan.shape.bare):
        raise UserError("--trace needs one --strategy, and a model rather than a bare size.")
    if args.fit or not args.strategy:
        plans = planner.fit(plan) if args.fit else planner.compare(plan)
        plans = [p for p in plans if args.strategy in (None, p.setup.strategy)]
        best = next((p for p in plans if p.fits), None) or min(plans or [plan], key=lambda p: p.peak_bytes)
        words = f"{text.label(best)} on {best.setup.gpus} GPU(s): {planner.verdict(best)}"
        data = {"format_version": 1, "plans": [p.to_dict() for p in plans], "verdict": words}
        page = f"{text.table(plans) if plans else 'Nothing fits.'}\n\n{textwrap.fill(words, 100)}"
    else:
        best, data, page = plan, {**plan.to_dict(), "verdict": planner.verdict(plan)}, text.one(plan)
    if args.fit and best.fits:
        data["launch"] = handover.commands(best)
        page += f"\n\n{data['launch']}"
    if args.trace:
        from labkit.planner import trace

        data["traced_peak_bytes"] = traced = trace.peak_bytes(planner.config_of(args.model), plan)
        page += f"\n\nTraced on fake tensors: {traced / 1e9:,.2f} GB. The plan differs by {plan.peak_bytes / traced - 1:+.1%}."
    print(json.dumps(data, indent=1) if args.json else page)
    return 0
