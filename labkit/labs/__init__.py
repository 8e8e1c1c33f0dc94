"""Find the labs. A lab is one folder, such as `labs/13_tensor_parallel/`, and only this module knows how one is named.

In a clone of the course, the labs' folders and the student notebooks are beside the package. A wheel carries the
checks and the notebooks inside the package. In both cases, a lab's modules are imported as `labkit.labs.NAME.MODULE`.
"""

from __future__ import annotations

import importlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from labkit.errors import UserError

_PACKAGE = Path(__file__).parents[1]
ROOT = _PACKAGE if (_PACKAGE / "notebooks").is_dir() else _PACKAGE.parent  # the folder that holds the next two
FOLDER = ROOT / "labs"
NOTEBOOKS = ROOT / "notebooks"
__path__ = [str(FOLDER)]  # Python looks here for this package's modules

# Students get only these files of a lab's folder. pyproject.toml has the same list, for the wheel and the sdist.
_CHECK_FILES = ("checks.py", "checks/*.py")


@dataclass(frozen=True)
class Lab:
    folder: Path

    @property
    def name(self) -> str:
        """Return the name of the folder and of the notebook, such as "13_tensor_parallel"."""
        return self.folder.name

    @property
    def number(self) -> str:
        """Return the two digits that begin the name, such as "13"."""
        return self.name.partition("_")[0]

    @property
    def topic(self) -> str:
        """Return the rest of the name, such as "tensor_parallel"."""
        return self.name.partition("_")[2]

    @property
    def source(self) -> Path:
        """Return the path of the notebook's source.

        It holds the answers, so only the course's own repository has it.
        """
        return self.folder / "lab.py"

    @property
    def notebook(self) -> Path:
        """Return the path of the notebook that students get."""
        return NOTEBOOKS / f"{self.name}.ipynb"

    def check_files(self) -> list[Path]:
        return _check_files(self.folder)

    def module(self, name: str) -> ModuleType:
        """Import a module of this lab's folder, such as "checks" or "mistakes"."""
        return importlib.import_module(f"{__name__}.{self.name}.{name}")


def _check_files(folder: Path) -> list[Path]:
    return sorted(path for pattern in _CHECK_FILES for path in folder.glob(pattern))


def common_check_files() -> list[Path]:
    """Return the files that the checks of several labs share."""
    return _check_files(FOLDER / "common")


def everything() -> dict[str, Lab]:
    """Return the labs by number, in order."""
    found: dict[str, Lab] = {}
    for lab in map(Lab, sorted(FOLDER.glob("[0-9][0-9]_*"))):
        if not lab.check_files():
            continue  # Git and pip can leave a folder behind, with only Python's cache in it.
        if lab.number in found:
            raise UserError(f"The labs {found[lab.number].name} and {lab.name} have the same number: rename one.")
        found[lab.number] = lab
    return found


def find(name: str) -> Lab:
    """Return the lab that a user means by 2, 02, 02_data_parallel, data_parallel or the notebook's name."""
    known = everything()
    wanted = name.strip().lower().removesuffix(".ipynb")
    for lab in known.values():
        if wanted in (lab.number, str(int(lab.number)), lab.name, lab.topic):
            return lab
    raise UserError(f"There is no lab or notebook named {name!r}; the labs are {', '.join(known)}.")


def numbers(names: Sequence[str]) -> list[str]:
    """Return the numbers of the labs named. Each name may be a list such as "00,01", or a range such as "02-05"."""
    found = []
    for name in " ".join(names).replace(",", " ").split():
        if ends := re.fullmatch(r"(\d+)-(\d+)", name):
            first, last = sorted(find(end).number for end in ends.groups())
            found += [number for number in everything() if first <= number <= last]
        else:
            found.append(find(name).number)
    return sorted(set(found))


def of_file(file: str) -> Lab:
    """Return the lab whose folder holds this file."""
    return Lab(FOLDER / Path(file).resolve().relative_to(FOLDER.resolve()).parts[0])
