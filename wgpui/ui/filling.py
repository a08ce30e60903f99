"""Filling the form from a result, a queued job, a preset or a dropped file. What was there can be put back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import gradio as gr
from markupsafe import Markup

from wgpui import clip_settings, finishing, generation, media, prompt_files
from wgpui.enlarging import enlarged
from wgpui.jobs import Job
from wgpui.settings import Policy, load_policy, save_policy
from wgpui.ui import markup
from wgpui.ui.enhance import Session
from wgpui.ui.form import Form
from wgpui.ui.live import open_tab
from wgpui.ui.own_files import LORA_ROWS
from wgpui.ui.services import ACTION, Services
from wgpui.ui.source_controls import offers
from wgpui_models.catalog import resolve
from wgpui_models.errors import Refusal
from wgpui_models.request import Request

Changes = dict[Any, Any]
NO_BATCH = {"count": "", "prompt_file": None}


@dataclass(frozen=True)
class Before:
    """What the form held, and the kernel policy if that was changed too."""

    typed: Mapping[str, Any]
    session: Session
    policy: Policy | None = None


@dataclass(frozen=True)
class Filling:
    request: Request
    title: str
    notes: Sequence[str] = ()
    policy: Policy | None = None
    enhanced: Mapping[str, Any] = field(default_factory=dict)
    editing: int | None = None  # a queued job


class Filler:
    """Lays out the line that says where the form's values came from. Give it the form before wiring anything."""

    form: Form

    def __init__(self, services: Services) -> None:
        self.services = services
        with gr.Row(visible=False, elem_id="filled") as self.row:
            self.note = gr.HTML(apply_default_css=False, scale=1)
            self.back = gr.Button("Undo", size="sm", scale=0, min_width=80)
        self.before, self.editing = gr.State(None), gr.State(None)

    def attach(self, form: Form) -> None:
        self.form = form
        self.inputs = [form.enhance.session, self.before, self.editing, *form.inputs]
        own = [self.row, self.note, self.back, self.before, self.editing]
        self.outputs = [*own, *form.inputs, *form.enhance.undoing, form.restored_for, form.batch, form.music.own_track]
        self.back.click(self.put_back, self.before, self.outputs, **ACTION)

    def listen(self, part: gr.HTML) -> None:
        """To the `data-fill` buttons of a live part."""

        def fill(event: gr.EventData, *state: Any) -> Changes:
            if event.fill == "model":
                return self.form.showing({"model": event.name, "files": []})
            with markup.refusals_shown():
                return self.fill(self._from_job(event.fill, self.services.store.get(int(event.job))), *state)

        part.select(fill, self.inputs, self.outputs, **ACTION).success(None, js=open_tab("Generate"))

    def _from_job(self, how: str, job: Job) -> Filling:
        home = self.services.home
        clip = home.absolute(job.result.get("video", ""))
        if job.kind == "generate":
            request = generation.request_of(home, job)
            same = Filling(request, "", (), job.policy, job.request.get("enhanced", {}))
        else:
            same = self._from_file(clip)
        if how == "edit":
            return replace(same, title=f"Editing job {job.id} in the queue.", policy=None, editing=job.id)
        if how == "large":
            request, likeness = enlarged(same.request, clip)
            title = f"Ready to render job {job.id} large."
            return replace(same, request=request, title=title, notes=[likeness, *same.notes], policy=None)
        if how == "continue":
            if not resolve(same.request.model).takes("continues"):
                raise Refusal("That model takes no start image. Choose one that does, then “Continue a clip”.")
            request = replace(finishing.continuation(clip), model=same.request.model, loras=same.request.loras)
            return Filling(request, f"Continuing job {job.id}.", ["Write what happens next, then press Generate."])
        return replace(same, title=f"These are the settings of job {job.id}.")

    def _from_file(self, path: Path) -> Filling:
        found = clip_settings.restore(self.services.home, path)
        return Filling(
            found.request, f"These are the settings of {path.name}.", found.notes, found.policy, found.enhanced
        )

    def open_file(
        self, path: str, session: Session, before: Before | None, editing: int | None, *values: Any
    ) -> Changes:
        """A result gives its settings. Any other file goes in the box for its kind."""
        file = Path(path)
        with markup.refusals_shown():
            if file.suffix.lower() in prompt_files.SUFFIXES:
                prompt_files.read(file)
                return self.form.showing({"prompt_file": path}) | {self.form.batch: gr.update(open=True)}
            if file.suffix.lower() in media.SETTINGS_SUFFIXES and "model" in _settings_in(file):
                return self.fill(self._from_file(file), session, before, editing, *values)
            taken = self._as_input(file, self.form.typed(values))
            return self.form.showing(taken) | {self.form.music.own_track: gr.update(open="track" in taken)}

    def _as_input(self, file: Path, typed: Mapping[str, Any]) -> dict[str, Any]:
        from wgpui.media.images import read_image

        spec = resolve(self.form.picker.read(typed)["model"])
        if spec.takes("track"):
            return {"track": str(file)}
        if file.suffix.lower() in media.VIDEO_SUFFIXES:
            for source in (typed["source"], "continues", "video"):
                if source in ("continues", "video") and offers(spec, source):
                    return {"source": source, "clip": str(file)}
        elif file.suffix.lower() not in media.AUDIO_SUFFIXES and read_image(file) and offers(spec, "image"):
            return {"source": "image", "image": str(file)}
        raise Refusal(f"{file.name} holds no settings of wgpui, and {spec.title} cannot start from such a file.")

    def fill(
        self, filling: Filling, session: Session, before: Before | None, editing: int | None, *values: Any
    ) -> Changes:
        form, home, notes = self.form, self.services.home, list(filling.notes)
        changes = form.showing(form.values(filling.request) | NO_BATCH)
        policy = load_policy(home) if filling.policy not in (None, load_policy(home)) else None
        if policy and filling.policy:
            save_policy(home, filling.policy)
            notes.append(f"The kernels are now {filling.policy}, as they were then.")
        if len(filling.request.loras) > LORA_ROWS:
            notes.append(f"The page takes {LORA_ROWS} LoRAs, so the others are left out.")
        text = Markup("<strong>{}</strong> {}").format(filling.title, " ".join(notes))
        return {
            **changes,
            **form.enhance.showing(Session.of(filling.request, filling.enhanced)),
            form.restored_for: filling.request.model,
            self.row: gr.update(visible=True),
            self.note: markup.notice(text),
            self.back: "Discard" if filling.editing else "Undo",
            self.before: before if editing else Before(form.typed(values), session, policy),
            self.editing: filling.editing,
        }

    def put_back(self, before: Before | None) -> Changes:
        if before is None:
            return self.cleared()
        form = self.form
        if before.policy:
            save_policy(self.services.home, before.policy)
        changes = form.showing(before.typed) | form.enhance.showing(before.session)
        return changes | {form.restored_for: before.typed["model"]} | self.cleared()

    def cleared(self) -> Changes:
        return {self.row: gr.update(visible=False), self.before: None, self.editing: None}


def _settings_in(file: Path) -> dict[str, Any]:
    from wgpui.media.video import settings_if_any

    return settings_if_any(file) or {}
