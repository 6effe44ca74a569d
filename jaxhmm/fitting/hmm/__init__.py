"""Maximum likelihood for Markov-switching models."""
