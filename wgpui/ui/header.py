"""The line above every page: the device in use, and anything that keeps jobs slow or from running."""

from typing import Any

import gradio as gr
from markupsafe import Markup

from wgpui.ui import markup
from wgpui.ui.services import QUIET, Services
from wgpui.worker.status import read_status

POLL_SECONDS = 2


def build(services: Services, app: gr.Blocks) -> None:
    header = gr.HTML(_header("Starting the worker…"), apply_default_css=False, elem_id="header")
    shown = gr.State("")

    def refresh(old: str) -> tuple[Any, str]:
        new = current_header(services)
        return gr.skip() if new == old else new, new

    gr.on([app.load, gr.Timer(POLL_SECONDS).tick], refresh, shown, [header, shown], **QUIET)


def current_header(services: Services) -> Markup:
    if status := read_status(services.home):
        slow = status.triton_notice("auto")
        return _header(status.device["name"]) + (markup.notice(slow) if slow else "")
    if trouble := services.supervisor.trouble:
        return _header("No worker") + markup.notice(f"{trouble} Queued jobs are kept.", "error")
    return _header("Starting the worker…")


def _header(device: str) -> Markup:
    return Markup(
        '<header class="masthead"><h1>wgpui</h1><p>Video and music from a prompt, on your own GPU</p>'
        '<span class="tag" id="device">{}</span></header>'
    ).format(device)
