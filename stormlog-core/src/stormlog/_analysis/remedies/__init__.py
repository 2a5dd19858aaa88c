"""The built-in remedies. Each rule looks for its evidence, and says how the parts would change."""
