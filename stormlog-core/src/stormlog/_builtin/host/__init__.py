"""The built-in `host` plugin."""
