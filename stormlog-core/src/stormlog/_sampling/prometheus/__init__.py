"""Live figures for Prometheus. See docs/tasks/many-jobs.md."""
