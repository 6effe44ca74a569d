"""The exact filter and smoother of Markov-switching models."""
