"""Read a recording, or build one in memory."""
