"""Find out-of-memory messages in a text, and read their figures."""
