"""An option is one field of a dataclass. Its flag, its key in a run file, its checks and its control follow from it.

    @dataclass(frozen=True)
    class Settings(Options):
        batch: int = option(4, Whole(1), "The rows in one forward pass.")
        seq_len: int = option(512, Whole(2), "The most tokens in a row.", key="max_length")

    Settings(batch=0)                                   # raises BadOption
    add_flags(parser, options_of(Settings).values())    # --batch and --max-length
    Settings(**given(vars(parser.parse_args()), options_of(Settings).values()))

The planner runs in a browser too, so this module imports only the standard library.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import math
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from labkit.errors import UserError

T = TypeVar("T")


class BadOption(UserError):
    """A value that an option does not allow. `name` is the option's name as the user knows it."""

    def __init__(self, name: str, wanted: str, value: Any) -> None:
        super().__init__(name, wanted, value)

    def __str__(self) -> str:
        name, wanted, value = self.args
        return f"{name} must be {wanted}, not {repr(value)[:60]}."


class Kind:
    """The values that an option allows. Both methods raise ValueError for any other value."""

    wanted = "text"  # completes the sentence "batch must be ..."
    metavar = "TEXT"

    def from_text(self, text: str) -> Any:
        """Convert what a user typed. The result then goes to `check`."""
        return text

    def check(self, value: Any) -> Any:
        """Return the value in its one standard form."""
        return value


class Text(Kind):
    def __init__(self, metavar: str = "TEXT") -> None:
        self.metavar = metavar


class Whole(Kind):
    metavar = "N"

    def __init__(self, least: int, most: float = math.inf) -> None:
        self.least = least
        self.most = most
        limits = f"of at least {least}" if most == math.inf else f"from {least} to {most:,}"
        self.wanted = f"a whole number {limits}"

    def from_text(self, text: str) -> int:
        return int(text)

    def check(self, value: Any) -> int:
        if isinstance(value, bool) or not hasattr(value, "__index__") or not self.least <= value <= self.most:
            raise ValueError(value)
        return int(value)


class Number(Kind):
    """A finite number from `least` to `most`. With `exclusive`, those two limits are refused as well."""

    metavar = "X"

    def __init__(self, least: float, most: float = math.inf, *, exclusive: bool = False) -> None:
        self.least = least
        self.most = most
        self.exclusive = exclusive
        if most == math.inf:
            self.wanted = f"a number above {least}" if exclusive else f"a number of at least {least}"
        else:
            self.wanted = (
                f"a number between {least} and {most:,}" if exclusive else f"a number from {least} to {most:,}"
            )

    def from_text(self, text: str) -> float:
        return float(text)

    def check(self, value: Any) -> Any:
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise ValueError(value)
        if not math.isfinite(value) or not self.least <= float(value) <= self.most:
            raise ValueError(value)
        if self.exclusive and value in (self.least, self.most):
            raise ValueError(value)
        return value


class Choice(Kind):
    """One of a few words, in any letter case."""

    def __init__(self, *choices: str) -> None:
        self.choices = choices
        self.wanted = f"one of {', '.join(choices)}"
        self.metavar = "{" + ",".join(choices) + "}"

    def check(self, value: Any) -> str:
        word = str(value).strip().lower()
        if word not in self.choices:
            raise ValueError(value)
        return word


class Switch(Kind):
    """On or off. Its flags are --name and --no-name."""

    wanted = "True or False"

    def from_text(self, text: str) -> Any:
        return {"true": True, "false": False}.get(text.strip().lower())

    def check(self, value: Any) -> bool:
        if value not in (True, False):  # the text "no" would count as true
            raise ValueError(value)
        return bool(value)


class Names(Kind):
    """A tuple of names, given as a list or as "a,b". The word `everything` stands for the default, and names none."""

    wanted = "a list of names, such as a,b"
    metavar = "A,B"

    def __init__(self, everything: str = "") -> None:
        self.everything = everything

    def check(self, value: Any) -> tuple[str, ...]:
        if isinstance(value, str):
            value = value.split(",")
        names = [str(name).strip() for name in value or ()]
        return tuple(name for name in names if name not in ("", self.everything))


class Encoding(Kind):
    wanted = "an encoding such as utf-8, cp1252 or gbk"
    metavar = "NAME"

    def check(self, value: Any) -> str:
        try:
            "a".encode(value)
        except LookupError:
            raise ValueError(value) from None
        return value


