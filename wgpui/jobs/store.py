"""Jobs in SQLite. Each change is one statement, so any number of threads and processes can share the file."""

import json
import sqlite3
import threading
import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, Self

from filelock import FileLock

from wgpui.gpu import current_gpu
from wgpui.home import Home
from wgpui.jobs.job import Job, Progress, State
from wgpui.jobs.schema import migrate
from wgpui.settings import Policy, load_policy
from wgpui_models.errors import Refusal


class JobStore:
    def __init__(self, home: Home) -> None:
        self.home = home
        self._lock = threading.Lock()
        try:
            home.root.mkdir(parents=True, exist_ok=True)
            self._connection = sqlite3.connect(home.database, timeout=30, isolation_level=None, check_same_thread=False)
            self._connection.row_factory = sqlite3.Row
            # SQLite does not wait its turn for a change of journal mode, so two first launches would collide.
            with FileLock(home.database.with_suffix(".lock")):
                self._connection.execute("PRAGMA journal_mode = WAL")
                migrate(self._connection)
        except (OSError, sqlite3.DatabaseError) as error:
            raise Refusal(
                f"The job database {home.database} cannot be opened: {error}. "
                "Point WGPUI_HOME at a folder that you can write to, or move a damaged database away."
            ) from error

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def submit(self, kind: str, request: dict[str, Any], policy: Policy | None = None) -> Job:
        """Queues a job for this process's GPU, under `policy` or else the one in the settings now."""
        policy = policy.checked() if policy else load_policy(self.home)
        (job,) = self._jobs(
            "INSERT INTO jobs (kind, gpu, request, policy, created_at) VALUES (?, ?, ?, ?, ?) RETURNING *",
            [kind, current_gpu(), json.dumps(request), json.dumps(asdict(policy)), time.time()],
        )
        return job

    def get(self, job_id: int) -> Job:
        for job in self._jobs("SELECT * FROM jobs WHERE id = ?", [job_id]):
            return job
        raise Refusal(f"There is no job {job_id}.")

    def recent(self, *kinds: str, state: State | None = None, limit: int = 50) -> list[Job]:
        """The newest jobs first: of these kinds, or of any kind if none is named."""
        conditions = [f"kind IN ({', '.join('?' * len(kinds))})" if kinds else "1", "state = ?" if state else "1"]
        return self._jobs(
            f"SELECT * FROM jobs WHERE {' AND '.join(conditions)} ORDER BY id DESC LIMIT ?",
            [*kinds, *([state] if state else []), limit],
        )

    def active(self) -> list[Job]:
        """Running and queued jobs, in the order in which they run."""
        return self._jobs("SELECT * FROM jobs WHERE state IN ('running', 'queued') ORDER BY state = 'queued', id")

    def ahead_of(self, job: Job) -> int:
        """How many jobs the GPU takes before this queued one."""
        return self._rows(
            "SELECT count(*) FROM jobs WHERE gpu = ? AND id != ? "
            "AND (state = 'running' OR state = 'queued' AND id < ?)",
            [job.gpu, job.id, job.id],
        )[0][0]

    def cancel(self, job_id: int) -> None:
        """A queued job ends at once; a running one at its next step; a finished one stays as it is."""
        self._rows(
            "UPDATE jobs SET cancel_requested = 1, state = iif(state = 'queued', 'cancelled', state), "
            "finished_at = iif(state = 'queued', ?, NULL) WHERE id = ? AND state IN ('queued', 'running')",
            [time.time(), job_id],
        )

    def cancel_requested(self, job_id: int) -> bool:
        return bool(self._rows("SELECT cancel_requested FROM jobs WHERE id = ?", [job_id])[0][0])

    def claim(self, gpu: str, only: int | None = None) -> Job | None:
        """Marks this GPU's oldest queued job (or just job `only`) as running, and returns it."""
        claimed = self._jobs(
            "UPDATE jobs SET state = 'running', started_at = ? WHERE id = "
            "(SELECT min(id) FROM jobs WHERE state = 'queued' AND gpu = ? AND id = coalesce(?, id)) RETURNING *",
            [time.time(), gpu, only],
        )
        return claimed[0] if claimed else None

    def report(self, job_id: int, progress: Progress) -> None:
        self._rows(
            "UPDATE jobs SET progress = ? WHERE id = ? AND state = 'running'",
            [json.dumps(asdict(progress)), job_id],
            durable=False,
        )

    def finish(
        self,
        job_id: int,
        state: State,
        result: dict[str, Any] | None = None,
        error: str | None = None,
        error_detail: str | None = None,
    ) -> None:
        """Ends a job. The first ending stands."""
        self._rows(
            "UPDATE jobs SET state = ?, result = ?, error = ?, error_detail = ?, finished_at = ? "
            "WHERE id = ? AND state IN ('queued', 'running')",
            [state, json.dumps(result or {}), _storable(error), _storable(error_detail), time.time(), job_id],
        )

    def running_on(self, gpu: str) -> list[Job]:
        return self._jobs("SELECT * FROM jobs WHERE state = 'running' AND gpu = ?", [gpu])

    def move_queue(self, from_gpu: str, to_gpu: str) -> None:
        self._rows("UPDATE jobs SET gpu = ? WHERE gpu = ? AND state = 'queued'", [to_gpu, from_gpu])

    def _rows(self, statement: str, values: Sequence[object] = (), durable: bool = True) -> list[sqlite3.Row]:
        with self._lock:
            # Progress is written between denoising steps, where a wait for the disk would count as generation time.
            self._connection.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            return self._connection.execute(statement, values).fetchall()

    def _jobs(self, statement: str, values: Sequence[object] = ()) -> list[Job]:
        return [_job_from(row) for row in self._rows(statement, values)]


def _storable(text: str | None) -> str | None:
    """A message can quote a file name that is not valid Unicode, which SQLite refuses."""
    return text and text.encode(errors="replace").decode()


def _job_from(row: sqlite3.Row) -> Job:
    fields: dict[str, Any] = dict(row)
    fields.update(
        state=State(row["state"]),
        request=json.loads(row["request"]),
        policy=Policy(**json.loads(row["policy"])),
        progress=Progress(**json.loads(row["progress"])),
        result=json.loads(row["result"]),
        cancel_requested=bool(row["cancel_requested"]),
    )
    return Job(**fields)
