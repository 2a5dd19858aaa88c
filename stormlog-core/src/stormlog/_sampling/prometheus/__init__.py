"""Live figures for Prometheus. See docs/prometheus.md."""
