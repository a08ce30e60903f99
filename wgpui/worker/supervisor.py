"""Keeps one worker alive for this process's GPU, unless another process already does."""

import os
import signal
import sqlite3
import subprocess
import sys
import sysconfig
import threading
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from filelock import Timeout

from wgpui.gpu import WorkerSlot, current_gpu
from wgpui.jobs import JobStore, State
from wgpui.jobs.recovery import end_running_jobs
from wgpui.worker.process import POLL_SECONDS, Exit, kill_descendants

MAX_LOG_BYTES = 5_000_000
LOG_TAIL_BYTES = 4_000
MAX_RESTART_DELAY_SECONDS = 60


class Supervisor:
    """A context manager. With `only`, its worker runs that one job and leaves the rest of the queue alone."""

    def __init__(self, store: JobStore, only: int | None = None, worker_module: str = "wgpui.worker") -> None:
        self.trouble: str | None = None  # why there is no worker, if starting one has failed
        self._store = store
        self._slot = WorkerSlot(store.home, current_gpu())
        self._only = only
        self._worker_module = worker_module
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._supervise, name="wgpui supervisor", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._thread.join()

    def _supervise(self) -> None:
        delay = POLL_SECONDS
        while True:
            try:
                if self._only is not None and not self._store.get(self._only).active:
                    return
                if not self._slot.occupied():
                    self._run_worker()
            except (OSError, sqlite3.Error) as error:  # a full disk, most likely
                self.trouble = f"The worker cannot start: {error}"
            delay = min(max(2 * delay, 1), MAX_RESTART_DELAY_SECONDS) if self.trouble else POLL_SECONDS
            if self._stopping.wait(delay):
                return

    def _run_worker(self) -> None:
        self._slot.status.unlink(missing_ok=True)
        process, log_start = self._spawn()
        while process.poll() is None and not self._stopping.wait(POLL_SECONDS):
            if self.trouble and self._slot.status.exists():
                self.trouble = None
        if process.poll() is None:
            kill_descendants(process.pid)
            process.kill()
            process.wait()
            self._end_its_job(State.INTERRUPTED, "wgpui was closed while this job ran")
        elif process.returncode not in list(Exit):
            cause, log_tail = f"The worker {describe_exit(process.returncode)}", self._log_tail(log_start)
            last_words = log_tail.rpartition("\n")[2]
            if last_words and not last_words.startswith("Job ") and process.returncode != -9:
                cause += f"; its last words were: {last_words[:300]}"
            if not self._end_its_job(State.FAILED, cause, log_tail) and not self._slot.status.exists():
                self.trouble = f"{cause}. It never became ready; see {self._slot.log}."

    def _end_its_job(self, state: State, cause: str, detail: str | None = None) -> bool:
        try:
            # Under the lock, a running job can only be the dead worker's, not that of another launch's worker.
            with self._slot.lock().acquire(timeout=0.5):
                return end_running_jobs(self._store, self._slot.gpu, state, cause, detail)
        except Timeout:
            return False

    def _spawn(self) -> tuple["subprocess.Popen[bytes]", int]:
        command = [sys.executable, "-P", "-m", self._worker_module, "--parent", str(os.getpid())]
        if self._only is not None:
            command += ["--only", str(self._only)]
        if self._slot.log.exists() and self._slot.log.stat().st_size > MAX_LOG_BYTES:
            self._slot.log.replace(self._slot.log.with_suffix(".old.log"))
        with self._slot.log.open("ab") as log:
            log_start = log.tell()
            # In a process group of its own, Ctrl-C reaches only the parent, which cancels the job in good order.
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self._environment(),
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        return process, log_start

    def _environment(self) -> dict[str, str]:
        # In a plain checkout the three packages are importable only because app.py made them so.
        packages = [find_spec(name) for name in ("wgpui", "wgpui_models", "wgpui_kernels")]
        roots = [
            str(Path(folder).parent) for spec in packages if spec for folder in spec.submodule_search_locations or ()
        ]
        installed = sysconfig.get_path("purelib")  # on the path already, and must stay behind the standard library
        search_path = [*os.environ.get("PYTHONPATH", "").split(os.pathsep), *roots]
        return {
            "TRITON_CACHE_DIR": str(self._store.home.triton_cache),
            **os.environ,
            "WGPUI_HOME": str(self._store.home.root),
            "PYTHONPATH": os.pathsep.join(folder for folder in search_path if folder not in ("", installed)),
            "PYTHONUNBUFFERED": "1",
            "PYTHONIOENCODING": "utf-8",
        }

    def _log_tail(self, start: int) -> str:
        with self._slot.log.open("rb") as log:
            log.seek(max(start, self._slot.log.stat().st_size - LOG_TAIL_BYTES))
            return log.read().decode(errors="replace").strip()


def describe_exit(code: int) -> str:
    if code == -9:
        return "was killed, perhaps by the system for lack of RAM"
    if -code in list(signal.Signals):
        return f"crashed with {signal.Signals(-code).name}"
    return f"stopped with exit code {code}"
