"""A fault of the machine is told from a student's mistake by its kind, whatever its hint says."""

import errno
import os
import signal

import pytest

from labkit.checks import judging
from labkit.checks.answers import Answer
from labkit.checks.catalogue import Exercise
from labkit.checks.compare import Wrong
from labkit.checks.verdicts import CaseResult, Verdict
from labkit.classroom.grading import faults
from labkit.ranks.faults import Fault, RankError, ServerStopped, errno_of


def rank_error(reason="exception", **details):
    return RankError("Any words.", Fault(0, reason, "Any words.", **details))


def reworded(cause):
    """A check may catch a rank's error, and give a hint of its own."""
    wrong = Wrong("A better hint.")
    wrong.__context__ = cause
    return wrong


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (Wrong("It was killed by SIGKILL."), "wrong"),
        (FileNotFoundError(errno.ENOENT, "The answer wrote no file."), "wrong"),
        (ImportError("A library of the check's."), "machine"),
        (rank_error(exception="OSError", errno=errno.ENOSPC), "machine"),
        (rank_error(exception="OSError", errno=errno.ENOENT), "exception"),
        (rank_error(exception="RuntimeError", errno=errno.EADDRINUSE), "shortage"),
        (rank_error("died", exit_code=-signal.SIGKILL), "killed"),
        (rank_error("died", exit_code=-signal.SIGSEGV), "exception"),
        (reworded(rank_error(errno=errno.ENOSPC)), "machine"),
        (reworded(rank_error("deadlock")), "wrong"),
        (ServerStopped(), "killed"),
    ],
)
def test_a_failure_gets_its_kind_from_its_cause(error, kind):
    def examine(_):
        raise error

    verdict = judging.judge(Exercise("any", "00", examine, {"one": ()}, ()), Answer(b""), seed=0)
    assert verdict.cases[0].kind == kind


def test_a_librarys_error_has_the_systems_number():
    assert errno_of(RuntimeError(f"bind: {os.strerror(errno.EADDRINUSE)}")) == errno.EADDRINUSE
    assert errno_of(OSError(errno.EIO, "Other words.")) == errno.EIO and errno_of(ValueError("No.")) is None


def test_only_the_kind_decides_whether_the_machine_is_suspected():
    def verdicts(kind, hint="Any words."):
        return [Verdict("any", [CaseResult("one", False, hint, kind=kind)])]

    assert not faults.may_be_the_machines(verdicts("wrong", "SIGKILL. No space left on device."))
    assert faults.may_be_the_machines(verdicts("killed")) and faults.may_be_the_machines(verdicts("shortage"))
    with pytest.raises(faults.MachineFault):
        faults.may_be_the_machines(verdicts("machine"))
