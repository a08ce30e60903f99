"""The line that says, before a job starts, how it will be fitted into the GPU's memory."""

from collections.abc import Callable, Sequence
from typing import Any

import gradio as gr
from markupsafe import Markup

from wgpui import fitting
from wgpui.generation import Plan
from wgpui.ui import markup
from wgpui.ui.services import ACTION, QUIET, Services
from wgpui.worker.status import read_status
from wgpui_models.errors import Refusal

POLL_SECONDS = 2


class FitLine:
    """It has an event of its own, since planning a new size takes a second or more."""

    def __init__(self, services: Services, name: str) -> None:
        self.services = services
        self.line = gr.HTML(visible=False, apply_default_css=False, elem_id=f"{name}-fit")

    def follow(self, triggers: Sequence[Any], inputs: Sequence[Any], plan: Callable[..., tuple[object, str]]) -> None:
        """`plan(*inputs)` gives the job's plan, and the kernel family that must fit."""

        def show(*values: Any) -> dict[str, Any]:
            try:
                planned, family = plan(*values)
            except Refusal:  # the line above names the cause
                return gr.update(visible=False)
            text = self._describe(planned, family) if isinstance(planned, Plan) else ""
            return gr.update(value=text, visible=bool(text))

        gr.on(list(triggers), show, list(inputs), self.line, trigger_mode="always_last", **ACTION)

    def require(self, planned: object, family: str) -> None:
        """Raises a Refusal if the job cannot fit."""
        status = read_status(self.services.home)
        if isinstance(planned, Plan) and status and status.vram_bytes is not None:
            fitting.preview(status, planned.spec, planned.request, planned.vram, family)

    def _describe(self, planned: Plan, family: str) -> Markup:
        if (status := read_status(self.services.home)) is None:
            return Markup()
        label = "VRAM" if status.vram_bytes is not None else "VRAM, if there were a GPU"
        try:
            fitted = fitting.preview(status, planned.spec, planned.request, planned.vram, family)
        except Refusal as refusal:
            return markup.notice(f"{label}: {refusal}", "warning")
        line = Markup('<p class="plan"><strong>{}:</strong> {}</p>')
        return line.format(label, fitting.describe(fitted)) if fitted else Markup()


def vram_changed(services: Services) -> gr.Number:
    """A hidden field that changes when the worker comes up, and when other programs take or free VRAM."""
    field = gr.Number(visible="hidden")

    def current() -> int | None:
        status = read_status(services.home)
        return (status.vram_bytes or 0) if status else None

    gr.Timer(POLL_SECONDS).tick(current, None, field, **QUIET)
    return field
