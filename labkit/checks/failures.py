"""Turn the error that ended a case into a hint for the student, and a kind for the grader."""

from __future__ import annotations

import signal

from labkit.checks.compare import Malformed, Wrong
from labkit.checks.verdicts import DOUBTFUL, Kind
from labkit.ranks import faults, source
from labkit.ranks.diagnosis import ADVICE_ON_TIME
from labkit.ranks.faults import Fault, RankError, ServerStopped

_MISTAKES = {
    "skipped": "A rank skips a call that the other ranks make.",
    "mismatch": "The ranks make the same call with arguments that do not match.",
    "order": "The ranks make their calls in different orders.",
    "deadlock": "The ranks end in a deadlock.",
    "timeout": "It runs out of time.",
}
_MACHINES_ERRORS = (OSError, PermissionError, BlockingIOError, ImportError, ModuleNotFoundError, MemoryError)


def explain(error: Exception) -> tuple[str, str]:
    """Return the hint for a case that ended in this error, and the mistake if it can be named more briefly."""
    if isinstance(error, Wrong):
        return str(error), error.mistake
    if isinstance(error, ServerStopped):
        return "Your answer ended the process that starts ranks.", ""
    if isinstance(error, RankError):
        return _explain_fault(error)
    if kind_of(error) != "wrong":
        return f"The check could not run on this machine, which is not your answer's fault: {error}", ""
    # An answer can return anything at all, and the check then trips over it. Only the instructor sees that error.
    return str(Malformed.causing(error)), f"The result has the wrong form ({type(error).__name__}: {error})."


def _explain_fault(error: RankError) -> tuple[str, str]:
    fault = error.fault
    if fault.exception in (Wrong.__name__, Malformed.__name__):  # The probe has seen the mistake, inside the rank.
        return fault.message, ""
    if not fault.exception:
        # Which rank is blamed can differ between two runs of the same code, so the mistake names no rank.
        return str(error).replace(ADVICE_ON_TIME, "Look for a loop that never ends."), _MISTAKES.get(fault.reason, "")
    # Where the other ranks were helps with a hang, but it only repeats an exception.
    raised = str(error).partition("\n\nWhere each rank was:")[0]
    if fault.exception == NotImplementedError.__name__ and not fault.message:  # torch's own always have a message.
        where = raised.partition("\n")[2]
        return f"A `raise NotImplementedError` is still there. Delete it, once you have written that part.\n{where}", ""
    if not source.users_frames(fault.stack):
        raised = f"Your code ran, but a library refused what it had made: {raised}"
    return raised, f"It raises {fault.exception}: {fault.message}"


def has_no_known_cause(error: Exception) -> bool:
    """Return whether the hint for this error says only that the result is wrong, and not why."""
    if isinstance(error, Wrong):
        return error.difference is not None and not error.mistake
    if isinstance(error, RankError):
        return error.exception == Malformed.__name__
    return kind_of(error) == "wrong"


def kind_of(error: Exception) -> Kind:
    if isinstance(error, RankError):
        return _kind_of_fault(error.fault)
    if isinstance(error, ServerStopped):
        return "killed"
    # This process runs none of the answer's code, so the answer cannot have caused these.
    if type(error) in _MACHINES_ERRORS:
        return "machine"
    if isinstance(error.__context__, RankError):  # The check has caught a rank's failure, to give a better hint.
        cause = _kind_of_fault(error.__context__.fault)
        if cause == "machine" or cause in DOUBTFUL:
            return cause
    return kind_of_errno(faults.errno_of(error)) or "wrong"


def _kind_of_fault(fault: Fault) -> Kind:
    if kind := kind_of_errno(fault.errno):
        return kind
    if fault.exit_code == -signal.SIGKILL:
        return "killed"
    if fault.exception in (Wrong.__name__, Malformed.__name__):
        return "wrong"
    if fault.reason in ("exception", "died"):
        return "exception"
    return "timeout" if fault.reason == "timeout" else "collectives"


def kind_of_errno(number: int | None) -> Kind:
    """Return the kind of a failure with this error number, or "" if the number does not point to the machine."""
    if number in faults.BROKEN:
        return "machine"
    return "shortage" if number in faults.SHORTAGES else ""
