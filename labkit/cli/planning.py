"""The commands that come before a run: plan, configs and doctor."""

from __future__ import annotations

import argparse
import dataclasses
import textwrap
from pathlib import Path
from typing import Any

from labkit import formats, noise, planner
from labkit.arguments import encoding, integer, not_negative, positive, print_json
from labkit.errors import UserError
from labkit.finetune import jobs
from labkit.planner import Plan, Setup, cards, plans, search
from labkit.planner.setups import CHOICES, QUANT_STORAGE, split_targets

_COLUMNS = ("prompt", "completion", "messages", "text")


def plan_arguments(parser: argparse.ArgumentParser) -> None:
    defaults = Setup()

    def add(flag: str, about: str, *aliases: str, **options: Any) -> None:
        """A flag for the field of `Setup` that has its name."""
        name = flag.removeprefix("--").replace("-", "_")
        if name in CHOICES:
            options.update(choices=CHOICES[name], type=str.lower)
        if getattr(defaults, name) and name != "strategy":
            about += f" (default: {getattr(defaults, name)})"
        parser.add_argument(flag, *aliases, help=about, default=None, **options)

    count = integer(1)
    switch = argparse.BooleanOptionalAction
    parser.add_argument(
        "model", metavar="MODEL", help="a preset, a config.json or its folder, a Hub id, or a size such as 7.5B"
    )
    add("--gpus", "how many", type=count)
    add("--gpu", "a card, such as H100, or its memory, such as 24GB")
    add("--strategy", "how the ranks share the model")
    add("--reshard", "FSDP: free each layer between forward and backward", action=switch)
    add("--wrap", "FSDP2: the embedding and head are units of their own (ends), or stay in the root")
    add("--shard-size", "HSDP: the GPUs that share one copy (default: half of them, at most 8)", type=count)
    add("--ep-size", "the GPUs over which the experts are spread", type=count)
    add("--tp-size", "tensor parallelism: the GPUs that split each matrix", type=count)
    add("--sequence-parallel", "a TP group also splits the tokens between its blocks", action=switch)
    add("--pp-size", "pipeline parallelism: the stages; --grad-accum counts the micro-batches", type=count)
    add("--cp-size", "context parallelism: the GPUs that split each sequence", type=count)
    add("--method", "which weights train")
    add("--lora-rank", "of each adapter", type=count)
    add("--lora-targets", "such as q_proj,v_proj (default: every linear layer but the head)", metavar="A,B")
    add("--adapter-fraction", "the adapter's share of a bare size", type=positive)
    add("--batch", "sequences in one pass of each data-parallel replica", type=count)
    add("--seq-len", "tokens in a sequence", type=count)
    add("--grad-accum", "forward passes in a step", type=count)
    add(
        "--precision",
        "mixed computes in bf16 and updates in fp32; fp16 does so on cards with no bf16, and is their default",
    )
    add("--checkpointing", "recompute each layer's activations in backward", action=switch)
    add("--loss", "fused never holds all the logits")
    add("--expert-layout", "one tensor for all experts, or a Linear for each")
    add("--optimizer", "sgd has momentum")
    add("--offload", "keep what is sharded in the host's memory", "--cpu-offload", action=switch)
    add("--packing", "several examples share a row, under a mask", action=switch)
    add("--host-memory", "of each node, such as 64GB: the plan must then fit that too", metavar="SIZE")
    add("--network-gbps", "a node's whole link to the others, in gigabits a second", type=positive, metavar="N")
    add("--mean-length", "of a padded row, if that is below --seq-len: it sets the time", type=count, metavar="N")
    add("--price", "of one GPU for an hour, in any currency", type=not_negative, metavar="X")
    parser.add_argument("--tokens", dest="total_tokens", metavar="N", help="of the whole job, such as 50M")
    parser.add_argument("--dataset", metavar="FILE", help="take the job's tokens and the rows' length from this data")
    parser.add_argument("--epochs", type=positive, metavar="N", help="over --dataset (default: 1)")
    reading = parser.add_argument_group("how --dataset is read", "As the trainers read it.").add_argument
    for column in _COLUMNS:
        reading(f"--{column}-column", metavar="NAME")
    reading("--encoding", type=encoding)
    reading("--ignore-fields", metavar="A,B", type=split_targets)
    reading("--skip-bad-rows", action="store_true", default=None)
    parser.add_argument(
        "--fit", action="store_true", help="list a few set-ups that fit on up to --gpus (default: 8) cards"
    )
    parser.add_argument("--all", action="store_true", help="with --fit, list every one")
    parser.add_argument(
        "--rank-by", choices=search.RANKINGS, type=str.lower, help="with --fit, what comes first (default: fewest gpus)"
    )
    parser.add_argument(
        "--trace", action="store_true", help="also trace the real model on fake tensors (about a minute)"
    )
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")


