"""Settings and fixtures for all the tests: those in tests/, and those in a lab's own folder."""

import os
import sys

import pytest
from hypothesis import settings

from labkit import labs, noise
from labkit.cli import main
from tests import support

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
noise.hush()
# The tests keep many more processes busy than there are cores. A thread that spins while it waits, as OpenMP's and
# gloo's do, then takes the time of the very thread that it waits for. All the tests' processes inherit these two.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
if sys.platform == "linux":
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # a thread that wakes does not push another aside


def pytest_addoption(parser):
    parser.addoption("--labs", default="", help="run only the tests of these labs, such as 13 or 00-03")


def pytest_collection_modifyitems(config, items):
    names = [labs.find(number).name for number in labs.numbers([config.getoption("--labs")])]
    if names:
        items[:] = [item for item in items if any(name in item.nodeid for name in names)]


def pytest_sessionfinish():
    support.until_the_end.close()


@pytest.fixture
def cli(capsys):
    """Call `labkit ...` in this process, and return its status, output and errors."""

    def call(*words):
        status = main([str(word) for word in words])
        return status, *capsys.readouterr()

    return call
