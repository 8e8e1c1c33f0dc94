"""A repository for students, with some of the labs and no answers: `python -m labkit.classroom.release DIR [LAB...]`."""

from __future__ import annotations

import hashlib
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from labkit import files, formats, labs
from labkit.arguments import Parser, run_command
from labkit.classroom import build
from labkit.errors import UserError

MANIFEST = ".labkit-release.json"  # the hash of each file as we wrote it
_AS_THEY_ARE = ("pyproject.toml", "requirements.txt", "environment.yml", ".gitignore")
_DOCS = ("students", "glossary", "planner", "speed", "benchmarks", "gpus", "fine-tuning", "data", "reference")
_MAKE_TARGETS = ("setup", ".venv/installed", "lab")
_README = """# Distributed LLM fine-tuning

A course of Jupyter labs that run real ranks on a laptop. You need Python 3.11 or later, 2 cores and 8 GB of memory.

```sh
make lab      # install into .venv, copy the labs to work/, and open JupyterLab
```

Work in `work/`. When more labs are handed out, run `git pull` and `make lab` again: no notebook that you have saved is replaced.
[The student's guide](docs/students.md) has other ways to install, and how to hand in.

{labs}
"""


def contents(chosen: Sequence[str]) -> dict[str, bytes]:
    """By path. Only what is named here goes in, so no folder of the instructor's can be swept along."""
    root = labs.ROOT
    found = {name: (root / name).read_bytes() for name in _AS_THEY_ARE}
    for path in sorted((root / "labkit").rglob("*")):
        if path.suffix in (".py", ".json", ".html", ".css", ".ipynb") and _is_for(path, chosen):
            found[path.relative_to(root).as_posix()] = path.read_bytes()
    check_files = labs.common_check_files() + [path for lab in chosen for path in labs.find(lab).check_files()]
    found |= {path.relative_to(root).as_posix(): path.read_bytes() for path in check_files}

    titles = []
    for lab in chosen:
        notebook = build.without_answers(build.solved(labs.find(lab)))
        found[f"notebooks/{labs.find(lab).name}.ipynb"] = build.text(notebook).encode()
        titles.append(f"- {notebook.cells[0].source.strip().splitlines()[0].lstrip('# ')}")
    found["README.md"] = _README.format(labs="\n".join(titles)).encode()
    found["Makefile"] = _makefile((root / "Makefile").read_text()).encode()
    for name in _DOCS:
        found[f"docs/{name}.md"] = _without_dead_links(
            (root / "docs" / f"{name}.md").read_text(encoding="utf-8")
        ).encode()
    return found


def _is_for(path: Path, chosen: Sequence[str]) -> bool:
    """Another lab's checks and earlier notebooks stay behind."""
    of_lab = re.match(r"(?:lab)?(\d\d)[_.]", path.name)
    is_hidden = any(part.startswith(".") for part in path.relative_to(labs.ROOT).parts)
    return not is_hidden and (of_lab is None or of_lab[1] in chosen)


def _makefile(ours: str) -> str:
    variables = re.findall(r"^(?:PYTHON|BIN) .*", ours, re.M)
    rules = [rule for rule in ours.split("\n\n") if rule.partition(":")[0] in _MAKE_TARGETS]
    return "\n\n".join(["\n".join(variables), ".PHONY: setup lab", *rules]) + "\n"


def _without_dead_links(page: str) -> str:
    def keep_or_unlink(link: re.Match[str]) -> str:
        return link[0] if link[2] in _DOCS else link[1]

    return re.sub(r"\[([^]]+)\]\(([\w-]+)\.md(?:#[\w-]+)?\)", keep_or_unlink, page)


def write(folder: Path, chosen: Sequence[str]) -> list[str]:
    """Bring the folder up to date, and return the files that are kept as edited. Its .git and all else stay."""
    manifest = folder / MANIFEST
    if not manifest.exists() and folder.exists() and any(path.name != ".git" for path in folder.iterdir()):
        raise UserError(f"{folder} holds something other than a release: choose another folder.")
    earlier = json.loads(manifest.read_bytes())["sha256"] if manifest.exists() else {}
    wanted = contents(chosen)

    edited = []
    for name in sorted({*wanted, *earlier}):
        path = folder / name
        if not path.resolve().is_relative_to(folder.resolve()):
            raise UserError(f"{manifest} is damaged: it names {name}.")
        held = path.read_bytes() if path.exists() else None
        if held is not None and held != wanted.get(name) and _sha256(held) != earlier.get(name):
            edited.append(name)
        elif name not in wanted:
            path.unlink(missing_ok=True)
        elif held != wanted[name]:  # a file that is written again would make students install again
            files.write_atomic(path, wanted[name])
    hashes = {name: _sha256(data) for name, data in wanted.items()}
    files.write_atomic(manifest, json.dumps({"format_version": formats.RECEIPTS, "sha256": hashes}, indent=1))
    return edited


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _release(folder: Path, names: list[str]) -> int:
    if not all(lab.source.exists() for lab in labs.everything().values()):
        raise UserError("A release is built from a clone of the course, which has the labs' sources.")
    chosen = labs.numbers(names) or list(labs.everything())
    for name in write(folder, chosen):
        print(f"Kept your edited {name}. Delete it to get a new one.")
    print(f"{folder} holds lab(s) {', '.join(chosen)}, and no answers.")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="labkit.classroom.release", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", metavar="LAB", nargs="*", help="such as 00 01, or 00-03 (default: all)")
    return run_command(parser.prog, lambda: _release(**vars(parser.parse_args(argv))))


if __name__ == "__main__":
    sys.exit(main())
