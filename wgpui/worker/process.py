"""The worker process: takes its GPU's lock, then runs queued jobs until it is stopped."""

import argparse
import importlib
import os
import threading
import time
from contextlib import suppress
from enum import IntEnum

import psutil
from filelock import Timeout

from wgpui.gpu import WorkerSlot, current_gpu
from wgpui.home import Home
from wgpui.jobs import JobStore, State
from wgpui.jobs.recovery import FOUND_RUNNING, end_running_jobs
from wgpui.worker import runner
from wgpui.worker.kinds import IMPORT_WHEN_IDLE
from wgpui.worker.model_cache import ModelCache
from wgpui.worker.status import publish_status

POLL_SECONDS = 0.1


class Exit(IntEnum):
    """Exit codes with which the worker leaves no job running."""

    FINISHED = 0
    GPU_TAKEN = 75
    CONTEXT_POISONED = 76


def main() -> int:
    parser = argparse.ArgumentParser(description="wgpui's worker. The app and the commands start it themselves.")
    parser.add_argument("--parent", type=int, required=True, help="exit when this process is gone")
    parser.add_argument("--only", type=int, help="run this one job, then exit")
    arguments = parser.parse_args()
    parent = psutil.Process(arguments.parent)

    slot = WorkerSlot(Home.default(), current_gpu())
    lock = slot.lock()
    try:
        lock.acquire(timeout=1)  # long enough to outlast another process that only looks at the lock
    except Timeout:
        return Exit.GPU_TAKEN
    try:
        from wgpui_models.placement import prepare_allocator  # brings in torch, which a command may do without

        prepare_allocator()
        slot.status.unlink(missing_ok=True)
        with JobStore(slot.home) as store:
            end_running_jobs(store, slot.gpu, State.INTERRUPTED, FOUND_RUNNING)
            threading.Thread(target=_exit_with, args=(parent, store, slot.gpu), daemon=True).start()
            return _run_jobs(store, slot, arguments.only)
    finally:
        lock.release()


def _run_jobs(store: JobStore, slot: WorkerSlot, only: int | None) -> Exit:
    models, to_import, status = ModelCache(), list(IMPORT_WHEN_IDLE), publish_status(slot)
    while True:
        job = store.claim(slot.gpu, only)
        if job is not None and not runner.run_job(store, job, models):
            return Exit.CONTEXT_POISONED
        if only is not None:
            return Exit.FINISHED
        if job is None and to_import:
            with suppress(Exception):  # the first job that needs the module fails with the cause
                importlib.import_module(to_import.pop())
        elif job is None:
            with suppress(OSError):  # a full disk, or on Windows a reader; the next round tries again
                status = publish_status(slot, status)
            time.sleep(POLL_SECONDS)


def _exit_with(parent: psutil.Process, store: JobStore, gpu: str) -> None:
    """An orphaned worker would hold the GPU's memory with nobody to stop it."""
    with suppress(psutil.NoSuchProcess):
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    try:
        end_running_jobs(store, gpu, State.INTERRUPTED, "wgpui was killed while this job ran")
        kill_descendants(os.getpid())
    finally:
        os._exit(1)


def kill_descendants(pid: int) -> None:
    """Compiles run in processes of their own."""
    with suppress(psutil.NoSuchProcess):
        for child in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()
