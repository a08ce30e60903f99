"""The download job. It is queued only after the user has seen the model's size and licence."""

from typing import Any

from wgpui.worker.context import JobContext
from wgpui_models.catalog import resolve
from wgpui_models.download import download


def run(context: JobContext) -> dict[str, Any]:
    context.progress("download")
    spec = resolve(context.job.request["model"])
    download(spec, context.progress, context.cancelled)
    return {"model_title": spec.title}
