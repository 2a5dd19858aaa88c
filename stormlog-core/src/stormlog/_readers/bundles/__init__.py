"""The single file that `stormlog diagnose` writes for a bug report."""
