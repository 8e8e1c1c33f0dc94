"""Run each lab's drawings.py, and save the results in that lab's figures/ folder: `make figures`."""

import sys
from pathlib import Path

from labkit import labs
from labkit.labs import Lab

from .drawing import Drawing, Sheet


def draw_figures(lab: Lab, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for name, drawing in vars(lab.module("drawings")).items():
        if isinstance(drawing, Drawing):
            sheet = Sheet(drawing.height)
            drawing.draw(sheet)
            sheet.save(folder / f"{name}.png")


if __name__ == "__main__":
    for lab in map(labs.find, labs.numbers(sys.argv[1:]) or labs.everything()):
        draw_figures(lab, lab.folder / "figures")
