"""A trainer's options from two places: its command line, and the YAML file that `--config` names."""

from __future__ import annotations

import argparse
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from labkit import files
from labkit.errors import UserError

LIMIT = 100_000  # bytes
# Two ways to say one thing. Either, on the command line, outranks both in the file.
_ALTERNATIVES = [{"epochs", "max-steps"}, {"eval-dataset", "eval-fraction"}]


def parse(parser: argparse.ArgumentParser, argv: Sequence[str]) -> argparse.Namespace:
    """Whatever the parser does not know goes into `settings`. Names may have dashes or underscores."""
    words = [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word) for word in argv]
    path = parser.parse_known_args(words)[0].config
    if path:
        words = _words_of(Path(path).expanduser(), parser, overridden=_names_in(words)) + words
    args, others = parser.parse_known_args(words)
    args.settings = _settings(others, parser)
    del args.config
    return args


def _names_in(words: list[str]) -> set[str]:
    names = {word[2:].partition("=")[0] for word in words if word.startswith("--")}
    return names.union(*(pair for pair in _ALTERNATIVES if pair & names))


def _settings(words: list[str], parser: argparse.ArgumentParser) -> dict[str, str]:
    """`--name value`, `--name=value`, or a bare `--name` for true."""
    settings = {}
    waiting = None  # for its value
    for word in words:
        if word.startswith("--"):
            name, has_value, value = word[2:].partition("=")
            name = name.replace("-", "_")
            settings[name] = value if has_value else "true"
            waiting = None if has_value else name
        elif waiting:
            settings[waiting] = word
            waiting = None
        else:
            parser.error(f"unrecognized arguments: {word}")
    return settings


def _read(path: Path) -> dict[str, Any]:
    text = files.read_text(path, LIMIT)
    try:
        if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text)):
            raise UserError(f"{path} uses an alias, and a run file must spell each value out.")
        values = yaml.safe_load(text)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise UserError(f"{path} cannot be read: {' '.join(str(error).split())[:200]}") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold `name: value` lines, such as `learning_rate: 2e-4`.")
    as_written: Any = yaml.compose(text)  # with any key that is repeated
    names = [_flag_name(key.value) for key, _ in as_written.value]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UserError(f"{path} sets {twice[0]} twice.")
    if blank := [key.value for key, value in as_written.value if value.value == ""]:
        raise UserError(f"{path} gives {blank[0]} no value: write one, or null for the default.")
    if "config" in names:
        raise UserError(f"{path} names another run file, and only one is read.")
    return {_flag_name(key): value for key, value in values.items()}


def _flag_name(key: Any) -> str:
    return str(key).strip().lstrip("-").lower().replace("_", "-")


def _words_of(path: Path, parser: argparse.ArgumentParser, overridden: set[str]) -> list[str]:
    """The command line that says what the file says, so that both are checked alike."""
    flags = set(re.findall(r"--([\w-]+)", parser.format_usage()))
    words = []
    for name, value in _read(path).items():
        if name in overridden or value is None:
            continue
        if name not in flags:
            words.append(f"--{name}={value if isinstance(value, str) else json.dumps(value, default=str)}")
        elif value is True:
            words.append(f"--{name}")
        elif value is False:
            words += [f"--no-{name}"] if f"no-{name}" in flags else []
        elif isinstance(value, list) and name == "report-to":
            words += [f"--{name}", *map(str, value)]
        elif isinstance(value, list):
            words.append(f"--{name}={','.join(map(str, value))}")
        else:
            words.append(f"--{name}={value}")
    return words
