"""Find the notebooks that a command names, and copy the student notebooks into a student's folder."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from labkit import files, labs
from labkit.errors import UserError


def find_notebooks(names: list[str]) -> list[Path]:
    """Each name is a file, a folder of notebooks, or a lab. With no names, every lab."""
    if not names:
        return [lab.notebook for lab in labs.everything().values()]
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
            found.append(labs.find(name).notebook)
    return found


def copy_to(folder: Path, chosen: Sequence[str] = ()) -> dict[str, str]:
    """Returns what became of each notebook. One that the student has edited is kept."""
    paths = [
        path for lab, path in ((n, lab.notebook) for n, lab in labs.everything().items()) if lab in chosen or not chosen
    ]
    contents = {path.name: path.read_text(encoding="utf-8") for path in paths}
    return files.write_unless_edited(folder, contents)
