"""Start a recorder inside a job that is already running, and have it leave again."""
