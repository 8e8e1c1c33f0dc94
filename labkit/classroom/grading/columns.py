"""Find a lab's column in a Canvas sheet. A wrong guess would overwrite another grade, so only a sure match counts."""

from __future__ import annotations

import re

from labkit import labs

_OTHER_WORK = re.compile(
    r"\b(quiz\w*|exam\w*|midterm|test|attendance|participation|reading|survey|discussion|pre ?lab)\b"
)
_NUMBERED = re.compile(r"\b(?:lab|labs|labkit|labor|laboratory|notebook) ?0*(\d+)\b")


def _words(title: str) -> str:
    """Return the words of a column's title, in lower case, without Canvas's number for the assignment."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"\(\d+\)$", "", title).casefold().replace("&", " and ")))


def _labs_named_in(title: str) -> set[int]:
    """Return the labs that a title names. Its number and its topic may differ, if a course has its own numbers."""
    words = _words(title)
    by_name = {int(lab.number) for lab in labs.everything().values() if re.search(rf"\b{_words(lab.topic)}", words)}
    return by_name | set(map(int, _NUMBERED.findall(words)))


def certain_for(lab: str, titles: list[str], *, may_take_the_only_one: bool) -> str | None:
    """Return the title of the column that certainly belongs to this lab, or None."""
    possible = [title for title in titles if not _OTHER_WORK.search(_words(title))]
    named = [title for title in possible if _labs_named_in(title) == {int(lab)}]
    if len(named) == 1:
        return named[0]
    if may_take_the_only_one and len(titles) == len(possible) == 1 and not _labs_named_in(titles[0]):
        numbers = set(map(int, re.findall(r"\b0*(\d{1,2})\b", _words(titles[0]))))
        return titles[0] if numbers <= {int(lab)} else None
    return None
