"""Choosing a model: the list, a folder or hub id, what the model is, and its download."""

from dataclasses import dataclass
from typing import Any

import gradio as gr
from jinja2.utils import urlize
from markupsafe import Markup

from wgpui import any_model, units
from wgpui.any_model import AnyModel
from wgpui.ui import markup
from wgpui.ui.services import ACTION, QUIET, Services
from wgpui_models.catalog import CATALOG, STARTER, STARTERS, SYNTHETIC, ModelSpec, resolve
from wgpui_models.enhancer.catalog import ENHANCERS
from wgpui_models.errors import Refusal
from wgpui_models.hub import how_to_gain_access

OTHER = "(other)"
REAL_MODELS = [spec for spec in CATALOG.values() if spec not in STARTERS]
CHOICES = [
    *((spec.title, spec.name) for spec in (*STARTERS, *REAL_MODELS)),
    ("A folder or a hub id…", OTHER),
    *((resolve(SYNTHETIC + spec.name).title, SYNTHETIC + spec.name) for spec in REAL_MODELS),
]
ENHANCER_CHOICES = [(f"Prompt enhancer: {row.title}", row.name) for row in ENHANCERS.values()]
PICK_ON_CLICK = """
element.addEventListener("click", (event) => {
    const button = event.target.closest("[data-model]");
    if (button) trigger("click", { model: button.dataset.model });
});
"""


@dataclass(frozen=True)
class ModelPicker:
    name: gr.Textbox  # hidden: what `resolve` takes. Set it to choose a model; listen to its `change` to follow.
    refresh: dict[str, Any]  # the arguments of an event that draws the card again, as after a download


def build(services: Services, with_enhancers: bool = False) -> ModelPicker:
    choices = [*CHOICES[: len(CATALOG)], *(ENHANCER_CHOICES if with_enhancers else ()), *CHOICES[len(CATALOG) :]]
    find = any_model.resolve if with_enhancers else resolve
    name = gr.Textbox(STARTER.name, visible="hidden")
    with gr.Group():
        listed = gr.Dropdown(choices, value=STARTER.name, label="Model", filterable=False)
        typed = gr.Textbox(
            label="Folder or hub id",
            info="A diffusers pipeline folder, which holds model_index.json, or a Hugging Face id. Press Enter.",
            placeholder="Wan-AI/Wan2.1-T2V-1.3B-Diffusers",
            max_lines=1,
            visible=False,
        )
        card = gr.HTML(model_card(STARTER), js_on_load=PICK_ON_CLICK, apply_default_css=False)
    download = gr.Button(visible=False)

    def choose_from_card(event: gr.EventData) -> str:
        return event.model

    def show(chosen: str) -> tuple[Any, ...]:
        is_listed = chosen != OTHER and any(chosen == value for _, value in choices)
        fields = (chosen, gr.update(visible=False)) if is_listed else (OTHER, gr.update(value=chosen, visible=True))
        try:
            spec = find(chosen)
        except Refusal as refusal:
            return *fields, markup.notice(refusal, "error") if chosen else "", gr.update(visible=False)
        return *fields, model_card(spec), download_offer(spec)

    def start_download(chosen: str) -> None:
        with markup.refusals_shown():
            any_model.submit_download(services.store, find(chosen))

    refresh = {"fn": show, "inputs": name, "outputs": [listed, typed, card, download], **QUIET}
    # Not at each keystroke, or a half-typed id would be looked up on the hub. In the browser, so that a click on
    # Generate straight after typing already carries the new name.
    choose = f'(listed, typed) => listed === "{OTHER}" ? typed ?? "" : listed'
    gr.on([listed.input, typed.submit, typed.blur], None, [listed, typed], name, js=choose)
    card.click(choose_from_card, None, name, **QUIET)
    name.change(**refresh)
    download.click(start_download, name, None, **ACTION)
    return ModelPicker(name, refresh)


def download_offer(spec: AnyModel) -> dict[str, Any]:
    """For the button whose click is the user's consent."""
    offer = f"Download {units.file_size(spec.size_bytes)} · licence: {spec.licence}"
    return gr.update(value=offer, visible=not any_model.is_downloaded(spec))


def model_card(spec: AnyModel) -> Markup:
    tags, more = [f"Licence: {spec.licence}"], Markup()
    if spec.size_bytes:
        tags.insert(0, units.file_size(spec.size_bytes))
    if isinstance(spec, ModelSpec) and spec.sound:
        tags.insert(0, "Audio" if spec.audio else "With sound")
    if isinstance(spec, ModelSpec) and spec.words:
        more = _words(spec) + _real_models(spec.medium)
    if spec.repo:
        downloaded = any_model.is_downloaded(spec)
        tags.append("Downloaded" if downloaded else "Not downloaded")
        if spec.gated and not downloaded:
            more += markup.notice(Markup(urlize(how_to_gain_access(spec.repo), rel="noreferrer", target="_blank")))
    return Markup('<div class="model-card"><p>{} {}</p>{}</div>').format(
        spec.description,
        markup.join(Markup('<span class="tag">{}</span> ').format(tag) for tag in tags),
        more,
    )


def _words(spec: ModelSpec) -> Markup:
    row = Markup("<dt>{}</dt><dd>{}</dd>")
    return Markup('<h3>The words it knows</h3><dl class="words">{}</dl>').format(
        markup.join(
            row.format(kind.capitalize(), markup.join(Markup("<code>{}</code> ").format(word) for word in words))
            for kind, words in spec.words.items()
        )
    )


def _real_models(medium: str) -> Markup:
    button = Markup('<button type="button" data-model="{}" title="{}">{} <span>{:.0f} GB</span></button>')
    return Markup('<h3>For any other prompt, a real model</h3><div class="real-models">{}</div>').format(
        markup.join(
            button.format(spec.name, spec.description, spec.title, spec.size_bytes / 1e9)
            for spec in REAL_MODELS
            if spec.medium == medium
        )
    )
