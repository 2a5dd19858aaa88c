"""Compiled programs, and compilations that do not end."""
