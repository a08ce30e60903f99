"""The Models page: what is on this computer, what can be downloaded, and where else to look."""

import shutil
from pathlib import Path

import gradio as gr
from huggingface_hub import constants
from markupsafe import Markup

from wgpui import any_model, collection, units
from wgpui.home import Home
from wgpui.jobs import Job
from wgpui.panel import html
from wgpui.ui import kernels_widgets as widgets
from wgpui.ui import markup
from wgpui.ui.model_picker import REAL_MODELS, access_notice
from wgpui.ui.services import ACTION, Services
from wgpui_models.enhancer.catalog import ENHANCERS
from wgpui_models.errors import Refusal

ACT_ON_CLICK = """
element.addEventListener("click", (event) => {
    const { action, name, confirm: question } = event.target.closest("button[data-action]")?.dataset ?? {};
    if (action && (!question || confirm(question))) trigger("click", { action, name });
});
"""


def build(services: Services, app: gr.Blocks, tab: gr.Tab) -> None:
    home, store = services.home, services.store
    widgets.lead(
        "wgpui uses models where they lie: in the Hugging Face cache, and in any folder that you add, such as "
        "ComfyUI's. Choose among them on the Generate page."
    )
    with gr.Column(elem_id="models-job"):
        ended = widgets.job_watch(services, "models", ["download", "remove"], _outcome)
    with gr.Row(elem_classes="watch-row"):
        typed = gr.Textbox(
            label="Folder to add", placeholder="A folder to look in, such as ~/ComfyUI", container=False, max_lines=1
        )
        add = gr.Button("Add folder", size="md", scale=0, min_width=130)
    listing = widgets.section(js_on_load=ACT_ON_CLICK, elem_id="model-lists")

    def show() -> Markup:
        try:
            return _lists(home)
        except (Refusal, OSError) as error:
            return markup.notice(error, "error")

    def add_folder(text: str) -> tuple[str, Markup]:
        with markup.refusals_shown():
            collection.add_folder(home, text)
        return "", show()

    def act(event: gr.EventData) -> Markup:
        with markup.refusals_shown():
            if event.action == "download":
                any_model.submit_download(store, any_model.resolve(event.name))
            elif event.action == "remove":
                collection.submit_removal(store, collection.find(home, event.name))
            else:
                collection.forget_folder(home, event.name)
        return show()

    gr.on([tab.select, ended.change], show, None, listing, **widgets.LATEST)
    gr.on([add.click, typed.submit], add_folder, typed, [typed, listing], **ACTION)
    listing.click(act, None, listing, **ACTION)


def _outcome(job: Job) -> Markup:
    if job.kind == "download":
        return markup.notice(f"{job.result['model_title']} is downloaded and ready.")
    return markup.notice(f"Deleted {job.request['title']}, which freed {units.file_size(job.result['freed_bytes'])}.")


def _lists(home: Home) -> Markup:
    found, cache = collection.on_disk(home), Path(constants.HF_HUB_CACHE)
    rows: list[any_model.AnyModel] = [*REAL_MODELS, *ENHANCERS.values()]
    return html.render(
        "models",
        folders=collection.folders(home),
        cache=cache,
        free=shutil.disk_usage(cache).free,
        usable=[one for one in found if not one.problem],
        unusable=[one for one in found if one.problem],
        offered=[row for row in rows if not any_model.is_downloaded(row)],
        begun={one.name for one in found},
        enhancers=ENHANCERS,
        size=units.file_size,
        question=collection.removal_question,
        access_notice=access_notice,
    )
