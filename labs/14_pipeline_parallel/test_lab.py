import pytest

from labkit import labs
from tests.support.lab_scripts import require_same_as_one_process


@pytest.mark.slow
def test_the_script_trains_and_saves_a_tied_model_as_one_process_does(tmp_path):
    require_same_as_one_process(labs.of_file(__file__), tmp_path, 3, "--depths", 1, 2, 0)
