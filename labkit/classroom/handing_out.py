"""Find what students are given, and copy the notebooks into a student's folder."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import labkit
from labkit import files, labs
from labkit.errors import UserError


def find_notebooks(names: list[str]) -> list[Path]:
    """Return the notebooks named. Each name is a file, a folder or a lab. With no names, return every lab's."""
    if not names:
        return [lab.notebook for lab in labs.everything().values()]
    found = []
    for name in names:
        path = Path(name).expanduser()
        if path.is_dir():
            found += notebooks_in(path)
        elif path.exists() or path.suffix or len(path.parts) > 1:
            found.append(path)
        else:
            found.append(labs.find(name).notebook)
    return found


def notebooks_in(folder: Path) -> list[Path]:
    found = [path for path in folder.iterdir() if path.suffix.lower() == ".ipynb" and not path.name.startswith(".")]
    if not found:
        raise UserError(f"The folder {folder.resolve()} holds no notebooks. Name the folder that does.")
    return sorted(found)


def package_files() -> dict[str, Path]:
    """Return labkit's own files, by names such as "labkit/files.py". No lab's files are among them."""
    package = Path(labkit.__file__).parent
    found = {}
    for path in sorted(package.rglob("*")):
        name = path.relative_to(package.parent)
        is_hidden = any(part.startswith(".") for part in name.parts)
        is_of_a_lab = labs.FOLDER in path.parent.parents  # A wheel has the labs' folders inside the package.
        if path.suffix in (".py", ".json", ".html", ".css") and not is_hidden and not is_of_a_lab:
            found[name.as_posix()] = path
    return found


def copy_to(folder: Path, numbers: Sequence[str] = ()) -> dict[str, str]:
    """Copy these labs' notebooks, or every lab's, and return what became of each. An edited notebook is kept."""
    paths = [labs.find(number).notebook for number in numbers or labs.everything()]
    contents = {path.name: path.read_text(encoding="utf-8") for path in paths}
    return files.write_unless_edited(folder, contents)


def is_out_of_date(path: Path) -> bool:
    """Return whether the student's copy of a lab needs `labkit update`. The file has the lab's own name."""
    from labkit.classroom import edition, reading

    try:
        return edition.is_out_of_date(reading.read(path), reading.read(labs.find(path.name).notebook))
    except (UserError, OSError):
        return False  # An update cannot mend a file that cannot be read.