def plan(args: argparse.Namespace) -> int:
    """Will a fine-tuning run fit, how long will it take, and what will it cost? Without --strategy, compares them all."""
    options = {"strategy": "fsdp2", "gpus": 8 if args.fit else 1}
    options |= _given(args, [field.name for field in dataclasses.fields(Setup)])
    if (args.all or args.rank_by) and not args.fit:
        raise UserError(f"{'--all' if args.all else '--rank-by'} belongs to --fit.")
    if args.ep_size and args.ep_size > 1 and not args.strategy and not args.offload:
        options["strategy"] = "ddp"  # what the expert loop runs, and so the card's precision is chosen for it
    reading = _given(args, ["encoding", "ignore_fields", "skip_bad_rows"])
    if columns := {name: theirs for name in _COLUMNS if (theirs := getattr(args, f"{name}_column"))}:
        reading["columns"] = columns
    with noise.output_to_stderr():
        asked = jobs.plan(args.model, dataset=args.dataset, epochs=args.epochs, reading=reading, **options)
    shows_one = args.strategy and not args.fit
    if args.trace and (not shows_one or asked.shape.bare):
        raise UserError("--trace needs one --strategy, and a model rather than a bare size.")

    if shows_one:
        data, page = _one_plan(asked, args.model, trace=args.trace)
    elif args.fit:
        data, page = _fitting_plans(asked, args)
    else:
        found = planner.compare(asked)
        data, page = _several_plans(found, search.best(found))
    if args.json:
        print_json(data, formats.PLAN)
    else:
        print(page)
    return 0


def _given(args: argparse.Namespace, names: list[str]) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def _one_plan(asked: Plan, model: str, *, trace: bool) -> tuple[dict[str, Any], str]:
    """As JSON and as text."""
    from labkit.configs import commands

    data = {**asked.to_dict(), "verdict": planner.verdict(asked), "launch": commands.for_shell(asked)}
    page = repr(asked)
    if trace:
        from labkit.finetune.trace import peak_bytes

        traced = peak_bytes(planner.config_of(model), asked)
        difference = asked.peak_bytes / traced - 1
        data["traced_peak_bytes"] = traced
        page += f"\n\nTraced on fake tensors: {traced / 1e9:,.2f} GB. The plan differs by {difference:+.1%}."
    return data, f"{page}\n\n{data['launch']}"


def _several_plans(found: list[Plan], best: Plan) -> tuple[dict[str, Any], str]:
    """As JSON and as text."""
    verdict = f"{best.label} on {best.layout.world_size} GPU(s): {planner.verdict(best)}"
    data = {"plans": [other.to_dict() for other in found], "verdict": verdict}
    if found:
        heading = plans.table(found)
    elif best.refusal:
        heading = "Nothing can run. The nearest is:"
    else:
        heading = "Nothing fits. The nearest is:"
    return data, f"{heading}\n\n{textwrap.fill(verdict, 100)}\n\n{textwrap.fill(best.on_speed, 100)}"


