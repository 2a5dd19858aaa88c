"""Keep secrets out of what is stored. Only text that is known to be harmless stays."""
