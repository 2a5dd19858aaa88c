"""Trace the host's allocations for a moment, and find those that are not freed."""
