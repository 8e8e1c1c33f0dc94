"""Show what a model would learn from a data file, before any training."""

from __future__ import annotations

import argparse
import itertools
import json
import statistics

from labkit import noise
from labkit.arguments import whole
from labkit.errors import UserError
from labkit.training import conversations, encoding, models, options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="FILE", help="JSONL, JSON, CSV, parquet or text; or a Hub id, or builtin")
    options.add_reading(parser)
    parser.add_argument("--example", metavar="N", type=whole(1), default=1, help="the row to show (default: 1)")
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def run(args: argparse.Namespace) -> int:
    data = conversations.from_options(args)
    if args.example > len(data.examples):
        raise UserError(f"--example is {args.example}, and there are {len(data.examples)} rows.")
    noise.hush()
    models.quieten()
    tokenizer = models.load_tokenizer(args.model, trust_remote_code=args.trust_remote_code)
    encoded = encoding.encode_all(data.examples, tokenizer, args.max_length)
    ids, labels = (part[: args.max_length] for part in encoding.encode(data.examples[args.example - 1], tokenizer))
    learned = [i > 0 and label != encoding.IGNORED for i, label in enumerate(labels)]
    runs = itertools.groupby(zip(ids, learned, strict=True), key=lambda pair: pair[1])
    spans = [{"text": tokenizer.decode([token for token, _ in run]), "loss": loss} for loss, run in runs]
    lengths = {"min": min(encoded.lengths), "median": statistics.median(encoded.lengths), "max": max(encoded.lengths)}
    report = {
        "format_version": 1,
        "format": data.format,
        "rows": len(data.examples),
        "sha256": data.sha256,
        "model": args.model,
        "lengths": lengths,
        "truncated": encoded.truncated,
        "nothing_to_learn": encoded.dropped,
        "loss_tokens": sum(label != encoding.IGNORED for row in encoded.rows for label in row["labels"][1:]),
        "example": {"input_ids": ids, "loss": learned, "spans": spans},
    }
    if args.json:
        print(json.dumps(report, indent=1))
        return 0
    print(f"{report['rows']:,} rows of {data.format}, sha256 {data.sha256[:16]}")
    print(f"Tokens in a row, for {args.model}: from {lengths['min']} to {lengths['max']}, median {lengths['median']:g}")
    print(
        f"At --max-length {args.max_length}, {encoded.truncated} rows are cut short, and {encoded.dropped} keep nothing to learn."
    )
    print(f"\nRow {args.example}, with the tokens that carry loss in [[ ]]:")
    text = "".join(f"[[{span['text']}]]" if span["loss"] else span["text"] for span in spans)
    print("".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text))
    return 0
