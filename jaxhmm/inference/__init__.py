"""The three engines. Nothing here fits a model."""
