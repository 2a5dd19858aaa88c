"""Write a recording, and the files that users ask for."""
