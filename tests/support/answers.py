"""Make other answers than ours, by editing the cells of a lab's source."""

import re

import pytest

from labkit import labs
from labkit.checks import catalogue
from labkit.classroom import build
from labkit.labs.common.answers import load_answers

EXERCISES = catalogue.everything()


def exercises_of(lab):
    return [name for name, exercise in EXERCISES.items() if exercise.lab == lab.number]


def lab_of(exercise):
    return labs.find(EXERCISES[exercise].lab)


def answer(exercise, edit=str, **others):
    """Return our answer, with its cell passed through `edit`. `others` are edits of other exercises' cells."""
    return load_answers(lab_of(exercise), {exercise: edit, **others})[exercise]


def replacing(old, new):
    def edit(code):
        assert old in code
        return code.replace(old, new)

    return edit


def solution(new):
    """Return an edit that writes `new` in the place of each marked solution."""
    return lambda code: re.sub(r"^( *)### BEGIN SOLUTION.*?### END SOLUTION", new, code, flags=re.S | re.M)


BLANK = solution(build.STUDENTS)

# `make test LABS=13` runs the tests that have that lab's name in their id or their path.
each_lab = pytest.mark.parametrize("lab", labs.everything().values(), ids=lambda lab: lab.name)
