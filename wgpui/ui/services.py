"""What every page is given."""

from dataclasses import dataclass
from typing import Any

from wgpui.home import Home
from wgpui.jobs import JobStore
from wgpui.worker.supervisor import Supervisor

# Options for events that only read or queue something: no spinner, no waiting in line, not listed as an API.
QUIET: dict[str, Any] = {"show_progress": "hidden", "queue": False, "api_visibility": "private"}


@dataclass(frozen=True)
class Services:
    store: JobStore
    supervisor: Supervisor

    @property
    def home(self) -> Home:
        return self.store.home
