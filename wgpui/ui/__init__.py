"""The web UI. This process never touches the GPU: it queues jobs and shows what the worker stored."""
