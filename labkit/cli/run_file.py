"""Read a trainer's options from its command line, and from the YAML file that `--config` names."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml

from labkit import files
from labkit.arguments import Parser
from labkit.configs import layouts
from labkit.errors import UserError
from labkit.finetune.training.config import ALTERNATIVES, RunConfig
from labkit.options import add_flags, given, options_of

Config = TypeVar("Config", bound=RunConfig)
LIMIT = 100_000  # bytes of a run file


def parser_of(trainer: type[RunConfig]) -> Parser:
    # An abbreviated flag could be mistaken for a setting that is passed by its name.
    parser = Parser(prog=trainer.command, description=trainer.__doc__, epilog=trainer.settings_help, allow_abbrev=False)
    parser.add_argument(
        "--config", metavar="FILE", help="A YAML file of these options, as `name: value`. Flags override the file."
    )
    add_flags(parser, options_of(trainer).values())
    return parser


def parse(trainer: type[Config], argv: Sequence[str]) -> Config:
    """Return the run's config. A name that is not one of the trainer's options goes into its `settings`."""
    parser = parser_of(trainer)
    args, other_words = parser.parse_known_args([_with_dashes(word) for word in argv])
    from_flags = given(vars(args), options_of(trainer).values())

    from_file: dict[str, Any] = {}
    if args.config:
        from_file = _options_in(Path(args.config).expanduser(), trainer)
    for pair in ALTERNATIVES:
        if from_flags.keys() & pair:  # either flag overrides both keys of the file
            from_file = {name: value for name, value in from_file.items() if name not in pair}

    settings = from_file.pop("settings", {}) | _settings_in(other_words, parser)
    return trainer(**from_file | from_flags, settings=settings, layout=layouts.of_this_launch())


def _with_dashes(word: str) -> str:
    """Turn --learning_rate, as TRL spells it, into --learning-rate."""
    if not word.startswith("--"):
        return word
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value


def _settings_in(words: list[str], parser: Parser) -> dict[str, str]:
    """Return the text of each `--name value` and `--name=value`. A bare `--name` means true."""
    settings = {}
    waiting = None  # the name whose value may come next
    for word in words:
        if word.startswith("--"):
            flag, has_value, value = word.partition("=")
            name = flag.removeprefix("--").replace("-", "_")
            settings[name] = value if has_value else "true"
            waiting = None if has_value else name
        elif waiting:
            settings[waiting] = word
            waiting = None
        else:
            parser.error(f"unrecognized arguments: {word}")
    return settings


def _options_in(path: Path, trainer: type[RunConfig]) -> dict[str, Any]:
    """Return the fields of `trainer` that the run file sets."""
    options = {declared.public_name: declared for declared in options_of(trainer).values()}
    found: dict[str, Any] = {"settings": {}}
    for key, value in _read(path).items():
        if value is None:
            continue
        if key in options:
            found[options[key].name] = options[key].parse(value, called=f"In {path}, {key}")
        else:  # as text, so that a setting is read alike from a file and from a flag
            found["settings"][key] = value if isinstance(value, str) else json.dumps(value, default=str)
    return found


def _read(path: Path) -> dict[str, Any]:
    text = files.read_text(path, LIMIT)
    try:
        # Nested aliases could make a small file expand to fill the memory.
        if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text)):
            raise UserError("it uses a YAML alias, but a run file must write out each value.")
        values = yaml.safe_load(text)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise UserError(f"{path} cannot be read: {' '.join(str(error).split())[:200]}") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold `name: value` lines, such as `learning_rate: 2e-4`.")

    # `safe_load` silently keeps the last of two equal keys, and reads a missing value as null. The nodes show both.
    document: Any = yaml.compose(text)
    seen = set()
    for key_node, value_node in document.value:
        key = _standard_key(key_node.value)
        if key in seen:
            raise UserError(f"{path} sets {key} twice.")
        if value_node.value == "":
            raise UserError(f"{path} gives {key} no value: write one, or write null for the default.")
        if key == "config":
            raise UserError(f"{path} names another run file, but only one run file is read.")
        seen.add(key)
    return {_standard_key(key): value for key, value in values.items()}


def _standard_key(key: Any) -> str:
    return str(key).strip().lstrip("-").lower().replace("-", "_")
