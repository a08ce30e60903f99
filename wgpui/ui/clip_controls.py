"""The controls for a clip's size, sampling and options. They show only what the chosen model has."""

from collections.abc import Mapping, Sequence
from typing import Any

import gradio as gr

from wgpui import any_model
from wgpui.ui.services import QUIET
from wgpui_models import presets
from wgpui_models.catalog import OPTIONS, ModelSpec, resolve
from wgpui_models.errors import Refusal
from wgpui_models.request import Request

WHOLE_NUMBERS = ("width", "height", "frames", "steps", "seed", "seeds", "tempo")
SETTINGS_TITLE = "More settings"  # for video and audio alike: Gradio misses a new title on a tab not yet shown


class ClipControls:
    """Lay out the options and the boxes, then call `follow_model`."""

    def __init__(self, model: gr.Textbox, preset: gr.Textbox) -> None:
        self.model, self.preset = model, preset
        self.radios: dict[str, gr.Radio] = {}
        self.boxes: dict[str, gr.Textbox] = {}

    @property
    def fields(self) -> dict[str, Any]:
        return self.radios | self.boxes

    def add_options(self) -> None:
        for name, option in OPTIONS.items():
            choices = [(choice.title, value) for value, choice in option.choices.items()]
            self.radios[name] = gr.Radio(
                choices, value=option.default, label=name.capitalize(), info=option.help, visible=False
            )

    def add_numbers(self, names: Sequence[str], min_width: int = 100) -> None:
        """Each is empty until the user types, and shows the model's default meanwhile.

        Text, not gr.Number, whose JavaScript number would round a long seed.
        """
        spec = resolve(self.model.value)
        for name in names:
            self.boxes[name] = gr.Textbox(
                "",
                label=name.capitalize(),
                placeholder=_default(spec, name),
                max_lines=1,
                min_width=min_width,
                visible=_has_box(spec, name),
            )

    def follow_model(self) -> None:
        def adapt(model: str, preset: str, *chosen: str) -> Any:
            try:
                spec = any_model.resolve(model)
            except Refusal:  # the model's card names the cause
                return gr.skip()
            if not isinstance(spec, ModelSpec):
                return [gr.update(visible=False) for _ in self.fields]
            spec = presets.under(spec, preset).under(dict(zip(self.radios, chosen, strict=True)))
            return [gr.update(visible=spec.offers(name)) for name in self.radios] + [
                gr.update(placeholder=_default(spec, name), visible=_has_box(spec, name)) for name in self.boxes
            ]

        inputs: list[Any] = [self.model, self.preset, *self.radios.values()]
        changes = [field.change for field in inputs]
        gr.on(changes, adapt, inputs, list(self.fields.values()), trigger_mode="always_last", **QUIET)

    def read(self, model: str, typed: Mapping[str, Any]) -> dict[str, Any]:
        """Fields of a `Request`. A control that is hidden keeps its value for the next model, and has no say."""
        if not isinstance(spec := any_model.resolve(model), ModelSpec):
            return {}
        numbers = {name: parse_number(name, typed[name]) for name in self.boxes if _has_box(spec, name)}
        return numbers | {"options": {name: typed[name] for name in self.radios if spec.offers(name)}}

    def values(self, request: Request) -> dict[str, Any]:
        options = {name: request.options.get(name, OPTIONS[name].default) for name in self.radios}
        return options | {name: typed_number(getattr(request, name)) for name in self.boxes}


def _has_box(spec: ModelSpec, name: str) -> bool:
    """A video's length is typed as frames."""
    return spec.audio is not None if name == "seconds" else spec.takes(name)


def _default(spec: ModelSpec, name: str) -> str:
    return "random" if name == "seed" else f"{getattr(spec.defaults, name):g}"


def typed_number(number: float | None) -> str:
    """With every digit, which a seed needs."""
    return "" if number is None else str(number).removesuffix(".0")


def parse_number(name: str, text: str | None) -> float | None:
    """An empty box means the model's default."""
    if not (text := (text or "").strip()):
        return None
    for parse in (int, float):
        try:
            return parse(text)
        except ValueError:
            continue
    example = (
        "48"
        if name in WHOLE_NUMBERS
        else "0.5, with a point"
        if name in ("strength", "step_skipping")
        else "4.5, with a point"
    )
    raise Refusal(
        f"{name.replace('_', ' ').capitalize()} must be a plain number, such as {example}, not “{text[:40]}”."
    )