def _fitting_plans(asked: Plan, args: argparse.Namespace) -> tuple[dict[str, Any], str]:
    from labkit.configs import commands

    only_strategy, rank_by = args.strategy, args.rank_by or "gpus"
    everything = planner.fit(asked, only=only_strategy, rank_by=rank_by)
    if rank_by != "gpus" and args.checkpointing is None:  # memory that is left over buys speed
        everything += planner.fit(asked.but(checkpointing=False), only=only_strategy)
        everything = search.ranked(everything, rank_by)
    if not everything:
        tried = list(search.candidates(asked, only=only_strategy))
        if not tried:
            raise UserError(f"{only_strategy} needs two groups of GPUs: raise --gpus, or lower --shard-size.")
        return _several_plans([], search.best(tried))

    few = search.shortlist(everything, asked.layout.world_size, rank_by) or everything[:1]
    shown = everything if args.all else few
    launched = next((plan for plan in shown + everything if plan.no_launch is None), shown[0])
    is_as_good = rank_by == "gpus" and launched.layout.world_size == shown[0].layout.world_size
    best = launched if is_as_good else shown[0]
    data, page = _several_plans(shown, best)
    data["launch"] = commands.for_shell(launched)
    if launched is not best:
        which = f"{launched.label} on {launched.layout.world_size} GPU(s)"
        data["launch"] = f"# The first that labkit can launch is {which}.\n{data['launch']}"
    page += f"\n\n{data['launch']}"
    if len({plan.setup.tokens_per_step for plan in shown}) > 1:
        page += "\n\n" + textwrap.fill(
            "Every row keeps your --batch on each GPU, so a row with more GPUs has more tokens in a step and fewer "
            "steps. That changes what the model learns. To keep the tokens of a step, change --grad-accum.",
            100,
        )
    if any(plan.setup.grad_accum != asked.setup.grad_accum for plan in shown):
        page += "\n\n" + textwrap.fill(
            "A layout with TP, PP or CP has fewer replicas. It takes more passes, and so has the same tokens in a step "
            "as data parallelism on the same number of GPUs.",
            100,
        )
    if len(shown) < len(everything):
        page += f"\n\n--all lists {len(everything) - len(shown)} more."
    return data, page


def configs_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="DIR", type=Path)
    add("--processes", type=integer(1, 100_000), default=2, help="ranks, over all nodes (default: 2)")
    add(
        "--device",
        choices=["auto", "cpu", "cuda"],
        default="auto",
        help="auto is cuda if each rank can have a card here",
    )
    add("--nodes", type=integer(1), default=1, help="more than 1 also writes train.sbatch")
    add(
        "--shard-size", type=integer(1), help="HSDP: the ranks that share one copy (default: a node, or half the ranks)"
    )
    add(
        "--tp-size",
        type=integer(1),
        help="above 1, also write tp.yaml: tensor parallelism over this many ranks, and FSDP2 over the rest",
    )
    add("--reshard", action=argparse.BooleanOptionalAction, default=True, help="FSDP2: free each layer after forward")
    add("--offload", action="store_true", help="keep what is sharded in the host's memory")
    add("--gpu", help="the card that they are for, such as T4 (default: this machine's)")
    add("--precision", choices=["mixed", "fp16"], help="on GPUs (default: mixed, or fp16 if the card has no bf16)")


def configs(args: argparse.Namespace) -> int:
    """Write commented accelerate and DeepSpeed configs for each strategy. A file that you have edited is kept."""
    from labkit.configs import templates

    options = _given(
        args, ["processes", "device", "nodes", "shard_size", "reshard", "offload", "gpu", "precision", "tp_size"]
    )
    paths = templates.write(args.folder.expanduser().resolve(), **options)
    print(*paths.values(), sep="\n")
    return 0


