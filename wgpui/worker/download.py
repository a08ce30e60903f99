"""The download job. It is queued only after the user has seen the model's size and licence."""

from typing import Any

from wgpui import any_model
from wgpui.worker.context import JobContext


def run(context: JobContext) -> dict[str, Any]:
    context.progress("download")
    return {"model_title": any_model.download(context.job, context.progress, context.cancelled).title}
