"""The analyzers of Stormlog 0.4, and the way from its files to the engine."""
