"""Write a repository for students, with some labs and no answers: `python -m labkit.classroom.release DIR [LAB...]`."""

from __future__ import annotations

import hashlib
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from labkit import files, formats, labs
from labkit.arguments import Parser, run_command
from labkit.classroom import build, handing_out, solutions
from labkit.errors import UserError

MANIFEST = ".labkit-release.json"  # the hash of each file as we wrote it
_AS_THEY_ARE = ("LICENSE", "NOTICE", "pyproject.toml", "environment.yml", ".gitignore")
_DOCS = ("students", "glossary", "planner", "speed", "benchmarks", "gpus", "fine-tuning", "data", "reference")
_MAKE_TARGETS = ("setup", ".venv/installed", "lab")
_README = """# Distributed LLM fine-tuning

A course of Jupyter labs that run real ranks on a laptop. You need Python 3.11 or later, 2 cores and 8 GB of memory.

```sh
make lab      # install into .venv, copy the labs to work/, and open JupyterLab
```

Your notebooks are in `work/`. To go on another day, run `make lab` again. It never replaces a notebook that you have saved.
[The student's guide](docs/students.md) says what to do if it does not start, how to get newer labs, and how to hand in.

{labs}

The course is under the [Apache License 2.0](LICENSE). [NOTICE](NOTICE) lists the figures that come from others.
"""


def contents(chosen: Sequence[str], solved: Sequence[str] = ()) -> dict[str, bytes]:
    """Return each file's bytes by its path. The labs in `solved` come with their solutions.

    Only what is listed here goes in, so no answer can get in by accident.
    """
    found = {name: (labs.ROOT / name).read_bytes() for name in _AS_THEY_ARE}
    found |= {name: path.read_bytes() for name, path in handing_out.package_files().items()}
    check_files = labs.common_check_files()

    titles = []
    for lab in map(labs.find, chosen):
        check_files += lab.check_files()
        notebook = build.without_answers(build.solved(lab))
        found[f"notebooks/{lab.notebook.name}"] = build.text(notebook).encode()
        heading = notebook.cells[0].source.strip().splitlines()[0]
        titles.append(f"- {heading.lstrip('# ')}")
    found |= {path.relative_to(labs.ROOT).as_posix(): path.read_bytes() for path in check_files}
    for lab in map(labs.find, solved):
        found[solutions.released_file(lab).relative_to(labs.ROOT).as_posix()] = solutions.page(lab).encode()
    found["README.md"] = _README.format(labs="\n".join(titles)).encode()
    found["Makefile"] = _makefile((labs.ROOT / "Makefile").read_text()).encode()
    requirements, _, _ = (labs.ROOT / "requirements.txt").read_text().partition("\n# For development.")
    found["requirements.txt"] = requirements.encode()
    for name in _DOCS:
        page = (labs.ROOT / "docs" / f"{name}.md").read_text(encoding="utf-8")
        found[f"docs/{name}.md"] = _without_dead_links(page).encode()
    return found


def _makefile(ours: str) -> str:
    """Return the course's Makefile with only the rules that students need."""
    variables = re.findall(r"^(?:PYTHON|BIN) .*", ours, re.M)
    rules = [rule for rule in ours.split("\n\n") if rule.partition(":")[0] in _MAKE_TARGETS]
    return "\n\n".join(["\n".join(variables), ".PHONY: setup lab", *rules]) + "\n"


def _without_dead_links(page: str) -> str:
    """Turn each link to a page that students do not get into plain text."""

    def keep_or_unlink(link: re.Match[str]) -> str:
        return link[0] if link[2] in _DOCS else link[1]

    return re.sub(r"\[([^]]+)\]\(([\w-]+)\.md(?:#[\w-]+)?\)", keep_or_unlink, page)


def write(folder: Path, chosen: Sequence[str], solved: Sequence[str] = ()) -> list[str]:
    """Bring the folder up to date, and return the files that were kept because someone edited them.

    Files that are not part of a release, such as .git, are left alone.
    """
    manifest = folder / MANIFEST
    if not manifest.exists() and folder.exists() and any(path.name != ".git" for path in folder.iterdir()):
        raise UserError(f"{folder} holds something other than a release: choose another folder.")
    earlier = json.loads(manifest.read_bytes())["sha256"] if manifest.exists() else {}
    wanted = contents(chosen, solved)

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
        elif held != wanted[name]:  # Rewriting an unchanged file would make `make lab` install again.
            files.write_atomic(path, wanted[name])
    hashes = {name: _sha256(data) for name, data in wanted.items()}
    files.write_atomic(manifest, json.dumps({"format_version": formats.RECEIPTS, "sha256": hashes}, indent=1))
    return edited


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _release(folder: Path, names: list[str], with_solutions: list[str]) -> int:
    if not all(lab.source.exists() for lab in labs.everything().values()):
        raise UserError("A release is built from a clone of the course, which has the labs' sources.")
    chosen = labs.numbers(names) or list(labs.everything())
    solved = labs.numbers(with_solutions)
    if stray := [number for number in solved if number not in chosen]:
        raise UserError(f"Lab {stray[0]} is not in this release, so its solutions cannot be: add it to LABS.")
    for name in write(folder, chosen, solved):
        print(f"Kept your edited {name}. Delete it to get a new one.")
    answers = f"the solutions of lab(s) {', '.join(solved)}" if solved else "no answers"
    print(f"{folder} holds lab(s) {', '.join(chosen)}, and {answers}.")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="labkit.classroom.release", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", metavar="LAB", nargs="*", help="such as 00 01, or 00-03 (default: all)")
    parser.add_argument(
        "--solutions", dest="with_solutions", metavar="LAB", nargs="*", default=[], help="also release their solutions"
    )
    return run_command(parser.prog, lambda: _release(**vars(parser.parse_args(argv))))


if __name__ == "__main__":
    sys.exit(main())