def doctor_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", metavar="FILE", type=Path, nargs="*", help="accelerate YAML or DeepSpeed JSON")
    add("--model", help="also check its layer classes and, given a card, that it fits")
    add("--gpu", help="the card, such as H100 or 24GB (default: this machine's, if any)")
    add("--gpus", "--processes", type=integer(1), help="the world size, for a DeepSpeed file on its own")
    add("--method", "--variant", choices=CHOICES["method"], help="default: full")
    add("--host-memory", metavar="SIZE", help="of each node, such as 64GB")
    add("--seq-len", "--max-length", type=integer(1), help="default: 2048")
    add("--lora-rank", type=integer(1), help="default: 16")
    add("--checkpointing", action=argparse.BooleanOptionalAction, help="whether the trainer's own is on")
    add("--quant-storage", choices=QUANT_STORAGE, help="QLoRA's bnb_4bit_quant_storage")
    add("--json", action="store_true", help="print the findings as JSON")

    add = parser.add_argument_group(
        "the run's options", "A DeepSpeed file must agree with each that is given."
    ).add_argument
    add("--batch", type=integer(1), help="on each GPU (for memory, the default is 1)")
    add("--precision", choices=CHOICES["precision"], help="default: as the config says")
    add("--optimizer", choices=CHOICES["optimizer"])
    add("--lr-scheduler-type", metavar="NAME")
    for flag, least in (("--grad-accum", 1), ("--max-steps", 1), ("--warmup-steps", 0)):
        add(flag, type=integer(least), metavar="N")
    for flag in (
        "--learning-rate",
        "--max-grad-norm",
        "--weight-decay",
        "--adam-beta1",
        "--adam-beta2",
        "--adam-epsilon",
    ):
        add(flag, type=not_negative, metavar="X")


def doctor(args: argparse.Namespace) -> int:
    """With no file, report on this environment. With accelerate or DeepSpeed configs, find what is wrong in them.

    Exits 0 if there is no error (warnings allowed), 1 if there is one, and 2 if a file cannot be read.
    """
    if not args.files:
        return _report_on_environment(as_json=args.json)
    from labkit import machine
    from labkit.configs import deepspeed_trainer
    from labkit.configs.doctor import examine_all

    # Refuse a misspelt card, model or size now: the files may give no occasion to look at them.
    if args.gpu:
        cards.memory_of(args.gpu)
    if args.model:
        planner.load_shape(args.model)
    Setup.of(host_memory=args.host_memory)
    for_memory = ["gpu", "gpus", "host_memory", "method", "lora_rank", "seq_len", "checkpointing"]
    options = _given(args, ["model", "quant_storage", *for_memory, *deepspeed_trainer.OPTIONS])
    if args.model and not args.gpu and machine.card_count():
        options.update(gpu=machine.card_size(), card=machine.capability())
    with noise.output_to_stderr():
        findings = examine_all(args.files, **options)

    errors = [finding for finding in findings if finding.level == "error"]
    if args.json:
        print_json({"ok": not errors, "findings": [dataclasses.asdict(finding) for finding in findings]})
    else:
        for finding in findings:
            print(finding)
        print(f"{len(errors)} error(s) and {len(findings) - len(errors)} warning(s) in {len(args.files)} file(s).")
        if args.model and "gpu" not in options:
            print("Pass --gpu to learn whether it fits.")
    return 1 if errors else 0


def _report_on_environment(*, as_json: bool) -> int:
    from labkit import machine, verify

    report = verify.environment()
    if as_json:
        print_json(report)
    else:
        print(machine.describe())
        print(", ".join(f"{name} {version or 'missing'}" for name, version in report["optional"].items()))
        print(f"NVIDIA driver: {report['driver'] or 'none'}")
        print(f"Compiler: {report['compiler'] or 'none (only GPUs need one, for Triton and DeepSpeed)'}")
        print(f"Two ranks: {report['two_ranks']['detail']}")
        for problem in report["problems"]:
            print(f"error: {problem}")
        for remark in report["warnings"]:
            print(f"warning: {remark}")
    return 0 if report["ok"] else 1
