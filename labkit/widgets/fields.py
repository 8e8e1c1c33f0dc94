"""The planner's controls, for the widget and the web page alike. Each option of `Setup` becomes one control."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from labkit import planner, rules
from labkit.errors import UserError
from labkit.layout import GPUS_PER_NODE
from labkit.options import BadOption, Choice, Number, Option, Switch, Text, Whole, as_text
from labkit.planner import Plan, Shape, cards, setups, sources

Values = Mapping[str, Any]  # by the name of the control
OWN, AUTO = "my own", "auto"
FIT, TIME, COST, MORE = "Does it fit?", "How long?", "How much?", "More settings"
MIME_TYPE = (
    "application/vnd.labkit.planner+json"  # of the controls in a widget's output, which the site makes a link of
)
FIRST_MODEL = "Qwen3-8B"
FIRST_OPTIONS = {"gpus": 8, "gpu": "H100", "strategy": "fsdp2"}

# The controls that are in view from the start. All others are under "More settings".
_IN_VIEW = {
    FIT: (
        *("model", "own_model", "objective", "method", "reference", "generator"),
        *("gpu", "own_gpu", "gpus", "strategy", "shard_size"),
        *("seq_len", "completion_length", "batch"),
    ),
    TIME: ("total_tokens", "network_gbps"),
    COST: ("price",),
}
# The controls that are not options of the planner.
_EXTRA = (
    Option("model", FIRST_MODEL, Text(), "The model that you will fine-tune."),
    Option(
        "own_model",
        "",
        Text(),
        "A Hub id, a path, a size such as 7B, or a pasted config.json. Press Enter.",
        label="My model",
    ),
    Option("own_gpu", "", Text(), "Its memory, such as 20GB or 20GiB. Press Enter.", label="My card"),
)
_MENUS = {
    "model": (*sources.presets(), OWN),
    "gpu": (*cards.CARDS, "24GB", "48GB", "80GB", OWN),
    "precision": (AUTO, *rules.PRECISION.choices),
}


@dataclass(frozen=True)
class Field:
    """A control. It is a menu if it has `choices`, a slider if it has `stops`, and else a switch or a line of text."""

    option: Option
    group: str

    @property
    def name(self) -> str:
        return self.option.name

    @property
    def label(self) -> str:
        return self.option.label or self.name.replace("_", " ").capitalize()

    @property
    def help(self) -> str:
        if self.zero_is_default:
            return f"{self.option.help} 0 takes {self.option.default_help}."
        return self.option.help

    @property
    def choices(self) -> tuple[str, ...]:
        kind = self.option.kind
        return _MENUS.get(self.name, kind.choices if isinstance(kind, Choice) else ())

    @property
    def zero_is_default(self) -> bool:
        """Return whether 0 stands for None, which a slider cannot hold."""
        return bool(self.option.slider) and self.option.default is None

    @property
    def stops(self) -> tuple[int, ...]:
        return (0, *self.option.slider) if self.zero_is_default else self.option.slider

    @property
    def is_switch(self) -> bool:
        return isinstance(self.option.kind, Switch)

    def read(self, held: Any) -> Any:
        """Return the option's value for what the control holds, or None if the planner should choose it."""
        text = str(held).strip()
        if isinstance(self.option.kind, Text):
            return text
        if text == "" and not self.stops:
            return None
        if (text == "0" and self.zero_is_default) or (text == AUTO and self.name == "precision"):
            return None
        is_number = isinstance(self.option.kind, Whole | Number)
        try:
            return self.option.parse(_without_commas(text) if is_number else text)
        except BadOption:
            raise BadOption(self.in_a_sentence, self.option.kind.wanted, text) from None

    def nearest_stop(self, held: Any) -> int | None:
        """Return the index of the slider's stop that is nearest to what the box holds, or None if that is no number."""
        try:
            value = self.read(held) or 0
        except BadOption:
            return None
        return min(range(len(self.stops)), key=lambda index: abs(self.stops[index] - value))

    @property
    def in_a_sentence(self) -> str:
        return f"“{self.label}” (under {MORE})" if self.group == MORE else f"“{self.label}”"


def _without_commas(number: str) -> str:
    """Remove the commas that separate thousands, as in 10,000. Any other comma is a decimal mark, as in 2,5."""
    thousands = r"(?<![\d.,])[1-9]\d{0,2}(,\d{3})+(?!\d)"
    return re.sub(thousands, lambda found: found[0].replace(",", ""), number).replace(",", ".")


def _all_fields() -> list[Field]:
    options = {extra.name: extra for extra in _EXTRA} | setups.OPTIONS
    options["gpu"] = replace(options["gpu"], help='Makers count in GiB, so their "24 GB" is 25.8 GB.')
    found = []
    for group, names in _IN_VIEW.items():
        found += [Field(options.pop(name), group) for name in names]
    return found + [Field(other, MORE) for other in options.values()]


FIELDS = _all_fields()


def _card(values: Values) -> str:
    return values["own_gpu"] if values["gpu"] == OWN else values["gpu"]


