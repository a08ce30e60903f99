"""The Generate page's right side. It is drawn from the job store alone, so a reload or a second tab shows the same."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr
from markupsafe import Markup

from wgpui import report, units
from wgpui.home import Home
from wgpui.jobs import Job, JobStore, State
from wgpui.media import AUDIO_SUFFIXES
from wgpui.ui import audio_player, markup
from wgpui.ui.kernels_widgets import download_button
from wgpui.ui.services import QUIET, Services
from wgpui_models.errors import Refusal

KINDS = ("generate", "download")
POLL_SECONDS = 0.5
NO_VIDEO = Markup('<div class="screen empty"><p>Your video or music will play here.</p></div>')


@dataclass(frozen=True)
class View:
    progress: str = ""
    active_job: int | None = None
    outcome: str = ""
    player: str = NO_VIDEO
    figures: str = ""
    last_finished: int | None = None
    audio: str | None = None  # the stored path of what the player holds, if that is audio


def build(services: Services, app: gr.Blocks) -> gr.Number:
    """Returns a hidden field that changes whenever a job ends."""
    with gr.Row(visible=False, elem_id="job-row") as job_row:
        progress = gr.HTML(apply_default_css=False, scale=1, elem_id="job-progress")
        cancel = gr.Button("Cancel", size="md", scale=0, min_width=100, elem_id="cancel")
    outcome = gr.HTML(visible=False, apply_default_css=False, elem_id="job-outcome")
    player = gr.HTML(NO_VIDEO, apply_default_css=False, elem_id="player", js_on_load=audio_player.FOLLOW_PLAYHEAD)
    shown = gr.State(None)

    def export(suffix: str, view: View | None) -> Path:
        from wgpui.media.audio import convert

        if view is None or view.audio is None:
            raise Refusal("There is no audio to save.")
        kept = services.home.absolute(view.audio)
        if not (wanted := kept.with_suffix(suffix)).exists():
            convert(kept, wanted)
        return wanted

    with gr.Row(visible=False, elem_id="audio-formats") as formats:
        for suffix in AUDIO_SUFFIXES:
            download_button(services, f"Save {suffix[1:].upper()}", partial(export, suffix), [shown])
    figures = gr.HTML(apply_default_css=False, elem_id="figures")
    last_finished = gr.Number(visible="hidden")

    def refresh(old: View | None) -> dict[Any, Any]:
        new = current_view(services.store)
        changes: dict[Any, Any] = {shown: new, last_finished: new.last_finished}
        # Only what changed is sent: drawing the player again would restart the video.
        if old is None or new.progress != old.progress:
            changes |= {progress: new.progress, job_row: gr.update(visible=bool(new.progress))}
        if old is None or new.outcome != old.outcome:
            changes[outcome] = gr.update(value=new.outcome, visible=bool(new.outcome))
        if old is None or new.player != old.player:
            changes |= {player: new.player, formats: gr.update(visible=new.audio is not None)}
        if old is None or new.figures != old.figures:
            changes[figures] = new.figures
        return changes

    def cancel_shown(view: View | None) -> None:
        if view and view.active_job is not None:
            services.store.cancel(view.active_job)

    outputs = [job_row, progress, outcome, player, formats, figures, shown, last_finished]
    gr.on([app.load, gr.Timer(POLL_SECONDS).tick], refresh, shown, outputs, **QUIET)
    cancel.click(cancel_shown, shown, None, **QUIET)
    return last_finished


def current_view(store: JobStore) -> View:
    active = [job for job in store.active() if job.kind in KINDS]
    ended = next((job for job in store.recent(*KINDS, limit=len(active) + 1) if not job.active), None)
    done = next(iter(store.recent("generate", state=State.DONE, limit=1)), None)
    # An ending is old news once the user has started something after it.
    news = ended if ended and all(job.created_at < (ended.finished_at or 0) for job in active) else None
    earlier = done is not None and bool(active or done != ended)
    return View(
        progress=_progress(store, active) if active else "",
        active_job=active[0].id if active else None,
        outcome=_outcome(store, news) if news else "",
        player=_player(store.home, done) if done else NO_VIDEO,
        figures=_figures(store.home, done, earlier) if done else "",
        last_finished=ended.id if ended else None,
        audio=done.result.get("audio") if done and _is_kept(store.home, done) else None,
    )


def _progress(store: JobStore, active: list[Job]) -> Markup:
    job, waiting = active[0], len(active) - 1
    subject = job.request["request"]["prompt"] if job.kind == "generate" else job.request["model"]
    plan = Markup('<p class="muted">VRAM: {}</p>').format(job.progress.plan) if job.progress.plan else ""
    return markup.job_status(store, job) + Markup('<p class="job-subject">{}{}</p>{}').format(
        f"{waiting} more in the queue · " if waiting else "", subject, plan
    )


def _outcome(store: JobStore, job: Job) -> Markup:
    if job.kind == "download" and job.state is State.DONE:
        return markup.notice(f"{job.result['model_title']} is downloaded and ready.")
    return markup.job_status(store, job)


def _is_kept(home: Home, job: Job) -> bool:
    return home.absolute(job.result[report.medium_of(job.result)]).is_file()


def _player(home: Home, job: Job) -> Markup:
    medium = report.medium_of(job.result)
    if not _is_kept(home, job):
        return Markup('<div class="screen empty"><p>This {} has been moved or deleted.</p></div>').format(medium)
    if medium == "audio":
        return audio_player.render(markup.output_url(home, job.result["audio"]), job.result["waveform"])
    request = job.request["request"]
    # A browser starts a video by itself only if it is muted, so one with sound waits for a click. It also has another
    # frame: in the same one, Gradio would reuse the last video's element, which stays muted.
    frame, playing = ("figure", 'preload="auto"') if job.result.get("sound") else ("div", "autoplay muted loop")
    return Markup(
        '<{0} class="screen"><video src="{1}" style="aspect-ratio: {2} / {3}" {4} playsinline controls></video></{0}>'
    ).format(frame, markup.output_url(home, job.result["video"]), request["width"], request["height"], Markup(playing))


def _figures(home: Home, job: Job, earlier: bool) -> Markup:
    request, result = job.request["request"], job.result
    medium, save = report.medium_of(result), Markup()
    if medium == "audio":
        shape = units.audio_shape(request["seconds"], **result["sound"])
    else:
        sound = ", with sound" if result.get("sound") else ""
        shape = f"{request['width']}×{request['height']} · {units.count(request['frames'], 'frame')}{sound}"
        link = Markup('<a class="save" href="{}" download="{}.mp4">Save MP4</a>')
        save = link.format(markup.output_url(home, result["video"]), job.stem)
    caption = Markup(
        '<div class="caption"><div><p class="prompt">{earlier}{prompt}</p>'
        '<p class="muted">{title} · {shape} · {sampling} · seed&nbsp;{seed}</p></div>{save}</div>'
    ).format(
        **request,
        earlier=Markup('<span class="tag">Earlier {}</span> ').format(medium) if earlier else "",
        shape=shape,
        sampling=result.get("sampling") or f"{units.count(request['steps'], 'step')}, guidance {request['guidance']:g}",
        title=result["model_title"],
        save=save,
    )
    stages = markup.table(("Stage", "Time", "Peak VRAM"), report.stage_rows(result), right=[1, 2])
    remarks = " ".join([*report.remarks(result), *result["notes"]])
    return Markup('{}{}<div class="stages">{}</div><p class="muted">{}</p>{}').format(
        caption, _origins(job), stages, remarks, _kernels(job)
    )


def _origins(job: Job) -> Markup:
    line = Markup('<p class="muted origin">{what} by {enhancer} with seed&nbsp;{seed}{source}.</p>')
    return markup.join(
        line.format(
            **origin,
            what="Lyrics" if field == "lyrics" else "Enhanced",
            source=origin["original"] and Markup(", from <q>{}</q>").format(origin["original"]),
        )
        for field, origin in job.request.get("enhanced", {}).items()
    )


def _kernels(job: Job) -> Markup:
    rows = report.kernel_rows(job.result)
    if not rows:
        return Markup()
    calls = sum(total["calls"] for total in job.result["kernels"])
    families = " and ".join(sorted({row[1] for row in rows}))
    return Markup(
        '<details class="kernels-used"><summary>Kernels: {:,} calls on {}</summary>{}<p class="muted">{}</p></details>'
    ).format(
        calls,
        families,
        markup.table(report.kernel_headings(rows), rows, right=[2, 3]),
        job.result["kernel_notice"] or "",
    )
