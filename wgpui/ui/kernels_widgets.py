"""The controls that the Kernels, Tune and Compare pages share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gradio as gr
from markupsafe import Markup

from wgpui.jobs import Job, JobStore, State
from wgpui.ui import markup
from wgpui.ui.live import watch
from wgpui.ui.services import ACTION, QUIET, Services

LATEST: dict[str, Any] = {**QUIET, "trigger_mode": "always_last"}  # for a redraw, which must not miss the last change
SAVE_FILE = "(url) => { Object.assign(document.createElement('a'), { href: url, download: '' }).click(); }"


def section(content: str = "", js_on_load: str | None = None, **options: Any) -> gr.HTML:
    return gr.HTML(content, apply_default_css=False, js_on_load=js_on_load, **options)


def heading(title: str, explanation: str) -> None:
    section(Markup('<div class="panel"><h2>{}</h2><p class="muted">{}</p></div>').format(title, explanation))


def lead(text: str) -> None:
    section(Markup('<div class="panel"><p class="lead">{}</p></div>').format(text))


def plot(elem_id: str, **options: Any) -> gr.Plot:
    return gr.Plot(show_label=False, visible=False, elem_id=elem_id, elem_classes="panel-plot", **options)


def drawn(figure: object | None) -> dict[str, Any]:
    """A plot with nothing to show takes no room."""
    return gr.update(value=figure, visible=figure is not None)


def download_button(
    services: Services, label: str, write: Callable[..., Path], inputs: Sequence[Any] = ()
) -> gr.Button:
    """One click writes a file under the outputs folder, and has the browser save it."""
    button = gr.Button(label, size="md", scale=0, min_width=150)
    address = gr.Textbox(container=False, elem_classes="unseen")  # visible="hidden" is lost when its row is shown

    def prepare(*values: Any) -> str:
        with markup.refusals_shown():
            return markup.output_url(services.home, services.home.relative(write(*values)))

    button.click(prepare, list(inputs), address, **ACTION).success(None, address, None, js=SAVE_FILE)
    return button


def job_list(choices: list[tuple[str, str]], chosen: str | None) -> dict[str, Any]:
    """Keeps the choice if it is still on offer, and otherwise takes the first."""
    values = [value for _, value in choices]
    return gr.update(choices=choices, value=chosen if chosen in values else next(iter(values), None))


@dataclass(frozen=True)
class _View:
    progress: str
    active_job: int | None
    outcome: str
    last_finished: float | None


def _nothing_to_say(job: Job) -> Markup:
    return Markup()


def job_watch(
    services: Services, name: str, kinds: Sequence[str], success: Callable[[Job], Markup] = _nothing_to_say
) -> gr.Number:
    """Progress, Cancel and the cause of a failure, for these kinds of job. The field changes as each ends."""
    with gr.Row(visible=False, elem_classes="watch-row") as row:
        progress = section(scale=1, elem_id=f"{name}-progress")
        cancel = gr.Button("Cancel", size="md", scale=0, min_width=100, elem_id=f"{name}-cancel")
    outcome = section(visible=False, elem_id=f"{name}-outcome")
    shown, last_finished = gr.State(None), gr.Number(visible="hidden")

    def refresh(old: _View | None) -> dict[Any, Any]:
        new = _current_view(services.store, kinds, success)
        changes: dict[Any, Any] = {shown: new}
        if old is None or new.progress != old.progress:
            changes |= {progress: new.progress, row: gr.update(visible=bool(new.progress))}
        if old is None or new.outcome != old.outcome:
            changes[outcome] = gr.update(value=new.outcome, visible=bool(new.outcome))
        return changes | {last_finished: new.last_finished}

    def cancel_shown(view: _View | None) -> None:
        if view and view.active_job is not None:
            services.store.cancel(view.active_job)

    changed = watch(lambda: _current_view(services.store, kinds, success))
    changed(refresh, shown, [row, progress, outcome, shown, last_finished], **LATEST)
    cancel.click(cancel_shown, shown, None, **QUIET)
    return last_finished


def _last_to_end(store: JobStore, kinds: Sequence[str]) -> Job | None:
    return next(iter(store.ended(*kinds, limit=1)), None)


def _current_view(store: JobStore, kinds: Sequence[str], success: Callable[[Job], Markup]) -> _View:
    active = [job for job in store.active() if job.kind in kinds]
    ended = _last_to_end(store, kinds)
    outcome = Markup()
    if ended and not active:
        outcome = success(ended) if ended.state is State.DONE else markup.job_status(store, ended)
    return _View(
        progress=markup.job_status(store, active[0]) if active else "",
        active_job=active[0].id if active else None,
        outcome=outcome,
        last_finished=ended.finished_at if ended else None,
    )


def last_ended(services: Services) -> gr.Number:
    """A hidden field that changes whenever any job ends."""
    field = gr.Number(visible="hidden")

    def newest() -> float | None:
        job = _last_to_end(services.store, ())
        return job.finished_at if job else None

    watch(newest, seconds=1)(newest, None, field, **LATEST)
    return field
