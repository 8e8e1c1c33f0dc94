"""The planner's controls: what each is called, what it means, and when it applies."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from labkit import planner
from labkit.errors import UserError
from labkit.layout import GPUS_PER_NODE
from labkit.planner import Plan, Shape, cards, sources
from labkit.planner.setups import CHOICES

Values = Mapping[str, Any]  # of the controls, by their names
OWN, AUTO = "my own", "auto"
FIT, TIME, COST, MORE = "Does it fit?", "How long?", "How much?", "More settings"
FIRST_MODEL, FIRST_OPTIONS = "Qwen3-8B", {"gpus": 8, "gpu": "H100", "strategy": "fsdp2"}
_POWERS = tuple(2**k for k in range(18))


@dataclass(frozen=True)
class Field:
    """A menu if it has `choices`, a whole number if it has `stops`, and else a switch or a line of text."""

    name: str  # of the planner's option
    label: str
    group: str
    help: str
    choices: tuple[str, ...] = ()
    stops: tuple[int, ...] = ()  # of its slider; any other number can be typed
    is_switch: bool = False
    placeholder: str = ""
    applies: Callable[[Values, Shape | None], bool] = lambda values, shape: True


def _when(name: str, *wanted: str) -> Callable[[Values, Shape | None], bool]:
    return lambda values, shape: values[name] in wanted


def _has_adapters(values: Values, shape: Shape | None) -> bool:
    return values["method"] != "full"


def _has_experts(values: Values, shape: Shape | None) -> bool:
    return shape is not None and shape.experts > 0


def _has_speed(values: Values, shape: Shape | None) -> bool:
    return cards.named(_card(values)) is not None


def _has_nodes(values: Values, shape: Shape | None) -> bool:
    return values["gpus"] > GPUS_PER_NODE and _has_speed(values, shape)


# fmt: off
FIELDS = (
    Field("model", "Model", FIT, "What you will fine-tune.", choices=(*sources.presets(), OWN)),
    Field("own_model", "My model", FIT, "A Hub id, a path, a size such as 7B, or a pasted config.json. Press Enter.",
          placeholder="owner/name", applies=_when("model", OWN)),
    Field("method", "Method", FIT, "Train every weight, or only small adapters.", choices=CHOICES["method"]),
    Field("gpu", "Card", FIT, "Makers count in GiB: their \"24 GB\" is 25.8 GB.",
          choices=(*cards.CARDS, "24GB", "48GB", "80GB", OWN)),
    Field("own_gpu", "My card", FIT, "Its memory, such as 20GB or 20GiB. Press Enter.", applies=_when("gpu", OWN)),
    Field("gpus", "GPUs", FIT, "In all. A node holds up to 8.", stops=(*range(1, 9), *_POWERS[4:11])),
    Field("strategy", "Strategy", FIT, "How the GPUs share the model.", choices=CHOICES["strategy"]),
    Field("shard_size", "HSDP group", FIT, "The GPUs that share one copy; 0 chooses for you.",
          stops=(0, *_POWERS[1:7]), applies=_when("strategy", "hsdp")),
    Field("seq_len", "Length", FIT, "The tokens in the longest sequence.", stops=_POWERS[7:]),
    Field("batch", "Batch", FIT, "The sequences of each replica in one pass.", stops=_POWERS[:8]),

    Field("total_tokens", "Job's tokens", TIME, "Over all epochs, such as 50M.", applies=_has_speed),
    Field("network_gbps", "Network", TIME, "A node's link to the others, in gigabits a second.",
          placeholder="usual for the card", applies=_has_nodes),
    Field("price", "Price", COST, "Of one GPU for an hour, in any currency.", applies=_has_speed),

    Field("checkpointing", "Checkpointing", MORE, "Recompute activations: less memory, more time.", is_switch=True),
    Field("grad_accum", "Accumulation", MORE, "The passes in one optimizer step.", stops=_POWERS[:7]),
    Field("tp_size", "TP size", MORE, "Tensor parallel: the GPUs that split each matrix.", stops=_POWERS[:6]),
    Field("sequence_parallel", "Sequence parallel", MORE, "They also split the tokens between the blocks.",
          is_switch=True, applies=lambda values, shape: values["tp_size"] > 1),
    Field("pp_size", "PP size", MORE, "Pipeline stages. Accumulation counts the micro-batches.", stops=_POWERS[:7]),
    Field("cp_size", "CP size", MORE, "Context parallel: the GPUs that split each sequence.", stops=_POWERS[:7]),
    Field("lora_rank", "LoRA rank", MORE, "The width of each adapter.", stops=_POWERS[:9], applies=_has_adapters),
    Field("lora_targets", "LoRA targets", MORE, "The matrices that get one, such as q_proj,v_proj.",
          placeholder="all linear layers", applies=_has_adapters),
    Field("precision", "Precision", MORE, "auto is mixed, or fp16 on a card with no bf16.",
          choices=(AUTO, *CHOICES["precision"])),
    Field("optimizer", "Optimizer", MORE, "The fused one needs no temporary tensors.", choices=CHOICES["optimizer"]),
    Field("loss", "Loss", MORE, "fused never holds all the logits at once.", choices=CHOICES["loss"]),
    Field("reshard", "Reshard", MORE, "Free a layer after forward, and gather it again.",
          is_switch=True, applies=_when("strategy", "fsdp1", "fsdp2", "hsdp")),
    Field("wrap", "Wrap", MORE, "root keeps the embedding and the head gathered.",
          choices=CHOICES["wrap"], applies=_when("strategy", "fsdp2", "hsdp")),
    Field("offload", "Offload", MORE, "Keep what is sharded in the host's memory.",
          is_switch=True, applies=lambda values, shape: values["strategy"] != "ddp"),
    Field("ep_size", "Expert group", MORE, "The GPUs that the experts are spread over.",
          stops=_POWERS[:7], applies=_has_experts),
    Field("expert_layout", "Experts", MORE, "One tensor for all, or a Linear for each.",
          choices=CHOICES["expert_layout"], applies=_has_experts),
    Field("packing", "Packing", MORE, "Several examples share a row, under a mask.", is_switch=True),
    Field("mean_length", "Mean length", MORE, "Of a padded row. It sets the time, and not the memory.",
          placeholder="as the longest", applies=_has_speed),
    Field("host_memory", "Host memory", MORE, "Of each node, such as 64GB.", placeholder="enough"),
)
# fmt: on
_NUMBERS_IN_TEXT = {"price": float, "network_gbps": float, "mean_length": int}


def _card(values: Values) -> Any:
    return values["own_gpu"] if values["gpu"] == OWN else values["gpu"]


def values_of(plan: Plan) -> dict[str, Any]:
    """What each control holds for this plan."""
    setup = plan.setup
    options = asdict(setup) | {
        "model": plan.shape.name,
        "gpu": cards.name_of(setup.gpu) or str(setup.gpu or "H100"),
        "lora_targets": ",".join(setup.lora_targets),
        "total_tokens": f"{setup.total_tokens:,}" if setup.total_tokens else None,
    }
    values = {}
    for field in FIELDS:
        value = options.get(field.name)
        if field.stops:
            values[field.name] = value or 0
        elif field.is_switch:
            values[field.name] = value
        else:
            values[field.name] = "" if value is None else str(value)
    return values


def menu_label(field: Field, choice: str) -> str:
    if field.name != "gpu" or choice == OWN:
        return choice
    size = f"{cards.memory_of(choice) / 1e9:.1f} GB"
    return f"{choice}: {size}" if cards.named(choice) else f"any card of {size}"


def own_shape(text: str) -> Shape:
    text = text.removeprefix("\ufeff")  # the BOM of a file that was copied whole
    if not text.strip():
        raise UserError("Type your model into “My model”.")
    if not text.lstrip().startswith("{"):
        return planner.load_shape(text.strip().strip("\"'"))
    if len(text) > sources.LIMIT:
        raise UserError(f"A config may hold {sources.LIMIT / 1e6:g} MB.")
    return planner.load_shape(sources.parse(text, "The pasted config"))


def plan_of(values: Values, shape: Shape, **others: Any) -> Plan:
    """From the controls that apply. One that is hidden changes nothing."""
    options = {field.name: values[field.name] for field in FIELDS if field.applies(values, shape)}
    options["gpu"] = _card(values)
    for name in ("model", "own_model", "own_gpu"):
        options.pop(name, None)
    if options["precision"] == AUTO:
        del options["precision"]
    if options.get("shard_size") == 0:
        del options["shard_size"]

    for field in FIELDS:
        text = options.get(field.name)
        if isinstance(text, str) and not text.strip() and field.name != "gpu":
            del options[field.name]
        elif text is not None and field.name in _NUMBERS_IN_TEXT:
            options[field.name] = number(field, text, _NUMBERS_IN_TEXT[field.name])
    return planner.plan(shape, **options, **others)


def number(field: Field, text: str, kind: type) -> Any:
    """Commas part thousands where three digits follow, and are else decimal marks."""
    plain = re.sub(r"(?<=[1-9]),(?=\d{3}(?!\d))", "", text.strip()).replace(",", ".")
    try:
        return kind(plain)
    except ValueError:
        wanted = "a whole number" if kind is int else "a number"
        raise UserError(f"{field.name} must be {wanted}, not {text[:40]!r}.") from None


def in_their_words(message: str) -> str:
    """The planner names its options, and here they have labels."""
    for field in FIELDS:
        label = f"“{field.label}”" + (f" (under {MORE})" if field.group == MORE else "")
        flag = "--" + field.name.replace("_", "-")
        # A name that is also a plain word, such as batch, is an option only where a sentence begins with it.
        name = rf"\b{field.name}\b" if "_" in field.name else rf"^{field.name}(?= must)"
        message = re.sub(rf"{name}|{flag}(?![\w-])", label, message)
    return message
