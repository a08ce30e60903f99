"""From what the user typed to a queued generate job: the steps that the page and the command share."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from wgpui import units
from wgpui.files import copy_whole
from wgpui.home import Home
from wgpui.jobs import Job, JobStore
from wgpui.settings import Policy
from wgpui_models import presets
from wgpui_models.catalog import ModelSpec, resolve
from wgpui_models.loras import Lora
from wgpui_models.music import LANGUAGES
from wgpui_models.request import Request, settle


@dataclass(frozen=True)
class Plan:
    """The values that a job will use, with a note on each that differs from what was asked."""

    spec: ModelSpec
    request: Request
    notes: list[str]
    vram: float | None = None  # the budget in GB
    enhanced: dict[str, dict[str, Any]] = field(default_factory=dict)  # an `enhancing.origin` for prompt or lyrics

    @property
    def shape(self) -> str:
        request = self.request
        if audio := self.spec.audio:
            assert request.seconds is not None
            return units.audio_shape(request.seconds, audio.rate, audio.channels)
        assert request.frames is not None
        frames, seconds = units.count(request.frames, "frame"), request.frames / self.spec.fps
        sound = ", with sound" if self.spec.sound else ""
        return f"{request.width}×{request.height}, {frames} ({seconds:.1f} s at {self.spec.fps} fps){sound}"

    @property
    def sampling(self) -> str:
        request, spec = self.request, presets.under(self.spec, self.request.preset)
        assert request.steps is not None
        guidance = [] if "guidance" in spec.fixed else [f"guidance {request.guidance:g}"]
        chosen = [option.choices[request.options[option.name]].title.lower() for option in spec.options]
        loras = [lora_text(request.loras)] if request.loras else []
        return ", ".join([*self._music(), units.count(request.steps, "step"), *guidance, *chosen, *loras])

    def _music(self) -> list[str]:
        request, found = self.request, []
        if request.task == "cover":
            found.append(f"a cover at strength {request.strength:g}")
        elif request.task == "repaint":
            found.append(f"repainting {request.repaint_start:g} to {request.repaint_end:g} s")
        if request.language:
            found.append(f"lyrics in {LANGUAGES[request.language]}" if request.lyrics else "instrumental")
        return [*found, *([f"{request.tempo} BPM"] if request.tempo else []), *([request.key] if request.key else [])]


def lora_text(loras: Sequence[Lora]) -> str:
    named = (f"{Path(lora['path']).stem} ×{lora['strength']:g}" for lora in loras)
    return f"LoRA {' + '.join(named)}"


def plan(request: Request, vram: float | None = None) -> Plan:
    """Raises a Refusal for anything that can be seen to be wrong before the model is loaded."""
    spec = resolve(request.model)
    image_size = _upright_size(request.image) if request.image else None
    reads_track = request.track and spec.takes("track")
    seconds = _track_seconds(request.track, spec.audio.rate) if reads_track and spec.audio else None
    settled = settle(request, image_size, spec, seconds)
    used, notes = settled.request, list(settled.notes)
    if image_size and used.width and used.height:
        ratio = (image_size[0] / image_size[1]) / (used.width / used.height)
        if (lost := 1 - min(ratio, 1 / ratio)) > 0.05:
            sides = "left and right" if ratio > 1 else "top and bottom"
            notes.append(f"The start image is cropped to fit: {lost:.0%} of it is cut from the {sides}.")
    return Plan(spec, used, notes, vram)


def submit(store: JobStore, planned: Plan, policy: Policy | None = None) -> Job:
    request = with_inputs_kept(store.home, planned.request)
    about = {"notes": planned.notes, "vram": planned.vram, "enhanced": planned.enhanced}
    return store.submit("generate", {"request": asdict(request), **about}, policy)


def with_inputs_kept(home: Home, request: Request) -> Request:
    image, track = (path and keep_input(home, Path(path)) for path in (request.image, request.track))
    return replace(request, image=image, track=track)


def open_inputs(home: Home, request: Request, spec: ModelSpec) -> dict[str, Any]:
    """A stored request's start image and track, as arguments of `generate`."""
    from wgpui.media.images import read_image
    from wgpui.media.tracks import read_track

    return {
        "image": read_image(home.absolute(request.image)) if request.image else None,
        "track": read_track(home.absolute(request.track), spec.audio.rate) if request.track and spec.audio else None,
    }


@lru_cache(maxsize=8)  # the page plans again at every keystroke; an upload's path never gets other content
def _upright_size(path: str) -> tuple[int, int]:
    from wgpui.media.images import read_image

    return read_image(Path(path)).size


@lru_cache(maxsize=8)
def _track_seconds(path: str, rate: int) -> float:
    from wgpui.media.tracks import read_track

    return read_track(Path(path), rate).seconds


def keep_input(home: Home, source: Path) -> str:
    """A copy, because the original may be gone by the time the job runs. Named by content, so it is kept once."""
    with source.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    suffix = source.suffix.lower() if source.suffix[1:].isalnum() else ""
    kept = home.inputs / f"{digest[:24]}{suffix}"
    if not kept.exists():
        copy_whole(source, kept)
    return home.relative(kept)
