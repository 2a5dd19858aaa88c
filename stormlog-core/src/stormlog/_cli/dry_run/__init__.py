"""The process in which `stormlog estimate` runs a script, and what keeps that from doing harm."""
