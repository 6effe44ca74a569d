"""The search for a maximum: compiled, on arrays, and the same for every problem."""
