"""A frozen copy of the process, for work that must neither disturb the job nor race with it."""
