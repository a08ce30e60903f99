"""The Models page: what is on this computer, what can be downloaded, and where else to look."""

import time
from collections.abc import Iterable
from pathlib import Path

import gradio as gr
from huggingface_hub import constants
from markupsafe import Markup

from wgpui import any_model, collection, units
from wgpui.files import free_bytes
from wgpui.home import Home
from wgpui.jobs import Job
from wgpui.ui import kernels_widgets as widgets
from wgpui.ui import markup
from wgpui.ui.live import Data, live
from wgpui.ui.model_picker import REAL_MODELS, access_notice, is_model
from wgpui.ui.services import ACTION, Services
from wgpui_models.enhancer.catalog import ENHANCERS

NEWS_SECONDS = 600
KINDS = ("download", "remove")


def build(services: Services) -> gr.HTML:
    home, store = services.home, services.store
    widgets.lead(
        "Download a model, or add a folder that has some, such as ComfyUI's. wgpui uses files where they lie, and "
        "copies nothing."
    )
    with gr.Column(elem_id="models-job"):
        widgets.job_watch(services, "models", KINDS, _outcome)
    with gr.Row(elem_classes="watch-row"):
        typed = gr.Textbox(
            label="Folder to add", placeholder="A folder, such as ~/ComfyUI", container=False, max_lines=1
        )
        add = gr.Button("Add folder", size="md", scale=0, min_width=110)

    def add_folder(text: str) -> str:
        with markup.refusals_shown():
            collection.add_folder(home, text)
        return ""

    def download(data: Data) -> None:
        any_model.submit_download(store, any_model.resolve(data["name"]))

    def remove(data: Data) -> None:
        collection.submit_removal(store, collection.find(home, data["name"]))

    def forget(data: Data) -> None:
        collection.forget_folder(home, data["name"])

    def revision() -> object:
        return collection.folders(home), [job.finished_at for job in store.ended(*KINDS, limit=1)]

    gr.on([add.click, typed.submit], add_folder, typed, typed, **ACTION)
    actions = {action.__name__: action for action in (download, remove, forget)}
    return live(lambda _: _lists(home), actions, revision=revision, elem_id="model-lists")


def _outcome(job: Job) -> Markup:
    if time.time() - (job.finished_at or 0) > NEWS_SECONDS:
        return Markup()
    if job.kind == "download":
        return markup.notice(f"{job.result['model_title']} is downloaded and ready.")
    return markup.notice(f"Deleted {job.request['title']}, which freed {units.file_size(job.result['freed_bytes'])}.")


def _lists(home: Home) -> Markup:
    found, cache = collection.on_disk(home), Path(constants.HF_HUB_CACHE)
    groups: dict[str, Iterable[any_model.AnyModel]] = {
        "Video models": (spec for spec in REAL_MODELS if spec.medium == "video"),
        "Music models": (spec for spec in REAL_MODELS if spec.medium == "audio"),
        "Prompt enhancers": ENHANCERS.values(),
    }
    return markup.render(
        "models",
        folders=collection.folders(home),
        cache=cache,
        free=free_bytes(cache),
        usable=[one for one in found if not one.problem],
        unusable=[one for one in found if one.problem],
        offered={title: [row for row in rows if not any_model.is_downloaded(row)] for title, rows in groups.items()},
        begun={one.name for one in found},
        is_model=is_model,
        size=units.file_size,
        question=collection.removal_question,
        access_notice=access_notice,
    )
