"""A recording as people look at it: the words, the charts, the page and the trace."""
