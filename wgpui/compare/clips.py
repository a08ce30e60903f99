"""The whole generations of a full comparison, and their video files."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from wgpui.compare import differences
from wgpui.compare.accuracy import shortened
from wgpui.compare.sides import POSITIONS, SIDES
from wgpui.media.images import read_image
from wgpui.media.video import write_video
from wgpui.panel.probing import Probes, Switch, in_turn
from wgpui_models import generation
from wgpui_models.generation import Clip

WARM_UP_STEPS = 3  # enough to meet the sampler's higher orders, and a second denoiser


@dataclass
class Runs:
    clip: Clip  # the first
    stage_seconds: list[dict[str, float]] = field(default_factory=list)
    repeatable: bool | None = None  # later runs gave the same frames

    def to_dict(self) -> dict[str, Any]:
        return {"stage_seconds": self.stage_seconds, "peak_vram": self.clip.peak_vram, "repeatable": self.repeatable}


def generate_in_turn(probes: Probes, switches: Mapping[str, Switch], rounds: int) -> dict[str, Runs]:
    """The probes have warmed the denoiser and the decoder at full size. A short clip warms the rest."""
    context, request = probes.context, probes.request
    image = read_image(context.home.absolute(request.image)) if request.image else None
    assert request.steps is not None
    warm_up = replace(shortened(request), steps=min(request.steps, WARM_UP_STEPS))
    for name, switch in switches.items():
        context.progress("warming_up", detail=f"a short clip, {name}")
        with switch(), probes.watching():
            generation.generate(probes.loaded, warm_up, image, None, context.cancelled)

    runs: dict[str, Runs] = {}
    for number, name in enumerate(in_turn(list(switches), rounds), start=1):
        label = f"{SIDES[name].title}, run {number} of {2 * rounds}"

        def progress(stage: str, done: int, total: int, label: str = label) -> None:
            context.progress(stage, done, total, label)

        with switches[name]():
            clip = generation.generate(probes.loaded, request, image, progress, context.cancelled)
        side = runs.setdefault(name, Runs(clip))
        side.stage_seconds.append(clip.stage_seconds)
        if clip is not side.clip:
            side.repeatable = side.repeatable is not False and np.array_equal(clip.frames, side.clip.frames)
        probes.notes += [note for note in (f"{SIDES[name].title}: {n}" for n in clip.notes) if note not in probes.notes]
    return runs


def decoded_again(probes: Probes, clip: Clip, switch: Switch) -> np.ndarray:
    """One side's latents through the other side's decoder."""
    probes.context.progress("checking_accuracy", detail="the same latents on both sides")
    with switch():
        return generation.decode(probes.loaded, clip, None, probes.context.cancelled)


def save_videos(probes: Probes, left: Clip, right: Clip, rms_levels: float) -> dict[str, Any]:
    context, gain = probes.context, differences.gain_for(rms_levels)
    clips = {name: (clip.frames, clip.sound) for name, clip in zip(POSITIONS, (left, right), strict=True)}
    clips["difference"] = differences.amplified(left.frames, right.frames, gain), None
    paths = {}
    for done, (name, (frames, sound)) in enumerate(clips.items()):
        context.progress("save", done, len(clips))
        path = context.output(f"-{name}.mp4")
        write_video(path, frames, left.fps, progress=lambda *_: context.stop_if_cancelled(), sound=sound)
        paths[name] = context.home.relative(path)
    return {**paths, "gain": gain, "fps": left.fps}
