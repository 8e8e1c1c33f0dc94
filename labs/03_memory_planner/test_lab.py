import pytest

from labkit import labs
from labkit.classroom import build

LAB = labs.of_file(__file__)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_check_measures_the_step_that_the_lab_shows(checkpointing):
    cells = build.solved(LAB).cells
    names = {"TIER": "cpu"}
    for cell in (c for c in cells if "setup" in c.metadata.get("tags", ()) or c.source.startswith("def watch_step")):
        exec(cell.source, names)
    sizes = (200, 90, 16, 48, 3, checkpointing)
    assert names["watch_step"](*sizes).peak == LAB.module("checks")._measured_peak(*sizes)
