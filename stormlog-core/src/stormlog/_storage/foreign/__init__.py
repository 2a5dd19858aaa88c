"""Open and decode files that Stormlog did not write."""
