"""Guard memory in a test suite: limits, the hungriest tests and the leak assertion."""
