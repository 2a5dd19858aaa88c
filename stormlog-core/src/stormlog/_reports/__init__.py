"""Show a recording or its analysis: as text, HTML, a picture, a trace or a table."""
