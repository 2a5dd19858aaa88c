"""How a job's processes agree on one recording folder."""
