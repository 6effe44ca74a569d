"""From a table's columns to a model's input, and what is kept between runs."""
