"""The host's memory: processes, cgroups, shared memory and the C heap."""
