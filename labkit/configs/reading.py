"""Read a config file that may be wrong in any way, and collect the findings about it."""

from __future__ import annotations

import codecs
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import yaml

from labkit import files
from labkit.errors import UserError

LIMIT = 1_000_000  # bytes


# What a finding is about: one setting; the file as a whole; whether labkit's trainers can run the job; or its memory.
Kind = Literal["setting", "file", "run", "memory"]


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong. Programs read `level`, `kind`, `key` and `stops_labkit`, and never the sentences."""

    level: Literal["error", "warning"]  # an error breaks the run, or makes it differ from what the file says
    file: str
    key: str
    problem: str
    consequence: str
    fix: str
    stops_labkit: bool = True  # false where labkit's trainers work around it
    kind: Kind = "setting"

    def __str__(self) -> str:
        return f"{self.file}: {self.level}: {self.key}: {self.problem} {self.consequence} Fix: {self.fix}"


@dataclass
class Report:
    """The findings in one file."""

    file: str
    findings: list[Finding] = field(default_factory=list)

    def error(
        self, key: str, problem: str, consequence: str, fix: str, *, kind: Kind = "setting", stops_labkit: bool = True
    ) -> None:
        self.findings.append(Finding("error", self.file, key, problem, consequence, fix, stops_labkit, kind))

    def warning(self, key: str, problem: str, consequence: str, fix: str, *, kind: Kind = "setting") -> None:
        self.findings.append(Finding("warning", self.file, key, problem, consequence, fix, False, kind))


def brief(value: Any) -> str:
    """Return a value as short text for a message. YAML's aliases can make a list too large to print."""
    return f"a {type(value).__name__}" if isinstance(value, list | dict) else json.dumps(value, default=str)[:80]


def read(path: Path) -> tuple[dict[str, Any], Report]:
    text = files.read_text(path, LIMIT)
    report = Report(str(path))

    def mapping(pairs: list[tuple[Any, Any]]) -> dict[str, Any]:
        """Build a section, and report a repeated key. Both parsers would silently keep only its last value."""
        found: dict[str, Any] = {}
        for key, value in pairs:
            if str(key) in found and brief(found[str(key)]) != brief(value):
                report.error(str(key), "It is set twice.", f"The last one, {brief(value)}, silently wins.", "keep one.")
            found[str(key)] = value
        return found

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            own = [pair for pair in node.value if pair[0].value != "<<"]
            mapping([(self.construct_object(key), self.construct_object(value)) for key, value in own])
            return {str(key): value for key, value in super().construct_mapping(node, deep).items()}

    is_json = _is_json(path, text)
    try:
        config = json.loads(text, object_pairs_hook=mapping) if is_json else yaml.load(text, Loader)
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        in_one_line = " ".join(str(error).split())[:200]
        raise UserError(f"{path} is not valid {'JSON' if is_json else 'YAML'}: {in_one_line}") from None
    if not isinstance(config, dict) or not config:
        raise UserError(f"{path} holds no settings.")
    if is_json and path.read_bytes().startswith(codecs.BOM_UTF8):
        report.warning(
            "(encoding)",
            "The file starts with a byte-order mark.",
            "accelerate will not read it as it is.",
            "save it as plain UTF-8.",
            kind="file",
        )
    return config, report


def _is_json(path: Path, text: str) -> bool:
    suffix = path.suffix.lower()
    if suffix in (".json", ".yaml", ".yml"):
        return suffix == ".json"
    return text.lstrip().startswith("{") and '"' in text


def is_on(value: Any) -> bool:
    return str(value).lower() in ("true", "yes", "1")


def lookup(config: Any, *keys: str) -> Any:
    """Return `config[a][b]`, or None if a key is missing or its value is not a section."""
    for key in keys:
        config = config.get(key) if isinstance(config, dict) else None
    return config


def section(config: dict[str, Any], name: str) -> dict[str, Any]:
    """Return the settings in a section of an accelerate config, with their keys as accelerate spells them."""
    if not isinstance(config.get(name), dict):
        return {}
    found = {}
    for key, value in config[name].items():
        if name == "fsdp_config" and not key.startswith("fsdp"):
            key = f"fsdp_{key}"
        if value is not None:
            found[key] = value
    return found


def mesh_sizes(config: dict[str, Any]) -> dict[str, int]:
    """Return the sizes of an accelerate config's device mesh, such as {"dp_shard": 2, "tp": 2}."""
    return {
        key.removeprefix("parallelism_config_").removesuffix("_size"): int(float(value))
        for key, value in section(config, "parallelism_config").items()
        if key.endswith("_size") and value != "auto"
    }


def zero_stage(deepspeed: dict[str, Any]) -> int:
    stage = str(lookup(deepspeed, "zero_optimization", "stage"))
    if stage == "auto":
        return 2  # accelerate's default
    return int(stage) if stage in ("1", "2", "3") else 0
