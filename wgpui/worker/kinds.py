"""The kinds of job. A kind is a function that takes a `JobContext` and returns the job's result, as JSON values."""

# Named, not imported: a kind's libraries load when its first job runs, and a broken one fails only its own jobs.
JOB_KINDS: dict[str, str] = {
    "bench": "wgpui.worker.bench:run",
    "compare": "wgpui.worker.compare:run",
    "download": "wgpui.worker.download:run",
    "enhance": "wgpui.worker.enhance:run",
    "generate": "wgpui.worker.generate:run",
    "limits": "wgpui.worker.bench:limits",
    "remove": "wgpui.worker.remove:run",
    "tune": "wgpui.worker.tune:run",
    "tuning_file": "wgpui.worker.tuning_file:run",
    "upscale": "wgpui.worker.upscale:run",
}

# Imported while the app's worker has nothing to do, so that the first click does not wait seconds for diffusers.
IMPORT_WHEN_IDLE = ["wgpui_models.generation"]
