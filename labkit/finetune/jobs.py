"""`labkit.plan` calls the planner with a job's size, read from its data. The planner itself reads no data."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

from labkit import noise, planner
from labkit.errors import UserError
from labkit.options import as_flag
from labkit.planner import Plan, sources
from labkit.planner.estimate import PricedData


def plan(
    model: Any,
    *,
    dataset: str | Path | None = None,
    epochs: float | None = None,
    reading: dict[str, Any] | None = None,
    **options: Any,
) -> Plan:
    """Return the plan of a run. `model` is a preset, a config.json or its dict, a folder, a Hub id or a size.

    `options` go to `Setup.of`. A `dataset` sets the job's tokens and the rows' mean length, over `epochs` (one by
    default). `reading` can hold `columns`, `encoding`, `ignore_fields` and `skip_bad_rows`, which work as the trainers'
    flags do.
    """
    planned = planner.plan(model, **options)
    if dataset is None:
        if epochs is not None or reading:
            raise UserError("Epochs, columns and the other options for reading data need a dataset: name one.")
        return planned
    if planned.setup.objective != "sft":
        raise UserError("A dataset sets the time of a job, and only supervised fine-tuning has a time estimate.")
    if planned.setup.total_tokens or planned.setup.mean_length:
        raise UserError(
            "A dataset already decides the tokens and the rows' mean length: give either the dataset or those."
        )
    if epochs is not None and not 0 < epochs <= 1e6:
        raise UserError(f"The epochs must be a positive number, up to a million, not {epochs!r}.")
    return _for_data(planned, str(dataset), epochs or 1, reading or {})


def _for_data(planned: Plan, dataset: str, epochs: float, reading: dict[str, Any]) -> Plan:
    from labkit.finetune.data import conversations, workload

    setup = planned.setup
    data = conversations.load(dataset, seq_len=setup.seq_len, **reading)
    tokenizer = _tokenizer_of(planned)
    lengths = workload.row_lengths(data, tokenizer, setup.seq_len, packing=setup.packing)
    if not lengths:
        raise UserError(f"At {setup.seq_len:,} tokens, no row of {dataset} has anything left to learn.")
    work = workload.of_lengths(lengths, setup.batch, setup.seq_len)

    note = f"The data makes {work.rows:,} rows of {work.mean_tokens:,.0f} tokens, which padding brings to {work.mean_length:,}."
    if data.skipped == 1:
        note += " 1 bad row is left out."
    elif data.skipped:
        note += f" {data.skipped:,} bad rows are left out."
    if tokenizer is None:
        note += f" That is a guess, at {workload.CHARACTERS_IN_A_TOKEN} characters a token: the model's tokenizer could not be loaded."
    tokens = max(1, round(epochs * work.rows * work.mean_length))
    priced = PricedData(_flags(dataset, epochs, reading), note)
    return dataclasses.replace(planned.but(total_tokens=tokens, mean_length=work.mean_length), data=priced)


def _flags(dataset: str, epochs: float, reading: dict[str, Any]) -> tuple[str, ...]:
    """Return the trainer's flags that read the same data."""
    words = ["--dataset", dataset, "--epochs", str(epochs).removesuffix(".0")]
    for name, value in reading.items():
        if name == "columns":
            for ours, theirs in value.items():
                words += [f"--{ours}-column", theirs]
        elif value:
            words += as_flag(name, tuple(value) if isinstance(value, list) else value)
    return tuple(words)


def _tokenizer_of(planned: Plan) -> Any | None:
    """Return the model's tokenizer, or None for a bare size, a lone config, or a model that the Hub does not give."""
    from labkit.finetune.models import loading, tiny

    name = planned.shape.name
    if planned.shape.bare or name == sources.UNNAMED:
        return None
    path = Path(name).expanduser()
    if path.exists():
        folder = path if path.is_dir() else path.parent
        if not (folder / "tokenizer_config.json").is_file():
            return None
        name = str(folder)
    else:
        name = sources.hub_id(name)
        if name not in tiny.NAMES and not loading.is_cached(name) and not _hub_has_tokenizer(name):
            return None
    noise.hush()
    noise.quieten_hugging_face()
    return loading.load_tokenizer(name)


def _hub_has_tokenizer(name: str) -> bool:
    import huggingface_hub

    try:  # this fails fast, where a download would retry
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(name, "tokenizer_config.json"))
    except Exception:  # each layer of the network has errors of its own
        return False
    return True
