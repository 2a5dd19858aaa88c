"""The hooks, and finding and calling the plugins that implement them."""
