"""The records and files of Stormlog 0.4."""
