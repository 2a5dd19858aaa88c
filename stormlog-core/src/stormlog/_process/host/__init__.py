"""What the operating system says of the machine and of its processes."""
