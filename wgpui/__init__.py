"""The wgpui app: commands, web UI, job queue and worker."""

__version__ = "0.1.0"