SWITCH = Switch()
POSITIVE = Number(0, exclusive=True)
NOT_NEGATIVE = Number(0)
FRACTION = Number(0, 1, exclusive=True)


@dataclass(frozen=True)
class Option:
    """All that is known about one option. `dataclasses.replace` adapts it for a command that differs a little."""

    name: str  # of the field, and of the Python keyword
    default: Any
    kind: Kind
    help: str  # whole sentences
    key: str = ""  # its name in flags and in run files, if that is not `name`
    default_help: str = ""  # the default in words, where the value alone does not explain it
    flag_settings: Mapping[str, Any] | None = None  # more arguments for argparse, such as `nargs`
    label: str = ""  # of its control in a widget
    slider: tuple[int, ...] = ()  # the stops of that control's slider
    is_fixed_on_resume: bool = False  # a trainer's option that a resumed run must keep

    @property
    def public_name(self) -> str:
        """Return the option's key in a run file or a report, such as `max_length`."""
        return self.key or self.name

    @property
    def flag(self) -> str:
        return "--" + self.public_name.replace("_", "-")

    def check(self, value: Any) -> Any:
        """Return the value of a Python keyword in its standard form. None is allowed where it is the default."""
        if value is None and self.default is None:
            return None
        try:
            return self.kind.check(value)
        except (ValueError, TypeError, OverflowError):
            raise BadOption(self.name, self.kind.wanted, value) from None

    def parse(self, typed: Any, called: str = "") -> Any:
        """Return the value of a flag, of a control, or of a key as YAML has read it. Errors name it as `called`."""
        text = ",".join(map(str, typed)) if isinstance(typed, list) else str(typed)
        try:
            return self.kind.check(self.kind.from_text(text))
        except (ValueError, OverflowError):
            raise BadOption(called or self.flag, self.kind.wanted, text) from None

    def add_to(self, parser: Any) -> None:
        """Add the flag to a parser or a group. `given` reads its value."""
        settings: dict[str, Any] = {"metavar": self.kind.metavar}
        if isinstance(self.kind, Switch):
            settings = {"action": argparse.BooleanOptionalAction}
        settings.update(self.flag_settings or {})
        default = self.default_help or _in_words(self.default)
        help_text = f"{self.help} Default: {default}." if default else self.help
        parser.add_argument(self.flag, dest=self.name, default=None, help=help_text.replace("%", "%%"), **settings)


def option(default: T, kind: Kind, help: str, **details: Any) -> T:
    """Declare a field of an `Options` dataclass. `details` are the optional fields of `Option`."""
    return dataclasses.field(default=default, metadata={"option": {"kind": kind, "help": help, **details}})


@functools.cache
def options_of(cls: Any) -> dict[str, Option]:
    """Return a dataclass's options by name. A field that `option` did not declare is left out."""
    fields = [field for field in dataclasses.fields(cls) if "option" in field.metadata]
    return {field.name: Option(field.name, field.default, **field.metadata["option"]) for field in fields}


@dataclass(frozen=True)
class Options:
    """The base of a frozen dataclass of options. It checks each value, whoever makes the object."""

    def __post_init__(self) -> None:
        for name, declared in options_of(type(self)).items():  # type: ignore[arg-type]
            object.__setattr__(self, name, declared.check(getattr(self, name)))

    def but(self, **changes: Any) -> Self:
        """Return a copy with these changes."""
        return dataclasses.replace(self, **changes)


def add_flags(parser: Any, options: Iterable[Option]) -> None:
    for declared in options:
        declared.add_to(parser)


def given(parsed: Mapping[str, Any], options: Iterable[Option]) -> dict[str, Any]:
    """Return the checked value of each option that was on the command line. `parsed` is `vars` of argparse's result."""
    values = {}
    for declared in options:
        typed = parsed[declared.name]
        if typed is not None:
            values[declared.name] = declared.parse(typed)
    return values


def as_flag(name: str, value: Any) -> list[str]:
    """Return the words of a command line that give an option this value."""
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{flag}" if value else f"--no-{flag}"]
    return [f"--{flag}", as_text(value)]


def as_text(value: Any) -> str:
    """Return a value as a user would type it. None gives the empty text."""
    if isinstance(value, tuple):
        return ",".join(value)
    return "" if value is None else str(value)


def _in_words(default: Any) -> str:
    if isinstance(default, bool):
        return "on" if default else "off"
    return as_text(default)
