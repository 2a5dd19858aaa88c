"""Living in someone else's process: threads, the garbage collector, signals and /proc."""
