"""`make mutants` makes the changes that it promises, and reports a check that has a hole."""

import argparse
import ast
import dataclasses

import pytest

from labkit.labs.common.mutants import __main__ as command
from labkit.labs.common.mutants import assumptions, edits
from labkit.labs.common.mutants.code import Cell
from tests.support.answers import EXERCISES

CELL = """def share(values, size, group):
    given = 3 - 1
    ### BEGIN SOLUTION
    dist.all_reduce(values, group=group)
    return values[0] / size
    ### END SOLUTION
"""


def test_each_mutant_changes_the_solution_and_leaves_the_given_code():
    sources = [mutant.source for mutant in edits.mutants(Cell(CELL))]
    assert all("given = 3 - 1" in source and source != CELL for source in sources)
    changed = [ast.unparse(ast.parse(source)) for source in sources]
    for line in ("pass", "dist.all_reduce(values)", "values[0] * size", "values[1] / size"):
        assert any(line in source for source in changed), line


@pytest.mark.parametrize(("sizes", "labels"), [([2, 2], ["in share: size is fixed"]), ([2, 3], [])])
def test_an_argument_is_fixed_only_if_the_check_never_varies_it(sizes, labels):
    def passes(source):
        names = {"dist": argparse.Namespace(all_reduce=lambda values, group: None)}
        exec(source, names)
        return all(names["share"]([6], size, object()) == 6 / size for size in sizes)

    assert [mutant.label for mutant in assumptions.mutants(Cell(CELL), passes)] == labels


@pytest.mark.slow
def test_a_check_with_one_case_left_has_a_hole(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(command, "CAUGHT", tmp_path)
    whole, options = EXERCISES["zigzag"], argparse.Namespace(resume=False)
    assert command.examine(whole, options) == 0
    assert command.examine(dataclasses.replace(whole, cases={"two ranks": (2,)}), options) > 0
    assert "passes: 'in zigzag: ranks is fixed'" in capsys.readouterr().out
