"""The candidates of `fit_labelled`, and how they are compared on held-out rows."""
