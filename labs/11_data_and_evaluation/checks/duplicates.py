"""The check of the exercise on near-duplicates."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from fractions import Fraction

from labkit.checks.catalogue import exercise
from labkit.checks.compare import Wrong, demand
from labkit.checks.trial import Trial

_WORDS = ("send", "two", "red", "lamps", "to", "oslo", "please", "ship", "six", "green", "hats", "lima", "now", "and")
_MISTAKES = {
    "raw": "Normalise each text with words_of first.",
    "order": "The order of the words in an n-gram matters, and so do the gaps between them. Make each n-gram a tuple.",
    "last": "A text's last n-gram is missing. A text of k words has k - n + 1 of them.",
    "repeats": "An n-gram that appears twice in a text counts once. Use sets.",
    "smaller": "Divide by the size of the union, and not by the size of one text's set.",
    "sum": "Divide by the size of the union. The sum of the two sizes counts the shared n-grams twice.",
}


def _ngrams(text: str, n: int, mistake: str) -> Counter[str]:
    words = text.split() if mistake == "raw" else re.findall(r"\w+", text.lower())
    found = [" ".join(run) for run in zip(*(words[skip:] for skip in range(n)), strict=False)] or [" ".join(words)]
    if mistake == "order":
        found = [" ".join(sorted(ngram.split())) for ngram in found]
    if mistake == "last":
        found = found[:-1] or found
    return Counter(found if mistake == "repeats" else set(found))


def _similarity(first: str, second: str, n: int, mistake: str = "") -> Fraction:
    a, b = _ngrams(first, n, mistake), _ngrams(second, n, mistake)
    divisors = {"smaller": min(a.total(), b.total()), "sum": a.total() + b.total()}
    return Fraction((a & b).total(), divisors.get(mistake, (a | b).total()))


def _texts(trial: Trial, n: int, kind: str) -> list[str]:
    """Make a few texts, each with variants that range from very similar to hardly similar."""
    texts = []
    for _ in range(3):
        words = trial.random.sample(_WORDS, 7 + n)
        texts += [" ".join(words), f"{', '.join(words).upper()}!"]
        for kept in range(n + 1, len(words)):
            texts += [" ".join(words[:kept]), " ".join([*words[:kept], "thanks"])]
        texts += [" ".join(words[:4] * 3), " ".join(words[:4] * 2), " ".join(reversed(words))]
    if kind == "short":
        texts += ["Oslo", "OSLO!", "Lima", "to Oslo", "to Lima", "Oslo to", "toOslo", "...", "?"]
    trial.random.shuffle(texts)
    return texts


@exercise(
    {
        "pairs of words": (2, 0.5, "long"),
        "runs of four words, and a high threshold": (4, 0.75, "long"),
        "texts that are shorter than an n-gram": (3, 0.625, "short"),
    }
)
def near_duplicates(trial: Trial, n: int, threshold: float, kind: str) -> None:
    texts = _texts(trial, n, kind)
    got = [tuple(pair) for pair in trial.call(texts, n, threshold)]
    demand(all(i < j for i, j in got), "Each pair must be two different indices, with the smaller one first.")
    demand(len(set(got)) == len(got), "Some pairs are in your list twice.")

    def pairs(mistake: str = "") -> set[tuple[int, int]]:
        every_pair = itertools.combinations(range(len(texts)), 2)
        return {(i, j) for i, j in every_pair if _similarity(texts[i], texts[j], n, mistake) >= threshold}

    wrong = pairs() ^ set(got)
    if not wrong:
        return
    with_words = [pair for pair in wrong if all(re.search(r"\w", texts[index]) for index in pair)]
    i, j = min(with_words or wrong, key=lambda pair: len(texts[pair[0]]) + len(texts[pair[1]]))
    similarity = _similarity(texts[i], texts[j], n)
    hint = next((hint for mistake, hint in _MISTAKES.items() if pairs(mistake) == set(got)), "")
    if not hint and similarity == threshold:
        hint = "A similarity that equals the threshold is enough."
    if not hint and min(len(texts[i].split()), len(texts[j].split())) < n:
        hint = "A text with fewer than n words has exactly one n-gram, which holds all its words in order."
    verb = "lists" if (i, j) in got else "leaves out"
    raise Wrong(
        f"With n = {n}, the texts {texts[i]!r} and {texts[j]!r} have the similarity {similarity}. "
        f"The threshold is {threshold}, and your answer {verb} that pair. {hint}".strip(),
        hint,
    )
