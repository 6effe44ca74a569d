"""The forward and backward recursions: their semirings, and their schedules."""
