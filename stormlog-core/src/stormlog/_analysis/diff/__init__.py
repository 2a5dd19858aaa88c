"""Compare two runs, and hold the later one to a limit."""
