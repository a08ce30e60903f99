"""The Generate page: the form on the left, the running job and the last result on the right."""

import base64
import io
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import gradio as gr
from markupsafe import Markup

from wgpui import any_model, generation
from wgpui.media.images import read_image
from wgpui.settings import load_policy, load_preferences, save_preferences
from wgpui.ui import generate_result, markup
from wgpui.ui.clip_controls import SETTINGS_TITLE, ClipControls
from wgpui.ui.enhance import Enhance, Session
from wgpui.ui.fit_line import FitLine, vram_changed
from wgpui.ui.model_picker import ModelPicker
from wgpui.ui.music_controls import MusicControls
from wgpui.ui.services import ACTION, QUIET, Services
from wgpui_models.catalog import CATALOG, STARTER, resolve
from wgpui_models.errors import Refusal
from wgpui_models.plan import checked_vram
from wgpui_models.request import RANDOM_SEED, Request

EXAMPLE_PROMPTS = {spec.defaults.example_prompt for spec in CATALOG.values()}
NEGATIVE_PROMPTS = {spec.defaults.negative_prompt for spec in CATALOG.values()}
WORDS = ("prompt", "negative_prompt", "lyrics", "seed")  # fields that have no say in the memory
THUMBNAIL_SIZE = (480, 480)
# On a small screen the Generate button and the job that it starts are not in sight together.
SCROLL_TO_JOB = """() => {
    const result = document.getElementById("result"), top = result.getBoundingClientRect().top;
    if (top < 0 || top > innerHeight / 2) result.scrollIntoView({ behavior: "smooth" });
}"""


