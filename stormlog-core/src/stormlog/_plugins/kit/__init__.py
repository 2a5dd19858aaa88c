"""Parts that plugins share. `stormlog.plugin` makes them public."""
