"""The plugins that measure without a framework."""