def _applying(values: Values, shape: Shape | None) -> list[Field]:
    """Return the controls that can change this plan. The others are hidden, and their values are not used."""
    strategy = values["strategy"]
    has_adapters = values["method"] != "full"
    has_experts = shape is not None and shape.experts > 0
    is_supervised = values["objective"] == "sft"
    has_speed = is_supervised and cards.named(_card(values)) is not None
    applies = {
        "own_model": values["model"] == OWN,
        "own_gpu": values["gpu"] == OWN,
        "shard_size": strategy == "hsdp",
        "reshard": strategy in ("fsdp1", "fsdp2", "hsdp"),
        "wrap": strategy in ("fsdp2", "hsdp"),
        "offload": strategy != "ddp",
        "sequence_parallel": is_supervised and values["tp_size"] > 1,
        "selective": bool(values["checkpointing"]),
        "lora_rank": has_adapters,
        "lora_targets": has_adapters,
        "adapter_fraction": has_adapters and shape is not None and shape.bare,
        "ep_size": is_supervised and has_experts,
        "expert_layout": has_experts,
        **dict.fromkeys(["tp_size", "pp_size", "cp_size", "packing", "loss"], is_supervised),
        "reference": not is_supervised,
        "generator": values["objective"] == "grpo",
        "completion_length": values["objective"] == "grpo",
        "total_tokens": has_speed,
        "price": has_speed,
        "mean_length": has_speed,
        "network_gbps": has_speed and values["gpus"] > GPUS_PER_NODE,
    }
    return [field for field in FIELDS if applies.get(field.name, True)]


@dataclass(frozen=True)
class Outcome:
    """What the controls say: a plan, or else the problem with them."""

    shown: list[Field]
    plan: Plan | None = None
    problem: str = ""
    at_fault: tuple[str, ...] = ()  # the names of the controls that the user should look at


def outcome_of(held: Values, shape_of: Callable[[str], Shape]) -> Outcome:
    """Make the plan for what the controls hold. `shape_of` takes the name or the text of a model."""
    values, mistakes = {}, {}
    for field in FIELDS:
        try:
            values[field.name] = field.read(held[field.name])
        except BadOption as mistake:
            values[field.name] = field.option.default
            mistakes[field.name] = str(mistake)

    model_control = "own_model" if values["model"] == OWN else "model"
    try:
        shape = shape_of(values[model_control])
    except UserError as error:
        return Outcome(_applying(values, None), problem=str(error), at_fault=(model_control,))
    try:
        cards.memory_of(_card(values))
    except UserError as error:
        mistakes["own_gpu"] = str(error)

    shown = _applying(values, shape)
    if unreadable := tuple(field.name for field in shown if field.name in mistakes):
        return Outcome(shown, problem=mistakes[unreadable[0]], at_fault=unreadable)
    options = {}
    for field in shown:
        if field.name in setups.OPTIONS and values[field.name] is not None:
            options[field.name] = values[field.name]
    options["gpu"] = _card(values)
    try:
        return Outcome(shown, planner.plan(shape, **options))
    except UserError as error:
        # Each value is readable, but together they are impossible. Mark every control that the message points to.
        problem = with_labels(str(error))
        named = tuple(field.name for field in shown if field.in_a_sentence in problem)
        return Outcome(shown, problem=problem, at_fault=named)


def values_of(plan: Plan) -> dict[str, Any]:
    """Return what each control holds for this plan."""
    setup = plan.setup
    values: dict[str, Any] = {}
    for field in FIELDS:
        value = getattr(setup, field.name, None)
        if field.stops:
            values[field.name] = value or 0
        else:
            values[field.name] = value if field.is_switch else as_text(value)
    values["model"] = plan.shape.name
    values["gpu"] = cards.name_of(setup.gpu) or str(setup.gpu or "H100")
    if setup.total_tokens:
        values["total_tokens"] = f"{setup.total_tokens:,}"
    return values


def changes_between(plan: Plan, other: Plan) -> dict[str, Any]:
    """Return the controls to set, to go from one plan to another of the same model on the same card."""
    before, after = values_of(plan), values_of(other)
    shown_before = _applying(before, plan.shape)
    changes = {}
    for field in _applying(after, other.shape):
        # A control that was hidden may still hold an old value, which would now apply again.
        if after[field.name] != before[field.name] or field not in shown_before:
            changes[field.name] = after[field.name]
    return changes


def as_typed(value: Any) -> str:
    """Return a control's value as the web page holds it, and as the page's address spells it."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def menu_label(field: Field, choice: str) -> str:
    if field.name != "gpu" or choice == OWN:
        return choice
    size = f"{cards.memory_of(choice) / 1e9:.1f} GB"
    return f"{choice}: {size}" if cards.named(choice) else f"any card of {size}"


def typed_shape(text: str) -> Shape:
    """Return the shape of a model that the user has named, or whose config.json they have pasted."""
    text = text.removeprefix("\ufeff").strip()  # a file that was copied whole can start with a byte-order mark
    if not text:
        raise UserError("Type your model into “My model”.")
    return planner.load_shape(text.strip("\"'"))


def with_labels(message: str) -> str:
    """Replace each option's flag or keyword in a message, such as --tp-size or tp_size, by its control's label."""
    labels = {field.option.flag: field.in_a_sentence for field in FIELDS}
    labels |= {field.name: field.in_a_sentence for field in FIELDS if "_" in field.name}  # the others are plain words
    return re.sub(r"[\w-]+", lambda word: labels.get(word[0], word[0]), message)
