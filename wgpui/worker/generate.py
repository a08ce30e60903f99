"""The generate job: a settled request in, an MP4 and a kernel recording out."""

import time
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import wgpui_kernels as kernels
from wgpui import __version__
from wgpui.generation import Plan
from wgpui.media.images import read_image
from wgpui.media.video import write_video
from wgpui.worker.context import JobContext
from wgpui.worker.status import WorkerStatus
from wgpui_models.catalog import ModelSpec
from wgpui_models.request import Request


def run(context: JobContext) -> dict[str, Any]:
    job, home = context.job, context.home
    request = Request(**job.request["request"])
    image = read_image(home.absolute(request.image)) if request.image else None

    started, was_loaded = time.perf_counter(), context.models.holds(request.model)
    loaded = context.model(request.model)
    load_seconds = time.perf_counter() - started

    from wgpui_models.generation import generate  # after the load, whose progress line covers importing diffusers

    with kernels.record(on_compile=context.compiling) as log:

        def progress(stage: str, done: int, total: int) -> None:
            log.stage = stage
            context.progress(stage, done, total)

        clip = generate(loaded, request, image, progress, context.cancelled)

    def saving(done: int, total: int) -> None:
        context.stop_if_cancelled()
        context.progress("save", done, total)

    started = time.perf_counter()
    status = WorkerStatus.probe()
    video = context.output(".mp4")
    saving(0, len(clip.frames))
    settings = _clip_settings(context, loaded.spec, request, status)
    write_video(video, clip.frames, clip.fps, settings, saving, clip.sound)
    recording = log.to_dict()
    return {
        "video": home.relative(video),
        "recording": context.save_recording(recording),
        "model_title": loaded.spec.title,
        "model_was_loaded": was_loaded,
        "fps": clip.fps,
        "sound": clip.sound and {"channels": len(clip.sound.samples), "rate": clip.sound.rate},
        "sampling": Plan(loaded.spec, clip.request, []).sampling,
        "stage_seconds": {"load": load_seconds, **clip.stage_seconds, "save": time.perf_counter() - started},
        "peak_vram": clip.peak_vram,
        "kernels": recording["totals"],
        "compiles": recording["compiles"],
        "compile_wait_s": log.compile_wait_s,
        "interpreted": log.interpreted,
        "device": status.device,
        "placement": str(loaded.placement),
        "notes": [*job.request["notes"], *clip.notes],
        "kernel_notice": None if log.interpreted else status.triton_notice(job.policy.family),
    }


def _clip_settings(context: JobContext, spec: ModelSpec, request: Request, status: WorkerStatus) -> dict[str, Any]:
    settings = asdict(request)
    del settings["seconds"]  # settled into frames
    # A video is passed around, and a folder's full path would tell its maker's user name.
    settings["model"] = Path(request.model).name if Path(request.model).is_absolute() else request.model
    return {
        **settings,
        "fps": spec.fps,
        "kernels": asdict(context.job.policy),
        "device": status.device,
        "versions": {"wgpui": __version__, **{name: version(name) for name in ("diffusers", "transformers")}},
    }
