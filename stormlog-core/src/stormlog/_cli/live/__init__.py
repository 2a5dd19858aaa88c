"""How `stormlog top` shows a recording: on a screen, or in plain lines."""
