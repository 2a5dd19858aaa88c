"""Explain a failed request for memory."""
