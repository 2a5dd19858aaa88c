"""The visualizers. They import no framework, and a plotting library only to draw."""
