"""Users' arrays, tables and labels, turned into the rows that engines see."""
