"""The options that both trainers share. Imports no torch.

To add a setting, add one field: here, or in the subclass of the one loop that supports it. Its flag, its help, its
key in a run file and its entry in the report all follow from that field.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from labkit import rules
from labkit.errors import UserError
from labkit.finetune.data.formats import NAMEABLE_COLUMNS
from labkit.finetune.models import tiny
from labkit.finetune.training import settings
from labkit.layout import Layout
from labkit.options import (
    FRACTION,
    NOT_NEGATIVE,
    POSITIVE,
    SWITCH,
    Encoding,
    Kind,
    Names,
    Options,
    Text,
    Whole,
    option,
    options_of,
)

# Each pair holds two ways to say one thing, so a run may have only one of the two.
ALTERNATIVES = [("epochs", "max_steps"), ("eval_dataset", "eval_fraction")]
_NAME = Text("NAME")
_FILE = Text("FILE")


def fixed(default: Any, kind: Kind, help: str, **details: Any) -> Any:
    """Declare an option that changes the loss curve, so that a resumed run must keep its value."""
    return option(default, kind, help, is_fixed_on_resume=True, **details)


class _ResumeFrom(Kind):
    """A folder. In a run file, `resume: true` stands for a bare `--resume`."""

    metavar = "FROM"

    def from_text(self, text: str) -> str | None:
        return {"True": "", "False": None}.get(text, text)


@dataclass(frozen=True, kw_only=True)
class DataOptions(Options):
    """The options that decide how a file is read, tokenized and batched. `labkit data` takes them too."""

    model: str = fixed("tiny", Text("MODEL"), "A Hub id, a folder, or one of tiny, tiny-moe and tiny-mixtral.")
    trust_remote_code: bool = option(False, SWITCH, "Let the model's repository run its own code.")
    split: str = option("train", _NAME, "The split to read, if the data set is on the Hub.")
    encoding: str = option("utf-8", Encoding(), "The encoding of the data files, such as cp1252 or gbk.")
    max_examples: int | None = option(None, Whole(1), "Use only the first N rows.")
    prompt_column: str | None = option(None, _NAME, "The column with the prompt, if its name is unusual.")
    completion_column: str | None = option(None, _NAME, "The column with the completion, if its name is unusual.")
    messages_column: str | None = option(None, _NAME, "The column with the messages, if its name is unusual.")
    text_column: str | None = option(None, _NAME, "The column with plain text, if its name is unusual.")
    ignore_fields: tuple[str, ...] = option((), Names(), "Drop these columns, or these fields of messages.")
    skip_bad_rows: bool = option(False, SWITCH, "Leave bad rows out and count them, instead of stopping.")
    chat_template: str | None = option(
        None, _FILE, "A Jinja file, a model's folder, `plain` for labkit's template, or `none` to only join the texts."
    )
    seq_len: int = fixed(512, Whole(2), "Cut each example to N tokens.", key="max_length")
    packing: bool = fixed(False, SWITCH, "Fill each row of --max-length tokens with several whole examples.")
    batch: int = option(4, Whole(1), "The rows in one forward pass, on each rank or TP group.")
    grad_accum: int = option(1, Whole(1), "The forward passes in one optimizer step.")

    def reading_options(self) -> dict[str, Any]:
        """Return the arguments of `conversations.load` that are the same for training and validation data."""
        columns = {ours: getattr(self, f"{ours}_column") for ours in NAMEABLE_COLUMNS}
        return {
            "columns": {ours: theirs for ours, theirs in columns.items() if theirs},
            "ignore_fields": self.ignore_fields,
            "skip_bad_rows": self.skip_bad_rows,
            "encoding": self.encoding,
            "seq_len": self.seq_len,
        }


@dataclass(frozen=True, kw_only=True)
class RunConfig(DataOptions, ABC):
    """Everything that decides a run. Where an option is None, the loop fills it in to suit the machine.

    Each training loop has a subclass, which declares what that loop supports. Other code reads those declarations,
    and never asks which loop is running.
    """

    command: ClassVar[str]  # the module that users launch
    loop: ClassVar[str]  # the `Loop`, as module:class, because importing it takes seconds
    settings_help: ClassVar[str]  # a sentence that says which settings the loop takes by name
    uses_one_card_per_process: ClassVar[bool]

    layout: Layout = field(default_factory=Layout)  # it comes from the launcher, and not from a flag
    settings: dict[str, Any] = field(default_factory=dict)  # those that have no flag: see settings.py
    # A loop that offers a choice of one of these three declares it again, as an option.
    method: str = "full"
    optimizer: str = "adamw-fused"
    precision: str | None = None

    # The data
    dataset: str | None = option(
        None,
        _FILE,
        "A JSONL, JSON, CSV, parquet or text file, a Hub id, or builtin-long for rows that fill --max-length.",
        default_help="the built-in order slips",
    )
    eval_dataset: str | None = option(None, _FILE, "The validation rows. `builtin` names the held-out order slips.")
    eval_fraction: float | None = fixed(None, FRACTION, "Hold out this share of --dataset as the validation rows.")
    eval_split: str = option("test", _NAME, "The split to read, if --eval-dataset is on the Hub.")
    eval_steps: int | None = option(
        None, Whole(1), "Compute the validation loss every N steps, and at the end.", default_help="--save-steps"
    )

    # The optimization
    max_steps: int | None = option(None, Whole(1, rules.MOST_STEPS), "The number of optimizer steps.")
    epochs: float | None = option(None, POSITIVE, "The number of passes over the data.", default_help="1")
    learning_rate: float | None = fixed(
        None, POSITIVE, "The peak learning rate.", default_help="2e-5 for full, 2e-4 for adapters, 3e-3 for tiny models"
    )
    warmup_steps: int = fixed(0, Whole(0), "The learning rate rises for N steps, and then falls to 0.")
    router_aux_loss: float = fixed(0.0, NOT_NEGATIVE, "The weight of the routers' load-balancing loss.")
    seed: int = fixed(0, Whole(0, 2**32 - 1), "The seed for the order of the rows, new weights and dropout.")
    checkpointing: bool | None = option(
        None, SWITCH, "Use activation checkpointing: recompute activations in backward.", default_help="on for GPUs"
    )
    hub_kernels: bool = option(False, SWITCH, "Let transformers download faster GPU kernels from the Hub.")

    # The output
    output_dir: str | None = option(
        None, Text("DIR"), "A folder that holds no run yet.", default_help="the next free runs/sft-N"
    )
    save_steps: int = option(250, Whole(1), "Save a checkpoint every N steps.")
    keep_checkpoints: int | None = option(
        None, Whole(1), "Keep only the newest N checkpoints, and the best one.", default_help="keep all"
    )
    resume: str | None = option(
        None,
        _ResumeFrom(),
        "Continue from the newest whole checkpoint in FROM, or else in --output-dir.",
        flag_settings={"nargs": "?", "const": ""},  # so the empty text means --output-dir
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for pair in ALTERNATIVES:
            if all(getattr(self, name) is not None for name in pair):
                first, second = map(settings.flag_of, pair)
                raise UserError(f"{first} is not allowed with {second}: give only one of the two.")
        if self.eval_steps and not (self.eval_dataset or self.eval_fraction):
            raise UserError("--eval-steps needs rows to evaluate on: add --eval-dataset or --eval-fraction.")

    # What each loop declares

    @abstractmethod
    def setting_types(self) -> dict[str, Any]:
        """Return the type of each setting that the loop takes by name."""

    @property
    def checkpoint_kind(self) -> str:
        """Return the name of the way in which the loop lays out a checkpoint's files."""
        return self.strategy

    def checked(self) -> Self:
        """Return a copy with each setting converted to its type, or refuse what the loop would not obey."""
        if not self.settings:
            return self  # `setting_types` may need a slow import
        typed = settings.convert(self.settings, self.setting_types(), flags=self.as_flags(), hint=self.settings_help)
        return self.but(settings=typed)

    def as_job(self, **facts: Any) -> rules.Job:
        """Describe the run for `rules`. `facts` are the fields of a `Job` that a config does not know."""
        return rules.Job(
            layout=self.layout,
            method=self.method,
            optimizer=self.optimizer,
            precision=self.precision,
            seq_len=self.seq_len,
            **facts,
        )

    def plan_options(self) -> dict[str, Any]:
        """Describe the run for the planner."""
        names = "layout method optimizer precision batch grad_accum seq_len packing checkpointing"
        return {name: getattr(self, name) for name in names.split()}

    # What follows from the options

    @property
    def trains_adapter(self) -> bool:
        return self.method != "full"

    @property
    def global_batch(self) -> int:
        """Return the number of rows in one optimizer step, over all ranks."""
        return self.batch * self.grad_accum * self.layout.dp_size

    @property
    def peak_learning_rate(self) -> float:
        if self.learning_rate:
            return self.learning_rate
        if self.model in tiny.NAMES:
            return 3e-3  # a tiny model starts from random weights
        return 2e-4 if self.trains_adapter else 2e-5

    @property
    def strategy(self) -> str:
        """Return the strategy's name in a report."""
        if self.layout.ep_size > 1:
            return "ep"
        if self.layout == Layout():
            return "single"
        return self.layout.config_name

    def as_flags(self) -> dict[str, Any]:
        """Return the value of each option under its public name, as reports and checkpoints store it."""
        values = {}
        for name, declared in options_of(type(self)).items():
            value = getattr(self, name)
            values[declared.public_name] = list(value) if isinstance(value, tuple) else value
        return values | {"learning_rate": self.peak_learning_rate, "settings": self.settings}
