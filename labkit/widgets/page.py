"""The planner as a web page. The site's build calls `html`, and the browser calls `redraw`, under Pyodide.

The browser has only the standard library, so nothing that this module imports may need more.
"""

from __future__ import annotations

import functools
import json
from html import escape
from typing import Any

from labkit import families, planner
from labkit.errors import UserError
from labkit.planner import Shape
from labkit.widgets import answers, fields, offers
from labkit.widgets.fields import FIELDS, Field

_HELP = {  # where the page needs other words than the widget
    "own_model": "Paste its config.json, or type a size such as 7B. It stays in your browser.",
    "own_gpu": "Its memory, such as 20GB or 20GiB.",
}


def html() -> str:
    """Return the controls and the first plan, which the visitor can read while Python loads."""
    plan = planner.plan(fields.FIRST_MODEL, **fields.FIRST_OPTIONS)
    values = fields.values_of(plan) | {"precision": fields.AUTO}
    first = fields.outcome_of(values, _shape)
    groups = []
    for group in (fields.FIT, fields.TIME, fields.COST, fields.MORE):
        rows = "".join(_row(field, values, field in first.shown) for field in FIELDS if field.group == group)
        if group == fields.MORE:
            groups.append(f'<details><summary>{group}</summary><div class="group">{rows}</div></details>')
        else:
            groups.append(f'<section><h4>{group}</h4><div class="group">{rows}</div></section>')
    controls = f'<form class="controls" autocomplete="off"><fieldset disabled>{"".join(groups)}</fieldset></form>'
    return f'<div class="labkit-planner">{controls}<div class="answers">{answers.of(first)}</div></div>'


def _row(field: Field, values: fields.Values, is_shown: bool) -> str:
    label = f'<label for="field-{field.name}">{escape(field.label)}</label>'
    help_line = f'<div class="help" id="help-{field.name}">{escape(_HELP.get(field.name, field.help))}</div>'
    hidden = "" if is_shown else " hidden"
    line = f'<div class="line">{label}{_control(field, values[field.name])}</div>'
    return f'<div class="field"{hidden}>{line}{help_line}</div>'


def _control(field: Field, value: Any) -> str:
    named = f'id="field-{field.name}" name="{field.name}" aria-describedby="help-{field.name}"'
    if field.choices:
        options = [
            f'<option value="{escape(choice)}"{" selected" if choice == value else ""}>'
            f"{escape(fields.menu_label(field, choice))}</option>"
            for choice in field.choices
        ]
        return f"<select {named}>{''.join(options)}</select>"
    if field.stops:
        stops = f'max="{len(field.stops) - 1}" value="{field.nearest_stop(value)}" data-stops="{list(field.stops)}"'
        slider = f'<input type="range" {stops} aria-label="{field.label}, as a slider">'
        return f'<input {named} inputmode="numeric" value="{value}">{slider}'
    if field.is_switch:
        return f'<input {named} type="checkbox"{" checked" if value else ""}>'
    if field.name == "own_model":
        return f'<textarea {named} rows="3" spellcheck="false"></textarea>'
    return f'<input {named} value="{escape(value)}" placeholder="{escape(field.option.default_help)}">'


def redraw(controls: str) -> str:
    """Take JSON of each control's text. Return JSON of the answers' HTML, and of what the controls should show."""
    held = json.loads(controls)
    outcome = fields.outcome_of(held, _shape)
    return json.dumps(
        {
            "answers": answers.of(outcome),
            "shown": [field.name for field in outcome.shown],
            "at_fault": outcome.at_fault,
            "sliders": {field.name: field.nearest_stop(held[field.name]) for field in outcome.shown if field.stops},
        }
    )


def offers_html(controls: str) -> str:
    """Return a button for each set-up that fits, if this plan does not. The search is slower than `redraw`."""
    sentence, found = offers.of(fields.outcome_of(json.loads(controls), _shape).plan)
    if not sentence:
        return ""
    buttons = []
    for offer in found:
        texts = {name: fields.as_typed(value) for name, value in offer.controls.items()}
        buttons.append(f'<button data-controls="{escape(json.dumps(texts))}">{escape(offer.label)}</button>')
    return f'<div class="offers"><p>{escape(sentence)}</p>{"".join(buttons)}</div>'


def as_json(controls: str) -> str:
    """Return the plan as `labkit plan --json` prints it."""
    outcome = fields.outcome_of(json.loads(controls), _shape)
    if outcome.plan is None:
        raise UserError(outcome.problem)
    return json.dumps(outcome.plan.to_dict(), indent=1)


@functools.lru_cache(maxsize=8)
def _shape(text: str) -> Shape:
    try:
        return fields.typed_shape(text)
    except ModuleNotFoundError as error:
        if error.name == "huggingface_hub":
            raise UserError(
                "This page does not ask the Hub. Open the model's config.json there, and paste it."
            ) from None
        counted = [name for name, family in families.FAMILIES.items() if family.is_counted]
        raise UserError(
            f"This page needs a config with all its sizes, and one of these model types: {', '.join(counted)}. "
            "For another type, install labkit, whose planner asks transformers."
        ) from None
