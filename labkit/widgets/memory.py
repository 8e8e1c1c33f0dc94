"""The planner as a widget for JupyterLab."""

from __future__ import annotations

import asyncio
import functools
from html import escape
from pathlib import Path
from typing import Any

import ipywidgets as w
import traitlets

from labkit import planner, plots
from labkit.planner import Plan, Shape
from labkit.planner.plans import table
from labkit.widgets import answers, fields, offers
from labkit.widgets.fields import FIELDS, Field


class MemoryPlanner(w.VBox):
    """The planner, with sliders. It starts from `labkit.plan`'s arguments, and `.plan` is the last plan on screen."""

    def __init__(self, model: Any = fields.FIRST_MODEL, **options: Any) -> None:
        defaults = {"gpu": "H100"} if "layout" in options else fields.FIRST_OPTIONS
        self.plan = planner.plan(model, **defaults | options)
        self._first_shape = self.plan.shape
        self._typed_shape = functools.lru_cache(maxsize=8)(fields.typed_shape)
        start = fields.values_of(self.plan)
        if "precision" not in options:
            start["precision"] = fields.AUTO

        self.controls: dict[str, Any] = {field.name: _control(field, start[field.name]) for field in FIELDS}
        self._rows = {field.name: _row(field, self.controls[field.name]) for field in FIELDS}
        self._groups = {name: self._group(name) for name in (fields.FIT, fields.TIME, fields.COST)}
        self._more = w.Accordion([self._fields_of(fields.MORE)], titles=[fields.MORE])
        self.picture = w.HTML().add_class("picture")
        self.offers = w.Box().add_class("offers")
        self._is_taking_offer = False
        self._waiting_search: asyncio.TimerHandle | None = None
        look = w.HTML(f"<style>{Path(__file__).with_name('planner.css').read_text()}</style>")
        left = w.VBox([*self._groups.values(), self._more]).add_class("controls")
        right = w.VBox([self.picture, self.offers]).add_class("answers")
        super().__init__([look, left, right])
        self.add_class("labkit-planner")

        for control in self.controls.values():
            control.observe(self._redraw, "value")
        self._redraw()

    def _fields_of(self, group: str) -> w.Box:
        return w.Box([self._rows[field.name] for field in FIELDS if field.group == group]).add_class("group")

    def _group(self, name: str) -> w.VBox:
        return w.VBox([w.HTML(f"<h4>{name}</h4>"), self._fields_of(name)])

    def _redraw(self, _: Any = None) -> None:
        if self._is_taking_offer:
            return
        outcome = fields.outcome_of({name: control.value for name, control in self.controls.items()}, self._shape)
        self.plan = outcome.plan or self.plan
        self.picture.value = answers.of(outcome)
        for field in FIELDS:
            row = self._rows[field.name]
            row.layout.display = None if field in outcome.shown else "none"
            if field.name in outcome.at_fault:
                row.add_class("at-fault")
            else:
                row.remove_class("at-fault")
        for name, group in self._groups.items():
            group.layout.display = None if any(field.group == name for field in outcome.shown) else "none"
        self._offer_soon(outcome.plan)

    def _offer_soon(self, plan: Plan | None) -> None:
        """Search for set-ups that fit when the controls have stopped moving. The search is much slower than a redraw."""
        if self._waiting_search:
            self._waiting_search.cancel()
        self._show_offers(None)
        try:
            kernel_loop = asyncio.get_running_loop()
        except RuntimeError:  # Outside a kernel, nobody is dragging a slider.
            self._show_offers(plan)
        else:
            self._waiting_search = kernel_loop.call_later(0.25, self._show_offers, plan)

    def _show_offers(self, plan: Plan | None) -> None:
        sentence, found = offers.of(plan)
        children = [w.HTML(escape(sentence))] if sentence else []
        for offer in found:
            button = w.Button(description=offer.label)
            button.on_click(lambda _, offer=offer: self._take(offer))
            children.append(button)
        earlier, self.offers.children = self.offers.children, children
        for child in earlier:  # The kernel keeps every widget until it is closed.
            for part in (child, child.layout, child.style):
                part.close()

    def _take(self, offer: offers.Offer) -> None:
        """Set the controls to an offered set-up, and redraw only when all of them are set."""
        self._is_taking_offer = True
        for field in FIELDS:
            control = self.controls[field.name]
            before = control.value
            control.value = offer.controls.get(field.name, before)
            if field.group == fields.MORE and control.value != before:
                self._more.selected_index = 0  # opens it, so that the user sees what has changed
        self._is_taking_offer = False
        self._redraw()

    def _shape(self, model: str) -> Shape:
        if model == self._first_shape.name:  # it may have been given as a dict, which no name can load again
            return self._first_shape
        return self._typed_shape(model)

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        """Add a picture and a table to the widget's output, for readers whose notebook has no kernel."""
        plans = planner.compare(self.plan)
        needs = {p.label: {**p.peak.parts, "headroom": sum(p.headroom.values())} for p in plans}
        used = [part for part in needs[plans[0].label] if any(parts[part] for parts in needs.values())]
        rows_in_gb = {}
        for label, parts in needs.items():
            rows_in_gb[label] = {part: parts[part] / 1e9 for part in used}
        limit = self.plan.card_bytes / 1e9 if self.plan.card_bytes else None
        title = f"{self.plan.shape.name} on {self.plan.layout.world_size} GPUs (in JupyterLab, this has sliders)"
        figure = plots.bars(
            rows_in_gb,
            title=title,
            xlabel="GB needed on each GPU",
            limit=limit,
            limit_label="the card",
            colours=answers.MEMORY_COLOURS,
        )
        return {
            **super()._repr_mimebundle_(**options),
            "image/png": figure._repr_png_(),
            "text/plain": table(plans),
            fields.MIME_TYPE: {name: fields.as_typed(control.value) for name, control in self.controls.items()},
        }


class _NumberBox(w.Text):
    """A box that passes on the text as it was typed. `w.IntText` would turn "4k" into 4, and "2.5" into 25."""

    value = traitlets.CUnicode().tag(sync=True)  # Python code may still assign a number


def _control(field: Field, value: Any) -> Any:
    if field.choices:
        choices = dict.fromkeys([*field.choices, value])
        return w.Dropdown(
            options=[(fields.menu_label(field, choice), choice) for choice in choices],
            value=value,
            description=field.label,
        )
    if field.stops:
        return _NumberBox(value, description=field.label).add_class("number")
    if field.is_switch:
        return w.Checkbox(value, description=field.label, indent=False)
    waits_for_enter = field.name in ("own_model", "own_gpu")  # a half-typed name should not be sent to the Hub
    return w.Text(
        value, placeholder=field.option.default_help, description=field.label, continuous_update=not waits_for_enter
    )


def _row(field: Field, control: Any) -> w.VBox:
    line = [control, _slider(field, control)] if field.stops else [control]
    return w.VBox([w.HBox(line), w.HTML(escape(field.help)).add_class("help")]).add_class("field")


def _slider(field: Field, box: _NumberBox) -> w.IntSlider:
    """Return a slider that sets the box to one of its stops. When the user types in the box, it moves to the nearest."""

    def on_slide(change: Any) -> None:
        if change.new != field.nearest_stop(box.value):
            box.value = field.stops[change.new]

    def on_type(change: Any) -> None:
        nearest = field.nearest_stop(change.new)
        if nearest is not None:
            slider.value = nearest

    slider = w.IntSlider(field.nearest_stop(box.value), max=len(field.stops) - 1, readout=False)
    slider.observe(on_slide, "value")
    box.observe(on_type, "value")
    return slider
