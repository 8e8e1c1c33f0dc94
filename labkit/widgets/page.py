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
from labkit.planner import Plan, Shape
from labkit.widgets import answers, fields
from labkit.widgets.fields import FIELDS, Field

_HELP = {  # where a page differs from the widget
    "own_model": "Paste its config.json, or type a size such as 7B. It stays in your browser.",
    "own_gpu": "Its memory, such as 20GB or 20GiB.",
}


def html() -> str:
    """The controls and the first plan, which can be read while Python loads."""
    plan = planner.plan(fields.FIRST_MODEL, **fields.FIRST_OPTIONS)
    values = fields.values_of(plan) | {"precision": fields.AUTO}
    groups = []
    for group in (fields.FIT, fields.TIME, fields.COST, fields.MORE):
        rows = "".join(_row(field, values, plan.shape) for field in FIELDS if field.group == group)
        if group == fields.MORE:
            groups.append(f'<details><summary>{group}</summary><div class="group">{rows}</div></details>')
        else:
            groups.append(f'<section><h4>{group}</h4><div class="group">{rows}</div></section>')
    controls = f'<form class="controls" autocomplete="off"><fieldset disabled>{"".join(groups)}</fieldset></form>'
    return f'<div class="labkit-planner">{controls}<div class="answers">{answers.of_plan(plan)}</div></div>'


def _row(field: Field, values: fields.Values, shape: Shape) -> str:
    label = f'<label for="field-{field.name}">{escape(field.label)}</label>'
    help_line = f'<div class="help" id="help-{field.name}">{escape(_HELP.get(field.name, field.help))}</div>'
    hidden = "" if field.applies(values, shape) else " hidden"
    line = f'<div class="line">{label}{_control(field, values[field.name])}</div>'
    return f'<div class="field" data-name="{field.name}"{hidden}>{line}{help_line}</div>'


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
        slider = (
            f'max="{len(field.stops) - 1}" data-stops="{list(field.stops)}" aria-label="{field.label}, as a slider"'
        )
        return f'<input {named} inputmode="numeric" value="{value}"><input type="range" {slider}>'
    if field.is_switch:
        return f'<input {named} type="checkbox"{" checked" if value else ""}>'
    if field.name == "own_model":
        return f'<textarea {named} rows="3" spellcheck="false"></textarea>'
    return f'<input {named} value="{escape(value)}" placeholder="{escape(field.placeholder)}">'


def redraw(controls: str) -> str:
    """From JSON of each control's text, to JSON of the answers' HTML and the names of the controls that apply."""
    values, mistyped = _values(controls)
    shape = None
    try:
        shape = _shape_of(values)
        picture = answers.of_plan(_plan(values, mistyped, shape))
    except UserError as error:
        picture = answers.of_problem(str(error))
    return json.dumps({"answers": picture, "shown": [field.name for field in FIELDS if field.applies(values, shape)]})


def as_json(controls: str) -> str:
    """The plan, as `labkit plan --json` has it."""
    values, mistyped = _values(controls)
    return json.dumps(_plan(values, mistyped, _shape_of(values)).to_dict(), indent=1)


def _values(controls: str) -> tuple[fields.Values, dict[Field, UserError]]:
    """Also the counts that are no whole numbers. They stand as 1, and matter only if they apply."""
    values, mistyped = json.loads(controls), {}
    for field in FIELDS:
        if field.is_switch:
            values[field.name] = values[field.name] == "true"
        elif field.stops:
            try:
                values[field.name] = fields.number(field, values[field.name], int)
            except UserError as error:
                values[field.name], mistyped[field] = 1, error
    return values, mistyped


def _plan(values: fields.Values, mistyped: dict[Field, UserError], shape: Shape) -> Plan:
    for field, mistake in mistyped.items():
        if field.applies(values, shape):
            raise mistake
    return fields.plan_of(values, shape)


def _shape_of(values: fields.Values) -> Shape:
    return _shape(values["own_model"] if values["model"] == fields.OWN else values["model"])


@functools.lru_cache(maxsize=8)
def _shape(text: str) -> Shape:
    try:
        return fields.own_shape(text)
    except ModuleNotFoundError as error:
        if error.name == "huggingface_hub":
            raise UserError(
                "This page does not ask the Hub. Open the model's config.json there, and paste it."
            ) from None
        counted = [name for name, family in families.FAMILIES.items() if family.is_counted]
        raise UserError(
            f"This page needs a config with all its sizes, and one of these model types: {', '.join(counted)}. For another, "
            "install labkit, whose planner asks transformers."
        ) from None
