"""The compare job: two sets of kernels on one model, timed in turn and checked against each other."""

import importlib
import time

from wgpui.panel.machine import describe_machine
from wgpui.panel.results import Result, stamped
from wgpui.worker.context import JobContext
from wgpui_models.request import Request


def run(context: JobContext) -> Result:
    started, asked = time.perf_counter(), context.job.request
    request = Request(**asked["request"])
    if not asked["quick"]:
        importlib.import_module("wgpui.media.video")  # without PyAV, fail now and not after the generations
    was_loaded, machine = context.models.holds(request.model), describe_machine()
    loaded = context.model(request.model)

    # After the load, whose progress line covers importing diffusers.
    from wgpui.compare.measure import Measurement
    from wgpui.panel.probing import Probes

    probes = Probes(context, loaded, request, latent_frames=None)
    with probes.in_place():
        measurement = Measurement(probes)
        measurement.tune()
        measurement.time_calls()
        measurement.check_accuracy()
        if not asked["quick"]:
            measurement.generate(asked["rounds"])
    about = {
        "machine": machine,
        "model_title": loaded.spec.title,
        "model_was_loaded": was_loaded,
        "dtype": str(loaded.dtype).removeprefix("torch."),
        "placement": str(loaded.placement),
        "notes": [*asked["notes"], *probes.notes],
        "seconds": time.perf_counter() - started,
    }
    return stamped("compare", about | measurement.finish())
