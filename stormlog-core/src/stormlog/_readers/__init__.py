"""The built-in `readers` plugin: files that other tools wrote. See docs/tasks/other-files.md."""
