"""The durable job queue that the page, the commands and the worker share."""

from wgpui.jobs.job import Job, Progress, State
from wgpui.jobs.store import JobStore

__all__ = ["Job", "JobStore", "Progress", "State"]