def build(services: Services, app: gr.Blocks, tab: gr.Tab) -> None:
    form: dict[str, Any] = {}
    with gr.Row(elem_id="generate-page"):
        with gr.Column(scale=1, min_width=320):
            picker = ModelPicker(services)
            controls = ClipControls(picker.name, picker.preset)
            form["prompt"] = gr.Textbox(STARTER.defaults.example_prompt, label="Prompt", lines=2, max_lines=10)
            enhance = Enhance(services)
            enhance.add_buttons("prompt", form["prompt"], "Enhance")
            enhance.add_picker()
            with gr.Row(visible=False, equal_height=True) as image_row:
                # A file, not gr.Image, which would convert the picture itself and refuse some that we can read.
                form["image"] = gr.File(label="Start image", height=160, min_width=200, elem_id="start-image")
                thumbnail = gr.HTML(visible=False, apply_default_css=False, min_width=200)
            music = MusicControls(picker.name, enhance)
            controls.add_options()
            with gr.Accordion(SETTINGS_TITLE, open=False, elem_id="clip-settings"):
                for names in (("width", "height", "frames", "seconds"), ("steps", "guidance", "seed")):
                    with gr.Row():
                        controls.add_numbers(names, min_width=80)
                form["negative_prompt"] = gr.Textbox(
                    "", label="Negative prompt", placeholder="What to avoid", max_lines=8
                )
                form["vram"] = gr.Textbox(
                    "",
                    label="VRAM budget (GB)",
                    info="The most that a job may take. It is remembered, and Tune and Compare follow it.",
                    placeholder="whatever is free",
                    max_lines=1,
                )
            preview = gr.HTML(apply_default_css=False, elem_id="plan")
            fit = FitLine(services, "generate")
            start = gr.Button("Generate", variant="primary", size="lg", elem_id="generate")
        with gr.Column(scale=1, min_width=320, elem_id="result"):
            last_finished = generate_result.build(services, app)
    controls.follow_model()
    form |= picker.fields | controls.fields | music.fields
    inputs = list(form.values())

    def request_from(values: tuple[Any, ...]) -> Request:
        typed = dict(zip(form, values, strict=True))
        chosen = picker.read(typed)
        model = chosen["model"]
        negative_prompt = typed["negative_prompt"] if resolve(model).takes("negative_prompt") else None
        chosen |= controls.read(model, typed) | music.read(model, typed)
        return Request(prompt=typed["prompt"], negative_prompt=negative_prompt, image=typed["image"], **chosen)

    def plan(request: Request, values: tuple[Any, ...]) -> generation.Plan:
        return generation.plan(request, checked_vram(values[list(form).index("vram")]))

    def plan_to_fit(*values: Any) -> tuple[generation.Plan, str]:
        return plan(replace(request_from(values), prompt="unused"), values), load_policy(services.home).family

    def remember_vram(typed: str) -> None:
        with suppress(Refusal):  # the plan names the cause
            save_preferences(services.home, vram=checked_vram(typed))

    def show_plan(*values: Any) -> Markup:
        try:
            request = request_from(values)
            planned, policy = plan(request, values), load_policy(services.home)
        except Refusal as refusal:
            return markup.notice(refusal, "warning")
        used = planned.request
        seed = "a random seed" if request.seed in (None, RANDOM_SEED) else f"seed {used.seed}"
        summary = Markup('<p class="plan"><strong>{}</strong> · {} · {} · {} kernels</p>')
        return summary.format(planned.shape, planned.sampling, seed, policy.family) + markup.join(
            markup.notice(note, "warning") for note in planned.notes
        )

    def submit(session: Session, *values: Any) -> None:
        with markup.refusals_shown():
            planned = plan(request_from(values), values)
            any_model.require_downloaded(planned.spec)
            fit.require(planned, load_policy(services.home).family)
            generation.submit(services.store, replace(planned, enhanced=session.origins(planned.request)))

    def adapt_to_model(model: str, prompt: str, negative_prompt: str) -> dict[Any, Any]:
        try:
            spec = resolve(model)
        except Refusal:
            return {image_row: gr.skip()}
        takes_image = spec.start_image != "refused"
        changes: dict[Any, Any] = {image_row: gr.update(visible=takes_image)}
        changes[form["image"]] = gr.update(label=f"Start image ({spec.start_image})") if takes_image else None
        # Only texts that we put there are replaced; what the user wrote stays.
        if prompt in EXAMPLE_PROMPTS:
            changes[form["prompt"]] = spec.defaults.example_prompt
        negative: dict[str, Any] = (
            {"value": spec.defaults.negative_prompt} if negative_prompt in NEGATIVE_PROMPTS else {}
        )
        changes[form["negative_prompt"]] = gr.update(visible=spec.takes("negative_prompt"), **negative)
        return changes

    def restore_last_request() -> dict[Any, Any]:
        changes: dict[Any, Any] = {form["vram"]: ""}
        with suppress(Refusal):
            changes[form["vram"]] = f"{vram:g}" if (vram := load_preferences(services.home).vram) else ""
        for job in services.store.recent("generate", limit=1):
            changes |= picker.restored(job.request["request"]) | {form["prompt"]: job.request["request"]["prompt"]}
        return changes

    texts = [picker.name, form["prompt"], form["negative_prompt"]]
    picker.name.change(adapt_to_model, texts, [image_row, form["image"], *texts[1:]], **QUIET)
    form["image"].change(show_thumbnail, form["image"], thumbnail, **QUIET)
    changes = [app.load, tab.select, *(field.change for field in inputs)]
    gr.on(changes, show_plan, inputs, preview, trigger_mode="always_last", **QUIET)
    submitted = gr.on([start.click, form["prompt"].submit], submit, [enhance.session, *inputs], None, **ACTION)
    submitted.success(None, js=SCROLL_TO_JOB)
    enhance.wire(app, inputs, request_from)
    sizes = [field.change for name, field in form.items() if name not in WORDS]
    fit.follow([tab.select, vram_changed(services).change, *sizes], inputs, plan_to_fit)
    gr.on([form["vram"].blur, form["vram"].submit], remember_vram, form["vram"], None, **QUIET)
    gr.on([last_finished.change, tab.select], **picker.refresh)
    restored = [*picker.fields.values(), form["prompt"], form["vram"]]
    app.load(restore_last_request, None, restored, **QUIET).then(**picker.refresh)


def show_thumbnail(path: str | None) -> dict[str, Any]:
    """The picture as the model will get it, before cropping. A browser cannot show every kind that we read."""
    if not path:
        return gr.update(value="", visible=False)
    try:
        image = read_image(Path(path))
    except Refusal:  # the plan below the form names the cause
        return gr.update(value="", visible=False)
    image.thumbnail(THUMBNAIL_SIZE)
    image.save(jpeg := io.BytesIO(), "JPEG", quality=90)
    tag = Markup('<img class="thumbnail" alt="The start image" src="data:image/jpeg;base64,{}">')
    return gr.update(value=tag.format(base64.b64encode(jpeg.getvalue()).decode()), visible=True)
