"""The commands that come before a run: plan, configs and doctor."""

from __future__ import annotations

import argparse
import textwrap
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from labkit import formats, noise, planner, rules
from labkit.arguments import positive, print_json
from labkit.errors import UserError
from labkit.finetune import jobs
from labkit.options import NOT_NEGATIVE, SWITCH, Encoding, Names, Option, Text, Whole, add_flags, given, options_of
from labkit.planner import Plan, cards, commands, plans, search, setups

_COLUMNS = ("prompt", "completion", "messages", "text")
_PLAN = setups.OPTIONS | {"strategy": replace(setups.OPTIONS["strategy"], default_help="compare them all")}
_READING = (
    Option("encoding", "utf-8", Encoding(), "The encoding of the file."),
    Option("ignore_fields", (), Names(), "The columns, or fields of messages, to drop."),
    Option("skip_bad_rows", False, SWITCH, "Leave out the rows that the trainers would refuse."),
)


def plan_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help="A preset, a Hub id, a size such as 7.5B, or a config.json: its file, its folder or its text.",
    )
    add_flags(parser, _PLAN.values())
    add("--fit", action="store_true", help="List a few set-ups that fit on up to --gpus cards, or on up to 8.")
    add("--all", action="store_true", help="With --fit, list every set-up that fits.")
    add("--rank-by", choices=search.RANKINGS, type=str.lower, help="With --fit, what to sort by. Default: gpus.")
    add("--trace", action="store_true", help="Also trace the real model on fake tensors, which takes about a minute.")
    add("--json", action="store_true", help="Print the plan as JSON.")

    data = parser.add_argument_group("the job's data", "The file is read as the trainers read it.")
    add = data.add_argument
    add("--dataset", metavar="FILE", help="Count the job's tokens and the rows' mean length in this file.")
    add("--epochs", type=positive, metavar="N", help="The passes over that file. Default: 1.")
    for column in _COLUMNS:
        add(f"--{column}-column", metavar="NAME", help=f"The column that holds the {column}.")
    add_flags(data, _READING)


def plan(args: argparse.Namespace) -> int:
    """Will a fine-tuning run fit, how long will it take, and what will it cost? Without --strategy, compares them all."""
    chosen = given(vars(args), _PLAN.values())
    options = {"strategy": "fsdp2", "gpus": 8 if args.fit else 1} | chosen
    if (args.all or args.rank_by) and not args.fit:
        raise UserError(f"{'--all' if args.all else '--rank-by'} belongs to --fit.")
    if chosen.get("ep_size", 1) > 1 and not args.strategy and not args.offload:
        options["strategy"] = "ddp"  # the expert loop runs under DDP, and the precision is then chosen for that loop
    reading = given(vars(args), _READING)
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
        data, page = _fitting_plans(asked, chosen.get("strategy"), args)
    else:
        found = planner.compare(asked)
        data, page = _several_plans(found, search.best(found))
    if args.json:
        print_json(data, formats.PLAN)
    else:
        print(page)
    return 0


def _one_plan(asked: Plan, model: str, *, trace: bool) -> tuple[dict[str, Any], str]:
    """Return one plan and its launch, as JSON and as text."""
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
    """Return a table of plans and the verdict on the best one, as JSON and as text."""
    verdict = f"{best.label} on {best.layout.world_size} GPU(s): {planner.verdict(best)}"
    trial = "\n".join(commands.trial_of(best)) or None
    data = {"plans": [other.to_dict() for other in found], "verdict": verdict, "trial": trial}
    if found:
        heading = plans.table(found)
    elif best.refusal:
        heading = "Nothing can run. The nearest is:"
    elif best.is_uncertain:
        heading = "Nothing is sure to fit. The nearest is:"
    else:
        heading = "Nothing fits. The nearest is:"
    paragraphs = [heading, textwrap.fill(verdict, 100), trial, textwrap.fill(best.on_speed, 100)]
    return data, "\n\n".join(filter(None, paragraphs))


