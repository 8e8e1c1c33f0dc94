"""Find the labs, and hand them out."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from labkit import editions, files
from labkit.errors import UserError


def student_notebooks() -> dict[str, Path]:
    """By lab number."""
    return editions.notebooks()


def sources() -> dict[str, Path]:
    """The labs with their answers, by number. Only a clone has them."""
    return {path.name[:2]: path for path in sorted((editions.CHECKOUT / "instructor").glob("[0-9][0-9]_*.py"))}


def number(name: str) -> str:
    """ "02" for 2, 02, 02_data_parallel or data_parallel."""
    known = student_notebooks()
    wanted = name.strip().lower().removesuffix(".ipynb")
    for key, path in known.items():
        if wanted in (key, str(int(key)), path.stem, path.stem[3:]):
            return key
    raise UserError(f"There is no lab or notebook named {name!r}; the labs are {', '.join(known)}.")


def numbers(names: Sequence[str]) -> list[str]:
    """Each name may list several labs, as "00,01" does, or be a range such as 02-05."""
    found = []
    for name in " ".join(names).replace(",", " ").split():
        if ends := re.fullmatch(r"(\d+)-(\d+)", name):
            first, last = sorted(map(number, ends.groups()))
            found += [lab for lab in student_notebooks() if first <= lab <= last]
        else:
            found.append(number(name))
    return sorted(set(found))


def find_notebooks(names: list[str]) -> list[Path]:
    """Each name is a file, a folder of notebooks, or a lab. With no names, every lab."""
    if not names:
        return list(student_notebooks().values())
    found = []
    for name in names:
        path = Path(name).expanduser()
        if path.is_dir():
            inside = [p for p in path.iterdir() if p.suffix.lower() == ".ipynb" and not p.name.startswith(".")]
            if not inside:
                raise UserError(f"{name} holds no notebooks.")
            found += sorted(inside)
        elif path.exists() or path.suffix or len(path.parts) > 1:
            found.append(path)
        else:
            found.append(student_notebooks()[number(name)])
    return found


def copy_to(folder: Path, chosen: Sequence[str] = ()) -> dict[str, str]:
    """Returns what became of each notebook. One that the student has edited is kept."""
    paths = [path for lab, path in student_notebooks().items() if lab in chosen or not chosen]
    contents = {path.name: path.read_text(encoding="utf-8") for path in paths}
    return files.write_unless_edited(folder, contents)
