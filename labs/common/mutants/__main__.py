"""Try the mutants of each exercise's answer, and list those that pass with no reason given."""

from __future__ import annotations

import argparse
import dataclasses
import hashlib
import sys
from collections import Counter
from collections.abc import Sequence

from labkit import labs
from labkit.arguments import Parser, run_command
from labkit.checks import answers, catalogue, judging
from labkit.classroom import build

from ..answers import load_answers
from . import assumptions, edits
from .code import Cell, Mutant

CAUGHT = labs.ROOT / "build" / "mutants"  # has an empty file for each mutant that has failed, named by its hash
SEEDS = (1, 2)  # A mutant passes if it passes with each seed.


class Judge:
    """Runs one exercise's check on versions of its answer."""

    def __init__(self, exercise: catalogue.Exercise) -> None:
        self.exercise = exercise

    def passes(self, source: str, seeds: Sequence[int] = SEEDS) -> bool:
        name = self.exercise.name
        try:
            answer = load_answers(labs.find(self.exercise.lab), {name: lambda _: source}, last=name)[name]
        except Exception:
            return False  # The cell itself cannot run.
        packed = answers.pack(self.exercise, answer)
        for seed in seeds[:1] if self.exercise.is_script else seeds:  # A script takes too long to launch twice.
            if failed := judging.first_failure(self.exercise, packed, seed):
                # The case that has caught this mutant is the most likely one to catch the next, so it goes first.
                cases = {failed.name: self.exercise.cases[failed.name]} | self.exercise.cases
                self.exercise = dataclasses.replace(self.exercise, cases=cases)
                return False
        return True


def mutants_of(judge: Judge) -> list[Mutant]:
    cells = build.solved(labs.find(judge.exercise.lab)).cells
    cell = Cell(next(cell.source for cell in cells if cell.id == judge.exercise.name))
    found = [*assumptions.mutants(cell, judge.passes), *edits.mutants(cell)]
    counts: Counter[str] = Counter()
    numbered = []
    for mutant in found:
        counts[mutant.label] += 1
        suffix = f" (place {counts[mutant.label]})" if counts[mutant.label] > 1 else ""
        numbered.append(Mutant(mutant.label + suffix, mutant.source))
    return numbered


def examine(exercise: catalogue.Exercise, options: argparse.Namespace) -> int:
    """Print what became of the exercise's mutants, and return how many need our attention."""
    judge = Judge(exercise)
    mistakes = labs.find(exercise.lab).module("mistakes")
    reasons = getattr(mistakes, "RIGHT_MUTANTS", {}).get(exercise.name, {})
    mutants = mutants_of(judge)
    problems = [f"no longer exists: {label!r}" for label in reasons.keys() - {mutant.label for mutant in mutants}]
    passed = 0
    for mutant in mutants:
        mark = CAUGHT / hashlib.sha256(mutant.source.encode()).hexdigest()[:20]
        has_reason = mutant.label in reasons
        if options.resume and (mark.exists() or has_reason):
            passed += has_reason
        elif judge.passes(mutant.source):
            passed += 1
            mark.unlink(missing_ok=True)
            if not has_reason:
                problems.append(f"passes: {mutant.label!r}")
        elif has_reason:
            problems.append(f"is listed as right, but fails: {mutant.label!r}")
        else:
            mark.touch()
    summary = f"lab {exercise.lab}, {exercise.name}: {len(mutants)} mutants, {passed} pass"
    print(summary, *problems, sep="\n    ", flush=True)
    return len(problems)


def _run(options: argparse.Namespace) -> int:
    chosen = labs.numbers(options.labs) or list(labs.everything())
    if options.only:
        exercises = [catalogue.find(name) for name in options.only]
    else:
        exercises = [exercise for exercise in catalogue.everything().values() if exercise.lab in chosen]
    CAUGHT.mkdir(parents=True, exist_ok=True)
    problems = sum(examine(exercise, options) for exercise in exercises)
    if problems:
        print(f"For each of these {problems}, mend the check, or give the reason in RIGHT_MUTANTS in mistakes.py.")
    return 1 if problems else 0


if __name__ == "__main__":
    parser = Parser(prog="make mutants", description=__doc__)
    parser.add_argument("labs", metavar="LAB", nargs="*", help="such as 00 01, or 00-03 (default: all)")
    parser.add_argument("--only", metavar="EXERCISE", nargs="+", help="try only these exercises")
    parser.add_argument("--resume", action="store_true", help="skip the mutants that failed before, or have a reason")
    sys.exit(run_command(parser.prog, lambda: _run(parser.parse_args())))
