"""Take measurements: from outside the job (the watcher) and inside it (the recorder)."""
