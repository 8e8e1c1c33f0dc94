"""Copy the student notebooks into a folder. A notebook that you have edited is never replaced."""

from __future__ import annotations

import argparse
from pathlib import Path

from labkit import handouts
from labkit.course import labs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path)


def run(args: argparse.Namespace) -> int:
    contents = {path.name: path.read_text(encoding="utf-8") for path in labs.student_notebooks().values()}
    for name, outcome in handouts.hand_out(args.folder.expanduser(), contents).items():
        print(f"{outcome:<10}{args.folder / name}{'  (it holds your work)' if outcome == 'kept' else ''}")
    return 0
