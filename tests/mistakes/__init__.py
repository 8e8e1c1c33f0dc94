"""Plausible wrong answers, a module for each lab: (text in the right answer, what replaces it, words of the hint)."""

import importlib
import pkgutil

MISTAKES = {
    exercise: wrong
    for module in pkgutil.iter_modules(__path__)
    for exercise, wrong in importlib.import_module(f"{__name__}.{module.name}").MISTAKES.items()
}
