"""The memory planner, with sliders."""

from __future__ import annotations

from dataclasses import asdict
from html import escape
from typing import Any

import ipywidgets as w

from labkit import planner, plots
from labkit.configs import commands
from labkit.errors import UserError
from labkit.planner import cards, setups, sources
from labkit.planner.plans import table
from labkit.widgets import drawing

_POWERS = [2**k for k in range(18)]
_SLIDERS = {
    "gpus": ("GPUs", sorted({*range(1, 9), *_POWERS[:11]})),
    "batch": ("batch", _POWERS[:8]),
    "seq_len": ("tokens", _POWERS[7:]),
    "grad_accum": ("accumulation", _POWERS[:7]),
    "lora_rank": ("LoRA rank", _POWERS[:9]),
    "ep_size": ("EP size", _POWERS[:7]),
    "shard_size": ("HSDP group", [0, *_POWERS[1:7]]),
}
_SWITCHES = {"checkpointing": "checkpointing", "reshard": "reshard", "offload": "offload to the CPU"}


class MemoryPlanner(w.VBox):
    """Takes `labkit.plan`'s arguments as its starting point. `.plan` is the plan on screen."""

    def __init__(self, model: Any = "Qwen3-8B", **options: Any) -> None:
        self.plan = planner.plan(model, **{"gpus": 8, "gpu": "H100", "strategy": "fsdp2"} | options)
        self._shapes = {self.plan.shape.name: self.plan.shape}
        start: dict[str, Any] = asdict(self.plan.setup) | {
            "model": self.plan.shape.name,
            "shard_size": self.plan.setup.shard_size or 0,
        }
        look = {"style": {"description_width": "90px"}, "layout": w.Layout(width="255px")}
        menus = {"model": list(sources.presets()), "gpu": ["24GB", "48GB", "80GB", *cards.CARDS], **setups.CHOICES}
        self.controls: dict[str, Any] = {}
        for name, choices in menus.items():
            label = {"gpu": "card", "expert_layout": "experts"}.get(name, name)
            self.controls[name] = w.Dropdown(
                options=list(dict.fromkeys([*choices, start[name]])), value=start[name], description=label, **look
            )
        self.controls["lora_targets"] = w.Text(
            ",".join(start["lora_targets"]), placeholder="all linear layers", description="LoRA targets", **look
        )
        for name, (label, values) in _SLIDERS.items():
            stops = [(str(v or "auto"), v) for v in sorted({*values, start[name]})]
            self.controls[name] = w.SelectionSlider(options=stops, value=start[name], description=label, **look)
        for name, label in _SWITCHES.items():
            self.controls[name] = w.Checkbox(start[name], description=label, **look)
        for control in self.controls.values():
            control.observe(self._redraw, "value")
        self.picture = w.HTML()
        super().__init__([w.HBox(list(self.controls.values()), layout=w.Layout(flex_flow="row wrap")), self.picture])
        self._redraw()

    def _redraw(self, _: Any = None) -> None:
        options = {name: control.value for name, control in self.controls.items()}
        options["shard_size"] = options["shard_size"] or None
        model = options.pop("model")
        problem = None
        try:
            self.plan = planner.plan(self._shapes.get(model, model), **asdict(self.plan.setup) | options)
        except UserError as error:
            problem = str(error)
        plan = self.plan
        edge = "#D55E00" if problem or plan.fits is False else "#009E73"
        words = f'<div style="border-left:4px solid {edge};padding:2px 10px;min-height:4.2em;line-height:1.4">{escape(problem or planner.verdict(plan))}</div>'
        charts = drawing.strategies(planner.compare(plan), plan) + drawing.one_step(plan) + drawing.legend()
        shell = escape(f"{plan.command}\n\n{commands.for_shell(plan)}")
        faded = ' style="opacity:.25"' if problem else ""
        self.picture.value = f'{words}<div{faded}>{charts}<pre style="white-space:pre-wrap;line-height:1.4;margin-top:8px">{shell}</pre></div>'

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        """With a picture, for wherever the notebook is read without a kernel."""
        plans = planner.compare(self.plan)
        rows = {p.label: {part: size / 1e9 for part, size in p.peak.parts.items()} for p in plans}
        limit = self.plan.card_bytes / 1e9 if self.plan.card_bytes else None
        title = f"{self.plan.shape.name} on {self.plan.layout.world_size} GPUs (in JupyterLab, this has sliders)"
        figure = plots.bars(
            rows, title=title, xlabel="GB on each GPU, at the peak", limit=limit, limit_label="the card"
        )
        return {
            **super()._repr_mimebundle_(**options),
            "image/png": figure._repr_png_(),
            "text/plain": table(plans),
        }
