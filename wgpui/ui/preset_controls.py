"""Named presets: the form's settings, saved to be used with other prompts."""

from typing import Any

import gradio as gr
from markupsafe import escape

from wgpui import named_presets
from wgpui.ui import markup
from wgpui.ui.filling import NO_BATCH, Filler, Filling
from wgpui.ui.services import ACTION, Services
from wgpui_models.errors import Refusal

# The controls that stay as they are when a preset is used.
KEPT = {*named_presets.PER_CLIP, *NO_BATCH, "source", "clip"}


def build(services: Services, filler: Filler) -> None:
    home, form, small = services.home, filler.form, dict[str, Any](size="md", scale=0, min_width=90)
    with gr.Accordion("Presets", open=False, elem_id="presets") as panel:
        with gr.Row(elem_classes="beside-a-box"):
            about = "It keeps the model, LoRAs, size and sampling; not the prompt, seed or files."
            name = gr.Textbox(label="Save these settings as", info=about, placeholder="Quick draft", max_lines=1)
            save = gr.Button("Save", **small)
        with gr.Row(elem_classes="beside-a-box", visible=False) as saved:
            chosen = gr.Dropdown([], label="Saved preset", filterable=False, min_width=140)
            use, delete = gr.Button("Use", **small), gr.Button("Delete", **small)

    def listed(wanted: str | None = None) -> dict[Any, Any]:
        with markup.refusals_shown():
            names = named_presets.names(home)
        value = wanted if wanted in names else next(iter(names), None)
        return {chosen: gr.update(choices=names, value=value), saved: gr.update(visible=bool(names))}

    def save_as(title: str, *values: Any) -> dict[Any, Any]:
        with markup.refusals_shown():
            named_presets.save(home, title, form.request(form.typed(values) | {"source": "prompt"}))
        gr.Info(str(escape(f"Saved “{title.strip()}”.")), duration=4)
        return listed(title.strip()) | {name: ""}

    def use_it(title: str | None, *state: Any) -> dict[Any, Any]:
        with markup.refusals_shown():
            if not title:
                raise Refusal("Choose a preset first.")
            changes = filler.fill(Filling(named_presets.load(home, title), f"Using “{title}”."), *state)
        kept = [*(control for name, control in form.fields.items() if name in KEPT), *form.enhance.undoing]
        return {control: value for control, value in changes.items() if control not in kept}

    def delete_it(title: str | None) -> dict[Any, Any]:
        with markup.refusals_shown():
            if title:
                named_presets.delete(home, title)
        return listed()

    panel.expand(listed, None, [chosen, saved], **ACTION)
    gr.on([save.click, name.submit], save_as, [name, *form.inputs], [chosen, saved, name], **ACTION)
    use.click(use_it, [chosen, *filler.inputs], filler.outputs, **ACTION)
    delete.click(delete_it, chosen, [chosen, saved], js="name => confirm(`Delete “${name}”?`) ? name : null", **ACTION)
