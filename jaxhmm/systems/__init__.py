"""How a hidden continuous state moves, and what the rows show of it."""
