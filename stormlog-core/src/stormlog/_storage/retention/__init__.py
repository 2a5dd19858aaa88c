"""Keep recordings under their size caps, and prune old ones."""