def _fitting_plans(asked: Plan, only_strategy: str | None, args: argparse.Namespace) -> tuple[dict[str, Any], str]:
    rank_by = args.rank_by or "gpus"
    everything = planner.fit(asked, only=only_strategy, rank_by=rank_by)
    # Where there is memory to spare, it is faster without checkpointing.
    if rank_by != "gpus" and args.checkpointing is None and asked.setup.selective == "none":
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
    if rank_by == "gpus" and (fewer := search.uncertain_on_fewer(asked, best.layout.world_size, only=only_strategy)):
        page += f"\n\nIt may also fit on {fewer.layout.world_size} GPU(s), but that is uncertain. See:\n{fewer.command}"
    if len(shown) < len(everything):
        page += f"\n\n--all lists {len(everything) - len(shown)} more."
    return data, page


def configs_arguments(parser: argparse.ArgumentParser) -> None:
    from labkit.configs import templates

    parser.add_argument("folder", metavar="DIR", type=Path, help="The folder to write into.")
    add_flags(parser, options_of(templates.Request).values())


def configs(args: argparse.Namespace) -> int:
    """Write commented accelerate and DeepSpeed configs for each strategy. A file that you have edited is kept."""
    from labkit.configs import templates

    paths = templates.write(
        args.folder.expanduser().resolve(), **given(vars(args), options_of(templates.Request).values())
    )
    print(*paths.values(), sep="\n")
    return 0


def _if_given(name: str, **changes: Any) -> Option:
    """Return one of the planner's options, for a command that assumes nothing where it is left out."""
    without_default = replace(setups.OPTIONS[name], default=None, default_help="")
    return replace(without_default, **changes)


_ABOUT_THE_MODEL = (
    Option("model", None, Text("MODEL"), "Also check this model's layer classes and, given a card, that it fits."),
    _if_given("gpu", default_help="this machine's card, if it has one"),
    _if_given("gpus", help="The world size, for a DeepSpeed file that is examined on its own."),
    *(setups.OPTIONS[name] for name in ("method", "host_memory", "seq_len", "lora_rank")),
    _if_given("checkpointing", help="Whether the trainer's own activation checkpointing is on."),
    Option("quant_storage", None, rules.QUANT_STORAGE, "QLoRA's bnb_4bit_quant_storage, in a script of your own."),
)
_ABOUT_THE_RUN = (
    *(_if_given(name) for name in ("batch", "grad_accum", "precision", "optimizer")),
    Option("lr_scheduler_type", None, Text("NAME"), ""),
    Option("max_steps", None, Whole(1), ""),
    Option("warmup_steps", None, Whole(0), ""),
    *(Option(name, None, NOT_NEGATIVE, "") for name in ("learning_rate", "max_grad_norm", "weight_decay")),
    *(Option(name, None, NOT_NEGATIVE, "") for name in ("adam_beta1", "adam_beta2", "adam_epsilon")),
)


def doctor_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", metavar="FILE", type=Path, nargs="*", help="An accelerate or a DeepSpeed config.")
    add_flags(parser, _ABOUT_THE_MODEL)
    parser.add_argument("--json", action="store_true", help="Print the findings as JSON.")
    run = parser.add_argument_group("the trainer's options", "A DeepSpeed file must agree with each one that you give.")
    add_flags(run, _ABOUT_THE_RUN)


def doctor(args: argparse.Namespace) -> int:
    """With no file, report on this environment. With accelerate or DeepSpeed configs, find what is wrong in them.

    Exits 0 if there is no error (warnings allowed), 1 if there is one, and 2 if a file cannot be read.
    """
    options = given(vars(args), _ABOUT_THE_MODEL + _ABOUT_THE_RUN)
    if not args.files:
        return _report_on_environment(as_json=args.json)
    from labkit import machine
    from labkit.configs.doctor import examine_all

    # Refuse a misspelt card or model now, because the files may never make the doctor look at them.
    if args.gpu:
        cards.memory_of(args.gpu)
    if args.model:
        planner.load_shape(args.model)
    if args.model and not args.gpu and machine.card_count():
        options.update(gpu=machine.card_size(), card=machine.capability())
    with noise.output_to_stderr():
        findings = examine_all(args.files, **options)

    errors = [finding for finding in findings if finding.level == "error"]
    if args.json:
        print_json({"ok": not errors, "findings": [asdict(finding) for finding in findings]})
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
