"""Runs in the student's kernel, in place of a check: it passes the answer on, and decides nothing."""

from __future__ import annotations

import json
import linecache
from pathlib import Path
from typing import Any

from labkit.ranks import shipping, source

CALL = '__import__("labkit.grading.hand_in", fromlist=["save"]).save({folder!r}, {exercise!r}, {answer})'


def save(folder: str, exercise: str, answer: Any) -> None:
    packed, modules = shipping.pack(answer, "Your answer, or a value that it uses,")
    cells = {file: linecache.getlines(file) for file in list(linecache.cache) if source.is_cell(file)}
    Path(folder, f"{exercise}.json").write_text(json.dumps({"modules": modules, "cells": cells}))
    Path(folder, f"{exercise}.pickle").write_bytes(packed)
