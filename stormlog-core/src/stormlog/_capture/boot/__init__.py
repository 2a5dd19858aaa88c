"""What a Python runs as it starts, to be recorded without an edit."""
