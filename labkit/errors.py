"""The errors that commands report in one sentence, with no traceback."""

import difflib
import errno
import os
import re
from collections.abc import Iterable


class UserError(ValueError):
    """The user's input is wrong. A command prints the message and exits with status 2."""


class TooLarge(UserError):
    """The input is larger than a stated limit."""


class Preempted(Exception):
    """A run has stopped at SIGTERM, after saving. Commands print its sentence and exit with status 143."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return words for the end of an error message that name the nearest choice, or nothing if none is near."""
    near = difflib.get_close_matches(word, list(choices), n=1)
    return f" (did you mean {near[0]}?)" if near else ""


_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# safetensors and Arrow repeat the system's words. torch.save says only that a write came up short.
_NO_ROOM_IN_WORDS = re.compile("|".join([*map(os.strerror, _NO_ROOM), "file write failed", r"unexpected pos \d+ vs"]))


def is_full_disk(error: BaseException | None) -> bool:
    """Tell whether this error, or an error that led to it, comes from a full disk."""
    while error is not None:
        if isinstance(error, OSError) and error.errno in _NO_ROOM:
            return True
        if not isinstance(error, UserError) and _NO_ROOM_IN_WORDS.search(str(error)):  # ours may quote a user's text
            return True
        error = error.__context__
    return False
