"""What is measured and concluded: series, events, findings and the recording in memory."""
