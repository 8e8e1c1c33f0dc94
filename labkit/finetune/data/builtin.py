"""The built-in task: turn a customer's request into an order slip.

    Please send three red lamps to Oslo.   ->   Oslo | lamps | 3

Every request has exactly one right slip, so a program can check a model's answers.
"""

from __future__ import annotations

import itertools
import random

from labkit.errors import UserError
from labkit.planner.commands import LONG_DATASET

Conversation = list[dict[str, str]]

SYSTEM = "Write the order slip."
CITIES = "Oslo Lima Paris Cairo Tokyo Berlin Madrid Delhi Rome Boston Dublin Vienna".split()  # noqa: SIM905
GOODS = "lamps chairs tables clocks boxes kites drums bowls hats pens cups bags".split()  # noqa: SIM905
COLOURS = ["red", "blue", "green", "white"]
COUNTS = {"two": 2, "three": 3, "four": 4, "five": 5, "six": 6, "seven": 7, "eight": 8, "nine": 9}
REQUESTS = [
    "Please send {count} {colour} {goods} to {city}.",
    "Our shop in {city} needs {count} {colour} {goods}.",
    "Can you ship {count} {colour} {goods} to {city}?",
    "We are out of {colour} {goods} in {city}, so send {count}.",
]
HELD_OUT = 128
LONG = LONG_DATASET  # the name by which --dataset asks for `long_texts`


def training_examples(count: int | None = None, seed: int = 0) -> list[Conversation]:
    """Return up to 1,024 conversations. None of their slips is in `held_out_examples`, whatever the seeds."""
    orders = _orders()[HELD_OUT:]
    rng = random.Random(seed)
    rng.shuffle(orders)
    return [_conversation(*order, rng) for order in orders[:count]]


def held_out_examples(count: int = 16, seed: int = 0) -> list[Conversation]:
    """Return up to 128 conversations whose slips are never among the training examples."""
    if not 1 <= count <= HELD_OUT:
        raise UserError(f"There are {HELD_OUT} held-out orders, and you asked for {count}.")
    rng = random.Random(seed)
    return [_conversation(*order, rng) for order in _orders()[:count]]


def long_texts(tokens: int) -> list[str]:
    """Return texts of requests and slips, each with at least `tokens` words and so with at least that many tokens.

    They are for testing a plan and timing a step, which rows of a few dozen tokens cannot do.
    """
    rng = random.Random(0)
    entries = [f"{request['content']} {slip['content']}" for _, request, slip in training_examples()]
    fewest_words = min(len(entry.split()) for entry in entries)
    count = max(16, min(256, 2**19 // tokens))
    return ["\n".join(rng.choices(entries, k=tokens // fewest_words + 1)) for _ in range(count)]


def _orders() -> list[tuple[str, str, str]]:
    orders = list(itertools.product(CITIES, GOODS, COUNTS))
    random.Random(0).shuffle(orders)
    return orders


def _conversation(city: str, goods: str, count: str, rng: random.Random) -> Conversation:
    request = rng.choice(REQUESTS).format(city=city, goods=goods, count=count, colour=rng.choice(COLOURS))
    return [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": request},
        {"role": "assistant", "content": f"{city} | {goods} | {COUNTS[count]}"},
    ]
