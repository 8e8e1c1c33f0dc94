"""Where the student notebooks are: today's, and those of each earlier release.

A notebook is graded on the exercises of the edition that it was handed out in, so those stay in the package.
"""

from __future__ import annotations

from pathlib import Path

import labkit

CURRENT = labkit.__version__
ALL = (CURRENT, "0.1.0")  # newest first

_HERE = Path(__file__).parent
CHECKOUT = _HERE.parents[1]  # meaningful only where labkit runs from a clone


def notebooks(edition: str = CURRENT) -> dict[str, Path]:
    """By lab number. A wheel carries today's inside the package, and a clone beside it."""
    if edition != CURRENT:
        folder = _HERE / edition
    elif (_HERE.parent / "notebooks").is_dir():
        folder = _HERE.parent / "notebooks"
    else:
        folder = CHECKOUT / "notebooks"
    return {path.name[:2]: path for path in sorted(folder.glob("[0-9][0-9]_*.ipynb"))}


def of_lab(lab: str) -> dict[str, Path]:
    """This lab's notebook in each edition that has it, newest first."""
    return {edition: notebooks(edition)[lab] for edition in ALL if lab in notebooks(edition)}
