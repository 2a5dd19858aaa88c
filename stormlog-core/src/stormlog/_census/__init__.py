"""Walk the heap, to find what holds the memory and which line feeds it."""
