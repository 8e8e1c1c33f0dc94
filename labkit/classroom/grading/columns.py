"""Which assignment of a Canvas sheet is which lab. A wrong guess would overwrite another grade, so doubt means no."""

from __future__ import annotations

import re

from labkit import labs

_OTHER_WORK = re.compile(
    r"\b(quiz\w*|exam\w*|midterm|test|attendance|participation|reading|survey|discussion|pre ?lab)\b"
)
_NUMBERED = re.compile(r"\b(?:lab|labs|labkit|labor|laboratory|notebook) ?0*(\d+)\b")


def _words(title: str) -> str:
    """Without Canvas's own number for the assignment."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"\(\d+\)$", "", title).casefold().replace("&", " and ")))


def _labs_named_in(title: str) -> set[str]:
    """By number or by name. "Lab 1: Data parallel" names two, since a course may number the labs its own way."""
    words = _words(title)
    by_name = {lab.number for lab in labs.everything().values() if re.search(rf"\b{_words(lab.topic)}", words)}
    return by_name | {number.zfill(2) for number in _NUMBERED.findall(words)}


def certain_for(lab: str, titles: list[str], *, may_take_the_only_one: bool) -> str | None:
    possible = [title for title in titles if not _OTHER_WORK.search(_words(title))]
    named = [title for title in possible if _labs_named_in(title) == {lab}]
    if len(named) == 1:
        return named[0]
    if may_take_the_only_one and len(titles) == len(possible) == 1 and not _labs_named_in(titles[0]):
        numbers = {number.zfill(2) for number in re.findall(r"\b0*(\d{1,2})\b", _words(titles[0]))}
        return titles[0] if numbers <= {lab} else None
    return None
