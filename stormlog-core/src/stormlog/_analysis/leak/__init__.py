"""Find memory that keeps growing, and its cause."""
