"""The profiler classes, their files and the `*memprof` commands."""
