"""The engines. Nothing here fits a model."""
