"""What keeps compiled programs on disk and in memory."""
