"""Runs one job and stores how it ended."""

import errno
import gc
import pkgutil
import traceback
from dataclasses import asdict

from wgpui.jobs import Job, JobStore, State
from wgpui.worker.context import JobContext
from wgpui.worker.kinds import JOB_KINDS
from wgpui.worker.model_cache import ModelCache
from wgpui_models.errors import Cancelled, GenerationFailed, Refusal


def run_job(store: JobStore, job: Job, models: ModelCache) -> bool:
    """Returns whether this process can take another job."""
    import torch

    import wgpui_kernels as kernels

    print(f"Job {job.id}: {job.kind}", flush=True)
    context = JobContext(store, job, models)
    try:
        if job.kind not in JOB_KINDS:
            raise Refusal(f"This version of wgpui cannot run a job of kind {job.kind!r}. Update wgpui.")
        run = pkgutil.resolve_name(JOB_KINDS[job.kind])
        with kernels.use(**asdict(job.policy.checked())):
            result = run(context)
        store.finish(job.id, State.DONE, result)
        return True
    except Cancelled:
        store.finish(job.id, State.CANCELLED, context.partial_result)
    except Exception as error:
        cause, detail = _cause_of(error), traceback.format_exc()
        if fault := gpu_fault():
            cause = f"The GPU reported an error that lasts until the worker restarts ({fault}). {cause}"
        store.finish(job.id, State.FAILED, context.partial_result, cause, detail)
        if fault:
            return False
    # The traceback held the job's tensors until here.
    gc.collect()
    torch.cuda.empty_cache()
    return True


def gpu_fault() -> str | None:
    """After an illegal memory access or a device-side assert, every later CUDA call of the process fails."""
    import torch

    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError as error:
        return _first_line(error)
    return None


def _cause_of(error: Exception) -> str:
    import torch

    if isinstance(error, Refusal | GenerationFailed):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError):
        return "The GPU ran out of memory. Close other programs that use it, or choose a smaller size or fewer frames."
    if getattr(error, "errno", None) == errno.ENOSPC:
        return "The disk is full. Free some space, or point WGPUI_HOME at a larger disk."
    return f"{type(error).__name__}: {_first_line(error)}"


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
