"""Errors, text, sizes, the version and lazy names. It imports nothing else of Stormlog."""
