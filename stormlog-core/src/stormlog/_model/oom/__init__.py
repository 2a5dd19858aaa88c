"""What is known of a failed request for memory."""
