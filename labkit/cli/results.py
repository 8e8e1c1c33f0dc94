"""The commands `labkit merge` and `labkit chat`, which use what a run has saved."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from labkit import noise
from labkit.arguments import integer, not_negative
from labkit.errors import UserError


def _add_run_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "run", metavar="RUN", type=Path, help="a run's folder, one of its checkpoints, or a model's or adapter's folder"
    )
    add("--base", metavar="MODEL", help="the base model, if it is no longer where the run found it")
    add("--trust-remote-code", action="store_true", help="let the model's repository run its own code")


def _find(args: argparse.Namespace) -> Any:
    if not args.run.expanduser().is_dir():  # before the slow imports
        raise UserError(f"{args.run} is not a folder.")
    noise.hush(in_our_trainer=True)
    noise.quieten_hugging_face()
    from labkit.finetune.training import results
    from labkit.migrate.checkpoints import Opener

    return results.find(args.run.expanduser(), Opener(), base=args.base, trust_remote_code=args.trust_remote_code)


def merge_arguments(parser: argparse.ArgumentParser) -> None:
    _add_run_arguments(parser)
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="a new folder for the model")
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16"),
        help="the type of the saved weights: bfloat16 rounds the merged weights, float32 does not (default: as trained)",
    )


def merge(args: argparse.Namespace) -> int:
    """Write a run's result as one model that plain transformers loads, with any adapter merged into its weights."""
    result = _find(args)
    from labkit.finetune.training import merging

    gap = merging.merge(result, args.out.expanduser(), args.dtype)
    print(f"Wrote the model of {result.folder} to {args.out}.")
    if gap is not None:
        print(f"On a test sentence, its logits are within {gap:.1e} of the adapter's.")
    return 0


def chat_arguments(parser: argparse.ArgumentParser) -> None:
    _add_run_arguments(parser)
    add = parser.add_argument
    add(
        "--prompt",
        metavar="TEXT",
        action="append",
        help="send this message instead of reading lines; it may be repeated",
    )
    add("--system", metavar="TEXT", help="the system message, which should be the one that the model was trained with")
    add("--max-new-tokens", metavar="N", type=integer(1), default=256, help="the longest reply (default: 256)")
    add("--temperature", type=not_negative, default=0.0, help="0 always takes the likeliest token (default: 0)")


def chat(args: argparse.Namespace) -> int:
    """Talk to a run's result. Each line is a message; /new forgets the conversation, and /quit or Ctrl-D ends it."""
    result = _find(args)
    import torch
    from transformers import TextStreamer

    from labkit.finetune.data.summary import printable
    from labkit.finetune.models import generation
    from labkit.finetune.training import results

    class Streamer(TextStreamer):
        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            super().on_finalized_text(printable(text), stream_end)

    model, tokenizer = results.load(result, "cuda" if torch.cuda.is_available() else "cpu")
    streamer = Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True) if sys.stdout.isatty() else None
    opening = [{"role": "system", "content": args.system}] if args.system else []
    messages = list(opening)
    for line in args.prompt or _typed_lines():
        if line == "/new":
            messages = list(opening)
            continue
        messages.append({"role": "user", "content": line})
        text, has_ended = generation.reply(
            model,
            tokenizer,
            messages,
            max_new_tokens=args.max_new_tokens,
            temperature=args.temperature,
            streamer=streamer,
        )
        messages.append({"role": "assistant", "content": text})
        if streamer is None:
            print(printable(text), flush=True)
        if not has_ended:
            print("(The model had not stopped: --max-new-tokens allows a longer reply.)", file=sys.stderr)
    return 0


def _typed_lines() -> Iterator[str]:
    at_a_terminal = sys.stdin.isatty()
    if at_a_terminal:
        print("/new forgets the conversation, and /quit ends it.")
    while True:
        try:
            line = input("> " if at_a_terminal else "").lstrip("\ufeff").strip()
        except EOFError:
            return
        if line == "/quit":
            return
        if line:
            yield line
