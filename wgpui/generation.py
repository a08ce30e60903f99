"""From what the user typed to a queued generate job: the steps that the page and the command share."""

import hashlib
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from pathlib import Path

from wgpui import units
from wgpui.files import copy_whole
from wgpui.home import Home
from wgpui.jobs import Job, JobStore
from wgpui.settings import Policy
from wgpui_models.catalog import ModelSpec, resolve
from wgpui_models.request import Request, settle


@dataclass(frozen=True)
class Plan:
    """The values that a job will use, with a note on each that differs from what was asked."""

    spec: ModelSpec
    request: Request
    notes: list[str]

    @property
    def shape(self) -> str:
        request = self.request
        assert request.frames is not None
        frames, seconds = units.count(request.frames, "frame"), request.frames / self.spec.fps
        sound = ", with sound" if self.spec.sound else ""
        return f"{request.width}×{request.height}, {frames} ({seconds:.1f} s at {self.spec.fps} fps){sound}"

    @property
    def sampling(self) -> str:
        request, spec = self.request, self.spec
        assert request.steps is not None
        guidance = [] if "guidance" in spec.fixed else [f"guidance {request.guidance:g}"]
        chosen = [option.choices[request.options[option.name]].title.lower() for option in spec.options]
        return ", ".join([units.count(request.steps, "step"), *guidance, *chosen])


def plan(request: Request) -> Plan:
    """Raises a Refusal for anything that can be seen to be wrong before the model is loaded."""
    spec = resolve(request.model)
    image_size = _upright_size(request.image) if request.image else None
    settled = settle(request, image_size, spec)
    used, notes = settled.request, list(settled.notes)
    if image_size and used.width and used.height:
        ratio = (image_size[0] / image_size[1]) / (used.width / used.height)
        if (lost := 1 - min(ratio, 1 / ratio)) > 0.05:
            sides = "left and right" if ratio > 1 else "top and bottom"
            notes.append(f"The start image is cropped to fit: {lost:.0%} of it is cut from the {sides}.")
    return Plan(spec, used, notes)


def submit(store: JobStore, planned: Plan, policy: Policy | None = None) -> Job:
    request = planned.request
    if request.image:
        request = replace(request, image=keep_input(store.home, Path(request.image)))
    return store.submit("generate", {"request": asdict(request), "notes": planned.notes}, policy)


@lru_cache(maxsize=8)  # the page plans again at every keystroke; an upload's path never gets other content
def _upright_size(path: str) -> tuple[int, int]:
    from wgpui.media.images import read_image

    return read_image(Path(path)).size


def keep_input(home: Home, source: Path) -> str:
    """A copy, because the original may be gone by the time the job runs. Named by content, so it is kept once."""
    with source.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    suffix = source.suffix.lower() if source.suffix[1:].isalnum() else ""
    kept = home.inputs / f"{digest[:24]}{suffix}"
    if not kept.exists():
        copy_whole(source, kept)
    return home.relative(kept)
