"""An exercise's ladder of hints: how it stands in the notebook, and `labkit.hint`, which shows one step at a time."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from labkit.checks import scaffolds
from labkit.errors import UserError, did_you_mean

STEPS = ("a question to think about", "the approach", "a worked case or an outline")
_shown: Counter[str] = Counter()  # how many of each exercise's hints this kernel has shown


class Text(str):
    """Markdown that a notebook renders, and that a terminal shows without quotes."""

    def __repr__(self) -> str:
        return str(self)

    def _repr_markdown_(self) -> str:
        return str(self)


def as_cell(hints: Sequence[str]) -> str:
    """Return the text of a notebook's cell. Each hint is folded inside the one before, so they open one at a time."""
    opened = [f"<details><summary>{_title(step)}</summary>\n\n{text}\n\n" for step, text in enumerate(hints)]
    return "".join(opened) + "\n".join(["</details>"] * len(hints))


def _title(step: int) -> str:
    return f"Hint {step + 1} of {len(STEPS)}: {STEPS[step]}"


def ladder(exercise: str) -> list[str]:
    """Return the exercise's hints from the notebook that students get. An exercise with none gives an empty list."""
    cell = scaffolds.handout_with(exercise).hints.get(exercise, "")
    _, *hints = re.split(r"<details><summary>.*</summary>", cell.replace("</details>", ""))
    return [text.strip() for text in hints]


def exercise_named(name: str) -> str:
    """Return the exercise that a student means. They may give its name, or the name of its function or script."""
    name = str(getattr(name, "__name__", name))
    answer_names = scaffolds.all_answer_names()
    if name in answer_names:
        return name
    matches = [exercise for exercise, answer_name in answer_names.items() if answer_name == name]
    if len(matches) != 1:
        raise UserError(f"There is no exercise named {name!r}{did_you_mean(name, answer_names)}.")
    return matches[0]


def hint(name: str) -> Text:
    """Return the next hint for an exercise. After the last hint, return all of them together."""
    exercise = exercise_named(name)
    steps = [f"**{_title(step)}**\n\n{text}" for step, text in enumerate(ladder(exercise))]
    if not steps:
        return Text(f"`{exercise}` has no hints.")
    seen = _shown[exercise]
    _shown[exercise] += 1
    if seen + 1 < len(steps):
        return Text(f"{steps[seen]}\n\n*Run this cell again for the next hint.*")
    last_resort = (
        f'*There are no more hints. If you are still stuck, try `labkit.solution("{exercise}")`. '
        "You can also go on with the lab, and come back later.*"
    )
    wanted = steps[-1:] if seen + 1 == len(steps) else steps
    return Text("\n\n".join([*wanted, last_resort]))
