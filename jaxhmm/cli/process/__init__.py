"""What the command sets for its own process."""
