"""Read out-of-memory messages, and say why the request failed."""
