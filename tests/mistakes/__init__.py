"""Other answers than ours, a module for each lab.

`MISTAKES` are plausible and wrong: (text in the right answer, what replaces it, words of the hint).
`STYLES` are right, and must get full marks: (text in the right answer, what replaces it).
"""

import importlib
import pkgutil

_LABS = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
MISTAKES = {exercise: wrong for lab in _LABS for exercise, wrong in lab.MISTAKES.items()}
STYLES = {exercise: right for lab in _LABS for exercise, right in getattr(lab, "STYLES", {}).items()}
