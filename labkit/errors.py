"""The error for a user's mistake, and how to know a full disk."""

import difflib
import errno
import os
import re
from collections.abc import Iterable


class UserError(ValueError):
    """Bad input. Commands print its one sentence and exit with status 2."""


class TooLarge(UserError):
    """Input past a stated limit. No other reader should be given a try at it."""


class Preempted(Exception):
    """A run has stopped at SIGTERM, after saving. Commands print its sentence and exit with status 143."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A suffix for an error message that names the nearest choice, or nothing."""
    near = difflib.get_close_matches(word, list(choices), n=1)
    return f" (did you mean {near[0]}?)" if near else ""


_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# safetensors and Arrow repeat the system's words. torch.save says only that a write came up short.
_NO_ROOM_IN_WORDS = re.compile("|".join([*map(os.strerror, _NO_ROOM), "file write failed", r"unexpected pos \d+ vs"]))


def is_full_disk(error: BaseException | None) -> bool:
    """Whether this error, or one that led to it, is a write that found no room."""
    while error is not None:
        if isinstance(error, OSError) and error.errno in _NO_ROOM:
            return True
        if not isinstance(error, UserError) and _NO_ROOM_IN_WORDS.search(str(error)):  # ours may quote a user's text
            return True
        error = error.__context__
    return False
