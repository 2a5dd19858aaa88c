"""The sampling engine, which the watcher, the recorder and the 0.4 trackers share."""
