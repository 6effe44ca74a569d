"""One module for each command, and what several share."""
