"""Follow a recording while it is written, at a bounded cost."""
