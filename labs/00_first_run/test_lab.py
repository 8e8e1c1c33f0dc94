import json
import re

import pytest

from labkit import labs
from labkit.classroom import build
from tests.support.answers import exercises_of
from tests.support.notebooks import run

LAB = labs.of_file(__file__)


def right_before_and_after(executed):
    return map(int, re.search(r"(\d+) of 16 right before, (\d+) after", json.dumps(executed)).groups())


def examine_offline_run(executed):
    """tests/labs/test_runs.py calls this with its run of the lab."""
    _, after = right_before_and_after(executed)
    assert "Offline:" in json.dumps(executed) and after >= 12


@pytest.mark.slow
def test_the_lab_fine_tunes_a_real_model_with_the_real_launcher(tmp_path):
    bare = {"PATH": "/usr/bin:/bin"}  # the environment is not activated
    outcome, executed = run(build.solved(LAB), tmp_path, bare)
    before, after = right_before_and_after(executed)
    assert outcome["checks_passed"] == len(exercises_of(LAB)) and before <= 2 and after >= 12
