"""Draw the labs' explanations into instructor/figures/: `make figures`."""

import importlib
from pathlib import Path

from drawings import kit

HERE = Path(__file__).parent

for path in sorted(HERE.glob("lab*.py")):
    importlib.import_module(f"drawings.{path.stem}")
for name, (draw, height) in kit.DRAWINGS.items():
    sheet = kit.Sheet(height)
    draw(sheet)
    sheet.save(HERE.parent / "figures" / f"{name}.png")
