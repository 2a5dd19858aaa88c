"""Look inside the job: which names hold its memory, and at which line they grow."""
