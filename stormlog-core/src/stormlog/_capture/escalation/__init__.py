"""Decide, while the job runs, when to take a census."""
