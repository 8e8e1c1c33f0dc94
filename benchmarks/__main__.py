"""Time labkit against its peers on this machine: `make bench`. Close other programs first."""

from __future__ import annotations

import sys
from dataclasses import asdict

import benchmarks
from labkit import machine, noise
from labkit.arguments import Parser, print_json, run_command


def compare(names: list[str], json: bool) -> int:
    noise.hush()
    results = []
    skipped = {}
    for name in benchmarks.choose(names):
        print(f"running {name} ...", file=sys.stderr, flush=True)
        try:
            comparisons = benchmarks.run(name)
        except benchmarks.Skipped as reason:
            skipped[name] = str(reason)
            text = f"{name} was skipped: {reason}"
        else:
            results += [{"name": name, **asdict(each), "ratio": each.ratio, "met": each.met} for each in comparisons]
            text = "\n".join(map(str, comparisons))
        if not json:
            print(text, flush=True)
    if json:
        where = {"hardware": machine.hardware(), "versions": machine.versions()}
        print_json({"results": results, "skipped": skipped, **where})
    return 0


if __name__ == "__main__":
    parser = Parser(prog="benchmarks", description=__doc__)
    choices = ", ".join(benchmarks.BENCHMARKS)
    parser.add_argument("names", metavar="NAME", nargs="*", help=f"any of {choices} (default: all but the longest)")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    sys.exit(run_command(parser.prog, lambda: compare(**vars(parser.parse_args()))))
