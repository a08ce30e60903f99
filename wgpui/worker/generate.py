"""The generate job: a settled request in, an MP4 or a FLAC and a kernel recording out."""

import time
from collections.abc import Iterator
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

import wgpui_kernels as kernels
from wgpui import __version__
from wgpui.generation import Plan, open_inputs
from wgpui.media.audio import waveform, write_audio
from wgpui.media.video import write_video
from wgpui.worker.context import JobContext
from wgpui.worker.status import WorkerStatus
from wgpui_models.catalog import ModelSpec, resolve, without_folders
from wgpui_models.request import Request
from wgpui_models.sound import Sound
from wgpui_models.spec import SONG_FIELDS, TRACK_FIELDS, VIDEO_FIELDS


def run(context: JobContext) -> dict[str, Any]:
    job, home = context.job, context.home
    request = Request(**job.request["request"])
    inputs = open_inputs(home, request, resolve(request.model))

    started, was_loaded = time.perf_counter(), context.models.holds(request.model)
    loaded = context.model(request)
    load_seconds = time.perf_counter() - started

    from wgpui_models.generation import generate  # after the load, whose progress line covers importing diffusers

    status = WorkerStatus.probe()
    settings, path = _clip_settings(context, loaded.spec, request, status), context.output(".mp4")

    def save(frames: Iterator[np.ndarray], sound: Sound | None) -> None:
        def then_saving() -> Iterator[np.ndarray]:
            yield from frames
            context.progress("save")

        write_video(path, then_saving(), loaded.spec.fps, settings, sound=sound)

    with kernels.record(on_compile=context.compiling) as log:

        def progress(stage: str, done: int, total: int) -> None:
            log.stage = stage
            context.planned(loaded.plan)
            context.progress(stage, done, total)

        clip = generate(loaded, request, progress=progress, cancelled=context.cancelled, save=save, **inputs)

    def saving(done: int, total: int) -> None:
        context.stop_if_cancelled()
        context.progress("save", done, total)

    saved: dict[str, Any] = {"video": home.relative(path), "fps": clip.fps}
    if loaded.spec.audio and clip.sound:
        started = time.perf_counter()
        saving(0, 0)
        write_audio(path := context.output(".flac"), clip.sound, settings, saving)
        saved = {"audio": home.relative(path), "waveform": waveform(clip.sound)}
        clip.stage_seconds["save"] = time.perf_counter() - started
    recording = log.to_dict()
    return {
        **saved,
        "recording": context.save_recording(recording),
        "model_title": loaded.spec.title,
        "model_was_loaded": was_loaded,
        "sound": clip.sound and {"channels": len(clip.sound.samples), "rate": clip.sound.rate},
        "sampling": Plan(loaded.spec, clip.request, []).sampling,
        "stage_seconds": {"load": load_seconds, **clip.stage_seconds},
        "peak_vram": clip.peak_vram,
        "kernels": recording["totals"],
        "compiles": recording["compiles"],
        "compile_wait_s": log.compile_wait_s,
        "interpreted": log.interpreted,
        "device": status.device,
        "placement": str(loaded.plan),
        "expected_peak_vram": dict(loaded.plan.peaks),
        "vram_budget": loaded.plan.budget,
        "notes": [*job.request["notes"], *clip.notes],
        "kernel_notice": None if log.interpreted else status.notice(job.policy.family),
    }


def _clip_settings(context: JobContext, spec: ModelSpec, request: Request, status: WorkerStatus) -> dict[str, Any]:
    unused = VIDEO_FIELDS | {"image"} if spec.audio else SONG_FIELDS | TRACK_FIELDS | {"seconds"}
    settings = {name: value for name, value in asdict(request).items() if name not in unused}
    # A file is passed around, and a full path would tell its maker's user name.
    settings["model"] = without_folders(request.model)
    settings["loras"] = [{**lora, "path": Path(lora["path"]).name} for lora in request.loras]
    return {
        **settings,
        **({"enhanced": enhanced} if (enhanced := context.job.request.get("enhanced")) else {}),
        **({} if spec.audio else {"fps": spec.fps}),
        "kernels": asdict(context.job.policy),
        "device": status.device,
        "versions": {"wgpui": __version__, **{name: version(name) for name in ("diffusers", "transformers")}},
    }
