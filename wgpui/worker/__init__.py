"""The process that owns the GPU and runs jobs one at a time, and the supervisor that keeps it alive."""
