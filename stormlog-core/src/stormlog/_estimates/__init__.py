"""What every framework's estimate shares, and the search behind `stormlog fit`."""
