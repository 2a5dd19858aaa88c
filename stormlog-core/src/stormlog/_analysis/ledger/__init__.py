"""Account for every byte of each device."""
