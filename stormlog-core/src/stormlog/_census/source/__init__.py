"""What the source says about a holder: who empties it, and what it is gathered for."""
