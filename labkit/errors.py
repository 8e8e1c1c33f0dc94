"""The error for a user's mistake."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """Bad input. Commands print its one sentence and exit with status 2."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A suffix for an error message that names the nearest choice, or nothing."""
    near = difflib.get_close_matches(word, list(choices), n=1)
    return f" (did you mean {near[0]}?)" if near else ""
