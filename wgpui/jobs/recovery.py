"""Ending the jobs that a worker left behind."""

from wgpui.files import PARTIAL_SUFFIX
from wgpui.gpu import WorkerSlot, current_gpu
from wgpui.jobs.job import State, stage_title
from wgpui.jobs.store import JobStore

FOUND_RUNNING = "wgpui was killed, or the machine lost power, while this job ran"


def end_running_jobs(store: JobStore, gpu: str, state: State, cause: str, detail: str | None = None) -> bool:
    """Ends the jobs of a worker that is gone or going, and removes their half-written files. True if there was one."""
    jobs = store.running_on(gpu)
    for job in jobs:
        if job.cancel_requested and state is State.INTERRUPTED:
            store.finish(job.id, State.CANCELLED)
        else:
            message = f"{cause} (stage: {stage_title(job.progress.stage).lower()})."
            store.finish(job.id, state, error=message, error_detail=detail)
        for folder in (store.home.outputs, store.home.recordings):
            for partial in folder.glob(f".{job.stem}[.-]*{PARTIAL_SUFFIX}"):
                partial.unlink(missing_ok=True)
    return bool(jobs)


def adopt_orphans(store: JobStore) -> None:
    """Takes over the queue of every other GPU that has no worker, as in a home copied from another machine."""
    for gpu in {job.gpu for job in store.active()} - {current_gpu()}:
        if not WorkerSlot(store.home, gpu).occupied():
            end_running_jobs(store, gpu, State.INTERRUPTED, FOUND_RUNNING)
            store.move_queue(gpu, current_gpu())
